//! What follows from the pools for the volumes, and from the config for the pools.

use std::collections::{BTreeMap, HashSet};
use std::time::Duration;

use rocewell_boundary::{Diagnosis, VolumeState};
use rocewell_config::{Backend, Labels, Name, Pool, Volume};
use rocewell_pools::{PlainFile, PoolError};

use super::Appliance;
use crate::model::pools::{Entry, Location, SavedPool, StoreId};
use crate::model::state::{State, StateError, Unfinished};
use crate::model::{Owner, Resource, identity, inventory};

const RETRY: Duration = Duration::from_secs(3);

impl Appliance {
    pub fn store_locations(&self) -> BTreeMap<StoreId, Location> {
        let pools = self.config.pools.iter().map(|pool| {
            let location = match pool.directory() {
                Some(path) => {
                    let is_confined = pool.owner(&self.file) == Owner::Api;
                    let root = is_confined.then(|| inventory::confinement(&self.config, &path));
                    Location::Directory(path, root)
                }
                None => Location::Ceph(Pool { overcommit: false, labels: Labels::default(), ..pool.clone() }),
            };
            (StoreId::Pool(pool.name.clone()), location)
        });
        let directories = self.state.pools.directories.keys().map(|path| {
            (StoreId::Beside(path.clone()), Location::Directory(path.clone(), path.parent().map(Into::into)))
        });
        pools.chain(directories).collect()
    }

    pub fn expected_id(&self, id: &StoreId) -> Option<String> {
        match id {
            StoreId::Pool(name) => {
                self.state.pools.expected(Pool::find(&self.config, name.as_str())?).map(Into::into)
            }
            StoreId::Beside(path) => self.state.pools.directories.get(path)?.clone(),
        }
    }

    /// A config that gives a volume its identity, and no way to be made, is of a pool that has data already. That
    /// tells as much as the state would, if that has been lost.
    pub fn must_exist(&self, id: &StoreId) -> bool {
        let has_data = |it: &Volume| {
            it.uuid.is_some() && it.size.is_none() && it.from_snapshot.is_none() && it.from_volume.is_none()
        };
        id.pool().is_some_and(|pool| {
            !self.pools.accepted.contains(pool)
                && self.config.volumes.iter().any(|it| it.placed_in.as_ref() == Some(pool) && has_data(it))
        })
    }

    /// Before anything is made in it.
    pub fn save_store_id(&mut self, store: &StoreId, id: String) -> Result<(), StateError> {
        let mut next = self.state.clone();
        match store {
            StoreId::Pool(name) => {
                let Some(pool) = Pool::find(&self.config, name.as_str()) else { return Ok(()) };
                next.pools.forget(pool);
                next.pools.by_name.insert(name.clone(), SavedPool { id, location: pool.location() });
            }
            StoreId::Beside(path) => _ = next.pools.directories.get_mut(path).map(|saved| *saved = Some(id)),
        }
        self.save_pools(next)
    }

    /// For a state that differs only in its pools, or in what is unfinished.
    pub fn save_pools(&mut self, next: State) -> Result<(), StateError> {
        self.pools.is_current &= next.pools.directories.keys().eq(self.state.pools.directories.keys());
        self.state.commit(next, &self.config.state_dir)
    }

    /// After a change in what a pool holds, or in what is withheld.
    pub fn review_volumes(&mut self) {
        self.unreviewed = true;
    }

    pub fn overcommits(&self, volume: &Volume) -> bool {
        let pool = volume.placed_in.as_ref().and_then(|name| Pool::find(&self.config, name.as_str()));
        pool.map_or(volume.overcommit, |pool| pool.overcommit)
    }

    /// Whether hosts may have seen its data, which is then never made afresh.
    pub fn is_established(&self, volume: &Volume) -> bool {
        self.state.volumes.get(&volume.name).is_some_and(|saved| saved.backend.is_persistent())
            || identity::had_file(volume, &self.state)
    }

    /// The dataplane is not told of a pool's volume before it has been made.
    pub(super) fn is_made(&self, volume: &Volume) -> bool {
        let is_doomed = || self.state.unfinished.iter().any(|task| task.deletes_data_of(&volume.name));
        volume.placed_in.is_none()
            || self.is_established(volume)
            || self.pools.stored(volume).is_some() && !is_doomed()
    }

