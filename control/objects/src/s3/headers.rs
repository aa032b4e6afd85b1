//! The headers that are stored with an object, and those that describe one.

use std::time::{Duration, SystemTime};

use hyper::header::{CONTENT_ENCODING, CONTENT_TYPE, HeaderMap, HeaderName, HeaderValue};
use rocewell_wire::s3::{METADATA, STORED};
use s3s::dto::{ETag, Timestamp};
use s3s::{S3Result, s3_error};

use crate::digest::Checksum;
use crate::store::Headers;

const METADATA_BYTES_MAX: usize = 2 << 10;
const STORED_BYTES_MAX: usize = 8 << 10;

pub fn to_store(request: &HeaderMap) -> S3Result<Headers> {
    let (mut stored, mut metadata_bytes) = (Headers::new(), 0);
    for (name, value) in request {
        let mut value = String::from_iter(value.as_bytes().iter().map(|byte| char::from(*byte)));
        // That one is about the request, and not the object.
        if name == CONTENT_ENCODING && value.contains("aws-chunked") {
            let others = value.split(',').map(str::trim).filter(|each| *each != "aws-chunked");
            value = Vec::from_iter(others).join(", ");
        }
        match name.as_str().strip_prefix(METADATA) {
            Some(rest) => metadata_bytes += rest.len() + value.chars().count(),
            None if STORED.contains(&name.as_str()) && !value.is_empty() => {}
            None => continue,
        }
        stored.push((name.to_string(), value));
    }
    let bytes: usize = stored.iter().map(|(name, value)| name.len() + value.chars().count()).sum();
    if metadata_bytes > METADATA_BYTES_MAX || bytes > STORED_BYTES_MAX {
        return Err(s3_error!(
            MetadataTooLarge,
            "user metadata may have 2 KiB, and all stored headers 8 KiB"
        ));
    }
    Ok(stored)
}

/// `response-*` parameters take the place of what is stored.
pub fn to_send(stored: &Headers, parameters: impl Iterator<Item = (String, String)>) -> S3Result<HeaderMap> {
    let restore = |(name, value): &(String, String)| {
        let bytes = Vec::from_iter(value.chars().map(|character| character as u8));
        Some((name.parse().ok()?, HeaderValue::from_bytes(&bytes).ok()?))
    };
    let mut headers: HeaderMap = stored.iter().filter_map(restore).collect();
    headers.entry(CONTENT_TYPE).or_insert(HeaderValue::from_static("binary/octet-stream"));
    for (name, value) in parameters {
        if let Some(name) = STORED.iter().find(|stored| name.strip_prefix("response-") == Some(stored)) {
            let invalid = |_| s3_error!(InvalidArgument, "response-{name} cannot be a header");
            headers.insert(HeaderName::from_static(name), value.parse().map_err(invalid)?);
        }
    }
    Ok(headers)
}

pub fn of_checksum(checksum: Option<&Checksum>) -> HeaderMap {
    let Some(checksum) = checksum else { return HeaderMap::new() };
    let value = checksum.value.parse().ok();
    let pairs = value.map(|value| (checksum.algorithm.header(), value)).into_iter();
    let kind = ("x-amz-checksum-type", HeaderValue::from_static(checksum_type(checksum.is_composite())));
    pairs.chain([kind]).map(|(name, value)| (HeaderName::from_static(name), value)).collect()
}

pub fn checksum_type(is_composite: bool) -> &'static str {
    if is_composite { "COMPOSITE" } else { "FULL_OBJECT" }
}

pub fn text<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name).map(|value| value.to_str().unwrap_or_default())
}

/// In whole seconds, as a header has it: a listing must agree, or a client would think that the object changed.
pub fn timestamp(milliseconds: u64) -> Timestamp {
    (SystemTime::UNIX_EPOCH + Duration::from_secs(milliseconds / 1000)).into()
}

pub fn etag(etag: &str) -> Option<ETag> {
    Some(ETag::Strong(etag.to_owned()))
}

/// Fills in the one `checksum_*` field of an s3s structure that suits a [`Checksum`].
macro_rules! with_checksum {
    ($checksum:expr, $structure:expr) => {{
        let mut structure = $structure;
        if let Some($crate::digest::Checksum { algorithm, value }) = $checksum {
            *match algorithm {
                $crate::digest::Algorithm::Crc32 => &mut structure.checksum_crc32,
                $crate::digest::Algorithm::Crc32c => &mut structure.checksum_crc32c,
                $crate::digest::Algorithm::Crc64nvme => &mut structure.checksum_crc64nvme,
                $crate::digest::Algorithm::Sha1 => &mut structure.checksum_sha1,
                $crate::digest::Algorithm::Sha256 => &mut structure.checksum_sha256,
            } = Some(value);
        }
        structure
    }};
}

pub(super) use with_checksum;
