//! Which data hosts know under each NSID. A command names only an NSID, and a host that is away holds some.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::time::{Duration, SystemTime};

use rocewell_boundary::{HostPath, Identified};
use rocewell_config::{Config, Export, Key, Name, Problem};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::model::scope::Scope;
use crate::model::state::State;

/// Of NSIDs that are no longer in use. The oldest is forgotten first.
const DEPARTED_MAX: usize = 4096;
/// Linux gives up on its held commands after 10 minutes, and otherwise tries to connect every 10 s.
const SUCCESSION_SECONDS: u64 = 3600;
/// In all successions. Past that, one is taken to be over.
const PATHS_MAX: usize = 16_384;

/// A subsystem's NQN, and an NSID.
pub type Address = (String, u32);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Binding {
    pub volume: Name,
    pub uuid: Uuid,
    /// When the volume left it, in seconds since 1970. Then another may have it.
    #[serde(skip_serializing_if = "Option::is_none")]
    left_at: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    succession: Option<Succession>,
}

/// An NSID has passed to this data from other data.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Succession {
    at: u64,
    /// Those that have identified it since.
    known_to: BTreeSet<HostPath>,
}

impl Binding {
    /// `None` once no host is likely to hold commands for earlier data.
    pub fn known_to(&self) -> Option<&BTreeSet<HostPath>> {
        self.succession.as_ref().filter(|it| now() < it.at + SUCCESSION_SECONDS).map(|it| &it.known_to)
    }
}

/// The config gives an NSID straight from one volume to another.
#[derive(Clone)]
pub struct Conflict {
    key: Key,
    pub export: Name,
    pub address: Address,
    pub holder: Name,
}

impl Conflict {
    pub fn cause(&self) -> String {
        format!("hosts know NSID {} as volume \"{}\"", self.address.1, self.holder)
    }

    pub fn problem(&self) -> Problem {
        let risk = "and their writes could reach this one; take that out of the export first";
        self.key.clone().problem(format!("{}, {risk}", self.cause()))
    }
}

/// Each namespace's position in the export, its NSID and its volume.
fn namespaces<'a>(export: &'a Export, state: &'a State) -> impl Iterator<Item = (usize, u32, &'a Name)> {
    let saved = state.exports.get(&export.name);
    let all = export.volumes.iter().enumerate();
    all.filter_map(move |(position, each)| Some((position, *saved?.nsids.get(&each.name)?, &each.name)))
}

pub fn conflicts(config: &Config, state: &State, scope: &Scope) -> Vec<Conflict> {
    let fixed: HashMap<_, _> =
        config.volumes.iter().filter_map(|volume| Some((&volume.name, volume.uuid?))).collect();
    let mut conflicts = Vec::new();
    for (index, export) in scope.exports_of(&config.exports) {
        let nqn = export.nqn();
        let Some(bindings) = state.bindings.get(nqn.as_str()) else { continue };
        // It is quicker to go through all that have had an NSID than to look each namespace up.
        let mut assigned = state.exports.get(&export.name).into_iter().flat_map(|saved| &saved.nsids);
        if assigned.all(|(name, nsid)| bindings.get(nsid).is_none_or(|binding| binding.volume == *name)) {
            continue;
        }
        conflicts.extend(namespaces(export, state).filter_map(|(position, nsid, name)| {
            let binding = bindings.get(&nsid)?;
            let is_renamed = fixed.get(name) == Some(&binding.uuid);
            (binding.left_at.is_none() && binding.volume != *name && !is_renamed).then(|| Conflict {
                key: Key::new("export").index(index).field("volumes").index(position),
                export: export.name.clone(),
                address: (nqn.to_string(), nsid),
                holder: binding.volume.clone(),
            })
        }));
    }
    conflicts
}

