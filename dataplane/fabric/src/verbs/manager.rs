//! Connections through the kernel's connection manager, and the device's events.

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use rocewell_engine::{Time, Wakeup};
use rocewell_verbs_sys::*;
use rocewell_wire::cm::REJECT_PRIVATE_BYTES;
use rustix::event::epoll;

use super::cm::{CmEvent, ConnectParameters, Id};
use super::device::{Device, DeviceEvent};
use super::ffi::cannot;
use super::queue_pair::VerbsQueuePair;
use crate::refusal::Refusals;
use crate::rules::{agree_reads, check_peer, check_reply, check_request};
use crate::{
    ConnectionId, DisconnectReason, Event, FabricError, Manager, Offer, ReadDepths, Receives, Refusal,
    RefusalCause, Result,
};

/// Requests are rejected while this many connections are being made or ended.
const UNSETTLED_MAX: usize = 4096;
const BACKLOG: usize = 1024;
/// How long making or ending a connection may take. The kernel alone would allow over a minute.
const SETTLE_TIMEOUT: Duration = Duration::from_secs(30);

enum Stage {
    /// Active: finding the path, and then waiting for the reply.
    Connecting {
        parameters: ConnectParameters,
        private_data: Vec<u8>,
    },
    /// A request or a reply has come, and `bind` is next. `reads` is what it will set.
    Offered {
        passive: bool,
        reads: ReadDepths,
    },
    Bound {
        passive: bool,
        parameters: ConnectParameters,
    },
    Accepted,
    Established,
    /// Gone for the caller. The id stays so that the kernel repeats a lost disconnect request.
    Disconnecting,
}

struct Connection {
    id: Id,
    stage: Stage,
    deadline: Time,
}

pub struct VerbsManager {
    connections: HashMap<ConnectionId, Connection>,
    /// One for each connection that is not established.
    deadlines: BTreeSet<(Time, ConnectionId)>,
    last_id: u64,
    /// Events that arose outside `poll`.
    pending: VecDeque<Event>,
    refusals: Refusals,
    listeners: HashMap<u16, Id>,
    /// Bound to the address, so that it is told of the device's removal even when nothing listens.
    bound_id: Id,
    device: Arc<Device>,
    epoll: OwnedFd,
    lost: bool,
}

impl VerbsManager {
    pub(super) fn new(device: Arc<Device>, bound_id: Id) -> Result<Self> {
        let watch = || -> io::Result<OwnedFd> {
            let epoll = epoll::create(epoll::CreateFlags::CLOEXEC)?;
            for source in [bound_id.channel.descriptor(), device.descriptor()] {
                epoll::add(&epoll, source, epoll::EventData::new_u64(0), epoll::EventFlags::IN)?;
            }
            Ok(epoll)
        };
        Ok(Self {
            epoll: watch().map_err(cannot("watch for RDMA events"))?,
            connections: HashMap::new(),
            deadlines: BTreeSet::new(),
            last_id: 0,
            pending: VecDeque::new(),
            refusals: Refusals::default(),
            listeners: HashMap::new(),
            bound_id,
            device,
            lost: false,
        })
    }

    fn create_id(&self) -> Result<Id> {
        let id = self.bound_id.channel.create_id()?;
        if let Some(class) = self.device.tuning.traffic_class {
            id.set_traffic_class(class).map_err(cannot("set the traffic class"))?;
        }
        Ok(id)
    }

    fn add(&mut self, id: Id, stage: Stage) -> ConnectionId {
        self.last_id += 1;
        self.insert(ConnectionId(self.last_id), id, stage);
        ConnectionId(self.last_id)
    }

    fn insert(&mut self, name: ConnectionId, mut id: Id, stage: Stage) {
        id.name(name);
        let mut deadline = Time::NEVER;
        if !matches!(stage, Stage::Established) {
            deadline = Time::now() + SETTLE_TIMEOUT;
            self.deadlines.insert((deadline, name));
        }
        self.connections.insert(name, Connection { id, stage, deadline });
    }

    fn remove(&mut self, name: ConnectionId) -> Option<Connection> {
        let connection = self.connections.remove(&name)?;
        self.deadlines.remove(&(connection.deadline, name));
        Some(connection)
    }

