//! How much a Ceph pool holds, and how much it has promised.

use rocewell_volume::{ImageHandle, ImageSnapshot, RadosClient, RbdError};
use serde::Deserialize;

use super::records::{Image, Records, Space, State};
use super::{Shared, locked};
use crate::{PoolError, Usage};

/// Of the capacity, for headers, object maps and records.
const RESERVE_DIVISOR: u64 = 100;

/// What Ceph last reported, before replication. It is some seconds behind.
#[derive(Clone, Copy, Debug, Default, Deserialize)]
pub struct Report {
    stored: u64,
    max_avail: u64,
    /// Zero for none.
    #[serde(default)]
    quota_bytes: u64,
}

impl Report {
    pub fn fetch(client: &RadosClient) -> Result<Self, PoolError> {
        #[derive(Deserialize)]
        struct Pools {
            pools: Vec<Pool>,
        }
        #[derive(Deserialize)]
        struct Pool {
            id: i64,
            stats: Report,
        }
        let Pools { pools } = serde_json::from_slice(&client.usage_report()?)
            .map_err(|error| PoolError::Offline(format!("cannot read what `ceph df` reports: {error}")))?;
        let own = pools.into_iter().find(|pool| pool.id == client.pool_id());
        let unlisted = "`ceph df` does not list the Ceph pool, as happens when no ceph-mgr runs";
        own.map(|pool| pool.stats).ok_or_else(|| PoolError::Offline(unlisted.into()))
    }

    /// Ceph does not say who has stored what. Of that, as much as our images can hold counts as ours.
    pub fn usage(self, records: &Records) -> Usage {
        let (mut promised, mut held) = (0u64, 0u64);
        for Image { state, size, space, .. } in records.images.values() {
            let head = if *state == State::Volume { *size } else { space.in_head };
            promised = promised.saturating_add(head).saturating_add(space.in_snapshots);
            held = held.saturating_add(space.in_head).saturating_add(space.in_snapshots);
        }
        promised = records.jobs.values().fold(promised, |sum, job| sum.saturating_add(job.reserved));
        let limit = if self.quota_bytes == 0 { u64::MAX } else { self.quota_bytes };
        let capacity = self.stored.saturating_add(self.max_avail).min(limit);
        let owed = promised.saturating_sub(held.min(self.stored));
        Usage { capacity, used: self.stored, owed, reserve: capacity / RESERVE_DIVISOR }
    }
}

impl Shared {
    pub fn usage(&self, records: &Records) -> Usage {
        locked(&self.report).0.usage(records)
    }

    /// Within a change of the catalog, so that two gateways never give the same space away.
    pub fn admit(&self, records: &Records, needed: u64, overcommit: bool) -> Result<(), PoolError> {
        let (available, needed) = (self.usage(records).available(), needed.max(1));
        if overcommit || needed <= available { Ok(()) } else { Err(PoolError::NoSpace { available, needed }) }
    }
}

/// Those that can be opened, the oldest first.
pub fn visible_snapshots(view: &ImageHandle) -> Result<Vec<ImageSnapshot>, RbdError> {
    Ok(view.snapshots()?.into_iter().filter(|snapshot| !snapshot.is_hidden).collect())
}

pub fn count(snapshots: &[ImageSnapshot]) -> (usize, u64) {
    (snapshots.len(), snapshots.last().map_or(0, |last| last.id))
}

/// What the last of these can come to hold, that those before it do not. The view is left at that one.
pub fn added_by_last(view: &mut ImageHandle, snapshots: &[ImageSnapshot]) -> Result<u64, RbdError> {
    let Some((last, earlier)) = snapshots.split_last() else { return Ok(0) };
    view.turn_to(Some(&last.name))?;
    // A write to a clone gives its snapshots copies of the parent's object.
    view.written_since(earlier.last().map(|before| before.name.as_str()), earlier.is_empty())
}

/// The snapshots are measured again only if they are others than before.
pub fn measure(mut view: ImageHandle, before: Space) -> Result<Space, RbdError> {
    let snapshots = visible_snapshots(&view)?;
    let mut space = Space {
        allocated: view.written_since(None, true)?,
        in_head: view.written_since(snapshots.last().map(|last| last.name.as_str()), false)?,
        counted: count(&snapshots),
        ..before
    };
    if space.counted != before.counted {
        let added = (1..=snapshots.len()).map(|length| added_by_last(&mut view, &snapshots[..length]));
        space.in_snapshots = added.sum::<Result<_, _>>()?;
    }
    Ok(space)
}

#[cfg(test)]
mod tests {
    use uuid::Uuid;

    use super::super::records::tests::{apply, image};
    use super::super::records::{IMAGE, put};
    use super::*;

    /// Of a pool of 1,000 bytes that has one image of 100.
    fn available(state: State, in_head: u64, in_snapshots: u64, stored: u64) -> u64 {
        let (mut records, space) = (Records::default(), Space { in_head, in_snapshots, ..Space::default() });
        apply(&mut records, put(IMAGE, Uuid::nil(), &Image { space, ..image("a", state) }));
        Report { stored, max_avail: 5000, quota_bytes: 1000 }.usage(&records).available()
    }

    #[test]
    fn writing_to_a_volume_takes_nothing_from_what_is_available() {
        let cases = [(0, 0), (40, 40), (100, 100), (100, 1)];
        assert_eq!(cases.map(|(in_head, stored)| available(State::Volume, in_head, 0, stored)), [890; 4]);
    }

    #[test]
    fn snapshots_and_foreign_data_do_and_a_deleted_volume_is_owed_nothing() {
        assert_eq!(available(State::Volume, 0, 40, 40), 850);
        assert_eq!(available(State::Volume, 40, 0, 340), 590);
        assert_eq!(available(State::Hidden, 0, 40, 40), 950);
    }
}
