//! The rules for buckets, access keys and transfers.

use super::{REFERENCES_MAX, Rules};
use crate::{Access, Bucket, Config, Key, Layout, Size};

/// Each has a few descriptors and a cache of its index.
pub const BUCKETS_MAX: usize = 256;
const ACCESS_KEYS_MAX: usize = 1024;
/// Of one key. Each request goes through them.
const RIGHTS_MAX: usize = 1024;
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
            self.bucket_options(&array.index(index), bucket);
            let overlaps = |other: &&Bucket| {
                (other.path.starts_with(path) || path.starts_with(&other.path))
                    && (bucket.layout, other.layout) != (Layout::Files, Layout::Files)
            };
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

    fn quota(&mut self, key: Key, quota: Option<Size>) {
        self.require(
            quota != Some(Size(0)),
            key,
            "a quota of 0 would refuse everything; leave it out for no limit",
        );
    }

    fn bucket_options(&mut self, key: &Key, Bucket { name, path, layout, quota, .. }: &Bucket) {
        self.quota(key.field("quota"), *quota);
        if *layout == Layout::Store {
            return;
        }
        let cause = "a bucket with layout = \"files\" is read-only, and takes no quota";
        self.require(quota.is_none(), key.field("quota"), cause);
        let Config { access_keys, hosts, listeners, admin, .. } = self.config;
        let of_hosts =
            hosts.iter().flat_map(|it| [&it.secret_file, &it.controller_secret_file, &it.tls_key_file]);
        let of_tls = listeners.iter().map(|it| &it.tls_key_file).chain([&admin.tls_key_file]);
        let mut secrets =
            access_keys.iter().map(|it| &it.secret_file).chain(of_hosts).chain(of_tls).flatten();
        if let Some(secret) = secrets.find(|secret| secret.starts_with(path)) {
            let cause =
                format_args!("bucket \"{name}\" would serve the secret in {secret:?}; move that elsewhere");
            self.refuse(key.field("path"), cause);
        }
    }

    pub(super) fn transfers(&mut self) {
        let (key, transfers) = (Key::new("transfers"), &self.config.transfers);
        self.in_range(&key, "session_timeout_seconds", Some(transfers.session_timeout_seconds), WAIT_SECONDS);
        self.in_range(&key, "channel_idle_seconds", Some(transfers.channel_idle_seconds), WAIT_SECONDS);
    }

    /// Whether a key's buckets exist depends on the saved state too, so control looks at that.
    pub(super) fn access_keys(&mut self) {
        let (array, access_keys) = (Key::new("access_key"), &self.config.access_keys);
        self.at_most("access_key", access_keys.len(), ACCESS_KEYS_MAX);
        self.unique(&array, access_keys, "id", |key| Some(key.id.clone()));
        let mut references = 0;
        for (index, access_key) in access_keys.iter().enumerate() {
            let key = array.index(index).field("buckets");
            references += access_key.buckets.len();
            let cause = format_args!("access keys may list at most {REFERENCES_MAX} buckets in all");
            self.require(references <= REFERENCES_MAX, key.clone(), cause);
            let cause = format_args!("an access key may have at most {RIGHTS_MAX} rights");
            self.require(access_key.buckets.len() <= RIGHTS_MAX, key.clone(), cause);
            let mut managed = access_key.buckets.iter().filter(|(_, access)| **access == Access::Manage);
            if let Some((target, _)) = managed.find(|(target, _)| !target.prefix().is_empty()) {
                self.refuse(key, format_args!("manage is for whole buckets; give \"{target}\" read-write"));
            }
            self.in_range(&array.index(index), "max_buckets", access_key.max_buckets, 0..=BUCKETS_MAX as u32);
            self.quota(array.index(index).field("bucket_quota"), access_key.bucket_quota);
        }
    }
}
