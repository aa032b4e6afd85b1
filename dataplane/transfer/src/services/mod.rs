//! What the appliance offers by messages: an echo, and Arrow streams.

mod echo;
mod feed;
mod run;
mod tenant;

pub use feed::{RUNS_MAX, Ticket};
pub use run::{Extent, Run};
pub use tenant::{ECHO_BYTES, Peer, STREAM_BYTES, Services};
