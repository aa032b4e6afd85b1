//! Removes the images and RBD snapshots that we made and no record needs, and measures the rest.
//!
//! It goes by the records alone, so it makes no difference what was cut short, or on which gateway.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use rocewell_volume::{ImageHandle, ImageSnapshot, RbdError};
use uuid::Uuid;

use super::jobs::{Claim, PATIENCE, Plan};
use super::records::{
    Edit, IMAGE, Image, Job, Records, State, hidden_image_name, put, remove, volume_image_name,
};
use super::usage::measure;
use super::volumes::refuse_if_open;
use super::{Shared, locked};
use crate::PoolError;

/// The least time between two images, and between the beginnings of two rounds of them all.
const STEP: Duration = Duration::from_millis(200);
const ROUND: Duration = Duration::from_secs(10);
/// A round rests so many times as long as it works.
const REST: u32 = 4;

impl Shared {
    /// These come before the round, which would reach them too.
    pub fn clean_soon(&self, images: impl IntoIterator<Item = Uuid>) {
        locked(&self.to_clean).extend(images);
    }

    /// The cleaner's thread.
    pub fn keep_clean(&self) {
        let (mut round, mut failed) = (Vec::new(), BTreeSet::new());
        let (mut next_round, mut next_step) = (Instant::now(), Instant::now());
        while self.pause(STEP) {
            let urgent = std::mem::take(&mut *locked(&self.to_clean));
            for key in urgent.into_iter().take_while(|_| self.pause(Duration::ZERO)) {
                match self.is_busy(key) {
                    true => self.clean_soon([key]),
                    false => self.attempt(key, &mut failed),
                }
            }
            let began = Instant::now();
            if round.is_empty() && began >= next_round {
                round = self.catalog.look(|records| records.images.keys().copied().collect());
                failed.retain(|key| round.binary_search(key).is_ok());
                next_round = began + ROUND;
            }
            if let Some(key) = round.pop_if(|_| began >= next_step).filter(|key| !self.is_busy(*key)) {
                self.attempt(key, &mut failed);
                next_step = Instant::now() + (began.elapsed() * REST).min(ROUND);
            }
        }
    }

    fn is_busy(&self, key: Uuid) -> bool {
        let job = Job::changing(key);
        self.catalog.look(|records| records.jobs.values().any(|other| other.conflicts_with(&job)))
    }

    /// A failure is logged when it begins.
    fn attempt(&self, key: Uuid, failed: &mut BTreeSet<Uuid>) {
        match self.clean(key, Duration::ZERO).map_err(|error| self.catalog.note(error)) {
            Ok(()) => _ = failed.remove(&key),
            Err(_) if self.is_busy(key) => self.clean_soon([key]),
            Err(error) if failed.insert(key) => {
                let name = self.record_of(key).map_or(hidden_image_name(key), |image| image.name.to_string());
                log::warn!("pool {}: cannot yet clean or measure the image of {name}: {error}", self.name);
            }
            Err(_) => {}
        }
    }

    /// For a pool that is about to be forgotten, and so would keep whatever is left.
    pub fn clean_all(&self) -> Result<(), PoolError> {
        self.catalog.refresh()?;
        let unneeded = |records: &Records| {
            let is_spent =
                |(key, image): &(&Uuid, &Image)| image.state != State::Volume && !records.is_needed(**key);
            Vec::from_iter(records.images.iter().filter(is_spent).map(|(key, _)| *key))
        };
        let mut tried = BTreeSet::new();
        while let Some(key) = self.catalog.look(unneeded).into_iter().find(|key| tried.insert(*key)) {
            self.clean(key, PATIENCE)?;
        }
        Ok(())
    }

    fn record_of(&self, key: Uuid) -> Option<Image> {
        self.catalog.look(|records| records.images.get(&key).cloned())
    }

    /// `None` if the record has gone.
    fn claim_image(&self, key: Uuid, patience: Duration) -> Result<Option<(Claim<'_>, Image)>, PoolError> {
        let plan = |records: &Records| {
            Ok(Plan { job: Job::changing(key), edits: Vec::new(), facts: records.image(key)?.clone() })
        };
        match self.claim(patience, true, plan) {
            Err(PoolError::Missing(..)) => Ok(None),
            claimed => claimed.map(Some),
        }
    }

    /// Takes a volume's name from an image that is no volume.
    pub fn hide(&self, key: Uuid, patience: Duration) -> Result<(), PoolError> {
        let Some((claim, image)) = self.claim_image(key, patience)? else { return Ok(()) };
        if image.state != State::Unlisted {
            return claim.settle(Ok(Vec::new()));
        }
        let (from, to) = (volume_image_name(&image.name), hidden_image_name(key));
        let renamed =
            image.id.as_ref().map(|id| self.catalog.writer.rename_image(id, &from, &to)).transpose();
        let edit = put(IMAGE, key, &Image { state: State::Hidden, ..image });
        claim.settle(renamed.map(|_| vec![edit]).map_err(PoolError::from))
    }

