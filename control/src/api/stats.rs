//! `/api/v1/stats`: the counters, read from shared memory without a word to the dataplane.

use std::collections::BTreeMap;

use axum::Json;
use axum::extract::State;
use rocewell_engine::Scope;
use serde::Serialize;

use crate::appliance::Dataplane;
use crate::process::Handle;

type Totals = BTreeMap<String, u64>;

#[derive(Default, Serialize)]
pub struct Stats {
    cores: BTreeMap<usize, Totals>,
    volumes: BTreeMap<String, Totals>,
    transports: BTreeMap<String, Totals>,
}

pub async fn get(State(appliance): State<Handle>) -> Json<Stats> {
    Json(appliance.call(|appliance| appliance.dataplane.as_ref().map(read).unwrap_or_default()).await)
}

fn read(dataplane: &Dataplane) -> Stats {
    let mut stats = Stats::default();
    for group in &dataplane.counters {
        let totals = match &group.scope {
            Scope::Core(cpu) => stats.cores.entry(*cpu).or_default(),
            Scope::Volume(name) => stats.volumes.entry(name.clone()).or_default(),
            Scope::Transport(name) => stats.transports.entry(name.clone()).or_default(),
        };
        for (name, value) in dataplane.board.read(group) {
            let total = totals.entry(name.to_owned()).or_default();
            *total = total.wrapping_add(value);
        }
    }
    stats
}
