//! A request that could not finish at once.

use std::ops::Range;

use rocewell_engine::{Span, Time};

use crate::backend::file::{Epoch, SyncTarget};
use crate::backend::ram::RamChannel;
use crate::backend::rbd::Permit;
use crate::range_lock::{LockRequest, RangeLocks};
use crate::{Request, VolumeError};

/// Ways to erase a range. One that the store lacks gives way to the next.
#[derive(Clone, Copy, PartialEq, Eq, Debug)]
pub(crate) enum Erase {
    DiscardBlocks,
    PunchHole,
    ZeroRange,
    WriteZeroes,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Stage {
    /// It has not passed the gate, or a pause has sent it back there between two steps.
    Gated,
    /// Getting the range lock for the next step. A RAM task knows no other stage before the last.
    Lock,
    /// Has its range lock, and needs a buffer to read the stored data into.
    Scratch,
    Compare {
        scratch: Span,
    },
    /// Reading or writing the caller's buffer.
    Transfer,
    Erase(Erase),
    /// Waiting for a sync, anybody's, that started late enough.
    AwaitSync(SyncTarget),
    /// Running the volume's one sync.
    Sync,
    /// On its owner's completion queue.
    Complete(Result<(), VolumeError>),
}

/// Where a task stopped.
#[derive(Clone, Copy)]
pub(crate) enum Outcome {
    Complete(Result<(), VolumeError>),
    /// It waits for another request, perhaps on another core.
    Blocked,
    /// It did one step, and lets others run before the next.
    Yielded,
    /// The kernel or a thread has its call.
    InFlight,
}

/// Of a write that waits for a snapshot to copy its range.
pub(crate) struct Hold {
    pub(crate) since: Time,
    pub(crate) has_asked: bool,
}

pub(crate) struct Task {
    pub(crate) request: Request,
    pub(crate) stage: Stage,
    pub(crate) lock: LockRequest,
    /// An RBD task has it for as long as its range lock, so that the image does not change hands inside a step.
    pub(crate) permit: Option<Permit>,
    /// Bytes of the request that this stage has dealt with.
    pub(crate) done: u64,
    /// Bytes of the request up to the end of what `lock` covers.
    pub(crate) step_end: u64,
    erase_step: u64,
    pub(crate) epoch: Epoch,
    /// Its write goes with FUA, and so needs no sync.
    pub(crate) is_fua: bool,
    /// Calls that were interrupted, and made again.
    pub(crate) retries: u8,
    pub(crate) is_cancelled: bool,
    pub(crate) hold: Option<Hold>,
}

impl Task {
    pub(crate) fn new(request: Request, erase_step: u64) -> Task {
        Task {
            request,
            erase_step,
            stage: Stage::Gated,
            lock: LockRequest::NONE,
            permit: None,
            done: 0,
            step_end: 0,
            epoch: Epoch::default(),
            is_fua: false,
            retries: 0,
            is_cancelled: false,
            hold: None,
        }
    }

    /// The bytes of the volume that come next: everything, or `erase_step` bytes of an erase.
    #[inline]
    pub(crate) fn next_step(&self) -> Range<u64> {
        let Request { offset, length, operation, .. } = self.request;
        let (start, left) = (offset + self.done, length - self.done);
        start..start + if operation.erases() { left.min(self.erase_step) } else { left }
    }

    /// Aims the lock request at the next step.
    pub(crate) fn begin_step(&mut self, locks: &RangeLocks) {
        let (Range { start, end }, operation) = (self.next_step(), self.request.operation);
        self.step_end = self.done + (end - start);
        if !operation.is_flush() {
            self.lock = LockRequest::new(locks.cover(start, end - start), operation.mode());
        }
        self.stage = Stage::Lock;
    }

    /// Releases a range lock that the task holds in full.
    pub(crate) fn end_step(&mut self, locks: &RangeLocks) {
        let ticket = locks.release(&mut self.lock);
        debug_assert!(ticket.is_none());
        self.permit = None;
    }

    /// Does a RAM task's next step, if it can have the range lock.
    pub(crate) fn advance_on_ram(&mut self, ram: &RamChannel, locks: &RangeLocks) -> Outcome {
        if !locks.acquire(&mut self.lock) {
            return Outcome::Blocked;
        }
        let result =
            ram.perform(self.request.operation, self.request.offset + self.done, self.step_end - self.done);
        self.done = self.step_end;
        self.end_step(locks);
        if self.done == self.request.length {
            return Outcome::Complete(result);
        }
        self.begin_step(locks);
        Outcome::Yielded
    }

    pub(crate) fn is_changing_data(&self) -> bool {
        self.request.operation.changes_data() && !matches!(self.stage, Stage::Gated | Stage::Complete(_))
    }

    /// Whether it is cancelled, and at a point where it can stop.
    pub(crate) fn must_stop(&self) -> bool {
        self.is_cancelled
            && match self.stage {
                Stage::Gated | Stage::Lock | Stage::Scratch => true,
                Stage::AwaitSync(_) => self.request.operation.is_flush(),
                _ => false,
            }
    }
}
