//! Finds the messages of an Arrow IPC stream. It reads their headers, and never a body.

mod decoder;
mod source;

use rocewell_wire::arrow::{Header, PREFIX_BYTES};
use rocewell_wire::direct::Code;
use rocewell_wire::messaging::MESSAGE_MAX;

pub use self::source::{Extent, Source};
use self::source::{cut_short, not_arrow};
use super::{Result, ServiceError};

pub struct Message {
    /// From its prefix to the end of its body.
    pub length: u64,
    /// Of its body, if that is sent as addresses.
    pub addresses_length: u64,
}

pub struct Scan<'a> {
    pub source: Source<'a>,
    /// Of the next message.
    pub position: u64,
    has_schema: bool,
}

impl<'a> Scan<'a> {
    pub fn new(source: Source<'a>) -> Self {
        Self { position: source.range.start, source, has_schema: false }
    }

    /// `None` at the end of the stream.
    pub fn next(&mut self) -> Result<Option<Message>> {
        let (start, end) = (self.position, self.source.range.end);
        if self.source.is_file && start == end {
            return Ok(None);
        }
        // A marker before a file's last block would hide the rest.
        let header_length =
            self.source.header_length(start)?.filter(|length| *length > 0 || !self.source.is_file);
        let header_length =
            header_length.ok_or_else(|| not_arrow(format_args!("no message starts at byte {start}")))?;
        if header_length == 0 {
            return if self.has_schema { Ok(None) } else { Err(not_arrow("it has no schema")) };
        }
        let header = self.source.read(start + PREFIX_BYTES as u64, header_length)?;
        let header = Header::parse(&header).map_err(not_arrow)?;
        if header.is_schema == std::mem::replace(&mut self.has_schema, true) {
            return Err(not_arrow("a schema must come first, and once"));
        }
        let length = header.body_length.saturating_add(PREFIX_BYTES as u64 + header_length);
        if length > end - start {
            return Err(cut_short());
        } else if header.body_length > MESSAGE_MAX.into() {
            let cause = "a batch has more than 1 GiB; write the table in smaller ones";
            return Err(ServiceError::new(Code::TOO_BIG, cause));
        }
        self.position += length;
        Ok(Some(Message { length, addresses_length: 16 * (1 + header.buffers.len() as u64) }))
    }
}
