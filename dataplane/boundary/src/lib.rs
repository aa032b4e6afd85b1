//! What the supervisor, control and the dataplane say to each other.

mod amendment;
mod channel;
mod connections;
pub mod decoding;
mod direct;
mod messages;
mod rdma_channels;
mod refusals;
mod requester;
mod requests;
mod volumes;

pub use channel::{Channel, ChannelError, DESCRIPTORS_MAX};
pub use connections::*;
pub use direct::*;
pub use messages::*;
pub use rdma_channels::*;
pub use refusals::*;
pub use requester::{PendingReply, Requester};
pub use requests::*;
pub use volumes::*;
