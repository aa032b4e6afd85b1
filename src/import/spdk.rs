//! What SPDK's `rpc.py save_config` writes: the calls that would make the target again.

mod bdevs;

use std::collections::HashMap;
use std::fs;
use std::path::Path;

use rocewell_config::Tls;
use rocewell_wire::nvme::fabrics::DISCOVERY_NQN;

use self::bdevs::Bdevs;
use super::error::ImportError;
use super::json::Node;
use super::report::Report;
use super::target::{
    Admission, Cause, Keys, Namespace, Port, Subsystem, Target, check_controller_ids, check_transfer_size,
    namespace_subject,
};
use crate::secret_file;

/// Calls that only tune SPDK itself, besides those whose names end in `_set_options` or `_scan_accel_module`.
const TUNING: &str = "accel_assign_opc accel_set_driver bdev_enable_histogram bdev_examine bdev_nvme_set_hotplug \
                      bdev_nvme_set_multipath_policy bdev_wait_for_examine dpdk_cryptodev_set_driver \
                      framework_set_scheduler fsdev_set_opts nvmf_set_crdt \
                      nvmf_set_max_subsystems sock_set_default_impl virtio_blk_create_transport vmd_enable";

/// The parameters of each call, by its method. A method is taken out as it is read, so what remains is left out.
struct Calls<'a>(Vec<(String, Node<'a>)>);

impl<'a> Calls<'a> {
    fn of(root: &Node<'a>) -> Result<Self, ImportError> {
        let mut calls = Vec::new();
        for part in root.list("subsystems")? {
            for entry in part.list("config")? {
                // A list is a batch of calls.
                for call in if entry.is_list() { entry.items()? } else { vec![entry] } {
                    calls.push((call.required_text("method")?, call.get("params")?));
                }
            }
        }
        Ok(Self(calls))
    }

    fn take(&mut self, select: impl Fn(&str) -> bool) -> Vec<(String, Node<'a>)> {
        self.0.extract_if(.., |(method, _)| select(method)).collect()
    }

    fn named(&mut self, method: &str) -> Vec<Node<'a>> {
        self.take(|each| each == method).into_iter().map(|(_, parameters)| parameters).collect()
    }
}

pub fn read(root: &Node, report: &mut Report) -> Result<Target, ImportError> {
    let (mut calls, mut target) = (Calls::of(root)?, Target::default());
    let is_tuning = |method: &str| {
        method.ends_with("_set_options")
            || method.ends_with("_scan_accel_module")
            || TUNING.split_whitespace().any(|each| each == method)
    };
    calls.take(is_tuning);
    let limits = calls.named("bdev_set_qos_limit");
    let mut bdevs = Bdevs::new(&calls.take(|method| method.starts_with("bdev_")), &limits)?;
    for call in calls.named("nvmf_create_subsystem") {
        target.subsystems.push(subsystem(&call, report)?);
    }
    let mut keyring = Keyring::default();
    for call in calls.named("keyring_file_add_key") {
        keyring.0.insert(call.required_text("name")?, call.required_text("path")?);
    }
    for call in calls.named("nvmf_subsystem_add_host") {
        add_host(&call, &keyring, &mut target, report)?;
    }
    let shown = calls.named("nvmf_ns_add_host");
    for call in calls.named("nvmf_subsystem_add_ns") {
        add_namespace(&call, &shown, &mut bdevs, &mut target, report)?;
    }
    for call in calls.named("nvmf_subsystem_add_listener") {
        add_listener(&call, &mut target, report)?;
    }
    for call in calls.named("nvmf_create_transport") {
        check_transfer_size(&call.word("trtype")?, call.number("max_io_size")?.unwrap_or_default(), report);
    }
    for call in calls.named("nvmf_set_config") {
        if call.get("dhchap_dhgroups")?.is_present()
            && !call.texts("dhchap_dhgroups")?.contains(&"null".into())
        {
            let cause = "the choice of DH-HMAC-CHAP groups: a host that offers none is no longer refused";
            report.leave_out("nvmf_set_config", cause);
        }
    }
    bdevs.report_unused(report);
    for (method, _) in calls.0 {
        match method.as_str() {
            "nvmf_discovery_add_referral" => report.leave_out(method, "see referrals in [gateway]"),
            _ => report.leave_out(method, "Rocewell has nothing like it"),
        }
    }
    Ok(target)
}

fn subsystem(call: &Node, report: &mut Report) -> Result<Subsystem, ImportError> {
    let nqn = call.required_text("nqn")?;
    let known = "allow_any_host ana_reporting dmrsl enable_nssr max_cntlid max_discard_size_kib max_namespaces \
                 max_write_zeroes_size_kib min_cntlid model_number nqn passthrough serial_number wzsl";
    report.unknown(&nqn, &call.unknown_keys(known));
    check_controller_ids(&nqn, call.number("min_cntlid")?, call.number("max_cntlid")?, report);
    if call.flag("ana_reporting")? {
        report.warn(
            &nqn,
            "SPDK does not save ANA states. Hosts will use every listener, so remove any standby path",
        );
    }
    Ok(Subsystem {
        serial: Some(call.text("serial_number")?.unwrap_or_else(|| "0".repeat(20))),
        model: call.text("model_number")?.unwrap_or_else(|| "SPDK bdev Controller".into()),
        admits_any: call.flag("allow_any_host")?,
        hosts: Vec::new(),
        namespaces: Vec::new(),
        nqn,
    })
}

