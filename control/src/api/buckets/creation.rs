//! Makes a bucket. The directory is made ready first, and counts as empty until the one save that decides the creation.

use std::io::ErrorKind;

use rocewell_config::{Bucket, Layout, Name};
use rocewell_objects::{self as store, Purge, StoreError, Tree};
use rocewell_volume::{OpenError, Place};
use uuid::Uuid;

use crate::api::change::{self, Change};
use crate::api::files::{self, DataPath};
use crate::api::{ApiError, Code};
use crate::buckets::with_directory;
use crate::model::buckets::{BucketError, diagnose};
use crate::model::{Appliance, rights};

/// Claimed from before a creation touches its directory until it is saved, so that no two share one.
const CREATION_CLAIM: &str = "the creation of a bucket";

#[derive(Clone, PartialEq)]
pub enum Manner {
    New,
    /// The bucket that the directory holds.
    Existing,
    /// That one, if there is one.
    Either,
    /// A new one, for this access key.
    ByS3(Name),
}

pub struct Failure {
    pub error: ApiError,
    /// Something else has its name or its place.
    pub is_taken: bool,
}

impl From<ApiError> for Failure {
    fn from(error: ApiError) -> Self {
        Self { error, is_taken: false }
    }
}

fn taken(error: ApiError) -> Failure {
    Failure { error, is_taken: true }
}

pub async fn create(change: &Change, bucket: Bucket, manner: Manner) -> Result<(), Failure> {
    change.alone(CREATION_CLAIM, async { Ok(create_alone(change, bucket, manner).await) }).await?
}

async fn create_alone(change: &Change, mut bucket: Bucket, manner: Manner) -> Result<(), Failure> {
    let validate = move |appliance: &mut Appliance| {
        change::require_new(appliance, &bucket)?;
        let place = DataPath::new(&appliance.config, &bucket.path)?;
        bucket.path = place.path.clone();
        if files::is_own(appliance, &bucket.path) {
            return Err(ApiError::invalid("path", "that is the appliance's own directory"));
        }
        change::dry_run(appliance, bucket.clone()).map(|()| (bucket, place))
    };
    let (bucket, place) = change.call(validate).await.map_err(taken)?;
    if bucket.layout == Layout::Files {
        place.require_apart(&change.appliance).await?;
    }
    let (asked, how) = (bucket.clone(), manner.clone());
    let prepared =
        place.with_place(move |place| Ok(prepare(&place, &asked, &how).map_err(|it| explain(it, &asked))));
    let (id, purge) = prepared.await?.map_err(|error| explain(error.into(), &bucket))??;
    let directory_name = bucket.path.file_name().unwrap_or_default().to_owned();
    let save = move |appliance: &mut Appliance| {
        change::require_new(appliance, &bucket).map_err(taken)?;
        let mut next = appliance.state.clone();
        if let Manner::ByS3(key) = manner {
            next.bucket_creators.insert(bucket.name.clone(), key);
        }
        rights::revoke(&mut next, &bucket.name);
        next.buckets.extend(id.map(|id| (bucket.path.clone(), id)));
        Ok(change::put(appliance, bucket, next)?)
    };
    let outcome = change.call(save).await;
    if let (Err(_), Some(purge)) = (&outcome, purge) {
        _ = place.with_place(move |_| Ok(purge.erase().and_then(|()| purge.remove(&directory_name)))).await;
    }
    outcome
}

/// Gives the bucket's id, unless it is a tree of files, and the means to undo what has been written.
fn prepare(
    place: &Place,
    bucket: &Bucket,
    manner: &Manner,
) -> Result<(Option<Uuid>, Option<Purge>), BucketError> {
    let existing = || {
        let id = with_directory(place, false, |directory| store::Bucket::identify(directory, &bucket.path))?;
        Ok((Some(id), None))
    };
    match (bucket.layout, manner) {
        (Layout::Files, _) => Ok(Tree::open(place.directory(false)?, &bucket.path).map(|_| (None, None))?),
        (Layout::Store, Manner::Existing) => existing(),
        (Layout::Store, _) => match with_directory(place, true, store::Bucket::prepare) {
            Err(BucketError::Store(StoreError::Exists)) if *manner == Manner::Either => existing(),
            prepared => prepared.map(|(id, purge)| (Some(id), Some(purge))),
        },
    }
}

fn explain(error: BucketError, bucket: &Bucket) -> Failure {
    let is_taken = match &error {
        BucketError::Store(StoreError::Io { .. } | StoreError::Index(_)) => false,
        BucketError::Place(OpenError::File { source, .. }) => source.kind() == ErrorKind::NotADirectory,
        _ => true,
    };
    let error = match error {
        BucketError::Store(StoreError::Exists) => {
            ApiError::refused(Code::Clash, diagnose(&error, bucket)).at("path")
        }
        BucketError::Store(StoreError::Absent | StoreError::IsStore) => {
            ApiError::invalid("path", diagnose(&error, bucket))
        }
        // The other cures are for a bucket that is served.
        error => ApiError::invalid("path", error),
    };
    Failure { error, is_taken }
}
