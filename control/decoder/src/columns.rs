//! A choice of top-level columns, by name.

use arrow_array::RecordBatch;
use arrow_schema::{ArrowError, Schema};

use crate::error::DecodeError;

/// How many names an error lists.
const NAMES_MAX: usize = 40;

pub struct Columns {
    /// With the table's metadata.
    pub schema: Schema,
    /// Their indices in the table, ascending, which is how a reader gives them.
    pub stored: Vec<usize>,
    /// Where each is among `stored`.
    order: Vec<usize>,
}

impl Columns {
    /// No names means all.
    pub fn choose(table: &Schema, names: &[&str]) -> Result<Self, DecodeError> {
        let chosen = match names {
            [] => Vec::from_iter(0..table.fields().len()),
            _ => names.iter().map(|name| find(table, name)).collect::<Result<_, _>>()?,
        };
        let mut stored = chosen.clone();
        stored.sort_unstable();
        let order = chosen.iter().map(|index| stored.partition_point(|other| other < index)).collect();
        Ok(Self { schema: table.project(&chosen)?, stored, order })
    }

    pub fn arrange(&self, batch: &RecordBatch) -> Result<RecordBatch, ArrowError> {
        batch.project(&self.order)
    }
}

fn find(table: &Schema, name: &str) -> Result<usize, DecodeError> {
    let names = || table.fields().iter().map(|field| field.name());
    let mut found = names().enumerate().filter(|(_, each)| *each == name);
    match (found.next(), found.next()) {
        (Some((index, _)), None) => Ok(index),
        (Some(_), Some(_)) => Err(DecodeError::Ambiguous(name.to_owned())),
        (None, _) => Err(DecodeError::NoColumn {
            name: name.to_owned(),
            names: names().take(NAMES_MAX).cloned().collect(),
        }),
    }
}
