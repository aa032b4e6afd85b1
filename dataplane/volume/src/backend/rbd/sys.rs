//! The part of librados and librbd that we use, loaded at run time so that the program starts without them.
#![allow(unsafe_code)]

use std::ffi::{c_char, c_int, c_void};
use std::sync::OnceLock;

use libloading::Library;

use super::RbdError;

/// It depends on librados, so opening it finds the functions of both.
const LIBRARY: &str = "librbd.so.1";

pub(super) const FEATURE_EXCLUSIVE_LOCK: u64 = 1 << 2;
/// Layering, the exclusive lock, the object map, fast diff and deep flatten.
pub(super) const FEATURES: u64 = 1 | FEATURE_EXCLUSIVE_LOCK | 1 << 3 | 1 << 4 | 1 << 5;
pub(super) const LOCK_EXCLUSIVE: c_int = 0;
pub(super) const OPTION_FORMAT: c_int = 0;
pub(super) const OPTION_FEATURES: c_int = 1;
pub(super) const OPTION_DATA_POOL: c_int = 10;
pub(super) const OPTION_CLONE_FORMAT: c_int = 12;
pub(super) const SKIP_QUIESCE: u32 = 1;
pub(super) const NAMESPACE_USER: c_int = 0;
pub(super) const NAMESPACE_TRASH: c_int = 2;
pub(super) const CREATE_EXCLUSIVE: c_int = 1;
/// `LIBRADOS_CMPXATTR_OP_EQ`
pub(super) const EQUAL: u8 = 1;

/// A cluster, pool, image, completion, operation, iterator or set of options.
pub(super) type Handle = *mut c_void;
type Text = *const c_char;
type Output = *mut *mut c_char;
type Callback = unsafe extern "C" fn(Handle, *mut c_void);
type Progress = unsafe extern "C" fn(u64, u64, *mut c_void) -> c_int;
type Extent = unsafe extern "C" fn(u64, usize, c_int, *mut c_void) -> c_int;

/// `rbd_image_watcher_t`
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub(super) struct Watcher {
    pub address: *mut c_char,
    pub client: i64,
    cookie: u64,
}

/// `rbd_snap_info_t`
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub(super) struct Snapshot {
    pub id: u64,
    pub size: u64,
    pub name: Text,
}

/// `rbd_config_option_t`
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub(super) struct Setting {
    pub name: *mut c_char,
    pub value: *mut c_char,
    source: c_int,
}

macro_rules! functions {
    ($($name:ident($($argument:ty),*) $(-> $result:ty)?;)+) => {
        pub(super) struct Ceph {
            $(pub $name: unsafe extern "C" fn($($argument),*) $(-> $result)?,)+
        }

        impl Ceph {
            fn find() -> Result<Self, libloading::Error> {
                // SAFETY: the soname fixes the signatures below, and the libraries' initialisers have no
                // preconditions. They are never unloaded, so the pointers stay good.
                unsafe {
                    let library = std::mem::ManuallyDrop::new(Library::new(LIBRARY)?);
                    Ok(Self { $($name: *library.get(stringify!($name).as_bytes())?,)+ })
                }
            }
        }
    };
}

