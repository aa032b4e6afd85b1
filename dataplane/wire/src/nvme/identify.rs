//! What the Identify command returns. Fields have the specification's abbreviations, as nvme-cli shows them.

use zerocopy::little_endian::{U16, U32, U64, U128};

/// The length of every Identify answer.
pub const LENGTH: usize = 4096;

/// What Identify is asked for.
pub mod cns {
    pub const NAMESPACE: u8 = 0x00;
    pub const CONTROLLER: u8 = 0x01;
    /// Up to 1,024 four-byte identifiers above the command's NSID, in order.
    pub const ACTIVE_NAMESPACES: u8 = 0x02;
    pub const NAMESPACE_DESCRIPTORS: u8 = 0x03;
    pub const COMMAND_SET_NAMESPACE: u8 = 0x05;
    pub const COMMAND_SET_CONTROLLER: u8 = 0x06;
}

layout! {
    /// Identify Controller.
    pub struct Controller[LENGTH] {
        pub vid: U16,
        pub ssvid: U16,
        pub sn: [u8; 20],
        pub mn: [u8; 40],
        pub fr: [u8; 8],
        pub rab: u8,
        pub ieee: [u8; 3],
        pub cmic: u8,
        /// The largest transfer, as a power of two of the smallest page; 0 is no limit.
        pub mdts: u8,
        pub cntlid: U16,
        pub ver: U32,
        pub rtd3r: U32,
        pub rtd3e: U32,
        pub oaes: U32,
        pub ctratt: U32,
        pub reserved100: [u8; 11],
        pub cntrltype: u8,
        pub fguid: [u8; 16],
        pub crdt: [U16; 3],
        pub reserved134: [u8; 122],
        pub oacs: U16,
        pub acl: u8,
        pub aerl: u8,
        pub frmw: u8,
        pub lpa: u8,
        pub elpe: u8,
        pub npss: u8,
        pub avscc: u8,
        pub apsta: u8,
        pub wctemp: U16,
        pub cctemp: U16,
        pub reserved270: [u8; 10],
        pub tnvmcap: U128,
        pub unvmcap: U128,
        pub reserved312: [u8; 8],
        /// Keep-alive granularity, in 100 ms.
        pub kas: U16,
        pub reserved322: [u8; 20],
        pub anatt: u8,
        pub anacap: u8,
        pub anagrpmax: U32,
        pub nanagrpid: U32,
        pub reserved352: [u8; 160],
        pub sqes: u8,
        pub cqes: u8,
        pub maxcmd: U16,
        pub nn: U32,
        pub oncs: U16,
        pub fuses: U16,
        pub fna: u8,
        pub vwc: u8,
        pub awun: U16,
        pub awupf: U16,
        pub nvscc: u8,
        pub nwpc: u8,
        pub acwu: U16,
        /// A bit for each format of Copy's source ranges.
        pub ocfs: U16,
        pub sgls: U32,
        pub mnan: U32,
        pub reserved544: [u8; 224],
        pub subnqn: [u8; 256],
        pub reserved1024: [u8; 768],
        /// An I/O command capsule's size, command included, in 16 bytes.
        pub ioccsz: U32,
        /// An I/O response capsule's size, in 16 bytes.
        pub iorcsz: U32,
        pub icdoff: U16,
        pub fcatt: u8,
        pub msdbd: u8,
        pub ofcs: U16,
        pub dctype: u8,
        pub reserved1807: [u8; 241],
        pub psd: [[u8; 32]; 32],
        pub vendor: [u8; 1024],
    }
}
offsets!(Controller {
    mdts: 77,
    cntrltype: 111,
    oacs: 256,
    tnvmcap: 280,
    kas: 320,
    anatt: 342,
    sqes: 512,
    sgls: 536,
    subnqn: 768,
    ioccsz: 1792,
    psd: 2048,
});

impl Controller {
    pub const CMIC_MULTI_PORT: u8 = 1;
    pub const CMIC_MULTI_CONTROLLER: u8 = 1 << 1;
    pub const CMIC_ANA: u8 = 1 << 3;
    pub const ANACAP_OPTIMIZED: u8 = 1;
    pub const ANACAP_INACCESSIBLE: u8 = 1 << 2;
    pub const ANACAP_GROUPS_FIXED: u8 = 1 << 6;
    pub const CTRATT_HOST_ID_128: u32 = 1;
    pub const TYPE_IO: u8 = 1;
    pub const TYPE_DISCOVERY: u8 = 2;
    pub const FRMW_ONE_READ_ONLY_SLOT: u8 = 1 | 1 << 1;
    pub const LPA_SMART_PER_NAMESPACE: u8 = 1;
    pub const LPA_EFFECTS: u8 = 1 << 1;
    pub const LPA_EXTENDED_DATA: u8 = 1 << 2;
    pub const SQES_64: u8 = 0x66;
    pub const CQES_16: u8 = 0x44;
    pub const ONCS_COMPARE: u16 = 1;
    pub const ONCS_DATASET_MANAGEMENT: u16 = 1 << 2;
    pub const ONCS_WRITE_ZEROES: u16 = 1 << 3;
    pub const ONCS_FEATURE_SELECT: u16 = 1 << 4;
    pub const ONCS_RESERVATIONS: u16 = 1 << 5;
    pub const ONCS_VERIFY: u16 = 1 << 7;
    pub const ONCS_COPY: u16 = 1 << 8;
    pub const OCFS_FORMAT_0: u16 = 1;
    pub const FUSES_COMPARE_AND_WRITE: u16 = 1;
    pub const VWC_PRESENT: u8 = 1;
    pub const VWC_NO_FLUSH_ALL: u8 = 2 << 1;
    pub const SGLS_SUPPORTED: u32 = 1;
    pub const SGLS_KEYED: u32 = 1 << 2;
    pub const SGLS_LONGER_THAN_DATA: u32 = 1 << 18;
    pub const SGLS_OFFSET: u32 = 1 << 20;
    pub const SGLS_TRANSPORT: u32 = 1 << 21;

