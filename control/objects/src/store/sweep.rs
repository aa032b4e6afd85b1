//! Clears away the bodies that nothing names.
//!
//! One is deleted only if the index has recorded the opening that wrote it. Any other may be named by a later index
//! than this, and is set aside.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering;

use rustix::fs::{self, AtFlags};
use rustix::io::Errno;

use super::bodies::{make_directory, name_of, run_of};
use super::directory::{names, open_directory};
use super::records::BodyId;
use super::{Bucket, Result, cannot};

pub const UNNAMED: &str = "unnamed";

#[derive(Debug, Default, PartialEq)]
pub struct Swept {
    pub deleted: usize,
    pub set_aside: usize,
}

impl Bucket {
    /// Requests may go on meanwhile. It gives up once nobody else has the bucket.
    pub fn sweep(self: Arc<Self>) -> Result<Swept> {
        self.take_back()?;
        let mut swept = Swept::default();
        for shard in 0..=u8::MAX {
            if Arc::strong_count(&self) == 1 {
                return Ok(swept);
            }
            for body in self.bodies.of_earlier_runs(shard)? {
                if self.is_wanted(body)? {
                    continue;
                }
                if self.index.commits_of(run_of(body))? > 0 {
                    self.bodies.delete(body);
                    swept.deleted += 1;
                } else {
                    let shard = self.bodies.shard_for(body).map_err(cannot("open a body's directory"))?;
                    swept.set_aside += usize::from(set_aside(self.index.directory(), shard, &name_of(body))?);
                }
            }
        }
        self.is_swept.store(true, Ordering::Release);
        Ok(swept)
    }

    /// Whether it has files that a later index may name. It sweeps first, unless that has been done.
    pub fn has_set_aside(self: &Arc<Self>) -> Result<bool> {
        if !self.is_swept.load(Ordering::Acquire) {
            self.clone().sweep()?;
        }
        match open_directory(self.index.directory(), UNNAMED).and_then(names) {
            Err(Errno::NOENT) => Ok(false),
            found => Ok(!found.map_err(cannot("list the directory unnamed"))?.is_empty()),
        }
    }

    /// Only its holder can give a body a new name, so one that has neither stays unwanted.
    fn is_wanted(&self, body: BodyId) -> Result<bool> {
        if self.index.names(body)? {
            return Ok(true);
        }
        // A copy that names it meanwhile cannot settle, and so still holds it.
        let _settling = self.leases.settling();
        Ok(self.index.names(body)? || self.leases.is_held(body))
    }

    /// What was set aside by an older index than this.
    fn take_back(&self) -> Result<()> {
        let aside = match open_directory(self.index.directory(), UNNAMED) {
            Err(Errno::NOENT) => return Ok(()),
            aside => aside.map_err(cannot("open the directory unnamed"))?,
        };
        for name in names(&aside).map_err(cannot("list the directory unnamed"))? {
            if let Ok(body) = BodyId::try_parse(&name)
                && self.index.names(body)?
            {
                let take = |shard| fs::renameat(&aside, &name, shard, name_of(body));
                self.bodies.shard_for(body).and_then(take).map_err(cannot("take a body back"))?;
            }
        }
        Ok(())
    }
}

/// False if there is no such file.
pub fn set_aside(bucket: &OwnedFd, parent: impl AsFd, name: &str) -> Result<bool> {
    let work = || {
        fs::statat(&parent, name, AtFlags::SYMLINK_NOFOLLOW)?;
        let make = |_| make_directory(bucket, UNNAMED).and_then(|()| open_directory(bucket, UNNAMED));
        fs::renameat(&parent, name, open_directory(bucket, UNNAMED).or_else(make)?, name)
    };
    match work() {
        Err(Errno::NOENT) => Ok(false),
        moved => moved.map(|()| true).map_err(cannot("set a file aside")),
    }
}
