//! Changes to reservations, one at a time for each volume, which is named by its UUID.
//!
//! A change is saved first. Then each controller gets a namespace table with what its host may still do, so a core
//! checks nothing more than it did. It is answered once the cores have those, and what they had already passed to the
//! volume is complete.

mod commands;
mod notices;

use std::collections::{HashMap, VecDeque};

use rocewell_core::ConnectionIndex;
use rocewell_volume::reservation::{self, Access, Change, HostId, Notices, Reservation};
use rocewell_wire::nvme::Status;
use rocewell_wire::nvme::reservation::Notice;

pub(super) use self::notices::NoticeLog;
use super::controller::Host;
use super::{AdminPlane, Output, Refusal};
use crate::limits::{RESERVATION_CHANGES_PER_HOST_MAX, RESERVATION_CHANGES_PER_VOLUME_MAX};

type Uuid = [u8; 16];

#[derive(Default)]
pub(super) struct Reservations {
    /// Of the volumes that have ever had a registrant.
    states: HashMap<Uuid, Reservation>,
    /// The first of each is under way.
    waiting: HashMap<Uuid, VecDeque<Job>>,
}

struct Job {
    asked: Asked,
    /// While it is being saved.
    next: Option<(Reservation, Notices)>,
}

enum Asked {
    ByHost(HostChange),
    ToClear { ticket: u128 },
}

struct HostChange {
    host: Host,
    change: Change,
    aborts: bool,
    /// `None` once its queue has closed.
    slot: Option<(ConnectionIndex, u32)>,
    /// The volumes that get it next. It is answered after the last, or the first failure.
    rest: Vec<Uuid>,
}

impl Asked {
    fn host(&self) -> Option<HostId> {
        if let Self::ByHost(change) = self { Some(change.host.id) } else { None }
    }
}

impl Reservations {
    pub fn access(&self, uuid: &Uuid, host: Option<HostId>) -> Access {
        self.states.get(uuid).map_or(Access::Full, |state| state.access(host))
    }

    /// The connection has closed, and its index may be reused. Its changes that have not begun never do.
    pub fn forget(&mut self, index: ConnectionIndex) {
        for jobs in self.waiting.values_mut() {
            let mut is_first = true;
            jobs.retain_mut(|job| {
                let has_begun = std::mem::take(&mut is_first);
                let Asked::ByHost(HostChange { slot, .. }) = &mut job.asked else { return true };
                slot.take_if(|(own, _)| *own == index).is_none() || has_begun
            });
        }
    }

    /// Nobody can use up the room of another registrant, or of the operator.
    fn has_room(&self, uuid: &Uuid, asked: &Asked) -> bool {
        let (Some(jobs), host) = (self.waiting.get(uuid), asked.host()) else { return true };
        let is_registered = |host: HostId| {
            self.states
                .get(uuid)
                .is_some_and(|state| state.registrants.iter().any(|each| each.host_id.into_bytes() == host))
        };
        jobs.iter().filter(|job| job.asked.host() == host).count() < RESERVATION_CHANGES_PER_HOST_MAX
            && (jobs.len() < RESERVATION_CHANGES_PER_VOLUME_MAX || host.is_none_or(is_registered))
    }

    fn current(&mut self, uuid: &Uuid) -> Option<&mut Job> {
        self.waiting.get_mut(uuid)?.front_mut()
    }
}

impl AdminPlane {
    pub fn reservation(&self, uuid: &Uuid) -> Reservation {
        self.reservations.states.get(uuid).cloned().unwrap_or_default()
    }

    /// What is left to those that cannot register.
    pub fn unregistered_access(&self, uuid: &Uuid) -> Access {
        self.reservations.access(uuid, None)
    }

    /// Takes a state that was saved before, or by another gateway.
    pub fn handle_stored(&mut self, uuid: Uuid, state: Reservation) {
        let is_blank = state == Reservation::default();
        let states = &mut self.reservations.states;
        let old = if is_blank { states.remove(&uuid) } else { states.insert(uuid, state) };
        if old.is_some() || !is_blank {
            self.restrict_controllers(uuid, &Notices::new(), false);
        }
    }

    /// It ends in [`Output::ReservationCleared`].
    pub fn clear_reservation(&mut self, uuid: Uuid, ticket: u128) {
        self.ask(uuid, Asked::ToClear { ticket });
    }

