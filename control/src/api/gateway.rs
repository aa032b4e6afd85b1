//! `/api/v1/gateway`, and the other way to move RBD images between gateways.

use axum::Json;
use axum::http::StatusCode;
use rocewell_boundary::Request;
use rocewell_config::{Backend, Name, Volume};
use serde::Serialize;
use serde_json::json;
use utoipa::ToSchema;

use super::audience::Reader;
use super::change::{self, Answer, Change, conflict};
use super::extract::Path;
use super::kind::Kind;
use super::resources::{self, Shown};
use super::subject::Subject;
use super::volumes::VolumeStatus;
use super::{ApiError, ApiResult, Code};
use crate::model::Appliance;

#[derive(Serialize, ToSchema)]
pub struct GatewayStatus {
    id: Option<u32>,
    drained: bool,
    /// The `rbd` volumes whose images it owns.
    owned: Vec<Name>,
}

pub fn describe(appliance: &Appliance) -> GatewayStatus {
    let names = appliance.config.volumes.iter().map(|volume| &volume.name);
    GatewayStatus {
        id: appliance.config.gateway.id,
        drained: appliance.state.is_drained,
        owned: names.filter(|name| is_owned(appliance, name.as_str())).cloned().collect(),
    }
}

fn is_owned(appliance: &Appliance, volume: &str) -> bool {
    appliance.ownership(volume).is_some_and(|ownership| ownership.is_owner)
}

/// A read-only volume has no lock, so nothing shows who else serves it.
fn has_moved(appliance: &Appliance, name: &str) -> bool {
    let is_read_only = change::find::<Volume>(appliance, name).is_ok_and(|volume| volume.read_only);
    appliance.ownership(name).is_none_or(|it| !it.is_owner && (is_read_only || it.holder.is_some()))
}

/// Show which RBD images this gateway owns
#[utoipa::path(get, path = "/api/v1/gateway", responses((status = OK, body = GatewayStatus)))]
pub async fn get_gateway(reader: Reader) -> Json<GatewayStatus> {
    Json(reader.call(|appliance, _| describe(appliance)).await)
}

/// Give up every RBD image until resumed, even across a restart. 202 says that some have no other owner yet
#[utoipa::path(post, path = "/api/v1/gateway/drain", responses((status = OK, body = GatewayStatus)))]
pub async fn drain(change: Change) -> Answer<GatewayStatus> {
    let owned = change.decide(subject(), |appliance| set_drained(appliance, true)).await?.owned;
    let is_over = move |appliance: &mut Appliance| {
        describe(appliance).owned.is_empty() && owned.iter().all(|name| has_moved(appliance, name.as_str()))
    };
    let is_settled = change.settle().await && change.until(is_over).await;
    Ok((change::status(is_settled, StatusCode::OK), Json(change.call(|it| describe(it)).await)))
}

/// End a drain. The gateway stands by, and takes the images that nobody owns
#[utoipa::path(post, path = "/api/v1/gateway/resume", responses((status = OK, body = GatewayStatus)))]
pub async fn resume(change: Change) -> Answer<GatewayStatus> {
    change.decide(subject(), |appliance| set_drained(appliance, false)).await?;
    Ok((change::status(change.settle().await, StatusCode::OK), Json(change.call(|it| describe(it)).await)))
}

fn subject() -> Subject {
    Subject::new("gateway", "", |it, _| Some(change::fields_of(&json!({ "drained": it.state.is_drained }))))
}

fn set_drained(appliance: &mut Appliance, is_drained: bool) -> ApiResult<GatewayStatus> {
    let mut next = appliance.state.clone();
    next.is_drained = is_drained;
    appliance.reconfigure(appliance.file.clone(), next).map_err(ApiError::internal)?;
    log::info!("the admin API {} the gateway", if is_drained { "drained" } else { "resumed" });
    Ok(describe(appliance))
}

/// Let another gateway have an rbd volume's image. If none takes it, this one does again
#[utoipa::path(post, path = "/api/v1/volumes/{name}/hand-over", params(("name" = Name, Path)),
    responses((status = OK, body = VolumeStatus)))]
pub async fn hand_over(change: Change, Path(name): Path<String>) -> ApiResult<Shown<Volume>> {
    let [checked, volume, left, taken] = [(); 4].map(|()| name.clone());
    let check = move |appliance: &mut Appliance| match change::find::<Volume>(appliance, &checked)? {
        Volume { backend: Backend::Rbd, read_only: false, .. } if is_owned(appliance, &checked) => Ok(()),
        Volume { backend: Backend::Rbd, read_only: false, .. } => {
            Err(conflict("this gateway does not own the image"))
        }
        _ => Err(ApiError::refused(Code::Unsupported, "only an rbd volume that can be written has an owner")),
    };
    change.decide(Volume::subject(&name), check).await?;
    change.ask(Request::HandOver { volume }).await.transpose().map_err(conflict)?;
    let is_decided = change.until(move |appliance| !is_owned(appliance, &left)).await
        && change.until(move |appliance| is_owned(appliance, &taken) || has_moved(appliance, &taken)).await;
    let asked = name.clone();
    if is_decided && change.call(move |appliance| is_owned(appliance, &asked)).await {
        return Err(conflict("no other gateway took the image, so this one has it again"));
    }
    resources::answer(&change.appliance, name, change::status(is_decided, StatusCode::OK)).await
}
