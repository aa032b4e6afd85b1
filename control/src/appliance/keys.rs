//! Which hosts must authenticate, as that changes.

use std::collections::BTreeMap;

use rocewell_auth::Keys;
use rocewell_boundary::ConnectionView;
use rocewell_config::{Config, DISCOVERY_NQN, Host};

use super::Appliance;

/// Keeps those of `known` that the file's hosts have, and adds the API's.
pub(super) fn with_made(
    mut known: BTreeMap<String, Keys>,
    file: &Config,
    config: &Config,
) -> BTreeMap<String, Keys> {
    let named = file.hosts.iter().filter(|host| host.secret_file.is_some());
    let made = |host: &Host| {
        Some((
            host.nqn.to_string(),
            Keys { host: host.secret.clone()?, controller: host.controller_secret.clone() },
        ))
    };
    named
        .filter_map(|host| known.remove_entry(host.nqn.as_str()))
        .chain(config.hosts.iter().filter_map(made))
        .collect()
}

impl Appliance {
    /// A host that gets its first key loses the connections that it made without. A new key ends none.
    pub(super) fn follow_keys(&mut self, known: BTreeMap<String, Keys>) {
        let keys = with_made(known, &self.file, &self.config);
        let is_unproven = |view: &&ConnectionView| {
            let is_new = |host: &String| keys.contains_key(host) && !self.keys.contains_key(host);
            view.host.as_ref().is_some_and(is_new) && view.subsystem.as_deref() != Some(DISCOVERY_NQN)
        };
        let still_closing = self.connections.open().filter(|view| self.unproven.contains(&view.id));
        self.unproven =
            still_closing.chain(self.connections.open().filter(is_unproven)).map(|view| view.id).collect();
        (self.keys, self.unreviewed) = (keys, true);
    }
}
