//! The sorted keys and values of one object, read and changed on condition that one key has a certain value.
#![allow(unsafe_code)]

use std::ffi::c_char;
use std::ptr::{null, null_mut};

use super::{RadosClient, checked, copied_bytes, text};
use crate::backend::rbd::{RbdError, sys};

/// An OSD gives no more at a time.
const PAGE_ENTRIES: u64 = 1024;

type Entries = Vec<(String, String)>;

impl RadosClient {
    /// The entries with this prefix that sort after `after`. Many are not read at one instant. It is `None` if
    /// there is no such object, or if it lacks the entry `guard`.
    pub fn read_omap(
        &self,
        object: &str,
        guard: Option<(&str, &str)>,
        prefix: &str,
        after: &str,
    ) -> Result<Option<Entries>, RbdError> {
        let mut entries = Entries::new();
        loop {
            let after = entries.last().map_or(after, |(key, _)| key);
            let Some((page, has_more)) = self.read_page(object, guard, prefix, after)? else {
                return Ok(None);
            };
            let is_last = !has_more || page.is_empty();
            entries.extend(page);
            if is_last {
                return Ok(Some(entries));
            }
        }
    }

    fn read_page(
        &self,
        object: &str,
        guard: Option<(&str, &str)>,
        prefix: &str,
        after: &str,
    ) -> Result<Option<(Entries, bool)>, RbdError> {
        let (ceph, [object, prefix, after]) = (self.ceph, [object, prefix, after].map(text));
        let (mut page, mut iterator, mut has_more, mut result) = (Entries::new(), null_mut(), 0, 0);
        let copy = |bytes: Vec<u8>| String::from_utf8_lossy(&bytes).into_owned();
        // SAFETY: the pool is open, and the operation copies its inputs. Its outputs live until it is released. What
        // the iterator gives has the lengths that it states, until it is ended.
        let code = unsafe {
            let operation = (ceph.rados_create_read_op)();
            if let Some((key, value)) = guard {
                let (key, bytes) = (text(key), value.as_ptr().cast());
                (ceph.rados_read_op_omap_cmp)(
                    operation,
                    key.as_ptr(),
                    sys::EQUAL,
                    bytes,
                    value.len(),
                    null_mut(),
                );
            }
            let (after, prefix, list) = (after.as_ptr(), prefix.as_ptr(), ceph.rados_read_op_omap_get_vals2);
            list(operation, after, prefix, PAGE_ENTRIES, &mut iterator, &mut has_more, &mut result);
            let code = (ceph.rados_read_op_operate)(operation, self.pool, object.as_ptr(), 0).min(0);
            let (mut key, mut value, mut key_length, mut length) = (null_mut(), null_mut(), 0, 0);
            while code == 0
                && (ceph.rados_omap_get_next2)(iterator, &mut key, &mut value, &mut key_length, &mut length)
                    == 0
                && !key.is_null()
            {
                page.push((copy(copied_bytes(key, key_length)), copy(copied_bytes(value, length))));
            }
            (ceph.rados_release_read_op)(operation);
            (ceph.rados_omap_get_end)(iterator);
            if code == 0 { result } else { code }
        };
        if matches!(-code, libc::ENOENT | libc::ECANCELED) {
            return Ok(None);
        }
        checked("read the pool's records", code).map(|_| Some((page, has_more != 0)))
    }

    /// Sets or removes all of these, or none. It returns false if the object lacks the entry `guard`. Without a
    /// guard it makes the object, and returns false if that exists.
    pub fn write_omap(
        &self,
        object: &str,
        guard: Option<(&str, &str)>,
        entries: &[(String, Option<String>)],
    ) -> Result<bool, RbdError> {
        let (ceph, object) = (self.ceph, text(object));
        // SAFETY: the pool is open, and the operation copies its inputs: C strings, and values of the lengths given.
        let code = unsafe {
            let operation = (ceph.rados_create_write_op)();
            match guard {
                Some((key, value)) => {
                    let (key, bytes, compare) =
                        (text(key), value.as_ptr().cast(), ceph.rados_write_op_omap_cmp);
                    compare(operation, key.as_ptr(), sys::EQUAL, bytes, value.len(), null_mut());
                }
                None => (ceph.rados_write_op_create)(operation, sys::CREATE_EXCLUSIVE, null()),
            }
            for (key, value) in entries {
                let key = text(key);
                match value {
                    Some(value) => {
                        let bytes = value.as_ptr().cast::<c_char>();
                        (ceph.rados_write_op_omap_set)(operation, &key.as_ptr(), &bytes, &value.len(), 1);
                    }
                    None => (ceph.rados_write_op_omap_rm_keys)(operation, &key.as_ptr(), 1),
                }
            }
            let code = (ceph.rados_write_op_operate)(operation, self.pool, object.as_ptr(), null_mut(), 0);
            (ceph.rados_release_write_op)(operation);
            code
        };
        if matches!(-code, libc::ENOENT | libc::ECANCELED | libc::EEXIST) {
            return Ok(false);
        }
        checked("write the pool's records", code).map(|_| true)
    }
}
