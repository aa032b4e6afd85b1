//! One piece of posted work, and the packets that it becomes.

use rocewell_engine::Span;
use rocewell_wire::roce::{Header, Opcode, Psn};

use super::path::Cost;
use super::{Path, RcAttributes};
use crate::soft::send_batch::Source;
use crate::{Extra, INLINE_MAX, Operation, Payload, Remote, Work};

/// What a packet costs in the window beside its payload: its share of the kernel's bookkeeping.
const PACKET_COST: u32 = 128;
const BULK_COST: u32 = 512 + PACKET_COST;
const MESSAGE_BYTES_MAX: usize = 1 << 31;
/// A request for each packet costs a soft peer a tenth of its time, so a READ this long asks for many at once. With so
/// many, the short datagram that each response's first and last packets make hardly counts.
const LONG_READ_BYTES: u32 = 1 << 20;
const LONG_READ_PACKETS: u64 = 128;
/// What each such request takes of the READ depth, so that two are under way.
const LONG_READ_PLACES: u32 = 64;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Verb {
    Send(Extra),
    Write(Option<u32>),
    Read,
}

enum Data {
    Memory(Span),
    Inline([u8; INLINE_MAX]),
}

pub struct WorkRequest {
    pub id: u32,
    pub signalled: bool,
    /// Its sequence numbers. They never wrap; a PSN is their low 24 bits.
    pub first: u64,
    pub end: u64,
    /// The mean cost of its packets, or of a READ's responses.
    packet_cost: u32,
    verb: Verb,
    is_long_read: bool,
    length: u32,
    remote: Remote,
    data: Data,
}

impl WorkRequest {
    #[inline(always)]
    pub fn new(work: &Work<'_>, first: u64, attrs: &RcAttributes, path: &Path) -> Self {
        let (verb, payload, remote) = match work.operation {
            Operation::Send { payload, extra } => (Verb::Send(extra), payload, Remote { address: 0, key: 0 }),
            Operation::Write { payload, to, immediate } => (Verb::Write(immediate), payload, to),
            Operation::Read { into, from } => (Verb::Read, Payload::Registered(into), from),
        };
        let (data, length) = match payload {
            Payload::Registered(local) => (Data::Memory(local.span), local.span.len()),
            Payload::Inline(bytes) => {
                let mut copy = [0; INLINE_MAX];
                copy[..bytes.len()].copy_from_slice(bytes);
                (Data::Inline(copy), bytes.len())
            }
        };
        assert!(length <= MESSAGE_BYTES_MAX, "a message is at most 2 GiB");
        let length = length as u32;
        let packets = attrs.packets(length);
        let packet_cost = PACKET_COST + if packets == 1 { length } else { length / packets };
        let end = first + u64::from(packets);
        let is_long_read = length >= LONG_READ_BYTES
            && verb == Verb::Read
            && attrs.peer_is_soft
            && u32::from(attrs.reads.initiator) >= 2 * LONG_READ_PLACES
            && path.is_wide();
        Self {
            id: work.id,
            signalled: work.signalled,
            first,
            end,
            packet_cost,
            verb,
            is_long_read,
            length,
            remote,
            data,
        }
    }

    /// After a loss, so that the window paces the responses again. None of its requests may be under way.
    pub fn shorten_requests(&mut self) {
        self.is_long_read = false;
    }

    pub fn relocate(&mut self, copy: Span) {
        if let Data::Memory(span) = &mut self.data {
            *span = copy.first(span.len());
        }
    }

    #[inline]
    pub fn is_read(&self) -> bool {
        self.verb == Verb::Read
    }

    /// What each of its request packets takes of the READ depth.
    #[inline]
    pub fn read_places(&self) -> u32 {
        if self.is_long_read { LONG_READ_PLACES } else { self.is_read().into() }
    }

    #[inline]
    pub fn is_bulk(&self) -> bool {
        self.packet_cost >= BULK_COST
    }

    #[inline]
    pub fn cost(&self, packets: u64, attrs: &RcAttributes) -> Cost {
        let room = if self.is_read() { attrs.response_room() } else { 0 };
        Cost { window: packets * u64::from(self.packet_cost), room: packets * room }
    }

    /// The sequence number after those that the packet at `sequence` uses. A long READ is asked for in
    /// pieces, so that the window bounds its responses. Their bounds are fixed, because a responder
    /// repeats only what lies within one earlier request.
    #[inline]
    pub fn packet_end(&self, sequence: u64, attrs: &RcAttributes) -> u64 {
        if self.is_read() {
            let packets = if self.is_long_read { LONG_READ_PACKETS } else { attrs.read_packets() };
            (self.first + ((sequence - self.first) | (packets - 1)) + 1).min(self.end)
        } else {
            sequence + 1
        }
    }

    /// Where a READ's response goes.
    #[inline]
    pub fn destination(&self, sequence: u64, attrs: &RcAttributes) -> Option<Span> {
        let (offset, length) = self.range(sequence, sequence + 1, attrs);
        match self.data {
            Data::Memory(span) if self.is_read() => Some(span.slice(offset, length)),
            _ => None,
        }
    }

    #[inline]
    fn range(&self, from: u64, to: u64, attrs: &RcAttributes) -> (usize, usize) {
        let offset =
            |sequence| ((sequence - self.first) as usize * attrs.mtu as usize).min(self.length as usize);
        (offset(from), offset(to) - offset(from))
    }

    #[inline(always)]
    pub fn packet(&self, sequence: u64, attrs: &RcAttributes) -> (Header, Source<'_>) {
        let (offset, length) = self.range(sequence, self.packet_end(sequence, attrs), attrs);
        let (opcode, word) = self.opcode(sequence == self.first, sequence + 1 == self.end);
        let header = Header {
            address: self.remote.address.wrapping_add(offset as u64),
            key: self.remote.key,
            length: if opcode == Opcode::WRITE_FIRST { self.length } else { length as u32 },
            word,
            ..Header::new(opcode, attrs.peer_qpn, Psn::new(sequence as u32))
        };
        let source = match &self.data {
            _ if self.is_read() => Source::Bytes(&[]),
            Data::Memory(span) => Source::Memory(span.slice(offset, length)),
            Data::Inline(bytes) => Source::Bytes(&bytes[..length]),
        };
        (header, source)
    }

    #[inline]
    fn opcode(&self, is_first: bool, is_last: bool) -> (Opcode, u32) {
        let either = |first, later| if is_first { first } else { later };
        match self.verb {
            Verb::Read => (Opcode::READ, 0),
            // Packets of one size share a datagram, and WRITE First is longer than WRITE Middle.
            Verb::Write(None) => (Opcode::WRITE_ONLY, 0),
            Verb::Write(Some(_)) if !is_last => (either(Opcode::WRITE_FIRST, Opcode::WRITE_MIDDLE), 0),
            Verb::Write(Some(word)) => {
                (either(Opcode::WRITE_ONLY_IMMEDIATE, Opcode::WRITE_LAST_IMMEDIATE), word)
            }
            Verb::Send(_) if !is_last => (either(Opcode::SEND_FIRST, Opcode::SEND_MIDDLE), 0),
            Verb::Send(Extra::None) => (either(Opcode::SEND_ONLY, Opcode::SEND_LAST), 0),
            Verb::Send(Extra::Immediate(word)) => {
                (either(Opcode::SEND_ONLY_IMMEDIATE, Opcode::SEND_LAST_IMMEDIATE), word)
            }
            Verb::Send(Extra::Invalidate(key)) => {
                (either(Opcode::SEND_ONLY_INVALIDATE, Opcode::SEND_LAST_INVALIDATE), key)
            }
        }
    }
}
