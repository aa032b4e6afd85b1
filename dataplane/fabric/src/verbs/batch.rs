//! Work requests that wait for a flush, in chains that each take one call and one doorbell.
#![allow(unsafe_code)]

use std::cell::UnsafeCell;
use std::io;
use std::num::NonZero;
use std::ptr::null_mut;

use rocewell_verbs_sys::*;

use super::ffi::check;
use super::queue_pair::VerbsQueuePair;
use super::queues::Queues;
use super::wr_id::WrId;
use crate::{Extra, INLINE_MAX, Local, Operation, Payload, Remote, Work};

/// Of sends and receives together. More would not stay in the first-level cache.
pub const BATCH_SIZE: usize = 64;

/// The first and last slot of the sends, or of the receives, for one queue. It must be posted or
/// forgotten before the batch is cleared.
#[derive(Default)]
pub struct Chain {
    first: Option<SlotNumber>,
    last: Option<SlotNumber>,
}

/// From one, so that an optional one is a single word.
type SlotNumber = NonZero<u32>;

impl Chain {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.last.is_none()
    }
}

#[repr(C)]
union Request {
    send: ibv_send_wr,
    receive: ibv_recv_wr,
}

#[repr(C)]
struct Slot {
    buffer: ibv_sge,
    request: Request,
    bytes: [u8; INLINE_MAX],
}

// One piece of code links both kinds of request.
const _: () = assert!(std::mem::offset_of!(ibv_send_wr, next) == std::mem::offset_of!(ibv_recv_wr, next));

/// Slots point at each other, so they are reached through raw pointers only.
pub struct Batch {
    slots: Box<[UnsafeCell<Slot>; BATCH_SIZE]>,
    used: usize,
}

// SAFETY: the pointers lead to the batch's own heap memory and to spans.
unsafe impl Send for Batch {}

impl Batch {
    pub fn new() -> Self {
        // SAFETY: all zeroes is a valid slot.
        Self { slots: unsafe { Box::new_zeroed().assume_init() }, used: 0 }
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.used == 0
    }

    #[inline]
    pub fn is_full(&self) -> bool {
        self.used == BATCH_SIZE
    }

    #[inline]
    pub fn clear(&mut self) {
        self.used = 0;
    }

    #[inline]
    pub fn add_receive(&mut self, chain: &mut Chain, wr_id: WrId, buffer: Local) {
        let slot = self.append(chain);
        // SAFETY: the slot is ours, and no reference to it exists.
        unsafe {
            (*slot).buffer = element(buffer);
            (*slot).request.receive = ibv_recv_wr {
                wr_id: wr_id.0,
                next: null_mut(),
                sg_list: &raw mut (*slot).buffer,
                num_sge: i32::from(!buffer.span.is_empty()),
            };
        }
    }

