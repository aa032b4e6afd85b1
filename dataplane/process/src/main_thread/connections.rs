//! A connection's arrival: admitted by control, placed on a core, and given commands.

use std::net::{SocketAddr, TcpStream};
use std::os::fd::{AsRawFd, OwnedFd};
use std::time::Duration;

use rocewell_block::BlockConnection;
use rocewell_block::admin::{Origin, Output};
use rocewell_block::rdma::ConnectRequest;
use rocewell_block::tcp::Tcp;
use rocewell_boundary::{
    CONNECTIONS_SPARE, Caller, ConnectionCounter, ConnectionId, ConnectionState, ConnectionView, Event,
    Identified, ListenerSpec, Protocol, Refusal, RefusalCode, Transport,
};
use rocewell_core::rdma::SetupError;
use rocewell_core::{CloseReason, ConnectionCommand, ConnectionIndex};
use rocewell_engine::Time;
use rocewell_fabric::{self as fabric, DisconnectReason, FabricError, Offer};
use rocewell_tls::{RecordLayer, Session};
use rocewell_wire::nvme::rdma::Reject;
use uuid::Uuid;
use zerocopy::IntoBytes;

use super::{BATCH, MainThread, Stage, logging};
use crate::cores::{GroupCommand, PollGroupId, Route};
use crate::endpoint::{Admission, AdmitError};
use crate::registry::{ConnectionKind, Entry, ManagerId, State};
use crate::retransmissions::WatchedSocket;
use crate::volumes::FlushReason;

/// How long an entry may stay off the cores. Hosts, and control's direct sessions, give up sooner.
const RESERVATION_TIMEOUT: Duration = Duration::from_secs(20);

impl MainThread {
    /// Returns whether there may be more.
    pub(super) fn poll_endpoints(&mut self) -> bool {
        let (now, mut events, mut refusals) = (self.now, Vec::new(), Vec::new());
        for (address, group, endpoint) in self.endpoints.iter_mut() {
            let polled = std::iter::from_fn(|| endpoint.manager().poll(now)).take(BATCH);
            events.extend(polled.map(|event| (address, group, event)));
            refusals.extend(std::iter::from_fn(|| endpoint.manager().poll_refusal()).map(|it| (address, it)));
        }
        refusals.into_iter().for_each(|(address, refusal)| self.pass_on_refusal(address, refusal));
        let is_busy = !events.is_empty();
        for (address, group, event) in events {
            match event {
                fabric::Event::Request { id, port, peer, offer } => {
                    let local = SocketAddr::new(address, port);
                    if let Err((reject, code, cause)) =
                        self.request_admission((group, id), local, peer, &offer)
                    {
                        self.refuse_request(code, cause, local, peer);
                        self.reject((group, id), reject);
                    }
                }
                fabric::Event::Ended { id, reason } => {
                    let Some(index) = self.registry.find_rdma((group, id)) else { continue };
                    match reason {
                        DisconnectReason::Disconnected => self.close(index, CloseReason::HostLeft),
                        _ => self.close(index, CloseReason::Unreachable),
                    }
                }
                fabric::Event::Lost { reason } => {
                    self.endpoints.lose(group, reason);
                    self.is_stale = true;
                }
                fabric::Event::Established { .. } | fabric::Event::Reply { .. } => {}
            }
        }
        is_busy
    }

    fn rdma_listener(&self, local: SocketAddr) -> Option<&ListenerSpec> {
        let listeners = self.desired.listeners.iter().filter(|listener| {
            let address = listener.address;
            let is_here = address.ip() == local.ip()
                || address.ip().is_unspecified() && address.is_ipv4() == local.is_ipv4();
            matches!(listener.transport, Transport::Rdma { .. }) && address.port() == local.port() && is_here
        });
        listeners.min_by_key(|listener| listener.address.ip().is_unspecified())
    }

