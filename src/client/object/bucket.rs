use std::fmt;
use std::io::Read;
use std::sync::Mutex;

use rocewell_digest::{Algorithm, Checksum};
use rocewell_engine::Span;
use rocewell_fabric::Access;
use rocewell_wire::s3rdma::header;
use ureq::Body;
use ureq::http::{Method, Response};

use super::channel::Channels;
use super::http::{Call, Http, HttpError, stated, text};
use super::{Options, Url};
use crate::lock::lock;
use crate::{Buffer, Error, ErrorKind, Memory};

/// A channel that has expired or failed is replaced once within a call.
const CHANNELS_A_CALL: usize = 2;

/// One bucket of an S3 server. Each call blocks. Threads may share it, and up to 64 transfers then share its
/// channel.
///
/// ```
/// # let (_appliance, url, access_key, secret) = support::example::start_with_bucket();
/// use rocewell::Memory;
/// use rocewell::object::{Bucket, Options};
///
/// let memory = Memory::new(1 << 20)?;
/// let bucket = Bucket::open(&url, &memory, &Options::new(access_key, secret))?;
/// let mut buffer = memory.buffer(4096)?;
/// buffer[..11].copy_from_slice(b"hello world");
/// bucket.put("greeting", &buffer, 11)?;
///
/// let got = bucket.get("greeting", 6, &mut buffer)?;
/// assert_eq!(&buffer[..got.bytes], b"world");
/// assert!(got.by_rdma);
/// # Ok::<(), rocewell::Error>(())
/// ```
pub struct Bucket {
    http: Http,
    /// `None` unless the URL asks for RDMA.
    channels: Option<Mutex<Channels>>,
    memory: Memory,
}

/// What a get or a put did.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Transfer {
    /// How many bytes moved, from the buffer's start.
    pub bytes: usize,
    /// Of the whole object.
    pub object_size: u64,
    /// Without quotes. If two gets give the same, they read the same object.
    pub etag: String,
    /// Whether it was made on a channel.
    pub by_rdma: bool,
}

impl Bucket {
    /// Checks that the bucket is there and may be read. If the [URL](Url) asks for RDMA, it also registers the
    /// memory and opens a channel, if it can.
    pub fn open(url: &str, memory: &Memory, options: &Options) -> Result<Self, Error> {
        let url: Url = url.parse()?;
        if options.requires_rdma && !url.wants_rdma() {
            return Err(Error::invalid(
                "RDMA is required, so the URL must begin with s3+rdma:// or s3+rdma+https://",
            ));
        }
        let channels = url.wants_rdma().then(Mutex::default);
        let bucket = Self { http: Http::new(url, options.clone())?, channels, memory: memory.clone() };
        memory.admit(Some(bucket.http.address), options.timeout)?;
        let path = bucket.http.bucket_path();
        // The refusal of a HEAD has no body to name its cause.
        bucket.http.send(&Call::new(Method::HEAD, &path)).or_else(|failure| match failure.answer {
            Some(_) => bucket.http.send(&Call::new(Method::GET, &path)),
            None => Err(failure),
        })?;
        match bucket.channels.as_ref().map(|channels| lock(channels).get(&bucket.http, memory)) {
            Some(Err(error)) if options.requires_rdma => Err(error),
            _ => Ok(bucket),
        }
    }

    /// Fills the buffer with an object's bytes from `offset` on, or as many as there are. After an error, the
    /// buffer may hold some of them.
    pub fn get(&self, key: &str, offset: u64, buffer: &mut Buffer) -> Result<Transfer, Error> {
        let (path, span) = (self.http.path_of(key)?, self.span_of(buffer, buffer.len())?);
        if buffer.is_empty() {
            return self.get_nothing(&path, offset);
        }
        let range =
            format!("bytes={offset}-{}", offset.saturating_add(span.len() as u64 - 1).min(i64::MAX as u64));
        let call = Call { load: span.len(), ..Call::new(Method::GET, &path) }.with("range", range);
        let (mut response, by_rdma) = match self.perform(call, span, &[]) {
            Err(HttpError { answer: Some((416, _)), error }) => {
                // It may have grown since.
                return Some(self.get_nothing(&path, offset)?)
                    .filter(|got| got.object_size == offset)
                    .ok_or(error);
            }
            outcome => outcome?,
        };
        let (bytes, object_size) = stated(&response, "content-range", |text| {
            let (range, size) = text.strip_prefix("bytes ")?.split_once('/')?;
            let (size, (first, last)) = (size.parse::<u64>().ok()?, range.split_once('-')?);
            let bytes = size.checked_sub(offset)?.min(span.len() as u64);
            (first.parse() == Ok(offset) && last.parse().ok() == (offset + bytes).checked_sub(1))
                .then_some((bytes as usize, size))
        })?;
        if by_rdma {
            check_moved(&response, bytes)?;
        } else {
            let mut body = response.body_mut().as_reader();
            // Reading on to the end lets the connection be used again.
            body.read_exact(&mut buffer[..bytes])
                .and_then(|()| body.read(&mut [0]))
                .map_err(|error| self.http.broken(error))?;
        }
        Ok(Transfer { bytes, object_size, etag: etag(&response), by_rdma })
    }

    fn get_nothing(&self, path: &str, offset: u64) -> Result<Transfer, Error> {
        let response = self.http.send(&Call::new(Method::HEAD, path))?;
        match stated(&response, "content-length", |text| text.parse().ok())? {
            size if size < offset => {
                Err(Error::invalid(format!("the offset {offset} is past the object's {size} bytes")))
            }
            object_size => Ok(Transfer { bytes: 0, object_size, etag: etag(&response), by_rdma: false }),
        }
    }

