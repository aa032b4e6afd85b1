//! One of a core's io_urings. The core fills and empties its queues, whichever thread enters it.
#![allow(unsafe_code)]

use std::io;
use std::marker::PhantomData;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::sync::Arc;

use io_uring::{CompletionQueue, EnterFlags, IoUring, Probe, SubmissionQueue, opcode};
use rocewell_engine::Span;
use rustix::thread::CpuSet;
use thiserror::Error;

use super::call::{Call, CallResult};
use super::issuer::Issuer;
use crate::VolumeId;
use crate::request::TaskKey;

const SUBMISSIONS: u32 = 256;
/// The kernel keeps what overflows, so this bounds nothing.
const COMPLETIONS: u32 = 2048;
/// The kernel's limit for one fixed buffer.
const FIXED_BYTES_MAX: usize = 1 << 30;
/// In an entry's user data, above its task's key.
const FOR_WORKER: u64 = 1 << 32;

/// Why file volumes run on threads instead of io_uring.
#[derive(Debug, Error)]
pub enum UringUnavailable {
    #[error("ROCEWELL_IO_URING is off")]
    SwitchedOff,
    #[error("the system does not allow io_uring: {0}")]
    Forbidden(#[from] io::Error),
    #[error("this kernel's io_uring is too old")]
    TooOld,
}

pub(crate) struct Uring {
    ring: Arc<IoUring>,
    /// `None` if the core enters it.
    issuer: Option<Issuer>,
    /// Its fixed buffers.
    registered: Vec<Span>,
    in_flight: u32,
    /// Those of them that were given to kernel workers.
    with_workers: u32,
    /// Only the thread that made it may use it.
    thread: PhantomData<*const ()>,
}

impl Uring {
    /// `doorbell` is an eventfd, which every result rings.
    pub(super) fn new(doorbell: BorrowedFd<'_>, workers: Option<CpuSet>) -> Result<Uring, UringUnavailable> {
        if std::env::var_os("ROCEWELL_IO_URING").is_some_and(|value| value == "off") {
            return Err(UringUnavailable::SwitchedOff);
        }
        Ok(Uring::with(set_up(doorbell, workers)?, None, Vec::new()))
    }

    /// For calls that may sleep as they start.
    pub(super) fn with_issuer(
        doorbell: BorrowedFd<'_>,
        workers: Option<CpuSet>,
        arenas: Vec<Span>,
    ) -> io::Result<Uring> {
        let for_results = doorbell.try_clone_to_owned()?;
        let make = move || {
            let ring = set_up(for_results.as_fd(), workers).map_err(io::Error::other)?;
            let registered = register(&ring, arenas);
            Ok((ring, registered))
        };
        let (issuer, (ring, registered)) =
            Issuer::spawn(doorbell.try_clone_to_owned()?, make, |(ring, _), count| {
                let before = sleeps();
                _ = enter(ring, count);
                sleeps() != before
            })?;
        Ok(Uring::with(ring, Some(issuer), registered))
    }

    fn with(ring: Arc<IoUring>, issuer: Option<Issuer>, registered: Vec<Span>) -> Uring {
        Uring { ring, issuer, registered, in_flight: 0, with_workers: 0, thread: PhantomData }
    }

    pub(super) fn has_fixed_buffers(&self) -> bool {
        !self.registered.is_empty()
    }

    /// For the core's own ring, while it has no fixed buffers.
    pub(super) fn register(&mut self, arenas: Vec<Span>) {
        self.registered = register(&self.ring, arenas);
    }

    /// Whether its issuer has a call that the core has not waited for. Nothing starts or completes until that returns.
    #[inline]
    pub(super) fn is_late(&self) -> bool {
        self.issuer.as_ref().is_some_and(Issuer::is_late)
    }

    pub(super) fn has_calls(&self) -> bool {
        self.in_flight != 0
    }

    /// Whether all its calls have reached their disks, as far as is known.
    pub(super) fn needs_no_thread(&self) -> bool {
        self.with_workers == 0 && !self.is_late()
    }

    /// Queues a call for the next [`Uring::submit_batch`]. False if the kernel takes no more just now.
    pub(super) fn issue(&mut self, key: TaskKey, call: &Call) -> bool {
        if self.submissions().is_full() {
            self.submit_batch();
        }
        let registered =
            |span| self.registered.iter().position(|arena| arena.contains(span)).map(|index| index as u16);
        let key = u64::from(key.volume.0) << 16 | u64::from(key.slot);
        let entry = call.entry(registered).user_data(if call.needs_worker { key | FOR_WORKER } else { key });
        // SAFETY: the entry points only into a span, which stays mapped whatever becomes of the request.
        let queued = unsafe { self.submissions().push(&entry) }.is_ok();
        self.in_flight += u32::from(queued);
        self.with_workers += u32::from(queued && call.needs_worker);
        queued
    }

