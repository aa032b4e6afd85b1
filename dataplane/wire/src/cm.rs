//! Connection management datagrams (InfiniBand Architecture, volume 1, chapter 12), with the IP addressing
//! that RDMA CM puts on top of them (annex A11). Offsets count from the end of the common header.

#[cfg(test)]
mod tests;

use std::net::{IpAddr, Ipv6Addr, SocketAddr};

use crate::roce::{DYNAMIC_PORTS, Psn, UDP_PORT};

/// Every management datagram has this length.
pub const MAD_BYTES: usize = 256;
/// The room for a user's private data. A receiver gets all of it, padded with zeros.
pub const REQUEST_PRIVATE_BYTES: usize = 56;
pub const REPLY_PRIVATE_BYTES: usize = 196;
pub const REJECT_PRIVATE_BYTES: usize = 148;

const HEADER_BYTES: usize = 24;
/// Base version 1, the CM class, its version 2, and the method Send.
const PREAMBLE: [u8; 4] = [1, 7, 2, 3];
/// The service ids of RDMA CM's TCP port space; the port is the low 16 bits.
const TCP_SERVICES: u64 = 0x0106_0000;
/// The retry count that means "for ever" after "receiver not ready", and is the highest otherwise.
const RETRIES_MAX: u8 = 7;

const REQ: u16 = 0x10;
const MRA: u16 = 0x11;
const REJ: u16 = 0x12;
const REP: u16 = 0x13;
const RTU: u16 = 0x14;
const DREQ: u16 = 0x15;
const DREP: u16 = 0x16;

/// Two bytes that the common header reserves (13.4.3).
const REPLY_PORT_AT: usize = 18;

/// Asks a soft peer to answer to this UDP port, which the datagram must also come from, and not to RoCE's own.
pub fn set_reply_port(mad: &mut [u8; MAD_BYTES], port: u16) {
    put(mad, REPLY_PORT_AT, &port.to_be_bytes());
}

/// The UDP port on which the sender of this datagram receives.
pub fn reply_port(mad: &[u8], source_port: u16) -> u16 {
    let is_asked = mad.get(REPLY_PORT_AT..REPLY_PORT_AT + 2) == Some(&source_port.to_be_bytes());
    if is_asked && DYNAMIC_PORTS.contains(&source_port) { source_port } else { UDP_PORT }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Message<'a> {
    pub transaction: u64,
    /// The sender's communication id.
    pub sender: u32,
    /// The receiver's communication id; 0 while the sender does not know it.
    pub receiver: u32,
    pub body: Body<'a>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Body<'a> {
    Request(Request<'a>),
    /// MRA: the answer will take up to the time that `timeout` encodes.
    Wait {
        about: About,
        timeout: u8,
    },
    Reject {
        about: About,
        reason: Reason,
        /// The sender's, carried only with [`Reason::TIMEOUT`]: the receiver finds the connection by it.
        guid: Option<u64>,
        private: &'a [u8],
    },
    Reply {
        side: Side,
        private: &'a [u8],
    },
    ReadyToUse,
    /// Names the receiver's queue pair.
    DisconnectRequest {
        qpn: u32,
    },
    DisconnectReply,
}

/// What one side says of itself in a request or a reply.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Side {
    pub guid: u64,
    pub qpn: u32,
    /// The PSN of the first request that it expects to receive.
    pub first_psn: Psn,
    /// READs that it answers at once.
    pub responder_resources: u8,
    /// READs that it sends at once.
    pub initiator_depth: u8,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Request<'a> {
    pub side: Side,
    pub source: SocketAddr,
    pub destination: SocketAddr,
    /// Payload bytes in a packet: a power of two from 256 to 4096.
    pub mtu: u16,
    /// How long each side may take over a CM message, and over an ACK: 4.096 µs times two to this power.
    pub response_timeout: u8,
    pub ack_timeout: u8,
    /// How often a CM message is sent again.
    pub retries: u8,
    pub private: &'a [u8],
}

/// The message that a rejection or an MRA answers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum About {
    Request = 0,
    Reply = 1,
    Other = 2,
}

/// Why a connection was rejected (12.6.7.2).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Reason(pub u16);

