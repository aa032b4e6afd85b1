//! The command line.

use std::str::FromStr;
use std::time::Duration;

use clap::{Args, ValueEnum, value_parser};
use rocewell::block::{self, Protocol};
use rocewell::{object, rpc};
use rocewell_config::Size;
use rocewell_wire::messaging::rpc::ECHO_MAX;
use serde::Serialize;

use super::{Error, Result};
use crate::client_flags::{positive_seconds, seconds};
use crate::connection::Connection;

/// A keyed SGL cannot describe more.
const SIZE_MAX: Size = Size(8 << 20);
const OBJECT_SIZE_MAX: Size = Size(5 << 30);
/// One channel takes no more.
const OBJECT_DEPTH_MAX: u16 = 64;
const BUFFERS_MAX: Size = Size(16 << 30);

#[derive(Clone, Debug)]
pub enum Url {
    Block(block::Url),
    Bucket(object::Url),
    Rpc(rpc::Url),
    Arrow(String),
}

impl FromStr for Url {
    type Err = rocewell::Error;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text.split_once("://").map(|(scheme, _)| scheme.to_ascii_lowercase()).as_deref() {
            Some(scheme) if scheme.starts_with("s3") => text.parse().map(Self::Bucket),
            Some("rpc") => text.parse().map(Self::Rpc),
            Some("arrow") => Ok(Self::Arrow(text.to_owned())),
            _ => text.parse().map(Self::Block),
        }
    }
}

#[derive(Args, Debug)]
pub struct Arguments {
    /// direct://IP:PORT/EXPORT, nvme+rdma://IP:PORT/NQN, nvme+tcp://IP:PORT/NQN, rpc://IP:PORT,
    /// s3+http://HOST:PORT/BUCKET (or s3+https, s3+rdma, s3+rdma+https) or arrow://IP:PORT/BUCKET/KEY. The last two
    /// take AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY from the environment
    pub(super) url: Url,
    /// write, randwrite and mixed destroy the volume's data
    #[arg(long, value_enum, default_value = "randread")]
    pub(super) pattern: Pattern,
    /// Bytes in one operation, object or request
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
    /// Use only this much of the namespace, from its start. S3: the objects together [default: one for each of --depth]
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
    /// Busy I/O queues. RPC: connections to each peer
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u16).range(1..))]
    queues: u16,
    /// I/O queues that are connected but carry no load
    #[arg(long, value_name = "N", default_value_t = 0)]
    pub(super) idle_queues: u16,
    #[command(flatten)]
    pub(super) connection: Connection,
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
    #[command(flatten)]
    pub(super) rpc: Rpc,
    #[command(flatten)]
    pub(super) arrow: crate::arrow::Reading,
}

#[derive(Args, Debug)]
#[command(next_help_heading = "RPC")]
pub struct Rpc {
    /// Bytes in one response [default: --size]
    #[arg(long, value_name = "SIZE")]
    pub response_size: Option<Size>,
    /// Another appliance to call. It may be repeated
    #[arg(long = "peer", value_name = "URL")]
    pub peers: Vec<rpc::Url>,
    /// Start so many calls a second in all, and time each from when it was due [default: a closed loop]
    #[arg(long, value_name = "CALLS", value_parser = rate)]
    pub rate: Option<f64>,
    /// The gaps between calls
    #[arg(long, value_enum, default_value = "constant", requires = "rate")]
    pub gaps: Gaps,
    /// Replace one connection after another, this often
    #[arg(long, value_name = "SECONDS", value_parser = positive_seconds)]
    pub churn: Option<Duration>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Gaps {
    Constant,
    Exponential,
}

impl Arguments {
    pub(super) fn queues(&self) -> usize {
        usize::from(self.queues) * (1 + self.rpc.peers.len())
    }

    /// Operations in flight on all queues together.
    pub(super) fn in_flight(&self) -> usize {
        self.queues() * usize::from(self.depth)
    }

    pub(super) fn time_limit(&self) -> Duration {
        if self.once { Duration::MAX } else { self.seconds }
    }

    /// What can be checked before connecting, and is beyond clap.
    pub(super) fn check(&self) -> Result<()> {
        let protocol = if let Url::Block(url) = &self.url { Some(url.protocol()) } else { None };
        let (is_tcp, is_direct) = (protocol == Some(Protocol::NvmeTcp), protocol == Some(Protocol::Direct));
        let (is_rpc, is_arrow) = (matches!(self.url, Url::Rpc(_)), matches!(self.url, Url::Arrow(_)));
        let (least, unit, most) = match protocol {
            None if is_rpc => (0, 1, Size(ECHO_MAX.into())),
            None => (64, 64, OBJECT_SIZE_MAX),
            Some(Protocol::Direct) => (64, 64, SIZE_MAX),
            Some(_) => (512, 512, SIZE_MAX),
        };
        let Rpc { response_size, peers, rate, churn, .. } = &self.rpc;
        let is_for_rpc = response_size.is_some() || !peers.is_empty() || rate.is_some() || churn.is_some();
        let is_for_blocks =
            self.idle_queues > 0 || self.connection.nsid.is_some() || self.in_capsule.is_some();
        let is_for_storage = self.pattern.writes() || self.span.is_some() || (is_rpc && self.once);
        let problem = if !(least..=most.0).contains(&self.size.0) || !self.size.0.is_multiple_of(unit) {
            format!("--size must be a multiple of {unit} bytes, up to {most}")
        } else if is_for_rpc && !is_rpc {
            "--response-size, --peer, --rate and --churn need an rpc:// URL".to_owned()
        } else if *response_size > Some(most) {
            format!("--response-size is at most {most}")
        } else if protocol.is_none() && (is_for_blocks || (self.queues > 1 && !is_rpc)) {
            "--queues, --idle-queues, --nsid and --in-capsule are not for this URL".to_owned()
        } else if (is_rpc || is_arrow) && (is_for_storage || (is_arrow && self.verify)) {
            "a pattern that writes, --span, --once for RPC and --verify for Arrow are not for this URL"
                .to_owned()
        } else if self.connection.ca_bundle.is_some()
            && !matches!(&self.url, Url::Bucket(url) if url.is_https())
        {
            "--ca-bundle needs an s3+https:// or s3+rdma+https:// URL".to_owned()
        } else if self.arrow.lent && !is_arrow {
            "--lent needs an arrow:// URL".to_owned()
        } else if matches!(self.url, Url::Bucket(_)) && self.depth > OBJECT_DEPTH_MAX {
            format!("--depth is at most {OBJECT_DEPTH_MAX} for S3")
        } else if self.size.0 * self.in_flight() as u64 > BUFFERS_MAX.0 {
            format!("--size, --depth and --queues together need more than {BUFFERS_MAX} of buffers")
        } else if !is_tcp && (self.header_digest || self.data_digest) {
            "--header-digest and --data-digest need an nvme+tcp:// URL".to_owned()
        } else if !is_tcp && self.connection.tls_key.is_some() {
            "--tls-key-file needs an nvme+tcp:// URL; RoCE is not encrypted".to_owned()
        } else if is_tcp && self.connection.mtu.is_some() {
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

    pub fn reads(self) -> bool {
        !matches!(self, Self::Write | Self::RandWrite)
    }

    pub fn is_random(self) -> bool {
        !matches!(self, Self::Read | Self::Write)
    }
}

fn rate(text: &str) -> Result<f64, &'static str> {
    let parsed = text.parse().ok().filter(|rate| (0.001..=1e9).contains(rate));
    parsed.ok_or("use a number of calls a second, such as 10000")
}