    fn live(&mut self, name: ConnectionId) -> Result<&mut Connection> {
        let connection = self.connections.get_mut(&name);
        connection
            .filter(|connection| !matches!(connection.stage, Stage::Disconnecting))
            .ok_or(FabricError::Ended)
    }

    fn settle(&mut self, name: ConnectionId) {
        if let Some(connection) = self.remove(name) {
            self.insert(name, connection.id, Stage::Established);
        }
    }

    fn end(&mut self, id: ConnectionId, reason: DisconnectReason) -> Option<Event> {
        let connection = self.remove(id)?;
        if reason == DisconnectReason::Disconnected {
            // The reply. If it fails, the peer's request times out.
            let _ = connection.id.disconnect();
        }
        (!matches!(connection.stage, Stage::Disconnecting)).then_some(Event::Ended { id, reason })
    }

    /// The kernel reports nothing of a request until it is accepted. A peer that has given up shows as
    /// EINVAL from the next step, and the caller still gets its `Ended`.
    fn step_failed(&mut self, id: ConnectionId, action: &'static str, error: io::Error) -> FabricError {
        if error.raw_os_error() != Some(libc::EINVAL) {
            return cannot(action)(error);
        }
        let event = self.end(id, DisconnectReason::Disconnected);
        self.pending.extend(event);
        FabricError::Ended
    }

    fn lose(&mut self, cause: impl std::fmt::Display) -> Event {
        self.lost = true;
        // A dead device's descriptors stay readable.
        for source in [self.bound_id.channel.descriptor(), self.device.descriptor()] {
            let _ = epoll::delete(&self.epoll, source);
        }
        Event::Lost { reason: format!("RDMA device {}: {cause}", self.device.name) }
    }

    fn handle_device_event(&mut self, event: DeviceEvent) -> Option<Event> {
        let device = &self.device;
        match event {
            DeviceEvent::Broken(cause) => return Some(self.lose(cause)),
            // Listeners outlive a pulled cable, and connections outlive a short one or fail by themselves.
            DeviceEvent::LinkDown => log::warn!("the link of RDMA device {} is down", device.name),
            DeviceEvent::LinkUp => log::info!("the link of RDMA device {} is up", device.name),
            DeviceEvent::AddressesChanged => {
                if !device.gid_indices().is_ok_and(|indices| indices.contains(&device.gid_index)) {
                    return Some(self.lose(format!("the GID of {} was removed", device.address)));
                }
            }
            DeviceEvent::Other => {}
        }
        None
    }

    fn handle_cm_event(&mut self, cm_event: CmEvent) -> Option<Event> {
        match (cm_event.kind, cm_event.request) {
            (RDMA_CM_EVENT_DEVICE_REMOVAL, _) => {
                if let Err(error) = self.bound_id.release_removed_device() {
                    log::warn!("cannot release RDMA device {}: {error}", self.device.name);
                }
                return Some(self.lose("it was removed"));
            }
            (RDMA_CM_EVENT_ADDR_CHANGE, _) => return Some(self.lose("its address moved to another port")),
            (_, Some(request)) => return self.handle_request(request, cm_event.offer),
            _ => {}
        }
        let id = cm_event.connection?;
        let connection = self.connections.get_mut(&id)?;
        let step = match (cm_event.kind, &connection.stage) {
            (RDMA_CM_EVENT_ADDR_RESOLVED, _) if connection.id.port() != self.bound_id.port() => {
                Err(io::Error::other("the route to the peer leaves by another RDMA port"))
            }
            (RDMA_CM_EVENT_ADDR_RESOLVED, _) => connection.id.resolve_route(),
            (RDMA_CM_EVENT_ROUTE_RESOLVED, Stage::Connecting { parameters, private_data }) => {
                connection.id.connect(*parameters, private_data)
            }
            (RDMA_CM_EVENT_CONNECT_RESPONSE, Stage::Connecting { parameters, .. }) => {
                let reads = agree_reads(parameters.reads, cm_event.offer.reads);
                connection.stage = Stage::Offered { passive: false, reads };
                return Some(Event::Reply { id, offer: cm_event.offer });
            }
            (RDMA_CM_EVENT_ESTABLISHED, Stage::Accepted) => {
                self.settle(id);
                return Some(Event::Established { id });
            }
            (RDMA_CM_EVENT_DISCONNECTED, _) => return self.end(id, DisconnectReason::Disconnected),
            (RDMA_CM_EVENT_REJECTED, _) => {
                let (reason, private_data) = (cm_event.status as u16, cm_event.offer.private_data);
                return self.end(id, DisconnectReason::Rejected { reason, private_data });
            }
            (RDMA_CM_EVENT_ADDR_ERROR | RDMA_CM_EVENT_ROUTE_ERROR | RDMA_CM_EVENT_UNREACHABLE, _) => {
                return self.end(id, DisconnectReason::Unreachable);
            }
            (RDMA_CM_EVENT_CONNECT_ERROR, _) => {
                Err(io::Error::from_raw_os_error(cm_event.status.saturating_abs()))
            }
            _ => Ok(()),
        };
        self.end(id, DisconnectReason::Failed(format!("cannot connect: {}", step.err()?)))
    }

