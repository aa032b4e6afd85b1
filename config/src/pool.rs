//! The `[[pool]]` table.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{CephName, Labels, Name, PoolBackend};

/// All that a directory pool makes is in this directory of its `path`.
pub const POOL_DIRECTORY: &str = "rocewell-pool";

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
}

pub(crate) fn ceph_config(stated: Option<&Path>) -> &Path {
    stated.unwrap_or(Path::new("/etc/ceph/ceph.conf"))
}

pub(crate) fn ceph_user(stated: Option<&CephName>) -> &str {
    let user = stated.map_or("admin", CephName::as_str);
    user.strip_prefix("client.").unwrap_or(user)
}
