//! `rocewell connections` and `rocewell events`

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;

use clap::{Args, Subcommand};
use serde_json::{Value, json};

use super::admin::Api;
use super::call::Call;
use super::failure::Failure;
use super::print;
use super::table::{Columns, cell};

const HOSTS: Columns = &["id", "listener", "peer", "queues", "cores", "state", "tls", "host", "subsystem"];
const QUEUES: Columns = &["id", "listener", "peer", "core", "queue", "state", "tls", "host", "subsystem"];
const DISCONNECTS: Columns = &[
    "time",
    "listener",
    "peer",
    "queue",
    "host",
    "subsystem",
    "access_key",
    "bucket",
    "count",
    "code",
    "reason",
];
const EVENTS: Columns = &[
    "time",
    "kind",
    "resource",
    "peer",
    "host",
    "subsystem",
    "access_key",
    "bucket",
    "count",
    "code",
    "cause",
];

#[derive(Args)]
pub struct Connections {
    #[command(subcommand)]
    action: Option<Action>,
    /// List each queue, and not each host
    #[arg(long, global = true)]
    queues: bool,
    #[command(flatten)]
    api: Api,
}

#[derive(Subcommand)]
enum Action {
    /// List the connected hosts (the default)
    List,
    /// List the latest refusals and disconnects, with their causes and cures
    Recent,
    /// Cut a connection. Its host may connect again
    Drop { id: u64 },
}

impl Connections {
    pub fn run(self) -> Result<(), Failure> {
        match self.action {
            None | Some(Action::List) if self.queues => {
                Call::new("GET", "connections", QUEUES).run(&self.api)
            }
            None | Some(Action::List) => {
                Call::new("GET", "connections", HOSTS).shown_as(by_host).run(&self.api)
            }
            Some(Action::Recent) => show_with_cures(Call::new("GET", "disconnects", DISCONNECTS), &self.api),
            Some(Action::Drop { id }) => Call::new("DELETE", format!("connections/{id}"), &[]).run(&self.api),
        }
    }
}

#[derive(Args)]
pub struct Events {
    /// Only one kind of them
    #[arg(long, value_parser = ["refusal", "restart", "change", "problem"])]
    kind: Option<String>,
    #[command(flatten)]
    api: Api,
}

impl Events {
    pub fn run(self) -> Result<(), Failure> {
        show_with_cures(Call::new("GET", "events", EVENTS).query("kind", self.kind), &self.api)
    }
}

/// Each cure comes once, below the table, which it would make too wide.
fn show_with_cures(call: Call, api: &Api) -> Result<(), Failure> {
    let rows = call.show(api)?;
    let cured = rows.as_array().into_iter().flatten().filter(|row| row["cure"].is_string() && !api.json);
    let subject = |row: &Value| cell(if row["code"].is_null() { &row["resource"] } else { &row["code"] });
    let cures = BTreeSet::from_iter(cured.map(|row| format!("{}: {}\n", subject(row), cell(&row["cure"]))));
    Ok(if cures.is_empty() { Ok(()) } else { print(&format!("\ncures\n{}", String::from_iter(cures))) }?)
}

/// A row for each host's path to an export. Its ids are those that take the other queues with them when dropped.
fn by_host(queues: Vec<Value>) -> Vec<Value> {
    let mut paths = BTreeMap::<_, Vec<Value>>::new();
    for mut queue in queues {
        let peer = queue["peer"].as_str().and_then(|peer| peer.parse::<SocketAddr>().ok());
        queue["peer"] = json!(peer.map(|peer| peer.ip()));
        let path = ["host", "subsystem", "listener", "peer", "protocol"].map(|field| cell(&queue[field]));
        paths.entry(path).or_default().push(queue);
    }
    let row = |queues: Vec<Value>| {
        let first = queues.iter().map(|queue| queue["queue"].as_u64()).min().flatten();
        let leaders = queues.iter().filter(|queue| queue["queue"].as_u64() == first);
        let mut row = queues[0].clone();
        row["id"] = leaders.map(|queue| queue["id"].clone()).collect();
        row["queues"] = queues.len().into();
        row["cores"] = json!(BTreeSet::from_iter(queues.iter().map(|queue| queue["core"].as_u64())));
        row["state"] = json!(BTreeSet::from_iter(queues.iter().map(|queue| queue["state"].as_str())));
        row
    };
    paths.into_values().map(row).collect()
}
