//! Opens the volumes that control wants, and keeps every core supplied with them.

mod capacity;
mod fd_store;
mod flushes;
mod growth;
mod health;
mod images;
mod opening;
mod reservation_record;
mod reservations;
mod snapshots;
mod views;

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use rocewell_boundary::{
    Amendment, Backend, Desired, Diagnosis, GatewaySpec, Orphan, Service, Truncation, VOLUMES_MAX,
    VolumeSpec, VolumeView, ram_name,
};
use rocewell_engine::{Scope, Time};
use rocewell_volume::{AddError, Gate, Inspection, LockState, Volume, VolumeId};
use uuid::Uuid;

use self::fd_store::StoreProgress;
pub use self::flushes::FlushReason;
use self::flushes::Flushes;
use self::growth::Growth;
use self::health::Health;
pub use self::opening::OpenResult;
use self::opening::{opens_alike, start_opening};
pub use self::reservations::{ReservationStore, SaveError};
use self::snapshots::Job;
pub use self::snapshots::SnapshotEvent;
pub use self::views::News;
use self::views::Showing;
use crate::background::{Background, dispose};
use crate::context::Services;
use crate::cores::CoreEvent;
use crate::memory::Budget;

const RETRY: Duration = Duration::from_secs(1);
/// A process that has just died holds its files until its last I/O has ended, which is usually soon.
const RETRY_BUSY: Duration = Duration::from_millis(50);
/// How long hosts are kept from an export for the sake of one volume that is slow to open.
const READY_TIMEOUT: Duration = Duration::from_secs(30);
/// The same for an RBD volume, which hosts can be shown as inaccessible meanwhile.
const READY_TIMEOUT_RBD: Duration = Duration::from_secs(7);
const TRIED_AGAIN: &str = "it is tried again every second";

enum State {
    Opening,
    Failed { retry_at: Time },
    Open(Box<OpenVolume>),
}

pub struct OpenVolume {
    pub id: VolumeId,
    name: String,
    pub volume: Arc<Volume>,
    fingerprint: String,
    /// As the cores have been told it.
    pub size: u64,
    growth: Growth,
    /// The snapshot or rollback that is under way.
    job: Option<Job>,
    store_progress: StoreProgress,
    health: Health,
    /// Cores that have yet to take it on.
    cores_pending: usize,
    /// Of an RBD volume, as last looked at.
    pub lock_state: Option<LockState>,
    /// Of an RBD volume: the version of its image's reservation that the admin plane has, and under which UUID.
    reservation_version: Option<(Uuid, u64)>,
}

struct Entry {
    spec: VolumeSpec,
    /// Tells this entry's jobs from those of an earlier one with the same name.
    serial: u64,
    ready_by: Time,
    /// Until then, a store that is in use is probably still closing, and is tried again soon.
    fast_retry_until: Time,
    /// The next attempt waits for this volume to close, or it would find its own lock.
    closing: Option<VolumeId>,
    state: State,
    /// Why the latest attempt failed.
    failure: Option<OpenFailure>,
    /// Of the memory budget, for the attempt or the growth that is under way.
    reserved: u64,
    /// As hosts and control were last told of it.
    told: Option<(Showing, VolumeView)>,
    /// It is served, and nothing has happened to it since they were told. It is then looked at only once a second.
    is_settled: bool,
}

struct OpenFailure {
    diagnosis: Diagnosis,
    is_busy: bool,
    truncation: Option<Truncation>,
}

impl From<Diagnosis> for OpenFailure {
    fn from(diagnosis: Diagnosis) -> Self {
        Self { diagnosis, is_busy: false, truncation: None }
    }
}

/// From a background job. A volume is named by the serial of its entry.
pub enum VolumeEvent {
    /// Or failed to.
    Opened(u64, Box<OpenResult>),
    /// `request` is `None` if it was to get the size in its spec.
    Grown { serial: u64, request: Option<Uuid>, failure: Option<Diagnosis> },
    /// From a snapshot or a rollback of the volume with this name and serial.
    Snapshot(String, u64, SnapshotEvent),
    /// Of one filesystem's volumes.
    Inspected(u64, HashMap<u64, Inspection>),
    /// With whether it succeeded.
    Flushed(VolumeId, bool),
    /// Of the volume with this UUID.
    ReservationSaved(Uuid, Result<(), SaveError>),
    /// An RBD image's owner or size.
    ImageChanged,
}

