//! Makes a durable body of a request's bytes or of a copy, and holds it to all that the request says of it.

use std::ops::{ControlFlow, Range};
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures::StreamExt;
use hyper::StatusCode;
use hyper::header::HeaderMap;
use s3s::crypto::{Checksum as _, Md5};
use s3s::dto::StreamingBlob;
use s3s::{S3Error, S3Request, S3Result, s3_error};
use tokio::runtime::Handle;
use tokio::sync::Semaphore;
use tokio::time::timeout;

use super::budget::Resource;
use super::custom_error;
use super::exchange::Exchange;
use super::filter::Buffered;
use super::headers::text;
use super::rdma::Buffer;
use crate::Bucket;
use crate::digest::{self, Algorithm};
use crate::store::{Draft, Reader, Sealed};

/// How long a thread waits for more of a body before it leaves the waiting to the runtime.
const PAUSE_MAX: Duration = Duration::from_millis(10);
const TURN_TIME_MAX: Duration = Duration::from_millis(50);
/// A client that has sent less in a turn is too slow to wait for.
const TURN_BYTES_MIN: u64 = 4 << 10;
const COPIED_BYTES: usize = 256 << 10;
/// Of one PUT, part or copy.
const BODY_BYTES_MAX: u64 = 5 << 30;

pub fn check_length(length: u64) -> S3Result<u64> {
    match length {
        ..=BODY_BYTES_MAX => Ok(length),
        _ => Err(s3_error!(EntityTooLarge, "one request may store 5 GiB; use a multipart upload")),
    }
}

/// The one algorithm that a request names, in any of its ways.
pub fn algorithm(headers: &HeaderMap) -> S3Result<Option<Algorithm>> {
    let is_named = |algorithm: &Algorithm| {
        let names =
            |header, name: &str| text(headers, header).is_some_and(|value| value.eq_ignore_ascii_case(name));
        headers.contains_key(algorithm.header())
            || names("x-amz-trailer", algorithm.header())
            || names("x-amz-checksum-algorithm", algorithm.name())
            || names("x-amz-sdk-checksum-algorithm", algorithm.name())
    };
    let mut named = Algorithm::ALL.into_iter().filter(is_named);
    let (first, trailer) = (named.next(), text(headers, "x-amz-trailer"));
    if named.next().is_some() {
        Err(s3_error!(InvalidRequest, "a request may name only one checksum algorithm"))
    } else if trailer.is_some_and(|name| first.is_none_or(|first| !name.eq_ignore_ascii_case(first.header())))
    {
        Err(s3_error!(NotImplemented, "the only trailers implemented are CRC and SHA checksums"))
    } else {
        Ok(first)
    }
}

/// Runs work that can block.
pub async fn on_pool<T: Send + 'static>(work: impl FnOnce() -> S3Result<T> + Send + 'static) -> S3Result<T> {
    tokio::task::spawn_blocking(work).await.map_err(S3Error::internal_error)?
}

/// `required` is the algorithm of the upload that the body is a part of.
pub async fn receive<T>(
    bucket: &Arc<Bucket>,
    request: &S3Request<T>,
    body: Option<StreamingBlob>,
    required: Option<Algorithm>,
) -> S3Result<Sealed> {
    let headers = &request.headers;
    let length =
        ["x-amz-decoded-content-length", "content-length"].into_iter().find_map(|name| text(headers, name));
    let length =
        length.map(|text| text.parse().map_err(|_| s3_error!(InvalidArgument, "the length is not a number")));
    let length = length.transpose()?.map(check_length).transpose()?;
    let is_described =
        headers.contains_key("transfer-encoding") || request.extensions.get::<Buffer>().is_some();
    if length.is_none() && !is_described {
        return Err(s3_error!(MissingContentLength, "the request needs a Content-Length"));
    }
    let md5 =
        text(headers, "content-md5").map(|md5| base64_simd::STANDARD.decode_to_vec(md5).unwrap_or_default());
    if md5.as_ref().is_some_and(|md5| md5.len() != 16) {
        return Err(s3_error!(InvalidDigest, "Content-MD5 is not 16 bytes in base64"));
    }
    let algorithm = match (algorithm(headers)?, required) {
        (Some(named), Some(required)) if named != required => {
            return Err(s3_error!(InvalidRequest, "the upload's checksums are {}", required.name()));
        }
        (named, _) => named.or(required).unwrap_or(Algorithm::Crc64nvme),
    };

    let sealed = match request.extensions.get::<Buffer>().cloned() {
        Some(buffer) => {
            let (bucket, caller) = (bucket.clone(), request.credentials.clone());
            on_pool(move || buffer.receive(&bucket, caller.as_ref(), algorithm)).await?
        }
        None => {
            let mut draft = bucket.draft()?.checksummed(algorithm);
            draft.expect(length.unwrap_or(0))?;
            let inflow = Inflow { draft, body, length, buffered: request.extensions.get().cloned() };
            Box::new(inflow).write_all(&bucket.writers, Exchange::of(&request.extensions)).await?
        }
    };
    let trailers = request.trailing_headers.as_ref().and_then(|trailers| trailers.take()).unwrap_or_default();
    let stated =
        Vec::from_iter([headers, &trailers].into_iter().filter_map(|each| text(each, algorithm.header())));
    let refusal = if md5.is_some_and(|md5| digest::etag(&md5) != sealed.part.etag) {
        s3_error!(BadDigest, "the body does not match its Content-MD5")
    } else if headers.contains_key("x-amz-trailer") && !trailers.contains_key(algorithm.header()) {
        s3_error!(IncompleteBody, "the trailer that x-amz-trailer announces did not come")
    } else if stated.iter().any(|value| *value != sealed.part.checksum.value) {
        s3_error!(BadDigest, "the body does not match its {} checksum", algorithm.name())
    } else {
        return Ok(sealed);
    };
    on_pool(move || {
        sealed.discard();
        Err(refusal)
    })
    .await
}

