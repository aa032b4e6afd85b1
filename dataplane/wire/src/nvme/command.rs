//! The submission queue entry, and the meaning of its words for each command.

use zerocopy::little_endian::{U16, U32, U64};

use super::identify::cns;
use super::opcode::{self, Direction};

layout! {
    /// A submission queue entry.
    pub struct Command[64] {
        pub opcode: u8,
        /// FUSE in bits 0-1, PSDT in bits 6-7.
        pub flags: u8,
        pub cid: U16,
        /// The low byte is the command type in a fabrics command.
        pub nsid: U32,
        pub cdw2: U32,
        pub cdw3: U32,
        pub metadata: U64,
        pub descriptor: SglDescriptor,
        pub cdw10: U32,
        pub cdw11: U32,
        pub cdw12: U32,
        pub cdw13: U32,
        pub cdw14: U32,
        pub cdw15: U32,
    }
}
offsets!(Command { descriptor: 24, cdw10: 40 });

/// A command's place in a fused pair.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fuse {
    None,
    First,
    Second,
    Reserved,
}

impl Command {
    /// `flags` of an unfused command that describes its data by SGL, as every command on a fabric does.
    pub const FLAGS_SGL: u8 = 0x40;
    pub const FLAGS_FUSE_FIRST: u8 = 0x01;
    pub const FLAGS_FUSE_SECOND: u8 = 0x02;
    /// In `cdw12` of a read, a write or a Copy.
    pub const FORCE_UNIT_ACCESS: u32 = 1 << 30;
    /// In `cdw12` of Write Zeroes.
    pub const WRITE_ZEROES_DEALLOCATE: u32 = 1 << 25;
    /// In `cdw11` of Dataset Management.
    pub const DSM_DEALLOCATE: u32 = 1 << 2;
    /// The most blocks that one command can name.
    pub const BLOCKS_MAX: u32 = 1 << 16;

    #[inline]
    pub fn new(opcode: u8, nsid: u32) -> Self {
        Self { opcode, flags: Self::FLAGS_SGL, nsid: nsid.into(), ..Self::default() }
    }

    /// A Read, Write, Compare, Verify or Write Zeroes of 1 to [`Self::BLOCKS_MAX`] blocks.
    #[inline]
    pub fn io(opcode: u8, nsid: u32, lba: u64, blocks: u32) -> Self {
        debug_assert!((1..=Self::BLOCKS_MAX).contains(&blocks));
        Self {
            cdw10: (lba as u32).into(),
            cdw11: ((lba >> 32) as u32).into(),
            cdw12: (blocks - 1).into(),
            ..Self::new(opcode, nsid)
        }
    }

    pub fn identify(cns: u8, nsid: u32) -> Self {
        Self { cdw10: u32::from(cns).into(), ..Self::new(opcode::admin::IDENTIFY, nsid) }
    }

    pub fn set_features(feature: u8, value: u32) -> Self {
        let command = Self::new(opcode::admin::SET_FEATURES, 0);
        Self { cdw10: u32::from(feature).into(), cdw11: value.into(), ..command }
    }

    /// `length` is a multiple of four, and not zero.
    pub fn get_log_page(page: u8, nsid: u32, offset: u64, length: u32) -> Self {
        let dwords = length / 4 - 1;
        Self {
            cdw10: (u32::from(page) | dwords << 16).into(),
            cdw11: (dwords >> 16).into(),
            cdw12: (offset as u32).into(),
            cdw13: ((offset >> 32) as u32).into(),
            ..Self::new(opcode::admin::GET_LOG_PAGE, nsid)
        }
    }

    #[inline]
    pub fn fuse(&self) -> Fuse {
        match self.flags & 3 {
            0 => Fuse::None,
            1 => Fuse::First,
            2 => Fuse::Second,
            _ => Fuse::Reserved,
        }
    }

    /// 0 is PRPs, which no fabric has; 1 and 2 are SGLs.
    #[inline]
    pub fn psdt(&self) -> u8 {
        self.flags >> 6
    }

    #[inline]
    pub fn sgl(&self) -> Sgl {
        self.descriptor.parse()
    }