functions! {
    rados_create(*mut Handle, Text) -> c_int;
    rados_conf_read_file(Handle, Text) -> c_int;
    rados_conf_set(Handle, Text, Text) -> c_int;
    rados_conf_get(Handle, Text, *mut c_char, usize) -> c_int;
    rados_connect(Handle) -> c_int;
    rados_shutdown(Handle);
    rados_cluster_fsid(Handle, *mut c_char, usize) -> c_int;
    rados_getaddrs(Handle, Output) -> c_int;
    rados_get_instance_id(Handle) -> u64;
    rados_buffer_free(*mut c_char);
    rados_wait_for_latest_osdmap(Handle) -> c_int;
    rados_mon_command(Handle, *const Text, usize, Text, usize, Output, *mut usize, Output, *mut usize) -> c_int;
    rados_ioctx_create(Handle, Text, *mut Handle) -> c_int;
    rados_ioctx_destroy(Handle);
    rados_ioctx_get_id(Handle) -> i64;
    rados_set_pool_full_try(Handle);
    rados_exec(Handle, Text, Text, Text, Text, usize, *mut c_char, usize) -> c_int;
    rados_getxattr(Handle, Text, Text, *mut c_char, usize) -> c_int;
    rados_setxattr(Handle, Text, Text, Text, usize) -> c_int;
    rados_remove(Handle, Text) -> c_int;
    rados_notify2(Handle, Text, Text, c_int, u64, Output, *mut usize) -> c_int;

    rados_create_read_op() -> Handle;
    rados_read_op_omap_cmp(Handle, Text, u8, Text, usize, *mut c_int);
    rados_read_op_omap_get_vals2(Handle, Text, Text, u64, *mut Handle, *mut u8, *mut c_int);
    rados_read_op_operate(Handle, Handle, Text, c_int) -> c_int;
    rados_release_read_op(Handle);
    rados_omap_get_next2(Handle, Output, Output, *mut usize, *mut usize) -> c_int;
    rados_omap_get_end(Handle);
    rados_create_write_op() -> Handle;
    rados_write_op_create(Handle, c_int, Text);
    rados_write_op_omap_cmp(Handle, Text, u8, Text, usize, *mut c_int);
    rados_write_op_omap_set(Handle, *const Text, *const Text, *const usize, usize);
    rados_write_op_omap_rm_keys(Handle, *const Text, usize);
    rados_write_op_operate(Handle, Handle, Text, *mut c_void, c_int) -> c_int;
    rados_release_write_op(Handle);

    rbd_image_options_create(*mut Handle);
    rbd_image_options_set_uint64(Handle, c_int, u64) -> c_int;
    rbd_image_options_set_string(Handle, c_int, Text) -> c_int;
    rbd_image_options_destroy(Handle);
    rbd_create4(Handle, Text, u64, Handle) -> c_int;
    rbd_clone3(Handle, Text, Text, Handle, Text, Handle) -> c_int;
    rbd_rename(Handle, Text, Text) -> c_int;
    rbd_remove(Handle, Text) -> c_int;

    rbd_open(Handle, Text, *mut Handle, Text) -> c_int;
    rbd_open_read_only(Handle, Text, *mut Handle, Text) -> c_int;
    rbd_open_by_id(Handle, Text, *mut Handle, Text) -> c_int;
    rbd_open_by_id_read_only(Handle, Text, *mut Handle, Text) -> c_int;
    rbd_close(Handle) -> c_int;
    rbd_get_id(Handle, *mut c_char, usize) -> c_int;
    rbd_get_size(Handle, *mut u64) -> c_int;
    rbd_get_stripe_unit(Handle, *mut u64) -> c_int;
    rbd_get_overlap(Handle, *mut u64) -> c_int;
    rbd_get_features(Handle, *mut u64) -> c_int;
    rbd_resize2(Handle, u64, bool, Progress, *mut c_void) -> c_int;
    rbd_config_image_list(Handle, *mut Setting, *mut c_int) -> c_int;
    rbd_config_image_list_cleanup(*mut Setting, c_int);
    rbd_watchers_list(Handle, *mut Watcher, *mut usize) -> c_int;
    rbd_watchers_list_cleanup(*mut Watcher, usize);
    rbd_lock_acquire(Handle, c_int) -> c_int;
    rbd_lock_release(Handle) -> c_int;
    rbd_lock_break(Handle, c_int, Text) -> c_int;
    rbd_lock_get_owners(Handle, *mut c_int, *mut *mut c_char, *mut usize) -> c_int;
    rbd_lock_get_owners_cleanup(*mut *mut c_char, usize);

    rbd_snap_create2(Handle, Text, u32, Progress, *mut c_void) -> c_int;
    rbd_snap_remove_by_id(Handle, u64) -> c_int;
    rbd_snap_list(Handle, *mut Snapshot, *mut c_int) -> c_int;
    rbd_snap_list_end(*mut Snapshot);
    rbd_snap_get_namespace_type(Handle, u64, *mut c_int) -> c_int;
    rbd_snap_get_trash_namespace(Handle, u64, *mut c_char, usize) -> c_int;
    rbd_snap_set(Handle, Text) -> c_int;
    rbd_flatten(Handle) -> c_int;
    rbd_diff_iterate2(Handle, Text, u64, u64, u8, u8, Extent, *mut c_void) -> c_int;
    rbd_read(Handle, u64, usize, *mut c_char) -> isize;
    rbd_write(Handle, u64, usize, Text) -> isize;
    rbd_write_zeroes(Handle, u64, usize, c_int, c_int) -> isize;

    rbd_aio_create_completion(*mut c_void, Callback, *mut Handle) -> c_int;
    rbd_aio_get_return_value(Handle) -> isize;
    rbd_aio_release(Handle);
    rbd_aio_read(Handle, u64, usize, *mut c_char, Handle) -> c_int;
    rbd_aio_write(Handle, u64, usize, Text, Handle) -> c_int;
    rbd_aio_discard(Handle, u64, u64, Handle) -> c_int;
    rbd_aio_write_zeroes(Handle, u64, usize, Handle, c_int, c_int) -> c_int;
    rbd_aio_flush(Handle, Handle) -> c_int;
}

/// A failure is not remembered, so installing the library needs no restart.
pub(super) fn load() -> Result<&'static Ceph, RbdError> {
    static LOADED: OnceLock<Ceph> = OnceLock::new();
    if let Some(ceph) = LOADED.get() {
        return Ok(ceph);
    }
    let ceph = Ceph::find().map_err(|error| RbdError::Library(error.to_string()))?;
    Ok(LOADED.get_or_init(|| ceph))
}
