//! Snapshots of a file volume, and rollback to one.
//!
//! The kernel holds a file's writes for as long as one call clones it, which is tens of seconds for a million
//! extents. So the file is cloned in short steps, and the chunks that writes are waiting for go first.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::time::Duration;

use rocewell_engine::Time;
use rustix::fs::FallocateFlags;

use super::SnapshotError;
use crate::{Disk, Pause, reflink};

/// Of a file's length, more than the filesystem needs to describe it if every block is an extent.
const RECORDS_DIVISOR: u64 = 32;
const RECORDS_BYTES_MIN: u64 = 1 << 20;

impl Disk {
    /// What comes before the pause.
    pub(super) fn prepare_snapshot(&self, to: &File, size: u64) -> Result<(), SnapshotError> {
        if self.facts.is_device || !reflink::support(&self.file)? {
            return Err(SnapshotError::Unsupported);
        }
        if to.metadata()?.len() != 0 {
            return Err(SnapshotError::NotEmpty);
        }
        // A step would otherwise have to write back its part of the cache.
        self.confirm(size)?;
        reflink::match_cow(to, &self.file)?;
        reflink::limit_cow(&self.file);
        Ok(to.set_len(size)?)
    }

    /// Whether the file has every write that was acknowledged. Only a sync hears of one that the cache has lost.
    pub(super) fn confirm(&self, size: u64) -> Result<(), SnapshotError> {
        self.require_whole(size)?;
        if self.has_had_cache() || self.durability.loss().is_some() {
            self.flush().map_err(SnapshotError::SyncFailed)?;
        }
        Ok(())
    }

    pub(super) fn require_whole(&self, size: u64) -> Result<(), SnapshotError> {
        self.inspect(size)?.damage.map_or(Ok(()), |_| Err(SnapshotError::Damaged))
    }

    /// Every core is quiesced. Returns the longest that a write can have waited since it came to its gate.
    pub(super) fn copy_to(&self, to: &File, pause: &Pause) -> Result<Duration, SnapshotError> {
        let mut copy = Copy { to, from: &self.file, pause, longest_step: Duration::ZERO };
        let (mut longest_wait, mut sweep_at) = (Duration::ZERO, Time::now());
        loop {
            if let Some((wanted, since)) = pause.next_wanted(sweep_at - Time::now()) {
                while let Some(range) = pause.uncopied(&wanted) {
                    pause.mark_copied(copy.step(range)?);
                }
                longest_wait = longest_wait.max(Time::now() - since);
            } else if let Some(range) = pause.unswept() {
                let began = Time::now();
                pause.mark_swept(copy.step(range)?.end);
                // A step has the inode's lock, so hosts that are writing get half of the time.
                let now = Time::now();
                sweep_at = if pause.take_activity() { now + (now - began) } else { now };
            } else {
                return Ok(longest_wait + copy.longest_step);
            }
        }
    }

    /// No core is writing. Whatever it is cut short by, a repeat gives the same result.
    pub(super) fn roll_back(&self, snapshot: &File, size: u64) -> Result<(), SnapshotError> {
        self.require_whole(size)?;
        let length = snapshot.metadata()?.len();
        if length > size {
            return Err(SnapshotError::TooLarge { snapshot: length, volume: size });
        }
        // Without direct I/O, and with its own news of failed write-backs.
        let file = File::options().write(true).open(format!("/proc/self/fd/{}", self.file.as_raw_fd()))?;
        reflink::limit_cow(&file);
        let block = reflink::block_size(&file)?;
        let (whole, end) = (length - length % block, file.metadata()?.len().next_multiple_of(block));
        // Cloning over the file is quicker, and fails harmlessly if the snapshot cannot be shared. But it may need
        // room for records before it has freed any, and XFS punches no hole once the last block has gone.
        let space = rustix::fs::fstatvfs(&file).map_err(io::Error::from)?;
        if space.f_bavail * block < length / RECORDS_DIVISOR + RECORDS_BYTES_MIN
            && reflink::space_id(&file)? == reflink::space_id(snapshot)?
        {
            punch(&file, 0..end)?;
        }
        reflink::share(&file, snapshot, 0..whole)?;
        punch(&file, whole..end)?;
        reflink::share(&file, snapshot, whole..length)?;
        Ok(file.sync_all()?)
    }
}

struct Copy<'a> {
    to: &'a File,
    from: &'a File,
    pause: &'a Pause,
    longest_step: Duration,
}

impl Copy<'_> {
    /// Clones one or more chunks at the start of `range`, and returns them.
    fn step(&mut self, range: Range<u64>) -> Result<Range<u64>, SnapshotError> {
        self.pause.check()?;
        let end = reflink::step_end(self.from, range.clone())?.max(range.start + 1);
        let (step, began) = (range.start..self.pause.chunk_end(end), Time::now());
        reflink::share(self.to, self.from, step.clone())?;
        self.longest_step = self.longest_step.max(Time::now() - began);
        Ok(step)
    }
}

/// Unlike truncation, it leaves the truncation detector's page alone.
fn punch(file: &File, range: Range<u64>) -> io::Result<()> {
    if !range.is_empty() {
        let mode = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        rustix::fs::fallocate(file, mode, range.start, range.end - range.start)?;
    }
    Ok(())
}
