//! GetObject and HeadObject, and the source of a copy.

use std::ops;

use hyper::header::{ACCEPT_RANGES, CONTENT_RANGE, HeaderMap, HeaderValue};
use s3s::dto::*;
use s3s::{S3Request, S3Response, S3Result, s3_error};

use super::access::id_of;
use super::conditions::{self, OF_SOURCE, OWN};
use super::download::Download;
use super::exchange::Exchange;
use super::filter::query;
use super::headers::{self, etag, timestamp};
use super::ingest::on_pool;
use super::rdma::Buffer;
use super::{Answer, lifecycle, with_header};
use crate::catalog::Need;
use crate::store::{self, Reader};
use crate::{Catalog, Served};

pub fn open(bucket: &Served, key: &str) -> S3Result<Reader> {
    bucket.get(key)?.ok_or_else(|| s3_error!(NoSuchKey, "there is no such key"))
}

/// What a GET or a HEAD comes to, and the response without its body.
type Selection = (ops::Range<u64>, S3Response<GetObjectOutput>);

fn select<T>(
    bucket: &Served,
    reader: &Reader,
    request: &S3Request<T>,
    key: &str,
    range: Option<Range>,
    part: Option<i32>,
) -> S3Result<Selection> {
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
                    .ok_or_else(|| s3_error!(InvalidPart, "the object has {} parts", object.parts().len()))?,
            )
        }
        (None, None) => None,
    };
    let mut headers = headers::to_send(&object.headers, query(&request.uri))?;
    headers.insert(ACCEPT_RANGES, HeaderValue::from_static("bytes"));
    if headers::text(&request.headers, "x-amz-checksum-mode") == Some("ENABLED") {
        match part.filter(|_| object.summary.etag.contains('-')) {
            Some(number) => headers.extend(checksum_of_part(object, number)),
            None if range.is_none() => headers.extend(headers::of_checksum(object.checksum.as_ref())),
            None => {}
        }
    }
    if let Some(bucket) = bucket.store() {
        headers.extend(lifecycle::expiration(bucket, key, object));
    }
    if !object.tags.is_empty() {
        headers.insert("x-amz-tagging-count", object.tags.len().into());
    }
    let partial = chosen.as_ref().filter(|range| !range.is_empty());
    let content_range = partial.map(|range| format!("bytes {}-{}/{size}", range.start, range.end - 1));
    let range = chosen.unwrap_or(0..size);
    let output = GetObjectOutput {
        content_length: Some((range.end - range.start) as i64),
        e_tag: etag(&object.summary.etag),
        last_modified: Some(timestamp(object.summary.modified)),
        content_range,
        parts_count: part.filter(|_| object.summary.etag.contains('-')).map(|_| object.parts().len() as i32),
        ..Default::default()
    };
    Ok((range, S3Response::with_headers(output, headers)))
}

/// As on AWS, it comes with the type of the object's checksum.
fn checksum_of_part(object: &store::Object, number: i32) -> HeaderMap {
    let checksum = object.parts().nth(number as usize - 1).and_then(|(_, checksum)| checksum);
    let Some((checksum, whole)) = checksum.zip(object.checksum.as_ref()) else { return HeaderMap::new() };
    let mut headers = headers::of_checksum(Some(checksum));
    let kind = headers::checksum_type(whole.is_composite());
    headers.insert("x-amz-checksum-type", HeaderValue::from_static(kind));
    headers
}

pub async fn head_object(bucket: Served, request: S3Request<HeadObjectInput>) -> Answer<HeadObjectOutput> {
    match bucket.get_cached(&request.input.key) {
        Some(reader) => head(&bucket, &reader, &request),
        None => {
            let turn = Exchange::of(&request.extensions).turn().await?;
            turn.run(move || head(&bucket, &open(&bucket, &request.input.key)?, &request)).await
        }
    }
}

fn head(bucket: &Served, reader: &Reader, request: &S3Request<HeadObjectInput>) -> Answer<HeadObjectOutput> {
    let HeadObjectInput { key, range, part_number, .. } = &request.input;
    let (_, response) = select(bucket, reader, request, key, *range, *part_number)?;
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

/// A small object that was read lately needs no thread.
pub async fn get_object(bucket: Served, request: S3Request<GetObjectInput>) -> Answer<GetObjectOutput> {
    let is_by_http = request.extensions.get::<Buffer>().is_none();
    match bucket.get_cached(&request.input.key) {
        Some(reader) if is_by_http && reader.inline().is_some() => get(&bucket, reader, &request),
        cached => {
            // A transfer by RDMA waits for its client, and is bounded by the key's channels.
            let turn = if is_by_http { Some(Exchange::of(&request.extensions).turn().await?) } else { None };
            let work =
                move || get(&bucket, cached.map_or_else(|| open(&bucket, &request.input.key), Ok)?, &request);
            match turn {
                Some(turn) => turn.run(work).await,
                None => on_pool(work).await,
            }
        }
    }
}

fn get(bucket: &Served, reader: Reader, request: &S3Request<GetObjectInput>) -> Answer<GetObjectOutput> {
    let GetObjectInput { key, range, part_number, .. } = &request.input;
    let (range, mut response) = select(bucket, &reader, request, key, *range, *part_number)?;
    if let Some(buffer) = request.extensions.get::<Buffer>() {
        buffer.send(request.credentials.as_ref(), &reader, range)?;
        response.output.content_length = Some(0);
        return Ok(response);
    }
    let exchange = Exchange::of(&request.extensions);
    match reader.inline() {
        Some(content) => exchange.set_content(content.slice(range.start as usize..range.end as usize), None),
        None => Download::begin(reader, range, exchange)?,
    }
    Ok(response)
}

/// If the caller may read it, and its conditions hold.
pub fn copy_source<T>(catalog: &Catalog, request: &S3Request<T>, source: &CopySource) -> S3Result<Reader> {
    let CopySource::Bucket { bucket, key, version_id } = source else {
        return Err(s3_error!(NotImplemented, "access points are not implemented"));
    };
    if version_id.as_deref().is_some_and(|version| version != "null") {
        return Err(s3_error!(NotImplemented, "versions are not implemented"));
    }
    let reader = open(&catalog.served(id_of(request.credentials.as_ref()), bucket, Need::Read(key))?, key)?;
    conditions::check_read(&request.headers, OF_SOURCE, &reader.object().summary)?;
    Ok(reader)
}
