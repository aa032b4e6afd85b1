//! A RADOS client of one pool. Every call here can block for as long as the cluster likes.
#![allow(unsafe_code)]

mod content;
mod image;
mod names;
mod omap;

use std::ffi::{CStr, CString, c_char, c_int};
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::ptr::null_mut;
use std::sync::Arc;

pub use self::content::ImageSnapshot;
pub use self::image::ImageHandle;
use super::RbdError;
use super::error::BLOCKLISTED;
use super::sys::{self, Ceph, Handle};

/// The user's Ceph config may change these.
const DEFAULTS: [(&str, &str); 5] = [
    ("err_to_stderr", "false"),
    ("client_mount_timeout", "5"),
    // Task shares bound what is in flight. A throttle would hold the heartbeat back behind a slow OSD's data.
    ("objecter_inflight_ops", "0"),
    ("objecter_inflight_op_bytes", "0"),
    // Nobody touches a buffer while its write is out.
    ("rbd_disable_zero_copy_writes", "false"),
];

/// With these as they are, a removed image's space is freed.
const REMOVAL: [(&str, &str); 2] =
    [("rbd_move_to_trash_on_remove", "false"), ("rbd_move_parent_to_trash_on_remove", "false")];

/// What the promises rest on. Only an override on the pool or the image can undo these, and that is refused.
const REQUIRED: [(&str, &str); 7] = [
    ("rbd_cache", "false"),
    ("rbd_persistent_cache_mode", "disabled"),
    ("rbd_non_blocking_aio", "true"),
    ("rbd_read_from_replica_policy", "default"),
    ("rbd_clone_copy_on_read", "false"),
    ("rbd_blocklist_on_break_lock", "true"),
    // With any other value, librados 16 fails to blocklist at all.
    ("rbd_blocklist_expire_seconds", "0"),
];

/// A frozen gateway that woke after Ceph's own hour would be heard again.
const BLOCKLIST_SECONDS: u32 = 30 * 24 * 3600;
const TIMEOUTS: [&str; 2] = ["rados_mon_op_timeout", "rados_osd_op_timeout"];
const TEXT_BYTES_MAX: usize = 1024;

/// A handle is null until it is open.
pub struct RadosClient {
    pub(super) ceph: &'static Ceph,
    cluster: Handle,
    pool: Handle,
    pool_name: String,
    pub(super) cluster_id: String,
    /// Dropped once Ceph has been told that the client is gone.
    pub(super) liveness: Arc<()>,
}

// SAFETY: librados and librbd lock for themselves, and only `drop` ends a handle.
unsafe impl Send for RadosClient {}
// SAFETY: as above.
unsafe impl Sync for RadosClient {}

impl RadosClient {
    /// For a client that writes: a write that timed out could still land, after the next.
    pub const NO_TIMEOUT: u32 = 0;

    /// `user` is without `client.` in front. Ceph's threads inherit the caller's CPUs.
    pub fn connect(
        config: &Path,
        user: &str,
        pool: &str,
        timeout_seconds: u32,
    ) -> Result<Arc<Self>, RbdError> {
        let mut client = RadosClient {
            ceph: sys::load()?,
            cluster: null_mut(),
            pool: null_mut(),
            pool_name: pool.into(),
            cluster_id: String::new(),
            liveness: Arc::default(),
        };
        client.configure(config, user, timeout_seconds)?;
        client.authenticate(config, user)?;
        client.open_pool()?;
        Ok(Arc::new(client))
    }

    fn configure(&mut self, config: &Path, user: &str, timeout_seconds: u32) -> Result<(), RbdError> {
        let (user, path) = (text(user), text(config.as_os_str().as_bytes()));
        // SAFETY: the name is a C string, and the handle is ours to fill.
        checked("make a client", unsafe { (self.ceph.rados_create)(&mut self.cluster, user.as_ptr()) })?;
        DEFAULTS.iter().try_for_each(|(name, value)| self.set(name, value))?;
        // SAFETY: the cluster is open, and the path is a C string.
        if let code @ ..0 = unsafe { (self.ceph.rados_conf_read_file)(self.cluster, path.as_ptr()) } {
            return Err(RbdError::Config { path: config.into(), errno: -code });
        }
        TIMEOUTS.iter().try_for_each(|name| self.set(name, &timeout_seconds.to_string()))?;
        REQUIRED.iter().chain(&REMOVAL).try_for_each(|(name, value)| self.set(name, value))
    }

