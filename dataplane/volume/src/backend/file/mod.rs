//! Volumes on a file or a block device.

mod device;
mod disk;
mod durability;
mod fingerprint;
mod inspection;
mod lock;
mod place;
mod record;
pub mod reflink;
mod space;
mod system;
mod truncation;

use std::fs::File;
use std::os::fd::AsRawFd;

pub(crate) use disk::Starter;
pub use disk::{Disk, StoreFacts};
pub(crate) use durability::{Epoch, SyncStatus, SyncTarget};
pub use inspection::{Damage, Inspection};
pub use lock::InUse;
pub use place::Place;
pub(crate) use place::failed;
pub use record::SyncRecord;
pub use space::{Demand, Shortfall, shortfalls};

/// The same file for reading, even if it has no name, with no lock and with its own news of failed write-backs.
fn reopen(file: &File) -> std::io::Result<File> {
    File::open(format!("/proc/self/fd/{}", file.as_raw_fd()))
}