impl Reason {
    pub const TIMEOUT: Self = Self(4);
    pub const UNSUPPORTED: Self = Self(5);
    pub const INVALID_COMMUNICATION_ID: Self = Self(6);
    pub const INVALID_SERVICE: Self = Self(8);
    pub const INVALID_TRANSPORT: Self = Self(9);
    pub const INVALID_MTU: Self = Self(26);
    pub const CONSUMER: Self = Self(28);
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ParseError {
    #[error("a management datagram has {0} bytes, not 256")]
    Length(usize),
    #[error("the datagram is not for connection management, version 2")]
    Class,
    #[error("connection management attribute {0:#06x} is not supported")]
    Attribute(u16),
    /// A request that is whole enough to be rejected.
    #[error("the connection request cannot be served (reason {})", reason.0)]
    Unservable { transaction: u64, sender: u32, reason: Reason },
}

impl<'a> Message<'a> {
    pub fn parse(mad: &'a [u8]) -> Result<Self, ParseError> {
        if mad.len() != MAD_BYTES {
            return Err(ParseError::Length(mad.len()));
        }
        if mad[..4] != PREAMBLE {
            return Err(ParseError::Class);
        }
        let data = &mad[HEADER_BYTES..];
        let transaction = u64::from_be_bytes(get(mad, 8));
        let (kind, sender) = (u16::from_be_bytes(get(mad, 16)), u32::from_be_bytes(get(data, 0)));
        // A request has no receiver yet. Linux puts the NIC's vendor there, if the NIC has options to offer.
        let receiver = if kind == REQ { 0 } else { u32::from_be_bytes(get(data, 4)) };
        let about = [About::Request, About::Reply, About::Other, About::Other][usize::from(data[8] >> 6)];
        let unservable = |reason| ParseError::Unservable { transaction, sender, reason };
        let body = match kind {
            REQ => Body::Request(Request::parse(data).map_err(unservable)?),
            MRA => Body::Wait { about, timeout: data[9] >> 3 },
            REJ => Body::Reject {
                about,
                reason: Reason(u16::from_be_bytes(get(data, 10))),
                guid: (u16::from_be_bytes(get(data, 10)) == Reason::TIMEOUT.0 && data[9] >> 1 >= 8)
                    .then(|| u64::from_be_bytes(get(data, 12))),
                private: &data[84..],
            },
            REP => {
                let side = Side {
                    guid: u64::from_be_bytes(get(data, 28)),
                    qpn: get_24(data, 12),
                    first_psn: Psn::new(get_24(data, 20)),
                    responder_resources: data[24],
                    initiator_depth: data[25],
                };
                Body::Reply { side, private: &data[36..] }
            }
            RTU => Body::ReadyToUse,
            DREQ => Body::DisconnectRequest { qpn: get_24(data, 8) },
            DREP => Body::DisconnectReply,
            attribute => return Err(ParseError::Attribute(attribute)),
        };
        Ok(Self { transaction, sender, receiver, body })
    }

