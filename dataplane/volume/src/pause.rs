//! What the cores share with the thread that takes a volume's snapshot, or rolls it back.
//!
//! Each core closes its gate to writes, and says when those that had passed are complete. The moment at which the
//! last one does is the snapshot's point in time. From then on a write passes once its range has been copied.

use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::sync::{Mutex, OnceLock};
use std::time::Duration;

use rocewell_engine::Time;

use crate::TASKS_PER_VOLUME;
use crate::backend::locked;

/// For the writes that are under way.
const QUIESCE_MAX: Duration = Duration::from_secs(5);
/// A core that has held a write for so long ends the pause, whatever the thread is doing. Hosts give up after 30 s.
pub(crate) const HOLD_MAX: Duration = Duration::from_secs(10);
/// Every write in a full queue can want a chunk of its own, so one must take no more than a few milliseconds.
const CHUNK_MIN: u64 = 256 << 10;
const CHUNKS_MAX: u64 = 1 << 24;

/// Why writes went on before the work was finished.
#[derive(Debug, thiserror::Error)]
pub enum PauseError {
    #[error("its store did not complete the writes under way in {QUIESCE_MAX:?}; try again when it answers")]
    NotQuiesced,
    #[error(
        "it was given up, as a write had waited {HOLD_MAX:?} for it; try again when the store is less busy"
    )]
    Overdue,
    #[error("it was given up, as the volume was closed or the control process ended")]
    Abandoned,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum End {
    Finished,
    Overdue,
    Abandoned,
}

/// Serves one snapshot or rollback.
pub struct Pause {
    pub(crate) size: u64,
    cores: usize,
    chunk: u64,
    /// Writes go on freely once it is set, so the thread's work counts only if the thread has set it.
    end: OnceLock<End>,
    /// All before this offset has been copied.
    swept: AtomicU64,
    /// A bit for each chunk that has been copied out of turn.
    copied: Box<[AtomicU64]>,
    has_activity: AtomicBool,
    quiesced: Queue<()>,
    wanted: Queue<(Range<u64>, Time)>,
}

/// From the cores to the thread.
struct Queue<T>(SyncSender<T>, Mutex<Receiver<T>>);

impl<T> Queue<T> {
    fn new(room: usize) -> Self {
        let (sender, receiver) = mpsc::sync_channel(room);
        Self(sender, receiver.into())
    }

    fn take(&self, patience: Duration) -> Option<T> {
        locked(&self.1).recv_timeout(patience).ok()
    }
}

impl Pause {
    /// For a volume of this size, which so many cores serve.
    pub fn new(size: u64, cores: usize) -> Self {
        let chunk = size.div_ceil(CHUNKS_MAX).max(CHUNK_MIN).next_power_of_two();
        Self {
            size,
            cores,
            chunk,
            end: OnceLock::new(),
            swept: 0.into(),
            copied: (0..size.div_ceil(chunk * 64)).map(|_| 0.into()).collect(),
            has_activity: false.into(),
            quiesced: Queue::new(cores),
            wanted: Queue::new(cores * TASKS_PER_VOLUME),
        }
    }

    /// Lets writes go on, and makes the work fail, unless that is finished.
    pub fn abandon(&self) {
        self.end(End::Abandoned);
    }

    /// Lets writes go on. It fails if they have been going on already.
    pub fn finish(&self) -> Result<(), PauseError> {
        self.end(End::Finished);
        self.check()
    }

    pub(crate) fn end(&self, end: End) {
        _ = self.end.set(end);
    }

    pub(crate) fn has_ended(&self) -> bool {
        self.end.get().is_some()
    }

    /// Fails if somebody has ended it before the work was finished.
    pub(crate) fn check(&self) -> Result<(), PauseError> {
        match self.end.get() {
            None | Some(End::Finished) => Ok(()),
            Some(End::Overdue) => Err(PauseError::Overdue),
            Some(End::Abandoned) => Err(PauseError::Abandoned),
        }
    }

    /// Once from each core.
    pub(crate) fn report_quiesced(&self) {
        _ = self.quiesced.0.try_send(());
    }

    /// Whether one more core has said so.
    pub fn take_quiesced(&self, patience: Duration) -> bool {
        self.quiesced.take(patience).is_some()
    }

    pub(crate) fn await_quiesced(&self) -> Result<(), PauseError> {
        let deadline = Time::now() + QUIESCE_MAX;
        let is_quiesced = (0..self.cores).all(|_| self.take_quiesced(deadline - Time::now()));
        self.check()?;
        if is_quiesced { Ok(()) } else { Err(PauseError::NotQuiesced) }
    }

