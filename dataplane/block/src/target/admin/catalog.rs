//! What the target offers, and to whom.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;

use crate::target::Namespace;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Catalog {
    pub subsystems: Vec<Subsystem>,
    pub listeners: Vec<Listener>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Subsystem {
    pub nqn: String,
    pub serial: String,
    /// By NSID, from 1 to `NAMESPACES_MAX`.
    pub namespaces: BTreeMap<u32, NamespaceEntry>,
    pub listeners: Vec<String>,
    /// `None` admits any host.
    pub hosts: Option<Vec<String>>,
    /// Some of its volumes are still opening. A host that connected now would take them for gone.
    pub is_settling: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NamespaceEntry {
    pub namespace: Namespace,
    pub volume_name: String,
    pub uuid: [u8; 16],
    pub nguid: [u8; 16],
    pub deallocated_reads_zeroes: bool,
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
        self.subsystems.iter().find(|subsystem| subsystem.nqn == nqn)
    }

    pub(super) fn listener(&self, name: &str) -> Option<&Listener> {
        self.listeners.iter().find(|listener| listener.name == name)
    }

    pub(super) fn discovers_like(&self, other: &Self) -> bool {
        fn listed(subsystem: &Subsystem) -> impl PartialEq {
            (&subsystem.nqn, &subsystem.listeners, &subsystem.hosts)
        }
        self.listeners == other.listeners
            && self.subsystems.iter().map(listed).eq(other.subsystems.iter().map(listed))
    }
}

impl Subsystem {
    pub(super) fn admits(&self, host: &str) -> bool {
        self.hosts.as_ref().is_none_or(|hosts| hosts.iter().any(|allowed| allowed == host))
    }

    pub(super) fn is_on(&self, listener: &str) -> bool {
        self.listeners.iter().any(|name| name == listener)
    }

    /// The namespaces as a core looks them up.
    pub(super) fn table(&self) -> Arc<[Option<Namespace>]> {
        let highest = self.namespaces.last_key_value().map_or(0, |(nsid, _)| *nsid);
        (1..=highest).map(|nsid| self.namespaces.get(&nsid).map(|entry| entry.namespace)).collect()
    }
}
