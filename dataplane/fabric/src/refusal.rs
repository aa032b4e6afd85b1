//! Requests that a connection manager refuses by itself, and of which its caller would otherwise never hear.

use std::collections::VecDeque;
use std::net::{IpAddr, SocketAddr};

const KEPT_MAX: usize = 256;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Refusal {
    /// As in [`Event::Request`](crate::Event::Request). The port is zero if the request could not be read.
    pub peer: SocketAddr,
    /// The port that it asked for.
    pub port: Option<u16>,
    pub cause: RefusalCause,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum RefusalCause {
    #[error("no RoCE listener has that port; connect to a listener's port")]
    NoListener,
    #[error("the request is for the address {asked}; RoCE does not work through NAT")]
    OtherAddress { asked: IpAddr },
    #[error(
        "the peer asks for a RoCE MTU of {asked}, and this link carries at most {most}; give both ends the same MTU"
    )]
    MtuTooLarge { asked: u32, most: u32 },
    #[error("the peer's address has {limit} connections half open, which is the limit")]
    PeerHalfOpen { limit: usize },
    #[error("{limit} connections are half open, which is the limit")]
    HalfOpen { limit: usize },
    /// `reason` is that of the REJ.
    #[error("the request is not for a reliable connection by RDMA CM (reason {reason})")]
    Unsupported { reason: u16 },
    #[error(
        "the request came in on another port of the RDMA device than the address's; check the peer's route"
    )]
    OtherDevicePort,
}

/// The latest refusals, as a caller need not take any.
#[derive(Default)]
pub(crate) struct Refusals(VecDeque<Refusal>);

impl Refusals {
    pub fn push(&mut self, refusal: Refusal) {
        if self.0.len() == KEPT_MAX {
            self.0.pop_front();
        }
        self.0.push_back(refusal);
    }

    pub fn pop(&mut self) -> Option<Refusal> {
        self.0.pop_front()
    }
}
