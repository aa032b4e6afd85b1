//! Makes a durable body of a request's bytes or of a copy, and holds it to all that the request says of it.

use std::ops::Range;

use futures::StreamExt;
use hyper::StatusCode;
use hyper::header::HeaderMap;
use s3s::crypto::{Checksum as _, Md5};
use s3s::dto::StreamingBlob;
use s3s::{S3Error, S3Request, S3Result, s3_error};
use tokio::runtime::Handle;

use super::custom_error;
use super::filter::Buffered;
use super::headers::text;
use super::rdma::Buffer;
use super::spare::CHUNK_BYTES;
use crate::Bucket;
use crate::digest::{self, Algorithm};
use crate::store::{Draft, Reader, Sealed};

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

/// `required` is the algorithm of the upload that the body is a part of.
pub fn receive<T>(
    bucket: &Bucket,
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

    let sealed = match request.extensions.get::<Buffer>() {
        Some(buffer) => buffer.receive(bucket, request.credentials.as_ref(), algorithm)?,
        None => write_body(bucket.draft()?.checksummed(algorithm), request.extensions.get(), body, length)?,
    };
    if md5.is_some_and(|md5| digest::etag(&md5) != sealed.part.etag) {
        return Err(s3_error!(BadDigest, "the body does not match its Content-MD5"));
    }
    let trailers = request.trailing_headers.as_ref().and_then(|trailers| trailers.take()).unwrap_or_default();
    let stated =
        Vec::from_iter([headers, &trailers].into_iter().filter_map(|each| text(each, algorithm.header())));
    if headers.contains_key("x-amz-trailer") && !trailers.contains_key(algorithm.header()) {
        Err(s3_error!(IncompleteBody, "the trailer that x-amz-trailer announces did not come"))
    } else if stated.iter().any(|value| *value != sealed.part.checksum.value) {
        Err(s3_error!(BadDigest, "the body does not match its {} checksum", algorithm.name()))
    } else {
        Ok(sealed)
    }
}

fn write_body(
    mut draft: Draft,
    buffered: Option<&Buffered>,
    mut body: Option<StreamingBlob>,
    length: Option<u64>,
) -> S3Result<Sealed> {
    while let Some(chunk) = body.as_mut().and_then(|body| Handle::current().block_on(body.next())) {
        let chunk = chunk.map_err(|error| broken(&error.to_string()))?;
        buffered.inspect(|buffered| buffered.clear());
        if check_length(draft.size() + chunk.len() as u64)? > length.unwrap_or(u64::MAX) {
            return Err(s3_error!(IncompleteBody, "the body is longer than the request says"));
        }
        draft.write(&chunk)?;
    }
    if let Some(length) = length.filter(|length| *length != draft.size()) {
        return Err(s3_error!(IncompleteBody, "the body has {} of its {length} bytes", draft.size()));
    }
    Ok(draft.seal()?)
}

/// Holds the XML of a POST to its checksums, and refuses what s3s would read as other text.
pub fn check_posted<T>(request: &S3Request<T>) -> S3Result<()> {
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
    Ok(())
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

pub fn copy(
    bucket: &Bucket,
    source: &mut Reader,
    mut range: Range<u64>,
    algorithm: Option<Algorithm>,
) -> S3Result<Sealed> {
    check_length(range.end - range.start)?;
    let mut draft = bucket.draft()?.checksummed(algorithm.unwrap_or(Algorithm::Crc64nvme));
    while let Some(chunk) = source.next_chunk(&mut range, CHUNK_BYTES)? {
        draft.write(&chunk)?;
    }
    Ok(draft.seal()?)
}