    /// The pool's volumes that are still to be made or grown, and that no request is seeing to.
    pub fn due_volumes(&self, pool: &Name) -> Vec<Volume> {
        let is_due = |volume: &&Volume| {
            let is_wanting = match self.pools.stored(volume) {
                None => !self.is_established(volume),
                Some(stored) => {
                    volume.size.is_some_and(|size| size.0 > stored.size)
                        && self.is_serving(volume)
                        && !self.offline.contains_key(&volume.name)
                }
            };
            is_wanting
                && self.pools.failures.get(&volume.name).is_none_or(|(_, time)| time.elapsed() > RETRY)
                && self.state.unfinished.iter().all(|task| *task.volume() != volume.name)
        };
        let own = self.config.volumes.iter().filter(|volume| volume.placed_in.as_ref() == Some(pool));
        let due = Vec::from_iter(own.filter(is_due).cloned());
        if due.iter().all(|volume| volume.path.is_none()) || self.is_ledger_whole() {
            due
        } else {
            Vec::new()
        }
    }

    /// Until then, space that is owed to another pool or to a plain file looks free.
    pub fn is_ledger_whole(&self) -> bool {
        let is_opening =
            |pool: &Pool| pool.path.is_some() && self.pools.entry(&pool.name).is_none_or(Entry::is_opening);
        let mut files = self.config.volumes.iter().filter(|it| it.path.is_some() && it.placed_in.is_none());
        !self.config.pools.iter().any(is_opening) && files.all(|it| self.is_decided(it))
    }

    /// Another pool of the config that has this id: one directory by two paths, or a copy.
    pub fn twin_of(&self, store: &StoreId, id: &str) -> Option<&Name> {
        let mut others = self.config.pools.iter().filter(|pool| Some(&pool.name) != store.pool());
        others.find(|pool| self.state.pools.expected(pool) == Some(id)).map(|pool| &pool.name)
    }

    /// The snapshot that a volume is being rolled back to.
    pub fn rollback_of(&self, name: &Name) -> Option<&Name> {
        self.state.unfinished.iter().find_map(|task| match task {
            Unfinished::Rollback { volume, snapshot, .. } if volume == name => Some(snapshot),
            _ => None,
        })
    }

    pub fn is_withheld(&self, name: &Name) -> bool {
        self.pools.withheld.contains(name) || self.rollback_of(name).is_some()
    }

    /// Why its pool, or a rollback, keeps a volume from being served.
    pub(super) fn pool_objection(&self, volume: &Volume) -> Option<Diagnosis> {
        let failure = || self.pools.failures.get(&volume.name).map(|(diagnosis, _)| diagnosis);
        if self.is_withheld(&volume.name) {
            return Some(match failure() {
                Some(Diagnosis { cause, cure }) => {
                    Diagnosis::new(format_args!("its rollback is held up: {cause}"), cure)
                }
                None => Diagnosis::new("it is being rolled back", "wait"),
            });
        }
        let (pool, state) = (volume.placed_in.as_ref()?, self.volume_state(volume));
        let entry = self.pools.entry(pool)?;
        match (self.pools.stored(volume), state) {
            (Some(stored), _) if stored.block_size != volume.block_size.0 => Some(Diagnosis::new(
                format_args!("its pool holds it with blocks of {} bytes", stored.block_size),
                "give it that block_size",
            )),
            (_, VolumeState::Open { .. }) => None,
            (_, VolumeState::Opening) if self.is_made(volume) => None,
            _ if let Some(Diagnosis { cause, cure }) = &entry.fault => {
                Some(Diagnosis::new(format_args!("pool {pool} is offline: {cause}"), cure))
            }
            (None, _) if self.is_established(volume) && entry.is_known() => Some(Diagnosis::new(
                format_args!(
                    "pool {pool} does not hold it, and a volume that has had data is never made afresh"
                ),
                "put its data or its name back; or to start afresh, delete the volume, or give it another name and no uuid",
            )),
            (None, _) => failure().cloned(),
            (Some(_), _) => None,
        }
    }

    /// Why a pool's volume that is served lacks its size.
    pub fn growth_failure(&self, volume: &Volume) -> Option<Diagnosis> {
        let (Diagnosis { cause, cure }, _) = self.pools.failures.get(&volume.name)?;
        (volume.size?.0 > self.pools.stored(volume)?.size)
            .then(|| Diagnosis::new(format_args!("it cannot grow: {cause}"), cure))
    }

    /// After a reload, whose answer must not go by what failed under the old file.
    pub fn retry_failures(&mut self) {
        for name in Vec::from_iter(self.pools.failures.keys().filter(|name| !self.is_withheld(name)).cloned())
        {
            self.pools.failures.remove(&name);
            self.review_volume(&name);
        }
        self.pools.entries.values().for_each(|entry| (entry.wake)());
    }

