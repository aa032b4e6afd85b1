//! Direct block sessions: the formats of DOCA's storage target, and our additions. All is big-endian.
//! `docs/reference/direct.md` specifies them.

mod connect_request;
mod control;
mod io;
#[cfg(test)]
mod tests;

pub use connect_request::ConnectRequest;
pub use control::{
    FRAME_MAX, FrameError, FrameIds, Granted, Hello, HelloReply, Init, LENGTH_BYTES, QueuePairEnd, Reply,
    Request, Role, VERSION, frame_length,
};
pub use io::{Cause, Message, kind};

/// Blocks are multiples of 2 to this power.
pub const BLOCK_UNIT_SHIFT: u8 = 6;

/// Shortcuts that a hello can ask for.
pub mod feature {
    /// A read's data goes over the control queue pair, and its immediate value may stand for the reply.
    pub const MERGED_READS: u32 = 1;
    /// A short write's data may follow its message, in the same SEND.
    pub const INLINE_WRITES: u32 = 2;
    /// A reply of success ends after its user data. It is then as long as a READ request, and shares its batch.
    pub const SHORT_RESULTS: u32 = 4;
    /// An inline write may go without its message. The SEND's immediate value is then its first block.
    pub const BARE_WRITES: u32 = 8;
    /// Each message has a remote key, which is used in place of the memory blob's.
    pub const OWN_KEYS: u32 = 16;
    pub const ALL: u32 = MERGED_READS | INLINE_WRITES | SHORT_RESULTS | BARE_WRITES | OWN_KEYS;
}

/// A result, numbered as `doca_error_t`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Code(pub u32);

impl Code {
    pub const SUCCESS: Self = Self(0);
    pub const NOT_PERMITTED: Self = Self(2);
    pub const IN_USE: Self = Self(3);
    pub const NOT_SUPPORTED: Self = Self(4);
    pub const AGAIN: Self = Self(5);
    pub const INVALID_VALUE: Self = Self(6);
    pub const INITIALIZATION: Self = Self(8);
    pub const TIME_OUT: Self = Self(9);
    pub const CONNECTION_ABORTED: Self = Self(12);
    pub const NOT_FOUND: Self = Self(16);
    pub const IO_FAILED: Self = Self(17);
    pub const BAD_STATE: Self = Self(18);
    pub const UNSUPPORTED_VERSION: Self = Self(19);
    pub const UNEXPECTED: Self = Self(22);
    pub const FULL: Self = Self(24);
    pub const TOO_BIG: Self = Self(27);
}
