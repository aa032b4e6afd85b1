//! A connection's life: asked about, placed on a core, closed, destroyed.

use std::net::{SocketAddr, TcpStream};
use std::os::fd::{AsRawFd, OwnedFd};
use std::time::Duration;

use rocewell_block::target::admin::{Origin, Output};
use rocewell_block::target::rdma::Proposal;
use rocewell_block::target::tcp::Tcp;
use rocewell_block::target::{CloseReason, Connection, Key, Order, Remains};
use rocewell_boundary::{ConnectionCounter, ConnectionId, Event, Transport};
use rocewell_fabric::{self as fabric, Ending, Offer};
use rocewell_wire::nvme::rdma::Reject;
use zerocopy::IntoBytes;

use super::control::describe;
use super::{BATCH, Housekeeper, Stage, journal};
use crate::cores::{PortId, Route};
use crate::endpoint::Admission;
use crate::registry::{Entry, ManagerId, Phase};
use crate::retransmissions::WatchedSocket;

/// How long a request waits for control. Hosts give up sooner.
const ASK_TIMEOUT: Duration = Duration::from_secs(20);

impl Housekeeper {
    /// Returns whether there may be more.
    pub(super) fn hear_endpoints(&mut self) -> bool {
        let (now, mut events) = (self.now, Vec::new());
        for (address, port, endpoint) in self.endpoints.iter_mut() {
            events.extend(
                std::iter::from_fn(|| endpoint.poll(now)).take(BATCH).map(|event| (address, port, event)),
            );
        }
        let is_busy = !events.is_empty();
        for (address, port, event) in events {
            match event {
                fabric::Event::Request { id, port: service, peer, offer } => {
                    if let Err(reject) =
                        self.ask_about((port, id), SocketAddr::new(address, service), peer, &offer)
                    {
                        log::warn!(peer:%, reason:% = reject; "connection request rejected");
                        self.reject((port, id), reject);
                    }
                }
                fabric::Event::Ended { id, reason } => {
                    let reason = if reason == Ending::Disconnected {
                        CloseReason::HostLeft
                    } else {
                        CloseReason::Unreachable
                    };
                    self.registry.find_rdma((port, id)).into_iter().for_each(|key| self.close(key, reason));
                }
                fabric::Event::Lost { reason } => {
                    self.endpoints.lose(port, reason);
                    self.is_stale = true;
                }
                fabric::Event::Established { .. } | fabric::Event::Reply { .. } => {}
            }
        }
        is_busy
    }

    fn ask_about(
        &mut self,
        id: ManagerId,
        local: SocketAddr,
        peer: SocketAddr,
        offer: &Offer,
    ) -> Result<(), Reject> {
        let proposal = Proposal::parse(offer)?;
        let listeners = self.desired.listeners.iter().filter(|listener| {
            let address = listener.address;
            let is_here = address.ip() == local.ip()
                || address.ip().is_unspecified() && address.is_ipv4() == local.is_ipv4();
            listener.transport != Transport::Tcp && address.port() == local.port() && is_here
        });
        let listener = listeners.min_by_key(|listener| listener.address.ip().is_unspecified());
        let listener = listener.filter(|_| self.stage == Stage::Serving).ok_or(Reject::NO_RESOURCES)?;
        let origin = Origin { listener: listener.name.clone(), local: local.ip(), proposal: Some(proposal) };
        let key = self
            .registry
            .insert(origin, peer, Some(id), self.now + ASK_TIMEOUT)
            .ok_or(Reject::NO_RESOURCES)?;
        self.tell_control(&describe(&self.registry[key]));
        Ok(())
    }

    fn reject(&mut self, (port, id): ManagerId, reject: Reject) {
        self.endpoints.get(port).into_iter().for_each(|endpoint| endpoint.reject(id, reject.as_bytes()));
    }

    /// Takes control's answer: the CPU for the connection, or `None` to refuse it.
    pub(super) fn admit(&mut self, connection: ConnectionId, cpu: Option<usize>) {
        let Some(key) = self.registry.find(connection) else { return };
        let Entry { phase: Phase::Asked { .. }, rdma: Some((port, id)), origin, .. } = &self.registry[key]
        else {
            return;
        };
        let transport = self.listener_spec(&origin.listener).map(|listener| listener.transport);
        let may_invalidate = matches!(transport, Some(Transport::Rdma { send_with_invalidate: true, .. }));
        let core = cpu.and_then(|cpu| self.services.cores.index_of(cpu));
        let (Some(core), Some(proposal), Some(endpoint)) = (core, origin.proposal, self.endpoints.get(*port))
        else {
            return self.turn_away(key, "it was refused".into());
        };
        match endpoint
            .admit(Admission { id: *id, key, proposal, core, may_invalidate }, &mut self.services.cores)
        {
            Ok(route) => {
                self.place(key, route);
                self.tell_control(&describe(&self.registry[key]));
            }
            Err(error) => self.turn_away(key, error.to_string()),
        }
    }

