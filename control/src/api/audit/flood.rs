//! Bounds what refused tokens can have written: past a rate they are only counted.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use super::entry::{Entry, Event, Token};

/// The allowance, and the counts, are for so long each.
pub const PERIOD: Duration = Duration::from_secs(5);
const ENTRIES_A_PERIOD: u32 = 50;
const SOURCES_MAX: usize = 32;

#[derive(Default)]
pub struct Flood {
    since: Option<Instant>,
    entries: u32,
    /// `None` stands for all the addresses that there was no room for.
    counts: BTreeMap<(Option<IpAddr>, Token), u64>,
}

impl Flood {
    /// Whether the refusal may have an entry of its own. If not, it has been counted.
    pub fn admits(&mut self, from: IpAddr, token: Token, now: Instant) -> bool {
        if self.since.is_none_or(|since| now - since >= PERIOD) {
            (self.since, self.entries) = (Some(now), 0);
        }
        if self.entries < ENTRIES_A_PERIOD {
            self.entries += 1;
            return true;
        }
        let has_room = self.counts.len() < SOURCES_MAX || self.counts.contains_key(&(Some(from), token));
        *self.counts.entry((has_room.then_some(from), token)).or_default() += 1;
        false
    }

    pub fn take_counts(&mut self) -> Vec<Entry> {
        let entry = |((from, token), count): ((Option<IpAddr>, Token), u64)| {
            let from = from.map_or("others".to_owned(), |from| from.to_string());
            let mut entry = Entry::new(Event::Refused, from, token, "*".to_owned());
            entry.count = Some(count);
            entry
        };
        std::mem::take(&mut self.counts).into_iter().map(entry).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_refusal_of_a_flood_is_counted_in_few_entries() {
        let (mut flood, now) = (Flood::default(), Instant::now());
        let peers = (0..10_000u32).map(|number| IpAddr::from(number.to_be_bytes()));
        let own = peers.filter(|peer| flood.admits(*peer, Token::Wrong, now)).count() as u64;
        let counts = flood.take_counts();
        assert_eq!((own, counts.len()), (ENTRIES_A_PERIOD.into(), SOURCES_MAX + 1));
        assert_eq!(own + counts.iter().flat_map(|entry| entry.count).sum::<u64>(), 10_000);
        assert!(flood.admits([127, 0, 0, 1].into(), Token::Wrong, now + PERIOD));
    }
}
