//! One thread's socket: it sends a batch, and yields the packets that are steered to it.

use std::io::{ErrorKind, IoSlice};
use std::net::{Ipv6Addr, SocketAddr};
use std::ops::ControlFlow;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use rocewell_engine::MemoryError;
use rocewell_wire::blob::gid_of;
use rocewell_wire::roce::icrc::Flow;
use rocewell_wire::roce::{QPN_OFFSET, UDP_PORT};
use rustix::net::{SendFlags, sendmsg_addr, sendto};

use super::counters::{Counter, Counters};
use super::incoming::{Envelope, Incoming};
use super::send_batch::SendBatch;
use super::socket::{self, Arrival, ReceiveBatch, SLOTS};

/// The kernel may merge packets of several sockets and steer them together. One that is misdirected is sent on to our own
/// address behind this prefix: a vendor's opcode, the socket index where a QPN's would be, and the [`Envelope`].
const FORWARD_OPCODE: u8 = 0xff;
const FORWARD_MARK_OFFSET: usize = 1;
const FORWARD_ID_OFFSET: usize = 2;
const FORWARD_PORT_OFFSET: usize = 6;
const FORWARD_BYTES: usize = 24;
/// About how much one receive takes, so that it is still in the cache when it is used.
const RECEIVE_BYTES: usize = 256 * 1024;

pub struct PacketSocket {
    /// Closing one socket would renumber the group, so they all close together.
    group: Arc<[OwnedFd]>,
    socket_index: u8,
    /// By [`SourcePort::sender`](super::send_batch::SourcePort::sender).
    senders: Vec<OwnedFd>,
    local: SocketAddr,
    batch: ReceiveBatch,
    /// The batch's next datagram, and that one's next packet.
    next: (usize, usize),
    slots_wanted: usize,
    /// Whether the last receive left the socket empty.
    is_drained: bool,
    last_flow: (SocketAddr, Flow),
}

impl PacketSocket {
    pub fn new(
        group: Arc<[OwnedFd]>,
        socket_index: u8,
        senders: Vec<OwnedFd>,
        local: SocketAddr,
    ) -> Result<Self, MemoryError> {
        let last_flow = (local, Flow::between(local, local));
        Ok(Self {
            group,
            socket_index,
            senders,
            local,
            batch: ReceiveBatch::new()?,
            next: (0, 0),
            slots_wanted: SLOTS,
            is_drained: false,
            last_flow,
        })
    }

