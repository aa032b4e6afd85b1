//! RoCEv2 transport packets: what follows the UDP header (InfiniBand Architecture, volume 1, chapter 9).

pub mod icrc;
mod opcode;
#[cfg(test)]
pub(crate) mod tests;

use std::ops::{Add, Sub};

pub use opcode::{Opcode, Operation};

/// The UDP port that every packet is sent to, replies included.
pub const UDP_PORT: u16 = 4791;
/// The source ports that NICs and Linux use. A soft client that cannot have [`UDP_PORT`] receives on one of them.
pub const DYNAMIC_PORTS: std::ops::RangeInclusive<u16> = 0xc000..=0xffff;
/// The largest path MTU: payload bytes in one packet.
pub const MTU_MAX: usize = 4096;
/// The most that headers and the ICRC add to a payload (WRITE Only with immediate data).
pub const OVERHEAD_MAX: usize = BTH_BYTES + 16 + 4 + ICRC_BYTES;
pub const PACKET_MAX: usize = MTU_MAX + OVERHEAD_MAX;
pub const BTH_BYTES: usize = 12;
pub const ICRC_BYTES: usize = 4;
/// Where the top byte of the destination queue pair number is.
pub const QPN_OFFSET: usize = 5;
/// The queue pair that takes management datagrams, and the queue key that they carry.
pub const MANAGEMENT_QPN: u32 = 1;
pub const MANAGEMENT_KEY: u32 = 0x8001_0000;

/// A congestion notice (CNP) has only these reserved bytes after its BTH (A17.9.3).
pub const CONGESTION_PAYLOAD: [u8; 16] = [0; 16];

/// MigReq, in the BTH's second byte. A queue pair without an alternate path is in the state Migrated (17.2.8).
const MIGRATED: u8 = 0x40;
/// BECN, in its fifth.
const BACKWARD_CONGESTION: u32 = 0x40 << 24;
const DEFAULT_PARTITION: u16 = 0xffff;
const MASK_24: u32 = 0x00ff_ffff;

/// A packet sequence number: 24 bits, compared on a circle.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Psn(u32);

impl Psn {
    #[inline]
    pub const fn new(value: u32) -> Self {
        Self(value & MASK_24)
    }

    #[inline]
    pub const fn get(self) -> u32 {
        self.0
    }

    /// Packets from `earlier` forwards to this one.
    #[inline]
    pub const fn since(self, earlier: Self) -> u32 {
        self.0.wrapping_sub(earlier.0) & MASK_24
    }

    /// Whether this lies in the half of the circle behind `other`.
    #[inline]
    pub const fn precedes(self, other: Self) -> bool {
        self.since(other) > MASK_24 / 2
    }
}

impl Add<u32> for Psn {
    type Output = Self;
    #[inline]
    fn add(self, packets: u32) -> Self {
        Self::new(self.0.wrapping_add(packets))
    }
}

impl Sub<u32> for Psn {
    type Output = Self;
    #[inline]
    fn sub(self, packets: u32) -> Self {
        Self::new(self.0.wrapping_sub(packets))
    }
}

/// The first byte of the acknowledge header (9.7.5.2).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Syndrome(pub u8);

impl Syndrome {
    /// Success, with the credit code that turns end-to-end flow control off.
    pub const ACK: Self = Self(0x1f);
    pub const SEQUENCE_ERROR: Self = Self(0x60);
    pub const INVALID_REQUEST: Self = Self(0x61);
    pub const ACCESS_ERROR: Self = Self(0x62);
    pub const OPERATION_ERROR: Self = Self(0x63);

    /// "Receiver not ready", asking for the pause that the 5-bit `timer` code stands for.
    pub const fn not_ready(timer: u8) -> Self {
        Self(0x20 | timer & 0x1f)
    }

    #[inline]
    pub const fn is_ack(self) -> bool {
        self.0 & 0x60 == 0
    }

    /// The pause in microseconds, if this is "receiver not ready" (9.7.5.2.8).
    pub const fn not_ready_micros(self) -> Option<u32> {
        if self.0 & 0x60 != 0x20 {
            return None;
        }
        Some(match self.0 & 0x1f {
            0 => 655_360,
            1 => 10,
            code if code % 2 == 0 => 10 << (code / 2),
            code => 15 << (code / 2),
        })
    }
}

/// Every header of one packet. Fields that the opcode does not carry are ignored, and parse as in [`Header::new`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Header {
    pub opcode: Opcode,
    pub ack_request: bool,
    /// The destination queue pair.
    pub qpn: u32,
    pub psn: Psn,
    /// RETH: the responder's memory, and the length of the whole message.
    pub address: u64,
    pub key: u32,
    pub length: u32,
    /// AETH: ACK or NAK, and how many messages the responder has completed.
    pub syndrome: Syndrome,
    pub msn: u32,
    /// Immediate data, the key to invalidate, or a datagram's queue key.
    pub word: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ParseError {
    #[error("the packet is shorter than its headers")]
    Truncated,
    #[error("a packet of {0} bytes is too long or not whole words")]
    Length(usize),
    #[error("transport version {0} is unknown")]
    Version(u8),
    #[error("partition key {0:#06x} is not the default")]
    Partition(u16),
    #[error("opcode {0:#04x} is not supported")]
    Opcode(u8),
}

