//! Looks at every open volume once a second: whether its file is still there and whole, and how its store answers.

use std::collections::HashMap;
use std::io;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use rocewell_boundary::{Diagnosis, Service, Truncation};
use rocewell_engine::Time;
use rocewell_volume::{Damage, ImageCensus, Inspection, RecentErrors};

use super::{Entry, OpenFailure, OpenVolume, TRIED_AGAIN, VolumeEvent, VolumeTable};

/// How long a failed request is held against a volume. Hosts retry within that.
const ERROR_MEMORY: Duration = Duration::from_secs(30);
/// Cores look for stalls once a second.
const STALL_MEMORY: Duration = Duration::from_millis(2500);
/// A filesystem with less has no room for one command's data.
const FREE_BYTES_MIN: u64 = 1 << 20;
/// Looking at a device does not wait for it, so all share a thread.
const DEVICES: u64 = u64::MAX;
/// Stands for all RBD images among the filesystems that are being inspected.
const IMAGES: u64 = DEVICES - 1;

#[derive(Default)]
pub(super) struct Health {
    full_until: Time,
    failing_until: Time,
    errno: i32,
    stalled_until: Time,
    free: Option<u64>,
    /// As control has been told.
    allocated: Option<u64>,
}

impl VolumeTable {
    /// Each filesystem has a thread of its own, so a stalled one hides nothing on another.
    pub fn check_health(&mut self, polling_cpus: &[usize], now: Time) {
        let mut filesystems = HashMap::<_, Vec<_>>::new();
        for entry in self.entries.values_mut() {
            let serial = entry.serial;
            let Some(open) = entry.open_mut() else { continue };
            open.health.follow(&open.volume.recent_errors, now);
            let filesystem =
                open.volume.facts().map(|facts| if facts.is_device { DEVICES } else { facts.filesystem });
            if let Some(filesystem) = filesystem.filter(|filesystem| !self.inspecting.contains(filesystem)) {
                filesystems.entry(filesystem).or_default().push((serial, open.volume.clone()));
            }
        }
        for (filesystem, volumes) in filesystems {
            let inspect = move || {
                let found =
                    volumes.into_iter().filter_map(|(serial, volume)| Some((serial, volume.inspect()?)));
                VolumeEvent::Inspected(filesystem, found.collect())
            };
            if self.background.run(inspect).is_ok() {
                self.inspecting.insert(filesystem);
            }
        }
        self.count_images(polling_cpus);
    }

    fn count_images(&mut self, polling_cpus: &[usize]) {
        let volumes = self.entries.values().filter_map(|entry| Some(&*entry.served()?.volume));
        if !self.inspecting.contains(&IMAGES)
            && let Some(census) = ImageCensus::of(volumes)
        {
            let cores = polling_cpus.to_vec();
            let count = move || {
                rocewell_volume::avoid_polling_cpus(&cores);
                census.run();
                VolumeEvent::Inspected(IMAGES, HashMap::new())
            };
            self.inspecting.extend(self.background.run(count).is_ok().then_some(IMAGES));
        }
    }

    /// What each open file takes on its filesystem, as last inspected.
    pub fn allocations(&self) -> Vec<(String, u64)> {
        let allocation =
            |(name, entry): (&String, &Entry)| Some((name.clone(), entry.open()?.health.allocated?));
        self.entries.iter().filter_map(allocation).collect()
    }

    /// Those that [`Self::inspected`] is about to change.
    pub fn allocation_changes(&self, found: &HashMap<u64, Inspection>) -> Vec<(String, u64)> {
        let change = |(name, entry): (&String, &Entry)| {
            let allocated = found.get(&entry.serial)?.allocated?;
            (entry.open()?.health.allocated != Some(allocated)).then(|| (name.clone(), allocated))
        };
        self.entries.iter().filter_map(change).collect()
    }

    /// `found` is by serial. Returns whether any volume has been withdrawn.
    pub fn inspected(&mut self, filesystem: u64, found: &HashMap<u64, Inspection>, now: Time) -> bool {
        self.inspecting.remove(&filesystem);
        let diagnose = |(name, entry): (&String, &mut Entry)| {
            Some((name.clone(), entry.diagnose(found.get(&entry.serial)?)?))
        };
        let failures = Vec::from_iter(self.entries.iter_mut().filter_map(diagnose));
        let has_any = !failures.is_empty();
        failures.into_iter().for_each(|(name, failure)| self.withdraw(&name, Some(failure), now));
        has_any
    }
}

impl Entry {
    /// Why the volume must be opened again, if it must.
    fn diagnose(&mut self, inspection: &Inspection) -> Option<OpenFailure> {
        let is_refused = matches!(self.spec.service, Service::Offline | Service::Inaccessible { .. });
        let open = self.open_mut()?;
        (open.health.free, open.health.allocated) = (inspection.free, inspection.allocated);
        let (cause, truncation) = match inspection.damage {
            Some(Damage::Displaced) => ("its file or device has been removed or replaced", None),
            Some(Damage::Truncated { to }) => (
                "its file or device was cut short",
                Some(Truncation { fingerprint: open.fingerprint.clone(), to }),
            ),
            // It is being restored, so what control has judged is out of date.
            None if is_refused && inspection.size != open.size => ("its file or device is changing", None),
            None => return None,
        };
        Some(OpenFailure { diagnosis: Diagnosis::new(cause, TRIED_AGAIN), is_busy: false, truncation })
    }
}

impl Health {
    fn follow(&mut self, errors: &RecentErrors, now: Time) {
        if errors.was_full.swap(false, Relaxed) {
            self.full_until = now + ERROR_MEMORY;
        }
        if let errno @ 1.. = errors.errno.swap(0, Relaxed) {
            (self.errno, self.failing_until) = (errno, now + ERROR_MEMORY);
        }
        if errors.was_stalled.swap(false, Relaxed) {
            self.stalled_until = now + STALL_MEMORY;
        }
    }
}

impl OpenVolume {
    pub(super) fn diagnoses(&self, now: Time) -> Vec<Diagnosis> {
        let Health { errno, full_until, failing_until, stalled_until, free, .. } = self.health;
        let mut diagnoses = Vec::from_iter(self.growth.diagnosis());
        if now < full_until || !self.volume.read_only() && free.is_some_and(|free| free < FREE_BYTES_MIN) {
            diagnoses.push(Diagnosis::new("its disk is full, so writes fail", "free or add space there"));
        }
        if let Some(errno) = self.volume.sync_failure() {
            diagnoses.push(Diagnosis::new(
                format_args!(
                    "a sync of its cache failed, so acknowledged writes are lost: {}",
                    io::Error::from_raw_os_error(errno)
                ),
                "check its data from the hosts; Flush fails until the appliance is stopped and started",
            ));
        } else if now < failing_until {
            diagnoses.push(Diagnosis::new(
                format_args!("its store fails requests: {}", io::Error::from_raw_os_error(errno)),
                "see the kernel's log, and repair or replace the disk",
            ));
        }
        // An image's ownership tells of its cluster.
        if now < stalled_until && self.lock_state.as_ref().is_none_or(|lock| !lock.is_stalled) {
            let cause = "its store has stopped answering";
            diagnoses.push(Diagnosis::new(cause, "see to the disk or server beneath it"));
        }
        diagnoses
    }
}
