//! Buckets on disk, and the S3 service over them. `docs/s3.md` states what they promise.

mod catalog;
mod digest;
mod s3;
mod store;

pub use catalog::{AccessKey, Catalog};
pub use s3::Server;
pub use store::{Bucket, StoreError};
