//! Keeps the S3 service's buckets, keys and quotas in step with the config.

use std::collections::{BTreeMap, HashMap};
use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rocewell_config::{Access, AccessKey, Bucket, BucketName, Config, Name, Size};
use rocewell_objects::{self as store, Catalog, Limits, StoreError, Transfers, Usage};
use rocewell_volume::{OpenError, Place};
use tokio::task::JoinHandle;
use uuid::Uuid;

use crate::appliance::Appliance;
use crate::inventory::{self, Owner, Resource};
use crate::process::Handle;
use crate::state::StateError;
use crate::{blocking, secrets};

const OPEN_RETRY: Duration = Duration::from_secs(1);
/// For a bucket that has just been removed, or whose process has just been killed.
const CLOSING_PATIENCE: Duration = Duration::from_secs(5);
const CLOSING_POLL: Duration = Duration::from_millis(10);

#[derive(Debug, PartialEq)]
pub enum BucketState {
    Opening,
    Online,
    Offline { reason: String },
}

#[derive(Debug, thiserror::Error)]
enum BucketError {
    #[error(transparent)]
    Place(#[from] OpenError),
    #[error(transparent)]
    Store(#[from] StoreError),
    #[error("its identity is not saved: {0}")]
    State(#[from] StateError),
    #[error("cannot start a thread: {0}")]
    Thread(#[from] io::Error),
}

#[derive(Default)]
pub struct Objects {
    pub catalog: Arc<Catalog>,
    pub transfers: Arc<Transfers>,
    /// Whether the rest follows from the present config.
    pub is_current: bool,
    buckets: BTreeMap<BucketName, BucketState>,
    /// Each key's secret, or why it has none.
    secrets: HashMap<Name, Result<String, String>>,
}

impl Objects {
    pub fn state(&self, bucket: &Bucket) -> &BucketState {
        self.buckets.get(&bucket.name).unwrap_or(&BucketState::Opening)
    }

    /// Whether every bucket is online, or known not to be.
    pub fn have_opened(&self) -> bool {
        self.is_current && self.buckets.values().all(|state| *state != BucketState::Opening)
    }

    /// Why nothing can be signed with the key, if that is so.
    pub fn fault(&self, key: &AccessKey) -> Option<&String> {
        self.secrets.get(&key.id)?.as_ref().err()
    }

    /// Has them read again.
    pub fn forget_secrets(&mut self) {
        self.secrets.clear();
        self.is_current = false;
    }

    fn follow_keys(&mut self, config: &Config) {
        let mut old = std::mem::take(&mut self.secrets);
        let mut keys = HashMap::new();
        for key in &config.access_keys {
            let secret = old.remove(&key.id).unwrap_or_else(|| {
                let secret = secrets::read(config, key).map_err(|error| error.to_string());
                secret.inspect_err(|error| log::error!("access key {} cannot be used: {error}", key.id))
            });
            if let Ok(secret) = secret.clone() {
                let buckets =
                    key.buckets.iter().map(|(name, access)| (name.to_string(), *access == Access::ReadWrite));
                keys.insert(key.id(), store::AccessKey { secret, buckets: buckets.collect() });
            }
            self.secrets.insert(key.id.clone(), secret);
        }
        self.transfers.configure(limits(&config.transfers), keys.keys().cloned().collect());
        self.catalog.set_keys(keys);
    }

    fn set_state(&mut self, name: &BucketName, state: BucketState) {
        match &state {
            _ if self.buckets.get(name) == Some(&state) => {}
            BucketState::Opening => {}
            BucketState::Online => log::info!("bucket {name} is online"),
            BucketState::Offline { reason } => log::warn!("bucket {name} is offline: {reason}"),
        }
        self.buckets.insert(name.clone(), state);
    }
}

fn limits(table: &rocewell_config::Transfers) -> Limits {
    let usage = |sessions: u32, channels: u32, Size(staging_bytes)| Usage {
        sessions: sessions.into(),
        channels: channels.into(),
        staging_bytes,
    };
    Limits {
        overall: usage(table.max_sessions, table.max_channels, table.max_staging),
        per_key: usage(table.max_sessions_per_key, table.max_channels_per_key, table.max_staging_per_key),
        session_timeout: Duration::from_secs(table.session_timeout_seconds.into()),
        channel_idle: Duration::from_secs(table.channel_idle_seconds.into()),
    }
}

/// Keeps a task for each bucket, which tries until it has opened it.
pub struct Openers {
    appliance: Handle,
    running: Vec<(Bucket, JoinHandle<()>)>,
}

impl Openers {
    pub fn new(appliance: Handle) -> Self {
        Self { appliance, running: Vec::new() }
    }

    pub fn follow(&mut self, Appliance { config, objects, .. }: &mut Appliance) {
        if std::mem::replace(&mut objects.is_current, true) {
            return;
        }
        objects.follow_keys(config);
        for (bucket, task) in self.running.extract_if(.., |(running, _)| !config.buckets.contains(running)) {
            task.abort();
            objects.buckets.remove(&bucket.name);
            objects.catalog.remove_bucket(bucket.name.as_str());
        }
        for bucket in &config.buckets {
            if !objects.buckets.contains_key(&bucket.name) {
                objects.set_state(&bucket.name, BucketState::Opening);
                objects.catalog.set_bucket(bucket.name.as_str(), None);
                let opener = Opener { bucket: bucket.clone(), appliance: self.appliance.clone() };
                self.running.push((bucket.clone(), tokio::spawn(opener.run())));
            }
        }
    }
}

struct Opener {
    bucket: Bucket,
    appliance: Handle,
}

impl Opener {
    async fn run(self) {
        while let Some(Err(error)) = self.attempt().await {
            let state = BucketState::Offline { reason: error.to_string() };
            self.if_current(|appliance, bucket| appliance.objects.set_state(&bucket.name, state)).await;
            tokio::time::sleep(OPEN_RETRY).await;
        }
    }

    /// `None` once the bucket has left the config.
    async fn attempt(&self) -> Option<Result<(), BucketError>> {
        let (root, known) = self
            .if_current(|appliance, bucket| {
                // No path is beneath the empty one.
                let root =
                    || inventory::data_dir_of(&appliance.config, &bucket.path).cloned().unwrap_or_default();
                let is_confined = bucket.owner(&appliance.file) == Owner::Api;
                (is_confined.then(root), appliance.state.buckets.get(&bucket.path).copied())
            })
            .await?;
        let path = self.bucket.path.clone();
        let opened = match blocking::spawn(move || open(root, path, known)) {
            Ok(answer) => answer.await.ok()?,
            Err(error) => Err(error.into()),
        };
        match opened {
            Ok(opened) => self.if_current(|appliance, bucket| serve(appliance, bucket, opened)).await,
            Err(error) => Some(Err(error)),
        }
    }

    /// A call may still be in the queue when its bucket is removed or changed.
    async fn if_current<T: Send + 'static>(
        &self,
        call: impl FnOnce(&mut Appliance, &Bucket) -> T + Send + 'static,
    ) -> Option<T> {
        let bucket = self.bucket.clone();
        self.appliance
            .call(move |appliance| {
                appliance.config.buckets.contains(&bucket).then(|| call(appliance, &bucket))
            })
            .await
    }
}

fn open(root: Option<PathBuf>, path: PathBuf, known: Option<Uuid>) -> Result<store::Bucket, BucketError> {
    let place = root.map_or_else(|| Place::anywhere(&path), |root| Place::beneath(&root, &path))?;
    let start = Instant::now();
    loop {
        match store::Bucket::open(place.directory(known.is_none())?, known) {
            Err(StoreError::Busy) if start.elapsed() < CLOSING_PATIENCE => std::thread::sleep(CLOSING_POLL),
            opened => return Ok(opened?),
        }
    }
}

/// Its identity is saved first, so that a directory that is later unmounted is not taken for an empty bucket.
fn serve(
    appliance: &mut Appliance,
    Bucket { name, path }: &Bucket,
    opened: store::Bucket,
) -> Result<(), BucketError> {
    let mut next = appliance.state.clone();
    next.buckets.insert(path.clone(), opened.id());
    appliance.state.commit(next, &appliance.config.state_dir)?;
    let opened = Arc::new(opened);
    appliance.objects.catalog.set_bucket(name.as_str(), Some(opened.clone()));
    appliance.objects.set_state(name, BucketState::Online);
    let swept = name.clone();
    let sweep = move || match opened.sweep() {
        Ok(0) => {}
        Ok(count) => {
            log::info!("bucket {swept} had {count} files of unfinished requests, which are now deleted")
        }
        Err(error) => log::warn!("bucket {swept} may still have files of unfinished requests: {error}"),
    };
    if let Err(error) = blocking::spawn(sweep) {
        log::warn!("bucket {name} was not swept: {error}");
    }
    Ok(())
}
