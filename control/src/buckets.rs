//! Each bucket has a task, which opens the bucket, watches it, opens it again after a loss, and deletes it.

mod deletion;
mod files;

use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use rocewell_boundary::Diagnosis;
use rocewell_config::{Bucket, Config, Layout};
use rocewell_objects::{
    self as store, Expected, HealthIssue, Loss, STALL, Served, StoreError, Swept, Tree, blocking,
};
use rocewell_volume::Place;
use tokio::sync::mpsc;
use tokio::task::JoinHandle;
use tokio::time::timeout;
use uuid::Uuid;

use crate::handle::Handle;
use crate::model::buckets::{
    BucketAction, BucketCommand, BucketError, BucketState, CommandError, diagnose, diagnose_health, marks,
};
use crate::model::{Appliance, Owner, Resource, inventory};

const INTERVAL: Duration = Duration::from_secs(1);
/// For a bucket that has just been removed, or whose process has just been killed.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(5);
const CLOSING_POLL: Duration = Duration::from_millis(10);

/// Keeps a task for each bucket.
pub struct BucketTasks {
    appliance: Handle,
    running: Vec<(Bucket, JoinHandle<()>)>,
}

impl BucketTasks {
    pub fn new(appliance: Handle) -> Self {
        Self { appliance, running: Vec::new() }
    }

    pub fn follow(&mut self, Appliance { config, objects, .. }: &mut Appliance) {
        if std::mem::replace(&mut objects.is_current, true) {
            return;
        }
        objects.follow_keys(config);
        for (bucket, task) in self.running.extract_if(.., |(running, _)| !is_declared(config, running)) {
            task.abort();
            objects.remove(&bucket.name);
        }
        objects.follow_quotas(config);
        marks::forget_all_but(config);
        for bucket in &config.buckets {
            if self.running.iter().all(|(running, _)| !is_same(running, bucket)) {
                let (commands, queue) = mpsc::channel(1);
                objects.add(&bucket.name, move |command| commands.try_send(command).is_ok());
                let appliance = self.appliance.clone();
                let task = BucketTask { bucket: bucket.clone(), appliance, open: None };
                self.running.push((bucket.clone(), tokio::spawn(task.run(queue))));
            }
        }
    }
}

/// Its quota and its labels can change while it is open.
fn is_same(one: &Bucket, other: &Bucket) -> bool {
    (&one.name, &one.path, one.layout) == (&other.name, &other.path, other.layout)
}

pub fn is_declared(config: &Config, bucket: &Bucket) -> bool {
    config.buckets.iter().any(|declared| is_same(declared, bucket))
}

struct BucketTask {
    bucket: Bucket,
    appliance: Handle,
    open: Option<Open>,
}

/// The catalog owns it, and has a thread close it.
#[derive(Clone)]
enum Open {
    Store(Weak<store::Bucket>),
    Files(Weak<Tree>),
}

impl Open {
    fn upgrade(&self) -> Option<Served> {
        match self {
            Self::Store(bucket) => bucket.upgrade().map(Served::Store),
            Self::Files(tree) => tree.upgrade().map(Served::Files),
        }
    }
}

/// What the appliance knows of the bucket.
struct BucketLocation {
    root: Option<PathBuf>,
    path: PathBuf,
    id: Option<Uuid>,
    state_marker: PathBuf,
}

impl BucketLocation {
    fn place(&self) -> Result<Place, BucketError> {
        let beneath = |root: &PathBuf| Place::beneath(root, &self.path);
        Ok(self.root.as_ref().map_or_else(|| Place::anywhere(&self.path), beneath)?)
    }
}

struct TaskError {
    error: BucketError,
    fault: Diagnosis,
}

impl TaskError {
    /// It can block, as [`diagnose`] can.
    fn new(error: BucketError, bucket: &Bucket) -> Self {
        Self { fault: diagnose(&error, bucket), error }
    }
}

