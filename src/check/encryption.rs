//! Which paths are encrypted and which are in the clear, and how long each certificate lasts.

use std::collections::HashSet;
use std::time::SystemTime;

use rocewell_config::{Backend, Config, Host, Hosts, Listener, PoolBackend, Protocol, Tls};
use rocewell_control::DeclaredCertificate;

use super::Findings;

const ENCRYPTED: &str = "encrypted";
const CLEAR: &str = "clear";
const SET_CERTIFICATE: &str = "set tls_cert_file and tls_key_file";

pub fn examine(config: &Config, findings: &mut Findings) {
    match (&config.admin.tls_cert_file, config.admin.listen.0.ip().is_loopback()) {
        (Some(_), _) => findings.fact(ENCRYPTED, "admin: HTTPS"),
        (None, true) => findings.fact(CLEAR, "admin: HTTP, on loopback only"),
        (None, false) => {
            findings.fact(CLEAR, format_args!("admin: HTTP, with its tokens; {SET_CERTIFICATE}"))
        }
    }
    config.listeners.iter().for_each(|listener| examine_listener(listener, findings));
    if config.listeners.iter().any(|listener| listener.rdma_ip().is_some()) {
        findings.fact(
            CLEAR,
            "RoCE has no TLS; keep it to a network of its own, or use the NICs' IPsec or MACsec",
        );
    }
    if config.volumes.iter().any(|volume| volume.backend == Backend::Rbd)
        || config.pools.iter().any(|pool| pool.backend == PoolBackend::Rbd)
    {
        findings.fact(
            CLEAR,
            "Ceph: the data to and from the cluster, unless its config has ms_client_mode = secure",
        );
    }
    if config.listeners.iter().all(|listener| listener.tls == Tls::Off) {
        for host in config.hosts.iter().filter(|host| has_key(host)) {
            findings.advise(format!(
                "host {} has a TLS key, and so cannot connect until an nvme-tcp listener has tls = \"optional\" or \
                 \"required\"",
                host.nqn
            ));
        }
    }
    examine_exports(config, findings);
    DeclaredCertificate::all(config).for_each(|declared| examine_certificate(&declared, findings));
}

fn has_key(host: &Host) -> bool {
    host.tls_key.is_some() || host.tls_key_file.is_some()
}

/// The hosts that an export admits, and that the TLS rules of all its listeners refuse.
fn examine_exports(config: &Config, findings: &mut Findings) {
    let keyed: HashSet<_> =
        config.hosts.iter().filter(|host| has_key(host)).map(|it| it.nqn.as_str()).collect();
    // If none has, each host with a key has had its advice.
    let has_tls = config.listeners.iter().any(|listener| listener.tls != Tls::Off);
    for export in &config.exports {
        let modes = Vec::from_iter(config.listeners.iter().filter(|it| export.is_on(it)).map(|it| it.tls));
        let are_all = |mode: Tls| !modes.is_empty() && modes.iter().all(|each| *each == mode);
        let name = &export.name;
        if matches!(export.hosts, Hosts::Any) && keyed.is_empty() && are_all(Tls::Required) {
            findings.advise(format!(
                "no host can reach export {name}: its listeners all require TLS, and no host has a TLS key"
            ));
        }
        for host in export.hosts.listed() {
            let cause = match keyed.contains(host.as_str()) {
                false if are_all(Tls::Required) => {
                    "it has no TLS key, and the export's listeners all require TLS; give it a key"
                }
                true if has_tls && are_all(Tls::Off) => {
                    "it has a TLS key, and none of the export's listeners has TLS; add one that has"
                }
                _ => continue,
            };
            findings.advise(format!("host {host} cannot reach export {name}: {cause}"));
        }
    }
}

fn examine_listener(listener: &Listener, findings: &mut Findings) {
    let mut tell =
        |verdict, path: &str| findings.fact(verdict, format_args!("listener {}: {path}", listener.name()));
    match (listener.protocol, listener.tls) {
        (Protocol::NvmeTcp, Tls::Required) => tell(ENCRYPTED, "NVMe/TCP with TLS"),
        (Protocol::NvmeTcp, Tls::Optional) => {
            tell(ENCRYPTED, "NVMe/TCP, for hosts that have a TLS key");
            tell(CLEAR, "NVMe/TCP, for the other hosts; set tls = \"required\"");
        }
        (Protocol::NvmeTcp, Tls::Off) => {
            tell(CLEAR, "NVMe/TCP; set tls = \"required\", and give each host a TLS key")
        }
        (Protocol::NvmeRdma, _) => tell(CLEAR, "NVMe on RoCE; on a shared network, use nvme-tcp with TLS"),
        (Protocol::Direct, _) => tell(CLEAR, "direct sessions, messages and Arrow streams, on TCP and RoCE"),
        (Protocol::S3, _) => {
            match listener.tls_files() {
                Some(_) => tell(ENCRYPTED, "S3 by HTTPS"),
                None => tell(CLEAR, &format!("S3 by HTTP; {SET_CERTIFICATE}")),
            }
            if listener.rdma_ip().is_some() {
                tell(CLEAR, "the objects that clients ask to move on RoCE; rdma = false rules that out");
            }
        }
    }
}

/// Dates give advice and no problem, since a problem would refuse a restart even if that certificate is in service.
fn examine_certificate(declared: &DeclaredCertificate<'_>, findings: &mut Findings) {
    let subject = &declared.subject;
    let certificate = match declared.read() {
        Ok(certificate) => certificate,
        Err(problem) => return findings.problems.push(problem),
    };
    let (names, until) =
        (certificate.names.join(", "), humantime::format_rfc3339_seconds(certificate.not_after));
    if names.is_empty() {
        findings.advise(format!(
            "the certificate of {subject} has no subjectAltName, so most clients refuse it; make one that lists the \
             names and addresses that they connect to"
        ));
    } else {
        findings.fact("cert", format_args!("{subject}: for {names}, until {until}"));
    }
    if let Some(lapse) = certificate.lapse(SystemTime::now()) {
        findings.advise(format!("the certificate of {subject} {lapse}; {}", lapse.cure()));
    }
}
