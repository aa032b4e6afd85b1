use rocewell_wire::arrow::{Shard, Ticket};
use rocewell_wire::messaging::EAGER_MAX;

use crate::Error;

/// Which of a table's columns and rows to stream. The default is all of them.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[must_use]
pub struct Selection {
    columns: Option<Vec<String>>,
    shard: Option<Shard>,
}

impl Selection {
    /// Top-level columns, which come in this order.
    pub fn columns(self, names: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { columns: Some(names.into_iter().map(Into::into).collect()), ..self }
    }

    /// One of `count` parts of the rows, numbered from 0. Each row is in one part, and their sizes differ by one row
    /// at most.
    pub fn shard(self, rank: u32, count: u32) -> Self {
        Self { shard: Some(Shard { rank, count }), ..self }
    }

    pub(super) fn ticket(&self, object: &str) -> Result<Vec<u8>, Error> {
        if self.columns.as_ref().is_some_and(Vec::is_empty) {
            return Err(Error::invalid("the list of columns is empty; leave it out to get them all"));
        }
        let columns = self.columns.iter().flatten().map(String::as_str).collect();
        let ticket = Ticket { object, columns, shard: self.shard.unwrap_or(Shard::WHOLE) };
        ticket.check().map_err(|error| Error::invalid(error.to_string()))?;
        match ticket.encode() {
            bytes if bytes.len() > EAGER_MAX => Err(Error::invalid(format!(
                "the names of the object and its columns have {} bytes, and the appliance takes at most {EAGER_MAX}",
                bytes.len()
            ))),
            bytes => Ok(bytes),
        }
    }
}
