//! What control asks of the dataplane, and the replies.
//!
//! A *session* is a set of queue pairs that are connected out of band: control trades blobs with the client over TCP
//! or HTTP, and the dataplane makes the queue pairs. It is either a direct session or an RDMA channel.

use std::net::IpAddr;
use std::time::Duration;

use rocewell_digest::Digests;
use rocewell_volume::reservation::Reservation;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::{DirectRequest, DirectVolume, RdmaChannelRequest, Remote};

/// Random, since the reply to an earlier control's request can come at any time.
pub type RequestId = Uuid;

/// Chosen by control, and unique across its restarts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct SessionId(pub Uuid);

/// Each has one reply, unless its session ends first. For those without a session, a `View` that shows the outcome
/// comes before the reply.
#[derive(Debug, Serialize, Deserialize)]
pub enum Request {
    Direct(SessionId, DirectRequest),
    RdmaChannel(SessionId, RdmaChannelRequest),
    /// Makes an open volume at least this large, ahead of its spec.
    Grow {
        volume: String,
        size: u64,
        overcommit: bool,
    },
    /// Makes every file volume as large as its file or device has become. Answered once none is still to grow.
    Measure,
    /// Opens a file volume that is not served again. Answered once that has begun.
    Reopen {
        volume: String,
    },
    /// Lets another gateway have an RBD volume's image. Answered at once.
    HandOver {
        volume: String,
    },
    /// Takes a crash-consistent snapshot of a volume that is served. A file volume's goes into the empty file that
    /// comes as one descriptor, which control then syncs. An RBD volume's becomes its image's snapshot `name`.
    Snapshot {
        volume: String,
        name: String,
    },
    /// Durably makes a volume that is open, and not served, what a snapshot holds: the file that comes as one
    /// descriptor, or its image's `snapshot`. It keeps its size and its fingerprint, and reads as zeroes beyond the
    /// snapshot's end. If this fails or is cut short, the volume is a mixture until it is asked again.
    Rollback {
        volume: String,
        /// Without one, an image's rollback is only finished, if it has begun.
        snapshot: Option<String>,
        /// The same for every attempt.
        id: Uuid,
    },
    /// Asks for a served volume's registrants and reservation.
    Reservation {
        volume: String,
    },
    /// Removes them all, as a host's Clear does. Answered once that is saved, and every core has it.
    ClearReservation {
        volume: String,
    },
    /// Answered once every core has acted on all earlier commands, and the caches that they took from hosts are
    /// flushed.
    Sync,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Reply {
    Done,
    /// For a direct session's `Open` and `Query`.
    Volume(DirectVolume),
    /// Our end: for a direct session's `Connect`, and an RDMA channel's `Open`.
    QueuePair {
        blob: Vec<u8>,
        put_buffer: Option<Remote>,
    },
    Digests(Digests),
    Reservation(Reservation),
    Snapshot {
        size: u64,
        /// The longest that a command can have waited for it.
        pause: Duration,
    },
    Ticket {
        name: Vec<u8>,
        wants_addresses: bool,
    },
}

/// Why a request has failed, or a session has ended. Clients are shown these texts.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
pub enum RequestError {
    #[error("this listener has no default export, so the session must begin with a hello that names one")]
    NoDefaultExport,
    #[error("there is no export {0:?} on this listener")]
    NoExport(String),
    #[error("the export does not allow the host {0:?}")]
    HostNotAllowed(String),
    #[error("the host {0:?} must authenticate with its key")]
    Unauthenticated(String),
    #[error("the host {0:?} has a TLS key, so it may only use NVMe/TCP with TLS")]
    TlsRequired(String),
    #[error("the export has no such volume")]
    NoVolume,
    #[error("the volume is offline")]
    Offline,
    #[error("this gateway does not own the volume's image; try another")]
    NotOwner,
    /// Worth trying again in a moment.
    #[error("the volume or the listener is still opening")]
    Opening,
    #[error("RDMA is not open on {0}; see the listener's status")]
    NoFabric(IpAddr),
    #[error("{0}")]
    Full(String),
    /// Something that the client said of itself.
    #[error("{0}")]
    Invalid(String),
    #[error("cannot set the connection up: {0}")]
    Setup(String),
    #[error("{}", std::io::Error::from_raw_os_error(*.0))]
    Disk(i32),
    /// Why a volume cannot grow, be handed over, have a snapshot or be rolled back, or its reservation cannot be had.
    #[error("{0}")]
    Volume(String),
    /// Why an image's rollback is refused for good. No attempt at it has changed the volume.
    #[error("{0}")]
    NotBegun(String),
    #[error("the session has ended: {0}")]
    Ended(String),
}
