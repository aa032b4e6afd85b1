//! The tables of the config file, and their defaults.

use std::collections::{BTreeMap, HashSet};
use std::fmt;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::path::{Path, PathBuf};

use serde::de::value::{MapAccessDeserializer, SeqAccessDeserializer};
use serde::de::{self, Deserializer, MapAccess, SeqAccess, Visitor};
use serde::ser::SerializeStruct;
use serde::{Deserialize, Serialize, Serializer};
use utoipa::ToSchema;
use uuid::Uuid;

use crate::{
    Access, Address, Backend, BucketName, CephName, Cores, Hugepages, Idle, Labels, Name, Nguid, Nqn, Pool,
    Protocol, Provider, Serial, Size,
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
        self.listeners.iter().filter(|each| each.protocol.serves_exports()).map(Listener::name).collect()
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

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields, expecting = "a [[listener]] table")]
pub struct Listener {
    pub(crate) name: Option<Name>,
    pub protocol: Protocol,
    #[schema(value_type = String, example = "127.0.0.1:4420")]
    pub address: Address<4420>,
    pub(crate) provider: Option<Provider>,
    /// `None` means the dataplane's cores on the NIC's NUMA node, or else all of them.
    pub cores: Option<Cores>,
    #[serde(default = "four_kib")]
    pub in_capsule_size: Size,
    /// For `direct`: the export of a session that names none.
    pub default_export: Option<Name>,
    /// For `s3`: whether objects may move by RDMA. They may by default.
    pub(crate) rdma: Option<bool>,
    /// For `s3`: where RDMA is open, if that is not the listener's own address.
    #[schema(value_type = Option<String>, example = "192.0.2.1")]
    pub rdma_address: Option<IpAddr>,
    /// For `s3`: the path MTU of clients whose protocol cannot state one, if that is less than the link's.
    pub rdma_mtu: Option<u32>,
    pub(crate) send_with_invalidate: Option<bool>,
    pub(crate) dscp: Option<u32>,
    /// The DSCP and the two ECN bits, in place of `dscp`. This and all below are for RDMA only.
    pub(crate) traffic_class: Option<u32>,
    pub service_level: Option<u32>,
    pub hop_limit: Option<u32>,
    pub(crate) partition_key: Option<u32>,
    /// The wait for an acknowledgement is 4.096 µs times two to this power.
    pub ack_timeout: Option<u32>,
    pub retry_count: Option<u32>,
    /// Retries while the host has no receive posted. 7 is for ever.
    pub rnr_retry_count: Option<u32>,
    /// The most RDMA READs outstanding on one connection.
    pub read_depth: Option<u32>,
    pub completion_queue_depth: Option<u32>,
    /// Whether the NIC may reorder its writes to the appliance's memory. It may by default.
    pub(crate) relaxed_ordering: Option<bool>,
    /// Whether a core's I/O queues share their receive buffers. They do by default, if the device can.
    pub(crate) shared_receives: Option<bool>,
    pub(crate) reset_on_failure: Option<bool>,
    #[serde(default, skip_serializing_if = "Labels::is_empty")]
    pub labels: Labels,
}

fn four_kib() -> Size {
    Size(4096)
}

impl Listener {
    pub fn name(&self) -> Name {
        self.name.clone().unwrap_or_else(|| {
            let (ip, port) = (self.address.0.ip().to_string().replace(':', "_"), self.address.0.port());
            Name(format!("{}-{ip}-{port}", self.protocol).into())
        })
    }

    /// The same, with a name that stays when its address changes.
    pub fn named(self) -> Self {
        Self { name: Some(self.name()), ..self }
    }

    /// Where it has RDMA open, if it uses any. This may be a wildcard.
    pub fn rdma_ip(&self) -> Option<IpAddr> {
        let uses_rdma = self.protocol != Protocol::NvmeTcp && self.rdma != Some(false);
        uses_rdma.then(|| self.rdma_address.unwrap_or(self.address.0.ip()))
    }

    pub fn provider(&self) -> Provider {
        self.provider.unwrap_or_default()
    }

    /// The IP header's byte, from `dscp` or `traffic_class`.
    pub fn traffic_class(&self) -> Option<u8> {
        self.traffic_class.or(self.dscp.map(|dscp| dscp << 2)).map(|class| class as u8)
    }

    pub fn relaxed_ordering(&self) -> bool {
        self.relaxed_ordering.unwrap_or(true)
    }

    pub fn shared_receives(&self) -> bool {
        self.shared_receives.unwrap_or(true)
    }

    pub fn send_with_invalidate(&self) -> bool {
        self.send_with_invalidate.unwrap_or(true)
    }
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
        self.nguid.or(self.uuid.map(|uuid| Nguid(uuid.into_bytes())))
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields, expecting = "an [[export]] table")]
pub struct Export {
    pub name: Name,
    pub(crate) nqn: Option<Nqn>,
    pub serial: Option<Serial>,
    #[serde(default)]
    pub volumes: Vec<Namespace>,
    /// `None` means all.
    pub listeners: Option<Vec<Name>>,
    pub hosts: Hosts,
    #[serde(default, skip_serializing_if = "Labels::is_empty")]
    pub labels: Labels,
}

