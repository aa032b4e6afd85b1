//! NVMe on a queue pair (NVMe over RDMA specification).

use rocewell_core::rdma::{RdmaDevice, ReceiveQuota, SetupError};
use rocewell_core::{CloseReason, ConnectionIndex};
use rocewell_engine::Span;
use rocewell_fabric::{Completion, Extra, Fabric, Kind, Offer, Operation, Payload};
use rocewell_wire::nvme::Command;
use rocewell_wire::nvme::rdma::{Accept, Reject, Request};
use zerocopy::FromBytes;

use super::send_queue::Awaiting;
use super::{LinkPlan, OWN_RECEIVE, RdmaLink, remote};
use crate::io::{BlockConnection, QueueContext, Reply};
use crate::limits::{IO_QUEUES_MAX, QUEUE_ENTRIES_MAX, RDMA_IN_CAPSULE_MAX};
use crate::queue::Queue;

/// What a host's connection request asks for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ConnectRequest {
    pub queue_id: u16,
    pub entries: u16,
}

impl ConnectRequest {
    pub fn parse(offer: &Offer) -> Result<Self, Reject> {
        let (request, _) =
            Request::read_from_prefix(&offer.private_data).map_err(|_| Reject::INVALID_LENGTH)?;
        let (queue_id, send_size) = (request.queue_id.get(), request.host_send_size.get());
        if request.format.get() != 0 {
            Err(Reject::INVALID_FORMAT)
        } else if queue_id > IO_QUEUES_MAX {
            Err(Reject::INVALID_QUEUE_ID)
        // Some hosts send the entries here, and not one less.
        } else if !(1..=QUEUE_ENTRIES_MAX).contains(&send_size) {
            Err(Reject::INVALID_HOST_SEND_SIZE)
        } else if request.host_receive_size.get() == 0 {
            Err(Reject::INVALID_HOST_RECEIVE_SIZE)
        } else if offer.reads.responder == 0 {
            Err(Reject::INVALID_IRD)
        } else {
            Ok(Self { queue_id, entries: (send_size + 1).min(QUEUE_ENTRIES_MAX) })
        }
    }

    pub fn accept(self) -> Accept {
        Accept::new(self.entries)
    }
}

impl<F: Fabric> BlockConnection<RdmaDevice<F>> {
    /// A connection for worker `worker`. Bind its queue pair, then attach it.
    pub fn for_request(
        fabric: &F,
        index: ConnectionIndex,
        request: ConnectRequest,
        (worker, quota): (usize, &ReceiveQuota),
        may_invalidate: bool,
    ) -> Result<Box<Self>, SetupError> {
        let entries = u32::from(request.entries);
        let LinkPlan { shape, own_receives } = match request.queue_id {
            0 => LinkPlan::admin(fabric, worker, entries)?,
            _ => LinkPlan::io(fabric, worker, entries, quota)?,
        };
        let queue_pair = fabric.create_queue_pair(fabric.shared_domain(), shape)?;
        let link = RdmaLink { may_invalidate, ..RdmaLink::new(queue_pair, shape.send_depth, own_receives) };
        Ok(Box::new(Self { queue: Queue::new(index, RDMA_IN_CAPSULE_MAX)?, link }))
    }

    pub fn queue_pair(&mut self) -> &mut F::QueuePair {
        self.link.control.queue_pair.as_mut().expect("it has not been attached")
    }
}

impl<F: Fabric> QueueContext<'_, RdmaDevice<F>> {
    #[inline(always)]
    pub(super) fn take_capsule(
        &mut self,
        capsule: Span,
        (length, _): (u32, Extra),
        later: &[Completion],
    ) -> Result<(), CloseReason> {
        let data_length = (length as usize).checked_sub(Command::SIZE).ok_or(CloseReason::NotACapsule)?;
        if data_length > 0 {
            self.prefetch_writes(|context, ahead| {
                let &Completion { id, kind: Kind::Received { .. }, .. } = later.get(ahead)? else {
                    return None;
                };
                context
                    .link
                    .own_receives
                    .as_ref()
                    .unwrap_or(&context.transport.receives)
                    .get(id & !OWN_RECEIVE)
            });
        }
        self.receive(&capsule.read(0), capsule.slice(Command::SIZE, data_length))
    }
}

impl<F: Fabric> RdmaLink<F> {
    #[inline(always)]
    pub(super) fn reply_by_capsule(&mut self, reply: Reply<'_>, device: &mut RdmaDevice<F>) {
        let Reply { command, completion, data, held } = reply;
        let mut extra = Extra::None;
        if let Some((to, invalidate)) = remote(command) {
            if !data.is_empty() {
                let payload = Payload::Registered(device.local(data, &held));
                let write = Operation::Write { payload, to, immediate: None };
                self.control.post(&mut device.worker, write, false);
                self.control.then(Awaiting::Release(held));
                self.batch_bytes += data.len();
            }
            // After a failure the key may be anything, and a wrong one would cost the host its connection.
            if invalidate && self.may_invalidate && completion.status().is_success() {
                extra = Extra::Invalidate(to.key);
            }
        }
        self.responses.push((completion, extra));
    }
}

#[cfg(test)]
mod tests {
    use rocewell_fabric::ReadDepths;
    use zerocopy::IntoBytes;

    use super::*;

    fn offer(change: impl FnOnce(&mut Request), responder: u8) -> Offer {
        let (host_receive_size, host_send_size) = (32.into(), 31.into());
        let mut request = Request { host_receive_size, host_send_size, ..Request::default() };
        change(&mut request);
        Offer { private_data: request.as_bytes().to_vec(), reads: ReadDepths { initiator: 1, responder } }
    }

    #[test]
    fn a_read_depth_of_one_is_accepted_as_esxi_needs() {
        assert_eq!(ConnectRequest::parse(&offer(|_| (), 1)), Ok(ConnectRequest { queue_id: 0, entries: 32 }));
    }

    #[test]
    fn each_bad_request_gets_its_own_status() {
        let short = Offer { private_data: vec![0; 8], ..offer(|_| (), 1) };
        for (offer, reject) in [
            (short, Reject::INVALID_LENGTH),
            (offer(|request| request.format = 1.into(), 1), Reject::INVALID_FORMAT),
            (offer(|request| request.queue_id = 129.into(), 1), Reject::INVALID_QUEUE_ID),
            (offer(|request| request.host_send_size = 0.into(), 1), Reject::INVALID_HOST_SEND_SIZE),
            (offer(|request| request.host_send_size = u16::MAX.into(), 1), Reject::INVALID_HOST_SEND_SIZE),
            (offer(|request| request.host_receive_size = 0.into(), 1), Reject::INVALID_HOST_RECEIVE_SIZE),
            (offer(|_| (), 0), Reject::INVALID_IRD),
        ] {
            assert_eq!(ConnectRequest::parse(&offer), Err(reject));
        }
    }
}
