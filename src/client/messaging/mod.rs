//! Active and tagged messages over RoCE, between programs or with an appliance.
//!
//! The ideas are UCX's, but the transport is our own: UCX peers cannot connect.

mod device;
mod matcher;
mod message;
mod options;
mod peer;
mod poll_group;
mod worker;

pub use message::{Claim, Data, Delivery, Endpoint, Envelope, Event, Message, Path, Payload, Request};
pub use options::Options;
pub use worker::{Offer, Waker, Worker};

pub(super) use self::peer::Piece;
pub(super) use self::poll_group::Role;
