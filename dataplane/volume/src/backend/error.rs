//! Why a volume cannot be opened or grown.

use std::io;
use std::path::PathBuf;

use rocewell_engine::MemoryError;
use thiserror::Error;

use crate::{Damage, InUse, RbdError, Shortfall};

#[derive(Debug, Error)]
pub enum OpenError {
    #[error("block size {0} is not a multiple of 64 from 64 to 1048576")]
    BlockSize(u32),
    #[error("size {size} is not a positive multiple of the block size {block_size}")]
    Size { size: u64, block_size: u32 },
    #[error("{size} bytes is more than the {memory} bytes of memory that this machine has")]
    ExceedsMemory { size: u64, memory: u64 },
    #[error(transparent)]
    Memory(#[from] MemoryError),
    #[error(transparent)]
    Rbd(#[from] RbdError),
    #[error("cannot set up the volume's memory: {0}")]
    Memfd(io::Error),
    #[error("the kept memory is not a RAM volume of this release: {0}")]
    Format(&'static str),
    #[error(
        "the kept memory holds a volume of {size} bytes in blocks of {block_size}, not what is asked for"
    )]
    Geometry { size: u64, block_size: u32 },
    #[error("{0:?} does not exist")]
    Missing(PathBuf),
    /// Worth retrying: a process that has just died holds its files until its last I/O ends.
    #[error("{0}")]
    Busy(InUse),
    #[error("cannot sync it: {0}")]
    Sync(io::Error),
    #[error(transparent)]
    Space(#[from] Shortfall),
    #[error("{0:?} is neither a regular file nor a block device")]
    NotStorage(PathBuf),
    #[error("{path:?} is not inside {root:?}")]
    Outside { path: PathBuf, root: PathBuf },
    #[error("{0:?} goes through a symbolic link, and none is followed inside data_dirs")]
    Link(PathBuf),
    #[error("{0:?} is a device, or another file than the one that the volume served")]
    OtherFile(PathBuf),
    #[error("{path:?} has {size} bytes, less than one block")]
    TooSmall { path: PathBuf, size: u64 },
    #[error("{path:?} is cut short: its header promises {promised} bytes of blocks, and {found} follow")]
    ImageTruncated { path: PathBuf, promised: u64, found: u64 },
    #[error("{path:?} holds {found} bytes, but the volume has {size}")]
    ImageSize { path: PathBuf, found: u64, size: u64 },
    #[error("{path:?} has blocks of {found} bytes, but the volume's have {block_size}")]
    ImageBlockSize { path: PathBuf, found: u32, block_size: u32 },
    #[error("the header of {path:?} is impossible: {count} blocks of {block_size} bytes")]
    ImageHeader { path: PathBuf, block_size: u32, count: u32 },
    #[error("cannot {action} {path:?}: {source}")]
    File { action: &'static str, path: PathBuf, source: io::Error },
}

impl OpenError {
    /// Whether the file, or a directory above it, does not exist.
    pub fn is_absent(&self) -> bool {
        match self {
            Self::File { source, .. } => source.kind() == io::ErrorKind::NotFound,
            _ => matches!(self, Self::Missing(_)),
        }
    }

    /// What an operator can do about it.
    pub fn cure(&self) -> &'static str {
        match self {
            Self::Missing(_) => {
                "mount its disk or put it back, and it is served again; to start afresh, make the file and accept the volume"
            }
            Self::Busy(_) => "end that use of it; it is served as soon as it is free",
            Self::Space(_) => Shortfall::CURE,
            Self::TooSmall { .. } => "restore it or lengthen it, and then accept the volume",
            Self::ExceedsMemory { .. } => "make it or another RAM volume smaller, or add memory",
            Self::Geometry { .. } => "give it that block_size again, and run `rocewell restart`",
            Self::File { source, .. } if source.kind() == io::ErrorKind::NotFound => {
                "make or mount its directory; it is served as soon as that is there"
            }
            _ => "put that right, which `rocewell check` can help with; it is tried again every second",
        }
    }
}

impl GrowError {
    /// What an operator can do about it.
    pub fn cure(&self) -> &'static str {
        match self {
            Self::Fixed(_) => "enlarge that first, or leave the size out",
            Self::Store(error @ (OpenError::Space(_) | OpenError::ExceedsMemory { .. })) => error.cure(),
            _ => "put that right, or leave the size as it was",
        }
    }
}

/// Why a volume still has the size that it had.
#[derive(Debug, Error)]
pub enum GrowError {
    #[error("its device or read-only file has {0} bytes")]
    Fixed(u64),
    #[error("its file or device has been {}", if *.0 == Damage::Displaced { "removed or replaced" } else { "cut short" })]
    Damaged(Damage),
    #[error(transparent)]
    Store(#[from] OpenError),
    #[error(transparent)]
    Io(#[from] io::Error),
}
