//! Which version of a file it is, as far as its inode tells.

use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::time::{Duration, SystemTime};

use rustix::fs::{self, AtFlags, FileType, SeekFrom, StatxFlags, StatxTimestamp};
use rustix::io::Result;

use crate::digest::{Algorithm, Digester};
use crate::store::Summary;

/// Two changes this close can get the same time: twice the kernel's longest tick, and FAT's two seconds.
const FINE_GRAIN: Duration = Duration::from_millis(20);
const COARSE_GRAIN: Duration = Duration::from_millis(2020);
const ATTEMPTS: usize = 3;
/// The end of the year 9999, after which HTTP has no dates.
const SECONDS_MAX: i64 = 253_402_300_799;

/// A device's numbers, and an inode's.
pub type Id = (u32, u32, u64);

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Status {
    pub id: Id,
    pub kind: FileType,
    /// In milliseconds since 1970; 0 where the filesystem does not say.
    pub created: u64,
    size: u64,
    /// Seconds and nanoseconds. A program can set this time, and not the next.
    modified: (i64, u32),
    changed: (i64, u32),
}

fn milliseconds(seconds: i64) -> u64 {
    seconds.clamp(0, SECONDS_MAX) as u64 * 1000
}

impl Status {
    pub fn of(file: impl AsFd) -> Result<Self> {
        Self::ask(file, AtFlags::empty())
    }

    /// A network filesystem asks its server.
    fn latest(file: &File) -> Result<Self> {
        Self::ask(file, AtFlags::STATX_FORCE_SYNC)
    }

    fn ask(file: impl AsFd, flags: AtFlags) -> Result<Self> {
        let found =
            fs::statx(file, "", AtFlags::EMPTY_PATH | flags, StatxFlags::BASIC_STATS | StatxFlags::BTIME)?;
        let time = |time: StatxTimestamp| (time.tv_sec, time.tv_nsec);
        Ok(Self {
            id: (found.stx_dev_major, found.stx_dev_minor, found.stx_ino),
            kind: FileType::from_raw_mode(found.stx_mode.into()),
            created: milliseconds(found.stx_btime.tv_sec),
            size: found.stx_size,
            modified: time(found.stx_mtime),
            changed: time(found.stx_ctime),
        })
    }

    /// A status that any later write will change. `None` if the file does not rest.
    pub fn settled(file: &File) -> Result<Option<Self>> {
        let mut status = Self::latest(file)?;
        for _ in 0..ATTEMPTS {
            std::thread::sleep(status.unsettled_for(SystemTime::now()));
            // A write sets the time before it copies its bytes. This seek takes the inode's lock, and so waits for one
            // that is under way.
            _ = fs::seek(file, SeekFrom::Data(0));
            if std::mem::replace(&mut status, Self::latest(file)?) == status {
                return Ok(Some(status));
            }
        }
        Ok(None)
    }

    /// How long another change could still get the same time as the last.
    pub fn unsettled_for(&self, now: SystemTime) -> Duration {
        let (seconds, nanoseconds) = self.changed;
        let changed = Duration::from_millis(milliseconds(seconds)) + Duration::from_nanos(nanoseconds.into());
        let age = now.duration_since(SystemTime::UNIX_EPOCH + changed).unwrap_or_default();
        (if nanoseconds == 0 { COARSE_GRAIN } else { FINE_GRAIN }).saturating_sub(age)
    }

    pub fn verify(&self, file: &File) -> io::Result<()> {
        match Self::latest(file)? == *self {
            true => Ok(()),
            false => Err(io::Error::other("it changed while it was being read")),
        }
    }

    /// The ETag ends as that of a multipart upload does, which tells clients that it is no MD5. It leaves out the
    /// device's numbers, which a reboot can change.
    pub fn summary(&self) -> Summary {
        let Self { id: (_, _, inode), size, modified, changed, .. } = *self;
        let mut digester = Digester::new(Algorithm::Crc32);
        digester.update(format!("{inode} {size} {modified:?} {changed:?}").as_bytes());
        Summary { size, etag: digester.finish().etag + "-1", modified: milliseconds(modified.0) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_change_is_waited_out_for_as_long_as_the_filesystems_times_need() {
        let status = Status::of(tempfile::tempfile().unwrap()).unwrap();
        for (changed, now, wait) in [
            ((100, 1_000_000), 100_006, 15),
            ((100, 1_000_000), 100_021, 0),
            ((100, 0), 101_000, 1020),
            ((100, 0), 103_000, 0),
            ((i64::MAX, 1), 100_000, 20),
        ] {
            let now = SystemTime::UNIX_EPOCH + Duration::from_millis(now);
            assert_eq!(Status { changed, ..status }.unsettled_for(now), Duration::from_millis(wait));
        }
    }
}
