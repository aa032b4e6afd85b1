//! The reservation commands' fields and data, and the notification log (NVMe base specification, "Reservations").

use zerocopy::little_endian::{U16, U32, U64};

use super::Command;

/// Identify Namespace's `rescap`: persistence through power loss, all six types, and IEKEY as in NVMe 1.3 and later.
pub const ALL_CAPABILITIES: u8 = 0xff;

/// The actions of Reservation Register.
pub mod register {
    pub const REGISTER: u8 = 0;
    pub const UNREGISTER: u8 = 1;
    pub const REPLACE: u8 = 2;
}

/// The actions of Reservation Acquire.
pub mod acquire {
    pub const ACQUIRE: u8 = 0;
    pub const PREEMPT: u8 = 1;
    pub const PREEMPT_AND_ABORT: u8 = 2;
}

/// The actions of Reservation Release.
pub mod release {
    pub const RELEASE: u8 = 0;
    pub const CLEAR: u8 = 1;
}

/// What Reservation Register does to persistence through power loss.
pub mod persistence {
    pub const UNCHANGED: u8 = 0;
    pub const OFF: u8 = 2;
    pub const ON: u8 = 3;
}

/// `cdw10` of Register, Acquire and Release. Their data is the current key and, but for Release, a second one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Fields {
    pub action: u8,
    pub ignores_key: bool,
    /// Of Acquire and Release.
    pub kind: u8,
    /// Of Register.
    pub persistence: u8,
}

impl Fields {
    pub fn parse(command: &Command) -> Self {
        let word = command.cdw10.get();
        Self {
            action: word as u8 & 7,
            ignores_key: word & 1 << 3 != 0,
            kind: (word >> 8) as u8,
            persistence: (word >> 30) as u8,
        }
    }
}

/// The fields of Reservation Report.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Report {
    pub length: u64,
    /// With 128-bit host identifiers.
    pub is_extended: bool,
}

impl Report {
    pub fn parse(command: &Command) -> Self {
        Self { length: (u64::from(command.cdw10.get()) + 1) * 4, is_extended: command.cdw11.get() & 1 == 1 }
    }
}

layout! {
    /// The start of an extended report; its entries follow.
    pub struct ReportHeader[64] {
        pub generation: U32,
        /// 0 if nobody holds a reservation.
        pub kind: u8,
        pub entries: U16,
        pub reserved7: [u8; 2],
        pub persists: u8,
        pub reserved10: [u8; 54],
    }
}

layout! {
    /// One registrant of an extended report.
    pub struct ReportEntry[64] {
        pub controller_id: U16,
        pub is_holder: u8,
        pub reserved3: [u8; 5],
        pub key: U64,
        pub host_id: [u8; 16],
        pub reserved32: [u8; 32],
    }
}

/// Its number is its type in the log, and its bit in the notification mask.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Notice {
    RegistrationPreempted = 1,
    ReservationReleased = 2,
    ReservationPreempted = 3,
}

impl Notice {
    pub const ALL_MASKED: u8 = 0b1110;
}

layout! {
    /// The reservation notification log, which shows the oldest notice, or zeros.
    pub struct Notification[64] {
        pub count: U64,
        pub notice: u8,
        /// How many more there are to read.
        pub available: u8,
        pub reserved10: [u8; 2],
        pub nsid: U32,
        pub reserved16: [u8; 48],
    }
}
