//! What a config would lose or fail to serve, going by the saved state and the disks. Nothing here writes.

use rocewell_boundary::StoreTraits;
use rocewell_config::{Backend, Config, Key, Name, Problem, Size, Volume};
use rocewell_volume::{Demand, Place, RamHeader, Shortfall, StoreFacts, shortfalls};

use crate::model::identity::{self, Store};
use crate::model::scope::Scope;
use crate::model::state::{State, StateError};
use crate::model::{bindings, buckets, inventory, takeover};

/// For `check`, and so for a restart. `ram` is what the appliance that runs is holding.
pub fn hazards(file: &Config, ram: &[RamHeader]) -> Result<Vec<Problem>, StateError> {
    let mut state = takeover::load(file)?;
    // What does not resolve is an obstacle, and reported as one.
    let Ok(config) = inventory::resolve(file, &mut state) else { return Ok(Vec::new()) };
    let conflicts = bindings::conflicts(&config, &state, &Scope::all());
    let mut problems = Vec::from_iter(conflicts.iter().map(bindings::Conflict::problem));
    problems.extend(space_problems(&config, &state));
    problems.extend(ram_problems(&config, &state, ram));
    problems.extend(buckets::missing_buckets(&config, &state));
    for (index, volume) in config.volumes.iter().enumerate() {
        let facts = volume.path.as_ref().and_then(|path| Place::anywhere(path).ok()?.examine().ok());
        let key = Key::new("volume").index(index);
        problems.extend(facts.and_then(|facts| store_problem(&config, volume, &facts, &mut state, &key)));
    }
    Ok(inventory::blame_file(file, problems, &state.made))
}

fn store_problem(
    config: &Config,
    volume: &Volume,
    facts: &StoreFacts,
    state: &mut State,
    key: &Key,
) -> Option<Problem> {
    let store = Store::found(volume, facts);
    if let Err(error) = identity::settle(config, volume, store, &StoreTraits::from(facts), state) {
        let cause = format!("volume \"{}\" would be offline: {}", volume.name, error.explain(volume));
        return Some(key.field("path").problem(cause));
    }
    let length = facts.length;
    let cause = match lowered_size(volume, state) {
        Some(size) => never_shrinks(size),
        None if (facts.is_device || volume.read_only && volume.placed_in.is_none())
            && volume.size?.0 > length =>
        {
            format!("the device or read-only file has only {length} bytes; enlarge it, or leave the size out")
        }
        None => return None,
    };
    Some(key.field("size").problem(cause))
}

/// The size that a file volume or a pool's was given, if it is now given less.
pub fn lowered_size(volume: &Volume, state: &State) -> Option<Size> {
    let declared = Size(state.volumes.get(&volume.name)?.declared_size?);
    (volume.backend.is_persistent() && volume.size? < declared).then_some(declared)
}

pub fn never_shrinks(size: Size) -> String {
    format!("the volume has {size}, and never shrinks, as that would lose data")
}

/// The files that could not be made or grown. It blocks.
pub fn space_problems(config: &Config, state: &State) -> Vec<Problem> {
    let demand = |(index, volume): (usize, &Volume)| {
        let path = volume.path.clone().filter(|_| !volume.read_only)?;
        let size = volume.size.filter(|_| volume.placed_in.is_none());
        let size = size.filter(|_| !identity::had_file(volume, state) || path.exists());
        Some((index, Demand { path, size: size.map(|size| size.0), overcommit: volume.overcommit }))
    };
    let (indices, demands): (Vec<_>, Vec<_>) = config.volumes.iter().enumerate().filter_map(demand).unzip();
    let problem = |(index, shortfall): (usize, Option<Shortfall>)| {
        let name = &config.volumes[index].name;
        let cause = format!("volume \"{name}\" does not fit: {}; {}", shortfall?, Shortfall::CURE);
        Some(Key::new("volume").index(index).field("size").problem(cause))
    };
    indices.into_iter().zip(shortfalls(&demands)).filter_map(problem).collect()
}

fn ram_problems(config: &Config, state: &State, ram: &[RamHeader]) -> Vec<Problem> {
    let problem = |header: &RamHeader| {
        let fingerprint = header.fingerprint();
        let (name, _) = state.volumes.iter().find(|(_, saved)| saved.fingerprint == fingerprint)?;
        let is_it = |volume: &Volume| volume.name == *name && volume.backend == Backend::Ram;
        let Some(index) = config.volumes.iter().position(is_it) else { return Some(loses_ram(name)) };
        let (volume, key) = (&config.volumes[index], Key::new("volume").index(index));
        if volume.block_size.0 != u64::from(header.block_size) {
            let cause = format!("RAM volume \"{name}\" holds blocks of {} bytes", header.block_size);
            return Some(key.field("block_size").problem(cause));
        }
        (volume.size?.0 < header.size).then(|| key.field("size").problem(never_shrinks(Size(header.size))))
    };
    ram.iter().filter_map(problem).collect()
}

pub fn loses_ram(name: &Name) -> Problem {
    Key::default()
        .problem(format!("the file no longer declares RAM volume \"{name}\", whose content would be lost"))
}
