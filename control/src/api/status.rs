//! `/api/v1/status`: what exists, and why anything is not working.

use axum::Json;
use serde::Serialize;
use utoipa::ToSchema;

use super::audience::{Audience, Reader};
use super::buckets::{self, BucketStatus};
use super::events::{self, Disconnect};
use super::exports::{self, ExportStatus};
use super::gateway::{self, GatewayStatus};
use super::listeners::{self, ListenerStatus};
use super::pools::{self, PoolStatus};
use super::volumes::{self, VolumeStatus};
use crate::model::Appliance;
use crate::model::appliance::health::{Health, Problem};

#[derive(Serialize, ToSchema)]
pub struct Status {
    version: &'static str,
    health: Health,
    problems: Vec<Problem>,
    /// Whether `/healthz` gives 200.
    healthy: bool,
    /// The request lacked the admin token, so it is not told hosts' names, nor without any token those of access keys.
    names_withheld: bool,
    /// The token that the request had. A wrong one counts as none.
    token: Audience,
    processes: Processes,
    cores: Vec<CoreStatus>,
    gateway: GatewayStatus,
    listeners: Vec<ListenerStatus>,
    pools: Vec<PoolStatus>,
    volumes: Vec<VolumeStatus>,
    exports: Vec<ExportStatus>,
    buckets: Vec<BucketStatus>,
    connections: usize,
    recent_disconnects: Vec<Disconnect>,
    notices: Vec<String>,
    /// Why the latest reload failed, if it did.
    reload_error: Option<String>,
}

#[derive(Serialize, ToSchema)]
struct Processes {
    supervisor: u32,
    control: u32,
    dataplane: Option<u32>,
}

#[derive(Serialize, ToSchema)]
struct CoreStatus {
    cpu: usize,
    io_queues: usize,
}

/// What exists, and why anything is not working
#[utoipa::path(get, path = "/api/v1/status", tag = "appliance", responses((status = OK, body = Status)))]
pub async fn get_status(Reader { appliance, audience }: Reader) -> Json<Status> {
    Json(appliance.call(move |appliance| status(appliance, audience)).await)
}

fn status(appliance: &mut Appliance, audience: Audience) -> Status {
    let (health, mut problems) = appliance.health();
    problems
        .iter_mut()
        .for_each(|Problem { resource, cause, .. }| audience.withhold_in_problem(resource, cause));
    let Appliance { connections, cores, dataplane, .. } = &*appliance;
    Status {
        version: env!("CARGO_PKG_VERSION"),
        health,
        problems,
        healthy: health != Health::Down,
        names_withheld: audience != Audience::Operator,
        token: audience,
        processes: Processes {
            supervisor: std::os::unix::process::parent_id(),
            control: std::process::id(),
            dataplane: dataplane.as_ref().map(|dataplane| dataplane.pid),
        },
        cores: cores.iter().map(|&cpu| CoreStatus { cpu, io_queues: connections.io_queues(cpu) }).collect(),
        gateway: gateway::describe(appliance),
        listeners: listeners::all(appliance),
        pools: pools::all(appliance),
        volumes: volumes::all(appliance),
        exports: exports::all(appliance, audience),
        buckets: buckets::all(appliance, audience),
        reload_error: appliance.reload_error.as_deref().map(|error| audience.message(error)),
        connections: connections.count(),
        recent_disconnects: events::disconnects(appliance, audience),
        notices: dataplane.iter().flat_map(|dataplane| dataplane.view.notices.clone()).collect(),
    }
}
