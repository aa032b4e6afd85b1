use std::fs;

use rocewell_auth::{Derivation, Names, Psk, TlsKey};
pub use support::nvme::*;

pub use crate::openssl::Tunnel;
pub use crate::tap::{Fault, Tap};

/// The scripted host's, in the file `key`.
pub const KEY: &str = "NVMeTLSkey-1:01:VRLbtnN9AQb2WXW3c9+wEf/DRLz0QuLdbYvEhwtdWwNf9LrZ:";
/// The other host's, in the file `other`.
pub const OTHER_KEY: &str = "NVMeTLSkey-1:01:AQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQHMnzFi:";
pub const SHA384_KEY: &str =
    "NVMeTLSkey-1:02:AQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBz4YagQ==:";
pub const OTHER_NQN: &str = "nqn.2026-12.com.example:other";
pub const KEYLESS_NQN: &str = "nqn.2026-12.com.example:keyless";

/// The listener `tcp` has this mode. `host` is the rest of the scripted host's table.
pub fn configure(site: &Site, mode: &str, host: &str) {
    let mode = format!("tls = '{mode}'\n");
    let hosts = format!(
        "[[host]]\nnqn = '{OTHER_NQN}'\ntls_key_file = 'other'\n[[host]]\nnqn = '{HOST_NQN}'\n{host}\n"
    );
    site.configure(&[RDMA_LISTENER, DIRECT_LISTENER, TCP_LISTENER, &mode, SCRATCH, MIXED, &hosts]);
}

pub fn keyed_site(mode: &str) -> Site {
    let site = Site::new(&[]);
    fs::write(site.path("key"), format!("{KEY}\n")).unwrap();
    fs::write(site.path("other"), OTHER_KEY).unwrap();
    configure(&site, mode, "tls_key_file = 'key'");
    site
}

pub fn psk(key: &str, version: u8, derivation: Derivation, names: Names<'_>) -> Psk {
    let derive = [TlsKey::psk_of_version_0, TlsKey::psk_of_version_1][usize::from(version)];
    derive(&key.parse().unwrap(), names, derivation).unwrap()
}

/// The scripted host's, for the export `scratch`.
pub fn usual_psk() -> Psk {
    psk(KEY, 1, Derivation::Standard, Names { host: HOST_NQN, subsystem: &nqn("scratch") })
}

pub fn named_host(site: &Site, transport: Transport, nqn: &str) -> Host {
    Host { nqn: nqn.into(), ..Host::new(site, transport) }
}

pub fn reload(site: &Site) {
    support::commands::run(site, "reload");
}

/// The disconnect that `act` leads to.
pub fn next_disconnect(appliance: &Appliance<'_>, act: impl FnOnce()) -> Value {
    let before = appliance.get("/api/v1/disconnects")[0].clone();
    act();
    wait_for("a disconnect", || {
        Some(appliance.get("/api/v1/disconnects")[0].clone()).filter(|it| *it != before)
    })
}

#[track_caller]
pub fn expect_in_log(site: &Site, text: &str) {
    wait_for(text, || site.log().contains(text).then_some(()));
}
