//! Getting and putting objects, by RDMA where it works and by HTTP or HTTPS where it does not.

mod bucket;
mod channel;
mod http;
mod listing;
mod multipart;
mod options;
mod queue;
mod registry;
mod request;
mod responder;
mod socket;
mod transfer;
mod url;
mod verifier;
mod writer;

pub use bucket::Bucket;
pub use listing::{Entry, Listing, Object};
pub use multipart::Multipart;
pub use options::Options;
pub use queue::Queue;
pub use registry::{ReadOnly, Registered, Writable};
pub use request::{Completion, Refused, Request};
pub use transfer::Transfer;
pub use url::Url;
pub use verifier::Verifier;
pub use writer::Writer;
