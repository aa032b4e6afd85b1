//! From the command line of `snapshot` to a request.

use clap::Subcommand;
use rocewell_config::Name;
use serde_json::json;

use super::admin::{Api, Request};
use super::call::Call;
use super::consent::{self, Consent};
use super::failure::Failure;
use super::labels::{LabelEdit, LabelFilter, NewLabels};
use super::progress::Goal;
use super::table::{SNAPSHOTS, field};

#[derive(Subcommand)]
pub enum SnapshotAction {
    /// List the snapshots
    List {
        /// Only those of this volume
        #[arg(long)]
        volume: Option<Name>,
        /// Only those in this pool
        #[arg(long)]
        pool: Option<Name>,
        #[command(flatten)]
        filter: LabelFilter,
    },
    /// Show one snapshot
    Show { name: Name },
    /// Take a crash-consistent snapshot of a volume, which may be in use
    Create {
        /// No two snapshots may share a name, even if they are of different volumes
        name: Name,
        /// The volume to take it of
        #[arg(long)]
        volume: Name,
        #[command(flatten)]
        labels: NewLabels,
    },
    /// Change a snapshot's labels
    Set {
        name: Name,
        #[command(flatten)]
        labels: LabelEdit,
    },
    /// Delete a snapshot. Its volume and its clones stay whole
    Delete {
        name: Name,
        /// Its pool, which is needed only if two pools have a snapshot of this name
        #[arg(long)]
        pool: Option<Name>,
        #[command(flatten)]
        consent: Consent,
    },
}

fn call(method: &'static str, rest: impl AsRef<str>) -> Call {
    Call::new(method, format!("snapshots{}", rest.as_ref()), SNAPSHOTS)
}

impl SnapshotAction {
    pub(super) fn call(self, api: &Api) -> Result<Call, Failure> {
        Ok(match self {
            Self::List { volume, pool, filter } => {
                call("GET", "").query("volume", volume).query("pool", pool).filtered(filter)
            }
            Self::Show { name } => call("GET", format!("/{name}")),
            Self::Create { name, volume, labels } => call("POST", "")
                .with(json!({ "name": name, "volume": volume }))
                .labelled(labels)
                .awaiting(Goal::Ready(format!("snapshots/{name}"))),
            Self::Set { name, labels } => {
                call("PATCH", format!("/{name}")).with(json!({})).relabelled(labels)
            }
            Self::Delete { name, pool, consent } => delete(api, &name, pool, &consent)?,
        })
    }
}

fn delete(api: &Api, name: &Name, pool: Option<Name>, consent: &Consent) -> Result<Call, Failure> {
    let (route, mut call) = (format!("snapshots/{name}"), call("DELETE", format!("/{name}")));
    // GET cannot tell it from its namesake.
    if let Some(pool) = pool {
        if consent.will_ask() {
            consent::ask(&format!(
                "Deleting snapshot {name} destroys its data in pool {pool}. Its clones stay."
            ))?;
        }
        return Ok(call.query("pool", Some(pool)));
    }
    if consent.will_ask() {
        let seen = api.exchange(&Request::new("GET", &route))?;
        let [volume, created] = ["volume", "created"].map(|name| field(&seen.body, name));
        consent::ask(&format!(
            "Deleting snapshot {name} destroys its copy of volume {volume} from {created}. Its clones stay."
        ))?;
        call = call.if_unchanged(&seen);
    }
    Ok(call.awaiting(Goal::Gone(route)))
}