fn subsystem_of<'a>(call: &Node, target: &'a mut Target) -> Result<&'a mut Subsystem, ImportError> {
    let nqn = call.required_text("nqn")?;
    let found = target.subsystems.iter_mut().find(|subsystem| subsystem.nqn == nqn);
    found.ok_or_else(|| ImportError::NoSubsystem(call.place.clone()))
}

/// The path of each key's file, by its name.
#[derive(Default)]
struct Keyring(HashMap<String, String>);

impl Keyring {
    /// A name that is not known is not quoted, as it may be the key itself.
    fn read(&self, name: Option<String>) -> Result<Option<String>, Cause> {
        let Some(name) = name else { return Ok(None) };
        // Before SPDK had a keyring, `psk` was a path.
        let path = self.0.get(&name).or(Path::new(&name).is_file().then_some(&name));
        let path = path.ok_or("one of its keys is in no file that the configuration names")?;
        if fs::metadata(path).is_ok_and(|found| !found.is_file()) {
            return Err(format!("its key {path} is not a file"));
        }
        secret_file::read(path).map(Some).map_err(|error| format!("cannot read its key {path}: {error}"))
    }
}

fn add_host(
    call: &Node,
    keyring: &Keyring,
    target: &mut Target,
    report: &mut Report,
) -> Result<(), ImportError> {
    let nqn = call.required_text("host")?;
    if call.required_text("nqn")? == DISCOVERY_NQN {
        report.leave_out(
            "discovery",
            "its list of hosts: any host may ask, and is told of the exports that admit it",
        );
        return Ok(());
    }
    let (secret, controller, tls) =
        (call.text("dhchap_key")?, call.text("dhchap_ctrlr_key")?, call.text("psk")?);
    let keys = || match call.unknown_keys("dhchap_ctrlr_key dhchap_key host nqn psk").join(", ").as_str() {
        "" => Ok(Keys {
            secret: keyring.read(secret)?,
            controller_secret: keyring.read(controller)?,
            tls: keyring.read(tls)?,
        }),
        unknown => Err(format!("it has settings that import does not know: {unknown}")),
    };
    subsystem_of(call, target)?.hosts.push(Admission { nqn, keys: keys() });
    Ok(())
}

fn add_namespace(
    call: &Node,
    shown: &[Node],
    bdevs: &mut Bdevs,
    target: &mut Target,
    report: &mut Report,
) -> Result<(), ImportError> {
    let (subsystem, node) = (subsystem_of(call, target)?, call.get("namespace")?);
    let is_free = |nsid: &u64| subsystem.namespaces.iter().all(|namespace| namespace.nsid != *nsid);
    let nsid = node.number("nsid")?.filter(|nsid| *nsid != 0).or_else(|| (1..).find(is_free)).unwrap_or(1);
    let known = "anagrpid bdev_name eui64 hide_metadata nguid no_auto_visible nsid ptpl_file uuid";
    let unknown = [node.unknown_keys(known), call.unknown_keys("namespace nqn")].concat();
    report.unknown(namespace_subject(&subsystem.nqn, nsid), &unknown);
    let name = node.required_text("bdev_name")?;
    let mut bdev = bdevs.claim(&name);
    if node.flag("no_auto_visible")? && !is_shown_to_all(subsystem, nsid, shown)? {
        bdev.store =
            Err("only some of the subsystem's hosts may see it; give it an export of its own".into());
    }
    if node.text("eui64")?.is_some_and(|digits| digits.contains(|digit| digit != '0')) {
        bdev.differences
            .push("its EUI-64 is not kept, so Linux takes it for a new disk: disconnect hosts first".into());
    }
    if node.text("ptpl_file")?.is_some() {
        bdev.differences
            .push("its reservation and registrations are not carried over; hosts must register again".into());
    }
    subsystem.namespaces.push(Namespace {
        nsid,
        name: Some(name),
        // Both default to the bdev's UUID.
        uuid: node.identifier("uuid")?.or(bdev.uuid),
        nguid: node.identifier("nguid")?.or(bdev.uuid),
        store: bdev.store,
        differences: bdev.differences,
    });
    Ok(())
}

/// An export shows each of its volumes to all of its hosts.
fn is_shown_to_all(subsystem: &Subsystem, nsid: u64, shown: &[Node]) -> Result<bool, ImportError> {
    let mut hosts = Vec::new();
    for call in shown {
        if call.required_text("nqn")? == subsystem.nqn && call.required_number("nsid")? == nsid {
            hosts.push(call.required_text("host")?);
        }
    }
    Ok(!subsystem.admits_any && subsystem.hosts.iter().all(|host| hosts.contains(&host.nqn)))
}

fn add_listener(call: &Node, target: &mut Target, report: &mut Report) -> Result<(), ImportError> {
    let (nqn, address) = (call.required_text("nqn")?, call.get("listen_address")?);
    let is_secure = call.flag("secure_channel")? || call.word("sock_impl")? == "ssl";
    let mut port = Port {
        transport: address.word("trtype")?,
        address: address.required_text("traddr")?,
        service: address.text("trsvcid")?.unwrap_or_default(),
        tls: if is_secure { Tls::Required } else { Tls::Off },
        subsystems: Vec::new(),
    };
    report.unknown(&port, &call.unknown_keys("ana_state listen_address nqn secure_channel sock_impl"));
    if call.word("ana_state")? == "inaccessible" {
        report.leave_out(format_args!("{nqn} on {port}"), "it has the ANA state inaccessible there");
        return Ok(());
    }
    if nqn != DISCOVERY_NQN {
        port.subsystems.push(subsystem_of(call, target)?.nqn.clone());
    }
    target.ports.push(port);
    Ok(())
}