    /// Returning `None` drops the request's id, which rejects it.
    fn handle_request(&mut self, request: Id, offer: Offer) -> Option<Event> {
        let (local, peer) = request.addresses()?;
        if self.deadlines.len() >= UNSETTLED_MAX {
            // One that has ended is kept only to repeat its DREQ. The caller sees to those that are half open.
            let has_ended = |id: &ConnectionId| matches!(self.connections[id].stage, Stage::Disconnecting);
            if let Some(oldest) = self.deadlines.iter().map(|(_, id)| *id).find(has_ended) {
                self.remove(oldest);
            }
        }
        let causes = [
            (request.port() != self.bound_id.port(), RefusalCause::OtherDevicePort),
            (self.deadlines.len() >= UNSETTLED_MAX, RefusalCause::HalfOpen { limit: UNSETTLED_MAX }),
        ];
        if let Some((_, cause)) = causes.into_iter().find(|(applies, _)| *applies) {
            self.refusals.push(Refusal { peer, port: Some(local.port()), cause });
            return None;
        }
        let reads = agree_reads(self.device.reads_max(), offer.reads);
        let id = self.add(request, Stage::Offered { passive: true, reads });
        Some(Event::Request { id, port: local.port(), peer, offer })
    }

    fn expire(&mut self, id: ConnectionId) -> Option<Event> {
        let reason = match self.connections.get(&id)?.stage {
            Stage::Offered { .. } | Stage::Bound { .. } => {
                DisconnectReason::Failed("it was not answered in time".into())
            }
            _ => DisconnectReason::Unreachable,
        };
        self.end(id, reason)
    }

    fn next_deadline(&self) -> Option<(Time, ConnectionId)> {
        self.deadlines.first().copied().filter(|_| !self.lost)
    }
}

fn parameters_of(queue_pair: &VerbsQueuePair, reads: ReadDepths) -> ConnectParameters {
    let shared_receives = queue_pair.shape.receives == Receives::Shared;
    ConnectParameters { queue_pair_number: queue_pair.endpoint.queue_pair_number, shared_receives, reads }
}

fn is_idle(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted)
}

impl Manager for VerbsManager {
    type QueuePair = VerbsQueuePair;

    fn listen(&mut self, port: u16) -> Result<()> {
        let id = self.create_id()?;
        id.bind(SocketAddr::new(self.device.address, port))
            .and_then(|()| id.listen(BACKLOG))
            .map_err(cannot("listen on the RDMA port"))?;
        self.listeners.insert(port, id);
        Ok(())
    }

    fn stop_listening(&mut self, port: u16) {
        self.listeners.remove(&port);
    }

    fn connect(
        &mut self,
        peer: SocketAddr,
        queue_pair: &VerbsQueuePair,
        offer: &Offer,
    ) -> Result<ConnectionId> {
        let reads = check_request(offer, self.device.reads_max())?;
        check_peer(self.device.address, peer.ip())?;
        let peer = SocketAddr::new(peer.ip().to_canonical(), peer.port());
        let id = self.create_id()?;
        id.resolve_address(self.device.address, peer).map_err(cannot("resolve the peer's address"))?;
        let private_data = offer.private_data.clone();
        Ok(self.add(id, Stage::Connecting { parameters: parameters_of(queue_pair, reads), private_data }))
    }