/// Binds every NSID that is in no conflict to its volume's identity.
pub fn follow(config: &Config, state: &mut State, scope: &Scope) {
    let conflicts = conflicts(config, state, scope);
    let mut has_departures = scope.is_all;
    let mut unexported: BTreeSet<String> =
        if scope.is_all { state.bindings.keys().cloned().collect() } else { scope.former_nqns.clone() };
    for (_, export) in scope.exports_of(&config.exports) {
        let nqn = export.nqn().to_string();
        let mut bindings = copy(state, &nqn);
        let mut in_use: BTreeSet<u32> =
            conflicts.iter().filter(|it| it.address.0 == nqn).map(|it| it.address.1).collect();
        for (_, nsid, name) in namespaces(export, state) {
            let Some(saved) = state.volumes.get(name).filter(|_| in_use.insert(nsid)) else { continue };
            let succession = match bindings.get_mut(&nsid) {
                Some(Binding { volume, uuid, left_at: None, succession: None })
                    if volume == name && *uuid == saved.uuid =>
                {
                    continue;
                }
                Some(old) if old.uuid != saved.uuid => Some(Succession { at: now(), known_to: [].into() }),
                Some(old) if old.known_to().is_some() => old.succession.take(),
                _ => None,
            };
            bindings
                .insert(nsid, Binding { volume: name.clone(), uuid: saved.uuid, left_at: None, succession });
        }
        unexported.remove(&nqn);
        has_departures |= replace(state, &nqn, bindings, &in_use);
    }
    for nqn in unexported {
        let bindings = copy(state, &nqn);
        has_departures |= replace(state, &nqn, bindings, &BTreeSet::new());
    }
    if has_departures {
        forget_oldest(state);
    }
}

fn copy(state: &State, nqn: &str) -> BTreeMap<u32, Binding> {
    state.bindings.get(nqn).map(|bindings| BTreeMap::clone(bindings)).unwrap_or_default()
}

/// Returns whether a volume has left its NSID.
fn replace(
    state: &mut State,
    nqn: &String,
    mut bindings: BTreeMap<u32, Binding>,
    in_use: &BTreeSet<u32>,
) -> bool {
    let left =
        bindings.iter_mut().filter(|(nsid, binding)| binding.left_at.is_none() && !in_use.contains(*nsid));
    let mut left = left.peekable();
    let has_any = left.peek().is_some();
    left.for_each(|(_, binding)| binding.left_at = Some(now()));
    state.bindings.set(nqn, Some(bindings).filter(|bindings| !bindings.is_empty()));
    has_any
}

fn forget_oldest(state: &mut State) {
    let mut departed = Vec::new();
    for (nqn, bindings) in state.bindings.iter() {
        departed.extend(bindings.iter().filter_map(|(nsid, binding)| Some((binding.left_at?, nqn, *nsid))));
    }
    let excess @ 1.. = departed.len().saturating_sub(DEPARTED_MAX) else { return };
    departed.select_nth_unstable(excess);
    for (nqn, nsid) in Vec::from_iter(departed[..excess].iter().map(|&(_, nqn, nsid)| (nqn.clone(), nsid))) {
        state.bindings.get_mut(&nqn).map(|bindings| bindings.remove(&nsid));
    }
    state.bindings.retain(|_, bindings| !bindings.is_empty());
}

/// When the first of the successions that are under way in these exports ends.
pub fn next_lapse(config: &Config, state: &State, scope: &Scope) -> Option<SystemTime> {
    let exports = scope.exports_of(&config.exports);
    let all = exports
        .filter_map(|(_, export)| state.bindings.get(export.nqn().as_str()))
        .flat_map(|it| it.values());
    let first =
        all.filter(|it| it.known_to().is_some()).filter_map(|it| Some(it.succession.as_ref()?.at)).min()?;
    SystemTime::UNIX_EPOCH.checked_add(Duration::from_secs(first + SUCCESSION_SECONDS))
}

/// The operator's word that the config is right.
pub fn accept(config: &Config, state: &mut State) {
    for Conflict { address: (nqn, nsid), .. } in &conflicts(config, state, &Scope::all()) {
        let binding = state.bindings.get_mut(nqn).and_then(|bindings| bindings.get_mut(nsid));
        binding.into_iter().for_each(|binding| binding.left_at = Some(now()));
    }
    follow(config, state, &Scope::all());
}

pub fn record(identified: &[Identified], state: &mut State) {
    let all = state.bindings.values().flat_map(|bindings| bindings.values());
    let mut count: usize = all.filter_map(|binding| Some(binding.succession.as_ref()?.known_to.len())).sum();
    for Identified { subsystem, nsid, uuid, path } in identified {
        let binding = state.bindings.get_mut(subsystem).and_then(|bindings| bindings.get_mut(nsid));
        let Some(binding) = binding.filter(|binding| binding.uuid == *uuid) else { continue };
        binding.succession.take_if(|_| count >= PATHS_MAX);
        count += usize::from(binding.succession.as_mut().is_some_and(|it| it.known_to.insert(path.clone())));
    }
}

fn now() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs()
}
