//! How a core's calls leave it, and how their results come back: through its io_urings, or from other threads.

mod call;
mod file_io;
mod issuer;
pub mod script;
mod uring;
mod workers;

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, Weak, mpsc};
use std::thread;
use std::time::Duration;

use rocewell_engine::Span;
use rocewell_engine::ring::{self, Receiver, Sender};
use rustix::process::{Resource, getrlimit};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

pub use self::call::Action;
pub(crate) use self::call::{Call, CallResult};
pub(crate) use self::file_io::FileIo;
pub use self::file_io::{FileCompletion, FileRequest};
use self::script::Script;
use self::uring::Uring;
pub use self::uring::UringUnavailable;
use self::workers::Workers;
use crate::request::{TASKS_PER_VOLUME, TaskKey};

const RESULTS_MAX: usize = 1024;
/// For each volume, where there is no io_uring.
const THREADS: usize = 4;
const RETRY_FULL_RING: Duration = Duration::from_millis(1);

/// Where another thread leaves a result for a core.
#[derive(Clone)]
pub(crate) struct CompletionRing {
    sender: Sender<(TaskKey, CallResult)>,
    submitter: Weak<()>,
}

impl CompletionRing {
    pub(crate) fn post(&self, key: TaskKey, result: CallResult) {
        while self.sender.try_send((key, result)).is_err() && self.submitter.strong_count() > 0 {
            thread::sleep(RETRY_FULL_RING);
        }
    }
}

/// Where a store's calls go.
pub(crate) enum Route {
    /// The core's own ring.
    Core,
    /// The ring whose issuer the stores on one filesystem share, as they stall together. It stays while this does.
    Issuer(Arc<Filesystem>),
    /// Where there is no io_uring, or it lacks the call.
    Threads(Arc<Workers>),
}

/// By its device number, and by what it holds.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Filesystem {
    OfVolumes(u64),
    OfObjects(u64),
}

pub(crate) struct Submitter {
    pub(crate) ring: Result<Uring, UringUnavailable>,
    issuer_rings: Vec<(Arc<Filesystem>, Uring)>,
    /// By filesystem, the thread that makes its reflinks.
    cloners: Vec<(u64, Weak<Workers>)>,
    arenas: Vec<Span>,
    /// Calls that other threads have, and whose results have not been taken.
    results_due: usize,
    /// Its doorbell is every ring's too.
    results: Receiver<(TaskKey, CallResult)>,
    completion_ring: CompletionRing,
    cpus: Option<CpuSet>,
    /// Takes the place of every volume's threads.
    scripted: Option<Arc<Workers>>,
    _alive: Arc<()>,
}

impl Submitter {
    pub(crate) fn new(arenas: &[Span], polling_cpus: &[usize]) -> io::Result<Submitter> {
        let mut submitter = Submitter::without_ring(None)?;
        (submitter.arenas, submitter.cpus) = (arenas.into(), worker_cpus(polling_cpus));
        submitter.ring = Uring::new(submitter.results.as_fd(), submitter.cpus);
        Ok(submitter)
    }

    pub(crate) fn scripted() -> io::Result<(Submitter, Script)> {
        let (sender, calls) = mpsc::sync_channel(TASKS_PER_VOLUME);
        let submitter = Submitter::without_ring(Some(Workers { calls: sender }.into()))?;
        let script = Script { calls, ring: submitter.completion_ring.clone() };
        Ok((submitter, script))
    }

    fn without_ring(scripted: Option<Arc<Workers>>) -> io::Result<Submitter> {
        let ((sender, results), alive) = (ring::ring(RESULTS_MAX)?, Arc::new(()));
        Ok(Submitter {
            ring: Err(UringUnavailable::SwitchedOff),
            issuer_rings: Vec::new(),
            cloners: Vec::new(),
            arenas: Vec::new(),
            results_due: 0,
            results,
            completion_ring: CompletionRing { sender, submitter: Arc::downgrade(&alive) },
            cpus: None,
            scripted,
            _alive: alive,
        })
    }

    /// For a store whose calls start without sleeping, or else go to the kernel's workers.
    pub(crate) fn route_by_core(&mut self) -> io::Result<Route> {
        let arenas = self.arenas_to_register();
        match &mut self.ring {
            Ok(ring) if ring.has_fixed_buffers() => {}
            Ok(ring) => ring.register(arenas),
            Err(_) => return self.route_by_threads(),
        }
        Ok(Route::Core)
    }

    /// For a store whose calls mostly start at once, but may sleep. If there is no thread or no ring to be had, it is
    /// [`Route::Core`], by which they must go to the kernel's workers.
    pub(crate) fn route_by_issuer(&mut self, filesystem: Filesystem) -> io::Result<Route> {
        if self.ring.is_err() {
            return self.route_by_threads();
        }
        if let Some((shared, _)) = self.issuer_rings.iter().find(|(own, _)| **own == filesystem) {
            return Ok(Route::Issuer(shared.clone()));
        }
        let arenas = if matches!(filesystem, Filesystem::OfVolumes(_)) {
            self.arenas_to_register()
        } else {
            Vec::new()
        };
        let Ok(ring) = Uring::with_issuer(self.results.as_fd(), self.cpus, arenas) else {
            return Ok(Route::Core);
        };
        let shared = Arc::new(filesystem);
        self.issuer_rings.push((shared.clone(), ring));
        Ok(Route::Issuer(shared))
    }

    fn route_by_threads(&self) -> io::Result<Route> {
        let spawn = || Workers::spawn(THREADS, &self.completion_ring, self.cpus).map(Arc::new);
        self.scripted.clone().map_or_else(spawn, Ok).map(Route::Threads)
    }

