//! What goes into a worker, and what comes out.

use std::borrow::Cow;
use std::net::SocketAddr;
use std::ops::Deref;

use rocewell_engine::Span;
use rocewell_wire::messaging::Frame;

use crate::{Buffer, Error};

/// One peer of one worker. It is never reused for another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Endpoint {
    pub(super) slot: u32,
    pub(super) serial: u64,
}

/// The two ends of an endpoint's RoCE connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Path {
    /// The address and UDP port on which this side receives.
    pub local: SocketAddr,
    /// The peer's.
    pub peer: SocketAddr,
    /// The largest RoCE MTU that this side allows, in bytes. The connection uses the smaller of the two sides'.
    pub mtu: u32,
    /// The peer's.
    pub peer_mtu: u32,
}

/// Names a send, a receive or a flush in the one [`Event`] that completes it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Request(pub(crate) u64);

/// The bytes of a message: a slice, which is copied; a vector; or one or more [`Buffer`]s. A long
/// message in one buffer is not copied.
#[derive(Debug, Default)]
pub struct Payload<'a> {
    pub(super) bytes: Cow<'a, [u8]>,
    pub(super) buffers: Vec<Buffer>,
    pub(super) length: usize,
}

impl Payload<'_> {
    /// Only its first `length` bytes, if it has more.
    #[must_use]
    pub fn truncated(self, length: usize) -> Self {
        Self { length: self.length.min(length), ..self }
    }

    pub(crate) fn into_owned(self) -> Payload<'static> {
        let bytes = match self.bytes {
            Cow::Borrowed(bytes) => bytes[..self.length.min(bytes.len())].to_vec(),
            Cow::Owned(bytes) => bytes,
        };
        Payload { bytes: bytes.into(), buffers: self.buffers, length: self.length }
    }

    /// Of its buffers.
    pub(super) fn spans(&self) -> impl Iterator<Item = Span> {
        let cut = |left: &mut usize, buffer: &Buffer| {
            let span = buffer.span().first(buffer.len().min(*left));
            *left -= span.len();
            Some(span)
        };
        self.buffers.iter().scan(self.length, cut).filter(|span| !span.is_empty())
    }

    #[inline]
    pub(super) fn copy_to(&self, mut place: Span) {
        match self.buffers.is_empty() {
            true => place.write(0, &self.bytes[..self.length]),
            false => self.spans().for_each(|span| place.take(span.len()).copy_from(span)),
        }
    }
}

impl<'a> From<&'a [u8]> for Payload<'a> {
    #[inline]
    fn from(bytes: &'a [u8]) -> Self {
        Self { bytes: bytes.into(), buffers: Vec::new(), length: bytes.len() }
    }
}

impl<'a, const N: usize> From<&'a [u8; N]> for Payload<'a> {
    fn from(bytes: &'a [u8; N]) -> Self {
        bytes.as_slice().into()
    }
}

impl From<Vec<u8>> for Payload<'_> {
    fn from(bytes: Vec<u8>) -> Self {
        Self { length: bytes.len(), bytes: bytes.into(), buffers: Vec::new() }
    }
}

impl From<Vec<Buffer>> for Payload<'_> {
    fn from(buffers: Vec<Buffer>) -> Self {
        Self { length: buffers.iter().map(|buffer| buffer.len()).sum(), bytes: Cow::default(), buffers }
    }
}

impl From<Buffer> for Payload<'_> {
    fn from(buffer: Buffer) -> Self {
        vec![buffer].into()
    }
}

impl From<Data> for Payload<'_> {
    fn from(data: Data) -> Self {
        match data.0 {
            Place::Heap(bytes) => bytes.into(),
            Place::Memory(buffer) => buffer.into(),
        }
    }
}

/// Something to send.
#[derive(Debug)]
#[must_use]
pub struct Message<'a> {
    pub(super) frame: Frame,
    pub(super) payload: Payload<'a>,
    pub(super) is_synchronous: bool,
}

impl<'a> Message<'a> {
    /// For the peer's handler of this number, which is given the header too.
    #[inline]
    pub fn active(handler: u16, header: u64, payload: impl Into<Payload<'a>>) -> Self {
        Self { frame: Frame::active(handler, header), payload: payload.into(), is_synchronous: false }
    }

    /// For the peer's first receive that matches the tag.
    pub fn tagged(tag: u64, payload: impl Into<Payload<'a>>) -> Self {
        Self { frame: Frame::tagged(tag), payload: payload.into(), is_synchronous: false }
    }

    /// Makes its send complete only once the peer has matched it, or has taken it for its handler.
    pub fn synchronous(self) -> Self {
        Self { is_synchronous: true, ..self }
    }
}

/// The bytes of an active message. A long one is in the worker's [`Memory`](crate::Memory), until this is dropped.
#[derive(Debug)]
pub struct Data(pub(super) Place);

#[derive(Debug)]
pub(super) enum Place {
    Heap(Vec<u8>),
    Memory(Buffer),
}

impl Default for Data {
    fn default() -> Self {
        Self(Place::Heap(Vec::new()))
    }
}

impl Deref for Data {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        match &self.0 {
            Place::Heap(bytes) => bytes,
            Place::Memory(buffer) => buffer,
        }
    }
}

/// An active message, as its handler is given it.
#[derive(Debug)]
#[non_exhaustive]
pub struct Delivery {
    /// Where it came from.
    pub endpoint: Endpoint,
    /// The number of its handler.
    pub handler: u16,
    /// The sender's own.
    pub header: u64,
    /// The handler may keep it.
    pub data: Data,
}

/// What is known of a tagged message before it is received.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Envelope {
    /// Where it came from.
    pub endpoint: Endpoint,
    /// All of it, as it was sent.
    pub tag: u64,
    /// In bytes.
    pub length: usize,
}

/// A tagged message that no other probe or receive can match. It counts against its endpoint until it is received.
#[derive(Debug)]
#[must_use]
pub struct Claim(pub(super) super::peer::Unexpected);

impl Claim {
    /// Of its message.
    pub fn envelope(&self) -> Envelope {
        self.0.envelope()
    }
}

/// What a worker has to tell.
#[derive(Debug)]
#[non_exhaustive]
pub enum Event {
    /// A send is over. A short message that is not synchronous has only been copied for sending.
    #[non_exhaustive]
    Sent {
        /// As the send returned it.
        request: Request,
        /// Where it was to go.
        endpoint: Endpoint,
        /// Those of its payload.
        buffers: Vec<Buffer>,
        /// After a disconnect, the peer may have had it or not.
        result: Result<(), Error>,
    },
    /// A receive is over.
    #[non_exhaustive]
    Received {
        /// As the receive returned it.
        request: Request,
        /// The message is at its start.
        buffer: Buffer,
        /// A message that is longer than the buffer is lost, and is an error.
        result: Result<Envelope, Error>,
    },
    /// Every earlier send on the endpoint has completed, and the peer's worker has them all; or not.
    #[non_exhaustive]
    Flushed {
        /// As the flush returned it.
        request: Request,
        /// An error if the endpoint closed first.
        result: Result<(), Error>,
    },
    /// The peer has refused a message whose send had completed already.
    #[non_exhaustive]
    Refused {
        /// Where it went.
        endpoint: Endpoint,
        /// Its tag or its header.
        label: u64,
        /// Why.
        error: Error,
    },
    /// An endpoint's last event.
    #[non_exhaustive]
    Closed {
        /// The one that has gone.
        endpoint: Endpoint,
        /// Success if either side closed it gracefully, or if this side aborted it.
        result: Result<(), Error>,
    },
}
