//! One bucket in one directory. A call can block, unless it says otherwise or gives a [`Pending`].
//!
//! A body is a file with a name of our choosing, which never changes once it is written. Keys live only in the
//! index, so none can reach outside. A change is durable in this order: the body, its directory entry, the index.
//! A crash can therefore leave a body that nothing names, and never a name without its body. A small object has no
//! file, and is in the index itself.

mod bodies;
mod cache;
mod change;
mod commits;
mod copies;
mod directory;
mod draft;
mod health;
mod index;
mod index_file;
mod leases;
mod listing;
mod location;
mod marks;
mod migration;
mod objects;
mod purge;
mod queue;
mod reader;
mod records;
mod settings;
mod sweep;
#[cfg(test)]
mod tests;
mod uploads;
mod usage;

use std::io;
use std::os::fd::OwnedFd;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use tokio::sync::Semaphore;
use uuid::Uuid;

use self::bodies::Bodies;
use self::commits::Committer;
pub use self::commits::{Closure, Pending};
use self::copies::Links;
pub use self::directory::LABEL;
pub use self::draft::{Draft, NewObject, Sealed};
pub use self::health::{HealthIssue, STALL};
pub use self::index::FILE as INDEX;
use self::index::Index;
use self::leases::Leases;
pub use self::listing::{Page, Query};
pub use self::location::{Loss, RESCUED};
pub use self::purge::Purge;
use self::queue::Queue;
pub use self::reader::Reader;
pub use self::records::{Headers, Object, Part, Summary, Tags, Upload, now};
pub use self::sweep::Swept;
pub use self::uploads::Parts;
pub use self::usage::BucketUsage;
use self::usage::Ledger;

/// How many threads may write one bucket's bodies for HTTP, so that a slow disk leaves threads for the others.
const WRITERS_MAX: usize = 64;

type Result<T, E = StoreError> = std::result::Result<T, E>;
/// Of a change that its condition may refuse.
type Verdict<T, E> = Result<Result<T, E>>;

#[derive(Debug, thiserror::Error)]
pub enum StoreError {
    #[error("cannot {action}: {source}")]
    Io { action: &'static str, source: io::Error },
    #[error("its index: {0}")]
    Index(redb::Error),
    #[error("it is in use by another bucket or process")]
    Busy,
    #[error("{0} is damaged or missing")]
    Damaged(&'static str),
    #[error("it has format {0}, and this version reads formats 1 to {FORMAT}", FORMAT = directory::FORMAT)]
    Format(u32),
    #[error("the directory is not a bucket, and is not empty: it holds {0:?}")]
    NotEmpty(String),
    #[error("the directory no longer holds the bucket that was served from it")]
    Replaced,
    #[error("bucket.json is missing, and the directory is not empty")]
    Unlabelled,
    #[error("index.redb is not the bucket's latest")]
    Stale,
    #[error("the directory data was emptied or replaced")]
    Unmarked,
    #[error(transparent)]
    Lost(#[from] Loss),
    #[error("index.redb was deleted or replaced, and the open file cannot be saved: {0}")]
    Unrescued(io::Error),
    #[error("the directory holds a bucket already")]
    Exists,
    #[error("the directory holds no bucket")]
    Absent,
    #[error(
        "the bucket's quota is {quota} bytes, of which {used} are in use, and this needs {wanted} more; delete \
         objects, abort unfinished uploads, or raise the quota"
    )]
    OverQuota { quota: u64, used: u64, wanted: u64 },
    #[error("it has format 1, and its disk lacks the {} MiB that migrating it needs", migration::ROOM_BYTES >> 20)]
    NoRoomToMigrate,
    #[error("the bucket is being deleted")]
    Closed,
    #[error("the directory holds a bucket of the layout store")]
    IsStore,
    #[error("the appliance may not read this file")]
    Forbidden,
    #[error("the file is being written; try again when that is over")]
    Changing,
}

impl StoreError {
    pub fn is_full(&self) -> bool {
        let (Self::Io { source, .. } | Self::Index(redb::Error::Io(source))) = self else { return false };
        matches!(source.kind(), io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded)
    }

