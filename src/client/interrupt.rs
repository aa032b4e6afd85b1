//! Stopping a call that waits. The check belongs to the thread, as ureq gives a socket nothing of its request.

use std::cell::Cell;
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use rocewell_engine::Time;

use crate::initiator::Patience;
use crate::lock::lock;
use crate::{Error, ErrorKind};

const INTERVAL: Duration = Duration::from_millis(50);
const CLEAN_UP_MAX: Duration = Duration::from_millis(500);

struct Scope {
    should_stop: Box<dyn FnMut() -> bool>,
    next_check: Instant,
    is_stopped: bool,
}

thread_local! {
    static SCOPE: Cell<Option<Scope>> = const { Cell::new(None) };
}

/// Runs `work`. While that waits in a blocking call of this library, this thread asks `should_stop` about every 50 ms.
///
/// Once it says yes, the call fails as [`Interrupted`](ErrorKind::Interrupted), and so does each later one in
/// `work`. The server then reaches the call's buffer no more. A put may or may not have happened. Telling the
/// server takes up to half a second, and as much again for a multipart upload.
pub fn interruptible<T>(should_stop: impl FnMut() -> bool + 'static, work: impl FnOnce() -> T) -> T {
    struct Outer(Option<Scope>);
    impl Drop for Outer {
        fn drop(&mut self) {
            SCOPE.set(self.0.take());
        }
    }
    let next_check = Instant::now() + INTERVAL;
    let _outer = Outer(SCOPE.replace(Some(Scope {
        should_stop: Box::new(should_stop),
        next_check,
        is_stopped: false,
    })));
    work()
}

pub(crate) fn interrupted() -> Error {
    Error::new(ErrorKind::Interrupted, "the request was interrupted")
}

/// The scope is out of its cell meanwhile, so that `should_stop` may itself use a bucket.
fn with_scope<T>(work: impl FnOnce(&mut Scope) -> T) -> Option<T> {
    let mut scope = SCOPE.try_with(Cell::take).ok()??;
    let result = work(&mut scope);
    SCOPE.set(Some(scope));
    Some(result)
}

/// Returns how long the thread may sleep before it calls this again. It must hold no lock.
pub(crate) fn check() -> Result<Duration, Error> {
    let check = |scope: &mut Scope| {
        let now = Instant::now();
        if !scope.is_stopped && scope.next_check <= now {
            (scope.is_stopped, scope.next_check) = ((scope.should_stop)(), now + INTERVAL);
        }
        if scope.is_stopped { Err(interrupted()) } else { Ok(scope.next_check - now) }
    };
    with_scope(check).unwrap_or(Ok(Duration::MAX))
}

/// For an initiator's waits: it is over when the waiting thread is interrupted.
pub(crate) fn patience() -> Patience {
    Patience::new(Time::NEVER, || check().is_err())
}

/// For a request that frees something on the server: it gets a short time even after an interruption.
pub(crate) fn clean_up<T>(work: impl FnOnce() -> T) -> T {
    if with_scope(|scope| scope.is_stopped) != Some(true) {
        return work();
    }
    let deadline = Instant::now() + CLEAN_UP_MAX;
    interruptible(move || deadline <= Instant::now(), work)
}

/// Returns `None` if the state is not ready within `timeout`.
pub(crate) fn wait_until<'a, T>(
    (state, changed): (&'a Mutex<T>, &Condvar),
    timeout: Duration,
    is_ready: impl Fn(&T) -> bool,
) -> Result<Option<MutexGuard<'a, T>>, Error> {
    let began = Instant::now();
    loop {
        let pause = check()?.min(timeout.saturating_sub(began.elapsed()));
        let waited = changed.wait_timeout_while(lock(state), pause, |state| !is_ready(state));
        let (state, _) = waited.unwrap_or_else(PoisonError::into_inner);
        if is_ready(&state) {
            return Ok(Some(state));
        } else if began.elapsed() >= timeout {
            return Ok(None);
        }
    }
}
