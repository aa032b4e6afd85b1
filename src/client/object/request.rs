//! What goes into a [queue](super::Queue), and what comes out.

use std::fmt;

use super::{Bucket, Transfer};
use crate::Error;

/// One operation on an object. It owns its buffer until that comes back in its [`Completion`].
#[must_use]
pub struct Request<B> {
    pub(super) tag: u64,
    key: String,
    etag: Option<String>,
    operation: Operation<B>,
}

enum Operation<B> {
    Get { buffer: B, bytes: fn(&mut B) -> &mut [u8], offset: u64 },
    Put { buffer: B, bytes: fn(&B) -> &[u8] },
    Stat,
    Delete,
}

/// A request that is over. The server reaches its buffer no more, unless that is registered.
#[non_exhaustive]
pub struct Completion<B> {
    /// The request's.
    pub tag: u64,
    /// The object's.
    pub key: String,
    /// That of a get or a put.
    pub buffer: Option<B>,
    /// A stat tells the object's size and ETag. A delete tells nothing.
    pub result: Result<Transfer, Error>,
}

/// A request that a queue did not take.
#[non_exhaustive]
pub struct Refused<B> {
    /// Mostly [`QueueFull`](crate::ErrorKind::QueueFull).
    pub error: Error,
    /// It may be submitted again.
    pub request: Request<B>,
}

impl<B> Request<B> {
    fn new(key: impl Into<String>, operation: Operation<B>) -> Self {
        Self { tag: 0, key: key.into(), etag: None, operation }
    }

    /// As [`Bucket::get_into`].
    pub fn get(key: impl Into<String>, offset: u64, buffer: B) -> Self
    where
        B: AsMut<[u8]>,
    {
        Self::new(key, Operation::Get { buffer, bytes: B::as_mut, offset })
    }

    /// As [`Bucket::put_from`].
    pub fn put(key: impl Into<String>, buffer: B) -> Self
    where
        B: AsRef<[u8]>,
    {
        Self::new(key, Operation::Put { buffer, bytes: B::as_ref })
    }

    /// Fails as [`NotFound`](crate::ErrorKind::NotFound) if there is no such object.
    pub fn stat(key: impl Into<String>) -> Self {
        Self::new(key, Operation::Stat)
    }

    /// As [`Bucket::delete`].
    pub fn delete(key: impl Into<String>) -> Self {
        Self::new(key, Operation::Delete)
    }

    /// Makes a get or a stat fail as [`Changed`](crate::ErrorKind::Changed) if the object has another ETag.
    pub fn if_match(self, etag: impl Into<String>) -> Self {
        Self { etag: Some(etag.into()), ..self }
    }

    /// Any number, which its completion repeats. The default is 0.
    pub fn tag(self, tag: u64) -> Self {
        Self { tag, ..self }
    }

    pub(super) fn perform(&mut self, bucket: &Bucket) -> Result<Transfer, Error> {
        let (key, etag) = (&self.key, self.etag.as_deref());
        match &mut self.operation {
            Operation::Get { buffer, bytes, offset } => {
                bucket.connection()?.get(key, etag, *offset, bytes(buffer))
            }
            Operation::Stat => bucket.connection()?.get(key, etag, 0, &mut []),
            _ if etag.is_some() => Err(Error::invalid("only a get or a stat can be tied to an ETag")),
            Operation::Put { buffer, bytes } => bucket.put_from(key, bytes(buffer)),
            Operation::Delete => bucket.delete(key).map(|()| Transfer {
                bytes: 0,
                object_size: 0,
                etag: String::new(),
                by_rdma: false,
            }),
        }
    }

    pub(super) fn complete(self, result: Result<Transfer, Error>) -> Completion<B> {
        let buffer = match self.operation {
            Operation::Get { buffer, .. } | Operation::Put { buffer, .. } => Some(buffer),
            Operation::Stat | Operation::Delete => None,
        };
        Completion { tag: self.tag, key: self.key, buffer, result }
    }
}

impl<B> From<Refused<B>> for Error {
    fn from(refused: Refused<B>) -> Self {
        refused.error
    }
}

impl<B> fmt::Debug for Request<B> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "Request({}, {:?})", self.tag, self.key)
    }
}

impl<B> fmt::Debug for Completion<B> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "Completion({}, {:?}, {:?})", self.tag, self.key, self.result)
    }
}

impl<B> fmt::Debug for Refused<B> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "Refused({:?}, {:?})", self.request, self.error)
    }
}
