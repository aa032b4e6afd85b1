//! A thread that enters an io_uring for a core, so that the core can stop waiting for it.
//!
//! Filesystems do not pass "do not wait" down to the block layer (see `iomap_dio_submit_bio`), so starting a read
//! or a write sleeps for as long as the disk's queue is full. Kernel workers are safe too, but each takes one call
//! at a time. This thread takes the whole batch, on the core's own CPU. The core sleeps meanwhile, unless the disk
//! has been keeping the thread waiting.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::{Arc, mpsc};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

/// What a stalled disk costs its core, once. A full batch takes the kernel well under this.
const WAIT_MAX: Duration = Duration::from_millis(1);
/// After a call has slept, the core waits for none until so many in a row have not.
const PROMPT_CALLS: u32 = 16;
const STACK_BYTES: usize = 256 << 10;

/// Any state but these two is a call, with the number of entries to submit.
const IDLE: u32 = u32::MAX;
const DROPPED: u32 = IDLE - 1;
/// In a call: the core has gone on.
const LATE: u32 = 1 << 30;

struct Shared {
    state: AtomicU32,
    /// How many of [`PROMPT_CALLS`] are still to come.
    prompt_calls_due: AtomicU32,
}

/// Dropping it ends the thread, without waiting for it.
pub(super) struct Issuer {
    shared: Arc<Shared>,
    thread: Thread,
}

impl Issuer {
    /// The thread makes the ring with `set_up`, as only its maker may enter one. It rings `doorbell`, an eventfd,
    /// whenever it returns late. `enter` returns whether it slept.
    pub(super) fn spawn<R: Clone + Send + 'static>(
        doorbell: OwnedFd,
        set_up: impl FnOnce() -> io::Result<R> + Send + 'static,
        enter: fn(&R, u32) -> bool,
    ) -> io::Result<(Issuer, R)> {
        let shared = Arc::new(Shared { state: IDLE.into(), prompt_calls_due: 0.into() });
        let (own, core, (made, outcome)) = (shared.clone(), thread::current(), mpsc::channel());
        let serve = move || {
            let outcome = set_up();
            let ring = outcome.as_ref().ok().cloned();
            let (Ok(()), Some(ring)) = (made.send(outcome), ring) else { return };
            loop {
                match own.state.load(Acquire) {
                    IDLE => thread::park(),
                    DROPPED => return,
                    call => {
                        let due = own.prompt_calls_due.load(Relaxed).saturating_sub(1);
                        let has_slept = enter(&ring, call & !LATE);
                        own.prompt_calls_due.store(if has_slept { PROMPT_CALLS } else { due }, Relaxed);
                        match own.state.swap(IDLE, AcqRel) {
                            DROPPED => return,
                            call if call & LATE == 0 => core.unpark(),
                            _ => _ = rustix::io::write(&doorbell, &1u64.to_ne_bytes()),
                        }
                    }
                }
            }
        };
        let handle =
            thread::Builder::new().name("file-issuer".into()).stack_size(STACK_BYTES).spawn(serve)?;
        let ring = outcome.recv().expect("the thread answers, or aborts the process")?;
        Ok((Issuer { shared, thread: handle.thread().clone() }, ring))
    }

    #[inline]
    pub(super) fn is_late(&self) -> bool {
        self.shared.state.load(Acquire) != IDLE
    }

    /// Not while it is late.
    pub(super) fn enter(&self, count: u32) {
        let is_awaited = self.shared.prompt_calls_due.load(Relaxed) == 0;
        self.shared.state.store(if is_awaited { count } else { count | LATE }, Release);
        self.thread.unpark();
        if !is_awaited {
            return thread::yield_now();
        }
        let deadline = Instant::now() + WAIT_MAX;
        while self.shared.state.load(Acquire) == count {
            match deadline.checked_duration_since(Instant::now()) {
                Some(left) => thread::park_timeout(left),
                None => _ = self.shared.state.compare_exchange(count, count | LATE, AcqRel, Acquire),
            }
        }
    }
}

impl Drop for Issuer {
    fn drop(&mut self) {
        self.shared.state.store(DROPPED, Release);
        self.thread.unpark();
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Barrier;

    use rustix::event::{EventfdFlags, eventfd};

    use super::*;

    #[test]
    fn the_core_goes_on_without_a_call_that_sleeps_and_hears_when_it_returns() {
        let (doorbell, barrier) = (eventfd(0, EventfdFlags::CLOEXEC).unwrap(), Arc::new(Barrier::new(2)));
        let (issuer, barrier) = Issuer::spawn(
            doorbell.try_clone().unwrap(),
            || Ok(barrier),
            |barrier, _| {
                barrier.wait();
                false
            },
        )
        .unwrap();
        for _ in 0..3 {
            issuer.enter(0);
            assert!(issuer.is_late());
            barrier.wait();
            rustix::io::read(&doorbell, &mut [0; 8]).unwrap();
            assert!(!issuer.is_late());
        }
    }

    /// A call that the core has not waited for rings the doorbell, however soon it returns.
    #[test]
    fn after_a_call_that_slept_the_core_waits_for_none_until_the_disk_keeps_up() {
        let doorbell = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK).unwrap();
        let (issuer, ()) =
            Issuer::spawn(doorbell.try_clone().unwrap(), || Ok(()), |(), count| count == 1).unwrap();
        let call = |count| {
            issuer.enter(count);
            while issuer.is_late() {
                thread::yield_now();
            }
        };
        call(1);
        (0..PROMPT_CALLS).for_each(|_| call(0));
        assert_eq!(issuer.shared.prompt_calls_due.load(Relaxed), 0);
        let (mut rings, deadline) = (0, Instant::now() + Duration::from_secs(30));
        while rings < PROMPT_CALLS.into() {
            let mut count = [0; 8];
            _ = rustix::io::read(&doorbell, &mut count);
            rings += u64::from_ne_bytes(count);
            assert!(Instant::now() < deadline, "the core waited for all but {rings} calls");
        }
    }
}
