//! The rules for buckets, access keys and transfers.

use std::collections::HashSet;

use super::{REFERENCES_MAX, Rules};
use crate::{Bucket, Config, Key};

/// Each has a few descriptors and a cache of its index.
const BUCKETS_MAX: usize = 256;
const ACCESS_KEYS_MAX: usize = 1024;
const WAIT_SECONDS: std::ops::RangeInclusive<u32> = 1..=24 * 3600;

impl Rules<'_> {
    pub(super) fn buckets(&mut self) {
        let (array, Config { buckets, pools, volumes, state_dir, .. }) = (Key::new("bucket"), self.config);
        self.at_most("bucket", buckets.len(), BUCKETS_MAX);
        self.unique(&array, buckets, "name", |bucket| Some(bucket.name.clone()));
        for (index, bucket) in buckets.iter().enumerate().take(BUCKETS_MAX) {
            let (key, path) = (array.index(index).field("path"), &bucket.path);
            if path.as_os_str().is_empty() {
                self.refuse(key, "the path is empty");
                continue;
            }
            self.require(!state_dir.starts_with(path), key.clone(), "a bucket may not hold the state_dir");
            let overlaps = |other: &&Bucket| other.path.starts_with(path) || path.starts_with(&other.path);
            if let Some(other) = buckets[..index].iter().find(overlaps) {
                self.refuse(key, format!("the path overlaps that of bucket \"{}\"", other.name));
            }
            for (index, pool) in pools.iter().enumerate() {
                self.require(
                    !pool.directory().is_some_and(|own| own.starts_with(path) || path.starts_with(own)),
                    Key::new("pool").index(index).field("path"),
                    format_args!("pool \"{}\" and bucket \"{}\" would overlap", pool.name, bucket.name),
                );
            }
            for (index, volume) in volumes.iter().enumerate() {
                self.require(
                    !volume.path.as_ref().is_some_and(|file| file.starts_with(path)),
                    Key::new("volume").index(index).field("path"),
                    format_args!("volume \"{}\" would be inside bucket \"{}\"", volume.name, bucket.name),
                );
            }
        }
    }

    pub(super) fn transfers(&mut self) {
        let (key, transfers) = (Key::new("transfers"), &self.config.transfers);
        self.in_range(&key, "session_timeout_seconds", Some(transfers.session_timeout_seconds), WAIT_SECONDS);
        self.in_range(&key, "channel_idle_seconds", Some(transfers.channel_idle_seconds), WAIT_SECONDS);
    }

    pub(super) fn access_keys(&mut self) {
        let (array, Config { access_keys, buckets, .. }) = (Key::new("access_key"), self.config);
        self.at_most("access_key", access_keys.len(), ACCESS_KEYS_MAX);
        self.unique(&array, access_keys, "id", |key| Some(key.id.clone()));
        let buckets: HashSet<_> = buckets.iter().map(|bucket| &bucket.name).collect();
        let mut references = 0;
        for (index, access_key) in access_keys.iter().enumerate() {
            let key = array.index(index).field("buckets");
            references += access_key.buckets.len();
            let cause = format_args!("access keys may list at most {REFERENCES_MAX} buckets in all");
            self.require(references <= REFERENCES_MAX, key.clone(), cause);
            if let Some(name) = access_key.buckets.keys().find(|name| !buckets.contains(name)) {
                self.refuse(key, format!("there is no bucket named \"{name}\""));
            }
        }
    }
}
