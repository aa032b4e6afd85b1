//! Where the main thread keeps reservations. It is slow, sometimes fails, and outlives the target.

use std::collections::BTreeMap;
use std::time::Duration;

use rocewell_engine::Time;
use rocewell_volume::reservation::Reservation;
use rocewell_wire::nvme::Status;

use crate::system::{chance, within};
use crate::tally::{Happening, note};

pub type Uuid = [u8; 16];

#[derive(Default)]
pub struct Store {
    pub saved: BTreeMap<Uuid, Reservation>,
    saving: Vec<(Time, Uuid, Reservation)>,
}

impl Store {
    pub fn start(&mut self, uuid: Uuid, reservation: Reservation) {
        self.saving.push((within(Duration::from_millis(10)), uuid, reservation));
    }

    pub fn due(&self) -> Time {
        self.saving.iter().map(|(due, ..)| *due).min().unwrap_or(Time::NEVER)
    }

    pub fn next_finished(&mut self, now: Time) -> Option<(Uuid, Result<(), Status>)> {
        let (_, uuid, reservation) = self.saving.extract_if(.., |(due, ..)| *due <= now).next()?;
        if chance(0.03) {
            note(Happening::SaveFailure, uuid[0]);
            return Some((uuid, Err(Status::INTERNAL_ERROR)));
        }
        note(Happening::Saved, &reservation);
        self.saved.insert(uuid, reservation);
        Some((uuid, Ok(())))
    }

    /// The process has died, before or after each rename.
    pub fn abandon_saves(&mut self) {
        let renamed = self.saving.drain(..).filter(|_| fastrand::bool());
        self.saved.extend(renamed.map(|(_, uuid, reservation)| (uuid, reservation)));
    }
}
