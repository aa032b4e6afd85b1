//! The steps of a creation, a deletion or a rollback that follow its first save. After a crash the next control takes them.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use rocewell_boundary::{Diagnosis, VolumeState};
use rocewell_config::{Backend, Name, Volume};
use rocewell_pools::PoolError;
use rocewell_volume::Shortfall;
use uuid::Uuid;

use super::change::Change;
use super::files::DataPath;
use super::{ApiError, ApiResult};
use crate::handle::Handle;
use crate::model::pools::diagnose;
use crate::model::state::{SavedVolume, State, Unfinished};
use crate::model::{Appliance, Resource};
use crate::pools::operations;

/// A file that was in use a moment ago may not have been let go yet.
pub const FAILURE_GRACE: Duration = Duration::from_millis(500);
const RESUME_POLL: Duration = Duration::from_millis(250);
const RETRY: Duration = Duration::from_secs(2);

/// Takes up what a crash has left, and what waits for a pool or a disk to return.
pub async fn resume(appliance: Handle) {
    let claim =
        |appliance: &mut Appliance| {
            let tasks = appliance.state.unfinished.clone().into_iter();
            Vec::from_iter(tasks.filter(|task| {
                is_due(appliance, task) && appliance.changing.insert(task.volume().to_string())
            }))
        };
    loop {
        let tasks = appliance.call(claim).await;
        let pause = if tasks.is_empty() { RESUME_POLL } else { RETRY };
        for task in tasks {
            let appliance = appliance.clone();
            tokio::spawn(async move {
                let volume = task.volume().clone();
                if let Ok(change) = Change::begin(&appliance).await
                    && let Err(error) = finish(&change, task).await
                {
                    log::warn!("an interrupted change to volume {volume} has failed: {error}");
                }
                appliance.call(move |appliance| appliance.changing.remove(volume.as_str())).await;
            });
        }
        tokio::time::sleep(pause).await;
    }
}

fn is_due(appliance: &Appliance, task: &Unfinished) -> bool {
    let volume = Volume::find(&appliance.config, task.volume().as_str());
    let pool = match task {
        Unfinished::Deletion { pool, .. } => pool.as_ref(),
        Unfinished::Rollback { .. } if volume.is_none() => return false,
        _ => volume.and_then(|volume| volume.placed_in.as_ref()),
    };
    let entry = pool.and_then(|pool| appliance.pools.entry(pool));
    appliance.has_report() && entry.is_none_or(|entry| entry.usage().is_some())
}

/// Returns whether the outcome is in effect yet.
pub async fn finish(change: &Change, task: Unfinished) -> ApiResult<bool> {
    match task.clone() {
        Unfinished::Creation { volume, forgotten } => create(change, task, volume, forgotten).await,
        Unfinished::Deletion { volume, file, pool, id } => {
            let is_settled = await_closing(change, volume.clone()).await;
            let deleted = match (file, pool) {
                (Some((path, fingerprint)), _) => delete_file(change, path, fingerprint).await,
                (None, Some(pool)) => {
                    let known = pool.clone();
                    let is_declared = change.call(move |it| it.pools.entry(&known).is_some()).await;
                    match operations::delete_volume(&change.appliance, pool, volume, id).await {
                        Err(
                            error @ (PoolError::Offline(_) | PoolError::Ceph(_) | PoolError::File { .. }),
                        ) if is_declared => {
                            log::warn!(
                                "the data of volume {} is still to be deleted: {error}",
                                task.volume()
                            );
                            return Ok(false);
                        }
                        outcome => outcome.map_err(ApiError::from),
                    }
                }
                (None, None) => Ok(()),
            };
            let done = match task {
                Unfinished::Deletion { pool: Some(_), .. } => {
                    "the volume is no longer served here, and its data stays"
                }
                _ => "the volume is deleted",
            };
            let forget = move |appliance: &mut Appliance| {
                appliance.review_volume(task.volume());
                save(appliance, without(appliance, &task))
            };
            change.call(forget).await.and(deleted).map(|()| is_settled).map_err(|error| error.despite(done))
        }
        Unfinished::Rollback { volume, snapshot, id } => roll_back(change, volume, snapshot, id, false).await,
    }
}

