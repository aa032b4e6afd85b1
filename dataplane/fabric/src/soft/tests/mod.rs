//! The machines on a simulated link, and what only real sockets can show.

mod connections;
mod harness;
mod nic_peers;
mod refusals;
mod scenarios;
mod simulation;
mod sockets;
