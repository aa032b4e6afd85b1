//! Keeps an object's bodies on disk while it is read, even if it is replaced meanwhile.

use std::collections::HashMap;
use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use super::bodies::{Bodies, path_of};
use super::records::{Body, BodyId, Object};
use super::{Result, StoreError, cannot};

pub struct Leases {
    bodies: Arc<Bodies>,
    leased: Mutex<HashMap<BodyId, Lease>>,
}

#[derive(Default)]
struct Lease {
    readers: usize,
    is_delete_pending: bool,
}

impl Leases {
    pub fn new(bodies: Arc<Bodies>) -> Arc<Self> {
        Arc::new(Self { bodies, leased: Mutex::default() })
    }

    fn lock(&self) -> MutexGuard<'_, HashMap<BodyId, Lease>> {
        self.leased.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The lock is held while `look_up` runs, so what it finds cannot be deleted before it is leased.
    pub fn take(
        self: &Arc<Self>,
        key: &str,
        look_up: impl FnOnce() -> Result<Option<Object>>,
    ) -> Result<Option<Reader>> {
        let mut leased = self.lock();
        Ok(look_up()?.map(|object| {
            object.bodies.iter().for_each(|body| leased.entry(body.id).or_default().readers += 1);
            Reader { key: key.to_owned(), object, open: None, leases: self.clone() }
        }))
    }

    /// False for a body that is being read, and otherwise what `judge` says.
    pub fn unless_leased(&self, body: BodyId, judge: impl FnOnce() -> Result<bool>) -> Result<bool> {
        let leased = self.lock();
        Ok(!leased.contains_key(&body) && judge()?)
    }

    /// For bodies that have just lost their names. Each is deleted now, or by its last reader.
    pub fn delete_when_unread(&self, bodies: &[Body]) {
        let mut leased = self.lock();
        let is_unread =
            |body: &&Body| leased.get_mut(&body.id).map(|lease| lease.is_delete_pending = true).is_none();
        let unread = Vec::from_iter(bodies.iter().filter(is_unread));
        drop(leased);
        unread.into_iter().for_each(|body| self.bodies.delete(body.id));
    }
}

/// One version of an object. Dropping it can block.
pub struct Reader {
    key: String,
    object: Object,
    /// The body that was read last, and its place in the object.
    open: Option<(File, Range<u64>)>,
    leases: Arc<Leases>,
}

impl Reader {
    pub fn object(&self) -> &Object {
        &self.object
    }

    /// Each body's place in the object.
    pub fn body_ranges(&self) -> impl Iterator<Item = Range<u64>> {
        self.object.bodies.iter().scan(0, |end, body| Some(std::mem::replace(end, *end + body.size)..*end))
    }

    fn locate(&self, offset: u64) -> Option<(Range<u64>, Body)> {
        let mut bodies = self.body_ranges().zip(self.object.bodies.iter().copied());
        bodies.find(|(extent, _)| extent.contains(&offset))
    }

    fn body_at(&self, offset: u64) -> Result<(File, Range<u64>)> {
        let (extent, body) = self.locate(offset).ok_or(StoreError::Damaged("an object's list of bodies"))?;
        Ok((self.leases.bodies.read(body).inspect_err(|error| self.note(offset, error))?, extent))
    }

    /// For a failure to read the object at `offset`, which the bucket's status is to show.
    pub fn note(&self, offset: u64, error: &StoreError) {
        if let Some((extent, body)) = self.locate(offset) {
            log::error!(key = self.key.as_str(), file = path_of(body.id).as_str(); "an object cannot be read: {error}");
            self.leases.bodies.failures.note_unreadable(body, offset - extent.start);
        }
    }

    /// Takes off the front of `range` all that one file holds, and gives that file and the place in it.
    pub fn next_extent(&self, range: &mut Range<u64>) -> Result<Option<(File, Range<u64>)>> {
        if range.is_empty() {
            return Ok(None);
        }
        let (file, extent) = self.body_at(range.start)?;
        let start = std::mem::replace(&mut range.start, range.end.min(extent.end));
        Ok(Some((file, start - extent.start..range.start - extent.start)))
    }

    /// Takes up to `most` bytes off the front of `range`, which lies in the object. `None` once it is empty.
    pub fn next_chunk(&mut self, range: &mut Range<u64>, most: usize) -> Result<Option<Vec<u8>>> {
        if range.is_empty() {
            return Ok(None);
        }
        let mut chunk = vec![0; (range.end - range.start).min(most as u64) as usize];
        let length = self.read(range, &mut chunk)?;
        chunk.truncate(length);
        Ok(Some(chunk))
    }

    /// The same, into `buffer`, of a range that is not empty. Returns how many bytes it took.
    pub fn read(&mut self, range: &mut Range<u64>, buffer: &mut [u8]) -> Result<usize> {
        let (file, extent) = match self.open.take().filter(|(_, extent)| extent.contains(&range.start)) {
            Some(open) => open,
            None => self.body_at(range.start)?,
        };
        let length = (range.end.min(extent.end) - range.start).min(buffer.len() as u64);
        let (buffer, offset) = (&mut buffer[..length as usize], range.start - extent.start);
        let read = self.leases.bodies.failures.timed(|| file.read_exact_at(buffer, offset));
        read.map_err(cannot("read a body")).inspect_err(|error| self.note(range.start, error))?;
        range.start += length;
        self.open = Some((file, extent));
        Ok(buffer.len())
    }
}

impl Drop for Reader {
    fn drop(&mut self) {
        let (mut leased, mut to_delete) = (self.leases.lock(), Vec::new());
        for Body { id, .. } in &self.object.bodies {
            let lease = leased.get_mut(id).expect("it was leased");
            lease.readers -= 1;
            if lease.readers == 0 && leased.remove(id).is_some_and(|lease| lease.is_delete_pending) {
                to_delete.push(*id);
            }
        }
        drop(leased);
        to_delete.into_iter().for_each(|id| self.leases.bodies.delete(id));
    }
}
