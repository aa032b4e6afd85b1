//! Keeps a session alive while its program is busy elsewhere.
//!
//! An NVMe target wants keep-alives, and soft RoCE has no NIC to acknowledge and resend. So a thread looks in
//! now and then, and takes a few steps if the program has taken none.

use std::io;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use rocewell_block::initiator::Initiator;

const LOOK_INTERVAL: Duration = Duration::from_millis(10);
/// While nothing is in flight. The initiator's tick is as long.
const DOZE_INTERVAL: Duration = Duration::from_millis(250);
const STEPS_MAX: usize = 256;

pub(super) struct Minded {
    shared: Arc<Mutex<Shared>>,
    thread: Option<JoinHandle<()>>,
}

struct Shared {
    initiator: Option<Initiator>,
    was_used: bool,
    is_dozing: bool,
}

impl Minded {
    pub fn new(initiator: Initiator) -> io::Result<Self> {
        let shared =
            Arc::new(Mutex::new(Shared { initiator: Some(initiator), was_used: true, is_dozing: false }));
        let minded = shared.clone();
        let thread = thread::Builder::new().name("rocewell-minder".into()).spawn(move || mind(&minded))?;
        Ok(Self { shared, thread: Some(thread) })
    }

    /// `None` once the initiator has been taken.
    #[inline]
    pub fn with<T>(&mut self, work: impl FnOnce(&mut Initiator) -> T) -> Option<T> {
        let mut shared = lock(&self.shared);
        shared.was_used = true;
        if std::mem::take(&mut shared.is_dozing) {
            self.thread.as_ref()?.thread().unpark();
        }
        shared.initiator.as_mut().map(work)
    }

    /// Ends the thread.
    pub fn take(&mut self) -> Option<Initiator> {
        let initiator = lock(&self.shared).initiator.take();
        let thread = self.thread.take()?;
        thread.thread().unpark();
        // If it panicked, that has been reported.
        let _ = thread.join();
        initiator
    }
}

impl Drop for Minded {
    fn drop(&mut self) {
        self.take();
    }
}

fn lock(shared: &Mutex<Shared>) -> MutexGuard<'_, Shared> {
    shared.lock().unwrap_or_else(PoisonError::into_inner)
}

fn mind(shared: &Mutex<Shared>) {
    let mut interval = LOOK_INTERVAL;
    loop {
        thread::park_timeout(interval);
        interval = LOOK_INTERVAL;
        // Waiting for the lock would make the program pay for waking us.
        let Ok(mut guard) = shared.try_lock() else {
            if shared.is_poisoned() {
                return;
            }
            continue;
        };
        let Shared { initiator: Some(initiator), was_used, is_dozing } = &mut *guard else { return };
        if !std::mem::take(was_used) {
            // The program learns of a failure from its next step.
            *is_dozing = initiator.catch_up(STEPS_MAX).is_err() || initiator.is_idle();
            interval = if *is_dozing { DOZE_INTERVAL } else { LOOK_INTERVAL };
        }
    }
}
