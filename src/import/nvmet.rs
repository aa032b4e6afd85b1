//! What `nvmetcli save` writes.

use std::collections::HashMap;

use rocewell_config::Tls;
use rocewell_wire::nvme::fabrics::DISCOVERY_NQN;

use super::error::ImportError;
use super::json::Node;
use super::report::Report;
use super::target::{
    Admission, Backend, Keys, Namespace, Port, Store, Subsystem, Target, check_controller_ids,
    check_transfer_size, namespace_subject,
};

const LIVE: &str = "import /sys/kernel/config/nvmet instead";

/// The ANA group of each enabled namespace, by its subsystem's NQN.
type Groups = HashMap<String, Vec<u64>>;

pub fn read(root: &Node, report: &mut Report) -> Result<Target, ImportError> {
    report.unknown("nvmet", &root.unknown_keys("discovery hosts ports subsystems"));
    if let Some(nqn) = root.get("discovery")?.text("nqn")?.filter(|nqn| nqn != DISCOVERY_NQN) {
        report.leave_out("discovery", format_args!("its own NQN, {nqn}; hosts must ask for {DISCOVERY_NQN}"));
    }
    let hosts = root.list("hosts")?.into_iter().map(|host| Ok((host.required_text("nqn")?, host)));
    let hosts = hosts.collect::<Result<HashMap<_, _>, ImportError>>()?;
    let (mut target, mut groups) = (Target::default(), Groups::new());
    for node in root.list("subsystems")? {
        target.subsystems.extend(subsystem(&node, &hosts, &mut groups, report)?);
    }
    for node in root.list("ports")? {
        target.ports.extend(port(&node, &groups, report)?);
    }
    // The order of a saved list is that of a directory, which means nothing.
    target.subsystems.sort_by(|one, other| one.nqn.cmp(&other.nqn));
    target.ports.sort_by_key(ToString::to_string);
    Ok(target)
}

fn subsystem(
    node: &Node,
    hosts: &HashMap<String, Node>,
    groups: &mut Groups,
    report: &mut Report,
) -> Result<Option<Subsystem>, ImportError> {
    let (nqn, attributes) = (node.required_text("nqn")?, node.get("attr")?);
    for passthru in node.list("passthru")? {
        if passthru.flag("enable")? {
            report.leave_out(
                &nqn,
                "it passes commands through to a drive; serve that drive's block device instead",
            );
            return Ok(None);
        }
    }
    report.unknown(&nqn, &node.unknown_keys("allowed_hosts attr namespaces nqn passthru"));
    let known = "allow_any_host cntlid_max cntlid_min firmware ieee_oui model pi_enable qid_max serial \
                 subsys_vendor_id vendor_id version";
    report.unknown(&nqn, &attributes.unknown_keys(known));
    check_controller_ids(&nqn, attributes.number("cntlid_min")?, attributes.number("cntlid_max")?, report);
    if attributes.flag("pi_enable")? {
        report
            .leave_out(&nqn, "protection information: hosts will see no metadata, so disconnect them first");
    }
    let mut namespaces = Vec::new();
    for each in node.list("namespaces")? {
        namespaces.push(namespace(&each, &nqn, report)?);
        if each.flag("enable")? {
            let group = each.number("ana_grpid")?.or(each.get("ana")?.number("grpid")?);
            groups.entry(nqn.clone()).or_default().push(group.unwrap_or(1));
        }
    }
    namespaces.sort_by_key(|namespace| namespace.nsid);
    let admits_any = attributes.flag("allow_any_host")?;
    // nvmet asks for no key where it admits any host.
    let mut listed = if admits_any { Vec::new() } else { node.texts("allowed_hosts")? };
    listed.sort();
    let admit = |nqn: String| admission(hosts.get(&nqn), nqn, report);
    Ok(Some(Subsystem {
        hosts: listed.into_iter().map(admit).collect::<Result<_, _>>()?,
        serial: attributes.text("serial")?,
        model: attributes.text("model")?.unwrap_or_else(|| "Linux".into()),
        nqn,
        admits_any,
        namespaces,
    }))
}

fn admission(host: Option<&Node>, nqn: String, report: &mut Report) -> Result<Admission, ImportError> {
    let Some(host) = host else {
        return Ok(Admission {
            nqn,
            keys: Err("it is not among the saved hosts, so its keys are unknown".into()),
        });
    };
    let (subject, dhchap) = (format!("host {nqn}"), host.get("dhchap")?);
    report.unknown(&subject, &host.unknown_keys("dhchap nqn"));
    report.unknown(&subject, &dhchap.unknown_keys("ctrl_key dhgroup hash key"));
    if !dhchap.is_present() {
        let doubt = format_args!(
            "this file does not say whether they have DH-HMAC-CHAP keys, so they are admitted by name alone. If any \
             has a key, {LIVE}"
        );
        report.warn("the hosts", doubt);
    }
    let keys = Keys { secret: dhchap.text("key")?, controller_secret: dhchap.text("ctrl_key")?, tls: None };
    let group = dhchap.word("dhgroup")?;
    if keys.secret.is_some() && group.starts_with("ffdhe") {
        report
            .leave_out(&subject, format_args!("its group, {group}: ffdhe2048 is used if the host offers it"));
    }
    Ok(Admission { nqn, keys: Ok(keys) })
}