async fn delete_file(change: &Change, path: PathBuf, fingerprint: String) -> ApiResult<()> {
    let place = change.call(move |appliance| DataPath::new(&appliance.config, &path)).await?;
    match place.with_place(move |place| place.delete(&fingerprint)).await? {
        Err(error) if !error.is_absent() => Err(ApiError::internal(error)),
        _ => Ok(()),
    }
}

async fn declared(change: &Change, name: &Name) -> Option<Volume> {
    let name = name.clone();
    change.call(move |appliance| Volume::find(&appliance.config, name.as_str()).cloned()).await
}

async fn create(
    change: &Change,
    task: Unfinished,
    name: Name,
    forgotten: Option<SavedVolume>,
) -> ApiResult<bool> {
    let placed = declared(change, &name).await.filter(|volume| volume.placed_in.is_some());
    let change = match placed {
        None => change,
        Some(volume) => {
            if await_ledger(change, &volume).await.is_err() {
                return Ok(false);
            }
            if let Err(error) = operations::provide(&change.appliance, volume).await {
                let field = if matches!(error, PoolError::NoSpace { .. }) { "size" } else { "" };
                let undo = move |appliance: &mut Appliance| undo(appliance, &task, name, forgotten, None);
                return change.call(undo).await.and(Err(ApiError::from(error).at(field)));
            }
            // A clone can have taken all the time that the request had.
            &Change::begin(&change.appliance).await?
        }
    };
    let is_decided = await_opening(change, &name).await;
    let outcome = change.call(move |appliance| conclude(appliance, &task, name, forgotten)).await?;
    if let Some((_, Some(deletion))) = &outcome {
        _ = Box::pin(finish(change, deletion.clone())).await;
    }
    let is_settled = change.settle().await;
    outcome.map_or(Ok(is_decided && is_settled), |(error, _)| Err(error))
}

/// One attempt. Returns whether the volume is served again.
pub async fn roll_back(
    change: &Change,
    name: Name,
    snapshot: Name,
    id: Uuid,
    is_first: bool,
) -> ApiResult<bool> {
    let Some(volume) = declared(change, &name).await else { return Ok(false) };
    let task = Unfinished::Rollback { volume: name.clone(), snapshot: snapshot.clone(), id };
    let opened = volume.clone();
    // Nothing but the volume's own data may be overwritten.
    let is_open = move |appliance: &mut Appliance| match appliance.volume_state(&opened) {
        VolumeState::Open { fingerprint, .. } => {
            appliance.state.volumes.get(&opened.name).is_some_and(|saved| saved.fingerprint == *fingerprint)
        }
        _ => false,
    };
    let outcome = match change.settle().await && change.until(is_open).await {
        true => operations::roll_back(&change.appliance, &volume, snapshot.clone(), id, is_first).await,
        false => Err(PoolError::Offline("its file or image cannot be opened, or is another".into())),
    };
    let conclude = move |appliance: &mut Appliance| {
        appliance.review_volumes();
        match outcome {
            Ok(()) | Err(PoolError::NotBegun(_)) => {
                let refusal = outcome.as_ref().err().map(|cause| (volume.name.clone(), cause.to_string()));
                appliance.pools.abandoned.extend(refusal);
                appliance.pools.failures.remove(&volume.name);
                save(appliance, without(appliance, &task))?;
                Ok(outcome.map(|()| true)?)
            }
            Err(error) => {
                appliance.pools.failures.insert(volume.name, (diagnose(&error), Instant::now()));
                Ok::<_, ApiError>(false)
            }
        }
    };
    if !change.call(conclude).await? {
        return Ok(false);
    }
    log::info!("volume {name} has been rolled back to snapshot {snapshot}");
    let change = Change::begin(&change.appliance).await?;
    Ok(await_opening(&change, &name).await && change.settle().await)
}

