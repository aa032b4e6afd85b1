//! The library's one error type.

use std::sync::Arc;
use std::{fmt, io};

use rocewell_engine::MemoryError;
use rocewell_fabric::FabricError;
use rocewell_wire::direct::Code;
use rocewell_wire::nvme::Status;

use crate::initiator::{self, Answer};

/// What went wrong. Its text names the cause, and may change between releases; its [kind](Self::kind) is
/// for programs.
#[derive(Clone, Debug)]
pub struct Error {
    kind: ErrorKind,
    cause: Arc<dyn std::error::Error + Send + Sync>,
}

/// A class of [`Error`]s.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A URL, an option or a request is wrong, as is a range that is not whole blocks inside the volume.
    InvalidInput,
    /// The target has no such export, volume, bucket, object or handler.
    NotFound,
    /// The target does not admit this host or access key, or lets it only read.
    PermissionDenied,
    /// The queue already holds as many requests as its depth.
    QueueFull,
    /// The target, or something on this machine, cannot be had just now.
    Unavailable,
    /// The target did not answer in time.
    TimedOut,
    /// The connection has ended. Errors of other kinds can end a session too: see
    /// [`Session::failure`](crate::block::Session::failure).
    Disconnected,
    /// The backing store is full.
    StorageFull,
    /// The backing store failed.
    Storage,
    /// Memory could not be mapped, registered or divided.
    OutOfMemory,
    /// The target broke the protocol, or needs something that this library lacks.
    Protocol,
    /// The handler of a call failed it.
    Handler,
    /// The object no longer has the ETag that was asked for.
    Changed,
    /// The program [interrupted](crate::interruptible) or cancelled the request.
    Interrupted,
    /// Acknowledged writes may be gone, or the volume is now another one.
    DataLost,
}

impl Error {
    pub(crate) fn new(kind: ErrorKind, cause: impl Into<Box<dyn std::error::Error + Send + Sync>>) -> Self {
        Self { kind, cause: cause.into().into() }
    }

    pub(crate) fn invalid(cause: impl Into<Box<dyn std::error::Error + Send + Sync>>) -> Self {
        Self::new(ErrorKind::InvalidInput, cause)
    }

    /// Its class.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    // These are not `From`s, which would make the other crates' types part of this one's interface.

    pub(crate) fn of_answer(answer: Answer) -> Self {
        Self::new(answer_kind(answer), answer.to_string())
    }

    pub(crate) fn of_memory(error: MemoryError) -> Self {
        Self::new(ErrorKind::OutOfMemory, error)
    }

    pub(crate) fn of_fabric(error: FabricError) -> Self {
        Self::new(fabric_kind(&error), error)
    }
}

#[doc(hidden)]
impl From<initiator::Error> for Error {
    fn from(error: initiator::Error) -> Self {
        use initiator::Error as E;
        let kind = match &error {
            E::Memory(_) => ErrorKind::OutOfMemory,
            E::Fabric(error) => fabric_kind(error),
            E::System { .. }
            | E::Connect { .. }
            | E::NotAccepted { .. }
            | E::NoListener(_)
            | E::Rejected { .. } => ErrorKind::Unavailable,
            E::ConnectTimeout { .. } | E::ControllerTimeout { .. } | E::CommandTimeout { .. } => {
                ErrorKind::TimedOut
            }
            E::Interrupted => ErrorKind::Interrupted,
            E::NoSubsystem(_) | E::NoNamespaces | E::NoNamespace(_) => ErrorKind::NotFound,
            E::HostNotAllowed(_) | E::Proof(_) | E::Tls(_) => ErrorKind::PermissionDenied,
            E::ConnectParameter(_) | E::Depth { .. } | E::Queues { .. } => ErrorKind::InvalidInput,
            E::Closed | E::Ended(_) | E::QueuePair(_) | E::ControllerFatal | E::DataDigest | E::Record(_) => {
                ErrorKind::Disconnected
            }
            E::Refused { code, .. } => refusal_kind(*code),
            E::Command { answer, .. } | E::Claim { answer, .. } => answer_kind(*answer),
            E::DigestRefused(_) | E::Unsupported(_) | E::Frame(_) | E::Handshake(_) => ErrorKind::Protocol,
            E::NotDirect(..) | E::Terminated(_) | E::Violation(_) | E::Protocol(_) => ErrorKind::Protocol,
        };
        Self::new(kind, error)
    }
}

