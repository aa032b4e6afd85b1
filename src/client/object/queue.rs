//! Requests that do not block. Each is an HTTP request, so a few threads make them with the blocking calls.

use std::collections::VecDeque;
use std::fmt;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use rustix::event::{EventfdFlags, eventfd};

use super::{Bucket, Completion, Refused, Request};
use crate::fork::ProcessBound;
use crate::interrupt;
use crate::lock::lock;
use crate::{Error, ErrorKind};

const DEPTH_MAX: usize = 1 << 16;
/// A channel carries 64 transfers at a time, so four queues can share one.
const THREADS_MAX: usize = 16;

/// Runs up to 16 [requests](Request) at a time, which complete in any order. `B` is the type of their buffers.
///
/// Its descriptor is readable exactly while completions are waiting. Poll it, but do not read it. Dropping the
/// queue cancels its requests, and waits for them to end.
///
/// ```
/// # let (_appliance, url, access_key, secret) = support::example::start_with_bucket();
/// use rocewell::object::{Bucket, Options, Request};
/// use std::time::Duration;
///
/// let queue = Bucket::connect(&url, &Options::new(access_key, secret))?.queue(64)?;
/// for number in 0..10 {
///     queue.submit(Request::put(format!("block-{number}"), vec![7; 4096]).tag(number))?;
/// }
/// let mut done = Vec::new();
/// while queue.in_flight() > 0 {
///     queue.wait(&mut done, Duration::from_secs(1));
/// }
/// assert!(done.iter().all(|completion| completion.result.is_ok()));
/// # Ok::<(), rocewell::Error>(())
/// ```
pub struct Queue<B>(ProcessBound<Owner<B>>);

struct Owner<B>(Arc<Shared<B>>);

struct Shared<B> {
    bucket: Bucket,
    depth: usize,
    state: Mutex<State<B>>,
    submitted: Condvar,
    completed: Condvar,
    /// It changes only under the lock.
    event: OwnedFd,
}

struct State<B> {
    waiting: VecDeque<Request<B>>,
    /// Each one's tag, and whether it has been cancelled.
    running: Vec<(u64, Arc<AtomicBool>)>,
    done: Vec<Completion<B>>,
    threads: Vec<JoinHandle<()>>,
    is_closed: bool,
}

impl<B> State<B> {
    fn in_flight(&self) -> usize {
        self.waiting.len() + self.running.len() + self.done.len()
    }
}

impl<B: Send + 'static> Queue<B> {
    pub(super) fn new(bucket: Bucket, depth: usize) -> Result<Self, Error> {
        if !(1..=DEPTH_MAX).contains(&depth) {
            return Err(Error::invalid(format!("a queue's depth is from 1 to {DEPTH_MAX}, not {depth}")));
        }
        let event = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK).map_err(|error| {
            Error::new(ErrorKind::Unavailable, format!("cannot make an eventfd: {error}"))
        })?;
        let state = State {
            waiting: VecDeque::new(),
            running: vec![],
            done: vec![],
            threads: vec![],
            is_closed: false,
        };
        let (submitted, completed) = Default::default();
        let shared = Shared { bucket, depth, state: state.into(), submitted, completed, event };
        Ok(Self(ProcessBound::new(Owner(Arc::new(shared)))))
    }

    /// Never blocks. It refuses a request while as many as its depth are [in flight](Self::in_flight).
    pub fn submit(&self, request: Request<B>) -> Result<(), Refused<B>> {
        let shared = match self.0.own() {
            Ok(Owner(shared)) => shared,
            Err(error) => return Err(Refused { error, request }),
        };
        let mut state = lock(&shared.state);
        if state.in_flight() == shared.depth {
            let error = Error::new(ErrorKind::QueueFull, format!("{} requests are in flight", shared.depth));
            return Err(Refused { error, request });
        }
        if state.threads.len() < THREADS_MAX.min(state.running.len() + state.waiting.len() + 1) {
            let theirs = shared.clone();
            match thread::Builder::new().name("rocewell-queue".into()).spawn(move || theirs.serve()) {
                Ok(thread) => state.threads.push(thread),
                Err(error) if state.threads.is_empty() => {
                    let error = Error::new(ErrorKind::Unavailable, format!("cannot start a thread: {error}"));
                    return Err(Refused { error, request });
                }
                Err(_) => {}
            }
        }
        state.waiting.push_back(request);
        drop(state);
        shared.submitted.notify_one();
        Ok(())
    }
}

