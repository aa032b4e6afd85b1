//! The invariant CRC (annex A17.3.3), for a UDP socket that never sees the IP header.
//!
//! It is the IEEE CRC-32 of eight `ff` bytes, the IP and UDP headers with their variable fields set to ones, and
//! the packet with its byte 4 set to ones. A CRC is linear, so the state before the packet's first byte is the
//! XOR of one term for the addresses and tabulated terms for the length, the IPv4 id and byte 4. A packet
//! therefore costs one pass over its own bytes, unchanged.

use std::net::{IpAddr, SocketAddr};

use super::{BTH_BYTES, ICRC_BYTES, PACKET_MAX, UDP_PORT};

/// Polynomials are reflected, as in the CRC's register: the top bit is the constant term.
const POLYNOMIAL: u32 = 0xedb8_8320;
const ONE: u32 = 1 << 31;
const LENGTHS: usize = PACKET_MAX / 4 + 1;
/// Bytes from the start of a field to the end of the UDP header.
const V4_LENGTH_BACK: usize = 26;
const V4_ID_BACK: usize = 24;
const V6_LENGTH_BACK: usize = 44;
const UDP_LENGTH_BACK: usize = 4;

static V4_LENGTH: [u32; LENGTHS] = length_terms(V4_LENGTH_BACK, 28);
static V6_LENGTH: [u32; LENGTHS] = length_terms(V6_LENGTH_BACK, 8);

static V4_ID: [u32; 256] = {
    let (mut terms, mut id) = ([0; 256], 0);
    while id < 256 {
        terms[id] = field_term(id, V4_ID_BACK);
        id += 1;
    }
    terms
};

/// What, put into the state four bytes earlier, turns byte 4 into `ff`.
static BYTE_4: [u32; 256] = {
    let (mut terms, mut byte) = ([0; 256], 0);
    while byte < 256 {
        terms[byte] = rewind(byte as u32 ^ 0xff, 4);
        byte += 1;
    }
    terms
};

/// For each packet length in words, the factor that carries a difference in the CRC back to the IPv4 id.
static BACK_TO_ID: [u32; LENGTHS] = {
    let (mut factors, mut words) = ([rewind(ONE, V4_ID_BACK - ICRC_BYTES); LENGTHS], 1);
    while words < LENGTHS {
        factors[words] = rewind(factors[words - 1], 4);
        words += 1;
    }
    factors
};

/// The ICRC's dependence on one direction of traffic: its addresses and ports.
#[derive(Clone, Copy, Debug)]
pub struct Flow {
    state: u32,
    is_v4: bool,
}

impl Flow {
    /// To the RoCE port.
    pub fn new(source: SocketAddr, destination: IpAddr) -> Self {
        Self::between(source, SocketAddr::new(destination, UDP_PORT))
    }

    /// IPv4 packets are taken to have no options and "don't fragment" set, as RoCEv2 requires.
    pub fn between(source: SocketAddr, destination: SocketAddr) -> Self {
        let mut crc = crc32fast::Hasher::new();
        crc.update(&[0xff; 8]);
        let is_v4 = source.is_ipv4();
        if is_v4 {
            crc.update(&[0x45, 0xff, 0, 0, 0, 0, 0x40, 0, 0xff, 17, 0xff, 0xff]);
        } else {
            crc.update(&[0x6f, 0xff, 0xff, 0xff, 0, 0, 17, 0xff]);
        }
        for address in [source.ip(), destination.ip()] {
            match address {
                IpAddr::V4(address) => crc.update(&address.octets()),
                IpAddr::V6(address) => crc.update(&address.octets()),
            }
        }
        crc.update(&source.port().to_be_bytes());
        crc.update(&destination.port().to_be_bytes());
        crc.update(&[0, 0, 0xff, 0xff]);
        Self { state: crc.finalize(), is_v4 }
    }

