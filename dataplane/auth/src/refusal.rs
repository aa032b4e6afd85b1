//! The kinds of refusal, on every protocol. Each has one cure, and an allowance of its own in the log.

use serde::{Deserialize, Serialize};

use crate::TlsDenied;

/// The admin API and the log show these names.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum RefusalCode {
    NoSuchExport,
    OtherListener,
    HostNotListed,
    NoSuchVolume,
    NoKey,
    WrongKey,
    NoControllerKey,
    WrongControllerKey,
    AuthenticationFailed,
    TlsRequired,
    TlsOff,
    NoTlsKey,
    WrongTlsKey,
    TlsIdentity,
    TlsFailed,
    WrongPort,
    WrongRoute,
    MtuTooLarge,
    RdmaFailed,
    StaleController,
    NoSuchAccessKey,
    WrongSecret,
    ClockSkew,
    AccessDenied,
    NoSuchBucket,
    NoSpace,
    RdmaDeclined,
    PlainHttp,
    HttpsOff,
    CertificateRejected,
    NoToken,
    WrongToken,
    ReadOnlyToken,
    ForeignOrigin,
    WrongProtocol,
    Malformed,
    Unsupported,
    TimedOut,
    NotReady,
    NoRoom,
}

impl From<TlsDenied> for RefusalCode {
    fn from(denied: TlsDenied) -> Self {
        match denied {
            TlsDenied::ListenerRequires | TlsDenied::HostRequires => Self::TlsRequired,
            TlsDenied::ListenerOff => Self::TlsOff,
            TlsDenied::NoKey => Self::NoTlsKey,
        }
    }
}

/// Whether a connection's first four bytes or more begin an HTTP request. `PRI` is HTTP/2's preface.
pub fn is_http(first_bytes: &[u8]) -> bool {
    let methods = [b"GET ", b"PUT ", b"HEAD", b"POST", b"DELE", b"OPTI", b"PATC", b"PRI "];
    first_bytes.first_chunk::<4>().is_some_and(|start| methods.contains(&start))
}
