//! Packets on their way out, laid end to end and grouped into datagrams for segmentation offload.
//!
//! A datagram is packets of one size for one socket, and at most one shorter packet at its end.
//! Payloads are copied late, in one pass that can prefetch those that follow whichever queue pair
//! they belong to, and each ICRC is computed in that same pass.

use std::net::{IpAddr, SocketAddr};

use rocewell_engine::{MemoryError, Span};
use rocewell_wire::roce::icrc::Flow;
use rocewell_wire::roce::{Header, ICRC_BYTES, PACKET_MAX, UDP_PORT};

use super::socket::{DATAGRAMS_MAX, Datagram, Scratch};

/// Four full datagrams of the largest packets, so that running out of room cuts none of them short.
const STAGING_BYTES: usize = 4 * 15 * PACKET_MAX;
const PACKETS_MAX: usize = 512;
/// The limits of one `UDP_SEGMENT` send on every kernel that has it.
pub const SEGMENTS_MAX: usize = 64;
const DATAGRAM_BYTES_MAX: usize = 65_000;
/// How far ahead of the copy the prefetch runs.
const PREFETCH_BYTES: usize = 8192;
/// A payload of whole sectors is checksummed as it is copied. Any other is quicker done with its headers.
const SECTOR_BYTES: usize = 512;

#[derive(Clone, Copy, Debug)]
pub struct SourcePort {
    pub number: u16,
    /// Which of its worker's sending sockets has it. `None` is the socket that also receives.
    pub sender: Option<u8>,
}

impl SourcePort {
    /// That of the socket that also receives.
    pub fn receiving(number: u16) -> Self {
        Self { number, sender: None }
    }
}

/// From one of our sockets to one of a peer's.
#[derive(Clone, Copy, Debug)]
pub struct Route {
    pub peer: SocketAddr,
    /// A soft peer steers a whole datagram by its first packet's socket index.
    pub socket_index: u8,
    pub sender: Option<u8>,
    flow: Flow,
}

impl Route {
    /// With the index of the interface, which a link-local peer needs.
    pub fn scoped(mut self, scope: u32) -> Self {
        if let SocketAddr::V6(peer) = &mut self.peer {
            peer.set_scope_id(scope);
        }
        self
    }

    /// A peer on the RoCE port may send from any. One on a dynamic port shares its address with others.
    #[inline]
    pub fn admits(&self, source: SocketAddr) -> bool {
        source.ip() == self.peer.ip() && (source.port() == self.peer.port() || self.peer.port() == UDP_PORT)
    }

    pub fn new(local: IpAddr, port: SourcePort, peer: SocketAddr, qpn: u32) -> Self {
        let flow = Flow::between(SocketAddr::new(local, port.number), peer);
        Self { peer, socket_index: super::socket_index(qpn), sender: port.sender, flow }
    }
}

#[derive(Clone, Copy)]
pub enum Source<'a> {
    Bytes(&'a [u8]),
    /// Read at the next [`SendBatch::seal`].
    Memory(Span),
}

/// A packet that still lacks its ICRC, and `payload` if that is not empty.
struct Unsealed {
    start: usize,
    end: usize,
    payload: Span,
    flow: Flow,
    /// The kernel numbers a datagram's segments from zero.
    id: u8,
}

pub struct SendBatch {
    staging: Scratch,
    used: usize,
    packets: usize,
    unsealed: Vec<Unsealed>,
    datagrams: Vec<Datagram>,
    /// Of each datagram.
    senders: Vec<Option<u8>>,
    /// The last datagram's socket index, its packets, and how many more it may take.
    socket_index: u8,
    segments: u8,
    segments_left: usize,
    segments_max: usize,
    may_join: bool,
}

impl SendBatch {
    pub fn new() -> Result<Self, MemoryError> {
        Ok(Self {
            staging: Scratch::new(STAGING_BYTES)?,
            used: 0,
            packets: 0,
            unsealed: Vec::with_capacity(PACKETS_MAX),
            datagrams: Vec::with_capacity(DATAGRAMS_MAX),
            senders: Vec::with_capacity(DATAGRAMS_MAX),
            socket_index: 0,
            segments: 0,
            segments_left: 0,
            segments_max: SEGMENTS_MAX,
            may_join: true,
        })
    }

    /// For a route that cannot segment: every later packet is a datagram of its own.
    pub fn stop_segmenting(&mut self) {
        self.segments_max = 1;
    }

    /// Whether the packets that are pushed from now on may join a datagram, or must each start one.
    #[inline]
    pub fn allow_joining(&mut self, may_join: bool) {
        self.may_join = may_join;
    }

