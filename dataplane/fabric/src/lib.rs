//! One verbs-shaped RDMA interface, and its two providers.

mod interface;
pub mod select;
pub mod soft;
pub mod verbs;

pub use interface::*;
