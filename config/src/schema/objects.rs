//! The `[[bucket]]` and `[[access_key]]` tables.

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{is_default, or_default};
use crate::{Access, BucketName, Labels, Layout, Name, Size, Target};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields, expecting = "a [[bucket]] table")]
pub struct Bucket {
    pub name: BucketName,
    /// A directory that holds this bucket and nothing else.
    #[schema(value_type = String)]
    pub path: PathBuf,
    /// `files` serves a tree that is on disk already, and never writes to it.
    #[serde(default, skip_serializing_if = "is_default", deserialize_with = "or_default")]
    pub layout: Layout,
    /// The most bytes of objects and unfinished uploads together.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub quota: Option<Size>,
    #[serde(default, skip_serializing_if = "Labels::is_empty")]
    pub labels: Labels,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields, expecting = "an [[access_key]] table")]
pub struct AccessKey {
    pub id: Name,
    /// Present for the config file's keys only. The admin API makes the secrets of its own.
    #[schema(ignore, value_type = Option<String>)]
    pub secret_file: Option<PathBuf>,
    /// Rights, by a bucket's name, a pattern such as `run-*` or a prefix such as `data/team-a/*`.
    #[serde(default)]
    #[schema(value_type = BTreeMap<String, Access>)]
    pub buckets: BTreeMap<Target, Access>,
    /// How many of the buckets that it makes by S3 may exist at once. The default is 100.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_buckets: Option<u32>,
    /// The quota with which each of those is made.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub bucket_quota: Option<Size>,
    #[serde(default, skip_serializing_if = "Labels::is_empty")]
    pub labels: Labels,
}

impl AccessKey {
    pub fn max_buckets(&self) -> usize {
        self.max_buckets.unwrap_or(100) as usize
    }

    /// The greatest of its rights in any part of the bucket.
    pub fn access_to(&self, bucket: &BucketName) -> Option<Access> {
        self.buckets.iter().filter(|(target, _)| target.matches(bucket.as_str())).map(|(_, it)| *it).max()
    }

    /// The buckets that its rights name, and that must exist. `manage` is also the right to make one.
    pub fn needed_buckets(&self) -> impl Iterator<Item = &BucketName> {
        self.buckets.iter().filter(|(_, access)| **access != Access::Manage).filter_map(|(it, _)| it.bucket())
    }
}