pub struct VolumeTable {
    background: Background<VolumeEvent>,
    entries: BTreeMap<String, Entry>,
    gateway: GatewaySpec,
    pub budget: Budget,
    last_serial: u64,
    /// Out of the table, but still named in what the cores were last told.
    leaving: Vec<OpenVolume>,
    /// Those that so many cores still have. After the last core they are flushed.
    retiring: HashMap<VolumeId, (usize, OpenVolume)>,
    pub flushes: Flushes,
    reservations: ReservationStore,
    scheduled_flushes: Vec<VolumeId>,
    /// Requests to answer once no volume is still to grow.
    rescans: Vec<Uuid>,
    /// The filesystems whose volumes a thread is inspecting.
    inspecting: HashSet<u64>,
    /// Entries of which hosts and control have yet to be told that they have gone.
    removed: Vec<String>,
    /// `None` until control has said what is desired.
    pub orphans: Option<Vec<Orphan>>,
}

impl VolumeTable {
    pub fn new(background: Background<VolumeEvent>, reservations: ReservationStore) -> Self {
        Self {
            background,
            reservations,
            entries: Default::default(),
            gateway: Default::default(),
            budget: Default::default(),
            last_serial: Default::default(),
            leaving: Default::default(),
            retiring: Default::default(),
            flushes: Default::default(),
            scheduled_flushes: Default::default(),
            rescans: Default::default(),
            inspecting: Default::default(),
            removed: Default::default(),
            orphans: None,
        }
    }

    pub fn apply(&mut self, before: &Desired, amendment: &Amendment, services: &mut Services, now: Time) {
        let Amendment { desired, removed_volumes, .. } = amendment;
        if self.gateway != desired.gateway {
            self.gateway = desired.gateway.clone();
            self.unsettle_all();
        }
        let mut has_departures = !removed_volumes.is_empty();
        removed_volumes.iter().for_each(|name| self.remove(name));
        for spec in desired.volumes.values() {
            let entry = match self.entries.remove(&spec.name) {
                Some(entry) if opens_alike(&entry.spec, spec) => {
                    Entry { spec: spec.clone(), is_settled: false, ..entry }
                }
                replaced => {
                    has_departures |= replaced.is_some();
                    replaced.into_iter().for_each(|entry| self.leave(entry.state));
                    self.last_serial += 1;
                    Entry {
                        spec: spec.clone(),
                        serial: self.last_serial,
                        ready_by: now + if is_rbd(spec) { READY_TIMEOUT_RBD } else { READY_TIMEOUT },
                        fast_retry_until: now + READY_TIMEOUT,
                        closing: None,
                        state: State::Failed { retry_at: now },
                        failure: None,
                        reserved: 0,
                        told: None,
                        is_settled: false,
                    }
                }
            };
            self.entries.insert(spec.name.clone(), entry);
        }
        self.schedule_flushes(before, amendment);
        self.follow_reservations(desired);
        if has_departures || self.orphans.as_ref().is_none_or(|it| !it.is_empty()) {
            let is_any_left = self.forget_undesired(&desired.release, &mut services.supervisor);
            self.orphans =
                Some(if is_any_left { self.find_orphans(&services.supervisor) } else { Vec::new() });
        }
    }

    fn remove(&mut self, name: &str) {
        if let Some((name, entry)) = self.entries.remove_entry(name) {
            self.leave(entry.state);
            self.removed.push(name);
        }
    }

    pub fn unsettle_all(&mut self) {
        self.entries.values_mut().for_each(|entry| entry.is_settled = false);
    }

    fn leave(&mut self, state: State) {
        if let State::Open(open) = state {
            self.leaving.push(*open);
        }
    }

    /// Takes a volume from the cores, and opens it again: a file as soon as it has closed.
    fn withdraw(&mut self, name: &str, failure: Option<OpenFailure>, now: Time) {
        let entry = self.entries.get_mut(name).expect("it was looked up");
        entry.closing = entry.open().filter(|open| open.volume.facts().is_some()).map(|open| open.id);
        let retry_at = if matches!(entry.spec.backend, Backend::File { .. }) { now } else { now + RETRY };
        let state = std::mem::replace(&mut entry.state, State::Failed { retry_at });
        self.last_serial += 1;
        (entry.serial, entry.failure, entry.reserved) = (self.last_serial, failure, 0);
        (entry.fast_retry_until, entry.is_settled) = (now + RETRY, false);
        self.leave(state);
    }

