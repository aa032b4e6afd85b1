//! The admin API: its server and its routes.

mod auth;
mod stats;
mod status;

use std::fmt::Display;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use axum::extract::rejection::PathRejection;
use axum::extract::{Path, State};
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router, middleware};
use hyper::server::conn::http1;
use hyper_util::rt::TokioIo;
use hyper_util::service::TowerToHyperService;
use rocewell_config::Config;
use serde_json::json;
use tokio::net::TcpListener;
use tokio::sync::Semaphore;

pub use auth::TOKEN_FILE;

use crate::appliance::AcceptError;
use crate::process::Handle;
use crate::{ControlError, tcp};

// These keep HTTP clients from using up the descriptors and memory that hosts' connections need.
const CLIENTS_MAX: usize = 128;
const REQUEST_TIME_MAX: Duration = Duration::from_secs(10);
const REQUEST_HEAD_BYTES_MAX: usize = 16 << 10;

pub fn spawn(socket: OwnedFd, config: &Config, appliance: &Handle) -> Result<(), ControlError> {
    let router = Router::new()
        .route("/healthz", get(health))
        .route("/api/v1/status", get(status::get))
        .route("/api/v1/stats", get(stats::get))
        .route("/api/v1/volumes/{name}/accept", post(accept_volume))
        .fallback(async || error(StatusCode::NOT_FOUND, "there is no such route"))
        .method_not_allowed_fallback(async || {
            error(StatusCode::METHOD_NOT_ALLOWED, "the route has no such method")
        })
        .layer(middleware::from_fn_with_state(Arc::new(auth::Gate::new(config)?), auth::check))
        .with_state(appliance.clone());
    tokio::spawn(serve(TcpListener::from_std(socket.into())?, router));
    Ok(())
}

async fn serve(socket: TcpListener, router: Router) {
    let places = Arc::new(Semaphore::new(CLIENTS_MAX));
    while let Ok(place) = places.clone().acquire_owned().await {
        let (stream, _) = tcp::accept(&socket).await;
        let connection = http1::Builder::new()
            .keep_alive(false)
            .half_close(true)
            .max_buf_size(REQUEST_HEAD_BYTES_MAX)
            .serve_connection(TokioIo::new(stream), TowerToHyperService::new(router.clone()));
        tokio::spawn(async move {
            let _ = tokio::time::timeout(REQUEST_TIME_MAX, connection).await;
            drop(place);
        });
    }
}

fn error(status: StatusCode, cause: impl Display) -> Response {
    (status, Json(json!({ "error": cause.to_string() }))).into_response()
}

async fn health(State(appliance): State<Handle>) -> Response {
    match appliance.call(|appliance| appliance.ailment()).await {
        None => "ok\n".into_response(),
        Some(ailment) => error(StatusCode::SERVICE_UNAVAILABLE, ailment),
    }
}

async fn accept_volume(
    State(appliance): State<Handle>,
    name: Result<Path<String>, PathRejection>,
) -> Response {
    let name = match name {
        Ok(Path(name)) => name,
        Err(rejection) => return error(rejection.status(), rejection.body_text()),
    };
    let accepted = appliance
        .call(move |appliance| appliance.accept(&name).map(|volume| status::volume(appliance, &volume)));
    match accepted.await {
        Ok(volume) => Json(volume).into_response(),
        Err(cause @ AcceptError::Unknown(_)) => error(StatusCode::NOT_FOUND, cause),
        Err(cause @ AcceptError::State(_)) => error(StatusCode::INTERNAL_SERVER_ERROR, cause),
        Err(cause) => error(StatusCode::CONFLICT, cause),
    }
}
