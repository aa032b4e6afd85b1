//! What stops an import. None of these quotes a value of the input, which could be a key.

use std::io;
use std::path::PathBuf;

const TOOLS: &str = "`nvmetcli save` or SPDK's `rpc.py save_config`";

#[derive(Debug, thiserror::Error)]
pub enum ImportError {
    #[error("cannot read it: {0}")]
    Read(#[from] io::Error),
    #[error("cannot read {0}: {1}")]
    ReadWithin(PathBuf, io::Error),
    #[error("it is over {0} MiB; give a file from {TOOLS}")]
    TooLarge(u64),
    #[error("this is not UTF-8 text; save the file as UTF-8")]
    NotText,
    #[error("this is not JSON: {0}; give a file from {TOOLS}")]
    NotJson(#[from] serde_json::Error),
    #[error("it has no \"subsystems\"; give a file from {TOOLS}, or the directory /sys/kernel/config/nvmet")]
    Unrecognised,
    #[error("it has no NVMe subsystem; save the configuration while the old target is serving")]
    Empty,
    #[error("{0} is missing")]
    Missing(String),
    #[error("{0} should be {1}")]
    Malformed(String, &'static str),
    #[error("{0} names a subsystem that has not been created")]
    NoSubsystem(String),
    #[error(
        "the block size that hosts saw is not saved, and cannot be read from {0}; import on the machine that has \
         the disks, or give --block-size [PATH=]BYTES as a host shows it in /sys/block/DISK/queue/logical_block_size"
    )]
    UnknownBlockSize(String),
    #[error("--block-size names {0}, but no namespace whose block size is unsaved has that path")]
    StrayBlockSize(PathBuf),
    #[error("it has keys, which are never printed; give --output FILE, and they are written beside that")]
    KeysNeedOutput,
    #[error("it cannot be served as it is: {0}")]
    Unservable(String),
    #[error("{0}: it exists, and import overwrites nothing; give another --output")]
    Exists(PathBuf),
    #[error("{0}: cannot write it: {1}")]
    Write(PathBuf, io::Error),
}
