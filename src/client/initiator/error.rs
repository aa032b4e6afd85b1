//! Why an initiator stopped.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use rocewell_auth::AuthError;
use rocewell_engine::MemoryError;
use rocewell_fabric::handshake::HandshakeError;
use rocewell_fabric::{DisconnectReason, FabricError, QueuePairError};
use rocewell_wire::direct::{Code, FrameError};
use rocewell_wire::nvme::rdma::Reject;
use rocewell_wire::nvme::tcp::Violation;

use super::Answer;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct NamedVolume {
    pub nsid: u32,
    /// As in [`Identity`](super::Identity).
    pub id: [u8; 16],
}

/// Can be cloned, because every call after a transport error returns that error.
#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Memory(Arc<MemoryError>),
    #[error(transparent)]
    Fabric(Arc<FabricError>),
    #[error("cannot {action}: {source}")]
    System { action: &'static str, source: Arc<io::Error> },

    #[error("cannot connect to {target}: {source}")]
    Connect { target: SocketAddr, source: Arc<io::Error> },
    #[error("cannot connect to {target}: {reason}")]
    NotAccepted { target: SocketAddr, reason: DisconnectReason },
    #[error("cannot connect to {0}: nothing listens on that port")]
    NoListener(SocketAddr),
    #[error("{0} speaks {1}; use the address of a `direct` listener, which `rocewell listener list` shows")]
    NotDirect(SocketAddr, &'static str),
    #[error("{target} rejected a queue: {reason}")]
    Rejected { target: SocketAddr, reason: Reject },
    #[error("cannot connect to {target}: no answer within {timeout:?}")]
    ConnectTimeout { target: SocketAddr, timeout: Duration },
    #[error("the target does not grant the {0} digest")]
    DigestRefused(&'static str),

    #[error("{}", explain_tls(.0))]
    Tls(#[from] rocewell_tls::HandshakeError),
    #[error("the connection failed: {0}")]
    Record(#[from] rocewell_tls::RecordError),

    #[error("the target has no subsystem {0:?}")]
    NoSubsystem(String),
    #[error("the target does not allow the host {0:?}")]
    HostNotAllowed(String),
    #[error(transparent)]
    Proof(#[from] AuthError),
    #[error("the target refused the {0} in Connect")]
    ConnectParameter(&'static str),
    #[error("the subsystem has no namespace")]
    NoNamespaces,
    #[error("the subsystem has no namespace {0}")]
    NoNamespace(u32),
    #[error("a depth of {depth} is more than the target's limit of {limit}")]
    Depth { depth: u16, limit: u32 },
    #[error("{queues} queues are more than the target's limit of {limit}")]
    Queues { queues: usize, limit: u32 },
    #[error("the target needs {0}, which this initiator lacks")]
    Unsupported(&'static str),
    #[error("the controller reports a fatal error")]
    ControllerFatal,
    #[error("the controller was not {state} within {timeout:?}")]
    ControllerTimeout { state: &'static str, timeout: Duration },

    #[error("the target says: {text}")]
    Refused { code: Code, text: String },
    #[error("the target sent a bad frame: {0}")]
    Frame(#[from] FrameError),
    #[error("cannot connect to the target's queue pair: {0}")]
    Handshake(Arc<HandshakeError>),

    #[error("{what} failed: {answer}")]
    Command { what: &'static str, answer: Answer },
    /// The target has named the volume, and does not serve it just now.
    #[error("{what} failed: {answer}")]
    Claim { what: &'static str, answer: Answer, volume: Option<NamedVolume> },
    #[error("the target did not complete a command with opcode {opcode:#04x} within {timeout:?}")]
    CommandTimeout { opcode: u8, timeout: Duration },
    #[error("the request was interrupted")]
    Interrupted,
    #[error("the target closed the connection")]
    Closed,
    #[error("the connection ended: {0}")]
    Ended(DisconnectReason),
    #[error("the connection failed: {0}")]
    QueuePair(QueuePairError),
    #[error("the target ended the connection, reporting: {0}")]
    Terminated(Violation),
    #[error("the target broke the NVMe/TCP protocol: {0}")]
    Violation(#[from] Violation),
    #[error("data from the target failed its digest")]
    DataDigest,
    #[error("the target broke the protocol: {0}")]
    Protocol(&'static str),
}

impl Error {
    pub(super) fn system<E: Into<io::Error>>(action: &'static str) -> impl Fn(E) -> Self {
        move |source| Self::System { action, source: Arc::new(source.into()) }
    }

    /// A socket does not wait to connect, so until the target `has_answered`, an error is that of connecting.
    #[cold]
    pub(super) fn of_socket(error: io::Error, target: SocketAddr, has_answered: bool) -> Self {
        use io::ErrorKind::{BrokenPipe, ConnectionReset, UnexpectedEof};
        match error.kind() {
            UnexpectedEof | ConnectionReset | BrokenPipe => Self::Closed,
            _ if !has_answered => Self::Connect { target, source: Arc::new(error) },
            _ => Self::system("use the connection")(error),
        }
    }
}

/// A target tells a host that it refuses nothing of why.
fn explain_tls(error: &rocewell_tls::HandshakeError) -> String {
    let hint = "check that the listener has TLS on, and that the target has this key for this host";
    format!("the TLS handshake with the target failed: {error}; {hint}")
}

impl From<MemoryError> for Error {
    fn from(error: MemoryError) -> Self {
        Self::Memory(Arc::new(error))
    }
}

impl From<FabricError> for Error {
    fn from(error: FabricError) -> Self {
        Self::Fabric(Arc::new(error))
    }
}

impl From<HandshakeError> for Error {
    fn from(error: HandshakeError) -> Self {
        Self::Handshake(Arc::new(error))
    }
}
