//! What the tests share. A suite imports all of one of [`nvme`], [`operator`], [`direct`] and [`s3`], each of which
//! re-exports what it builds on.

mod appliance;
pub mod commands;
pub mod direct;
pub mod disk;
pub mod example;
pub mod filesystem;
pub mod host;
pub mod model_nic;
pub mod nvme;
pub mod operator;
pub mod requester;
pub mod reservations;
pub mod s3;
mod skip;
pub mod steps;
pub mod syscalls;

pub use appliance::*;
pub use skip::skipped;
