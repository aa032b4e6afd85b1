//! A volume's registrants and reservation, and the rules by which they change (NVMe base specification,
//! "Reservations"). There is no I/O here.

use rocewell_wire::nvme::reservation::Notice;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

/// A vSphere cluster has up to 96 hosts.
pub const REGISTRANTS_MAX: usize = 128;

/// In the state directory, for the records of volumes that are not RBD images.
pub const DIRECTORY: &str = "reservations";

pub type HostId = [u8; 16];

/// Each has NVMe's number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Kind {
    WriteExclusive = 1,
    ExclusiveAccess = 2,
    WriteExclusiveRegistrantsOnly = 3,
    ExclusiveAccessRegistrantsOnly = 4,
    WriteExclusiveAllRegistrants = 5,
    ExclusiveAccessAllRegistrants = 6,
}

impl Kind {
    const ALL: [Self; 6] = [
        Self::WriteExclusive,
        Self::ExclusiveAccess,
        Self::WriteExclusiveRegistrantsOnly,
        Self::ExclusiveAccessRegistrantsOnly,
        Self::WriteExclusiveAllRegistrants,
        Self::ExclusiveAccessAllRegistrants,
    ];

    pub fn from_number(number: u8) -> Option<Self> {
        Self::ALL.into_iter().find(|kind| *kind as u8 == number)
    }

    fn admits_registrants(self) -> bool {
        !matches!(self, Self::WriteExclusive | Self::ExclusiveAccess)
    }

    pub fn is_held_by_all(self) -> bool {
        matches!(self, Self::WriteExclusiveAllRegistrants | Self::ExclusiveAccessAllRegistrants)
    }

    fn lets_others_read(self) -> bool {
        matches!(
            self,
            Self::WriteExclusive | Self::WriteExclusiveRegistrantsOnly | Self::WriteExclusiveAllRegistrants
        )
    }
}

/// What a reservation leaves to a host.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    Full,
    Read,
    None,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Registrant {
    pub host_id: Uuid,
    /// For operators. Only the id says who it is.
    pub host_nqn: String,
    pub key: u64,
    pub is_holder: bool,
}

/// It is stored in this form.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Reservation {
    /// `None` if, and only if, no registrant is a holder.
    pub kind: Option<Kind>,
    pub generation: u32,
    /// Through a power loss.
    pub persists: bool,
    pub registrants: Vec<Registrant>,
}

/// A `key` is the host's current one, or `None` if that is not to be checked.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Change {
    Register { new_key: u64, ignores_key: bool, persists: Option<bool> },
    Replace { key: Option<u64>, new_key: u64, persists: Option<bool> },
    Unregister { key: Option<u64>, persists: Option<bool> },
    Acquire { key: u64, kind: Kind },
    Preempt { key: u64, kind: Kind, victim: u64 },
    Release { key: u64, kind: Kind },
    Clear { key: u64 },
    Persist(bool),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Refusal {
    Conflict,
    InvalidField,
    TooManyRegistrants,
}

/// Whom to tell what.
pub type Notices = Vec<(HostId, Notice)>;

impl Registrant {
    fn is(&self, host: HostId) -> bool {
        self.host_id.into_bytes() == host
    }
}

impl Reservation {
    /// `None` is one that cannot register.
    pub fn access(&self, host: Option<HostId>) -> Access {
        let Some(kind) = self.kind else { return Access::Full };
        match host.and_then(|host| self.registrant(host)) {
            Some(registrant) if registrant.is_holder || kind.admits_registrants() => Access::Full,
            _ if kind.lets_others_read() => Access::Read,
            _ => Access::None,
        }
    }