impl From<TaskError> for CommandError {
    fn from(TaskError { error, fault }: TaskError) -> Self {
        if let BucketError::NotEmpty = error { Self::NotEmpty } else { Self::Fault(fault) }
    }
}

/// Each method gives `None` once the bucket has left the config.
impl BucketTask {
    async fn run(mut self, mut commands: mpsc::Receiver<BucketCommand>) {
        let mut command = None;
        while self.step(command).await.is_some() {
            command =
                timeout(INTERVAL, commands.recv()).await.ok().flatten().filter(|it| !it.answer.is_closed());
        }
    }

    async fn step(&mut self, command: Option<BucketCommand>) -> Option<()> {
        let answer = match command {
            Some(BucketCommand { action: BucketAction::Accept, answer }) => Some(answer),
            Some(BucketCommand { action, answer }) => return self.purge(action, Some(answer)).await,
            None => None,
        };
        let outcome = match self.open.clone() {
            Some(open) => self.watch(open).await?,
            None if self.bucket.layout == Layout::Files => self.attempt_files(answer.is_some()).await?,
            None => self.attempt(answer.is_some()).await?,
        };
        match outcome.as_ref().map_err(|failure| (&failure.error, &failure.fault)) {
            Ok(()) => {}
            Err((BucketError::Store(StoreError::Lost(Loss::Purged)), _)) => {
                return self.purge(BucketAction::Purge, None).await;
            }
            Err((_, fault)) => self.report(BucketState::Offline, Some(fault.clone())).await?,
        }
        _ = answer.map(|answer| answer.send(outcome.map_err(CommandError::from)));
        Some(())
    }

    async fn attempt(&mut self, is_accepted: bool) -> Option<Result<(), TaskError>> {
        let known = self.location().await?;
        let open = move || {
            let (id, place) = (known.id, known.place()?);
            let expected =
                Expected { path: &known.path, id, state_marker: Some(&known.state_marker), is_accepted };
            let opened = with_directory(&place, is_accepted || id.is_none(), |directory| {
                store::Bucket::open(directory, expected)
            });
            // A download from before a loss holds the lock. What can be put right meanwhile is told first.
            if let (Err(BucketError::Store(StoreError::Busy)), Some(id), false) = (&opened, id, is_accepted) {
                store::Bucket::inspect(&place.directory(false)?, id)?;
            }
            opened
        };
        let opened = match self.on_disk(open).await? {
            Ok(opened) => Arc::new(opened),
            Err(failure) => return Some(Err(failure)),
        };
        let open = Open::Store(Arc::downgrade(&opened));
        let served = self.if_current(|appliance, bucket| serve(appliance, bucket, opened)).await?;
        Some(served.map(|()| self.open = Some(open)).map_err(|error| TaskError::new(error, &self.bucket)))
    }

    async fn watch(&mut self, open: Open) -> Option<Result<(), TaskError>> {
        let open = open.upgrade()?;
        let check = move || match open {
            Served::Store(bucket) => Ok(bucket.check(Instant::now())?),
            Served::Files(tree) => Ok(tree.check()?),
        };
        let outcome = {
            let mut check = std::pin::pin!(self.on_disk(check));
            match timeout(STALL, &mut check).await {
                Ok(outcome) => outcome?,
                Err(_) => {
                    self.report(BucketState::Online, Some(diagnose_health(&HealthIssue::Stalled))).await?;
                    check.await?
                }
            }
        };
        let fault = match outcome {
            Ok(issue) => issue.as_ref().map(diagnose_health),
            Err(TaskError { error: BucketError::Thread(_), fault }) => Some(fault),
            Err(failure @ TaskError { error: BucketError::Store(StoreError::Unrescued(_)), .. }) => {
                return Some(Err(failure));
            }
            Err(failure) => return self.close().await.map(|()| Err(failure)),
        };
        if let Some(Served::Files(tree)) = self.open.as_ref().and_then(Open::upgrade) {
            self.notice_files(tree).await?;
        }
        self.report(BucketState::Online, fault).await.map(Ok)
    }

