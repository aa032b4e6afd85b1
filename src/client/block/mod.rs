//! Reading and writing a volume's blocks.

mod cache;
mod connect;
mod disk;
mod gateways;
mod options;
mod recovery;
mod request;
mod session;
mod url;

pub use disk::Disk;
pub use options::Options;
pub use request::{Completion, Refused, Request};
pub use session::Session;
pub use url::{Protocol, Url};

pub use crate::initiator::Volume;
