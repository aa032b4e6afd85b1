//! What every kind of pool does.

use std::collections::BTreeMap;
use std::os::fd::OwnedFd;
use std::path::Path;
use std::time::Duration;

use rocewell_config::{Labels, Name};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::PoolError;

/// Every call can block for as long as the disk or the cluster likes, and calls for different names run side by side.
///
/// Each change is durable when it returns, and all or nothing if the process dies. Whatever a death leaves is
/// cleared away by a later [`Store::survey`]. Without `overcommit`, a change after which the pool could not hold all
/// that it has in full fails as [`PoolError::NoSpace`].
pub trait Store: Send + Sync {
    /// The same on every machine, for as long as the pool lasts.
    fn id(&self) -> String;

    /// Called about once a second, one call at a time, so it keeps costly work for now and then. The first call
    /// gives the contents. An error takes the pool offline: the store is dropped, and opened anew.
    fn survey(&self) -> Result<Survey, PoolError>;

    /// [`PoolError::Exists`] if it has one of that name.
    fn create_volume(&self, volume: NewVolume<'_>, overcommit: bool) -> Result<StoredVolume, PoolError>;

    /// To at least `size`.
    fn grow_volume(&self, name: &Name, size: u64, overcommit: bool) -> Result<StoredVolume, PoolError>;

    /// Refuses, while the volume is still served, what can be foreseen to stop [`Store::delete_volume`].
    fn check_deletion(&self, _volume: &Name) -> Result<(), PoolError> {
        Ok(())
    }

    /// The dataplane has closed it. Its snapshots and its clones stay whole. It succeeds if there is none.
    fn delete_volume(&self, name: &Name) -> Result<(), PoolError>;

    /// [`PoolError::Exists`] if it has one of that name. `file` is the volume's, if it is a file volume.
    fn create_snapshot(
        &self,
        name: &Name,
        record: SnapshotRecord,
        file: Option<&Path>,
        take: Take<'_>,
        overcommit: bool,
    ) -> Result<StoredSnapshot, PoolError>;

    fn label_snapshot(&self, name: &Name, labels: Labels) -> Result<(), PoolError>;

    /// Its clones stay whole. It succeeds if there is none.
    fn delete_snapshot(&self, name: &Name) -> Result<(), PoolError>;

    /// For a clone or a rollback.
    fn open_snapshot(&self, name: &Name) -> Result<Target, PoolError>;

    /// Refuses a rollback of a volume that another appliance may be serving. This one has stopped serving it.
    fn check_rollback(&self, volume: &Name) -> Result<(), PoolError>;

    /// Removes what marks an empty pool, if no other appliance can be using that.
    fn dissolve(&self) -> Result<(), PoolError>;
}

/// Where the dataplane puts a snapshot, or finds one.
pub enum Target {
    File(OwnedFd),
    /// The name of a snapshot of the volume's image.
    Image(String),
}

/// Has the dataplane take a snapshot of the volume in question.
pub type Take<'a> = &'a dyn Fn(Target) -> Result<Cut, PoolError>;

#[derive(Clone, Copy, Debug)]
pub struct Cut {
    pub size: u64,
    pub pause: Duration,
}

pub struct NewVolume<'a> {
    pub name: &'a Name,
    /// A clone has its source's size, if that is larger.
    pub size: u64,
    pub block_size: u64,
    pub source: Option<Source<'a>>,
}

/// What a clone is made from. For a Ceph pool, that is in the same pool.
pub enum Source<'a> {
    /// With what [`Store::open_snapshot`] has given for it.
    Snapshot(&'a Name, Target),
    /// With its file, if it is a file volume.
    Volume(&'a Name, Option<&'a Path>, Take<'a>),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct StoredVolume {
    /// Tells it from a later volume of the same name, and from a copy.
    pub id: Uuid,
    pub size: u64,
    pub block_size: u64,
    /// Of a file, as it was when the record was read: the dataplane tells how that changes.
    pub allocated: Option<u64>,
}

/// What is stored with a snapshot's data.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SnapshotRecord {
    /// Tells it from a later one of the same name.
    pub id: Uuid,
    pub volume: Name,
    /// The volume's identity, which tells it from a later one of the same name.
    pub volume_uuid: Uuid,
    /// [`StoredVolume::id`], which does that too, and outlasts the appliance's state.
    pub volume_id: Option<Uuid>,
    pub block_size: u64,
    /// In seconds since 1970.
    pub created: u64,
    /// [`Cut::pause`], which the store fills in.
    pub pause_microseconds: u64,
    pub labels: Labels,
}

#[derive(Clone, Debug, PartialEq)]
pub struct StoredSnapshot {
    pub record: SnapshotRecord,
    pub size: u64,
    /// What it holds, whether or not it shares that with others.
    pub allocated: u64,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Contents {
    pub volumes: BTreeMap<Name, StoredVolume>,
    pub snapshots: BTreeMap<Name, StoredSnapshot>,
    /// Why each entry that cannot be read is left out. Nothing touches those.
    pub damaged: Vec<String>,
}

pub struct Survey {
    pub usage: Usage,
    /// `None` if only this store's own calls have changed them since they were last given.
    pub contents: Option<Contents>,
}

/// In bytes, of the filesystem or the Ceph pool as a whole.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Usage {
    pub capacity: u64,
    pub used: u64,
    /// What hosts could still take of the rest, by writing every block of every volume.
    pub owed: u64,
    /// Kept back for the filesystem's or the cluster's own records.
    pub reserve: u64,
}

impl Usage {
    pub fn free(&self) -> u64 {
        self.capacity.saturating_sub(self.used)
    }

    /// What can still be admitted without `overcommit`.
    pub fn available(&self) -> u64 {
        self.free().saturating_sub(self.owed.saturating_add(self.reserve))
    }
}
