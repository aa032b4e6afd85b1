//! Gives every answer its request's id, and every error a message. Many of s3s's own have none.

use std::fmt::Write;

use hyper::StatusCode;
use hyper::header::{CONTENT_RANGE, CONTENT_TYPE, HeaderValue};
use s3s::{HttpResponse, S3Error};

use super::headers::text;
use crate::record::Record;

pub fn response(error: S3Error) -> HttpResponse {
    error.to_http_response().unwrap_or_else(|_| {
        let mut response = HttpResponse::default();
        *response.status_mut() = StatusCode::INTERNAL_SERVER_ERROR;
        response
    })
}

/// Also notes the outcome in the record.
pub fn complete(response: &mut HttpResponse, record: &mut Record) {
    record.status = response.status().as_u16();
    if let Ok(id) = HeaderValue::try_from(record.id.to_string()) {
        response.headers_mut().insert("x-amz-request-id", id);
    }
    if record.status < 400 {
        return;
    }
    let old = response.body().bytes().unwrap_or_default();
    let old = String::from_utf8_lossy(&old);
    let code = element(&old, "Code").unwrap_or("InternalError");
    let message = element(&old, "Message").filter(|message| !message.is_empty());
    let message = message.map_or_else(|| default_message(code), str::to_owned);
    let mut xml = String::from(r#"<?xml version="1.0" encoding="UTF-8"?>"#);
    _ = write!(xml, "<Error><Code>{code}</Code><Message>{message}</Message>");
    // By this the CRT knows an empty object, since it begins every download with a range.
    let range = text(response.headers(), CONTENT_RANGE.as_str());
    if let Some(size) = range.and_then(|range| range.strip_prefix("bytes */")) {
        _ = write!(xml, "<ActualObjectSize>{size}</ActualObjectSize>");
    }
    _ = write!(xml, "<RequestId>{}</RequestId></Error>", record.id);
    (record.error, record.message) = (Some(code.to_owned()), Some(unescaped(&message)));
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("application/xml"));
    *response.body_mut() = xml.into();
}

/// Still escaped.
fn element<'a>(xml: &'a str, name: &str) -> Option<&'a str> {
    xml.split_once(&format!("<{name}>"))?.1.split('<').next()
}

fn unescaped(xml: &str) -> String {
    let entities = [("&quot;", "\""), ("&apos;", "'"), ("&lt;", "<"), ("&gt;", ">"), ("&amp;", "&")];
    entities.iter().fold(xml.to_owned(), |text, (entity, character)| text.replace(entity, character))
}

fn default_message(code: &str) -> String {
    let known = match code {
        "SignatureDoesNotMatch" => {
            "the signature is not that of this request and access key; check the secret, and that nothing has \
             changed the request since it was signed"
        }
        "KeyTooLongError" => "a key may have 1,024 bytes",
        "InvalidBucketName" => {
            "a bucket's name has 3 to 63 lower-case letters, digits, dots and hyphens, begins and ends with a \
             letter or a digit, has no two dots in a row, and is not an IP address"
        }
        "InvalidURI" => "the URL is malformed, or is not percent-encoded UTF-8",
        "MalformedXML" => "the body is not the XML that this operation takes",
        "MissingContentLength" => "the request needs a Content-Length",
        "IncompleteBody" => "the body is not as long as its Content-Length",
        _ => {
            let words = code.char_indices().flat_map(|(index, letter)| {
                (index > 0 && letter.is_uppercase()).then_some(' ').into_iter().chain(letter.to_lowercase())
            });
            return words.collect();
        }
    };
    known.to_owned()
}

impl Record {
    /// For a failure of the appliance's own.
    pub(super) fn log_failure(&self, cause: impl std::fmt::Display) {
        let Self { id, peer, operation, bucket, key, .. } = self;
        let [operation, bucket, key] =
            [operation, bucket, key].map(|name| name.as_deref().unwrap_or_default());
        log::error!(peer:%, operation, bucket, key, request_id:% = id; "an S3 request failed: {cause}");
    }
}
