//! From the command line of `volume` to a request.

use std::fmt::Display;
use std::str::FromStr;

use clap::{Args, Subcommand};
use rocewell_config::{Backend, CephName, Name, Size};
use serde::Serialize;
use serde_json::{Value, json};

use super::admin::{Api, Request};
use super::call::{Call, given};
use super::consent::{self, Consent};
use super::failure::{Code, Failure};
use super::labels::{LabelEdit, LabelFilter, NewLabels};
use super::progress::Goal;
use super::table::{VOLUMES, cell, field};

#[derive(Subcommand)]
pub enum VolumeAction {
    /// List the volumes
    List(LabelFilter),
    /// Show one volume
    Show { name: Name },
    /// Create a volume, or a clone. Hosts see it once it is in an export
    Create {
        name: Name,
        /// For a volume outside the pools: ram, file, rbd or null
        #[arg(long)]
        backend: Option<Backend>,
        /// Make it a clone of this snapshot
        #[arg(long, value_name = "SNAPSHOT", conflicts_with = "from_volume")]
        from_snapshot: Option<Name>,
        /// Make it a clone of this volume, as that is now
        #[arg(long, value_name = "VOLUME")]
        from_volume: Option<Name>,
        #[command(flatten)]
        fields: VolumeFields,
        #[command(flatten)]
        labels: NewLabels,
    },
    /// Grow a volume with --size, set its limits, --write-cache or labels, or redefine a file or rbd volume that is offline
    Set {
        name: Name,
        #[command(flatten)]
        fields: VolumeFields,
        #[command(flatten)]
        labels: LabelEdit,
    },
    /// Grow a volume, as `set --size` does
    #[command(visible_alias = "grow")]
    Resize {
        name: Name,
        /// Such as 20GiB
        #[arg(required_unless_present = "size", conflicts_with = "size")]
        new_size: Option<Size>,
        /// The same
        #[arg(long)]
        size: Option<Size>,
    },
    /// Delete a volume that is in no export. The data of a pool's volume or a RAM volume is lost
    Delete {
        name: Name,
        #[command(flatten)]
        deletion: Deletion,
    },
    /// Put a volume's data back to one of its snapshots. All that was written since is lost
    Rollback {
        name: Name,
        /// The snapshot
        #[arg(long, value_name = "SNAPSHOT")]
        to: Name,
        #[command(flatten)]
        consent: Consent,
    },
    /// Serve an offline volume as it is now, under a new identity unless its config or RBD image fixes one
    Accept {
        name: Name,
        /// Its file or device is a true copy of the last one, so hosts may go on as they were
        #[arg(long)]
        keep_identity: bool,
    },
    /// Let another gateway have an rbd volume's image
    HandOver { name: Name },
}

#[derive(Args)]
pub struct Deletion {
    /// Delete its file too. For a pool's volume, this is the same as --yes
    #[arg(long)]
    delete_file: bool,
    /// For a pool's volume: only stop serving it, and leave its data in the pool
    #[arg(long, conflicts_with = "delete_file")]
    keep_data: bool,
    #[command(flatten)]
    consent: Consent,
}

#[derive(Args, Serialize)]
pub struct VolumeFields {
    /// Such as 10GiB. Leave it out for a clone as large as its source, or to serve data that exists
    #[arg(long)]
    size: Option<Size>,
    /// For file: a file or device inside the appliance's data_dirs. A relative path starts at the first of those
    #[arg(long)]
    path: Option<String>,
    /// The pool to make it in [default: the only one, or its source's]. For rbd: Ceph's pool
    #[arg(long)]
    pool: Option<CephName>,
    /// For rbd: an image in that pool
    #[arg(long)]
    image: Option<CephName>,
    /// For rbd [default: /etc/ceph/ceph.conf]
    #[arg(long, value_name = "PATH")]
    ceph_config: Option<String>,
    /// For rbd [default: admin]
    #[arg(long, value_name = "USER")]
    ceph_user: Option<CephName>,
    /// 512 or 4096
    #[arg(long, value_name = "SIZE")]
    block_size: Option<Size>,
    /// Hosts may not write to it
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    read_only: Option<bool>,
    /// For file, and in a directory pool: acknowledge writes before they are durable. A power cut loses those that no host has flushed
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    write_cache: Option<bool>,
    /// For file: go ahead even if the filesystem could not hold all its volumes in full
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    overcommit: Option<bool>,
    /// The most commands a second, from all hosts together, or "none"
    #[arg(long, value_name = "COUNT", value_parser = limit::<u64>)]
    #[serde(skip)]
    max_iops: Option<Value>,
    /// The most bytes a second, such as 200MiB, or "none"
    #[arg(long, value_name = "SIZE", value_parser = limit::<Size>)]
    #[serde(skip)]
    max_bandwidth: Option<Value>,
    /// The identity that hosts know it by [default: random, or an RBD image's own]
    #[arg(long)]
    uuid: Option<String>,
    /// 32 hexadecimal digits, or "none" [default: the UUID's]
    #[arg(long)]
    nguid: Option<String>,
}

