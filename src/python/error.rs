//! The library's errors as Python's own exceptions.

use std::any::Any;

use pyo3::exceptions::{PyMemoryError, PyOSError, PyRuntimeError, PyValueError};
use pyo3::prelude::*;
use rocewell::{Error, ErrorKind};
use rustix::io::Errno;

pyo3::create_exception!(
    rocewell,
    ObjectChangedError,
    PyOSError,
    "The object no longer has the ETag that was asked for."
);

pub fn exception(error: Error) -> PyErr {
    let text = error.to_string();
    let number = match error.kind() {
        ErrorKind::InvalidInput => return PyValueError::new_err(text),
        ErrorKind::OutOfMemory => return PyMemoryError::new_err(text),
        ErrorKind::Changed => return ObjectChangedError::new_err((Errno::STALE.raw_os_error(), text)),
        ErrorKind::NotFound => Errno::NOENT,
        ErrorKind::PermissionDenied => Errno::ACCESS,
        ErrorKind::QueueFull => Errno::AGAIN,
        ErrorKind::Unavailable => Errno::CONNREFUSED,
        ErrorKind::TimedOut => Errno::TIMEDOUT,
        ErrorKind::Disconnected => Errno::CONNABORTED,
        ErrorKind::StorageFull => Errno::NOSPC,
        ErrorKind::Interrupted => Errno::CANCELED,
        ErrorKind::Protocol => Errno::PROTO,
        _ => Errno::IO,
    };
    os_error(number, text)
}

/// Python chooses the subclass by the number.
pub fn os_error(number: Errno, text: String) -> PyErr {
    PyOSError::new_err((number.raw_os_error(), text))
}

/// PyO3's own exception for a panic passes `except Exception`, and so ends most programs.
pub fn of_panic(payload: Box<dyn Any + Send>) -> PyErr {
    let text =
        payload.downcast_ref::<String>().map(String::as_str).or_else(|| payload.downcast_ref().copied());
    PyRuntimeError::new_err(format!("a bug in rocewell: {}", text.unwrap_or("it panicked")))
}
