//! Loads and saves the volumes' reservations. A volume whose record cannot be read is kept from hosts, as that may
//! have fenced one of them.

use std::collections::HashMap;
use std::io;
use std::path::Path;

use rocewell_boundary::{Backend, Desired, Diagnosis, RAM_PREFIX, Service, VolumeSpec};
use rocewell_volume::reservation::Reservation;
use rocewell_volume::{RbdError, VolumeId};
use uuid::Uuid;

use super::reservation_record::{Record, Records};
use super::{Entry, OpenVolume, VolumeEvent, VolumeTable};
use crate::background;

pub struct ReservationStore {
    records: Records,
    /// The readable ones in the state directory.
    files: HashMap<Uuid, Record>,
    /// Those that are being written there, each with the UUIDs of those that it replaces.
    saving: HashMap<Uuid, (Record, Vec<Uuid>)>,
    /// Why a record cannot be read.
    damage: HashMap<Uuid, String>,
    /// For the admin plane.
    loaded: Vec<(Uuid, Reservation)>,
}

#[derive(Debug, thiserror::Error)]
pub enum SaveError {
    #[error("the volume is not being served here")]
    NotServed,
    #[error("{0}")]
    Failed(String),
}

impl From<io::Error> for SaveError {
    fn from(error: io::Error) -> Self {
        Self::Failed(error.to_string())
    }
}

impl From<RbdError> for SaveError {
    fn from(error: RbdError) -> Self {
        match error {
            RbdError::NotOwner | RbdError::Fenced => Self::NotServed,
            error => Self::Failed(error.to_string()),
        }
    }
}

impl ReservationStore {
    /// It blocks, so it is for before anything is served.
    pub fn open(state_dir: &Path) -> io::Result<Self> {
        let records = Records::new(state_dir)?;
        let found = records.read_all()?;
        let (files, saving, damage, loaded) = Default::default();
        let mut store = Self { records, files, saving, damage, loaded };
        for (uuid, record) in found {
            match record {
                Ok(record) => {
                    store.loaded.push((uuid, record.reservation.clone()));
                    store.files.insert(uuid, record);
                }
                Err(error) => drop(
                    store.damage.insert(uuid, format!("{}: {error}", store.records.path(uuid).display())),
                ),
            }
        }
        Ok(store)
    }

    /// The records that a file or device has under other UUIDs, as it does once its volume has been renamed.
    fn predecessors(&self, uuid: Uuid, fingerprint: &str) -> Vec<Uuid> {
        let same =
            self.files.iter().filter(|(old, record)| **old != uuid && record.fingerprint == fingerprint);
        same.map(|(old, _)| *old).collect()
    }

    fn forget(&mut self, uuid: Uuid) {
        self.files.remove(&uuid);
        self.loaded.push((uuid, Reservation::default()));
    }

    pub(super) fn diagnosis(&self, entry: &Entry) -> Option<Diagnosis> {
        let damage = self.damage.get(&entry.uuid()?)?;
        Some(Diagnosis::new(
            format_args!("its hosts wait, as its reservation cannot be read from {damage}"),
            format_args!(
                "stop any host that was fenced, and run `rocewell reservation clear {}`",
                entry.spec.name
            ),
        ))
    }
}

impl Entry {
    fn uuid(&self) -> Option<Uuid> {
        match self.spec.service {
            Service::Online { uuid, .. } | Service::Inaccessible { uuid, .. } => Some(uuid),
            Service::Undecided | Service::Offline => None,
        }
    }
}

impl VolumeTable {
    pub fn uuid(&self, name: &str) -> Option<Uuid> {
        self.entries.get(name)?.uuid()
    }

    /// Why its reservation is not known, if it is not.
    pub fn reservation_damage(&self, name: &str) -> Option<Diagnosis> {
        self.reservations.diagnosis(self.entries.get(name)?)
    }

    fn served_as(&self, uuid: Uuid) -> Option<&OpenVolume> {
        self.entries.values().filter(|entry| entry.uuid() == Some(uuid)).find_map(Entry::served)
    }

    pub fn served_id(&self, uuid: Uuid) -> Option<VolumeId> {
        self.served_as(uuid).map(|open| open.id)
    }

