//! An open image: its size, its lock and its watchers.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr::{null, null_mut};
use std::sync::Arc;

use super::{REQUIRED, RadosClient, checked, copied, evicted, filled, found, header_of, text};
use crate::backend::rbd::RbdError;
use crate::backend::rbd::sys::{self, Ceph, Handle};

const SETTINGS_MAX: usize = 1024;
const WATCHERS_MAX: usize = 1024;
const NO_SNAPSHOT: u64 = u64::MAX - 1;
const HEARTBEAT: &CStr = c"rocewell.heartbeat";
const ANSWER_MILLISECONDS: u64 = 2000;

type Open = unsafe extern "C" fn(Handle, *const c_char, *mut Handle, *const c_char) -> c_int;

/// Unless it is read-only, it watches the image, and so shows in `rbd status`.
pub struct ImageHandle {
    pub(crate) client: Arc<RadosClient>,
    pub(in crate::backend::rbd) ceph: &'static Ceph,
    pub(crate) image: Handle,
    pub(crate) id: String,
    /// Each aligned run of so many bytes is in one object.
    pub(crate) stripe_unit: u64,
    /// As it was when it was opened.
    pub(crate) is_clone: bool,
}

// SAFETY: librbd locks for itself, and only `drop` ends the handle.
unsafe impl Send for ImageHandle {}
// SAFETY: as above.
unsafe impl Sync for ImageHandle {}

pub(super) extern "C" fn go_on(_: u64, _: u64, _: *mut c_void) -> c_int {
    0
}

impl ImageHandle {
    pub(crate) fn open(client: &Arc<RadosClient>, name: &str, read_only: bool) -> Result<Self, RbdError> {
        let open = if read_only { client.ceph.rbd_open_read_only } else { client.ceph.rbd_open };
        Self::open_with(open, client, name, None)
    }

    pub(crate) fn open_by_id(client: &Arc<RadosClient>, id: &str) -> Result<Self, RbdError> {
        Self::open_with(client.ceph.rbd_open_by_id, client, id, None)
    }

    /// The image with this id, or a snapshot of it, to read. It hears of no later change.
    pub fn view(client: &Arc<RadosClient>, id: &str, snapshot: Option<&str>) -> Result<Self, RbdError> {
        Self::open_with(client.ceph.rbd_open_by_id_read_only, client, id, snapshot)
    }

    fn open_with(
        open: Open,
        client: &Arc<RadosClient>,
        key: &str,
        at: Option<&str>,
    ) -> Result<Self, RbdError> {
        let (ceph, name, snapshot, mut image) = (client.ceph, text(key), at.map(text), null_mut());
        let snapshot = snapshot.as_deref().map_or(null(), CStr::as_ptr);
        // SAFETY: the pool is open, the names are C strings or null, and the handle is ours to fill.
        let opened =
            found("open the image", unsafe { open(client.pool, name.as_ptr(), &mut image, snapshot) })?;
        opened.ok_or_else(|| RbdError::NoImage {
            pool: client.pool_name.clone(),
            image: at.map_or(key.into(), |snapshot| format!("{key}@{snapshot}")),
        })?;
        let mut handle =
            Self { client: client.clone(), ceph, image, id: String::new(), stripe_unit: 0, is_clone: false };
        let mut overlap = 0;
        // SAFETY: the image is open, and each call stays inside what it is given.
        unsafe {
            handle.id = filled("name the image", |buffer, size| (ceph.rbd_get_id)(image, buffer, size))?;
            checked("read the layout", (ceph.rbd_get_stripe_unit)(image, &mut handle.stripe_unit))?;
            checked("read the layout", (ceph.rbd_get_overlap)(image, &mut overlap))?;
        }
        handle.is_clone = overlap > 0;
        Ok(handle)
    }

    /// The same on every machine, and after a rename.
    pub(crate) fn fingerprint(&self) -> String {
        format!("rbd:{}:{}:{}", self.client.cluster_id, self.client.pool_id(), self.id)
    }

    pub(crate) fn require_settings(&self, read_only: bool) -> Result<(), RbdError> {
        let mut features = 0;
        // SAFETY: the image is open.
        checked("read the features", unsafe { (self.ceph.rbd_get_features)(self.image, &mut features) })?;
        if !read_only && features & sys::FEATURE_EXCLUSIVE_LOCK == 0 {
            return Err(RbdError::NoLock);
        }
        let (mut settings, mut count) = (vec![sys::Setting::default(); SETTINGS_MAX], SETTINGS_MAX as c_int);
        // SAFETY: there is room for `count`. On success that many hold C strings, which are read and then freed.
        let overridden = unsafe {
            let listed = (self.ceph.rbd_config_image_list)(self.image, settings.as_mut_ptr(), &mut count);
            checked("list the image's settings", listed)?;
            let overridden = settings[..count as usize].iter().find_map(|setting| {
                let (name, value) = (copied(setting.name), copied(setting.value));
                REQUIRED.into_iter().find(|required| required.0 == name && required.1 != value)
            });
            (self.ceph.rbd_config_image_list_cleanup)(settings.as_mut_ptr(), count);
            overridden
        };
        overridden.map_or(Ok(()), |(name, needed)| Err(RbdError::Setting { name, needed }))
    }

    /// It asks the cluster only if librbd has heard of a change.
    pub fn size(&self) -> Result<u64, RbdError> {
        let mut size = 0;
        // SAFETY: the image is open.
        checked("read the size", unsafe { (self.ceph.rbd_get_size)(self.image, &mut size) }).map(|_| size)
    }

