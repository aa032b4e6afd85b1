//! What a core asks of a volume, and what it gets back.

use rocewell_engine::Span;

use crate::VolumeError;
use crate::range_lock::{Mode, Stripes};

/// The requests that one volume can have pending on one core. No other volume can use them up.
pub const TASKS_PER_VOLUME: usize = 256;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Debug)]
pub struct VolumeId(pub u16);

/// Names a task among all of a core's.
#[derive(Clone, Copy, PartialEq, Eq, Debug)]
pub(crate) struct TaskKey {
    pub(crate) volume: VolumeId,
    pub(crate) slot: u16,
}

/// Whose completion queue a request ends on. Below [`Owner::COUNT`].
#[derive(Clone, Copy, PartialEq, Eq, Hash, Debug)]
pub struct Owner(pub u16);

impl Owner {
    pub const COUNT: usize = 256;
}

/// `offset` and `length` are bytes, and whole blocks. `Flush` ignores both.
///
/// The first `length` bytes of each span belong to the volume until the request completes. For a file volume,
/// spans that are read into or written from start at a multiple of 4096.
#[derive(Clone, Copy, Debug)]
pub struct Request {
    pub volume: VolumeId,
    pub offset: u64,
    pub length: u64,
    pub operation: Operation,
    pub owner: Owner,
    pub tag: u64,
}

/// With `durable`, or without a write cache, a request completes only when its change would survive a power cut.
#[derive(Clone, Copy, Debug)]
pub enum Operation {
    /// Fills the span.
    Read { into: Span },
    /// Stores the span.
    Write { from: Span, durable: bool },
    /// Makes durable every write that has completed, on any core.
    Flush,
    /// Advice that the range is no longer needed; see [`crate::Volume::discard_reads_zeroes`].
    Discard,
    /// With `deallocate`, the store may free the range.
    Zero { deallocate: bool, durable: bool },
    /// Fails as a miscompare if the stored data differs.
    Compare { with: Span },
    /// Nothing comes between the two, and a miscompare writes nothing.
    CompareAndWrite { expect: Span, replace: Span, durable: bool },
    /// Fails if the store cannot read the range.
    Verify,
    /// Gives the range what is at the offset `from`. The two may overlap.
    Copy { from: u64, durable: bool },
}

impl Operation {
    #[inline]
    pub(crate) fn mode(&self) -> Mode {
        if self.changes_data() { Mode::Exclusive } else { Mode::Shared }
    }

    #[inline]
    pub(crate) fn changes_data(&self) -> bool {
        use Operation::{Compare, Flush, Read, Verify};
        !matches!(self, Read { .. } | Compare { .. } | Flush | Verify)
    }

    #[inline]
    pub(crate) fn erases(&self) -> bool {
        matches!(self, Operation::Discard | Operation::Zero { .. })
    }

    #[inline]
    pub(crate) fn needs_staging(&self) -> bool {
        matches!(self, Operation::Copy { .. } | Operation::Verify)
    }

    /// Where a Copy reads.
    #[inline]
    pub(crate) fn source(&self) -> Option<u64> {
        if let Operation::Copy { from, .. } = *self { Some(from) } else { None }
    }

    pub(crate) fn is_flush(&self) -> bool {
        matches!(self, Operation::Flush)
    }

    pub(crate) fn is_durable(&self) -> bool {
        match *self {
            Operation::Write { durable, .. }
            | Operation::Zero { durable, .. }
            | Operation::CompareAndWrite { durable, .. }
            | Operation::Copy { durable, .. } => durable,
            _ => false,
        }
    }

    #[inline]
    pub(crate) fn length_max(&self) -> u64 {
        match *self {
            Operation::Read { into: span }
            | Operation::Write { from: span, .. }
            | Operation::Compare { with: span } => span.len() as u64,
            Operation::CompareAndWrite { expect, replace, .. } => expect.len().min(replace.len()) as u64,
            // These take no buffer, and are done in steps.
            Operation::Discard | Operation::Zero { .. } | Operation::Verify | Operation::Copy { .. } => {
                u64::MAX
            }
            Operation::Flush => u64::MAX,
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Debug)]
#[must_use]
pub enum Submitted {
    /// Complete already; no completion follows.
    Done(Result<(), VolumeError>),
    /// Exactly one completion follows.
    Pending,
    /// The volume's tasks on this core are all in use. Submit it again later.
    Full,
}

#[derive(Clone, Copy, PartialEq, Eq, Debug)]
pub struct Completion {
    pub tag: u64,
    pub result: Result<(), VolumeError>,
}

/// Part of a RAM volume, which nobody changes until it is given back.
#[derive(Debug)]
#[must_use = "writers wait until the loan is given back"]
pub struct Loan {
    pub(crate) span: Span,
    pub(crate) stripes: Stripes,
    pub(crate) volume: VolumeId,
}

impl Loan {
    #[inline]
    pub fn span(&self) -> Span {
        self.span
    }

    #[inline]
    pub fn volume(&self) -> VolumeId {
        self.volume
    }
}
