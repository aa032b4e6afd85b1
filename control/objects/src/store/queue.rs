//! The changes that wait for a commit, and the thread that makes it. An idle bucket has no thread.
//!
//! Each change belongs to a request that waits for it, so the limits on requests bound the queue.

use std::collections::VecDeque;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use super::commits::{Committer, Job};

/// So many small objects fit into the room that is kept for the index.
const BATCH_MAX: usize = 256;
const IDLE_TIME_MAX: Duration = Duration::from_secs(1);
const GATHERING_TIME_MAX: Duration = Duration::from_millis(1);

pub struct Queue(Option<Arc<Shared>>);

struct Shared {
    committer: Committer,
    state: Mutex<State>,
    arrival: Condvar,
}

#[derive(Default)]
struct State {
    jobs: VecDeque<Job>,
    is_running: bool,
    /// How many jobs the thread is waiting for.
    awaited: usize,
    is_ending: bool,
    /// The latest, which waits for the one before it.
    thread: Option<JoinHandle<()>>,
}

impl Queue {
    pub fn new(committer: Committer) -> Self {
        Self(Some(Arc::new(Shared { committer, state: Mutex::default(), arrival: Condvar::new() })))
    }

    fn shared(&self) -> &Arc<Shared> {
        self.0.as_ref().expect("only dropping takes it")
    }

    pub fn committer(&self) -> &Committer {
        &self.shared().committer
    }

    /// If no thread can be had, the job is dropped.
    pub fn push(&self, job: Job) {
        let shared = self.shared();
        let mut state = shared.lock();
        if !state.is_running {
            let (own, earlier) = (shared.clone(), state.thread.take());
            let run = move || {
                _ = earlier.map(JoinHandle::join);
                own.run();
            };
            let Ok(thread) = thread::Builder::new().name("commit".into()).spawn(run) else { return };
            (state.thread, state.is_running) = (Some(thread), true);
        }
        state.jobs.push_back(job);
        let is_enough = state.jobs.len() == state.awaited;
        drop(state);
        if is_enough {
            shared.arrival.notify_one();
        }
    }
}

impl Shared {
    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Writers who have been answered tend to come back at once. Without a short wait for them, they and those who
    /// came during their commit would take turns, and each commit would serve only half.
    fn run(&self) {
        loop {
            let mut state = self.wait_for(1, IDLE_TIME_MAX);
            if state.jobs.is_empty() {
                state.is_running = false;
                return;
            }
            let last = state.jobs.iter().take(BATCH_MAX).position(|job| job.ends_batch);
            let length = last.map_or(state.jobs.len().min(BATCH_MAX), |last| last + 1);
            let batch = state.jobs.drain(..length).collect();
            drop(state);
            let (start, mut writers) = (Instant::now(), 0);
            self.committer.commit(batch, &mut || writers = length + self.lock().jobs.len());
            let patience = (start.elapsed() / 2).min(GATHERING_TIME_MAX);
            drop(self.wait_for(writers.min(BATCH_MAX), patience));
        }
    }

    fn wait_for(&self, jobs: usize, limit: Duration) -> MutexGuard<'_, State> {
        let mut state = self.lock();
        state.awaited = jobs;
        let is_short = |state: &mut State| state.jobs.len() < jobs && !state.is_ending;
        let waited = self.arrival.wait_timeout_while(state, limit, is_short);
        let (mut state, _) = waited.unwrap_or_else(PoisonError::into_inner);
        state.awaited = 0;
        state
    }
}

/// Finishes what is waiting, and closes the index. That writes to the disk, so no runtime is kept waiting for it.
impl Drop for Queue {
    fn drop(&mut self) {
        let Some(shared) = self.0.take() else { return };
        let close = move || {
            let mut state = shared.lock();
            state.is_ending = true;
            let thread = state.thread.take();
            drop(state);
            shared.arrival.notify_one();
            // A change's condition may have been the last to hold the bucket.
            _ = thread.filter(|it| it.thread().id() != thread::current().id()).map(JoinHandle::join);
        };
        match tokio::runtime::Handle::try_current() {
            Ok(_) => drop(crate::blocking::spawn(close)),
            Err(_) => close(),
        }
    }
}
