use std::sync::Arc;
use std::time::UNIX_EPOCH;

use pyo3::prelude::*;
use pyo3::types::PyBytes;
use rocewell::Error;
use rocewell::object::{self, Entry, Object, Request, Transfer};

use crate::batch::{Batch, Dispatcher};
use crate::blocking::blocking;
use crate::buffer::View;
use crate::error::ObjectChangedError;
use crate::local::{Exclusive, Local, closed};
use crate::options::ObjectOptions;

/// What a get asks for first if it cannot know the size. A smaller object takes one request, and a larger two.
const HEAD_BYTES: usize = 64 << 10;
/// A longer length may stand for "all of it", so it is not allocated until the size is known.
const TRUSTED_LENGTH_MAX: usize = 1 << 30;
/// How often a get starts again because the object was replaced between its requests.
const RESTARTS_MAX: usize = 8;

/// A key, a size, an ETag, and the seconds from 1970 to the last change. A common prefix has no time.
type Info = (String, u64, String, Option<f64>);

fn info(Object { key, size, modified, etag, .. }: Object) -> Info {
    (key, size, etag, Some(modified.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs_f64()))
}

#[pyclass(frozen, module = "rocewell._native")]
pub struct Bucket(Local<(object::Bucket, Arc<Dispatcher>)>);

#[pymethods]
impl Bucket {
    #[new]
    fn new(py: Python<'_>, url: &str, options: &ObjectOptions) -> PyResult<Self> {
        blocking(py, || {
            let bucket = object::Bucket::connect(url, &options.0)?;
            let dispatcher = Dispatcher::new(&bucket)?;
            Ok(Self(Local::new((bucket, dispatcher))))
        })
    }

    fn uses_rdma(&self, py: Python<'_>) -> PyResult<bool> {
        self.call(py, |bucket| Ok(bucket.uses_rdma()))
    }

    fn transport(&self, py: Python<'_>) -> PyResult<String> {
        self.call(py, |bucket| Ok(bucket.transport()))
    }

    fn get_into(
        &self,
        key: &str,
        buffer: &Bound<'_, PyAny>,
        offset: u64,
        etag: Option<&str>,
    ) -> PyResult<usize> {
        let mut view = View::destination(buffer)?;
        Ok(self.call(buffer.py(), |bucket| get(bucket, key, etag, offset, view.as_mut()))?.bytes)
    }

