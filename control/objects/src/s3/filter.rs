//! A request's way to s3s and back: what is refused or mended before it, and what it leaves out of an answer.

use std::sync::Arc;

use hyper::body::{Body, Incoming};
use hyper::header::{CONTENT_RANGE, CONTENT_TYPE, HeaderMap, HeaderValue, ORIGIN};
use hyper::http::request::Parts;
use hyper::{Method, Request, StatusCode, Uri};
use percent_encoding::percent_decode_str;
use s3s::service::S3Service;
use s3s::{HttpResponse, S3Result, s3_error};

use super::address::{Address, Domains};
use super::admission::LISTING_BYTES;
use super::body::Bounded;
use super::budget::Resource;
use super::exchange::{Exchange, SMALL_PIECE_BYTES};
use super::rdma::{self, Class, Client};
use super::signature::{self, Coverage};
use super::{attributes, cors, errors, foreign, lenient};
use crate::trace::TraceContext;

pub use super::body::Buffered;

/// What it costs to hold a header, beside its bytes.
const HEADER_OVERHEAD: usize = 32;

pub struct Filter {
    pub service: S3Service,
    pub client: Arc<Client>,
    pub domains: Domains,
}

impl Filter {
    pub async fn answer(&self, request: Request<Incoming>, exchange: &Exchange) -> HttpResponse {
        let (mut head, incoming) = request.into_parts();
        let is_empty = incoming.is_end_stream();
        let body = Bounded::new(&mut head, incoming, exchange);
        let Address { bucket, key, is_in_host } = self.domains.address(&head);
        exchange.set_head_bytes(head_bytes(&head));
        exchange.note(|record| {
            (record.method, record.access_key) = (Some(head.method.clone()), signature::claimed_key(&head));
            (record.bucket, record.key) = (bucket.clone(), key);
            record.trace = TraceContext::of(&head.headers);
        });
        head.extensions.insert(exchange.clone());
        let (catalog, bucket) = (&self.client.catalog, bucket.unwrap_or_default());
        if head.method == Method::OPTIONS {
            exchange.note(|record| record.operation = Some("Preflight".into()));
            return cors::preflight(catalog, &bucket, &head.headers).map_or_else(
                errors::response,
                |headers| {
                    let mut response = HttpResponse::default();
                    *response.headers_mut() = headers;
                    response
                },
            );
        }
        let cors_headers = (head.headers.contains_key(ORIGIN))
            .then(|| cors::response_headers(catalog, &bucket, &head.method, &head.headers));
        let outcome = self.call(head, body, is_empty, is_in_host).await;
        let mut response = outcome.unwrap_or_else(errors::response);
        if let Some(failure) = exchange.take_body_failure().filter(|_| !response.status().is_success()) {
            response = errors::response(failure);
        }
        response.headers_mut().extend(cors_headers.unwrap_or_default());
        response
    }

    async fn call(
        &self,
        mut head: Parts,
        body: Bounded,
        is_empty: bool,
        is_in_host: bool,
    ) -> S3Result<HttpResponse> {
        if head.method == Method::POST && is_form(&head.headers) {
            return Err(s3_error!(
                NotImplemented,
                "uploads by HTML form are not implemented; use a presigned PUT"
            ));
        }
        let coverage = Coverage::of(&mut head)?;
        if is_in_host && !coverage.covers("host") {
            return Err(s3_error!(
                AccessDenied,
                "every request must be signed, with the host that names its bucket"
            ));
        }
        foreign::refusal(&head)?;
        let buffer = match rdma::classify(&self.client, &head, is_empty)? {
            Class::Route => return rdma::answer(self.client.clone(), head).await,
            Class::S3(buffer) => buffer,
        };
        lenient::mend(&self.client.catalog, &mut head, &coverage);
        let exchange = Exchange::of(&head.extensions).clone();
        head.extensions.insert(coverage);
        if let Some(buffer) = &buffer {
            head.extensions.insert(buffer.clone());
        }
        let response = self.service.call(Request::from_parts(head, s3s::Body::http_body(body))).await;
        let mut response = response.map_err(|error| s3_error!(InternalError, "{error:?}"))?;
        if let Some(buffer) = buffer {
            buffer.acknowledge(&mut response);
            let moved = response.headers().get(rocewell_wire::s3rdma::header::BYTES);
            let moved = moved.and_then(|bytes| bytes.to_str().ok()?.parse().ok());
            exchange.note(|record| record.rdma_bytes = Some(moved.unwrap_or(0)));
        }
        // s3s does so only for a GET.
        if response.status() == StatusCode::OK && response.headers().contains_key(CONTENT_RANGE) {
            *response.status_mut() = StatusCode::PARTIAL_CONTENT;
        }
        escape_carriage_returns(&mut response);
        attributes::unquote_etag(&mut response);
        charge_xml(&response, &exchange)?;
        Ok(response)
    }
}

fn head_bytes(head: &Parts) -> usize {
    let headers =
        head.headers.iter().map(|(name, value)| name.as_str().len() + value.len() + HEADER_OVERHEAD);
    headers.sum::<usize>() + head.uri.path_and_query().map_or(0, |target| target.as_str().len())
}

/// s3s would hold such a body whole before it had checked any signature.
fn is_form(headers: &HeaderMap) -> bool {
    const FORM: &[u8] = b"multipart/form-data";
    let is_form = |kind: &HeaderValue| {
        kind.as_bytes().get(..FORM.len()).is_some_and(|it| it.eq_ignore_ascii_case(FORM))
    };
    headers.get_all(CONTENT_TYPE).iter().any(is_form)
}

/// s3s leaves them bare, and a parser reads those as line feeds (XML 1.0, 2.11), so a client would get another key.
fn escape_carriage_returns(response: &mut HttpResponse) {
    if let Some(xml) = response.body().bytes().filter(|xml| xml.contains(&b'\r')) {
        *response.body_mut() = Vec::from_iter(xml.split(|byte| *byte == b'\r')).join(&b"&#13;"[..]).into();
    }
}

/// A page stays in memory until its client has taken it. The answer to a change was charged with its request's body.
fn charge_xml(response: &HttpResponse, exchange: &Exchange) -> S3Result<()> {
    let length = response.body().bytes().map_or(0, |xml| xml.len());
    let paid = exchange.note(|record| match &record.operation {
        Some(operation) if operation.starts_with("List") => LISTING_BYTES,
        _ if record.method == Some(Method::GET) => SMALL_PIECE_BYTES,
        _ => length,
    });
    if length > paid { exchange.charge(Resource::Bytes, length - paid) } else { Ok(()) }
}

/// Decoded.
pub fn query(uri: &Uri) -> impl Iterator<Item = (String, String)> {
    let decode = |text: &str| percent_decode_str(&text.replace('+', " ")).decode_utf8_lossy().into_owned();
    let pairs = uri.query().unwrap_or_default().split('&').filter(|pair| !pair.is_empty());
    let pairs = pairs.map(|pair| pair.split_once('=').unwrap_or((pair, "")));
    pairs.map(move |(name, value)| (decode(name), decode(value)))
}
