//! The TCP transport (NVMe over TCP specification).
//!
//! All of a core's connections share one buffer to receive into and one to send from, so both stay in
//! the cache, and a connection owns memory only for what its host is slow to take.

mod batch;
mod poll;
mod receive;
mod sockets;
mod tls;

use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::time::Duration;

use rocewell_core::{CloseReason, ConnectionIndex, Resources, TeardownResources};
use rocewell_engine::{Mapping, MemoryError, Span, Time};
use rocewell_pdu::PduReader;
use rocewell_tls::RecordLayer;
use rocewell_volume::VolumeId;
use rocewell_wire::nvme::Command;
use rocewell_wire::nvme::tcp::{ADMIN_IN_CAPSULE_BYTES, Framing, Side, TermReq, Violation, flag};
use rustix::net::sockopt;
use zerocopy::IntoBytes;

use self::batch::{Backlog, Batch};
use self::receive::Incoming;
use self::sockets::{Readiness, Sockets};
use self::tls::TlsBuffers;
use crate::io::{BlockConnection, QueueContext, Reply, Transport};
use crate::limits::{SLOW_ADMIN_QUEUES_MAX, UNSENT_ADMIN_BYTES};
use crate::plan::SglType;
use crate::queue::{Queue, StallTimer};

const INPUT_BYTES: usize = 256 << 10;

pub struct TcpLink {
    index: ConnectionIndex,
    socket: OwnedFd,
    tls: Option<Box<RecordLayer>>,
    /// `None` until the host's ICReq.
    framing: Option<Framing>,
    /// Whether a read's last data PDU can stand for its response: only without flow control.
    may_omit_response: bool,
    in_capsule_max: u32,
    backlog: Backlog,
    /// Whether its socket has been given an admin queue's send buffer.
    is_narrowed: bool,
    /// Whether it is in [`Tcp::slow`].
    is_slow: bool,
    incoming: Incoming,
    reader: PduReader,
    stall_timer: StallTimer,
    /// Visits that found the socket active.
    peer_progress: u32,
}

impl BlockConnection<Tcp> {
    /// `in_capsule` is the listener's limit for I/O commands.
    pub fn for_socket(
        index: ConnectionIndex,
        socket: OwnedFd,
        in_capsule: u32,
    ) -> Result<Box<Self>, MemoryError> {
        let in_capsule_max = in_capsule.max(ADMIN_IN_CAPSULE_BYTES);
        let link = TcpLink {
            index,
            socket,
            tls: None,
            framing: None,
            may_omit_response: false,
            in_capsule_max,
            backlog: Backlog::new()?,
            is_narrowed: false,
            is_slow: false,
            incoming: Incoming::Unwanted,
            reader: PduReader::new(Side::Controller),
            stall_timer: StallTimer::default(),
            peer_progress: 0,
        };
        Ok(Box::new(Self { queue: Queue::new(index, in_capsule_max)?, link }))
    }

    /// For a socket on which a handshake has been made.
    pub fn use_tls(&mut self, records: RecordLayer) {
        self.link.tls = Some(Box::new(records));
    }
}

pub struct Tcp {
    sockets: Sockets,
    input: Span,
    batch: Batch,
    tls: TlsBuffers,
    /// The admin queues that have left much unread, oldest first.
    slow: VecDeque<ConnectionIndex>,
    _memory: Mapping,
}

impl Tcp {
    pub const MEMORY_BYTES: usize = INPUT_BYTES + Batch::STAGING_BYTES;

    /// `memory` has [`Self::MEMORY_BYTES`].
    pub fn new(memory: Mapping) -> io::Result<Self> {
        let mut free = memory.span();
        Ok(Self {
            sockets: Sockets::new()?,
            input: free.take(INPUT_BYTES),
            batch: Batch::new(free),
            tls: TlsBuffers::new().map_err(io::Error::other)?,
            slow: VecDeque::with_capacity(2 * SLOW_ADMIN_QUEUES_MAX),
            _memory: memory,
        })
    }

    fn end_slowness(&mut self, link: &mut TcpLink) {
        if std::mem::take(&mut link.is_slow) {
            self.slow.retain(|slow| *slow != link.index);
            link.backlog.wipe();
        }
    }

    /// Tells the host why, if the stream is between PDUs and the socket has room.
    fn terminate(&mut self, link: &mut TcpLink, violation: Violation) {
        if link.backlog.is_empty() {
            let quoted = link.reader.offending_header();
            self.input.write(0, &TermReq::new(Side::Controller, violation, quoted.len()));
            self.input.write(TermReq::SIZE, quoted);
            let request = self.input.first(TermReq::SIZE + quoted.len());
            let _ = link.send(&[request], request.len(), &self.tls);
        }
    }
}

impl TcpLink {
    #[inline]
    fn send(&mut self, parts: &[Span], bytes: usize, buffers: &TlsBuffers) -> Result<(), CloseReason> {
        debug_assert!(self.backlog.is_empty());
        match self.tls {
            None => Ok(self.backlog.send_or_keep(self.socket.as_fd(), parts, bytes)?),
            Some(_) => self.send_records(buffers, |records, write| records.seal(parts, write)),
        }
    }
}

