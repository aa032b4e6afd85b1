//! Secrets, in the text that `nvme gen-dhchap-key` prints.

use std::fmt;
use std::str::FromStr;

use base64_simd::STANDARD;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::hash::Hash;

const PREFIX: &str = "DHHC-1:";

/// None of them quotes the text.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum KeyError {
    #[error("a key looks like DHHC-1:00:...: and comes from `nvme gen-dhchap-key`")]
    Form,
    #[error("a key has 32, 48 or 64 bytes, and this has {0}")]
    Length(usize),
    #[error("the key's checksum is wrong; was it copied whole?")]
    Checksum,
}

/// It has no `Display`, and its `Debug` shows nothing. Only serialising gives it away.
#[derive(Clone, PartialEq, Eq)]
pub struct Key {
    /// Binds the secret to its holder's name.
    pub(crate) transform: Option<Hash>,
    pub(crate) secret: Vec<u8>,
}

/// What a host proves, and what it may ask the controller to prove in return.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Keys {
    pub host: Key,
    pub controller: Option<Key>,
}

impl Key {
    pub fn random() -> Self {
        Self { transform: None, secret: crate::random(32) }
    }

    /// What the holder of this name computes its responses with.
    pub(crate) fn for_name(&self, name: &str) -> Vec<u8> {
        let bind = |hash: Hash| hash.hmac(&self.secret, &[name.as_bytes(), b"NVMe-over-Fabrics"]);
        self.transform.map_or_else(|| self.secret.clone(), bind)
    }

    /// Keys for TLS have the same text, with another prefix. `fits` takes the transform and the secret's length.
    pub(crate) fn parse(
        prefix: &str,
        text: &str,
        fits: fn(Option<Hash>, usize) -> bool,
    ) -> Result<Self, KeyError> {
        let text = text.trim_start_matches('\u{feff}').trim();
        let fields = text.strip_prefix(prefix).and_then(|rest| rest.strip_suffix(':')?.split_once(':'));
        let (hash, encoded) = fields.ok_or(KeyError::Form)?;
        let transform = match hash.as_bytes() {
            b"00" => None,
            [b'0', digit] => Some(Hash::from_id(digit.wrapping_sub(b'0')).ok_or(KeyError::Form)?),
            _ => return Err(KeyError::Form),
        };
        let decoded = STANDARD.decode_to_vec(encoded).map_err(|_| KeyError::Form)?;
        let (secret, checksum) = decoded.split_last_chunk().ok_or(KeyError::Form)?;
        if !fits(transform, secret.len()) {
            return Err(KeyError::Length(secret.len()));
        }
        if crc32fast::hash(secret) != u32::from_le_bytes(*checksum) {
            return Err(KeyError::Checksum);
        }
        Ok(Self { transform, secret: secret.to_vec() })
    }

    pub(crate) fn to_text(&self, prefix: &str) -> String {
        let encoded = STANDARD
            .encode_to_string([&self.secret[..], &crc32fast::hash(&self.secret).to_le_bytes()].concat());
        format!("{prefix}{:02}:{encoded}:", self.transform.map_or(0, |hash| hash as u8))
    }
}

impl FromStr for Key {
    type Err = KeyError;

    fn from_str(text: &str) -> Result<Self, KeyError> {
        Self::parse(PREFIX, text, |_, length| matches!(length, 32 | 48 | 64))
    }
}

impl fmt::Debug for Key {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("Key")
    }
}

impl Serialize for Key {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&self.to_text(PREFIX))
    }
}

impl<'de> Deserialize<'de> for Key {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer)?.parse().map_err(serde::de::Error::custom)
    }
}
