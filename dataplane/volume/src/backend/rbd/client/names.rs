//! Makes, renames and removes a pool's images. librbd takes several steps for each, and a death can come between.
#![allow(unsafe_code)]

use std::ffi::{CStr, CString, c_int};
use std::ptr::null_mut;

use super::{RadosClient, TEXT_BYTES_MAX, checked, found, text};
use crate::backend::rbd::RbdError;
use crate::backend::rbd::sys::{self, Handle};

impl RadosClient {
    pub fn create_image(&self, name: &str, size: u64) -> Result<(), RbdError> {
        let name = text(name);
        // SAFETY: the pool is open, the name is a C string, and the options live through the call.
        let create = |options| unsafe { (self.ceph.rbd_create4)(self.pool, name.as_ptr(), size, options) };
        checked("make the image", self.with_options(&[], create)).map(drop)
    }

    pub fn clone_image(&self, parent: &str, snapshot: &str, name: &str) -> Result<(), RbdError> {
        let (pool, [parent, snapshot, name]) = (self.pool, [parent, snapshot, name].map(text));
        // SAFETY: the pool is open, the names are C strings, and the options live through the call.
        let clone = |options| unsafe {
            (self.ceph.rbd_clone3)(pool, parent.as_ptr(), snapshot.as_ptr(), pool, name.as_ptr(), options)
        };
        checked("make the clone", self.with_options(&[(sys::OPTION_CLONE_FORMAT, 2)], clone)).map(drop)
    }

    /// These hold whatever the user's Ceph config says.
    fn with_options(&self, more: &[(c_int, u64)], call: impl FnOnce(Handle) -> c_int) -> c_int {
        let numbers = [(sys::OPTION_FORMAT, 2), (sys::OPTION_FEATURES, sys::FEATURES)];
        let (ceph, pool, mut options) = (self.ceph, text(&self.pool_name), null_mut());
        // SAFETY: the options are made, used and destroyed in that order. Each is given a value of its own type.
        unsafe {
            (ceph.rbd_image_options_create)(&mut options);
            for &(option, value) in numbers.iter().chain(more) {
                (ceph.rbd_image_options_set_uint64)(options, option, value);
            }
            (ceph.rbd_image_options_set_string)(options, sys::OPTION_DATA_POOL, pool.as_ptr());
            let code = call(options);
            (ceph.rbd_image_options_destroy)(options);
            code
        }
    }

    /// Of the image that `rbd ls` lists by this name.
    pub fn image_id(&self, name: &str) -> Result<Option<String>, RbdError> {
        let name = [&(name.len() as u32).to_le_bytes(), name.as_bytes()].concat();
        self.read_id(c"rbd_directory", c"dir_get_id", &name)
    }

    /// Ceph encodes a string as four bytes of length, and then the text.
    fn read_id(&self, object: &CStr, method: &CStr, input: &[u8]) -> Result<Option<String>, RbdError> {
        let mut answer = [0; TEXT_BYTES_MAX];
        let length = found("look an image up", self.call_class(object, method, input, &mut answer))?;
        Ok(length
            .map(|length| String::from_utf8_lossy(answer.get(4..length as usize).unwrap_or_default()).into()))
    }

    /// Also mends a rename between the two names, either way, that was cut short. It touches no other image, and
    /// returns false if this one has neither name.
    pub fn rename_image(&self, id: &str, from: &str, to: &str) -> Result<bool, RbdError> {
        let mut present = None;
        for name in [from, to] {
            if self.image_id(name)?.as_deref() == Some(id) {
                present = Some(name);
            } else if self.read_id(&id_object(name), c"get_id", &[])?.as_deref() == Some(id) {
                self.remove_id_object(name)?;
            }
        }
        if present == Some(from) {
            let (from, to) = (text(from), text(to));
            // SAFETY: the pool is open, and the names are C strings.
            checked("rename the image", unsafe {
                (self.ceph.rbd_rename)(self.pool, from.as_ptr(), to.as_ptr())
            })?;
        }
        Ok(present.is_some())
    }

    /// Also takes what is left of one that is half made or half removed, so the name must never be another's.
    pub fn remove_image(&self, name: &str) -> Result<(), RbdError> {
        let image = text(name);
        // SAFETY: the pool is open, and the name is a C string.
        found("remove the image", unsafe { (self.ceph.rbd_remove)(self.pool, image.as_ptr()) })?;
        self.remove_id_object(name)
    }

    fn remove_id_object(&self, name: &str) -> Result<(), RbdError> {
        let object = id_object(name);
        // SAFETY: the pool is open, and the name is a C string.
        found("remove an image's name", unsafe { (self.ceph.rados_remove)(self.pool, object.as_ptr()) })
            .map(drop)
    }
}

/// What librbd reads to open an image by name.
fn id_object(name: &str) -> CString {
    text(format!("rbd_id.{name}"))
}
