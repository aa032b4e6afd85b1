//! The queue pair and the receives that a connection gets, within what the device allows.

use rocewell_core::rdma::{ReceivePool, ReceiveQuota, SetupError};
use rocewell_fabric::{Capacity, Fabric, QueuePairShape, Receives};

use super::WORK_PER_REPLY;

/// For a queue of so many commands. With fewer entries than it asks for, replies wait for room, and the host's NIC
/// for a receive.
pub fn queue_shape(capacity: Capacity, worker: usize, entries: u32, is_shared: bool) -> QueuePairShape {
    // A host may use a response before we learn that it has arrived, hence the room for half as much again.
    let send_depth = (entries * WORK_PER_REPLY * 3 / 2).min(capacity.queue_depth);
    let receives =
        if is_shared { Receives::Shared } else { Receives::Own(entries.min(capacity.queue_depth)) };
    QueuePairShape { worker, send_depth, receives }
}

/// What is settled for a connection before its queue pair is made.
pub struct LinkPlan<F: Fabric> {
    pub shape: QueuePairShape,
    pub(super) own_receives: Option<ReceivePool<F>>,
}

impl<F: Fabric> LinkPlan<F> {
    /// It has receives of its own, so that I/O never keeps a Keep Alive out.
    pub(super) fn admin(fabric: &F, worker: usize, entries: u32) -> Result<Self, SetupError> {
        Self::new(fabric, queue_shape(fabric.capacity(), worker, entries, false), None)
    }

    pub(super) fn io(
        fabric: &F,
        worker: usize,
        entries: u32,
        quota: &ReceiveQuota,
    ) -> Result<Self, SetupError> {
        let shape = queue_shape(fabric.capacity(), worker, entries, fabric.shares_receives(worker));
        Self::new(fabric, shape, Some(quota))
    }

    pub(super) fn new(
        fabric: &F,
        shape: QueuePairShape,
        quota: Option<&ReceiveQuota>,
    ) -> Result<Self, SetupError> {
        let count = shape.receives.own();
        Ok(Self {
            shape,
            own_receives: (count > 0).then(|| ReceivePool::own(fabric, count, quota)).transpose()?,
        })
    }
}
