//! The NVMe target of the built binary, as a scripted host sees it over TCP and soft RoCE.

mod admin;
mod allocations;
mod authentication;
mod backends;
mod connect;
mod copy;
mod discovery;
mod durability;
mod fused;
mod hostile;
mod identify;
mod io;
mod lifecycle;
mod pressure;
mod read_only;
mod stalls;
mod tcp;
