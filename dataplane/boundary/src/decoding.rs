//! What control and a table's decoder say to each other.
//!
//! The decoder is a process of its own, because a damaged table can make a library panic, or ask for any amount of
//! memory. Its standard input is a socket, on which control first sends a [`Job`]. After that the decoder asks and
//! control answers, or kills it. Its standard output is a file in memory, to which it appends an IPC stream.

use serde::{Deserialize, Serialize};

/// The hidden subcommand.
pub const COMMAND: &str = "decode";
/// The answer to an [`Ask`] that wants no data.
pub const GRANTED: [u8; 1] = [1];
pub const CAUSE_BYTES_MAX: usize = 2048;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Format {
    Parquet,
    IpcFile,
    IpcStream,
}

/// One line of JSON.
#[derive(Debug, Serialize, Deserialize)]
pub struct Job {
    pub format: Format,
    pub object_size: u64,
    /// As the client sent it.
    pub ticket: Vec<u8>,
    pub polling_cpus: Vec<usize>,
}

/// Of a fixed size, so that the allocator can send one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ask {
    /// Answered with these bytes of the object.
    Read { offset: u64, length: u64 },
    /// For this much more memory.
    Memory(u64),
    /// To write the output up to this byte.
    Room(u64),
    /// To go on. The output has whole messages up to this byte.
    Wrote(u64),
    /// The cause follows, in this many bytes of text.
    Failed(u64),
}

impl Ask {
    pub fn encode(self) -> [[u8; 8]; 3] {
        let words = match self {
            Self::Read { offset, length } => [0, offset, length],
            Self::Memory(bytes) => [1, bytes, 0],
            Self::Wrote(end) => [2, end, 0],
            Self::Failed(length) => [3, length, 0],
            Self::Room(end) => [4, end, 0],
        };
        words.map(u64::to_ne_bytes)
    }

    pub fn parse(words: [[u8; 8]; 3]) -> Option<Self> {
        match words.map(u64::from_ne_bytes) {
            [0, offset, length] => Some(Self::Read { offset, length }),
            [1, bytes, 0] => Some(Self::Memory(bytes)),
            [2, end, 0] => Some(Self::Wrote(end)),
            [3, length, 0] if length <= CAUSE_BYTES_MAX as u64 => Some(Self::Failed(length)),
            [4, end, 0] => Some(Self::Room(end)),
            _ => None,
        }
    }
}
