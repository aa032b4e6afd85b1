//! The direct protocol on a core. Each message becomes a command for the layer that NVMe uses too, on a
//! namespace of the smallest blocks that there can be.

use std::net::IpAddr;

use rocewell_core::rdma::{RdmaDevice, ReceiveQuota, SetupError};
use rocewell_core::{CloseReason, ConnectionIndex, Held, Holder};
use rocewell_engine::{MemoryError, Slab, Span};
use rocewell_fabric::{
    Completion, Extra, Fabric, Kind, Local, Operation, Payload, QueuePairShape, Receives, Remote,
};
use rocewell_volume::VolumeId;
use rocewell_volume::reservation::Access;
use rocewell_wire::blob::MemoryBlob;
use rocewell_wire::direct::{BLOCK_UNIT_SHIFT, Cause, Code, Message, Role, feature, kind};
use rocewell_wire::nvme::opcode::nvm;
use rocewell_wire::nvme::{self, Command, Sgl, Status};

use super::send_queue::{Awaiting, SendQueue};
use super::{LinkPlan, RdmaLink, remote};
use crate::io::{BlockConnection, QueueContext, Reply};
use crate::limits::{RDMA_IN_CAPSULE_MAX, TRANSFER_MAX};
use crate::queue::Queue;
use crate::{Attachment, Namespace, Writes};

const NSID: u32 = 1;
/// An opcode that the command layer refuses, so that a bad message is counted and answered like any failure.
const REFUSED: u8 = 0xfc;

/// What a session has agreed for each of its cores.
#[derive(Clone, Copy, Debug)]
pub struct DirectParameters {
    /// The most requests outstanding.
    pub tasks: u16,
    pub memory: MemoryBlob,
    pub block_size: u32,
    pub features: u32,
    pub inline_max: u32,
}

impl DirectParameters {
    pub fn plan<F: Fabric>(
        &self,
        fabric: &F,
        role: Role,
        (worker, quota): (usize, &ReceiveQuota),
    ) -> Result<LinkPlan<F>, SetupError> {
        let tasks = u32::from(self.tasks);
        match role {
            // A request has one transfer, which ends before the request does.
            Role::Data => LinkPlan::new(
                fabric,
                QueuePairShape { worker, send_depth: tasks, receives: Receives::Own(0) },
                None,
            ),
            Role::Control => LinkPlan::io(fabric, worker, tasks + 2, quota),
        }
    }

    /// `carried` bytes came after the message.
    #[inline(always)]
    fn command(&self, message: &Message, carried: u32) -> Result<Command, Cause> {
        let (offset, length) = (message.storage_offset.get(), message.length.get());
        let opcode = match message.kind.get() {
            kind::READ => nvm::READ,
            kind::WRITE => nvm::WRITE,
            kind::FLUSH if carried == 0 => return Ok(Command::new(nvm::FLUSH, NSID)),
            kind::FLUSH => return Err(Cause::StrayData),
            _ => return Err(Cause::UnknownKind),
        };
        if length > TRANSFER_MAX {
            return Err(Cause::TooLong);
        }
        if length == 0 || !self.is_whole_blocks(offset, length.into()) {
            return Err(Cause::NotWholeBlocks);
        }
        let mut command = Command::io(opcode, NSID, offset >> BLOCK_UNIT_SHIFT, length >> BLOCK_UNIT_SHIFT);
        if carried == 0 {
            let (start, size) = (message.buffer_offset.get(), self.memory.length.get());
            if start > size || u64::from(length) > size - start {
                return Err(Cause::OutsideBuffer);
            }
            let address = self.memory.address.get() + start;
            let key =
                if self.features & feature::OWN_KEYS == 0 { self.memory.key } else { message.key }.get();
            command.set_sgl(Sgl::Keyed { address, length, key, invalidate: false });
        } else if opcode == nvm::WRITE && carried == length && length <= self.inline_max {
            command.set_sgl(Sgl::InCapsule { offset: 0, length });
        } else {
            return Err(Cause::StrayData);
        }
        Ok(command)
    }