    /// Private data must fit the room that its message has.
    pub fn emit(&self) -> [u8; MAD_BYTES] {
        let mut mad = [0; MAD_BYTES];
        let (header, data) = mad.split_at_mut(HEADER_BYTES);
        put(data, 0, &self.sender.to_be_bytes());
        put(data, 4, &self.receiver.to_be_bytes());
        let attribute = match self.body {
            Body::Request(request) => {
                request.emit(data);
                REQ
            }
            Body::Wait { about, timeout } => {
                put(data, 8, &[(about as u8) << 6, timeout << 3]);
                MRA
            }
            Body::Reject { about, reason, guid, private } => {
                data[8] = (about as u8) << 6;
                put(data, 10, &reason.0.to_be_bytes());
                if let Some(guid) = guid {
                    // The additional information, and its length.
                    data[9] = 8 << 1;
                    put(data, 12, &guid.to_be_bytes());
                }
                put(data, 84, private);
                REJ
            }
            Body::Reply { side, private } => {
                put_24(data, 12, side.qpn);
                put_24(data, 20, side.first_psn.get());
                // The target's ACK delay is under 134 ms; there is no failover and no end-to-end flow control.
                put(data, 24, &[side.responder_resources, side.initiator_depth, 15 << 3, RETRIES_MAX << 5]);
                put(data, 28, &side.guid.to_be_bytes());
                put(data, 36, private);
                REP
            }
            Body::ReadyToUse => RTU,
            Body::DisconnectRequest { qpn } => {
                put_24(data, 8, qpn);
                DREQ
            }
            Body::DisconnectReply => DREP,
        };
        put(header, 0, &PREAMBLE);
        put(header, 8, &self.transaction.to_be_bytes());
        put(header, 16, &attribute.to_be_bytes());
        mad
    }
}

impl<'a> Request<'a> {
    fn parse(data: &'a [u8]) -> Result<Self, Reason> {
        let service = u64::from_be_bytes(get(data, 8));
        if service & !0xffff != TCP_SERVICES {
            return Err(Reason::INVALID_SERVICE);
        }
        if data[43] >> 1 & 3 != 0 || data[51] & 7 != 0 {
            return Err(Reason::INVALID_TRANSPORT);
        }
        let mtu @ 1..=5 = data[50] >> 4 else { return Err(Reason::INVALID_MTU) };
        let address = |at| match (data[140], data[141] >> 4) {
            (0, 4) => Ok(IpAddr::from(get::<4>(data, at + 12))),
            (0, 6) => Ok(IpAddr::from(get::<16>(data, at))),
            _ => Err(Reason::UNSUPPORTED),
        };
        Ok(Self {
            side: Side {
                guid: u64::from_be_bytes(get(data, 16)),
                qpn: get_24(data, 32),
                first_psn: Psn::new(get_24(data, 44)),
                responder_resources: data[35],
                initiator_depth: data[39],
            },
            source: SocketAddr::new(address(144)?, u16::from_be_bytes(get(data, 142))),
            destination: SocketAddr::new(address(160)?, service as u16),
            mtu: 128 << mtu,
            response_timeout: data[43] >> 3,
            ack_timeout: data[95] >> 3,
            retries: data[51] >> 4,
            private: &data[176..],
        })
    }

    fn emit(&self, data: &mut [u8]) {
        put(data, 8, &(TCP_SERVICES | u64::from(self.destination.port())).to_be_bytes());
        put(data, 16, &self.side.guid.to_be_bytes());
        put_24(data, 32, self.side.qpn);
        data[35] = self.side.responder_resources;
        data[39] = self.side.initiator_depth;
        data[43] = self.response_timeout << 3;
        put_24(data, 44, self.side.first_psn.get());
        let mtu = (self.mtu / 128).ilog2() as u8;
        put(data, 47, &[self.response_timeout << 3 | RETRIES_MAX, 0xff, 0xff, mtu << 4 | RETRIES_MAX]);
        // The primary path: permissive LIDs, GIDs, a hop limit of 64 and the ACK timeout.
        put(data, 51, &[self.retries << 4, 0xff, 0xff, 0xff, 0xff]);
        put(data, 93, &[64, 0, self.ack_timeout << 3]);
        data[141] = if self.source.is_ipv4() { 4 << 4 } else { 6 << 4 };
        put(data, 142, &self.source.port().to_be_bytes());
        for (address, gid_at, header_at) in [(self.source.ip(), 56, 144), (self.destination.ip(), 72, 160)] {
            let (gid, padded): (Ipv6Addr, Ipv6Addr) = match address {
                IpAddr::V4(address) => (address.to_ipv6_mapped(), address.to_ipv6_compatible()),
                IpAddr::V6(address) => (address, address),
            };
            put(data, gid_at, &gid.octets());
            put(data, header_at, &padded.octets());
        }
        put(data, 176, self.private);
    }
}

fn get<const N: usize>(data: &[u8], at: usize) -> [u8; N] {
    std::array::from_fn(|index| data[at + index])
}

fn get_24(data: &[u8], at: usize) -> u32 {
    u32::from_be_bytes(get(data, at)) >> 8
}

fn put(data: &mut [u8], at: usize, field: &[u8]) {
    data[at..at + field.len()].copy_from_slice(field);
}

fn put_24(data: &mut [u8], at: usize, value: u32) {
    put(data, at, &value.to_be_bytes()[1..]);
}
