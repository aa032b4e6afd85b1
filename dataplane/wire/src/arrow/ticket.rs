//! What a client asks for: an object, and which of its columns and rows.

use std::collections::HashSet;
use std::ops::Range;

/// No bucket's name starts with it, so an appliance that knows no selection refuses one.
const SELECTS: u8 = 0;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum TicketError {
    #[error("a ticket is BUCKET/KEY, or a selection of that")]
    Malformed,
    #[error("there is no shard {rank} of {count}; shards are numbered from 0")]
    Shard { rank: u32, count: u32 },
    #[error("the column {0:?} is chosen twice")]
    Repeated(String),
}

/// One of `count` parts of a table's rows, whose sizes differ by one row at most.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shard {
    pub rank: u32,
    pub count: u32,
}

impl Shard {
    pub const WHOLE: Self = Self { rank: 0, count: 1 };

    /// Its part of the table's rows `rows`, counted from their start. Spare rows go to each shard in turn, so the
    /// shards stay even however the table is cut into such ranges.
    pub fn part_of(self, rows: Range<u64>) -> Range<u64> {
        let count = u64::from(self.count);
        let below = |rank: u64, end: u64| end / count * rank + (end % count).min(rank);
        let start = |rank| below(rank, rows.end) - below(rank, rows.start);
        start(self.rank.into())..start(u64::from(self.rank) + 1)
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Ticket<'a> {
    /// `BUCKET/KEY`.
    pub object: &'a str,
    /// None for all.
    pub columns: Vec<&'a str>,
    pub shard: Shard,
}

impl<'a> Ticket<'a> {
    pub fn wants_all(&self) -> bool {
        self.columns.is_empty() && self.shard == Shard::WHOLE
    }

    pub fn check(&self) -> Result<(), TicketError> {
        let (Shard { rank, count }, mut seen) = (self.shard, HashSet::new());
        match self.columns.iter().find(|column| !seen.insert(**column)) {
            Some(column) => Err(TicketError::Repeated((*column).to_owned())),
            None if rank >= count => Err(TicketError::Shard { rank, count }),
            None => Ok(()),
        }
    }

    /// The result is too long for a message well before a name is too long for its length.
    pub fn encode(&self) -> Vec<u8> {
        if self.wants_all() && !self.object.as_bytes().starts_with(&[SELECTS]) {
            return self.object.into();
        }
        let mut bytes =
            [&[SELECTS][..], &self.shard.rank.to_le_bytes(), &self.shard.count.to_le_bytes()].concat();
        for name in [&self.object].into_iter().chain(&self.columns) {
            bytes.extend((name.len() as u16).to_le_bytes());
            bytes.extend(name.as_bytes());
        }
        bytes
    }

    pub fn parse(bytes: &'a [u8]) -> Result<Self, TicketError> {
        let ticket = match bytes {
            [SELECTS, selection @ ..] => Self::parse_selection(selection),
            _ => str::from_utf8(bytes).ok().map(|object| Self {
                object,
                columns: Vec::new(),
                shard: Shard::WHOLE,
            }),
        };
        let ticket = ticket.ok_or(TicketError::Malformed)?;
        ticket.check().map(|()| ticket)
    }

    fn parse_selection(bytes: &'a [u8]) -> Option<Self> {
        let (rank, rest) = bytes.split_first_chunk()?;
        let (count, mut rest) = rest.split_first_chunk()?;
        let mut names = Vec::new();
        while !rest.is_empty() {
            let (length, after) = rest.split_first_chunk()?;
            let (name, after) = after.split_at_checked(u16::from_le_bytes(*length).into())?;
            names.push(str::from_utf8(name).ok()?);
            rest = after;
        }
        let (object, columns) = names.split_first()?;
        let shard = Shard { rank: u32::from_le_bytes(*rank), count: u32::from_le_bytes(*count) };
        Some(Self { object, columns: columns.to_vec(), shard })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_ticket_is_laid_out_as_the_manual_says() {
        let plain = Ticket { object: "b/k", columns: vec![], shard: Shard::WHOLE };
        let chosen = Ticket { columns: vec!["é", ""], shard: Shard { rank: 1, count: 2 }, ..plain.clone() };
        let bytes = b"\0\x01\0\0\0\x02\0\0\0\x03\0b/k\x02\0\xc3\xa9\0\0";
        assert_eq!((plain.encode(), chosen.encode()), (b"b/k".to_vec(), bytes.to_vec()));
        assert_eq!((Ticket::parse(b"b/k"), Ticket::parse(bytes)), (Ok(plain), Ok(chosen)));
        assert_eq!(Ticket::parse(&bytes[..17]), Err(TicketError::Malformed));
        assert_eq!(Ticket::parse(b"\0\0\0\0\0\0\0\0\0\0\0"), Err(TicketError::Shard { rank: 0, count: 0 }));
    }

    #[test]
    fn shards_take_each_row_once_and_stay_even() {
        for count in [1, 2, 3, 8, 50] {
            let (mut sizes, mut start) = (vec![0; count as usize], 0);
            for length in [0, 1, 1, 7, 100, 2, 49, 3, 1] {
                let mut end = 0;
                for rank in 0..count {
                    let part = Shard { rank, count }.part_of(start..start + length);
                    assert_eq!(part.start, end);
                    sizes[rank as usize] += part.end - part.start;
                    end = part.end;
                }
                assert_eq!(end, length);
                assert!(sizes.iter().max().unwrap() - sizes.iter().min().unwrap() <= 1);
                start += length;
            }
        }
    }
}