    fn get<'py>(
        &self,
        py: Python<'py>,
        key: &str,
        offset: u64,
        length: Option<usize>,
        etag: Option<&str>,
    ) -> PyResult<Bound<'py, PyBytes>> {
        let (wanted, mut restarts) = (length.unwrap_or(usize::MAX), 0);
        let mut room = if wanted <= TRUSTED_LENGTH_MAX { wanted } else { HEAD_BYTES };
        loop {
            let (bytes, mut head) = View::new_bytes(py, room)?;
            let got = self.call(py, |bucket| get(bucket, key, etag, offset, head.as_mut()))?;
            let total = wanted.min(got.object_size.saturating_sub(offset) as usize);
            if total == room {
                return Ok(bytes);
            }
            let (bytes, mut whole) = View::new_bytes(py, total)?;
            let outcome = self.call(py, |bucket| {
                let (start, rest) = whole.as_mut().split_at_mut(got.bytes);
                start.copy_from_slice(&head.as_ref()[..got.bytes]);
                match rest {
                    [] => Ok(()),
                    rest => bucket.get_if_match(key, &got.etag, offset + got.bytes as u64, rest).map(drop),
                }
            });
            match outcome {
                // With room for all of it, the next try is most likely one request, which nothing can come between.
                Err(error)
                    if error.is_instance_of::<ObjectChangedError>(py)
                        && etag.is_none()
                        && restarts < RESTARTS_MAX =>
                {
                    (restarts, room) = (restarts + 1, total);
                }
                outcome => return outcome.map(|()| bytes),
            }
        }
    }

    /// The size and the ETag.
    fn put(&self, key: &str, buffer: &Bound<'_, PyAny>) -> PyResult<(u64, String)> {
        let view = View::source(buffer)?;
        self.call(buffer.py(), |bucket| bucket.put_from(key, view.as_ref()))
            .map(|put| (put.object_size, put.etag))
    }

    fn stat(&self, py: Python<'_>, key: &str) -> PyResult<Info> {
        self.call(py, |bucket| bucket.stat(key)).map(info)
    }

    fn exists(&self, py: Python<'_>, key: &str) -> PyResult<bool> {
        self.call(py, |bucket| bucket.exists(key))
    }

    fn delete(&self, py: Python<'_>, key: &str) -> PyResult<()> {
        self.call(py, |bucket| bucket.delete(key))
    }

    fn copy(
        &self,
        py: Python<'_>,
        source_key: &str,
        key: &str,
        source_bucket: Option<&str>,
    ) -> PyResult<Info> {
        self.call(py, |bucket| {
            bucket.copy_from(source_bucket.unwrap_or(bucket.url().bucket()), source_key, key)
        })
        .map(info)
    }

    fn list(
        &self,
        py: Python<'_>,
        prefix: &str,
        delimiter: Option<&str>,
        start_after: Option<&str>,
        limit: Option<usize>,
    ) -> PyResult<Vec<Info>> {
        self.call(py, |bucket| {
            let limit = limit.unwrap_or(usize::MAX);
            let listing = bucket.list(prefix).page_size(limit.clamp(1, 1000));
            let listing = delimiter.into_iter().fold(listing, |listing, it| listing.delimiter(it));
            let listing = start_after.into_iter().fold(listing, |listing, it| listing.start_after(it));
            let described = |entry| match entry {
                Entry::Object(object) => info(object),
                prefix => (prefix.key().to_owned(), 0, String::new(), None),
            };
            listing.take(limit).map(|entry| entry.map(described)).collect()
        })
    }

    fn writer(&self, py: Python<'_>, key: &str) -> PyResult<Writer> {
        self.call(py, |bucket| bucket.writer(key)).map(|writer| Writer(Exclusive::new(writer)))
    }

    fn register(&self, buffer: &Bound<'_, PyAny>) -> PyResult<Registration> {
        let view = View::source(buffer)?;
        let held = self.call(buffer.py(), |bucket| -> Result<Box<dyn Send>, Error> {
            Ok(if view.is_writable() {
                Box::new(bucket.register(view)?)
            } else {
                Box::new(bucket.register_read_only(view)?)
            })
        });
        held.map(|held| Registration(Exclusive::new(held)))
    }

    /// Each item is a key, a buffer, an offset and an ETag.
    fn submit_gets(
        &self,
        py: Python<'_>,
        items: Vec<(String, Bound<'_, PyAny>, u64, Option<String>)>,
        wait: bool,
    ) -> PyResult<Batch> {
        let requests = items.into_iter().map(|(key, buffer, offset, etag)| {
            Ok(etag
                .into_iter()
                .fold(Request::get(key, offset, View::destination(&buffer)?), |get, etag| get.if_match(etag)))
        });
        self.submit(py, requests, wait)
    }

    fn submit_puts(
        &self,
        py: Python<'_>,
        items: Vec<(String, Bound<'_, PyAny>)>,
        wait: bool,
    ) -> PyResult<Batch> {
        self.submit(
            py,
            items.into_iter().map(|(key, buffer)| Ok(Request::put(key, View::source(&buffer)?))),
            wait,
        )
    }

    fn submit_stats(&self, py: Python<'_>, keys: Vec<String>, wait: bool) -> PyResult<Batch> {
        self.submit(py, keys.into_iter().map(|key| Ok(Request::stat(key))), wait)
    }
}

impl Bucket {
    fn call<T: Send>(
        &self,
        py: Python<'_>,
        work: impl FnOnce(&object::Bucket) -> Result<T, Error> + Send,
    ) -> PyResult<T> {
        let (bucket, _) = self.0.get()?;
        blocking(py, || work(bucket))
    }

    /// Waiting here leaves no moment for a `KeyboardInterrupt` to abandon a batch that is running.
    fn submit(
        &self,
        py: Python<'_>,
        requests: impl Iterator<Item = PyResult<Request<View>>>,
        wait: bool,
    ) -> PyResult<Batch> {
        let batch = self.0.get()?.1.submit(requests.collect::<PyResult<_>>()?)?;
        if wait {
            batch.wait(py)?;
        }
        Ok(batch)
    }
}

fn get(
    bucket: &object::Bucket,
    key: &str,
    etag: Option<&str>,
    offset: u64,
    into: &mut [u8],
) -> Result<Transfer, Error> {
    match etag {
        Some(etag) => bucket.get_if_match(key, etag, offset, into),
        None => bucket.get_into(key, offset, into),
    }
}

#[pyclass(frozen, module = "rocewell._native")]
pub struct Writer(Exclusive<object::Writer>);

#[pymethods]
impl Writer {
    fn write(&self, buffer: &Bound<'_, PyAny>) -> PyResult<usize> {
        let view = View::source(buffer)?;
        self.0.with(|writer| blocking(buffer.py(), || writer.append(view.as_ref())))?;
        Ok(view.as_ref().len())
    }

    /// The size and the ETag.
    fn finish(&self, py: Python<'_>) -> PyResult<(u64, String)> {
        let writer = self.0.take()?.ok_or_else(closed)?;
        blocking(py, || writer.finish()).map(|put| (put.object_size, put.etag))
    }

    fn abort(&self, py: Python<'_>) -> PyResult<()> {
        self.0.take()?.map_or(Ok(()), |writer| blocking(py, || writer.abort()))
    }
}

#[pyclass(frozen, module = "rocewell._native")]
pub struct Registration(Exclusive<Box<dyn Send>>);

#[pymethods]
impl Registration {
    /// In a forked child it does nothing.
    fn close(&self, py: Python<'_>) -> PyResult<()> {
        let held = self.0.take().unwrap_or_default();
        blocking(py, || {
            drop(held);
            Ok(())
        })
    }
}
