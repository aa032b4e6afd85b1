//! Who may connect, and with which keys. The old targets ask for a key by subsystem, but here a host's keys hold
//! everywhere. So a host may come to need a key where it needed none, and never the reverse.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;
use std::str::FromStr;

use rocewell_config::{Nqn, Tls};
use toml::Value;

use super::report::Report;
use super::target::{Admission, Cause, Keys, Subsystem};

/// A key of `[[host]]`, how its file's name ends, and what that file holds.
pub type KeyFile = (&'static str, &'static str, Option<String>);

struct Export<'a> {
    nqn: &'a str,
    admits_any: bool,
    /// Whether a host could enter without TLS.
    has_plain_listener: bool,
    /// With the keys that each needed here.
    hosts: BTreeMap<&'a str, Keys>,
}

pub struct Access<'a> {
    exports: Vec<Export<'a>>,
    keys: BTreeMap<&'a str, Keys>,
    /// Those that had a TLS key for any subsystem.
    tls_hosts: BTreeSet<&'a str>,
}

fn has_tls_key(host: &Admission) -> bool {
    host.keys.as_ref().is_ok_and(|keys| keys.tls.is_some())
}

impl<'a> Access<'a> {
    pub fn new(subsystems: &'a [Subsystem]) -> Self {
        let hosts = subsystems.iter().flat_map(|subsystem| &subsystem.hosts);
        let tls_hosts = hosts.filter(|host| has_tls_key(host)).map(|host| host.nqn.as_str()).collect();
        Self { exports: Vec::new(), keys: BTreeMap::new(), tls_hosts }
    }

    /// Returns the export's `hosts`.
    pub fn admit(&mut self, subsystem: &'a Subsystem, listeners: &[Tls], report: &mut Report) -> Value {
        let (nqn, mut admits_any, mut hosts) =
            (subsystem.nqn.as_str(), subsystem.admits_any, BTreeMap::new());
        let has_plain_listener = listeners.iter().any(|tls| *tls != Tls::Required);
        let needs_tls = !listeners.is_empty() && !has_plain_listener;
        if admits_any && needs_tls && !self.tls_hosts.is_empty() {
            admits_any = false;
            report.leave_out(
                nqn,
                "allow_any_host: all its listeners require TLS, so only hosts with a key for it got in",
            );
        }
        for host in &subsystem.hosts {
            let keys = checked_keys(host, report).and_then(|keys| {
                if needs_tls && keys.tls.is_none() && self.tls_hosts.contains(host.nqn.as_str()) {
                    return Err(
                        "it had no TLS key for this subsystem, whose listeners all require one, and its key \
                                for another would now let it in"
                            .into(),
                    );
                }
                self.merge(&host.nqn, keys)
            });
            match keys {
                Ok(keys) => drop(hosts.insert(host.nqn.as_str(), keys)),
                Err(cause) => {
                    let result =
                        if admits_any { "The subsystem still admits any host" } else { "It is not admitted" };
                    report.leave_out(
                        format_args!("host {} of {nqn}", host.nqn),
                        format_args!("{cause}. {result}"),
                    );
                }
            }
        }
        let listed = if admits_any { "any".into() } else { Vec::from_iter(hosts.keys().copied()).into() };
        self.exports.push(Export { nqn, admits_any, has_plain_listener, hosts });
        listed
    }

    /// Adds to what the host has from other subsystems. One key must not open what another did.
    fn merge(&mut self, host: &'a str, keys: Keys) -> Result<Keys, Cause> {
        let all = self.keys.entry(host).or_default();
        let join = |old: &Option<String>, new: &Option<String>| match (old, new) {
            (Some(old), Some(new)) if old != new => {
                Err("it has another key elsewhere, and a host has one for all exports")
            }
            _ => Ok(old.clone().or(new.clone())),
        };
        *all = Keys {
            secret: join(&all.secret, &keys.secret)?,
            controller_secret: join(&all.controller_secret, &keys.controller_secret)?,
            tls: join(&all.tls, &keys.tls)?,
        };
        Ok(keys)
    }

    /// The hosts that have keys.
    pub fn hosts(self, report: &mut Report) -> Vec<(String, [KeyFile; 3])> {
        let mut hosts = Vec::new();
        for (host, keys) in self.keys.into_iter().filter(|(_, keys)| *keys != Keys::default()) {
            let (mut now_keyed, mut now_encrypted) = (BTreeSet::new(), BTreeSet::new());
            for export in
                self.exports.iter().filter(|export| export.admits_any || export.hosts.contains_key(host))
            {
                if keys.secret.is_some()
                    && export.hosts.get(host).is_none_or(|before| before.secret.is_none())
                {
                    now_keyed.insert(export.nqn);
                }
                if keys.tls.is_some() && export.has_plain_listener {
                    now_encrypted.insert(export.nqn);
                }
            }
            for (exports, need) in [(now_keyed, "give its DH-HMAC-CHAP key"), (now_encrypted, "use TLS")] {
                if !exports.is_empty() {
                    let exports = Vec::from_iter(exports).join(", ");
                    report.warn(
                        format_args!("host {host}"),
                        format_args!("it must now also {need} to reach {exports}"),
                    );
                }
            }
            let files = [
                ("secret_file", "key", keys.secret),
                ("controller_secret_file", "controller-key", keys.controller_secret),
                ("tls_key_file", "psk", keys.tls),
            ];
            hosts.push((host.to_owned(), files));
        }
        hosts
    }
}

fn checked_keys(host: &Admission, report: &mut Report) -> Result<Keys, Cause> {
    host.nqn.parse::<Nqn>()?;
    let saved = host.keys.clone()?;
    let mut keys = Keys {
        secret: checked::<rocewell_auth::Key>(saved.secret, "DH-HMAC-CHAP key")?,
        controller_secret: checked::<rocewell_auth::Key>(saved.controller_secret, "controller key")?,
        tls: checked::<rocewell_auth::TlsKey>(saved.tls, "TLS key")?,
    };
    if keys.controller_secret.is_some() && (keys.secret.is_none() || keys.secret == keys.controller_secret) {
        let cause = "its controller key, which needs a different key for the host. It is refused if it asks for that proof";
        report.leave_out(format_args!("host {}", host.nqn), cause);
        keys.controller_secret = None;
    }
    Ok(keys)
}

/// The keys' own errors quote nothing.
fn checked<Key: FromStr<Err: Display>>(text: Option<String>, noun: &str) -> Result<Option<String>, Cause> {
    let Some(text) = text else { return Ok(None) };
    text.parse::<Key>().map_err(|error| format!("its {noun} is not valid: {error}"))?;
    Ok(Some(text.trim_start_matches('\u{feff}').trim().to_owned()))
}
