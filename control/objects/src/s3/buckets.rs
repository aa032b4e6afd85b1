//! Listing, making and deleting buckets.

use std::time::Duration;

use rocewell_config::BucketName;
use s3s::dto::{
    self, CreateBucketConfiguration, CreateBucketInput, CreateBucketOutput, DeleteBucketInput,
    DeleteBucketOutput, ListBucketsInput, ListBucketsOutput, Owner,
};
use s3s::{S3Error, S3ErrorCode, S3Request, S3Response, S3Result, s3_error};
use tokio::sync::oneshot;
use tokio::time::timeout;

use super::Answer;
use super::access::id_of;
use super::exchange::Exchange;
use super::headers::timestamp;
use crate::catalog::Need;
use crate::{BucketOperation, BucketRefusal, BucketRequest, Catalog};

/// For a creation or a deletion, with its wait behind others.
const ANSWER_TIME_MAX: Duration = Duration::from_secs(50);

/// Of everything.
pub fn owner() -> Option<Owner> {
    Some(Owner { display_name: Some("rocewell".into()), id: Some("rocewell".into()) })
}

/// Those in which the caller has rights.
pub fn list(catalog: &Catalog, request: &S3Request<ListBucketsInput>) -> S3Result<ListBucketsOutput> {
    let ListBucketsInput { continuation_token, max_buckets, prefix, .. } = &request.input;
    let most = max_buckets.map_or(Some(usize::MAX), |most| most.try_into().ok()).filter(|most| *most > 0);
    let most = most.ok_or_else(|| s3_error!(InvalidArgument, "max-buckets must be at least 1"))?;
    let entries = catalog.read();
    let key = request.credentials.as_ref().and_then(|caller| entries.keys.get(&caller.access_key));
    let mut found = entries.buckets.iter().filter(|(name, _)| {
        key.is_some_and(|key| key.rights.check(name, Need::Part).is_ok())
            && name.starts_with(prefix.as_deref().unwrap_or_default())
            && Some(*name) > continuation_token.as_ref()
    });
    let buckets = Vec::from_iter(found.by_ref().take(most).map(|(name, bucket)| dto::Bucket {
        name: Some(name.clone()),
        creation_date: Some(timestamp(bucket.as_ref().map_or(0, |bucket| bucket.created()))),
        ..Default::default()
    }));
    let continuation_token = found.next().and_then(|_| buckets.last()?.name.clone());
    let (buckets, prefix) = (Some(buckets), prefix.clone());
    Ok(ListBucketsOutput { buckets, continuation_token, owner: owner(), prefix })
}

pub async fn create(catalog: &Catalog, request: S3Request<CreateBucketInput>) -> Answer<CreateBucketOutput> {
    let CreateBucketInput { bucket, create_bucket_configuration, .. } = &request.input;
    let name = bucket.parse().map_err(|cause: String| s3_error!(InvalidBucketName, "{cause}"))?;
    create_bucket_configuration.iter().try_for_each(check_configuration)?;
    let rights = catalog.rights(id_of(request.credentials.as_ref()));
    // rclone asks before every upload, and takes "it is yours already" as success. So control is not troubled.
    if catalog.online(bucket).is_some() || rights.check(bucket, Need::Manage).is_err() {
        let exists = catalog.read().buckets.contains_key(bucket);
        let refusal = match rights.check(bucket, Need::Part) {
            _ if !exists => BucketRefusal::Unmanaged,
            Ok(()) => BucketRefusal::Owned,
            Err(_) => BucketRefusal::Taken,
        };
        return Err(refusal.into());
    }
    submit(catalog, &request, BucketOperation::CreateBucket, name).await?;
    Ok(S3Response::new(CreateBucketOutput { location: Some(format!("/{bucket}")) }))
}

/// Any region will do, as it does in a signature.
fn check_configuration(asked: &CreateBucketConfiguration) -> S3Result<()> {
    let region = asked.location_constraint.as_ref().map_or("", |region| region.as_str());
    if asked.bucket.is_some() || asked.location.is_some() {
        Err(s3_error!(NotImplemented, "directory buckets are not implemented"))
    } else if !region.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-') {
        Err(s3_error!(InvalidLocationConstraint, "a region's name has letters, digits and '-'"))
    } else {
        Ok(())
    }
}

pub async fn delete(catalog: &Catalog, request: S3Request<DeleteBucketInput>) -> Answer<DeleteBucketOutput> {
    let name = &request.input.bucket;
    catalog.served(id_of(request.credentials.as_ref()), name, Need::Manage)?;
    let name = name.parse().map_err(|_| BucketRefusal::Absent)?;
    submit(catalog, &request, BucketOperation::DeleteBucket, name).await?;
    Ok(S3Response::new(DeleteBucketOutput::default()))
}

async fn submit<T: Sync>(
    catalog: &Catalog,
    request: &S3Request<T>,
    operation: BucketOperation,
    bucket: BucketName,
) -> S3Result<()> {
    let (answer, outcome) = oneshot::channel();
    let access_key = id_of(request.credentials.as_ref()).to_owned();
    let peer = Exchange::of(&request.extensions).note(|record| record.peer);
    let requests = catalog.read().requests.clone().ok_or(BucketRefusal::Unavailable)?;
    requests
        .try_send(BucketRequest { operation, bucket, access_key, peer, answer })
        .map_err(|_| s3_error!(SlowDown, "too many buckets are being made or deleted at once"))?;
    let outcome = timeout(ANSWER_TIME_MAX, outcome).await.ok().and_then(Result::ok);
    Ok(outcome.unwrap_or(Err(BucketRefusal::Unavailable))?)
}

impl From<BucketRefusal> for S3Error {
    fn from(refusal: BucketRefusal) -> Self {
        use BucketRefusal::*;
        let code = match refusal {
            Unmanaged | NoDataDirs | Declared | Files => S3ErrorCode::AccessDenied,
            Absent => S3ErrorCode::NoSuchBucket,
            Owned => S3ErrorCode::BucketAlreadyOwnedByYou,
            Taken => S3ErrorCode::BucketAlreadyExists,
            NotEmpty => S3ErrorCode::BucketNotEmpty,
            TooManyOfKey(_) | TooMany(_) => S3ErrorCode::TooManyBuckets,
            Busy => S3ErrorCode::OperationAborted,
            Unavailable => S3ErrorCode::ServiceUnavailable,
            Failed => S3ErrorCode::InternalError,
        };
        Self::with_message(code, refusal.to_string())
    }
}
