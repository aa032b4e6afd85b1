//! A reliable-connected queue pair, and its changes of state.
#![allow(unsafe_code)]

use std::io;
use std::ptr::null_mut;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use rocewell_engine::Mapping;
use rocewell_verbs_sys::*;
use rocewell_wire::blob::gid_of;
use rocewell_wire::roce::UDP_PORT;

use super::device::{VerbsDomain, VerbsRegion};
use super::ffi::{Owned, cannot, cannot_pin, check};
use super::queues::{Queues, Reservation};
use super::sizes::Sizes;
use super::wr_id::{WrId, WrKind};
use crate::rules::{NUMBER_MAX, agree_reads, check_endpoint};
use crate::{
    Access, DestroyError, Endpoint, FabricError, INLINE_MAX, Incarnation, Local, QueuePair, QueuePairError,
    QueuePairShape, ReadDepths, Receives, Region, Result, Tuning,
};

/// Send queue entries beyond the caller's: one drain marker and one error marker.
pub const MARKERS: u32 = 2;

/// Asks a peer that found no receive to try again in 0.64 ms. The kernel's default is 655 ms.
const RNR_TIMER: u8 = 12;
const HOP_LIMIT: u8 = 64;

/// Attributes, and the mask of those that count.
pub type Transition = (ibv_qp_attr, u32);

/// What the handler of asynchronous events finds in `qp_context`.
struct Identity {
    serial: u64,
    /// Whether the worker knows, or has been told, that the queue pair has stopped.
    stop_known: AtomicBool,
}

/// Registered room for small payloads, on a device that cannot send them inline.
struct Bounce {
    region: VerbsRegion,
    memory: Mapping,
}

pub struct VerbsQueuePair {
    raw: Owned<ibv_qp>,
    identity: Arc<Identity>,
    bounce: Option<Box<Bounce>>,
    pub(super) shape: QueuePairShape,
    pub(super) endpoint: Endpoint,
    /// Zero until it is connected.
    pub(super) reads_allowed: u8,
    /// Once it is connected.
    first_expected: Option<u32>,
    pub(super) reservation: Reservation,
    domain: VerbsDomain,
}

impl VerbsQueuePair {
    pub(super) fn new(
        domain: &VerbsDomain,
        queues: &Arc<Queues>,
        shape: QueuePairShape,
        try_inline: bool,
    ) -> Result<Self> {
        let device = domain.device();
        if shape.send_depth.max(shape.receives.own()) > queues.sizes.capacity.queue_depth {
            return Err(FabricError::Invalid(
                "the RDMA device has no queues that deep; ask for fewer requests at once",
            ));
        }
        let mut reservation = queues.reserve(shape)?;
        let identity = Arc::new(Identity { serial: reservation.serial, stop_known: AtomicBool::new(false) });
        let create = |inline| create(domain, queues, shape, &identity, inline);
        let (raw, bounce) = match try_inline.then(|| create(INLINE_MAX as u32)) {
            Some(Ok(raw)) => (raw, None),
            _ => (
                create(0)
                    .map_err(cannot_pin("create a queue pair", Sizes::queue_pair_bytes(shape) as usize))?,
                Some(Box::new(Bounce::new(domain, shape.send_depth)?)),
            ),
        };
        let endpoint = Endpoint {
            address: device.address,
            udp_port: UDP_PORT,
            // SAFETY: the queue pair exists.
            queue_pair_number: unsafe { (*raw.raw()).qp_num },
            first_psn: fastrand::u32(..=NUMBER_MAX),
            mtu: device.mtu()?,
            reads: device.reads_max(),
            is_soft: false,
        };
        reservation.record_number(endpoint.queue_pair_number);
        let domain = domain.clone();
        let queue_pair = Self {
            raw,
            identity,
            bounce,
            shape,
            endpoint,
            reads_allowed: 0,
            first_expected: None,
            reservation,
            domain,
        };
        let initial = ibv_qp_attr {
            qp_state: IBV_QPS_INIT,
            port_num: device.port,
            qp_access_flags: IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE,
            ..Default::default()
        };
        queue_pair
            .modify((initial, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS))
            .map_err(cannot("initialise a queue pair"))?;
        Ok(queue_pair)
    }

    #[inline]
    pub(super) fn raw(&self) -> *mut ibv_qp {
        self.raw.raw()
    }

