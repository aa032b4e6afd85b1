//! Why a connection closes, and what it leaves.

use std::io;

use rocewell_fabric::{PostError, QueuePair, QueuePairError};
use rocewell_tls::RecordError;
use rocewell_wire::nvme::tcp::Violation;

use crate::Held;

/// What a closed connection leaves. A device may reach its memory until the queue pairs are destroyed.
#[derive(Default)]
pub struct TeardownResources {
    pub queue_pairs: Vec<Box<dyn QueuePair>>,
    /// Of memory that is the connection's alone.
    pub owners: Vec<Box<dyn Send>>,
    /// To be given back to its core.
    pub held: Vec<Held>,
}

impl TeardownResources {
    pub fn with_queue_pair(mut self, queue_pair: Option<impl QueuePair>) -> Self {
        self.queue_pairs.extend(queue_pair.map(|queue_pair| Box::new(queue_pair) as _));
        self
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum CloseReason {
    #[error("the host disconnected")]
    HostLeft,
    #[error("the connection manager gave up on the host")]
    Unreachable,
    #[error("{0}")]
    Fabric(QueuePairError),
    #[error("cannot post work: {0}")]
    Post(PostError),
    #[error("socket error: {0}")]
    Socket(io::ErrorKind),
    #[error("the host broke the protocol: {0}")]
    Violation(Violation),
    #[error("the host ended the connection, reporting: {0}")]
    Terminated(Violation),
    #[error("the host sent something that is not a command capsule")]
    NotACapsule,
    #[error("the host sent less than the 64 bytes of a message")]
    NotAMessage,
    #[error("the host sent more commands than its queue holds")]
    QueueOverrun,
    #[error("the host did not complete Connect in time")]
    ConnectTimeout,
    #[error("the keep-alive timer expired")]
    KeepAliveExpired,
    #[error("the host stopped answering TCP")]
    Vanished,
    #[error("the host stopped moving data")]
    Stalled,
    #[error("the host was slow to read a long page, while too many others were")]
    TooManySlow,
    #[error("the disk stopped answering")]
    DiskStalled,
    #[error("the controller was reset or shut down")]
    ControllerReset,
    #[error("the controller's admin queue closed")]
    ControllerGone,
    #[error("its session has connected again")]
    Superseded,
    #[error("its volume is no longer served here")]
    Inaccessible,
    #[error("the export is no longer offered to this host here")]
    AccessRevoked,
    #[error("the host failed to authenticate")]
    Unauthenticated,
    #[error("{0}")]
    Tls(RecordError),
    #[error("the host began a TLS handshake, and the listener has TLS off")]
    TlsOff,
    #[error("the peer speaks HTTP, and this port is for NVMe/TCP")]
    Http(Violation),
    #[error("the host's TLS key was added or removed, or the listener's `tls` changed")]
    TlsChanged,
    #[error("this gateway lost an image of the export")]
    Fenced,
    #[error("the host sent something other than the transfer that it had announced")]
    Unannounced,
    #[error("the host broke the rules for messages")]
    BrokeMessaging,
    #[error("it was idle for too long")]
    Idle,
    #[error("its session ended")]
    SessionEnded,
    #[error("an operator dropped it")]
    Dropped,
    #[error("the listener closed")]
    ListenerGone,
    #[error("the appliance is stopping")]
    Stopping,
}

impl From<io::Error> for CloseReason {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            io::ErrorKind::UnexpectedEof => Self::HostLeft,
            io::ErrorKind::TimedOut => Self::Vanished,
            kind => Self::Socket(kind),
        }
    }
}

impl From<Violation> for CloseReason {
    fn from(violation: Violation) -> Self {
        Self::Violation(violation)
    }
}