    /// The state after a host's command.
    pub fn changed(&self, host: HostId, nqn: &str, change: Change) -> Result<(Self, Notices), Refusal> {
        let mut next = self.clone();
        let mut notices = match change {
            Change::Register { new_key, ignores_key, persists } => {
                let is_leaving = ignores_key && new_key == 0;
                if self.registrant(host).is_some_and(|own| own.key != new_key) && !is_leaving {
                    return Err(Refusal::Conflict);
                }
                next.register(host, nqn, new_key, persists)?
            }
            Change::Replace { key, new_key, persists } => {
                key.map_or(Ok(()), |key| self.check(host, key))?;
                next.register(host, nqn, new_key, persists)?
            }
            Change::Unregister { key, persists } => {
                let own = self.registrant(host).ok_or(Refusal::Conflict)?;
                self.check(host, key.unwrap_or(own.key))?;
                next.register(host, nqn, 0, persists)?
            }
            Change::Acquire { key, kind } => {
                self.check(host, key)?;
                if self.kind.is_some() && (self.kind != Some(kind) || !self.is_holder(host)) {
                    return Err(Refusal::Conflict);
                }
                next.give(host, Some(kind));
                Notices::new()
            }
            Change::Preempt { key, kind, victim } => {
                self.check(host, key)?;
                next.preempt(host, kind, victim)?
            }
            Change::Release { key, kind } => {
                self.check(host, key)?;
                next.release(host, kind)?
            }
            Change::Clear { key } => {
                self.check(host, key)?;
                let notices;
                (next, notices) = self.cleared();
                notices
            }
            Change::Persist(persists) => {
                next.persists = persists;
                Notices::new()
            }
        };
        notices.retain(|(told, _)| *told != host);
        Ok((next, notices))
    }

    /// With no registrant.
    pub fn cleared(&self) -> (Self, Notices) {
        let next =
            Self { generation: self.generation.wrapping_add(1), persists: self.persists, ..Self::default() };
        (next, self.tell_all(Notice::ReservationPreempted))
    }

    /// Whether the rules could have led to it.
    pub fn is_consistent(&self) -> bool {
        let holders = self.registrants.iter().filter(|each| each.is_holder).count();
        let is_first = |(index, each): (usize, &Registrant)| {
            self.registrants[..index].iter().all(|earlier| earlier.host_id != each.host_id)
        };
        self.registrants.len() <= REGISTRANTS_MAX
            && self.registrants.iter().enumerate().all(is_first)
            && match self.kind {
                None => holders == 0,
                Some(kind) if kind.is_held_by_all() => holders > 0 && holders == self.registrants.len(),
                Some(_) => holders == 1,
            }
    }

    fn registrant(&self, host: HostId) -> Option<&Registrant> {
        self.registrants.iter().find(|each| each.is(host))
    }

    fn is_holder(&self, host: HostId) -> bool {
        self.registrant(host).is_some_and(|own| own.is_holder)
    }

    fn check(&self, host: HostId, key: u64) -> Result<(), Refusal> {
        self.registrant(host).filter(|own| own.key == key).map(drop).ok_or(Refusal::Conflict)
    }

    fn tell_all(&self, notice: Notice) -> Notices {
        self.registrants.iter().map(|each| (each.host_id.into_bytes(), notice)).collect()
    }

    /// Key 0 unregisters. Linux has no other way to ask for that, and a host that stayed registered could still write.
    fn register(
        &mut self,
        host: HostId,
        nqn: &str,
        key: u64,
        persists: Option<bool>,
    ) -> Result<Notices, Refusal> {
        (self.generation, self.persists) =
            (self.generation.wrapping_add(1), persists.unwrap_or(self.persists));
        if key == 0 {
            let before = self.kind;
            self.remove(|each| each.is(host));
            let is_news = self.kind.is_none() && before.is_some_and(Kind::admits_registrants);
            return Ok(if is_news { self.tell_all(Notice::ReservationReleased) } else { Notices::new() });
        }
        if let Some(own) = self.registrants.iter_mut().find(|each| each.is(host)) {
            (own.key, own.host_nqn) = (key, nqn.into());
        } else if self.registrants.len() < REGISTRANTS_MAX {
            let (host_id, is_holder) = (Uuid::from_bytes(host), self.kind.is_some_and(Kind::is_held_by_all));
            self.registrants.push(Registrant { host_id, host_nqn: nqn.into(), key, is_holder });
        } else {
            return Err(Refusal::TooManyRegistrants);
        }
        Ok(Notices::new())
    }