impl<B> Queue<B> {
    /// In a forked child, the queue seems empty.
    fn shared(&self) -> Option<&Shared<B>> {
        Some(&self.0.own().ok()?.0)
    }

    /// How many requests have been submitted, and not yet taken back.
    pub fn in_flight(&self) -> usize {
        self.shared().map_or(0, |shared| lock(&shared.state).in_flight())
    }

    /// How many more it would take.
    pub fn room(&self) -> usize {
        self.0.0.depth - self.in_flight()
    }

    /// Appends the completions that are waiting, and returns their number. It never blocks.
    pub fn poll(&self, into: &mut Vec<Completion<B>>) -> usize {
        self.shared().map_or(0, |shared| shared.take(&mut lock(&shared.state), into))
    }

    /// The same, after a wait for at least one. It returns 0 if none is in flight, after `timeout`, or if it is
    /// [interrupted](crate::interruptible).
    pub fn wait(&self, into: &mut Vec<Completion<B>>, timeout: Duration) -> usize {
        let Some(shared) = self.shared() else { return 0 };
        let is_ready = |state: &State<B>| !state.done.is_empty() || state.in_flight() == 0;
        let state = interrupt::wait_until((&shared.state, &shared.completed), timeout, is_ready);
        state.ok().flatten().map_or(0, |mut state| shared.take(&mut state, into))
    }

    /// Stops the requests whose tags `which` picks, and does not block. Each still completes: as
    /// [`Interrupted`](ErrorKind::Interrupted), unless it ends first.
    pub fn cancel(&self, which: impl Fn(u64) -> bool) {
        if let Some(shared) = self.shared() {
            shared.cancel(&mut lock(&shared.state), which);
        }
    }
}

impl<B> Shared<B> {
    fn serve(&self) {
        let mut state = lock(&self.state);
        while !state.is_closed {
            let Some(mut request) = state.waiting.pop_front() else {
                state = self.submitted.wait(state).unwrap_or_else(PoisonError::into_inner);
                continue;
            };
            let is_cancelled = Arc::new(AtomicBool::new(false));
            state.running.push((request.tag, is_cancelled.clone()));
            drop(state);
            let flag = is_cancelled.clone();
            let perform = || {
                interrupt::interruptible(
                    move || flag.load(Ordering::Relaxed),
                    || request.perform(&self.bucket),
                )
            };
            let result = catch_unwind(AssertUnwindSafe(perform))
                .unwrap_or_else(|_| Err(Error::new(ErrorKind::Unavailable, "the request's thread panicked")));
            state = lock(&self.state);
            state.running.retain(|(_, flag)| !Arc::ptr_eq(flag, &is_cancelled));
            self.deliver(&mut state, request.complete(result));
        }
    }

    fn deliver(&self, state: &mut State<B>, completion: Completion<B>) {
        state.done.push(completion);
        if state.done.len() == 1 {
            _ = rustix::io::write(&self.event, &1u64.to_ne_bytes());
            self.completed.notify_all();
        }
    }

    fn take(&self, state: &mut State<B>, into: &mut Vec<Completion<B>>) -> usize {
        let count = state.done.len();
        if count > 0 {
            _ = rustix::io::read(&self.event, &mut [0u8; 8]);
            into.append(&mut state.done);
        }
        count
    }

    fn cancel(&self, state: &mut State<B>, which: impl Fn(u64) -> bool) {
        state
            .running
            .iter()
            .filter(|(tag, _)| which(*tag))
            .for_each(|(_, flag)| flag.store(true, Ordering::Relaxed));
        for request in std::mem::take(&mut state.waiting) {
            match which(request.tag) {
                true => self.deliver(state, request.complete(Err(interrupt::interrupted()))),
                false => state.waiting.push_back(request),
            }
        }
    }
}

impl<B> Drop for Owner<B> {
    fn drop(&mut self) {
        let mut state = lock(&self.0.state);
        self.0.cancel(&mut state, |_| true);
        state.is_closed = true;
        let threads = std::mem::take(&mut state.threads);
        drop(state);
        self.0.submitted.notify_all();
        threads.into_iter().for_each(|thread| _ = thread.join());
    }
}

impl<B> AsFd for Queue<B> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.0.event.as_fd()
    }
}

impl<B> fmt::Debug for Queue<B> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "Queue({:?}, depth {})", self.0.0.bucket, self.0.0.depth)
    }
}