    /// A line for each volume that its pool has no room to make or to grow.
    pub fn shortfalls(&self) -> Vec<String> {
        let failures = self.pools.failures.iter().filter(|(_, (it, _))| it.cure == PoolError::NO_SPACE_CURE);
        let is_short =
            |volume: &Volume| self.pools.stored(volume).is_none() || self.growth_failure(volume).is_some();
        let short =
            failures.filter(|(name, _)| Volume::find(&self.config, name.as_str()).is_some_and(is_short));
        short
            .map(|(name, (diagnosis, _))| format!("volume {name} does not fit its pool: {diagnosis}"))
            .collect()
    }

    /// Whether a pool's volume has the size that it is given, or is known not to get it.
    pub fn has_grown(&self, volume: &Volume) -> bool {
        let is_short = |size| volume.size.is_some_and(|wanted| wanted.0 > size);
        volume.placed_in.is_none()
            || self.offline.contains_key(&volume.name)
            || self.growth_failure(volume).is_some()
            || !matches!(self.volume_state(volume), VolumeState::Open { size, .. } if is_short(*size))
    }

    /// The volume, if a snapshot can be asked of it.
    pub fn source(&self, name: &Name) -> Result<&Volume, PoolError> {
        let volume = Volume::find(&self.config, name.as_str())
            .ok_or_else(|| PoolError::Missing("volume", name.to_string()))?;
        if StoreId::of(volume).is_none() {
            let cure = match volume.image {
                Some(_) => "use `rbd snap create` on it, or keep the volume in a Ceph pool of Rocewell's",
                None => "keep the data in a pool on XFS, btrfs or Ceph",
            };
            let cause = format!(
                "volume \"{name}\" is a {} volume outside any pool, which has no snapshots",
                volume.backend
            );
            return Err(PoolError::Unsupported { cause, cure });
        }
        match self.offline.get(name) {
            Some(diagnosis) => Err(PoolError::Offline(format!("volume \"{name}\" is offline: {diagnosis}"))),
            None if !self.is_serving(volume) => {
                Err(PoolError::Offline(format!("volume \"{name}\" is still opening")))
            }
            None => Ok(volume),
        }
    }

    /// The export through which some host reaches the volume.
    pub fn export_in_use(&self, volume: &Name) -> Option<&Name> {
        let mut exports =
            self.config.exports.iter().filter(|it| it.volumes.iter().any(|each| each.name == *volume));
        let export = exports.find(|export| {
            let nqn = export.nqn();
            self.connections.views().any(|view| view.subsystem.as_deref() == Some(nqn.as_str()))
        });
        export.map(|export| &export.name)
    }

    /// In bytes, whether or not it shares them.
    pub fn allocated(&self, volume: &Volume) -> Option<u64> {
        let VolumeState::Open { size, .. } = self.volume_state(volume) else { return None };
        match volume.backend {
            Backend::Ram => Some(*size),
            Backend::Null => Some(0),
            Backend::File if let Some(bytes) = self.pools.allocated.get(volume.name.as_str()) => Some(*bytes),
            _ => self.pools.stored(volume)?.allocated,
        }
        .map(|bytes| bytes.min(*size))
    }

    pub(super) fn forget_departed_volumes(&mut self) {
        let Self { config, pools, .. } = self;
        pools.abandoned.retain(|name, _| Volume::find(config, name.as_str()).is_some());
        pools.failures.retain(|name, _| Volume::find(config, name.as_str()).is_some());
        if pools.allocated.len() > 2 * config.volumes.len() {
            let declared: HashSet<_> = config.volumes.iter().map(|volume| volume.name.as_str()).collect();
            pools.allocated.retain(|name, _| declared.contains(name.as_str()));
        }
    }

    /// Pools must leave room for the plain files that share their filesystems.
    pub(super) fn tell_ledger(&self) {
        let plain = |volume: &Volume| {
            let path = volume.path.as_ref().filter(|_| volume.placed_in.is_none() && !volume.read_only)?;
            let VolumeState::Open { size, origin, .. } = self.volume_state(volume) else { return None };
            Some(PlainFile { filesystem: origin.filesystem?, path: path.clone(), size: *size })
        };
        self.pools.ledger.set_plain_files(self.config.volumes.iter().filter_map(plain).collect());
    }
}