    /// Looks for what other gateways have left with the images that this one has taken over. Once the cores enforce
    /// those, pass each that it returns to [`Self::reservation_is_enforced`].
    #[must_use]
    pub fn load_images_reservations(&mut self) -> Vec<(VolumeId, u64)> {
        let mut versions = Vec::new();
        for entry in self.entries.values_mut().filter(|entry| super::is_rbd(&entry.spec)) {
            let (Some(uuid), Some(open)) = (entry.uuid(), entry.open_mut()) else { continue };
            let seen = open.reservation_version.filter(|(own, _)| *own == uuid).map(|(_, version)| version);
            let Some((version, text)) = open.volume.rbd().and_then(|rbd| rbd.reservation_record(seen)) else {
                continue;
            };
            open.reservation_version = Some((uuid, version));
            versions.push((open.id, version));
            entry.is_settled = false;
            let store = &mut self.reservations;
            store.damage.remove(&uuid);
            let state = match Record::parse(&text) {
                _ if text.is_empty() => Reservation::default(),
                Ok(record) => record.reservation,
                Err(error) => {
                    store.damage.insert(uuid, format!("the image's attribute rocewell.reservation: {error}"));
                    Reservation::default()
                }
            };
            store.loaded.push((uuid, state));
        }
        versions
    }

    pub fn reservation_is_enforced(&self, id: VolumeId, version: u64) {
        let volume = self.open_volumes().find(|(own, _)| *own == id);
        volume.and_then(|(_, volume)| volume.rbd()).inspect(|rbd| rbd.reservation_is_enforced(version));
    }

    /// Those that have been found, or have gone with their volumes, since the last call.
    pub fn take_loaded_reservations(&mut self) -> Vec<(Uuid, Reservation)> {
        std::mem::take(&mut self.reservations.loaded)
    }

    /// Unless it fails, it ends in [`VolumeEvent::ReservationSaved`].
    pub fn save_reservation(&mut self, uuid: Uuid, reservation: Reservation) -> Result<(), SaveError> {
        let open = self.served_as(uuid).ok_or(SaveError::NotServed)?;
        let records = self.reservations.records.clone();
        let record = records.record(open.name.clone(), open.fingerprint.clone(), reservation);
        let saved = move |result| VolumeEvent::ReservationSaved(uuid, result);
        if let Some((_, version)) = open.reservation_version {
            let volume = open.volume.clone();
            let save = move || {
                volume.rbd().expect("it has a version").save_reservation_record(version, record.text())
            };
            return Ok(self.background.run(move || saved(save().map_err(Into::into)))?);
        }
        let mut replaced = self.reservations.predecessors(uuid, &open.fingerprint);
        replaced.retain(|old| open.volume.disk().is_some() && !self.has_uuid(*old));
        self.reservations.saving.insert(uuid, (record.clone(), replaced.clone()));
        let save = move || {
            records.write(uuid, &record)?;
            replaced.into_iter().try_for_each(|old| records.remove(old))
        };
        Ok(self.background.run(move || saved(save().map_err(Into::into)))?)
    }

    /// Returns the volume's name, for the log.
    pub fn reservation_saved(&mut self, uuid: Uuid, is_saved: bool) -> String {
        let store = &mut self.reservations;
        if let Some((record, replaced)) = store.saving.remove(&uuid).filter(|_| is_saved) {
            replaced.into_iter().for_each(|old| store.forget(old));
            store.files.insert(uuid, record);
        }
        if is_saved {
            store.damage.remove(&uuid);
        }
        self.served_as(uuid).map_or_else(|| uuid.to_string(), |open| open.name.clone())
    }

    fn has_uuid(&self, uuid: Uuid) -> bool {
        self.entries.values().any(|entry| entry.uuid() == Some(uuid))
    }

    /// A reservation stays with its data. It follows a file to a new identity, and ends with a deletion, or with RAM.
    pub(super) fn follow_reservations(&mut self, amended: &Desired) {
        let store = &mut self.reservations;
        for spec in amended.volumes.values().filter(|spec| matches!(spec.backend, Backend::File { .. })) {
            if let Service::Online { uuid, fingerprint, .. } = &spec.service
                && !store.files.contains_key(uuid)
                && let Some(old) = store.predecessors(*uuid, fingerprint).pop()
            {
                store.loaded.push((*uuid, store.files[&old].reservation.clone()));
            }
        }
        let has_gone =
            |(uuid, record): &(&Uuid, &Record)| match self.entries.get(&record.volume).map(|it| &it.spec) {
                Some(VolumeSpec { service: Service::Online { fingerprint, .. }, .. }) => {
                    record.fingerprint.starts_with(RAM_PREFIX) && record.fingerprint != *fingerprint
                }
                Some(_) => false,
                None => amended.release.volumes.contains(&record.volume) && !self.has_uuid(**uuid),
            };
        for uuid in Vec::from_iter(self.reservations.files.iter().filter(has_gone).map(|(uuid, _)| *uuid)) {
            self.reservations.forget(uuid);
            // Otherwise this could remove the next that is saved.
            if !self.has_uuid(uuid) {
                let records = self.reservations.records.clone();
                background::run_anywhere(move || {
                    if let Err(error) = records.remove(uuid) {
                        log::warn!("cannot remove {}: {error}", records.path(uuid).display())
                    }
                });
            }
        }
    }
}
