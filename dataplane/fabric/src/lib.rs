//! One verbs-shaped RDMA interface, and its two providers.

mod interface;
mod rules;
pub mod select;
pub mod soft;
mod tuning;
pub mod verbs;

pub use interface::*;
pub use tuning::Tuning;
