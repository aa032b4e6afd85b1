//! Conditional requests (RFC 9110, section 13).

use hyper::StatusCode;
use hyper::header::{ETAG, HeaderMap};
use hyper::http::Extensions;
use s3s::dto::{Timestamp, TimestampFormat};
use s3s::{S3Error, S3ErrorCode, S3Result, s3_error};

use super::exchange::Exchange;
use super::headers::{text, timestamp};
use super::socket::Presence;
use super::with_header;
use crate::store::Summary;

/// What the names of a request's own conditions start with, and those for its copy source.
pub const OWN: &str = "";
pub const OF_SOURCE: &str = "x-amz-copy-source-";

fn failed(condition: &str) -> S3Error {
    s3_error!(PreconditionFailed, "the condition {condition} does not hold")
}

fn is_listed(list: &str, etag: &str) -> bool {
    list.split(',').map(str::trim).any(|each| each == "*" || each.trim_matches('"') == etag)
}

fn is_newer(object: &Summary, date: &str) -> Option<bool> {
    Some(timestamp(object.modified) > Timestamp::parse(TimestampFormat::HttpDate, date).ok()?)
}

pub fn check_read(headers: &HeaderMap, prefix: &str, object: &Summary) -> S3Result<()> {
    let header = |name: &str| text(headers, &format!("{prefix}{name}"));
    let is_newer = |name| is_newer(object, header(name)?);
    let matches = header("if-match").map(|list| is_listed(list, &object.etag));
    if matches.or_else(|| is_newer("if-unmodified-since").map(|is_newer| !is_newer)) == Some(false) {
        return Err(failed("If-Match or If-Unmodified-Since"));
    }
    let differs = header("if-none-match").map(|list| !is_listed(&list.replace("W/", ""), &object.etag));
    match differs.or_else(|| is_newer("if-modified-since")) {
        Some(false) if prefix == OF_SOURCE => Err(failed("If-None-Match or If-Modified-Since")),
        Some(false) => {
            let mut unmodified = S3Error::new(S3ErrorCode::NotModified);
            unmodified.set_status_code(StatusCode::NOT_MODIFIED);
            Err(with_header(unmodified, ETAG, format!("\"{}\"", object.etag)))
        }
        _ => Ok(()),
    }
}

/// Whether a range still applies. Only an ETag is sure enough: times have whole seconds.
pub fn range_applies(headers: &HeaderMap, object: &Summary) -> bool {
    text(headers, "if-range").is_none_or(|etag| etag.trim_matches('"') == object.etag)
}

/// What must hold when a request's change of an object is committed.
pub struct WriteConditions {
    pub headers: HeaderMap,
    presence: Presence,
}

impl WriteConditions {
    pub fn new(headers: HeaderMap, extensions: &Extensions) -> Self {
        Self { headers, presence: Exchange::of(extensions).presence() }
    }

    pub fn check(&self, old: Option<&Summary>) -> S3Result<()> {
        self.presence.require()?;
        check_write(&self.headers, old)
    }
}

fn check_write(headers: &HeaderMap, old: Option<&Summary>) -> S3Result<()> {
    let lists_it = |name| text(headers, name).map(|list| old.is_some_and(|old| is_listed(list, &old.etag)));
    let is_newer = old.zip(text(headers, "if-unmodified-since")).and_then(|(old, date)| is_newer(old, date));
    match (lists_it("if-match"), lists_it("if-none-match")) {
        (Some(false), _) if old.is_none() => {
            Err(s3_error!(NoSuchKey, "there is no object for If-Match to match"))
        }
        (Some(false), _) => Err(failed("If-Match")),
        (None, _) if is_newer == Some(true) => Err(failed("If-Unmodified-Since")),
        (_, Some(true)) => Err(failed("If-None-Match")),
        _ => Ok(()),
    }
}
