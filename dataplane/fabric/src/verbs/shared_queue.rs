//! One worker's shared receive queue, and a count of the queue pairs that use it and that have left it.
//!
//! A queue pair that leaves may take a receive with it. The worker's `recovery` module gets those back.
#![allow(unsafe_code)]

use std::io;
use std::ptr::null_mut;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicPtr, AtomicU32};
use std::sync::{Mutex, MutexGuard, PoisonError};

use rocewell_verbs_sys::*;

use super::device::VerbsDomain;
use super::ffi::{Owned, cannot_pin};
use super::sizes::Sizes;
use crate::Result;

pub struct SharedQueue {
    pub size: u32,
    /// See `Device::drops_shared_receives`.
    pub drops_receives: bool,
    /// That of `Users::queue`, or null.
    raw: AtomicPtr<ibv_srq>,
    /// Queue pairs that have been destroyed since the worker last accounted for every receive.
    departures: AtomicU32,
    /// These two change under the lock. Of the queue pairs that use it, so many have not answered the last census.
    members: AtomicU32,
    unanswered: AtomicU32,
    users: Mutex<Users>,
    domain: VerbsDomain,
}

struct Users {
    queue: Option<Owned<ibv_srq>>,
    census: Census,
}

/// Numbers the occasions on which the worker has asked which queue pairs may be filling an old receive.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Census(u64);

/// A kernel may offer shared receive queues that the installed library cannot make.
pub fn is_supported(domain: &VerbsDomain) -> bool {
    !create(domain, 1)
        .is_err_and(|error| matches!(error.raw_os_error(), Some(libc::EOPNOTSUPP | libc::ENOSYS)))
}

fn create(domain: &VerbsDomain, size: u32) -> io::Result<Owned<ibv_srq>> {
    let rdma = domain.device().rdma;
    let attr = ibv_srq_attr { max_wr: size, max_sge: 1, srq_limit: 0 };
    let mut attributes = ibv_srq_init_attr { srq_context: null_mut(), attr };
    // SAFETY: the domain exists, and the caller keeps it for as long as the queue.
    unsafe { Owned::new(rdma.ibv_create_srq(domain.raw(), &mut attributes), rdma.ibv_destroy_srq) }
}

impl SharedQueue {
    pub fn new(domain: &VerbsDomain, sizes: &Sizes) -> Result<Self> {
        let size = sizes.capacity.shared_receives;
        let queue = (size > 0).then(|| create(domain, size)).transpose();
        let queue = queue
            .map_err(cannot_pin("create a shared receive queue", sizes.shared_queue_bytes() as usize))?;
        Ok(Self {
            size,
            drops_receives: domain.device().drops_shared_receives(),
            raw: AtomicPtr::new(queue.as_ref().map_or(null_mut(), Owned::raw)),
            departures: AtomicU32::new(0),
            members: AtomicU32::new(0),
            unanswered: AtomicU32::new(0),
            users: Mutex::new(Users { queue, census: Census(0) }),
            domain: domain.clone(),
        })
    }

    /// Null if there is none. Only for the worker, and for a queue pair that has [joined](Self::join).
    #[inline]
    pub fn raw(&self) -> *mut ibv_srq {
        self.raw.load(Relaxed)
    }

    #[inline]
    pub fn departures(&self) -> u32 {
        self.departures.load(Acquire)
    }

    /// Whether there is a queue, and half of its receives would be left if every queue pair that could lose one did.
    pub fn takes_members(&self) -> bool {
        let at_risk = if self.drops_receives { self.departures() + self.members() } else { 0 };
        at_risk < self.size.div_ceil(2)
    }

    /// Whether enough receives may be lost to be worth a new queue, which takes the core a call to the firmware.
    pub fn is_due_for_renewal(&self) -> bool {
        self.departures() >= self.size.div_ceil(4)
    }

    /// The receives that so many of the departures may have taken are accounted for.
    pub fn settle(&self, departures: u32) {
        self.departures.fetch_sub(departures, Release);
    }

    /// Before a queue pair is made. It need not answer the census that this returns.
    pub fn join(&self) -> Census {
        let users = self.users();
        self.members.fetch_add(1, Release);
        users.census
    }

    /// After a queue pair has been destroyed.
    pub fn leave(&self, mut answered: Census) {
        let users = self.users();
        self.note_answer(&users, &mut answered);
        self.departures.fetch_add(1, Release);
        self.members.fetch_sub(1, Release);
    }

    pub fn members(&self) -> u32 {
        self.members.load(Acquire)
    }

    pub fn begin_census(&self) -> Census {
        let mut users = self.users();
        users.census.0 += 1;
        self.unanswered.store(self.members.load(Relaxed), Release);
        users.census
    }

    /// `answered` is one queue pair's last census.
    pub fn answer(&self, answered: &mut Census) {
        self.note_answer(&self.users(), answered);
    }

    fn note_answer(&self, users: &Users, answered: &mut Census) {
        if std::mem::replace(answered, users.census) != users.census {
            self.unanswered.fetch_sub(1, Release);
        }
    }

    pub fn all_have_answered(&self) -> bool {
        self.unanswered.load(Acquire) == 0
    }

    /// Replaces an unused queue with an empty one. False if it has been joined since it had so many `departures`.
    pub fn renew(&self, departures: u32) -> io::Result<bool> {
        let mut users = self.users();
        if self.members() > 0 || self.departures() != departures {
            return Ok(false);
        }
        let queue = create(&self.domain, self.size)?;
        self.raw.store(queue.raw(), Relaxed);
        users.queue = Some(queue);
        Ok(true)
    }

    fn users(&self) -> MutexGuard<'_, Users> {
        self.users.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
