//! Why an image cannot be had.

use std::io;
use std::path::PathBuf;

use thiserror::Error;

#[derive(Debug, Error)]
pub enum RbdError {
    #[error("cannot load librbd ({0}); install librbd1, of Ceph 16 or later")]
    Library(String),
    #[error("cannot read the Ceph config {path:?}: {}", io::Error::from_raw_os_error(*.errno))]
    Config { path: PathBuf, errno: i32 },
    #[error("the Ceph config {0:?} names no monitor; set mon_host in it")]
    NoMonitor(PathBuf),
    #[error("no key for client.{user} can be read from the keyring {keyring:?}")]
    NoKey { user: String, keyring: String },
    #[error("the Ceph cluster does not accept the key for client.{user} in the keyring {keyring:?}")]
    WrongKey { user: String, keyring: String },
    #[error("the Ceph cluster does not answer")]
    Silent,
    #[error("the Ceph cluster has no pool {0:?}")]
    NoPool(String),
    #[error("the pool {pool:?} has no image {image:?}")]
    NoImage { pool: String, image: String },
    #[error("the image lacks the exclusive-lock feature; `rbd feature enable` adds it")]
    NoLock,
    #[error("the image or its pool overrides {name}, which must be {needed}; see `rbd config image list`")]
    Setting { name: &'static str, needed: &'static str },
    #[error("another image has taken its name")]
    Replaced,
    #[error("Ceph has blocklisted this gateway's client, as another takes the image over")]
    Fenced,
    #[error("Ceph cannot blocklist the old owner: {}; the user needs mon 'profile rbd'", io::Error::from_raw_os_error(*.0))]
    Eviction(i32),
    #[error("this gateway does not own the image")]
    NotOwner,
    #[error("another client has broken this gateway's lock")]
    LockBroken,
    #[error("the image has been shrunk")]
    Shrunk,
    /// A rollback is refused, and neither this attempt nor an earlier one has changed anything.
    #[error("{0}")]
    NotBegun(String),
    #[error("a rollback of the image is unfinished")]
    RollingBack,
    #[error("the image's attribute rocewell.rollback has a format that this version cannot read")]
    RollbackFormat,
    #[error("Ceph cannot {action}: {}", io::Error::from_raw_os_error(*.errno))]
    Call { action: &'static str, errno: i32 },
    #[error("cannot start a thread: {0}")]
    Thread(io::Error),
}

/// Ceph's `EBLOCKLISTED`.
pub(super) const BLOCKLISTED: i32 = libc::ESHUTDOWN;

impl RbdError {
    pub(super) fn of(action: &'static str, errno: i32) -> Self {
        match errno {
            BLOCKLISTED => Self::Fenced,
            libc::ETIMEDOUT => Self::Silent,
            _ => Self::Call { action, errno },
        }
    }

    pub(super) fn errno(&self) -> Option<i32> {
        if let Self::Call { errno, .. } = self { Some(*errno) } else { None }
    }

    /// The cluster is full, or the pool has reached its quota.
    pub fn is_out_of_space(&self) -> bool {
        matches!(self.errno(), Some(libc::ENOSPC | libc::EDQUOT))
    }

    pub(super) fn is_refusal(&self) -> bool {
        matches!(self.errno(), Some(libc::EPERM | libc::EACCES))
    }
}