    /// A request of the connection manager's names no host and no subsystem.
    pub(super) fn refuse_request(
        &mut self,
        code: RefusalCode,
        cause: String,
        local: SocketAddr,
        peer: SocketAddr,
    ) {
        let listener = self.rdma_listener(local).map_or("", |listener| &listener.name);
        self.refuse(Refusal::new(code, cause, Caller::UNNAMED_HOST, listener, peer));
    }

    fn request_admission(
        &mut self,
        id: ManagerId,
        local: SocketAddr,
        peer: SocketAddr,
        offer: &Offer,
    ) -> Result<(), (Reject, RefusalCode, String)> {
        let request = ConnectRequest::parse(offer).map_err(|reject| {
            (reject, RefusalCode::Malformed, format!("its connection request has an {reject}"))
        })?;
        let listener = self.rdma_listener(local).filter(|_| self.stage == Stage::Serving);
        let listener = listener.ok_or_else(|| {
            (Reject::NO_RESOURCES, RefusalCode::NotReady, "the listener is closing".to_owned())
        })?;
        let origin =
            Origin { listener: listener.name.clone(), local: local.ip(), request: Some(request), tls: None };
        let view = ConnectionView {
            queue: Some(request.queue_id),
            ..ConnectionView::new(Protocol::NvmeRdma, listener.name.clone(), peer)
        };
        self.make_room();
        let index =
            self.registry.reserve(view, origin, ConnectionKind::Managed(id), self.reservation_deadline());
        self.describe(index.map_err(|full| (Reject::NO_RESOURCES, RefusalCode::NoRoom, full.to_string()))?);
        Ok(())
    }

    /// Closing takes a while, so it is done before the last entry has gone.
    pub(super) fn make_room(&mut self) {
        self.registry.expire(self.now);
        while self.registry.is_short(self.registry.free_places(), CONNECTIONS_SPARE)
            && let Some(index) = self.registry.evict(false, |_, _| true)
        {
            self.close(index, CloseReason::Dropped);
        }
        // A gateway has fewer controller ids than connections.
        while self.registry.is_short(self.admin.free_controller_ids(), CONNECTIONS_SPARE)
            && let Some(index) = self.registry.evict(false, |index, _| self.admin.has_controller(index))
        {
            self.close(index, CloseReason::Dropped);
        }
    }

    /// A core's completion queue can be full before the registry is. Returns whether one is being evicted from it.
    fn make_room_on(&mut self, group: PollGroupId, cpu: usize) -> bool {
        self.registry.expire(self.now);
        let is_there = |_, entry: &Entry| {
            (entry.state(), entry.kind().group(), entry.view.core)
                == (ConnectionState::Live, Some(group), cpu)
        };
        self.registry.evict(true, is_there).map(|index| self.close(index, CloseReason::Dropped)).is_some()
    }

    pub(super) fn admit_those_awaiting_room(&mut self) {
        for index in self.registry.indexes_where(|entry| entry.awaits_room_on.is_some()) {
            let cpu = self.registry[index].awaits_room_on.take();
            self.admit(self.registry[index].view.id, cpu);
        }
    }

    pub(super) fn reservation_deadline(&self) -> Time {
        self.now + RESERVATION_TIMEOUT
    }

    pub(super) fn reject(&mut self, (group, id): ManagerId, reject: Reject) {
        self.endpoints.get(group).into_iter().for_each(|it| it.manager().reject(id, reject.as_bytes()));
    }

