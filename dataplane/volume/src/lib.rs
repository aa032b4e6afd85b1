//! One asynchronous extent interface over RAM, null, file and Ceph RBD volumes.
//!
//! A [`Volume`] is opened on a thread that may block, and shared. Each core has one [`Volumes`], adds the
//! volumes that it serves, and never blocks on them. A [`VolumePoller`] drives it, and every request passes the
//! [`Gate`] of its volume's I/O channel. `docs/reference/volumes.md` states what each backend promises.

mod atomic;
mod backend;
mod channel;
mod counters;
mod error;
mod image;
mod image_census;
mod layout;
mod pause;
mod range_lock;
mod recent_errors;
mod request;
pub mod reservation;
mod snapshot;
pub mod state_file;
mod submitter;
mod volume;
mod volumes;

pub use backend::error::{GrowError, OpenError};
pub use backend::file::{
    Damage, Demand, Disk, InUse, Inspection, Place, Shortfall, StoreFacts, SyncRecord, reflink, shortfalls,
};
pub use backend::ram::{RamHeader, ram_length};
pub use backend::rbd::{
    CLUSTERS_MAX, ImageHandle, ImageSnapshot, LockPolicy, LockState, RadosClient, Rbd, RbdError, RbdImage,
    Role,
};
pub use channel::Gate;
pub use counters::VolumeCounter;
pub use error::{AddError, VolumeError};
pub use image::Image;
pub use image_census::ImageCensus;
pub use layout::{Allocation, Layout};
pub use pause::{Pause, PauseError};
pub use recent_errors::RecentErrors;
pub use request::{Completion, Loan, Operation, Owner, Request, Submitted, TASKS_PER_VOLUME, VolumeId};
pub use snapshot::{RollbackSource, SnapshotError, SnapshotPlace};
pub use submitter::{Action, FileCompletion, FileRequest, UringUnavailable, avoid_polling_cpus, script};
pub use volume::Volume;
pub use volumes::{VolumePoller, Volumes};
