//! Operations, bytes, errors and a latency histogram for each kind of command, in a group of counters.

use std::sync::atomic::{AtomicU64, Ordering};

/// The upper bounds of a histogram's buckets, inclusive. One more bucket takes all that is slower.
#[rustfmt::skip]
pub const BOUNDS_NANOSECONDS: [u64; 22] = [
    1_000, 2_000, 5_000, 10_000, 20_000, 50_000, 100_000, 200_000, 500_000,
    1_000_000, 2_000_000, 5_000_000, 10_000_000, 20_000_000, 50_000_000, 100_000_000, 200_000_000, 500_000_000,
    1_000_000_000, 2_000_000_000, 5_000_000_000, 10_000_000_000,
];
pub const BUCKETS: usize = BOUNDS_NANOSECONDS.len() + 1;

const BYTES: usize = 0;
const ERRORS: usize = 1;
const NANOSECONDS: usize = 2;
const FIRST_BUCKET: usize = 3;
const ROW_WORDS: usize = FIRST_BUCKET + BUCKETS;
const WAITS_WORDS: usize = 3;
pub(crate) const IO_STATS_WORDS: usize = IoKind::ALL.len() * ROW_WORDS + WAITS_WORDS;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum IoKind {
    Read,
    Write,
    Flush,
    Other,
}

impl IoKind {
    pub const ALL: [Self; 4] = [Self::Read, Self::Write, Self::Flush, Self::Other];

    pub fn name(self) -> &'static str {
        ["read", "write", "flush", "other"][self as usize]
    }
}

/// Commands that took the same time.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct IoCounts {
    pub operations: u32,
    /// Those of the operations that failed.
    pub errors: u32,
    pub bytes: u64,
}

/// How long something took, and the bucket for that.
#[derive(Clone, Copy, Debug)]
pub struct Latency {
    nanoseconds: u64,
    bucket: usize,
}

impl Latency {
    #[inline]
    pub fn new(nanoseconds: u64) -> Self {
        let bucket = BOUNDS_NANOSECONDS.iter().position(|bound| nanoseconds <= *bound);
        Self { nanoseconds, bucket: bucket.unwrap_or(BUCKETS - 1) }
    }
}

/// All that one activity has come to.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct IoTotals {
    pub bytes: u64,
    pub errors: u64,
    /// The sum of the latencies. Like every counter, it wraps.
    pub nanoseconds: u64,
    pub buckets: [u64; BUCKETS],
}

impl IoTotals {
    pub fn operations(&self) -> u64 {
        self.buckets.iter().sum()
    }
}

/// Waits for a rate limit that are over, by commands of any kind.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct LimitWaits {
    pub commands: u64,
    pub nanoseconds: u64,
    /// Those of the commands that exceeded the limit, as their host would have timed out.
    pub overruns: u64,
}

/// All that some groups' [`IoStats`] have come to.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Traffic {
    /// By [`IoKind`].
    pub commands: [IoTotals; IoKind::ALL.len()],
    pub waits: LimitWaits,
}

impl Traffic {
    pub fn add_stats(&mut self, io_stats: IoStats) {
        let mut read = Self::default();
        IoKind::ALL
            .into_iter()
            .zip(&mut read.commands)
            .for_each(|(kind, total)| io_stats.add_to(kind, total));
        let [commands, nanoseconds, overruns] =
            io_stats.waits_words().each_ref().map(|word| word.load(Ordering::Relaxed));
        read.waits = LimitWaits { commands, nanoseconds, overruns };
        self.add(&read);
    }

    pub fn add(&mut self, other: &Self) {
        let add = |total: &mut u64, amount: u64| *total = total.wrapping_add(amount);
        for (total, other) in self.commands.iter_mut().zip(&other.commands) {
            add(&mut total.bytes, other.bytes);
            add(&mut total.errors, other.errors);
            add(&mut total.nanoseconds, other.nanoseconds);
            total.buckets.iter_mut().zip(other.buckets).for_each(|(total, count)| add(total, count));
        }
        add(&mut self.waits.commands, other.waits.commands);
        add(&mut self.waits.nanoseconds, other.waits.nanoseconds);
        add(&mut self.waits.overruns, other.waits.overruns);
    }
}

/// A handle to part of a group. Stop using it before the group is dropped, or it counts for another.
#[derive(Clone, Copy, Debug)]
pub struct IoStats(pub(crate) &'static [AtomicU64; IO_STATS_WORDS]);

impl PartialEq for IoStats {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self.0, other.0)
    }
}

impl Eq for IoStats {}

impl IoStats {
    /// Loads and stores, not locked instructions: there is one writer.
    #[inline]
    pub fn record(self, kind: IoKind, counts: IoCounts, latency: Latency) {
        let row = self.row(kind);
        let add = |word: &AtomicU64, amount: u64| {
            word.store(word.load(Ordering::Relaxed).wrapping_add(amount), Ordering::Relaxed);
        };
        add(&row[FIRST_BUCKET + latency.bucket], counts.operations.into());
        add(&row[NANOSECONDS], latency.nanoseconds.wrapping_mul(counts.operations.into()));
        add(&row[BYTES], counts.bytes);
        add(&row[ERRORS], counts.errors.into());
    }

    /// Adds to `total`, since each core has its own I/O stats for a volume.
    pub fn add_to(self, kind: IoKind, total: &mut IoTotals) {
        let row = self.row(kind);
        let add =
            |total: &mut u64, word: &AtomicU64| *total = total.wrapping_add(word.load(Ordering::Relaxed));
        add(&mut total.bytes, &row[BYTES]);
        add(&mut total.errors, &row[ERRORS]);
        add(&mut total.nanoseconds, &row[NANOSECONDS]);
        total.buckets.iter_mut().zip(&row[FIRST_BUCKET..]).for_each(|(total, word)| add(total, word));
    }

    pub fn record_waits(self, LimitWaits { commands, nanoseconds, overruns }: LimitWaits) {
        for (word, amount) in self.waits_words().iter().zip([commands, nanoseconds, overruns]) {
            word.store(word.load(Ordering::Relaxed).wrapping_add(amount), Ordering::Relaxed);
        }
    }

    fn waits_words(self) -> &'static [AtomicU64; WAITS_WORDS] {
        self.0.last_chunk().expect("they follow the rows")
    }

    #[inline]
    fn row(self, kind: IoKind) -> &'static [AtomicU64; ROW_WORDS] {
        &self.0.as_chunks().0[kind as usize]
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Counters, counter_set};

    counter_set! {
        enum Named { Only = "only" }
    }

    #[test]
    fn a_bound_belongs_to_its_bucket_and_a_batch_counts_once_for_each_command() {
        let counters = Counters::<Named>::unlisted();
        let io_stats = counters.io_stats();
        for (nanoseconds, operations) in [(0, 1), (1_000, 2), (1_001, 4), (10_000_000_001, 8)] {
            io_stats.record(
                IoKind::Other,
                IoCounts { operations, errors: 1, bytes: 10 },
                Latency::new(nanoseconds),
            );
        }
        let (mut other, mut flush) = (IoTotals::default(), IoTotals::default());
        io_stats.add_to(IoKind::Other, &mut other);
        io_stats.add_to(IoKind::Flush, &mut flush);
        assert_eq!((other.buckets[0], other.buckets[1], other.buckets[BUCKETS - 1]), (3, 4, 8));
        assert_eq!((other.operations(), other.errors, other.bytes), (15, 4, 40));
        assert_eq!(other.nanoseconds, 2_000 + 4_004 + 80_000_000_008);
        assert_eq!((flush, counters.get(Named::Only)), (IoTotals::default(), 0));
    }
}