impl QueueContext<'_, Tcp> {
    fn service(&mut self, readiness: Readiness) -> Result<bool, CloseReason> {
        self.link.may_omit_response = !self.queue.flow_control;
        let mut active = false;
        if readiness.writable && !self.link.backlog.is_empty() {
            active = self.link.backlog.send(self.link.socket.as_fd())?;
            if self.link.backlog.is_empty() {
                self.transport.end_slowness(self.link);
                self.transport.sockets.want_output(self.queue.index, self.link.socket.as_fd(), false)?;
            }
        }
        active |= readiness.readable
            && if self.link.tls.is_none() { self.read_socket()? } else { self.read_records()? };
        self.link.peer_progress = self.link.peer_progress.wrapping_add(active.into());
        Ok(active)
    }
}

impl Transport for Tcp {
    type Link = TcpLink;

    const SGL_TYPE: SglType = SglType::Transport;
    const CAN_SPILL: bool = true;

    fn attach(&mut self, _: u32, link: &mut TcpLink, _: Time) -> Result<(), CloseReason> {
        Ok(self.sockets.add(link.index, link.socket.as_fd())?)
    }

    #[inline]
    fn has_room(&self, link: &TcpLink) -> bool {
        link.backlog.is_empty() && !self.batch.is_full()
    }

    #[inline]
    fn can_send_from(&self, _: VolumeId) -> bool {
        true
    }

    #[inline(always)]
    fn reply(&mut self, link: &mut TcpLink, Reply { completion, data, held, .. }: Reply<'_>) {
        let framing = link.framing.expect("commands come after ICReq");
        if !data.is_empty() {
            let stands_for_response = link.may_omit_response && completion.result.get() == 0;
            let flags = if stands_for_response { flag::LAST | flag::SUCCESS } else { flag::LAST };
            let header = framing.c2h_data(completion.cid.get(), 0, data.len() as u32, flags);
            self.batch.push_header(header.as_bytes(), framing.digests);
            self.batch.push_data(&header.common, data, held, framing.digests);
            if stands_for_response {
                return;
            }
        }
        self.batch.push_header(framing.response(completion).as_bytes(), framing.digests);
    }

    fn fetch(&mut self, link: &mut TcpLink, slot: u32, command: &Command, into: Span) {
        let framing = link.framing.expect("commands come after ICReq");
        let r2t = framing.r2t(command.cid.get(), slot as u16, 0, into.len() as u32);
        self.batch.push_header(r2t.as_bytes(), framing.digests);
    }

    #[inline]
    fn flush(context: &mut QueueContext<'_, Self>) -> Result<(), CloseReason> {
        let QueueContext { queue, link, transport, resources, .. } = context;
        if transport.batch.is_empty() {
            return Ok(());
        }
        if queue.id == 0 && transport.batch.has_data() && !std::mem::replace(&mut link.is_narrowed, true) {
            // Or the kernel would hold for it what we refuse to.
            let _ = sockopt::set_socket_send_buffer_size(&link.socket, UNSENT_ADMIN_BYTES);
        }
        let release = |held| resources.release_from(&mut queue.account, held);
        transport.batch.send(|parts, bytes| link.send(parts, bytes, &transport.tls), release)?;
        if !link.backlog.is_empty() {
            if queue.id == 0 && link.backlog.len() > UNSENT_ADMIN_BYTES {
                link.is_slow = true;
                transport.slow.push_back(queue.index);
            }
            transport.sockets.want_output(queue.index, link.socket.as_fd(), true)?;
        }
        Ok(())
    }

    fn is_idle(link: &TcpLink) -> bool {
        link.backlog.is_empty()
    }

    fn sweep(link: &mut TcpLink, _: &Resources) -> Result<(), CloseReason> {
        link.stall_timer.sweep(link.backlog.progress(), || false)
    }

    fn peer_progress(&self, link: &TcpLink) -> u32 {
        link.peer_progress
    }

    fn redirect(&mut self, link: &mut TcpLink, slot: u32, data: Span, arrived: u32) {
        if let Incoming::Capsule { slot: own } | Incoming::Data { slot: own, .. } = link.incoming
            && own == slot
        {
            link.reader.redirect(data.after(arrived as usize));
        }
    }

    fn close(&mut self, link: &mut TcpLink, reason: CloseReason, _: Time) {
        match reason {
            CloseReason::Violation(violation) | CloseReason::Http(violation) => {
                self.terminate(link, violation)
            }
            CloseReason::QueueOverrun => self.terminate(link, Violation::SEQUENCE),
            // A graceful close would leave the kernel holding what the host does not read.
            CloseReason::Stalled | CloseReason::TooManySlow => {
                _ = sockopt::set_socket_linger(&link.socket, Some(Duration::ZERO))
            }
            _ => {}
        }
        link.end_tls(&self.tls);
        self.end_slowness(link);
        self.sockets.remove(link.index, link.socket.as_fd());
    }

    fn is_closed(_: &TcpLink) -> bool {
        true
    }

    fn take_resources(link: &mut TcpLink) -> TeardownResources {
        // With unread input, closing would reset the connection, and could overtake our last PDUs.
        let _ = rustix::net::shutdown(&link.socket, rustix::net::Shutdown::Write);
        TeardownResources::default()
    }
}