    pub(super) fn adopt(&mut self, socket: OwnedFd, listener: String, cpu: usize) -> Option<Key> {
        let spec = self.listener_spec(&listener).filter(|_| self.stage == Stage::Serving)?;
        let (in_capsule, core) = (spec.in_capsule_size, self.services.cores.index_of(cpu)?);
        let socket = TcpStream::from(socket);
        let (local, peer) = (socket.local_addr().ok()?.ip(), socket.peer_addr().ok()?);
        socket.set_nodelay(true).ok()?;
        let key = self.registry.insert(
            Origin { listener, local: local.to_canonical(), proposal: None },
            peer,
            None,
            self.now,
        )?;
        self.registry[key].tcp = Some(WatchedSocket::new(socket.as_raw_fd()));
        match Connection::<Tcp>::for_socket(key, socket.into(), in_capsule) {
            Ok(connection) => {
                let route = self.services.cores.attach(core, PortId::TCP, key, connection);
                self.place(key, route);
                Some(key)
            }
            Err(error) => {
                self.registry.remove(key);
                self.announce(format!("a connection was refused: {error}"));
                None
            }
        }
    }

    fn place(&mut self, key: Key, route: Route) {
        let entry = &mut self.registry[key];
        (entry.phase, entry.view.core) = (Phase::Placed(route), self.services.cores.facts[route.core].cpu);
        let counters = entry.counters.insert(self.services.board.unnamed_counters());
        counters.set(ConnectionCounter::Id, entry.view.id.0);
        entry.view.counters = counters.slot();
        self.services.cores.order(route, key, Order::Count(counters.meter()));
        self.admin.handle_opened(key, entry.origin.clone());
    }

    pub(super) fn accept(&mut self, key: Key) {
        let entry = &self.registry[key];
        if let (Some((port, id)), Some(proposal)) = (entry.rdma, entry.origin.proposal)
            && self
                .endpoints
                .get(port)
                .is_none_or(|endpoint| endpoint.accept(id, proposal.accept().as_bytes()).is_err())
        {
            self.close(key, CloseReason::Unreachable);
        }
    }

    pub(super) fn pass_on_admin_outputs(&mut self) {
        while let Some(output) = self.admin.poll_output() {
            match output {
                Output::Order(key, order) => self.order(key, order),
                Output::Connected { key, queue_id, host, subsystem } => {
                    let view = &mut self.registry[key].view;
                    (view.queue, view.host, view.subsystem) = (Some(queue_id), Some(host), Some(subsystem));
                    journal::connected(view);
                    self.tell_control(&describe(&self.registry[key]));
                    if self.stage != Stage::Serving {
                        self.order(key, Order::Drain);
                    }
                }
            }
        }
    }

    fn order(&mut self, key: Key, order: Order) {
        match (self.registry[key].phase, order) {
            (Phase::Placed(route), order) => self.services.cores.order(route, key, order),
            (Phase::Asked { .. }, Order::Close(reason)) => self.turn_away(key, reason.to_string()),
            (Phase::Asked { .. }, _) => self.turn_away(key, CloseReason::Stopping.to_string()),
        }
    }

    pub(super) fn close(&mut self, key: Key, reason: CloseReason) {
        self.order(key, Order::Close(reason));
    }

    pub(super) fn drain(&mut self, chosen: impl Fn(&Entry) -> bool) {
        self.registry.keys_where(chosen).into_iter().for_each(|key| self.order(key, Order::Drain));
    }

    pub(super) fn expire_requests(&mut self) {
        for key in self
            .registry
            .keys_where(|entry| matches!(entry.phase, Phase::Asked { until } if self.now >= until))
        {
            self.turn_away(key, "control did not answer in time".into());
        }
    }

    /// Ends a request that never reached a core.
    fn turn_away(&mut self, key: Key, reason: String) {
        let entry = self.registry.remove(key);
        log::warn!(listener = entry.view.listener, peer:% = entry.view.peer, reason; "connection refused");
        entry.rdma.into_iter().for_each(|id| self.reject(id, Reject::NO_RESOURCES));
        self.tell_control(&Event::Closed { connection: entry.view.id, reason });
    }

    /// Tells the peer, and gives the memory back to its core.
    pub(super) fn destroy(&mut self, key: Key, remains: Box<dyn Remains>) {
        self.disconnect(key);
        if let Some(mut socket) = self.registry[key].tcp.take() {
            socket.count_in(&self.tcp_counters);
        }
        let held = remains.destroy();
        if let Phase::Placed(route) = self.registry[key].phase {
            self.services
                .cores
                .send(route.core, |core| held.into_iter().for_each(|held| core.resources().release(held)));
        }
    }

    pub(super) fn closed(&mut self, key: Key, reason: CloseReason, remains: Box<dyn Remains>) {
        self.destroy(key, remains);
        let entry = self.registry.remove(key);
        journal::closed(&entry.view, reason);
        self.admin.handle_closed(key);
        // Its endpoint may have been waiting for this to close.
        self.is_stale |= reason == CloseReason::ListenerGone;
        self.tell_control(&Event::Closed { connection: entry.view.id, reason: reason.to_string() });
    }

    fn disconnect(&mut self, key: Key) {
        if let Some((port, id)) = self.registry[key].rdma {
            self.endpoints.get(port).into_iter().for_each(|endpoint| endpoint.disconnect(id));
        }
    }

    pub(super) fn disconnect_all(&mut self) {
        self.registry.keys_where(|_| true).into_iter().for_each(|key| self.disconnect(key));
    }
}
