//! Gives a core's calls to librbd, whose threads put the results on that core's ring.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::Arc;

use rocewell_engine::Time;

use super::client::ImageHandle;
use super::error::BLOCKLISTED;
use super::lock_manager::OpenImage;
use super::sys::{Ceph, Handle};
use super::unconfirmed::{UnconfirmedResult, UnconfirmedResults, has_blank_object};
use super::{Fenced, Permit, Rbd};
use crate::VolumeError;
use crate::request::TaskKey;
use crate::submitter::{Action, CompletionRing, Submitter};

/// One image on one core.
pub(crate) struct RbdChannel(Arc<OpenImage>);

/// Belongs to librbd from a call until its callback.
struct Pending {
    ceph: &'static Ceph,
    ring: CompletionRing,
    key: TaskKey,
    offset: u64,
    action: Action,
    stripe_unit: u64,
    is_clone: bool,
    /// `None` for a read-only volume, which has no lock and so no object map.
    unconfirmed: Option<Arc<UnconfirmedResults>>,
}

impl Pending {
    fn complete(self, returned: isize) {
        let Self { ring, key, offset, action, stripe_unit, is_clone, unconfirmed, .. } = self;
        let Ok(read) = u32::try_from(returned) else {
            return ring.post(key, Err(-returned as i32));
        };
        let (moved, needs_confirmation) = match action {
            Action::Read(span) | Action::ReadCached(span) => {
                (read, is_clone || has_blank_object(offset, span, stripe_unit))
            }
            // librbd counts the bytes of a read only.
            Action::Write(span) => (span.len() as u32, false),
            Action::Sync | Action::Clone { .. } => (0, false),
            Action::Zero { .. } | Action::Discard { .. } => (0, true),
        };
        match unconfirmed.filter(|_| needs_confirmation) {
            Some(unconfirmed) => unconfirmed.push(UnconfirmedResult { ring, key, result: Ok(moved) }),
            None => ring.post(key, Ok(moved)),
        }
    }
}

impl RbdChannel {
    pub(crate) fn new(rbd: &Rbd) -> Self {
        Self(rbd.shared.clone())
    }

    pub(crate) fn enter(&self) -> Result<Permit, Fenced> {
        self.0.fence.enter(Time::since_boot())
    }

    /// It queues the call and returns. Exactly one result follows.
    pub(crate) fn issue(&self, key: TaskKey, offset: u64, action: Action, submitter: &mut Submitter) {
        let ImageHandle { ceph, image, stripe_unit, is_clone, .. } = self.0.image;
        let unconfirmed = (!self.0.read_only).then(|| self.0.unconfirmed.clone());
        let ring = submitter.expect_result();
        let pending =
            Box::new(Pending { ceph, ring, key, offset, action, stripe_unit, is_clone, unconfirmed });
        let mut completion = null_mut();
        // SAFETY: the image is open, and closing it waits for its completions. A span stays mapped and
        // untouched until the result. These calls return 0, and report every failure through the completion.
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
                Action::Clone { .. } => unreachable!("only a file clones"),
                // Thin even without DEAC, as NVMe allows: stored zeroes could fill a shared pool.
                Action::Zero { length, .. } => {
                    (ceph.rbd_aio_write_zeroes)(image, offset, length as usize, completion, 0, 0)
                }
                Action::Discard { length } => (ceph.rbd_aio_discard)(image, offset, length, completion),
            };
        }
    }

    /// librbd answers `EROFS` to a write for which it has no lock.
    pub(crate) fn map_errno(&self, errno: i32) -> VolumeError {
        if !matches!(errno, BLOCKLISTED | libc::EROFS) {
            return VolumeError::from_errno(errno);
        }
        self.0.report_refusal(errno);
        VolumeError::NotOwner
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
    pending.complete(returned);
}