    #[inline(always)]
    pub fn add_work(&mut self, chain: &mut Chain, queue_pair: &VerbsQueuePair, wr_id: WrId, work: Work<'_>) {
        let (opcode, payload, remote, extra) = translate(work.operation);
        let slot = self.append(chain);
        // SAFETY: the slot is ours, and no other reference to it exists.
        unsafe {
            let buffer = match payload {
                Payload::Registered(local) => element(local),
                Payload::Inline(bytes) => {
                    let copy = (&raw mut (*slot).bytes).cast::<u8>();
                    assert!(bytes.len() <= INLINE_MAX, "an inline payload is at most INLINE_MAX bytes");
                    queue_pair.bounce(wr_id.sequence(), bytes).map(element).unwrap_or_else(|| {
                        copy.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len());
                        ibv_sge { addr: copy as u64, length: bytes.len() as u32, lkey: 0 }
                    })
                }
            };
            let inline = buffer.length as usize <= INLINE_MAX
                && opcode != IBV_WR_RDMA_READ
                && queue_pair.sends_inline();
            (*slot).buffer = buffer;
            let request = &raw mut (*slot).request.send;
            (*request).wr_id = wr_id.0;
            (*request).next = null_mut();
            (*request).sg_list = &raw mut (*slot).buffer;
            // To some devices an element of length zero means 2 GiB.
            (*request).num_sge = i32::from(buffer.length != 0);
            (*request).opcode = opcode;
            (*request).send_flags =
                if work.signalled { IBV_SEND_SIGNALED } else { 0 } | if inline { IBV_SEND_INLINE } else { 0 };
            (*request).__bindgen_anon_1.imm_data = extra;
            (*request).wr.rdma.remote_addr = remote.address;
            (*request).wr.rdma.rkey = remote.key;
        }
    }

    #[inline]
    pub fn post_work(&self, chain: Chain, queue_pair: &VerbsQueuePair) -> io::Result<()> {
        let post = queue_pair.reservation.queues.operations.post_send;
        // SAFETY: the queue pair exists, and the chain's requests name only spans and their own slots.
        self.post(chain, |first| unsafe { post(queue_pair.raw(), first.cast(), &mut null_mut()) })
    }

    #[inline]
    pub fn post_receives(&self, chain: Chain, queue_pair: &VerbsQueuePair) -> io::Result<()> {
        let post = queue_pair.reservation.queues.operations.post_recv;
        // SAFETY: as in `post_work`.
        self.post(chain, |first| unsafe { post(queue_pair.raw(), first.cast(), &mut null_mut()) })
    }

    #[inline]
    pub fn post_shared_receives(&self, chain: Chain, queues: &Queues) -> io::Result<()> {
        let (post, shared) = (queues.operations.post_srq_recv, queues.shared.raw());
        assert!(chain.is_empty() || !shared.is_null());
        // SAFETY: the shared queue exists, and the chain's requests name only spans.
        self.post(chain, |first| unsafe { post(shared, first.cast(), &mut null_mut()) })
    }

    #[inline]
    fn post(&self, chain: Chain, post: impl FnOnce(*mut Request) -> i32) -> io::Result<()> {
        chain.first.map_or(Ok(()), |first| check(post(self.request(first))))
    }

    /// Takes the next slot and links the chain to it. Panics if the batch is full.
    #[inline(always)]
    fn append(&mut self, chain: &mut Chain) -> *mut Slot {
        let (slot, number) = (self.slots[self.used].get(), SlotNumber::MIN.saturating_add(self.used as u32));
        self.used += 1;
        match chain.last.replace(number) {
            // SAFETY: the slots are ours, and no reference to either exists.
            Some(last) => unsafe { (*self.request(last)).receive.next = (&raw mut (*slot).request).cast() },
            None => chain.first = Some(number),
        }
        slot
    }

    #[inline(always)]
    fn request(&self, number: SlotNumber) -> *mut Request {
        // SAFETY: this only computes an address within the slot.
        unsafe { &raw mut (*self.slots[number.get() as usize - 1].get()).request }
    }
}

/// A completion's immediate data, in network order, or the key that it invalidated.
#[inline]
pub fn extra_word(completion: &ibv_wc) -> u32 {
    // SAFETY: both members of the union are plain 32-bit words.
    unsafe { completion.__bindgen_anon_1.imm_data }
}

#[inline]
fn element(local: Local) -> ibv_sge {
    // A length that saturates is beyond every device's limit, and fails the work.
    let length = u32::try_from(local.span.len()).unwrap_or(u32::MAX);
    ibv_sge { addr: local.span.address(), length, lkey: local.key }
}

/// The opcode, the local and the remote memory, and the immediate data or the key to invalidate.
#[inline(always)]
fn translate(operation: Operation<'_>) -> (ibv_wr_opcode, Payload<'_>, Remote, u32) {
    const NOWHERE: Remote = Remote { address: 0, key: 0 };
    match operation {
        Operation::Send { payload, extra } => match extra {
            Extra::None => (IBV_WR_SEND, payload, NOWHERE, 0),
            Extra::Immediate(word) => (IBV_WR_SEND_WITH_IMM, payload, NOWHERE, word.to_be()),
            Extra::Invalidate(key) => (IBV_WR_SEND_WITH_INV, payload, NOWHERE, key),
        },
        Operation::Write { payload, to, immediate: None } => (IBV_WR_RDMA_WRITE, payload, to, 0),
        Operation::Write { payload, to, immediate: Some(word) } => {
            (IBV_WR_RDMA_WRITE_WITH_IMM, payload, to, word.to_be())
        }
        Operation::Read { into, from } => (IBV_WR_RDMA_READ, Payload::Registered(into), from, 0),
    }
}
