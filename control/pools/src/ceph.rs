//! A pool in a Ceph pool, which several gateways may use at once. `docs/internals/rbd.md` has its format.

mod catalog;
mod cleaner;
mod jobs;
mod records;
mod snapshots;
mod usage;
mod volumes;

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use rocewell_config::{Labels, Name, Pool};
use rocewell_volume::{RadosClient, RbdError};
use uuid::Uuid;

use self::catalog::{Catalog, Reader};
use self::usage::Report;
use crate::{
    NewVolume, PoolError, SnapshotRecord, Store, StoredSnapshot, StoredVolume, Survey, Take, Target, Usage,
    locked,
};

const READ_TIMEOUT_SECONDS: u32 = 10;
/// Ceph's own figures change no more often.
const REPORT_PERIOD: Duration = Duration::from_secs(3);

pub struct CephPool(Arc<Shared>);

/// Between the store's callers, the thread that looks after jobs, and the cleaner.
struct Shared {
    name: Name,
    catalog: Catalog,
    report: Mutex<(Report, Instant)>,
    /// The jobs that a thread of ours is doing.
    running: Mutex<BTreeSet<Uuid>>,
    to_clean: Mutex<BTreeSet<Uuid>>,
    is_closed: Mutex<bool>,
    closing: Condvar,
}

impl CephPool {
    /// `expected` is the [`Store::id`] that it had before. Without one, it is marked as ours if it is not yet.
    pub fn open(pool: &Pool, expected: Option<&str>) -> Result<Self, PoolError> {
        let (client, place) = (connect(pool, READ_TIMEOUT_SECONDS)?, place_of(pool));
        let reader = match Reader::find(&client, &place)? {
            None if expected.is_none() => Reader::mark(&client, &place)?,
            found => found,
        };
        let reader = reader.ok_or_else(|| PoolError::Absent(place.clone()))?;
        if expected.is_some_and(|id| id != reader.id) {
            return Err(PoolError::Other(place));
        }
        let store = Self(Arc::new(Shared {
            name: pool.name.clone(),
            report: Mutex::new((Report::fetch(&client)?, Instant::now())),
            catalog: Catalog::open(reader, connect(pool, RadosClient::NO_TIMEOUT)?)?,
            running: Mutex::default(),
            to_clean: Mutex::default(),
            is_closed: Mutex::default(),
            closing: Condvar::new(),
        }));
        store.spawn("ceph-jobs", Shared::keep_jobs)?;
        store.spawn("ceph-cleaner", Shared::keep_clean)?;
        Ok(store)
    }

    /// It changes nothing, and every wait is bounded.
    pub fn examine(pool: &Pool) -> Result<Usage, PoolError> {
        let client = connect(pool, READ_TIMEOUT_SECONDS)?;
        let records = Reader::find(&client, &place_of(pool))?.map(|reader| reader.records()).transpose()?;
        Ok(Report::fetch(&client)?.usage(&records.unwrap_or_default()))
    }

    fn spawn(&self, name: &str, run: fn(&Shared)) -> Result<(), RbdError> {
        let shared = self.0.clone();
        thread::Builder::new()
            .name(name.into())
            .spawn(move || run(&shared))
            .map(drop)
            .map_err(RbdError::Thread)
    }
}

/// Its threads end by themselves, as one may be waiting for Ceph.
impl Drop for CephPool {
    fn drop(&mut self) {
        *locked(&self.0.is_closed) = true;
        self.0.closing.notify_all();
    }
}

impl Shared {
    /// Returns whether the store is still open.
    fn pause(&self, time: Duration) -> bool {
        let waited = self.closing.wait_timeout_while(locked(&self.is_closed), time, |is_closed| !*is_closed);
        !*waited.unwrap_or_else(PoisonError::into_inner).0
    }
}

impl Store for CephPool {
    fn id(&self) -> String {
        self.0.catalog.reader.id.clone()
    }

    fn survey(&self) -> Result<Survey, PoolError> {
        let Shared { catalog, report, .. } = &*self.0;
        catalog.refresh()?;
        if locked(report).1.elapsed() >= REPORT_PERIOD {
            let fetched = Report::fetch(&catalog.reader.client)?;
            *locked(report) = (fetched, Instant::now());
        }
        Ok(Survey { usage: catalog.look(|records| self.0.usage(records)), contents: catalog.take_news() })
    }

    fn create_volume(&self, volume: NewVolume<'_>, overcommit: bool) -> Result<StoredVolume, PoolError> {
        self.0.create_volume(volume, overcommit)
    }

    fn grow_volume(&self, name: &Name, size: u64, overcommit: bool) -> Result<StoredVolume, PoolError> {
        self.0.grow_volume(name, size, overcommit)
    }

    fn check_deletion(&self, volume: &Name) -> Result<(), PoolError> {
        self.0.check_deletion(volume)
    }

    fn delete_volume(&self, name: &Name) -> Result<(), PoolError> {
        self.0.delete_volume(name)
    }

    fn create_snapshot(
        &self,
        name: &Name,
        record: SnapshotRecord,
        _file: Option<&Path>,
        take: Take<'_>,
        overcommit: bool,
    ) -> Result<StoredSnapshot, PoolError> {
        self.0.create_snapshot(name, record, take, overcommit)
    }

    fn label_snapshot(&self, name: &Name, labels: Labels) -> Result<(), PoolError> {
        self.0.label_snapshot(name, labels)
    }

    fn delete_snapshot(&self, name: &Name) -> Result<(), PoolError> {
        self.0.delete_snapshot(name)
    }

    fn open_snapshot(&self, name: &Name) -> Result<Target, PoolError> {
        self.0.catalog.refresh()?;
        self.0.catalog.look(|records| Ok(Target::Image(records.snapshot(name)?.data.snapshot.clone())))
    }

    fn check_rollback(&self, volume: &Name) -> Result<(), PoolError> {
        self.0.check_rollback(volume)
    }

    /// The mark stays, as another gateway may be using the pool.
    fn dissolve(&self) -> Result<(), PoolError> {
        self.0.clean_all()
    }
}

fn connect(pool: &Pool, timeout_seconds: u32) -> Result<Arc<RadosClient>, RbdError> {
    let name = pool.ceph_pool.as_ref().map_or("", |name| name.as_str());
    RadosClient::connect(pool.ceph_config(), pool.ceph_user(), name, timeout_seconds)
}

fn place_of(pool: &Pool) -> String {
    format!("the Ceph pool {}", pool.location())
}
