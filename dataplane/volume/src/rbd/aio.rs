//! Gives a core's calls to librbd, whose threads put the answers on that core's ring.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::Arc;

use rocewell_engine::Time;

use super::error::BLOCKLISTED;
use super::keeper::Shared;
use super::sys::{self, Ceph, Handle};
use super::{Barred, Pass, Rbd};
use crate::VolumeError;
use crate::file::Action;
use crate::issuer::{Issuer, Mailbox};
use crate::task::TaskKey;

/// One image on one core.
pub(crate) struct RbdCalls(Arc<Shared>);

/// Belongs to librbd from a call until its callback.
struct Pending {
    ceph: &'static Ceph,
    mailbox: Mailbox,
    key: TaskKey,
    /// librbd counts the bytes of a read only.
    written: Option<u32>,
}

impl RbdCalls {
    pub(crate) fn new(rbd: &Rbd) -> Self {
        Self(rbd.shared.clone())
    }

    pub(crate) fn enter(&self) -> Result<Pass, Barred> {
        self.0.gate.enter(Time::now())
    }

    /// It queues the call and returns. Exactly one answer follows.
    pub(crate) fn issue(&self, key: TaskKey, offset: u64, action: Action, issuer: &mut Issuer) {
        let (ceph, image) = (self.0.session.ceph, self.0.session.image);
        let written = if let Action::Write(span) = action { Some(span.len() as u32) } else { None };
        let pending = Box::new(Pending { ceph, mailbox: issuer.expect_mail(), key, written });
        let mut completion = null_mut();
        // SAFETY: the image is open, and closing it waits for its completions. A span stays mapped and
        // untouched until the answer. These calls return 0, and report every failure through the completion.
        unsafe {
            (ceph.rbd_aio_create_completion)(Box::into_raw(pending).cast(), complete, &mut completion);
            match action {
                Action::Read(span) | Action::ReadCached(span) => {
                    (ceph.rbd_aio_read)(image, offset, span.len(), span.as_ptr().cast(), completion)
                }
                Action::Write(span) => {
                    (ceph.rbd_aio_write)(image, offset, span.len(), span.as_ptr().cast(), completion)
                }
                Action::Sync => (ceph.rbd_aio_flush)(image, completion),
                Action::Zero { deallocate, length } => {
                    let flags = if deallocate { 0 } else { sys::ZEROES_THICK };
                    (ceph.rbd_aio_write_zeroes)(image, offset, length as usize, completion, flags, 0)
                }
                Action::Discard { length } => (ceph.rbd_aio_discard)(image, offset, length, completion),
            };
        }
    }

    /// librbd answers `EROFS` to a write for which it has no lock.
    pub(crate) fn explain(&self, errno: i32) -> VolumeError {
        if !matches!(errno, BLOCKLISTED | libc::EROFS) {
            return VolumeError::from_errno(errno);
        }
        self.0.report_refusal(errno);
        VolumeError::Elsewhere
    }
}

unsafe extern "C" fn complete(completion: Handle, pending: *mut c_void) {
    // SAFETY: librbd calls this once, with the completion and the box that `issue` made.
    let (pending, returned) = unsafe {
        let pending = Box::from_raw(pending.cast::<Pending>());
        let returned = (pending.ceph.rbd_aio_get_return_value)(completion);
        (pending.ceph.rbd_aio_release)(completion);
        (pending, returned)
    };
    let answer =
        u32::try_from(returned).map(|read| pending.written.unwrap_or(read)).map_err(|_| -returned as i32);
    pending.mailbox.deliver(pending.key, answer);
}