fn namespace(node: &Node, nqn: &str, report: &mut Report) -> Result<Namespace, ImportError> {
    let (nsid, device) = (node.required_number("nsid")?, node.get("device")?);
    let subject = namespace_subject(nqn, nsid);
    report.unknown(&subject, &node.unknown_keys("ana ana_grpid buffered_io device enable nsid p2pmem resv"));
    report.unknown(&subject, &device.unknown_keys("nguid path uuid"));
    let is_buffered = node.flag("buffered_io")?;
    let store = match device.text("path")?.filter(|path| path != "(null)") {
        None => Err("it has no device".into()),
        Some(path) if !node.flag("enable")? => Err(format!("it is disabled; its device is {path}")),
        Some(path) => {
            if path.starts_with("/dev/") && !node.get("buffered_io")?.is_present() {
                let doubt = format_args!(
                    "this file does not say whether they use buffered_io, with which hosts see blocks of 4096 bytes \
                     on any device. If any does, {LIVE}"
                );
                report.warn("the block devices", doubt);
            }
            Ok(Store::new(Backend::File { path: path.into(), is_buffered }, None))
        }
    };
    let mut differences = Vec::new();
    if node.get("resv")?.flag("enable")? {
        differences
            .push("its reservation and registrations are not carried over; hosts must register again".into());
    }
    let nguid = Some(device.identifier("nguid")?.unwrap_or_default());
    Ok(Namespace { nsid, name: None, uuid: device.identifier("uuid")?, nguid, store, differences })
}

fn port(node: &Node, groups: &Groups, report: &mut Report) -> Result<Option<Port>, ImportError> {
    let address = node.get("addr")?;
    // `treq` also tells whether flow control may be turned off.
    let requirement = address.word("treq")?;
    let tls = match address.word("tsas")?.starts_with("tls") {
        true if requirement.starts_with("not required") => Tls::Optional,
        true => Tls::Required,
        false => Tls::Off,
    };
    let mut port = Port {
        transport: address.word("trtype")?,
        address: address.text("traddr")?.unwrap_or_default(),
        service: address.text("trsvcid")?.unwrap_or_default(),
        tls,
        subsystems: node.texts("subsystems")?,
    };
    if port.subsystems.is_empty() {
        report.leave_out(&port, "it has no subsystem, so nvmet did not listen on it");
        return Ok(None);
    }
    report.unknown(&port, &node.unknown_keys("addr ana_groups param portid referrals subsystems"));
    report.unknown(&port, &address.unknown_keys("adrfam traddr treq trsvcid trtype tsas"));
    report.unknown(&port, &node.get("param")?.unknown_keys("inline_data_size max_queue_size pi_enable"));
    if tls != Tls::Off {
        let cure =
            "its TLS keys, which are in the kernel's keyring. Give each host's as tls_key_file in a [[host]]";
        report.leave_out(&port, cure);
    } else if requirement.starts_with("required") {
        report
            .warn(&port, "it told hosts that it requires a secure channel, but had no TLS, and has none now");
    }
    if port.transport == "tcp" {
        check_transfer_size("tcp", u64::MAX, report);
    }
    if port.address == "::" {
        report.warn(&port, "it no longer takes IPv4 too; if hosts use that, add a listener on 0.0.0.0");
    }
    if !node.list("referrals")?.is_empty() {
        report.leave_out(&port, "its referrals; see referrals in [gateway]");
    }
    drop_standby_paths(node, &mut port, groups, report)?;
    Ok(Some(port).filter(|port| !port.subsystems.is_empty()))
}

/// A path that ANA keeps hosts off may lead to a stale copy, and here it would be used.
fn drop_standby_paths(
    node: &Node,
    port: &mut Port,
    groups: &Groups,
    report: &mut Report,
) -> Result<(), ImportError> {
    // nvmet starts with group 1 optimized, and every other inaccessible.
    let mut states = HashMap::from([(1, "optimized".to_owned())]);
    for group in node.list("ana_groups")? {
        states.insert(group.required_number("grpid")?, group.get("ana")?.word("state")?);
    }
    for nqn in std::mem::take(&mut port.subsystems) {
        let state = |group| states.get(group).map_or("inaccessible", String::as_str);
        let found = Vec::from_iter(groups.get(&nqn).into_iter().flatten().map(state));
        let subject = format!("{nqn} on {port}");
        if let Some(state) = found.iter().find(|state| !state.ends_with("optimized")) {
            report.leave_out(subject, format_args!("a namespace has the ANA state {state} there"));
            continue;
        }
        if found.contains(&"non-optimized") {
            report.warn(subject, "this path was non-optimized, and hosts will now use it like any other");
        }
        port.subsystems.push(nqn);
    }
    Ok(())
}
