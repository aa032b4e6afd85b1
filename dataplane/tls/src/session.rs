//! What a handshake leaves, and the library's settings.

use std::fmt;

use rocewell_auth::TlsKeyId;
use s2n_tls::config::{Builder, Config};
use s2n_tls::connection::Connection;
use s2n_tls::enums::{Mode, SerializationVersion};
use s2n_tls::error::Error;
use s2n_tls::security::Policy;
use serde::{Deserialize, Serialize};

/// The library's name for TLS 1.3 alone, with AES-GCM first, and X25519, P-256 or P-384.
const POLICY: &str = "CloudFront-TLS-1-3-2025-no-pq";

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("cannot set TLS up: {0}")]
pub struct SetupError(&'static str);

impl From<Error> for SetupError {
    fn from(error: Error) -> Self {
        Self(error.message())
    }
}

/// The names in the PSK identity. A connection may use no others.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Peer {
    pub host: String,
    pub subsystem: String,
    /// Which key the host has proved. Only the controller's side has it.
    pub key: Option<TlsKeyId>,
}

/// It has the traffic keys. It cannot be cloned, as two users would repeat each other's nonces.
#[derive(Serialize, Deserialize)]
pub struct Session {
    pub peer: Peer,
    /// By its name in RFC 8446.
    pub cipher_suite: String,
    pub(crate) is_host: bool,
    pub(crate) state: Vec<u8>,
}

impl fmt::Debug for Session {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Session").field("peer", &self.peer).finish_non_exhaustive()
    }
}

pub(crate) fn settings() -> Result<Builder, Error> {
    let mut builder = Config::builder();
    builder
        .set_security_policy(&Policy::from_version(POLICY)?)?
        // No certificate can stand in for the key.
        .with_system_certs(false)?
        // The library would sleep after a bad record, to hide timings of CBC, which TLS 1.3 does not have.
        .set_max_blinding_delay(0)?
        .set_serialization_version(SerializationVersion::V1)?;
    Ok(builder)
}

pub(crate) fn connection(
    is_host: bool,
    config: &Result<Config, SetupError>,
) -> Result<Connection, SetupError> {
    let mut connection = Connection::new(if is_host { Mode::Client } else { Mode::Server });
    connection.set_config(config.clone()?)?;
    Ok(connection)
}
