//! Objects by RDMA. Control decides who may move what; the dataplane moves it, through a *conduit*.

use std::net::{IpAddr, SocketAddr};

use rocewell_digest::{Algorithm, Digests};
use serde::{Deserialize, Serialize};

/// What a conduit without a landing takes.
pub const CONDUIT_STAGING_BYTES: u64 = 2 << 20;

/// `Open` and then `Connect` come once each. A conduit for which either fails is closed.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum ConduitStep {
    Open(ConduitSpec),
    Connect {
        blob: Vec<u8>,
    },
    /// With one descriptor: the file.
    Move(Passage),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ConduitSpec {
    pub listener: String,
    pub peer: SocketAddr,
    /// Where RDMA must be open.
    pub local: IpAddr,
    pub cpu: usize,
    pub access_key: String,
    /// The first that the peer will send.
    pub psn: u32,
    /// The size of the memory that the peer will write, if it is to write any.
    pub landing: Option<u32>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Place {
    pub address: u64,
    pub key: u32,
}

/// Some bytes of a file, and where they go or come from.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Passage {
    pub offset: u64,
    /// More than zero.
    pub length: u64,
    pub way: Way,
}

/// What comes in is answered with its digests.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Way {
    Send {
        to: Place,
        immediate: Option<u32>,
        is_cached: bool,
    },
    Fetch {
        from: Place,
        algorithm: Algorithm,
    },
    /// All of the landing.
    Land {
        immediate: u32,
        algorithm: Algorithm,
    },
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum ConduitProgress {
    Opened { blob: Vec<u8>, landing: Option<Place> },
    Digested(Digests),
    Done,
}

#[derive(Clone, Debug, Serialize, Deserialize, thiserror::Error)]
pub enum ConduitError {
    #[error("RDMA is not open on {0}; see the listener's status")]
    NoFabric(IpAddr),
    #[error("{0}")]
    Full(String),
    /// Something that the peer said of itself.
    #[error("{0}")]
    Invalid(String),
    #[error("{}", std::io::Error::from_raw_os_error(*.0))]
    Disk(i32),
    /// The conduit is of no more use.
    #[error("{0}")]
    Ended(String),
}
