//! What a core counts for each volume.

use rocewell_engine::{Counters, counter_set};

use crate::{Operation, Request, VolumeError};

counter_set! {
    /// Operations count when they succeed. A Compare-and-Write is a compare and a write.
    pub enum VolumeCounter {
        /// Reads that the volume's backend carried out.
        Reads = "reads",
        /// Bytes read from the backend.
        ReadBytes = "read_bytes",
        /// Writes that the backend carried out.
        Writes = "writes",
        /// Bytes written to the backend.
        WrittenBytes = "written_bytes",
        /// Flushes that the backend carried out.
        Flushes = "flushes",
        /// Ranges discarded.
        Discards = "discards",
        /// Ranges zeroed.
        Zeroes = "zeroes",
        /// Ranges copied.
        Copies = "copies",
        /// Ranges verified.
        Verifies = "verifies",
        /// Comparisons that matched.
        Compares = "compares",
        /// Comparisons that did not match.
        Miscompares = "miscompares",
        /// Failures of the backing store.
        Errors = "errors",
        /// Those errors in which the backing store was full.
        NoSpace = "no_space",
        /// Requests that waited for an overlapping one, or for a running sync.
        Waits = "waits",
        /// Submissions put off because all of the volume's tasks were in use.
        Full = "full",
    }
}

#[inline]
pub(crate) fn count_read(counters: &Counters<VolumeCounter>, bytes: u64) {
    counters.add(VolumeCounter::Reads, 1);
    counters.add(VolumeCounter::ReadBytes, bytes);
}

#[inline]
pub(crate) fn count_write(counters: &Counters<VolumeCounter>, bytes: u64) {
    counters.add(VolumeCounter::Writes, 1);
    counters.add(VolumeCounter::WrittenBytes, bytes);
}

#[inline(always)]
pub(crate) fn count(counters: &Counters<VolumeCounter>, request: &Request, result: Result<(), VolumeError>) {
    let counter = match (result, request.operation) {
        (Ok(()), Operation::Read { .. }) => return count_read(counters, request.length),
        (Ok(()), Operation::Write { .. }) => return count_write(counters, request.length),
        (Ok(()), Operation::Flush) => VolumeCounter::Flushes,
        (Ok(()), Operation::Discard) => VolumeCounter::Discards,
        (Ok(()), Operation::Zero { .. }) => VolumeCounter::Zeroes,
        (Ok(()), Operation::Copy { .. }) => VolumeCounter::Copies,
        (Ok(()), Operation::Verify) => VolumeCounter::Verifies,
        (Ok(()), Operation::Compare { .. }) => VolumeCounter::Compares,
        (Ok(()), Operation::CompareAndWrite { .. }) => {
            count_write(counters, request.length);
            VolumeCounter::Compares
        }
        (Err(VolumeError::Miscompare), _) => VolumeCounter::Miscompares,
        (Err(VolumeError::NoSpace), _) => {
            counters.add(VolumeCounter::NoSpace, 1);
            VolumeCounter::Errors
        }
        (Err(VolumeError::Io(_)), _) => VolumeCounter::Errors,
        (Err(_), _) => return,
    };
    counters.add(counter, 1);
}
