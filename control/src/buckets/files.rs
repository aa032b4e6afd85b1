//! Opens a bucket whose layout is `files`. Nothing here writes in its directory, or makes it.

use std::sync::Arc;

use rocewell_config::Bucket;
use rocewell_objects::{Served, Tree};

use super::{BucketTask, Open, TaskError};
use crate::model::buckets::{BucketError, BucketState};
use crate::model::{Appliance, rights};

impl BucketTask {
    /// To serve an empty mount point would tell a client that mirrors the bucket to delete its copy.
    pub(super) async fn attempt_files(&mut self, is_accepted: bool) -> Option<Result<(), TaskError>> {
        let (known, was_filled) = (self.location().await?, self.was_filled().await?);
        let open = move || {
            let tree = Tree::open(known.place()?.directory(false)?, &known.path)?;
            match tree.is_empty()? {
                true if was_filled && !is_accepted => Err(BucketError::Emptied),
                is_empty => Ok((tree, !is_empty)),
            }
        };
        let (tree, is_filled) = match self.on_disk(open).await? {
            Ok(opened) => opened,
            Err(failure) => return Some(Err(failure)),
        };
        let open = Open::Files(Arc::downgrade(&tree));
        let served =
            self.if_current(move |appliance, bucket| serve(appliance, bucket, tree, is_filled)).await?;
        Some(served.map(|()| self.open = Some(open)).map_err(|error| TaskError::new(error, &self.bucket)))
    }

    /// For a tree that was empty when it was opened. If the save fails, the next look tries again.
    pub(super) async fn notice_files(&self, tree: Arc<Tree>) -> Option<()> {
        if !self.was_filled().await? && matches!(self.on_disk(move || Ok(tree.is_empty()?)).await?, Ok(false))
        {
            self.if_current(|appliance, bucket| _ = save(appliance, bucket, true)).await?;
        }
        Some(())
    }

    async fn was_filled(&self) -> Option<bool> {
        self.if_current(|appliance, bucket| appliance.state.filled_trees.contains(&bucket.path)).await
    }
}

fn serve(
    appliance: &mut Appliance,
    bucket: &Bucket,
    tree: Arc<Tree>,
    is_filled: bool,
) -> Result<(), BucketError> {
    save(appliance, bucket, is_filled)?;
    appliance.objects.catalog.set_bucket(bucket.name.as_str(), Some(Served::Files(tree)));
    appliance.objects.set_state(&bucket.name, BucketState::Online, None);
    Ok(())
}

/// Rights that were suspended while it was not declared return.
fn save(appliance: &mut Appliance, bucket: &Bucket, is_filled: bool) -> Result<(), BucketError> {
    let mut next = appliance.state.clone();
    next.filled_trees.remove(&bucket.path);
    next.filled_trees.extend(is_filled.then(|| bucket.path.clone()));
    let opened = rights::bucket_id(bucket, &next).into_iter().collect();
    Ok(appliance.save_identities(next, &opened)?)
}