    /// Looks afresh at what the path of a file volume that is not served leads to.
    pub fn reopen(&mut self, name: &str, now: Time) {
        let is_idle = |entry: &Entry| {
            matches!(entry.spec.backend, Backend::File { .. })
                && !matches!(entry.state, State::Opening)
                && entry.served().is_none()
                && !self.must_wait(entry)
        };
        if self.entries.get(name).is_some_and(is_idle) {
            self.withdraw(name, None, now);
        }
    }

    /// Starts the attempts that are due, and returns when the next one is.
    pub fn open_due(&mut self, services: &mut Services, now: Time) -> Time {
        let retry_at = |entry: &Entry| match entry.state {
            State::Failed { retry_at } => retry_at,
            _ => Time::NEVER,
        };
        let due = self.entries.values().filter(|entry| now >= retry_at(entry) && !self.must_wait(entry));
        let due = Vec::from_iter(due.map(|entry| entry.spec.name.clone()));
        if !due.is_empty() {
            let mut capacity = self.capacity(&services.supervisor);
            for name in due {
                let entry = self.entries.get_mut(&name).expect("it was listed");
                match start_opening(entry, &mut capacity, services, &self.background) {
                    Ok(()) => (entry.state, entry.closing) = (State::Opening, None),
                    Err(diagnosis) => entry.fail(diagnosis.into(), now),
                }
            }
        }
        self.entries.values().map(retry_at).filter(|time| *time > now).min().unwrap_or(Time::NEVER)
    }

    fn must_wait(&self, entry: &Entry) -> bool {
        let cut = entry.failure.as_ref().and_then(|failure| failure.truncation.as_ref());
        let is_closing =
            |id| self.retiring.contains_key(&id) || self.leaving.iter().any(|open| open.id == id);
        let is_unrecorded = |truncation: &Truncation| matches!(&entry.spec.service, Service::Online { fingerprint, .. } if *fingerprint == truncation.fingerprint);
        entry.closing.is_some_and(is_closing) || cut.is_some_and(is_unrecorded)
    }

    /// Returns the volume if it is now on its way to the cores.
    pub fn opened(
        &mut self,
        serial: u64,
        attempt: OpenResult,
        services: &mut Services,
        now: Time,
    ) -> Option<(VolumeId, Arc<Volume>)> {
        let free_id = self.free_id();
        let Some(entry) = self.entries.values_mut().find(|entry| entry.serial == serial) else {
            dispose(attempt);
            return None;
        };
        entry.reserved = 0;
        let ready = attempt.0.and_then(|(volume, store_progress)| {
            let id =
                free_id.ok_or(Diagnosis::new("too many volumes are open or still draining", TRIED_AGAIN))?;
            let name = ram_name(&entry.spec.name);
            let kept = volume.descriptor().map(|memfd| services.supervisor.keep(name, memfd)).transpose();
            kept.map_err(|error| {
                Diagnosis::new(format_args!("cannot keep its memory: {error}"), TRIED_AGAIN)
            })?;
            Ok((id, Arc::new(volume), store_progress))
        });
        let (id, volume, store_progress) = ready.map_err(|failure| entry.fail(failure, now)).ok()?;
        for index in 0..services.cores.count() {
            let (volume, counters) =
                (volume.clone(), services.stats_region.counters(Scope::Volume(entry.spec.name.clone())));
            services.cores.send(index, move |core| {
                let volumes = &mut core.resources().volumes;
                let result = volumes.add(id, volume, counters);
                let fallback = volumes.fallback().map(ToString::to_string);
                core.notify(CoreEvent::VolumeAdded { id, result, fallback });
            });
        }
        let open = OpenVolume {
            id,
            name: entry.spec.name.clone(),
            size: volume.size(),
            growth: Growth::default(),
            job: None,
            store_progress,
            health: Health::default(),
            volume: volume.clone(),
            fingerprint: volume.fingerprint(),
            cores_pending: services.cores.count(),
            lock_state: volume.rbd().map(|_| LockState::default()),
            reservation_version: None,
        };
        (entry.state, entry.failure) = (State::Open(Box::new(open)), None);
        Some((id, volume))
    }

