//! The block target: NVMe over Fabrics, and direct sessions.
//!
//! A [`BlockConnection`] joins one transport ([`rdma`] or [`tcp`]) to the one command layer. A core answers I/O
//! commands and Keep Alive itself. All else is rare, and goes as a [`QueueEvent`] to the [`admin`] plane on the main
//! thread, which answers with [`QueueCommand`]s.

pub mod admin;
mod counters;
mod io;
mod latency;
pub mod limiter;
pub mod limits;
mod messages;
mod plan;
mod queue;
pub mod rdma;
pub mod tcp;
mod throttle;

pub use counters::TargetCounter;
pub use io::{BlockConnection, Statistics};
pub use messages::{
    Attachment, LimitedAttachment, Namespace, NamespaceTable, QueueCommand, QueueEvent, QueueParameters,
    Writes,
};
