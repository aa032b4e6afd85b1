//! Makes, grows and deletes volumes and snapshots. The filesystem's reflinks and Ceph's snapshots do the work.
//!
//! A pool describes itself: what it holds is not in the appliance's state. `docs/internals/pools.md` has the formats.

mod ceph;
mod directory;
mod error;
mod store;

pub use ceph::CephPool;
pub use directory::{Charge, Directory, Ledger, PlainFile};
pub use error::PoolError;
pub use store::{
    Contents, Cut, NewVolume, SnapshotRecord, Source, Store, StoredSnapshot, StoredVolume, Survey, Take,
    Target, Usage,
};