    async fn close(&mut self) -> Option<()> {
        self.open = None;
        self.if_current(|appliance, bucket| appliance.objects.catalog.set_bucket(bucket.name.as_str(), None))
            .await
    }

    async fn report(&self, state: BucketState, fault: Option<Diagnosis>) -> Option<()> {
        self.if_current(move |appliance, bucket| appliance.objects.set_state(&bucket.name, state, fault))
            .await
    }

    async fn location(&self) -> Option<BucketLocation> {
        self.if_current(|appliance, bucket| {
            let is_confined = bucket.owner(&appliance.file) == Owner::Api;
            BucketLocation {
                root: is_confined.then(|| inventory::confinement(&appliance.config, &bucket.path)),
                path: bucket.path.clone(),
                id: appliance.state.buckets.get(&bucket.path).copied(),
                state_marker: marks::of(&appliance.config, bucket),
            }
        })
        .await
    }

    async fn on_disk<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> Result<T, BucketError> + Send + 'static,
    ) -> Option<Result<T, TaskError>> {
        let bucket = self.bucket.clone();
        match blocking::spawn(move || work().map_err(|error| TaskError::new(error, &bucket))) {
            Ok(answer) => answer.await.ok(),
            Err(error) => Some(Err(TaskError::new(error.into(), &self.bucket))),
        }
    }

    /// A call may still be in the queue when its bucket is removed or changed.
    async fn if_current<T: Send + 'static>(
        &self,
        call: impl FnOnce(&mut Appliance, &Bucket) -> T + Send + 'static,
    ) -> Option<T> {
        let bucket = self.bucket.clone();
        let call = move |it: &mut Appliance| is_declared(&it.config, &bucket).then(|| call(it, &bucket));
        self.appliance.call(call).await
    }
}

/// Waits for an earlier user of the directory to close it.
pub fn with_directory<T>(
    place: &Place,
    may_be_made: bool,
    work: impl Fn(OwnedFd) -> Result<T, StoreError>,
) -> Result<T, BucketError> {
    let start = Instant::now();
    loop {
        match work(place.directory(may_be_made)?) {
            Err(StoreError::Busy) if start.elapsed() < CLOSE_TIMEOUT => std::thread::sleep(CLOSING_POLL),
            outcome => return Ok(outcome?),
        }
    }
}

/// Its identity is saved first, so that a directory that is later unmounted is not taken for an empty bucket.
fn serve(appliance: &mut Appliance, bucket: &Bucket, opened: Arc<store::Bucket>) -> Result<(), BucketError> {
    let Bucket { name, path, .. } = bucket;
    let mut next = appliance.state.clone();
    next.buckets.insert(path.clone(), opened.id());
    appliance.save_identities(next, &[opened.id()].into())?;
    opened.set_quota(Bucket::find(&appliance.config, name.as_str()).and_then(|now| Some(now.quota?.0)));
    appliance.objects.catalog.set_bucket(name.as_str(), Some(Served::Store(opened.clone())));
    appliance.objects.set_state(name, BucketState::Online, None);
    let swept = bucket.clone();
    if let Err(error) = blocking::spawn(move || sweep(opened, &swept)) {
        log::warn!("bucket {name} was not swept: {error}");
    }
    Ok(())
}

fn sweep(opened: Arc<store::Bucket>, Bucket { name, path, .. }: &Bucket) {
    let Swept { deleted, set_aside } = match opened.sweep() {
        Ok(swept) => swept,
        Err(error) => {
            return log::warn!("bucket {name} may still have files of unfinished requests: {error}");
        }
    };
    if deleted > 0 {
        log::info!("bucket {name} had {deleted} files of unfinished requests, which are now deleted");
    }
    if set_aside > 0 {
        let aside = path.join("unnamed");
        log::warn!("bucket {name} had {set_aside} files that its index does not name; they are in {aside:?}");
    }
}