    fn authenticate(&self, config: &Path, user: &str) -> Result<(), RbdError> {
        // SAFETY: the cluster is open.
        let connected = checked("connect", unsafe { (self.ceph.rados_connect)(self.cluster) });
        let Err(error) = connected else { return Ok(()) };
        let (user, keyring) = (user.to_owned(), self.get(c"keyring"));
        Err(match error.errno() {
            // Ceph refuses a client that has no key just as it does one that has the wrong one.
            _ if error.is_refusal() && self.has_key(&user) => RbdError::WrongKey { user, keyring },
            _ if error.is_refusal() => RbdError::NoKey { user, keyring },
            Some(_) if self.get(c"mon_host").is_empty() => RbdError::NoMonitor(config.into()),
            Some(libc::ENOENT | libc::EIO | libc::EOPNOTSUPP) => RbdError::NoKey { user, keyring },
            _ => error,
        })
    }

    fn has_key(&self, user: &str) -> bool {
        let names_it =
            |path| fs::read_to_string(path).is_ok_and(|keys| keys.contains(&format!("[client.{user}]")));
        self.get(c"keyring").split(',').any(names_it)
            || !self.get(c"key").is_empty()
            || !self.get(c"keyfile").is_empty()
    }

    fn open_pool(&mut self) -> Result<(), RbdError> {
        let (ceph, name) = (self.ceph, text(&self.pool_name));
        // SAFETY: the cluster is connected, the name is a C string, and the handle is ours to fill.
        let opened = unsafe { (ceph.rados_ioctx_create)(self.cluster, name.as_ptr(), &mut self.pool) };
        found("open the pool", opened)?.ok_or_else(|| RbdError::NoPool(self.pool_name.clone()))?;
        // Otherwise a full pool would hold the heartbeat and the lock back, and with them every read.
        // SAFETY: the pool is open.
        unsafe { (ceph.rados_set_pool_full_try)(self.pool) };
        // SAFETY: the call stays inside the buffer.
        let name_cluster = |buffer, size| unsafe { (ceph.rados_cluster_fsid)(self.cluster, buffer, size) };
        self.cluster_id = filled("name itself", name_cluster)?;
        Ok(())
    }

    fn set(&self, name: &str, value: &str) -> Result<(), RbdError> {
        let (name, value) = (text(name), text(value));
        // SAFETY: the cluster is open, and both are C strings.
        let code = unsafe { (self.ceph.rados_conf_set)(self.cluster, name.as_ptr(), value.as_ptr()) };
        checked("take a setting", code).map(drop)
    }

    fn get(&self, name: &CStr) -> String {
        // SAFETY: the cluster is open, and the call stays inside the buffer.
        let get =
            |buffer, size| unsafe { (self.ceph.rados_conf_get)(self.cluster, name.as_ptr(), buffer, size) };
        filled("show a setting", get).unwrap_or_default()
    }

    pub fn pool_id(&self) -> i64 {
        // SAFETY: the pool is open.
        unsafe { (self.ceph.rados_ioctx_get_id)(self.pool) }
    }

    /// What [`Self::blocklist`] takes.
    pub fn address(&self) -> Result<String, RbdError> {
        let mut address = null_mut();
        // SAFETY: the cluster is connected. On success the output is a C string, which is read and then freed.
        unsafe {
            checked("name this client", (self.ceph.rados_getaddrs)(self.cluster, &mut address))?;
            let copy = copied(address);
            (self.ceph.rados_buffer_free)(address);
            Ok(copy)
        }
    }

    /// An OSD then catches up with every blocklisting so far before it serves us, whoever did it.
    pub fn learn_latest_map(&self) -> Result<(), RbdError> {
        // SAFETY: the cluster is connected.
        checked("send its map", unsafe { (self.ceph.rados_wait_for_latest_osdmap)(self.cluster) }).map(drop)
    }

    /// Only for a gateway: another client may have other images too, as all of a kernel's share one.
    pub fn blocklist(&self, address: &str) -> Result<(), RbdError> {
        let command = format!(
            r#"{{"prefix": "osd blocklist", "blocklistop": "add", "addr": {address:?}, "expire": {BLOCKLIST_SECONDS}.0}}"#
        );
        evicted(self.ask_monitor(&command).0)
    }

