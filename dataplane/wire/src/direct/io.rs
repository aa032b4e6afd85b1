//! The I/O message, as DOCA 3.1.0 lays it out.

use zerocopy::big_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use super::Code;

pub mod kind {
    pub const RESULT: u32 = 0;
    pub const READ: u32 = 1;
    pub const WRITE: u32 = 2;
    /// Ours.
    pub const FLUSH: u32 = 3;
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Message {
    pub kind: U32,
    pub correlation: U32,
    pub user_data: U64,
    pub code: U32,
    pub length: U32,
    pub buffer_offset: U64,
    pub storage_offset: U64,
    /// Ours: the [`Cause`] of a failure, as one code covers many.
    pub cause: U32,
    /// Ours: with [`OWN_KEYS`](super::feature::OWN_KEYS), the remote key of its buffer.
    pub key: U32,
    pub reserved: [u8; 16],
}

const _: () = assert!(size_of::<Message>() == Message::SIZE);

impl Message {
    pub const SIZE: usize = 64;
    pub const SHORT_SIZE: usize = std::mem::offset_of!(Self, code);
    /// Set in the correlation id of a bare write. The other bits count the earlier ones of its queue pair.
    pub const BARE: u32 = 1 << 31;

    /// What a bare write stands for, after `earlier` others.
    #[inline]
    pub fn bare_write(earlier: u32, storage_offset: u64, length: u32) -> Self {
        Self {
            kind: kind::WRITE.into(),
            correlation: (Self::BARE | earlier).into(),
            length: length.into(),
            storage_offset: storage_offset.into(),
            ..Self::default()
        }
    }

    /// The reply to this request.
    #[inline]
    pub fn answered(self, failure: Option<Cause>) -> Self {
        let (code, cause) = failure.map_or((Code::SUCCESS, 0), |cause| (cause.code(), cause as u32));
        Self { kind: kind::RESULT.into(), code: code.0.into(), cause: cause.into(), ..self }
    }
}

macro_rules! causes {
    ($($name:ident = $number:literal $code:ident $text:literal,)*) => {
        /// Why a request failed.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
        pub enum Cause {
            $(#[error($text)] $name = $number,)*
        }

        impl Cause {
            pub fn from_number(number: u32) -> Option<Self> {
                match number {
                    $($number => Some(Self::$name),)*
                    _ => None,
                }
            }

            pub fn code(self) -> Code {
                match self {
                    $(Self::$name => Code::$code,)*
                }
            }
        }
    };
}

causes! {
    UnknownKind = 1 INVALID_VALUE "the request is not a read, a write or a flush",
    NotWholeBlocks = 2 INVALID_VALUE "the range is not one or more whole blocks",
    TooLong = 3 TOO_BIG "the transfer is longer than the target allows",
    OutsideVolume = 4 INVALID_VALUE "the range reaches outside the volume",
    OutsideBuffer = 5 INVALID_VALUE "the range reaches outside the session's memory",
    StrayData = 6 INVALID_VALUE "the bytes after the message are not a write's data, or are too many",
    NotStarted = 7 BAD_STATE "the session has not been started, or has lost its volume",
    ReadOnly = 8 NOT_PERMITTED "the volume is read-only",
    NoSpace = 9 FULL "the backing store is full",
    Backend = 10 IO_FAILED "the backing store failed",
    Reserved = 11 NOT_PERMITTED "an NVMe host has reserved the volume",
}
