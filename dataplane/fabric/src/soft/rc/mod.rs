//! Reliable connections as state machines: they take packets and the time, and fill an outbox.

mod path;
mod request;
mod requester;
mod responder;
mod transport;

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use rocewell_wire::roce::Psn;

use super::outbox::Route;
use super::regions::Domain;
use crate::{QueuePairShape, ReadDepths, Tuning};
use path::Path;
#[cfg(test)]
pub use requester::PATIENCE;
use requester::Requester;
use responder::Responder;
pub use transport::Transport;

/// What is fixed when a queue pair is connected.
#[derive(Clone, Copy, Debug)]
pub struct Link {
    pub route: Route,
    pub peer_qpn: u32,
    /// The first PSNs of our requests, and of the peer's.
    pub send_psn: Psn,
    pub receive_psn: Psn,
    /// Whether the peer is known to be this provider too. Either way the traffic is plain RoCE.
    pub peer_is_soft: bool,
    /// A power of two.
    pub mtu: u32,
    pub reads: ReadDepths,
    pub domain: Domain,
}

impl Link {
    #[inline]
    fn packets(&self, length: u32) -> u32 {
        (length.saturating_sub(1) >> self.mtu.trailing_zeros()) + 1
    }

    /// The most response packets that one READ request asks for: a power of two. The first and last of
    /// several are longer than the rest, which would cut a soft peer's datagrams short.
    #[inline]
    fn read_packets(&self) -> u64 {
        if self.peer_is_soft && self.reads.initiator >= 32 { 1 } else { 32 }
    }
}

/// Both halves of a queue pair, with all the memory that they will need.
pub struct Machine {
    pub qpn: u32,
    /// Set when the first packet arrives: to the connection manager, that is as good as RTU.
    pub heard: Arc<AtomicBool>,
    link: Option<Link>,
    requester: Requester,
    responder: Responder,
}

impl Machine {
    pub fn new(qpn: u32, shape: &QueuePairShape) -> Self {
        let (requester, responder) = (Requester::new(shape.send_depth), Responder::new(shape.receives));
        Self { qpn, heard: Arc::default(), link: None, requester, responder }
    }

    pub fn tune(&mut self, tuning: &Tuning) {
        self.requester.tune(tuning);
    }

    pub fn is_connected(&self) -> bool {
        self.link.is_some()
    }

    pub fn first_expected(&self) -> Option<Psn> {
        self.link.map(|link| link.receive_psn)
    }

    pub fn connect(&mut self, link: Link) {
        self.requester.connect(link.send_psn);
        self.responder.connect(link.receive_psn, link.reads.responder);
        self.link = Some(link);
    }
}
