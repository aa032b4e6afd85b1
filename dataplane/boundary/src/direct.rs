//! Direct sessions. Control talks to the client and keeps it to the order; the dataplane does each step.

use std::net::{IpAddr, SocketAddr};

use serde::{Deserialize, Serialize};
use uuid::Uuid;

pub const DIRECT_TASKS_MAX: u16 = 256;
pub const DIRECT_CORES_MAX: u16 = 128;

/// Chosen by control, and unique across its restarts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct SessionId(pub Uuid);

/// Who wants what. The client chose the text.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Caller {
    pub listener: String,
    pub peer: SocketAddr,
    pub local: IpAddr,
    /// A name or an NQN. Empty for the listener's default.
    pub export: String,
    pub host: String,
    /// Whether it has proved that host's key.
    pub is_proven: bool,
    /// Zero for the export's first.
    pub nsid: u32,
    pub features: u32,
}

/// Each is answered once, unless the session ends first. One that is refused has changed nothing.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Step {
    Open(Caller),
    Query,
    /// With a CPU for each of the session's cores.
    Init {
        tasks: u16,
        cpus: Vec<usize>,
        memory: Vec<u8>,
    },
    /// A core's data queue pair comes before its control queue pair.
    Connect {
        context: u32,
        is_control: bool,
        blob: Vec<u8>,
    },
    /// With one descriptor: the client's socket, to keep for the next control.
    Start,
    /// Answered once the requests in flight have been, and the queue pairs are closed.
    Stop,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Progress {
    /// For `Open` and `Query`.
    Volume(DirectVolume),
    /// For `Connect`.
    Blob(Vec<u8>),
    Done,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct DirectVolume {
    pub nsid: u32,
    pub size: u64,
    pub block_size: u32,
    pub read_only: bool,
    pub transfer_max: u32,
    pub inline_max: u32,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
pub enum Refusal {
    #[error("this listener has no default export, so the session must begin with a hello that names one")]
    NoDefaultExport,
    #[error("there is no export {0:?} on this listener")]
    NoExport(String),
    #[error("the export does not allow the host {0:?}")]
    HostNotAllowed(String),
    #[error("the host {0:?} must authenticate with its key")]
    Unproven(String),
    #[error("the export has no such volume")]
    NoVolume,
    #[error("the volume is offline")]
    Offline,
    #[error("this gateway does not own the volume's image; try another")]
    Elsewhere,
    /// Worth trying again in a moment.
    #[error("the volume or the listener is still opening")]
    Opening,
    #[error("RDMA is not open on {0}; see the listener's status")]
    NoFabric(IpAddr),
    #[error("{0}")]
    Full(String),
    #[error("{0}")]
    Blob(String),
    #[error("cannot set the connection up: {0}")]
    Setup(String),
    /// Why the session is over.
    #[error("the session has ended: {0}")]
    Ended(String),
}
