//! One verbs-shaped RDMA interface, and its two providers.

mod interface;

pub use interface::*;
