//! A table's batches, by Arrow's C stream interface.

use std::io;

use arrow_array::ffi::FFI_ArrowSchema;
use arrow_array::ffi_stream::FFI_ArrowArrayStream;
use arrow_array::{RecordBatch, RecordBatchReader};
use arrow_schema::{ArrowError, SchemaRef};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::PyCapsule;
use rocewell::arrow::{self, Batches, Bodies, Selection};
use rocewell::{Error, ErrorKind, Memory};

use crate::blocking::{blocking, guarded, has_raised};
use crate::gil;
use crate::local::{Exclusive, closed};
use crate::options::ObjectOptions;

#[pyclass(frozen, module = "rocewell._native")]
pub struct Stream {
    reader: Exclusive<Reader>,
    #[pyo3(get)]
    transport: String,
}

#[pymethods]
impl Stream {
    #[new]
    fn new(
        py: Python<'_>,
        url: &str,
        options: &ObjectOptions,
        columns: Option<Vec<String>>,
        shard: Option<(u32, u32)>,
        memory: usize,
    ) -> PyResult<Self> {
        let selection = columns.into_iter().fold(Selection::default(), |it, columns| it.columns(columns));
        let selection = shard.into_iter().fold(selection, |it, (rank, count)| it.shard(rank, count));
        let opened = blocking(py, || {
            let stream = arrow::Stream::open_selected(
                url,
                &Memory::new(memory)?,
                &options.0,
                Bodies::Inline,
                &selection,
            )?;
            let transport = stream.transport();
            Ok(stream.into_batches().and_then(|batches| {
                // Here a failure can raise, which it cannot in the consumer's call.
                FFI_ArrowSchema::try_from(&*batches.schema())?;
                // A consumer may keep every batch, so most of the memory is left for those on their way.
                let reader = Reader {
                    schema: batches.schema(),
                    batches: Exclusive::new(batches.in_place_within(memory / 4)),
                    failure: None,
                };
                Ok(Self { reader: Exclusive::new(reader), transport })
            }))
        });
        opened?.map_err(|error| PyValueError::new_err(format!("the table's schema cannot be read: {error}")))
    }

    /// Only once.
    fn export<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyCapsule>> {
        let reader = self.reader.take()?.ok_or_else(closed)?;
        PyCapsule::new_with_value(py, FFI_ArrowArrayStream::new(Box::new(reader)), c"arrow_array_stream")
    }
}

/// The consumer calls it from C, on any thread, where a panic would abort.
struct Reader {
    schema: SchemaRef,
    batches: Exclusive<Batches>,
    /// It is repeated, so that a consumer that asks again does not take a part of the table for all of it.
    failure: Option<String>,
}

impl Reader {
    fn read(&self) -> Result<Option<RecordBatch>, String> {
        let mut is_interrupted = false;
        let next = self.batches.with(|batches| {
            guarded(|| {
                let next = batches.next();
                // A consumer that is never kept waiting would otherwise run no handler before the table's end.
                is_interrupted = has_raised();
                next
            })
        });
        match next {
            Ok(next) => next.transpose().map_err(explain),
            Err(raised) if is_interrupted => {
                gil::raise_later(raised);
                Err("a signal interrupted the stream".into())
            }
            // The error's own text needs the GIL.
            Err(_) => Err("the stream belongs to the parent process, or has met a bug in rocewell".into()),
        }
    }
}

impl Iterator for Reader {
    type Item = Result<RecordBatch, ArrowError>;

    fn next(&mut self) -> Option<Self::Item> {
        let next = self.failure.clone().map_or_else(|| gil::without(|| self.read()), Err);
        self.failure = next.as_ref().err().cloned();
        // The interface has an errno, and a C string.
        next.map_err(|text| ArrowError::IoError(text.replace('\0', " "), io::ErrorKind::Other.into()))
            .transpose()
    }
}

impl RecordBatchReader for Reader {
    fn schema(&self) -> SchemaRef {
        self.schema.clone()
    }
}

fn explain(error: ArrowError) -> String {
    let ours =
        if let ArrowError::ExternalError(inner) = &error { inner.downcast_ref::<Error>() } else { None };
    match ours {
        Some(ours) if ours.kind() == ErrorKind::OutOfMemory => {
            format!("{ours}; give rocewell.arrow more `memory`")
        }
        Some(ours) => ours.to_string(),
        None => error.to_string(),
    }
}