    #[inline]
    pub fn set_sgl(&mut self, sgl: Sgl) {
        self.descriptor = sgl.into();
    }

    /// The fabrics command type, if this is a fabrics command.
    #[inline]
    pub fn fabrics_type(&self) -> Option<u8> {
        (self.opcode == opcode::FABRICS).then_some(self.nsid.get() as u8)
    }

    #[inline]
    pub fn direction(&self) -> Direction {
        Direction::of(self.fabrics_type().unwrap_or(self.opcode))
    }

    /// Whether an admin command may have an NSID other than 0. Logs and features have rules of their own.
    pub fn admin_takes_nsid(&self) -> bool {
        use opcode::admin::{ABORT, ASYNC_EVENT_REQUEST, IDENTIFY, KEEP_ALIVE};
        match self.opcode {
            ABORT | ASYNC_EVENT_REQUEST | KEEP_ALIVE => false,
            IDENTIFY => !matches!(self.identify_cns(), cns::CONTROLLER | cns::COMMAND_SET_CONTROLLER),
            _ => true,
        }
    }

    /// The first block of a Read, Write, Compare, Verify or Write Zeroes, or of a Copy's destination.
    #[inline]
    pub fn lba(&self) -> u64 {
        join(self.cdw10, self.cdw11)
    }

    /// How many blocks it covers: at least one.
    #[inline]
    pub fn blocks(&self) -> u32 {
        (self.cdw12.get() & 0xffff) + 1
    }

    #[inline]
    pub fn force_unit_access(&self) -> bool {
        self.cdw12.get() & Self::FORCE_UNIT_ACCESS != 0
    }

    #[inline]
    pub fn write_zeroes_deallocates(&self) -> bool {
        self.cdw12.get() & Self::WRITE_ZEROES_DEALLOCATE != 0
    }

    /// How many [`DsmRange`]s a Dataset Management command carries: 1 to 256.
    #[inline]
    pub fn dsm_ranges(&self) -> usize {
        usize::from(self.cdw10.get() as u8) + 1
    }

    #[inline]
    pub fn dsm_deallocates(&self) -> bool {
        self.cdw11.get() & Self::DSM_DEALLOCATE != 0
    }

    /// How many source ranges a Copy carries: 1 to 256.
    #[inline]
    pub fn copy_ranges(&self) -> usize {
        usize::from(self.cdw12.get() as u8) + 1
    }

    /// The format of those ranges. [`CopyRange`] is 0.
    #[inline]
    pub fn copy_format(&self) -> u8 {
        (self.cdw12.get() >> 8) as u8 & 0xf
    }

    #[inline]
    pub fn identify_cns(&self) -> u8 {
        self.cdw10.get() as u8
    }

    /// The command set that an Identify asks about; 0 is NVM.
    #[inline]
    pub fn identify_csi(&self) -> u8 {
        (self.cdw11.get() >> 24) as u8
    }

    #[inline]
    pub fn log_page(&self) -> u8 {
        self.cdw10.get() as u8
    }

    /// Whether the ANA log is wanted without its NSIDs.
    #[inline]
    pub fn log_groups_only(&self) -> bool {
        self.cdw10.get() & 1 << 8 != 0
    }

    /// Whether reading the log page leaves its asynchronous event masked.
    #[inline]
    pub fn log_retains_event(&self) -> bool {
        self.cdw10.get() & 1 << 15 != 0
    }

    /// In bytes.
    #[inline]
    pub fn log_length(&self) -> u64 {
        (u64::from(self.cdw10.get() >> 16 | self.cdw11.get() << 16) + 1) * 4
    }

    #[inline]
    pub fn log_offset(&self) -> u64 {
        join(self.cdw12, self.cdw13)
    }

    #[inline]
    pub fn feature(&self) -> u8 {
        self.cdw10.get() as u8
    }

    /// Which value Get Features asks for: one of [`feature::select`](super::feature::select).
    #[inline]
    pub fn feature_select(&self) -> u8 {
        (self.cdw10.get() >> 8) as u8 & 7
    }

    /// Whether Set Features asks for the value to be saved.
    #[inline]
    pub fn feature_saves(&self) -> bool {
        self.cdw10.get() >> 31 != 0
    }