    /// Bytes of data that an I/O command capsule can carry.
    pub fn in_capsule_bytes(&self) -> u32 {
        self.ioccsz.get().saturating_mul(16).saturating_sub(super::Command::SIZE as u32)
    }
}

layout! {
    /// One block format of a namespace.
    pub struct LbaFormat[4] {
        /// Metadata bytes in each block.
        pub ms: U16,
        /// The block size as a power of two.
        pub lbads: u8,
        pub rp: u8,
    }
}

layout! {
    /// Identify Namespace. All zeros for a namespace that is not active.
    pub struct Namespace[LENGTH] {
        pub nsze: U64,
        pub ncap: U64,
        pub nuse: U64,
        pub nsfeat: u8,
        pub nlbaf: u8,
        pub flbas: u8,
        pub mc: u8,
        pub dpc: u8,
        pub dps: u8,
        pub nmic: u8,
        pub rescap: u8,
        pub fpi: u8,
        pub dlfeat: u8,
        pub nawun: U16,
        pub nawupf: U16,
        pub nacwu: U16,
        pub nabsn: U16,
        pub nabo: U16,
        pub nabspf: U16,
        pub noiob: U16,
        pub nvmcap: U128,
        pub npwg: U16,
        pub npwa: U16,
        pub npdg: U16,
        pub npda: U16,
        pub nows: U16,
        /// The most blocks in one source range of a Copy.
        pub mssrl: U16,
        /// The most blocks in a Copy.
        pub mcl: U32,
        /// One less than the most source ranges.
        pub msrc: u8,
        pub reserved81: [u8; 11],
        pub anagrpid: U32,
        pub reserved96: [u8; 3],
        pub nsattr: u8,
        pub nvmsetid: U16,
        pub endgid: U16,
        pub nguid: [u8; 16],
        pub eui64: [u8; 8],
        pub lbaf: [LbaFormat; 64],
        pub vendor: [u8; 3712],
    }
}
offsets!(Namespace { dlfeat: 33, nvmcap: 48, mssrl: 74, anagrpid: 92, nguid: 104, lbaf: 128 });

impl Namespace {
    pub const NSFEAT_THIN: u8 = 1;
    /// The fields from `nawun` to `nabspf` are in use.
    pub const NSFEAT_ATOMIC_UNITS: u8 = 1 << 1;
    /// The fields from `npwg` to `nows` are in use.
    pub const NSFEAT_PREFERRED_UNITS: u8 = 1 << 4;
    pub const NMIC_SHARED: u8 = 1;
    pub const DLFEAT_READS_ZEROS: u8 = 1;
    pub const DLFEAT_WRITE_ZEROES_DEALLOCATES: u8 = 1 << 3;
    pub const NSATTR_WRITE_PROTECTED: u8 = 1;

    /// The format in use. Its index is split over bits 0-3 and 5-6 of `flbas`.
    pub fn format(&self) -> LbaFormat {
        self.lbaf[usize::from(self.flbas & 0x0f | self.flbas >> 1 & 0x30)]
    }
}

layout! {
    /// The NVM command set's Identify Controller. Zero states no limit.
    pub struct NvmController[LENGTH] {
        /// The largest Verify, in the units of `mdts`.
        pub vsl: u8,
        /// Likewise for Write Zeroes.
        pub wzsl: u8,
        pub reserved2: [u8; 4094],
    }
}

/// One entry of the namespace identification descriptor list.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Descriptor {
    Eui64([u8; 8]),
    Nguid([u8; 16]),
    Uuid([u8; 16]),
    /// 0 is NVM.
    CommandSet(u8),
}

impl Descriptor {
    /// The UUID in a list, or else the NGUID or the EUI-64, padded with zeros.
    pub fn identifier_in(mut list: &[u8]) -> Option<[u8; 16]> {
        let entries = std::iter::from_fn(|| {
            let [kind @ 1..=255, length, _, _, rest @ ..] = list else { return None };
            let (value, rest) = rest.split_at_checked(usize::from(*length))?;
            list = rest;
            Some((*kind, value))
        });
        let (_, value) =
            entries.filter(|(kind, value)| *kind <= 3 && value.iter().any(|byte| *byte != 0)).max()?;
        let mut identifier = [0; 16];
        identifier.get_mut(..value.len())?.copy_from_slice(value);
        Some(identifier)
    }

    /// Writes a list at the start of a zeroed Identify answer.
    pub fn write_list(list: &[Self], mut answer: &mut [u8]) {
        for descriptor in list {
            let (kind, value): (u8, &[u8]) = match descriptor {
                Self::Eui64(value) => (1, value),
                Self::Nguid(value) => (2, value),
                Self::Uuid(value) => (3, value),
                Self::CommandSet(value) => (4, std::slice::from_ref(value)),
            };
            let (entry, rest) = answer.split_at_mut(4 + value.len());
            entry[..4].copy_from_slice(&[kind, value.len() as u8, 0, 0]);
            entry[4..].copy_from_slice(value);
            answer = rest;
        }
    }
}
