//! `/api/v1/status`: what exists, and why anything is not working.

use std::net::SocketAddr;
use std::path::PathBuf;

use axum::Json;
use axum::extract::State;
use rocewell_boundary::{ListenerState, VolumeState};
use rocewell_config::{Backend, Export, Hosts, Name, Namespace, Nguid, Nqn, Protocol, Serial, Volume};
use serde::Serialize;
use uuid::Uuid;

use crate::appliance::{Appliance, ListenerEntry};
use crate::connections::Disconnect;
use crate::process::Handle;

#[derive(Serialize)]
pub struct Status {
    version: &'static str,
    healthy: bool,
    processes: Processes,
    cores: Vec<CoreStatus>,
    listeners: Vec<ListenerStatus>,
    volumes: Vec<VolumeStatus>,
    exports: Vec<ExportStatus>,
    connections: usize,
    recent_disconnects: Vec<Disconnect>,
    notices: Vec<String>,
}

#[derive(Serialize)]
struct Processes {
    supervisor: u32,
    control: u32,
    dataplane: Option<u32>,
}

#[derive(Serialize)]
struct CoreStatus {
    cpu: usize,
    io_queues: usize,
}

#[derive(Serialize)]
struct ListenerStatus {
    name: Name,
    protocol: Protocol,
    address: SocketAddr,
    cores: Vec<usize>,
    state: &'static str,
    provider: Option<String>,
    reason: Option<String>,
}

#[derive(Serialize)]
pub struct VolumeStatus {
    name: Name,
    backend: Backend,
    path: Option<PathBuf>,
    size: Option<u64>,
    block_size: u64,
    read_only: bool,
    state: &'static str,
    reason: Option<String>,
    uuid: Option<Uuid>,
    nguid: Option<Nguid>,
}

#[derive(Serialize)]
struct ExportStatus {
    name: Name,
    nqn: Nqn,
    serial: Serial,
    volumes: Vec<Namespace>,
    listeners: Vec<Name>,
    hosts: Hosts,
}

pub async fn get(State(appliance): State<Handle>) -> Json<Status> {
    Json(appliance.call(|appliance| status(appliance)).await)
}

fn status(appliance: &Appliance) -> Status {
    let Appliance { config, connections, dataplane, .. } = appliance;
    Status {
        version: env!("CARGO_PKG_VERSION"),
        healthy: appliance.ailment().is_none(),
        processes: Processes {
            supervisor: std::os::unix::process::parent_id(),
            control: std::process::id(),
            dataplane: dataplane.as_ref().map(|dataplane| dataplane.pid),
        },
        cores: appliance
            .cores
            .iter()
            .map(|&cpu| CoreStatus { cpu, io_queues: connections.io_queues(cpu) })
            .collect(),
        listeners: appliance.listeners.iter().map(listener).collect(),
        volumes: config.volumes.iter().map(|each| volume(appliance, each)).collect(),
        exports: config.exports.iter().map(|each| export(appliance, each)).collect(),
        connections: connections.count(),
        recent_disconnects: connections.disconnects(),
        notices: dataplane.iter().flat_map(|dataplane| dataplane.notices.clone()).collect(),
    }
}

fn listener(entry: &ListenerEntry) -> ListenerStatus {
    let (state, provider, reason) = match entry.state.clone() {
        ListenerState::Opening => ("opening", None, None),
        ListenerState::Pending { reason } => ("pending", None, Some(reason)),
        ListenerState::Listening { provider, reason } => ("listening", Some(provider), Some(reason)),
    };
    let (protocol, address) = (entry.config.protocol, entry.config.address.0);
    ListenerStatus {
        name: entry.name.clone(),
        protocol,
        address,
        cores: entry.cores.clone(),
        state,
        provider,
        reason,
    }
}

pub fn volume(appliance: &Appliance, volume: &Volume) -> VolumeStatus {
    let saved = appliance.state.volumes.get(&volume.name);
    let reason = appliance.offline.get(&volume.name).cloned();
    VolumeStatus {
        name: volume.name.clone(),
        backend: volume.backend,
        path: volume.path.clone(),
        size: match appliance.volume_state(volume) {
            VolumeState::Open { size, .. } => Some(*size),
            _ => None,
        },
        block_size: volume.block_size.0,
        read_only: volume.read_only,
        state: match reason {
            Some(_) => "offline",
            None if appliance.is_serving(volume) => "online",
            None => "opening",
        },
        reason,
        uuid: saved.map(|saved| saved.uuid),
        nguid: saved.map(|saved| saved.nguid),
    }
}

fn export(appliance: &Appliance, export: &Export) -> ExportStatus {
    let saved = &appliance.state.exports[&export.name];
    let namespace =
        |each: &Namespace| Namespace { name: each.name.clone(), nsid: Some(saved.nsids[&each.name]) };
    let listeners = appliance.listeners.iter().filter(|entry| export.is_on(&entry.config));
    ExportStatus {
        name: export.name.clone(),
        nqn: export.nqn(),
        serial: saved.serial.clone(),
        volumes: export.volumes.iter().map(namespace).collect(),
        listeners: listeners.map(|entry| entry.name.clone()).collect(),
        hosts: export.hosts.clone(),
    }
}
