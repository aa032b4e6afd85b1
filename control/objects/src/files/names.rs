//! A directory's names in S3's order, a batch at a time. The kernel gives them in no order, so each batch would cost
//! a reading of the whole directory. For a large one, a window of the names that come next is therefore kept.

use std::collections::{BinaryHeap, VecDeque};
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant, SystemTime};

use rustix::fs::{DirEntry, FileType};
use rustix::io::Result;

use super::root::Entries;
use super::version::Status;

const BATCH: usize = 256;
const WINDOW_BYTES: usize = 16 << 20;
const KEPT_BYTES: usize = 2 * WINDOW_BYTES;
const KEPT_WINDOWS: usize = 64;
/// What it costs to hold a name, beside its bytes.
const NAME_OVERHEAD: usize = 48;
/// Some filesystems do not change a directory's times with its entries.
const AGE_MAX: Duration = Duration::from_secs(60);

/// A directory's ends in `/`, and so sorts as the keys beneath it do.
pub type Name = Box<str>;

pub struct Batch {
    pub names: Vec<Name>,
    pub is_last: bool,
}

pub struct Names {
    /// The one that was used last is at the back. The lock is held while one is read, which bounds the memory.
    windows: Mutex<VecDeque<Window>>,
    window_bytes: usize,
}

struct Window {
    directory: Status,
    read_at: Instant,
    /// Whether any later change of the directory shows in its status.
    is_settled: bool,
    from: Vec<u8>,
    names: Vec<Name>,
    bytes: usize,
    is_last: bool,
}

impl Default for Names {
    fn default() -> Self {
        Self::new(WINDOW_BYTES)
    }
}

impl Names {
    pub fn new(window_bytes: usize) -> Self {
        Self { windows: Mutex::default(), window_bytes }
    }

    /// The first names that are `from` or later, as they were at `start` or since.
    pub fn batch(&self, mut entries: Entries, from: &[u8], start: Instant) -> Result<Batch> {
        let (directory, read_at) = (entries.status, Instant::now());
        let is_settled = directory.unsettled_for(SystemTime::now()).is_zero();
        let first = entries.by_ref().take(BATCH).collect::<Result<Vec<_>>>()?;
        if first.len() < BATCH {
            let (names, _, is_last) = least(first.into_iter().map(Ok), from, usize::MAX)?;
            return Ok(Batch { names, is_last });
        }
        let mut windows = self.windows.lock().unwrap_or_else(PoisonError::into_inner);
        let is_usable = |window: &Window| {
            let is_current = window.is_settled && window.directory == directory;
            window.directory.id == directory.id && (is_current || window.read_at >= start) && window.has(from)
        };
        let window = match windows.iter().rposition(is_usable).and_then(|position| windows.remove(position)) {
            Some(window) => window,
            None => {
                let all = first.into_iter().map(Ok).chain(entries);
                let (names, bytes, is_last) = least(all, from, self.window_bytes)?;
                Window { directory, read_at, is_settled, from: from.into(), names, bytes, is_last }
            }
        };
        let rest = &window.names[window.names.partition_point(|name| name.as_bytes() < from)..];
        let names = Vec::from_iter(rest.iter().take(BATCH).cloned());
        let batch = Batch { is_last: window.is_last && names.len() == rest.len(), names };
        windows.push_back(window);
        while windows.len() > KEPT_WINDOWS || windows.iter().map(|it| it.bytes).sum::<usize>() > KEPT_BYTES {
            windows.pop_front();
        }
        Ok(batch)
    }

    pub fn forget_old(&self) {
        if let Ok(mut windows) = self.windows.try_lock() {
            windows.retain(|window| window.read_at.elapsed() < AGE_MAX);
        }
    }
}

impl Window {
    fn has(&self, from: &[u8]) -> bool {
        let reaches = self.names.last().is_some_and(|last| from <= last.as_bytes());
        &self.from[..] <= from && (self.is_last || reaches)
    }
}

/// The least names from `from` on that fit, in order; their cost; and whether they are all.
fn least(
    entries: impl Iterator<Item = Result<DirEntry>>,
    from: &[u8],
    bytes_max: usize,
) -> Result<(Vec<Name>, usize, bool)> {
    let (mut kept, mut bytes, mut dropped) = (BinaryHeap::<Name>::new(), 0, None::<Name>);
    for entry in entries {
        let entry = entry?;
        let Ok(name) = entry.file_name().to_str() else { continue };
        let endings: &[&str] = match entry.file_type() {
            FileType::RegularFile => &[""],
            FileType::Directory => &["/"],
            // What it leads to can change while this directory does not. It is looked up at each of its two places.
            FileType::Symlink | FileType::Unknown => &["", "/"],
            _ => &[],
        };
        for name in endings.iter().map(|ending| Name::from([name, *ending].concat())) {
            if name.as_bytes() >= from && dropped.as_ref().is_none_or(|dropped| name < *dropped) {
                bytes += name.len() + NAME_OVERHEAD;
                kept.push(name);
            }
            while bytes > bytes_max && kept.len() > 1 {
                dropped = kept.pop().inspect(|name| bytes -= name.len() + NAME_OVERHEAD);
            }
        }
    }
    let mut names = kept.into_vec();
    names.sort_unstable();
    // A name that is made again meanwhile can come twice.
    names.dedup();
    Ok((names, bytes, dropped.is_none()))
}