    /// The queue and the command that an Abort names.
    #[inline]
    pub fn abort_target(&self) -> (u16, u16) {
        (self.cdw10.get() as u16, (self.cdw10.get() >> 16) as u16)
    }
}

#[inline]
pub(super) fn join(low: U32, high: U32) -> u64 {
    u64::from(low.get()) | u64::from(high.get()) << 32
}

layout! {
    /// An SGL descriptor as it is on the wire; see [`Sgl`].
    pub struct SglDescriptor[16] {
        pub address: U64,
        /// The length from bit 0, a keyed descriptor's key from bit 24, and the identifier from bit 56.
        pub rest: U64,
    }
}

/// Where a command's data is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sgl {
    /// In the capsule, `offset` bytes after the command.
    InCapsule { offset: u64, length: u32 },
    /// In the host's memory, reached by RDMA. `length` has 24 bits.
    Keyed { address: u64, length: u32, key: u32, invalidate: bool },
    /// In NVMe/TCP data PDUs.
    Transport { length: u32 },
    /// Any other type and subtype. `identifier` 0 with `length` 0 is an empty data block.
    Other { identifier: u8, length: u32 },
}

impl Sgl {
    pub const KEYED_LENGTH_MAX: u32 = (1 << 24) - 1;

    const IN_CAPSULE: u8 = 0x01;
    const KEYED: u8 = 0x40;
    const KEYED_INVALIDATE: u8 = 0x4f;
    const TRANSPORT: u8 = 0x5a;

    #[inline]
    pub fn length(self) -> u32 {
        match self {
            Self::InCapsule { length, .. }
            | Self::Keyed { length, .. }
            | Self::Transport { length }
            | Self::Other { length, .. } => length,
        }
    }
}

impl SglDescriptor {
    #[inline]
    pub fn parse(&self) -> Sgl {
        let (address, rest) = (self.address.get(), self.rest.get());
        let length = rest as u32;
        match (rest >> 56) as u8 {
            identifier @ (Sgl::KEYED | Sgl::KEYED_INVALIDATE) => Sgl::Keyed {
                address,
                length: length & Sgl::KEYED_LENGTH_MAX,
                key: (rest >> 24) as u32,
                invalidate: identifier == Sgl::KEYED_INVALIDATE,
            },
            Sgl::IN_CAPSULE => Sgl::InCapsule { offset: address, length },
            Sgl::TRANSPORT => Sgl::Transport { length },
            identifier => Sgl::Other { identifier, length },
        }
    }
}

impl From<Sgl> for SglDescriptor {
    #[inline]
    fn from(sgl: Sgl) -> Self {
        let (identifier, address, middle) = match sgl {
            Sgl::InCapsule { offset, length } => (Sgl::IN_CAPSULE, offset, u64::from(length)),
            Sgl::Keyed { address, length, key, invalidate } => {
                debug_assert!(length <= Sgl::KEYED_LENGTH_MAX);
                let identifier = if invalidate { Sgl::KEYED_INVALIDATE } else { Sgl::KEYED };
                (identifier, address, u64::from(length) | u64::from(key) << 24)
            }
            Sgl::Transport { length } => (Sgl::TRANSPORT, 0, u64::from(length)),
            Sgl::Other { identifier, length } => (identifier, 0, u64::from(length)),
        };
        Self { address: address.into(), rest: (middle | u64::from(identifier) << 56).into() }
    }
}

layout! {
    /// One range of a Dataset Management command.
    pub struct DsmRange[16] {
        pub attributes: U32,
        /// A plain count: zero means no blocks.
        pub blocks: U32,
        pub lba: U64,
    }
}

layout! {
    /// One source range of a Copy command, in format 0.
    pub struct CopyRange[32] {
        pub reserved0: [u8; 8],
        pub lba: U64,
        /// One less than its blocks.
        pub nlb: U16,
        pub reserved18: [u8; 6],
        /// The tags that end-to-end protection expects.
        pub protection: [u8; 8],
    }
}

impl CopyRange {
    #[inline]
    pub fn blocks(&self) -> u32 {
        u32::from(self.nlb.get()) + 1
    }
}
