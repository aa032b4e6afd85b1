//! The command line.

use std::net::IpAddr;
use std::time::Duration;

use clap::{Args, ValueEnum, value_parser};
use rocewell::block::{Protocol, Url};
use rocewell_config::{Nqn, Provider, Size};
use serde::Serialize;

use super::Error;

/// A keyed SGL cannot describe more.
const SIZE_MAX: Size = Size(8 << 20);
const BUFFERS_MAX: Size = Size(16 << 30);

#[derive(Args, Debug)]
pub struct Arguments {
    /// direct://IP:PORT/EXPORT, nvme+rdma://IP:PORT/NQN or nvme+tcp://IP:PORT/NQN
    pub(super) url: Url,
    /// write, randwrite and mixed destroy the volume's data
    #[arg(long, value_enum, default_value = "randread")]
    pub(super) pattern: Pattern,
    /// Bytes in one operation
    #[arg(long, default_value = "4KiB")]
    pub(super) size: Size,
    /// Operations in flight on each queue
    #[arg(long, default_value_t = 32, value_parser = value_parser!(u16).range(1..=0xfffe))]
    pub(super) depth: u16,
    /// How long to measure
    #[arg(long, default_value = "5", value_parser = positive_seconds)]
    pub(super) seconds: Duration,
    /// How long to run before measuring
    #[arg(long, value_name = "SECONDS", default_value = "0", value_parser = seconds)]
    pub(super) warmup: Duration,
    /// Cover the namespace one time instead of running for --seconds
    #[arg(long, conflicts_with = "seconds")]
    pub(super) once: bool,
    /// Use only this much of the namespace, from its start
    #[arg(long, value_name = "SIZE")]
    pub(super) span: Option<Size>,
    /// The share of reads in the mixed pattern
    #[arg(long, value_name = "PERCENT", default_value_t = 70, value_parser = value_parser!(u8).range(0..=100))]
    pub(super) read_percent: u8,
    /// Stamp what is written, and check what is read
    #[arg(long)]
    pub(super) verify: bool,
    /// Print the report as JSON
    #[arg(long)]
    pub(super) json: bool,
    /// Run on this CPU, and spin instead of sleeping
    #[arg(long, value_name = "N")]
    pub(super) cpu: Option<usize>,
    /// Busy I/O queues
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u16).range(1..))]
    queues: u16,
    /// I/O queues that are connected but carry no load
    #[arg(long, value_name = "N", default_value_t = 0)]
    pub(super) idle_queues: u16,
    /// The name that the target knows this host by
    #[arg(long, value_name = "NQN", default_value = "nqn.2026-12.io.rocewell:bench")]
    pub(super) hostnqn: Nqn,
    /// The namespace [default: the first]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..0xffff_ffff))]
    pub(super) nsid: Option<u32>,
    /// The local address [default: by the route; for RDMA on loopback, a free 127.x address]
    #[arg(long, value_name = "IP")]
    pub(super) source: Option<IpAddr>,
    /// RDMA: auto, verbs or soft
    #[arg(long, default_value = "auto")]
    pub(super) provider: Provider,
    /// RDMA: the largest path MTU: 256, 512, 1024, 2048 or 4096
    #[arg(long, value_name = "BYTES", value_parser = path_mtu)]
    pub(super) mtu: Option<u32>,
    /// TCP: protect headers with CRC32C
    #[arg(long)]
    pub(super) header_digest: bool,
    /// TCP: protect data with CRC32C
    #[arg(long)]
    pub(super) data_digest: bool,
    /// The longest write to send inside its command [default: the target's limit; on soft RoCE beyond depth 4, 0]
    #[arg(long, value_name = "SIZE")]
    pub(super) in_capsule: Option<Size>,
    /// Direct: move all data over the data queue pair, as DOCA's target does
    #[arg(long)]
    pub(super) no_shortcuts: bool,
    /// The longest wait for a connection or a command
    #[arg(long, value_name = "SECONDS", default_value = "30", value_parser = positive_seconds)]
    pub(super) timeout: Duration,
}

impl Arguments {
    pub(super) fn queues(&self) -> usize {
        self.queues.into()
    }

    /// Operations in flight on all queues together.
    pub(super) fn in_flight(&self) -> usize {
        self.queues() * usize::from(self.depth)
    }

    /// What can be checked before connecting, and is beyond clap.
    pub(super) fn check(&self) -> Result<(), Error> {
        let is_tcp = self.url.protocol() == Protocol::NvmeTcp;
        let is_direct = self.url.protocol() == Protocol::Direct;
        let unit = if is_direct { 64 } else { 512 };
        let problem = if self.size.0 == 0 || !self.size.0.is_multiple_of(unit) || self.size.0 > SIZE_MAX.0 {
            format!("--size must be a multiple of {unit} bytes, up to {SIZE_MAX}")
        } else if self.size.0 * self.in_flight() as u64 > BUFFERS_MAX.0 {
            format!("--size, --depth and --queues together need more than {BUFFERS_MAX} of buffers")
        } else if !is_tcp && (self.header_digest || self.data_digest) {
            "--header-digest and --data-digest need an nvme+tcp:// URL".to_owned()
        } else if is_tcp && self.mtu.is_some() {
            "--mtu needs an nvme+rdma:// URL, or a direct:// one".to_owned()
        } else if self.no_shortcuts && !is_direct {
            "--no-shortcuts needs a direct:// URL".to_owned()
        } else {
            return Ok(());
        };
        Err(Error::Usage(problem))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
#[value(rename_all = "lower")]
pub enum Pattern {
    Read,
    Write,
    RandRead,
    RandWrite,
    Mixed,
}

impl Pattern {
    pub fn writes(self) -> bool {
        !matches!(self, Self::Read | Self::RandRead)
    }

    pub fn is_random(self) -> bool {
        !matches!(self, Self::Read | Self::Write)
    }
}

fn seconds(text: &str) -> Result<Duration, &'static str> {
    let parsed = text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    parsed.ok_or("use a number of seconds, such as 5 or 0.5")
}

fn positive_seconds(text: &str) -> Result<Duration, &'static str> {
    Some(seconds(text)?).filter(|time| !time.is_zero()).ok_or("it must be more than zero")
}

fn path_mtu(text: &str) -> Result<u32, &'static str> {
    let parsed = text.parse().ok().filter(|mtu| [256, 512, 1024, 2048, 4096].contains(mtu));
    parsed.ok_or("use 256, 512, 1024, 2048 or 4096; an Ethernet MTU of 1500 carries 1024")
}
