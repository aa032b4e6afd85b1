//! What a URL can carry in place of headers, and presigned URLs of Signature Version 2.
//!
//! That version covers the method, the path, Content-MD5, Content-Type, the `x-amz-` headers and only some parameters.
//! Whoever has a link could add or remove any other, so a request must not depend on one.

use std::collections::HashSet;
use std::time::SystemTime;

use hyper::header::{AUTHORIZATION, HeaderMap, HeaderName, HeaderValue};
use s3s::{S3Result, s3_error};

use crate::digest::{Algorithm, Checksum};

const SECONDS_MAX: u64 = 7 * 24 * 3600;
/// By which the signer's clock may be ahead.
const SKEW_SECONDS: u64 = 15 * 60;
/// After `x-amz-`.
const V4_PARAMETERS: [&str; 7] =
    ["algorithm", "credential", "date", "expires", "signedheaders", "signature", "content-sha256"];
pub const V2_PARAMETERS: [&str; 3] = ["AWSAccessKeyId", "Expires", "Signature"];
pub const V2_HEADERS: [&str; 2] = ["content-md5", "content-type"];
/// Those that version 2 covers, and that an operation below takes.
const V2_COVERED: [&str; 12] = [
    "partNumber",
    "response-cache-control",
    "response-content-disposition",
    "response-content-encoding",
    "response-content-language",
    "response-content-type",
    "response-expires",
    "tagging",
    "uploadId",
    "uploads",
    "versionId",
    "location",
];
/// No listing is here, since a link's prefix could be removed. Nor is any change to a bucket or a batch delete, whose
/// subresource or body could be.
const V2_OPERATIONS: [&str; 16] = [
    "GetObject",
    "HeadObject",
    "PutObject",
    "CopyObject",
    "DeleteObject",
    "GetObjectTagging",
    "PutObjectTagging",
    "DeleteObjectTagging",
    "CreateMultipartUpload",
    "UploadPart",
    "UploadPartCopy",
    "ListParts",
    "CompleteMultipartUpload",
    "AbortMultipartUpload",
    "HeadBucket",
    "GetBucketLocation",
];
const V4_CURE: &str = "sign with version 4 (in boto3, signature_version=\"s3v4\")";

type Parameters = [(String, String)];

/// Makes headers of the parameters that stand for them, and returns their names. s3s then checks the signature: in
/// version 4 it covers them as parameters, and in version 2 as headers.
pub fn hoist(parameters: &Parameters, headers: &mut HeaderMap, is_v2: bool) -> S3Result<Vec<String>> {
    let mut hoisted = Vec::new();
    for (name, value) in parameters {
        let name = name.to_ascii_lowercase();
        match name.strip_prefix("x-amz-") {
            None if is_v2 && V2_HEADERS.contains(&name.as_str()) => {}
            None => continue,
            Some(rest)
                if rest.starts_with("rdma-") || ["trailer", "decoded-content-length"].contains(&rest) =>
            {
                return Err(s3_error!(
                    NotImplemented,
                    "the parameter {name:?} is not implemented; send a header"
                ));
            }
            Some(_) if is_v2 => {}
            Some("expires") if !value.parse().is_ok_and(|seconds: u64| seconds <= SECONDS_MAX) => {
                return Err(too_long());
            }
            Some(rest) if V4_PARAMETERS.contains(&rest) || is_of_no_body(rest, value) => continue,
            Some(_) => {}
        }
        let header = HeaderName::try_from(&name).ok().zip(HeaderValue::from_bytes(value.as_bytes()).ok());
        let (header, value) =
            header.ok_or_else(|| s3_error!(InvalidArgument, "the parameter {name:?} cannot be a header"))?;
        if headers.get_all(&header).iter().any(|sent| *sent != value) {
            return Err(s3_error!(AccessDenied, "the header {name} is not as the URL has it"));
        }
        headers.insert(header, value);
        hoisted.push(name);
    }
    Ok(hoisted)
}

/// The JavaScript SDK presigns an upload with the checksum of the body that it has then, which is none.
fn is_of_no_body(name: &str, value: &str) -> bool {
    let algorithm = name.strip_prefix("checksum-").and_then(Algorithm::named);
    name == "sdk-checksum-algorithm"
        || algorithm.is_some_and(|algorithm| Checksum::of(algorithm, &[]).value == value)
}

fn too_long() -> s3s::S3Error {
    s3_error!(AccessDenied, "a presigned URL may last for at most {SECONDS_MAX} seconds")
}

/// Refuses all that s3s would leave out of the text that is signed, or that gives the same text as another request.
/// The parameters have been hoisted.
pub fn check_v2(parameters: &Parameters, headers: &HeaderMap) -> S3Result<()> {
    let is_header = |name: &str| name.starts_with("x-amz-") || V2_HEADERS.contains(&name);
    let mut seen = HashSet::new();
    for (name, value) in parameters {
        let name = name.as_str();
        let is_covered = V2_PARAMETERS.contains(&name)
            || V2_COVERED.contains(&name)
            || is_header(&name.to_ascii_lowercase());
        // Values are signed decoded, so `partNumber=1%26uploadId%3D2` has the signature of two parameters.
        let hides_another = V2_COVERED.iter().any(|other| value.contains(&format!("&{other}")));
        if !is_covered || hides_another || !seen.insert(name) {
            return Err(s3_error!(
                AccessDenied,
                "Signature Version 2 does not cover the parameter {name:?} as it is given; {V4_CURE}"
            ));
        }
        let latest =
            SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs() + SECONDS_MAX + SKEW_SECONDS;
        if name == "Expires" && !value.parse().is_ok_and(|time: u64| time <= latest) {
            return Err(too_long());
        }
    }
    for (name, value) in headers {
        let is_unclear =
            headers.get_all(name).iter().count() > 1 || str::from_utf8(value.as_bytes()).is_err();
        // s3s would neither check such a body nor take it out of its chunks.
        let describes_body = name == "x-amz-content-sha256" && value != "UNSIGNED-PAYLOAD";
        if name == AUTHORIZATION || describes_body || (is_header(name.as_str()) && is_unclear) {
            return Err(s3_error!(
                AccessDenied,
                "Signature Version 2 does not cover the header {name} as it is given; {V4_CURE}"
            ));
        }
    }
    Ok(())
}

pub fn check_v2_operation(operation: &str) -> S3Result<()> {
    if V2_OPERATIONS.contains(&operation) {
        return Ok(());
    }
    Err(s3_error!(AccessDenied, "Signature Version 2 does not cover all of a {operation} request; {V4_CURE}"))
}
