//! A forked child has its parent's sockets but not its threads, and any lock may be held for ever.

use std::ops::Deref;

use crate::Error;

/// A value that only the process that made it drops. Others leak it.
#[derive(Clone)]
pub(crate) struct ProcessBound<T> {
    process: u32,
    value: Option<T>,
}

impl<T> ProcessBound<T> {
    pub fn new(value: T) -> Self {
        Self { process: std::process::id(), value: Some(value) }
    }

    pub fn is_inherited(&self) -> bool {
        self.process != std::process::id()
    }

    /// For any use that takes a lock or sends something.
    pub fn own(&self) -> Result<&T, Error> {
        match self.is_inherited() {
            true => Err(Error::invalid("this belongs to the parent process; open it again after the fork")),
            false => Ok(self),
        }
    }

    pub fn own_mut(&mut self) -> Result<&mut T, Error> {
        self.own()?;
        Ok(self.value.as_mut().expect("only the drop takes it"))
    }

    pub fn into_own(mut self) -> Result<T, Error> {
        self.own()?;
        Ok(self.value.take().expect("only the drop takes it"))
    }
}

impl<T> Deref for ProcessBound<T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.value.as_ref().expect("only the drop takes it")
    }
}

impl<T> Drop for ProcessBound<T> {
    fn drop(&mut self) {
        if self.is_inherited() {
            std::mem::forget(self.value.take());
        }
    }
}
