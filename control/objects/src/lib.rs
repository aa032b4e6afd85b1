//! Buckets on disk, and the S3 service over them. `docs/reference/s3.md` states what they promise.

pub mod blocking;
mod catalog;
mod messaging;
mod s3;
mod store;
mod transfers;

use rocewell_digest as digest;

pub use catalog::{AccessKey, Catalog};
pub use messaging::{ServiceConnection, ServiceError, serve_messages};
pub use s3::{Connection, Server};
pub use store::{
    Bucket, Expected, HealthIssue, INDEX, LABEL, Loss, Purge, RESCUED, STALL, StoreError, Swept,
};
pub use transfers::{Counts, Origin, Rdma, TransferStats, Transfers, Usage};
