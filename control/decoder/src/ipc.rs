//! IPC tables that cannot be sent as they are stored.

use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::types::ByteViewType;
use arrow_array::{ArrayRef, GenericByteViewArray, RecordBatch, RecordBatchOptions, RecordBatchReader};
use arrow_ipc::reader::{FileReader, StreamReader};
use arrow_schema::ArrowError;
use rocewell_wire::arrow::{Shard, Ticket};

use crate::columns::Columns;
use crate::error::DecodeError;
use crate::object::Object;
use crate::output::Output;

pub fn decode_file(object: Object, ticket: &Ticket<'_>) -> Result<(), DecodeError> {
    let columns = Columns::choose(&FileReader::try_new_buffered(object, None)?.schema(), &ticket.columns)?;
    copy(FileReader::try_new_buffered(object, Some(columns.stored.clone()))?, &columns, ticket.shard)?
        .finish()
}

pub fn decode_stream(mut object: Object, ticket: &Ticket<'_>) -> Result<(), DecodeError> {
    let columns = Columns::choose(&StreamReader::try_new(object, None)?.schema(), &ticket.columns)?;
    let mut source = Marked { source: &mut object, has_run_out: false };
    let output =
        copy(StreamReader::try_new(&mut source, Some(columns.stored.clone()))?, &columns, ticket.shard)?;
    match source.has_run_out {
        true => Err(ArrowError::IpcError("the stream is cut short".into()).into()),
        false => output.finish(),
    }
}

/// The reader takes the object's end for an end marker, which would pass a part of a table off as all of it.
struct Marked<'a> {
    source: &'a mut Object,
    has_run_out: bool,
}

impl std::io::Read for Marked<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> std::io::Result<usize> {
        self.source.read(buffer).inspect(|length| self.has_run_out |= *length < buffer.len())
    }
}

/// The count of rows is not known ahead, so a shard gets a part of each batch.
fn copy(batches: impl RecordBatchReader, columns: &Columns, shard: Shard) -> Result<Output<'_>, DecodeError> {
    let (mut output, mut start) = (Output::begin(columns)?, 0u64);
    for batch in batches {
        let batch = batch?;
        let end = start.saturating_add(batch.num_rows() as u64);
        let part = shard.part_of(std::mem::replace(&mut start, end)..end);
        output.write(&rows_of(&batch, part.start as usize, (part.end - part.start) as usize)?)?;
    }
    Ok(output)
}

/// A slice of a column of views, as Polars stores strings, would still be written with all the batch's strings.
fn rows_of(batch: &RecordBatch, start: usize, rows: usize) -> Result<RecordBatch, ArrowError> {
    if rows == batch.num_rows() {
        return Ok(batch.clone());
    }
    let slice = |column: &ArrayRef| -> ArrayRef {
        let column = column.slice(start, rows);
        match (column.as_string_view_opt(), column.as_binary_view_opt()) {
            (Some(strings), _) => compact(strings),
            (_, Some(bytes)) => compact(bytes),
            _ => column,
        }
    };
    let columns = batch.columns().iter().map(slice).collect();
    RecordBatch::try_new_with_options(
        batch.schema(),
        columns,
        &RecordBatchOptions::new().with_row_count(Some(rows)),
    )
}

/// Views may share their bytes, and a copy gives each its own.
fn compact<T: ByteViewType>(views: &GenericByteViewArray<T>) -> ArrayRef {
    let held: usize = views.data_buffers().iter().map(|buffer| buffer.len()).sum();
    Arc::new(if views.total_buffer_bytes_used() < held { views.gc() } else { views.clone() })
}
