//! What each pool was last found to hold. Snapshots are known from here alone.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Instant;

use rocewell_boundary::Diagnosis;
use rocewell_config::{Name, Pool, Volume};
use rocewell_pools::{
    CephPool, Contents, Directory, Ledger, PoolError, SnapshotRecord, Store, StoredSnapshot, StoredVolume,
    Survey, Usage,
};
use serde::{Deserialize, Serialize};

pub const SNAPSHOTS_MAX: usize = 65_536;
/// An overcommitted pool is a problem from so many percent full.
const WARNING_PERCENT: u128 = 80;

/// What keeps snapshots.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum StoreId {
    Pool(Name),
    /// The directory beside a file volume that is in no pool.
    Beside(PathBuf),
}

impl StoreId {
    pub fn beside(file: &Path) -> Self {
        Self::Beside(file.with_added_extension("snapshots"))
    }

    /// Where a volume's snapshots would go.
    pub fn of(volume: &Volume) -> Option<Self> {
        volume.placed_in.clone().map(Self::Pool).or_else(|| volume.path.as_deref().map(Self::beside))
    }

    pub fn pool(&self) -> Option<&Name> {
        if let Self::Pool(name) = self { Some(name) } else { None }
    }
}

impl std::fmt::Display for StoreId {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Pool(name) => write!(formatter, "pool {name}"),
            Self::Beside(path) => write!(formatter, "directory {path:?}"),
        }
    }
}

/// Which pool each name and place has stood for, so that none is made afresh.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SavedPools {
    pub by_name: BTreeMap<Name, SavedPool>,
    /// Each [`StoreId::Beside`], with its id while it may hold snapshots.
    pub directories: BTreeMap<PathBuf, Option<String>>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SavedPool {
    pub id: String,
    pub location: String,
}

impl SavedPools {
    /// A pool may have been given another name, or have been moved.
    pub fn expected(&self, pool: &Pool) -> Option<&str> {
        let location = pool.location();
        let here = self.by_name.values().find(|saved| saved.location == location);
        here.or(self.by_name.get(&pool.name)).map(|saved| saved.id.as_str())
    }

    pub fn forget(&mut self, pool: &Pool) {
        let location = pool.location();
        self.by_name.retain(|name, saved| *name != pool.name && saved.location != location);
    }
}

/// What to open for a store.
#[derive(Clone, Debug, PartialEq)]
pub enum Location {
    /// With the directory that the path may not lead out of.
    Directory(PathBuf, Option<PathBuf>),
    /// Without the fields that can change while it is open.
    Ceph(Pool),
}

impl Location {
    /// It blocks.
    pub fn open(
        &self,
        expected: Option<&str>,
        must_exist: bool,
        ledger: &Ledger,
    ) -> Result<Arc<dyn Store>, PoolError> {
        Ok(match self {
            Self::Directory(path, root) => {
                Arc::new(Directory::open(path, root.as_deref(), expected, must_exist, ledger)?)
            }
            Self::Ceph(pool) => Arc::new(CephPool::open(pool, expected)?),
        })
    }
}

pub struct Entry {
    /// `None` until it has been surveyed, and while it is offline.
    store: Option<Arc<dyn Store>>,
    pub fault: Option<Diagnosis>,
    /// Its place holds no pool, or another.
    pub is_lost: bool,
    usage: Usage,
    /// As last known. `None` until it has opened once.
    contents: Option<Contents>,
    /// The volumes and the snapshots that have been changed since the survey under way began.
    changed: [BTreeSet<Name>; 2],
    /// When the latest survey, or attempt at one, began.
    pub surveyed_at: Option<Instant>,
    /// Has its task survey it now.
    pub wake: Box<dyn Fn() + Send>,
}

impl Entry {
    pub fn new(wake: impl Fn() + Send + 'static) -> Self {
        Self {
            store: None,
            fault: None,
            is_lost: false,
            usage: Usage::default(),
            contents: None,
            changed: Default::default(),
            surveyed_at: None,
            wake: Box::new(wake),
        }
    }

    /// It is opening again.
    pub fn reset(&mut self) {
        (self.store, self.fault, self.is_lost, self.contents) = (None, None, false, None);
    }

    pub fn forget_contents(&mut self) {
        self.contents = None;
    }

    pub fn is_opening(&self) -> bool {
        self.store.is_none() && self.fault.is_none()
    }

    pub fn is_known(&self) -> bool {
        self.contents.is_some()
    }

    /// `None` unless it is online.
    pub fn usage(&self) -> Option<Usage> {
        self.store.as_ref().map(|_| self.usage)
    }

