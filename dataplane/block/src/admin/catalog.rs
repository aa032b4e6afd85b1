//! What the target offers, and to whom.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::ops::RangeInclusive;
use std::sync::Arc;

use rocewell_auth::{AccessList, Keys, TlsKeyId, TlsMode};
use rocewell_volume::VolumeId;
use rocewell_wire::nvme::Status;
use rocewell_wire::nvme::fabrics::CONTROLLER_ID_MAX;

use crate::limits::{GATEWAYS_MAX, PORTS_PER_GATEWAY};
use crate::{Namespace, NamespaceTable, Writes};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Catalog {
    /// Each is shared with the catalog before, unless it has changed.
    pub subsystems: Vec<Arc<Subsystem>>,
    pub listeners: Vec<Listener>,
    /// By NQN, of the hosts that must authenticate.
    pub keys: BTreeMap<String, Keys>,
    /// The hosts that must use TLS.
    pub tls_hosts: BTreeMap<String, TlsKeyId>,
    /// From 1 to `GATEWAYS_MAX`, if other appliances serve the same subsystems.
    pub gateway: Option<u16>,
    /// Their discovery controllers.
    pub referrals: Vec<(ListenerKind, SocketAddr)>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Subsystem {
    pub nqn: String,
    pub serial: String,
    pub model: Option<String>,
    /// By NSID, from 1 to `NAMESPACES_MAX`.
    pub namespaces: BTreeMap<u32, NamespaceEntry>,
    /// The NSIDs that hosts should reach by another path. Each namespace is an ANA group of the same number.
    pub inaccessible: BTreeSet<u32>,
    /// Those whose size is not known here. Linux gives a disk the size that any of its paths stated last.
    pub not_ready: BTreeSet<u32>,
    /// The NSIDs that have passed from other data, each with the hosts and listeners that know so.
    pub successors: BTreeMap<u32, BTreeSet<(String, String)>>,
    pub access: AccessList,
    /// Some of its volumes are still opening. A host that connected now would take them for gone.
    pub is_settling: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NamespaceEntry {
    /// `None` while the volume is known, but not open.
    pub volume: Option<VolumeId>,
    pub block_shift: u8,
    pub read_only: bool,
    pub blocks: u64,
    pub volume_name: String,
    pub uuid: [u8; 16],
    pub nguid: [u8; 16],
    pub deallocated_reads_zeroes: bool,
    pub layout: rocewell_volume::Layout,
    pub has_cache: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ListenerKind {
    Rdma,
    Tcp,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Listener {
    pub name: String,
    pub kind: ListenerKind,
    pub address: SocketAddr,
    pub in_capsule: u32,
    pub tls: TlsMode,
    /// Only then does discovery name it.
    pub is_up: bool,
}

/// A volume's totals, for the SMART log.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    pub reads: u64,
    pub writes: u64,
    pub bytes_read: u64,
    pub bytes_written: u64,
    pub errors: u64,
}

impl Catalog {
    pub(super) fn subsystem(&self, nqn: &str) -> Option<&Subsystem> {
        self.subsystems.iter().map(Arc::as_ref).find(|subsystem| subsystem.nqn == nqn)
    }

    pub(super) fn listener(&self, name: &str) -> Option<&Listener> {
        self.listeners.iter().find(|listener| listener.name == name)
    }

    /// Controller ids are unique in a subsystem, so each gateway has its own.
    pub(super) fn controller_ids(&self) -> RangeInclusive<u16> {
        let share = CONTROLLER_ID_MAX / GATEWAYS_MAX;
        self.gateway.map_or(1..=CONTROLLER_ID_MAX, |id| (id - 1) * share + 1..=id * share)
    }

    /// So are port ids.
    pub(super) fn first_port_id(&self) -> u16 {
        self.gateway.map_or(0, |id| id - 1) * PORTS_PER_GATEWAY + 1
    }

    pub(super) fn discovers_like(&self, other: &Self) -> bool {
        fn listed(subsystem: &Arc<Subsystem>) -> impl PartialEq {
            (&subsystem.nqn, &subsystem.access)
        }
        (&self.listeners, self.gateway, &self.referrals)
            == (&other.listeners, other.gateway, &other.referrals)
            && self.tls_hosts.keys().eq(other.tls_hosts.keys())
            && self.subsystems.iter().map(listed).eq(other.subsystems.iter().map(listed))
    }
}

impl Subsystem {
    /// The namespaces as a core looks them up. One that `is_hidden` is absent.
    pub(super) fn table(&self, is_hidden: impl Fn(u32) -> bool) -> NamespaceTable {
        let highest = self.namespaces.last_key_value().map_or(0, |(nsid, _)| *nsid);
        let namespace = |nsid| {
            let NamespaceEntry { volume, block_shift, read_only, blocks, .. } =
                *self.namespaces.get(&nsid).filter(|_| !is_hidden(nsid)).ok_or(Status::INVALID_NAMESPACE)?;
            let volume = volume.ok_or(Status::ANA_INACCESSIBLE)?;
            Ok(Namespace { volume, block_shift, writes: Writes::unless(read_only), blocks })
        };
        (1..=highest).map(namespace).collect()
    }
}
