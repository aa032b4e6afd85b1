//! An object whose length is not known beforehand.

use std::{fmt, io};

use super::options::{PART_BYTES_MAX, PARTS_MAX};
use super::{Bucket, Multipart, Transfer};
use crate::{Error, ErrorKind};

/// The parts double in size after each so many, so that even those of 5 MiB reach 4.8 TiB.
const PARTS_OF_A_SIZE: u32 = PARTS_MAX / 10;

/// Stores an object piece by piece, and holds up to [one part](super::Options::part_size) of it in memory. Nothing
/// shows under the key before [`finish`](Self::finish). Dropping it aborts the upload.
///
/// ```
/// # let (_appliance, url, access_key, secret) = support::example::start_with_bucket();
/// # use rocewell::object::{Bucket, Options};
/// # let bucket = Bucket::connect(&url, &Options::new(access_key, secret))?;
/// let mut writer = bucket.writer("log")?;
/// std::io::copy(&mut &b"from any reader"[..], &mut writer)?;
/// assert_eq!(writer.finish()?.object_size, 15);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct Writer {
    bucket: Bucket,
    key: String,
    first_part_size: usize,
    /// Whether that is enough for all of it.
    is_size_known: bool,
    /// From the first whole part on.
    upload: Option<Multipart>,
    parts_sent: u32,
    unsent: Vec<u8>,
    length: u64,
    failure: Option<Error>,
}

impl Writer {
    pub(super) fn new(bucket: Bucket, key: &str) -> Result<Self, Error> {
        let http = &bucket.connection()?.http;
        http.path_of(key)?;
        let (key, first_part_size) = (key.to_owned(), http.options.part_size);
        Ok(Self {
            bucket,
            key,
            first_part_size,
            is_size_known: false,
            upload: None,
            parts_sent: 0,
            unsent: Vec::new(),
            length: 0,
            failure: None,
        })
    }

    /// Before the first bytes, and for at most `size` of them. Otherwise the parts, and so the memory that it holds,
    /// double after each thousand.
    pub fn expecting(self, size: u64) -> Result<Self, Error> {
        if self.length > 0 {
            return Err(Error::invalid("a writer is told its size before its first bytes"));
        }
        let first_part_size = self.bucket.connection()?.http.options.part_size_for(size);
        Ok(Self { first_part_size, is_size_known: true, ..self })
    }

    /// Whole parts go straight from `bytes`, and the rest is kept for later. After an error, every call fails.
    pub fn append(&mut self, bytes: &[u8]) -> Result<(), Error> {
        if let Some(failure) = &self.failure {
            return Err(failure.clone());
        }
        let outcome = self.take(bytes);
        self.failure = outcome.clone().err();
        outcome
    }

    fn take(&mut self, mut bytes: &[u8]) -> Result<(), Error> {
        while !bytes.is_empty() {
            let doublings = if self.is_size_known { 0 } else { self.parts_sent / PARTS_OF_A_SIZE };
            let part_size = (self.first_part_size << doublings).min(PART_BYTES_MAX);
            let piece;
            (piece, bytes) = bytes.split_at(bytes.len().min(part_size - self.unsent.len()));
            if piece.len() == part_size {
                self.send(piece)?;
            } else {
                self.unsent
                    .try_reserve(piece.len())
                    .map_err(|error| Error::new(ErrorKind::OutOfMemory, error))?;
                self.unsent.extend_from_slice(piece);
                if self.unsent.len() == part_size {
                    self.send_unsent()?;
                }
            }
            self.length += piece.len() as u64;
        }
        Ok(())
    }

    fn send_unsent(&mut self) -> Result<(), Error> {
        let part = std::mem::take(&mut self.unsent);
        self.send(&part)?;
        self.unsent = part;
        self.unsent.clear();
        Ok(())
    }

    fn send(&mut self, part: &[u8]) -> Result<(), Error> {
        let upload = match &self.upload {
            Some(upload) => upload,
            None => self.upload.insert(self.bucket.multipart(&self.key)?),
        };
        self.parts_sent += 1;
        upload.put_part(self.parts_sent, part).map(drop)
    }

    /// How many bytes it has been given.
    pub fn length(&self) -> u64 {
        self.length
    }

    /// Makes the object, durably. One that is smaller than a part takes a single put.
    pub fn finish(mut self) -> Result<Transfer, Error> {
        self.failure.take().map_or(Ok(()), Err)?;
        if self.upload.is_some() && !self.unsent.is_empty() {
            self.send_unsent()?;
        }
        self.upload.take().map_or_else(|| self.bucket.put_from(&self.key, &self.unsent), Multipart::complete)
    }

    /// As dropping it, but tells whether the parts could be deleted.
    pub fn abort(self) -> Result<(), Error> {
        self.upload.map_or(Ok(()), Multipart::abort)
    }
}

impl io::Write for Writer {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.append(bytes)?;
        Ok(bytes.len())
    }

    /// Does nothing: only [`finish`](Self::finish) stores the object.
    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl fmt::Debug for Writer {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "Writer({:?}, {} bytes)", self.key, self.length)
    }
}
