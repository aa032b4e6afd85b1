//! A request that could not finish at once.

use std::ops::Range;

use rocewell_engine::{Span, Time};

use crate::backend::file::{Epoch, SyncTarget};
use crate::backend::ram::RamChannel;
use crate::backend::rbd::Permit;
use crate::range_lock::{LockRequest, RangeLocks};
use crate::{Operation, Request, VolumeError};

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
    /// A Copy or a Verify has yet to ask for its next step's buffer. A Copy needs one in case its clone is refused.
    Staging,
    /// It has asked, and holds no range lock.
    AwaitBuffer,
    /// Getting the range lock for the next step. A RAM task stays in its first stage until it is complete.
    Lock,
    /// Has its range lock, and needs a buffer to read the stored data into.
    Scratch,
    Compare {
        scratch: Span,
    },
    /// Reading or writing the caller's buffer.
    Transfer,
    Erase(Erase),
    /// A Copy has the filesystem share its step's blocks.
    Clone,
    /// Reading the step into its buffer.
    Load,
    /// Writing it to a Copy's destination.
    Store,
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

/// The most bytes under one range lock, of the requests that take no buffer. Each is whole blocks.
#[derive(Clone, Copy)]
pub(crate) struct Steps {
    pub(crate) erase: u32,
    /// For Copy and Verify.
    pub(crate) copy: u32,
}

pub(crate) struct Task {
    pub(crate) request: Request,
    pub(crate) stage: Stage,
    pub(crate) lock: LockRequest,
    /// An RBD task has it for as long as its range lock, so that the image does not change hands inside a step.
    pub(crate) permit: Option<Permit>,
    /// Bytes of the request's range before what this stage has still to deal with.
    pub(crate) done: u64,
    /// Bytes of that range before the start of what `lock` covers, and before its end.
    pub(crate) step_start: u64,
    pub(crate) step_end: u64,
    /// Bytes in the steps that have ended.
    pub(crate) finished: u64,
    steps: Steps,
    pub(crate) epoch: Epoch,
    /// Its write goes with FUA, and so needs no sync.
    pub(crate) is_fua: bool,
    /// Calls that were interrupted, and made again.
    pub(crate) retries: u8,
    pub(crate) is_cancelled: bool,
    /// See [`crate::Volumes::mark_pending`].
    pub(crate) is_awaited: bool,
    pub(crate) hold: Option<Hold>,
}

impl Task {
    pub(crate) fn new(request: Request, steps: Steps) -> Task {
        Task {
            request,
            steps,
            stage: Stage::Gated,
            lock: LockRequest::NONE,
            permit: None,
            done: 0,
            step_start: 0,
            step_end: 0,
            finished: 0,
            epoch: Epoch::default(),
            is_fua: false,
            retries: 0,
            is_cancelled: false,
            is_awaited: false,
            hold: None,
        }
    }

    /// The bytes of the volume that come next: all of them, if the request has a buffer.
    #[inline]
    pub(crate) fn next_step(&self) -> Range<u64> {
        let Request { offset, length, operation, .. } = self.request;
        let (start, end) = (offset + self.finished, offset + length);
        match operation {
            Operation::Discard | Operation::Zero { .. } => {
                start..end.min(start + u64::from(self.steps.erase))
            }
            Operation::Verify | Operation::Copy { .. } => self.next_step_of_copy(),
            _ => start..end,
        }
    }

    /// Steps are cut at multiples of their size, so that only the first and the last can be too ragged to clone.
    #[cold]
    fn next_step_of_copy(&self) -> Range<u64> {
        let (Request { offset, length, operation, .. }, step) = (self.request, u64::from(self.steps.copy));
        // From the front, it would overwrite what it has yet to read.
        if operation.source().is_some_and(|from| from < offset && offset < from + length) {
            let end = offset + length - self.finished;
            return offset.max((end - 1) / step * step)..end;
        }
        let start = offset + self.finished;
        start..(offset + length).min((start + 1).next_multiple_of(step))
    }

    /// Aims the lock request at the next step.
    pub(crate) fn begin_step(&mut self, locks: &RangeLocks) {
        let (Range { start, end }, Request { offset, operation, .. }) = (self.next_step(), self.request);
        (self.done, self.step_start, self.step_end) = (start - offset, start - offset, end - offset);
        let cover = |start| locks.cover(start, self.step_end - self.step_start);
        self.lock = match operation {
            // Verify discards what it reads, so it may see part of a write.
            Operation::Flush | Operation::Verify => LockRequest::NONE,
            Operation::Copy { from, .. } => LockRequest::for_copy(cover(from + self.done), cover(start)),
            _ => LockRequest::new(cover(start), operation.mode()),
        };
        self.stage = if operation.needs_staging() { Stage::Staging } else { Stage::Lock };
    }

    /// Releases a range lock that the task holds in full, and begins the next step. False if there is none.
    pub(crate) fn end_step(&mut self, locks: &RangeLocks) -> bool {
        let ticket = locks.release(&mut self.lock);
        debug_assert!(ticket.is_none());
        self.permit = None;
        self.finished += self.step_end - self.step_start;
        let has_more = self.finished < self.request.length;
        if has_more {
            self.begin_step(locks);
        }
        has_more
    }

    /// Does a RAM task's next step, if it can have the range lock.
    pub(crate) fn advance_on_ram(&mut self, ram: &RamChannel, locks: &RangeLocks) -> Outcome {
        if !locks.acquire(&mut self.lock) {
            return Outcome::Blocked;
        }
        let operation = match self.request.operation {
            Operation::Copy { from, durable } => Operation::Copy { from: from + self.done, durable },
            other => other,
        };
        let result = ram.perform(operation, self.request.offset + self.done, self.step_end - self.done);
        if self.end_step(locks) { Outcome::Yielded } else { Outcome::Complete(result) }
    }

    pub(crate) fn is_changing_data(&self) -> bool {
        self.request.operation.changes_data() && !matches!(self.stage, Stage::Gated | Stage::Complete(_))
    }

    /// Whether it is cancelled, and at a point where it can stop.
    pub(crate) fn must_stop(&self) -> bool {
        self.is_cancelled
            && match self.stage {
                Stage::Gated | Stage::Lock | Stage::Scratch | Stage::Staging | Stage::AwaitBuffer => true,
                Stage::AwaitSync(_) => self.request.operation.is_flush(),
                _ => false,
            }
    }
}
