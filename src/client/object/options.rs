use std::fmt;
use std::path::PathBuf;
use std::time::Duration;

use crate::Error;
use crate::fabric::{FabricOptions, fabric_setters};

/// S3's limits on a part, the first of which is not for the last part.
const PART_BYTES_MIN: usize = 5 << 20;
pub(super) const PART_BYTES_MAX: usize = 5 << 30;
pub(super) const PARTS_MAX: u32 = 10_000;
const TRACEPARENT_BYTES: usize = 55;

/// Who opens a bucket or an [Arrow stream](crate::arrow::Stream), and how.
///
/// ```
/// let options = rocewell::object::Options::new("loader", "its-secret").require_rdma(true);
/// ```
#[derive(Clone)]
#[must_use]
pub struct Options {
    pub(crate) access_key: String,
    pub(crate) secret: String,
    pub(crate) region: String,
    pub(crate) ca_bundle: Option<PathBuf>,
    pub(crate) timeout: Duration,
    pub(crate) requires_rdma: bool,
    pub(super) multipart_threshold: u64,
    pub(super) part_size: usize,
    pub(super) traceparent: Option<String>,
    pub(crate) fabric: FabricOptions,
}

impl Options {
    /// An access key's id and its secret, and the defaults.
    pub fn new(access_key: impl Into<String>, secret: impl Into<String>) -> Self {
        Self {
            access_key: access_key.into(),
            secret: secret.into(),
            region: "us-east-1".to_owned(),
            ca_bundle: None,
            timeout: Duration::from_secs(60),
            requires_rdma: false,
            multipart_threshold: PART_BYTES_MAX as u64,
            part_size: 16 << 20,
            traceparent: None,
            fabric: FabricOptions::default(),
        }
    }

    /// The same, from `AWS_ACCESS_KEY_ID` and `AWS_SECRET_ACCESS_KEY`, and from `AWS_CA_BUNDLE` and
    /// `TRACEPARENT` if they are set.
    pub fn from_env() -> Result<Self, Error> {
        let read = |name| std::env::var(name).map_err(|error| Error::invalid(format!("{name}: {error}")));
        let ca_bundle = std::env::var_os("AWS_CA_BUNDLE").filter(|path| !path.is_empty()).map(PathBuf::from);
        let options =
            Self { ca_bundle, ..Self::new(read("AWS_ACCESS_KEY_ID")?, read("AWS_SECRET_ACCESS_KEY")?) };
        Ok(options.traceparent(&read("TRACEPARENT").unwrap_or_default()))
    }

    /// For HTTPS: trust the certificates in this PEM file, and no others. By default the system's CAs are trusted.
    pub fn ca_bundle(self, path: impl Into<PathBuf>) -> Self {
        Self { ca_bundle: Some(path.into()), ..self }
    }

    /// The region to sign for. The default is `us-east-1`, and Rocewell takes any.
    pub fn region(self, region: impl Into<String>) -> Self {
        Self { region: region.into(), ..self }
    }

    /// The longest wait for a step of a request, to which each MiB of its data adds a second. The default is
    /// 60 seconds.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// Whether it is an error if RDMA does not work. By default the data then goes with the requests.
    pub fn require_rdma(self, requires_rdma: bool) -> Self {
        Self { requires_rdma, ..self }
    }

    /// A put or a copy of more bytes than this goes in parts. The default is the most that one request can have,
    /// 5 GiB.
    pub fn multipart_threshold(self, bytes: u64) -> Self {
        Self { multipart_threshold: bytes, ..self }
    }

    /// The size of a part, from 5 MiB to 5 GiB. The default is 16 MiB. Parts are larger where more than 10,000
    /// would be needed.
    pub fn part_size(self, bytes: usize) -> Self {
        Self { part_size: bytes, ..self }
    }

    /// A W3C `traceparent`. The server's spans for the bucket's requests and transfers then belong to that trace.
    /// As the standard asks, a malformed one is ignored.
    pub fn traceparent(self, value: &str) -> Self {
        let is_sendable =
            value.len() == TRACEPARENT_BYTES && value.bytes().all(|byte| byte.is_ascii_graphic());
        Self { traceparent: is_sendable.then(|| value.to_owned()), ..self }
    }

    fabric_setters!();

    pub(super) fn check_parts(&self) -> Result<(), Error> {
        if self.multipart_threshold > PART_BYTES_MAX as u64 {
            return Err(Error::invalid("the multipart threshold is at most 5 GiB"));
        } else if !(PART_BYTES_MIN..=PART_BYTES_MAX).contains(&self.part_size) {
            return Err(Error::invalid("the part size is from 5 MiB to 5 GiB"));
        }
        Ok(())
    }

    pub(super) fn part_size_for(&self, object_size: u64) -> usize {
        self.part_size.max(object_size.div_ceil(PARTS_MAX.into()) as usize)
    }
}

/// Without the secret.
impl fmt::Debug for Options {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Options").field("access_key", &self.access_key).finish_non_exhaustive()
    }
}