fn fabric_kind(error: &FabricError) -> ErrorKind {
    match error {
        FabricError::MemoryLock { .. } => ErrorKind::OutOfMemory,
        FabricError::Invalid(_) | FabricError::Refused(_) | FabricError::BeyondDevice { .. } => {
            ErrorKind::InvalidInput
        }
        FabricError::Ended => ErrorKind::Disconnected,
        FabricError::Unavailable(_) | FabricError::System { .. } | FabricError::Limit(_) => {
            ErrorKind::Unavailable
        }
    }
}

/// Outside I/O, it is the appliance that is full, not a volume.
pub(super) fn refusal_kind(code: Code) -> ErrorKind {
    if code == Code::FULL { ErrorKind::Unavailable } else { code_kind(code) }
}

fn code_kind(code: Code) -> ErrorKind {
    match code {
        Code::INVALID_VALUE | Code::TOO_BIG => ErrorKind::InvalidInput,
        Code::NOT_FOUND => ErrorKind::NotFound,
        Code::NOT_PERMITTED => ErrorKind::PermissionDenied,
        Code::AGAIN | Code::INITIALIZATION | Code::BAD_STATE => ErrorKind::Unavailable,
        Code::TIME_OUT => ErrorKind::TimedOut,
        Code::CONNECTION_ABORTED => ErrorKind::Disconnected,
        Code::FULL => ErrorKind::StorageFull,
        Code::IO_FAILED => ErrorKind::Storage,
        _ => ErrorKind::Protocol,
    }
}

fn answer_kind(answer: Answer) -> ErrorKind {
    match answer {
        Answer::Direct(code, _) => code_kind(code),
        Answer::Nvme(completion) => match completion.status().cause() {
            Status::LBA_OUT_OF_RANGE | Status::INVALID_FIELD => ErrorKind::InvalidInput,
            Status::INVALID_NAMESPACE => ErrorKind::NotFound,
            Status::WRITE_PROTECTED | Status::ACCESS_DENIED | Status::RESERVATION_CONFLICT => {
                ErrorKind::PermissionDenied
            }
            Status::CAPACITY_EXCEEDED => ErrorKind::StorageFull,
            Status::NAMESPACE_NOT_READY
            | Status::ANA_INACCESSIBLE
            | Status::CONNECT_CONTROLLER_BUSY
            | Status::TRANSIENT_TRANSPORT_ERROR => ErrorKind::Unavailable,
            _ => ErrorKind::Storage,
        },
    }
}

impl fmt::Display for Error {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.cause.fmt(formatter)
    }
}

impl std::error::Error for Error {}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        let kind = match error.kind {
            ErrorKind::InvalidInput => io::ErrorKind::InvalidInput,
            ErrorKind::NotFound => io::ErrorKind::NotFound,
            ErrorKind::PermissionDenied => io::ErrorKind::PermissionDenied,
            ErrorKind::QueueFull => io::ErrorKind::WouldBlock,
            ErrorKind::TimedOut => io::ErrorKind::TimedOut,
            ErrorKind::Disconnected => io::ErrorKind::ConnectionAborted,
            ErrorKind::StorageFull => io::ErrorKind::StorageFull,
            ErrorKind::OutOfMemory => io::ErrorKind::OutOfMemory,
            // Readers and writers would try again after `io`'s own `Interrupted`.
            ErrorKind::Interrupted => io::ErrorKind::Other,
            ErrorKind::Changed | ErrorKind::DataLost => io::ErrorKind::Other,
            ErrorKind::Unavailable | ErrorKind::Storage | ErrorKind::Protocol | ErrorKind::Handler => {
                io::ErrorKind::Other
            }
        };
        Self::new(kind, error)
    }
}
