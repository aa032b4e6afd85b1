//! What NVMe/TCP's TLS needs beside TLS itself: hosts' keys, the identities and pre-shared keys that come from them,
//! and the rule for who must use it.

mod identity;
mod key;
mod rule;
#[cfg(test)]
mod tests;

pub use identity::{IdentityError, Psk, PskIdentity};
pub use key::{Derivation, HostTlsKey, TlsKey, TlsKeyError, TlsKeyId};
pub use rule::{TlsDenied, TlsMode, check_tls};
