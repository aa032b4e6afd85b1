//! Direct sessions. Control talks to the client and checks the sequence of its requests; the dataplane does the work.

use std::net::{IpAddr, SocketAddr};

use serde::{Deserialize, Serialize};

pub const DIRECT_TASKS_MAX: u16 = 256;
pub const DIRECT_CORES_MAX: u16 = 128;

/// Which host asks for which volume. The client chose the text.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct DirectSpec {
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
    /// The words of a [`Claim`](rocewell_wire::claim::Claim).
    pub claim: Option<[u32; 5]>,
}

/// One that is refused has changed nothing.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum DirectRequest {
    Open(DirectSpec),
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

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct DirectVolume {
    pub nsid: u32,
    pub size: u64,
    pub block_size: u32,
    pub read_only: bool,
    pub transfer_max: u32,
    pub inline_max: u32,
    pub uuid: [u8; 16],
    pub has_cache: bool,
    /// Random for each dataplane.
    pub instance: u32,
}
