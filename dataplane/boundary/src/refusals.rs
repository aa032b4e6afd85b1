//! A peer that was turned away. Whichever layer does that describes it once, and control records and logs it.

use std::net::SocketAddr;

pub use rocewell_auth::RefusalCode;
use serde::{Deserialize, Serialize};

use crate::ConnectionView;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Refusal {
    pub code: RefusalCode,
    /// It quotes any text of the peer's.
    pub cause: String,
    pub peer: SocketAddr,
    pub caller: Caller,
    /// Empty for the admin API, and where the peer asked for a port that has none.
    pub listener: String,
    /// More than one if it stands for others too, in a flood.
    pub count: u64,
}

/// What the peer had said of itself by then. None of it need be true.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Caller {
    Host {
        host: Option<String>,
        subsystem: Option<String>,
        queue: Option<u16>,
    },
    /// Of S3 or Arrow. The key is given only if there is one of that id: any other may be a secret in the wrong place.
    Client {
        access_key: Option<String>,
        bucket: Option<String>,
        request_id: Option<String>,
    },
    Admin,
}

impl Caller {
    pub const UNNAMED_HOST: Self = Self::Host { host: None, subsystem: None, queue: None };
    pub const UNNAMED_CLIENT: Self = Self::Client { access_key: None, bucket: None, request_id: None };
}

impl Refusal {
    pub fn new(
        code: RefusalCode,
        cause: impl ToString,
        caller: Caller,
        listener: &str,
        peer: SocketAddr,
    ) -> Self {
        Self { code, cause: cause.to_string(), peer, caller, listener: listener.to_owned(), count: 1 }
    }

    /// `names` are the host and the subsystem that its Connect stated.
    pub fn of_queue(
        code: RefusalCode,
        cause: impl ToString,
        view: &ConnectionView,
        (host, subsystem): (Option<String>, Option<String>),
    ) -> Self {
        Self::new(code, cause, Caller::Host { host, subsystem, queue: view.queue }, &view.listener, view.peer)
    }
}
