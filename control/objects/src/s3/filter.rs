//! What is refused before s3s sees it, and the bounds on a body that s3s lacks.

use std::io;
use std::pin::Pin;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, PoisonError};
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use hyper::body::{Body, Frame, Incoming, SizeHint};
use hyper::header::{ACCEPT_RANGES, AUTHORIZATION, CONNECTION, CONTENT_TYPE, EXPECT, HeaderMap, HeaderValue};
use hyper::{Method, Request, Uri};
use percent_encoding::percent_decode_str;
use s3s::service::S3Service;
use s3s::{HttpResponse, S3Error, S3Result, s3_error};
use tokio::time::{Sleep, sleep};

use super::access::signed_headers;
use super::chunks::Divider;
use super::rdma::{self, Class, Client};
use super::{STALL_TIME_MAX, foreign};

/// s3s holds a whole XML body, and each whole chunk that is signed.
pub const XML_BYTES_MAX: usize = 4 << 20;
const BUFFERED_BYTES_MAX: usize = 16 << 20;
/// A shorter frame is copied, or it could pin a whole read buffer.
const SHARED_FRAME_BYTES_MIN: usize = 64 << 10;
/// What it costs to hold a frame, beside its bytes.
const FRAME_OVERHEAD: usize = 64;

pub async fn answer(
    service: S3Service,
    client: Arc<Client>,
    request: Request<Incoming>,
) -> io::Result<HttpResponse> {
    let (mut head, incoming) = request.into_parts();
    let (awaits_continue, is_empty) = (head.headers.contains_key(EXPECT), incoming.is_end_stream());
    let buffered =
        Buffered { count: Arc::default(), posted: (head.method == Method::POST).then(Arc::default) };
    let admitted = refusal(&head.method, &head.uri, &head.headers).and_then(|()| foreign::refusal(&head));
    let outcome = match admitted.and_then(|()| rdma::classify(&client, &head, is_empty)) {
        Err(error) => Err(error),
        Ok(Class::Route) => rdma::answer(client, head).await,
        Ok(Class::S3(buffer)) => {
            head.extensions.insert(buffered.clone());
            if let Some(buffer) = &buffer {
                head.extensions.insert(buffer.clone());
            }
            let body = Bounded { incoming, divider: Divider::of(&head), buffered, stall: None };
            let body = s3s::Body::http_body(body);
            let response = service.call(Request::from_parts(head, body)).await;
            let mut response = response.map_err(|error| io::Error::other(format!("{error:?}")))?;
            buffer.inspect(|buffer| buffer.acknowledge(&mut response));
            escape_carriage_returns(&mut response);
            Ok(response)
        }
    };
    let mut response = outcome.or_else(S3Error::to_http_response).map_err(io::Error::other)?;
    // Whether such a client then sends its body cannot be known, so nor can where its next request starts.
    // And hyper sends no 100 for an empty body, after which botocore misreads the connection's next answer.
    if awaits_continue && (is_empty || !response.status().is_success()) {
        response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
    }
    Ok(response)
}

/// s3s leaves them bare, and a parser reads those as line feeds (XML 1.0, 2.11), so a client would get another key.
fn escape_carriage_returns(response: &mut HttpResponse) {
    let is_object = response.headers().contains_key(ACCEPT_RANGES);
    if let Some(xml) = response.body().bytes().filter(|xml| !is_object && xml.contains(&b'\r')) {
        *response.body_mut() = Vec::from_iter(xml.split(|byte| *byte == b'\r')).join(&b"&#13;"[..]).into();
    }
}

/// Decoded.
pub fn query(uri: &Uri) -> impl Iterator<Item = (String, String)> {
    let decode = |text: &str| percent_decode_str(&text.replace('+', " ")).decode_utf8_lossy().into_owned();
    let pairs =
        uri.query().unwrap_or_default().split('&').map(|pair| pair.split_once('=').unwrap_or((pair, "")));
    pairs.map(move |(name, value)| (decode(name), decode(value)))
}

