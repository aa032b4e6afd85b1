//! A stream as arrow-rs sees it.

use std::fmt;

use arrow_array::{RecordBatch, RecordBatchReader};
use arrow_ipc::reader::StreamDecoder;
use arrow_schema::{ArrowError, SchemaRef};
use rocewell_wire::arrow;

use super::Stream;
use crate::{Error, ErrorKind};

/// The record batches of a [`Stream`]. Their arrays lie in its memory where they were received, unless they are
/// compressed, and that part is free again once they have been dropped.
///
/// To read compressed ones, enable `lz4` or `zstd` on your own dependency on `arrow-ipc`. An error of the stream's is an
/// [`ArrowError::ExternalError`] that holds an [`Error`].
pub struct Batches {
    stream: Stream,
    decoder: StreamDecoder,
    schema: SchemaRef,
    in_place_max: usize,
    is_over: bool,
}

impl Stream {
    /// For a stream of which nothing has been taken. It needs the cargo feature `arrow-60`, for version 60 of arrow-rs.
    pub fn into_batches(mut self) -> Result<Batches, ArrowError> {
        let mut decoder = StreamDecoder::new();
        decode_next(&mut self, &mut decoder, usize::MAX)?;
        let schema = decoder
            .schema()
            .ok_or_else(|| ArrowError::IpcError("the stream's schema has been taken".into()))?;
        Ok(Batches { stream: self, decoder, schema, in_place_max: usize::MAX, is_over: false })
    }
}

impl Batches {
    /// Leaves in place only the batches that lie within the memory's first `bytes`, and copies the others out. The
    /// rest of the memory then stays free for receiving, however many batches the program keeps.
    #[must_use]
    pub fn in_place_within(self, bytes: usize) -> Self {
        Self { in_place_max: bytes, ..self }
    }
}

/// `None` at the end of the stream, and `Some(None)` for a message that is no batch.
fn decode_next(
    stream: &mut Stream,
    decoder: &mut StreamDecoder,
    in_place_max: usize,
) -> Result<Option<Option<RecordBatch>>, ArrowError> {
    let Some(message) = stream.next_message().map_err(|error| ArrowError::ExternalError(error.into()))?
    else {
        return Ok(None);
    };
    // The decoder ends an empty body only when it is given more, so each message brings the next one's continuation.
    let start =
        message.start()[if decoder.schema().is_some() { arrow::CONTINUATION.len() } else { 0 }..].to_vec();
    let body = match message.body.offset() + message.body.len() <= in_place_max {
        true => bytes::Bytes::from_owner(message.body).into(),
        false => arrow_buffer::Buffer::from_slice_ref(&message.body[..]),
    };
    let mut batch = None;
    for mut piece in [start.into(), body, bytes::Bytes::from_static(&arrow::CONTINUATION).into()] {
        while !piece.is_empty() {
            batch = decoder.decode(&mut piece)?.or(batch);
        }
    }
    Ok(Some(batch))
}

impl Iterator for Batches {
    type Item = Result<RecordBatch, ArrowError>;

    fn next(&mut self) -> Option<Self::Item> {
        while !self.is_over {
            match decode_next(&mut self.stream, &mut self.decoder, self.in_place_max) {
                Ok(Some(Some(batch))) => return Some(Ok(batch)),
                Ok(message) => self.is_over = message.is_none(),
                Err(error) => {
                    let ours = if let ArrowError::ExternalError(inner) = &error {
                        inner.downcast_ref()
                    } else {
                        None
                    };
                    self.is_over = !matches!(
                        ours.map(Error::kind),
                        Some(ErrorKind::OutOfMemory | ErrorKind::Interrupted)
                    );
                    return Some(Err(error));
                }
            }
        }
        None
    }
}

impl RecordBatchReader for Batches {
    fn schema(&self) -> SchemaRef {
        self.schema.clone()
    }
}

impl fmt::Debug for Batches {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "Batches({:?})", self.stream)
    }
}