    #[inline]
    pub fn packets(&self) -> usize {
        self.packets
    }

    #[inline]
    pub fn is_full(&self) -> bool {
        self.used + PACKET_MAX > STAGING_BYTES
            || self.packets == PACKETS_MAX
            || self.datagrams.len() == DATAGRAMS_MAX
    }

    /// Whether a packet of this length would join the last datagram, and so cost next to nothing.
    #[inline]
    pub fn joins(&self, route: &Route, length: usize) -> bool {
        self.segments_left != 0
            && self.may_join
            && self.socket_index == route.socket_index
            && self.senders.last() == Some(&route.sender)
            && self.datagrams.last().is_some_and(|last| {
                length <= last.segment
                    && last.length + length <= DATAGRAM_BYTES_MAX
                    && last.peer == route.peer
            })
    }

    /// Whether the last datagram has several packets. The kernel has a quicker way with one.
    #[inline]
    pub fn is_segmented(&self) -> bool {
        self.segments > 1
    }

    /// Lets nothing more join the last datagram, if that is one packet of data. Its queue is then shallow, and
    /// latency counts for more than the cost of another datagram.
    #[inline]
    pub fn keep_lone_data_alone(&mut self) {
        if !self.is_segmented() && self.datagrams.last().is_some_and(|last| last.length > SECTOR_BYTES) {
            self.segments_left = 0;
        }
    }

    /// The batch must not be full.
    #[inline(always)]
    pub fn push(&mut self, route: &Route, header: &Header, source: Source<'_>) {
        let payload_length = match source {
            Source::Bytes(bytes) => bytes.len(),
            Source::Memory(span) => span.len(),
        };
        let (start, length) = (self.used, header.opcode.packet_bytes(payload_length));
        let id = self.add_segment(route, length);
        let place = header.emit(&mut self.staging.bytes_mut()[start..start + length], payload_length);
        let payload = match source {
            Source::Bytes(bytes) => {
                place.copy_from_slice(bytes);
                Span::EMPTY
            }
            Source::Memory(span) => span,
        };
        self.unsealed.push(Unsealed { start, end: start + length, payload, flow: route.flow, id });
    }

    #[inline]
    fn add_segment(&mut self, route: &Route, length: usize) -> u8 {
        if !self.joins(route, length) {
            self.datagrams.push(Datagram { peer: route.peer, start: self.used, length: 0, segment: length });
            self.senders.push(route.sender);
            (self.socket_index, self.segments, self.segments_left) =
                (route.socket_index, 0, self.segments_max);
        }
        let last = self.datagrams.last_mut().expect("there is a datagram to join");
        last.length += length;
        self.segments_left = if length < last.segment { 0 } else { self.segments_left - 1 };
        self.used += length;
        self.packets += 1;
        self.segments += 1;
        self.segments - 1
    }

    /// Copies the payloads that are still outside, and computes the ICRCs.
    pub fn seal(&mut self) {
        self.unsealed.iter().filter(|packet| !packet.payload.is_empty()).for_each(|it| it.payload.prefetch());
        for (index, packet) in self.unsealed.iter().enumerate() {
            let length = packet.payload.len();
            if !packet.payload.is_empty() {
                let ahead = (PREFETCH_BYTES / length).min(8);
                let upcoming = self.unsealed.get(index + ahead).map_or(Span::EMPTY, |later| later.payload);
                let at = packet.end - ICRC_BYTES - length.next_multiple_of(4);
                if length.is_multiple_of(SECTOR_BYTES) {
                    let headers = &self.staging.bytes()[packet.start..at];
                    let begun = packet.flow.begin(headers, packet.end - packet.start, packet.id);
                    let icrc = self.staging.copy_in_checksumming(at, packet.payload, upcoming, begun);
                    self.staging.bytes_mut()[at + length..packet.end].copy_from_slice(&icrc.to_le_bytes());
                    continue;
                }
                self.staging.copy_in(at, packet.payload, upcoming);
            }
            packet.flow.seal(&mut self.staging.bytes_mut()[packet.start..packet.end], packet.id);
        }
        self.unsealed.clear();
    }

    /// The finished datagrams, their [senders](SourcePort::sender), and the bytes that they refer to.
    pub fn finish(&mut self) -> (&[Datagram], &[Option<u8>], &[u8]) {
        self.seal();
        (&self.datagrams, &self.senders, self.staging.bytes())
    }

    pub fn clear(&mut self) {
        self.datagrams.clear();
        self.senders.clear();
        (self.used, self.packets, self.segments_left) = (0, 0, 0);
    }
}
