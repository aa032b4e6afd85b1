//! Feature identifiers, for Get Features and Set Features.

pub const ARBITRATION: u8 = 0x01;
pub const POWER_MANAGEMENT: u8 = 0x02;
pub const TEMPERATURE_THRESHOLD: u8 = 0x04;
pub const ERROR_RECOVERY: u8 = 0x05;
pub const VOLATILE_WRITE_CACHE: u8 = 0x06;
pub const NUMBER_OF_QUEUES: u8 = 0x07;
pub const WRITE_ATOMICITY: u8 = 0x0a;
pub const ASYNC_EVENT_CONFIGURATION: u8 = 0x0b;
pub const TIMESTAMP: u8 = 0x0e;
pub const KEEP_ALIVE_TIMER: u8 = 0x0f;
pub const HOST_IDENTIFIER: u8 = 0x81;
pub const RESERVATION_NOTIFICATION_MASK: u8 = 0x82;
pub const RESERVATION_PERSISTENCE: u8 = 0x83;
/// Our own: see [`crate::claim`].
pub const CLAIM: u8 = 0xc0;

/// Which value Get Features returns.
pub mod select {
    pub const CURRENT: u8 = 0;
    pub const DEFAULT: u8 = 1;
    pub const SAVED: u8 = 2;
    pub const CAPABILITIES: u8 = 3;
}

/// The result of [`select::CAPABILITIES`].
pub mod capability {
    pub const PER_NAMESPACE: u32 = 1 << 1;
    pub const CHANGEABLE: u32 = 1 << 2;
}

/// The value of [`NUMBER_OF_QUEUES`] for `count` I/O queues, at least one.
pub const fn queues_value(count: u16) -> u32 {
    (count as u32 - 1) * 0x1_0001
}

/// The I/O queues that a [`NUMBER_OF_QUEUES`] value allows: on a fabric they come in pairs.
pub fn queues_count(value: u32) -> u32 {
    (value & 0xffff).min(value >> 16) + 1
}