/// Just after a start, what other pools and files are owed is not yet known.
pub async fn await_ledger(change: &Change, volume: &Volume) -> ApiResult<()> {
    let is_known = volume.path.is_none() || change.until(|appliance| appliance.is_ledger_whole()).await;
    is_known
        .then_some(())
        .ok_or_else(|| ApiError::unavailable("a pool or a file volume is still opening; try again"))
}

/// Waits until the volume is online, or is known not to be.
pub async fn await_opening(change: &Change, name: &Name) -> bool {
    let holds = |test: fn(&Appliance, &Volume) -> bool| {
        let name = name.clone();
        move |appliance: &mut Appliance| {
            Volume::find(&appliance.config, name.as_str()).is_none_or(|volume| test(appliance, volume))
        }
    };
    let is_decided = change.settle().await && change.until(holds(Appliance::is_decided)).await;
    change.until_at_most(FAILURE_GRACE, holds(Appliance::is_serving)).await;
    is_decided
}

/// A dataplane that starts meanwhile is waited for too, as only this change lets it release the volume.
async fn await_closing(change: &Change, name: Name) -> bool {
    let is_closed = move |appliance: &mut Appliance| {
        appliance.has_report() && !appliance.is_draining(name.as_str()) && !appliance.holds(&name)
    };
    change.settle().await & change.until(is_closed).await
}

/// Undoes a creation whose volume cannot be opened. Returns why, and what is left to do.
fn conclude(
    appliance: &mut Appliance,
    task: &Unfinished,
    name: Name,
    forgotten: Option<SavedVolume>,
) -> ApiResult<Option<(ApiError, Option<Unfinished>)>> {
    let found = Volume::find(&appliance.config, name.as_str())
        .map(|it| (it.clone(), appliance.volume_state(it).clone()));
    let Some((volume, VolumeState::Failed { diagnosis: Diagnosis { cause, cure }, .. })) = found else {
        return save(appliance, without(appliance, task)).map(|()| None);
    };
    let error = match volume.backend {
        _ if volume.placed_in.is_some() => {
            ApiError::unavailable(format!("the volume cannot be opened: {cause}"))
        }
        Backend::File if cure != Shortfall::CURE => ApiError::invalid("path", cause),
        Backend::Rbd => ApiError::invalid("image", cause),
        _ => ApiError::invalid("size", format!("{cause}; {cure}")).or_no_space(),
    };
    // Only data that this request has made, and that no host can have seen, goes with it.
    let is_new = volume.size.is_some() && !appliance.is_established(&volume);
    let id = appliance.pools.stored(&volume).map(|stored| stored.id);
    let deletion = volume.placed_in.filter(|_| is_new).map(|pool| Unfinished::Deletion {
        volume: name.clone(),
        file: None,
        pool: Some(pool),
        id,
    });
    undo(appliance, task, name, forgotten, deletion.clone())?;
    Ok(Some((error, deletion)))
}

fn undo(
    appliance: &mut Appliance,
    task: &Unfinished,
    name: Name,
    forgotten: Option<SavedVolume>,
    deletion: Option<Unfinished>,
) -> ApiResult<()> {
    let mut next = without(appliance, task);
    next.volumes.extend(forgotten.map(|saved| (name.clone(), saved.into())));
    next.unfinished.extend(deletion);
    Ok(appliance.remove::<Volume>(name.as_str(), next)?)
}

fn without(appliance: &Appliance, task: &Unfinished) -> State {
    let mut next = appliance.state.clone();
    next.unfinished.retain(|other| other != task);
    next
}

fn save(appliance: &mut Appliance, next: State) -> ApiResult<()> {
    appliance.save_pools(next).map_err(ApiError::internal)
}
