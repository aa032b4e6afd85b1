//! One get or put: on a channel if it can be, and else with the request.

use std::io::Read;
use std::sync::Arc;

use rocewell_digest::{Algorithm, Checksum};
use rocewell_wire::s3rdma::header;
use ureq::Body;
use ureq::http::{Method, Response};

use super::channel::Channels;
use super::http::{Call, Http, HttpError, etag, stated, text};
use super::registry::{Bytes, Registry};
use crate::{Error, ErrorKind};

/// A channel that has expired or failed is replaced once within a call.
const CHANNELS_A_CALL: usize = 2;
/// How often a call begins again because another's interruption has ended their channel.
const RESTARTS_MAX: usize = 8;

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

/// What the clones of a bucket share.
pub(super) struct Connection {
    pub http: Http,
    /// `None` unless the URL asks for RDMA.
    pub channels: Option<Channels>,
    pub registry: Arc<Registry>,
}

impl Connection {
    pub fn get(
        &self,
        key: &str,
        wanted: Option<&str>,
        offset: u64,
        buffer: &mut [u8],
    ) -> Result<Transfer, Error> {
        let (path, room) = (self.http.path_of(key)?, buffer.len());
        let head = || Call::new(Method::HEAD, &path).if_match(wanted);
        if buffer.is_empty() {
            return self.get_nothing(&head()?, offset);
        }
        let range = format!("bytes={offset}-{}", offset.saturating_add(room as u64 - 1).min(i64::MAX as u64));
        let mut call =
            Call { load: room, ..Call::new(Method::GET, &path) }.with("range", range).if_match(wanted)?;
        let outcome = match self.on_channel(&mut call, Bytes::Target(buffer)).transpose() {
            Some(outcome) => outcome.map(|response| (response, true)),
            None => self.http.send(&call).map(|response| (response, false)),
        };
        let (mut response, by_rdma) = match outcome {
            Err(HttpError { answer: Some((416, _)), error }) => {
                // It may have grown since.
                return Some(self.get_nothing(&head()?, offset)?)
                    .filter(|got| got.object_size == offset)
                    .ok_or(error);
            }
            outcome => outcome?,
        };
        let (bytes, object_size) = stated(&response, "content-range", |text| {
            let (range, size) = text.strip_prefix("bytes ")?.split_once('/')?;
            let (size, (first, last)) = (size.parse::<u64>().ok()?, range.split_once('-')?);
            let bytes = size.checked_sub(offset)?.min(room as u64);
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

    fn get_nothing(&self, head: &Call<'_>, offset: u64) -> Result<Transfer, Error> {
        let response = self.http.send(head)?;
        match stated(&response, "content-length", |text| text.parse().ok())? {
            size if size < offset => {
                Err(Error::invalid(format!("the offset {offset} is past the object's {size} bytes")))
            }
            object_size => Ok(Transfer { bytes: 0, object_size, etag: etag(&response), by_rdma: false }),
        }
    }

    /// `call` names an object or a part. Also returns the bytes' CRC.
    pub fn put(&self, call: Call<'_>, bytes: &[u8]) -> Result<(Transfer, String), Error> {
        let Checksum { algorithm, value } = Checksum::of(Algorithm::Crc64nvme, bytes);
        let mut call = Call { load: bytes.len(), ..call }.with(algorithm.header(), &value);
        let (response, by_rdma) = match self.on_channel(&mut call, Bytes::Source(bytes))? {
            Some(response) => check_moved(&response, bytes.len()).map(|()| (response, true))?,
            None => (self.http.send(&Call { body: bytes, ..call })?, false),
        };
        Ok((
            Transfer { bytes: bytes.len(), object_size: bytes.len() as u64, etag: etag(&response), by_rdma },
            value,
        ))
    }

    /// `None` if HTTP is to move the bytes. The server is done with them when this returns.
    fn on_channel(
        &self,
        call: &mut Call<'_>,
        mut bytes: Bytes<'_>,
    ) -> Result<Option<Response<Body>>, HttpError> {
        let Some(channels) = &self.channels else { return Ok(None) };
        let ((span, access), mut attempts, mut restarts) = (bytes.span(), 0, 0);
        let obstacle = loop {
            let lent =
                channels.get(&self.http).and_then(|channel| channel.lend(span, access, &self.registry));
            let loan = match lent {
                Ok(loan) => loan,
                Err(obstacle) => break obstacle,
            };
            call.headers.push((header::TOKEN, loan.descriptor.to_string()));
            let outcome = self.http.send(call);
            call.headers.pop();
            let failure = match outcome {
                Ok(response) if text(&response, header::BYTES).is_some() => {
                    channels.note_success();
                    return Ok(Some(response));
                }
                Ok(_) => Error::new(ErrorKind::Protocol, "the server ignored the RDMA token").into(),
                Err(failure) => failure,
            };
            match failure.answer.as_ref().map(|(status, code)| (*status, code.as_str())) {
                Some((429, _)) => break failure.error,
                Some((_, "NoSuchRdmaSession" | "RdmaServiceUnavailable" | "RdmaTransferFailed")) => {}
                Some((..500, _) | (_, "InternalError" | "InsufficientStorage" | "ServiceUnavailable")) => {
                    return Err(failure);
                }
                _ => {}
            }
            if failure.error.kind() == ErrorKind::Interrupted {
                loan.channel.abandon(&self.http);
                return Err(failure);
            }
            loan.channel.destroy_queue_pair();
            // Another call's interruption says nothing about the network.
            *(if loan.channel.is_abandoned() { &mut restarts } else { &mut attempts }) += 1;
            // The server may still be at work on it, so it is for the caller to try again.
            if failure.error.kind() == ErrorKind::TimedOut {
                return Err(failure);
            } else if attempts == CHANNELS_A_CALL {
                channels.pause(&failure.error);
                break failure.error;
            } else if restarts > RESTARTS_MAX {
                break Error::new(
                    ErrorKind::Disconnected,
                    "other calls' interruptions keep ending its channel",
                );
            }
        };
        self.tolerate(obstacle).map(|()| None).map_err(HttpError::from)
    }

    /// Fails unless HTTP may take over from RDMA, which has met this obstacle.
    pub fn tolerate(&self, obstacle: Error) -> Result<(), Error> {
        let is_final = self.http.options.requires_rdma || obstacle.kind() == ErrorKind::Interrupted;
        if is_final { Err(obstacle) } else { Ok(()) }
    }
}

fn check_moved(response: &Response<Body>, bytes: usize) -> Result<(), Error> {
    stated(response, header::BYTES, |text| (text.parse() == Ok(bytes)).then_some(()))
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.channels.iter().for_each(|channels| channels.close(&self.http));
    }
}
