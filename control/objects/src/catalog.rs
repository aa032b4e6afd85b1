//! Which buckets are served, and to whom. Every request looks afresh, so a change holds from the next.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard};

use rocewell_boundary::Refusal;
use tokio::sync::mpsc;

pub(crate) use crate::rights::{Denial, Need};
use crate::{Bucket, BucketRequest, BucketUsage, Record, Rights, Served, blocking};

/// Of requests to make or delete a bucket. One more gets `SlowDown`.
const REQUESTS_MAX: usize = 256;

type Observer = Box<dyn Fn(&Record) + Send + Sync>;

pub struct AccessKey {
    pub secret: String,
    pub rights: Rights,
}

#[derive(Default)]
pub struct Catalog(RwLock<Entries>);

#[derive(Default)]
pub(crate) struct Entries {
    pub keys: HashMap<String, AccessKey>,
    /// `None` while it is offline.
    pub buckets: BTreeMap<String, Option<Served>>,
    observer: Option<Observer>,
    refusals: Option<Box<dyn Fn(Refusal) + Send + Sync>>,
    pub requests: Option<mpsc::Sender<BucketRequest>>,
}

impl Catalog {
    pub fn set_keys(&self, keys: HashMap<String, AccessKey>) {
        self.write().keys = keys;
    }

    pub fn set_bucket(&self, name: &str, bucket: Option<Served>) {
        let old = self.write().buckets.insert(name.to_owned(), bucket);
        dispose(old);
    }

    pub fn remove_bucket(&self, name: &str) {
        let old = self.write().buckets.remove(name);
        dispose(old);
    }

    pub fn open_buckets(&self) -> Vec<Arc<Bucket>> {
        self.read().buckets.values().flatten().filter_map(Served::store).cloned().collect()
    }

    /// `None` unless it is online.
    pub fn usage(&self, name: &str) -> Option<BucketUsage> {
        self.online(name).map(|bucket| bucket.usage())
    }

    /// Whether less than a hundredth of its quota is left. Writes seldom fill one to the byte.
    pub fn is_at_quota(&self, name: &str) -> bool {
        let is_full =
            |it: &Arc<Bucket>| it.quota().is_some_and(|all| it.require_quota(all.div_ceil(100)).is_err());
        self.online(name).is_some_and(|bucket| bucket.store().is_some_and(is_full))
    }

    /// Whoever asks.
    pub fn online(&self, name: &str) -> Option<Served> {
        self.read().buckets.get(name)?.clone()
    }

    /// For the one task that carries them out.
    pub fn take_requests(&self) -> mpsc::Receiver<BucketRequest> {
        let (sender, requests) = mpsc::channel(REQUESTS_MAX);
        self.write().requests = Some(sender);
        requests
    }

    /// It is told of each request that ends, and must not block.
    pub fn set_observer(&self, observer: impl Fn(&Record) + Send + Sync + 'static) {
        self.write().observer = Some(Box::new(observer));
    }

    /// Likewise, for each client that is turned away.
    pub fn set_refusal_observer(&self, observer: impl Fn(Refusal) + Send + Sync + 'static) {
        self.write().refusals = Some(Box::new(observer));
    }

    pub(crate) fn refuse(&self, refusal: Refusal) {
        if let Some(observer) = &self.read().refusals {
            observer(refusal);
        }
    }

    /// An id that no key has may be a secret, given in the wrong place.
    pub(crate) fn known_key(&self, claimed: &str) -> Option<String> {
        self.read().keys.contains_key(claimed).then(|| claimed.to_owned())
    }

    pub(crate) fn has_bucket(&self, name: &str) -> bool {
        self.read().buckets.contains_key(name)
    }

    pub(crate) fn report(&self, record: &Record) {
        if let Some(observer) = &self.read().observer {
            observer(record);
        }
    }

    pub(crate) fn served(&self, access_key: &str, name: &str, need: Need<'_>) -> Result<Served, Denial> {
        let entries = self.read();
        let bucket = entries.buckets.get(name).ok_or(Denial::NoBucket)?;
        entries.keys.get(access_key).ok_or(Denial::NoRights)?.rights.check(name, need)?;
        bucket.clone().ok_or(Denial::Offline)
    }

    /// The same, for a change.
    pub(crate) fn store(&self, access_key: &str, name: &str, need: Need<'_>) -> Result<Arc<Bucket>, Denial> {
        self.served(access_key, name, need)?.store().cloned().ok_or(Denial::Files)
    }

    pub(crate) fn rights(&self, access_key: &str) -> Rights {
        self.read().keys.get(access_key).map(|key| key.rights.clone()).unwrap_or_default()
    }

    pub(crate) fn secret(&self, access_key: &str) -> Option<String> {
        self.read().keys.get(access_key).map(|key| key.secret.clone())
    }

    pub(crate) fn read(&self) -> RwLockReadGuard<'_, Entries> {
        self.0.read().unwrap_or_else(PoisonError::into_inner)
    }

    fn write(&self) -> RwLockWriteGuard<'_, Entries> {
        self.0.write().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Closing a bucket writes to its disk. If no thread can be had, it is closed here after all.
fn dispose(bucket: Option<Option<Served>>) {
    if let Some(bucket) = bucket.flatten() {
        _ = blocking::spawn(move || drop(bucket));
    }
}
