//! Threads that make a core's calls: all of one volume's where there is no io_uring, or one filesystem's reflinks.

use std::io;
use std::sync::mpsc::{self, SyncSender};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread;

use rustix::thread::{CpuSet, sched_setaffinity};

use super::call::Call;
use crate::TASKS_PER_VOLUME;
use crate::request::TaskKey;
use crate::submitter::CompletionRing;

const STACK_BYTES: usize = 64 << 10;

/// Dropping it ends the threads, without waiting for them.
pub(crate) struct Workers {
    pub(crate) calls: SyncSender<(TaskKey, Call)>,
}

impl Workers {
    pub(crate) fn spawn(count: usize, ring: &CompletionRing, cpus: Option<CpuSet>) -> io::Result<Workers> {
        let (calls, queue) = mpsc::sync_channel::<(TaskKey, Call)>(TASKS_PER_VOLUME);
        let queue = Arc::new(Mutex::new(queue));
        for _ in 0..count {
            let (queue, ring) = (queue.clone(), ring.clone());
            thread::Builder::new().name("volume-io".into()).stack_size(STACK_BYTES).spawn(move || {
                // A thread left on the core's CPU costs time, not correctness.
                _ = cpus.map(|cpus| sched_setaffinity(None, &cpus));
                let next = || queue.lock().unwrap_or_else(PoisonError::into_inner).recv();
                while let Ok((key, call)) = next() {
                    ring.post(key, call.perform());
                }
            })?;
        }
        Ok(Workers { calls })
    }
}
