//! A bucket of the layout `files`: a tree that others write, and that we only read. Every call can block, unless it
//! says otherwise.

mod count;
mod listing;
mod names;
mod root;
#[cfg(test)]
mod tests;
mod version;

use std::os::fd::OwnedFd;
use std::path::Path;
use std::sync::Arc;

use rustix::io::Errno;

use self::count::Count;
use self::names::Names;
use self::root::Root;
use self::version::Status;
use crate::store::{Object, Reader, cannot};
use crate::{HealthIssue, INDEX, LABEL, StoreError};

type Result<T, E = StoreError> = std::result::Result<T, E>;

const KEY_BYTES_MAX: usize = 1024;

pub struct Tree {
    root: Root,
    names: Names,
    count: Count,
}

impl Tree {
    pub fn open(directory: OwnedFd, path: &Path) -> Result<Arc<Self>> {
        let root = Root::new(directory, path).map_err(cannot("open the directory"))?;
        root.verify()?;
        if [LABEL, INDEX].iter().all(|name| root.status(name).is_ok()) {
            return Err(StoreError::IsStore);
        }
        let tree = Arc::new(Self { root, names: Names::default(), count: Count::default() });
        tree.count_if_due();
        Ok(tree)
    }

    /// To be called every second or so. After an error the tree is to be opened again.
    pub fn check(self: &Arc<Self>) -> Result<Option<HealthIssue>> {
        self.root.verify()?;
        self.names.forget_old();
        self.count_if_due();
        Ok(self.count.failure().map(HealthIssue::Failing))
    }

    /// As the directory is that an unmounted filesystem leaves.
    pub fn is_empty(&self) -> Result<bool> {
        let mut entries = self.root.entries("").map_err(cannot("read the directory"))?;
        Ok(entries.next().transpose().map_err(cannot("read the directory"))?.is_none())
    }

    /// In milliseconds since 1970. It does not block.
    pub(crate) fn created(&self) -> u64 {
        self.root.own.created
    }

    pub(crate) fn get(&self, key: &str) -> Result<Option<Reader>> {
        let found = if is_path(key) { self.root.file(key) } else { Err(Errno::NOENT) };
        let file = match found {
            Ok(file) => file,
            // A tree that has gone has not lost a key.
            Err(errno) if root::is_absent(errno) => return Ok(self.root.verify().map(|()| None)?),
            Err(Errno::ACCESS | Errno::PERM) => return Err(StoreError::Forbidden),
            // Its writer has a lease, as Samba and nfsd take.
            Err(Errno::AGAIN) => return Err(StoreError::Changing),
            Err(errno) => return Err(cannot("open the file")(errno)),
        };
        let status =
            Status::settled(&file).map_err(cannot("examine the file"))?.ok_or(StoreError::Changing)?;
        let content_type = mime_guess::from_path(key).first_raw().unwrap_or("application/octet-stream");
        let object = Object::described(status.summary(), vec![("content-type".into(), content_type.into())]);
        Ok(Some(Reader::of_file(key, object, file, move |file| status.verify(file))))
    }
}

/// So that a file has no second spelling, by which a key could leave the prefix that an access key is held to.
fn is_path(key: &str) -> bool {
    !key.contains('\0') && key.split('/').all(|name| !matches!(name, "" | "." | ".."))
}
