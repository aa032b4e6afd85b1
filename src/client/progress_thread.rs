//! A thread that makes progress on a connection while its program does not.
//!
//! An NVMe target wants keep-alives, and soft RoCE has no NIC to acknowledge, resend, take WRITEs and answer READs.
//! A session or a worker is polled only when the program has left it alone. A bucket's channel is never used by the
//! program, so the thread has it all the time.

use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use rocewell_engine::ring::{self, Receiver, Sender};

use crate::lock::lock;
use crate::{Error, ErrorKind};

const BUSY_INTERVAL: Duration = Duration::from_millis(10);
/// As long as a session's or a worker's tick.
const IDLE_INTERVAL: Duration = Duration::from_millis(250);
/// Bounds how long a program that comes back waits for its connection.
pub(super) const STEPS_MAX: usize = 256;

/// When the thread is to poll a connection again.
pub(super) enum NextPoll {
    Now,
    Soon,
    /// Nothing is in flight.
    WhenIdle,
    /// It has failed, and is dropped.
    Never,
}

pub(super) trait Progress: Send + 'static {
    /// Only a connection that the program never uses may sleep in this, and then `stop` must wake it.
    fn background_progress(&mut self, stop: &Receiver<()>) -> NextPoll;
}

pub(super) struct ProgressThread<C> {
    shared: Arc<Mutex<Shared<C>>>,
    stop: Sender<()>,
    thread: Option<JoinHandle<()>>,
    process: u32,
}

struct Shared<C> {
    connection: Option<C>,
    was_used: bool,
    is_idle: bool,
}

impl<C> ProgressThread<C> {
    pub fn start(connection: C) -> Result<Self, Error>
    where
        C: Progress,
    {
        let failed = |error| Error::new(ErrorKind::Unavailable, format!("cannot start a thread: {error}"));
        let shared =
            Arc::new(Mutex::new(Shared { connection: Some(connection), was_used: false, is_idle: false }));
        let ((stop, stopped), theirs) = (ring::ring(1).map_err(failed)?, shared.clone());
        let thread =
            thread::Builder::new().name("rocewell-client".into()).spawn(move || run(&theirs, &stopped));
        Ok(Self { shared, stop, thread: Some(thread.map_err(failed)?), process: std::process::id() })
    }

    /// `None` once it has been stopped.
    #[inline]
    pub fn with<T>(&mut self, work: impl FnOnce(&mut C) -> T) -> Option<T> {
        let mut shared = lock(&self.shared);
        shared.was_used = true;
        if std::mem::take(&mut shared.is_idle) {
            self.thread.as_ref()?.thread().unpark();
        }
        shared.connection.as_mut().map(work)
    }

    pub fn is_running(&self) -> bool {
        self.thread.as_ref().is_some_and(|thread| !thread.is_finished())
    }

    /// Ends the thread, and gives the connection back. A forked child has no thread to end, and leaves the connection
    /// to its parent: the thread's share keeps it from being dropped.
    pub fn stop(&mut self) -> Option<C> {
        let thread = self.thread.take()?;
        if self.process != std::process::id() {
            std::mem::forget(thread);
            return None;
        }
        _ = self.stop.try_send(());
        thread.thread().unpark();
        // If it panicked, that has been reported.
        _ = thread.join();
        lock(&self.shared).connection.take()
    }
}

impl<C> Drop for ProgressThread<C> {
    fn drop(&mut self) {
        self.stop();
    }
}

fn run<C: Progress>(shared: &Mutex<Shared<C>>, stop: &Receiver<()>) {
    while stop.is_empty() && !shared.is_poisoned() {
        let mut next = NextPoll::Soon;
        // Waiting for the lock would make the program pay for waking us.
        if let Ok(mut guard) = shared.try_lock()
            && !std::mem::take(&mut guard.was_used)
            && let Some(connection) = &mut guard.connection
        {
            next = connection.background_progress(stop);
            guard.is_idle = matches!(next, NextPoll::WhenIdle);
        }
        match next {
            NextPoll::Now => {}
            NextPoll::Soon => thread::park_timeout(BUSY_INTERVAL),
            NextPoll::WhenIdle => thread::park_timeout(IDLE_INTERVAL),
            NextPoll::Never => return lock(shared).connection = None,
        }
    }
}
