//! Which bucket and key a request is about. The bucket is in the path, or in the host's name before one of the
//! listener's domains.

use std::sync::Arc;

use hyper::header::HOST;
use hyper::http::request::Parts;
use percent_encoding::percent_decode_str;
use s3s::S3Result;
use s3s::host::{S3Host, VirtualHost};

use super::headers::text;

const BUCKET_BYTES_MAX: usize = 63;
const KEY_BYTES_MAX: usize = 1024;

/// In lower case.
#[derive(Clone)]
pub struct Domains(pub Arc<[String]>);

/// Each is `None` if it is absent, or cannot be one.
pub struct Address {
    pub bucket: Option<String>,
    pub key: Option<String>,
    pub is_in_host: bool,
}

impl Domains {
    /// The longest domain that fits decides.
    fn bucket_in(&self, host: &str) -> Option<String> {
        let name = host.split(':').next()?.trim_end_matches('.').to_ascii_lowercase();
        let rests = self.0.iter().filter_map(|domain| name.strip_suffix(domain));
        let rest =
            rests.filter(|rest| rest.is_empty() || rest.ends_with('.')).min_by_key(|rest| rest.len())?;
        rest.strip_suffix('.').map(str::to_owned)
    }

    pub fn address(&self, head: &Parts) -> Address {
        let host = text(&head.headers, HOST.as_str()).filter(|_| !self.0.is_empty());
        let in_host = host.and_then(|host| self.bucket_in(host));
        let path = percent_decode_str(head.uri.path()).decode_utf8_lossy();
        let path = path.strip_prefix('/').unwrap_or_default();
        let (bucket, key) = match &in_host {
            Some(bucket) => (bucket.as_str(), path),
            None => path.split_once('/').unwrap_or((path, "")),
        };
        // RDMA's routes begin with a dot.
        let is_bucket = (1..=BUCKET_BYTES_MAX).contains(&bucket.len()) && !bucket.starts_with('.');
        let is_key = is_bucket && (1..=KEY_BYTES_MAX).contains(&key.len());
        let (bucket, key) = (is_bucket.then(|| bucket.to_owned()), is_key.then(|| key.to_owned()));
        Address { bucket, key, is_in_host: in_host.is_some() }
    }
}

/// s3s's own would take any other name for a bucket's, and so refuse paths by it.
impl S3Host for Domains {
    fn parse_host_header<'a>(&'a self, host: &'a str) -> S3Result<VirtualHost<'a>> {
        Ok(self.bucket_in(host).into_iter().fold(VirtualHost::new(host), VirtualHost::with_bucket))
    }
}
