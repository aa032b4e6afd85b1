//! Ranges and dates that s3s would refuse, and that HTTP says to ignore or to accept.

use std::num::IntErrorKind;

use hyper::header::{HeaderName, HeaderValue};
use hyper::http::request::Parts;
use s3s::dto::{Range, Timestamp, TimestampFormat};

use super::signature::{self, Coverage};
use crate::Catalog;

/// RFC 9111, 5.3: an `Expires` that is no date means the past.
const EXPIRED: &str = "Thu, 01 Jan 1970 00:00:00 GMT";

/// Rewrites or removes those headers, and keeps the signature as right or wrong as it was.
pub fn mend(catalog: &Catalog, head: &mut Parts, coverage: &Coverage) {
    let change = |(name, value): (&HeaderName, &HeaderValue)| {
        let text = value.to_str().unwrap_or_default();
        let new = match name.as_str().trim_start_matches("x-amz-copy-source-") {
            // RFC 9110, 14.2.
            "range" if name == "range" && Range::parse(text).is_err() => shorten(text),
            // RFC 9110, 13.1.3 and 13.1.4.
            "if-modified-since" | "if-unmodified-since" if !is_standard(text) => respell(text),
            "expires" if !is_standard(text) => respell(text).or_else(|| Some(EXPIRED.to_owned())),
            _ => return None,
        };
        Some((name.clone(), new.and_then(|new| HeaderValue::try_from(new).ok())))
    };
    let (signed, unsigned): (Vec<_>, Vec<_>) =
        head.headers.iter().filter_map(change).partition(|(name, _)| coverage.covers(name.as_str()));
    let apply = |head: &mut Parts, changes| {
        for (name, value) in changes {
            match value {
                Some(value) => head.headers.insert::<HeaderName>(name, value),
                None => head.headers.remove(name),
            };
        }
    };
    apply(head, unsigned);
    if !signed.is_empty() {
        signature::change_signed(catalog, head, |head| apply(head, signed));
    }
}

/// Of one range that is right but for numbers beyond what s3s takes.
fn shorten(range: &str) -> Option<String> {
    let shorten = |number: &str| match number.parse::<i64>() {
        Err(error) if *error.kind() == IntErrorKind::PosOverflow => i64::MAX.to_string(),
        _ => number.to_owned(),
    };
    let (first, last) = range.strip_prefix("bytes=").filter(|one| !one.contains(','))?.split_once('-')?;
    Some(format!("bytes={}-{}", shorten(first), shorten(last))).filter(|range| Range::parse(range).is_ok())
}

fn is_standard(date: &str) -> bool {
    Timestamp::parse(TimestampFormat::HttpDate, date).is_ok()
}

/// HTTP's two obsolete forms, and the standard one as Java, Go and Python's `email` write it.
fn respell(date: &str) -> Option<String> {
    // Some browsers add `; length=`.
    let date = date.split(';').next()?.trim();
    let respelt = match Vec::from_iter(date.split_ascii_whitespace())[..] {
        [weekday, day, month, year, time, "GMT" | "UTC" | "+0000" | "-0000"] => {
            format!("{weekday} {day:0>2} {month} {year} {time} GMT")
        }
        _ => httpdate::fmt_http_date(httpdate::parse_http_date(date).ok()?),
    };
    is_standard(&respelt).then_some(respelt)
}
