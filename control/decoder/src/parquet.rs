//! Parquet. Only the chosen columns of the shard's row groups are read.

use std::ops::Range;

use parquet::arrow::ProjectionMask;
use parquet::arrow::arrow_reader::{
    ArrowReaderMetadata, ArrowReaderOptions, ParquetRecordBatchReaderBuilder,
};
use parquet::basic::Compression;
use parquet::file::metadata::{ColumnChunkMetaData, RowGroupMetaData};
use rocewell_wire::arrow::Ticket;

use crate::columns::Columns;
use crate::error::DecodeError;
use crate::object::Object;
use crate::output::Output;
use crate::{control, zones};

const BATCH_BYTES: u64 = 2 << 20;
const BATCH_ROWS_MAX: u64 = 1 << 16;
/// The contexts that libzstd allocates for a column, which the allocator does not see.
const ZSTD_BYTES: isize = 128 << 10;

pub fn decode(object: Object, ticket: &Ticket<'_>) -> Result<(), DecodeError> {
    let table = zones::restore(ArrowReaderMetadata::load(&object, ArrowReaderOptions::new())?)?;
    let columns = Columns::choose(table.schema(), &ticket.columns)?;
    let mask = ProjectionMask::roots(table.parquet_schema(), columns.stored.iter().copied());
    let groups = table.metadata().row_groups();
    let places = places(groups, table.metadata().file_metadata().num_rows())?;
    let wanted = ticket.shard.part_of(0..places.last().map_or(0, |last| last.end));
    let mut output = Output::begin(&columns)?;
    for (index, (group, place)) in groups.iter().zip(places).enumerate() {
        let rows = wanted.end.min(place.end).saturating_sub(wanted.start.max(place.start)) as usize;
        if rows == 0 {
            continue;
        }
        let chunks = group.columns().iter().enumerate().filter(|(leaf, _)| mask.leaf_included(*leaf));
        let chunks = Vec::from_iter(chunks.map(|(_, chunk)| chunk));
        let is_zstd = |chunk: &&&ColumnChunkMetaData| matches!(chunk.compression(), Compression::ZSTD(_));
        let unseen = ZSTD_BYTES * chunks.iter().filter(is_zstd).count().cast_signed();
        control::meter(unseen);
        let batches = ParquetRecordBatchReaderBuilder::new_with_metadata(object, table.clone())
            .with_projection(mask.clone())
            .with_row_groups(vec![index])
            .with_offset(wanted.start.saturating_sub(place.start) as usize)
            .with_limit(rows)
            .with_batch_size(batch_rows(&chunks, place.end - place.start))
            .build()?;
        let mut found = 0;
        for batch in batches {
            let batch = batch?;
            found += batch.num_rows();
            output.write(&batch)?;
        }
        if found != rows {
            return Err(DecodeError::Damaged(format!("row group {index} has fewer rows than it states")));
        }
        control::meter(-unseen);
    }
    output.finish()
}

/// Each group's rows in the table, which says that it has `stated` in all.
fn places(groups: &[RowGroupMetaData], stated: i64) -> Result<Vec<Range<u64>>, DecodeError> {
    let mut end = 0u64;
    let place = |group: &RowGroupMetaData| {
        let next = end.checked_add(group.num_rows().try_into().ok()?)?;
        Some(std::mem::replace(&mut end, next)..next)
    };
    let places: Option<_> = groups.iter().map(place).collect();
    let places = places.filter(|_| stated.try_into() == Ok(end));
    places.ok_or_else(|| {
        DecodeError::Damaged(format!("its row groups do not have the {stated} rows that it states"))
    })
}

/// An estimate, since a dictionary can hide how long the values are.
fn batch_rows(chunks: &[&ColumnChunkMetaData], rows: u64) -> usize {
    let decoded = |chunk: &&ColumnChunkMetaData| {
        let strings = chunk.unencoded_byte_array_data_bytes().unwrap_or(0);
        chunk
            .num_values()
            .saturating_mul(8)
            .saturating_add(strings)
            .max(chunk.uncompressed_size())
            .unsigned_abs()
    };
    let row_bytes = chunks.iter().map(decoded).fold(0, u64::saturating_add).div_ceil(rows);
    (BATCH_BYTES / row_bytes.max(1)).clamp(1, BATCH_ROWS_MAX) as usize
}
