//! Carries out what the admin plane wants done for reservations, and what an operator asks of them.

use rocewell_boundary::{Reply, RequestError, RequestId};
use rocewell_volume::Role;
use rocewell_volume::reservation::Reservation;
use rocewell_wire::nvme::Status;
use uuid::Uuid;

use super::MainThread;
use super::sessions::{DONE, Outcome, volume_error};
use crate::cores::CoreEvent;
use crate::volumes::SaveError;

impl MainThread {
    pub(super) fn save_reservation(&mut self, uuid: Uuid, reservation: Reservation) {
        if let Err(error) = self.volumes.save_reservation(uuid, reservation) {
            self.reservation_saved(uuid, Err(error));
        }
    }

    pub(super) fn reservation_saved(&mut self, uuid: Uuid, result: Result<(), SaveError>) {
        let volume = self.volumes.reservation_saved(uuid, result.is_ok());
        let result = result.map_err(|error| match error {
            SaveError::NotServed => Status::ANA_INACCESSIBLE,
            SaveError::Failed(cause) => {
                log::error!(volume; "a reservation command has failed, as its outcome cannot be saved: {cause}");
                Status::INTERNAL_ERROR
            }
        });
        let before = self.admin.reservation(uuid.as_bytes());
        self.admin.handle_saved(uuid.into_bytes(), result);
        let after = self.admin.reservation(uuid.as_bytes());
        log_change(&volume, &before, &after);
    }

    /// The cores have been sent the controllers' tables. Each runs its tasks in order.
    pub(super) fn enforce_reservation(&mut self, uuid: Uuid, drains: bool) {
        self.review_sessions();
        let (cores, event) = (&mut self.services.cores, move || CoreEvent::ReservationEnforced(uuid));
        match self.volumes.served_id(uuid) {
            Some(id) if drains => cores.notify_after_requests(id, event),
            Some(_) => cores.notify_after(0..cores.count(), event),
            // It is closing, and may have a victim's write still.
            None => self.admin.handle_enforced(uuid.into_bytes(), Err(Status::ANA_INACCESSIBLE)),
        }
    }

    fn owned_uuid(&self, volume: &str) -> Result<Uuid, RequestError> {
        match self.volumes.served(volume).zip(self.volumes.uuid(volume)) {
            Some((open, uuid)) if open.role() == Role::Owner => Ok(uuid),
            Some(_) => Err(RequestError::NotOwner),
            None => Err(RequestError::Offline),
        }
    }

    pub(super) fn show_reservation(&self, volume: &str) -> Outcome {
        let uuid = self.owned_uuid(volume)?;
        match self.volumes.reservation_damage(volume) {
            Some(diagnosis) => Err(volume_error(diagnosis)),
            None => Ok(Some(Reply::Reservation(self.admin.reservation(uuid.as_bytes())))),
        }
    }

    pub(super) fn clear_reservation(&mut self, volume: &str, request: RequestId) -> Outcome {
        let uuid = self.owned_uuid(volume)?;
        // Such a gateway takes no lock, and so may not write.
        if self
            .volumes
            .served(volume)
            .is_some_and(|open| open.volume.rbd().is_some() && open.volume.read_only())
        {
            return Err(volume_error("it is read-only here; clear it on the gateway that writes the image"));
        }
        self.admin.clear_reservation(uuid.into_bytes(), request.as_u128());
        self.pass_on_admin_outputs();
        Ok(None)
    }

    pub(super) fn reservation_cleared(&mut self, ticket: u128, result: Result<(), Status>) {
        let outcome = result.map_err(|status| match status {
            Status::ANA_INACCESSIBLE => RequestError::Offline,
            Status::NAMESPACE_NOT_READY => {
                volume_error("too many reservation commands wait; see whether its disk answers")
            }
            _ => volume_error("the change cannot be saved; the log says why"),
        });
        self.reply(Uuid::from_u128(ticket), outcome.and(DONE));
    }
}

/// Who fenced whom is the first question after a failover.
fn log_change(volume: &str, before: &Reservation, after: &Reservation) {
    for gone in
        before.registrants.iter().filter(|old| after.registrants.iter().all(|new| new.host_id != old.host_id))
    {
        log::info!(volume, host = gone.host_nqn, host_id:% = gone.host_id; "registration ended");
    }
    let holder = |state: &Reservation| {
        state.registrants.iter().find(|each| each.is_holder).map(|each| each.host_nqn.clone())
    };
    match (after.kind, holder(after)) {
        now if now == (before.kind, holder(before)) => {}
        (Some(kind), Some(host)) => log::info!(volume, host, kind:? = kind; "reservation taken"),
        _ => log::info!(volume; "reservation ended"),
    }
}
