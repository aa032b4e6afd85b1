//! `/api/v1/volumes/NAME/rollback`

use axum::http::StatusCode;
use rocewell_config::{Name, Volume};
use serde::Deserialize;
use utoipa::ToSchema;
use uuid::Uuid;

use super::change::{self, Change, conflict};
use super::extract::{Body, Path};
use super::kind::Kind;
use super::resources::{self, Shown};
use super::snapshots::{Snapshot, named_in};
use super::volumes::VolumeStatus;
use super::{ApiError, ApiResult, Code, unfinished};
use crate::model::Appliance;
use crate::model::pools::StoreId;
use crate::model::state::Unfinished;
use crate::pools::operations;

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Rollback {
    /// One of the volume's own.
    snapshot: Name,
}

/// Give a volume the data of one of its snapshots. It keeps its identity and its size. No host may be connected
#[utoipa::path(post, path = "/api/v1/volumes/{name}/rollback", params(("name" = Name, Path)), request_body = Rollback,
    responses((status = OK, body = VolumeStatus)))]
pub async fn roll_back_volume(
    change: Change,
    Path(name): Path<String>,
    Body(Rollback { snapshot }): Body<Rollback>,
) -> ApiResult<Shown<Volume>> {
    let (appliance, id) = (change.appliance.clone(), name.clone());
    let work = async move {
        let work = change.in_steps(Volume::subject(&id), roll_back(&change, id.clone(), snapshot.clone()));
        change.alone(&Snapshot::subject(snapshot.as_str()).claim(), work).await
    };
    let is_done = change::at_length(work).await?.unwrap_or(false);
    resources::answer(&appliance, name, change::status(is_done, StatusCode::OK)).await
}

/// Hosts are looked for again once the volume has been taken from them, as one may have been connecting.
async fn roll_back(change: &Change, name: String, snapshot: Name) -> ApiResult<bool> {
    let wanted = snapshot.clone();
    let (volume, store) = change.call(move |appliance| check(appliance, &name, &wanted)).await?;
    let id = Uuid::new_v4();
    let decide = async {
        operations::check_rollback(&change.appliance, &store, volume.clone(), snapshot.clone()).await?;
        set_withheld(change, volume.clone(), true).await;
        if !Change::begin(&change.appliance).await?.settle().await {
            return Err(ApiError::unavailable("the dataplane does not answer; try again"));
        }
        let (volume, snapshot) = (volume.clone(), snapshot.clone());
        change.call(move |appliance| save(appliance, volume, snapshot, id)).await
    };
    let decided = decide.await;
    // For whoever has been answered with 202 meanwhile.
    let (name, refusal) =
        (volume.clone(), decided.as_ref().err().filter(|_| change.is_overdue()).map(ToString::to_string));
    let note = move |appliance: &mut Appliance| match refusal {
        Some(cause) => appliance.pools.abandoned.insert(name, cause),
        None => appliance.pools.abandoned.remove(&name),
    };
    change.call(note).await;
    set_withheld(change, volume.clone(), false).await;
    if let Err(error) = decided {
        change.settle().await;
        return Err(error);
    }
    unfinished::roll_back(&Change::begin(&change.appliance).await?, volume, snapshot, id, true).await
}

async fn set_withheld(change: &Change, volume: Name, is_withheld: bool) {
    let set = move |appliance: &mut Appliance| {
        appliance.pools.withheld.retain(|other| *other != volume);
        appliance.pools.withheld.extend(is_withheld.then_some(volume));
        appliance.review_volumes();
    };
    change.call(set).await
}

fn check(appliance: &Appliance, name: &str, snapshot: &Name) -> ApiResult<(Name, StoreId)> {
    let volume: &Volume = change::find(appliance, name)?;
    let (store, found) = appliance.pools.snapshot(snapshot).map_err(|error| named_in("snapshot", error))?;
    // One that is held up may be given another snapshot.
    if !appliance.is_withheld(&volume.name) {
        appliance.source(&volume.name)?;
    }
    let saved = appliance.state.volumes.get(&volume.name);
    let is_own = saved.map(|saved| saved.uuid) == Some(found.record.volume_uuid)
        || appliance.pools.stored(volume).is_some_and(|stored| Some(stored.id) == found.record.volume_id);
    if !is_own || StoreId::of(volume).as_ref() != Some(store) {
        let cause = format!(
            "snapshot \"{snapshot}\" is of another volume, which was named \"{}\"; make a new volume from it instead",
            found.record.volume
        );
        return Err(ApiError::refused(Code::Clash, cause).at("snapshot"));
    }
    if volume.read_only {
        return Err(conflict("the volume is read-only"));
    }
    let size =
        appliance.open_size(volume).ok_or(ApiError::refused(Code::Offline, "the volume is not open"))?;
    if found.size > size || found.record.block_size != volume.block_size.0 {
        let cause =
            "the snapshot is larger than the volume, or has other blocks; make a new volume from it instead";
        return Err(ApiError::refused(Code::Clash, cause).at("snapshot"));
    }
    if let Some(export) = appliance.export_in_use(&volume.name) {
        let cause = format!(
            "a host is connected to export \"{export}\", which has the volume; disconnect it, or take the volume out"
        );
        return Err(ApiError::refused(Code::InUse, cause));
    }
    Ok((volume.name.clone(), store.clone()))
}

fn save(appliance: &mut Appliance, volume: Name, snapshot: Name, id: Uuid) -> ApiResult<()> {
    check(appliance, volume.as_str(), &snapshot)?;
    let mut next = appliance.state.clone();
    next.unfinished.retain(|task| *task.volume() != volume);
    next.unfinished.push(Unfinished::Rollback { volume, snapshot, id });
    appliance.save_pools(next).map_err(ApiError::internal)
}
