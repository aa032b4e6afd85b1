//! Each pool has a task, which opens it, surveys it, and makes and grows what the config gives it. So has each
//! directory of snapshots beside a file.

pub mod operations;

use std::collections::BTreeMap;
use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rocewell_boundary::Diagnosis;
use rocewell_config::{Name, Volume};
use rocewell_objects::blocking;
use rocewell_pools::{PoolError, Store};
use tokio::sync::Notify;
use tokio::task::JoinHandle;
use tokio::time::timeout;

use self::operations::off_thread;
use crate::handle::Handle;
use crate::model::Appliance;
use crate::model::pools::{Entry, Location, StoreId, diagnose};
use crate::model::state::UNSAVED_CURE;

const INTERVAL: Duration = Duration::from_secs(1);
/// A process that has just died holds its lock a moment longer.
const LOCK_GRACE: Duration = Duration::from_secs(2);
const LOCK_POLL: Duration = Duration::from_millis(20);
/// Counting the extents of volumes that have been written at random takes a while.
const STALL: Duration = Duration::from_secs(60);

pub struct PoolTasks {
    appliance: Handle,
    running: BTreeMap<StoreId, (Location, JoinHandle<()>)>,
}

impl PoolTasks {
    pub fn new(appliance: Handle) -> Self {
        Self { appliance, running: BTreeMap::new() }
    }

    pub fn follow(&mut self, appliance: &mut Appliance) {
        if std::mem::replace(&mut appliance.pools.is_current, true) {
            return;
        }
        let wanted = appliance.store_locations();
        for (id, (_, task)) in
            self.running.extract_if(.., |id, (location, _)| wanted.get(id) != Some(location))
        {
            appliance.pools.entries.remove(&id);
            task.abort();
        }
        for (id, location) in wanted {
            self.running.entry(id.clone()).or_insert_with(|| {
                let wake = Arc::new(Notify::new());
                let waker = wake.clone();
                appliance.pools.entries.insert(id.clone(), Entry::new(move || waker.notify_one()));
                let task = PoolTask {
                    id,
                    location: location.clone(),
                    appliance: self.appliance.clone(),
                    store: None,
                };
                (location, tokio::spawn(task.run(wake)))
            });
        }
    }
}

struct PoolTask {
    id: StoreId,
    location: Location,
    appliance: Handle,
    store: Option<Arc<dyn Store>>,
}

impl Drop for PoolTask {
    fn drop(&mut self) {
        self.close();
    }
}

impl PoolTask {
    async fn run(mut self, wake: Arc<Notify>) {
        let start = Instant::now();
        loop {
            let began = Instant::now();
            match self.survey().await {
                Err(PoolError::Locked(_)) if start.elapsed() < LOCK_GRACE => {
                    tokio::time::sleep(LOCK_POLL).await;
                    continue;
                }
                Err(error) => {
                    self.fail(diagnose(&error), matches!(error, PoolError::Absent(_) | PoolError::Other(_)))
                        .await;
                    self.close();
                }
                Ok(()) => {}
            }
            self.with_entry(move |entry| entry.surveyed_at = Some(began)).await;
            match &self.id {
                StoreId::Pool(name) if self.store.is_some() => self.provide(name.clone()).await,
                StoreId::Pool(_) => {}
                StoreId::Beside(_) => self.retire_if_unused().await,
            }
            _ = timeout(INTERVAL, wake.notified()).await;
        }
    }

    fn close(&mut self) {
        _ = self.store.take().map(|store| blocking::spawn(move || drop(store)));
    }

    async fn with_entry(&self, edit: impl FnOnce(&mut Entry) + Send + 'static) {
        let id = self.id.clone();
        self.appliance.call(move |appliance| _ = appliance.pools.entries.get_mut(&id).map(edit)).await
    }

    async fn fail(&self, fault: Diagnosis, is_lost: bool) {
        let id = self.id.clone();
        let report = move |appliance: &mut Appliance| {
            let Some(entry) = appliance.pools.entries.get_mut(&id) else { return };
            // No command could remove the snapshots of a directory that has been deleted.
            if is_lost && id.pool().is_none() {
                entry.forget_contents();
            }
            if entry.fail(fault, is_lost) {
                appliance.review_volumes();
            }
        };
        self.appliance.call(report).await
    }

