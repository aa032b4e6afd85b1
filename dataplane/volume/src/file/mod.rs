//! Volumes on a file or a block device.

mod call;
mod disk;
mod durability;
mod fingerprint;
mod loose;
mod place;
mod ring;
mod system;
mod workers;

pub use call::Action;
pub(crate) use call::{Answer, Call};
pub(crate) use disk::Disk;
pub(crate) use durability::{Goal, Verdict};
pub(crate) use loose::LooseFiles;
pub use loose::{FileAction, FileAnswer, FileCall};
pub use place::Place;
pub(crate) use ring::Ring;
pub use ring::RingRefusal;
pub(crate) use workers::Workers;
