//! The `[[pool]]` table, and where a pool keeps a volume's data.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{Backend, CephName, Config, Labels, Name, PoolBackend, Volume};

/// All that a directory pool makes is in this directory of its `path`.
pub const POOL_DIRECTORY: &str = "rocewell-pool";
/// In that, each volume has a directory here, with its blocks in [`DATA_FILE`].
pub const VOLUMES_DIRECTORY: &str = "volumes";
pub const DATA_FILE: &str = "data";
/// A Ceph pool's volume is the image that has its name after this.
pub const IMAGE_PREFIX: &str = "rocewell.volume.";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields, expecting = "a [[pool]] table")]
pub struct Pool {
    pub name: Name,
    #[serde(default)]
    pub backend: PoolBackend,
    /// Present for `directory` only.
    #[schema(value_type = Option<String>)]
    pub path: Option<PathBuf>,
    /// Present for `rbd`, and the next two may be.
    #[schema(value_type = Option<String>)]
    pub ceph_pool: Option<CephName>,
    #[schema(value_type = Option<String>, example = "/etc/ceph/ceph.conf")]
    pub ceph_config: Option<PathBuf>,
    #[schema(value_type = Option<String>, example = "admin")]
    pub ceph_user: Option<CephName>,
    /// Admit volumes and snapshots even if the pool could not hold them all in full.
    #[serde(default)]
    pub overcommit: bool,
    #[serde(default, skip_serializing_if = "Labels::is_empty")]
    pub labels: Labels,
}

impl Pool {
    pub fn ceph_config(&self) -> &Path {
        ceph_config(self.ceph_config.as_deref())
    }

    /// Without `client.` in front.
    pub fn ceph_user(&self) -> &str {
        ceph_user(self.ceph_user.as_ref())
    }

    /// Of a directory pool.
    pub fn directory(&self) -> Option<PathBuf> {
        Some(self.path.as_ref()?.join(POOL_DIRECTORY))
    }

    /// Tells it from every other pool, whatever its name.
    pub fn location(&self) -> String {
        match (&self.path, &self.ceph_pool) {
            (_, Some(pool)) => format!("{pool} of {}", self.ceph_config().display()),
            (path, None) => path.iter().flatten().collect::<PathBuf>().display().to_string(),
        }
    }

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

pub(crate) fn ceph_config(stated: Option<&Path>) -> &Path {
    stated.unwrap_or(Path::new("/etc/ceph/ceph.conf"))
}

pub(crate) fn ceph_user(stated: Option<&CephName>) -> &str {
    let user = stated.map_or("admin", CephName::as_str);
    user.strip_prefix("client.").unwrap_or(user)
}
