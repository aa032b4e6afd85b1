//! The tables of the config file, and their defaults.

mod export;
mod listener;
mod objects;

use std::collections::HashSet;
use std::net::{Ipv4Addr, SocketAddr};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Deserializer, Serialize};
use utoipa::ToSchema;
use uuid::Uuid;

pub use self::export::{Export, Hosts, Namespace};
pub use self::listener::Listener;
pub use self::objects::{AccessKey, Bucket};
use crate::{
    Address, Backend, CephName, Cores, Hugepages, Idle, Labels, Name, Nguid, Nqn, Pool, Protocol, Size,
    TlsKeyDerivation, Url,
};

/// A whole config. One that comes from [`Source::parse`](crate::Source::parse) is valid.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Config {
    /// The file that it was read from, unless it is the built-in one.
    #[serde(skip)]
    pub origin: Option<PathBuf>,
    #[serde(default = "default_state_dir")]
    pub state_dir: PathBuf,
    /// The only places where the admin API may make or open files.
    #[serde(default)]
    pub data_dirs: Vec<PathBuf>,
    #[serde(default)]
    pub admin: Admin,
    #[serde(default)]
    pub dataplane: Dataplane,
    #[serde(default)]
    pub transfers: Transfers,
    #[serde(default)]
    pub gateway: Gateway,
    #[serde(default)]
    pub telemetry: Telemetry,
    #[serde(default, rename = "listener")]
    pub listeners: Vec<Listener>,
    #[serde(default, rename = "pool")]
    pub pools: Vec<Pool>,
    #[serde(default, rename = "volume")]
    pub volumes: Vec<Volume>,
    #[serde(default, rename = "export")]
    pub exports: Vec<Export>,
    #[serde(default, rename = "host")]
    pub hosts: Vec<Host>,
    #[serde(default, rename = "bucket")]
    pub buckets: Vec<Bucket>,
    #[serde(default, rename = "access_key")]
    pub access_keys: Vec<AccessKey>,
}

impl Config {
    pub fn volume_names(&self, select: impl Fn(&Volume) -> bool) -> HashSet<&Name> {
        self.volumes.iter().filter(|volume| select(volume)).map(|volume| &volume.name).collect()
    }

    /// The names of the listeners that an export can be on.
    pub fn export_listeners(&self) -> HashSet<Name> {
        self.listeners.iter().filter(|each| each.serves_exports()).map(Listener::name).collect()
    }
}

/// The system's state directory for root, and the XDG one for other users.
pub fn default_state_dir() -> PathBuf {
    let xdg = std::env::var_os("XDG_STATE_HOME").map(PathBuf::from).filter(|path| path.is_absolute());
    match xdg.or_else(|| Some(std::env::home_dir()?.join(".local/state"))) {
        Some(base) if !rustix::process::geteuid().is_root() => base.join("rocewell"),
        _ => PathBuf::from("/var/lib/rocewell"),
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields, default, expecting = "an [admin] table")]
pub struct Admin {
    pub listen: Address<9420>,
    /// With both of these, in PEM, the API speaks HTTPS only.
    pub tls_cert_file: Option<PathBuf>,
    pub tls_key_file: Option<PathBuf>,
}

impl Default for Admin {
    fn default() -> Self {
        let listen = Address(SocketAddr::from((Ipv4Addr::LOCALHOST, 9420)));
        Self { listen, tls_cert_file: None, tls_key_file: None }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields, default, expecting = "a [dataplane] table")]
pub struct Dataplane {
    /// `None` leaves it to the appliance to pick one core.
    pub cores: Option<Cores>,
    pub hugepages: Hugepages,
    pub idle: Idle,
}

/// How this appliance shares RBD images, and their exports, with others.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields, default, expecting = "a [gateway] table")]
pub struct Gateway {
    /// Different on each appliance that serves an export. `None` for one that shares none.
    pub id: Option<u32>,
    pub takeover_seconds: u32,
    pub referrals: Vec<Referral>,
}

impl Default for Gateway {
    fn default() -> Self {
        Self { id: None, takeover_seconds: 5, referrals: Vec::new() }
    }
}

/// A gateway's listener, for discovery to name.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields, expecting = "{ protocol = \"nvme-rdma\", address = \"192.0.2.2\" }")]
pub struct Referral {
    pub protocol: Protocol,
    pub address: Address<4420>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields, default, expecting = "a [telemetry] table")]
pub struct Telemetry {
    /// An OpenTelemetry collector, which takes OTLP by HTTP.
    pub otlp_endpoint: Option<Url>,
}

/// The quotas for objects by RDMA.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields, default, expecting = "a [transfers] table")]
pub struct Transfers {
    pub max_sessions: u32,
    pub max_sessions_per_key: u32,
    pub max_channels: u32,
    pub max_channels_per_key: u32,
    pub max_staging: Size,
    pub max_staging_per_key: Size,
    pub session_timeout_seconds: u32,
    pub channel_idle_seconds: u32,
}

impl Default for Transfers {
    fn default() -> Self {
        Self {
            max_sessions: 512,
            max_sessions_per_key: 64,
            max_channels: 512,
            max_channels_per_key: 256,
            max_staging: Size(2 << 30),
            max_staging_per_key: Size(1 << 30),
            session_timeout_seconds: 60,
            channel_idle_seconds: 300,
        }
    }
}

