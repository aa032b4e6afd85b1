//! A request's body, with the bounds that s3s lacks. It holds a whole XML body, and each whole chunk that is signed.

use std::io;
use std::pin::Pin;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, PoisonError};
use std::task::{Context, Poll, Waker, ready};

use bytes::Bytes;
use hyper::body::{Body, Frame, Incoming, SizeHint};
use hyper::header::EXPECT;
use hyper::http::request::Parts;
use s3s::{S3Error, S3Result, s3_error};
use tokio::time::{Sleep, sleep};

use super::STALL_TIME_MAX;
use super::admission::UPLOADS;
use super::budget::Resource;
use super::chunks::Divider;
use super::exchange::{Exchange, SMALL_PIECE_BYTES};
use super::spare::CHUNK_BYTES;

pub const XML_BYTES_MAX: usize = 4 << 20;
/// XML is held as it came, in one piece, parsed, and in part in the answer.
const XML_COPIES: usize = 8;
const SIGNED_CHUNK_BYTES_MAX: usize = 16 << 20;
/// A shorter frame is copied, or it could pin a whole read buffer.
const SHARED_FRAME_BYTES_MIN: usize = 64 << 10;
/// What it costs to hold a frame, beside its bytes.
const FRAME_OVERHEAD: usize = 64;

/// What has come of a body, and is still in memory.
#[derive(Clone, Default)]
pub struct Buffered(Arc<Held>);

#[derive(Default)]
struct Held {
    /// How many bytes have come since the request's handler last took some.
    count: AtomicUsize,
    /// A body of XML, which s3s parses without checking it.
    posted: Mutex<Vec<u8>>,
}

impl Buffered {
    pub fn clear(&self) {
        self.0.count.store(0, Ordering::Relaxed);
    }

    pub fn take_posted(&self) -> Vec<u8> {
        std::mem::take(&mut self.0.posted.lock().unwrap_or_else(PoisonError::into_inner))
    }
}

pub struct Bounded {
    incoming: Incoming,
    divider: Option<Divider>,
    buffered: Buffered,
    exchange: Exchange,
    /// The most that has been buffered at once, beyond what every request has paid for.
    charged: usize,
    awaits_continue: bool,
    has_failed: bool,
    stall: Option<Pin<Box<Sleep>>>,
}

impl Bounded {
    /// Gives the request its [`Buffered`].
    pub fn new(head: &mut Parts, incoming: Incoming, exchange: &Exchange) -> Self {
        let (buffered, exchange) = (Buffered::default(), exchange.clone());
        head.extensions.insert(buffered.clone());
        if incoming.is_end_stream() {
            exchange.set_body_read();
        }
        let (divider, awaits_continue) = (Divider::of(head), head.headers.contains_key(EXPECT));
        Self {
            incoming,
            divider,
            buffered,
            exchange,
            charged: 0,
            awaits_continue,
            has_failed: false,
            stall: None,
        }
    }

    fn hold(&mut self, data: Bytes) -> S3Result<Bytes> {
        let (is_upload, received) = self.exchange.note(|record| {
            record.received += data.len() as u64;
            (
                record.operation.as_deref().is_some_and(|operation| UPLOADS.contains(&operation)),
                record.received,
            )
        });
        let Held { count, posted } = &*self.buffered.0;
        let before = count.fetch_add(data.len() + FRAME_OVERHEAD, Ordering::Relaxed);
        let mut held = before + data.len() + FRAME_OVERHEAD;
        if !is_upload {
            if received > XML_BYTES_MAX as u64 {
                return Err(s3_error!(
                    MaxMessageLengthExceeded,
                    "an XML body may have {} MiB",
                    XML_BYTES_MAX >> 20
                ));
            }
            posted.lock().unwrap_or_else(PoisonError::into_inner).extend_from_slice(&data);
            held *= XML_COPIES;
        } else if before > SIGNED_CHUNK_BYTES_MAX {
            return Err(s3_error!(
                InvalidRequest,
                "a signed chunk may have {} MiB",
                SIGNED_CHUNK_BYTES_MAX >> 20
            ));
        }
        let piece = if self.exchange.has_large_buffers() { CHUNK_BYTES } else { SMALL_PIECE_BYTES };
        if let Some(more @ 1..) = held.checked_sub(piece + FRAME_OVERHEAD + self.charged) {
            self.exchange.charge(Resource::Bytes, more)?;
            self.charged += more;
        }
        Ok(if data.len() < SHARED_FRAME_BYTES_MIN { Bytes::copy_from_slice(&data) } else { data })
    }

    fn poll_raw(&mut self, context: &mut Context<'_>) -> Poll<Option<hyper::Result<Frame<Bytes>>>> {
        let frame = ready!(Pin::new(&mut self.incoming).poll_frame(context));
        if frame.as_ref().is_some_and(Result::is_err) {
            self.has_failed = true;
        } else if !self.has_failed && (frame.is_none() || self.incoming.is_end_stream()) {
            self.exchange.set_body_read();
        }
        Poll::Ready(frame)
    }

    fn poll_incoming(&mut self, context: &mut Context<'_>) -> Poll<Option<S3Result<Frame<Bytes>>>> {
        let Poll::Ready(frame) = self.poll_raw(context) else {
            ready!(self.stall.get_or_insert_with(|| Box::pin(sleep(STALL_TIME_MAX))).as_mut().poll(context));
            let seconds = STALL_TIME_MAX.as_secs();
            return Poll::Ready(Some(Err(s3_error!(
                RequestTimeout,
                "the client sent nothing for {seconds} s"
            ))));
        };
        self.stall = None;
        Poll::Ready(frame.map(|frame| match frame.map_err(incomplete)?.into_data() {
            Ok(data) => self.hold(data).map(Frame::data),
            Err(trailers) => Ok(trailers),
        }))
    }

    fn poll_divided(&mut self, context: &mut Context<'_>) -> Poll<Option<S3Result<Frame<Bytes>>>> {
        loop {
            if let Some(piece) = self.divider.as_mut().and_then(|divider| divider.take().transpose()) {
                return Poll::Ready(Some(piece.map(Frame::data).map_err(incomplete)));
            }
            match (ready!(self.poll_incoming(context)), &mut self.divider) {
                (Some(Ok(frame)), Some(divider)) if frame.is_data() => {
                    divider.feed(frame.into_data().unwrap_or_default());
                }
                (frame, _) => return Poll::Ready(frame),
            }
        }
    }
}

fn incomplete(cause: impl std::fmt::Display) -> S3Error {
    s3_error!(IncompleteBody, "the body did not arrive whole: {cause}")
}

impl Body for Bounded {
    type Data = Bytes;
    type Error = io::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<io::Result<Frame<Bytes>>>> {
        self.poll_divided(context).map_err(|error| {
            let cause = io::Error::other(error.message().unwrap_or_default());
            self.exchange.set_body_failure(error);
            cause
        })
    }

    fn is_end_stream(&self) -> bool {
        self.incoming.is_end_stream() && self.divider.as_ref().is_none_or(Divider::is_drained)
    }

    fn size_hint(&self) -> SizeHint {
        if self.divider.is_some() { SizeHint::default() } else { self.incoming.size_hint() }
    }
}

/// A small body that nobody wanted has usually come with its head, and then the connection can go on.
impl Drop for Bounded {
    fn drop(&mut self) {
        if !self.awaits_continue {
            _ = self.poll_raw(&mut Context::from_waker(Waker::noop()));
        }
    }
}
