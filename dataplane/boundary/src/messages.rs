//! The messages between the three processes. They always run the same binary, so none is versioned.
//!
//! The boundary is declarative. Control sends all that should exist as a [`Desired`], the dataplane
//! works towards it, and reports what does exist. Either side may restart at any moment: each new
//! link begins with [`Command::Apply`] one way and [`Event::Hello`] the other. After that, each side may
//! leave out the volumes, exports and counters that are as it has already said on that link.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use rocewell_auth::{AccessList, Keys, TlsKeyId, TlsMode};
pub use rocewell_engine::counters::{Group, Help};
pub use rocewell_engine::{Hugepages, Idle};
pub use rocewell_fabric::Tuning;
pub use rocewell_fabric::select::SOFT_CONFLICT_CURE;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::{
    ConnectionId, ConnectionView, Orphan, Refusal, RegistryView, Release, Reply, Request, RequestError,
    RequestId, SessionId, VolumeSpec, VolumeView,
};

/// The most volumes, and the most connections, that one appliance serves.
pub const VOLUMES_MAX: usize = 1024;
pub const CONNECTIONS_MAX: usize = 4096;

/// Of one appliance, and of appliances that share an export.
pub const LISTENERS_MAX: usize = 64;
pub const GATEWAYS_MAX: u16 = 32;

/// A host's NQN, and a listener's name.
pub type HostPath = (String, String);

/// From the supervisor to a child.
#[derive(Debug, Serialize, Deserialize)]
pub enum ToChild {
    /// With one descriptor: something that this child's predecessor asked to have kept.
    Kept { name: String },
    /// To control: the supervisor had a SIGHUP.
    Reload,
    /// To a new child, after every `Kept`.
    Start(Settings),
    /// With one descriptor: a stream to the other child, which replaces any earlier one.
    Link,
    /// To the dataplane, after [`ToSupervisor::LogLevel`].
    LogLevel(log::LevelFilter),
    /// To control, as it happens. A new control gets the latest ones after `Start`.
    Restart(Restart),
    /// Drain and exit. A closed stream means the same.
    Stop,
}

/// A start of the appliance, or a process's end that called for one.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Restart {
    pub time: SystemTime,
    /// `None` for a start of them all.
    pub process: Option<String>,
    pub cause: String,
}

/// From a child to the supervisor.
#[derive(Debug, Serialize, Deserialize)]
pub enum ToSupervisor {
    /// With one descriptor: hold it for this child's successor, in place of any other of that name.
    Keep {
        name: String,
    },
    Forget {
        name: String,
    },
    /// From the dataplane: it has dropped the link to a control that still runs, and needs another.
    Unlinked,
    /// Once a second: from the dataplane, if every core has run a task since the last.
    Alive,
    /// From control: start-up is over. Until then a child that ends is not restarted, and `serve` fails.
    Ready,
    /// From control: the level for all three processes, and for their successors.
    LogLevel(log::LevelFilter),
}

/// What is fixed for the life of a dataplane.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Settings {
    /// CPU numbers, which is how every message names a core.
    pub cores: Vec<usize>,
    pub hugepages: Hugepages,
    pub idle: Idle,
    pub state_dir: PathBuf,
}

/// From control to the dataplane.
#[derive(Debug, Serialize, Deserialize)]
pub enum Command {
    Apply(Desired),
    /// Means the same as an `Apply` of the amended whole.
    Amend(Amendment),
    /// Answers [`Event::ConnectRequest`].
    Admit {
        connection: ConnectionId,
        core: usize,
    },
    /// Answers [`Event::ConnectRequest`].
    Reject {
        connection: ConnectionId,
    },
    /// With one descriptor: an accepted NVMe/TCP socket. The dataplane answers every one, in order,
    /// with [`Event::Adopted`].
    Adopt {
        listener: String,
        core: usize,
        /// If control has made a handshake on it.
        tls: Option<rocewell_tls::Session>,
    },
    Close {
        connection: ConnectionId,
    },
    /// Answered with [`Event::Reply`], unless [`Event::SessionEnded`] comes first.
    Request {
        id: RequestId,
        request: Request,
    },
    /// Its client has gone, or is done with it. For a direct session, no event follows.
    EndSession {
        session: SessionId,
        was_idle: bool,
    },
}

