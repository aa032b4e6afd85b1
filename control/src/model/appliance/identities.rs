//! Gives the volumes that have opened their identities, and says which may be served.

use std::collections::{HashMap, HashSet};

use rocewell_boundary::{Diagnosis, Service, VolumeState};
use rocewell_config::{Name, Volume};
use uuid::Uuid;

use super::Appliance;
use crate::model::identity::{self, IdentityError, Store};
use crate::model::scope::Scope;
use crate::model::state::{SavedVolume, State, StateError, UNSAVED_CURE};
use crate::model::{Resource, bindings, inventory, rights, shell_word, state};

#[derive(Debug, thiserror::Error)]
pub enum AcceptError {
    #[error("there is no volume named {0:?}")]
    Unknown(String),
    #[error("the volume is not offline, so there is nothing to accept")]
    NotOffline,
    #[error("the volume has no backing store to accept: {0}")]
    NotOpen(String),
    #[error(transparent)]
    Identity(#[from] IdentityError),
    #[error(transparent)]
    State(#[from] StateError),
}

impl Appliance {
    /// Saves a state in which volumes or buckets may have new identities, with all that follows from those.
    /// `opened` has the identities of the data that is there.
    pub fn save_identities(&mut self, mut next: State, opened: &HashSet<Uuid>) -> Result<(), StateError> {
        if next == self.state && self.unsteady.is_empty() && !next.rights.has_suspended_keys() {
            return Ok(());
        }
        let mut woken = next.clone();
        woken.rights = rights::follow(&self.file, &next, |id| opened.contains(&id));
        if woken == self.state {
            return Ok(());
        }
        let scope = self.scope_of(&self.file, &woken);
        if let Ok(config) = inventory::resolve_change(&self.file, &mut woken, &scope, &self.config) {
            return self.adopt_config(config, woken, scope);
        }
        // A volume has returned that no longer fits its export.
        next.rights = rights::follow(&self.file, &next, |_| false);
        if next == self.state {
            return Ok(());
        }
        let config = inventory::resolve(&self.file, &mut next).unwrap_or_else(|_| self.config.clone());
        self.adopt_config(config, next, Scope::all())
    }

    /// If that fails, a host is asked to identify a namespace again after a restart.
    pub fn save_identified(&mut self) {
        if !self.identified.is_empty() {
            let mut next = self.state.clone();
            bindings::record(&std::mem::take(&mut self.identified), &mut next);
            self.unreviewed |= self.state.commit(next, &self.config.state_dir).is_ok();
        }
    }

    /// The next control would otherwise start without all that the API has made, and every identity.
    pub fn rewrite_state(&mut self, is_lost: bool) {
        self.unwritten = None;
        if self.state.is_file_in_doubt || is_lost && self.state != State::default() {
            match self.state.rewrite(&self.config.state_dir) {
                Ok(()) if is_lost => {
                    log::warn!("{} was deleted or emptied, and has been written again", state::FILE)
                }
                Ok(()) => {}
                Err(error) => self.unwritten = Some(error.to_string()),
            }
        }
    }

    /// After a change in what its pool holds of this one volume.
    pub fn review_volume(&mut self, name: &Name) {
        self.note_change(Scope { volumes: [name.to_string()].into(), ..Scope::default() });
    }

    /// Whether a review would find it open and fit to serve, and change nothing.
    fn is_settled(&self, volume: &Volume) -> bool {
        let mut next = self.state.clone();
        matches!(self.review(volume, &mut next), Ok(Some(_))) && next == self.state
    }

    pub(super) fn review_identities(&mut self, scope: &Scope) {
        let is_missed = |it: &&Volume| !scope.has_volume(it.name.as_str()) && !self.is_settled(it);
        debug_assert_eq!(self.config.volumes.iter().find(is_missed), None, "{scope:?}");
        let (mut next, mut offline, mut opened) = (self.state.clone(), HashMap::new(), HashSet::new());
        let mut unsettled = Vec::new();
        for volume in scope.volumes_of(&self.config.volumes) {
            match self.review(volume, &mut next) {
                Ok(Some(identity)) => _ = opened.insert(identity),
                Ok(None) => unsettled.push(volume.name.clone()),
                Err(fault) => _ = offline.insert(volume.name.clone(), self.with_rescue(volume, fault)),
            }
        }
        // One that has only changed its size is not taken from its hosts if that cannot be saved yet.
        let sizeless = |state: &State, name: &Name| {
            let saved = SavedVolume::clone(state.volumes.get(name)?);
            Some(SavedVolume { size: None, cut_to: None, declared_size: None, ..saved })
        };
        let is_new =
            |name: &&Name| sizeless(&next, name).is_some_and(|it| Some(it) != sizeless(&self.state, name));
        let new: Vec<_> =
            next.volumes.differences(&self.state.volumes).into_iter().filter(is_new).cloned().collect();
        self.unsaved = self.save_identities(next, &opened).err().map(|error| error.to_string());
        for name in new {
            match &self.unsaved {
                None => log::info!("volume {name} has the identity {}", self.state.volumes[&name].uuid),
                Some(error) => {
                    let cause = format!("its identity is not saved: {error}");
                    offline.insert(name, Diagnosis::new(cause, UNSAVED_CURE));
                }
            }
        }
        unsettled.extend(offline.keys().cloned());
        (self.offline, self.unsettled) = (offline, unsettled);
    }

    /// The identity of a volume that is open and may be served.
    fn review(&self, volume: &Volume, next: &mut State) -> Result<Option<Uuid>, Diagnosis> {
        let state = self.volume_state(volume);
        match (state, Store::of(volume, state)) {
            _ if self.holds(&volume.name) => Err(Diagnosis::new(
                "the data of an earlier volume of its name is still held",
                "declare that again, or free it with `rocewell reload --force`",
            )),
            _ if let Some(objection) = self.pool_objection(volume) => Err(objection),
            (VolumeState::Failed { diagnosis, truncation }, _) => {
                truncation.iter().for_each(|truncation| identity::record_truncation(truncation, next));
                Err(diagnosis.clone())
            }
            (VolumeState::Open { origin, .. }, Some(store)) => {
                identity::settle(&self.config, volume, store, origin, next)
                    .map_err(|it| it.explain(volume))?;
                Ok(Some(next.volumes[&volume.name].uuid))
            }
            _ => Ok(None),
        }
    }

    fn with_rescue(&self, volume: &Volume, diagnosis: Diagnosis) -> Diagnosis {
        let held = self.deleted_file(volume.name.as_str());
        let Some((held, path)) = held.zip(volume.path.as_ref()) else { return diagnosis };
        // With `--backup`, whatever is at the path now is renamed, and not overwritten.
        let mut cure = format!(
            "the deleted file is held until the appliance stops: to rescue it, `cp --backup=numbered --sparse=always {} {}`, \
             as the appliance's user, and then `rocewell volume accept {} --keep-identity`",
            held.display(),
            shell_word(&path.to_string_lossy()),
            volume.name
        );
        if matches!(self.volume_state(volume), VolumeState::Open { .. }) {
            cure += "; if the file that is there now is the one that you want, only accept it";
        }
        Diagnosis { cure, ..diagnosis }
    }

    /// A saved identity is offered even before its store opens: that is safe, since it holds for one
    /// fingerprint and size, and it means that a restart of control interrupts nothing.
    pub(super) fn service(&self, volume: &Volume) -> Service {
        let is_offline = self.offline.contains_key(&volume.name);
        let is_refused = is_offline && matches!(self.volume_state(volume), VolumeState::Open { .. })
            || self.is_withheld(&volume.name);
        match (identity::current(volume, &self.state), self.state.volumes.get(&volume.name)) {
            (Some(saved), _) if !is_refused => Service::Online {
                fingerprint: saved.fingerprint.clone(),
                size_min: saved.size.unwrap_or(0),
                uuid: saved.uuid,
                nguid: saved.nguid.0,
            },
            // Its data may return.
            (_, Some(saved)) if saved.backend.is_persistent() => Service::Inaccessible {
                size: saved.size.unwrap_or_default(),
                block_size: saved.block_size as u32,
                uuid: saved.uuid,
                nguid: saved.nguid.0,
            },
            _ if is_offline => Service::Offline,
            _ => Service::Undecided,
        }
    }

    /// The operator's word that an offline volume's store is the right one. Durable when it returns.
    pub fn accept(&mut self, name: &str, keeps_identity: bool) -> Result<Volume, AcceptError> {
        let volume =
            Volume::find(&self.config, name).ok_or_else(|| AcceptError::Unknown(name.into()))?.clone();
        let diagnosis = self.offline.get(&volume.name).ok_or(AcceptError::NotOffline)?;
        let store = Store::of(&volume, self.volume_state(&volume))
            .filter(|_| !self.holds(&volume.name) && self.pool_objection(&volume).is_none());
        let store = store.ok_or_else(|| AcceptError::NotOpen(diagnosis.cause.clone()))?;
        let mut next = self.state.clone();
        if keeps_identity {
            identity::take_for_copy(&volume, store, &mut next)?;
        }
        identity::accept(&self.config, &volume, store, &mut next)?;
        self.save_identities(next, &HashSet::new())?;
        log::info!("volume {name} was accepted, with the identity {}", self.state.volumes[&volume.name].uuid);
        self.offline.remove(&volume.name);
        self.unreviewed = true;
        Ok(volume)
    }
}