    pub fn volumes(&self) -> impl Iterator<Item = (&Name, &StoredVolume)> {
        self.contents.iter().flat_map(|contents| &contents.volumes)
    }

    pub fn snapshots(&self) -> impl Iterator<Item = (&Name, &StoredSnapshot)> {
        self.contents.iter().flat_map(|contents| &contents.snapshots)
    }

    /// Of volumes, and of snapshots.
    pub fn counts(&self) -> (usize, usize) {
        self.contents.as_ref().map_or((0, 0), |it| (it.volumes.len(), it.snapshots.len()))
    }

    pub fn is_empty(&self) -> bool {
        self.contents.as_ref().is_some_and(|it| self.counts() == (0, 0) && it.damaged.is_empty())
    }

    /// What it would hold if nothing were shared, and every volume were written in full.
    pub fn provisioned(&self) -> u64 {
        let snapshots = self.snapshots().map(|(_, snapshot)| snapshot.allocated);
        self.volumes().map(|(_, volume)| volume.size).chain(snapshots).fold(0, u64::saturating_add)
    }

    pub fn begin_survey(&mut self) {
        self.changed = Default::default();
    }

    /// Returns whether it now has other volumes, or other sizes, or has come online.
    pub fn end_survey(&mut self, store: Arc<dyn Store>, Survey { usage, contents }: Survey) -> bool {
        let mut has_news = self.store.replace(store).is_none();
        (self.usage, self.fault, self.is_lost) = (usage, None, false);
        if let Some(mut found) = contents {
            let known = self.contents.take().unwrap_or_default();
            keep(&self.changed[0], &known.volumes, &mut found.volumes);
            keep(&self.changed[1], &known.snapshots, &mut found.snapshots);
            let sizes =
                |it: &Contents| Vec::from_iter(it.volumes.iter().map(|(name, it)| (name.clone(), it.size)));
            has_news |= sizes(&known) != sizes(&found);
            self.contents = Some(found);
        }
        has_news
    }

    /// Its task has the store too, and drops it where that may block.
    pub fn fail(&mut self, fault: Diagnosis, is_lost: bool) -> bool {
        (self.store, self.is_lost) = (None, is_lost);
        self.fault.replace(fault.clone()) != Some(fault)
    }

    pub fn diagnoses(&self, overcommit: bool) -> Vec<Diagnosis> {
        if let Some(Diagnosis { cause, cure }) = &self.fault {
            return vec![Diagnosis::new(format_args!("it is offline: {cause}"), cure)];
        }
        let damaged = self.contents.iter().flat_map(|contents| contents.damaged.first());
        let cure = "restore that from a backup, or move it out of the pool";
        let mut diagnoses = Vec::from_iter(damaged.map(|cause| Diagnosis::new(cause, cure)));
        let (Usage { capacity, used, owed, .. }, free) = (self.usage, self.usage.free());
        let percent = u128::from(used) * 100 / u128::from(capacity.max(1));
        if owed > free && (!overcommit || percent >= WARNING_PERCENT) {
            diagnoses.push(Diagnosis::new(
                format_args!(
                    "it is {percent}% full, with {} MiB free, and hosts could write {} MiB more",
                    free >> 20,
                    owed.div_ceil(1 << 20)
                ),
                "add space, or delete snapshots, volumes or other files there, before writes fail",
            ));
        }
        diagnoses
    }
}

fn keep<T: Clone>(changed: &BTreeSet<Name>, known: &BTreeMap<Name, T>, found: &mut BTreeMap<Name, T>) {
    changed.iter().for_each(|name| set(found, name, known.get(name).cloned()));
}

fn set<T>(map: &mut BTreeMap<Name, T>, name: &Name, value: Option<T>) {
    match value {
        Some(value) => map.insert(name.clone(), value),
        None => map.remove(name),
    };
}

#[derive(Default)]
pub struct Pools {
    pub entries: BTreeMap<StoreId, Entry>,
    /// Whether the entries are those of the config and the state.
    pub is_current: bool,
    pub ledger: Arc<Ledger>,
    /// The snapshots that are being taken.
    pub creating: BTreeMap<Name, (StoreId, SnapshotRecord)>,
    /// Why a volume could not be made, grown or rolled back, and when that was tried.
    pub failures: HashMap<Name, (Diagnosis, Instant)>,
    /// Volumes that are kept from hosts while a rollback is decided on.
    pub withheld: HashSet<Name>,
    /// Why each volume's latest rollback did not begin.
    pub abandoned: HashMap<Name, String>,
    /// Names that two stores have been found to have.
    duplicates: BTreeSet<Name>,
    /// Pools that the operator is having made afresh.
    pub accepted: HashSet<Name>,
    /// Of file volumes, as the dataplane tells it.
    pub allocated: HashMap<String, u64>,
}

