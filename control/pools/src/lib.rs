//! Makes, grows and deletes volumes and snapshots. The filesystem's reflinks and Ceph's snapshots do the work.
//!
//! A pool describes itself: what it holds is not in the appliance's state. `docs/internals/pools.md` has the formats.

mod ceph;
mod directory;
mod error;
mod store;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use ceph::CephPool;
pub use directory::{Charge, Directory, Ledger, PlainFile};
pub use error::PoolError;
pub use store::{
    Contents, Cut, NewVolume, SnapshotRecord, Source, Store, StoredSnapshot, StoredVolume, Survey, Take,
    Target, Usage,
};

fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