    /// Submits what is queued and has finished calls posted, in one system call, if there is either.
    #[inline]
    pub(super) fn submit_batch(&mut self) -> usize {
        if self.in_flight == 0 || !self.needs_entering() {
            return 0;
        }
        // What the kernel cannot take now, for lack of memory, stays queued.
        let queued = self.submissions().len();
        match &self.issuer {
            Some(issuer) => issuer.enter(queued as u32),
            None => _ = enter(&self.ring, queued as u32),
        }
        queued - self.submissions().len()
    }

    #[inline]
    pub(super) fn next_result(&mut self) -> Option<(TaskKey, CallResult)> {
        let entry = (self.in_flight != 0).then(|| self.completions().next())??;
        self.in_flight -= 1;
        self.with_workers -= u32::from(entry.user_data() & FOR_WORKER != 0);
        let key =
            TaskKey { volume: VolumeId((entry.user_data() >> 16) as u16), slot: entry.user_data() as u16 };
        Some((key, u32::try_from(entry.result()).map_err(|_| -entry.result())))
    }

    #[inline]
    pub(super) fn has_work(&self) -> bool {
        self.in_flight != 0 && (self.needs_entering() || !self.completions().is_empty())
    }

    fn needs_entering(&self) -> bool {
        let queue = self.submissions();
        (!queue.is_empty() || queue.taskrun() || queue.cq_overflow()) && !self.is_late()
    }

    fn submissions(&self) -> SubmissionQueue<'_> {
        // SAFETY: no view of the queue outlives the call that made it, `Uring` stays on one thread, and an issuer
        // makes no view.
        unsafe { self.ring.submission_shared() }
    }

    fn completions(&self) -> CompletionQueue<'_> {
        // SAFETY: as above.
        unsafe { self.ring.completion_shared() }
    }
}

fn set_up(doorbell: BorrowedFd<'_>, worker_cpus: Option<CpuSet>) -> Result<Arc<IoUring>, UringUnavailable> {
    let mut builder = IoUring::builder();
    builder.setup_cqsize(COMPLETIONS);
    // From Linux 6.1, completions wait until the core asks for them instead of interrupting it.
    let mut deferred = builder.clone();
    deferred.setup_single_issuer().setup_defer_taskrun().setup_taskrun_flag().setup_submit_all();
    let ring = deferred.build(SUBMISSIONS).or_else(|_| builder.build(SUBMISSIONS))?;

    let mut probe = Probe::new();
    ring.submitter().register_probe(&mut probe)?;
    if !ring.params().is_feature_nodrop() || !probe.is_supported(opcode::Fallocate::CODE) {
        return Err(UringUnavailable::TooOld);
    }
    // A seccomp filter may allow the set-up and forbid only this.
    enter(&ring, 0)?;
    ring.submitter().register_eventfd(doorbell.as_raw_fd())?;
    // The default is four workers a CPU, which one stalled volume would use up. Task shares bound them.
    ring.submitter()
        .register_iowq_max_workers(&mut [i32::MAX as u32, 0])
        .map_err(|_| UringUnavailable::TooOld)?;
    if let Some(cpus) = worker_cpus {
        // Workers on the wrong CPU cost time, not correctness.
        _ = ring.submitter().register_iowq_aff(&libc_cpu_set(&cpus));
    }
    Ok(Arc::new(ring))
}

/// Returns the arenas that are now fixed buffers. If memlock is short there are none, and I/O goes on without.
fn register(ring: &IoUring, mut arenas: Vec<Span>) -> Vec<Span> {
    arenas.retain(|arena| (1..=FIXED_BYTES_MAX).contains(&arena.len()));
    let vector = |arena: &Span| libc::iovec { iov_base: arena.as_ptr().cast(), iov_len: arena.len() };
    let vectors = Vec::from_iter(arenas.iter().map(vector));
    // SAFETY: spans are mapped memory, and the kernel pins their pages for as long as it needs them.
    unsafe { ring.submitter().register_buffers(&vectors) }.map_or(Vec::new(), |()| arenas)
}

/// Submits `count` entries, and posts the results that the kernel holds.
fn enter(ring: &IoUring, count: u32) -> io::Result<usize> {
    // SAFETY: there is no argument, and `Uring::issue` vouches for every queued entry.
    unsafe { ring.submitter().enter::<libc::sigset_t>(count, 0, EnterFlags::GETEVENTS.bits(), None) }
}

/// How often this thread has given its CPU up.
fn sleeps() -> libc::c_long {
    // SAFETY: zeroes are a valid `rusage`, and the call writes one.
    unsafe {
        let mut usage: libc::rusage = std::mem::zeroed();
        libc::getrusage(libc::RUSAGE_THREAD, &mut usage);
        usage.ru_nvcsw
    }
}

fn libc_cpu_set(cpus: &CpuSet) -> libc::cpu_set_t {
    // SAFETY: zeroes are the empty set, and every index is below the set's size.
    unsafe {
        let mut set = std::mem::zeroed();
        for cpu in (0..CpuSet::MAX_CPU.min(libc::CPU_SETSIZE as usize)).filter(|&cpu| cpus.is_set(cpu)) {
            libc::CPU_SET(cpu, &mut set);
        }
        set
    }
}
