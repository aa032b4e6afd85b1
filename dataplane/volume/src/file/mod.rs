//! Volumes on a file or a block device.

mod call;
mod disk;
mod durability;
mod fingerprint;
mod issuer;
mod lane;
mod loose;
mod place;
mod ring;
mod system;
mod workers;

pub(crate) use call::Answer;
pub(crate) use disk::Disk;
pub(crate) use durability::Goal;
pub(crate) use issuer::Issuer;
pub(crate) use lane::{ERASE_STEP, Erase, FileLane};
pub(crate) use loose::LooseFiles;
pub use loose::{FileAction, FileAnswer, FileCall};
pub use place::Place;
pub use ring::RingRefusal;
