//! What the index holds, as JSON. These are part of a bucket's format. A field with a default is one that format 1
//! lacks.

use std::time::SystemTime;

use bytes::Bytes;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::{Result, StoreError};
use crate::digest::{Algorithm, Checksum, Digests};

pub type BodyId = uuid::Uuid;

/// The names and values to answer with. Each character of a value stands for one byte.
pub type Headers = Vec<(String, String)>;

pub type Tags = Vec<(String, String)>;

/// In milliseconds since 1970, as all times here are.
pub fn now() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |time| time.as_millis() as u64)
}

pub fn encode(record: &impl Serialize) -> Vec<u8> {
    serde_json::to_vec(record).expect("a record is plain data")
}

pub fn decode<T: DeserializeOwned>(record: &[u8]) -> Result<T> {
    serde_json::from_slice(record).map_err(|_| StoreError::Damaged("a record of the index"))
}

/// A file, or a range of one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Body {
    pub id: BodyId,
    pub size: u64,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub slice: Option<Slice>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Slice {
    pub offset: u64,
    pub file_size: u64,
}

impl Body {
    pub fn offset(&self) -> u64 {
        self.slice.map_or(0, |slice| slice.offset)
    }

    pub fn file_size(&self) -> u64 {
        self.slice.map_or(self.size, |slice| slice.file_size)
    }
}

/// All that a listing needs, kept apart so that an object of many parts costs it no more.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Summary {
    pub size: u64,
    pub etag: String,
    pub modified: u64,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Object {
    pub summary: Summary,
    pub checksum: Option<Checksum>,
    pub headers: Headers,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub tags: Tags,
    /// One for each part. None if it has `content`.
    pub bodies: Vec<Body>,
    /// Of each part, if it was made of parts.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub part_digests: Vec<Digests>,
    /// The id of the multipart upload that made it.
    pub upload: Option<String>,
    /// All of a small object. In the index it follows the JSON and a zero byte, which JSON never has.
    #[serde(skip)]
    pub content: Option<Bytes>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Upload {
    pub initiated: u64,
    /// When it last got a part, or else began or was migrated.
    #[serde(default)]
    pub active: u64,
    pub headers: Headers,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub tags: Tags,
    pub algorithm: Option<Algorithm>,
    pub is_composite: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Part {
    pub body: Body,
    pub etag: String,
    pub checksum: Checksum,
    pub modified: u64,
}

impl Object {
    /// Without any bytes of the store's.
    pub fn described(summary: Summary, headers: Headers) -> Self {
        let (checksum, tags, bodies, part_digests, upload, content) = Default::default();
        Self { summary, checksum, headers, tags, bodies, part_digests, upload, content }
    }

    /// Each one's size, and its checksum if the object was made of parts. Any other object is its own one part.
    pub fn parts(&self) -> impl ExactSizeIterator<Item = (u64, Option<&Checksum>)> {
        (0..self.bodies.len().max(1)).map(|position| {
            let size = self.bodies.get(position).map_or(self.summary.size, |body| body.size);
            (size, self.part_digests.get(position).map(|digests| &digests.checksum))
        })
    }

    pub(super) fn digests_of_part(&self, position: usize) -> Option<Digests> {
        if self.summary.etag.contains('-') {
            return self.part_digests.get(position).cloned();
        }
        Some(Digests { etag: self.summary.etag.clone(), checksum: self.checksum.clone()? })
    }

    pub(super) fn encode(&self) -> Vec<u8> {
        let json = encode(self);
        match &self.content {
            Some(content) => [&json[..], &[0], content].concat(),
            None => json,
        }
    }

    pub(super) fn decode(record: &[u8]) -> Result<Self> {
        let mut pieces = record.splitn(2, |byte| *byte == 0);
        let object: Self = decode(pieces.next().unwrap_or_default())?;
        match pieces.next() {
            Some(content) if content.len() as u64 != object.summary.size => {
                Err(StoreError::Damaged("a record of the index"))
            }
            content => Ok(Self { content: content.map(Bytes::copy_from_slice), ..object }),
        }
    }
}
