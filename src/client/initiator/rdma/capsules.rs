//! NVMe on queue pairs that the connection manager connects (NVMe over RDMA specification).

use std::net::SocketAddr;

use rocewell_engine::{Span, Time};
use rocewell_fabric::{
    Access, ConnectionId, DisconnectReason, Event, Fabric, FabricError, Kind, Manager, Offer, ReadDepths,
    Region,
};
use rocewell_wire::cm::Reason;
use rocewell_wire::nvme::rdma::{Reject, Request};
use rocewell_wire::nvme::{Command, Completion, Sgl};
use zerocopy::{FromBytes, IntoBytes};

use super::{Channels, Protocol, REQUEST_BYTES, Rdma};
use crate::initiator::queues::Queue;
use crate::initiator::{Answer, Error, QueueSetup, Queues, Result};

/// The one queue that waits for the target's reply.
struct Connecting<F: Fabric> {
    id: ConnectionId,
    queue_pair: F::QueuePair,
    setup: QueueSetup,
}

pub(in crate::initiator) struct Capsules<F: Fabric> {
    /// By queue index.
    connections: Vec<ConnectionId>,
    connecting: Option<Connecting<F>>,
    admin_buffer: Span,
    admin_region: F::Region,
    manager: F::Manager,
    target: SocketAddr,
}

impl<F: Fabric> Capsules<F> {
    pub fn transport(
        channels: Channels<F>,
        manager: F::Manager,
        target: SocketAddr,
        admin_buffer: Span,
    ) -> Result<Rdma<F, Self>> {
        let admin_region = channels.fabric.register(&channels.domain, admin_buffer, Access::REMOTE)?;
        let capsules =
            Self { connections: Vec::new(), connecting: None, admin_buffer, admin_region, manager, target };
        Ok(Rdma::new(channels, capsules))
    }

    fn connect(&mut self, setup: QueueSetup, Channels { fabric, domain, .. }: &Channels<F>) -> Result<()> {
        let queue_pair = fabric.create_queue_pair(domain, Channels::<F>::shape(setup.entries))?;
        let request = Request {
            queue_id: setup.queue_id.into(),
            host_receive_size: setup.entries.into(),
            host_send_size: (setup.entries - 1).into(),
            controller_id: if setup.queue_id == 0 { 0 } else { setup.controller_id }.into(),
            ..Request::default()
        };
        // Only the target reads.
        let reads = ReadDepths { initiator: 0, ..fabric.reads_max() };
        let offer = Offer { private_data: request.as_bytes().to_vec(), reads };
        let id = self.manager.connect(self.target, &queue_pair, &offer)?;
        self.connecting = Some(Connecting { id, queue_pair, setup });
        Ok(())
    }

    fn establish(
        &mut self,
        connecting: Connecting<F>,
        channels: &mut Channels<F>,
        queue: &mut Queue,
    ) -> Result<()> {
        let Connecting { id, mut queue_pair, setup } = connecting;
        queue.is_open = true;
        self.connections.push(id);
        self.manager.bind(id, &mut queue_pair)?;
        channels.attach::<Self>((queue_pair, None), setup.entries, queue.in_capsule_max)?;
        Ok(self.manager.establish(id)?)
    }

    fn explain_ending(&self, id: ConnectionId, ending: DisconnectReason) -> Error {
        let target = self.target;
        if self.connecting.as_ref().is_none_or(|connecting| connecting.id != id) {
            return Error::Ended(ending);
        }
        match &ending {
            DisconnectReason::Rejected { reason, .. } if Reason(*reason) == Reason::INVALID_SERVICE => {
                Error::NoListener(target)
            }
            DisconnectReason::Rejected { reason, private_data }
                if Reason(*reason) == Reason::CONSUMER
                    && let Ok((reason, _)) = Reject::read_from_prefix(private_data)
                    && reason != Reject::default() =>
            {
                Error::Rejected { target, reason }
            }
            _ => Error::NotAccepted { target, reason: ending },
        }
    }
}

impl<F: Fabric> Protocol<F> for Capsules<F> {
    const RESPONSE_BYTES: usize = Completion::SIZE;

    #[inline]
    fn request(&self, command: &Command, data: Span, key: u32, is_inline: bool) -> [u8; REQUEST_BYTES] {
        let (mut command, length) = (*command, data.len() as u32);
        let keyed = |address, key| Sgl::Keyed { address, length, key, invalidate: false };
        command.set_sgl(match length {
            _ if is_inline => Sgl::InCapsule { offset: 0, length },
            0 => keyed(0, 0),
            _ if self.admin_buffer.contains(data) => keyed(data.address(), self.admin_region.remote_key()),
            _ => keyed(data.address(), key),
        });
        zerocopy::transmute!(command)
    }

    #[inline]
    fn response(&mut self, _: &mut Queues, _: u32, kind: Kind, buffer: Span) -> Result<(u16, Answer)> {
        if !matches!(kind, Kind::Received { length, .. } if length as usize == Completion::SIZE) {
            return Err(Error::Protocol("it sent something other than a response"));
        }
        let completion: Completion = buffer.read(0);
        Ok((completion.cid.get(), Answer::Nvme(completion)))
    }

    #[cold]
    fn watch(&mut self, channels: &mut Channels<F>, queues: &mut Queues, now: Time) -> Result<bool> {
        if let Some(setup) = queues.to_connect.take() {
            self.connect(setup, channels)?;
        }
        while let Some(event) = self.manager.poll(now) {
            match event {
                Event::Reply { id, .. } => {
                    if let Some(connecting) = self.connecting.take_if(|connecting| connecting.id == id) {
                        let queue = queues.get(connecting.setup.index);
                        self.establish(connecting, channels, queue)?;
                        queues.has_changed = true;
                    }
                }
                Event::Ended { id, reason } => {
                    let index = self.connections.iter().position(|connection| *connection == id);
                    if index.is_none_or(|index| queues.get(index as u32).is_open) {
                        return Err(self.explain_ending(id, reason));
                    }
                }
                Event::Lost { reason } => return Err(FabricError::Unavailable(reason).into()),
                Event::Request { id, .. } => self.manager.reject(id, &[]),
                Event::Established { .. } => {}
            }
        }
        Ok(self.connecting.is_some())
    }

    fn disconnect(&mut self) {
        let connecting = self.connecting.as_ref().map(|connecting| &connecting.id);
        // I/O queues before their admin queue.
        self.connections.iter().chain(connecting).rev().for_each(|id| self.manager.disconnect(*id));
    }

    fn is_disconnected(&mut self, now: Time) -> bool {
        while self.manager.poll(now).is_some() {}
        !self.manager.is_disconnecting(now)
    }
}
