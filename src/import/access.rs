//! Who may connect, and with which keys. The old targets ask for a key by subsystem, but here a host's keys hold
//! everywhere. So a host may come to need a key where it needed none, and never the reverse.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;
use std::str::FromStr;

use rocewell_config::Nqn;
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

#[derive(Default)]
pub struct Access<'a> {
    exports: Vec<Export<'a>>,
    keys: BTreeMap<&'a str, Keys>,
}

impl<'a> Access<'a> {
    /// Returns the export's `hosts`.
    pub fn admit(
        &mut self,
        subsystem: &'a Subsystem,
        has_plain_listener: bool,
        report: &mut Report,
    ) -> Value {
        let (nqn, admits_any, mut hosts) = (subsystem.nqn.as_str(), subsystem.admits_any, BTreeMap::new());
        for host in &subsystem.hosts {
            match checked_keys(host, report).and_then(|keys| self.merge(&host.nqn, keys)) {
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
