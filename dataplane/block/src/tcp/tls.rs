//! A connection's records, after control has made its TLS handshake.
//!
//! One system call moves many records either way. All that it brings is opened at once, so the socket still tells
//! whether there is input.

use std::os::fd::AsFd;

use rocewell_auth::is_http;
use rocewell_core::CloseReason;
use rocewell_engine::{Mapping, MemoryError, Span, stream};
use rocewell_tls::{Ciphertext, RecordError, RecordLayer, is_handshake};

use super::receive::BEHIND_BYTES;
use super::{Tcp, TcpLink};
use crate::io::QueueContext;

/// Holds many small PDUs, of which only the last is cut.
const OPENED_BYTES: usize = 64 << 10;
/// With the library's own buffer, it stays in the cache.
const SEALED_BYTES: usize = 256 << 10;

/// Shared by a core's connections. They take no memory until one uses TLS.
pub struct TlsBuffers(Mapping);

impl TlsBuffers {
    pub fn new() -> Result<Self, MemoryError> {
        Mapping::anonymous(OPENED_BYTES + SEALED_BYTES).map(Self)
    }

    fn opened(&self) -> Span {
        self.0.span().first(OPENED_BYTES)
    }

    fn sealed(&self) -> Span {
        self.0.span().slice(OPENED_BYTES, SEALED_BYTES)
    }
}

fn close_reason(error: RecordError) -> CloseReason {
    if error == RecordError::Closed { CloseReason::HostLeft } else { CloseReason::Tls(error) }
}

impl TcpLink {
    /// Sends the records that `seal` writes.
    #[inline(never)]
    pub(super) fn send_records(
        &mut self,
        buffers: &TlsBuffers,
        seal: impl FnOnce(&mut RecordLayer, &mut dyn FnMut(&[u8])) -> Result<(), RecordError>,
    ) -> Result<(), CloseReason> {
        let Self { socket, backlog, tls: Some(records), .. } = self else { return Ok(()) };
        let (buffer, mut filled, mut sent) = (buffers.sealed(), 0, Ok(()));
        let mut send = |length| {
            if sent.is_ok() && length > 0 {
                sent = backlog.send_or_keep(socket.as_fd(), &[buffer.first(length)], length);
            }
        };
        let sealed = seal(records, &mut |record| {
            if filled + record.len() > buffer.len() {
                send(std::mem::take(&mut filled));
            }
            buffer.write(filled, record);
            filled += record.len();
        });
        send(filled);
        sealed.map_err(close_reason)?;
        Ok(sent?)
    }

    /// Sends close_notify, if the stream is between records and the socket has room.
    pub(super) fn end_tls(&mut self, buffers: &TlsBuffers) {
        if self.backlog.is_empty() {
            let _ = self.send_records(buffers, |records, write| {
                records.close(write);
                Ok(())
            });
        }
    }

    /// What TLS, or a peer's other protocol, adds to why the connection ends.
    #[cold]
    pub(super) fn explain(&self, reason: CloseReason) -> CloseReason {
        let has_hello = || self.reader.offending_header().first().is_some_and(|byte| is_handshake(*byte));
        match (&self.tls, reason) {
            (Some(records), CloseReason::HostLeft) => close_reason(records.end_of_stream()),
            (None, CloseReason::Violation(_)) if self.framing.is_none() && has_hello() => CloseReason::TlsOff,
            (_, CloseReason::Violation(violation))
                if self.framing.is_none() && is_http(self.reader.offending_header()) =>
            {
                CloseReason::Http(violation)
            }
            _ => reason,
        }
    }
}

impl QueueContext<'_, Tcp> {
    /// One turn at receiving. Returns whether it got anything.
    #[inline(never)]
    pub(super) fn read_records(&mut self) -> Result<bool, CloseReason> {
        let received = stream::receive(self.link.socket.as_fd(), [self.transport.input])?;
        if received == 0 {
            return Ok(false);
        }
        let mut input = Ciphertext::new(self.transport.input.first(received));
        let (buffer, mut is_behind_payload) = (self.transport.tls.opened(), false);
        loop {
            let place = self.destination();
            let into = place.unwrap_or(if is_behind_payload { buffer.first(BEHIND_BYTES) } else { buffer });
            let records = self.link.tls.as_mut().expect("the connection uses TLS");
            let opened = records.open(&mut input, into).map_err(close_reason)?;
            if opened == 0 {
                return Ok(true);
            }
            is_behind_payload = place.is_some();
            let in_place = if is_behind_payload { opened } else { 0 };
            self.link.reader.advance(in_place);
            self.take_input(buffer.first(opened - in_place))?;
        }
    }
}
