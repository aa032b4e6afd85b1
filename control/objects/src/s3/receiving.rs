//! Has hyper read one request. It is never given an answer to send, and is dropped once there is one: it cannot send a
//! file, its own errors have no body, and it would keep its buffers for as long as a connection is idle.

use std::convert::Infallible;
use std::future::{pending, poll_fn};
use std::io;
use std::pin::{Pin, pin};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, PoisonError};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use hyper::body::{Body, Incoming};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use s3s::{S3Error, s3_error};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, ReadBuf};
use tokio::time::timeout;

use super::custom_error;
use super::exchange::{Exchange, SMALL_PIECE_BYTES};
use super::spare::CHUNK_BYTES;

const HEAD_BYTES_MAX: usize = 256 << 10;
pub const HEAD_TIME_MAX: Duration = Duration::from_secs(30);
/// hyper's two buffers, as they begin.
pub const PARSER_BYTES: usize = 16 << 10;

pub trait Stream: AsyncRead + AsyncWrite + Unpin + Send {}

impl<S: AsyncRead + AsyncWrite + Unpin + Send> Stream for S {}

/// Waits, without a buffer, for the beginning of a request. Nothing means the connection's end.
pub async fn first_bytes(stream: &mut impl Stream) -> io::Result<Bytes> {
    poll_fn(|context| {
        let mut space = [std::mem::MaybeUninit::uninit(); 8 << 10];
        let mut buffer = ReadBuf::uninit(&mut space);
        ready!(Pin::new(&mut *stream).poll_read(context, &mut buffer))?;
        Poll::Ready(Ok(Bytes::copy_from_slice(buffer.filled())))
    })
    .await
}

/// `input` is what has come of the request, and is left as what has come of the next. The error is for a head that
/// cannot be read, and is `None` if the client has gone.
pub async fn receive<F: Future>(
    stream: &mut impl Stream,
    input: &mut Bytes,
    exchange: &Exchange,
    handle: impl FnOnce(Request<Incoming>) -> F,
) -> Result<F::Output, Option<S3Error>> {
    let (parsed, has_head) = (Mutex::new(None), AtomicBool::new(false));
    let service = service_fn(|request| {
        *parsed.lock().unwrap_or_else(PoisonError::into_inner) = Some(request);
        has_head.store(true, Ordering::Relaxed);
        pending::<Result<Response<String>, Infallible>>()
    });
    let wire = Wire { stream, input, exchange, has_head: &has_head, given: 0, is_large: false };
    let mut parser = http1::Builder::new()
        .half_close(true)
        .max_buf_size(HEAD_BYTES_MAX)
        .header_read_timeout(None)
        .serve_connection(TokioIo::new(wire), service);

    let mut has_ended = false;
    let head = poll_fn(|context| {
        let outcome = parser.poll_without_shutdown(context);
        has_ended = outcome.is_ready();
        match parsed.lock().unwrap_or_else(PoisonError::into_inner).take() {
            Some(request) => Poll::Ready(Ok(request)),
            None => outcome.map(|outcome| Err(outcome.err().and_then(refusal))),
        }
    });
    let request: Request<Incoming> = timeout(HEAD_TIME_MAX, head).await.map_err(|_| {
        s3_error!(RequestTimeout, "the request's head did not come within {} s", HEAD_TIME_MAX.as_secs())
    })??;

    has_ended |= request.body().is_end_stream();
    let mut handling = pin!(handle(request));
    let answer = poll_fn(|context| {
        has_ended = has_ended || parser.poll_without_shutdown(context).is_ready();
        handling.as_mut().poll(context)
    })
    .await;
    let http1::Parts { io, read_buf, .. } = parser.into_parts();
    let input = io.into_inner().input;
    *input = [&read_buf[..], &input[..]].concat().into();
    Ok(answer)
}

fn refusal(error: hyper::Error) -> Option<S3Error> {
    if error.is_parse_too_large() {
        let limit = HEAD_BYTES_MAX >> 10;
        let message = format!("a request's head may have {limit} KiB and 100 headers, and its URL 64 KiB");
        Some(custom_error(
            StatusCode::REQUEST_HEADER_FIELDS_TOO_LARGE,
            "RequestHeaderSectionTooLarge",
            message,
        ))
    } else {
        error.is_parse().then(|| s3_error!(InvalidRequest, "the request is not HTTP/1.1: {error}"))
    }
}

/// The connection, as hyper sees it.
struct Wire<'a, S> {
    stream: &'a mut S,
    input: &'a mut Bytes,
    exchange: &'a Exchange,
    has_head: &'a AtomicBool,
    given: usize,
    /// Whether reads may be large. hyper's buffer grows with what it is given.
    is_large: bool,
}

impl<S: Stream> AsyncRead for Wire<'_, S> {
    fn poll_read(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let (wire, before) = (self.get_mut(), buffer.filled().len());
        let limit = match (wire.has_head.load(Ordering::Relaxed), wire.is_large) {
            // hyper takes a head beyond its limit if one read has brought the end.
            (false, _) => SMALL_PIECE_BYTES.min(HEAD_BYTES_MAX - wire.given),
            (true, false) => SMALL_PIECE_BYTES,
            (true, true) => CHUNK_BYTES,
        };
        if wire.input.is_empty() {
            ready!(Pin::new(&mut (&mut *wire.stream).take(limit as u64)).poll_read(context, buffer))?;
        } else {
            buffer.put_slice(&wire.input.split_to(wire.input.len().min(buffer.remaining()).min(limit)));
        }
        let length = buffer.filled().len() - before;
        wire.given += length;
        // A TLS record may hold a little less than a small piece.
        wire.is_large =
            wire.is_large || (length > SMALL_PIECE_BYTES / 2 && wire.exchange.ask_for_large_buffers());
        Poll::Ready(Ok(()))
    }
}

/// After a head, hyper writes only `100 Continue`. Before, it writes only an error, which ours replaces.
impl<S: Stream> AsyncWrite for Wire<'_, S> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        if !self.has_head.load(Ordering::Relaxed) {
            return Poll::Ready(Ok(bytes.len()));
        }
        Pin::new(&mut *self.stream).poll_write(context, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut *self.stream).poll_flush(context)
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }
}
