//! TLS 1.3 with pre-shared keys for NVMe/TCP, both sides. The protocol and its cryptography are s2n-tls's.
//!
//! A [`Handshake`] allocates and computes, so the target runs it in control. It leaves a [`Session`], which may go to
//! another process, and there becomes the [`RecordLayer`] that a core uses. That does no I/O of its own.

mod driver;
mod handshake;
mod hello;
mod records;
mod session;
#[cfg(test)]
mod tests;

pub use handshake::{Handshake, HandshakeError, HostKeys};
pub use hello::{HelloError, is_handshake};
pub use records::{Ciphertext, RecordError, RecordLayer, sealed_bytes_max};
pub use session::{Peer, Session, SetupError};
