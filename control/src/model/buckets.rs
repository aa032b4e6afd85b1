//! Keeps the S3 service's buckets, keys and quotas in step with the config.

mod diagnosis;
pub mod marks;
mod missing;

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rocewell_boundary::{Diagnosis, Requester};
use rocewell_config::{AccessKey, Bucket, BucketName, Config, Name};
use rocewell_objects::{self as store, Budget, Catalog, Served, Transfers, blocking};

pub use self::diagnosis::{BucketError, diagnose, diagnose_health};
pub use self::missing::missing_buckets;
use crate::model::requests::Requests;
use crate::model::{Resource, secrets};

const LAST_CHECK_TIMEOUT: Duration = Duration::from_secs(3);

#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub enum BucketState {
    Opening,
    Online,
    Offline,
    Deleting,
}

#[derive(Clone, Copy, PartialEq)]
pub enum BucketAction {
    /// Serve what is in the directory now.
    Accept,
    /// Delete the bucket with its objects.
    Purge,
    /// The same, unless it has any.
    PurgeIfEmpty,
}

pub enum CommandError {
    NotEmpty,
    Fault(Diagnosis),
}

pub type Outcome = Result<(), CommandError>;
pub type CommandReply = oneshot::Sender<Outcome>;

pub struct BucketCommand {
    pub action: BucketAction,
    pub answer: CommandReply,
}

struct Entry {
    state: BucketState,
    fault: Option<Diagnosis>,
    /// Gives a command to the bucket's task, and says whether there was room.
    submit: Box<dyn Fn(BucketCommand) -> bool + Send>,
}

pub struct Objects {
    pub catalog: Arc<Catalog>,
    pub transfers: Arc<Transfers>,
    pub requests: Arc<Requests>,
    /// Once the S3 service has started.
    pub budget: Option<Arc<Budget>>,
    /// Whether the rest follows from the present config.
    pub is_current: bool,
    buckets: BTreeMap<BucketName, Entry>,
    /// Each key's secret, or why it has none.
    secrets: HashMap<Name, Result<String, String>>,
}

impl Objects {
    pub fn new(requester: Arc<Requester>) -> Self {
        let (catalog, requests) = (Arc::<Catalog>::default(), Arc::<Requests>::default());
        let counting = requests.clone();
        catalog.set_observer(move |record| counting.count(record));
        Self {
            catalog,
            requests,
            budget: None,
            transfers: Arc::new(Transfers::new(requester)),
            is_current: false,
            buckets: BTreeMap::new(),
            secrets: HashMap::new(),
        }
    }

    pub fn state(&self, bucket: &Bucket) -> BucketState {
        self.buckets.get(&bucket.name).map_or(BucketState::Opening, |entry| entry.state)
    }

    /// Why it is offline, or what is wrong although it is online.
    pub fn bucket_fault(&self, bucket: &Bucket) -> Option<&Diagnosis> {
        self.buckets.get(&bucket.name)?.fault.as_ref()
    }

    /// `None` if another command is waiting. One that has not begun when its answer is dropped is not carried out.
    pub fn command(&self, bucket: &Bucket, action: BucketAction) -> Option<oneshot::Receiver<Outcome>> {
        let (answer, outcome) = oneshot::channel();
        (self.buckets.get(&bucket.name)?.submit)(BucketCommand { action, answer }).then_some(outcome)
    }

    /// Whether every bucket is online, or known not to be.
    pub fn have_opened(&self) -> bool {
        self.is_current && self.buckets.values().all(|entry| entry.state != BucketState::Opening)
    }

    /// Why nothing can be signed with the key, if that is so.
    pub fn fault(&self, key: &AccessKey) -> Option<&String> {
        self.secrets.get(&key.id)?.as_ref().err()
    }

    /// As it was last read. A key that has only just been made has its file read now.
    pub fn secret(&self, config: &Config, key: &AccessKey) -> Option<String> {
        self.secrets.get(&key.id).map_or_else(|| secrets::read(config, key).ok(), |read| read.clone().ok())
    }

    /// Has them read again.
    pub fn forget_secrets(&mut self) {
        self.secrets.clear();
        self.is_current = false;
    }

    /// It starts out opening.
    pub fn add(&mut self, name: &BucketName, submit: impl Fn(BucketCommand) -> bool + Send + 'static) {
        let entry = Entry { state: BucketState::Opening, fault: None, submit: Box::new(submit) };
        self.buckets.insert(name.clone(), entry);
        self.requests.add_bucket(name.as_str());
        self.catalog.set_bucket(name.as_str(), None);
    }

    pub fn remove(&mut self, name: &BucketName) {
        self.buckets.remove(name);
        self.catalog.remove_bucket(name.as_str());
        self.requests.remove_bucket(name.as_str());
    }

    pub fn follow_keys(&mut self, config: &Config) {
        let mut old = std::mem::take(&mut self.secrets);
        let mut keys = HashMap::new();
        for key in &config.access_keys {
            let secret = old
                .remove(&key.id)
                .unwrap_or_else(|| secrets::read(config, key).map_err(|error| error.to_string()));
            if let Ok(secret) = secret.clone() {
                keys.insert(key.id(), store::AccessKey { secret, rights: key.buckets.clone().into() });
            }
            self.secrets.insert(key.id.clone(), secret);
        }
        self.transfers.configure(config.transfers.clone(), keys.keys().cloned().collect());
        let logged = config.listeners.iter().filter(|listener| listener.access_log);
        self.requests
            .configure(config.access_keys.iter().map(Resource::id), logged.map(Resource::id).collect());
        self.catalog.set_keys(keys);
    }

    /// For each bucket that is online.
    pub fn follow_quotas(&self, config: &Config) {
        for Bucket { name, quota, .. } in &config.buckets {
            if let Some(bucket) = self.catalog.online(name.as_str()).as_ref().and_then(Served::store) {
                bucket.set_quota(quota.map(|quota| quota.0));
            }
        }
    }

    pub fn set_state(&mut self, name: &BucketName, state: BucketState, fault: Option<Diagnosis>) {
        let fault = fault.or_else(|| self.catalog.is_at_quota(name.as_str()).then(diagnosis::at_quota));
        let Some(entry) = self.buckets.get_mut(name) else { return };
        match (state, &fault) {
            _ if (entry.state, &entry.fault) == (state, &fault) => {}
            (BucketState::Online, None) => log::info!("bucket {name} is online"),
            (BucketState::Deleting, None) => log::info!("bucket {name} is being deleted, with its objects"),
            _ => {}
        }
        (entry.state, entry.fault) = (state, fault);
    }
}

/// An index that has just been deleted would end with this process.
impl Drop for Objects {
    fn drop(&mut self) {
        let check = |bucket: Arc<store::Bucket>| blocking::spawn(move || _ = bucket.check(Instant::now()));
        let checks = Vec::from_iter(self.catalog.open_buckets().into_iter().flat_map(check));
        let deadline = Instant::now() + LAST_CHECK_TIMEOUT;
        checks.iter().for_each(|check| _ = check.recv_deadline(deadline));
    }
}
