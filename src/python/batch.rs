//! Batches of requests. All of a bucket's share one queue, which bounds their threads, and each has a descriptor of its own.

use std::collections::HashMap;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use rocewell::Error;
use rocewell::object::{Bucket, Queue, Request, Transfer};
use rustix::event::{EventfdFlags, eventfd};
use rustix::io::Errno;

use crate::blocking::{guarded, has_raised};
use crate::buffer::View;
use crate::error::{exception, os_error};
use crate::local::Local;

const REQUESTS_MAX: usize = 65536;
const SIGNAL_CHECK: Duration = Duration::from_millis(50);

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Hands each completion to its batch, on a thread that runs while any batch does. A request's tag is its batch's
/// number times [`REQUESTS_MAX`], plus its place there.
pub struct Dispatcher {
    queue: Queue<View>,
    running: Mutex<Running>,
}

#[derive(Default)]
struct Running {
    batches: HashMap<u64, Arc<Progress>>,
    next_number: u64,
}

struct Progress {
    outcomes: Mutex<Outcomes>,
    ended: Condvar,
    /// Readable from the end on.
    descriptor: OwnedFd,
}

struct Outcomes {
    results: Vec<Option<Result<Transfer, Error>>>,
    missing: usize,
    /// For a thread with the GIL to drop. Any other would take a lock of PyO3's, which a fork could find held.
    buffers: Vec<View>,
}

impl Dispatcher {
    pub fn new(bucket: &Bucket) -> Result<Arc<Self>, Error> {
        Ok(Arc::new(Self { queue: bucket.queue(REQUESTS_MAX)?, running: Mutex::default() }))
    }

    /// Submits all of them, or none.
    pub fn submit(self: &Arc<Self>, requests: Vec<Request<View>>) -> PyResult<Batch> {
        let count = requests.len();
        let descriptor = eventfd((count == 0).into(), EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK);
        let descriptor = descriptor
            .map_err(|number| os_error(number, format!("cannot make a batch's descriptor: {number}")))?;
        let outcomes =
            Mutex::new(Outcomes { results: vec![None; count], missing: count, buffers: Vec::new() });
        let progress = Arc::new(Progress { outcomes, ended: Condvar::new(), descriptor });

        let mut running = lock(&self.running);
        let room = self.queue.room();
        if count > room {
            let text = format!(
                "{count} requests do not fit: a bucket holds {REQUESTS_MAX}, and has room for {room}"
            );
            return Err(os_error(Errno::AGAIN, text));
        }
        if running.batches.is_empty() && count > 0 {
            let this = self.clone();
            std::thread::Builder::new().name("rocewell-batch".into()).spawn(move || this.run())?;
        }
        let number = running.next_number;
        running.next_number += 1;
        let mut refusals = Vec::new();
        for (tag, request) in (number * REQUESTS_MAX as u64..).zip(requests) {
            refusals.extend(self.queue.submit(request.tag(tag)).err().map(|refused| (tag, refused)));
        }
        if count > 0 {
            running.batches.insert(number, progress.clone());
        }
        for (tag, refused) in &refusals {
            running.complete(*tag, Err(refused.error.clone()), None);
        }
        // Before the refused buffers, whose release can run any Python code.
        drop(running);
        Ok(Batch(Local::new(Submitted { dispatcher: self.clone(), number, progress })))
    }

    fn run(&self) {
        let mut completions = Vec::new();
        loop {
            let mut running = lock(&self.running);
            self.queue.poll(&mut completions);
            for completion in completions.drain(..) {
                running.complete(completion.tag, completion.result, completion.buffer);
            }
            if running.batches.is_empty() {
                return;
            }
            drop(running);
            self.queue.wait(&mut completions, Duration::from_secs(60));
        }
    }
}

impl Running {
    fn complete(&mut self, tag: u64, result: Result<Transfer, Error>, buffer: Option<View>) {
        let (number, place) = (tag / REQUESTS_MAX as u64, tag as usize % REQUESTS_MAX);
        let progress = self.batches[&number].clone();
        let mut outcomes = lock(&progress.outcomes);
        outcomes.results[place] = Some(result);
        outcomes.buffers.extend(buffer);
        outcomes.missing -= 1;
        if outcomes.missing == 0 {
            self.batches.remove(&number);
            rustix::io::write(&progress.descriptor, &1u64.to_ne_bytes())
                .expect("an eventfd takes its first write");
            progress.ended.notify_all();
        }
    }
}

struct Submitted {
    dispatcher: Arc<Dispatcher>,
    number: u64,
    progress: Arc<Progress>,
}

impl Submitted {
    fn has_ended_within(&self, timeout: Duration) -> bool {
        let Progress { outcomes, ended, .. } = &*self.progress;
        let waited = ended.wait_timeout_while(lock(outcomes), timeout, |outcomes| outcomes.missing > 0);
        waited.unwrap_or_else(PoisonError::into_inner).0.missing == 0
    }

    fn cancel(&self) {
        self.dispatcher.queue.cancel(|tag| tag / REQUESTS_MAX as u64 == self.number);
    }
}

/// If it is dropped, its requests go on.
#[pyclass(frozen, module = "rocewell._native")]
pub struct Batch(Local<Submitted>);

#[pymethods]
impl Batch {
    fn fileno(&self) -> PyResult<i32> {
        Ok(self.0.get()?.progress.descriptor.as_raw_fd())
    }

    /// It also lets go of the buffers of the requests that have ended.
    fn done(&self) -> PyResult<bool> {
        let mut outcomes = lock(&self.0.get()?.progress.outcomes);
        let (is_done, _buffers) = (outcomes.missing == 0, std::mem::take(&mut outcomes.buffers));
        // Before the buffers, whose release can run any Python code.
        drop(outcomes);
        Ok(is_done)
    }

    /// It does not wait.
    fn cancel(&self) -> PyResult<()> {
        self.0.get().map(Submitted::cancel)
    }

    /// However it returns, the batch has ended: an exception from a signal handler cancels it.
    pub fn wait(&self, py: Python<'_>) -> PyResult<()> {
        let batch = self.0.get()?;
        let waited = py.detach(|| {
            guarded(|| {
                while !batch.has_ended_within(SIGNAL_CHECK) {
                    if has_raised() {
                        batch.cancel();
                    }
                }
            })
        });
        self.done().and(waited)
    }

    /// It waits. For each request: the bytes moved, the object's size and its ETag; or else an exception.
    fn outcomes(&self, py: Python<'_>) -> PyResult<Vec<Py<PyAny>>> {
        self.wait(py)?;
        let results = lock(&self.0.get()?.progress.outcomes).results.clone();
        let converted = results.into_iter().flatten().map(|result| match result {
            Ok(Transfer { bytes, object_size, etag, .. }) => (bytes, object_size, etag).into_py_any(py),
            Err(error) => Ok(exception(error).into_value(py).into_any()),
        });
        converted.collect()
    }
}