/// From the dataplane to control.
#[derive(Debug, Serialize, Deserialize)]
pub enum Event {
    /// With one descriptor: the counters' `StatsRegion`. A `View` and a `Connection` for each live
    /// connection follow, and unanswered requests are asked again.
    Hello {
        pid: u32,
    },
    /// Sent after every `Apply` or `Amend`, and whenever it changes.
    View(View),
    /// As [`ToSupervisor::Alive`].
    Alive,
    /// The bytes that open file volumes take on their filesystems: for all after `Hello`, then for those that have
    /// changed, at most once a second.
    Allocated(Vec<(String, u64)>),
    /// For [`NamespaceSpec::known_to`].
    Identified(Identified),
    /// An RDMA host wants to connect.
    ConnectRequest {
        connection: ConnectionId,
        listener: String,
        peer: SocketAddr,
        queue: u16,
    },
    /// `None` if the socket was already dead, or could not be taken.
    Adopted(Option<ConnectionView>),
    /// A connection is admitted, has named its host and export, or has changed its state.
    Connection(ConnectionView),
    /// Also for one that was only asked about.
    Closed {
        connection: ConnectionId,
        /// `None` if it was refused, which has been told.
        reason: Option<String>,
    },
    Refused(Refusal),
    Reply {
        id: RequestId,
        result: Result<Reply, RequestError>,
    },
    /// It reaches its peer no more. For an RDMA channel, this may come again.
    SessionEnded {
        session: SessionId,
        cause: RequestError,
    },
    /// After `Hello`, with one descriptor: the socket of a session that an earlier control started.
    SessionKept {
        session: SessionId,
        listener: String,
        peer: SocketAddr,
    },
    /// Its memory is free. Each `Open` leads to this in the end. No RDMA channel outlives its link.
    RdmaChannelFreed {
        session: SessionId,
    },
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Identified {
    pub subsystem: String,
    pub nsid: u32,
    pub uuid: Uuid,
    pub path: HostPath,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Desired {
    /// By name.
    pub volumes: BTreeMap<String, VolumeSpec>,
    pub release: Release,
    /// In the order in which discovery lists them.
    pub exports: Vec<ExportSpec>,
    pub listeners: Vec<ListenerSpec>,
    pub gateway: GatewaySpec,
    /// By NQN, of the hosts that must authenticate.
    pub keys: BTreeMap<String, Keys>,
    /// The hosts that must use TLS. Their keys stay in control.
    pub tls_hosts: BTreeMap<String, TlsKeyId>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Amendment {
    /// Of the volumes and exports, it has only those that are new or different. New exports go last.
    pub desired: Desired,
    pub removed_volumes: Vec<String>,
    pub removed_exports: Vec<String>,
}

/// How this appliance shares RBD images, and their exports, with others.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct GatewaySpec {
    pub id: Option<u16>,
    /// What the others call it.
    pub label: String,
    pub takeover: Duration,
    /// It owns no image.
    pub is_drained: bool,
    pub referrals: Vec<Referral>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Referral {
    pub is_rdma: bool,
    pub address: SocketAddr,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ExportSpec {
    pub name: String,
    pub nqn: String,
    /// Up to 20 ASCII characters.
    pub serial: String,
    /// Up to 40 ASCII characters, in place of the appliance's own.
    pub model: Option<String>,
    pub namespaces: Vec<NamespaceSpec>,
    pub access: AccessList,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct NamespaceSpec {
    /// From 1 to [`VOLUMES_MAX`].
    pub nsid: u32,
    pub volume: String,
    /// In this export, even if the volume is not.
    pub read_only: bool,
    /// It is listed as inaccessible, whatever the volume's state.
    pub is_inaccessible: bool,
    /// `Some` if the NSID has lately passed from other data, for which hosts may be holding commands.
    pub known_to: Option<BTreeSet<HostPath>>,
}

/// The dataplane opens RDMA listeners itself, and the RDMA half of direct and S3 ones. It knows of TCP ones for
/// discovery and their settings.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ListenerSpec {
    pub name: String,
    pub transport: Transport,
    pub address: SocketAddr,
    pub in_capsule_size: u32,
    pub tls: TlsMode,
    /// For a direct session that names no export.
    pub default_export: Option<String>,
    /// A TCP listener whose socket control cannot open. Discovery leaves it out.
    pub is_pending: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Transport {
    Rdma { provider: Provider, send_with_invalidate: bool, tuning: Tuning },
    Direct { provider: Provider, tuning: Tuning },
    S3 { provider: Provider, tuning: Tuning },
    Tcp,
}

impl Transport {
    /// What it needs of the RDMA endpoint on its address, if it needs one.
    pub fn fabric(self) -> Option<(Provider, Tuning)> {
        match self {
            Self::Rdma { provider, tuning, .. }
            | Self::Direct { provider, tuning }
            | Self::S3 { provider, tuning } => Some((provider, tuning)),
            Self::Tcp => None,
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Provider {
    #[default]
    Auto,
    Verbs,
    Soft,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct View {
    /// Only those that are new on this link, or have changed. Likewise `counters`.
    pub volumes: Vec<VolumeView>,
    pub removed_volumes: Vec<String>,
    /// Volumes that are no longer served, and still have commands with their backends.
    pub draining: Vec<String>,
    pub orphans: Vec<Orphan>,
    /// Those that use RDMA, and only that half of them.
    pub listeners: Vec<ListenerView>,
    pub registry: RegistryView,
    pub counters: Vec<Group>,
    /// By slot.
    pub removed_counters: Vec<usize>,
    pub counter_help: Help,
    /// What an operator should be told once, such as running without huge pages. Already logged.
    pub notices: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ListenerView {
    pub name: String,
    pub state: ListenerState,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ListenerState {
    /// The first attempt has not ended yet.
    Opening,
    Pending {
        reason: String,
    },
    /// `reason` says why this provider, and on which device.
    Listening {
        /// Why the soft provider does not get its packets, if it does not.
        conflict: Option<String>,
        provider: String,
        reason: String,
    },
}
