//! The commands that show and change a running appliance.

mod admin;
mod audit;
mod bundle;
mod call;
pub mod config_file;
mod connections;
mod consent;
mod failure;
mod labels;
mod objects;
mod pools;
mod progress;
mod reload;
mod reservations;
mod resources;
mod snapshots;
mod stats;
mod status;
mod table;
mod volumes;

use std::io::{self, Write};

use clap::{Args, Subcommand};
use serde_json::{Value, json};

use self::admin::Api;
use self::call::Call;
pub use self::consent::Consent;
use self::failure::{Code, Failure};
use self::objects::{AccessKeyAction, BucketAction};
use self::pools::PoolAction;
use self::reservations::ReservationAction;
use self::resources::{ExportAction, HostAction, ListenerAction};
use self::snapshots::SnapshotAction;
pub use self::table::amount;
use self::table::{GATEWAY, cell};
use self::volumes::VolumeAction;
use crate::CommandError;

#[derive(Subcommand)]
pub enum Command {
    /// Show what a running appliance serves, and why anything is not working
    Status {
        /// Exit with status 1 unless the health is ok, for monitors
        #[arg(long)]
        check: bool,
        #[command(flatten)]
        api: Api,
    },
    /// Show operations, bytes, errors and latencies, as totals or live
    Stats(stats::Stats),
    /// List or drop the hosts' connections, or show why recent ones were refused or ended
    Connections(connections::Connections),
    /// Show recent refusals, restarts, changes and problems
    Events(connections::Events),
    /// Manage the pools that volumes are made in, and show their space
    Pool(Scoped<PoolAction>),
    /// List, create, clone, grow, limit, roll back and delete volumes
    Volume(Scoped<VolumeAction>),
    /// List, take and delete snapshots of volumes
    Snapshot(Scoped<SnapshotAction>),
    /// Show or clear the reservation by which a cluster's hosts share a volume
    Reservation(Scoped<ReservationAction>),
    /// Manage exports: which hosts see which volumes
    Export(Scoped<ExportAction>),
    /// List, declare and remove hosts, and set their keys
    Host(Scoped<HostAction>),
    /// Manage the addresses that hosts connect to
    Listener(Scoped<ListenerAction>),
    /// Show which RBD images this gateway owns, drain it, or end a drain
    Gateway(Scoped<GatewayAction>),
    /// List, create and delete S3 buckets
    Bucket(Scoped<BucketAction>),
    /// Manage the keys that S3 clients sign with, and their rights
    AccessKey(Scoped<AccessKeyAction>),
    /// Show who has changed what, and which tokens were refused
    Audit(audit::Audit),
    /// Show the config that the appliance runs
    Config(Scoped<ConfigAction>),
    /// Read the config file again, as SIGHUP does, and say what changed or what is wrong with it
    Reload {
        /// Go ahead even if that destroys a RAM volume, or gives an NSID to another volume
        #[arg(long)]
        force: bool,
        #[command(flatten)]
        api: Api,
    },
    /// Write one file for a bug report, with the status, config, checks, counters and events, and no secret
    SupportBundle(bundle::Bundle),
    /// Show or change how much the appliance logs
    LogLevel {
        /// off, error, warn, info, debug or trace
        level: Option<String>,
        #[command(flatten)]
        api: Api,
    },
}

#[derive(Args)]
pub struct Scoped<A: Subcommand> {
    #[command(subcommand)]
    action: A,
    #[command(flatten)]
    api: Api,
}

#[derive(Subcommand)]
pub enum GatewayAction {
    /// Show which RBD images this gateway owns
    Show,
    /// Give every image up to the other gateways, until resumed
    Drain,
    /// End a drain, and stand by
    Resume,
}

#[derive(Subcommand)]
pub enum ConfigAction {
    /// Print all that runs, from the config file and from commands, as a file that `serve` accepts
    Show,
}

impl Command {
    pub fn run(self) -> Result<(), CommandError> {
        // The status that `status --check` has printed is its one JSON document.
        Ok(self.execute().inspect_err(|failure| {
            if !failure.is(Code::Unhealthy) {
                print_if_json(failure);
            }
        })?)
    }

    fn execute(self) -> Result<(), Failure> {
        match self {
            Self::Status { check, api } => status::run(&api, check),
            Self::Audit(audit) => audit.run(),
            Self::Stats(stats) => stats.run(),
            Self::LogLevel { level, api } => {
                let answer = match level {
                    Some(level) => api.send("PUT", "log-level", Some(json!({ "level": level })))?,
                    None => api.send("GET", "log-level", None)?,
                };
                Ok(print(&if api.json { format!("{answer:#}\n") } else { cell(&answer["level"]) + "\n" })?)
            }
            Self::Connections(connections) => connections.run(),
            Self::Events(events) => events.run(),
            Self::SupportBundle(bundle) => bundle.run(),
            Self::Pool(Scoped { action, api }) => action.call().run(&api),
            Self::Volume(Scoped { action, api }) => action.call(&api)?.run(&api),
            Self::Snapshot(Scoped { action, api }) => action.call(&api)?.run(&api),
            Self::Reservation(Scoped { action, api }) => action.run(&api),
            Self::Export(Scoped { action, api }) => action.run(&api),
            Self::Host(Scoped { action, api }) => action.call().run(&api),
            Self::Listener(Scoped { action, api }) => action.call().run(&api),
            Self::Gateway(Scoped { action, api }) => match action {
                GatewayAction::Show => Call::new("GET", "gateway", GATEWAY),
                GatewayAction::Drain => Call::new("POST", "gateway/drain", GATEWAY),
                GatewayAction::Resume => Call::new("POST", "gateway/resume", GATEWAY),
            }
            .run(&api),
            Self::Bucket(Scoped { action, api }) => action.call().run(&api),
            Self::AccessKey(Scoped { action, api }) => action.call().run(&api),
            Self::Config(Scoped { action: ConfigAction::Show, api }) => show_config(&api),
            Self::Reload { force, api } => reload::run(&api, force),
        }
    }
}

fn show_config(api: &Api) -> Result<(), Failure> {
    let answer = api.send("GET", "config", None)?;
    let text = answer.as_str().unwrap_or_default();
    let tables: Value = toml::from_str(text).map_err(|error| Failure::new(Code::Failed, error))?;
    Ok(if api.json { print(&format!("{tables:#}\n")) } else { print(text) }?)
}

/// It exits if clap's own message would quote a key.
pub fn report_bad_usage(error: &clap::Error) {
    let original = error.to_string();
    let text = match original.contains("PRIVATE KEY-----") {
        true => format!("error: {}\n", crate::secret_file::PASTED),
        false => rocewell_config::without_keys(&original),
    };
    let cause = text.trim_start_matches("error: ").split("\n\n").next().unwrap_or_default();
    print_if_json(&Failure::new(Code::Invalid, cause));
    if text != original {
        eprint!("{text}");
        std::process::exit(error.exit_code());
    }
}

/// It goes by the raw arguments, as they may be what is wrong. The standard error gets the same in words.
fn print_if_json(failure: &Failure) {
    let arguments = Vec::from_iter(std::env::args_os().skip(1));
    let is_ours = arguments.first().and_then(|name| name.to_str()).is_some_and(Command::has_subcommand);
    if is_ours && arguments.iter().any(|argument| argument == "--json") {
        let _ = print(&failure.json());
    }
}

/// A reader that has seen enough, such as `head`, is no failure.
pub fn print(text: &str) -> io::Result<()> {
    match io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        written => written,
    }
}
