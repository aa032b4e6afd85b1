//! One verbs-shaped RDMA interface, and its two providers.

mod interface;
mod rules;
pub mod select;
pub mod soft;
pub mod verbs;

pub use interface::*;
