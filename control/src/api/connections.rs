//! `/api/v1/connections`

use axum::Json;
use axum::http::StatusCode;
use rocewell_boundary::{ConnectionId, ConnectionState, ConnectionView, Protocol};
use serde::Serialize;
use serde_json::json;
use utoipa::ToSchema;

use super::audience::{Audience, Reader};
use super::change::{self, Change};
use super::extract::Path;
use super::subject::Subject;
use super::{ApiError, ApiResult};
use crate::model::Appliance;

/// One NVMe queue, one core of a direct session, or one queue pair for objects or messages. For `s3` and `arrow`,
/// its `host` is an access key.
#[derive(Serialize, ToSchema)]
pub struct Connection {
    /// Counted from 1 again when the dataplane restarts.
    id: u64,
    /// Its listener's; or `rpc` or `arrow`, on a direct one.
    #[schema(value_type = String)]
    protocol: Protocol,
    listener: String,
    /// The cores of a direct session all have the same.
    peer: String,
    core: usize,
    /// Zero for an admin queue; a direct session's cores count from 1. This and the next two are null until
    /// the host has said.
    queue: Option<u16>,
    /// Withheld without the token.
    host: Option<String>,
    subsystem: Option<String>,
    /// The cipher suite, if it is NVMe/TCP with TLS.
    tls: Option<String>,
    /// `reserved`, `live`, `lingering` or `poisoned`.
    #[schema(value_type = String)]
    state: ConnectionState,
    queue_pairs: Vec<QueuePair>,
    /// Why its teardown has failed, if it has.
    teardown_error: Option<String>,
    teardown_attempts: u32,
}

#[derive(Serialize, ToSchema)]
struct QueuePair {
    number: u32,
    /// The first sequence number that it expected.
    psn: u32,
}

impl Connection {
    fn new(view: &ConnectionView, audience: Audience) -> Self {
        let ConnectionView {
            id, protocol, listener, peer, core, queue, host, subsystem, tls, status, ..
        } = view.clone();
        let queue_pairs = status.queue_pairs.iter().map(|it| QueuePair { number: it.number, psn: it.psn });
        Self {
            id: id.0,
            protocol,
            listener,
            peer: peer.to_string(),
            core,
            queue,
            host: host.map(|host| audience.name_of(protocol.into(), &host).to_owned()),
            subsystem,
            tls,
            state: status.state,
            queue_pairs: queue_pairs.collect(),
            teardown_attempts: status.poison.as_ref().map_or(0, |poison| poison.attempts),
            teardown_error: status.poison.map(|poison| poison.cause),
        }
    }
}

/// How much of the connection registry is in use.
#[derive(Serialize, ToSchema)]
pub struct Registry {
    capacity: usize,
    reserved: usize,
    live: usize,
    lingering: usize,
    poisoned: usize,
    /// Those that have no connection yet, or no longer, included.
    direct_sessions: usize,
    retired_ring: RetiredRing,
}

/// Keeps a queue pair's number and first sequence number from reuse. These figures may be a second old.
#[derive(Serialize, ToSchema)]
struct RetiredRing {
    capacity: usize,
    /// Places promised to the connections that exist.
    reserved: usize,
    retired: usize,
    seconds: u64,
}

impl From<&Appliance> for Registry {
    fn from(appliance: &Appliance) -> Self {
        let view = appliance.dataplane.as_ref().map(|dataplane| dataplane.view.registry).unwrap_or_default();
        let count = |state| appliance.connections.views().filter(|each| each.status.state == state).count();
        Self {
            capacity: view.capacity,
            reserved: count(ConnectionState::Reserved),
            live: count(ConnectionState::Live),
            lingering: count(ConnectionState::Lingering),
            poisoned: count(ConnectionState::Poisoned),
            direct_sessions: appliance.sessions.count(),
            retired_ring: RetiredRing {
                capacity: view.retired_capacity,
                reserved: view.retired_reserved,
                retired: view.retired,
                seconds: view.quarantine_seconds,
            },
        }
    }
}

fn all(appliance: &Appliance, audience: Audience) -> Vec<Connection> {
    appliance.connections.views().map(|view| Connection::new(view, audience)).collect()
}

fn find(appliance: &Appliance, id: u64, audience: Audience) -> ApiResult<Connection> {
    let view = appliance.connections.views().find(|view| view.id.0 == id);
    let view = view.ok_or_else(|| ApiError::not_found(format!("there is no connection {id}")))?;
    Ok(Connection::new(view, audience))
}

/// Returns whether they had all closed in time.
pub async fn close(change: &Change, ids: Vec<ConnectionId>) -> bool {
    let to_delete = ids.clone();
    change.call(|appliance| to_delete.into_iter().for_each(|id| appliance.close_connection(id))).await;
    change.until(move |appliance| appliance.connections.open().all(|view| !ids.contains(&view.id))).await
}

/// List the connections
#[utoipa::path(get, path = "/api/v1/connections", responses((status = OK, body = [Connection])))]
pub async fn list_connections(reader: Reader) -> Json<Vec<Connection>> {
    Json(reader.call(all).await)
}

/// Show how much of the connection registry is in use
#[utoipa::path(get, path = "/api/v1/connections/registry", responses((status = OK, body = Registry)))]
pub async fn get_registry(reader: Reader) -> Json<Registry> {
    Json(reader.call(|appliance, _| Registry::from(appliance)).await)
}

/// Show a connection
#[utoipa::path(get, path = "/api/v1/connections/{id}", params(("id" = u64, Path)), responses((status = OK, body = Connection)))]
pub async fn get_connection(reader: Reader, Path(id): Path<u64>) -> ApiResult<Json<Connection>> {
    reader.call(move |appliance, audience| find(appliance, id, audience)).await.map(Json)
}

/// Drop a connection. An admin queue takes its I/O queues with it, and a direct one its session. The host may connect again
#[utoipa::path(delete, path = "/api/v1/connections/{id}", params(("id" = u64, Path)), responses((status = NO_CONTENT)))]
pub async fn drop_connection(change: Change, Path(id): Path<u64>) -> ApiResult<StatusCode> {
    let subject = Subject::new("connection", &id.to_string(), |appliance, id| {
        let view = appliance.connections.open().find(|view| view.id.0.to_string() == id)?;
        Some(change::fields_of(&json!({ "peer": view.peer, "host": view.host, "subsystem": view.subsystem })))
    });
    change.decide(subject, move |appliance| find(appliance, id, Audience::Operator)).await?;
    let is_closed = close(&change, vec![ConnectionId(id)]).await;
    change.observe().await;
    Ok(change::status(is_closed, StatusCode::NO_CONTENT))
}
