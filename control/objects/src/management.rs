//! CreateBucket and DeleteBucket, on their way to control, which alone changes what is served.

use std::net::SocketAddr;

use rocewell_config::BucketName;
use tokio::sync::oneshot;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum BucketOperation {
    CreateBucket,
    DeleteBucket,
}

pub struct BucketRequest {
    pub operation: BucketOperation,
    pub bucket: BucketName,
    pub access_key: String,
    pub peer: SocketAddr,
    /// A request that has not begun when this closes is not carried out.
    pub answer: oneshot::Sender<Result<(), BucketRefusal>>,
}

/// A client is told this text, so it names no path and no other key.
#[derive(Clone, Copy, Debug, PartialEq, thiserror::Error)]
pub enum BucketRefusal {
    #[error("making or deleting this bucket takes the right manage, which the access key lacks")]
    Unmanaged,
    #[error("no bucket can be made, as the appliance's config has no data_dirs")]
    NoDataDirs,
    #[error("the appliance's config file names this bucket, so only the operator can delete it")]
    Declared,
    #[error("the bucket serves a tree of files, so only the operator can delete it")]
    Files,
    #[error("there is no such bucket")]
    Absent,
    #[error("the bucket exists, and the access key has rights in it")]
    Owned,
    #[error("the name is taken, by a bucket or by files in its place; choose another")]
    Taken,
    #[error("the bucket has objects; delete them first")]
    NotEmpty,
    #[error("the access key has made {0} buckets, which is its max_buckets; delete one first")]
    TooManyOfKey(usize),
    #[error("the appliance has {0} buckets, which is the most that it serves")]
    TooMany(usize),
    #[error("another change to the bucket is under way; try again")]
    Busy,
    #[error("the bucket, its disk or the appliance is not ready; see the appliance's status")]
    Unavailable,
    #[error("that failed; the appliance's audit record has the cause")]
    Failed,
}
