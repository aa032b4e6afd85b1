//! Pools, snapshots and clones on real filesystems, as an operator and a host see them.
//!
//! Those are on loop devices, which take root: `tools/test pools` runs it.

mod api;
mod capacity;
mod churn;
mod clones;
mod commands;
mod common;
mod consistency;
mod crashes;
mod declared;
mod faults;
mod offline;
mod recovery;
mod reservations;
mod rollback;
mod snapshots;
mod volumes;
