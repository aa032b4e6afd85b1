//! The few FlatBuffers fields that say where a body's buffers are (`Message.fbs`), and a file's messages (`File.fbs`).
//!
//! Arrow's own reader can panic on a damaged table, and the client library would need 33 crates for it.

use std::ops::Range;

const SCHEMA: u8 = 1;
const DICTIONARY_BATCH: u8 = 2;
const RECORD_BATCH: u8 = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum HeaderError {
    #[error("a message's header is malformed")]
    Malformed,
    #[error("a message is no schema, dictionary or record batch")]
    Kind,
    #[error("a buffer lies outside its message's body")]
    Buffer,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Header {
    /// Any other has a body, which may be empty.
    pub is_schema: bool,
    pub body_length: u64,
    /// Within the body.
    pub buffers: Vec<Range<u64>>,
}

impl Header {
    pub fn parse(bytes: &[u8]) -> Result<Self, HeaderError> {
        let message = Table::at(bytes, follow(bytes, 0)?)?;
        let ([kind], body_length) = (message.scalar(1)?, u64::from_le_bytes(message.scalar(3)?));
        let batch = match kind {
            SCHEMA if body_length == 0 => {
                return Ok(Self { is_schema: true, body_length, buffers: Vec::new() });
            }
            DICTIONARY_BATCH => message.table(2)?.table(1)?,
            RECORD_BATCH => message.table(2)?,
            _ => return Err(HeaderError::Kind),
        };
        let buffer = |place| {
            let [offset, length] = [read(bytes, place)?, read(bytes, place + 8)?].map(u64::from_le_bytes);
            let end = offset.checked_add(length).filter(|end| *end <= body_length);
            Ok(offset..end.ok_or(HeaderError::Buffer)?)
        };
        let buffers = batch.structs(2, 16)?.map(buffer).collect::<Result<_, _>>()?;
        Ok(Self { is_schema: false, body_length, buffers })
    }
}

/// Where a file's footer says that its dictionaries are, and then its record batches.
pub fn footer_blocks(bytes: &[u8]) -> Result<Vec<Range<u64>>, HeaderError> {
    let footer = Table::at(bytes, follow(bytes, 0)?)?;
    let block = |place| {
        let [offset, body] = [read(bytes, place)?, read(bytes, place + 16)?].map(u64::from_le_bytes);
        let header = u32::from_le_bytes(read(bytes, place + 8)?);
        Ok(offset..offset.saturating_add(header.into()).saturating_add(body))
    };
    footer.structs(2, 24)?.chain(footer.structs(3, 24)?).map(block).collect()
}

fn read<const N: usize>(bytes: &[u8], place: usize) -> Result<[u8; N], HeaderError> {
    bytes.get(place..).and_then(<[u8]>::first_chunk).copied().ok_or(HeaderError::Malformed)
}

fn follow(bytes: &[u8], place: usize) -> Result<usize, HeaderError> {
    Ok(place + u32::from_le_bytes(read(bytes, place)?) as usize)
}

struct Table<'a> {
    bytes: &'a [u8],
    place: usize,
    vtable: usize,
}

impl<'a> Table<'a> {
    fn at(bytes: &'a [u8], place: usize) -> Result<Self, HeaderError> {
        let back = i32::from_le_bytes(read(bytes, place)?);
        let vtable = place.checked_add_signed(-(back as isize)).ok_or(HeaderError::Malformed)?;
        Ok(Self { bytes, place, vtable })
    }

    /// Where it is, unless it has its default.
    fn field(&self, index: usize) -> Result<Option<usize>, HeaderError> {
        let (entry, short) =
            (4 + 2 * index, |place| read(self.bytes, place).map(u16::from_le_bytes).map(usize::from));
        let offset = if entry < short(self.vtable)? { short(self.vtable + entry)? } else { 0 };
        Ok((offset > 0).then_some(self.place + offset))
    }

    fn scalar<const N: usize>(&self, index: usize) -> Result<[u8; N], HeaderError> {
        self.field(index)?.map_or(Ok([0; N]), |place| read(self.bytes, place))
    }

    /// The places of a vector's elements, which have `size` bytes each.
    fn structs(&self, index: usize, size: usize) -> Result<impl Iterator<Item = usize> + use<>, HeaderError> {
        let (first, count) = match self.field(index)?.map(|field| follow(self.bytes, field)).transpose()? {
            Some(vector) => (vector + 4, u32::from_le_bytes(read(self.bytes, vector)?) as usize),
            None => (0, 0),
        };
        Ok((0..count).map(move |index| first + size * index))
    }

    fn table(&self, index: usize) -> Result<Self, HeaderError> {
        Self::at(self.bytes, follow(self.bytes, self.field(index)?.ok_or(HeaderError::Malformed)?)?)
    }
}