    /// What the image's header says, whatever librbd has heard.
    pub(crate) fn stored_size(&self) -> Result<u64, RbdError> {
        // `get_size` of cls_rbd takes a snapshot's id, and gives a byte for the objects' order and then the size.
        let (head, mut answer) = (NO_SNAPSHOT.to_le_bytes(), [0; 9]);
        let code = self.client.call_class(&header_of(&self.id), c"get_size", &head, &mut answer);
        let [_, size @ ..] = answer;
        checked("read the size", code).map(|_| u64::from_le_bytes(size))
    }

    /// Makes it at least so large.
    pub fn enlarge(&self, size: u64) -> Result<(), RbdError> {
        if self.size()? < size { self.resize(size, false) } else { Ok(()) }
    }

    /// Frees all that none of its snapshots holds.
    pub fn truncate(&self) -> Result<(), RbdError> {
        self.resize(0, true)
    }

    fn resize(&self, size: u64, may_shrink: bool) -> Result<(), RbdError> {
        // SAFETY: the image is open, and the callback uses no argument.
        let code = unsafe { (self.ceph.rbd_resize2)(self.image, size, may_shrink, go_on, null_mut()) };
        checked("resize the image", code).map(drop)
    }

    /// The address of the client that has the lock.
    pub(crate) fn holder(&self) -> Result<Option<String>, RbdError> {
        let (mut mode, mut owner, mut count) = (0, null_mut(), 1);
        // SAFETY: there is room for one owner. On success `count` are C strings, which are read and then freed.
        unsafe {
            let code = (self.ceph.rbd_lock_get_owners)(self.image, &mut mode, &mut owner, &mut count);
            if found("look at the lock", code)?.is_none() || count == 0 {
                return Ok(None);
            }
            let address = copied(owner);
            (self.ceph.rbd_lock_get_owners_cleanup)(&mut owner, count);
            Ok(Some(address))
        }
    }

    /// The addresses of the other clients that have it open. Ceph forgets one when it has not heard from it for 30 s.
    pub(crate) fn other_watchers(&self) -> Result<Vec<String>, RbdError> {
        let (mut watchers, mut count) = (vec![sys::Watcher::default(); WATCHERS_MAX], WATCHERS_MAX);
        // SAFETY: there is room for `count`. On success that many hold C strings, which are read and then freed.
        unsafe {
            let code = (self.ceph.rbd_watchers_list)(self.image, watchers.as_mut_ptr(), &mut count);
            checked("list the watchers", code)?;
            let own = (self.ceph.rados_get_instance_id)(self.client.cluster) as i64;
            let others = watchers[..count].iter().filter(|watcher| watcher.client != own);
            let addresses = others.map(|watcher| copied(watcher.address)).collect();
            (self.ceph.rbd_watchers_list_cleanup)(watchers.as_mut_ptr(), count);
            Ok(addresses)
        }
    }

    /// librbd takes the empty notice for a change of the header, which it then reads again.
    pub(crate) fn do_all_watchers_answer(&self) -> Result<bool, RbdError> {
        let (header, notify, notice) = (header_of(&self.id), self.ceph.rados_notify2, c"".as_ptr());
        // SAFETY: the pool is open, the name is a C string, and the notice is empty. Null outputs are not filled.
        let code = unsafe {
            notify(self.client.pool, header.as_ptr(), notice, 0, ANSWER_MILLISECONDS, null_mut(), null_mut())
        };
        if code == -libc::ETIMEDOUT { Ok(false) } else { checked("call the watchers", code).map(|_| true) }
    }

    /// False if another client was first. From now on librbd yields the lock to no client that asks.
    pub(crate) fn acquire(&self) -> Result<bool, RbdError> {
        // SAFETY: the image is open.
        let code = unsafe { (self.ceph.rbd_lock_acquire)(self.image, sys::LOCK_EXCLUSIVE) };
        if matches!(-code, libc::EROFS | libc::EBUSY | libc::EAGAIN) {
            return Ok(false);
        }
        checked("take the lock", code).map(|_| true)
    }

    pub(crate) fn release(&self) -> Result<(), RbdError> {
        // SAFETY: the image is open.
        checked("release the lock", unsafe { (self.ceph.rbd_lock_release)(self.image) }).map(drop)
    }

    /// Blocklists the holder for Ceph's usual hour and breaks its lock, unless that has changed hands.
    pub(crate) fn evict(&self, holder: &str) -> Result<(), RbdError> {
        let address = text(holder);
        // SAFETY: the image is open, and the address is a C string.
        let code = unsafe { (self.ceph.rbd_lock_break)(self.image, sys::LOCK_EXCLUSIVE, address.as_ptr()) };
        if matches!(-code, libc::EBUSY | libc::EAGAIN | libc::ENOENT) { Ok(()) } else { evicted(code) }
    }

    /// Empty if there has never been one.
    pub(crate) fn heartbeat(&self) -> Result<String, RbdError> {
        match self.client.attribute(&self.id, HEARTBEAT) {
            Err(error) if error.errno() == Some(libc::ERANGE) => Ok(String::new()),
            outcome => outcome,
        }
    }

    pub(crate) fn beat(&self, heartbeat: &str) -> Result<(), RbdError> {
        self.client.set_attribute(&self.id, HEARTBEAT, heartbeat)
    }
}

impl Drop for ImageHandle {
    fn drop(&mut self) {
        // SAFETY: it is closed once, before its client. That waits for its completions.
        unsafe { (self.ceph.rbd_close)(self.image) };
    }
}
