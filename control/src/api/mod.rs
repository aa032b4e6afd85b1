//! The admin API: its server and its routes.

mod access_keys;
mod audience;
mod audit;
mod auth;
mod buckets;
mod change;
mod chosen;
mod config;
mod connect;
mod connections;
mod console;
mod error;
mod events;
mod exports;
mod extract;
mod files;
mod gateway;
mod hosts;
mod kind;
mod listeners;
mod log_level;
mod openapi;
mod plan;
mod pool_volumes;
mod pools;
pub mod proof;
mod reload;
mod reservations;
mod resources;
mod rollback;
mod selection;
mod server;
mod snapshots;
mod spans;
mod stats;
mod status;
mod subject;
mod unfinished;
mod volumes;
mod wording;

use std::sync::Arc;

use axum::extract::{DefaultBodyLimit, State};
use axum::http::StatusCode;
use axum::routing::get;
use axum::{Extension, Json, Router, middleware};
use rocewell_config::{AccessKey, Bucket, Config, Export, Host, Listener, Pool, Volume};
use serde_json::{Value, json};
use tokio::net::TcpListener;
use utoipa::OpenApi;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

pub use audit::start_access_log;
pub use auth::{MONITOR_TOKEN_FILE, TOKEN_FILE, check_tokens, names_loopback};
pub use error::{ApiError, ApiResult, Code};
pub use reload::Reloader;
pub use stats::TelemetryExport;
pub use unfinished::resume;

use crate::handle::Handle;
use crate::https::Https;
use crate::model::state::StateError;

/// Each handler's `#[utoipa::path]` gives both its route and its entry in the OpenAPI document.
fn routes() -> OpenApiRouter<Handle> {
    OpenApiRouter::with_openapi(openapi::Outline::openapi())
        .routes(routes!(health))
        .routes(routes!(stats::get_stats))
        .routes(routes!(stats::get_metrics))
        .routes(routes!(log_level::get_log_level, log_level::set_log_level))
        .merge(management())
}

fn management() -> OpenApiRouter<Handle> {
    OpenApiRouter::new()
        .routes(routes!(status::get_status))
        .routes(routes!(reload::reload))
        .routes(routes!(config::get_config))
        .routes(routes!(audit::reading::get_audit))
        .routes(routes!(access_keys::delete_access_key))
        .routes(routes!(access_keys::add_right, access_keys::remove_right))
        .routes(routes!(buckets::deletion::delete_bucket))
        .routes(routes!(buckets::accept_bucket))
        .routes(routes!(connections::list_connections))
        .routes(routes!(connections::get_registry))
        .routes(routes!(connections::get_connection, connections::drop_connection))
        .routes(routes!(events::list_disconnects))
        .routes(routes!(events::list_events))
        .routes(routes!(connect::list_connect_commands))
        .routes(routes!(exports::delete_export))
        .routes(routes!(exports::add_export_volume, exports::remove_export_volume))
        .routes(routes!(exports::add_export_host, exports::remove_export_host))
        .routes(routes!(gateway::get_gateway))
        .routes(routes!(gateway::drain))
        .routes(routes!(gateway::resume))
        .routes(routes!(gateway::hand_over))
        .routes(routes!(hosts::delete_host))
        .routes(routes!(listeners::delete_listener))
        .routes(routes!(pools::delete_pool))
        .routes(routes!(pools::accept_pool))
        .routes(routes!(snapshots::delete_snapshot))
        .routes(routes!(reservations::get_reservation, reservations::clear_reservation))
        .routes(routes!(rollback::roll_back_volume))
        .routes(routes!(volumes::deletion::delete_volume))
        .routes(routes!(volumes::acceptance::accept_volume))
}

/// Adds the routes that all kinds have, and their entries in the document.
type AddKind = fn(Router<Handle>, &mut Value) -> Router<Handle>;

const KINDS: [AddKind; 8] = [
    add_kind::<AccessKey>,
    add_kind::<Bucket>,
    add_kind::<Export>,
    add_kind::<Host>,
    add_kind::<Listener>,
    add_kind::<Pool>,
    add_kind::<snapshots::Snapshot>,
    add_kind::<Volume>,
];

fn add_kind<K: kind::Kind>(router: Router<Handle>, document: &mut Value) -> Router<Handle> {
    openapi::describe_kind::<K>(document);
    resources::routes::<K>(router)
}

pub fn spawn(
    socket: TcpListener,
    config: &Config,
    https: &Https,
    appliance: &Handle,
) -> Result<Reloader, StateError> {
    let authenticator = Arc::new(auth::AdminAuthenticator::new(config)?);
    let audit = audit::Audit::start(&config.state_dir, authenticator.clone(), appliance.events.clone());
    tokio::spawn(buckets::by_s3::serve(appliance.clone(), audit.clone()));
    let reloader = Reloader {
        appliance: appliance.clone(),
        authenticator: authenticator.clone(),
        audit: audit.clone(),
        lock: Arc::default(),
    };
    let (router, described) = routes().split_for_parts();
    let mut document = json!(described);
    let router = KINDS.iter().fold(router, |router, add| add(router, &mut document));
    let document = Arc::new(openapi::finish(document));
    let router = router
        .route("/openapi.json", get(async move || Json(Value::clone(&document))))
        .fallback(async || ApiError::not_found("there is no such route"))
        .method_not_allowed_fallback(async || {
            ApiError::new(StatusCode::METHOD_NOT_ALLOWED, "the route has no such method")
        })
        .layer(middleware::from_fn(spans::follow))
        .layer(DefaultBodyLimit::max(server::BODY_BYTES_MAX))
        .layer(Extension(reloader.clone()))
        .layer(Extension(audit.clone()))
        .layer(middleware::from_fn_with_state(audit.clone(), audit::follow))
        .layer(middleware::from_fn_with_state((authenticator.clone(), audit.clone()), auth::check))
        .with_state(appliance.clone());
    let turn_s3_away = middleware::from_fn_with_state((authenticator, audit), auth::turn_s3_away);
    let router = console::routes().route_layer(turn_s3_away).merge(router);
    let https = config.admin.tls_cert_file.as_ref().map(|_| https.clone());
    tokio::spawn(server::serve(socket, router, https, appliance.events.clone()));
    Ok(reloader)
}

/// Whether the state is restored and I/O can be served
#[utoipa::path(get, path = "/healthz", tag = "appliance", responses((status = OK, body = str)))]
async fn health(State(appliance): State<Handle>) -> ApiResult<&'static str> {
    match appliance.call(|appliance| appliance.outage()).await {
        None => Ok("ok\n"),
        Some(outage) => Err(ApiError::unavailable(outage.cause)),
    }
}
