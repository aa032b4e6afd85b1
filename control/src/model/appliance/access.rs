//! Which hosts may stay, as their keys and the exports change, and which may use the echo service.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use rocewell_auth::{
    AccessDenied, AccessList, Derivation, HostTlsKey, Keys, TlsMode, check_access, check_tls,
};
use rocewell_boundary::{ConnectionId, ConnectionView, Protocol};
use rocewell_config::{Config, Export, Host, Hosts, Listener, Tls, TlsKeyDerivation};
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

pub(super) fn tls_keys(config: &Config) -> Arc<BTreeMap<String, HostTlsKey>> {
    let entry = |host: &Host| {
        let derivation = match host.tls_key_derivation {
            TlsKeyDerivation::Standard => Derivation::Standard,
            TlsKeyDerivation::Compat => Derivation::Compat,
        };
        let key = host.tls_key.clone()?;
        Some((host.id(), HostTlsKey { key, derivation }))
    };
    Arc::new(config.hosts.iter().filter_map(entry).collect())
}

pub(super) fn tls_mode(listener: &Listener) -> TlsMode {
    match listener.tls {
        Tls::Off => TlsMode::Off,
        Tls::Optional => TlsMode::Optional,
        Tls::Required => TlsMode::Required,
    }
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
        (self.keys, self.tls_keys) = (keys, tls_keys(&self.config));
    }

    /// The echo service is for any host that some export on the listener allows.
    pub fn check_echo(&self, listener: &str, host: &str, lacks_proof: bool) -> Result<(), AccessDenied> {
        let check = |export| check_access(export, listener, host, lacks_proof);
        check(self.access.values().find(|export| check(Some(export)).is_ok()))
    }

    fn breaks_tls_rule(&self, view: &ConnectionView) -> bool {
        // For these two, `host` is an access key.
        let host = view.host.as_ref().filter(|_| !matches!(view.protocol, Protocol::S3 | Protocol::Arrow));
        let (Some(host), Some(listener)) = (host, self.listener(&view.listener)) else { return false };
        let (has_key, is_discovery) =
            (self.tls_keys.contains_key(host), view.subsystem.as_deref() == Some(DISCOVERY_NQN));
        check_tls(tls_mode(&listener.config), has_key, view.tls.is_some(), is_discovery).is_err()
    }

    fn may_stay(&self, view: &ConnectionView) -> bool {
        let (host, lacks_proof) =
            (view.host.as_deref().unwrap_or_default(), self.unauthenticated.contains(&view.id));
        match view.subsystem.as_deref() {
            _ if self.breaks_tls_rule(view) => false,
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
