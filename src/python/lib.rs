//! `rocewell._native`: the library's calls, on Python's buffers and without the GIL. The package's Python files add
//! the documented classes, reconnection after a fork, and asyncio.
#![cfg(feature = "extension")]

#[cfg(panic = "abort")]
compile_error!("a panic would end the interpreter; build with `--profile python`");

mod arrow;
mod batch;
mod blocking;
mod bucket;
mod buffer;
mod disk;
mod error;
mod gil;
mod local;
mod options;

#[pyo3::pymodule]
mod _native {
    use pyo3::prelude::*;

    #[pymodule_export]
    use super::{
        arrow::Stream,
        batch::Batch,
        bucket::{Bucket, Registration, Writer},
        disk::Disk,
        error::ObjectChangedError,
        options::{BlockOptions, ObjectOptions},
    };

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");

    /// Forked children would otherwise all draw the same ports and sequence numbers.
    #[pyfunction]
    fn reseed(seed: u64) {
        fastrand::seed(seed);
    }

    /// For the tests, which know no other way to a panic.
    #[pyfunction]
    fn _panic(py: Python<'_>) -> PyResult<()> {
        super::blocking::blocking(py, || panic!("on purpose"))
    }
}