    /// Fills in the last four bytes of a packet that will leave with this IPv4 `id`.
    #[inline]
    pub fn seal(self, packet: &mut [u8], id: u8) {
        let (body, icrc) = packet.split_at_mut(packet.len() - ICRC_BYTES);
        icrc.copy_from_slice(&self.compute(body, id).to_le_bytes());
    }

    /// Whether the ICRC is right: for IPv4, whether any id makes it so, which leaves 16 bits of check.
    #[inline]
    pub fn verify(self, packet: &[u8], likely_id: u8) -> bool {
        self.recover_id(packet, likely_id).is_some()
    }

    /// The one IPv4 id that makes the ICRC right, or zero for an IPv6 packet whose ICRC is. A correct `likely_id`
    /// only saves time.
    #[inline]
    pub fn recover_id(self, packet: &[u8], likely_id: u8) -> Option<u16> {
        let (body, _) = packet.split_last_chunk::<ICRC_BYTES>()?;
        if body.len() < BTH_BYTES || packet.len() > PACKET_MAX || !packet.len().is_multiple_of(4) {
            return None;
        }
        self.fit_id(packet, likely_id, self.compute(body, likely_id))
    }

    /// As [`Self::recover_id`], for a packet that has been parsed, and whose ICRC would be `computed` with `likely_id`.
    #[inline]
    pub fn fit_id(self, packet: &[u8], likely_id: u8, computed: u32) -> Option<u16> {
        let difference = computed ^ u32::from_le_bytes(*packet.last_chunk()?);
        match (difference, self.is_v4) {
            (0, is_v4) => Some(if is_v4 { likely_id.into() } else { 0 }),
            (_, false) => None,
            (_, true) => {
                let flipped = u16::try_from(multiply(difference, BACK_TO_ID[packet.len() / 4])).ok()?;
                Some(flipped.swap_bytes() ^ u16::from(likely_id))
            }
        }
    }

    #[inline]
    fn compute(self, body: &[u8], id: u8) -> u32 {
        self.begin(body, body.len() + ICRC_BYTES, id)
    }

    /// The CRC-32 as far as the end of `start`, which has at least the BTH of a packet of `length` bytes.
    /// Extended by the rest of that packet's body, it is the ICRC.
    #[inline(always)]
    pub fn begin(self, start: &[u8], length: usize, id: u8) -> u32 {
        let words = length / 4;
        let varying = if self.is_v4 { V4_LENGTH[words] ^ V4_ID[usize::from(id)] } else { V6_LENGTH[words] };
        let mut crc =
            crc32fast::Hasher::new_with_initial(self.state ^ varying ^ BYTE_4[usize::from(start[4])]);
        crc.update(start);
        crc.finalize()
    }
}

const fn times_x(state: u32) -> u32 {
    state >> 1 ^ POLYNOMIAL & (state & 1).wrapping_neg()
}

/// The state that so many zero bytes turn into `state`.
const fn rewind(mut state: u32, bytes: usize) -> u32 {
    let mut bit = 0;
    while bit < 8 * bytes {
        state = if state & ONE == 0 { state << 1 } else { (state ^ POLYNOMIAL) << 1 | 1 };
        bit += 1;
    }
    state
}

/// What a big-endian 16-bit field adds to the state `back` bytes after its start.
const fn field_term(value: usize, back: usize) -> u32 {
    let (mut state, mut bit) = ((value as u16).swap_bytes() as u32, 0);
    while bit < 8 * back {
        state = times_x(state);
        bit += 1;
    }
    state
}

const fn length_terms(ip_back: usize, ip_extra: usize) -> [u32; LENGTHS] {
    let (mut terms, mut words) = ([0; LENGTHS], 0);
    while words < LENGTHS {
        terms[words] = field_term(4 * words + ip_extra, ip_back) ^ field_term(4 * words + 8, UDP_LENGTH_BACK);
        words += 1;
    }
    terms
}

fn multiply(left: u32, right: u32) -> u32 {
    (0..32).fold(0, |product, bit| times_x(product) ^ right & (left >> bit & 1).wrapping_neg())
}
