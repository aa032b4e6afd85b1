//! What an open image holds: its snapshots, and its blocks.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_int, c_void};
use std::ops::Range;
use std::ptr::{null, null_mut};

use super::image::go_on;
use super::{ImageHandle, checked, copied, filled, found, text};
use crate::backend::rbd::{RbdError, sys};

#[derive(Clone, Debug, PartialEq)]
pub struct ImageSnapshot {
    /// A later one has a greater id.
    pub id: u64,
    pub name: String,
    pub size: u64,
    /// Its removal has begun, or waits for a clone, or it is a group's. It cannot be opened by name.
    pub is_hidden: bool,
}

/// Given a range, and whether that has data.
type Visit<'a> = &'a mut (dyn FnMut(Range<u64>, bool) + Send);

impl ImageHandle {
    /// librbd lets the writes that it has been given end, and holds later ones back.
    pub(crate) fn create_snapshot(&self, name: &str) -> Result<(), RbdError> {
        let (name, create) = (text(name), self.ceph.rbd_snap_create2);
        // No gateway has a filesystem to freeze, and a dead one would make the asking fail.
        // SAFETY: the image is open, the name is a C string, and the callback uses no argument.
        let code = unsafe { create(self.image, name.as_ptr(), sys::SKIP_QUIESCE, go_on, null_mut()) };
        checked("take the snapshot", code).map(drop)
    }

    /// It succeeds if there is none.
    pub fn remove_snapshot(&self, id: u64) -> Result<(), RbdError> {
        // SAFETY: the image is open.
        found("remove a snapshot", unsafe { (self.ceph.rbd_snap_remove_by_id)(self.image, id) }).map(drop)
    }

    /// The oldest first.
    pub fn snapshots(&self) -> Result<Vec<ImageSnapshot>, RbdError> {
        let (mut listed, mut room) = (Vec::new(), 64);
        let count = loop {
            listed.resize(room as usize, sys::Snapshot::default());
            // SAFETY: the image is open, and there is room for that many. If they are too few, it says how many.
            let code = unsafe { (self.ceph.rbd_snap_list)(self.image, listed.as_mut_ptr(), &mut room) };
            if code != -libc::ERANGE {
                break checked("list the snapshots", code)? as usize;
            }
        };
        let copy = |each: &sys::Snapshot| {
            // SAFETY: it holds a C string, which is freed below.
            let name = unsafe { copied(each.name) };
            ImageSnapshot { id: each.id, name, size: each.size, is_hidden: false }
        };
        let mut snapshots = Vec::from_iter(listed[..count].iter().map(copy));
        // SAFETY: librbd filled the list, and ended it.
        unsafe { (self.ceph.rbd_snap_list_end)(listed.as_mut_ptr()) };
        snapshots.sort_by_key(|snapshot| snapshot.id);
        snapshots.iter_mut().try_for_each(|snapshot| self.read_namespace(snapshot))?;
        Ok(snapshots)
    }

    /// One in the trash has been given a random name, and gets back the one that it had.
    fn read_namespace(&self, snapshot: &mut ImageSnapshot) -> Result<(), RbdError> {
        let (ceph, id, mut namespace) = (self.ceph, snapshot.id, sys::NAMESPACE_USER);
        // SAFETY: the image is open, and each call stays inside what it is given.
        unsafe {
            found("list the snapshots", (ceph.rbd_snap_get_namespace_type)(self.image, id, &mut namespace))?;
            if namespace == sys::NAMESPACE_TRASH {
                let read = |buffer, size| (ceph.rbd_snap_get_trash_namespace)(self.image, id, buffer, size);
                snapshot.name = filled("list the snapshots", read)?;
            }
        }
        snapshot.is_hidden = namespace != sys::NAMESPACE_USER;
        Ok(())
    }

