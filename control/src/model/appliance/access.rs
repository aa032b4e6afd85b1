//! Which hosts may stay, as their keys and the exports change, and which may use the echo service.

use std::collections::{BTreeMap, HashMap, HashSet};

use rocewell_auth::{AccessDenied, AccessList, Keys, check_access};
use rocewell_boundary::{ConnectionId, ConnectionView, Protocol};
use rocewell_config::{Config, Export, Host, Hosts, Listener};
use rocewell_wire::nvme::fabrics::DISCOVERY_NQN;

use super::Appliance;
use crate::model::Resource;
use crate::model::scope::Scope;

pub(super) fn lists(config: &Config, scope: &Scope) -> HashMap<String, AccessList> {
    let entry = |export: &Export| {
        let listeners = config.listeners.iter().filter(|each| export.is_on(each)).map(Listener::id).collect();
        let hosts = match &export.hosts {
            Hosts::Any => None,
            Hosts::Only(hosts) => Some(hosts.iter().map(ToString::to_string).collect()),
        };
        (export.nqn().to_string(), AccessList { listeners, hosts })
    };
    scope.exports_of(&config.exports).map(|(_, export)| entry(export)).collect()
}

pub(super) fn keys(config: &Config) -> BTreeMap<String, Keys> {
    let entry = |host: &Host| {
        Some((host.id(), Keys { host: host.secret.clone()?, controller: host.controller_secret.clone() }))
    };
    config.hosts.iter().filter_map(entry).collect()
}

impl Appliance {
    /// A host that gets its first key loses the connections that it made without. A new key ends none.
    pub(super) fn follow_keys(&mut self) {
        let keys = keys(&self.config);
        let is_new = |host: &String| keys.contains_key(host) && !self.keys.contains_key(host);
        let unauthenticated = self.connections.open().filter(|view| {
            self.unauthenticated.contains(&view.id)
                || view.host.as_ref().is_some_and(is_new) && view.subsystem.as_deref() != Some(DISCOVERY_NQN)
        });
        self.unauthenticated = unauthenticated.map(|view| view.id).collect();
        self.keys = keys;
    }

    /// The echo service is for any host that some export on the listener allows.
    pub fn check_echo(&self, listener: &str, host: &str, lacks_proof: bool) -> Result<(), AccessDenied> {
        let check = |export| check_access(export, listener, host, lacks_proof);
        check(self.access.values().find(|export| check(Some(export)).is_ok()))
    }

    fn may_stay(&self, view: &ConnectionView) -> bool {
        let (host, lacks_proof) =
            (view.host.as_deref().unwrap_or_default(), self.unauthenticated.contains(&view.id));
        match view.subsystem.as_deref() {
            None if view.protocol == Protocol::Rpc => {
                self.check_echo(&view.listener, host, lacks_proof).is_ok()
            }
            None | Some(DISCOVERY_NQN) => self.listener(&view.listener).is_some(),
            Some(nqn) => check_access(self.access.get(nqn), &view.listener, host, lacks_proof).is_ok(),
        }
    }

    /// The connections that the config no longer allows, and that have yet to close.
    pub fn revoked_connections(&self) -> HashSet<ConnectionId> {
        self.connections.open().filter(|view| !self.may_stay(view)).map(|view| view.id).collect()
    }

    /// The dataplane cuts off all others by itself.
    pub(super) fn close_revoked_echoes(&mut self) {
        let revoked =
            self.connections.open().filter(|view| view.protocol == Protocol::Rpc && !self.may_stay(view));
        Vec::from_iter(revoked.map(|view| view.id)).into_iter().for_each(|id| self.close_connection(id));
    }
}
