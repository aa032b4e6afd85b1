//! The atomics of what cores share. In this crate's own tests they are loom's.

#[cfg(not(test))]
pub(crate) use std::sync::atomic::{AtomicI32, AtomicU32, AtomicU64};

#[cfg(test)]
pub(crate) use loom::sync::atomic::{AtomicI32, AtomicU32, AtomicU64};
