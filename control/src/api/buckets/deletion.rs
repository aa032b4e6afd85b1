//! Stops serving a bucket, or deletes it with its directory.

use axum::http::StatusCode;
use rocewell_boundary::Diagnosis;
use rocewell_config::{AccessKey, Bucket, BucketName, Layout};
use serde::Deserialize;
use utoipa::IntoParams;

use super::{command, unanswered};
use crate::api::audit::Record;
use crate::api::change::{self, Change};
use crate::api::extract::{Path, Query};
use crate::api::kind::Kind;
use crate::api::{ApiError, ApiResult, Code};
use crate::buckets::is_declared;
use crate::model::Appliance;
use crate::model::buckets::{BucketAction, BucketState, CommandError};

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(deny_unknown_fields)]
pub struct Deletion {
    /// Delete its objects and its directory too.
    #[serde(default)]
    delete_objects: bool,
}

/// Stop serving a bucket. Its directory and objects stay, unless asked
#[utoipa::path(delete, path = "/api/v1/buckets/{name}", params(("name" = BucketName, Path), Deletion),
    responses((status = NO_CONTENT)))]
pub async fn delete_bucket(
    change: Change,
    Path(name): Path<String>,
    Query(asked): Query<Deletion>,
) -> ApiResult<StatusCode> {
    if asked.delete_objects {
        return purge(&change, name, BucketAction::Purge).await;
    }
    let (subject, record) = (Bucket::subject(&name), change.record.clone());
    let delete = move |appliance: &mut Appliance| {
        let bucket = removable(appliance, &name, &record)?;
        if appliance.objects.state(&bucket) == BucketState::Deleting
            && appliance.objects.bucket_fault(&bucket).is_none()
        {
            return Err(ApiError::refused(Code::Busy, "the bucket is being deleted, with its objects"));
        }
        Ok(appliance.remove_bucket(&bucket.name)?)
    };
    change.decide(subject, delete).await.map(|()| StatusCode::NO_CONTENT)
}

/// The bucket, unless the config file depends on it. The record follows the keys that lose rights with it.
fn removable(appliance: &Appliance, name: &str, record: &Record) -> ApiResult<Bucket> {
    let bucket: Bucket = change::own(appliance, name)?;
    let mut declared = appliance.file.access_keys.iter();
    if let Some(AccessKey { id, .. }) = declared.find(|key| key.needed_buckets().any(|it| *it == bucket.name))
    {
        let cause = format!(
            "the config file gives access key \"{id}\" a right in it; take that out and reload first"
        );
        return Err(ApiError::refused(Code::InUse, cause));
    }
    let names_it = |key: &&AccessKey| key.buckets.keys().any(|it| it.bucket() == Some(&bucket.name));
    let keys = appliance.config.access_keys.iter().filter(names_it);
    keys.for_each(|key| record.watch(appliance, AccessKey::subject(key.id.as_str())));
    Ok(bucket)
}

pub(super) async fn purge(change: &Change, name: String, action: BucketAction) -> ApiResult<StatusCode> {
    let (subject, record) = (Bucket::subject(&name), change.record.clone());
    let find = move |appliance: &Appliance| match removable(appliance, &name, &record)? {
        Bucket { layout: Layout::Files, .. } => {
            let cause =
                "a tree of files is never written to; without --delete-objects the bucket can be dropped";
            Err(ApiError::refused(Code::Unsupported, cause).at("delete_objects"))
        }
        bucket => Ok(bucket),
    };
    let (bucket, outcome) = command(change, subject, action, find).await?;
    let state = move |it: &mut Appliance| is_declared(&it.config, &bucket).then(|| it.objects.state(&bucket));
    match (outcome, change.call(state).await) {
        (Some(Ok(())), _) => Ok(StatusCode::NO_CONTENT),
        (None, None | Some(BucketState::Deleting)) => Ok(StatusCode::ACCEPTED),
        (None, _) => Err(unanswered()),
        (Some(Err(CommandError::NotEmpty)), _) => Err(change::conflict("the bucket has objects")),
        (Some(Err(CommandError::Fault(fault))), None | Some(BucketState::Deleting)) => {
            Err(ApiError::internal(fault).despite("the deletion has begun"))
        }
        (Some(Err(CommandError::Fault(Diagnosis { cause, .. }))), _) => {
            let cause =
                format!("nothing is deleted: {cause}; without --delete-objects the bucket can be dropped");
            Err(ApiError::refused(Code::Offline, cause).at("delete_objects"))
        }
    }
}
