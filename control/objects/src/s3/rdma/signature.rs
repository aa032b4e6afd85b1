//! Signatures on the RDMA routes. s3s cannot check them: hipObject signs for a service of its own, and leaves
//! out the payload's hash.

use std::time::SystemTime;

use hyper::http::request::Parts;
use rocewell_wire::s3rdma::header;
use rocewell_wire::sigv4::{self, Authorization, EMPTY_PAYLOAD, Request};
use s3s::auth::Credentials;
use s3s::{S3Result, s3_error};

use crate::Catalog;
use crate::s3::headers::text;
use crate::s3::signature::signed_headers;

const SERVICES: [&str; 2] = ["s3", "hipobj"];

/// Of a request without a body or a query.
pub fn verify(catalog: &Catalog, Parts { method, uri, headers, .. }: &Parts) -> S3Result<Credentials> {
    let authorization = text(headers, "authorization")
        .ok_or_else(|| s3_error!(AccessDenied, "every request must be signed"))?;
    let claim = Authorization::parse(authorization).filter(|claim| SERVICES.contains(&claim.service));
    let claim = claim
        .ok_or_else(|| s3_error!(AuthorizationHeaderMalformed, "it is no signature for s3 or hipobj"))?;
    let signed = signed_headers(headers, uri)?;
    for name in headers.keys().map(|name| name.as_str()) {
        let is_amazons = name.starts_with("x-amz-");
        if (is_amazons && !signed.contains(name))
            || (signed.contains(name) && headers.get_all(name).iter().count() > 1)
        {
            return Err(s3_error!(AccessDenied, "the header {name} is not signed, or comes twice"));
        }
        let is_known = ["x-amz-date", "x-amz-content-sha256", "x-amz-user-agent"].contains(&name);
        let is_a_check =
            name.starts_with("if-") || ["content-md5", "range", header::CHECKSUM].contains(&name);
        if is_a_check || (is_amazons && !is_known && !name.starts_with("x-amz-rdma-")) {
            return Err(s3_error!(NotImplemented, "the header {name} means nothing on this route"));
        }
    }
    let time = text(headers, "x-amz-date").unwrap_or_default();
    let payload_hash = text(headers, "x-amz-content-sha256").unwrap_or(EMPTY_PAYLOAD);
    let mut covered =
        Vec::from_iter(signed.iter().map(|name| (name.as_str(), text(headers, name).unwrap_or_default())));
    covered.sort_unstable();
    let Authorization { region, service, .. } = claim;
    let (method, path) = (method.as_str(), uri.path());
    let request = Request { method, path, query: "", headers: &covered, payload_hash, time, region, service };
    let secret = catalog.secret_of(claim.key)?;
    if !request.has_signature(&claim, &secret) {
        return Err(s3_error!(SignatureDoesNotMatch, "the signature is not that of this request and key"));
    }
    if !sigv4::is_fresh(time, SystemTime::now()) {
        return Err(s3_error!(
            RequestTimeTooSkewed,
            "x-amz-date must be within 15 minutes of the server's time"
        ));
    }
    Ok(Credentials { access_key: claim.key.to_owned(), secret_key: secret.into() })
}
