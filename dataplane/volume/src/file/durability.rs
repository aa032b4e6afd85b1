//! Group commit for one volume across all cores.
//!
//! Linux reports a write-back error to one sync only: a second sync, concurrent or later, succeeds although
//! the data is lost. So a volume runs one sync at a time, and the first failure is final.

use std::sync::atomic::Ordering::SeqCst;

use crate::atomic::{AtomicI32, AtomicU64};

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
    use loom::thread;

    use super::*;

    #[test]
    fn latecomers_share_the_next_sync() {
        loom::model(|| {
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
        });
    }

    #[test]
    fn a_failure_reaches_those_who_waited_and_all_who_follow() {
        loom::model(|| {
            let durability = Durability::default();
            let (first, second) = (durability.goal(), durability.goal());
            assert_eq!(durability.pursue(first), Verdict::Sync);
            assert_eq!(durability.pursue(second), Verdict::Wait);
            durability.finish(Err(libc::EIO));
            for goal in [first, second, durability.goal()] {
                assert_eq!(durability.pursue(goal), Verdict::Failed(libc::EIO));
            }
        });
    }

    #[test]
    fn loom_durable_means_that_a_sync_began_after_the_write_and_that_none_failed() {
        for fails_first in [false, true] {
            loom::model(move || {
                // What is dirty and what is synced, a bit for each core. The kernel orders these.
                let shared = loom::sync::Arc::new((
                    Durability::default(),
                    loom::sync::Mutex::new((0, 0, fails_first)),
                ));
                let flush = move |bit: u8| {
                    let (durability, kernel) = &*shared;
                    kernel.lock().unwrap().0 |= bit;
                    let goal = durability.goal();
                    loop {
                        match durability.pursue(goal) {
                            Verdict::Durable => return assert_eq!(kernel.lock().unwrap().1 & bit, bit),
                            Verdict::Failed(_) => return assert!(fails_first),
                            Verdict::Wait => thread::yield_now(),
                            Verdict::Sync => {
                                let mut state = kernel.lock().unwrap();
                                let (dirty, synced, fails) = *state;
                                *state = (0, if fails { synced } else { synced | dirty }, false);
                                drop(state);
                                durability.finish(if fails { Err(libc::EIO) } else { Ok(()) });
                            }
                        }
                    }
                };
                let other = flush.clone();
                let thread = thread::spawn(move || other(2));
                flush(1);
                thread.join().unwrap();
            });
        }
    }
}
