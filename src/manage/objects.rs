//! From the command line of `bucket` and `access-key` to a request.

use clap::Subcommand;
use rocewell_config::{Access, BucketName, Name};
use serde_json::{Value, json};

use super::call::{Call, given};
use super::labels::{LabelEdit, LabelFilter, NewLabels};
use super::resources::items;
use super::table::{ACCESS_KEYS, BUCKETS, NEW_ACCESS_KEY};

#[derive(Subcommand)]
pub enum BucketAction {
    /// List the buckets
    List(LabelFilter),
    /// Show one bucket
    Show { name: BucketName },
    /// Create a bucket
    Create {
        name: BucketName,
        /// A directory inside the appliance's data_dirs. A relative path starts at the first of those [default: NAME]
        #[arg(long)]
        path: Option<String>,
        /// Serve the bucket that the directory holds already, with its objects
        #[arg(long)]
        existing: bool,
        #[command(flatten)]
        labels: NewLabels,
    },
    /// Change a bucket's labels
    Set {
        name: BucketName,
        #[command(flatten)]
        labels: LabelEdit,
    },
    /// Stop serving a bucket. Its directory and objects stay, unless asked
    Delete {
        name: BucketName,
        /// Delete its objects and its directory too
        #[arg(long)]
        delete_objects: bool,
    },
    /// Serve an offline bucket's directory as it is now: with an older index, another bucket, or none
    Accept { name: BucketName },
}

impl BucketAction {
    pub(super) fn call(self) -> Call {
        let call = |method, rest: String| Call::new(method, format!("buckets{rest}"), BUCKETS);
        match self {
            Self::List(filter) => call("GET", String::new()).filtered(filter),
            Self::Show { name } => call("GET", format!("/{name}")),
            Self::Create { name, path, existing, labels } => call("POST", format!("?existing={existing}"))
                .with(json!({ "name": name, "path": path.as_deref().unwrap_or(name.as_str()) }))
                .labelled(labels),
            Self::Set { name, labels } => {
                call("PATCH", format!("/{name}")).with(json!({})).relabelled(labels)
            }
            Self::Delete { name, delete_objects } => {
                call("DELETE", format!("/{name}?delete_objects={delete_objects}"))
            }
            Self::Accept { name } => call("POST", format!("/{name}/accept")),
        }
    }
}

#[derive(Subcommand)]
pub enum AccessKeyAction {
    /// List the access keys
    List(LabelFilter),
    /// Show one access key
    Show { id: Name },
    /// Create an access key, and print its secret this once
    Create {
        id: Name,
        /// Rights with commas between, such as models=read,logs=read-write
        #[arg(long, value_name = "RIGHTS", value_parser = rights, default_value = "", hide_default_value = true)]
        buckets: Value,
        #[command(flatten)]
        labels: NewLabels,
    },
    /// Replace a key's rights, or change its labels
    Set {
        id: Name,
        /// Rights with commas between, such as models=read,logs=read-write
        #[arg(long, value_name = "RIGHTS", value_parser = rights)]
        buckets: Option<Value>,
        #[command(flatten)]
        labels: LabelEdit,
    },
    /// Delete an access key
    Delete { id: Name },
}

fn rights(list: &str) -> Result<Value, String> {
    let right = |item: &str| {
        let (name, access) = item.split_once('=').ok_or("write BUCKET=read or BUCKET=read-write")?;
        Ok((name.trim().parse::<BucketName>()?.to_string(), json!(access.parse::<Access>()?)))
    };
    items(list).map(right).collect()
}

impl AccessKeyAction {
    pub(super) fn call(self) -> Call {
        let call = |method, rest: String| Call::new(method, format!("access-keys{rest}"), ACCESS_KEYS);
        match self {
            Self::List(filter) => call("GET", String::new()).filtered(filter),
            Self::Show { id } => call("GET", format!("/{id}")),
            Self::Create { id, buckets, labels } => Call::new("POST", "access-keys", NEW_ACCESS_KEY)
                .with(json!({ "id": id, "buckets": buckets }))
                .labelled(labels),
            Self::Set { id, buckets, labels } => call("PATCH", format!("/{id}"))
                .with(given([json!({ "buckets": buckets })]))
                .relabelled(labels),
            Self::Delete { id } => call("DELETE", format!("/{id}")),
        }
    }
}
