//! For code that others call, from threads that may or may not be Python's.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};

use pyo3::ffi;
use pyo3::prelude::*;

/// Runs `work`, with the GIL released if this thread has it. A thread that is not Python's never asks for the GIL,
/// since its holder may be waiting for that thread.
pub fn without<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    let mut work = Some(work);
    let mut run = || work.take().expect("it runs once")();
    // SAFETY: it needs no GIL, and its result is only compared.
    let is_pythons = unsafe { !ffi::PyGILState_GetThisThreadState().is_null() };
    is_pythons.then(|| Python::try_attach(|py| py.detach(&mut run))).flatten().unwrap_or_else(run)
}

/// Raises it in the main thread's next Python code, for a caller that can pass no exception on.
pub fn raise_later(error: PyErr) {
    extern "C" fn raise(error: *mut c_void) -> c_int {
        // SAFETY: Python calls this once, with the GIL, and with the box from below.
        unsafe { Box::from_raw(error.cast::<PyErr>()).restore(Python::assume_attached()) };
        -1
    }
    // SAFETY: it needs no GIL. If Python's queue is full the box leaks, and the caller's own error stands.
    unsafe { ffi::Py_AddPendingCall(Some(raise), Box::into_raw(Box::new(error)).cast()) };
}
