//! What hosts are told of the store beneath a volume: the units that suit it, and the space that it takes.

use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Layout {
    /// The store reads before it writes less than an aligned run of so many bytes, and frees no less. A power of two,
    /// or zero if it has no such unit.
    pub write_unit: u32,
    /// A power cut tears no write within an aligned run of so many bytes. Likewise, and at most `write_unit`.
    pub atomic_unit: u32,
    /// `None` unless the volume is thin.
    pub allocation: Option<Allocation>,
}

/// The space that a thin volume takes, as last counted. Clones are equal, whatever the count becomes.
#[derive(Clone, Debug)]
pub struct Allocation(Arc<Count>);

#[derive(Debug)]
struct Count {
    bytes: AtomicU64,
    is_stale: AtomicBool,
}

impl Allocation {
    pub(crate) fn new(bytes: u64) -> Self {
        Self(Arc::new(Count { bytes: bytes.into(), is_stale: true.into() }))
    }

    /// With what it shares. It can be more than the volume's size.
    pub fn bytes(&self) -> u64 {
        self.0.bytes.load(Relaxed)
    }

    pub(crate) fn set(&self, bytes: u64) {
        self.0.bytes.store(bytes, Relaxed);
    }

    /// For a store that is counted only after it has changed.
    pub(crate) fn mark_stale(&self) {
        // Every core does this for every write, and a load leaves the cache line shared.
        if !self.0.is_stale.load(Relaxed) {
            self.0.is_stale.store(true, Release);
        }
    }

    pub(crate) fn take_stale(&self) -> bool {
        self.0.is_stale.swap(false, AcqRel)
    }
}

impl PartialEq for Allocation {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for Allocation {}
