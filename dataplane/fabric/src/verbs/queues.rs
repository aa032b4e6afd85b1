//! One worker's completion queue and shared receive queue, and the room left in them.
#![allow(unsafe_code)]

use std::collections::HashMap;
use std::io;
use std::os::fd::BorrowedFd;
use std::ptr::null_mut;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use rocewell_verbs_sys::*;

use super::device::VerbsDomain;
use super::ffi::{self, Owned, cannot, cannot_pin, check};
use super::shared_queue::{Census, SharedQueue};
use super::sizes::{Sizes, completions_of};
use crate::{FabricError, Options, QueuePairShape, Receives, Result};

pub struct Queues {
    pub shared: SharedQueue,
    completions: Owned<ibv_cq>,
    channel: Owned<ibv_comp_channel>,
    /// The driver's data-path functions, which C reaches through inline functions.
    pub operations: Operations,
    pub sizes: Sizes,
    quota: Mutex<Quota>,
    domain: VerbsDomain,
}

#[derive(Clone, Copy)]
pub struct Operations {
    poll_cq: unsafe extern "C" fn(*mut ibv_cq, i32, *mut ibv_wc) -> i32,
    req_notify_cq: unsafe extern "C" fn(*mut ibv_cq, i32) -> i32,
    pub post_srq_recv: unsafe extern "C" fn(*mut ibv_srq, *mut ibv_recv_wr, *mut *mut ibv_recv_wr) -> i32,
    pub post_recv: unsafe extern "C" fn(*mut ibv_qp, *mut ibv_recv_wr, *mut *mut ibv_recv_wr) -> i32,
    pub post_send: unsafe extern "C" fn(*mut ibv_qp, *mut ibv_send_wr, *mut *mut ibv_send_wr) -> i32,
}

impl Operations {
    fn new(table: &ibv_context_ops) -> Option<Self> {
        Some(Self {
            poll_cq: table.poll_cq?,
            req_notify_cq: table.req_notify_cq?,
            post_srq_recv: table.post_srq_recv?,
            post_recv: table.post_recv?,
            post_send: table.post_send?,
        })
    }
}

struct Quota {
    free_completions: u32,
    free_queue_pairs: u32,
    last_serial: u64,
    /// The serials of the queue pairs that exist, by number. A device reuses numbers.
    serials: HashMap<u32, u64>,
}

impl Queues {
    pub fn new(domain: &VerbsDomain, worker: usize, sizes: Sizes, options: &Options) -> Result<Self> {
        let device = domain.device();
        let (rdma, context) = (device.rdma, device.raw());
        let size = sizes.completions;
        // SAFETY: `domain` keeps the context open for as long as the objects made here, and the fields
        // are declared so that the completion queue goes before its channel.
        let (operations, channel, completions) = unsafe {
            let channel = Owned::new(rdma.ibv_create_comp_channel(context), rdma.ibv_destroy_comp_channel)
                .map_err(cannot("create a completion channel"))?;
            let vector = worker as i32 % (*context).num_comp_vectors.max(1);
            let queue = rdma.ibv_create_cq(context, size as i32, null_mut(), channel.raw(), vector);
            let completions = Owned::new(queue, rdma.ibv_destroy_cq)
                .map_err(cannot_pin("create a completion queue", sizes.completion_queue_bytes() as usize))?;
            (Operations::new(&(*context).ops), channel, completions)
        };
        let queues = Self {
            shared: SharedQueue::new(domain, &sizes)?,
            completions,
            channel,
            operations: operations.ok_or(FabricError::Invalid("the device's driver lacks a classic verb"))?,
            sizes,
            quota: Mutex::new(Quota {
                free_completions: size - sizes.capacity.shared_receives,
                free_queue_pairs: options.queue_pairs_max,
                last_serial: 0,
                serials: HashMap::new(),
            }),
            domain: domain.clone(),
        };
        ffi::set_nonblocking(queues.descriptor())?;
        Ok(queues)
    }

    pub fn raw_completions(&self) -> *mut ibv_cq {
        self.completions.raw()
    }

    pub fn descriptor(&self) -> BorrowedFd<'_> {
        // SAFETY: the channel owns the descriptor.
        unsafe { BorrowedFd::borrow_raw((*self.channel.raw()).fd) }
    }

    /// How many of `into` were filled, or `None` if the queue has failed.
    #[inline]
    pub fn poll(&self, into: &mut [ibv_wc]) -> Option<usize> {
        // SAFETY: the queue exists, and the slice has room for as many entries as the call is told.
        let count = unsafe {
            (self.operations.poll_cq)(self.completions.raw(), into.len() as i32, into.as_mut_ptr())
        };
        usize::try_from(count).ok()
    }

    /// Asks for the descriptor to become readable at the next completion, once.
    pub fn arm(&self) -> io::Result<()> {
        // SAFETY: the queue exists.
        check(unsafe { (self.operations.req_notify_cq)(self.completions.raw(), 0) })
    }

    /// Consumes the event that [`Self::arm`] asked for, if it has come.
    pub fn take_event(&self) -> bool {
        let rdma = self.domain.device().rdma;
        let (mut queue, mut context) = (null_mut(), null_mut());
        // SAFETY: the channel exists, and an event from it names our queue.
        unsafe {
            let came = rdma.ibv_get_cq_event(self.channel.raw(), &mut queue, &mut context) == 0;
            if came {
                rdma.ibv_ack_cq_events(queue, 1);
            }
            came
        }
    }

    /// Sets aside room for all the completions that a queue pair can have waiting at once.
    pub fn reserve(self: &Arc<Self>, shape: QueuePairShape) -> Result<Reservation> {
        let (completions, mut quota) = (completions_of(shape), self.quota());
        if quota.free_queue_pairs == 0 {
            return Err(FabricError::Limit("queue pairs"));
        }
        if quota.free_completions < completions {
            return Err(FabricError::Limit("completion queue entries"));
        }
        quota.free_queue_pairs -= 1;
        quota.free_completions -= completions;
        quota.last_serial += 1;
        let census = (shape.receives == Receives::Shared).then(|| self.shared.join());
        Ok(Reservation { queues: self.clone(), census, completions, serial: quota.last_serial, number: None })
    }

    /// The serial of the queue pair that has this number now. Takes a lock: not for the steady state.
    pub fn serial_of(&self, number: u32) -> Option<u64> {
        self.quota().serials.get(&number).copied()
    }

    fn quota(&self) -> MutexGuard<'_, Quota> {
        self.quota.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// A queue pair's share of a worker, given back on drop.
pub struct Reservation {
    pub queues: Arc<Queues>,
    pub serial: u64,
    /// If it uses the shared receive queue, the last that it has answered.
    pub census: Option<Census>,
    completions: u32,
    number: Option<u32>,
}

impl Reservation {
    pub fn record_number(&mut self, number: u32) {
        self.number = Some(number);
        self.queues.quota().serials.insert(number, self.serial);
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        if let Some(census) = self.census {
            self.queues.shared.leave(census);
        }
        let mut quota = self.queues.quota();
        quota.free_queue_pairs += 1;
        quota.free_completions += self.completions;
        // Another thread's new queue pair may have the number already.
        if let Some(number) = self.number.filter(|number| quota.serials.get(number) == Some(&self.serial)) {
            quota.serials.remove(&number);
        }
    }
}
