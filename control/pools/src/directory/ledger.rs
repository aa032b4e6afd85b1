//! What each filesystem has left once every volume on it has been written in full.
//!
//! A volume is owed its size, less the blocks that it shares with nothing. Hosts' writes take as much from what is
//! owed as from what is free, so one count holds until something is admitted or deleted. A count reads every
//! volume's extents, and so is not made for each change.

use std::collections::HashMap;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, Weak};
use std::time::{Duration, Instant};

use rocewell_volume::reflink;

use super::tree::{Kind, Tree};
use crate::{PoolError, Usage, locked};

/// Of a filesystem's capacity. Single blocks, written at random, each need records of their extent.
const RESERVE_DIVISOR: u64 = 32;
/// Counting takes at most this part of the time.
const COUNT_DIVISOR: u32 = 50;
const COUNT_INTERVAL: Duration = Duration::from_millis(900);
/// XFS and btrfs free a deleted file's blocks in the background.
const FREEING_TIME: Duration = Duration::from_secs(3);
const FREEING_POLL: Duration = Duration::from_millis(100);

/// A file volume outside any pool that hosts may write to.
#[derive(Clone, Debug, PartialEq)]
pub struct PlainFile {
    pub filesystem: u64,
    pub path: PathBuf,
    pub size: u64,
}

/// One for the process.
#[derive(Default)]
pub struct Ledger {
    accounts: Mutex<HashMap<u64, Arc<Account>>>,
}

impl Ledger {
    /// For a plain file that is to be made or to grow, if a pool shares its filesystem. It blocks.
    pub fn admit_file(&self, path: &Path, bytes: u64) -> Result<Option<Charge>, PoolError> {
        let account = reflink::space_id_at(path)
            .and_then(|filesystem| locked(&self.accounts).get(&filesystem).cloned());
        let account = account.filter(|account| !account.trees().is_empty());
        account.map(|account| account.admit(bytes, || Ok(bytes), false)).transpose()
    }

    pub fn set_plain_files(&self, files: Vec<PlainFile>) {
        let mut sorted = HashMap::<_, Vec<_>>::new();
        files.into_iter().for_each(|file| sorted.entry(file.filesystem).or_default().push(file));
        let mut accounts = locked(&self.accounts);
        sorted.keys().for_each(|filesystem| _ = accounts.entry(*filesystem).or_default());
        for (filesystem, account) in accounts.iter() {
            let (mut books, files) = (locked(&account.0), sorted.remove(filesystem).unwrap_or_default());
            if books.files != files {
                (books.files, books.outdated_at) = (files, Some(Instant::now()));
            }
        }
    }

    pub(super) fn enter(&self, tree: &Arc<Tree>) -> Arc<Account> {
        let account = locked(&self.accounts).entry(tree.filesystem).or_default().clone();
        let mut books = locked(&account.0);
        books.trees.retain(|tree| tree.strong_count() > 0);
        books.trees.push(Arc::downgrade(tree));
        books.outdated_at = Some(Instant::now());
        drop(books);
        account
    }
}

#[derive(Default)]
pub(super) struct Account(Mutex<Books>);

#[derive(Default)]
struct Books {
    trees: Vec<Weak<Tree>>,
    files: Vec<PlainFile>,
    count: Option<Count>,
    /// A count that began before then misses some volumes.
    outdated_at: Option<Instant>,
    deleted_at: Option<Instant>,
    /// For the changes under way.
    pending: i128,
    /// For all that have been made.
    charged: i128,
}

#[derive(Clone, Copy)]
struct Count {
    began: Instant,
    took: Duration,
    free: u64,
    owed: i128,
    /// [`Books::charged`] when it began.
    charged: i128,
}

impl Books {
    fn current_count(&self) -> Option<Count> {
        self.count.filter(|count| self.outdated_at.is_none_or(|time| time < count.began))
    }

    fn owed(&self, count: &Count) -> i128 {
        count.owed + self.pending + self.charged - count.charged
    }
}

impl Account {
    fn trees(&self) -> Vec<Arc<Tree>> {
        locked(&self.0).trees.iter().filter_map(Weak::upgrade).collect()
    }

    /// With nothing owed.
    fn space(&self) -> Result<Usage, PoolError> {
        let tree = self.trees().pop().ok_or(PoolError::Offline("the pool has been closed".into()))?;
        let found = rustix::fs::fstatvfs(&tree.directory).map_err(PoolError::file("examine", &tree.path))?;
        let used = found.f_blocks.saturating_sub(found.f_bfree) * found.f_frsize;
        let capacity = used + found.f_bavail * found.f_frsize;
        Ok(Usage { capacity, used, owed: 0, reserve: capacity / RESERVE_DIVISOR })
    }

