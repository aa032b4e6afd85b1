//! How a sender knows that a receiver must be woken, without a system call for each task.

#[cfg(not(test))]
use std::sync::atomic::{AtomicBool, Ordering, fence};

#[cfg(test)]
use loom::sync::atomic::{AtomicBool, Ordering, fence};

/// The two fences pair: either the receiver sees the task, or the sender sees it asleep.
#[derive(Default)]
pub(crate) struct Sleep(AtomicBool);

impl Sleep {
    /// Call it before the last look for tasks.
    pub fn announce(&self) {
        self.0.store(true, Ordering::Relaxed);
        fence(Ordering::SeqCst);
    }

    /// Call it after leaving a task. True for one sender only, who must ring.
    #[inline]
    pub fn interrupt(&self) -> bool {
        fence(Ordering::SeqCst);
        self.0.load(Ordering::Relaxed) && self.0.swap(false, Ordering::Relaxed)
    }
}

#[cfg(test)]
mod tests {
    use loom::sync::Arc;
    use loom::thread;

    use super::*;

    #[test]
    fn loom_a_receiver_that_misses_a_task_is_woken_once() {
        loom::model(|| {
            let shared = Arc::new((Sleep::default(), [AtomicBool::new(false), AtomicBool::new(false)]));
            let senders = [0, 1].map(|index| {
                let shared = shared.clone();
                thread::spawn(move || {
                    shared.1[index].store(true, Ordering::Release);
                    shared.0.interrupt()
                })
            });
            shared.0.announce();
            let sleeps = !shared.1.iter().any(|task| task.load(Ordering::Acquire));
            let rings = senders.into_iter().map(|sender| u8::from(sender.join().unwrap())).sum::<u8>();
            assert!(rings == 1 || rings == 0 && !sleeps);
        });
    }
}
