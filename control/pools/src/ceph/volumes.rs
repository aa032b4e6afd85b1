//! Makes, grows and deletes a Ceph pool's volumes.

use rocewell_config::Name;
use rocewell_volume::{ImageHandle, RbdError};
use uuid::Uuid;

use super::Shared;
use super::jobs::{Claim, PATIENCE, Plan};
use super::records::{
    IMAGE, Image, ImageAt, Job, Records, Space, State, hidden_image_name, new_snapshot_name, purpose_of, put,
    volume_image_name,
};
use super::usage::visible_snapshots;
use crate::{NewVolume, PoolError, Source, StoredVolume};

/// A read may have to try each ancestor in turn. A clone that would have more is made as a full copy.
const DEPTH_MAX: u32 = 8;

impl Shared {
    /// The image is built under its hidden name, so one with the volume's name is whole.
    pub fn create_volume(&self, volume: NewVolume<'_>, overcommit: bool) -> Result<StoredVolume, PoolError> {
        let (key, client) = (Uuid::new_v4(), &self.catalog.writer);
        let (claim, mut image) = self.claim(PATIENCE, overcommit, |records| plan(records, key, &volume))?;
        let (hidden, public) = (hidden_image_name(key), volume_image_name(volume.name));
        self.free_name(key, volume.name)?;
        let parent = image.parent.clone();
        match &parent {
            None => client.create_image(&hidden, image.size)?,
            Some(parent) => {
                let source = self.catalog.look(|records| records.image(parent.image).cloned())?;
                if let Some(Source::Volume(_, _, take)) = volume.source {
                    let taken = self.take(parent, &source, take)?;
                    claim.record(|records| Ok(vec![self.charge(records, parent, &taken, overcommit)?]))?;
                    (image.size, image.space.allocated) = (image.size.max(taken.cut.size), taken.allocated);
                }
                client.clone_image(&self.locate(parent.image, &source)?.1, &parent.snapshot, &hidden)?;
            }
        }
        let id = client.image_id(&hidden)?.ok_or_else(|| PoolError::Missing("image", hidden.clone()))?;
        if parent.is_some() {
            self.complete_clone(&id, &mut image)?;
        }
        image.id = Some(id.clone());
        claim.record(|_| Ok(vec![put(IMAGE, key, &Image { parent: parent.clone(), ..image.clone() })]))?;
        if !client.rename_image(&id, &hidden, &public)? {
            return Err(PoolError::Missing("image", hidden));
        }
        image.state = State::Volume;
        claim.commit(|_| Ok(vec![put(IMAGE, key, &image)]))?;
        self.clean_soon(parent.filter(|_| image.parent.is_none()).map(|parent| parent.image));
        Ok(image.stored())
    }

    /// For a job that holds the name. A deleted or abandoned image may still have it.
    fn free_name(&self, own: Uuid, name: &Name) -> Result<(), PoolError> {
        let may_have_it = |(key, image): (&Uuid, &Image)| {
            (*key != own && image.state == State::Unlisted && image.name == *name).then_some(*key)
        };
        for key in self.catalog.look(|records| Vec::from_iter(records.images.iter().filter_map(may_have_it)))
        {
            self.hide(key, PATIENCE)?;
        }
        let name = volume_image_name(name);
        match self.catalog.writer.image_id(&name)? {
            None => Ok(()),
            Some(_) => Err(PoolError::Mismatch(format!(
                "the Ceph pool has an image {name:?} that Rocewell did not make; rename that, or choose another name"
            ))),
        }
    }

    fn complete_clone(&self, id: &str, image: &mut Image) -> Result<(), RbdError> {
        let handle = ImageHandle::open_for_maintenance(&self.catalog.writer, id)?;
        if image.depth > DEPTH_MAX {
            handle.flatten()?;
            (image.parent, image.depth, image.space.in_head) = (None, 0, image.space.allocated);
        }
        handle.enlarge(image.size)
    }

    pub fn grow_volume(&self, name: &Name, size: u64, overcommit: bool) -> Result<StoredVolume, PoolError> {
        let (claim, key, mut image) = self.claim_volume(name, size, overcommit)?;
        let handle = ImageHandle::open_for_maintenance(&self.catalog.writer, self.locate(key, &image)?.0)?;
        handle.enlarge(size)?;
        image.size = handle.size()?;
        drop(handle);
        claim.commit(|_| Ok(vec![put(IMAGE, key, &image)]))?;
        Ok(image.stored())
    }

    /// Once the record has changed the volume is gone, and the cleaner frees its space.
    pub fn delete_volume(&self, name: &Name) -> Result<(), PoolError> {
        let (claim, key, image) = match self.claim_volume(name, 0, true) {
            Err(PoolError::Missing(..)) => return Ok(()),
            claimed => claimed?,
        };
        self.refuse_deletion(key, &image, 0)?;
        claim.commit(|_| Ok(vec![put(IMAGE, key, &Image { state: State::Unlisted, ..image.clone() })]))?;
        // It fails in a full pool. The cleaner then makes room, and tries again.
        _ = self.hide(key, PATIENCE);
        self.clean_soon([key]);
        Ok(())
    }

