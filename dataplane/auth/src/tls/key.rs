//! Keys, in the text that `nvme gen-tls-key` prints (NVMe over TCP specification, PSK interchange format).

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::hash::Hash;
use crate::key::{Key, KeyError};

const PREFIX: &str = "NVMeTLSkey-1:";

/// None of them quotes the text.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum TlsKeyError {
    #[error("a TLS key looks like NVMeTLSkey-1:01:...: and comes from `nvme gen-tls-key`")]
    Form,
    #[error("a TLS key has 32 bytes for SHA-256 (01) or 48 for SHA-384 (02), and this has {0}")]
    Length(usize),
    #[error("the key's checksum is wrong; was it copied whole?")]
    Checksum,
}

/// The specification's configured PSK. It has no `Display`, and its `Debug` shows nothing. Only serialising gives it
/// away.
#[derive(Clone, PartialEq, Eq)]
pub struct TlsKey(pub(super) Key);

/// How a host lays out the labels of the two HKDF steps.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Derivation {
    /// As RFC 8446, section 7.1 has it.
    #[default]
    Standard,
    /// As libnvme did before 1.15, and does with `--compat`.
    Compat,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct HostTlsKey {
    pub key: TlsKey,
    /// For an identity that does not tell.
    pub derivation: Derivation,
}

/// Tells one key from another, and reveals nothing of it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TlsKeyId([u8; 32]);

impl TlsKey {
    pub fn id(&self) -> TlsKeyId {
        let transform = self.0.transform.map_or(0, |hash| hash as u8);
        let mac = Hash::Sha256.hmac(&self.0.secret, &[b"rocewell TLS key id", &[transform]]);
        TlsKeyId(mac.try_into().expect("SHA-256 gives 32 bytes"))
    }

    pub(super) fn hash(&self) -> Hash {
        if self.0.secret.len() == Hash::Sha256.length() { Hash::Sha256 } else { Hash::Sha384 }
    }
}

impl FromStr for TlsKey {
    type Err = TlsKeyError;

    fn from_str(text: &str) -> Result<Self, TlsKeyError> {
        let fits = |transform: Option<Hash>, length| {
            matches!(length, 32 | 48) && transform.is_none_or(|hash| hash.length() == length)
        };
        Key::parse(PREFIX, text, fits).map(Self).map_err(|error| match error {
            KeyError::Form => TlsKeyError::Form,
            KeyError::Length(length) => TlsKeyError::Length(length),
            KeyError::Checksum => TlsKeyError::Checksum,
        })
    }
}

impl fmt::Debug for TlsKey {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("TlsKey")
    }
}

impl Serialize for TlsKey {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&self.0.to_text(PREFIX))
    }
}

impl<'de> Deserialize<'de> for TlsKey {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer)?.parse().map_err(serde::de::Error::custom)
    }
}
