//! Changes to what a running appliance serves, whether they come from the file or from the API.

use std::collections::{HashMap, HashSet};
use std::time::SystemTime;

use rocewell_boundary::{Command, ConnectionId, ListenerState, VolumeState};
use rocewell_config::{Backend, Bucket, BucketName, Config, Export, Key, Labels, Listener, Problem, Volume};

use super::{Appliance, ListenerEntry, access};
use crate::model::bindings::{self, Conflict};
use crate::model::hazards::{self, never_shrinks};
use crate::model::scope::Scope;
use crate::model::state::{State, StateError};
use crate::model::{Resource, inventory, rights, topology};

#[derive(Debug, thiserror::Error)]
pub enum ChangeError {
    /// The keys are those of the merged config.
    #[error("{}", .0[0].cause)]
    Refused(Vec<Problem>),
    #[error("the config file declares {0} {1:?}; edit the file and reload it")]
    Declared(&'static str, String),
    #[error(transparent)]
    State(#[from] StateError),
}

impl Appliance {
    /// Moves to another file, or another state, or both. It is durable when this returns; or nothing changes.
    pub fn reconfigure(&mut self, file: Config, mut next: State) -> Result<(), ChangeError> {
        let scope = self.scope_of(&file, &next);
        let config = self.validate_within(&file, &mut next, &scope)?;
        self.adopt_config(config, next, scope)?;
        (self.file, self.objects.is_current) = (file, false);
        self.forget_departed_volumes();
        self.certificates.follow(&self.config, false);
        let mut old = std::mem::take(&mut self.listeners);
        let entry =
            |listener: &Listener| match old.iter().position(|entry| entry.config == unlabelled(listener)) {
                Some(index) => old.swap_remove(index),
                None => ListenerEntry::new(listener, &self.cores),
            };
        self.listeners = self.config.listeners.iter().map(entry).collect();
        self.follow_keys();
        self.close_revoked_echoes();
        Ok(())
    }

    /// The API changes only its own resources.
    pub fn require_undeclared<R: Resource>(&self, id: &str) -> Result<(), ChangeError> {
        R::find(&self.file, id).map_or(Ok(()), |_| Err(ChangeError::Declared(R::TABLE, id.to_owned())))
    }

    /// Saves `next` without the API's resource that has this id.
    pub fn remove<R: Resource>(&mut self, id: &str, mut next: State) -> Result<(), ChangeError> {
        let made = R::made(&mut next.made);
        R::position(made, id).into_iter().for_each(|index| drop(made.remove(index)));
        self.reconfigure(self.file.clone(), next)?;
        log::info!("the admin API removed {} {id}", R::TABLE);
        Ok(())
    }

    /// Keys lose their rights in it, so that they get none in a later bucket of the same name.
    pub fn remove_bucket(&mut self, name: &BucketName) -> Result<(), ChangeError> {
        self.require_undeclared::<Bucket>(name.as_str())?;
        let mut next = self.state.clone();
        rights::revoke(&mut next, name);
        self.remove::<Bucket>(name.as_str(), next)
    }

    /// What moving to `file` and `next` concerns.
    pub(super) fn scope_of(&self, file: &Config, next: &State) -> Scope {
        let scope =
            Scope::between(file, &self.state, next).filter(|_| *file == self.file && !self.has_lapse());
        let mut scope = scope.unwrap_or_else(Scope::all);
        scope.exports.extend(self.unsteady.iter().cloned());
        scope
    }

    pub(super) fn has_lapse(&self) -> bool {
        self.next_lapse.is_some_and(|time| time <= SystemTime::now())
    }

    /// `config` is what `next` resolves to.
    pub(super) fn adopt_config(
        &mut self,
        config: Config,
        next: State,
        scope: Scope,
    ) -> Result<(), StateError> {
        self.state.commit(next, &config.state_dir)?;
        self.conflicts = bindings::conflicts(&config, &self.state, &scope);
        self.unsteady = unsteady_exports(&config, &self.state, &self.conflicts, &scope);
        let elsewhere = self.next_lapse.filter(|_| !scope.is_all);
        self.next_lapse =
            elsewhere.into_iter().chain(bindings::next_lapse(&config, &self.state, &scope)).min();
        self.objects.is_current &= config.access_keys == self.config.access_keys;
        self.pools.is_current &=
            (&config.pools, &config.data_dirs) == (&self.config.pools, &self.config.data_dirs);
        for (_, export) in scope.exports_of(&self.config.exports) {
            self.access.remove(export.nqn().as_str());
        }
        self.access.extend(access::lists(&config, &scope));
        debug_assert_eq!(self.access, access::lists(&config, &Scope::all()));
        debug_assert_eq!(
            self.conflicts.len(),
            bindings::conflicts(&config, &self.state, &Scope::all()).len()
        );
        self.config = config;
        self.note_change(scope);
        Ok(())
    }

    /// What moving to `config` would lose, unless the operator agrees.
    pub fn losses(&self, config: &Config, next: &State) -> Vec<Problem> {
        let conflicts = bindings::conflicts(config, next, &Scope::all());
        let mut losses = Vec::from_iter(conflicts.iter().map(Conflict::problem));
        let declared: HashSet<_> =
            config.volumes.iter().map(|volume| (&volume.name, volume.backend)).collect();
        for volume in self.config.volumes.iter().filter(|it| !declared.contains(&(&it.name, it.backend))) {
            let Some(view) = self.volume_view(volume.name.as_str()) else { continue };
            if volume.backend == Backend::Ram && matches!(view.state, VolumeState::Open { .. }) {
                losses.push(hazards::loses_ram(&volume.name));
            } else if view.deleted_file.is_some() {
                losses.push(Key::default().problem(format!(
                    "the file no longer declares volume \"{}\", whose deleted file could then not be rescued",
                    volume.name
                )));
            }
        }
        losses
    }

    /// The merged config, if the appliance can move to it while it runs.
    pub fn validate(&self, file: &Config, next: &mut State) -> Result<Config, ChangeError> {
        let scope = self.scope_of(file, next);
        self.validate_within(file, next, &scope)
    }

    fn validate_within(&self, file: &Config, next: &mut State, scope: &Scope) -> Result<Config, ChangeError> {
        let config =
            inventory::resolve_change(file, next, scope, &self.config).map_err(ChangeError::Refused)?;
        let problems =
            [self.volume_problems(&config, scope), self.nsid_problems(&config, next, scope)].concat();
        if problems.is_empty() { Ok(config) } else { Err(ChangeError::Refused(problems)) }
    }

    /// Reopening a volume would fail the commands in flight, so only one that is not served may be redefined.
    fn volume_problems(&self, config: &Config, scope: &Scope) -> Vec<Problem> {
        let old: HashMap<_, _> = scope.volumes_of(&self.config.volumes).map(|it| (&it.name, it)).collect();
        let problem = |(index, new): (usize, &Volume)| {
            let key = |field| Key::new("volume").index(index).field(field);
            if self.state.unfinished.iter().any(|task| task.deletes_file(new.path.as_ref())) {
                let cause = "that file is being deleted; try again when it is gone";
                return Some(key("path").problem(cause));
            }
            if !old.contains_key(&new.name)
                && self.state.unfinished.iter().any(|task| task.deletes_data_of(&new.name))
            {
                let cause = "a volume of that name is being deleted; try again when it is gone";
                return Some(key("name").problem(cause));
            }
            let old = *old.get(&new.name)?;
            let is_persistent = old.backend.is_persistent();
            let saved_uuid = self.state.volumes.get(&new.name).map(|saved| saved.uuid);
            let differences = [
                ("pool", old.placed_in != new.placed_in),
                ("backend", old.backend != new.backend),
                ("path", old.path != new.path),
                ("pool", old.pool != new.pool),
                ("image", old.image != new.image),
                ("ceph_config", old.ceph_config() != new.ceph_config()),
                ("ceph_user", old.ceph_user() != new.ceph_user()),
                ("block_size", old.block_size != new.block_size),
                ("read_only", old.read_only != new.read_only),
                ("uuid", old.uuid != new.uuid && new.uuid != saved_uuid),
                ("nguid", old.nguid != new.nguid),
            ];
            let is_idle =
                is_persistent && self.offline.contains_key(&old.name) && !self.is_withheld(&old.name);
            if let Some((field, _)) = differences.into_iter().find(|(_, differs)| *differs && !is_idle) {
                let how =
                    if old.placed_in.is_some() { ", keeping its data as `--keep-data` does" } else { "" };
                let cause = format!(
                    "{field} cannot change while the volume is in service; remove the volume first{how}"
                );
                return Some(key(field).problem(cause));
            }
            let size = if is_persistent {
                hazards::lowered_size(new, &self.state).filter(|_| new.size != old.size && !is_idle)?
            } else {
                old.size.filter(|_| new.size < old.size && !self.offline.contains_key(&old.name))?
            };
            Some(key("size").problem(never_shrinks(size)))
        };
        config.volumes.iter().enumerate().filter_map(problem).collect()
    }

    /// An NSID that is in conflict already stands in the way of no other change.
    fn nsid_problems(&self, config: &Config, next: &State, scope: &Scope) -> Vec<Problem> {
        let is_new = |new: &&Conflict| self.conflicts.iter().all(|old| old.address != new.address);
        bindings::conflicts(config, next, scope).iter().filter(is_new).map(Conflict::problem).collect()
    }

    pub fn close_connection(&mut self, connection: ConnectionId) {
        self.to_dataplane.push((Command::Close { connection }, Vec::new()));
    }

    /// Whether a volume that has been removed still has commands with its backend.
    pub fn is_draining(&self, name: &str) -> bool {
        self.dataplane.iter().flat_map(|dataplane| &dataplane.view.draining).any(|draining| draining == name)
    }
}

pub(super) fn unsteady_exports(
    config: &Config,
    state: &State,
    conflicts: &[Conflict],
    scope: &Scope,
) -> Vec<String> {
    let is_unsteady = |export: &&Export| {
        conflicts.iter().any(|conflict| conflict.export == export.name)
            || state.rights.suspended_volumes(export.name.as_str()).next().is_some()
    };
    scope.exports_of(&config.exports).map(|(_, export)| export).filter(is_unsteady).map(Export::id).collect()
}

/// A change of labels or of `access_log`, or a certificate in other files, must not reopen it.
fn unlabelled(listener: &Listener) -> Listener {
    let mut listener = listener.clone();
    (listener.labels, listener.access_log) = (Labels::default(), false);
    for path in [&mut listener.tls_cert_file, &mut listener.tls_key_file].into_iter().flatten() {
        path.clear();
    }
    listener
}

impl ListenerEntry {
    pub(super) fn new(listener: &Listener, cores: &[usize]) -> Self {
        Self {
            config: unlabelled(listener),
            name: listener.name(),
            state: ListenerState::Opening,
            halves: [listener.rdma_ip().is_some(), listener.protocol.uses_tcp()]
                .map(|has| has.then_some(ListenerState::Opening)),
            cores: topology::listener_cores(listener, cores),
        }
    }

    /// The worse of its halves' states, unless it can do without the RDMA half.
    pub(super) fn combined_state(&self) -> Option<ListenerState> {
        use ListenerState::{Listening, Opening, Pending};
        if let [Some(Pending { reason }), Some(Listening { provider, .. })] = &self.halves
            && !self.config.protocol.needs_rdma()
        {
            let reason = format!("objects move by HTTP only: {reason}");
            return Some(Listening { conflict: None, provider: provider.clone(), reason });
        }
        let rank = |state: &&ListenerState| match state {
            Pending { .. } => 0,
            Opening => 1,
            Listening { .. } => 2,
        };
        self.halves.iter().flatten().min_by_key(rank).cloned()
    }
}
