//! RBD volumes and gateways of the built binary, on real Ceph clusters. `tools/test ceph` runs it.

#[path = "../nvme/stage.rs"]
pub mod stage;
#[path = "../support/mod.rs"]
pub mod support;

mod cluster;
mod faults;
mod gateways;
mod volume;