    /// The reservation ends with its last holder.
    fn remove(&mut self, is_chosen: impl Fn(&Registrant) -> bool) -> Vec<Registrant> {
        let removed = self.registrants.extract_if(.., |each| is_chosen(each)).collect();
        self.kind = self.kind.filter(|_| self.registrants.iter().any(|each| each.is_holder));
        removed
    }

    fn give(&mut self, host: HostId, kind: Option<Kind>) {
        self.kind = kind;
        for each in &mut self.registrants {
            each.is_holder = kind.is_some_and(|kind| kind.is_held_by_all() || each.is(host));
        }
    }

    fn release(&mut self, host: HostId, kind: Kind) -> Result<Notices, Refusal> {
        if !self.is_holder(host) {
            return Ok(Notices::new());
        }
        if self.kind != Some(kind) {
            return Err(Refusal::InvalidField);
        }
        self.give(host, None);
        Ok(if kind.admits_registrants() {
            self.tell_all(Notice::ReservationReleased)
        } else {
            Notices::new()
        })
    }

    fn preempt(&mut self, host: HostId, kind: Kind, victim: u64) -> Result<Notices, Refusal> {
        let before = self.kind;
        let has_key = |each: &Registrant| each.key == victim;
        let takes_over = match before {
            None => false,
            Some(held) if held.is_held_by_all() => match victim {
                0 => true,
                _ if self.registrants.iter().any(has_key) => false,
                _ => return Err(Refusal::Conflict),
            },
            Some(_) if victim == 0 => return Err(Refusal::InvalidField),
            Some(_) => self.registrants.iter().any(|each| each.is_holder && has_key(each)),
        };
        let removed = match takes_over {
            true => self.remove(|each| !each.is(host) && (victim == 0 || has_key(each))),
            false => self.remove(has_key),
        };
        let preempted = |each: &Registrant| (each.host_id.into_bytes(), Notice::RegistrationPreempted);
        let mut notices = Notices::from_iter(removed.iter().map(preempted));
        if takes_over {
            self.give(host, Some(kind));
            if before != Some(kind) {
                notices.extend(self.tell_all(Notice::ReservationReleased));
            }
        }
        self.generation = self.generation.wrapping_add(1);
        Ok(notices)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A state that failed this would not open again.
    #[test]
    fn every_change_leaves_a_consistent_state() {
        let mut random = fastrand::Rng::with_seed(1);
        let (mut state, mut kinds) = (Reservation::default(), [0; 7]);
        for _ in 0..50_000 {
            let (host, key, other) = ([random.u8(1..5); 16], random.u64(0..3), random.u64(0..3));
            let (kind, checked) = (Kind::ALL[random.usize(..6)], random.bool().then_some(key));
            let change = match random.u8(..13) {
                0..3 => Change::Register { new_key: other, ignores_key: random.bool(), persists: None },
                3 => Change::Replace { key: checked, new_key: other, persists: None },
                4 => Change::Unregister { key: checked, persists: None },
                5..8 => Change::Acquire { key, kind },
                8..10 => Change::Preempt { key, kind, victim: other },
                10..12 => Change::Release { key, kind },
                _ => Change::Clear { key },
            };
            let Ok((next, _)) = state.changed(host, "", change) else { continue };
            assert!(next.is_consistent(), "{state:?} {host:?} {change:?}");
            kinds[next.kind.map_or(0, |kind| kind as usize)] += 1;
            state = next;
        }
        assert!(!kinds.contains(&0), "{kinds:?}");
    }
}
