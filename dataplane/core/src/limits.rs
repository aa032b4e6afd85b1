//! The bounds of a core's memory, and its timing.

use std::time::Duration;

use rocewell_engine::buffers::SizeClass;

const KIB: usize = 1024;

pub const BUFFER_BYTES_MAX: usize = 1024 * KIB;
pub const CLASSES: usize = 4;
/// A core's staging buffers. Reads of a RAM volume, and writes that arrive whole, need none.
pub const IO_BUFFERS: [SizeClass; CLASSES] = [
    SizeClass { size: 4 * KIB, count: 2048 },
    SizeClass { size: 32 * KIB, count: 256 },
    SizeClass { size: 128 * KIB, count: 128 },
    SizeClass { size: BUFFER_BYTES_MAX, count: 16 },
];
/// Kept apart, so that I/O never starves Connect. A queue holds one at a time.
pub const ADMIN_BUFFERS: [SizeClass; 3] = [
    SizeClass { size: 4 * KIB, count: 384 },
    SizeClass { size: 64 * KIB, count: 8 },
    SizeClass { size: BUFFER_BYTES_MAX, count: 2 },
];

/// Where a core moves data that waits for its host, when others need its place. Touched only then.
pub const SPILL_BUFFERS: [SizeClass; CLASSES] = {
    let [small, medium, large, largest] = IO_BUFFERS;
    [small, medium, large, SizeClass { count: 2 * largest.count, ..largest }]
};
/// The most buffers that one connection holds.
pub const BUFFERS_PER_CONNECTION: usize = 256;

/// A shared receive queue's buffers all have one size: a command, and a page of data.
pub const RECEIVE_BYTES: usize = 64 + 4 * KIB;
/// What arrives is moved out of a receive in the pass that finds it, so this need only cover a burst.
pub const SHARED_RECEIVES: u32 = 1024;
pub const RECEIVE_POOL_BYTES: usize = SHARED_RECEIVES as usize * RECEIVE_BYTES;
/// Without a shared receive queue, each I/O queue has receives of its own. A core has at most so many on an address.
pub const OWN_RECEIVES_MAX: u32 = 1 << 16;

/// Time-outs are counted in sweeps, so that a pause of our own is never held against a host.
pub const SWEEP: Duration = Duration::from_millis(500);
/// For a host to send the data that we asked for, or to take what we send.
pub const STALL_SWEEPS: u32 = sweeps(Duration::from_secs(30));
/// Data that two reviews in a row find waiting for its host is overdue.
pub const REVIEW: Duration = Duration::from_millis(100);
/// For [`Next::Retry`](crate::Next::Retry).
pub const RETRY: Duration = Duration::from_millis(1);

/// The fewest sweeps that surely span `time`: the first may come at once.
pub const fn sweeps(time: Duration) -> u32 {
    time.as_millis().div_ceil(SWEEP.as_millis()) as u32 + 1
}
