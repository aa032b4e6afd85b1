//! Takes snapshots of volumes, and rolls them back: one job at a time for each, on a thread of its own.

use std::sync::Arc;

use rocewell_boundary::{Reply, RequestError, RequestId};
use rocewell_volume::{Pause, RbdError, RollbackSource, SnapshotError, SnapshotPlace};

use super::{Entry, OpenVolume, VolumeEvent, VolumeTable};
use crate::context::Services;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Kind {
    Snapshot,
    Rollback,
}

pub(super) struct Job {
    kind: Kind,
    pause: Arc<Pause>,
}

impl Drop for Job {
    fn drop(&mut self) {
        self.pause.abandon();
    }
}

pub enum SnapshotEvent {
    /// The job is ready for the cores to pause the volume.
    Prepared,
    Ended(RequestId, Result<Reply, RequestError>),
}

impl OpenVolume {
    pub(super) fn is_rolling_back(&self) -> bool {
        self.job.as_ref().is_some_and(|job| job.kind == Kind::Rollback)
    }
}

enum Work {
    Snapshot(SnapshotPlace),
    Rollback(RollbackSource),
}

impl VolumeTable {
    /// Unless it fails, it ends in [`SnapshotEvent::Ended`].
    pub fn snapshot(
        &mut self,
        volume: &str,
        place: SnapshotPlace,
        request: RequestId,
        services: &Services,
    ) -> Result<(), String> {
        if self.served(volume).is_none() {
            return Err("it is not being served".into());
        }
        self.start_job(Work::Snapshot(place), volume, request, services)
    }

    /// Likewise.
    pub fn roll_back(
        &mut self,
        volume: &str,
        source: RollbackSource,
        request: RequestId,
        services: &Services,
    ) -> Result<(), String> {
        if self.served(volume).is_some() {
            return Err("it is being served".into());
        }
        self.start_job(Work::Rollback(source), volume, request, services)
    }

    fn start_job(
        &mut self,
        work: Work,
        name: &str,
        request: RequestId,
        services: &Services,
    ) -> Result<(), String> {
        let entry = self.entries.get_mut(name).ok_or("it is not open")?;
        let serial = entry.serial;
        let open = entry.open_mut().filter(|open| open.cores_pending == 0).ok_or("it is not open")?;
        if open.job.is_some() || open.growth.is_running {
            return Err("a snapshot, a rollback or a growth of it is under way; ask again".into());
        }
        let (volume, size, name) = (open.volume.clone(), open.size, name.to_owned());
        let pause = Arc::new(Pause::new(size, services.cores.count()));
        let (own, background, cores) =
            (pause.clone(), self.background.clone(), services.settings.cores.clone());
        let kind = if matches!(work, Work::Snapshot(_)) { Kind::Snapshot } else { Kind::Rollback };
        let work = move || {
            rocewell_volume::avoid_polling_cpus(&cores);
            let announce =
                || background.tell(VolumeEvent::Snapshot(name.clone(), serial, SnapshotEvent::Prepared));
            let outcome = match work {
                Work::Snapshot(place) => {
                    volume.snapshot(&place, &own, announce).map(|pause| Reply::Snapshot { size, pause })
                }
                Work::Rollback(source) => volume.roll_back(&source, &own, announce).map(|()| Reply::Done),
            };
            let outcome = outcome.map_err(|error| match error {
                SnapshotError::Rbd(RbdError::NotBegun(_)) => RequestError::NotBegun(error.to_string()),
                _ => RequestError::Volume(error.to_string()),
            });
            VolumeEvent::Snapshot(name, serial, SnapshotEvent::Ended(request, outcome))
        };
        self.background.run(work).map_err(|error| format!("cannot start a thread: {error}"))?;
        open.job = Some(Job { kind, pause });
        Ok(())
    }

    /// Returns the reply, once there is one. A job whose volume has left gets no pause, and fails.
    pub fn handle_snapshot_event(
        &mut self,
        (name, serial): (&str, u64),
        event: SnapshotEvent,
        services: &mut Services,
    ) -> Option<(RequestId, Result<Reply, RequestError>)> {
        let open =
            self.entries.get_mut(name).filter(|entry| entry.serial == serial).and_then(Entry::open_mut);
        match event {
            SnapshotEvent::Prepared => {
                let open = open?;
                let (id, pause) = (open.id, open.job.as_ref()?.pause.clone());
                services.cores.send_to_all(move |core| core.resources().volumes.pause(id, pause.clone()));
                None
            }
            SnapshotEvent::Ended(request, outcome) => {
                open.into_iter().for_each(|open| open.job = None);
                Some((request, outcome))
            }
        }
    }

    /// Nobody would keep them: the control that asked has gone. A rollback goes on, as the next would ask for it.
    pub fn abandon_snapshots(&self) {
        let jobs = self.entries.values().filter_map(|entry| entry.open()?.job.as_ref());
        jobs.filter(|job| job.kind == Kind::Snapshot).for_each(|job| job.pause.abandon());
    }
}