    fn bind(&mut self, id: ConnectionId, queue_pair: &mut VerbsQueuePair) -> Result<()> {
        let link_mtu = self.device.port_attributes()?.active_mtu;
        let connection = self.live(id)?;
        let Stage::Offered { passive, reads } = connection.stage else {
            return Err(FabricError::Invalid("only a new request or reply can be bound"));
        };
        let (receive, send) = match [IBV_QPS_RTR, IBV_QPS_RTS].map(|state| connection.id.transition(state)) {
            [Ok(receive), Ok(send)] => (receive, send),
            [Err(error), _] | [_, Err(error)] => {
                return Err(self.step_failed(id, "read the peer's path", error));
            }
        };
        if receive.0.path_mtu > link_mtu {
            let [asked, most] = [receive.0.path_mtu, link_mtu].map(|mtu| 128 << mtu.min(IBV_MTU_4096));
            return Err(FabricError::Refused(RefusalCause::MtuTooLarge { asked, most }));
        }
        queue_pair.make_ready(receive, send, reads)?;
        connection.stage = Stage::Bound { passive, parameters: parameters_of(queue_pair, reads) };
        Ok(())
    }

    fn accept(&mut self, id: ConnectionId, private_data: &[u8]) -> Result<()> {
        let connection = self.live(id)?;
        let Stage::Bound { passive: true, parameters } = connection.stage else {
            return Err(FabricError::Invalid("only a bound request can be accepted"));
        };
        check_reply(private_data)?;
        if let Err(error) = connection.id.accept(parameters, private_data) {
            return Err(self.step_failed(id, "accept the connection", error));
        }
        connection.stage = Stage::Accepted;
        Ok(())
    }

    fn establish(&mut self, id: ConnectionId) -> Result<()> {
        let connection = self.live(id)?;
        let Stage::Bound { passive: false, .. } = connection.stage else {
            return Err(FabricError::Invalid("only a bound reply can be established"));
        };
        connection.id.establish().map_err(|error| self.step_failed(id, "establish the connection", error))?;
        self.settle(id);
        Ok(())
    }

    fn reject(&mut self, id: ConnectionId, private_data: &[u8]) {
        if let Ok(connection) = self.live(id) {
            // If this fails, dropping the id rejects without the data.
            let _ = connection.id.reject(&private_data[..private_data.len().min(REJECT_PRIVATE_BYTES)]);
            self.remove(id);
        }
    }

    fn disconnect(&mut self, id: ConnectionId) {
        if self.live(id).is_ok()
            && let Some(connection) = self.remove(id)
            && matches!(connection.stage, Stage::Established)
            && connection.id.disconnect().is_ok()
            && self.deadlines.len() < UNSETTLED_MAX / 2
        {
            self.insert(id, connection.id, Stage::Disconnecting);
        }
    }

    fn poll(&mut self, now: Time) -> Option<Event> {
        if let Some(event) = self.pending.pop_front() {
            return Some(event);
        }
        while !self.lost {
            let event = match self.device.next_event() {
                Ok(event) => self.handle_device_event(event),
                Err(error) if !is_idle(&error) => Some(self.lose(error)),
                Err(_) => match self.bound_id.channel.next_event() {
                    Ok(cm_event) => self.handle_cm_event(cm_event),
                    Err(error) if !is_idle(&error) => Some(self.lose(error)),
                    Err(_) => self.expire(self.next_deadline().filter(|(due, _)| *due <= now)?.1),
                },
            };
            if event.is_some() {
                return event;
            }
        }
        None
    }

    fn poll_refusal(&mut self) -> Option<Refusal> {
        self.refusals.pop()
    }

    fn arm(&mut self, _: Time) -> Wakeup {
        if !self.pending.is_empty() {
            return Wakeup::Now;
        }
        Wakeup::At(self.next_deadline().map_or(Time::NEVER, |(due, _)| due))
    }

    fn descriptor(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }
}
