//! Parquet has no timestamps in seconds. Writers store those in milliseconds, and the reader then ignores their zones.

use std::sync::Arc;

use arrow_schema::{DataType, FieldRef, Fields, Schema};
use parquet::arrow::ARROW_SCHEMA_META_KEY;
use parquet::arrow::arrow_reader::{ArrowReaderMetadata, ArrowReaderOptions};
use parquet::errors::Result;

/// Gives each timestamp the zone that it had in its writer's Arrow schema, as pyarrow's reader does.
pub fn restore(table: ArrowReaderMetadata) -> Result<ArrowReaderMetadata> {
    let Some(written) = written_schema(&table) else { return Ok(table) };
    let fields = of_fields(table.schema().fields(), written.fields());
    if fields == *table.schema().fields() {
        return Ok(table);
    }
    let schema = Schema::new_with_metadata(fields, table.schema().metadata().clone());
    ArrowReaderMetadata::try_new(
        table.metadata().clone(),
        ArrowReaderOptions::new().with_schema(schema.into()),
    )
}

fn written_schema(table: &ArrowReaderMetadata) -> Option<Schema> {
    let pairs = table.metadata().file_metadata().key_value_metadata()?;
    let text = pairs.iter().find(|pair| pair.key == ARROW_SCHEMA_META_KEY)?.value.as_ref()?;
    arrow_ipc::convert::try_schema_from_ipc_buffer(&base64_simd::STANDARD.decode_to_vec(text).ok()?).ok()
}

fn of_fields(read: &Fields, written: &Fields) -> Fields {
    let restore =
        |(index, field)| written.get(index).map_or_else(|| Arc::clone(field), |it| of_field(field, it));
    read.iter().enumerate().map(restore).collect()
}

fn of_field(read: &FieldRef, written: &FieldRef) -> FieldRef {
    use DataType::{FixedSizeList, LargeList, List, Map, Struct, Timestamp};
    let restored = match (read.data_type(), written.data_type()) {
        (Timestamp(unit, Some(_)), Timestamp(_, zone @ Some(_))) => Timestamp(*unit, zone.clone()),
        (Struct(read), Struct(written)) => Struct(of_fields(read, written)),
        (List(read), List(written)) => List(of_field(read, written)),
        (LargeList(read), LargeList(written)) => LargeList(of_field(read, written)),
        (FixedSizeList(read, length), FixedSizeList(written, _)) => {
            FixedSizeList(of_field(read, written), *length)
        }
        (Map(read, is_sorted), Map(written, _)) => Map(of_field(read, written), *is_sorted),
        _ => return read.clone(),
    };
    Arc::new(read.as_ref().clone().with_data_type(restored))
}
