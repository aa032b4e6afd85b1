//! Connections, as the dataplane's registry shows them to control.

use std::net::SocketAddr;

use rocewell_fabric::Incarnation;
use rocewell_wire::nvme::fabrics::DISCOVERY_NQN;
use serde::{Deserialize, Serialize};

/// While fewer entries than this are free, [unauthenticated](ConnectionView::is_unauthenticated) connections are closed.
/// It covers the largest direct session, and the sockets on their way from control.
pub const CONNECTIONS_SPARE: usize = 256;

/// Never reused by one dataplane.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct ConnectionId(pub u64);

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ConnectionView {
    pub id: ConnectionId,
    pub protocol: Protocol,
    pub listener: String,
    pub peer: SocketAddr,
    pub core: usize,
    /// Zero for an admin queue. On TCP it is unknown until Connect. A direct session's cores count from 1.
    pub queue: Option<u16>,
    /// The host's and the subsystem's NQN, once Connect has succeeded. The host chose this text.
    /// For S3 and Arrow, the host is the access key.
    pub host: Option<String>,
    pub subsystem: Option<String>,
    /// The cipher suite, if it uses TLS.
    pub tls: Option<String>,
    /// The slot on the stats region of its [`ConnectionCounter`]s and its I/O stats, once it is on a core.
    pub counters: Option<usize>,
    pub status: ConnectionStatus,
    /// It was refused and never let in, so its end is no news.
    pub is_refused: bool,
}

impl ConnectionView {
    pub fn new(protocol: Protocol, listener: String, peer: SocketAddr) -> Self {
        Self {
            id: ConnectionId(0),
            protocol,
            listener,
            peer,
            core: 0,
            queue: None,
            host: None,
            subsystem: None,
            tls: None,
            counters: None,
            status: ConnectionStatus::default(),
            is_refused: false,
        }
    }

    /// Whether it is an NVMe queue that no export has admitted. Anybody may connect to a discovery controller.
    pub fn is_unauthenticated(&self) -> bool {
        matches!(self.protocol, Protocol::NvmeRdma | Protocol::NvmeTcp)
            && self.subsystem.as_deref().is_none_or(|subsystem| subsystem == DISCOVERY_NQN)
    }
}

/// The admin API shows these names, and those of the states.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Protocol {
    NvmeRdma,
    NvmeTcp,
    Direct,
    S3,
    Rpc,
    Arrow,
}

/// What the registry knows of a connection.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ConnectionStatus {
    pub state: ConnectionState,
    pub queue_pairs: Vec<Incarnation>,
    pub poison: Option<Poison>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum ConnectionState {
    #[default]
    Reserved,
    Live,
    Lingering,
    Poisoned,
}

/// Why a queue pair could not be destroyed, and how often that has been tried.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Poison {
    pub cause: String,
    pub attempts: u32,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct RegistryView {
    pub capacity: usize,
    pub retired_capacity: usize,
    pub retired_reserved: usize,
    pub retired: usize,
    pub quarantine_seconds: u64,
}

rocewell_engine::counter_set! {
    pub enum ConnectionCounter {
        /// Its [`ConnectionId`]: a slot can be reused before control has learnt that the connection closed.
        Id = "id",
    }
}