impl Export {
    pub fn nqn(&self) -> Nqn {
        self.nqn.clone().unwrap_or_else(|| Nqn(format!("nqn.2026-12.io.rocewell:{}", self.name).into()))
    }

    pub fn stated_nqn(&self) -> Option<&Nqn> {
        self.nqn.as_ref()
    }

    pub fn state_nqn(&mut self, nqn: Option<Nqn>) {
        self.nqn = nqn;
    }

    pub fn is_on(&self, listener: &Listener) -> bool {
        listener.protocol.serves_exports()
            && self.listeners.as_ref().is_none_or(|names| names.contains(&listener.name()))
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
    /// The config file names files that hold these two.
    #[schema(ignore, value_type = Option<String>)]
    pub secret_file: Option<PathBuf>,
    #[schema(ignore, value_type = Option<String>)]
    pub controller_secret_file: Option<PathBuf>,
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
            labels: Labels::default(),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields, expecting = "a [[bucket]] table")]
pub struct Bucket {
    pub name: BucketName,
    /// A directory that holds this bucket and nothing else.
    #[schema(value_type = String)]
    pub path: PathBuf,
    #[serde(default, skip_serializing_if = "Labels::is_empty")]
    pub labels: Labels,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields, expecting = "an [[access_key]] table")]
pub struct AccessKey {
    pub id: Name,
    /// Present for the config file's keys only. The admin API makes the secrets of its own.
    #[schema(ignore, value_type = Option<String>)]
    pub secret_file: Option<PathBuf>,
    #[serde(default)]
    #[schema(value_type = BTreeMap<String, Access>)]
    pub buckets: BTreeMap<BucketName, Access>,
    #[serde(default, skip_serializing_if = "Labels::is_empty")]
    pub labels: Labels,
}

/// A volume in an export, written as `"db"` or `{ name = "db", nsid = 7 }`.
#[derive(Clone, Debug, PartialEq)]
pub struct Namespace {
    pub name: Name,
    pub nsid: Option<u32>,
}

impl Serialize for Namespace {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let Some(nsid) = self.nsid else { return self.name.serialize(serializer) };
        let mut table = serializer.serialize_struct("Namespace", 2)?;
        table.serialize_field("name", &self.name)?;
        table.serialize_field("nsid", &nsid)?;
        table.end()
    }
}

impl<'de> Deserialize<'de> for Namespace {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        #[derive(Deserialize)]
        #[serde(deny_unknown_fields)]
        struct Table {
            name: Name,
            nsid: Option<u32>,
        }

        struct NameOrTable;

        impl<'de> Visitor<'de> for NameOrTable {
            type Value = Namespace;

            fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
                f.write_str("a volume's name, or { name = \"db\", nsid = 7 }")
            }

            fn visit_str<E: de::Error>(self, name: &str) -> Result<Namespace, E> {
                Ok(Namespace { name: name.parse().map_err(E::custom)?, nsid: None })
            }

            fn visit_map<A: MapAccess<'de>>(self, table: A) -> Result<Namespace, A::Error> {
                let Table { name, nsid } = Table::deserialize(MapAccessDeserializer::new(table))?;
                Ok(Namespace { name, nsid })
            }
        }

        deserializer.deserialize_any(NameOrTable)
    }
}

/// Who may connect to an export.
#[derive(Clone, Debug, PartialEq)]
pub enum Hosts {
    Any,
    Only(Vec<Nqn>),
}

impl Hosts {
    /// The hosts that are admitted by name.
    pub fn listed(&self) -> &[Nqn] {
        match self {
            Self::Any => &[],
            Self::Only(hosts) => hosts,
        }
    }
}

impl Serialize for Hosts {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self {
            Self::Any => serializer.serialize_str("any"),
            Self::Only(hosts) => hosts.serialize(serializer),
        }
    }
}

impl<'de> Deserialize<'de> for Hosts {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct AnyOrList;

        impl<'de> Visitor<'de> for AnyOrList {
            type Value = Hosts;

            fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
                f.write_str("\"any\", or a list of host NQNs in square brackets")
            }

            fn visit_str<E: de::Error>(self, text: &str) -> Result<Hosts, E> {
                let any = text.trim().eq_ignore_ascii_case("any");
                any.then_some(Hosts::Any).ok_or_else(|| E::invalid_value(de::Unexpected::Str(text), &self))
            }

            fn visit_seq<A: SeqAccess<'de>>(self, list: A) -> Result<Hosts, A::Error> {
                Vec::deserialize(SeqAccessDeserializer::new(list)).map(Hosts::Only)
            }
        }

        deserializer.deserialize_any(AnyOrList)
    }
}
