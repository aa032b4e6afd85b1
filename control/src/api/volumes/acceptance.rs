//! `/api/v1/volumes/NAME/accept`

use rocewell_boundary::{Request, VolumeState};
use rocewell_config::{Backend, Name, Volume};
use serde::Deserialize;
use utoipa::IntoParams;

use super::VolumeStatus;
use crate::api::audience::Audience;
use crate::api::change::{self, Change, Unbegun, conflict};
use crate::api::extract::{Path, Query};
use crate::api::kind::Kind;
use crate::api::resources::Shown;
use crate::api::unfinished::FAILURE_GRACE;
use crate::api::{ApiError, ApiResult, Code};
use crate::model::appliance::AcceptError;
use crate::model::{Appliance, Resource};

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(deny_unknown_fields)]
pub struct Acceptance {
    /// Its file or device is a true copy of the last one, so hosts may go on as they were.
    #[serde(default)]
    keep_identity: bool,
}

/// Serve an offline volume as it is now, under a new identity unless its `uuid`, `nguid` or RBD image fixes one
#[utoipa::path(post, path = "/api/v1/volumes/{name}/accept", params(("name" = Name, Path), Acceptance),
    responses((status = OK, body = VolumeStatus)))]
pub async fn accept_volume(
    Unbegun(change): Unbegun,
    Path(name): Path<String>,
    Query(asked): Query<Acceptance>,
) -> ApiResult<Shown<Volume>> {
    // An unknown name is refused even while there is no dataplane.
    let id = name.clone();
    if change.call(move |appliance| Volume::find(&appliance.config, &id).is_none()).await {
        return Err(ApiError::not_found(AcceptError::Unknown(name)));
    }
    let change = change.begun().await?;
    change.in_steps(Volume::subject(&name), accept(&change, name.clone(), asked.keep_identity)).await
}

async fn accept(change: &Change, name: String, keeps_identity: bool) -> ApiResult<Shown<Volume>> {
    let id = name.clone();
    let offline_file = move |appliance: &mut Appliance| {
        let volume: &Volume = change::find(appliance, &id)?;
        let is_offline_file = volume.backend == Backend::File && appliance.offline.contains_key(&volume.name);
        Ok::<_, ApiError>(is_offline_file.then(|| volume.clone()))
    };
    // The operator means the file that is there now, which may not be the one that is open.
    if let Some(volume) = change.call(offline_file).await? {
        let (reopened, opened) = (name.clone(), volume.clone());
        let is_fresh = change.ask(Request::Reopen { volume: reopened }).await.is_some()
            && change.until(move |appliance| *appliance.volume_state(&volume) != VolumeState::Opening).await;
        if !is_fresh {
            return Err(ApiError::unavailable("its store is still opening; ask again"));
        }
        change.until_at_most(FAILURE_GRACE, move |appliance| appliance.open_size(&opened).is_some()).await;
    }
    let accept = move |appliance: &mut Appliance| {
        appliance.accept(&name, keeps_identity).map_err(|cause| match cause {
            AcceptError::Unknown(_) => ApiError::not_found(cause),
            AcceptError::State(_) => ApiError::internal(cause),
            AcceptError::NotOpen(_) => ApiError::refused(Code::Offline, cause),
            AcceptError::Identity(_) => ApiError::refused(Code::Clash, cause),
            AcceptError::NotOffline => conflict(cause),
        })?;
        Shown::of(appliance, &name, Audience::Operator)
    };
    change.call(accept).await
}
