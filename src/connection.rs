//! The flags with which `bench`, `cp`, `ls` and `rm` reach a target.

use std::time::Duration;

use clap::{Args, value_parser};
use rocewell::{TlsKey, block, messaging, object};

use crate::arrow::provider;
use crate::client_flags::{Client, positive_seconds};

#[derive(Args, Debug)]
pub struct Connection {
    #[command(flatten)]
    pub client: Client,
    /// NVMe/TCP: use TLS, with the host's key in this file, from `nvme gen-tls-key`
    #[arg(long = "tls-key-file", value_name = "FILE", value_parser = crate::secret_file::read::<TlsKey>)]
    pub tls_key: Option<TlsKey>,
    /// Derive from that key as libnvme did before 1.15, for a target that does
    #[arg(long, requires = "tls_key")]
    pub tls_key_compat: bool,
    /// S3 over HTTPS: trust the certificates in this PEM file, and no others [default: AWS_CA_BUNDLE, or the system's]
    #[arg(long, value_name = "FILE")]
    pub ca_bundle: Option<std::path::PathBuf>,
    /// The namespace [default: the first]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..0xffff_ffff))]
    pub nsid: Option<u32>,
    /// RDMA: the largest path MTU: 256, 512, 1024, 2048 or 4096
    #[arg(long, value_name = "BYTES", value_parser = path_mtu)]
    pub mtu: Option<u32>,
    /// The longest wait for a connection or a command
    #[arg(long, value_name = "SECONDS", default_value = "30", value_parser = positive_seconds)]
    pub timeout: Duration,
}

impl Connection {
    pub fn block_options(&self) -> block::Options {
        use block::Options;
        let options = Options::new()
            .host(self.client.hostnqn.as_str())
            .timeout(self.timeout)
            .provider(provider(self.client.provider));
        let options = with(options, self.client.secret.clone(), Options::secret);
        let options = with(options, self.client.controller_secret.clone(), Options::controller_secret);
        let tls_key = self.tls_key.clone().map(|key| if self.tls_key_compat { key.compat() } else { key });
        let options = with(options, tls_key, Options::tls_key);
        let options = with(options, self.nsid, Options::nsid);
        let options = with(options, self.client.source, Options::source);
        with(options, self.mtu, Options::mtu_max)
    }

    pub fn messaging_options(&self) -> messaging::Options {
        with(self.client.messaging_options().timeout(self.timeout), self.mtu, messaging::Options::mtu_max)
    }

    pub fn object_options(&self) -> Result<object::Options, rocewell::Error> {
        use object::Options;
        let options = Options::from_env()?.timeout(self.timeout).provider(provider(self.client.provider));
        let options = with(options, self.client.source, Options::source);
        let options = with(options, self.ca_bundle.clone(), Options::ca_bundle);
        Ok(with(options, self.mtu, Options::mtu_max))
    }
}

/// Sets an option if its flag was given.
pub fn with<O, T>(options: O, value: Option<T>, set: fn(O, T) -> O) -> O {
    value.into_iter().fold(options, set)
}

fn path_mtu(text: &str) -> Result<u32, &'static str> {
    let parsed = text.parse().ok().filter(|mtu| [256, 512, 1024, 2048, 4096].contains(mtu));
    parsed.ok_or("use 256, 512, 1024, 2048 or 4096; an Ethernet MTU of 1500 carries 1024")
}
