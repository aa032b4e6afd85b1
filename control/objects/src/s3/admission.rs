//! What a request must pass once s3s has checked its signature, and before its rights are looked at. What would change
//! the result if it were ignored is refused. Any other header or parameter is ignored, as on AWS.

use hyper::header::HeaderValue;
use s3s::access::S3AccessContext;
use s3s::{S3Result, s3_error};

use super::budget::Resource;
use super::exchange::Exchange;
use super::filter::query;
use super::presigned::{self, V2_HEADERS, V2_PARAMETERS};
use super::signature::Coverage;
use crate::digest::Algorithm;

/// Those whose body is an object's, and not XML.
pub const UPLOADS: [&str; 2] = ["PutObject", "UploadPart"];
/// A page of keys ends at about this much XML. Any excess is charged when it is known.
pub const LISTING_BYTES: usize = 512 << 10;
/// After `x-amz-`. Browsers' SDKs and proxies add them to a signed request, and none can widen it.
const MAY_BE_UNSIGNED: [&str; 3] = ["user-agent", "cf-id", "content-sha256"];
/// After `x-amz-`: how the names begin of features that we lack, and of conditions that we cannot check.
const LACKING: [&str; 12] = [
    "server-side-encryption",
    "object-lock-",
    "bucket-object-lock-",
    "grant-",
    "website-redirect-location",
    "write-offset-bytes",
    "rename-source",
    "if-",
    "expected-bucket-owner",
    "source-expected-bucket-owner",
    "copy-source-",
    "rdma-",
];
/// s3s takes a request about a subresource that it does not know for one of these.
const DESTRUCTIVE: [&str; 5] = ["PutObject", "CopyObject", "DeleteObject", "CreateBucket", "DeleteBucket"];

pub fn check(request: &mut S3AccessContext<'_>) -> S3Result<()> {
    let exchange = Exchange::of(request.extensions_mut()).clone();
    let coverage: Coverage = request.extensions_mut().remove().expect("the filter has found it");
    let operation = request.s3_op().name();
    exchange.note(|record| record.operation = Some(operation.to_owned()));
    let caller =
        request.credentials().ok_or_else(|| s3_error!(AccessDenied, "every request must be signed"))?;
    exchange.admit(&caller.access_key)?;
    let is_v2 = matches!(coverage, Coverage::V2);
    if is_v2 {
        presigned::check_v2_operation(operation)?;
    }
    for (name, value) in request.headers() {
        let Some(rest) = name.as_str().strip_prefix("x-amz-") else { continue };
        // Or a presigned PUT with a copy source added would be a copy, with the signer's rights.
        let is_signed = coverage.covers(name.as_str()) || MAY_BE_UNSIGNED.contains(&rest);
        let text = str::from_utf8(value.as_bytes()).ok().filter(|_| is_signed);
        let text =
            text.ok_or_else(|| s3_error!(AccessDenied, "the header {name} is not signed, or is not UTF-8"))?;
        // s3s would panic.
        if text.split_whitespace().any(|word| word == "=?=") {
            return Err(s3_error!(InvalidArgument, "the header {name} has a malformed encoded word"));
        }
        if !is_served(rest, value, operation) {
            return Err(s3_error!(
                NotImplemented,
                "the header {name} asks for something that is not implemented"
            ));
        }
    }
    for (name, value) in query(request.uri()) {
        let lower = name.to_ascii_lowercase();
        let is_of_v2 =
            is_v2 && (V2_PARAMETERS.contains(&name.as_str()) || V2_HEADERS.contains(&lower.as_str()));
        let is_refused = match name.as_str() {
            "versionId" => value != "null",
            // AWS leaves the names that begin so to clients, but for its own, which are headers by now.
            _ => DESTRUCTIVE.contains(&operation) && !lower.starts_with("x-") && !is_of_v2,
        };
        if is_refused {
            return Err(s3_error!(NotImplemented, "the parameter {name:?} is not implemented"));
        }
    }
    if operation.starts_with("List") { exchange.charge(Resource::Bytes, LISTING_BYTES) } else { Ok(()) }
}

/// `name` is what follows `x-amz-`.
fn is_served(name: &str, value: &HeaderValue, operation: &str) -> bool {
    let is = |word: &str| value.as_bytes().eq_ignore_ascii_case(word.as_bytes());
    match name {
        // There is only one owner.
        "acl" => is("private") || is("bucket-owner-full-control") || is("bucket-owner-read"),
        "storage-class" => is("STANDARD"),
        "object-lock-legal-hold" => is("OFF"),
        "bucket-object-lock-enabled" | "server-side-encryption-bucket-key-enabled" => is("false"),
        "object-attributes" => operation == "GetObjectAttributes",
        "rdma-token" => operation == "GetObject" || UPLOADS.contains(&operation),
        "copy-source" => operation.contains("Copy"),
        "copy-source-range" => operation == "UploadPartCopy",
        "copy-source-if-match" | "copy-source-if-none-match" => true,
        "copy-source-if-modified-since" | "copy-source-if-unmodified-since" => true,
        "checksum-mode" | "checksum-type" => true,
        "checksum-algorithm" | "sdk-checksum-algorithm" => {
            value.to_str().ok().and_then(Algorithm::named).is_some()
        }
        _ => match name.strip_prefix("checksum-") {
            Some(algorithm) => Algorithm::named(algorithm).is_some() && !operation.contains("Copy"),
            None => !LACKING.iter().any(|start| name.starts_with(start)),
        },
    }
}