impl Header {
    #[inline]
    pub const fn new(opcode: Opcode, qpn: u32, psn: Psn) -> Self {
        let syndrome = Syndrome::ACK;
        Self {
            opcode,
            ack_request: false,
            qpn,
            psn,
            address: 0,
            key: 0,
            length: 0,
            syndrome,
            msn: 0,
            word: 0,
        }
    }

    /// Splits a UDP payload into headers and payload. It does not check the ICRC: see [`icrc`].
    #[inline(always)]
    pub fn parse(packet: &[u8]) -> Result<(Self, &[u8]), ParseError> {
        if packet.len() > PACKET_MAX || !packet.len().is_multiple_of(4) {
            return Err(ParseError::Length(packet.len()));
        }
        let mut rest = packet;
        let [code, flags, partition @ ..] = take::<4>(&mut rest)?;
        let partition = u16::from_be_bytes(partition);
        if flags & 0x0f != 0 {
            return Err(ParseError::Version(flags & 0x0f));
        }
        // The top bit is only the kind of membership.
        if partition | 0x8000 != DEFAULT_PARTITION {
            return Err(ParseError::Partition(partition));
        }
        let opcode = Opcode::from_code(code).ok_or(ParseError::Opcode(code))?;
        let qpn = take_word(&mut rest)? & MASK_24;
        let sequence = take_word(&mut rest)?;
        let mut header = Self::new(opcode, qpn, Psn::new(sequence));
        header.ack_request = sequence >> 31 != 0;
        if opcode.has_remote() {
            header.address = u64::from_be_bytes(take(&mut rest)?);
            header.key = take_word(&mut rest)?;
            header.length = take_word(&mut rest)?;
        }
        if opcode.has_syndrome() {
            let word = take_word(&mut rest)?;
            (header.syndrome, header.msn) = (Syndrome((word >> 24) as u8), word & MASK_24);
        }
        if opcode.has_word() {
            header.word = take_word(&mut rest)?;
        }
        if opcode == Opcode::DATAGRAM {
            take_word(&mut rest)?;
        }
        let padding = usize::from(flags >> 4 & 3);
        let payload = rest.len().checked_sub(padding + ICRC_BYTES).ok_or(ParseError::Truncated)?;
        Ok((header, &rest[..payload]))
    }

    /// Writes the headers and the padding of `packet`, which is [`Opcode::packet_bytes`] long, and returns
    /// the place for the payload. Datagrams are sent from the management queue pair.
    #[inline(always)]
    pub fn emit<'a>(&self, packet: &'a mut [u8], payload: usize) -> &'a mut [u8] {
        let padding = payload.wrapping_neg() % 4;
        let [high, low] = DEFAULT_PARTITION.to_be_bytes();
        let mut rest = packet;
        let (migrated, congested) =
            if self.opcode == Opcode::CONGESTION { (0, BACKWARD_CONGESTION) } else { (MIGRATED, 0) };
        put(&mut rest, [self.opcode.code(), migrated | (padding as u8) << 4, high, low]);
        put(&mut rest, (congested | self.qpn & MASK_24).to_be_bytes());
        put(&mut rest, (u32::from(self.ack_request) << 31 | self.psn.0).to_be_bytes());
        if self.opcode.has_remote() {
            put(&mut rest, self.address.to_be_bytes());
            put(&mut rest, self.key.to_be_bytes());
            put(&mut rest, self.length.to_be_bytes());
        }
        if self.opcode.has_syndrome() {
            put(&mut rest, (u32::from(self.syndrome.0) << 24 | self.msn & MASK_24).to_be_bytes());
        }
        if self.opcode.has_word() {
            put(&mut rest, self.word.to_be_bytes());
        }
        if self.opcode == Opcode::DATAGRAM {
            put(&mut rest, MANAGEMENT_QPN.to_be_bytes());
        }
        if padding != 0 {
            rest[payload..payload + padding].fill(0);
        }
        &mut rest[..payload]
    }
}

#[inline]
fn take<const N: usize>(rest: &mut &[u8]) -> Result<[u8; N], ParseError> {
    let (field, tail) = rest.split_first_chunk().ok_or(ParseError::Truncated)?;
    *rest = tail;
    Ok(*field)
}

#[inline]
fn take_word(rest: &mut &[u8]) -> Result<u32, ParseError> {
    take(rest).map(u32::from_be_bytes)
}

#[inline]
fn put<const N: usize>(rest: &mut &mut [u8], field: [u8; N]) {
    let (place, tail) = std::mem::take(rest).split_at_mut(N);
    place.copy_from_slice(&field);
    *rest = tail;
}
