//! Every connection of the appliance, from a host's first request until its memory is free again.
//!
//! An entry is the one claim on a connection's resources. It is made before any of them, so the limit on
//! entries limits them all, and it is removed only after the last has been destroyed.

use std::collections::HashMap;
use std::net::SocketAddr;

use rocewell_block::target::Key;
use rocewell_block::target::admin::Origin;
use rocewell_boundary::{CONNECTIONS_MAX, ConnectionCounter, ConnectionId, ConnectionView};
use rocewell_engine::{Counters, Slab, Time};

use crate::cores::{PortId, Route};
use crate::retransmissions::WatchedSocket;

/// A connection as its RDMA endpoint's manager knows it.
pub type ManagerId = (PortId, rocewell_fabric::ConnectionId);

#[derive(Clone, Copy)]
pub enum Phase {
    /// Control has been asked. Nothing has been made for it yet.
    Asked { until: Time },
    /// On a core, which reports when it has closed and drained.
    Placed(Route),
}

pub struct Entry {
    pub view: ConnectionView,
    pub origin: Origin,
    pub phase: Phase,
    pub rdma: Option<ManagerId>,
    pub tcp: Option<WatchedSocket>,
    /// Its core writes to them for as long as it is placed.
    pub counters: Option<Counters<ConnectionCounter>>,
}

pub struct Registry {
    entries: Slab<Entry>,
    by_id: HashMap<ConnectionId, Key>,
    by_manager_id: HashMap<ManagerId, Key>,
    last_id: u64,
}

impl Registry {
    pub fn new() -> Self {
        Self {
            entries: Slab::new(CONNECTIONS_MAX),
            by_id: HashMap::new(),
            by_manager_id: HashMap::new(),
            last_id: 0,
        }
    }

    /// `None` when there are too many.
    pub fn insert(
        &mut self,
        origin: Origin,
        peer: SocketAddr,
        rdma: Option<ManagerId>,
        until: Time,
    ) -> Option<Key> {
        let id = ConnectionId(self.last_id + 1);
        let (listener, queue) = (origin.listener.clone(), origin.proposal.map(|proposal| proposal.queue_id));
        let view = ConnectionView {
            id,
            listener,
            peer,
            core: 0,
            queue,
            host: None,
            subsystem: None,
            counters: None,
        };
        let entry = Entry { view, origin, phase: Phase::Asked { until }, rdma, tcp: None, counters: None };
        let key = Key(self.entries.insert(entry).ok()?);
        self.last_id = id.0;
        self.by_id.insert(id, key);
        self.by_manager_id.extend(rdma.map(|manager_id| (manager_id, key)));
        Some(key)
    }

    pub fn remove(&mut self, key: Key) -> Entry {
        let entry = self.entries.remove(key.0).expect("a connection is removed once");
        self.by_id.remove(&entry.view.id);
        if let Some(manager_id) = entry.rdma {
            self.by_manager_id.remove(&manager_id);
        }
        entry
    }

    pub fn find(&self, id: ConnectionId) -> Option<Key> {
        self.by_id.get(&id).copied()
    }

    pub fn find_rdma(&self, id: ManagerId) -> Option<Key> {
        self.by_manager_id.get(&id).copied()
    }

    pub fn iter(&self) -> impl Iterator<Item = (Key, &Entry)> {
        self.entries.iter().map(|(key, entry)| (Key(key), entry))
    }

    pub fn sockets(&mut self) -> impl Iterator<Item = &mut WatchedSocket> {
        self.entries.iter_mut().filter_map(|(_, entry)| entry.tcp.as_mut())
    }

    pub fn keys_where(&self, chosen: impl Fn(&Entry) -> bool) -> Vec<Key> {
        self.iter().filter(|(_, entry)| chosen(entry)).map(|(key, _)| key).collect()
    }

    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }
}

impl std::ops::Index<Key> for Registry {
    type Output = Entry;

    fn index(&self, key: Key) -> &Entry {
        &self.entries[key.0]
    }
}

impl std::ops::IndexMut<Key> for Registry {
    fn index_mut(&mut self, key: Key) -> &mut Entry {
        &mut self.entries[key.0]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_is_bounded_and_a_reused_key_never_answers_to_an_old_id() {
        let peer: SocketAddr = "127.0.0.1:1".parse().unwrap();
        let origin = Origin { listener: "l".into(), local: peer.ip(), proposal: None };
        let manager_id = |n| (PortId(1), rocewell_fabric::ConnectionId(n));
        let mut registry = Registry::new();
        let keys: Vec<_> = (0..)
            .map_while(|n| registry.insert(origin.clone(), peer, Some(manager_id(n)), Time::NEVER))
            .collect();
        assert_eq!(keys.len(), CONNECTIONS_MAX);

        let old = registry.remove(keys[7]).view.id;
        assert_eq!(registry.insert(origin, peer, None, Time::NEVER), Some(keys[7]));
        assert_eq!((registry.find(old), registry.find_rdma(manager_id(7))), (None, None));
        assert_eq!(registry.find(registry[keys[7]].view.id), Some(keys[7]));
    }
}