    /// Takes control's answer: the CPU for the connection, or `None` to refuse it.
    pub(super) fn admit(&mut self, connection: ConnectionId, cpu: Option<usize>) {
        let Some(index) = self.registry.find(connection) else { return };
        let entry = &self.registry[index];
        let (ConnectionState::Reserved, ConnectionKind::Managed((group, id))) = (entry.state(), entry.kind())
        else {
            return;
        };
        let transport = self.listener_spec(&entry.origin.listener).map(|listener| listener.transport);
        let may_invalidate = matches!(transport, Some(Transport::Rdma { send_with_invalidate: true, .. }));
        let (core, peer) = (cpu.and_then(|cpu| self.services.cores.index_of(cpu)), entry.view.peer.ip());
        let (Some(core), Some(request), Some(endpoint), Some(reserved)) =
            (core, entry.origin.request, self.endpoints.get(group), self.registry.reserved(index))
        else {
            // Control has recorded its own refusal.
            return match cpu {
                None => self.reject_connection(index, "it was refused".into()),
                Some(_) => {
                    self.refuse_connection(index, RefusalCode::NotReady, "the listener is closing".into())
                }
            };
        };
        let admission = Admission { id, peer, request, core, may_invalidate };
        match endpoint.admit(reserved, admission, &mut self.services.cores) {
            Ok(()) => {
                self.placed(index);
                self.describe(index);
            }
            Err(AdmitError::Setup(SetupError::Fabric(FabricError::Limit(_))))
                if cpu.is_some_and(|cpu| self.make_room_on(group, cpu)) =>
            {
                self.registry[index].awaits_room_on = cpu;
            }
            Err(
                error @ (AdmitError::Registry(_)
                | AdmitError::Setup(SetupError::Fabric(FabricError::Limit(_)))),
            ) => self.refuse_connection(index, RefusalCode::NoRoom, error.to_string()),
            Err(AdmitError::Setup(SetupError::Fabric(FabricError::Refused(cause)))) => {
                self.refuse_connection(index, super::refusals::code_of(&cause), cause.to_string())
            }
            Err(error) => self.refuse_connection(index, RefusalCode::RdmaFailed, error.to_string()),
        }
    }

    pub(super) fn adopt(
        &mut self,
        socket: OwnedFd,
        tls: Option<Session>,
        listener: String,
        cpu: usize,
    ) -> Option<ConnectionIndex> {
        let spec = self.listener_spec(&listener).filter(|_| self.stage == Stage::Serving)?;
        let (in_capsule, core) = (spec.in_capsule_size, self.services.cores.index_of(cpu)?);
        let socket = TcpStream::from(socket);
        let (local, peer) = (socket.local_addr().ok()?.ip(), socket.peer_addr().ok()?);
        socket.set_nodelay(true).ok()?;
        let (proven, cipher_suite) =
            tls.as_ref().map(|it| (it.peer.clone(), it.cipher_suite.clone())).unzip();
        let records = tls.map(RecordLayer::new).transpose();
        let refusal = |code, cause: String| Refusal::new(code, cause, Caller::UNNAMED_HOST, &listener, peer);
        let records =
            records.map_err(|error| self.refuse(refusal(RefusalCode::TlsFailed, error.to_string()))).ok()?;
        let view = ConnectionView {
            tls: cipher_suite,
            ..ConnectionView::new(Protocol::NvmeTcp, listener.clone(), peer)
        };
        let origin =
            Origin { listener: listener.clone(), local: local.to_canonical(), request: None, tls: proven };
        self.make_room();
        let index = self.registry.reserve(view, origin, ConnectionKind::Tcp, self.now);
        let index = index.map_err(|full| self.refuse(refusal(RefusalCode::NoRoom, full.to_string()))).ok()?;
        let watched = WatchedSocket::new(socket.as_raw_fd());
        let _near = self.services.cores.facts[core].node.prefer();
        match BlockConnection::<Tcp>::for_socket(index, socket.into(), in_capsule) {
            Ok(mut connection) => {
                connection.set_peer(peer.ip());
                records.into_iter().for_each(|records| connection.use_tls(records));
                self.registry[index].tcp = Some(watched);
                let route = Route { core, group: PollGroupId::TCP };
                self.registry.reserved(index)?.place(self.services.cores.attach(route, index, connection));
                self.placed(index);
                Some(index)
            }
            Err(error) => {
                self.refuse_connection(index, RefusalCode::NoRoom, error.to_string());
                None
            }
        }
    }

