//! The tables of the S3 service.

use serde_json::{Value, json};

use super::{Member, Period, increase, members};
use crate::manage::table::{Columns, amount, table};

const BUCKETS: Columns =
    &["bucket", "objects", "stored", "reads", "writes", "others", "read", "written", "errors", "mean", "p99"];
const KEYS: Columns =
    &["access_key", "reads", "writes", "others", "read", "written", "errors", "mean", "p99"];
const OPERATIONS: Columns = &["operation", "by", "requests", "moved", "errors", "mean", "p99"];
const SERVICE: Columns = &["s3_connections", "in_progress", "memory", "evictions", "unlogged", "error_codes"];

impl Period<'_> {
    /// None for an appliance that has neither a bucket nor a request.
    pub(super) fn object_tables(&self) -> Vec<String> {
        let (before, after) = (self.s3_before, &self.after["s3"]);
        let list = |name: &str| members(&before[name], &after[name]);
        if list("buckets").chain(list("operations")).next().is_none() {
            return Vec::new();
        }
        let bucket = |(name, before, after): Member| {
            let stored = after["bytes"].as_u64().map(amount);
            self.traffic(
                json!({ "bucket": name, "objects": after["objects"], "stored": stored }),
                before,
                after,
            )
        };
        let key = |(id, before, after): Member| self.traffic(json!({ "access_key": id }), before, after);
        let keys = Vec::from_iter(list("keys").map(key));
        let operations = list("operations").flat_map(|(name, before, after)| {
            members(before, after).filter_map(move |transport| self.operation(name, transport))
        });
        let count = |name: &str| self.count(increase(&before[name], &after[name]));
        let service = json!({
            "s3_connections": format!("{} of {}", after["connections"], after["connections_max"]),
            "in_progress": after["requests_in_progress"], "memory": after["memory_bytes"].as_u64().map(amount),
            "evictions": count("evictions"), "unlogged": count("unlogged"), "error_codes": self.moved(list("errors")),
        });
        let mut tables =
            Vec::from_iter(self.seconds.is_none().then(|| "S3, since control started\n".to_owned()));
        tables.push(table(BUCKETS, &Vec::from_iter(list("buckets").map(bucket))));
        tables.extend((!keys.is_empty()).then(|| table(KEYS, &keys)));
        tables.extend([table(OPERATIONS, &Vec::from_iter(operations)), table(SERVICE, &[service])]);
        tables
    }

    /// Only if it has had a request in the period.
    fn operation(&self, name: &str, (transport, before, after): Member) -> Option<Value> {
        let [requests, bytes, errors] =
            ["operations", "bytes", "errors"].map(|it| increase(&before[it], &after[it]));
        let row = json!({
            "operation": name, "by": transport, "requests": self.count(requests), "moved": self.bytes(bytes),
            "errors": self.count(errors),
        });
        (requests > 0.0).then(|| self.latency(row, &[(before, after)]))
    }
}
