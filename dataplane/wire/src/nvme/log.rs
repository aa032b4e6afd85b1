//! Log pages.

use zerocopy::little_endian::{U16, U32, U64, U128};

/// Log page identifiers.
pub mod page {
    pub const SUPPORTED: u8 = 0x00;
    pub const ERROR: u8 = 0x01;
    pub const SMART: u8 = 0x02;
    pub const FIRMWARE_SLOT: u8 = 0x03;
    pub const CHANGED_NAMESPACES: u8 = 0x04;
    pub const EFFECTS: u8 = 0x05;
    pub const ANA: u8 = 0x0c;
    pub const DISCOVERY: u8 = 0x70;
    pub const RESERVATION_NOTIFICATION: u8 = 0x80;
}

layout! {
    /// One entry of the error log, which has the newest first.
    pub struct ErrorEntry[64] {
        /// Counts from 1; 0 marks an unused entry.
        pub count: U64,
        pub sq_id: U16,
        pub cid: U16,
        pub status_field: U16,
        /// 0xffff if no one parameter was at fault.
        pub parameter_location: U16,
        pub lba: U64,
        pub nsid: U32,
        pub vendor_page: u8,
        pub transport: u8,
        pub reserved30: [u8; 2],
        pub command_specific: U64,
        pub transport_specific: U16,
        pub reserved42: [u8; 22],
    }
}

layout! {
    /// SMART and health information.
    pub struct Smart[512] {
        pub critical_warning: u8,
        pub temperature_kelvin: U16,
        pub available_spare: u8,
        pub available_spare_threshold: u8,
        pub percentage_used: u8,
        pub reserved6: [u8; 26],
        /// In [`Smart::DATA_UNIT_BYTES`], rounded up.
        pub data_units_read: U128,
        pub data_units_written: U128,
        pub host_reads: U128,
        pub host_writes: U128,
        pub busy_minutes: U128,
        pub power_cycles: U128,
        pub power_on_hours: U128,
        pub unsafe_shutdowns: U128,
        pub media_errors: U128,
        pub error_log_entries: U128,
        pub reserved192: [u8; 320],
    }
}
offsets!(Smart { data_units_read: 32, error_log_entries: 176 });

impl Smart {
    pub const DATA_UNIT_BYTES: u64 = 512_000;
}

layout! {
    /// Firmware slot information.
    pub struct FirmwareSlots[512] {
        /// The running slot, from 1.
        pub active: u8,
        pub reserved1: [u8; 7],
        pub revisions: [[u8; 8]; 7],
        pub reserved64: [u8; 448],
    }
}

layout! {
    /// Namespaces that changed since the page was last read, in order; `NSID_ALL` first means too many.
    pub struct ChangedNamespaces[4096] {
        pub nsids: [U32; 1024],
    }
}

layout! {
    /// Commands supported and their effects, by opcode.
    pub struct Effects[4096] {
        pub admin: [U32; 256],
        pub io: [U32; 256],
        pub reserved2048: [u8; 2048],
    }
}

impl Effects {
    pub const SUPPORTED: u32 = 1;
    pub const CHANGES_BLOCKS: u32 = 1 << 1;
}

layout! {
    /// The start of the Asymmetric Namespace Access log; its groups follow, in ascending order.
    pub struct AnaHeader[16] {
        pub change_count: U64,
        pub groups: U16,
        pub reserved10: [u8; 6],
    }
}

layout! {
    /// One group of that log; its NSIDs follow.
    pub struct AnaGroup[32] {
        pub id: U32,
        pub namespaces: U32,
        /// Zero if it is not counted.
        pub change_count: U64,
        pub state: u8,
        pub reserved17: [u8; 15],
    }
}

impl AnaGroup {
    pub const OPTIMIZED: u8 = 1;
    pub const INACCESSIBLE: u8 = 3;
}

layout! {
    /// The start of the discovery log; its entries follow.
    pub struct DiscoveryHeader[1024] {
        pub generation: U64,
        pub records: U64,
        pub format: U16,
        pub reserved18: [u8; 1006],
    }
}

layout! {
    /// One way to reach one subsystem.
    pub struct DiscoveryEntry[1024] {
        pub trtype: u8,
        pub adrfam: u8,
        pub subtype: u8,
        pub treq: u8,
        pub portid: U16,
        pub cntlid: U16,
        /// The most entries that an admin queue may have.
        pub asqsz: U16,
        pub eflags: U16,
        pub reserved12: [u8; 20],
        /// The port, in decimal and padded with spaces.
        pub trsvcid: [u8; 32],
        pub reserved64: [u8; 192],
        pub subnqn: [u8; 256],
        /// The address, padded with spaces.
        pub traddr: [u8; 256],
        /// Transport specific; all zeros for TCP without TLS.
        pub tsas: [u8; 256],
    }
}
offsets!(DiscoveryEntry { trsvcid: 32, subnqn: 256, tsas: 768 });

impl DiscoveryEntry {
    pub const TRTYPE_RDMA: u8 = 1;
    pub const TRTYPE_TCP: u8 = 3;
    pub const ADRFAM_IPV4: u8 = 1;
    pub const ADRFAM_IPV6: u8 = 2;
    pub const SUBTYPE_REFERRAL: u8 = 1;
    pub const SUBTYPE_NVM: u8 = 2;
    pub const TREQ_SECURE_CHANNEL_REQUIRED: u8 = 1;
    pub const TREQ_FLOW_CONTROL_OPTIONAL: u8 = 1 << 2;
    /// The first byte of `tsas` for TCP.
    pub const SECTYPE_TLS_1_3: u8 = 2;

    /// `tsas` for a reliable connection over RoCEv2, set up by RDMA CM.
    pub const TSAS_ROCE_V2: [u8; 256] = {
        let mut tsas = [0; 256];
        (tsas[0], tsas[1], tsas[2]) = (1, 4, 1);
        tsas
    };
}