    /// Stores the buffer's first `length` bytes, up to 5 GiB, as an object. The server checks them against a
    /// CRC, and has made them durable when this returns. After an error, the key has its old object or the new.
    pub fn put(&self, key: &str, buffer: &Buffer, length: usize) -> Result<Transfer, Error> {
        let (path, span) = (self.http.path_of(key)?, self.span_of(buffer, length)?);
        let Checksum { algorithm, value } = Checksum::of(Algorithm::Crc64nvme, &buffer[..length]);
        let call = Call { load: length, ..Call::new(Method::PUT, &path) }.with(algorithm.header(), value);
        let (response, by_rdma) = self.perform(call, span, &buffer[..length])?;
        if by_rdma {
            check_moved(&response, length)?;
        }
        Ok(Transfer { bytes: length, object_size: length as u64, etag: etag(&response), by_rdma })
    }

    /// Of an object, in bytes.
    pub fn size(&self, key: &str) -> Result<u64, Error> {
        Ok(self.get_nothing(&self.http.path_of(key)?, 0)?.object_size)
    }

    /// It is no error if there is no such object.
    pub fn delete(&self, key: &str) -> Result<(), Error> {
        Ok(self.http.send(&Call::new(Method::DELETE, &self.http.path_of(key)?)).map(drop)?)
    }

    /// For people: what moves the data just now, and why that is not RDMA if it was to be.
    pub fn transport(&self) -> String {
        let of_channels = self.channels.as_ref().map(|channels| lock(channels).transport(&self.http));
        of_channels.unwrap_or_else(|| self.http.protocol().to_owned())
    }

    fn span_of(&self, buffer: &Buffer, length: usize) -> Result<Span, Error> {
        if !buffer.is_empty() && !self.memory.has(buffer) {
            return Err(Error::invalid("the buffer is not from the bucket's memory"));
        }
        buffer
            .span()
            .get(0, length)
            .ok_or_else(|| Error::invalid(format!("the buffer has fewer than {length} bytes")))
    }

    /// Moves `span` on a channel, or else sends `body`. Returns whether it was on a channel.
    fn perform<'a>(
        &self,
        mut call: Call<'a>,
        span: Span,
        body: &'a [u8],
    ) -> Result<(Response<Body>, bool), HttpError> {
        if let Some(channels) = &self.channels {
            match self.on_channel(channels, &mut call, span)? {
                Ok(response) => return Ok((response, true)),
                Err(obstacle) if self.http.options.requires_rdma => return Err(obstacle.into()),
                Err(_) => {}
            }
        }
        Ok((self.http.send(&Call { body, ..call })?, false))
    }

    /// The inner error is RDMA's, so HTTP may still work. The server is done with `span` when this returns.
    fn on_channel(
        &self,
        channels: &Mutex<Channels>,
        call: &mut Call<'_>,
        span: Span,
    ) -> Result<Result<Response<Body>, Error>, HttpError> {
        let mut attempts = 0;
        loop {
            let access = if call.method == Method::PUT { Access::REMOTE_READ } else { Access::REMOTE_WRITE };
            let channel = lock(channels).get(&self.http, &self.memory);
            let lent = channel.and_then(|channel| Ok((channel.lend(span, access)?, channel)));
            let ((descriptor, _key), channel) = match lent {
                Ok(lent) => lent,
                Err(obstacle) => return Ok(Err(obstacle)),
            };
            call.headers.push((header::TOKEN, descriptor.to_string()));
            let outcome = self.http.send(call);
            call.headers.pop();
            let failure = match outcome {
                Ok(response) if text(&response, header::BYTES).is_some() => {
                    lock(channels).note_success();
                    return Ok(Ok(response));
                }
                Ok(_) => Error::new(ErrorKind::Protocol, "the server ignored the RDMA token").into(),
                Err(failure) => failure,
            };
            match failure.answer.as_ref().map(|(status, code)| (*status, code.as_str())) {
                Some((429, _)) => return Ok(Err(failure.error)),
                Some((_, "NoSuchRdmaSession" | "RdmaServiceUnavailable" | "RdmaTransferFailed")) => {}
                Some((..500, _) | (_, "InternalError" | "InsufficientStorage" | "ServiceUnavailable")) => {
                    return Err(failure);
                }
                _ => {}
            }
            channel.destroy_queue_pair();
            attempts += 1;
            // The server may still be at work on it, so it is for the caller to try again.
            if failure.error.kind() == ErrorKind::TimedOut {
                return Err(failure);
            } else if attempts == CHANNELS_A_CALL {
                lock(channels).pause(&failure.error);
                return Ok(Err(failure.error));
            }
        }
    }
}

fn check_moved(response: &Response<Body>, bytes: usize) -> Result<(), Error> {
    stated(response, header::BYTES, |text| (text.parse() == Ok(bytes)).then_some(()))
}

fn etag(response: &Response<Body>) -> String {
    text(response, "etag").unwrap_or_default().trim_matches('"').to_owned()
}

impl Drop for Bucket {
    fn drop(&mut self) {
        self.channels.iter().for_each(|channels| lock(channels).close(&self.http));
    }
}

impl fmt::Debug for Bucket {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "Bucket({}{})", self.http.address, self.http.bucket_path())
    }
}