    /// For a connection that has just been sent to its core.
    pub(super) fn placed(&mut self, index: ConnectionIndex) {
        let Some(State::Placed(placed)) = self.registry.state(index) else { return };
        let route = placed.route();
        let entry = &mut self.registry[index];
        entry.view.core = self.services.cores.facts[route.core].cpu;
        let counters = entry.counters.insert(self.services.stats_region.unnamed_counters());
        counters.set(ConnectionCounter::Id, entry.view.id.0);
        entry.view.counters = counters.slot();
        let count = ConnectionCommand::Count(counters.io_stats());
        self.services.cores.command(route, index, GroupCommand::Any(count));
        if matches!(entry.view.protocol, Protocol::NvmeRdma | Protocol::NvmeTcp) {
            self.admin.handle_opened(index, entry.origin.clone());
        }
    }

    pub(super) fn accept(&mut self, index: ConnectionIndex) {
        let entry = &self.registry[index];
        let ConnectionKind::Managed((group, id)) = entry.kind() else { return };
        let Some(request) = entry.origin.request else { return };
        let manager = self.endpoints.get(group).map(|endpoint| endpoint.manager());
        if manager.is_none_or(|manager| manager.accept(id, request.accept().as_bytes()).is_err()) {
            self.close(index, CloseReason::Unreachable);
        }
    }

    pub(super) fn pass_on_admin_outputs(&mut self) {
        while let Some(output) = self.admin.poll_output() {
            match output {
                Output::Command(index, command) => self.command(index, GroupCommand::Queue(command)),
                Output::Close(index, reason) => self.close(index, reason),
                Output::Identified { subsystem, nsid, uuid, path } => {
                    let uuid = Uuid::from_bytes(uuid);
                    self.tell_control(&Event::Identified(Identified { subsystem, nsid, uuid, path }));
                }
                Output::Flush { ticket, volumes } => self.volumes.flush(FlushReason::Admin(ticket), &volumes),
                Output::SaveReservation { uuid, reservation } => {
                    self.save_reservation(Uuid::from_bytes(uuid), reservation)
                }
                Output::EnforceReservation { uuid, drains } => {
                    self.enforce_reservation(Uuid::from_bytes(uuid), drains)
                }
                Output::ReservationCleared { ticket, result } => self.reservation_cleared(ticket, result),
                Output::Refused { index, code, cause, names } => {
                    self.refuse_queue(index, code, &cause, names)
                }
                Output::Connected { index, queue_id, host, subsystem } => {
                    let view = &mut self.registry[index].view;
                    (view.queue, view.host, view.subsystem) = (Some(queue_id), Some(host), Some(subsystem));
                    view.is_refused = false;
                    logging::connected(view);
                    self.describe(index);
                    if self.stage != Stage::Serving {
                        self.drain(index);
                    }
                }
            }
        }
    }

    /// The entry may have just gone, with another queue of its session.
    pub(super) fn command(&mut self, index: ConnectionIndex, command: GroupCommand) {
        match (self.registry.state(index), command) {
            (Some(State::Placed(placed)), command) => {
                let route = placed.route();
                let command = self.with_rate_limits(index, command);
                self.services.cores.command(route, index, command)
            }
            (Some(State::Reserved(_)), GroupCommand::Any(ConnectionCommand::Close(reason))) => {
                self.explain_early_close(index, reason);
                self.reject_connection(index, reason.to_string())
            }
            (Some(State::Reserved(_)), _) => self.reject_connection(index, CloseReason::Stopping.to_string()),
            (Some(State::Poisoned(_)) | None, _) => {}
        }
    }

    pub(super) fn close(&mut self, index: ConnectionIndex, reason: CloseReason) {
        self.command(index, GroupCommand::Any(ConnectionCommand::Close(reason)));
    }

    pub(super) fn drain(&mut self, index: ConnectionIndex) {
        self.command(index, GroupCommand::Any(ConnectionCommand::Drain));
    }

    pub(super) fn drain_all(&mut self, chosen: impl Fn(&Entry) -> bool) {
        self.registry.indexes_where(chosen).into_iter().for_each(|index| self.drain(index));
    }
}
