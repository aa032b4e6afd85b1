//! Brings an index of format 1 to format 2, in one transaction. Records of format 1 are valid as they are, so no
//! object is rewritten, and one record at a time is in memory.

use std::convert::Infallible;
use std::ops::Bound;

use redb::{ReadableTable, TableDefinition, TableError, WriteTransaction};
use serde::de::DeserializeOwned;

use super::Result;
use super::index::{self, Definition, FILES, Index, PARTS, SUMMARIES, TOTALS, UPLOADS};
use super::records::{Part, Summary, Upload, decode, encode, now};
use super::usage::{BucketUsage, Totals};

/// Format 1's name for [`FILES`]. A version that knows only format 1 refuses an index without it, whatever the label.
pub const BODIES: TableDefinition<u128, ()> = TableDefinition::new("bodies");

/// Well under the room that format 1 kept for its index, so that a bucket which filled its disk still migrates.
pub const ROOM_BYTES: u64 = 4 << 20;

pub fn migrate(index: &Index) -> Result<()> {
    let is_current = index.read(|transaction| match transaction.open_table(TOTALS) {
        Err(TableError::TableDoesNotExist(_)) => Ok(false),
        table => Ok(table.map(|_| true)?),
    })?;
    if is_current {
        return Ok(());
    }
    let Ok(()) = index.write(|transaction| {
        transaction.rename_table(BODIES, FILES)?;
        index::make_tables(transaction)?;
        let (objects, bytes) = count(transaction, SUMMARIES, |summary: Summary| summary.size)?;
        let (_, upload_bytes) = count(transaction, PARTS, |part: Part| part.body.size)?;
        let usage = BucketUsage { objects, bytes, uploads: renew_uploads(transaction)?, upload_bytes };
        let totals = Totals { usage, file_bytes: bytes + upload_bytes, inline_bytes: 0 };
        transaction.open_table(TOTALS)?.insert(&[][..], &encode(&totals)[..])?;
        Ok(Ok::<_, Infallible>(()))
    })?;
    Ok(())
}

/// The records of a table, and their sizes together. A damaged one must not keep the others from being served.
fn count<T: DeserializeOwned>(
    transaction: &WriteTransaction,
    table: Definition,
    size: impl Fn(T) -> u64,
) -> Result<(u64, u64)> {
    let (table, mut records, mut bytes) = (transaction.open_table(table)?, 0, 0);
    for entry in table.iter()? {
        records += 1;
        bytes += decode(entry?.1.value()).map_or(0, &size);
    }
    Ok((records, bytes))
}

/// Format 1 kept an upload for ever, so none may expire merely by being migrated. Returns how many there are.
fn renew_uploads(transaction: &WriteTransaction) -> Result<u64> {
    let (mut table, mut last, mut uploads) = (transaction.open_table(UPLOADS)?, Vec::new(), 0);
    loop {
        let later = (Bound::Excluded(&last[..]), Bound::Unbounded);
        let next = table.range(later)?.next().transpose()?;
        let Some((key, upload)) = next.map(|(key, record)| (key.value().to_vec(), decode(record.value())))
        else {
            return Ok(uploads);
        };
        if let Ok(upload) = upload {
            table.insert(&key[..], &encode(&Upload { active: now(), ..upload })[..])?;
        }
        (last, uploads) = (key, uploads + 1);
    }
}
