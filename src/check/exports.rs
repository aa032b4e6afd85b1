//! Each export's name, and what hosts would make of the names and volumes in it.

use std::collections::HashMap;

use rocewell_config::{Config, Export, Hosts, Name};

use super::Findings;

pub fn examine(config: &Config, findings: &mut Findings) {
    for export in &config.exports {
        findings.fact("export", format_args!("{}: {}", export.name, export.nqn()));
    }
    examine_names(config, findings);
    examine_shared_volumes(config, findings);
}

fn examine_names(config: &Config, findings: &mut Findings) {
    let exports = config.exports.iter().map(|export| ("subsystem", export.nqn()));
    let admitted = config.exports.iter().flat_map(|export| export.hosts.listed());
    let hosts = config.hosts.iter().map(|host| &host.nqn).chain(admitted).map(|nqn| ("host", nqn.clone()));
    for (kind, name) in exports.chain(hosts).filter(|(_, name)| !name.is_well_formed()) {
        findings.advise(format!(
            "the {kind} name {:?} is not an NQN, such as nqn.2026-12.com.example:name; Linux takes it, and other hosts \
             may not; see whether it is mistyped",
            name.as_str()
        ));
    }
}

fn examine_shared_volumes(config: &Config, findings: &mut Findings) {
    let mut exports_of = HashMap::<&Name, Vec<&Export>>::new();
    for export in &config.exports {
        for volume in export.volumes.iter().map(|namespace| &namespace.name) {
            let earlier = exports_of.entry(volume).or_default();
            if let Some(other) =
                earlier.iter().find(|other| have_a_host_in_common(&other.hosts, &export.hosts))
            {
                findings.advise(format!(
                    "one host can reach volume {volume} by the exports {} and {}, and Linux shows it only in the \
                     first that it connects to; give them separate hosts",
                    other.name, export.name
                ));
            }
            earlier.push(export);
        }
    }
}

fn have_a_host_in_common(one: &Hosts, other: &Hosts) -> bool {
    match (one, other) {
        (Hosts::Any, Hosts::Any) => true,
        (Hosts::Any, Hosts::Only(hosts)) | (Hosts::Only(hosts), Hosts::Any) => !hosts.is_empty(),
        (Hosts::Only(one), Hosts::Only(other)) => one.iter().any(|host| other.contains(host)),
    }
}
