//! The statistics, read from shared memory without a word to the dataplane.

mod commands;
mod export;
mod metrics;
mod objects;
mod snapshot;

use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};

pub use self::export::TelemetryExport;
use self::snapshot::Stats;
use super::audience::Reader;

/// Counters and latency histograms of cores, volumes, hosts, connections, transports, buckets and access keys
#[utoipa::path(get, path = "/api/v1/stats", tag = "monitoring", responses((status = OK, body = Stats)))]
pub async fn get_stats(Reader { appliance, audience }: Reader) -> Response {
    let json = appliance.call(move |appliance| serde_json::to_vec(&Stats::read(appliance, audience))).await;
    ([(CONTENT_TYPE, "application/json")], json.expect("every key is a name or a number")).into_response()
}

/// The statistics in Prometheus's text format
#[utoipa::path(get, path = "/metrics", tag = "monitoring", responses((status = OK, body = str)))]
pub async fn get_metrics(Reader { appliance, audience }: Reader) -> Response {
    let text = appliance.call(move |appliance| metrics::render(appliance, audience)).await;
    ([(CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], text).into_response()
}