    /// A job that hangs is waited for, so that no more gather behind it.
    async fn watched<T: Send + 'static>(
        &self,
        job: impl FnOnce() -> Result<T, PoolError> + Send + 'static,
    ) -> Result<T, PoolError> {
        let mut job = pin!(off_thread(job));
        if let Ok(outcome) = timeout(STALL, &mut job).await {
            return outcome;
        }
        self.fail(Diagnosis::new("it does not answer", "see to the disk or the cluster beneath it"), false)
            .await;
        job.await
    }

    async fn survey(&mut self) -> Result<(), PoolError> {
        let store = match self.store.clone() {
            Some(store) => store,
            None => self.open().await?,
        };
        self.with_entry(Entry::begin_survey).await;
        let (id, surveyed) = (self.id.clone(), store.clone());
        let survey = self.watched(move || surveyed.survey()).await?;
        let report = move |appliance: &mut Appliance| {
            if appliance.pools.entries.get_mut(&id).is_some_and(|entry| entry.end_survey(store, survey)) {
                appliance.pools.find_duplicates(&id);
                appliance.review_volumes();
            }
        };
        self.appliance.call(report).await;
        Ok(())
    }

    async fn open(&mut self) -> Result<Arc<dyn Store>, PoolError> {
        let (id, location) = (self.id.clone(), self.location.clone());
        let (expected, must_exist, ledger, cores) = self
            .appliance
            .call(move |it| {
                (it.expected_id(&id), it.must_exist(&id), it.pools.ledger.clone(), it.cores.clone())
            })
            .await;
        let open = move || {
            // Ceph's client starts threads.
            rocewell_volume::avoid_polling_cpus(&cores);
            location.open(expected.as_deref(), must_exist, &ledger)
        };
        let store = self.watched(open).await?;
        self.store = Some(store.clone());
        let (id, found) = (self.id.clone(), store.id());
        let save = move |appliance: &mut Appliance| {
            if let Some(twin) = appliance.twin_of(&id, &found) {
                return Err(PoolError::Mismatch(format!(
                    "it is pool {twin} by another path, or a copy of that; a copy without its pool.json is a new pool"
                )));
            }
            appliance
                .save_store_id(&id, found)
                .map_err(|error| PoolError::Offline(format!("{error}; {UNSAVED_CURE}")))
        };
        self.appliance.call(save).await.map(|()| store)
    }

    /// One at a time, in the config's order, so that the same volumes fit each time.
    async fn provide(&self, pool: Name) {
        let claim = move |appliance: &mut Appliance| {
            let due = appliance.due_volumes(&pool).into_iter();
            Vec::from_iter(due.filter(|volume| appliance.changing.insert(volume.name.to_string())))
        };
        let appliance = self.appliance.clone();
        let work = async move {
            for volume in appliance.call(claim).await {
                let outcome = operations::provide(&appliance, volume.clone()).await;
                appliance.call(move |appliance| conclude(appliance, &volume, outcome)).await;
            }
        };
        // It outlives this task, and so releases what it has claimed.
        tokio::spawn(work);
    }

    /// The directory beside a file goes with its last snapshot.
    async fn retire_if_unused(&mut self) {
        let (id, store) = (self.id.clone(), self.store.clone());
        if self.appliance.call(move |appliance| begin_retiring(appliance, &id)).await.is_none() {
            return;
        }
        let dissolved = off_thread(move || store.map_or(Ok(()), |store| store.dissolve())).await;
        dissolved.unwrap_or_else(|error| log::warn!("{} stays: {error}", self.id));
        self.close();
        let id = self.id.clone();
        let forget = move |appliance: &mut Appliance| {
            let (StoreId::Beside(path), mut next) = (&id, appliance.state.clone()) else { return };
            if appliance.pools.creating.values().all(|(home, _)| *home != id) {
                next.pools.directories.remove(path);
                _ = appliance.save_pools(next);
            }
        };
        self.appliance.call(forget).await
    }
}

fn conclude(appliance: &mut Appliance, volume: &Volume, outcome: Result<(), PoolError>) {
    appliance.changing.remove(volume.name.as_str());
    match outcome {
        Ok(()) => appliance.pools.failures.remove(&volume.name),
        Err(error) => {
            appliance.pools.failures.insert(volume.name.clone(), (diagnose(&error), Instant::now()))
        }
    };
    appliance.review_volume(&volume.name);
}

/// Its id is forgotten first, so that a crash does not leave it looking lost.
fn begin_retiring(appliance: &mut Appliance, id: &StoreId) -> Option<()> {
    let (StoreId::Beside(path), entry) = (id, appliance.pools.entries.get(id)?) else { return None };
    let is_wanted = appliance.pools.creating.values().any(|(home, _)| home == id);
    let was_never_made = entry.fault.is_some() && appliance.expected_id(id).is_none();
    if is_wanted || !(was_never_made || entry.usage().is_some() && entry.is_empty()) {
        return None;
    }
    let mut next = appliance.state.clone();
    next.pools.directories.insert(path.clone(), None);
    appliance.save_pools(next).ok()?;
    appliance.pools.entries.get_mut(id).map(Entry::reset)
}
