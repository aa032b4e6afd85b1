//! A bucket of either layout, for all that only reads.

use std::sync::Arc;

use crate::store::{Page, Query, Reader, Summary};
use crate::{Bucket, BucketUsage, StoreError, Tree};

#[derive(Clone)]
pub enum Served {
    Store(Arc<Bucket>),
    Files(Arc<Tree>),
}

impl Served {
    /// `None` for one that cannot be written.
    pub fn store(&self) -> Option<&Arc<Bucket>> {
        match self {
            Self::Store(bucket) => Some(bucket),
            Self::Files(_) => None,
        }
    }

    /// It does not block.
    pub fn usage(&self) -> BucketUsage {
        match self {
            Self::Store(bucket) => bucket.usage(),
            Self::Files(tree) => tree.usage(),
        }
    }

    /// In milliseconds since 1970.
    pub(crate) fn created(&self) -> u64 {
        match self {
            Self::Store(bucket) => bucket.created(),
            Self::Files(tree) => tree.created(),
        }
    }

    /// It does not block. `None` says only that [`Self::get`] is needed.
    pub(crate) fn get_cached(&self, key: &str) -> Option<Reader> {
        self.store()?.get_cached(key)
    }

    pub(crate) fn get(&self, key: &str) -> Result<Option<Reader>, StoreError> {
        match self {
            Self::Store(bucket) => bucket.get(key),
            Self::Files(tree) => tree.get(key),
        }
    }

    pub(crate) fn list(&self, query: Query<'_>) -> Result<Page<Summary>, StoreError> {
        match self {
            Self::Store(bucket) => bucket.list(query),
            Self::Files(tree) => tree.list(query),
        }
    }
}
