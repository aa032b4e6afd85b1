//! Serial numbers and NSIDs: chosen once, then kept.

use std::collections::{BTreeMap, HashSet};

use rocewell_config::{Backend, Config, Export, Key, NSID_MAX, Name, Problem, Serial};
use uuid::Uuid;

use crate::model::identity;
use crate::model::scope::Scope;
use crate::model::state::{SavedExport, State};

/// Gives every export a serial and every namespace an NSID, and says where the config forbids that.
pub fn assign(config: &Config, state: &mut State, scope: &Scope) -> Vec<Problem> {
    let mut problems = Vec::new();
    let images = config.volume_names(|volume| volume.backend == Backend::Rbd);
    for (index, export) in scope.exports_of(&config.exports) {
        let is_gateway = config.gateway.id.is_some();
        // Gateways agree on it without being told.
        let common = || serial_from(identity::derive(export.nqn().as_str()));
        let first = || if is_gateway { common() } else { serial_from(Uuid::new_v4()) };
        let fresh = || SavedExport { serial: first(), nsids: BTreeMap::new() };
        let mut saved = state.exports.get(&export.name).map_or_else(fresh, |saved| SavedExport::clone(saved));
        if let Some(serial) = &export.serial {
            saved.serial = serial.clone();
        } else if is_gateway && export.volumes.iter().any(|namespace| images.contains(&namespace.name)) {
            saved.serial = common();
        }
        let key = Key::new("export").index(index).field("volumes");
        problems.extend(assign_fixed_nsids(&key, export, &mut saved.nsids));
        assign_free_nsids(export, &mut saved.nsids);
        state.exports.set(&export.name, Some(saved));
    }
    problems
}

fn serial_from(id: Uuid) -> Serial {
    format!("{:X}", id.simple())[..20].parse().expect("20 hexadecimal digits are a serial")
}

fn assign_fixed_nsids(key: &Key, export: &Export, nsids: &mut BTreeMap<Name, u32>) -> Vec<Problem> {
    let mut problems = Vec::new();
    for (index, namespace) in export.volumes.iter().enumerate() {
        // One that has its NSID already has it alone.
        let Some(nsid) = namespace.nsid.filter(|nsid| nsids.get(&namespace.name) != Some(nsid)) else {
            continue;
        };
        let mut automatic =
            export.volumes.iter().filter(|other| other.nsid.is_none()).map(|other| &other.name);
        if let Some(holder) = automatic.find(|&other| nsids.get(other) == Some(&nsid)) {
            let cause = format!(
                "hosts know NSID {nsid} as volume \"{holder}\"; choose another, or give that volume an nsid too"
            );
            problems.push(key.index(index).problem(cause));
        }
        nsids.retain(|_, held| *held != nsid);
        nsids.insert(namespace.name.clone(), nsid);
    }
    problems
}

/// The NSID of a volume that has left is reused only when no other is free.
fn assign_free_nsids(export: &Export, nsids: &mut BTreeMap<Name, u32>) {
    let new: Vec<_> =
        export.volumes.iter().filter(|namespace| !nsids.contains_key(&namespace.name)).collect();
    if nsids.len() + new.len() > NSID_MAX as usize {
        let present: HashSet<_> = export.volumes.iter().map(|namespace| &namespace.name).collect();
        nsids.retain(|name, _| present.contains(name));
    }
    if new.is_empty() {
        return;
    }
    let taken: HashSet<_> = nsids.values().copied().collect();
    let free = (1..).filter(|nsid| !taken.contains(nsid));
    nsids.extend(new.into_iter().map(|namespace| namespace.name.clone()).zip(free));
}
