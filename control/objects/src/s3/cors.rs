//! Which pages a browser lets use a bucket. A rule gives no right: each request still needs its signature.

use std::sync::Arc;

use hyper::header::{self, HeaderMap, HeaderName, HeaderValue};
use hyper::{Method, StatusCode};
use s3s::dto::*;
use s3s::{S3Request, S3Response, S3Result, s3_error};

use super::headers::text;
use super::{Answer, custom_error, ingest};
use crate::settings::Setting;
use crate::{Bucket, Catalog, Served};

const RULES_MAX: usize = 100;
const ID_MAX: usize = 255;
const METHODS: [&str; 5] = ["GET", "PUT", "POST", "DELETE", "HEAD"];
const REQUEST_METHOD: &str = "access-control-request-method";
/// Each is held against each pattern, for a client that has not signed.
const REQUEST_HEADERS_MAX: usize = 100;
const VARY: HeaderValue =
    HeaderValue::from_static("Origin, Access-Control-Request-Headers, Access-Control-Request-Method");

static RULES: Setting<CORSConfiguration, Vec<CORSRule>> = Setting::new("cors", 64 << 10, check);

pub fn get(bucket: &Served, _: S3Request<GetBucketCorsInput>) -> Answer<GetBucketCorsOutput> {
    let rules = bucket.store().and_then(|bucket| RULES.get(bucket));
    let rules = rules.ok_or_else(|| s3_error!(NoSuchCORSConfiguration, "the bucket has no CORS rules"))?;
    Ok(S3Response::new(GetBucketCorsOutput { cors_rules: Some(rules.to_vec()) }))
}

pub fn put(bucket: &Bucket, request: S3Request<PutBucketCorsInput>) -> Answer<PutBucketCorsOutput> {
    ingest::check_posted(&request)?;
    RULES.put(bucket, &request.input.cors_configuration).map(|()| S3Response::new(Default::default()))
}

pub fn delete(bucket: &Bucket, _: S3Request<DeleteBucketCorsInput>) -> Answer<DeleteBucketCorsOutput> {
    RULES.delete(bucket).map(|()| S3Response::new(Default::default()))
}

fn check(CORSConfiguration { cors_rules: rules }: &CORSConfiguration) -> S3Result<Vec<CORSRule>> {
    if !(1..=RULES_MAX).contains(&rules.len()) {
        return Err(s3_error!(MalformedXML, "a bucket has 1 to {RULES_MAX} CORS rules"));
    }
    for rule in rules {
        let is_bad_pattern =
            |it: &&String| it.matches('*').count() > 1 || !it.bytes().all(|byte| byte.is_ascii_graphic());
        let mut patterns = rule.allowed_origins.iter().chain(rule.allowed_headers.iter().flatten());
        let is_bad_name = |name: &&String| name.contains('*') || name.parse::<HeaderName>().is_err();
        let cause = if let Some(bad) = rule.allowed_methods.iter().find(|it| !METHODS.contains(&it.as_str()))
        {
            format!("the method {bad:?} is not one of {}", METHODS.join(", "))
        } else if let Some(bad) = patterns.find(is_bad_pattern) {
            format!("{bad:?} must be ASCII without blanks, and may have one * at most")
        } else if let Some(bad) = rule.expose_headers.iter().flatten().find(is_bad_name) {
            format!("ExposeHeader {bad:?} must be one header's name, without *")
        } else if rule.max_age_seconds.is_some_and(|seconds| seconds < 0) {
            "MaxAgeSeconds cannot be negative".to_owned()
        } else if rule.id.as_ref().is_some_and(|id| id.chars().count() > ID_MAX) {
            format!("a rule's ID may have {ID_MAX} characters")
        } else {
            continue;
        };
        return Err(s3_error!(InvalidRequest, "{cause}"));
    }
    Ok(rules.clone())
}

fn rules_of(catalog: &Catalog, bucket: &str) -> Option<Arc<Vec<CORSRule>>> {
    RULES.get(catalog.online(bucket)?.store()?)
}

