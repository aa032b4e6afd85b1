//! An allocator that counts, so that "a core allocates nothing" is a figure in the statistics, and so that a
//! table's decoder can be held to a quota.
#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::sync::OnceLock;

thread_local! {
    static ALLOCATIONS: Cell<u64> = const { Cell::new(0) };
}

static METER: OnceLock<fn(isize)> = OnceLock::new();

/// The system allocator, with a count for each thread. The binary installs it.
pub struct CountingAllocator;

/// How often this thread has allocated. Always zero without [`CountingAllocator`].
#[inline]
pub fn on_this_thread() -> u64 {
    ALLOCATIONS.get()
}

/// From now on `meter` is told of each change in the heap's size, before it happens. It must neither allocate nor
/// panic. Only the first call counts.
pub fn set_meter(meter: fn(isize)) {
    _ = METER.set(meter);
}

fn measure(change: isize) {
    if let Some(meter) = METER.get() {
        meter(change);
    }
}

fn count(change: isize) {
    ALLOCATIONS.set(ALLOCATIONS.get() + 1);
    measure(change);
}

// SAFETY: every call goes to the system allocator unchanged, and counting does not allocate.
unsafe impl GlobalAlloc for CountingAllocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        count(layout.size().cast_signed());
        // SAFETY: the caller keeps the same contract.
        unsafe { System.alloc(layout) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        count(layout.size().cast_signed());
        // SAFETY: the caller keeps the same contract.
        unsafe { System.alloc_zeroed(layout) }
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        count(size.cast_signed() - layout.size().cast_signed());
        // SAFETY: the caller keeps the same contract.
        unsafe { System.realloc(block, layout, size) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        measure(-layout.size().cast_signed());
        // SAFETY: the caller keeps the same contract.
        unsafe { System.dealloc(block, layout) }
    }
}
