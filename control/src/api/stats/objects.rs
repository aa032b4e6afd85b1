//! One reading of the S3 service's counters.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;

use rocewell_objects::BucketUsage;
use serde::{Serialize, Serializer};
use utoipa::ToSchema;

use super::commands::{CommandStats, Commands};
use crate::api::audience::Audience;
use crate::model::Appliance;
use crate::model::requests::Tally;

/// S3 requests and Arrow streams. These counters start from zero with control.
#[derive(Default, Serialize, ToSchema)]
pub struct S3Stats {
    /// HTTP connections that are open, on all listeners.
    pub connections: u64,
    pub connections_max: u64,
    /// Connections that were closed to make room.
    pub evictions: u64,
    /// Those whose signatures were accepted.
    pub requests_in_progress: u64,
    /// What connections and requests are charged, which is more than is resident.
    pub memory_bytes: u64,
    #[serde(flatten, serialize_with = "describe")]
    #[schema(value_type = RequestStats, inline)]
    pub all: Tally,
    /// Requests that were refused or failed, by S3's code.
    pub errors: BTreeMap<String, u64>,
    pub buckets: BTreeMap<String, BucketStats>,
    /// By access key. Empty without a token.
    pub keys: BTreeMap<String, KeyStats>,
    /// Requests that were written to the access log.
    pub logged: u64,
    /// Requests that it lacks, since its disk was too slow or failed.
    pub unlogged: u64,
}

/// What it holds is null unless it is online.
#[derive(Serialize, ToSchema)]
pub struct BucketStats {
    pub objects: Option<u64>,
    pub bytes: Option<u64>,
    /// Multipart uploads that are neither completed nor aborted.
    pub uploads: Option<u64>,
    pub upload_bytes: Option<u64>,
    pub quota: Option<u64>,
    #[serde(flatten, serialize_with = "describe")]
    #[schema(value_type = RequestStats, inline)]
    pub tally: Tally,
}

#[derive(Serialize, ToSchema)]
pub struct KeyStats {
    #[serde(flatten, serialize_with = "describe")]
    #[schema(value_type = RequestStats, inline)]
    pub tally: Tally,
}

#[derive(Serialize, ToSchema)]
struct RequestStats<'a> {
    /// The sums of downloads as `read`, of uploads as `write`, and of the rest as `other`.
    #[schema(value_type = BTreeMap<String, CommandStats>)]
    commands: Commands<'a>,
    /// By S3's name, and then by `http` or `rdma`. Only those that have had a request.
    #[schema(value_type = BTreeMap<String, BTreeMap<String, CommandStats>>)]
    operations: BTreeMap<&'a str, BTreeMap<&'a str, CommandStats<'a>>>,
}

impl S3Stats {
    pub fn read(Appliance { objects, config, .. }: &Appliance, audience: Audience) -> Self {
        let mut tallies = objects.requests.tallies();
        let buckets = config.buckets.iter().map(|bucket| {
            let name = bucket.name.as_str();
            let usage = objects.catalog.usage(name);
            let held = |figure: fn(BucketUsage) -> u64| usage.map(figure);
            let stats = BucketStats {
                objects: held(|it| it.objects),
                bytes: held(|it| it.bytes),
                uploads: held(|it| it.uploads),
                upload_bytes: held(|it| it.upload_bytes),
                quota: bucket.quota.map(|quota| quota.0),
                tally: tallies.buckets.remove(name).unwrap_or_default(),
            };
            (name.to_owned(), stats)
        });
        let buckets = buckets.collect();
        let keys = tallies.keys.into_iter().filter(|_| audience != Audience::Anybody);
        let mut stats = Self {
            all: tallies.all,
            errors: tallies.errors,
            buckets,
            keys: keys.map(|(id, tally)| (id, KeyStats { tally })).collect(),
            logged: objects.requests.logged.load(Relaxed),
            unlogged: objects.requests.unlogged.load(Relaxed),
            ..Self::default()
        };
        if let Some(load) = objects.budget.as_ref().map(|budget| budget.load()) {
            (stats.connections, stats.connections_max) =
                (load.connections as u64, load.connections_max as u64);
            (stats.requests_in_progress, stats.memory_bytes) =
                (load.requests as u64, load.memory_bytes as u64);
            stats.evictions = load.evicted;
        }
        stats
    }
}

fn describe<S: Serializer>(tally: &Tally, serializer: S) -> Result<S::Ok, S::Error> {
    let mut operations = BTreeMap::<_, BTreeMap<_, _>>::new();
    for (operation, transport, totals) in tally.rows() {
        operations.entry(operation).or_default().insert(transport, CommandStats::new(totals));
    }
    RequestStats { commands: Commands(&tally.traffic()), operations }.serialize(serializer)
}
