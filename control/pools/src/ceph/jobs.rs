//! Keeps gateways from each other's work, and ends the jobs of one that has died.
//!
//! A job undoes nothing. Whatever it has made, and no record needs, is found by the cleaner once the job has ended.

use std::collections::BTreeMap;
use std::thread;
use std::time::{Duration, Instant};

use uuid::Uuid;

use super::catalog::OBJECT;
use super::records::{Edit, JOB, Job, Records, put, remove};
use super::{Shared, locked};
use crate::PoolError;

const HEARTBEAT: &str = "heartbeat/";
/// Between a job's heartbeats, and between the others' checks of them.
const PERIOD: Duration = Duration::from_millis(500);
/// Only checks that Ceph has answered count, so a stalled cluster ends no job, and no clocks are compared.
const SILENT_CHECKS_MAX: u32 = 16;
/// For a job that is in the way. It is long enough to see a dead gateway's out.
pub const PATIENCE: Duration = Duration::from_secs(30);
const POLL: Duration = Duration::from_millis(50);

/// What a job needs, and the edits that are made as it begins.
pub struct Plan<T> {
    pub job: Job,
    pub edits: Vec<Edit>,
    pub facts: T,
}

/// A job of this gateway's. Dropping it ends the job, and has its images cleaned.
pub struct Claim<'a> {
    shared: &'a Shared,
    id: Uuid,
    images: Vec<Uuid>,
    is_committed: bool,
}

impl Shared {
    /// Begins the job that `plan` gives, once none is in its way. `overcommit` waives its admission.
    pub fn claim<T>(
        &self,
        patience: Duration,
        overcommit: bool,
        plan: impl Fn(&Records) -> Result<Plan<T>, PoolError>,
    ) -> Result<(Claim<'_>, T), PoolError> {
        let (began, id) = (Instant::now(), Uuid::new_v4());
        let mut claim = Claim { shared: self, id, images: Vec::new(), is_committed: false };
        locked(&self.running).insert(id);
        loop {
            let planned = self.catalog.change(|records| {
                let Plan { job, mut edits, facts } = plan(records)?;
                if records.jobs.values().any(|other| other.conflicts_with(&job)) {
                    return Ok((Vec::new(), None));
                }
                if job.reserved > 0 {
                    self.admit(records, job.reserved, overcommit)?;
                }
                let job = Job { worker: self.catalog.address.clone(), ..job };
                edits.push(put(JOB, id, &job));
                Ok((edits, Some((job.changes, facts))))
            });
            if let Some((images, facts)) = planned? {
                claim.images = images;
                return Ok((claim, facts));
            }
            if began.elapsed() >= patience {
                return Err(PoolError::InUse(
                    "other work on that volume or name is under way; ask again".into(),
                ));
            }
            thread::sleep(POLL);
        }
    }

    /// The jobs' thread.
    pub fn keep_jobs(&self) {
        let (mut silences, mut beats) = (BTreeMap::new(), 0);
        while self.pause(PERIOD) {
            beats += 1;
            if let Err(error) = self.check_jobs(beats, &mut silences) {
                log::debug!("pool {}: cannot look after its jobs: {error}", self.name);
            }
        }
    }

    /// `silences` has, for each of the others' jobs, its last heartbeat and the checks that have seen that.
    fn check_jobs(&self, beats: u64, silences: &mut BTreeMap<Uuid, (String, u32)>) -> Result<(), PoolError> {
        let (reader, jobs) = (&self.catalog.reader, self.catalog.look(|records| records.jobs.clone()));
        let (own, others): (BTreeMap<_, _>, _) =
            jobs.into_iter().partition(|(_, job)| job.worker == self.catalog.address);
        for (id, job) in own {
            if locked(&self.running).contains(&id) {
                // On this condition, so that no heartbeat outlasts its job.
                let (key, value) = put(JOB, id, &job);
                let guard = value.as_deref().map(|value| (key.as_str(), value));
                reader.client.write_omap(OBJECT, guard, &[put(HEARTBEAT, id, &beats)])?;
            } else {
                self.end_job(id)?;
            }
        }
        silences.retain(|id, _| others.contains_key(id));
        if others.is_empty() {
            return Ok(());
        }
        let mut heartbeats = BTreeMap::from_iter(reader.read(HEARTBEAT, "")?);
        for (id, job) in others {
            let heartbeat = heartbeats.remove(&format!("{HEARTBEAT}{id}")).unwrap_or_default();
            let (last, checks) = silences.entry(id).or_default();
            *checks = if *last == heartbeat { *checks + 1 } else { 0 };
            *last = heartbeat;
            if *checks >= SILENT_CHECKS_MAX
                && let Err(error) = self.end_silent_job(id, &job)
            {
                log::warn!(
                    "pool {}: cannot end the work of the client at {}: {error}",
                    self.name,
                    job.worker
                );
                *checks = 0;
            }
        }
        Ok(())
    }

    /// Its gateway may only be frozen, so nothing is cleaned before the OSDs refuse that.
    fn end_silent_job(&self, id: Uuid, job: &Job) -> Result<(), PoolError> {
        self.catalog.refresh()?;
        if self.catalog.look(|records| records.jobs.contains_key(&id)) {
            self.catalog.writer.blocklist(&job.worker)?;
            self.catalog.writer.learn_latest_map()?;
            self.end_job(id)?;
            log::info!(
                "pool {}: ended the unfinished work of the silent client at {}",
                self.name,
                job.worker
            );
        }
        Ok(())
    }

    fn end_job(&self, id: Uuid) -> Result<(), PoolError> {
        let images = self.catalog.change(|records| {
            Ok(records.jobs.get(&id).map(|job| (ending(id).into(), job.changes.clone())).unwrap_or_default())
        })?;
        self.clean_soon(images);
        Ok(())
    }
}

impl Claim<'_> {
    /// A step that the job goes on after.
    pub fn record(&self, decide: impl Fn(&Records) -> Result<Vec<Edit>, PoolError>) -> Result<(), PoolError> {
        self.shared.catalog.change(|records| {
            if !records.jobs.contains_key(&self.id) {
                return Err(PoolError::InUse(
                    "another gateway took this one for dead, and ended the work".into(),
                ));
            }
            Ok((decide(records)?, ()))
        })
    }

    /// Makes the edits and ends the job, at one instant.
    pub fn commit(
        mut self,
        decide: impl Fn(&Records) -> Result<Vec<Edit>, PoolError>,
    ) -> Result<(), PoolError> {
        self.record(|records| Ok([decide(records)?, ending(self.id).into()].concat()))?;
        self.is_committed = true;
        Ok(())
    }

    /// Ends a job of the cleaner's. After a failure the next try is left to its round, and is not made at once.
    pub fn settle(self, outcome: Result<Vec<Edit>, PoolError>) -> Result<(), PoolError> {
        let committed = self.commit(|_| Ok(outcome.as_ref().cloned().unwrap_or_default()));
        outcome.and(committed)
    }
}

impl Drop for Claim<'_> {
    fn drop(&mut self) {
        if !self.is_committed && !self.images.is_empty() {
            // If this fails, the jobs' thread tries again.
            _ = self.shared.end_job(self.id);
        }
        locked(&self.shared.running).remove(&self.id);
    }
}

fn ending(id: Uuid) -> [Edit; 2] {
    [remove(JOB, id), remove(HEARTBEAT, id)]
}
