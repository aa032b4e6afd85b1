//! DH-HMAC-CHAP, NVMe's in-band authentication. Direct and RPC sessions carry the same messages.
//!
//! The controller's side is an [`Authenticator`], and the host's is [`prove`]. `docs/reference/security.md` says what it protects.

mod access;
mod controller;
mod group;
mod hash;
mod host;
mod key;
mod message;
mod refusal;
#[cfg(test)]
mod tests;
mod tls;
mod transcript;

pub use access::{AccessDenied, AccessList, check_access};
pub use controller::{Authenticator, Rejection, Step};
pub use host::{AuthError, prove};
pub use key::{Key, KeyError, Keys};
pub use message::{FailureReason, MESSAGE_BYTES_MAX};
pub use refusal::{RefusalCode, is_http};
pub use tls::{
    Derivation, HostTlsKey, IdentityError, Psk, PskIdentity, TlsDenied, TlsKey, TlsKeyError, TlsKeyId,
    TlsMode, check_tls,
};
pub use transcript::Names;

fn random(length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    // Up to 256 bytes come whole.
    rustix::io::retry_on_intr(|| {
        rustix::rand::getrandom(&mut bytes[..], rustix::rand::GetRandomFlags::empty())
    })
    .expect("Linux has had getrandom since 3.17");
    bytes
}

/// Zero means that there is none.
fn sequence_number() -> u32 {
    random(4).first_chunk().map_or(1, |bytes| u32::from_le_bytes(*bytes).max(1))
}