    /// Completes the two transitions, which hold the path and the sequence numbers, and makes them.
    pub(super) fn make_ready(
        &mut self,
        (mut receive, receive_mask): Transition,
        (mut send, send_mask): Transition,
        reads: ReadDepths,
    ) -> Result<()> {
        if self.first_expected.is_some() {
            return Err(FabricError::Invalid("the queue pair is connected already"));
        }
        // Drivers round it up to a power of two, which could be more than the peer allows.
        let reads =
            ReadDepths { initiator: reads.initiator.checked_ilog2().map_or(0, |bits| 1 << bits), ..reads };
        let (tuning, path) = (self.domain.device().tuning, &mut receive.ah_attr);
        path.grh.traffic_class = tuning.traffic_class.unwrap_or(path.grh.traffic_class);
        path.sl = tuning.service_level.unwrap_or(path.sl);
        (receive.max_dest_rd_atomic, receive.min_rnr_timer) = (reads.responder, RNR_TIMER);
        self.modify((receive, receive_mask | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER))
            .map_err(cannot("set a queue pair's path to its peer"))?;
        (send.max_rd_atomic, send.timeout) = (reads.initiator, tuning.ack_timeout());
        (send.retry_cnt, send.rnr_retry) = (tuning.retry_count(), tuning.rnr_retry_count());
        let ours = IBV_QP_MAX_QP_RD_ATOMIC | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY;
        self.modify((send, send_mask | ours)).map_err(cannot("make a queue pair ready to send"))?;
        (self.first_expected, self.reads_allowed) = (Some(receive.rq_psn & NUMBER_MAX), reads.initiator);
        Ok(())
    }

    /// The settings of a connected queue pair, as the device reports them.
    pub fn tuning_in_effect(&self) -> io::Result<Tuning> {
        let (mut found, mut initial) = (ibv_qp_attr::default(), ibv_qp_init_attr::default());
        let mask = IBV_QP_AV | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC;
        // SAFETY: the queue pair exists, and keeps its completion queue.
        let entries = unsafe {
            check(self.domain.device().rdma.ibv_query_qp(self.raw(), &mut found, mask as i32, &mut initial))?;
            (*(*self.raw()).send_cq).cqe
        };
        Ok(Tuning {
            traffic_class: Some(found.ah_attr.grh.traffic_class),
            service_level: Some(found.ah_attr.sl),
            hop_limit: Some(found.ah_attr.grh.hop_limit),
            ack_timeout: Some(found.timeout),
            retry_count: Some(found.retry_cnt),
            rnr_retry_count: Some(found.rnr_retry),
            read_depth: Some(found.max_rd_atomic),
            completion_queue_depth: Some(entries as u32),
            ..Tuning::default()
        })
    }

    /// Puts the queue pair in the error state, which flushes its work. A system call.
    pub(super) fn stop(&self) -> io::Result<()> {
        self.identity.stop_known.store(true, Ordering::Relaxed);
        self.modify((ibv_qp_attr { qp_state: IBV_QPS_ERR, ..Default::default() }, IBV_QP_STATE))
    }

    /// Only after [`Self::stop`], and once.
    pub(super) fn post_drain_marker(&self) -> io::Result<()> {
        // SAFETY: the queue pair exists.
        unsafe { post_marker(self.raw(), WrId::new(WrKind::DrainMarker, self.reservation.serial, 0, 0)) }
    }

    #[inline]
    pub(super) fn sends_inline(&self) -> bool {
        self.bounce.is_none()
    }

    /// Copies the small payload of the work with this sequence number to registered memory, unless the
    /// device can send it inline.
    #[inline]
    pub(super) fn bounce(&self, sequence: u16, bytes: &[u8]) -> Option<Local> {
        let bounce = self.bounce.as_ref()?;
        let slot = usize::from(sequence) % Bounce::slots(self.shape.send_depth);
        let span = bounce.memory.span().slice(slot * INLINE_MAX, bytes.len());
        span.write(0, bytes);
        Some(Local { span, key: bounce.region.local_key() })
    }

    fn modify(&self, (mut attributes, mask): Transition) -> io::Result<()> {
        // SAFETY: the queue pair exists.
        check(unsafe { self.domain.device().rdma.ibv_modify_qp(self.raw(), &mut attributes, mask as i32) })
    }
}

impl QueuePair for VerbsQueuePair {
    fn endpoint(&self) -> Endpoint {
        self.endpoint
    }

