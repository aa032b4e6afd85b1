//! `/api/v1/connections` and `/api/v1/disconnects`

use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;
use rocewell_boundary::{ConnectionId, ConnectionView};
use serde::Serialize;
use utoipa::ToSchema;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::ApiError;
use super::change::{self, Change};
use super::extract::Path;
use crate::appliance::Appliance;
use crate::connections::Disconnect;
use crate::process::Handle;

pub fn routes() -> OpenApiRouter<Handle> {
    OpenApiRouter::new()
        .routes(routes!(list_connections))
        .routes(routes!(get_connection, drop_connection))
        .routes(routes!(list_disconnects))
}

/// One NVMe queue.
#[derive(Serialize, ToSchema)]
struct Connection {
    /// Counted from 1 again when the dataplane restarts.
    id: u64,
    listener: String,
    peer: String,
    core: usize,
    /// Zero for an admin queue. This and the next two are null until the host has said.
    queue: Option<u16>,
    host: Option<String>,
    subsystem: Option<String>,
}

impl From<&ConnectionView> for Connection {
    fn from(view: &ConnectionView) -> Self {
        let ConnectionView { id, listener, peer, core, queue, host, subsystem, .. } = view.clone();
        Self { id: id.0, listener, peer: peer.to_string(), core, queue, host, subsystem }
    }
}

fn find(appliance: &Appliance, id: u64) -> Result<Connection, ApiError> {
    let found = appliance.connections.views().find(|view| view.id.0 == id).map(Connection::from);
    found.ok_or_else(|| ApiError::new(StatusCode::NOT_FOUND, format!("there is no connection {id}")))
}

/// Returns whether they had all closed in time.
pub async fn close(change: &Change, ids: Vec<ConnectionId>) -> bool {
    let doomed = ids.clone();
    change.appliance.call(|appliance| doomed.into_iter().for_each(|id| appliance.close_connection(id))).await;
    change.until(move |appliance| appliance.connections.views().all(|view| !ids.contains(&view.id))).await
}

/// List the connections
#[utoipa::path(get, path = "/api/v1/connections", responses((status = OK, body = [Connection])))]
async fn list_connections(State(appliance): State<Handle>) -> Json<Vec<Connection>> {
    let mut all: Vec<_> =
        appliance.call(|appliance| appliance.connections.views().map(Connection::from).collect()).await;
    all.sort_by_key(|connection| connection.id);
    Json(all)
}

/// Show a connection
#[utoipa::path(get, path = "/api/v1/connections/{id}", params(("id" = u64, Path)), responses((status = OK, body = Connection)))]
async fn get_connection(
    State(appliance): State<Handle>,
    Path(id): Path<u64>,
) -> Result<Json<Connection>, ApiError> {
    appliance.call(move |appliance| find(appliance, id)).await.map(Json)
}

/// Drop a connection. An admin queue takes its I/O queues with it. The host may connect again
#[utoipa::path(delete, path = "/api/v1/connections/{id}", params(("id" = u64, Path)), responses((status = NO_CONTENT)))]
async fn drop_connection(change: Change, Path(id): Path<u64>) -> Result<StatusCode, ApiError> {
    change.appliance.call(move |appliance| find(appliance, id)).await?;
    Ok(change::status(close(&change, vec![ConnectionId(id)]).await, StatusCode::NO_CONTENT))
}

/// List the latest disconnects and their reasons, newest first
#[utoipa::path(get, path = "/api/v1/disconnects", responses((status = OK, body = [Disconnect])))]
async fn list_disconnects(State(appliance): State<Handle>) -> Json<Vec<Disconnect>> {
    Json(appliance.call(|appliance| appliance.connections.disconnects()).await)
}
