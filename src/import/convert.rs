//! Ports become listeners, and subsystems become exports.

use std::collections::HashSet;
use std::fs;
use std::net::SocketAddr;

use rocewell_config::{Address, Model, Nqn, Protocol, Serial, Tls, overlap};
use rocewell_wire::nvme::fabrics::DISCOVERY_NQN;

use super::access::Access;
use super::document::{Document, line, optional};
use super::report::Report;
use super::target::{Cause, Port, Subsystem, Target};
use super::volumes::Volumes;

struct Listener {
    name: String,
    protocol: Protocol,
    address: SocketAddr,
    tls: Tls,
    subsystems: HashSet<String>,
}

pub fn convert(target: &Target, document: &mut Document, report: &mut Report) {
    let listeners = listeners(&target.ports, document, report);
    let (mut volumes, mut access, mut seen) =
        (Volumes::default(), Access::new(&target.subsystems), HashSet::new());
    for subsystem in &target.subsystems {
        let nqn = &subsystem.nqn;
        let checked = match nqn.parse::<Nqn>() {
            _ if nqn == DISCOVERY_NQN => Err("that NQN is for discovery".into()),
            _ if !seen.insert(nqn) => Err("a second subsystem with this NQN".into()),
            parsed => parsed,
        };
        if let Err(cause) = checked {
            report.leave_out(nqn, cause);
            continue;
        }
        let own = Vec::from_iter(listeners.iter().filter(|listener| listener.subsystems.contains(nqn)));
        if own.is_empty() {
            report.warn(nqn, "it is on no listener, so no host can reach it");
        }
        let name = document.name("export", last_part(nqn));
        let lines = [
            line("name", name.as_str()),
            line("nqn", nqn.as_str()),
            optional("serial", serial(subsystem, report)),
            optional("model", model(subsystem, report)),
            line("volumes", volumes.add(subsystem, &name, document, report)),
            // Always a list, since the default of all would put it on listeners that it was not on.
            line("listeners", Vec::from_iter(own.iter().map(|listener| listener.name.as_str()))),
            line(
                "hosts",
                access.admit(subsystem, &Vec::from_iter(own.iter().map(|listener| listener.tls)), report),
            ),
        ];
        document.table("export", lines);
    }
    for (nqn, lines) in access.hosts(report) {
        let files = lines.map(|(key, extension, secret)| {
            optional(key, secret.map(|secret| document.secret(last_part(&nqn), extension, &secret)))
        });
        document.table("host", [line("nqn", nqn.as_str())].into_iter().chain(files));
    }
}

fn last_part(nqn: &str) -> &str {
    nqn.rsplit(':').next().unwrap_or(nqn)
}

fn serial(subsystem: &Subsystem, report: &mut Report) -> Option<String> {
    let Some(old) = &subsystem.serial else {
        report.warn(&subsystem.nqn, "no serial number is saved, so it gets a new one");
        return None;
    };
    // udev does the same to the names in /dev/disk/by-id.
    let new = Vec::from_iter(old.split_whitespace()).join("_");
    if let Err(cause) = new.parse::<Serial>() {
        report.warn(&subsystem.nqn, format_args!("it gets a new serial number, because {cause}"));
        return None;
    }
    if new != *old {
        report
            .warn(&subsystem.nqn, format_args!("its serial number becomes {new}, as it may have no spaces"));
    }
    Some(new)
}

fn model<'a>(subsystem: &'a Subsystem, report: &mut Report) -> Option<&'a str> {
    let checked = subsystem.model.parse::<Model>();
    let warn =
        |cause| report.warn(&subsystem.nqn, format_args!("its model becomes Rocewell, because {cause}"));
    checked.map(|_| subsystem.model.as_str()).map_err(warn).ok()
}

fn listeners(ports: &[Port], document: &mut Document, report: &mut Report) -> Vec<Listener> {
    let mut listeners = Vec::<Listener>::new();
    for port in ports {
        let (protocol, address) = match endpoint(port) {
            Ok(endpoint) => endpoint,
            Err(cause) => {
                report.leave_out(port, cause);
                continue;
            }
        };
        let subsystems = port.subsystems.iter().cloned();
        match listeners.iter_mut().find(|other| other.protocol == protocol && overlap(other.address, address))
        {
            Some(same) if (same.address, same.tls) == (address, port.tls) => {
                same.subsystems.extend(subsystems)
            }
            Some(other) => report.leave_out(
                port,
                format_args!(
                    "listener {} covers that address, or has it with another TLS setting",
                    other.name
                ),
            ),
            None => {
                let wanted = format!("{}-{}-{}", port.transport, address.ip(), address.port());
                let name = document.name("listener", &wanted.replace(':', "_"));
                listeners.push(Listener {
                    name,
                    protocol,
                    address,
                    tls: port.tls,
                    subsystems: subsystems.collect(),
                });
            }
        }
    }
    for Listener { name, protocol, address, tls, subsystems } in &listeners {
        let lines = [
            line("name", name.as_str()),
            line("protocol", protocol.to_string()),
            line("address", address.to_string()),
            optional("tls", (*tls != Tls::Off).then(|| tls.to_string())),
            optional("discovery_only", subsystems.is_empty().then_some(true)),
        ];
        document.table("listener", lines);
    }
    listeners
}

fn endpoint(port: &Port) -> Result<(Protocol, SocketAddr), Cause> {
    let protocol = match port.transport.as_str() {
        "tcp" => Protocol::NvmeTcp,
        "rdma" if port.tls == Tls::Off => Protocol::NvmeRdma,
        "rdma" => return Err("only TCP has TLS".into()),
        _ => return Err("Rocewell has only the transports TCP and RDMA".into()),
    };
    let ip = port.address.trim_matches(['[', ']']);
    let ip = match ip.split_once('%') {
        Some((ip, interface)) => format!("[{ip}%{}]", interface_index(interface)?),
        None if ip.contains(':') => format!("[{ip}]"),
        None => ip.to_owned(),
    };
    let Address::<4420>(address) = format!("{ip}:{}", port.service).parse()?;
    Ok((protocol, address))
}

fn interface_index(interface: &str) -> Result<u32, Cause> {
    let of_name =
        || fs::read_to_string(format!("/sys/class/net/{interface}/ifindex")).ok()?.trim().parse().ok();
    interface
        .parse()
        .ok()
        .or_else(of_name)
        .ok_or_else(|| format!("this machine has no interface {interface}"))
}
