use std::fmt;
use std::path::PathBuf;
use std::time::Duration;

use crate::Error;
use crate::fabric::{FabricOptions, fabric_setters};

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
            fabric: FabricOptions::default(),
        }
    }

    /// The same, from `AWS_ACCESS_KEY_ID` and `AWS_SECRET_ACCESS_KEY`, and `AWS_CA_BUNDLE` if that is set.
    pub fn from_env() -> Result<Self, Error> {
        let read = |name| std::env::var(name).map_err(|error| Error::invalid(format!("{name}: {error}")));
        let ca_bundle = std::env::var_os("AWS_CA_BUNDLE").filter(|path| !path.is_empty()).map(PathBuf::from);
        Ok(Self { ca_bundle, ..Self::new(read("AWS_ACCESS_KEY_ID")?, read("AWS_SECRET_ACCESS_KEY")?) })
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

    fabric_setters!();
}

/// Without the secret.
impl fmt::Debug for Options {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Options").field("access_key", &self.access_key).finish_non_exhaustive()
    }
}