    fn count(&self) -> Result<Count, PoolError> {
        let (began, charged, files) = {
            let books = locked(&self.0);
            (Instant::now(), books.charged, books.files.clone())
        };
        let free_before = self.space()?.free();
        let mut owed: i128 = files.iter().map(|it| owed_to(File::open(&it.path).ok(), || it.size)).sum();
        for tree in self.trees() {
            let volumes = tree.names(Kind::Volume)?.into_iter();
            let own = |name| {
                owed_to(tree.data(Kind::Volume, &name, false).ok(), || tree.length(Kind::Volume, &name))
            };
            owed += volumes.map(own).sum::<i128>();
        }
        if locked(&self.0).count.is_none_or(|last| (last.owed, last.charged) != (owed, charged))
            && let Some(tree) = self.trees().pop()
        {
            reflink::settle_space(&tree.directory).map_err(PoolError::file("sync", &tree.path))?;
        }
        // Writes and discards meanwhile can then only make it too careful.
        let count = Count {
            began,
            took: began.elapsed(),
            free: free_before.min(self.space()?.free()),
            owed,
            charged,
        };
        let mut books = locked(&self.0);
        let newest = books.count.filter(|other| other.began > began).unwrap_or(count);
        Ok(*books.count.insert(newest))
    }

    pub fn usage(&self) -> Result<Usage, PoolError> {
        let is_recent =
            |count: &Count| count.began.elapsed() < COUNT_INTERVAL.max(count.took * COUNT_DIVISOR);
        let recent = locked(&self.0).current_count().filter(is_recent);
        let (count, usage) = (recent.map_or_else(|| self.count(), Ok)?, self.space()?);
        // What has been used since is taken for hosts' writes.
        let owed = locked(&self.0).owed(&count) - i128::from(count.free.saturating_sub(usage.free()));
        Ok(Usage { owed: clamped(owed), ..usage })
    }

    /// Sets space aside: `most` if the last count leaves room for that, and otherwise what `exact` says after a new
    /// count.
    pub fn admit(
        self: &Arc<Self>,
        most: u64,
        exact: impl Fn() -> Result<u64, PoolError>,
        overcommit: bool,
    ) -> Result<Charge, PoolError> {
        let space = self.space()?;
        if let Ok(charge) = self.try_charge(most, locked(&self.0), Books::current_count, space, overcommit) {
            return Ok(charge);
        }
        let deleted_at = locked(&self.0).deleted_at;
        loop {
            let (needed, _, space) = (exact()?, self.count()?, self.space()?);
            let books = locked(&self.0);
            let is_freeing = deleted_at.is_some_and(|time| time.elapsed() < FREEING_TIME);
            match self.try_charge(needed, books, |books| books.count, space, overcommit) {
                Err(_) if is_freeing => {
                    self.trees().iter().take(1).for_each(|tree| _ = rustix::fs::syncfs(&tree.directory));
                    std::thread::sleep(FREEING_POLL);
                }
                outcome => return outcome,
            }
        }
    }

    fn try_charge(
        self: &Arc<Self>,
        needed: u64,
        mut books: MutexGuard<'_, Books>,
        count: impl FnOnce(&Books) -> Option<Count>,
        space: Usage,
        overcommit: bool,
    ) -> Result<Charge, PoolError> {
        // What has been used since is taken for other programs' files.
        let left = |count: Count| i128::from(count.free.min(space.free())) - books.owed(&count);
        let left = count(&books).map_or(-1, left) - i128::from(space.reserve);
        if left < needed.into() && !overcommit {
            return Err(PoolError::NoSpace { available: clamped(left), needed: needed.max(1) });
        }
        books.pending += i128::from(needed);
        Ok(Charge { account: self.clone(), bytes: needed.into() })
    }

    pub fn note_deletion(&self) {
        locked(&self.0).deleted_at = Some(Instant::now());
    }
}

/// Space that is set aside, until it is dropped.
pub struct Charge {
    account: Arc<Account>,
    bytes: i128,
}

impl Charge {
    pub(super) fn keep_if(self, outcome: Result<(), PoolError>) -> Result<(), PoolError> {
        outcome.inspect(|()| locked(&self.account.0).charged += self.bytes)
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        locked(&self.account.0).pending -= self.bytes;
    }
}

/// One that cannot be examined is owed all of its `size`.
fn owed_to(volume: Option<File>, size: impl FnOnce() -> u64) -> i128 {
    let rest =
        |file: File| Some(file.metadata().ok()?.len().saturating_sub(reflink::exclusive_bytes(&file).ok()?));
    volume.and_then(rest).unwrap_or_else(size).into()
}

fn clamped(bytes: i128) -> u64 {
    bytes.clamp(0, u64::MAX.into()) as u64
}