fn four_kib() -> Size {
    Size(4096)
}

/// What is left out keeps a resource's ETag, and lets an earlier version read the saved state.
fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

/// A null in a request stands for the default.
fn or_default<'de, T: Default + Deserialize<'de>, D: Deserializer<'de>>(value: D) -> Result<T, D::Error> {
    Option::deserialize(value).map(Option::unwrap_or_default)
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields, expecting = "a [[volume]] table")]
pub struct Volume {
    pub name: Name,
    #[serde(default)]
    pub backend: Backend,
    /// Always present for `ram` and `null`. For `file` and `pool` it is what the volume is made with, or grows to.
    pub size: Option<Size>,
    /// Present for `file` only.
    #[schema(value_type = Option<String>)]
    pub path: Option<PathBuf>,
    /// For `ram`: an image to fill it with. Only the config file may name one.
    #[schema(ignore, value_type = Option<String>)]
    pub preload: Option<PathBuf>,
    /// One of the appliance's pools. For `rbd` it is Ceph's, and goes with `image` and the two after that.
    #[schema(value_type = Option<String>)]
    pub pool: Option<CephName>,
    #[schema(value_type = Option<String>)]
    pub image: Option<CephName>,
    #[schema(value_type = Option<String>, example = "/etc/ceph/ceph.conf")]
    pub ceph_config: Option<PathBuf>,
    #[schema(value_type = Option<String>, example = "admin")]
    pub ceph_user: Option<CephName>,
    #[serde(default = "four_kib")]
    pub block_size: Size,
    #[serde(default)]
    pub read_only: bool,
    /// For `file`, and in a directory pool: acknowledge writes before they are durable. A power cut loses those that no host has flushed.
    #[serde(default)]
    pub write_cache: bool,
    /// For `file`: make or grow its file even if the filesystem could not hold all its volumes in full.
    #[serde(default)]
    pub overcommit: bool,
    /// The most commands a second, from all hosts together.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_iops: Option<u64>,
    /// The most bytes a second, read and written by all hosts together.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_bandwidth: Option<Size>,
    pub uuid: Option<Uuid>,
    pub nguid: Option<Nguid>,
    /// In a pool: what it is made a clone of. Neither need exist afterwards.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub from_snapshot: Option<Name>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub from_volume: Option<Name>,
    #[serde(default, skip_serializing_if = "Labels::is_empty")]
    pub labels: Labels,
    /// Set by [`Pool::place`], which gives the volume the backend and the place of its data.
    #[serde(skip)]
    pub placed_in: Option<Name>,
}

impl Volume {
    pub fn ceph_config(&self) -> &Path {
        crate::pool::ceph_config(self.ceph_config.as_deref())
    }

    /// Without `client.` in front.
    pub fn ceph_user(&self) -> &str {
        crate::pool::ceph_user(self.ceph_user.as_ref())
    }

    /// As Ceph's tools write it: `pool/image`.
    pub fn image_spec(&self) -> Option<String> {
        Some(format!("{}/{}", self.pool.as_ref()?, self.image.as_ref()?))
    }

    /// The NGUID that the config sets, itself or through the UUID.
    pub fn fixed_nguid(&self) -> Option<Nguid> {
        self.nguid.filter(|nguid| *nguid != Nguid::NONE).or(self.uuid.map(|uuid| Nguid(uuid.into_bytes())))
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields, expecting = "a [[host]] table")]
pub struct Host {
    pub nqn: Nqn,
    /// A key from `nvme gen-dhchap-key`, which the host must prove. It is for the admin API, and is never shown.
    #[schema(value_type = Option<String>, write_only)]
    pub secret: Option<rocewell_auth::Key>,
    /// Likewise, the key that the appliance proves if the host asks.
    #[schema(value_type = Option<String>, write_only)]
    pub controller_secret: Option<rocewell_auth::Key>,
    /// A key from `nvme gen-tls-key`, likewise. The host must then use TLS, on every listener.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<String>, write_only)]
    pub tls_key: Option<rocewell_auth::TlsKey>,
    /// `compat` for a host that derives its pre-shared key as libnvme did before 1.15, and does not say so.
    #[serde(default, skip_serializing_if = "is_default", deserialize_with = "or_default")]
    pub tls_key_derivation: TlsKeyDerivation,
    /// The config file names files that hold the three keys.
    #[schema(ignore, value_type = Option<String>)]
    pub secret_file: Option<PathBuf>,
    #[schema(ignore, value_type = Option<String>)]
    pub controller_secret_file: Option<PathBuf>,
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(ignore, value_type = Option<String>)]
    pub tls_key_file: Option<PathBuf>,
    #[serde(default, skip_serializing_if = "Labels::is_empty")]
    pub labels: Labels,
}

impl Host {
    /// One that need not authenticate.
    pub fn new(nqn: Nqn) -> Self {
        Self {
            nqn,
            secret: None,
            controller_secret: None,
            secret_file: None,
            controller_secret_file: None,
            tls_key: None,
            tls_key_derivation: TlsKeyDerivation::default(),
            tls_key_file: None,
            labels: Labels::default(),
        }
    }
}
