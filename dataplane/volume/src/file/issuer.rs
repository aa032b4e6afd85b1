//! How a core's calls reach the kernel: through its io_uring, or else through threads.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};

use rocewell_engine::Span;
use rocewell_engine::ring::{self, Receiver, Sender};
use rustix::thread::{CpuSet, sched_getaffinity};

use super::call::{Answer, Call};
use super::ring::{Ring, RingRefusal};
use super::workers::Workers;
use crate::task::TaskKey;

const ANSWERS_MAX: usize = 1024;

pub(crate) struct Issuer(Way);

enum Way {
    Ring(Ring),
    Threads {
        refusal: RingRefusal,
        cpus: Option<CpuSet>,
        sender: Sender<(TaskKey, Answer)>,
        answers: Receiver<(TaskKey, Answer)>,
    },
}

impl Issuer {
    pub(crate) fn new(arenas: &[Span], polling_cpus: &[usize]) -> io::Result<Issuer> {
        let cpus = worker_cpus(polling_cpus);
        Ok(Issuer(match Ring::new(arenas, cpus.as_ref()) {
            Ok(ring) => Way::Ring(ring),
            Err(refusal) => {
                let (sender, answers) = ring::ring(ANSWERS_MAX)?;
                Way::Threads { refusal, cpus, sender, answers }
            }
        }))
    }

    pub(crate) fn refusal(&self) -> Option<&RingRefusal> {
        if let Way::Threads { refusal, .. } = &self.0 { Some(refusal) } else { None }
    }

    pub(crate) fn has_fixed_buffers(&self) -> bool {
        matches!(&self.0, Way::Ring(ring) if ring.has_fixed_buffers())
    }

    /// Gets ready for one more file volume, and returns its threads if it needs any.
    pub(super) fn prepare(&mut self) -> io::Result<Option<Workers>> {
        if let Way::Ring(ring) = &mut self.0 {
            ring.register_arenas();
        }
        self.spawn_workers()
    }

    /// `None` if the ring needs none.
    pub(super) fn spawn_workers(&self) -> io::Result<Option<Workers>> {
        match &self.0 {
            Way::Ring(_) => Ok(None),
            Way::Threads { cpus, sender, .. } => Workers::spawn(sender, *cpus).map(Some),
        }
    }

    /// False if the call cannot be taken just now.
    pub(super) fn issue(&mut self, workers: Option<&Workers>, key: TaskKey, call: Call) -> bool {
        match &mut self.0 {
            Way::Ring(ring) => ring.issue(key, &call),
            Way::Threads { .. } => workers.is_some_and(|workers| workers.issue(key, call)),
        }
    }

    /// Starts the calls that are batched up, and returns how many.
    pub(crate) fn exchange(&mut self) -> usize {
        if let Way::Ring(ring) = &mut self.0 { ring.exchange() } else { 0 }
    }

    pub(crate) fn next_answer(&mut self) -> Option<(TaskKey, Answer)> {
        match &mut self.0 {
            Way::Ring(ring) => ring.next_answer(),
            Way::Threads { answers, .. } => answers.receive(),
        }
    }

    #[inline]
    pub(crate) fn has_work(&self) -> bool {
        match &self.0 {
            Way::Ring(ring) => ring.has_work(),
            Way::Threads { answers, .. } => !answers.is_empty(),
        }
    }

    /// Makes sure that an answer makes the descriptor readable. False if there is work now.
    pub(crate) fn rest(&self) -> bool {
        match &self.0 {
            Way::Ring(ring) => !ring.has_work(),
            Way::Threads { answers, .. } => answers.rest(),
        }
    }

    pub(crate) fn descriptor(&self) -> BorrowedFd<'_> {
        match &self.0 {
            Way::Ring(ring) => ring.descriptor(),
            Way::Threads { answers, .. } => answers.as_fd(),
        }
    }
}

/// The process's CPUs that no core polls on; failing that, those that this thread does not; else all.
fn worker_cpus(polling_cpus: &[usize]) -> Option<CpuSet> {
    let process = sched_getaffinity(Some(rustix::process::getpid())).ok()?;
    let without = |cpus: &[usize]| {
        let mut rest = process;
        cpus.iter().filter(|&&cpu| cpu < CpuSet::MAX_CPU).for_each(|&cpu| rest.unset(cpu));
        Some(rest).filter(|rest| rest.count() > 0)
    };
    without(polling_cpus).or_else(|| without(&rocewell_engine::cpu::allowed())).or(Some(process))
}
