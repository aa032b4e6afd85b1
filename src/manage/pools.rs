//! From the command line of `pool` to a request.

use clap::{Args, Subcommand};
use rocewell_config::{CephName, Name, PoolBackend};
use serde::Serialize;
use serde_json::json;

use super::call::{Call, given};
use super::labels::{LabelEdit, LabelFilter, NewLabels};
use super::progress::Goal;
use super::table::POOLS;

#[derive(Subcommand)]
pub enum PoolAction {
    /// List the pools, with their capacity, their use and what is provisioned
    List(LabelFilter),
    /// Show one pool
    Show { name: Name },
    /// Create a pool in a directory, or in a Ceph pool. It needs --path or --ceph-pool
    Create {
        name: Name,
        /// directory or rbd [default: rbd with --ceph-pool, else directory]
        #[arg(long)]
        backend: Option<PoolBackend>,
        #[command(flatten)]
        fields: PoolFields,
        #[command(flatten)]
        labels: NewLabels,
    },
    /// Set --overcommit or labels, or say where an offline pool has been moved to
    Set {
        name: Name,
        #[command(flatten)]
        fields: PoolFields,
        #[command(flatten)]
        labels: LabelEdit,
    },
    /// Delete a pool that holds nothing. One that is offline, or in Ceph, is only forgotten
    Delete { name: Name },
    /// Take what is now at an offline pool's place as the pool, or make an empty one there
    Accept { name: Name },
}

#[derive(Args, Serialize)]
pub struct PoolFields {
    /// A directory inside the appliance's data_dirs. A relative path starts at the first of those
    #[arg(long)]
    path: Option<String>,
    /// For rbd: Ceph's pool
    #[arg(long, value_name = "POOL")]
    ceph_pool: Option<CephName>,
    /// For rbd [default: /etc/ceph/ceph.conf]
    #[arg(long, value_name = "PATH")]
    ceph_config: Option<String>,
    /// For rbd [default: admin]
    #[arg(long, value_name = "USER")]
    ceph_user: Option<CephName>,
    /// Admit volumes and snapshots even if the pool could not hold them all in full. Writes may then fail
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    overcommit: Option<bool>,
}

impl PoolAction {
    pub(super) fn call(self) -> Call {
        let call = |method, rest: String| Call::new(method, format!("pools{rest}"), POOLS);
        match self {
            Self::List(filter) => call("GET", String::new()).filtered(filter),
            Self::Show { name } => call("GET", format!("/{name}")),
            Self::Create { name, backend, fields, labels } => {
                let backend = backend.or(fields.ceph_pool.is_some().then_some(PoolBackend::Rbd));
                let body = given([json!({ "name": name, "backend": backend }), json!(fields)]);
                call("POST", String::new())
                    .with(body)
                    .labelled(labels)
                    .awaiting(Goal::Ready(format!("pools/{name}")))
            }
            Self::Set { name, fields, labels } => {
                call("PATCH", format!("/{name}")).with(given([json!(fields)])).relabelled(labels)
            }
            Self::Delete { name } => call("DELETE", format!("/{name}")),
            Self::Accept { name } => {
                call("POST", format!("/{name}/accept")).awaiting(Goal::Ready(format!("pools/{name}")))
            }
        }
    }
}
