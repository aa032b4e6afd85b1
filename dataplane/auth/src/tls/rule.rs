//! The one rule for whether a connection must use TLS. It lets a host in, and cuts it off when that changes.

use serde::{Deserialize, Serialize};

/// A listener's. It is off on all but NVMe/TCP's.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum TlsMode {
    #[default]
    Off,
    Optional,
    Required,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum TlsDenied {
    #[error("the listener requires TLS, and the host connected in the clear")]
    ListenerRequires,
    #[error("it has a TLS key, and connected in the clear")]
    HostRequires,
    #[error("the listener has TLS off")]
    ListenerOff,
    #[error("it has no TLS key here")]
    NoKey,
}

/// Discovery is where a host learns that it must use TLS, so only the listener can require it there.
pub fn check_tls(
    listener: TlsMode,
    has_key: bool,
    uses_tls: bool,
    is_discovery: bool,
) -> Result<(), TlsDenied> {
    match (uses_tls, listener) {
        (false, TlsMode::Required) => Err(TlsDenied::ListenerRequires),
        (false, _) if has_key && !is_discovery => Err(TlsDenied::HostRequires),
        (true, TlsMode::Off) => Err(TlsDenied::ListenerOff),
        (true, _) if !has_key => Err(TlsDenied::NoKey),
        _ => Ok(()),
    }
}
