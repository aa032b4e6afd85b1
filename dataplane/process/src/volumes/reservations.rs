//! Loads and saves the volumes' reservations. A volume whose record cannot be read is kept from hosts, as that may
//! have fenced one of them.

use std::collections::HashMap;
use std::io;
use std::path::Path;

use rocewell_boundary::{Diagnosis, Release, Service};
use rocewell_volume::reservation::Reservation;
use rocewell_volume::{RbdError, VolumeId};
use uuid::Uuid;

use super::reservation_record::{Record, Records};
use super::{Entry, OpenVolume, VolumeEvent, VolumeTable};
use crate::background;

pub struct ReservationStore {
    records: Records,
    /// The `volume` and `ram` of each readable file.
    files: HashMap<Uuid, (String, Option<String>)>,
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
        let mut store = Self { records, files: HashMap::new(), damage: HashMap::new(), loaded: Vec::new() };
        for (uuid, record) in found {
            match record {
                Ok(Record { volume, ram, reservation, .. }) => {
                    store.files.insert(uuid, (volume, ram));
                    store.loaded.push((uuid, reservation));
                }
                Err(error) => drop(
                    store.damage.insert(uuid, format!("{}: {error}", store.records.path(uuid).display())),
                ),
            }
        }
        Ok(store)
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
        let (name, ram) = (open.name.clone(), open.volume.memory().map(|_| open.fingerprint.clone()));
        let records = self.reservations.records.clone();
        let record = records.record(name.clone(), ram.clone(), reservation);
        let image = open.reservation_version.map(|(_, version)| (open.volume.clone(), version));
        if image.is_none() {
            self.reservations.files.insert(uuid, (name, ram));
        }
        let save = move || match image.as_ref().and_then(|(volume, version)| Some((volume.rbd()?, *version)))
        {
            Some((rbd, version)) => Ok(rbd.save_reservation_record(version, record.text())?),
            None => Ok(records.write(uuid, &record)?),
        };
        Ok(self.background.run(move || VolumeEvent::ReservationSaved(uuid, save()))?)
    }

    /// Returns the volume's name, for the log.
    pub fn reservation_saved(&mut self, uuid: Uuid, is_saved: bool) -> String {
        if is_saved {
            self.reservations.damage.remove(&uuid);
        }
        self.served_as(uuid).map_or_else(|| uuid.to_string(), |open| open.name.clone())
    }

    /// Those of volumes that have been deleted, and of RAM volumes that have started afresh.
    pub(super) fn forget_reservations(&mut self, release: &Release) {
        let (entries, store) = (&self.entries, &mut self.reservations);
        let has_gone = |_: &Uuid, (name, ram): &mut (String, Option<String>)| match entries
            .get(name)
            .map(|it| &it.spec.service)
        {
            Some(Service::Online { fingerprint, .. }) => ram.as_ref().is_some_and(|old| old != fingerprint),
            Some(_) => false,
            None => release.volumes.contains(name),
        };
        for (uuid, (name, ram)) in Vec::from_iter(store.files.extract_if(has_gone)) {
            let is_in_use = entries.values().any(|entry| entry.uuid() == Some(uuid));
            if is_in_use && ram.is_none() {
                // It has been renamed.
                continue;
            }
            store.loaded.push((uuid, Reservation::default()));
            if is_in_use {
                // Removing the file could take its successor.
                continue;
            }
            let records = store.records.clone();
            background::run_anywhere(move || match records.remove(uuid) {
                Err(error) if error.kind() != io::ErrorKind::NotFound => {
                    log::warn!(volume = name; "cannot remove {}: {error}", records.path(uuid).display())
                }
                _ => {}
            });
        }
    }
}
