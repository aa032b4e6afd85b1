//! Values that belong to the process that made them.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Mutex, MutexGuard, TryLockError};
use std::time::{Duration, Instant};

use pyo3::exceptions::{PyRuntimeError, PyValueError};
use pyo3::prelude::*;
use rocewell::interruptible;

/// Nobody hears how a drop went, so an appliance that does not answer may not hold the program for long.
const FAREWELL: Duration = Duration::from_secs(1);

/// A forked child has the value's sockets and locks but not its threads. It can neither use it nor drop it, which
/// would end the parent's connection.
pub struct Local<T: Send> {
    process: u32,
    value: Option<T>,
}

impl<T: Send> Local<T> {
    pub fn new(value: T) -> Self {
        Self { process: std::process::id(), value: Some(value) }
    }

    pub fn get(&self) -> PyResult<&T> {
        let value = self.value.as_ref().filter(|_| self.process == std::process::id());
        value.ok_or_else(|| {
            PyRuntimeError::new_err("this was begun before a fork, and belongs to the parent process")
        })
    }
}

impl<T: Send> Drop for Local<T> {
    fn drop(&mut self) {
        if self.process != std::process::id() {
            return std::mem::forget(self.value.take());
        }
        let deadline = Instant::now() + FAREWELL;
        crate::gil::without(|| {
            let work = || interruptible(move || Instant::now() > deadline, || drop(self.value.take()));
            // The panic has been printed, and a destructor cannot raise.
            _ = catch_unwind(AssertUnwindSafe(work));
        });
    }
}

/// A value for one call at a time, until one takes it. Python's side makes threads take turns.
pub struct Exclusive<T: Send>(Local<Mutex<Option<T>>>);

impl<T: Send> Exclusive<T> {
    pub fn new(value: T) -> Self {
        Self(Local::new(Mutex::new(Some(value))))
    }

    pub fn with<R>(&self, work: impl FnOnce(&mut T) -> PyResult<R>) -> PyResult<R> {
        work(self.lock()?.as_mut().ok_or_else(closed)?)
    }

    pub fn take(&self) -> PyResult<Option<T>> {
        Ok(self.lock()?.take())
    }

    /// It never waits, as the holder may be the call that a signal handler has interrupted.
    fn lock(&self) -> PyResult<MutexGuard<'_, Option<T>>> {
        match self.0.get()?.try_lock() {
            Ok(guard) => Ok(guard),
            Err(TryLockError::Poisoned(poisoned)) => Ok(poisoned.into_inner()),
            Err(TryLockError::WouldBlock) => {
                Err(PyRuntimeError::new_err("another call on it has not returned"))
            }
        }
    }
}

pub fn closed() -> PyErr {
    PyValueError::new_err("it has been closed")
}