    /// The JSON of `ceph df detail`.
    pub fn usage_report(&self) -> Result<Vec<u8>, RbdError> {
        let (code, report) = self.ask_monitor(r#"{"prefix": "df", "detail": "detail", "format": "json"}"#);
        checked("report its usage", code).map(|_| report)
    }

    fn ask_monitor(&self, command: &str) -> (c_int, Vec<u8>) {
        let (command, mut output, mut length) = (text(command), null_mut(), 0);
        let (commands, send, input) = ([command.as_ptr()], self.ceph.rados_mon_command, c"".as_ptr());
        // SAFETY: the cluster is connected, and there is one command. Null outputs are not filled. The other is null,
        // or has that length, and is read and then freed.
        unsafe {
            let code = send(
                self.cluster,
                commands.as_ptr(),
                1,
                input,
                0,
                &mut output,
                &mut length,
                null_mut(),
                null_mut(),
            );
            let answer = copied_bytes(output, length);
            (self.ceph.rados_buffer_free)(output);
            (code, answer)
        }
    }

    /// Of an image's header object, so it goes when the image does, and no copy or clone has it. Empty if it is unset.
    pub(super) fn attribute(&self, image_id: &str, name: &CStr) -> Result<String, RbdError> {
        self.long_attribute(image_id, name, TEXT_BYTES_MAX)
    }

    pub(super) fn long_attribute(
        &self,
        image_id: &str,
        name: &CStr,
        bytes_max: usize,
    ) -> Result<String, RbdError> {
        let header = header_of(image_id);
        // SAFETY: the pool is open, the names are C strings, and the call stays inside the buffer.
        let read = |buffer, size| unsafe {
            (self.ceph.rados_getxattr)(self.pool, header.as_ptr(), name.as_ptr(), buffer, size)
        };
        match filled_up_to(bytes_max, "read the image's header", read) {
            Err(error) if error.errno() == Some(libc::ENODATA) => Ok(String::new()),
            outcome => outcome,
        }
    }

    pub(super) fn set_attribute(&self, image_id: &str, name: &CStr, value: &str) -> Result<(), RbdError> {
        let (header, bytes) = (header_of(image_id), value.as_ptr().cast());
        // SAFETY: the pool is open, the names are C strings, and the value has that length.
        let code = unsafe {
            (self.ceph.rados_setxattr)(self.pool, header.as_ptr(), name.as_ptr(), bytes, value.len())
        };
        checked("write the image's header", code).map(drop)
    }

    /// Calls a method of cls_rbd, and returns the length of its answer.
    fn call_class(&self, object: &CStr, method: &CStr, input: &[u8], answer: &mut [u8]) -> c_int {
        let (object, class, method) = (object.as_ptr(), c"rbd".as_ptr(), method.as_ptr());
        let (from, to) = (input.as_ptr().cast(), answer.as_mut_ptr().cast());
        // SAFETY: the pool is open, the names are C strings, and both buffers have the lengths given.
        unsafe {
            (self.ceph.rados_exec)(self.pool, object, class, method, from, input.len(), to, answer.len())
        }
    }
}

impl Drop for RadosClient {
    fn drop(&mut self) {
        // SAFETY: each handle is ended once, before the one that it came from. Every image holds its client.
        unsafe {
            if !self.pool.is_null() {
                (self.ceph.rados_ioctx_destroy)(self.pool);
            }
            if !self.cluster.is_null() {
                (self.ceph.rados_shutdown)(self.cluster);
            }
        }
    }
}

fn header_of(image_id: &str) -> CString {
    text(format!("rbd_header.{image_id}"))
}

/// Text with a NUL in it becomes empty, which names nothing.
fn text(bytes: impl AsRef<[u8]>) -> CString {
    CString::new(bytes.as_ref()).unwrap_or_default()
}

/// # Safety
/// `text` is a C string.
unsafe fn copied(text: *const c_char) -> String {
    // SAFETY: the caller's promise.
    unsafe { CStr::from_ptr(text) }.to_string_lossy().into_owned()
}

/// # Safety
/// `bytes` is null, or has that length.
unsafe fn copied_bytes(bytes: *const c_char, length: usize) -> Vec<u8> {
    if bytes.is_null() {
        return Vec::new();
    }
    // SAFETY: the caller's promise.
    unsafe { std::slice::from_raw_parts(bytes.cast(), length) }.to_vec()
}

fn checked(action: &'static str, code: c_int) -> Result<c_int, RbdError> {
    if code < 0 { Err(RbdError::of(action, -code)) } else { Ok(code) }
}

fn evicted(code: c_int) -> Result<(), RbdError> {
    match -code {
        0 => Ok(()),
        BLOCKLISTED => Err(RbdError::Fenced),
        errno => Err(RbdError::Eviction(errno)),
    }
}

fn found(action: &'static str, code: c_int) -> Result<Option<c_int>, RbdError> {
    if code == -libc::ENOENT { Ok(None) } else { checked(action, code).map(Some) }
}

/// The text that `fill` puts in a buffer.
fn filled(action: &'static str, fill: impl FnOnce(*mut c_char, usize) -> c_int) -> Result<String, RbdError> {
    filled_up_to(TEXT_BYTES_MAX, action, fill)
}

fn filled_up_to(
    bytes_max: usize,
    action: &'static str,
    fill: impl FnOnce(*mut c_char, usize) -> c_int,
) -> Result<String, RbdError> {
    let mut buffer = vec![0; bytes_max + 1];
    checked(action, fill(buffer.as_mut_ptr().cast(), bytes_max))?;
    Ok(CStr::from_bytes_until_nul(&buffer).unwrap_or_default().to_string_lossy().into_owned())
}
