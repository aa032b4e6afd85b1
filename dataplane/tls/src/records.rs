//! Seals and opens records, with no I/O. Only a first record, and a KeyUpdate, allocate.

use std::sync::LazyLock;
use std::task::Poll;

use rocewell_engine::Span;
use s2n_tls::config::Config;

use crate::driver::{Driver, Io};
use crate::session::{self, Session, SetupError};

const HEADER_BYTES: usize = 5;
const DATA_BYTES_MAX: usize = 16 << 10;
/// A header, the content's type, and the tag.
const OVERHEAD_BYTES: usize = HEADER_BYTES + 1 + 16;
/// Of records with no data in one [`Ciphertext`]. Bytes are counted, because the library takes any number of KeyUpdates
/// from one record. It has done so by the time that we learn the record's kind, so the last may go beyond this.
const EMPTY_BYTES_MAX: usize = 4 << 10;
/// Linux resets the controller at a KeyUpdate, and the library would send one every 2^24.5 records: minutes, under load.
/// So until a peer has sent one itself, a key seals this much, which is 2^44 blocks. The advantage against AES-GCM's
/// confidentiality is 2^-57 at 2^34.5 blocks (RFC 8446, section 5.5) and grows with their square, so here it is 2^-38.
pub(crate) const SAME_KEY_BYTES_MAX: u64 = 1 << 48;

static CONFIG: LazyLock<Result<Config, SetupError>> = LazyLock::new(|| Ok(session::settings()?.build()?));

/// The most that sealing `bytes` in `parts` pieces gives, with room for a KeyUpdate and an alert.
pub const fn sealed_bytes_max(bytes: usize, parts: usize) -> usize {
    bytes + (bytes / DATA_BYTES_MAX + parts + 4) * OVERHEAD_BYTES
}

/// Each is the end of the connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum RecordError {
    #[error("the peer ended the TLS session")]
    Closed,
    #[error("a TLS record was damaged, forged or out of order")]
    Damaged,
    #[error("a TLS record was cut short")]
    CutShort,
    #[error("the peer sent TLS alert {0}")]
    Alert(u8),
    #[error("the peer sent too many TLS records with no data")]
    TooManyEmpty,
    #[error("the TLS library could not seal a record")]
    Unsealed,
}

/// What one receive brought. All of it must be opened.
pub struct Ciphertext {
    rest: Span,
    empty_bytes: usize,
}

impl Ciphertext {
    pub fn new(received: Span) -> Self {
        Self { rest: received, empty_bytes: 0 }
    }

    fn is_refused(&self) -> bool {
        self.empty_bytes > EMPTY_BYTES_MAX
    }

    /// Serves one read of the library, which asks for the rest of a record's header, and then for the rest of its body.
    #[inline]
    fn feed(&mut self, record: &mut Progress, room: Span) -> usize {
        if record.is_whole {
            self.empty_bytes += std::mem::take(record).bytes;
        }
        if self.rest.is_empty() || self.is_refused() {
            return 0;
        }
        let piece = self.rest.take(room.len().min(self.rest.len()));
        room.first(piece.len()).copy_from(piece);
        record.bytes += piece.len();
        record.is_whole = record.bytes > HEADER_BYTES && piece.len() == room.len();
        piece.len()
    }
}

/// What the library has read of a record that has given no data yet.
#[derive(Default)]
struct Progress {
    bytes: usize,
    is_whole: bool,
}

pub struct RecordLayer {
    pub(crate) driver: Driver,
    pub(crate) sealed_bytes: u64,
    record: Progress,
    /// It is reported after the data that came before it.
    failure: Option<RecordError>,
}

impl RecordLayer {
    pub fn new(session: Session) -> Result<Self, SetupError> {
        let mut connection = session::connection(session.is_host, &CONFIG)?;
        connection.deserialize(&session.state)?;
        // Records of the full length.
        connection.prefer_throughput()?;
        Ok(Self {
            driver: Driver::new(connection)?,
            sealed_bytes: 0,
            record: Progress::default(),
            failure: None,
        })
    }

    /// Fills `into`, which is not empty, as far as there is data. Call it until it returns zero: then `input` is used
    /// up, and at most a part of one record is kept. Only data that has been verified is written.
    pub fn open(&mut self, input: &mut Ciphertext, into: Span) -> Result<usize, RecordError> {
        let mut filled = 0;
        while filled < into.len() && self.failure.is_none() {
            let read = &mut |room| input.feed(&mut self.record, room);
            // The library answers a KeyUpdate with the next data that it seals.
            match self.driver.receive(Io { read, write: &mut |_| {} }, into.after(filled)) {
                Poll::Ready(Ok(0)) => self.failure = Some(RecordError::Closed),
                Poll::Ready(Ok(length)) => {
                    filled += length;
                    self.record = Progress::default();
                }
                Poll::Ready(Err(_)) => {
                    let alert = self.driver.connection().alert();
                    self.failure = Some(alert.map_or(RecordError::Damaged, RecordError::Alert));
                }
                Poll::Pending if input.rest.is_empty() && !input.is_refused() => break,
                Poll::Pending => self.failure = Some(RecordError::TooManyEmpty),
            }
        }
        self.failure.filter(|_| filled == 0).map_or(Ok(filled), Err)
    }

    /// What it means if the stream ends here.
    pub fn end_of_stream(&self) -> RecordError {
        let is_within_record = self.record.bytes > 0 && !self.record.is_whole;
        if is_within_record { RecordError::CutShort } else { RecordError::Closed }
    }

    /// Gives `write` one record at a time. Each part begins a record, so small ones are best gathered first.
    pub fn seal(&mut self, parts: &[Span], write: &mut dyn FnMut(&[u8])) -> Result<(), RecordError> {
        // What came before the peer's close_notify may still be answered.
        if let Some(failure) = self.failure.filter(|failure| *failure != RecordError::Closed) {
            return Err(failure);
        }
        let may_update_key = self.sealed_bytes > SAME_KEY_BYTES_MAX || self.driver.has_peer_updated_key();
        let send = if may_update_key { Driver::send } else { Driver::send_with_same_key };
        for &part in parts.iter().filter(|part| !part.is_empty()) {
            self.sealed_bytes += sealed_bytes_max(part.len(), 1) as u64;
            if !send(&mut self.driver, write, part) {
                return Err(*self.failure.insert(RecordError::Unsealed));
            }
        }
        Ok(())
    }

    /// Gives `write` the last record: close_notify, or the alert for what has gone wrong.
    pub fn close(&mut self, write: &mut dyn FnMut(&[u8])) {
        self.driver.close(write);
        self.failure = Some(RecordError::Unsealed);
    }
}
