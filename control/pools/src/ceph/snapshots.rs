//! Takes and deletes a Ceph pool's snapshots.

use rocewell_config::{Labels, Name};
use rocewell_volume::ImageHandle;

use super::Shared;
use super::jobs::{PATIENCE, Plan};
use super::records::{
    Edit, IMAGE, Image, ImageAt, Job, Records, SNAPSHOT, Snapshot, new_snapshot_name, put, remove,
};
use super::usage::{added_by_last, count, visible_snapshots};
use crate::{Cut, PoolError, SnapshotRecord, StoredSnapshot, Take, Target};

/// An RBD snapshot that the dataplane has just made.
pub struct Taken {
    pub cut: Cut,
    pub allocated: u64,
    /// What it holds that no earlier one does.
    added: u64,
    /// The image's snapshots without it, and with it.
    counts: [(usize, u64); 2],
}

impl Shared {
    pub fn create_snapshot(
        &self,
        name: &Name,
        record: SnapshotRecord,
        take: Take<'_>,
        overcommit: bool,
    ) -> Result<StoredSnapshot, PoolError> {
        let (claim, (key, image)) = self.claim(PATIENCE, overcommit, |records| {
            if records.has_snapshot(name) {
                return Err(PoolError::Exists("snapshot", name.to_string()));
            }
            let (key, image) = records.volume(&record.volume)?;
            let job = Job { snapshot: Some(name.clone()), ..Job::changing(key) };
            Ok(Plan { job, edits: Vec::new(), facts: (key, image.clone()) })
        })?;
        let data = ImageAt { image: key, snapshot: new_snapshot_name(name) };
        let taken = self.take(&data, &image, take)?;
        let record = SnapshotRecord { pause_microseconds: taken.cut.pause.as_micros() as u64, ..record };
        let snapshot = Snapshot { data, size: taken.cut.size, allocated: taken.allocated, record };
        claim.commit(|records| {
            Ok(vec![
                self.charge(records, &snapshot.data, &taken, overcommit)?,
                put(SNAPSHOT, name, &snapshot),
            ])
        })?;
        Ok(snapshot.stored())
    }

    /// For a job that may change the image.
    pub fn take(&self, data: &ImageAt, image: &Image, take: Take<'_>) -> Result<Taken, PoolError> {
        // The dataplane may have been told to accept another image of that name.
        let (id, _) = self.locate(data.image, image)?;
        let cut = take(Target::Image(data.snapshot.clone()))?;
        let mut view = ImageHandle::view(&self.catalog.writer, id, None)?;
        let mut snapshots = visible_snapshots(&view)?;
        let place = snapshots.iter().position(|each| each.name == data.snapshot);
        let place = place.ok_or_else(|| PoolError::Missing("RBD snapshot", data.snapshot.clone()))?;
        snapshots.truncate(place + 1);
        let added = added_by_last(&mut view, &snapshots)?;
        let (allocated, counts) =
            (view.written_since(None, true)?, [count(&snapshots[..place]), count(&snapshots)]);
        // A standby may not have heard of a growth yet.
        let cut = Cut { size: Image { size: snapshots[place].size, ..image.clone() }.stored().size, ..cut };
        Ok(Taken { cut, allocated, added, counts })
    }

    /// What a snapshot holds is known only once it has been taken, so that is when it is admitted.
    pub fn charge(
        &self,
        records: &Records,
        data: &ImageAt,
        taken: &Taken,
        overcommit: bool,
    ) -> Result<Edit, PoolError> {
        self.admit(records, taken.added, overcommit)?;
        let mut image = records.image(data.image)?.clone();
        let space = &mut image.space;
        (space.in_head, space.in_snapshots) = (0, space.in_snapshots + taken.added);
        if space.counted == taken.counts[0] {
            space.counted = taken.counts[1];
        }
        Ok(put(IMAGE, data.image, &image))
    }

    pub fn label_snapshot(&self, name: &Name, labels: Labels) -> Result<(), PoolError> {
        self.catalog.change(|records| {
            let mut snapshot = records.snapshot(name)?.clone();
            snapshot.record.labels = labels.clone();
            Ok((vec![put(SNAPSHOT, name, &snapshot)], ()))
        })
    }

    /// The cleaner removes the RBD snapshot, when no clone and no rollback needs that.
    pub fn delete_snapshot(&self, name: &Name) -> Result<(), PoolError> {
        self.catalog.refresh()?;
        let found = self.catalog.look(|records| {
            let data = records.snapshots.get(name)?.data.clone();
            Some((records.images.get(&data.image).cloned(), data))
        });
        let Some((image, data)) = found else { return Ok(()) };
        if let Some(image) = image
            && self.rollback_source(&image)?.as_ref() == Some(&data.snapshot)
        {
            return Err(PoolError::InUse(format!("volume \"{}\" is being rolled back to it", image.name)));
        }
        self.catalog.change(|records| {
            let is_same = records.snapshots.get(name).is_some_and(|snapshot| snapshot.data == data);
            Ok((Vec::from_iter(is_same.then(|| remove(SNAPSHOT, name))), ()))
        })?;
        self.clean_soon([data.image]);
        Ok(())
    }
}
