//! The rules for pools, and for their volumes.

use super::Rules;
use crate::{Backend, IMAGE_PREFIX, Key, Pool, PoolBackend, Volume};

const POOLS_MAX: usize = 64;

impl Rules<'_> {
    pub(super) fn pools(&mut self) {
        let (array, pools) = (Key::new("pool"), &self.config.pools);
        self.at_most("pool", pools.len(), POOLS_MAX);
        for (index, pool) in pools.iter().enumerate().take(POOLS_MAX) {
            let key = array.index(index);
            self.pool(&key, pool);
            if let Some(other) = pools[..index].iter().find(|other| other.location() == pool.location()) {
                let field = if pool.backend == PoolBackend::Rbd { "ceph_pool" } else { "path" };
                self.refuse(key.field(field), format_args!("pool \"{}\" is there already", other.name));
            }
        }
        self.unique(&array, pools, "name", |pool| Some(pool.name.clone()));
    }

    fn pool(&mut self, key: &Key, pool: &Pool) {
        let is_rbd = pool.backend == PoolBackend::Rbd;
        if is_rbd {
            self.require(pool.ceph_pool.is_some(), key.field("ceph_pool"), "an rbd pool needs its ceph_pool");
            self.require(pool.path.is_none(), key.field("path"), "an rbd pool has no path");
            return self.ceph_config(key, pool.ceph_config());
        }
        for (field, is_set) in [
            ("ceph_pool", pool.ceph_pool.is_some()),
            ("ceph_config", pool.ceph_config.is_some()),
            ("ceph_user", pool.ceph_user.is_some()),
        ] {
            self.require(!is_set, key.field(field), format_args!("{field} needs backend = \"rbd\""));
        }
        let has_path = pool.path.as_ref().is_some_and(|path| !path.as_os_str().is_empty());
        self.require(has_path, key.field("path"), "a pool needs the path of a directory");
    }

    pub(super) fn pool_volume(&mut self, key: &Key, volume: &Volume) {
        let sources = [("from_snapshot", &volume.from_snapshot), ("from_volume", &volume.from_volume)];
        if volume.backend != Backend::Pool {
            for (field, source) in sources {
                let cause = format_args!("{field} is for a pool's volume; leave the backend out");
                self.require(source.is_none(), key.field(field), cause);
            }
            return self.outside_pools(key, volume);
        }
        let Some(name) = &volume.pool else {
            let cure = match (&volume.path, self.config.pools.first()) {
                (Some(_), _) => "; one with a path has backend = \"file\"".to_owned(),
                (None, Some(pool)) => format!(", such as pool = \"{}\"", pool.name),
                (None, None) => String::new(),
            };
            return self.refuse(
                key.field("backend"),
                format_args!("a volume needs a backend, or else a pool{cure}"),
            );
        };
        for (field, is_set, backend) in
            [("path", volume.path.is_some(), "file"), ("image", volume.image.is_some(), "rbd")]
        {
            let cause = format_args!(
                "a pool's volume has no {field}; for one of your own, set backend = \"{backend}\""
            );
            self.require(!is_set, key.field(field), cause);
        }
        match self.config.pool_of(volume) {
            None => self.refuse(key.field("pool"), format_args!("there is no pool named \"{name}\"")),
            Some(pool) if pool.backend == PoolBackend::Rbd && volume.write_cache => {
                self.refuse(key.field("write_cache"), "a Ceph pool's volume has no write cache");
            }
            Some(_) => {}
        }
        self.require(!volume.overcommit, key.field("overcommit"), "set overcommit on the volume's pool");
        let has_both = sources.iter().all(|(_, source)| source.is_some());
        self.require(!has_both, key.field("from_volume"), "set from_snapshot or from_volume, and not both");
        let is_own = volume.from_volume.as_ref() == Some(&volume.name);
        self.require(!is_own, key.field("from_volume"), "a volume cannot be made from itself");
    }

    /// What a pool has made is reached through the pool alone: a snapshot must not be written to.
    fn outside_pools(&mut self, key: &Key, volume: &Volume) {
        if let Some(path) = &volume.path {
            let holds_it =
                |pool: &&Pool| pool.directory().is_some_and(|directory| path.starts_with(directory));
            if let Some(pool) = self.config.pools.iter().find(holds_it) {
                self.refuse(key.field("path"), format_args!("that belongs to pool \"{}\"", pool.name));
            }
        }
        let is_pools = volume.image.as_ref().is_some_and(|image| image.as_str().starts_with(IMAGE_PREFIX));
        self.require(
            !is_pools,
            key.field("image"),
            "that image is a pool's volume; declare the pool, and name that",
        );
    }
}
