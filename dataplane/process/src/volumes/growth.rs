//! Brings each served volume to the size in its spec, or to a size that control asks for.

use std::time::Duration;

use rocewell_boundary::{Backend, Diagnosis};
use rocewell_engine::Time;
use rocewell_volume::{Demand, GrowError, OpenError};
use uuid::Uuid;

use super::capacity::Capacity;
use super::{Entry, OpenVolume, TRIED_AGAIN, VolumeEvent, VolumeTable};
use crate::background::Background;
use crate::context::Services;
use crate::memory::Excess;

const RETRY: Duration = Duration::from_secs(5);
/// Control gives up on older ones long before there are so many.
const RESCANS_MAX: usize = 256;

#[derive(Default)]
pub(super) struct Growth {
    pub is_running: bool,
    /// Its file or device may have been enlarged.
    wants_rescan: bool,
    /// Why it lacks the size in its spec, and when to try again.
    failure: Option<(Diagnosis, Time)>,
    /// It has had that size, or has failed to get it.
    pub is_decided: bool,
}

impl Growth {
    pub fn diagnosis(&self) -> Option<Diagnosis> {
        let (Diagnosis { cause, cure }, _) = self.failure.as_ref()?;
        Some(Diagnosis::new(format_args!("it cannot grow: {cause}"), cure))
    }
}

impl VolumeTable {
    pub fn grow_due(&mut self, services: &Services, now: Time) {
        let mut due = Vec::new();
        for entry in self.entries.values_mut().filter(|entry| !entry.is_settled && entry.served().is_some()) {
            let (size, overcommit) = match entry.spec.backend {
                Backend::Ram { size, .. } | Backend::Null { size } => (size, false),
                Backend::File { size, overcommit, .. } => (size.unwrap_or(0), overcommit),
                Backend::Rbd(_) => (0, false),
            };
            let OpenVolume { name, growth, size: present, .. } = entry.open_mut().expect("it is served");
            if size <= *present {
                (growth.failure, growth.is_decided) = (None, true);
            }
            let is_short =
                size > *present && growth.failure.as_ref().is_none_or(|(_, retry_at)| now >= *retry_at);
            if (is_short || growth.wants_rescan) && !growth.is_running {
                growth.wants_rescan = false;
                due.push((name.clone(), size, overcommit));
            }
        }
        if due.is_empty() {
            return;
        }
        let mut capacity = self.capacity(&services.supervisor);
        for (name, size, overcommit) in due {
            let entry = self.entries.get_mut(&name).expect("it was listed");
            if let Err(diagnosis) =
                entry.start_growing(size, overcommit, None, &mut capacity, (services, &self.background))
            {
                entry.open_mut().expect("it is served").fail_to_grow(diagnosis, now);
            }
        }
    }

    /// Unless it fails, it ends in [`VolumeEvent::Grown`].
    pub fn grow(
        &mut self,
        name: &str,
        size: u64,
        overcommit: bool,
        request: Uuid,
        services: &Services,
    ) -> Result<(), Diagnosis> {
        let mut capacity = self.capacity(&services.supervisor);
        let is_idle = |entry: &&mut Entry| {
            entry.open().is_some_and(|open| !open.growth.is_running && open.job.is_none())
        };
        let entry = self.entries.get_mut(name).filter(is_idle);
        let entry = entry.ok_or(Diagnosis::new(
            "it is not open, or a growth, a snapshot or a rollback is under way",
            "ask again",
        ))?;
        entry.start_growing(size, overcommit, Some(request), &mut capacity, (services, &self.background))
    }

    /// `failure` is that of a growth to the size in its spec.
    pub fn grown(&mut self, serial: u64, failure: Option<Diagnosis>, services: &mut Services, now: Time) {
        let Some(entry) = self.entries.values_mut().find(|entry| entry.serial == serial) else { return };
        (entry.reserved, entry.is_settled) = (0, false);
        let Some(open) = entry.open_mut() else { return };
        open.growth.is_running = false;
        open.follow_growth(services);
        failure.into_iter().for_each(|diagnosis| open.fail_to_grow(diagnosis, now));
    }

    pub fn rescan(&mut self, request: Uuid) {
        self.unsettle_all();
        for entry in self.entries.values_mut().filter(|entry| entry.served().is_some()) {
            let OpenVolume { growth, volume, .. } = entry.open_mut().expect("it is served");
            (growth.failure, growth.wants_rescan) = (None, volume.facts().is_some());
        }
        self.rescans.truncate(RESCANS_MAX - 1);
        self.rescans.insert(0, request);
    }

    /// The requests of [`Self::rescan`] that can be answered, and their answer. Call [`Self::grow_due`] first.
    pub fn take_rescans(&mut self) -> Vec<(Uuid, Result<(), String>)> {
        let served = self.entries.values().filter_map(Entry::served);
        if self.rescans.is_empty() || served.clone().any(|open| open.growth.is_running) {
            return Vec::new();
        }
        let failures = Vec::from_iter(served.filter_map(|open| {
            let (Diagnosis { cause, cure }, _) = open.growth.failure.as_ref()?;
            Some(format!("volume {} cannot grow: {cause}; {cure}", open.name))
        }));
        let answer = if failures.is_empty() { Ok(()) } else { Err(failures.join("\n")) };
        self.rescans.drain(..).map(|request| (request, answer.clone())).collect()
    }
}

impl Entry {
    fn start_growing(
        &mut self,
        size: u64,
        overcommit: bool,
        request: Option<Uuid>,
        capacity: &mut Capacity,
        (services, background): (&Services, &Background<VolumeEvent>),
    ) -> Result<(), Diagnosis> {
        let open = self.open().expect("only an open volume grows");
        let (volume, serial, cost) = (open.volume.clone(), self.serial, open.cost_at(size));
        let demand = match &self.spec.backend {
            Backend::File { path, .. } if size > open.size => {
                Some((capacity.space.clone(), Demand { path: path.clone(), size: Some(size), overcommit }))
            }
            _ => None,
        };
        let more = cost.saturating_sub(open.cost_at(open.size));
        capacity.reserve(self, more).map_err(|excess| Diagnosis::new(excess, Excess::CURE))?;
        let cores = services.settings.cores.clone();
        let grow = move || {
            // An image is grown by a Ceph client of its own, which starts threads.
            rocewell_volume::avoid_polling_cpus(&cores);
            let admitted = demand.map_or(Ok(()), |(space, demand)| space.admit(demand));
            let grown = admitted
                .map_err(|short| GrowError::from(OpenError::from(short)))
                .and_then(|()| volume.grow(size));
            let failure = grown.err().map(|error| Diagnosis::new(&error, error.cure()));
            VolumeEvent::Grown { serial, request, failure }
        };
        if let Err(error) = background.run(grow) {
            self.reserved = 0;
            return Err(Diagnosis::new(error, TRIED_AGAIN));
        }
        self.open_mut().expect("it was open").growth.is_running = true;
        Ok(())
    }
}

impl OpenVolume {
    fn fail_to_grow(&mut self, diagnosis: Diagnosis, now: Time) {
        (self.growth.failure, self.growth.is_decided) = (Some((diagnosis, now + RETRY)), true);
    }

    /// The cores follow before any namespace table has the new size, as their rings keep order.
    pub(super) fn follow_growth(&mut self, services: &mut Services) {
        let (id, size) = (self.id, self.volume.size());
        if std::mem::replace(&mut self.size, size) != size {
            services.cores.send_to_all(move |core| core.resources().volumes.follow_growth(id));
        }
    }
}