    /// Where in the volume a SEND goes, if it is a bare write.
    #[inline(always)]
    fn bare_offset(&self, extra: Extra) -> Option<u64> {
        match extra {
            Extra::Immediate(block) if self.features & feature::BARE_WRITES != 0 => {
                Some(u64::from(block) * u64::from(self.block_size))
            }
            _ => None,
        }
    }

    #[inline(always)]
    fn is_whole_blocks(&self, offset: u64, length: u64) -> bool {
        match u64::from(self.block_size) {
            block if block.is_power_of_two() => (offset | length) & (block - 1) == 0,
            block => offset.is_multiple_of(block) && length.is_multiple_of(block),
        }
    }
}

impl Attachment {
    /// For a direct session on a volume of `size` bytes.
    pub fn direct(volume: VolumeId, size: u64, read_only: bool, access: Access) -> Self {
        let (block_shift, blocks) = (BLOCK_UNIT_SHIFT, size >> BLOCK_UNIT_SHIFT);
        let namespace = Namespace { volume, block_shift, writes: Writes::unless(read_only), blocks };
        Self { namespaces: [namespace.restricted(access)].into(), write_through: false }
    }
}

/// A read that its own data answers.
pub(super) struct MergedRead {
    from: Local,
    to: Remote,
    correlation: u32,
    pub held: Held,
}

/// What a direct connection has beside its control queue pair.
pub(super) struct Direct<F: Fabric> {
    parameters: DirectParameters,
    /// A longer WRITE with immediate data is packets of several sizes, which cannot be batched.
    mtu: usize,
    /// The requests that are not answered, by their commands' ids, each with any refusal of ours.
    requests: Slab<(Message, Option<Cause>)>,
    bare_writes: u32,
    /// Held back, because the last work of a batch is the one to signal.
    pub last_read: Option<MergedRead>,
    pub data: SendQueue<F>,
}

impl<F: Fabric> BlockConnection<RdmaDevice<F>> {
    /// One core of a direct session, from queue pairs of [`DirectParameters::plan`] that are connected to `peer` with this `mtu`.
    /// `plan` is the control queue pair's. It refuses every request until it is given an [`Attachment::direct`].
    pub fn direct(
        index: ConnectionIndex,
        queue_id: u16,
        parameters: DirectParameters,
        [data, control]: [F::QueuePair; 2],
        plan: LinkPlan<F>,
        (peer, mtu): (IpAddr, u32),
    ) -> Result<Box<Self>, MemoryError> {
        let mut queue = Queue::new(index, RDMA_IN_CAPSULE_MAX)?;
        queue.connect(crate::QueueParameters { queue_id, entries: parameters.tasks, flow_control: false });
        queue.set_authenticated();
        queue.account.holder =
            Holder::new(peer, (peer, parameters.memory.address.get(), parameters.memory.key.get()));
        let direct = Direct {
            parameters,
            mtu: mtu as usize,
            requests: Slab::new(parameters.tasks.into()),
            bare_writes: 0,
            last_read: None,
            data: SendQueue::new(data, 2 * u32::from(parameters.tasks)),
        };
        // One entry is for `Direct::last_read`.
        let link = RdmaLink::new(control, plan.shape.send_depth - 1, plan.own_receives);
        let link = RdmaLink { direct: Some(Box::new(direct)), ..link };
        Ok(Box::new(Self { queue, link }))
    }
}

impl<F: Fabric> Direct<F> {
    /// The reply to a command, whose request is now over.
    #[inline]
    pub fn answer(&mut self, completion: &nvme::Completion) -> Message {
        let (message, refusal) =
            self.requests.remove(completion.cid.get().into()).expect("it is outstanding");
        message.answered(refusal.or_else(|| cause_of(completion.status())))
    }

    #[inline]
    pub fn reply_length(&self, reply: &Message) -> usize {
        let is_short =
            self.parameters.features & feature::SHORT_RESULTS != 0 && reply.code == Code::SUCCESS.0;
        if is_short { Message::SHORT_SIZE } else { Message::SIZE }
    }

