//! One verbs-shaped RDMA interface, and its two providers.

mod error;
pub mod handshake;
mod interface;
mod refusal;
mod rules;
pub mod select;
pub mod sharing;
mod sockaddr;
pub mod soft;
mod sysfs;
mod tuning;
pub mod verbs;

pub use error::{FabricError, Result};
pub use interface::*;
pub use refusal::{Refusal, RefusalCause};
pub use tuning::Tuning;
