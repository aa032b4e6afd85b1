//! The first steps of making a volume.

use rocewell_config::{Backend, Size, Volume};
use rocewell_pools::{Charge, PoolError};
use rocewell_volume::Shortfall;

use crate::api::change::{self, Change};
use crate::api::files::{self, DataPath};
use crate::api::kind::Wish;
use crate::api::{ApiError, ApiResult, Code, pool_volumes, unfinished};
use crate::model::state::Unfinished;
use crate::model::{Appliance, identity};
use crate::pools::operations;

pub(super) async fn create(change: &Change, mut volume: Volume, wish: &Wish) -> ApiResult<bool> {
    refuse_untrusted_files(change, &volume).await?;
    let has_file = locate(change, &mut volume).await?;
    if let Some(path) = volume.path.clone().filter(|_| has_file && wish.is_answer()) {
        // An answer describes the data that is there.
        let place = change.call(move |appliance| DataPath::new(&appliance.config, &path)).await?;
        let length = place.with_place(|place| place.examine()).await?.ok().map(|facts| Size(facts.length));
        volume.size.take_if(|size| Some(*size) == length);
    }
    let _charge = if has_file { None } else { admit_file(change, volume.clone()).await? };
    let task = change.call(move |appliance| add(appliance, volume, has_file)).await?;
    unfinished::finish(change, task).await
}

/// The dataplane's own check knows nothing of what pools have set aside.
pub(super) async fn admit_file(change: &Change, volume: Volume) -> ApiResult<Option<Charge>> {
    operations::admit_file(&change.appliance, volume).await.map_err(|error| match error {
        PoolError::NoSpace { .. } => {
            ApiError::invalid("size", format!("on its filesystem, {error}; {}", Shortfall::CURE))
                .coded(Code::NoSpace)
        }
        error => error.into(),
    })
}

/// A preloaded image would show any file of the machine to hosts.
pub(super) async fn refuse_untrusted_files(change: &Change, volume: &Volume) -> ApiResult<()> {
    if volume.preload.is_some() {
        return Err(ApiError::invalid("preload", "only the config file may name an image to preload"));
    }
    let path = volume.ceph_config.clone();
    change.call(move |appliance| files::require_trusted(appliance, path.as_deref())).await
}

/// Makes a file volume's path absolute, and says whether its file exists.
pub(super) async fn locate(change: &Change, volume: &mut Volume) -> ApiResult<bool> {
    let Some(path) = volume.path.clone().filter(|_| volume.backend == Backend::File) else {
        return Ok(false);
    };
    let place = change.call(move |appliance| DataPath::new(&appliance.config, &path)).await?;
    let exists = place.examine(&change.appliance).await?;
    if !exists && volume.size.is_none() {
        let cause = format!("{:?} does not exist; give a size to have it made", place.path);
        return Err(ApiError::invalid("size", cause));
    }
    volume.path = Some(place.path);
    Ok(exists)
}

fn add(appliance: &mut Appliance, volume: Volume, has_file: bool) -> ApiResult<Unfinished> {
    change::require_new(appliance, &volume)?;
    if appliance.holds(&volume.name) {
        let cause =
            "the content of an earlier volume of that name is still held; `rocewell reload --force` frees it";
        return Err(ApiError::refused(Code::Clash, cause).at("name"));
    }
    if appliance.state.unfinished.iter().any(|task| task.deletes_data_of(&volume.name)) {
        let cause = "a volume of that name is being deleted; try again when it is gone";
        return Err(ApiError::refused(Code::Busy, cause).at("name"));
    }
    if appliance.state.unfinished.iter().any(|task| task.deletes_file(volume.path.as_ref())) {
        let cause = "that file is being deleted; try again when it is gone";
        return Err(ApiError::invalid("path", cause).coded(Code::Busy));
    }
    identity::refuse_taken(&appliance.config, &volume, &appliance.state)
        .map_err(|cause| ApiError::refused(Code::Clash, cause).at("uuid"))?;
    if let Some(path) = volume.path.as_ref().filter(|_| has_file && volume.size.is_some()) {
        change::dry_run(appliance, volume.clone())?;
        let cause =
            format!("{path:?} exists already; choose another path, or leave the size out to serve its data");
        return Err(ApiError::refused(Code::Clash, cause).at("path"));
    }
    let exists = pool_volumes::is_held(appliance, &volume)? || has_file;
    if appliance.rollback_of(&volume.name).is_some() && !exists {
        let cause = "a volume of that name is still to be rolled back; declare it again";
        return Err(ApiError::refused(Code::Clash, cause).at("name"));
    }
    let mut next = appliance.state.clone();
    let forgotten = if exists { None } else { next.volumes.remove(&volume.name).as_deref().cloned() };
    let task = Unfinished::Creation { volume: volume.name.clone(), forgotten };
    next.unfinished.push(task.clone());
    change::put(appliance, volume, next).map(|()| task)
}