    fn connect(&mut self, peer: &Endpoint) -> Result<()> {
        let ours = self.endpoint;
        check_endpoint(ours.address, peer)?;
        if peer.udp_port != UDP_PORT {
            return Err(FabricError::Invalid(
                "an RDMA device sends only to UDP port 4791, which the soft peer does not have; \
                 give that peer a source address of its own",
            ));
        }
        let device = self.domain.device();
        let grh = ibv_global_route {
            dgid: ibv_gid { raw: gid_of(peer.address) },
            sgid_index: device.gid_index,
            hop_limit: HOP_LIMIT,
            ..Default::default()
        };
        let receive = ibv_qp_attr {
            qp_state: IBV_QPS_RTR,
            path_mtu: ours.mtu.min(peer.mtu).ilog2() - 7,
            dest_qp_num: peer.queue_pair_number,
            rq_psn: peer.first_psn,
            ah_attr: ibv_ah_attr { grh, is_global: 1, port_num: device.port, ..Default::default() },
            ..Default::default()
        };
        let send = ibv_qp_attr { qp_state: IBV_QPS_RTS, sq_psn: ours.first_psn, ..Default::default() };
        self.make_ready(
            (receive, IBV_QP_STATE | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN | IBV_QP_AV),
            (send, IBV_QP_STATE | IBV_QP_SQ_PSN),
            agree_reads(ours.reads, peer.reads),
        )
    }

    fn incarnation(&self) -> Option<Incarnation> {
        Some(Incarnation { number: self.endpoint.queue_pair_number, psn: self.first_expected? })
    }

    fn destroy(mut self: Box<Self>) -> Result<(), DestroyError> {
        // SAFETY: if it succeeds, all that is left to happen to `self` is its drop.
        match unsafe { self.raw.destroy() } {
            Ok(()) => Ok(()),
            Err(error) => {
                Err(DestroyError { queue_pair: self, error: cannot("destroy a queue pair")(error) })
            }
        }
    }
}

impl Bounce {
    /// A power of two, so that slots stay in step when the sequence wraps.
    fn slots(send_depth: u32) -> usize {
        send_depth.next_power_of_two() as usize
    }

    fn new(domain: &VerbsDomain, send_depth: u32) -> Result<Self> {
        let memory = Mapping::anonymous(Self::slots(send_depth) * INLINE_MAX)
            .map_err(|error| cannot("map memory for small payloads")(io::Error::other(error)))?;
        Ok(Self { region: domain.register(memory.span(), Access::LOCAL)?, memory })
    }
}

fn create(
    domain: &VerbsDomain,
    queues: &Queues,
    shape: QueuePairShape,
    identity: &Arc<Identity>,
    max_inline_data: u32,
) -> io::Result<Owned<ibv_qp>> {
    let shared = shape.receives == Receives::Shared;
    let mut attributes = ibv_qp_init_attr {
        qp_context: Arc::as_ptr(identity).cast_mut().cast(),
        send_cq: queues.raw_completions(),
        recv_cq: queues.raw_completions(),
        srq: if shared { queues.shared.raw() } else { null_mut() },
        cap: ibv_qp_cap {
            max_send_wr: shape.send_depth + MARKERS,
            max_recv_wr: if shared { 0 } else { shape.receives.own().max(1) },
            max_send_sge: 1,
            max_recv_sge: u32::from(!shared),
            max_inline_data,
        },
        qp_type: IBV_QPT_RC,
        sq_sig_all: 0,
    };
    let rdma = domain.device().rdma;
    // SAFETY: the caller keeps the domain, the queues and the identity for as long as the queue pair.
    unsafe { Owned::new(rdma.ibv_create_qp(domain.raw(), &mut attributes), rdma.ibv_destroy_qp) }
}

/// Tells a stopped queue pair's worker why, through the completion queue, which also wakes it.
///
/// # Safety
/// `queue_pair` must belong to a [`VerbsQueuePair`], and exist throughout.
pub unsafe fn report_failure(queue_pair: *mut ibv_qp, failure: QueuePairError) {
    // SAFETY: the context of each of our queue pairs is its identity, which outlives it.
    unsafe {
        let identity = &*(*queue_pair).qp_context.cast::<Identity>();
        if !identity.stop_known.swap(true, Ordering::Relaxed) {
            // If this fails, the worker's next post fails too.
            let _ = post_marker(queue_pair, WrId::error_marker(identity.serial, failure));
        }
    }
}

/// # Safety
/// `queue_pair` must exist throughout.
unsafe fn post_marker(queue_pair: *mut ibv_qp, wr_id: WrId) -> io::Result<()> {
    let mut request = ibv_send_wr {
        wr_id: wr_id.0,
        opcode: IBV_WR_RDMA_WRITE,
        send_flags: IBV_SEND_SIGNALED,
        ..Default::default()
    };
    // SAFETY: the request names no memory, and any thread may post.
    unsafe {
        let post = (*(*queue_pair).context).ops.post_send.ok_or(io::ErrorKind::Unsupported)?;
        check(post(queue_pair, &mut request, &mut null_mut()))
    }
}
