//! RBD volumes, pools and gateways of the built binary, on real Ceph clusters. `tools/test ceph` runs it.

mod cluster;
mod faults;
mod gateways;
mod pools;
mod reservations;
mod sessions;
mod volume;
