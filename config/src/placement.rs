//! Where a pool keeps a volume's data.

use std::path::PathBuf;

use crate::{Backend, CephName, Config, POOL_DIRECTORY, Pool, Volume};

/// In a pool's directory, each volume has a directory here, with its blocks in [`DATA_FILE`].
pub const VOLUMES_DIRECTORY: &str = "volumes";
pub const DATA_FILE: &str = "data";
/// A Ceph pool's volume is the image that has its name after this.
pub const IMAGE_PREFIX: &str = "rocewell.volume.";

impl Pool {
    /// Makes one of its volumes the `file` or `rbd` volume that is served.
    pub fn place(&self, volume: &mut Volume) {
        volume.placed_in = Some(self.name.clone());
        volume.pool.clone_from(&self.ceph_pool);
        match &self.path {
            Some(pool) => {
                let inner = [POOL_DIRECTORY, VOLUMES_DIRECTORY, volume.name.as_str(), DATA_FILE];
                let length: usize = inner.iter().map(|step| step.len() + 1).sum();
                let mut path = PathBuf::with_capacity(pool.as_os_str().len() + length);
                path.push(pool);
                path.extend(inner);
                volume.backend = Backend::File;
                volume.path = Some(path);
            }
            None => {
                volume.backend = Backend::Rbd;
                volume.image = Some(CephName(format!("{IMAGE_PREFIX}{}", volume.name).into()));
                (volume.ceph_config, volume.ceph_user) = (self.ceph_config.clone(), self.ceph_user.clone());
            }
        }
    }
}

impl Volume {
    /// As it was written, before [`Pool::place`].
    pub fn stated(&self) -> Self {
        let Some(pool) = &self.placed_in else { return self.clone() };
        Self {
            backend: Backend::Pool,
            pool: Some(pool.into()),
            path: None,
            image: None,
            ceph_config: None,
            ceph_user: None,
            placed_in: None,
            ..self.clone()
        }
    }
}

impl Config {
    /// Of a volume that is as it was written.
    pub fn pool_of(&self, volume: &Volume) -> Option<&Pool> {
        let name = volume.pool.as_ref().filter(|_| volume.backend == Backend::Pool)?;
        self.pools.iter().find(|pool| pool.name.as_str() == name.as_str())
    }

    /// With every pool's volume in its [place](Pool::place).
    pub fn placed(mut self) -> Self {
        let mut volumes = std::mem::take(&mut self.volumes);
        for volume in &mut volumes {
            self.pool_of(volume).into_iter().for_each(|pool| pool.place(volume));
        }
        Self { volumes, ..self }
    }
}
