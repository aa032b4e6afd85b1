//! Asynchronous events.

use super::log;

/// In Identify Controller's `oaes`, and in the Asynchronous Event Configuration feature.
pub const ENABLE_NAMESPACE_CHANGED: u32 = 1 << 8;
pub const ENABLE_ANA_CHANGED: u32 = 1 << 11;
pub const ENABLE_DISCOVERY_CHANGED: u32 = 1 << 31;

/// What an Asynchronous Event Request completes with.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AsyncEvent {
    pub kind: u8,
    pub information: u8,
    /// The page whose reading clears the event.
    pub log_page: u8,
}

impl AsyncEvent {
    pub const KIND_NOTICE: u8 = 2;
    pub const KIND_COMMAND_SET: u8 = 6;

    pub const NAMESPACE_CHANGED: Self = Self::notice(0x00, log::page::CHANGED_NAMESPACES);
    pub const ANA_CHANGED: Self = Self::notice(0x03, log::page::ANA);
    pub const DISCOVERY_CHANGED: Self = Self::notice(0xf0, log::page::DISCOVERY);
    pub const RESERVATION_LOG_AVAILABLE: Self =
        Self { kind: Self::KIND_COMMAND_SET, information: 0, log_page: log::page::RESERVATION_NOTIFICATION };

    const fn notice(information: u8, log_page: u8) -> Self {
        Self { kind: Self::KIND_NOTICE, information, log_page }
    }

    pub const fn result(self) -> u64 {
        self.kind as u64 | (self.information as u64) << 8 | (self.log_page as u64) << 16
    }

    pub const fn parse(result: u64) -> Self {
        Self { kind: result as u8 & 7, information: (result >> 8) as u8, log_page: (result >> 16) as u8 }
    }
}
