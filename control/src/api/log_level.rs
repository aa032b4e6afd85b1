//! `/api/v1/log-level`. The supervisor passes a change on, and gives it to the processes that it restarts.

use axum::Json;
use log::LevelFilter;
use rocewell_boundary::ToSupervisor;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::change::{self, Unbegun};
use super::extract::Body;
use super::subject::Subject;
use super::{ApiError, ApiResult};

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct LogLevel {
    #[schema(pattern = "^(off|error|warn|info|debug|trace)$")]
    level: String,
}

/// The least severe level that is logged
#[utoipa::path(get, path = "/api/v1/log-level", tag = "monitoring", responses((status = OK, body = LogLevel)))]
pub async fn get_log_level() -> Json<LogLevel> {
    Json(present())
}

fn present() -> LogLevel {
    LogLevel { level: log::max_level().as_str().to_lowercase() }
}

/// Change the level of all three processes, until the appliance stops
#[utoipa::path(
    put, path = "/api/v1/log-level", tag = "monitoring",
    request_body = LogLevel, responses((status = OK, body = LogLevel)),
)]
pub async fn set_log_level(
    Unbegun(change): Unbegun,
    Body(LogLevel { level }): Body<LogLevel>,
) -> ApiResult<Json<LogLevel>> {
    let filter: LevelFilter = level
        .parse()
        .map_err(|_| ApiError::invalid("level", "it must be off, error, warn, info, debug or trace"))?;
    let level = level.to_lowercase();
    let subject = Subject::new("log_level", "", |_, _| Some(change::fields_of(&present())));
    let changed = change.decide(subject, move |appliance| {
        // The change is logged if either the old level or the new one shows it.
        log::set_max_level(filter.max(log::max_level()));
        log::info!(to = level; "log level changed");
        log::set_max_level(filter);
        appliance.to_supervisor.push((ToSupervisor::LogLevel(filter), Vec::new()));
        Ok(LogLevel { level })
    });
    changed.await.map(Json)
}
