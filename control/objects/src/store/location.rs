//! Whether a bucket's path still leads to the files that it has open. If not, what it stores is gone at the next
//! opening.

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use rustix::fs::{self, AtFlags, OFlags, Stat};
use rustix::io::Errno;

use super::directory::{LABEL, open_file};
use super::{bodies, index};

/// The copy of an index that lost its name while it was open.
pub const RESCUED: &str = "index.redb.rescued";
pub const RESCUED_DRAFT: &str = "index.redb.rescued.new";

/// Why an open bucket serves no more.
#[derive(Clone, Copy, Debug, PartialEq, thiserror::Error)]
pub enum Loss {
    #[error("its directory was moved, deleted or replaced")]
    Directory,
    #[error("{0} was deleted or replaced")]
    Entry(&'static str),
    #[error("index.redb was shortened or overwritten")]
    Overwritten,
    #[error("cannot reach its directory: {0}")]
    Unreachable(Errno),
    #[error("it is being deleted")]
    Purged,
}

pub struct Location {
    pub directory: OwnedFd,
    path: PathBuf,
    own: Stat,
    entries: [(&'static str, Stat); 3],
    rescuing: Mutex<()>,
}

fn require_same(found: Result<Stat, Errno>, held: &Stat, loss: Loss) -> Result<(), Loss> {
    match found {
        Ok(found) if (found.st_dev, found.st_ino) == (held.st_dev, held.st_ino) => Ok(()),
        Ok(_) | Err(Errno::NOENT | Errno::NOTDIR) => Err(loss),
        Err(errno) => Err(Loss::Unreachable(errno)),
    }
}

impl Location {
    pub fn new(directory: OwnedFd, path: &Path, index: &File, data: &File) -> Result<Self, Errno> {
        let label = fs::statat(&directory, LABEL, AtFlags::SYMLINK_NOFOLLOW)?;
        let entries =
            [(LABEL, label), (bodies::DIRECTORY, fs::fstat(data)?), (index::FILE, fs::fstat(index)?)];
        let own = fs::fstat(&directory)?;
        Ok(Self { directory, path: path.into(), own, entries, rescuing: Mutex::default() })
    }

    /// After the label has been written anew.
    pub fn adopt_label(&mut self) -> Result<(), Errno> {
        fs::statat(&self.directory, LABEL, AtFlags::SYMLINK_NOFOLLOW).map(|label| self.entries[0].1 = label)
    }

    pub fn verify(&self) -> Result<(), Loss> {
        require_same(fs::stat(&self.path), &self.own, Loss::Directory)?;
        self.entries.iter().try_for_each(|entry| self.require(entry))
    }

    fn require(&self, (name, held): &(&'static str, Stat)) -> Result<(), Loss> {
        require_same(fs::statat(&self.directory, *name, AtFlags::SYMLINK_NOFOLLOW), held, Loss::Entry(name))
    }

    /// Has `copy` fill [`RESCUED`], if the index has lost its name and its bodies have not, whatever else is lost.
    pub fn rescue(&self, copy: impl FnOnce(&mut File) -> io::Result<()>) -> io::Result<()> {
        let [_, data, index] = &self.entries;
        if self.require(index) != Err(Loss::Entry(index::FILE)) || self.require(data).is_err() {
            return Ok(());
        }
        let (directory, _alone) = (&self.directory, self.rescuing.lock());
        let mut draft = open_file(directory, RESCUED_DRAFT, OFlags::WRONLY | OFlags::CREATE | OFlags::TRUNC)?;
        copy(&mut draft)
            .and_then(|()| draft.sync_all())
            .inspect_err(|_| _ = fs::unlinkat(directory, RESCUED_DRAFT, AtFlags::empty()))?;
        fs::renameat(directory, RESCUED_DRAFT, directory, RESCUED)?;
        Ok(fs::fsync(directory)?)
    }
}