/// Null for none, which is how the API removes one.
fn limit<T: FromStr<Err: Display> + Serialize>(text: &str) -> Result<Value, String> {
    match text.trim() {
        text if text.eq_ignore_ascii_case("none") => Ok(Value::Null),
        text => text.parse::<T>().map(|it| json!(it)).map_err(|error| format!("{error}; or write none")),
    }
}

impl VolumeFields {
    fn body(self, others: Value) -> Value {
        let mut body = given([others, json!(self)]);
        for (field, limit) in [("max_iops", self.max_iops), ("max_bandwidth", self.max_bandwidth)] {
            limit.into_iter().for_each(|limit| body[field] = limit);
        }
        body
    }
}

fn call(method: &'static str, rest: impl AsRef<str>) -> Call {
    Call::new(method, format!("volumes{}", rest.as_ref()), VOLUMES)
}

impl VolumeAction {
    pub(super) fn call(self, api: &Api) -> Result<Call, Failure> {
        Ok(match self {
            Self::List(filter) => call("GET", "").filtered(filter),
            Self::Show { name } => call("GET", format!("/{name}")),
            Self::Create { name, backend, from_snapshot, from_volume, fields, labels } => {
                let body = fields.body(json!({
                    "name": name, "backend": backend, "from_snapshot": from_snapshot, "from_volume": from_volume,
                }));
                call("POST", "").with(body).labelled(labels).awaiting(Goal::Ready(format!("volumes/{name}")))
            }
            Self::Set { name, fields, labels } => {
                call("PATCH", format!("/{name}")).with(fields.body(Value::Null)).relabelled(labels)
            }
            Self::Resize { name, new_size, size } => {
                call("PATCH", format!("/{name}")).with(json!({ "size": new_size.or(size) }))
            }
            Self::Delete { name, deletion } => delete(api, &name, deletion)?,
            Self::Rollback { name, to, consent } => roll_back(api, &name, &to, &consent)?,
            Self::Accept { name, keep_identity } => {
                call("POST", format!("/{name}/accept?keep_identity={keep_identity}"))
            }
            Self::HandOver { name } => call("POST", format!("/{name}/hand-over")),
        })
    }
}

fn delete(api: &Api, name: &Name, deletion: Deletion) -> Result<Call, Failure> {
    let Deletion { delete_file, keep_data, mut consent } = deletion;
    let route = format!("volumes/{name}");
    let seen = api.exchange(&Request::new("GET", &route))?;
    let (volume, mut call) = (&seen.body, call("DELETE", format!("/{name}")));
    // The appliance refuses one of the config file's, and says why.
    if volume["backend"] == "pool" && volume["owner"] == "api" && !keep_data {
        let [pool, size, allocated] = ["pool", "size", "allocated"].map(|name| field(volume, name));
        let extent = match volume["allocated"].is_number() && volume["size"].is_number() {
            true => format!(" ({size}, with {allocated} allocated)"),
            false => String::new(),
        };
        let loss = format!(
            "Deleting volume {name} destroys its data in pool {pool}{extent}. Its snapshots and clones stay."
        );
        consent.yes |= delete_file;
        consent.require(&loss, "Add --yes to delete the data, or --keep-data to only stop serving it.")?;
        call = call.awaiting(Goal::Destroyed { route, pool, volume: name.to_string() });
    }
    let call = call.query("delete_file", delete_file.then_some(true));
    Ok(call.query("keep_data", keep_data.then_some(true)).if_unchanged(&seen))
}

fn roll_back(api: &Api, name: &Name, to: &Name, consent: &Consent) -> Result<Call, Failure> {
    let route = format!("volumes/{name}");
    let mut call = call("POST", format!("/{name}/rollback")).with(json!({ "snapshot": to }));
    if consent.will_ask() {
        call = call.if_unchanged(&api.exchange(&Request::new("GET", &route))?);
        let look = || api.exchange(&Request::new("GET", format!("snapshots/{to}")));
        let snapshot = look()?;
        let created = cell(&snapshot.body["created"]);
        consent::ask(&format!(
            "Rolling volume {name} back to snapshot {to} destroys all that was written to it since {created}."
        ))?;
        // If-Match covers only the volume.
        if look()?.etag != snapshot.etag {
            let cause = format!("snapshot {to} has changed since the question. Nothing was changed.");
            return Err(Failure::new(Code::PreconditionFailed, cause));
        }
    }
    Ok(call.awaiting(Goal::Ready(route)))
}