    #[inline(always)]
    pub fn post_last_read(&mut self, worker: &mut F::Worker, control: &mut SendQueue<F>, signalled: bool) {
        if let Some(MergedRead { from, to, correlation, held }) = self.last_read.take() {
            let (payload, immediate) = (Payload::Registered(from), Some(correlation));
            control.post(worker, Operation::Write { payload, to, immediate }, signalled);
            control.then(Awaiting::Release(held));
        }
    }
}

#[inline]
fn cause_of(status: Status) -> Option<Cause> {
    Some(match status.cause() {
        Status::SUCCESS => return None,
        Status::LBA_OUT_OF_RANGE => Cause::OutsideVolume,
        Status::INVALID_NAMESPACE | Status::ANA_INACCESSIBLE => Cause::NotStarted,
        Status::WRITE_PROTECTED => Cause::ReadOnly,
        Status::RESERVATION_CONFLICT => Cause::Reserved,
        Status::CAPACITY_EXCEEDED => Cause::NoSpace,
        _ => Cause::Backend,
    })
}

impl<F: Fabric> QueueContext<'_, RdmaDevice<F>> {
    #[inline(always)]
    pub(super) fn take_message(
        &mut self,
        received: Span,
        (length, extra): (u32, Extra),
        later: &[Completion],
    ) -> Result<(), CloseReason> {
        let direct = self.link.direct.as_mut().expect("the caller has looked");
        let (message, data) = match direct.parameters.bare_offset(extra) {
            Some(offset) => {
                let earlier = direct.bare_writes;
                direct.bare_writes = earlier.wrapping_add(1);
                (Message::bare_write(earlier, offset, length), received.first(length as usize))
            }
            None => {
                let carried = (length as usize).checked_sub(Message::SIZE).ok_or(CloseReason::NotAMessage)?;
                (received.read(0), received.slice(Message::SIZE, carried))
            }
        };
        let planned = direct.parameters.command(&message, data.len() as u32);
        let cid = direct.requests.insert((message, planned.err())).map_err(|_| CloseReason::QueueOverrun)?;
        let mut command = planned.unwrap_or_else(|_| Command::new(REFUSED, NSID));
        command.cid = (cid as u16).into();
        if !data.is_empty()
            && let [Completion { id, kind: Kind::Received { extra, .. }, .. }, ..] = later
            && let Some(next) = self.transport.receives.get(*id)
        {
            let stated = || next.read::<Message>(0).storage_offset.get();
            let offset = direct.parameters.bare_offset(*extra).unwrap_or_else(stated);
            self.prefetch(&Command::io(nvm::WRITE, NSID, offset >> BLOCK_UNIT_SHIFT, 1));
        }
        self.receive(&command, data)
    }
}

impl<F: Fabric> RdmaLink<F> {
    #[inline(always)]
    pub(super) fn reply_directly(&mut self, reply: Reply<'_>, device: &mut RdmaDevice<F>) {
        let Reply { command, completion, data, held } = reply;
        let Some((to, _)) = remote(command).filter(|_| !data.is_empty()) else {
            return self.responses.push((completion, Extra::None));
        };
        let (from, cid) = (device.local(data, &held), completion.cid.get());
        let write = Operation::Write { payload: Payload::Registered(from), to, immediate: None };
        let direct = self.direct.as_mut().expect("the caller has looked");
        self.batch_bytes += data.len();
        if direct.parameters.features & feature::MERGED_READS == 0 {
            direct.data.post(&mut device.worker, write, true);
            direct.data.then(Awaiting::Release(held));
            direct.data.then(Awaiting::Reply { cid });
            self.room -= 1;
        } else if data.len() <= direct.mtu {
            direct.post_last_read(&mut device.worker, &mut self.control, false);
            let correlation = direct.answer(&completion).correlation.get();
            direct.last_read = Some(MergedRead { from, to, correlation, held });
        } else {
            self.control.post(&mut device.worker, write, false);
            self.control.then(Awaiting::Release(held));
            self.responses.push((completion, Extra::None));
        }
    }
}
