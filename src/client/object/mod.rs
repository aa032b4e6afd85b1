//! Getting and putting objects, by RDMA where it works and by HTTP or HTTPS where it does not.

mod bucket;
mod channel;
mod http;
mod options;
mod responder;
mod url;

pub use bucket::{Bucket, Transfer};
pub use options::Options;
pub use url::Url;
