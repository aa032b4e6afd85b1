//! Group commit for one volume across all cores.
//!
//! Linux reports a write-back error to one sync only: a second sync, concurrent or later, succeeds although
//! the data is lost. So a volume runs one sync at a time, and the first failure is final.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicI32, AtomicU64};

#[derive(Default)]
pub(crate) struct Durability {
    /// Steps when a sync starts and when it succeeds, so it is odd while one runs.
    phase: AtomicU64,
    failure: AtomicI32,
}

/// The phase at which everything written before the goal was set is durable.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Goal(u64);

#[derive(PartialEq, Eq, Debug)]
pub(crate) enum Verdict {
    Durable,
    Failed(i32),
    /// The caller must sync, and then call [`Durability::finish`].
    Sync,
    Wait,
}

impl Durability {
    /// A sync that is already running may have missed the caller's data, so it does not count.
    pub(crate) fn goal(&self) -> Goal {
        Goal((self.phase.load(SeqCst) + 3) & !1)
    }

    pub(crate) fn pursue(&self, goal: Goal) -> Verdict {
        let phase = self.phase.load(SeqCst);
        if let Some(errno) = self.failure() {
            Verdict::Failed(errno)
        } else if phase >= goal.0 {
            Verdict::Durable
        } else if phase & 1 == 0 && self.phase.compare_exchange(phase, phase + 1, SeqCst, SeqCst).is_ok() {
            Verdict::Sync
        } else {
            Verdict::Wait
        }
    }

    pub(crate) fn finish(&self, result: Result<(), i32>) {
        match result {
            Ok(()) => _ = self.phase.fetch_add(1, SeqCst),
            Err(errno) => self.failure.store(errno, SeqCst),
        }
    }

    pub(crate) fn fail(&self, errno: i32) {
        self.finish(Err(if errno == 0 { libc::EIO } else { errno }));
    }

    pub(crate) fn failure(&self) -> Option<i32> {
        Some(self.failure.load(SeqCst)).filter(|&errno| errno != 0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn latecomers_share_the_next_sync() {
        let durability = Durability::default();
        let early = durability.goal();
        assert_eq!(durability.pursue(early), Verdict::Sync);
        let (late, later) = (durability.goal(), durability.goal());
        assert_eq!(durability.pursue(late), Verdict::Wait);
        durability.finish(Ok(()));
        assert_eq!(durability.pursue(early), Verdict::Durable);
        assert_eq!(durability.pursue(late), Verdict::Sync);
        durability.finish(Ok(()));
        assert_eq!(durability.pursue(later), Verdict::Durable);
    }

    #[test]
    fn a_failure_reaches_those_who_waited_and_all_who_follow() {
        let durability = Durability::default();
        let (first, second) = (durability.goal(), durability.goal());
        assert_eq!(durability.pursue(first), Verdict::Sync);
        assert_eq!(durability.pursue(second), Verdict::Wait);
        durability.finish(Err(libc::EIO));
        for goal in [first, second, durability.goal()] {
            assert_eq!(durability.pursue(goal), Verdict::Failed(libc::EIO));
        }
    }
}
