//! The record of writes.

/// The stamps that a block or an object may have. Zero stands for zeroes, or for no object.
#[derive(Clone, Debug, Default)]
pub struct Expected {
    acknowledged: u64,
    /// A write that was not answered may land at any time: it can still be in a socket.
    unanswered: Vec<u64>,
    /// By the latest read.
    found: u64,
    pub may_be_blank: bool,
    has_new_write: bool,
}

impl Expected {
    pub fn record(&mut self, stamp: u64, is_acknowledged: bool) {
        if is_acknowledged {
            (self.acknowledged, self.may_be_blank, self.has_new_write) = (stamp, false, stamp != 0);
        } else {
            self.unanswered.push(stamp);
        }
    }

    /// For a snapshot that is being taken: it may also hold what its source may hold now.
    pub fn allow(&mut self, source: &Self) {
        for stamp in source.unanswered.iter().chain([&source.acknowledged]) {
            if *stamp != self.acknowledged && !self.unanswered.contains(stamp) {
                self.unanswered.push(*stamp);
            }
        }
    }

    /// For a rollback, which waits until no write can land.
    pub fn return_to(&mut self, snapshot: &Self) {
        *self = Self { has_new_write: self.has_new_write, ..snapshot.clone() };
    }

    /// When no connection is left, no write can land any more, and the audit has seen what is there.
    /// Returns whether a write has been acknowledged since the last call.
    pub fn settle(&mut self) -> bool {
        (self.acknowledged, self.may_be_blank) = (self.found, false);
        self.unanswered.clear();
        std::mem::take(&mut self.has_new_write)
    }

    #[track_caller]
    pub fn check(&mut self, found: &[u8], content: impl Fn(u64) -> Vec<u8>) {
        let stamp = found.first_chunk().map_or(0, |bytes| u64::from_le_bytes(*bytes));
        assert!(found == content(stamp), "what has the stamp {stamp} is torn");
        let is_expected = stamp == self.acknowledged || self.unanswered.contains(&stamp);
        assert!(is_expected || stamp == 0 && self.may_be_blank, "found {stamp} in the place of {self:?}");
        self.found = stamp;
    }
}
