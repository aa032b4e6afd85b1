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
    /// A copy of a range keeps all of its file, so the files can come to more than the objects.
    fn charged(&self) -> u64 {
        (self.usage.bytes + self.usage.upload_bytes).max(self.file_bytes + self.inline_bytes)
    }
}

#[derive(Default)]
pub struct Ledger(Mutex<Balance>);

#[derive(Default)]
struct Balance {
    totals: Totals,
    /// Of bodies that are on their way to a commit.
    reserved: u64,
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

    fn require_more(&self, wanted: u64) -> Result<()> {
        self.require(self.totals.charged() + self.reserved, wanted)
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
        spent.into_iter().for_each(|reservation| balance.reserved -= std::mem::take(&mut reservation.bytes));
    }
}

/// A body's share of the quota until it is committed.
pub struct Reservation {
    ledger: Arc<Ledger>,
    bytes: u64,
}

impl Reservation {
    pub fn new(ledger: &Arc<Ledger>) -> Self {
        Self { ledger: ledger.clone(), bytes: 0 }
    }

    pub fn grow_to(&mut self, bytes: u64) -> Result<()> {
        if let Some(more @ 1..) = bytes.checked_sub(self.bytes) {
            let mut balance = self.ledger.lock();
            balance.require_more(more)?;
            balance.reserved += more;
            self.bytes = bytes;
        }
        Ok(())
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        if self.bytes > 0 {
            self.ledger.lock().reserved -= self.bytes;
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
        self.ledger.lock().require_more(bytes)
    }
}
