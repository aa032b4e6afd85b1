use pyo3::prelude::*;
use pyo3::types::PyBytes;
use rocewell::block::{self, Volume};

use crate::blocking::blocking;
use crate::buffer::View;
use crate::local::Exclusive;
use crate::options::BlockOptions;

#[pyclass(frozen, module = "rocewell._native")]
pub struct Disk(Exclusive<block::Disk>);

#[pymethods]
impl Disk {
    #[new]
    fn new(py: Python<'_>, url: &str, options: &BlockOptions) -> PyResult<Self> {
        blocking(py, || block::Disk::open_with(url, &options.0).map(|disk| Self(Exclusive::new(disk))))
    }

    /// Its size, its block size, and whether it is read-only.
    fn volume(&self) -> PyResult<(u64, usize, bool)> {
        let Volume { size, block_size, read_only, .. } = self.0.with(|disk| Ok(disk.volume()))?;
        Ok((size, block_size, read_only))
    }

    fn transport(&self) -> PyResult<String> {
        self.0.with(|disk| Ok(disk.transport()))
    }

    fn reconnections(&self) -> PyResult<u64> {
        self.0.with(|disk| Ok(disk.reconnections()))
    }

    fn read_into(&self, buffer: &Bound<'_, PyAny>, offset: u64) -> PyResult<usize> {
        self.fill(buffer.py(), View::destination(buffer)?, offset)
    }

    fn read_at<'py>(&self, py: Python<'py>, length: usize, offset: u64) -> PyResult<Bound<'py, PyBytes>> {
        let (bytes, view) = View::new_bytes(py, length)?;
        self.fill(py, view, offset).map(|_| bytes)
    }

    fn write_at(&self, buffer: &Bound<'_, PyAny>, offset: u64) -> PyResult<usize> {
        let view = View::source(buffer)?;
        self.0.with(|disk| blocking(buffer.py(), || disk.write_at(view.as_ref(), offset)))?;
        Ok(view.as_ref().len())
    }

    fn flush(&self, py: Python<'_>) -> PyResult<()> {
        self.0.with(|disk| blocking(py, || disk.flush()))
    }

    fn close(&self, py: Python<'_>) -> PyResult<()> {
        self.0.take()?.map_or(Ok(()), |disk| blocking(py, || disk.close()))
    }
}

impl Disk {
    fn fill(&self, py: Python<'_>, mut view: View, offset: u64) -> PyResult<usize> {
        self.0.with(|disk| blocking(py, || disk.read_at(view.as_mut(), offset)))?;
        Ok(view.as_ref().len())
    }
}