    fn free_id(&self) -> Option<VolumeId> {
        let mut taken = vec![false; VOLUMES_MAX];
        self.all_open().for_each(|open| taken[usize::from(open.id.0)] = true);
        taken.iter().position(|taken| !taken).map(|index| VolumeId(index as u16))
    }

    pub fn added(&mut self, id: VolumeId, result: Result<(), AddError>, now: Time) {
        let Some(open) = self.entries.values_mut().filter_map(Entry::open_mut).find(|open| open.id == id)
        else {
            return;
        };
        match result {
            Ok(()) => open.cores_pending -= 1,
            Err(error) => {
                let name = open.name.clone();
                self.withdraw(&name, Some(Diagnosis::new(error, TRIED_AGAIN).into()), now);
            }
        }
    }

    /// Call it after the cores have been sent namespace tables without these volumes.
    pub fn retire_leaving(&mut self, services: &mut Services) {
        for open in self.leaving.drain(..) {
            let id = open.id;
            self.retiring.insert(id, (services.cores.count(), open));
            services.cores.send_to_all(move |core| match core.resources().volumes.get(id) {
                Some(_) => core.resources().volumes.set_gate(id, Gate::Retired),
                None => core.notify(CoreEvent::VolumeRetired(id, None)),
            });
        }
    }

    /// Returns whether that was the last core to have it.
    pub fn retired(&mut self, id: VolumeId) -> bool {
        let (cores, _) = self.retiring.get_mut(&id).expect("only a retiring volume is given back");
        *cores -= 1;
        let is_last = *cores == 0;
        if is_last {
            self.flush(FlushReason::Retire(id), &[id]);
        }
        is_last
    }

    /// After [`FlushReason::Retire`].
    pub fn close(&mut self, id: VolumeId, is_durable: bool) {
        let (_, open) = self.retiring.remove(&id).expect("it was retiring");
        if !is_durable {
            log::error!("volume {} was closed without the writes in its cache, as a sync failed", open.name);
        }
        dispose(open);
    }

    pub fn open_volumes(&self) -> impl Iterator<Item = (VolumeId, &Arc<Volume>)> {
        self.entries.values().filter_map(Entry::open).map(|open| (open.id, &open.volume))
    }

    pub fn open_id(&self, name: &str) -> Option<VolumeId> {
        self.entries.get(name)?.open().map(|open| open.id)
    }

    fn departing(&self) -> impl Iterator<Item = &OpenVolume> {
        self.leaving.iter().chain(self.retiring.values().map(|(_, open)| open))
    }

    fn all_open(&self) -> impl Iterator<Item = &OpenVolume> {
        self.entries.values().filter_map(Entry::open).chain(self.departing())
    }

    /// The volume, if hosts may use it.
    pub fn served(&self, name: &str) -> Option<&OpenVolume> {
        self.entries.get(name)?.served()
    }
}

fn is_rbd(spec: &VolumeSpec) -> bool {
    matches!(spec.backend, Backend::Rbd(_))
}

impl Entry {
    fn open(&self) -> Option<&OpenVolume> {
        if let State::Open(open) = &self.state { Some(open) } else { None }
    }

    fn open_mut(&mut self) -> Option<&mut OpenVolume> {
        if let State::Open(open) = &mut self.state { Some(open) } else { None }
    }

    fn served(&self) -> Option<&OpenVolume> {
        let Service::Online { fingerprint, size_min, .. } = &self.spec.service else { return None };
        self.open().filter(|open| {
            open.cores_pending == 0
                && open.fingerprint == *fingerprint
                && open.size >= *size_min
                && !open.is_rolling_back()
        })
    }

    fn fail(&mut self, failure: OpenFailure, now: Time) {
        let is_soon = failure.is_busy && now < self.fast_retry_until;
        self.state = State::Failed { retry_at: now + if is_soon { RETRY_BUSY } else { RETRY } };
        (self.failure, self.reserved) = (Some(failure), 0);
    }
}