impl Pools {
    pub fn entry(&self, pool: &Name) -> Option<&Entry> {
        self.entries.get(&StoreId::Pool(pool.clone()))
    }

    pub fn store(&self, id: &StoreId) -> Result<Arc<dyn Store>, PoolError> {
        let entry = self.entries.get(id);
        entry.and_then(|entry| entry.store.clone()).ok_or_else(|| {
            match entry.and_then(|it| it.fault.as_ref()) {
                Some(fault) => PoolError::Offline(format!("{id} is offline: {fault}")),
                None => PoolError::Offline(format!("{id} is still opening; try again")),
            }
        })
    }

    /// Of a pool's volume that has been made.
    pub fn stored(&self, volume: &Volume) -> Option<&StoredVolume> {
        self.held(volume.placed_in.as_ref()?, &volume.name)
    }

    pub fn held(&self, pool: &Name, volume: &Name) -> Option<&StoredVolume> {
        self.entry(pool)?.contents.as_ref()?.volumes.get(volume)
    }

    pub fn snapshots(&self) -> impl Iterator<Item = (&StoreId, &Name, &StoredSnapshot)> {
        self.entries.iter().flat_map(|(id, entry)| entry.snapshots().map(move |(name, it)| (id, name, it)))
    }

    /// More than one has it only if a pool has returned, or has been added, with a name that was used meanwhile.
    pub fn named<'a>(&'a self, name: &Name) -> Vec<(&'a StoreId, &'a StoredSnapshot)> {
        let found =
            |(id, entry): (&'a StoreId, &'a Entry)| Some((id, entry.contents.as_ref()?.snapshots.get(name)?));
        self.entries.iter().filter_map(found).collect()
    }

    pub fn snapshot(&self, name: &Name) -> Result<(&StoreId, &StoredSnapshot), PoolError> {
        match self.named(name)[..] {
            [only] => Ok(only),
            [] if self.creating.contains_key(name) => {
                Err(PoolError::InUse(format!("snapshot \"{name}\" is still being taken")))
            }
            [] if let Some(id) = self.unknown().next() => {
                Err(PoolError::Offline(format!("snapshot \"{name}\" may be in {id}, which is offline")))
            }
            [] => Err(PoolError::Missing("snapshot", name.to_string())),
            [(one, _), (other, _), ..] => Err(PoolError::Mismatch(format!(
                "both {one} and {other} have a snapshot \"{name}\"; delete one, naming its pool"
            ))),
        }
    }

    /// The pools that have not opened since control started, and so may hold anything.
    pub fn unknown(&self) -> impl Iterator<Item = &StoreId> {
        self.entries.iter().filter(|(id, entry)| id.pool().is_some() && !entry.is_known()).map(|(id, _)| id)
    }

    /// Call it when a store has come online.
    pub fn find_duplicates(&mut self, id: &StoreId) {
        let names = self.entries.get(id).into_iter().flat_map(Entry::snapshots).map(|(name, _)| name);
        let found = Vec::from_iter(names.filter(|name| self.named(name).len() > 1).cloned());
        self.duplicates.extend(found);
    }

    /// Why a snapshot's name is ambiguous, if one is.
    pub fn ambiguity(&self) -> Option<PoolError> {
        self.duplicates
            .iter()
            .filter(|name| self.named(name).len() > 1)
            .find_map(|name| self.snapshot(name).err())
    }

    pub fn set_volume(&mut self, pool: &Name, name: &Name, volume: Option<StoredVolume>) {
        if volume.is_none() {
            self.allocated.remove(name.as_str());
        }
        if let Some(Entry { contents: Some(contents), changed, .. }) =
            self.entries.get_mut(&StoreId::Pool(pool.clone()))
        {
            changed[0].insert(name.clone());
            set(&mut contents.volumes, name, volume);
        }
    }

    pub fn set_snapshot(&mut self, id: &StoreId, name: &Name, snapshot: Option<StoredSnapshot>) {
        if let Some(Entry { contents: Some(contents), changed, .. }) = self.entries.get_mut(id) {
            changed[1].insert(name.clone());
            set(&mut contents.snapshots, name, snapshot);
        }
    }
}

pub fn diagnose(error: &PoolError) -> Diagnosis {
    Diagnosis::new(error, error.cure().unwrap_or("put that right; it is tried again every few seconds"))
}
