//! Keeps a flush from vouching for writes that a lost write cache may have taken with it.

use crate::initiator::Identity;
use crate::{Error, ErrorKind};

#[derive(Default)]
pub(super) struct CachedWrites {
    /// How many writes a target with a volatile cache has acknowledged.
    acknowledged: u64,
    /// How many of those a flush has covered.
    flushed: u64,
    is_lost: bool,
}

impl CachedWrites {
    /// What a flush covers, if it is submitted now.
    #[inline]
    pub fn mark(&self) -> u64 {
        self.acknowledged
    }

    #[inline]
    pub fn handle_written(&mut self, target: &Identity) {
        self.acknowledged += u64::from(target.has_cache);
    }

    /// The target has flushed. No later flush could make up for a loss, so each one fails.
    pub fn handle_flushed(&mut self, mark: u64) -> Result<(), Error> {
        if self.is_lost {
            let cause = "the target restarted or changed while its write cache held writes of this session, which may be lost; open the volume again, and repeat all since the last flush";
            return Err(Error::new(ErrorKind::DataLost, cause));
        }
        self.flushed = self.flushed.max(mark);
        Ok(())
    }

    pub fn handle_reconnected(&mut self, before: &Identity, after: &Identity) {
        self.is_lost |=
            self.has_unflushed() && (before.instance.is_none() || before.instance != after.instance);
    }

    pub fn has_unflushed(&self) -> bool {
        self.flushed < self.acknowledged
    }
}
