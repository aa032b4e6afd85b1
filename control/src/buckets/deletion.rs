//! Deletes a bucket with its directory.

use std::sync::Arc;

use rocewell_config::{Bucket, Layout};
use rocewell_objects::{self as store, Purge, StoreError, blocking};

use super::{BucketTask, Open, TaskError, with_directory};
use crate::model::Appliance;
use crate::model::buckets::{BucketAction, BucketError, BucketState, CommandReply, diagnose};

impl BucketTask {
    /// Once it is decided, each step can be repeated after a crash. The label goes last.
    pub(super) async fn purge(&mut self, action: BucketAction, answer: Option<CommandReply>) -> Option<()> {
        let (known, open) = (self.location().await?, self.open.as_ref().and_then(Open::upgrade));
        let (open, layout) = (open.and_then(|open| open.store().cloned()), self.bucket.layout);
        let begin_purge = move || match (open, action) {
            (Some(open), BucketAction::PurgeIfEmpty) if known.root.is_some() => begin_if_empty(&open),
            // It is offline, so that nobody knows what it holds; or the config file has just taken it over.
            (_, BucketAction::PurgeIfEmpty) => Err(StoreError::Closed.into()),
            (Some(open), _) => Ok(open.begin_purge()?),
            (None, _) => {
                let id = known.id.filter(|_| layout == Layout::Store).ok_or(StoreError::Absent)?;
                with_directory(&known.place()?, false, |directory| Purge::begin_purge(directory, id))
            }
        };
        let failure = match self.on_disk(begin_purge).await? {
            Err(failure) => failure,
            Ok(purge) => {
                self.close().await?;
                self.report(BucketState::Deleting, None).await?;
                match self.on_disk(move || Ok(purge.erase().map(|()| purge)?)).await? {
                    Ok(purge) => {
                        return self.if_current(|it, bucket| forget(it, bucket, purge, answer)).await;
                    }
                    Err(failure) => {
                        self.report(BucketState::Deleting, Some(failure.fault.clone())).await?;
                        failure
                    }
                }
            }
        };
        _ = answer.map(|answer| answer.send(Err(failure.into())));
        Some(())
    }
}

/// No write can come between the look and the decision. Files that clean-up has set aside count, as they may be objects.
fn begin_if_empty(bucket: &Arc<store::Bucket>) -> Result<Purge, BucketError> {
    if bucket.usage().objects > 0 || bucket.has_set_aside()? {
        return Err(BucketError::NotEmpty);
    }
    let closure = bucket.close_if_empty().wait()?.ok_or(BucketError::NotEmpty)?;
    Ok(bucket.begin_purge().inspect(|_| closure.keep())?)
}

/// This ends the bucket's task, so a thread does the rest.
fn forget(appliance: &mut Appliance, bucket: &Bucket, purge: Purge, answer: Option<CommandReply>) {
    let removed = appliance.remove_bucket(&bucket.name).map_err(BucketError::Removal);
    if let Err(error) = &removed {
        appliance.objects.set_state(&bucket.name, BucketState::Deleting, Some(diagnose(error, bucket)));
    }
    let bucket = bucket.clone();
    _ = blocking::spawn(move || {
        let outcome = removed.and_then(|()| Ok(purge.remove(bucket.path.file_name().unwrap_or_default())?));
        _ = answer.map(|answer| answer.send(outcome.map_err(|error| TaskError::new(error, &bucket).into())));
    });
}
