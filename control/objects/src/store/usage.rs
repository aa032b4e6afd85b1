//! What a bucket holds, and its quota. Nothing here blocks.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use serde::{Deserialize, Serialize};

use super::{Bucket, Result, StoreError};

/// A copy counts in full, although it takes no space.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct BucketUsage {
    pub objects: u64,
    pub bytes: u64,
    /// Multipart uploads that are neither completed nor aborted.
    pub uploads: u64,
    pub upload_bytes: u64,
}

/// A record of the index, which each commit brings up to date.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Totals {
    pub usage: BucketUsage,
    /// Of the files that are named, each counted once.
    pub file_bytes: u64,
    /// Of the objects that are in the index itself.
    pub inline_bytes: u64,
}

impl Totals {
    fn charged(&self) -> u64 {
        self.charged_with(Bytes::default())
    }

    /// A copy of a range keeps all of its file, so the files can come to more than the objects.
    fn charged_with(&self, more: Bytes) -> u64 {
        let named = (self.usage.bytes + self.usage.upload_bytes).saturating_add(more.named);
        named.max((self.file_bytes + self.inline_bytes).saturating_add(more.stored))
    }
}

/// What is added to the sizes of objects and parts, and to those of the files.
#[derive(Clone, Copy, Default)]
struct Bytes {
    named: u64,
    stored: u64,
}

#[derive(Default)]
pub struct Ledger(Mutex<Balance>);

#[derive(Default)]
struct Balance {
    totals: Totals,
    /// Of bodies that are on their way to a commit.
    reserved: Bytes,
    quota: Option<u64>,
}

impl Balance {
    fn require(&self, used: u64, wanted: u64) -> Result<()> {
        match self.quota {
            Some(quota) if wanted > 0 && used.saturating_add(wanted) > quota => {
                Err(StoreError::OverQuota { quota, used, wanted })
            }
            _ => Ok(()),
        }
    }

    /// Gives what would then be reserved.
    fn require_more(&self, named: u64, stored: u64) -> Result<Bytes> {
        let Self { totals, reserved, .. } = self;
        let more = Bytes {
            named: reserved.named.saturating_add(named),
            stored: reserved.stored.saturating_add(stored),
        };
        let used = totals.charged_with(*reserved);
        self.require(used, totals.charged_with(more) - used).map(|()| more)
    }

    fn release(&mut self, bytes: &mut Bytes) {
        let Bytes { named, stored } = std::mem::take(bytes);
        self.reserved.named -= named;
        self.reserved.stored -= stored;
    }
}

impl Ledger {
    fn lock(&self) -> MutexGuard<'_, Balance> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn totals(&self) -> Totals {
        self.lock().totals
    }

    /// A change that adds nothing is always allowed.
    pub fn allow(&self, before: &Totals, after: &Totals) -> Result<()> {
        self.lock().require(before.charged(), after.charged().saturating_sub(before.charged()))
    }

    /// In one step, so that no body is ever counted twice or not at all.
    pub fn publish<'a>(&self, totals: Totals, spent: impl IntoIterator<Item = &'a mut Reservation>) {
        let mut balance = self.lock();
        balance.totals = totals;
        spent.into_iter().for_each(|reservation| balance.release(&mut reservation.bytes));
    }
}

/// A body's share of the quota until it is committed.
pub struct Reservation {
    ledger: Arc<Ledger>,
    bytes: Bytes,
}

impl Reservation {
    pub fn new(ledger: &Arc<Ledger>) -> Self {
        Self { ledger: ledger.clone(), bytes: Bytes::default() }
    }

    /// For a body that is written.
    pub fn grow_to(&mut self, bytes: u64) -> Result<()> {
        let more = bytes.saturating_sub(self.bytes.named);
        self.add(more, more)
    }

    /// For one that shares its file.
    pub fn add_shared(&mut self, bytes: u64) -> Result<()> {
        self.add(bytes, 0)
    }

    fn add(&mut self, named: u64, stored: u64) -> Result<()> {
        if named > 0 {
            let mut balance = self.ledger.lock();
            balance.reserved = balance.require_more(named, stored)?;
            self.bytes = Bytes { named: self.bytes.named + named, stored: self.bytes.stored + stored };
        }
        Ok(())
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        if self.bytes.named > 0 {
            self.ledger.lock().release(&mut self.bytes);
        }
    }
}

impl Bucket {
    /// As of the latest commit.
    pub fn usage(&self) -> BucketUsage {
        self.ledger.totals().usage
    }

    pub fn quota(&self) -> Option<u64> {
        self.ledger.lock().quota
    }

    /// It also holds for requests that are under way. What is stored already stays.
    pub fn set_quota(&self, quota: Option<u64>) {
        self.ledger.lock().quota = quota;
    }

    /// Whether a body of this size would be let in now. It reserves nothing.
    pub(crate) fn require_quota(&self, bytes: u64) -> Result<()> {
        self.ledger.lock().require_more(bytes, bytes).map(drop)
    }

    pub(super) fn has_quota_for_files(&self, bytes: u64) -> bool {
        self.ledger.lock().require_more(0, bytes).is_ok()
    }
}
