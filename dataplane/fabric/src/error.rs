//! Why a call to a provider failed.

use std::io;

pub type Result<T, E = FabricError> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum FabricError {
    /// The address, device or library is not there. It may come.
    #[error("{0}")]
    Unavailable(String),
    #[error("cannot {action}: {source}")]
    System { action: &'static str, source: io::Error },
    #[error(
        "cannot lock {bytes} bytes of memory for RDMA; raise the memlock limit (ulimit -l, LimitMEMLOCK)"
    )]
    MemoryLock { bytes: usize },
    #[error("{device} allows a {setting} of at most {most}; lower it")]
    BeyondDevice { setting: &'static str, device: String, most: u32 },
    #[error("the limit on {0} is reached")]
    Limit(&'static str),
    #[error("{0}")]
    Invalid(&'static str),
    /// What a device's connection manager leaves to us to refuse.
    #[error(transparent)]
    Refused(crate::RefusalCause),
    #[error("the connection has ended")]
    Ended,
}

pub(crate) fn cannot<E: Into<io::Error>>(action: &'static str) -> impl FnOnce(E) -> FabricError {
    move |source| FabricError::System { action, source: source.into() }
}
