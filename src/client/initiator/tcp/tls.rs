//! The host's end of a connection that uses TLS, after the handshake.

use std::io::{self, Write};
use std::net::TcpStream;

use rocewell_engine::{Mapping, Span};
use rocewell_tls::{RecordError, RecordLayer, Session};

use crate::initiator::Result;

/// Shorter parts are gathered, so that they share records.
const GATHER_MAX: usize = 16 << 10;
const GATHERED_BYTES: usize = 64 << 10;
/// How much is sealed for one send. It stays in the cache.
const SEND_BYTES: usize = 256 << 10;

pub(super) struct Secured {
    pub records: RecordLayer,
    gathered: Mapping,
    sealed: Vec<u8>,
    /// How much of `sealed` the socket has taken.
    sent: usize,
}

impl Secured {
    pub fn new(session: Session) -> Result<Self> {
        let records = RecordLayer::new(session).map_err(rocewell_tls::HandshakeError::from)?;
        Ok(Self { records, gathered: Mapping::anonymous(GATHERED_BYTES)?, sealed: Vec::new(), sent: 0 })
    }

    pub fn has_output(&self) -> bool {
        self.sent < self.sealed.len()
    }

    /// Seals the first of `parts`, and returns how many bytes that was. There must be no output.
    pub fn seal(&mut self, parts: &[Span]) -> Result<usize, RecordError> {
        let (buffer, mut gathered, mut taken) = (self.gathered.span(), 0, 0);
        let Self { records, sealed, sent, .. } = self;
        sealed.clear();
        *sent = 0;
        let write = &mut |record: &[u8]| sealed.extend_from_slice(record);
        for part in parts {
            let piece = part.first(part.len().min(SEND_BYTES));
            if piece.len() >= GATHER_MAX {
                records.seal(&[buffer.first(std::mem::take(&mut gathered)), piece], write)?;
            } else {
                if gathered + piece.len() > GATHERED_BYTES {
                    records.seal(&[buffer.first(std::mem::take(&mut gathered))], write)?;
                }
                buffer.slice(gathered, piece.len()).copy_from(piece);
                gathered += piece.len();
            }
            taken += piece.len();
            if taken >= SEND_BYTES {
                break;
            }
        }
        records.seal(&[buffer.first(gathered)], write).map(|()| taken)
    }

    /// Sends as much as the socket takes, and says whether that was anything.
    pub fn send(&mut self, mut socket: &TcpStream) -> io::Result<bool> {
        match socket.write(&self.sealed[self.sent..]) {
            Ok(sent) => {
                self.sent += sent;
                Ok(sent > 0)
            }
            Err(error) if matches!(error.kind(), io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted) => {
                Ok(false)
            }
            Err(error) => Err(error),
        }
    }

    /// Sends close_notify, if the socket has room.
    pub fn close(&mut self, socket: &TcpStream) {
        self.records.close(&mut |record| self.sealed.extend_from_slice(record));
        let _ = self.send(socket);
    }
}
