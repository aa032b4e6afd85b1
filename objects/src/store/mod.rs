//! One bucket in one directory. Every call can block.
//!
//! A body is a file with a name of our choosing, which never changes once it is written. Keys live only in the
//! index, so none can reach outside. A change is durable in this order: the body, its directory entry, the index.
//! A crash can therefore leave a body that nothing names, and never a name without its body.

mod bodies;
mod directory;
mod index;
mod leases;
mod listing;
mod objects;
mod records;
#[cfg(test)]
mod tests;
mod uploads;

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use uuid::Uuid;

use self::bodies::Bodies;
pub use self::bodies::{Draft, Sealed};
use self::index::Index;
use self::leases::Leases;
pub use self::leases::Reader;
pub use self::listing::Query;
pub use self::records::{Headers, Object, Part, Summary, Upload, now};
pub use self::uploads::Parts;

#[derive(Debug, thiserror::Error)]
pub enum StoreError {
    #[error("cannot {action}: {source}")]
    Io { action: &'static str, source: io::Error },
    #[error("its index: {0}")]
    Index(redb::Error),
    #[error("it is in use by another bucket or process")]
    Busy,
    #[error("{0} is damaged or missing; restore the directory from a backup")]
    Damaged(&'static str),
    #[error("it has format {0}, and this version reads format {FORMAT}; run the version that wrote it", FORMAT = directory::FORMAT)]
    Format(u32),
    #[error("the directory is not a bucket, and is not empty: it holds {0:?}")]
    NotEmpty(String),
    #[error("the directory no longer holds the bucket that was served from it; mount or restore it")]
    Replaced,
}

impl StoreError {
    pub fn is_full(&self) -> bool {
        let (Self::Io { source, .. } | Self::Index(redb::Error::Io(source))) = self else { return false };
        matches!(source.kind(), io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded)
    }
}

fn cannot<E: Into<io::Error>>(action: &'static str) -> impl FnOnce(E) -> StoreError {
    move |source| StoreError::Io { action, source: source.into() }
}

pub struct Bucket {
    label: directory::Label,
    index: Index,
    bodies: Arc<Bodies>,
    leases: Arc<Leases>,
}

impl Bucket {
    /// Opens the bucket that is `known` to be in the directory. If none is known, an empty directory becomes one.
    pub fn open(directory: OwnedFd, known: Option<Uuid>) -> Result<Self, StoreError> {
        let label = directory::open(&directory, known)?;
        let bodies = Arc::new(Bodies::open(&directory)?);
        Ok(Self { label, index: Index::open(directory)?, leases: Leases::new(bodies.clone()), bodies })
    }

    pub fn id(&self) -> Uuid {
        self.label.id
    }

    /// In milliseconds since 1970.
    pub(crate) fn created(&self) -> u64 {
        self.label.created
    }

    pub(crate) fn draft(&self) -> Result<Draft, StoreError> {
        self.bodies.draft()
    }

    /// After a commit that failed, and may have happened even so. A full disk must not stay full of the body.
    fn delete_unless_named(&self, body: &Sealed) {
        if let Ok(false) = self.index.names(body.part.body.id) {
            self.bodies.delete(body.part.body.id);
        }
    }

    /// Deletes the bodies that a crash left without a name, and returns how many. Requests may go on meanwhile.
    /// It gives up once nobody else has the bucket.
    pub fn sweep(self: Arc<Self>) -> Result<usize, StoreError> {
        let mut swept = 0;
        for shard in (0..=u8::MAX).take_while(|_| Arc::strong_count(&self) > 1) {
            for body in self.bodies.of_earlier_runs(shard)? {
                // Nothing ever gives an old body a new name.
                if self.leases.unless_leased(body, || self.index.names(body).map(|is_named| !is_named))? {
                    self.bodies.delete(body);
                    swept += 1;
                }
            }
        }
        Ok(swept)
    }
}
