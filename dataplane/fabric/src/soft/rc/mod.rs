//! Reliable connections as state machines: they take packets and the time, and fill a batch.

mod path;
mod receive_buffer;
mod requester;
mod responder;
mod segmentation;
mod transport;
mod work_request;

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use rocewell_wire::roce::Psn;

use super::regions::Domain;
use super::send_batch::Route;
use crate::{QueuePairShape, ReadDepths, Tuning};
use path::Path;
#[cfg(test)]
pub use requester::RETRY_TIMEOUT;
use requester::Requester;
use responder::Responder;
pub use transport::Transport;

const READ_PACKETS: u64 = 32;

/// What is fixed when a queue pair is connected.
#[derive(Clone, Copy, Debug)]
pub struct RcAttributes {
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
    /// Of our socket, in bytes.
    pub receive_buffer: usize,
}

impl RcAttributes {
    #[inline]
    fn packets(&self, length: u32) -> u32 {
        (length.saturating_sub(1) >> self.mtu.trailing_zeros()) + 1
    }

    /// The most response packets that one READ request asks for: a power of two. The first and last of
    /// several are longer than the rest, which would cut a soft peer's datagrams short.
    #[inline]
    fn read_packets(&self) -> u64 {
        match self.peer_is_soft {
            true if self.reads.initiator >= 32 => 1,
            true => READ_PACKETS,
            false => receive_buffer::packets_per_read(self.receive_buffer, self.mtu).min(READ_PACKETS),
        }
    }

    /// What each packet of a READ's response reserves in our socket. A soft peer's come in batches, for which
    /// the path's window is bound enough.
    #[inline]
    fn response_room(&self) -> u64 {
        if self.peer_is_soft { 0 } else { receive_buffer::packet_room(self.mtu) }
    }
}

/// Both halves of a queue pair, with all the memory that they will need.
pub struct RcState {
    pub qpn: u32,
    /// Set when the first packet arrives: to the connection manager, that is as good as RTU.
    pub has_received: Arc<AtomicBool>,
    attrs: Option<RcAttributes>,
    requester: Requester,
    responder: Responder,
}

impl RcState {
    pub fn new(qpn: u32, shape: &QueuePairShape) -> Self {
        let (requester, responder) = (Requester::new(shape.send_depth), Responder::new(shape.receives));
        Self { qpn, has_received: Arc::default(), attrs: None, requester, responder }
    }

    pub fn tune(&mut self, tuning: &Tuning) {
        self.requester.tune(tuning);
    }

    pub fn is_connected(&self) -> bool {
        self.attrs.is_some()
    }

    pub fn first_expected(&self) -> Option<Psn> {
        self.attrs.map(|attrs| attrs.receive_psn)
    }

    pub fn connect(&mut self, attrs: RcAttributes) {
        self.requester.connect(attrs.send_psn);
        self.responder.connect(attrs.receive_psn, attrs.reads.responder);
        self.attrs = Some(attrs);
    }
}
