//! Opcodes, and the headers that each one carries (9.2.1).

use super::{BTH_BYTES, ICRC_BYTES};

/// A supported opcode in the low byte, and its properties above.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Opcode(u16);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operation {
    Send,
    Write,
    Read,
    ReadResponse,
    Acknowledge,
    Datagram,
    Congestion,
}

const FIRST: u16 = 1 << 8;
const LAST: u16 = 1 << 9;
const ONLY: u16 = FIRST | LAST;
const RETH: u16 = 1 << 10;
const AETH: u16 = 1 << 11;
const IMMEDIATE: u16 = 1 << 12;
const INVALIDATE: u16 = 1 << 13;
const DETH: u16 = 1 << 14;

macro_rules! opcodes {
    ($($name:ident = $code:literal, $operation:ident, $properties:expr;)*) => {
        impl Opcode {
            $(pub const $name: Self = Self($code | $properties);)*

            #[inline]
            pub const fn from_code(code: u8) -> Option<Self> {
                match code {
                    $($code => Some(Self::$name),)*
                    _ => None,
                }
            }

            #[inline]
            pub const fn operation(self) -> Operation {
                match self.code() {
                    $($code => Operation::$operation,)*
                    _ => unreachable!(),
                }
            }
        }
    };
}

opcodes! {
    SEND_FIRST = 0x00, Send, FIRST;
    SEND_MIDDLE = 0x01, Send, 0;
    SEND_LAST = 0x02, Send, LAST;
    SEND_LAST_IMMEDIATE = 0x03, Send, LAST | IMMEDIATE;
    SEND_ONLY = 0x04, Send, ONLY;
    SEND_ONLY_IMMEDIATE = 0x05, Send, ONLY | IMMEDIATE;
    WRITE_FIRST = 0x06, Write, FIRST | RETH;
    WRITE_MIDDLE = 0x07, Write, 0;
    WRITE_LAST = 0x08, Write, LAST;
    WRITE_LAST_IMMEDIATE = 0x09, Write, LAST | IMMEDIATE;
    WRITE_ONLY = 0x0a, Write, ONLY | RETH;
    WRITE_ONLY_IMMEDIATE = 0x0b, Write, ONLY | RETH | IMMEDIATE;
    READ = 0x0c, Read, ONLY | RETH;
    READ_RESPONSE_FIRST = 0x0d, ReadResponse, FIRST | AETH;
    READ_RESPONSE_MIDDLE = 0x0e, ReadResponse, 0;
    READ_RESPONSE_LAST = 0x0f, ReadResponse, LAST | AETH;
    READ_RESPONSE_ONLY = 0x10, ReadResponse, ONLY | AETH;
    ACKNOWLEDGE = 0x11, Acknowledge, ONLY | AETH;
    SEND_LAST_INVALIDATE = 0x16, Send, LAST | INVALIDATE;
    SEND_ONLY_INVALIDATE = 0x17, Send, ONLY | INVALIDATE;
    DATAGRAM = 0x64, Datagram, ONLY | DETH;
    CONGESTION = 0x81, Congestion, ONLY;
}

impl Opcode {
    #[inline]
    pub const fn code(self) -> u8 {
        self.0 as u8
    }

    #[inline]
    pub const fn is_first(self) -> bool {
        self.0 & FIRST != 0
    }

    #[inline]
    pub const fn is_last(self) -> bool {
        self.0 & LAST != 0
    }

    #[inline]
    pub const fn has_immediate(self) -> bool {
        self.0 & IMMEDIATE != 0
    }

    #[inline]
    pub const fn has_invalidate(self) -> bool {
        self.0 & INVALIDATE != 0
    }

    #[inline]
    pub(super) const fn has_remote(self) -> bool {
        self.0 & RETH != 0
    }

    #[inline]
    pub(super) const fn has_syndrome(self) -> bool {
        self.0 & AETH != 0
    }

    #[inline]
    pub(super) const fn has_word(self) -> bool {
        self.0 & (IMMEDIATE | INVALIDATE | DETH) != 0
    }

    /// The UDP payload's length for a packet that carries `payload` bytes.
    #[inline]
    pub const fn packet_bytes(self, payload: usize) -> usize {
        let words = 4 * self.has_remote() as usize
            + self.has_syndrome() as usize
            + self.has_word() as usize
            + (self.0 & DETH != 0) as usize;
        BTH_BYTES + 4 * words + payload.next_multiple_of(4) + ICRC_BYTES
    }
}
