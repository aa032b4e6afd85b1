//! What a signature covers. s3s checks it, but leaves that question open.

use std::collections::HashSet;

use hyper::Uri;
use hyper::header::{AUTHORIZATION, HeaderMap, HeaderValue};
use hyper::http::request::Parts;
use percent_encoding::percent_decode_str;
use rocewell_wire::sigv4::{self, Authorization};
use s3s::{S3Result, s3_error};

use super::filter::query;
use super::headers::text;
use super::presigned;
use crate::Catalog;

const PARAMETERS_MAX: usize = 100;
const ACCESS_KEY_BYTES_MAX: usize = 128;

/// Which headers a request's signature covers, if it proves right.
#[derive(Clone)]
pub enum Coverage {
    V2,
    V4(HashSet<String>),
}

impl Coverage {
    /// Also makes headers of the parameters that stand for them.
    pub fn of(Parts { uri, headers, .. }: &mut Parts) -> S3Result<Self> {
        let parameters = Vec::from_iter(query(uri).take(PARAMETERS_MAX + 1));
        if parameters.len() > PARAMETERS_MAX {
            return Err(s3_error!(InvalidRequest, "a URL may have {PARAMETERS_MAX} parameters"));
        }
        // With version 2 in a header s3s checks no time, and a link would be good for ever.
        if headers.get_all(AUTHORIZATION).iter().any(|value| !value.as_bytes().starts_with(b"AWS4-")) {
            return Err(s3_error!(
                InvalidRequest,
                "only Signature Version 4 is accepted in a header; use AWS4-HMAC-SHA256"
            ));
        }
        if parameters.iter().any(|(name, _)| name == "Signature") {
            presigned::hoist(&parameters, headers, true)?;
            return presigned::check_v2(&parameters, headers).map(|()| Self::V2);
        }
        let hoisted = presigned::hoist(&parameters, headers, false)?;
        let mut signed = signed_headers(headers, uri)?;
        signed.extend(hoisted);
        Ok(Self::V4(signed))
    }

    pub fn covers(&self, name: &str) -> bool {
        match self {
            // Of the host it covers the bucket.
            Self::V2 => name.starts_with("x-amz-") || name == "host" || presigned::V2_HEADERS.contains(&name),
            Self::V4(signed) => signed.contains(name),
        }
    }
}

/// The names that the signature covers. s3s passes over a name that matches no header, so such a name could be
/// added to a captured request; and it copies a header each time that it is named. So both are refused.
pub fn signed_headers(headers: &HeaderMap, uri: &Uri) -> S3Result<HashSet<String>> {
    let mut lists = Vec::new();
    for authorization in headers.get_all(AUTHORIZATION) {
        let text = String::from_utf8_lossy(authorization.as_bytes());
        let rests = text.split("SignedHeaders=").skip(1);
        lists.extend(rests.map(|rest| rest.split(',').next().unwrap_or_default().to_owned()));
    }
    lists.extend(query(uri).filter(|(name, _)| name == "X-Amz-SignedHeaders").map(|(_, list)| list));
    let mut signed = HashSet::new();
    for name in lists.iter().flat_map(|list| list.split(';')) {
        let is_present = headers.contains_key(name) && name == name.to_ascii_lowercase();
        if lists.len() > 1 || !is_present || !signed.insert(name.to_owned()) {
            return Err(s3_error!(
                AccessDenied,
                "SignedHeaders must come once, and name each header once, in lower case, and only if it is sent"
            ));
        }
    }
    Ok(signed)
}

/// The access key that a request names, rightly or not.
pub fn claimed_key(Parts { uri, headers, .. }: &Parts) -> Option<String> {
    let key = |credential: &str| {
        credential.split('/').next().filter(|key| key.len() <= ACCESS_KEY_BYTES_MAX).map(str::to_owned)
    };
    match text(headers, AUTHORIZATION.as_str()) {
        Some(authorization) => key(authorization.split_once("Credential=")?.1),
        None => key(&query(uri).find(|(name, _)| name == "X-Amz-Credential" || name == "AWSAccessKeyId")?.1),
    }
}

/// Changes headers that are signed, since s3s has no step between checking and parsing them. Only a request whose
/// Authorization is right is changed, and it is then signed again. Its time stays, for s3s to judge.
pub fn change_signed(catalog: &Catalog, head: &mut Parts, change: impl FnOnce(&mut Parts)) -> Option<()> {
    let authorization = text(&head.headers, AUTHORIZATION.as_str())?.to_owned();
    let claim = Authorization::parse(&authorization)?;
    let secret = catalog.secret_of(claim.key).ok()?;
    let is_repeated = head.headers.get_all(AUTHORIZATION).iter().count() > 1;
    if is_repeated || !with_canonical(head, &claim, |request| request.has_signature(&claim, &secret))? {
        return None;
    }
    change(head);
    let signed = with_canonical(head, &claim, |request| request.authorization(claim.key, &secret))?;
    head.headers.insert(AUTHORIZATION, HeaderValue::try_from(signed).ok()?).map(drop)
}

/// `None` for a body in signed chunks, whose signatures follow from the request's.
fn with_canonical<T>(
    head: &Parts,
    claim: &Authorization<'_>,
    then: impl FnOnce(sigv4::Request<'_>) -> T,
) -> Option<T> {
    let payload_hash =
        text(&head.headers, "x-amz-content-sha256").filter(|hash| !hash.starts_with("STREAMING-AWS4"))?;
    let encode = |text: &str| sigv4::encode_path(text).replace('/', "%2F");
    let mut parameters =
        Vec::from_iter(query(&head.uri).map(|(name, value)| (encode(&name), encode(&value))));
    parameters.sort();
    let parameters = Vec::from_iter(parameters.iter().map(|(name, value)| format!("{name}={value}")));
    let mut headers = Vec::new();
    for name in claim.signed_headers.split(';').filter(|name| head.headers.contains_key(*name)) {
        let values =
            head.headers.get_all(name).into_iter().map(|value| str::from_utf8(value.as_bytes()).ok());
        headers.push((name, values.collect::<Option<Vec<_>>>()?.join(",")));
    }
    headers.sort();
    Some(then(sigv4::Request {
        method: head.method.as_str(),
        path: &sigv4::encode_path(&percent_decode_str(head.uri.path()).decode_utf8().ok()?),
        query: &parameters.join("&"),
        headers: &Vec::from_iter(headers.iter().map(|(name, value)| (*name, value.as_str()))),
        payload_hash,
        time: text(&head.headers, "x-amz-date")?,
        region: claim.region,
        service: claim.service,
    }))
}
