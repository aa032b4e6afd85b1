//! `DELETE /api/v1/volumes/NAME`

use std::path::PathBuf;

use axum::http::StatusCode;
use rocewell_config::{Name, Volume};
use rocewell_pools::PoolError;
use serde::Deserialize;
use utoipa::IntoParams;

use crate::api::change::{self, Change, conflict};
use crate::api::extract::{Path, Query};
use crate::api::files::DataPath;
use crate::api::kind::Kind;
use crate::api::{ApiError, ApiResult, Code, unfinished};
use crate::model::Appliance;
use crate::model::state::Unfinished;
use crate::pools::operations;

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(deny_unknown_fields)]
pub struct Deletion {
    /// Delete its file too. For a pool's volume, `false` is refused.
    delete_file: Option<bool>,
    /// Of a pool's volume: only stop serving it, and leave its data in the pool.
    #[serde(default)]
    keep_data: bool,
}

/// Delete a volume that is in no export. A pool's volume loses its data. Any other's file stays, unless asked
#[utoipa::path(delete, path = "/api/v1/volumes/{name}", params(("name" = Name, Path), Deletion),
    responses((status = NO_CONTENT)))]
pub async fn delete_volume(
    change: Change,
    Path(name): Path<String>,
    Query(asked): Query<Deletion>,
) -> ApiResult<StatusCode> {
    if asked.delete_file == Some(true) && asked.keep_data {
        return Err(ApiError::invalid("keep_data", "that contradicts delete_file"));
    }
    let work =
        async move { change.in_steps(Volume::subject(&name), delete(&change, name.clone(), asked)).await };
    Ok(change::status(change::at_length(work).await?.unwrap_or(false), StatusCode::NO_CONTENT))
}

async fn delete(change: &Change, name: String, asked: Deletion) -> ApiResult<bool> {
    let deletes_file = asked.delete_file == Some(true);
    let file = if deletes_file { file_to_delete(change, name.clone()).await? } else { None };
    let id = name.clone();
    if let Volume { name, placed_in: Some(pool), .. } = change.call(move |it| deletable(it, &id)).await?
        && !asked.keep_data
    {
        if asked.delete_file == Some(false) {
            let cause = "deleting a pool's volume deletes its data; leave this out, or use `keep_data`";
            return Err(ApiError::invalid("delete_file", cause));
        }
        operations::check_deletion(&change.appliance, pool, name).await.map_err(|error| match error {
            PoolError::Offline(_) => ApiError::refused(
                Code::Offline,
                format!("{error}; or use `keep_data`, to only stop serving the volume"),
            ),
            error => error.into(),
        })?;
    }
    let remove = move |appliance: &mut Appliance| {
        let (mut next, found) = (appliance.state.clone(), deletable(appliance, &name)?);
        if asked.keep_data && !found.backend.is_persistent() {
            return Err(ApiError::invalid(
                "keep_data",
                format!("a {} volume's data cannot be kept", found.backend),
            ));
        }
        let (volume, pool) = (found.name, found.placed_in.filter(|_| !asked.keep_data));
        let deletes_data = deletes_file || pool.is_some();
        if !deletes_data && appliance.deleted_file(&name).is_some() {
            let cause = "its deleted file could then not be rescued; add --delete-file to let that go";
            return Err(conflict(cause).at("delete_file"));
        } else if !deletes_data && appliance.is_withheld(&volume) {
            return Err(ApiError::refused(
                Code::Busy,
                "its data is half rolled back; let that finish, or delete the data too",
            ));
        }
        // Its snapshots know it by its identity.
        if !asked.keep_data {
            next.volumes.remove(&volume);
        }
        next.unfinished
            .retain(|task| *task.volume() != volume || matches!(task, Unfinished::Deletion { .. }));
        let id = pool.as_ref().and_then(|pool| appliance.pools.held(pool, &volume)).map(|held| held.id);
        let task = Unfinished::Deletion { volume, file, pool, id };
        next.unfinished.push(task.clone());
        appliance.remove::<Volume>(&name, next)?;
        Ok(task)
    };
    unfinished::finish(change, change.call(remove).await?).await
}

fn deletable(appliance: &Appliance, name: &str) -> ApiResult<Volume> {
    let volume: Volume = change::own(appliance, name)?;
    let mut exports = appliance.config.exports.iter();
    match exports.find(|export| export.volumes.iter().any(|each| each.name == volume.name)) {
        Some(export) => {
            let cause = format!("the volume is in export \"{}\"; take it out of that first", export.name);
            Err(ApiError::refused(Code::InUse, cause))
        }
        None => Ok(volume),
    }
}

/// The volume's file and its fingerprint, if it has one. Any other file in its place is refused.
async fn file_to_delete(change: &Change, name: String) -> ApiResult<Option<(PathBuf, String)>> {
    let id = name.clone();
    let is_deleted = change.call(move |appliance| appliance.deleted_file(&id).is_some()).await;
    let look = move |appliance: &mut Appliance| {
        let volume = deletable(appliance, &name)?;
        let place = volume.stated().path.map(|path| DataPath::new(&appliance.config, &path)).transpose()?;
        let fingerprint = appliance.state.volumes.get(&volume.name).map(|saved| saved.fingerprint.clone());
        Ok::<_, ApiError>(place.map(|place| (place, fingerprint.unwrap_or_default())))
    };
    let Some((place, fingerprint)) = change.call(look).await? else { return Ok(None) };
    let expected = fingerprint.clone();
    match place.with_place(move |place| place.verify(&expected)).await? {
        Ok(()) => Ok(Some((place.path, fingerprint))),
        Err(error) if error.is_absent() => Ok(None),
        // Its own file is the deleted one, which goes with it.
        Err(_) if is_deleted => Ok(None),
        Err(error) => Err(ApiError::refused(Code::Clash, error).at("delete_file")),
    }
}
