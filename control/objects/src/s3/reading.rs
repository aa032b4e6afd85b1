//! GetObject and HeadObject, and the source of a copy.

use std::ops;

use bytes::Bytes;
use hyper::header::{ACCEPT_RANGES, CONTENT_RANGE, HeaderValue};
use s3s::dto::*;
use s3s::{S3Request, S3Response, S3Result, s3_error};
use tokio::sync::mpsc;

use super::conditions::{self, OF_SOURCE, OWN};
use super::filter::query;
use super::headers::{self, etag, timestamp};
use super::rdma::Buffer;
use super::spare::{self, CHUNK_BYTES};
use super::{Answer, with_header};
use crate::catalog::Right;
use crate::store::Reader;
use crate::{Bucket, Catalog};

pub fn open(bucket: &Bucket, key: &str) -> S3Result<Reader> {
    bucket.get(key)?.ok_or_else(|| s3_error!(NoSuchKey, "there is no such key"))
}

/// What a GET or a HEAD comes to, and the response without its body.
type Selection = (Reader, ops::Range<u64>, S3Response<GetObjectOutput>);

fn select<T>(
    bucket: &Bucket,
    request: &S3Request<T>,
    key: &str,
    range: Option<Range>,
    part: Option<i32>,
) -> S3Result<Selection> {
    let reader = open(bucket, key)?;
    let object = reader.object();
    conditions::check_read(&request.headers, OWN, &object.summary)?;
    let (size, range) =
        (object.summary.size, range.filter(|_| conditions::range_applies(&request.headers, &object.summary)));
    let chosen = match (range, part) {
        (Some(_), Some(_)) => {
            return Err(s3_error!(InvalidRequest, "give a range or a part number, not both"));
        }
        (Some(range), None) => {
            let invalid = || s3_error!(InvalidRange, "the object has {size} bytes");
            let range = range.check(size).ok().filter(|range| !range.is_empty());
            Some(range.ok_or_else(|| with_header(invalid(), CONTENT_RANGE, format!("bytes */{size}")))?)
        }
        (None, Some(number)) => {
            let index = usize::try_from(number).ok().and_then(|number| number.checked_sub(1));
            let range = index.and_then(|index| reader.body_ranges().nth(index));
            Some(
                range
                    .ok_or_else(|| s3_error!(InvalidPart, "the object has {} parts", object.bodies.len()))?,
            )
        }
        (None, None) => None,
    };
    let mut headers = headers::to_send(&object.headers, query(&request.uri))?;
    headers.insert(ACCEPT_RANGES, HeaderValue::from_static("bytes"));
    if chosen.is_none() && headers::text(&request.headers, "x-amz-checksum-mode") == Some("ENABLED") {
        headers.extend(headers::of_checksum(object.checksum.as_ref()));
    }
    let partial = chosen.as_ref().filter(|range| !range.is_empty());
    let content_range = partial.map(|range| format!("bytes {}-{}/{size}", range.start, range.end - 1));
    let range = chosen.unwrap_or(0..size);
    let output = GetObjectOutput {
        content_length: Some((range.end - range.start) as i64),
        e_tag: etag(&object.summary.etag),
        last_modified: Some(timestamp(object.summary.modified)),
        content_range,
        parts_count: part.filter(|_| object.summary.etag.contains('-')).map(|_| object.bodies.len() as i32),
        ..Default::default()
    };
    Ok((reader, range, S3Response::with_headers(output, headers)))
}

pub fn head(bucket: &Bucket, request: S3Request<HeadObjectInput>) -> Answer<HeadObjectOutput> {
    let HeadObjectInput { key, range, part_number, .. } = &request.input;
    let (_, _, response) = select(bucket, &request, key, *range, *part_number)?;
    let GetObjectOutput { content_length, e_tag, last_modified, content_range, parts_count, .. } =
        response.output;
    let output = HeadObjectOutput {
        content_length,
        e_tag,
        last_modified,
        content_range,
        parts_count,
        ..Default::default()
    };
    Ok(S3Response::with_headers(output, response.headers))
}

pub fn get(bucket: &Bucket, request: S3Request<GetObjectInput>) -> Answer<GetObjectOutput> {
    let GetObjectInput { key, range, part_number, .. } = &request.input;
    let (reader, range, mut response) = select(bucket, &request, key, *range, *part_number)?;
    if let Some(buffer) = request.extensions.get::<Buffer>() {
        buffer.send(request.credentials.as_ref(), &reader, range)?;
        response.output.content_length = Some(0);
    } else {
        response.output.body = Some(stream(reader, range)?);
    }
    Ok(response)
}

/// The first chunk is read here, so that a failure can still be told. A later one cuts the connection.
fn stream(mut reader: Reader, mut range: ops::Range<u64>) -> S3Result<StreamingBlob> {
    let first = if range.end - range.start < CHUNK_BYTES as u64 {
        Bytes::from(reader.next_chunk(&mut range, CHUNK_BYTES)?.unwrap_or_default())
    } else {
        spare::filled(|buffer| reader.read(&mut range, buffer))?
    };
    if range.is_empty() {
        return Ok(s3s::Body::from(first).into());
    }
    let (sender, mut chunks) = mpsc::channel(2);
    tokio::task::spawn_blocking(move || {
        let next = || (!range.is_empty()).then(|| spare::filled(|buffer| reader.read(&mut range, buffer)));
        for chunk in [Ok(first)].into_iter().chain(std::iter::from_fn(next)) {
            let has_failed =
                chunk.as_ref().inspect_err(|error| log::error!("an S3 download failed: {error}")).is_err();
            if sender.blocking_send(chunk).is_err() || has_failed {
                break;
            }
        }
    });
    Ok(StreamingBlob::wrap(futures::stream::poll_fn(move |context| chunks.poll_recv(context))))
}

/// No object has tags. Clients ask before they copy one in parts.
pub fn tags(bucket: &Bucket, request: S3Request<GetObjectTaggingInput>) -> Answer<GetObjectTaggingOutput> {
    open(bucket, &request.input.key).map(|_| S3Response::new(GetObjectTaggingOutput::default()))
}

/// If the caller may read it, and its conditions hold.
pub fn copy_source<T>(catalog: &Catalog, request: &S3Request<T>, source: &CopySource) -> S3Result<Reader> {
    let CopySource::Bucket { bucket, key, version_id } = source else {
        return Err(s3_error!(NotImplemented, "access points are not implemented"));
    };
    if version_id.as_deref().is_some_and(|version| version != "null") {
        return Err(s3_error!(NotImplemented, "versions are not implemented"));
    }
    let reader = open(&*catalog.bucket(request.credentials.as_ref(), bucket, Right::Read)?, key)?;
    conditions::check_read(&request.headers, OF_SOURCE, &reader.object().summary)?;
    Ok(reader)
}
