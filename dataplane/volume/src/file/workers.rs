//! The threads that make one volume's calls for one core where there is no io_uring.

use std::io;
use std::sync::mpsc::{self, SyncSender};
use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::thread;
use std::time::Duration;

use rocewell_engine::ring::Sender;
use rustix::thread::{CpuSet, sched_setaffinity};

use super::call::{Answer, Call};
use crate::TASKS_PER_VOLUME;
use crate::task::TaskKey;

const THREADS: usize = 4;
const STACK_BYTES: usize = 64 << 10;

/// Dropping it ends the threads, without waiting for them.
pub(super) struct Workers {
    calls: SyncSender<(TaskKey, Call)>,
    _alive: Arc<()>,
}

impl Workers {
    pub(super) fn spawn(answers: &Sender<(TaskKey, Answer)>, cpus: Option<CpuSet>) -> io::Result<Workers> {
        let (calls, queue) = mpsc::sync_channel::<(TaskKey, Call)>(TASKS_PER_VOLUME);
        let (queue, alive) = (Arc::new(Mutex::new(queue)), Arc::new(()));
        for _ in 0..THREADS {
            let (queue, answers, alive) = (queue.clone(), answers.clone(), Arc::downgrade(&alive));
            thread::Builder::new().name("volume-io".into()).stack_size(STACK_BYTES).spawn(move || {
                if let Some(cpus) = cpus {
                    // A thread left on the core's CPU costs time, not correctness.
                    _ = sched_setaffinity(None, &cpus);
                }
                let next = || queue.lock().unwrap_or_else(PoisonError::into_inner).recv();
                while let Ok((key, call)) = next() {
                    deliver(&answers, (key, call.perform()), &alive);
                }
            })?;
        }
        Ok(Workers { calls, _alive: alive })
    }

    pub(super) fn issue(&self, key: TaskKey, call: Call) -> bool {
        self.calls.try_send((key, call)).is_ok()
    }
}

fn deliver(answers: &Sender<(TaskKey, Answer)>, answer: (TaskKey, Answer), alive: &Weak<()>) {
    while answers.try_send(answer).is_err() && alive.strong_count() > 0 {
        thread::sleep(Duration::from_millis(1));
    }
}