    /// Makes a [view](Self::view) show another snapshot, or the image itself.
    pub fn turn_to(&mut self, snapshot: Option<&str>) -> Result<(), RbdError> {
        let name = snapshot.map(text);
        // SAFETY: the image is open, and the name is a C string or null.
        let code =
            unsafe { (self.ceph.rbd_snap_set)(self.image, name.as_deref().map_or(null(), CStr::as_ptr)) };
        checked("open a snapshot", code).map(drop)
    }

    /// Copies in all that a clone reads from its parent.
    pub fn flatten(&self) -> Result<(), RbdError> {
        // SAFETY: the image is open.
        checked("flatten the clone", unsafe { (self.ceph.rbd_flatten)(self.image) }).map(drop)
    }

    /// In whole objects, by the object map. Without a snapshot it is all that has data, a parent's too if asked for.
    pub fn written_since(&self, snapshot: Option<&str>, with_parent: bool) -> Result<u64, RbdError> {
        let mut bytes = 0;
        let mut add =
            |range: Range<u64>, has_data| bytes += if has_data { range.end - range.start } else { 0 };
        self.diff(snapshot, with_parent, true, &mut add)?;
        Ok(bytes.min(self.size()?))
    }

    /// Each range that has been written or discarded. It asks the OSDs, and does not rest on the object map.
    pub(crate) fn changes_since(&self, snapshot: &str, visit: Visit<'_>) -> Result<(), RbdError> {
        self.diff(Some(snapshot), false, false, visit)
    }

    fn diff(
        &self,
        since: Option<&str>,
        parent: bool,
        whole: bool,
        mut visit: Visit<'_>,
    ) -> Result<(), RbdError> {
        unsafe extern "C" fn relay(offset: u64, length: usize, has_data: c_int, visit: *mut c_void) -> c_int {
            // SAFETY: it is the closure below, and librbd makes one call at a time.
            let visit = unsafe { &mut *visit.cast::<Visit<'_>>() };
            visit(offset..offset + length as u64, has_data != 0);
            0
        }
        let (name, size, iterate) = (since.map(text), self.size()?, self.ceph.rbd_diff_iterate2);
        // librbd 16 ends the process if it is asked about no bytes.
        if size == 0 {
            return Ok(());
        }
        let (since, visit) = (name.as_deref().map_or(null(), CStr::as_ptr), (&raw mut visit).cast());
        // SAFETY: the image is open, the name is a C string or null, and the last callback comes before it returns.
        let code = unsafe { iterate(self.image, since, 0, size, parent.into(), whole.into(), relay, visit) };
        checked("list the changes", code).map(drop)
    }

    /// What lies beyond the end reads as zeroes.
    pub(crate) fn read(&self, offset: u64, buffer: &mut [u8]) -> Result<(), RbdError> {
        let length = self.size()?.saturating_sub(offset).min(buffer.len() as u64) as usize;
        buffer[length..].fill(0);
        if length == 0 {
            return Ok(());
        }
        // SAFETY: the image is open, and the buffer has that length.
        moved("read", length, unsafe {
            (self.ceph.rbd_read)(self.image, offset, length, buffer.as_mut_ptr().cast())
        })
    }

    pub(crate) fn write(&self, offset: u64, bytes: &[u8]) -> Result<(), RbdError> {
        // SAFETY: the image is open, and the buffer has that length.
        let written =
            unsafe { (self.ceph.rbd_write)(self.image, offset, bytes.len(), bytes.as_ptr().cast()) };
        moved("write", bytes.len(), written)
    }

    pub(crate) fn write_zeroes(&self, offset: u64, length: usize) -> Result<(), RbdError> {
        // SAFETY: the image is open.
        moved("write", length, unsafe { (self.ceph.rbd_write_zeroes)(self.image, offset, length, 0, 0) })
    }
}

fn moved(action: &'static str, length: usize, returned: isize) -> Result<(), RbdError> {
    match usize::try_from(returned) {
        Ok(moved) if moved == length => Ok(()),
        Ok(_) => Err(RbdError::Shrunk),
        Err(_) => Err(RbdError::of(action, -returned as i32)),
    }
}
