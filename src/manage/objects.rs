//! From the command line of `bucket` and `access-key` to a request.

use clap::Subcommand;
use rocewell_config::{Access, BucketName, Layout, Name, Size, Target};
use serde_json::{Value, json};

use super::call::{Call, escaped, given};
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
        /// store, or files to serve a tree that is on disk already, read-only [default: store]
        #[arg(long)]
        layout: Option<Layout>,
        /// The most that its objects and unfinished uploads may come to, such as 500GiB
        #[arg(long, value_name = "SIZE")]
        quota: Option<Size>,
        #[command(flatten)]
        labels: NewLabels,
    },
    /// Change a bucket's quota or its labels
    Set {
        name: BucketName,
        /// The most that its objects and unfinished uploads may come to, such as 500GiB
        #[arg(long, value_name = "SIZE")]
        quota: Option<Size>,
        /// Remove its quota
        #[arg(long, conflicts_with = "quota")]
        no_quota: bool,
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
            Self::Create { name, path, existing, layout, quota, labels } => {
                let path = path.as_deref().unwrap_or(name.as_str());
                call("POST", format!("?existing={existing}"))
                    .with(given([json!({ "name": name, "path": path, "layout": layout, "quota": quota })]))
                    .labelled(labels)
            }
            Self::Set { name, quota, no_quota, labels } => {
                let body = if no_quota || quota.is_some() { json!({ "quota": quota }) } else { json!({}) };
                call("PATCH", format!("/{name}")).with(body).relabelled(labels)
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
        /// Rights with commas between, such as 'models=read,data/team-a/*=read-write,run-*=manage'
        #[arg(long, value_name = "RIGHTS", value_parser = rights, default_value = "", hide_default_value = true)]
        buckets: Value,
        /// How many of the buckets that it makes by S3 may exist at once [default: 100]
        #[arg(long, value_name = "N")]
        max_buckets: Option<u32>,
        /// The quota with which each of those is made, such as 500GiB
        #[arg(long, value_name = "SIZE")]
        bucket_quota: Option<Size>,
        #[command(flatten)]
        labels: NewLabels,
    },
    /// Replace a key's rights, or change its limits or its labels
    Set {
        id: Name,
        /// Rights with commas between, such as 'models=read,data/team-a/*=read-write,run-*=manage'
        #[arg(long, value_name = "RIGHTS", value_parser = rights)]
        buckets: Option<Value>,
        /// How many of the buckets that it makes by S3 may exist at once [default: 100]
        #[arg(long, value_name = "N")]
        max_buckets: Option<u32>,
        /// The quota with which each of those is made, such as 500GiB
        #[arg(long, value_name = "SIZE")]
        bucket_quota: Option<Size>,
        #[command(flatten)]
        labels: LabelEdit,
    },
    /// Delete an access key
    Delete { id: Name },
    /// Give a key one right, or change it. Its others stay
    AddRight {
        id: Name,
        /// A bucket, a pattern such as 'run-*' or a prefix such as 'data/team-a/*'
        target: Target,
        /// read, read-write or manage
        access: Access,
    },
    /// Take one right away
    RemoveRight {
        id: Name,
        /// As `access-key show` has it
        target: Target,
    },
}

fn rights(list: &str) -> Result<Value, String> {
    let right = |item: &str| {
        let (target, access) = item
            .rsplit_once('=')
            .ok_or_else(|| format!("write {item}=read, {item}=read-write or {item}=manage"))?;
        Ok((target.trim().parse::<Target>()?.to_string(), json!(access.parse::<Access>()?)))
    };
    let mut rights = serde_json::Map::new();
    for item in items(list) {
        let parsed: Result<_, String> = right(item);
        let (target, access) = parsed?;
        if rights.insert(target.clone(), access).is_some() {
            return Err(format!("{target:?} is named twice; give it one right"));
        }
    }
    Ok(rights.into())
}

impl AccessKeyAction {
    pub(super) fn call(self) -> Call {
        let call = |method, rest: String| Call::new(method, format!("access-keys{rest}"), ACCESS_KEYS);
        match self {
            Self::List(filter) => call("GET", String::new()).filtered(filter),
            Self::Show { id } => call("GET", format!("/{id}")),
            Self::Create { id, buckets, max_buckets, bucket_quota, labels } => Call::new("POST", "access-keys", NEW_ACCESS_KEY)
                .with(given([json!({ "id": id, "buckets": buckets, "max_buckets": max_buckets, "bucket_quota": bucket_quota })]))
                .labelled(labels),
            Self::Set { id, buckets, max_buckets, bucket_quota, labels } => call("PATCH", format!("/{id}"))
                .with(given([json!({ "buckets": buckets, "max_buckets": max_buckets, "bucket_quota": bucket_quota })]))
                .relabelled(labels),
            Self::Delete { id } => call("DELETE", format!("/{id}")),
            Self::AddRight { id, target, access } => {
                call("PUT", format!("/{id}/buckets/{}", escaped(&target.to_string()))).query("access", Some(access))
            }
            Self::RemoveRight { id, target } => call("DELETE", format!("/{id}/buckets/{}", escaped(&target.to_string()))),
        }
    }
}
