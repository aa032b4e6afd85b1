//! Buckets on disk, and the S3 service over them. `docs/reference/s3.md` states what they promise.

pub mod blocking;
mod catalog;
mod files;
mod lifecycle;
mod management;
mod messaging;
mod record;
mod rights;
mod s3;
mod served;
mod settings;
pub mod slots;
mod store;
mod trace;
mod transfers;

use rocewell_digest as digest;

pub use catalog::{AccessKey, Catalog};
pub use files::Tree;
pub use management::{BucketOperation, BucketRefusal, BucketRequest};
pub use messaging::{ServiceConnection, ServiceError, serve_messages};
pub use record::{Record, RequestId};
pub use rights::Rights;
pub use s3::{Budget, Connection, Load, Server};
pub use served::Served;
pub use store::{
    Bucket, BucketUsage, Closure, Expected, HealthIssue, INDEX, LABEL, Loss, Pending, Purge, RESCUED, STALL,
    StoreError, Swept,
};
pub use trace::{TraceContext, TransferRecord};
pub use transfers::{Counts, Origin, Rdma, TransferStats, Transfers, Usage};
