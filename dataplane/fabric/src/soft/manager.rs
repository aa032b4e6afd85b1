//! The main thread's share of the provider: connection management joined to the socket of queue pair 1.

use std::net::SocketAddr;
use std::ops::ControlFlow;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::Arc;

use rocewell_engine::{MemoryError, Time, Wakeup};
use rocewell_wire::cm::{reply_port, set_reply_port};
use rocewell_wire::roce::{Header, MANAGEMENT_KEY, MANAGEMENT_QPN, Opcode, Psn};

use super::cm::{Connections, LocalQueuePair};
use super::counters::{Counter, Counters};
use super::packet_socket::PacketSocket;
use super::queue_pair::Setup;
use super::send_batch::{Route, SendBatch, Source, SourcePort};
use super::{QueuePair, Soft};
use crate::{ConnectionId, DisconnectReason, Event, Offer, Options, QueuePair as _, Refusal, Result};

pub struct Manager {
    fabric: Soft,
    connections: Connections,
    socket: PacketSocket,
    batch: SendBatch,
    psn: Psn,
    counters: Counters,
}

impl Manager {
    pub(super) fn new(fabric: Soft, options: &Options, group: Arc<[OwnedFd]>) -> Result<Self, MemoryError> {
        let local = fabric.local();
        let mut manager = Self {
            fabric,
            connections: Connections::new(local.ip(), super::random(), options.surviving, Time::now()),
            socket: PacketSocket::new(group, 0, Vec::new(), local)?,
            batch: SendBatch::new()?,
            psn: Psn::default(),
            counters: options.counters::<Soft, _>(),
        };
        // A capture or a packet filter then sees each message by itself.
        manager.batch.stop_segmenting();
        manager.transmit();
        Ok(manager)
    }

    fn transmit(&mut self) {
        let local = self.fabric.local();
        while let Some((peer, mut mad)) = self.connections.poll_transmit() {
            if self.socket.has_dynamic_port() {
                set_reply_port(&mut mad, local.port());
            }
            if self.batch.is_full() {
                self.socket.send(&mut self.batch, &self.counters);
            }
            self.psn = self.psn + 1;
            let header =
                Header { word: MANAGEMENT_KEY, ..Header::new(Opcode::DATAGRAM, MANAGEMENT_QPN, self.psn) };
            let route = Route::new(local.ip(), SourcePort::receiving(local.port()), peer, MANAGEMENT_QPN);
            self.batch.push(&route, &header, Source::Bytes(&mad));
        }
        self.socket.send(&mut self.batch, &self.counters);
    }

    /// Runs one of the application's calls, and sends what comes of it.
    fn act<T>(&mut self, action: impl FnOnce(&mut Connections, Time) -> T) -> T {
        let result = action(&mut self.connections, Time::now());
        self.transmit();
        result
    }

    fn receive(&mut self, now: Time) {
        let mut mtu = None;
        self.socket.receive(&self.counters, |packet| {
            let Header { qpn, opcode, word, .. } = packet.header;
            let result = packet.check(None).and_then(|()| match (qpn, opcode, word) {
                (MANAGEMENT_QPN, Opcode::DATAGRAM, MANAGEMENT_KEY) => {
                    let mtu = *mtu.get_or_insert_with(|| self.fabric.mtu());
                    let mut peer = packet.envelope.source;
                    peer.set_port(reply_port(packet.payload, peer.port()));
                    self.connections.handle_datagram(now, peer, packet.payload, mtu)
                }
                (MANAGEMENT_QPN, ..) => Err(Counter::Unsupported),
                _ => Err(Counter::UnknownQueuePair),
            });
            result.unwrap_or_else(|cause| self.counters.add(cause, 1));
            ControlFlow::Continue(())
        });
    }
}

fn own(queue_pair: &QueuePair) -> LocalQueuePair {
    LocalQueuePair { endpoint: queue_pair.endpoint(), has_received: queue_pair.rc.has_received.clone() }
}

impl crate::Manager for Manager {
    type QueuePair = QueuePair;

    fn listen(&mut self, port: u16) -> Result<()> {
        self.connections.listen(port)
    }

    fn stop_listening(&mut self, port: u16) {
        self.connections.stop_listening(port);
    }

    fn connect(&mut self, peer: SocketAddr, queue_pair: &QueuePair, offer: &Offer) -> Result<ConnectionId> {
        let peer = SocketAddr::new(peer.ip().to_canonical(), peer.port());
        crate::rules::check_peer(self.fabric.0.address, peer.ip())?;
        self.act(|connections, now| connections.connect(now, peer, own(queue_pair), offer))
    }

    fn bind(&mut self, id: ConnectionId, queue_pair: &mut QueuePair) -> Result<()> {
        let peer = self.connections.bind(id, own(queue_pair))?;
        queue_pair.connect_to(&peer, Setup::ConnectionManager)
    }

    fn accept(&mut self, id: ConnectionId, private_data: &[u8]) -> Result<()> {
        self.act(|connections, now| connections.accept(now, id, private_data))
    }

    fn establish(&mut self, id: ConnectionId) -> Result<()> {
        self.act(|connections, _| connections.establish(id))
    }

    fn reject(&mut self, id: ConnectionId, private_data: &[u8]) {
        self.act(|connections, now| connections.end(now, id, private_data));
    }

    fn disconnect(&mut self, id: ConnectionId) {
        self.act(|connections, now| connections.end(now, id, &[]));
    }

    fn poll(&mut self, now: Time) -> Option<Event> {
        let mut event = self.connections.poll_event().or_else(|| {
            self.receive(now);
            self.connections.handle_timeouts(now);
            self.transmit();
            self.connections.poll_event()
        })?;
        if let Event::Ended { reason: reason @ DisconnectReason::Unreachable, .. } = &mut event
            && self.socket.has_dynamic_port()
        {
            *reason = DisconnectReason::Failed(format!(
                "the peer did not answer to {}; a target other than Rocewell's soft provider answers only to UDP port \
                 4791, so it needs a source address on which that is free",
                self.fabric.local()
            ));
        }
        Some(event)
    }

    fn poll_refusal(&mut self) -> Option<Refusal> {
        self.connections.poll_refusal()
    }

    fn is_disconnecting(&mut self, _now: Time) -> bool {
        self.connections.is_disconnecting()
    }

    fn arm(&mut self, _now: Time) -> Wakeup {
        self.connections.arm()
    }

    fn descriptor(&self) -> BorrowedFd<'_> {
        self.socket.descriptor()
    }
}

impl Drop for Manager {
    /// Tells each peer once. Surviving memory keeps the connections, so a successor tells them again.
    fn drop(&mut self) {
        self.act(Connections::end_all);
    }
}
