//! Where a table's IPC stream comes from: the object as it is stored, or else a decoder.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use rocewell_boundary::decoding::{Format, Job};
use rocewell_wire::arrow::{self, FILE_MAGIC, HEADER_BYTES_MAX, PARQUET_MAGIC, PREFIX_BYTES, Ticket};
use rocewell_wire::direct::Code;

use super::decoder::{Decoder, broken};
use crate::messaging::{Result, ServiceError};
use crate::store::Reader;
use crate::transfers::RdmaChannel;

/// Writers pad a file's magic to their alignment.
const MAGIC_BYTES_MAX: u64 = 64;
/// The footer's length, and the magic again.
const TRAILER_BYTES: u64 = 10;

pub type Extent = (File, Range<u64>);

pub struct Source<'a> {
    pub reader: Reader,
    decoder: Option<Decoder<'a>>,
    /// Where the messages are.
    pub range: Range<u64>,
    /// Those of a file end with its range, and any others with a marker.
    pub is_file: bool,
}

pub fn not_arrow(cause: impl std::fmt::Display) -> ServiceError {
    let cause = format!("the object is not an Arrow IPC stream or file, nor Parquet: {cause}");
    ServiceError::new(Code::INVALID_VALUE, cause)
}

pub fn cut_short() -> ServiceError {
    ServiceError::new(Code::INVALID_VALUE, "the object's Arrow data is cut short")
}

impl<'a> Source<'a> {
    pub fn open(
        reader: Reader,
        ticket: &Ticket<'_>,
        channel: &'a RdmaChannel<'a>,
        polling_cpus: &[usize],
    ) -> Result<Self> {
        let object_size = reader.object().summary.size;
        let mut source = Self { reader, decoder: None, range: 0..object_size, is_file: false };
        let start = source.read(0, object_size.min(MAGIC_BYTES_MAX))?;
        let (format, stored) = if let Some(rest) = start.strip_prefix(FILE_MAGIC) {
            let first = FILE_MAGIC.len() + rest.iter().take_while(|byte| **byte == 0).count();
            (Format::IpcFile, source.stream_in_file(first as u64)?)
        } else if start.starts_with(&arrow::CONTINUATION) {
            (Format::IpcStream, Some(0..object_size))
        } else if start.starts_with(PARQUET_MAGIC) {
            (Format::Parquet, None)
        } else {
            return Err(not_arrow("it starts like none of them"));
        };
        if let Some(range) = stored.filter(|_| ticket.wants_all()) {
            return Ok(Self { range, is_file: format == Format::IpcFile, ..source });
        }
        let job = Job { format, object_size, ticket: ticket.encode(), polling_cpus: polling_cpus.to_vec() };
        Ok(Self { decoder: Some(Decoder::start(channel, &job)?), range: 0..u64::MAX, ..source })
    }

    /// A file is what its footer says. That is a stream only if the schema at `first` is framed as in one, and the
    /// dictionaries and then the batches follow it in order. Polars, for one, writes files that are not.
    fn stream_in_file(&mut self, first: u64) -> Result<Option<Range<u64>>> {
        let trailer = self.range.end.checked_sub(TRAILER_BYTES).ok_or_else(cut_short)?;
        let last = self.read(trailer, TRAILER_BYTES)?;
        let length = last.strip_suffix(FILE_MAGIC).and_then(|length| length.try_into().ok());
        let length = u64::from(u32::from_le_bytes(length.ok_or_else(cut_short)?));
        let footer = trailer.checked_sub(length).ok_or_else(cut_short)?;
        let (Some(schema), true) = (self.header_length(first)?, length <= HEADER_BYTES_MAX as u64) else {
            return Ok(None);
        };
        let blocks = arrow::footer_blocks(&self.read(footer, length)?)
            .map_err(|_| not_arrow("its footer is malformed"))?;
        let follow = |end: u64, block: Range<u64>| (block.start == end).then_some(block.end);
        let end = blocks.into_iter().try_fold(first + PREFIX_BYTES as u64 + schema, follow);
        Ok(end.filter(|end| *end <= footer).map(|end| first..end))
    }

    /// `None` if no message starts there.
    pub fn header_length(&mut self, offset: u64) -> Result<Option<u64>> {
        let prefix = self.read(offset, PREFIX_BYTES as u64)?.try_into().expect("all was read");
        Ok(arrow::parse_prefix(prefix).map(|length| length as u64))
    }

    pub fn is_decoded(&self) -> bool {
        self.decoder.is_some()
    }

    pub fn read(&mut self, offset: u64, length: u64) -> Result<Vec<u8>> {
        let (mut range, mut bytes) = (offset..offset + length, Vec::new());
        if range.end > self.range.end {
            return Err(cut_short());
        } else if let Some(decoder) = &mut self.decoder {
            decoder.fill(range.end, &mut self.reader)?;
            bytes.resize(length as usize, 0);
            decoder.output.read_exact_at(&mut bytes, offset).map_err(broken)?;
            return Ok(bytes);
        }
        while let Some(chunk) = self.reader.next_chunk(&mut range, usize::MAX)? {
            bytes.extend(chunk);
        }
        Ok(bytes)
    }

    /// Of whole messages whose headers have been read. A part has 5 MiB at least, so one command can carry them all.
    pub fn extents(&self, mut range: Range<u64>) -> Result<Vec<Extent>> {
        if let Some(decoder) = &self.decoder {
            return Ok(vec![(decoder.output.try_clone().map_err(broken)?, range)]);
        }
        Ok(std::iter::from_fn(|| self.reader.next_extent(&mut range).transpose())
            .collect::<Result<_, _>>()?)
    }

    /// Nothing before `end` will be read again.
    pub fn release(&mut self, end: u64) -> Result<()> {
        self.decoder.as_mut().map_or(Ok(()), |decoder| decoder.release(end))
    }
}
