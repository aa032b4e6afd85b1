//! Messages over one queue pair. The appliance's cores and the client library both use this.
//!
//! A [`Link`] packs frames into packets, and sends those for credits. Its owner takes arrivals when it has room
//! for them; until then they keep their packets, so the sender runs out of credit and waits. A link reads no clock,
//! and allocates nothing after it is made unless it is given many READs at once.

mod inbox;
mod link;
mod outbox;

pub use inbox::Arrival;
pub use link::{Counts, Fault, Link, Notice};
