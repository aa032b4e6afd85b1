//! One resource of each kind, for the tests of what all kinds have. Snapshots need reflinks, and are in tests/pools.

use std::fs;
use std::os::unix::fs::MetadataExt;

use support::operator::*;

pub const KEY: &str = "DHHC-1:00:Rit4qiHOTSTUofp7pfFl9RdJuRSSyXTzhcAAMnolOlOAlAGU:";
pub const OTHER_KEY: &str = "DHHC-1:01:1um0aJrQVMPZ61S9wg+jhZ8yw+q9+ZHbSxvOnELNVbnS1OrF:";

/// Routes and bodies. None needs one that comes after it.
pub fn one_of_each(site: &Site) -> Vec<(String, Value)> {
    let all = [
        ("pools/p", json!({ "path": "p", "overcommit": true })),
        ("volumes/pooled", json!({ "size": "1MiB" })),
        ("volumes/plain", json!({ "backend": "file", "path": "plain.img", "size": "1MiB" })),
        ("volumes/ram", json!({ "backend": "ram", "size": "1MiB", "block_size": 512 })),
        ("listeners/l", json!({ "protocol": "nvme-tcp", "address": site.address(4421) })),
        ("listeners/s3", json!({ "protocol": "s3", "address": site.address(9000), "rdma": false })),
        (&format!("hosts/{HOST_NQN}"), json!({})),
        (
            "exports/e",
            json!({ "volumes": ["plain", { "name": "ram", "nsid": 7 }, "pooled"], "hosts": [HOST_NQN] }),
        ),
        ("buckets/bucket", json!({ "path": "bucket" })),
        ("access-keys/k", json!({ "buckets": { "bucket": "read-write" } })),
    ];
    Vec::from_iter(all.map(|(route, body)| (route.to_owned(), body)))
}

/// Makes them, and returns their routes.
pub fn make_one_of_each(site: &Site) -> Vec<String> {
    let make = |(route, body): (String, Value)| {
        let (status, answer) = send(site, &format!("PUT {route}"), body);
        assert_eq!(status, 201, "{route}: {answer}");
        route
    };
    one_of_each(site).into_iter().map(make).collect()
}

#[track_caller]
pub fn get(site: &Site, route: &str) -> Value {
    done(site, &format!("GET {route}"), NONE)
}

/// It differs after anything has been saved or recorded.
pub fn last_writes(site: &Site) -> [(u64, i64, i64); 2] {
    ["state/state.json", "state/audit/changes.jsonl"].map(|file| {
        let found = fs::metadata(site.path(file)).unwrap();
        (found.len(), found.mtime(), found.mtime_nsec())
    })
}

/// The outcomes of so many calls at once, in order.
pub fn at_once<T: Ord + Send>(count: usize, call: impl Fn(usize) -> T + Sync) -> Vec<T> {
    let call = &call;
    let mut outcomes = std::thread::scope(|scope| {
        let threads = Vec::from_iter((0..count).map(|number| scope.spawn(move || call(number))));
        Vec::from_iter(threads.into_iter().map(|thread| thread.join().unwrap()))
    });
    outcomes.sort();
    outcomes
}
