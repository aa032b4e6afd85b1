//! The volumes as hosts and control are told of them.

use std::collections::HashSet;
use std::time::Duration;

use rocewell_block::admin::NamespaceEntry;
use rocewell_boundary::{Backend, Diagnosis, GatewaySpec, Service, StoreTraits, VolumeState, VolumeView};
use rocewell_engine::Time;
use rocewell_volume::RbdError;

use super::{Entry, OpenFailure, OpenVolume, State, TRIED_AGAIN, VolumeTable, fd_store, is_rbd};
use crate::supervisor::Supervisor;

/// Opening syncs a file, which takes a while if it has just been copied.
const SLOW_OPENING: Duration = Duration::from_secs(20);

/// All that a subsystem takes from a volume.
#[derive(Debug, PartialEq)]
pub struct Showing {
    pub namespace: Option<NamespaceEntry>,
    pub is_accessible: bool,
    pub is_size_stale: bool,
    pub is_starting: bool,
}

/// What hosts and control have yet to be told.
#[derive(Default)]
pub struct News {
    /// The volumes that have another [`Showing`], or none any more.
    pub shown: HashSet<String>,
    pub views: Vec<VolumeView>,
    pub removed: Vec<String>,
}

impl VolumeTable {
    /// Looks at the volumes that are not settled.
    pub fn take_news(&mut self, supervisor: &Supervisor, now: Time) -> News {
        let removed = std::mem::take(&mut self.removed);
        let mut news = News { shown: removed.iter().cloned().collect(), views: Vec::new(), removed };
        for (name, entry) in &mut self.entries {
            if entry.is_settled {
                let told = entry.told.as_ref().map(|(showing, view)| (showing, &view.state));
                debug_assert_eq!(told, Some((&entry.showing(&self.gateway, now), &entry.state_view(now))));
                continue;
            }
            let (mut showing, mut view) = (entry.showing(&self.gateway, now), entry.view(supervisor, now));
            let damage = self.reservations.diagnosis(entry);
            if let Some(diagnosis) = &damage {
                showing.namespace.iter_mut().for_each(|namespace| namespace.volume = None);
                showing.is_accessible = false;
                view.diagnoses.push(diagnosis.clone());
            }
            if entry.told.as_ref().is_none_or(|(told, _)| *told != showing) {
                news.shown.insert(name.clone());
            }
            if entry.told.as_ref().is_none_or(|(_, told)| *told != view) {
                news.views.push(view.clone());
            }
            entry.is_settled = entry.served().is_some() && !showing.is_starting && damage.is_none();
            entry.told = Some((showing, view));
        }
        news
    }

    /// As of the last [`Self::take_news`].
    pub fn showing(&self, name: &str) -> Option<&Showing> {
        self.entries.get(name)?.told.as_ref().map(|(showing, _)| showing)
    }

    /// Likewise.
    pub fn views(&self) -> Vec<VolumeView> {
        self.entries.values().filter_map(|entry| Some(entry.told.as_ref()?.1.clone())).collect()
    }

    /// Whether the volume is not served yet, but is likely to be in a moment.
    pub fn is_starting(&self, name: &str, now: Time) -> bool {
        self.entries.get(name).is_some_and(|entry| entry.is_starting(&self.gateway, now))
    }

    pub fn draining(&self) -> Vec<String> {
        let mut names: Vec<_> = self.retiring.values().map(|(_, open)| open.name.clone()).collect();
        names.sort();
        names
    }
}

impl Entry {
    fn showing(&self, gateway: &GatewaySpec, now: Time) -> Showing {
        Showing {
            namespace: self.namespace(),
            is_accessible: self.served().is_some_and(OpenVolume::is_accessible),
            is_size_stale: self.is_size_stale(gateway),
            is_starting: self.is_starting(gateway, now),
        }
    }

    /// A volume that has been served stays listed: a host that finds its namespace gone drops the disk, and fails
    /// its I/O. The config keeps volumes whose block size NVMe cannot state off NVMe's listeners.
    fn namespace(&self) -> Option<NamespaceEntry> {
        let spec = &self.spec;
        let (size, block_size, uuid, nguid) = match (&spec.service, &spec.backend) {
            (Service::Undecided | Service::Offline, _) => return None,
            (&Service::Inaccessible { size, block_size, uuid, nguid }, _) => (size, block_size, uuid, nguid),
            (&Service::Online { uuid, nguid, .. }, Backend::Ram { size, .. } | Backend::Null { size }) => {
                (*size, spec.block_size, uuid, nguid)
            }
            (&Service::Online { size_min, uuid, nguid, .. }, _) => (size_min, spec.block_size, uuid, nguid),
        };
        let (open, block_shift) = (self.served(), block_size.ilog2() as u8);
        Some(NamespaceEntry {
            volume: open.map(|open| open.id),
            block_shift,
            read_only: spec.read_only,
            blocks: open.map_or(size, |open| open.size) >> block_shift,
            volume_name: spec.name.clone(),
            uuid: uuid.into_bytes(),
            nguid,
            deallocated_reads_zeroes: open.is_some_and(|open| open.volume.discard_reads_zeroes()),
            layout: open.map(|open| open.volume.layout().clone()).unwrap_or_default(),
            has_cache: spec.write_cache && !spec.read_only,
        })
    }

    fn is_starting(&self, gateway: &GatewaySpec, now: Time) -> bool {
        match self.state {
            _ if now >= self.ready_by => false,
            _ if matches!(self.spec.service, Service::Offline | Service::Inaccessible { .. }) => false,
            State::Failed { .. } | State::Opening => {
                self.failure.as_ref().is_none_or(|failure| failure.is_busy)
            }
            State::Open(_) => {
                self.served().is_none_or(|open| !open.growth.is_decided || open.is_about_to_be_owned(gateway))
            }
        }
    }

    fn view(&self, supervisor: &Supervisor, now: Time) -> VolumeView {
        let name = &self.spec.name;
        VolumeView {
            name: name.clone(),
            state: self.state_view(now),
            ownership: self.ownership(),
            diagnoses: self.served().map(|open| open.diagnoses(now)).unwrap_or_default(),
            deleted_file: self.served().map_or_else(|| fd_store::deleted_file(name, supervisor), |_| None),
        }
    }

    fn slow_at(&self) -> Time {
        if is_rbd(&self.spec) {
            self.ready_by
        } else {
            self.ready_by.max(self.fast_retry_until + SLOW_OPENING)
        }
    }

    fn state_view(&self, now: Time) -> VolumeState {
        match (&self.state, &self.failure) {
            (State::Open(open), _) if open.cores_pending == 0 => VolumeState::Open {
                fingerprint: open.fingerprint.clone(),
                size: open.size,
                block_size: self.spec.block_size,
                serving: self.served().is_some() && open.growth.is_decided,
                origin: open.volume.facts().map(StoreTraits::from).unwrap_or_default(),
            },
            (_, Some(OpenFailure { diagnosis, truncation, .. })) => {
                VolumeState::Failed { diagnosis: diagnosis.clone(), truncation: truncation.clone() }
            }
            (State::Opening, None) if now >= self.slow_at() => {
                let diagnosis = match is_rbd(&self.spec) {
                    true => Diagnosis::new(RbdError::Silent, TRIED_AGAIN),
                    false => Diagnosis::new("it is taking very long to open", "see whether its disk answers"),
                };
                VolumeState::Failed { diagnosis, truncation: None }
            }
            (_, None) => VolumeState::Opening,
        }
    }
}