    /// Answers [`Output::SaveReservation`]. A host may try again after an error.
    pub fn handle_saved(&mut self, uuid: Uuid, result: Result<(), Status>) {
        let job = self.reservations.current(&uuid).expect("it was being saved");
        let (state, notices) = job.next.take().expect("it was being saved");
        if result.is_err() {
            return self.handle_enforced(uuid, result);
        }
        let (is_preempt, aborts) = match job.asked {
            Asked::ByHost(HostChange { change: Change::Preempt { .. }, aborts, .. }) => (true, aborts),
            _ => (false, false),
        };
        // Registering takes nothing from anybody, so a node can join while the disk stalls.
        let only_adds =
            self.reservations.states.get(&uuid).is_some_and(|old| {
                old.kind == state.kind && old.registrants.len() <= state.registrants.len()
            });
        let drains = is_preempt || state.kind.is_some() && !only_adds;
        self.reservations.states.insert(uuid, state);
        self.restrict_controllers(uuid, &notices, aborts);
        self.outputs.ready.push_back(Output::EnforceReservation { uuid, drains });
    }

    /// Answers [`Output::EnforceReservation`].
    pub fn handle_enforced(&mut self, uuid: Uuid, result: Result<(), Status>) {
        self.finish_change(uuid, result.map_err(Refusal::temporary));
        self.begin_change(uuid);
    }

    fn ask(&mut self, uuid: Uuid, asked: Asked) {
        if !self.reservations.has_room(&uuid, &asked) {
            return self.answer_change(asked, Err(Refusal::temporary(Status::NAMESPACE_NOT_READY)));
        }
        let jobs = self.reservations.waiting.entry(uuid).or_default();
        jobs.push_back(Job { asked, next: None });
        if jobs.len() == 1 {
            self.begin_change(uuid);
        }
    }

    /// One that changes nothing is saved too: only that shows that an RBD image is still ours.
    fn begin_change(&mut self, uuid: Uuid) {
        let state = self.reservation(&uuid);
        while let Some(job) = self.reservations.current(&uuid) {
            let next = match &job.asked {
                Asked::ByHost(HostChange { host, change, .. }) => state.changed(host.id, &host.nqn, *change),
                Asked::ToClear { .. } => Ok(state.cleared()),
            };
            let status = match next {
                Ok(next) => {
                    let reservation = job.next.insert(next).0.clone();
                    return self.outputs.ready.push_back(Output::SaveReservation { uuid, reservation });
                }
                Err(reservation::Refusal::Conflict) => Status::RESERVATION_CONFLICT,
                Err(reservation::Refusal::InvalidField) => Status::INVALID_FIELD,
                Err(reservation::Refusal::TooManyRegistrants) => Status::INTERNAL_ERROR,
            };
            self.finish_change(uuid, Err(status.into()));
        }
        self.reservations.waiting.remove(&uuid);
    }

    fn finish_change(&mut self, uuid: Uuid, result: Result<(), Refusal>) {
        let job = self.reservations.waiting.get_mut(&uuid).and_then(VecDeque::pop_front);
        self.answer_change(job.expect("it was under way").asked, result);
    }

    fn go_on(&mut self, mut change: HostChange, so_far: Result<(), Refusal>) {
        let Some((index, slot)) = change.slot else { return };
        match change.rest.pop().filter(|_| so_far.is_ok()) {
            Some(uuid) => self.ask(uuid, Asked::ByHost(change)),
            None => self.outputs.answer(index, slot, so_far.map(|()| Some(0))),
        }
    }

    fn answer_change(&mut self, asked: Asked, result: Result<(), Refusal>) {
        match asked {
            Asked::ByHost(change) => self.go_on(change, result),
            Asked::ToClear { ticket } => {
                let result = result.map_err(|refusal| refusal.status);
                self.outputs.ready.push_back(Output::ReservationCleared { ticket, result })
            }
        }
    }

    /// In every subsystem that has the volume.
    fn restrict_controllers(&mut self, uuid: Uuid, notices: &Notices, aborts: bool) {
        for subsystem in &self.catalog.subsystems {
            for (&nsid, _) in subsystem.namespaces.iter().filter(|(_, entry)| entry.uuid == uuid) {
                for controller in self.controllers.values_mut().filter(|it| it.nqn() == subsystem.nqn) {
                    let host = controller.host.id;
                    let is_aborted = aborts && notices.contains(&(host, Notice::RegistrationPreempted));
                    if is_aborted {
                        controller.abort_commands(nsid, &mut self.outputs);
                    }
                    if controller.restrict(nsid, self.reservations.access(&uuid, Some(host))) || is_aborted {
                        controller.reattach_io_queues(&mut self.outputs);
                    }
                    for (_, notice) in notices.iter().filter(|(told, _)| *told == host) {
                        controller.notify(nsid, *notice, &mut self.outputs);
                    }
                }
            }
        }
    }
}
