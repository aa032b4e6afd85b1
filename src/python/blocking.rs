//! Every call that can wait goes through here, which releases the GIL, runs signal handlers and catches panics.

use std::cell::RefCell;
use std::panic::{AssertUnwindSafe, catch_unwind};

use pyo3::prelude::*;
use rocewell::Error;
use rocewell::interruptible;

use crate::error::{exception, of_panic};

thread_local! {
    /// What a signal handler raised during this thread's call.
    static RAISED: RefCell<Option<PyErr>> = const { RefCell::new(None) };
}

pub fn blocking<T: Send>(py: Python<'_>, work: impl FnOnce() -> Result<T, Error> + Send) -> PyResult<T> {
    py.detach(|| guarded(work))?.map_err(exception)
}

/// For a thread that is without the GIL already. It fails if `work` panics or a signal handler raises.
pub fn guarded<T>(work: impl FnOnce() -> T) -> PyResult<T> {
    let outcome = catch_unwind(AssertUnwindSafe(|| interruptible(has_raised, work)));
    RAISED.take().map_or_else(|| outcome.map_err(of_panic), Err)
}

/// Runs the handlers of pending signals.
pub fn has_raised() -> bool {
    if RAISED.with_borrow(Option::is_none) && is_main_thread() {
        RAISED.set(Python::try_attach(|py| py.check_signals().err()).flatten());
    }
    RAISED.with_borrow(Option::is_some)
}

/// Python runs handlers on no other, so the others need not take the GIL to ask.
fn is_main_thread() -> bool {
    rustix::thread::gettid() == rustix::process::getpid()
}
