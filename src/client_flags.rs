//! The flags that `bench` and `nettest` share.

use std::net::IpAddr;
use std::time::Duration;

use clap::Args;
use rocewell::Secret;
use rocewell::messaging::Options;
use rocewell_config::{Nqn, Provider};

// Who this host is, and how it speaks RoCE.
#[derive(Args, Debug)]
pub struct Client {
    /// The name that the target knows this host by
    #[arg(long, value_name = "NQN", default_value = "nqn.2026-12.io.rocewell:bench")]
    pub hostnqn: Nqn,
    /// A file with the host's key, from `nvme gen-dhchap-key`
    #[arg(long = "secret-file", value_name = "FILE", value_parser = crate::secret_file::read::<Secret>)]
    pub secret: Option<Secret>,
    /// A file with the key that the target must prove
    #[arg(long = "controller-secret-file", value_name = "FILE", requires = "secret")]
    #[arg(value_parser = crate::secret_file::read::<Secret>)]
    pub controller_secret: Option<Secret>,
    /// The local address [default: by the route; for RDMA on loopback, a random 127.x address]
    #[arg(long, value_name = "IP")]
    pub source: Option<IpAddr>,
    /// RDMA: auto, verbs or soft
    #[arg(long, default_value = "auto")]
    pub provider: Provider,
}

impl Client {
    pub fn messaging_options(&self) -> Options {
        let options =
            Options::new().host(self.hostnqn.as_str()).provider(crate::arrow::provider(self.provider));
        let options = self.secret.clone().into_iter().fold(options, Options::secret);
        let options = self.controller_secret.clone().into_iter().fold(options, Options::controller_secret);
        self.source.into_iter().fold(options, Options::source)
    }
}

pub fn seconds(text: &str) -> Result<Duration, &'static str> {
    let parsed = text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    parsed.ok_or("use a number of seconds, such as 5 or 0.5")
}

pub fn positive_seconds(text: &str) -> Result<Duration, &'static str> {
    Some(seconds(text)?).filter(|time| !time.is_zero()).ok_or("it must be more than zero")
}
