//! What two sides swap to use RDMA without the connection manager. `docs/reference/direct.md` has the layouts.
//!
//! A reader ignores bytes after those that it knows, so fields can be added within a version.

use std::net::{IpAddr, Ipv6Addr};

use zerocopy::big_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

const VERSION: u8 = 1;
const CONNECTION_MAGIC: [u8; 4] = *b"RWQP";
const MEMORY_MAGIC: [u8; 4] = *b"RWMR";

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum BlobError {
    #[error("it is not in Rocewell's format; DOCA's own blobs cannot be read")]
    Foreign,
    #[error("it has version {0}, and only {VERSION} is known")]
    Version(u8),
    #[error("it has {found} bytes, and needs {needed}")]
    Short { found: usize, needed: usize },
    #[error("its memory is empty, or reaches past the last address")]
    Range,
}

/// A RoCEv2 GID is the IPv6 address, or the IPv4 address mapped into IPv6.
pub fn gid_of(address: IpAddr) -> [u8; 16] {
    match address {
        IpAddr::V4(address) => address.to_ipv6_mapped().octets(),
        IpAddr::V6(address) => address.octets(),
    }
}

/// Whether a peer that names a machine is that machine. If it could name any, it could aim us at one.
pub fn is_sender(named: IpAddr, sender: IpAddr) -> bool {
    named == sender.to_canonical() || named.is_loopback() && sender.to_canonical().is_loopback()
}

/// One end of a reliable connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct ConnectionBlob {
    magic: [u8; 4],
    version: u8,
    pub flags: u8,
    pub initiator_reads: u8,
    pub responder_reads: u8,
    pub queue_pair_number: U32,
    /// Of the packets that this end sends.
    pub first_psn: U32,
    /// Where this end receives. Zero is RoCE's own port. A reader that takes it for the top of the MTU refuses any other.
    pub udp_port: U16,
    pub mtu: U16,
    gid: [u8; 16],
}

impl ConnectionBlob {
    /// In `flags`: this end is the soft provider. It only tunes timers and packet sizes.
    pub const SOFT: u8 = 1;

    pub fn new(address: IpAddr) -> Self {
        Self {
            magic: CONNECTION_MAGIC,
            version: VERSION,
            gid: gid_of(address),
            ..zerocopy::FromZeros::new_zeroed()
        }
    }

    pub fn parse(bytes: &[u8]) -> Result<Self, BlobError> {
        open(bytes, CONNECTION_MAGIC)
    }

    pub fn address(&self) -> IpAddr {
        Ipv6Addr::from(self.gid).to_canonical()
    }
}

/// Memory that the other side may read and write.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct MemoryBlob {
    magic: [u8; 4],
    version: u8,
    reserved: [u8; 3],
    pub address: U64,
    pub length: U64,
    pub key: U32,
}

impl MemoryBlob {
    pub fn new(address: u64, length: u64, key: u32) -> Self {
        let (address, length, key) = (address.into(), length.into(), key.into());
        Self { magic: MEMORY_MAGIC, version: VERSION, reserved: [0; 3], address, length, key }
    }

    pub fn parse(bytes: &[u8]) -> Result<Self, BlobError> {
        let blob: Self = open(bytes, MEMORY_MAGIC)?;
        let last = blob.length.get().checked_sub(1).and_then(|offset| blob.address.get().checked_add(offset));
        last.map(|_| blob).ok_or(BlobError::Range)
    }
}

pub(crate) fn open<T: FromBytes>(bytes: &[u8], magic: [u8; 4]) -> Result<T, BlobError> {
    match bytes.strip_prefix(&magic) {
        None => Err(BlobError::Foreign),
        Some(&[version, ..]) if version != VERSION => Err(BlobError::Version(version)),
        Some(_) => T::read_from_prefix(bytes)
            .map(|(blob, _)| blob)
            .map_err(|_| BlobError::Short { found: bytes.len(), needed: size_of::<T>() }),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_layouts_are_as_documented() {
        let connection = ConnectionBlob {
            flags: ConnectionBlob::SOFT,
            initiator_reads: 2,
            responder_reads: 3,
            queue_pair_number: 0x04_0506.into(),
            first_psn: 0x07_0809.into(),
            mtu: 1024.into(),
            ..ConnectionBlob::new([192, 0, 2, 1].into())
        };
        let bytes = b"RWQP\x01\x01\x02\x03\0\x04\x05\x06\0\x07\x08\x09\0\0\x04\0\0\0\0\0\0\0\0\0\0\0\xff\xff\xc0\0\x02\x01";
        assert_eq!(connection.as_bytes(), bytes);
        assert_eq!(ConnectionBlob::parse(&[&bytes[..], b"later"].concat()), Ok(connection));
        assert_eq!(connection.address(), IpAddr::from([192, 0, 2, 1]));
        let bytes = b"RWMR\x01\0\0\0\0\0\0\0\0\0\0\x01\0\0\0\0\0\0\0\x02\0\0\0\x03";
        assert_eq!(MemoryBlob::parse(bytes), Ok(MemoryBlob::new(1, 2, 3)));
    }

    #[test]
    fn each_bad_blob_has_its_own_cause() {
        for (bytes, error) in [
            (&b""[..], BlobError::Foreign),
            (ConnectionBlob::new([0; 4].into()).as_bytes(), BlobError::Foreign),
            (b"RWMR\x02", BlobError::Version(2)),
            (b"RWMR\x01", BlobError::Short { found: 5, needed: 28 }),
            (MemoryBlob::new(0, 0, 1).as_bytes(), BlobError::Range),
            (MemoryBlob::new(u64::MAX, 2, 1).as_bytes(), BlobError::Range),
        ] {
            assert_eq!(MemoryBlob::parse(bytes), Err(error));
        }
    }
}
