//! CreateBucket and DeleteBucket, as changes like the API's own. They take turns, so none can pass a limit with another.

use axum::http::StatusCode;
use rocewell_config::{Access, AccessKey, BUCKETS_MAX, Bucket, BucketName, Labels, Layout};
use rocewell_objects::{BucketOperation, BucketRefusal, BucketRequest};

use super::creation::{self, Failure, Manner};
use super::deletion;
use crate::api::audit::Audit;
use crate::api::change::Change;
use crate::api::kind::Kind;
use crate::api::{ApiResult, Code};
use crate::handle::Handle;
use crate::model::buckets::{BucketAction, BucketState};
use crate::model::{Appliance, Resource};

pub async fn serve(appliance: Handle, audit: Audit) {
    let mut requests = appliance.call(|appliance| appliance.objects.catalog.take_requests()).await;
    while let Some(request) = requests.recv().await {
        if !request.answer.is_closed() {
            let outcome = carry_out(&appliance, &audit, &request).await;
            _ = request.answer.send(outcome);
        }
    }
}

async fn carry_out(appliance: &Handle, audit: &Audit, request: &BucketRequest) -> Result<(), BucketRefusal> {
    let (operation, name, key) = (request.operation, request.bucket.clone(), request.access_key.clone());
    let record = audit.record_s3(request);
    let change =
        Change::new(appliance, record.clone()).begun().await.map_err(|_| BucketRefusal::Unavailable)?;
    let key = change.call(move |appliance| admit(appliance, operation, &name, &key)).await?;
    let outcome = match operation {
        BucketOperation::CreateBucket => create(&change, request.bucket.clone(), key).await,
        BucketOperation::DeleteBucket => {
            deletion::purge(&change, request.bucket.to_string(), BucketAction::PurgeIfEmpty)
                .await
                .map_err(Failure::from)
        }
    };
    let (status, failure) = match outcome {
        Ok(status) => (status, None),
        Err(failure) => (failure.error.status(), Some(failure)),
    };
    record.answer(status, failure.as_ref().map(|failure| &failure.error)).await;
    failure.map_or(Ok(()), |failure| Err(refusal(&failure)))
}

/// Rights may have changed while the request waited.
fn admit(
    appliance: &Appliance,
    operation: BucketOperation,
    name: &BucketName,
    key: &str,
) -> Result<AccessKey, BucketRefusal> {
    let Appliance { config, state, .. } = appliance;
    let key = AccessKey::find(config, key).filter(|key| key.access_to(name) == Some(Access::Manage));
    let key = key.ok_or(BucketRefusal::Unmanaged)?;
    let made = state.bucket_creators.values().filter(|creator| **creator == key.id).count();
    Err(match Bucket::find(config, name.as_str()) {
        _ if operation == BucketOperation::DeleteBucket => return Ok(key.clone()),
        Some(bucket) if appliance.objects.state(bucket) == BucketState::Deleting => BucketRefusal::Busy,
        Some(_) => BucketRefusal::Owned,
        None if config.data_dirs.is_empty() => BucketRefusal::NoDataDirs,
        None if made >= key.max_buckets() => BucketRefusal::TooManyOfKey(made),
        None if config.buckets.len() >= BUCKETS_MAX => BucketRefusal::TooMany(BUCKETS_MAX),
        None => return Ok(key.clone()),
    })
}

async fn create(change: &Change, name: BucketName, key: AccessKey) -> Result<StatusCode, Failure> {
    let (id, path) = (name.to_string(), name.as_str().into());
    let bucket =
        Bucket { name, path, layout: Layout::Store, quota: key.bucket_quota, labels: Labels::default() };
    let work = async { ApiResult::Ok(creation::create(change, bucket, Manner::ByS3(key.id)).await) };
    change.in_steps(Bucket::subject(&id), work).await??;
    let has_opened = Bucket::settle(change, &id).await;
    change.observe().await;
    Ok(if has_opened { StatusCode::OK } else { StatusCode::ACCEPTED })
}

fn refusal(Failure { error, is_taken }: &Failure) -> BucketRefusal {
    match error.code() {
        _ if *is_taken => BucketRefusal::Taken,
        Code::NotFound => BucketRefusal::Absent,
        Code::Declared | Code::InUse => BucketRefusal::Declared,
        Code::Unsupported => BucketRefusal::Files,
        Code::Conflict => BucketRefusal::NotEmpty,
        Code::Busy => BucketRefusal::Busy,
        Code::Offline | Code::Unavailable => BucketRefusal::Unavailable,
        _ => BucketRefusal::Failed,
    }
}