    /// One thread serves a filesystem's volumes, as they stall together. Without it, they can copy by other means.
    pub(crate) fn route_for_clones(&mut self, filesystem: u64) -> Option<Route> {
        self.cloners.retain(|(_, workers)| workers.strong_count() > 0);
        if let Some((_, workers)) = self.cloners.iter().find(|(own, _)| *own == filesystem) {
            return workers.upgrade().map(Route::Threads);
        }
        if self.scripted.is_some() {
            return None;
        }
        let workers = Arc::new(Workers::spawn(1, &self.completion_ring, self.cpus).ok()?);
        self.cloners.push((filesystem, Arc::downgrade(&workers)));
        Some(Route::Threads(workers))
    }

    /// Registering pins, and so commits, the arenas. Memlock is charged for each ring, so under a limit only one does.
    fn arenas_to_register(&self) -> Vec<Span> {
        let is_limited = getrlimit(Resource::Memlock).current.is_some();
        if is_limited && self.rings().any(Uring::has_fixed_buffers) {
            Vec::new()
        } else {
            self.arenas.clone()
        }
    }

    /// Ends the issuers that no route leads to.
    pub(crate) fn drop_unused_rings(&mut self) {
        self.issuer_rings.retain(|(filesystem, _)| Arc::strong_count(filesystem) > 1);
    }

    /// Whether a call by this route would wait behind one that is asleep.
    pub(crate) fn is_late(&self, route: &Route) -> bool {
        let Route::Issuer(filesystem) = route else { return false };
        self.issuer_rings.iter().any(|(own, ring)| Arc::ptr_eq(own, filesystem) && ring.is_late())
    }

    /// False if the call cannot be taken just now.
    pub(crate) fn issue(&mut self, route: &Route, key: TaskKey, call: Call) -> bool {
        let ring = match route {
            Route::Core => self.ring.as_mut().ok(),
            Route::Issuer(filesystem) => self
                .issuer_rings
                .iter_mut()
                .find_map(|(own, ring)| Arc::ptr_eq(own, filesystem).then_some(ring)),
            Route::Threads(workers) => {
                let is_issued = workers.calls.try_send((key, call)).is_ok();
                self.results_due += usize::from(is_issued);
                return is_issued;
            }
        };
        ring.expect("a route's ring stays").issue(key, &call)
    }

    /// For one result of a call that is made in some other way.
    pub(crate) fn expect_result(&mut self) -> CompletionRing {
        self.results_due += 1;
        self.completion_ring.clone()
    }

    #[inline]
    pub(crate) fn has_results_due(&self) -> bool {
        self.results_due != 0
    }

    /// Starts the calls that are batched up, and returns how many.
    pub(crate) fn submit_batch(&mut self) -> usize {
        self.rings_mut().map(Uring::submit_batch).sum()
    }

    pub(crate) fn next_result(&mut self) -> Option<(TaskKey, CallResult)> {
        let posted = self.rings_mut().find_map(Uring::next_result);
        posted.or_else(|| self.results.receive().inspect(|_| self.results_due -= 1))
    }

    #[inline]
    pub(crate) fn has_work(&self) -> bool {
        self.rings().any(Uring::has_work) || self.results_due != 0 && !self.results.is_empty()
    }

    /// Whether a disk has calls, and no kernel worker has any: those may need this CPU.
    pub(crate) fn awaits_disk(&self) -> bool {
        self.rings().any(Uring::has_calls) && self.rings().all(Uring::needs_no_thread)
    }

    /// Makes sure that a result makes the descriptor readable. False if there is work now.
    pub(crate) fn arm(&self) -> bool {
        self.results.arm() && !self.has_work()
    }

    pub(crate) fn descriptor(&self) -> BorrowedFd<'_> {
        self.results.as_fd()
    }

    #[inline]
    fn rings(&self) -> impl Iterator<Item = &Uring> {
        self.ring.iter().chain(self.issuer_rings.iter().map(|(_, ring)| ring))
    }

    #[inline]
    fn rings_mut(&mut self) -> impl Iterator<Item = &mut Uring> {
        self.ring.iter_mut().chain(self.issuer_rings.iter_mut().map(|(_, ring)| ring))
    }
}

/// Moves this thread, and those that it goes on to start, off the polling CPUs if the process has others.
pub fn avoid_polling_cpus(polling_cpus: &[usize]) {
    // A thread left on a core's CPU costs time, not correctness.
    _ = worker_cpus(polling_cpus).map(|cpus| sched_setaffinity(None, &cpus));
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

#[cfg(test)]
mod tests {
    use rustix::event::{PollFd, PollFlags, Timespec, poll};

    use super::*;
    use crate::VolumeId;

    #[test]
    fn a_result_from_another_thread_wakes_a_core_that_was_armed_when_the_call_was_made() {
        let (mut submitter, key) =
            (Submitter::new(&[], &[]).unwrap(), TaskKey { volume: VolumeId(1), slot: 2 });
        for _ in 0..3 {
            assert!(submitter.arm());
            let completion_ring = submitter.expect_result();
            thread::spawn(move || completion_ring.post(key, Ok(7))).join().unwrap();
            let mut descriptors = [PollFd::from_borrowed_fd(submitter.descriptor(), PollFlags::IN)];
            assert_eq!(poll(&mut descriptors, Some(&Timespec { tv_sec: 30, tv_nsec: 0 })), Ok(1));
            submitter.submit_batch();
            assert_eq!(submitter.next_result(), Some((key, Ok(7))));
        }
    }
}
