//! Deletes a bucket with its objects. Renaming the label decides it; whoever then finds that name finishes the work.

use std::ffi::OsStr;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::Ordering;

use rustix::fs::{self, AtFlags};
use rustix::io::Errno;
use uuid::Uuid;

use super::directory::{self, LABEL, LABEL_DRAFT, LABEL_PURGED, names, open_directory};
use super::location::{RESCUED, RESCUED_DRAFT};
use super::sweep::UNNAMED;
use super::{Bucket, Loss, Result, StoreError, bodies, cannot, index};

/// `data/XX/ID`.
const DEPTH_MAX: usize = 2;

/// The locked directory of a bucket that is never to be served again.
pub struct Purge(pub(super) OwnedFd);

impl Bucket {
    /// Requests that are under way fail.
    pub fn begin_purge(&self) -> Result<Purge> {
        self.index.verify()?;
        let purge = Purge::decide(self.index.directory().try_clone().map_err(cannot("hold the directory"))?);
        purge.inspect(|_| {
            self.index.lose(Loss::Purged);
            self.bodies.is_closed.store(true, Ordering::Release);
        })
    }
}

impl Purge {
    /// For a bucket that is not open, and may be damaged, or being purged already.
    pub fn begin_purge(directory: OwnedFd, id: Uuid) -> Result<Self> {
        match directory::open(&directory, Some(id)) {
            Err(StoreError::Lost(Loss::Purged)) => Ok(Self(directory)),
            label => label.and_then(|_| Self::decide(directory)),
        }
    }

    fn decide(directory: OwnedFd) -> Result<Self> {
        let rename = fs::renameat(&directory, LABEL, &directory, LABEL_PURGED);
        rename.map_err(cannot("rename bucket.json")).map(|()| Self(directory))
    }

    /// All but the label.
    pub fn erase(&self) -> Result<()> {
        erase(&self.0)
    }

    /// After [`Self::erase`], and once nothing remembers the bucket. The directory, which has this `name`, stays if
    /// it holds other files or is a mount point.
    pub fn remove(self, name: &OsStr) -> Result<()> {
        let labels = [LABEL_PURGED, LABEL_DRAFT];
        labels.iter().try_for_each(|label| remove(&self.0, label, 0)).map_err(cannot("delete the label"))?;
        _ = open_directory(&self.0, "..").and_then(|parent| fs::unlinkat(parent, name, AtFlags::REMOVEDIR));
        Ok(())
    }
}

/// Only what a bucket puts in its directory.
pub(super) fn erase(directory: &OwnedFd) -> Result<()> {
    let work = || {
        // The label's name must be durable before anything goes.
        fs::fsync(directory)?;
        for name in [index::FILE, RESCUED, RESCUED_DRAFT, bodies::DIRECTORY, UNNAMED] {
            remove(directory, name, DEPTH_MAX)?;
        }
        fs::fsync(directory)
    };
    work().map_err(cannot("delete the bucket's files"))
}

pub(super) fn remove(parent: &impl AsFd, name: &str, depth: usize) -> Result<(), Errno> {
    let outcome = match fs::unlinkat(parent, name, AtFlags::empty()) {
        Err(Errno::ISDIR) if depth > 0 => open_directory(parent, name).and_then(|directory| {
            names(&directory)?.iter().try_for_each(|name| remove(&directory, name, depth - 1))?;
            fs::unlinkat(parent, name, AtFlags::REMOVEDIR)
        }),
        outcome => outcome,
    };
    if outcome == Err(Errno::NOENT) { Ok(()) } else { outcome }
}
