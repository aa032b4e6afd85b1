//! A thread that enters an io_uring for a core, so that the core can stop waiting for it.
//!
//! Filesystems do not pass "do not wait" down to the block layer (see `iomap_dio_submit_bio`), so starting a read
//! or a write sleeps for as long as the disk's queue is full. Kernel workers are safe too, but each takes one call
//! at a time. This thread takes the whole batch, on the core's own CPU, while the core sleeps.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Release};
use std::sync::{Arc, mpsc};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

/// What a stalled disk costs its core, once. A full batch takes the kernel well under this.
const WAIT_MAX: Duration = Duration::from_millis(1);
const STACK_BYTES: usize = 256 << 10;

/// Any state but these two is a call, with the number of entries to submit.
const IDLE: u32 = u32::MAX;
const DROPPED: u32 = IDLE - 1;
/// In a call: the core has gone on.
const LATE: u32 = 1 << 30;

/// Dropping it ends the thread, without waiting for it.
pub(super) struct Issuer {
    state: Arc<AtomicU32>,
    thread: Thread,
}

impl Issuer {
    /// The thread makes the ring with `set_up`, as only its maker may enter one. It rings `doorbell`, an eventfd,
    /// whenever it returns late.
    pub(super) fn spawn<R: Clone + Send + 'static>(
        doorbell: OwnedFd,
        set_up: impl FnOnce() -> io::Result<R> + Send + 'static,
        enter: fn(&R, u32),
    ) -> io::Result<(Issuer, R)> {
        let (state, core, (made, outcome)) =
            (Arc::new(AtomicU32::new(IDLE)), thread::current(), mpsc::channel());
        let shared = state.clone();
        let serve = move || {
            let outcome = set_up();
            let ring = outcome.as_ref().ok().cloned();
            let (Ok(()), Some(ring)) = (made.send(outcome), ring) else { return };
            loop {
                match shared.load(Acquire) {
                    IDLE => thread::park(),
                    DROPPED => return,
                    call => {
                        enter(&ring, call & !LATE);
                        match shared.swap(IDLE, AcqRel) {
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
        Ok((Issuer { state, thread: handle.thread().clone() }, ring))
    }

    #[inline]
    pub(super) fn is_late(&self) -> bool {
        self.state.load(Acquire) != IDLE
    }

    /// Not while it is late.
    pub(super) fn enter(&self, count: u32) {
        self.state.store(count, Release);
        self.thread.unpark();
        let deadline = Instant::now() + WAIT_MAX;
        while self.state.load(Acquire) == count {
            match deadline.checked_duration_since(Instant::now()) {
                Some(left) => thread::park_timeout(left),
                None => _ = self.state.compare_exchange(count, count | LATE, AcqRel, Acquire),
            }
        }
    }
}

impl Drop for Issuer {
    fn drop(&mut self) {
        self.state.store(DROPPED, Release);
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
        let (issuer, barrier) =
            Issuer::spawn(doorbell.try_clone().unwrap(), || Ok(barrier), |barrier, _| _ = barrier.wait())
                .unwrap();
        for _ in 0..3 {
            issuer.enter(0);
            assert!(issuer.is_late());
            barrier.wait();
            rustix::io::read(&doorbell, &mut [0; 8]).unwrap();
            assert!(!issuer.is_late());
        }
    }
}