/// For every OPTIONS. Nobody has signed it, so a bucket that does not exist is as one without rules.
pub fn preflight(catalog: &Catalog, bucket: &str, request: &HeaderMap) -> S3Result<HeaderMap> {
    let Some(method) = text(request, REQUEST_METHOD).filter(|_| request.contains_key(header::ORIGIN)) else {
        let cause = "a preflight needs Origin and Access-Control-Request-Method";
        return Err(custom_error(StatusCode::BAD_REQUEST, "BadRequest", cause));
    };
    rules_of(catalog, bucket).and_then(|rules| allow(&rules, method, request)).ok_or_else(|| {
        let cause = "no CORS rule of the bucket allows this origin, method and headers";
        custom_error(StatusCode::FORBIDDEN, "AccessForbidden", cause)
    })
}

/// For any other request that has an Origin.
pub fn response_headers(catalog: &Catalog, bucket: &str, method: &Method, request: &HeaderMap) -> HeaderMap {
    let Some(rules) = rules_of(catalog, bucket) else { return HeaderMap::new() };
    let method = text(request, REQUEST_METHOD).unwrap_or(method.as_str());
    allow(&rules, method, request).unwrap_or_else(|| HeaderMap::from_iter([(header::VARY, VARY)]))
}

/// By the first rule that fits.
fn allow(rules: &[CORSRule], method: &str, request: &HeaderMap) -> Option<HeaderMap> {
    let origin = text(request, "origin").filter(|origin| !origin.is_empty())?;
    let mut asked = Vec::new();
    for list in request.get_all(header::ACCESS_CONTROL_REQUEST_HEADERS) {
        let names = list.to_str().ok()?.split(',').map(str::trim).filter(|name| !name.is_empty());
        asked.extend(names.take(REQUEST_HEADERS_MAX + 1).map(str::to_ascii_lowercase));
    }
    let rule = rules.iter().filter(|_| asked.len() <= REQUEST_HEADERS_MAX).find(|rule| {
        let is_allowed = |name: &String| rule.allowed_headers.iter().flatten().any(|it| fits(it, name));
        rule.allowed_methods.iter().any(|allowed| allowed == method)
            && rule.allowed_origins.iter().any(|pattern| fits(pattern, origin))
            && asked.iter().all(is_allowed)
    })?;
    // A browser takes `*` only without credentials (Fetch, 3.2.5).
    let is_for_all = rule.allowed_origins.iter().any(|pattern| pattern == "*");
    let values = [
        (header::ACCESS_CONTROL_ALLOW_ORIGIN, if is_for_all { "*" } else { origin }.to_owned()),
        (header::ACCESS_CONTROL_ALLOW_CREDENTIALS, if is_for_all { "" } else { "true" }.to_owned()),
        (header::ACCESS_CONTROL_ALLOW_METHODS, rule.allowed_methods.join(", ")),
        (header::ACCESS_CONTROL_ALLOW_HEADERS, asked.join(", ")),
        (
            header::ACCESS_CONTROL_EXPOSE_HEADERS,
            rule.expose_headers.as_deref().unwrap_or_default().join(", "),
        ),
        (header::ACCESS_CONTROL_MAX_AGE, rule.max_age_seconds.map(|it| it.to_string()).unwrap_or_default()),
    ];
    let given = values.into_iter().filter(|(_, value)| !value.is_empty());
    Some(
        given
            .filter_map(|(name, value)| Some((name, value.parse().ok()?)))
            .chain([(header::VARY, VARY)])
            .collect(),
    )
}

/// Origins and the names of headers are the same in either case.
fn fits(pattern: &str, text: &str) -> bool {
    let Some((start, end)) = pattern.split_once('*') else { return pattern.eq_ignore_ascii_case(text) };
    let text = text.as_bytes();
    text.len() >= start.len() + end.len()
        && text[..start.len()].eq_ignore_ascii_case(start.as_bytes())
        && text[text.len() - end.len()..].eq_ignore_ascii_case(end.as_bytes())
}
