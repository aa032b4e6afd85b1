//! `/api/v1/listeners`

use axum::Json;
use axum::http::StatusCode;
use rocewell_boundary::ListenerState;
use rocewell_config::{Listener, Name, Protocol};
use serde::Serialize;
use utoipa::ToSchema;

use super::audience::Reader;
use super::change::{self, Change, conflict};
use super::extract::{Body, Fields, Path};
use super::{ApiError, ApiResult};
use crate::model::appliance::{Appliance, ListenerEntry};
use crate::model::{Owner, Resource};

type Answer = change::Answer<ListenerStatus>;

/// It also has the other fields of a `Listener`, as they were set.
#[derive(Serialize, ToSchema)]
pub struct ListenerStatus {
    name: Name,
    owner: Owner,
    protocol: Protocol,
    address: String,
    /// Those in use.
    cores: Vec<usize>,
    /// `opening`, `pending` or `listening`.
    state: &'static str,
    /// The one in use.
    provider: Option<String>,
    /// Why it is pending, or why it has this provider.
    reason: Option<String>,
    #[serde(flatten)]
    #[schema(value_type = std::collections::BTreeMap<String, Value>)]
    settings: Fields,
}

pub fn all(appliance: &Appliance) -> Vec<ListenerStatus> {
    appliance.listeners.iter().map(|entry| describe(appliance, entry)).collect()
}

fn describe(appliance: &Appliance, entry: &ListenerEntry) -> ListenerStatus {
    let (state, provider, reason) = match entry.state.clone() {
        ListenerState::Opening => ("opening", None, None),
        ListenerState::Pending { reason } => ("pending", None, Some(reason)),
        ListenerState::Listening { provider, reason, .. } => ("listening", Some(provider), Some(reason)),
    };
    let mut settings = change::fields_of(&entry.config);
    settings
        .retain(|field, _| !["name", "protocol", "address", "cores", "provider"].contains(&field.as_str()));
    ListenerStatus {
        name: entry.name.clone(),
        owner: entry.config.owner(&appliance.file),
        protocol: entry.config.protocol,
        address: entry.config.address.to_string(),
        cores: match entry.config.protocol {
            Protocol::S3 if entry.config.rdma_ip().is_none() => Vec::new(),
            _ => entry.cores.clone(),
        },
        state,
        provider,
        reason,
        settings,
    }
}

fn find(appliance: &Appliance, name: &str) -> ApiResult<ListenerStatus> {
    let listener: &Listener = change::find(appliance, name)?;
    let entry = appliance.listeners.iter().find(|entry| entry.config == *listener);
    Ok(describe(appliance, entry.expect("each listener has an entry")))
}

/// Saves the listener that `make` gives, and answers once it is listening or pending.
async fn put(
    change: Change,
    done: StatusCode,
    make: impl FnOnce(&Appliance) -> ApiResult<Listener> + Send + 'static,
) -> Answer {
    let save = |appliance: &mut Appliance| {
        let listener = make(appliance)?.named();
        let name = listener.id();
        change::put(appliance, listener, appliance.state.clone()).map(|()| name)
    };
    let name = change.call(save).await?;
    let opening = name.clone();
    let has_opened =
        move |it: &mut Appliance| !find(it, &opening).is_ok_and(|found| found.state == "opening");
    let is_settled = change.settle().await && change.until(has_opened).await;
    let listener = change.call(move |appliance| find(appliance, &name)).await?;
    Ok((change::status(is_settled, done), Json(listener)))
}

/// List the listeners
#[utoipa::path(get, path = "/api/v1/listeners", responses((status = OK, body = [ListenerStatus])))]
pub async fn list_listeners(reader: Reader) -> Json<Vec<ListenerStatus>> {
    Json(reader.call(|appliance, _| all(appliance)).await)
}

/// Show a listener
#[utoipa::path(get, path = "/api/v1/listeners/{name}", params(("name" = Name, Path)),
    responses((status = OK, body = ListenerStatus)))]
pub async fn get_listener(reader: Reader, Path(name): Path<String>) -> ApiResult<Json<ListenerStatus>> {
    reader.call(move |appliance, _| find(appliance, &name)).await.map(Json)
}

/// Create a listener. It is pending until the machine has its address
#[utoipa::path(post, path = "/api/v1/listeners", request_body = Listener,
    responses((status = CREATED, body = ListenerStatus)))]
pub async fn create_listener(change: Change, Body(listener): Body<Listener>) -> Answer {
    put(change, StatusCode::CREATED, |it| change::require_new(it, &listener).map(|()| listener)).await
}

/// Change a listener
#[utoipa::path(patch, path = "/api/v1/listeners/{name}", params(("name" = Name, Path)), request_body = Listener,
    responses((status = OK, body = ListenerStatus)))]
pub async fn change_listener(change: Change, Path(name): Path<String>, Body(patch): Body<Fields>) -> Answer {
    put(change, StatusCode::OK, move |it| change::patched(&change::own(it, &name)?, patch)).await
}

/// Delete a listener that no export names. Its connections are cut before the reply
#[utoipa::path(delete, path = "/api/v1/listeners/{name}", params(("name" = Name, Path)), responses((status = NO_CONTENT)))]
pub async fn delete_listener(change: Change, Path(name): Path<String>) -> ApiResult<StatusCode> {
    let remove = move |appliance: &mut Appliance| {
        let listener: Listener = change::own(appliance, &name)?;
        let mut exports = appliance.config.exports.iter();
        if let Some(export) = exports.find(|export| export.listeners.is_some() && export.is_on(&listener)) {
            let cause = format!("export \"{}\" names the listener; take it out of that first", export.name);
            return Err(conflict(cause));
        }
        appliance.remove::<Listener>(&name, appliance.state.clone()).map_err(ApiError::from)
    };
    change.call(remove).await?;
    Ok(change::status(change.settle().await, StatusCode::NO_CONTENT))
}