    fn clean(&self, key: Uuid, patience: Duration) -> Result<(), PoolError> {
        let is_unlisted = self.record_of(key).is_some_and(|image| image.state == State::Unlisted);
        let hidden = if is_unlisted { self.hide(key, patience) } else { Ok(()) };
        let Some(image) = self.record_of(key) else { return Ok(()) };
        let mut view = self.view(key, &image)?;
        if self.has_waste(key, &image, view.as_ref())?
            && let Some((claim, image)) = self.claim_image(key, patience)?
        {
            claim.settle(self.remove_waste(key, &image))?;
            if self.record_of(key).is_none() {
                self.clean_soon(image.parent.as_ref().map(|parent| parent.image));
            }
            view = self.view(key, &image)?;
        }
        view.map_or(Ok(()), |view| self.update_space(key, &image, view)).and(hidden)
    }

    fn view(&self, key: Uuid, image: &Image) -> Result<Option<ImageHandle>, RbdError> {
        let Some((id, _)) = self.find(key, image)? else { return Ok(None) };
        match ImageHandle::view(&self.catalog.writer, id, None) {
            Err(RbdError::NoImage { .. }) => Ok(None),
            opened => opened.map(Some),
        }
    }

    /// A first look, which disturbs nobody.
    fn has_waste(&self, key: Uuid, image: &Image, view: Option<&ImageHandle>) -> Result<bool, RbdError> {
        let (snapshots, size) = match view {
            Some(view) => (view.snapshots()?, view.size()?),
            None => (Vec::new(), 0),
        };
        Ok(self.catalog.look(|records| {
            snapshots.iter().any(|snapshot| records.is_unneeded(key, &snapshot.name))
                || is_spent(records, key, image, &snapshots)
                || (size > 0 && may_truncate(image, &snapshots))
        }))
    }

    /// For a job that may change the image, so that no snapshot of it is on its way into the records.
    fn remove_waste(&self, key: Uuid, image: &Image) -> Result<Vec<Edit>, PoolError> {
        let mut snapshots = Vec::new();
        if let Some((view, (id, name))) = self.view(key, image)?.zip(self.find(key, image)?) {
            if image.state != State::Volume {
                refuse_if_open(&view, 0, &name)?;
            }
            // No rollback begins while this is open.
            let handle = ImageHandle::open_for_maintenance(&self.catalog.writer, id)?;
            let in_use = self.rollback_source(image)?;
            for ImageSnapshot { id, name, .. } in handle.snapshots()? {
                if self.catalog.look(|records| records.is_unneeded(key, &name)) && Some(name) != in_use {
                    handle.remove_snapshot(id)?;
                }
            }
            snapshots = handle.snapshots()?;
            let is_spent = self.catalog.look(|records| is_spent(records, key, image, &snapshots));
            if !is_spent && may_truncate(image, &snapshots) && handle.size()? > 0 {
                handle.truncate()?;
            }
        }
        if !self.catalog.look(|records| is_spent(records, key, image, &snapshots)) {
            return Ok(Vec::new());
        }
        self.catalog.writer.remove_image(&hidden_image_name(key))?;
        Ok(vec![remove(IMAGE, key)])
    }

    /// The RBD snapshot that an unfinished rollback of a volume needs.
    pub fn rollback_source(&self, image: &Image) -> Result<Option<String>, RbdError> {
        let id = image.id.as_ref().filter(|_| image.state == State::Volume);
        id.map_or(Ok(None), |id| self.catalog.writer.rollback_source(id))
    }

    /// It also takes in a size that Ceph's tools, or a growth that was cut short, have given the image.
    fn update_space(&self, key: Uuid, before: &Image, view: ImageHandle) -> Result<(), PoolError> {
        let after = Image { size: view.size()?, space: measure(view, before.space)?, ..before.clone() };
        if after == *before {
            return Ok(());
        }
        let job = Job::changing(key);
        self.catalog.change(|records| {
            let is_current = records.images.get(&key) == Some(before)
                && !records.jobs.values().any(|other| other.conflicts_with(&job));
            Ok((Vec::from_iter(is_current.then(|| put(IMAGE, key, &after))), ()))
        })?;
        if after.state == State::Volume && after.stored() != before.stored() {
            self.catalog.announce();
        }
        Ok(())
    }
}

fn is_spent(records: &Records, key: Uuid, image: &Image, snapshots: &[ImageSnapshot]) -> bool {
    image.state == State::Hidden && snapshots.is_empty() && !records.is_needed(key)
}

/// Truncating a clone would give its snapshots copies of all that they read from its parent.
fn may_truncate(image: &Image, snapshots: &[ImageSnapshot]) -> bool {
    image.state != State::Volume && (image.parent.is_none() || snapshots.is_empty())
}