    /// The same failure, for each change of a commit.
    fn for_another(&self) -> Self {
        let kind = if self.is_full() { io::ErrorKind::StorageFull } else { io::ErrorKind::Other };
        match self {
            Self::Lost(loss) => Self::Lost(*loss),
            _ => cannot("commit")(io::Error::new(kind, self.to_string())),
        }
    }
}

pub(crate) fn cannot<E: Into<io::Error>>(action: &'static str) -> impl FnOnce(E) -> StoreError {
    move |source| StoreError::Io { action, source: source.into() }
}

/// What is remembered of a bucket outside its directory.
#[derive(Clone, Copy)]
pub struct Expected<'a> {
    pub path: &'a Path,
    /// Without it any bucket will do, and an empty directory becomes one.
    pub id: Option<Uuid>,
    /// A directory for a second mark, by which an older copy of the whole bucket is known.
    pub state_marker: Option<&'a Path>,
    /// Whether any bucket will do even so, also with an index that is not the latest, or without its label.
    pub is_accepted: bool,
}

pub struct Bucket {
    label: directory::Label,
    index: Arc<Index>,
    bodies: Arc<Bodies>,
    leases: Arc<Leases>,
    ledger: Arc<Ledger>,
    links: Links,
    is_swept: AtomicBool,
    pub(crate) writers: Arc<Semaphore>,
    /// Last, so that it is what closes the index.
    queue: Queue,
}

impl Bucket {
    pub fn open(directory: OwnedFd, expected: Expected<'_>) -> Result<Self> {
        if expected.is_accepted {
            directory::relabel(&directory, expected.id)?;
        }
        let label = directory::open(&directory, expected.id.filter(|_| !expected.is_accepted))?;
        let bodies = Arc::new(Bodies::open(&directory)?);
        let index = Arc::new(Index::open(directory, &label, bodies.clone(), expected)?);
        let (leases, ledger) = (Leases::new(bodies.clone()), Arc::<Ledger>::default());
        let (cache, settings, links, is_swept) = Default::default();
        let committer = Committer {
            index: index.clone(),
            leases: leases.clone(),
            ledger: ledger.clone(),
            cache,
            settings,
        };
        committer.load()?;
        let (writers, queue) = (Arc::new(Semaphore::new(WRITERS_MAX)), Queue::new(committer));
        Ok(Self { label, index, bodies, leases, ledger, links, is_swept, writers, queue })
    }

    /// Makes a bucket in an empty directory, which still counts as empty until it is opened with the id that this
    /// gives. So the creation is decided by saving that id. The purge is for when that fails.
    pub fn prepare(directory: OwnedFd) -> Result<(Uuid, Purge)> {
        match directory::examine(&directory)? {
            Some(_) => Err(StoreError::Exists),
            None => Ok((directory::draft(&directory)?.id, Purge(directory))),
        }
    }

    /// Of the bucket in the directory, if that can be served or accepted.
    pub fn identify(directory: OwnedFd, path: &Path) -> Result<Uuid> {
        let id = directory::examine(&directory)?.ok_or(StoreError::Absent)?.id;
        match Self::open(directory, Expected { path, id: Some(id), state_marker: None, is_accepted: false }) {
            Ok(_) | Err(StoreError::Stale | StoreError::Unmarked) => Ok(id),
            Err(error) => Err(error),
        }
    }

    /// Whether the bucket's files are in the directory, or it is being made or deleted. It neither locks nor writes.
    pub fn inspect(directory: &OwnedFd, id: Uuid) -> Result<()> {
        directory::inspect(directory, id)
    }

    pub fn id(&self) -> Uuid {
        self.label.id
    }

    /// In milliseconds since 1970.
    pub(crate) fn created(&self) -> u64 {
        self.label.created
    }

    /// For a failure of a body's file in the dataplane's hands.
    pub(crate) fn note(&self, error: &StoreError) {
        self.bodies.failures.note(error);
    }
}
