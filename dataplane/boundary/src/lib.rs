//! What the supervisor, control and the dataplane say to each other.

mod channel;

pub use channel::{Channel, ChannelError, DESCRIPTORS_MAX};
mod messages;

pub use messages::*;