/// A body on its way from a client to a draft. It holds one chunk at a time.
struct Inflow {
    draft: Draft,
    body: Option<StreamingBlob>,
    length: Option<u64>,
    buffered: Option<Buffered>,
}

impl Inflow {
    /// A small body needs no thread, and a large one has none while its client pauses.
    async fn write_all(
        mut self: Box<Self>,
        writers: &Arc<Semaphore>,
        exchange: &Exchange,
    ) -> S3Result<Sealed> {
        let mut has_file = false;
        loop {
            match self.next().await? {
                Some(chunk) if self.draft.stays_in_memory(chunk.len()) => self.draft.write(&chunk)?,
                None if self.draft.stays_in_memory(0) => return Ok(self.draft.seal()?),
                next => {
                    if !std::mem::replace(&mut has_file, true) {
                        exchange.charge(Resource::Files, 1)?;
                    }
                    let turn = writers.clone().acquire_owned().await.map_err(S3Error::internal_error)?;
                    match on_pool(move || self.write_from(next, turn.semaphore())).await? {
                        ControlFlow::Continue(inflow) => self = inflow,
                        ControlFlow::Break(sealed) => return Ok(sealed),
                    }
                }
            }
        }
    }

    /// Keeps its thread while the client keeps up and no other body needs one. Then the payload's SHA-256, which
    /// s3s computes as a chunk is taken, is not the runtime's work either.
    fn write_from(
        mut self: Box<Self>,
        mut next: Option<Bytes>,
        writers: &Semaphore,
    ) -> S3Result<ControlFlow<Sealed, Box<Self>>> {
        let (start, size) = (Instant::now(), self.draft.size());
        while let Some(chunk) = next {
            self.draft.write(&chunk)?;
            // The connection can then read into the same buffer again.
            drop(chunk);
            let is_over = self.draft.size() - size < TURN_BYTES_MIN || start.elapsed() > TURN_TIME_MAX;
            if is_over || writers.available_permits() == 0 {
                return Ok(ControlFlow::Continue(self));
            }
            match Handle::current().block_on(timeout(PAUSE_MAX, self.next())) {
                Ok(chunk) => next = chunk?,
                Err(_) => return Ok(ControlFlow::Continue(self)),
            }
        }
        Ok(ControlFlow::Break(self.draft.seal()?))
    }

    /// `None` at the end of a body that is whole. Nothing is lost if it is cancelled.
    async fn next(&mut self) -> S3Result<Option<Bytes>> {
        let chunk = match &mut self.body {
            Some(body) => body.next().await.transpose().map_err(|error| broken(&error.to_string()))?,
            None => None,
        };
        self.buffered.iter().for_each(Buffered::clear);
        let size = check_length(self.draft.size() + chunk.as_ref().map_or(0, |chunk| chunk.len() as u64))?;
        match self.length {
            Some(length) if size > length => {
                Err(s3_error!(IncompleteBody, "the body is longer than the request says"))
            }
            Some(length) if size < length && chunk.is_none() => {
                Err(s3_error!(IncompleteBody, "the body has {size} of its {length} bytes"))
            }
            _ => Ok(chunk),
        }
    }
}

/// Holds the XML of a POST to its checksums, and refuses what s3s would read as other text. Gives the XML.
pub fn check_posted<T>(request: &S3Request<T>) -> S3Result<Vec<u8>> {
    let headers = &request.headers;
    let body = request.extensions.get::<Buffered>().map(Buffered::take_posted).unwrap_or_default();
    if headers.contains_key("x-amz-decoded-content-length") || body.windows(2).any(|pair| pair == b"<!") {
        return Err(s3_error!(
            NotImplemented,
            "XML in chunks, or with CDATA or comments, is not implemented"
        ));
    }
    let differs =
        |name, found: &dyn Fn() -> String| text(headers, name).is_some_and(|stated| stated != found());
    let checksum = |algorithm| digest::Checksum::of(algorithm, &body).value;
    if differs("content-md5", &|| base64_simd::STANDARD.encode_to_string(Md5::checksum(&body)))
        || Algorithm::ALL.into_iter().any(|algorithm| differs(algorithm.header(), &|| checksum(algorithm)))
    {
        return Err(s3_error!(BadDigest, "the body does not match its checksum"));
    }
    Ok(body)
}

/// s3s does not export the types of these errors.
fn broken(cause: &str) -> S3Error {
    if cause.contains("Sha256Mismatch") {
        let message = "the body does not match x-amz-content-sha256";
        custom_error(StatusCode::BAD_REQUEST, "XAmzContentSHA256Mismatch", message)
    } else if cause.contains("SignatureMismatch") {
        s3_error!(SignatureDoesNotMatch, "a chunk does not match its signature")
    } else {
        s3_error!(IncompleteBody, "the body did not arrive whole: {cause}")
    }
}

/// Shares the source's file if it can.
pub fn copy(
    bucket: &Bucket,
    source: &mut Reader,
    mut range: Range<u64>,
    algorithm: Option<Algorithm>,
) -> S3Result<Sealed> {
    let length = check_length(range.end - range.start)?;
    if let Some(shared) = bucket.share_range(source, range.clone(), algorithm)? {
        return Ok(shared);
    }
    let mut draft = bucket.draft()?.checksummed(algorithm.unwrap_or(Algorithm::Crc64nvme));
    draft.expect(length)?;
    while let Some(chunk) = source.next_chunk(&mut range, COPIED_BYTES)? {
        draft.write(&chunk)?;
    }
    Ok(draft.seal()?)
}