    /// Whether a write to this range may pass.
    pub(crate) fn allows(&self, range: &Range<u64>) -> bool {
        let is_allowed = self.uncopied(range).is_none();
        if is_allowed {
            self.has_activity.store(true, Relaxed);
        }
        is_allowed
    }

    /// Whether a write has passed since the last call.
    pub(crate) fn take_activity(&self) -> bool {
        self.has_activity.swap(false, Relaxed)
    }

    /// Asks for a range to be copied next. False if it must be asked for again.
    pub(crate) fn want(&self, range: Range<u64>, since: Time) -> bool {
        self.wanted.0.try_send((range, since)).is_ok()
    }

    /// With when its write began to wait.
    pub fn next_wanted(&self, patience: Duration) -> Option<(Range<u64>, Time)> {
        self.wanted.take(patience)
    }

    /// The first run of whole chunks that `range` touches and that have not been copied.
    pub(crate) fn uncopied(&self, range: &Range<u64>) -> Option<Range<u64>> {
        let (start, end) = (range.start.max(self.swept.load(Acquire)), range.end.min(self.size));
        if start >= end {
            return None;
        }
        let last = end.div_ceil(self.chunk);
        let first = self.find(start / self.chunk..last, false)?;
        let after = self.find(first..last, true).unwrap_or(last);
        Some(first * self.chunk..self.chunk_end(after * self.chunk))
    }

    /// The volume's first run of chunks that have not been copied, or the start of it.
    pub(crate) fn unswept(&self) -> Option<Range<u64>> {
        // Or each step would search all the rest for the run's end.
        const CHUNKS: u64 = 1 << 16;
        let first = self.swept.load(Relaxed).div_ceil(self.chunk);
        let start = self.find(first..self.size.div_ceil(self.chunk), false)? * self.chunk;
        self.uncopied(&(start..start.saturating_add(CHUNKS * self.chunk)))
    }

    fn find(&self, Range { start: mut chunk, end }: Range<u64>, is_copied: bool) -> Option<u64> {
        while chunk < end {
            let word = self.copied[(chunk / 64) as usize].load(Acquire);
            match (if is_copied { word } else { !word }) >> (chunk % 64) {
                0 => chunk = (chunk / 64 + 1) * 64,
                bits => return Some(chunk + u64::from(bits.trailing_zeros())).filter(|found| *found < end),
            }
        }
        None
    }

    /// The end of the chunk that ends at or after `offset`. The last is shorter.
    pub(crate) fn chunk_end(&self, offset: u64) -> u64 {
        offset.next_multiple_of(self.chunk).min(self.size)
    }

    /// Lets writes into these whole chunks.
    pub fn mark_copied(&self, range: Range<u64>) {
        for chunk in range.start / self.chunk..range.end.div_ceil(self.chunk) {
            self.copied[(chunk / 64) as usize].fetch_or(1 << (chunk % 64), Release);
        }
    }

    /// Lets writes into all before the end of a chunk.
    pub fn mark_swept(&self, end: u64) {
        self.swept.store(end, Release);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A chunk that was copied twice would give the snapshot a later write.
    #[test]
    fn every_byte_is_copied_once_and_is_writable_from_then_on() {
        for seed in 0..200 {
            let mut random = fastrand::Rng::with_seed(seed);
            let size = random.u64(1..300 * CHUNK_MIN);
            let (pause, mut copies) = (Pause::new(size, 1), vec![0; size.div_ceil(CHUNK_MIN) as usize]);
            while let Some(unswept) = pause.unswept() {
                let start = random.u64(0..size);
                let write = start..start + random.u64(1..3 * CHUNK_MIN);
                let chunks = |range: &Range<u64>| {
                    (range.start / CHUNK_MIN) as usize..range.end.min(size).div_ceil(CHUNK_MIN) as usize
                };
                assert_eq!(pause.allows(&write), !copies[chunks(&write)].contains(&0), "seed {seed}");
                let wanted = pause.uncopied(&write).filter(|_| random.bool());
                let run = wanted.clone().unwrap_or(unswept);
                let end = random.u64(run.start..run.end.min(run.start + 4 * CHUNK_MIN)) + 1;
                let step = run.start..pause.chunk_end(end);
                copies[chunks(&step)].iter_mut().for_each(|count| *count += 1);
                if wanted.is_some() { pause.mark_copied(step) } else { pause.mark_swept(step.end) }
            }
            assert!(copies.iter().all(|count| *count == 1) && pause.allows(&(0..size)), "seed {seed}");
        }
    }
}