    pub fn descriptor(&self) -> BorrowedFd<'_> {
        self.group[usize::from(self.socket_index)].as_fd()
    }

    pub fn has_dynamic_port(&self) -> bool {
        self.local.port() != UDP_PORT
    }

    /// An empty datagram, which opens the way back through a stateful firewall.
    pub fn send_keep_alive(&self, peer: SocketAddr, counters: &Counters) {
        if sendto(self.descriptor(), &[], SendFlags::empty(), &peer).is_err() {
            counters.add(Counter::SendErrors, 1);
        }
    }

    /// Whether packets have left the socket and not yet been handled.
    pub fn has_backlog(&self) -> bool {
        self.next.0 < self.batch.arrivals().len()
    }

    /// Whether the last [`Self::receive`] has handled all that had come before it began.
    pub fn is_drained(&self) -> bool {
        self.is_drained && !self.has_backlog()
    }

    /// Empties the batch. What the kernel refuses is lost, as it could be further on.
    pub fn send(&self, batch: &mut SendBatch, counters: &Counters) {
        counters.add(Counter::PacketsSent, batch.packets() as u64);
        let (mut datagrams, mut senders, bytes) = batch.finish();
        counters.add(Counter::DatagramsSent, datagrams.len() as u64);
        let mut cannot_segment = false;
        while let Some(&sender) = senders.first() {
            let socket = sender.map_or(self.descriptor(), |index| self.senders[usize::from(index)].as_fd());
            let run = senders.iter().take_while(|other| **other == sender).count();
            let done = socket::send(socket, &datagrams[..run], bytes).unwrap_or_else(|error| {
                counters.add(Counter::SendErrors, 1);
                // Older kernels segment only for a device that computes checksums.
                cannot_segment |= error.raw_os_error() == Some(libc::EIO);
                1
            });
            (datagrams, senders) = (&datagrams[done.max(1)..], &senders[done.max(1)..]);
        }
        if cannot_segment {
            batch.stop_segmenting();
        }
        batch.clear();
    }

    /// Hands packets to `handle` until it breaks or they run out, with at most one system call.
    /// Returns how many it took, dropped ones included.
    #[inline]
    pub fn receive(
        &mut self,
        counters: &Counters,
        mut handle: impl FnMut(&mut Incoming<'_>) -> ControlFlow<()>,
    ) -> usize {
        self.is_drained = false;
        if !self.has_backlog() {
            self.refill(counters);
        }
        let (mut taken, mut flow_control) = (0, ControlFlow::Continue(()));
        while let Some(&arrival) =
            self.batch.arrivals().get(self.next.0).filter(|_| flow_control.is_continue())
        {
            let datagram = arrival.datagram;
            if datagram.length == 0 {
                // A keep-alive.
                self.next.0 += 1;
                continue;
            }
            if self.last_flow.0 != datagram.peer {
                self.last_flow = (datagram.peer, Flow::between(datagram.peer, self.local));
            }
            let (bytes, segment) =
                (&self.batch.bytes()[datagram.start..][..datagram.length], datagram.segment.max(1));
            loop {
                let rest = &bytes[self.next.1 * segment..];
                match self.admit(&arrival, &rest[..segment.min(rest.len())]) {
                    Ok(mut packet) => flow_control = handle(&mut packet),
                    Err(cause) => counters.add(cause, 1),
                }
                taken += 1;
                self.next =
                    if rest.len() <= segment { (self.next.0 + 1, 0) } else { (self.next.0, self.next.1 + 1) };
                if self.next.1 == 0 || flow_control.is_break() {
                    break;
                }
            }
        }
        counters.add(Counter::PacketsReceived, taken as u64);
        taken
    }

    fn refill(&mut self, counters: &Counters) {
        self.next = (0, 0);
        let drops = self.batch.drops();
        match self.batch.receive(self.group[usize::from(self.socket_index)].as_fd(), self.slots_wanted) {
            Ok(()) => {
                let count = self.batch.arrivals().len();
                counters.add(Counter::SocketFull, self.batch.drops().wrapping_sub(drops).into());
                counters.add(Counter::DatagramsReceived, count as u64);
                self.is_drained = count < self.slots_wanted;
                let bytes: usize = self.batch.arrivals().iter().map(|it| it.datagram.length).sum();
                self.slots_wanted = (RECEIVE_BYTES * count / bytes.max(1)).clamp(1, SLOTS);
            }
            // What ends a silence is likely to be alone, and looking for a second would delay it.
            Err(error) if error.kind() == ErrorKind::WouldBlock => {
                (self.slots_wanted, self.is_drained) = (1, true)
            }
            Err(_) => counters.add(Counter::ReceiveErrors, 1),
        }
    }

    #[inline(always)]
    fn admit<'a>(&self, arrival: &Arrival, bytes: &'a [u8]) -> Result<Incoming<'a>, Counter> {
        let Arrival { datagram, is_marked } = *arrival;
        let (bytes, envelope, flow) = if bytes.first() == Some(&FORWARD_OPCODE) && datagram.peer == self.local
        {
            let (bytes, envelope) = unwrap_forwarded(bytes).ok_or(Counter::Malformed)?;
            (bytes, envelope, None)
        } else {
            let ip_id = u16::from(self.next.1 as u8);
            (bytes, Envelope { source: datagram.peer, ip_id, is_marked }, Some(self.last_flow.1))
        };
        let mut packet = Incoming::parse(bytes, envelope, flow)?;
        let socket_index = super::socket_index(packet.header.qpn);
        if socket_index == self.socket_index {
            return Ok(packet);
        }
        packet.check(None)?;
        if usize::from(socket_index) >= self.group.len() {
            return Err(Counter::UnknownQueuePair);
        }
        Err(self.forward(socket_index, packet.envelope, bytes))
    }

    #[cold]
    fn forward(
        &self,
        socket_index: u8,
        Envelope { source, ip_id, is_marked }: Envelope,
        packet: &[u8],
    ) -> Counter {
        let mut prefix = [0; FORWARD_BYTES];
        (prefix[0], prefix[QPN_OFFSET]) = (FORWARD_OPCODE, socket_index);
        prefix[FORWARD_MARK_OFFSET] = is_marked.into();
        prefix[FORWARD_ID_OFFSET..][..2].copy_from_slice(&ip_id.to_be_bytes());
        prefix[FORWARD_BYTES - 16..].copy_from_slice(&gid_of(source.ip()));
        prefix[FORWARD_PORT_OFFSET..][..2].copy_from_slice(&source.port().to_be_bytes());
        let parts = [IoSlice::new(&prefix), IoSlice::new(packet)];
        let socket = self.descriptor();
        match sendmsg_addr(socket, &self.local, &parts, &mut Default::default(), SendFlags::empty()) {
            Ok(_) => Counter::Forwarded,
            Err(_) => Counter::SendErrors,
        }
    }
}

/// The ICRC was checked before the packet was forwarded.
#[cold]
fn unwrap_forwarded(wrapped: &[u8]) -> Option<(&[u8], Envelope)> {
    let (prefix, packet) = wrapped.split_at_checked(FORWARD_BYTES)?;
    let envelope = Envelope {
        source: SocketAddr::new(
            Ipv6Addr::from(*prefix.last_chunk::<16>()?).to_canonical(),
            u16::from_be_bytes(*prefix[FORWARD_PORT_OFFSET..].first_chunk()?),
        ),
        ip_id: u16::from_be_bytes(*prefix[FORWARD_ID_OFFSET..].first_chunk()?),
        is_marked: prefix[FORWARD_MARK_OFFSET] != 0,
    };
    Some((packet, envelope))
}
