//! The admin API: its server and its routes.

mod auth;
mod error;
pub mod extract;
mod log_level;
mod openapi;
mod page;
mod server;
mod stats;
mod status;

use std::os::fd::OwnedFd;
use std::sync::Arc;

use axum::extract::{DefaultBodyLimit, State};
use axum::http::StatusCode;
use axum::routing::{get, post};
use axum::{Json, middleware};
use rocewell_config::Config;
use tokio::net::TcpListener;
use utoipa::OpenApi;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

pub use auth::TOKEN_FILE;
pub use error::ApiError;

use self::extract::Path;
use crate::ControlError;
use crate::appliance::AcceptError;
use crate::process::Handle;

/// Each handler's `#[utoipa::path]` gives both its route and its entry in the OpenAPI document.
fn routes() -> OpenApiRouter<Handle> {
    OpenApiRouter::with_openapi(openapi::Outline::openapi())
        .routes(routes!(health))
        .merge(stats::routes())
        .merge(log_level::routes())
        .merge(management())
}

fn management() -> OpenApiRouter<Handle> {
    OpenApiRouter::new()
        .route("/api/v1/status", get(status::get))
        .route("/api/v1/volumes/{name}/accept", post(accept_volume))
}

pub fn spawn(socket: OwnedFd, config: &Config, appliance: &Handle) -> Result<(), ControlError> {
    let (router, described) = routes().split_for_parts();
    let document = Arc::new(openapi::document(&described));
    let router = router
        .route("/openapi.json", get(async move || Json(serde_json::Value::clone(&document))))
        .fallback(async || ApiError::new(StatusCode::NOT_FOUND, "there is no such route"))
        .method_not_allowed_fallback(async || {
            ApiError::new(StatusCode::METHOD_NOT_ALLOWED, "the route has no such method")
        })
        .layer(DefaultBodyLimit::max(server::BODY_BYTES_MAX))
        .layer(middleware::from_fn_with_state(Arc::new(auth::Gate::new(config)?), auth::check))
        .with_state(appliance.clone());
    let router = page::routes().merge(router);
    tokio::spawn(server::serve(TcpListener::from_std(socket.into())?, router));
    Ok(())
}

/// Whether the state is restored and I/O can be served
#[utoipa::path(get, path = "/healthz", tag = "appliance", responses((status = OK, body = str)))]
async fn health(State(appliance): State<Handle>) -> Result<&'static str, ApiError> {
    match appliance.call(|appliance| appliance.ailment()).await {
        None => Ok("ok\n"),
        Some(ailment) => Err(ApiError::new(StatusCode::SERVICE_UNAVAILABLE, ailment)),
    }
}

async fn accept_volume(
    State(appliance): State<Handle>,
    Path(name): Path<String>,
) -> Result<Json<status::VolumeStatus>, ApiError> {
    let accepted = appliance
        .call(move |appliance| appliance.accept(&name).map(|volume| status::volume(appliance, &volume)));
    accepted.await.map(Json).map_err(|cause| match cause {
        AcceptError::Unknown(_) => ApiError::new(StatusCode::NOT_FOUND, cause),
        AcceptError::State(_) => ApiError::new(StatusCode::INTERNAL_SERVER_ERROR, cause),
        _ => ApiError::new(StatusCode::CONFLICT, cause),
    })
}
