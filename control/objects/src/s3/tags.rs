//! Object tags, within AWS's limits.

use hyper::header::HeaderMap;
use percent_encoding::percent_decode_str;
use s3s::dto::*;
use s3s::{S3Request, S3Response, S3Result, s3_error};

use super::{Answer, ingest, reading};
use crate::store::Tags;
use crate::{Bucket, Served};

const TAGS_MAX: usize = 10;
/// In UTF-16 code units.
const KEY_MAX: usize = 128;
const VALUE_MAX: usize = 256;
const SIGNS: &str = "+-=._:/@";

/// Those of `x-amz-tagging`, which is written as a query is.
pub fn to_store(request: &HeaderMap) -> S3Result<Tags> {
    let decode = |text: &str| percent_decode_str(&text.replace('+', " ")).decode_utf8_lossy().into_owned();
    let mut tags = Tags::new();
    for header in request.get_all("x-amz-tagging") {
        for pair in String::from_utf8_lossy(header.as_bytes()).split('&').filter(|pair| !pair.is_empty()) {
            let (key, value) = pair.split_once('=').unwrap_or((pair, ""));
            tags.push((decode(key), decode(value)));
        }
    }
    checked(tags)
}

/// In the order of their keys.
fn checked(mut tags: Tags) -> S3Result<Tags> {
    if tags.len() > TAGS_MAX {
        return Err(s3_error!(InvalidTag, "an object may have {TAGS_MAX} tags"));
    }
    for (key, value) in &tags {
        let length = |text: &str| text.encode_utf16().count();
        let is_allowed = |it: &char| {
            it.is_alphanumeric() || SIGNS.contains(*it) || (it.is_whitespace() && !it.is_control())
        };
        if !(1..=KEY_MAX).contains(&length(key)) || length(value) > VALUE_MAX {
            return Err(s3_error!(
                InvalidTag,
                "a tag's key has 1 to {KEY_MAX} characters, and its value up to {VALUE_MAX}"
            ));
        } else if let Some(bad) = key.chars().chain(value.chars()).find(|it| !is_allowed(it)) {
            return Err(s3_error!(
                InvalidTag,
                "a tag may have letters, digits, spaces and {SIGNS}, and not {bad:?}"
            ));
        } else if key.starts_with("aws:") {
            return Err(s3_error!(InvalidTag, "tag keys that start with aws: are reserved"));
        }
    }
    tags.sort();
    match tags.windows(2).find(|pair| pair[0].0 == pair[1].0) {
        Some(pair) => Err(s3_error!(InvalidTag, "two tags have the key {:?}", pair[0].0)),
        None => Ok(tags),
    }
}

pub fn get(bucket: &Served, request: S3Request<GetObjectTaggingInput>) -> Answer<GetObjectTaggingOutput> {
    let tags = reading::open(bucket, &request.input.key)?.object().tags.clone();
    let tag_set = tags.into_iter().map(|(key, value)| Tag { key: Some(key), value: Some(value) }).collect();
    Ok(S3Response::new(GetObjectTaggingOutput { tag_set, ..Default::default() }))
}

pub fn put(bucket: &Bucket, request: S3Request<PutObjectTaggingInput>) -> Answer<PutObjectTaggingOutput> {
    ingest::check_posted(&request)?;
    let pair = |Tag { key, value }| (key.unwrap_or_default(), value.unwrap_or_default());
    set(bucket, &request.input.key, checked(request.input.tagging.tag_set.into_iter().map(pair).collect())?)
}

pub fn delete(
    bucket: &Bucket,
    request: S3Request<DeleteObjectTaggingInput>,
) -> Answer<DeleteObjectTaggingOutput> {
    set(bucket, &request.input.key, Tags::new())
}

fn set<O: Default>(bucket: &Bucket, key: &str, tags: Tags) -> Answer<O> {
    match bucket.set_tags(key, tags).wait()? {
        true => Ok(S3Response::new(O::default())),
        false => Err(s3_error!(NoSuchKey, "there is no such key")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(text: &str) -> S3Result<Tags> {
        to_store(&HeaderMap::from_iter([("x-amz-tagging".parse().unwrap(), text.parse().unwrap())]))
    }

    #[test]
    fn the_header_is_a_query_within_the_limits() {
        let wanted =
            [("a b", "é+="), ("bare", ""), ("z", "1")].map(|(key, value)| (key.into(), value.into()));
        assert_eq!(parse("z=1&bare&a+b=%C3%A9%2B=&").unwrap(), wanted);
        assert_eq!(parse("").unwrap(), []);
        let many = |count| String::from_iter((0..count).map(|number| format!("{number}&")));
        for good in [many(10), format!("{}={}", "%C3%A9".repeat(128), "v".repeat(256))] {
            assert!(parse(&good).is_ok(), "{good}");
        }
        let long = [many(11), "k".repeat(129), format!("k={}", "v".repeat(257))];
        for bad in long.iter().map(String::as_str).chain(["=v", "k&k=2", "k=%ff", "k=%0a", "k=<", "aws:k"]) {
            assert_eq!(parse(bad).unwrap_err().code().as_str(), "InvalidTag", "{bad}");
        }
    }
}