    /// This gateway's dataplane still has it open.
    pub fn check_deletion(&self, name: &Name) -> Result<(), PoolError> {
        match self.look_up(name) {
            Err(PoolError::Missing(..)) => Ok(()),
            found => found.and_then(|(key, image)| self.refuse_deletion(key, &image, 1)),
        }
    }

    fn refuse_deletion(&self, key: Uuid, image: &Image, own_clients: usize) -> Result<(), PoolError> {
        let Some((id, listed)) = self.find(key, image)? else { return Ok(()) };
        let view = ImageHandle::view(&self.catalog.writer, id, None)?;
        match visible_snapshots(&view)?.iter().find(|each| purpose_of(&each.name).is_none()) {
            None => refuse_if_open(&view, own_clients, &listed),
            Some(foreign) => Err(PoolError::InUse(format!(
                "Rocewell did not make the snapshot {listed}@{}; remove that with `rbd snap rm` first",
                foreign.name
            ))),
        }
    }

    /// This gateway's dataplane has it open too, and looks again before it begins.
    pub fn check_rollback(&self, name: &Name) -> Result<(), PoolError> {
        let (key, image) = self.look_up(name)?;
        let (id, listed) = self.locate(key, &image)?;
        refuse_if_open(&ImageHandle::view(&self.catalog.writer, id, None)?, 1, &listed)
    }

    fn look_up(&self, name: &Name) -> Result<(Uuid, Image), PoolError> {
        self.catalog.refresh()?;
        self.catalog.look(|records| records.volume(name).map(|(key, image)| (key, image.clone())))
    }

    /// With room for it to have that size.
    fn claim_volume(
        &self,
        name: &Name,
        size: u64,
        overcommit: bool,
    ) -> Result<(Claim<'_>, Uuid, Image), PoolError> {
        let (claim, (key, image)) = self.claim(PATIENCE, overcommit, |records| {
            let (key, image) = records.volume(name)?;
            let job = Job { reserved: size.saturating_sub(image.size), ..Job::changing(key) };
            Ok(Plan { job, edits: Vec::new(), facts: (key, image.clone()) })
        })?;
        Ok((claim, key, image))
    }

    /// Its id and its present name. One that somebody has given another name is ours no longer.
    pub fn find<'a>(&self, key: Uuid, image: &'a Image) -> Result<Option<(&'a str, String)>, RbdError> {
        let Some(id) = image.id.as_deref() else { return Ok(None) };
        for name in [volume_image_name(&image.name), hidden_image_name(key)] {
            if self.catalog.writer.image_id(&name)?.as_deref() == Some(id) {
                return Ok(Some((id, name)));
            }
        }
        Ok(None)
    }

    pub fn locate<'a>(&self, key: Uuid, image: &'a Image) -> Result<(&'a str, String), PoolError> {
        self.find(key, image)?.ok_or_else(|| {
            PoolError::Mismatch(format!(
                "the image of volume \"{}\" has been removed, renamed or replaced with Ceph's tools",
                image.name
            ))
        })
    }
}

fn plan(records: &Records, key: Uuid, volume: &NewVolume<'_>) -> Result<Plan<Image>, PoolError> {
    let &NewVolume { name, size, block_size, .. } = volume;
    if records.volume(name).is_ok() {
        return Err(PoolError::Exists("volume", name.to_string()));
    }
    let mut job = Job { volume: Some(name.clone()), ..Job::changing(key) };
    let (parent, least, allocated) = match volume.source {
        None => (None, 0, 0),
        Some(Source::Snapshot(source, _)) => {
            let snapshot = records.snapshot(source)?;
            job.reads = Some(snapshot.data.image);
            (Some(snapshot.data.clone()), snapshot.size, snapshot.allocated)
        }
        Some(Source::Volume(source, ..)) => {
            let (image, source) = records.volume(source)?;
            job.changes.push(image);
            (Some(ImageAt { image, snapshot: new_snapshot_name(name) }), source.stored().size, 0)
        }
    };
    let depth = parent.as_ref().map_or(Ok(0), |parent| records.image(parent.image).map(|it| it.depth + 1))?;
    let (name, size, space) = (name.clone(), size.max(least), Space { allocated, ..Space::default() });
    let image = Image { name, state: State::Unlisted, id: None, size, block_size, parent, depth, space };
    Ok(Plan { job: Job { reserved: size, ..job }, edits: vec![put(IMAGE, key, &image)], facts: image })
}

pub fn refuse_if_open(image: &ImageHandle, expected: usize, name: &str) -> Result<(), PoolError> {
    if !image.is_open_elsewhere(expected)? {
        return Ok(());
    }
    Err(PoolError::InUse(format!(
        "another gateway or Ceph client has the image {name} open, which `rbd status` shows; on each other gateway, \
         delete the volume and keep its data"
    )))
}
