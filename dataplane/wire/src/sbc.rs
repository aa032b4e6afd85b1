//! The header of DOCA's storage binary content files. The blocks follow it, and are served as they are.

use zerocopy::big_endian::U32;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Header {
    pub magic: [u8; 8],
    pub block_size: U32,
    pub block_count: U32,
}

pub const MAGIC: [u8; 8] = 0xdead_f00d_1337_fade_u64.to_be_bytes();
