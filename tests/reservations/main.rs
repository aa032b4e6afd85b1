//! Reservations on the built binary, as a cluster's hosts and its operator see them.
//!
//! What is expected comes from the NVMe Base Specification 2.1, whose sections the comments cite.

mod access;
mod commands;
mod common;
mod fencing;
mod notifications;
mod operator;
mod saving;
