//! A namespace's reservation, written from section 8.1.22 of the NVMe Base Specification 2.1 and not from the target.
//!
//! It leaves the specification in one point, as the manual does: a new key of 0 means no registration.

use std::collections::{BTreeMap, BTreeSet};

use rocewell_wire::nvme::Status;

use super::request::{Request, Type};

pub type HostId = [u8; 16];

/// The log page's types. Each is also its bit's number in the mask.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Notice {
    RegistrationPreempted = 1,
    ReservationReleased,
    ReservationPreempted,
}

/// All that Reservation Report tells, but for controllers' ids.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct State {
    pub generation: u32,
    pub kind: Option<Type>,
    pub persists: bool,
    pub keys: BTreeMap<HostId, u64>,
    pub holders: BTreeSet<HostId>,
}

impl Type {
    fn admits_registrants(self) -> bool {
        self >= Self::WriteExclusiveRegistrantsOnly
    }

    fn is_held_by_all(self) -> bool {
        self >= Self::WriteExclusiveAllRegistrants
    }

    fn admits_readers(self) -> bool {
        self as u8 % 2 == 1
    }
}

impl State {
    /// From the whole of an extended report.
    pub fn parse(report: &[u8]) -> Self {
        let mut state = Self {
            generation: u32::from_le_bytes(*report.first_chunk().unwrap()),
            kind: usize::from(report[4]).checked_sub(1).map(|index| Type::ALL[index]),
            persists: report[9] == 1,
            ..Self::default()
        };
        let count = usize::from(u16::from_le_bytes([report[5], report[6]]));
        for entry in report[64..][..64 * count].chunks(64) {
            let (key, host) = (entry[8..16].try_into().unwrap(), entry[16..32].try_into().unwrap());
            assert_eq!(state.keys.insert(host, u64::from_le_bytes(key)), None, "a host is listed twice");
            state.holders.extend((entry[2] & 1 == 1).then_some(host));
        }
        state
    }

    pub fn may_write(&self, host: HostId) -> bool {
        let is_admitted = |kind: Type| kind.admits_registrants() && self.keys.contains_key(&host);
        self.holders.contains(&host) || self.kind.is_none_or(is_admitted)
    }

    pub fn may_read(&self, host: HostId) -> bool {
        self.may_write(host) || self.kind.is_some_and(Type::admits_readers)
    }

    /// Returns which hosts are told what. A refusal changes nothing.
    pub fn apply(&mut self, host: HostId, request: Request) -> Result<Vec<(HostId, Notice)>, Status> {
        let mut notices = self.carry_out(host, request)?;
        notices.retain(|(told, _)| *told != host);
        if self.kind.is_some_and(Type::is_held_by_all) {
            self.holders = self.keys.keys().copied().collect();
        }
        self.holders.retain(|holder| self.keys.contains_key(holder));
        self.kind = self.kind.filter(|_| !self.holders.is_empty());
        if !matches!(request, Request::Acquire { .. } | Request::Release { .. }) {
            self.generation = self.generation.wrapping_add(1);
        }
        Ok(notices)
    }

    fn carry_out(&mut self, host: HostId, request: Request) -> Result<Vec<(HostId, Notice)>, Status> {
        let (own, holds) = (self.keys.get(&host).copied(), self.holders.contains(&host));
        let is_admitted = match request {
            Request::Register { key, .. } => own.is_none_or(|own| own == key),
            Request::Replace { key: None, .. } => true,
            Request::Unregister { key: None } => own.is_some(),
            Request::Replace { key, .. } | Request::Unregister { key } => own == key,
            Request::Acquire { key, kind } => {
                own == Some(key) && self.kind.is_none_or(|held| holds && held == kind)
            }
            Request::Preempt { key, .. } | Request::Release { key, .. } | Request::Clear { key } => {
                own == Some(key)
            }
        };
        if !is_admitted {
            return Err(Status::RESERVATION_CONFLICT);
        }
        let mut notices = Vec::new();
        if let Request::Register { persists, .. } | Request::Replace { persists, .. } = request {
            self.persists = persists.unwrap_or(self.persists);
        }
        match request {
            Request::Unregister { .. }
            | Request::Register { key: 0, .. }
            | Request::Replace { new: 0, .. } => {
                self.keys.remove(&host);
                if holds && self.kind.is_some_and(|it| it.admits_registrants() && !it.is_held_by_all()) {
                    notices = self.tell_registrants(Notice::ReservationReleased);
                }
            }
            Request::Register { key: new, .. } | Request::Replace { new, .. } => {
                _ = self.keys.insert(host, new)
            }
            Request::Acquire { kind, .. } => self.give(host, kind),
            Request::Preempt { victim, kind, .. } => return self.preempt(host, victim, kind),
            Request::Release { .. } if !holds => {}
            Request::Release { kind, .. } if self.kind != Some(kind) => return Err(Status::INVALID_FIELD),
            Request::Release { kind, .. } => {
                (self.kind, self.holders) = (None, BTreeSet::new());
                if kind.admits_registrants() {
                    notices = self.tell_registrants(Notice::ReservationReleased);
                }
            }
            Request::Clear { .. } => {
                notices = self.tell_registrants(Notice::ReservationPreempted);
                self.keys.clear();
            }
        }
        Ok(notices)
    }

    fn preempt(&mut self, host: HostId, victim: u64, kind: Type) -> Result<Vec<(HostId, Notice)>, Status> {
        let (before, is_shared) = (self.kind, self.kind.is_some_and(Type::is_held_by_all));
        let takes_over =
            if is_shared { victim == 0 } else { self.holders.iter().any(|it| self.keys[it] == victim) };
        if !takes_over && before.is_some() && victim == 0 {
            return Err(Status::INVALID_FIELD);
        }
        if !takes_over && is_shared && !self.keys.values().any(|key| *key == victim) {
            return Err(Status::RESERVATION_CONFLICT);
        }
        let goes = |other: &HostId, key: &mut u64| {
            if takes_over { *other != host && (is_shared || *key == victim) } else { *key == victim }
        };
        let removed = self.keys.extract_if(.., goes);
        let mut notices = Vec::from_iter(removed.map(|(other, _)| (other, Notice::RegistrationPreempted)));
        if takes_over {
            self.give(host, kind);
        }
        if self.kind != before {
            notices.extend(self.tell_registrants(Notice::ReservationReleased));
        }
        Ok(notices)
    }

    fn give(&mut self, host: HostId, kind: Type) {
        (self.kind, self.holders) = (Some(kind), [host].into());
    }

    fn tell_registrants(&self, notice: Notice) -> Vec<(HostId, Notice)> {
        self.keys.keys().map(|host| (*host, notice)).collect()
    }
}
