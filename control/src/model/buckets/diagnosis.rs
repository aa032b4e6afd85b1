//! What is wrong with a bucket, and what the operator can do about it.

use std::io;

use rocewell_boundary::Diagnosis;
use rocewell_config::{Bucket, Layout};
use rocewell_objects::{HealthIssue, INDEX, LABEL, Loss, RESCUED, StoreError};
use rocewell_volume::OpenError;

use crate::model::appliance::ChangeError;
use crate::model::state::{StateError, UNSAVED_CURE};

const FREE_SPACE: &str = "delete objects, or make room on its filesystem";
const REPAIR_DISK: &str = "see the kernel's log, and repair its filesystem or replace its disk";

#[derive(Debug, thiserror::Error)]
pub enum BucketError {
    #[error(transparent)]
    Place(#[from] OpenError),
    #[error(transparent)]
    Store(#[from] StoreError),
    #[error("its identity is not saved: {0}")]
    State(#[from] StateError),
    #[error("its objects are deleted, but it is not: {0}")]
    Removal(ChangeError),
    #[error("it has objects")]
    NotEmpty,
    #[error("its directory is empty now, as it is when a disk is not mounted")]
    Emptied,
    #[error("cannot start a thread: {0}")]
    Thread(#[from] io::Error),
}

/// It can block if the error is the bucket's disk's.
pub fn diagnose(error: &BucketError, bucket: &Bucket) -> Diagnosis {
    let cure = match error {
        BucketError::Store(StoreError::IsStore) => {
            "leave out layout = \"files\", or choose another path".into()
        }
        BucketError::Place(OpenError::File { .. }) | BucketError::Store(_)
            if bucket.layout == Layout::Files =>
        {
            format!("mount or restore {}, and let the appliance's user read it", bucket.path.display())
        }
        BucketError::Emptied => {
            format!("mount it; `rocewell bucket accept {}` serves it as it is", bucket.name)
        }
        BucketError::NotEmpty => "delete them first".into(),
        BucketError::Removal(ChangeError::Refused(_) | ChangeError::Declared(..)) => {
            "take the bucket, and the rights that name it, out of the config file, and reload".into()
        }
        BucketError::Place(OpenError::File { source, .. }) => cure_of_io(source, bucket),
        BucketError::Place(_) => "give the bucket a directory inside data_dirs, reached by no link".into(),
        BucketError::Store(error) => cure(error, bucket),
        BucketError::State(_) | BucketError::Removal(_) => UNSAVED_CURE.into(),
        BucketError::Thread(_) => "raise the limit on tasks or on memory".into(),
    };
    Diagnosis::new(error, cure)
}

pub fn diagnose_health(issue: &HealthIssue) -> Diagnosis {
    let cure = match issue {
        HealthIssue::Full => FREE_SPACE,
        HealthIssue::Failing(_) | HealthIssue::Stalled => REPAIR_DISK,
        HealthIssue::Unreadable { .. } => {
            "restore that file from a backup, or replace or delete its object, which the log names"
        }
    };
    Diagnosis::new(issue, cure)
}

pub fn at_quota() -> Diagnosis {
    Diagnosis::new(
        "it is at its quota, with under 1% left",
        "delete objects, abort unfinished uploads, or raise its quota",
    )
}

fn restore_directory(Bucket { name, path, .. }: &Bucket) -> String {
    format!(
        "mount or restore {}, or move it back; `rocewell bucket accept {name}` serves whichever bucket is there, or \
         an empty one",
        path.display()
    )
}

fn cure_of_io(error: &io::Error, bucket: &Bucket) -> String {
    match error.kind() {
        io::ErrorKind::NotFound | io::ErrorKind::NotADirectory => restore_directory(bucket),
        io::ErrorKind::PermissionDenied | io::ErrorKind::ReadOnlyFilesystem => {
            format!("let the appliance's user write in {}", bucket.path.display())
        }
        io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => "make room on its filesystem".into(),
        _ => REPAIR_DISK.into(),
    }
}

fn cure(error: &StoreError, bucket: &Bucket) -> String {
    let (accept, rescued) = (format!("`rocewell bucket accept {}`", bucket.name), bucket.path.join(RESCUED));
    let lacks = |name| !bucket.path.join(name).exists();
    let move_back = format!("the latest index is saved: mv {:?} {:?}", rescued, bucket.path.join(INDEX));
    match error {
        StoreError::Io { source, .. } => cure_of_io(source, bucket),
        StoreError::Lost(Loss::Unreachable(errno)) => cure_of_io(&(*errno).into(), bucket),
        StoreError::NoRoomToMigrate => {
            "make room on its filesystem; the bucket is unchanged, so the earlier version can still empty it"
                .into()
        }
        StoreError::Format(_) => "run the version that wrote it".into(),
        StoreError::NotEmpty(_) => {
            "to serve its files as they are, set layout = \"files\"; otherwise choose an empty directory"
                .into()
        }
        StoreError::Exists => "serve its objects with --existing, or choose another path".into(),
        StoreError::Absent => "mount or restore it, or leave out --existing".into(),
        StoreError::Replaced | StoreError::Lost(Loss::Directory) => restore_directory(bucket),
        StoreError::Lost(Loss::Purged) => "wait until it has gone".into(),
        StoreError::Unrescued(_) => format!(
            "do not stop or restart the appliance, which has the only copy; let it write {}",
            rescued.display()
        ),
        StoreError::Unmarked => format!(
            "put back the directory data that goes with index.redb; {accept} serves the bucket as it is"
        ),
        _ if error.is_full() => "make room on its filesystem".into(),
        _ if rescued.exists() && lacks(LABEL) => {
            format!("{move_back} && rocewell bucket accept {}", bucket.name)
        }
        _ if rescued.exists() => move_back,
        StoreError::Busy => "stop the other user of the directory, or let its downloads end".into(),
        StoreError::Unlabelled | StoreError::Lost(Loss::Entry(LABEL)) if lacks(LABEL) && !lacks(INDEX) => {
            format!("put {LABEL} back, or {accept} writes a new one and keeps the objects")
        }
        StoreError::Unlabelled => format!(
            "restore {LABEL} and {INDEX} from a backup; or move the directory away, and {accept} starts an empty bucket"
        ),
        StoreError::Stale => format!(
            "put back the latest index.redb, or the latest copy of the directory; {accept} serves this one, without \
             the later changes"
        ),
        _ => format!(
            "put it back, or restore it from a backup; or move the directory away, and {accept} starts an empty bucket"
        ),
    }
}
