//! A bucket's lifecycle rules, as S3 sets and shows them.

use std::time::{Duration, SystemTime};

use hyper::header::{HeaderMap, HeaderName};
use rocewell_wire::sigv4;
use s3s::dto::*;
use s3s::{S3Request, S3Response, s3_error};
use uuid::Uuid;

use super::{Answer, ingest};
use crate::lifecycle::{self, RULES};
use crate::{Bucket, Served, store};

/// The end of the year 9999, after which HTTP has no dates.
const TIME_MAX: u64 = 253_402_300_799_000;

pub fn get(
    bucket: &Served,
    _: S3Request<GetBucketLifecycleConfigurationInput>,
) -> Answer<GetBucketLifecycleConfigurationOutput> {
    let found = bucket.store().map(|bucket| RULES.document(bucket)).transpose()?.flatten();
    let found =
        found.ok_or_else(|| s3_error!(NoSuchLifecycleConfiguration, "the bucket has no lifecycle rules"))?;
    Ok(S3Response::new(GetBucketLifecycleConfigurationOutput {
        rules: Some(found.rules),
        ..Default::default()
    }))
}

pub fn put(
    bucket: &Bucket,
    request: S3Request<PutBucketLifecycleConfigurationInput>,
) -> Answer<PutBucketLifecycleConfigurationOutput> {
    if has_stray_text(&String::from_utf8_lossy(&ingest::check_posted(&request)?)) {
        return Err(s3_error!(
            MalformedXML,
            "a rule has text outside a field; a Filter's prefix goes in Prefix"
        ));
    }
    let document = request.input.lifecycle_configuration;
    let mut document = document.ok_or_else(|| s3_error!(MalformedXML, "the request has no rules"))?;
    for rule in document.rules.iter_mut().filter(|rule| rule.id.as_ref().is_none_or(String::is_empty)) {
        rule.id = Some(Uuid::new_v4().to_string());
    }
    RULES.put(bucket, &document)?;
    // The request's signature shows that its client agrees with our clock.
    // The rules hold even if this fails, so the request does not.
    if let Err(error) = lifecycle::save_time(bucket, Some(store::now())) {
        log::warn!("the time of a bucket's lifecycle rules was not saved: {error}");
    }
    Ok(S3Response::new(Default::default()))
}

/// s3s passes over text among elements, so `<Filter>tmp/</Filter>` would be for every object.
fn has_stray_text(xml: &str) -> bool {
    let pieces = Vec::from_iter(xml.split('<').skip(1).filter_map(|piece| piece.split_once('>')));
    pieces.windows(2).any(|pair| {
        let [(tag, text), (next, _)] = [pair[0], pair[1]];
        let name = tag.split_whitespace().next().and_then(|name| name.rsplit(':').next()).unwrap_or_default();
        let is_field = !tag.starts_with('/') && !tag.ends_with('/') && next.starts_with('/');
        !text.trim_ascii().is_empty() && (!is_field || ["Filter", "And"].contains(&name))
    })
}

pub fn delete(
    bucket: &Bucket,
    _: S3Request<DeleteBucketLifecycleInput>,
) -> Answer<DeleteBucketLifecycleOutput> {
    RULES.delete(bucket).map(|()| S3Response::new(Default::default()))
}

/// `x-amz-expiration`, if a rule will delete the object. It does not block.
pub fn expiration(bucket: &Bucket, key: &str, object: &store::Object) -> HeaderMap {
    let value = RULES.get(bucket).and_then(|rules| {
        let (time, id) =
            rules.expiry(key, &object.summary, &object.tags).filter(|(time, _)| *time <= TIME_MAX)?;
        let date = httpdate::fmt_http_date(SystemTime::UNIX_EPOCH + Duration::from_millis(time));
        format!("expiry-date=\"{date}\", rule-id=\"{}\"", sigv4::encode_path(id)).parse().ok()
    });
    value.map(|value| (HeaderName::from_static("x-amz-expiration"), value)).into_iter().collect()
}
