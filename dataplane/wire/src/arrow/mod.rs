//! Arrow's Dissociated IPC, and as much of its IPC format as splitting a stream takes. All is little-endian.
//! `docs/reference/arrow.md` specifies our transport for it.

mod header;
mod ticket;

use std::ops::Range;

pub use header::{Header, HeaderError, footer_blocks};
pub use ticket::{Shard, Ticket, TicketError};

/// Tags from the client. A ticket is the message of one of the first two.
pub const WANT_DATA: u64 = 1;
pub const WANT_ADDRESSES: u64 = 2;
pub const FREE_DATA: u64 = 3;

/// Of the server's active messages.
pub mod handler {
    pub const METADATA: u16 = 0;
    /// Its header's low half is the remote key to lent addresses, from the sequence number in its high half on.
    pub const REMOTE_HANDLE: u16 = 1;
    /// Its header is a direct session's code, and its bytes are the cause in words. It ends the stream.
    pub const ERROR: u16 = 2;
}

pub const FILE_MAGIC: &[u8; 6] = b"ARROW1";
pub const PARQUET_MAGIC: &[u8; 4] = b"PAR1";
pub const CONTINUATION: [u8; 4] = [0xff; 4];
/// The continuation, and the header's length.
pub const PREFIX_BYTES: usize = 8;
pub const HEADER_BYTES_MAX: usize = 16 << 20;

pub const SEQUENCE_MASK: u64 = 0xffff_ffff;
const BODY_TYPE_SHIFT: u32 = 56;

/// What comes before a header in an IPC stream. A length of zero ends the stream.
pub fn prefix(header_length: usize) -> [u8; PREFIX_BYTES] {
    (u64::from(u32::MAX) | (header_length as u64) << 32).to_le_bytes()
}

/// The header's length.
pub fn parse_prefix(prefix: [u8; PREFIX_BYTES]) -> Option<usize> {
    let length = prefix.strip_prefix(&CONTINUATION)?.try_into().map(u32::from_le_bytes).ok()?;
    Some(length as usize).filter(|length| *length <= HEADER_BYTES_MAX)
}

/// How a metadata message starts. One without a header ends the stream.
pub fn metadata_prefix(sequence: u32, has_header: bool) -> [u8; 5] {
    let [a, b, c, d] = sequence.to_le_bytes();
    [has_header.into(), a, b, c, d]
}

/// Its sequence number and its header, which is empty at the end of the stream.
pub fn parse_metadata(message: &[u8]) -> Option<(u32, &[u8])> {
    let ([kind, sequence @ ..], header) = message.split_first_chunk::<5>()?;
    (*kind == u8::from(!header.is_empty())).then_some((u32::from_le_bytes(*sequence), header))
}

pub fn body_tag(sequence: u32, is_addresses: bool) -> u64 {
    u64::from(is_addresses) << BODY_TYPE_SHIFT | u64::from(sequence)
}

/// Whether a body with this tag is addresses. `None` for an unknown type.
pub fn is_addresses(tag: u64) -> Option<bool> {
    [false, true].into_iter().find(|each| tag == body_tag(tag as u32, *each))
}

/// A body of the second type, for buffers that lie in a body at `start`.
pub fn addresses(start: u64, buffers: &[Range<u64>]) -> Vec<u8> {
    let total = buffers.iter().map(|buffer| buffer.end - buffer.start).fold(0, u64::saturating_add);
    let pairs = buffers.iter().flat_map(|buffer| [start + buffer.start, buffer.end - buffer.start]);
    [total, buffers.len() as u64].into_iter().chain(pairs).flat_map(u64::to_le_bytes).collect()
}

/// Each buffer's address and length.
pub fn parse_addresses(body: &[u8]) -> Option<Vec<(u64, u64)>> {
    let pair =
        |bytes: &[u8; 16]| (u128::from_le_bytes(*bytes) as u64, (u128::from_le_bytes(*bytes) >> 64) as u64);
    let ([first, pairs @ ..], []) = body.as_chunks::<16>() else { return None };
    (pair(first).1 == pairs.len() as u64).then(|| pairs.iter().map(pair).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_layouts_are_the_specifications() {
        assert_eq!(metadata_prefix(3, false), [0, 3, 0, 0, 0]);
        assert_eq!(parse_metadata(b"\x01\x02\0\0\0header"), Some((2, &b"header"[..])));
        assert_eq!([&b"\0\0\0\0"[..], b"\x01\0\0\0\0", b"\0\0\0\0\0x"].map(parse_metadata), [None; 3]);
        assert_eq!(body_tag(5, true), 0x0100_0000_0000_0005);
        assert_eq!([5, 1 << 56, 1 << 55, 2 << 56].map(is_addresses), [Some(false), Some(true), None, None]);
        let body = addresses(0x1000, &[0..3, 8..12]);
        assert_eq!(body, [7u64, 2, 0x1000, 3, 0x1008, 4].map(u64::to_le_bytes).concat());
        assert_eq!(parse_addresses(&body), Some(vec![(0x1000, 3), (0x1008, 4)]));
        assert_eq!(parse_addresses(&body[..32]), None);
    }
}