fn refusal(method: &Method, uri: &Uri, headers: &HeaderMap) -> S3Result<()> {
    let starts_with = |value: &HeaderValue, start: &str| {
        value.as_bytes().get(..start.len()).is_some_and(|found| found.eq_ignore_ascii_case(start.as_bytes()))
    };
    if headers.get_all(AUTHORIZATION).iter().any(|value| !starts_with(value, "AWS4-"))
        || query(uri).any(|(name, _)| name == "Signature")
    {
        Err(s3_error!(InvalidRequest, "only Signature Version 4 is accepted; use AWS4-HMAC-SHA256"))
    } else if method == Method::POST
        && headers.get_all(CONTENT_TYPE).iter().any(|value| starts_with(value, "multipart/form-data"))
    {
        Err(s3_error!(NotImplemented, "uploads by HTML form are not implemented; use a presigned PUT"))
    } else {
        signed_headers(headers, uri).map(drop)
    }
}

#[derive(Clone)]
pub struct Buffered {
    /// How many bytes have come since the request's handler last took some.
    count: Arc<AtomicUsize>,
    /// The body of a POST, which s3s parses without checking it.
    posted: Option<Arc<Mutex<Vec<u8>>>>,
}

impl Buffered {
    pub fn clear(&self) {
        self.count.store(0, Ordering::Relaxed);
    }

    pub fn take_posted(&self) -> Vec<u8> {
        let Some(posted) = &self.posted else { return Vec::new() };
        std::mem::take(&mut posted.lock().unwrap_or_else(PoisonError::into_inner))
    }

    fn add(&self, data: Bytes) -> io::Result<Bytes> {
        if self.count.fetch_add(data.len() + FRAME_OVERHEAD, Ordering::Relaxed) > BUFFERED_BYTES_MAX {
            return Err(io::Error::other(format!("a chunk is over {} MiB", BUFFERED_BYTES_MAX >> 20)));
        }
        if let Some(posted) = &self.posted {
            posted.lock().unwrap_or_else(PoisonError::into_inner).extend_from_slice(&data);
        }
        Ok(if data.len() < SHARED_FRAME_BYTES_MIN { Bytes::copy_from_slice(&data) } else { data })
    }
}

struct Bounded {
    incoming: Incoming,
    divider: Option<Divider>,
    buffered: Buffered,
    stall: Option<Pin<Box<Sleep>>>,
}

impl Bounded {
    fn poll_incoming(&mut self, context: &mut Context<'_>) -> Poll<Option<io::Result<Frame<Bytes>>>> {
        let Poll::Ready(frame) = Pin::new(&mut self.incoming).poll_frame(context) else {
            ready!(self.stall.get_or_insert_with(|| Box::pin(sleep(STALL_TIME_MAX))).as_mut().poll(context));
            let error = io::Error::new(io::ErrorKind::TimedOut, "the client stopped sending");
            return Poll::Ready(Some(Err(error)));
        };
        self.stall = None;
        Poll::Ready(frame.map(|frame| match frame.map_err(io::Error::other)?.into_data() {
            Ok(data) => self.buffered.add(data).map(Frame::data),
            Err(trailers) => Ok(trailers),
        }))
    }
}

impl Body for Bounded {
    type Data = Bytes;
    type Error = io::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<io::Result<Frame<Bytes>>>> {
        loop {
            if let Some(piece) = self.divider.as_mut().and_then(|divider| divider.take().transpose()) {
                return Poll::Ready(Some(piece.map(Frame::data)));
            }
            match (ready!(self.poll_incoming(context)), &mut self.divider) {
                (Some(Ok(frame)), Some(divider)) if frame.is_data() => {
                    divider.feed(frame.into_data().unwrap_or_default());
                }
                (frame, _) => return Poll::Ready(frame),
            }
        }
    }

    fn is_end_stream(&self) -> bool {
        self.incoming.is_end_stream() && self.divider.as_ref().is_none_or(Divider::is_drained)
    }

    fn size_hint(&self) -> SizeHint {
        if self.divider.is_some() { SizeHint::default() } else { self.incoming.size_hint() }
    }
}
