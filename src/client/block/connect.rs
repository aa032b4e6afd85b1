//! From a URL to a connected initiator.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use rocewell_auth::Names;
use rocewell_engine::{Idle, Span};
use rocewell_fabric::{Fabric, Opened};
use rocewell_wire::claim::Claim;
use rocewell_wire::nvme::fabrics::{DISCOVERY_NQN, NQN_LENGTH_MAX};
use rocewell_wire::nvme::log::DiscoveryEntry;

use super::{Options, Protocol, Url, Volume};
use crate::fabric::{self, AnyFabric};
use crate::initiator::{self, Discovered, Identity, Initiator, NamedVolume, Patience};
use crate::progress_thread::ProgressThread;
use crate::{Error, ErrorKind, Memory};

/// Queue and command identifiers have 16 bits, and the highest is reserved.
const COUNT_MAX: usize = 0xfffe;
const IN_FLIGHT_MAX: usize = 1 << 22;
/// A request with data ends in a short packet, and that ends a batch of UDP segments. Data that the target
/// fetches comes in equal packets, which is worth the round trip once there are enough of them.
const SOFT_INLINE_DEPTH_MAX: usize = 4;

/// What a connection found.
#[derive(Clone, Copy)]
pub(super) struct Description {
    pub volume: Volume,
    pub identity: Identity,
    pub controllers: usize,
    /// Whether memory must be pinned for a device before a transfer can use it.
    pub pins_memory: bool,
}

pub(super) struct Connection {
    pub initiator: ProgressThread<Initiator>,
    pub description: Description,
    /// In words.
    pub transport: String,
}

pub(super) struct Failure {
    pub error: Error,
    /// The target itself has said that the volume cannot be had just now.
    pub is_passing: bool,
    /// Which volume it said that of.
    pub volume: Option<NamedVolume>,
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self { error, is_passing: false, volume: None }
    }
}

impl From<initiator::Error> for Failure {
    fn from(error: initiator::Error) -> Self {
        let (is_answer, volume) = match error {
            initiator::Error::Claim { volume, .. } => (true, volume),
            initiator::Error::Command { .. } | initiator::Error::Refused { .. } => (true, None),
            _ => (false, None),
        };
        let error = Error::from(error);
        Self { is_passing: is_answer && error.kind() == ErrorKind::Unavailable, error, volume }
    }
}

/// One attempt to connect, at one of a URL's addresses.
pub(super) struct Attempt<'a> {
    pub url: &'a Url,
    pub address: SocketAddr,
    pub memory: &'a Memory,
    pub options: &'a Options,
    pub nsid: Option<u32>,
    pub patience: &'a Patience,
    /// For each step.
    pub timeout: Duration,
}

impl Attempt<'_> {
    pub fn connect(&self, claim: Option<Claim>) -> Result<Connection, Failure> {
        let (mut initiator, transport, pins_memory) =
            self.open(self.memory, initiator::Options { claim, ..self.settings()? })?;
        initiator.set_timeout(self.options.timeout);
        let Initiator { volume, identity, .. } = initiator;
        let description = Description { volume, identity, controllers: initiator.controllers(), pins_memory };
        Ok(Connection { initiator: ProgressThread::start(initiator)?, description, transport })
    }

    pub fn discover(&self) -> Result<Vec<Discovered>, Failure> {
        let settings = initiator::Options {
            subsystem_nqn: DISCOVERY_NQN.to_owned(),
            queues: 0,
            borrows: false,
            ..self.settings()?
        };
        let trtype = match self.url.protocol() {
            Protocol::NvmeTcp => DiscoveryEntry::TRTYPE_TCP,
            _ => DiscoveryEntry::TRTYPE_RDMA,
        };
        // The session's own memory could be slow to register.
        let (initiator, ..) = self.open(&Memory::new(1)?, settings.clone())?;
        Ok(initiator.discover(&settings, self.url.export(), trtype)?)
    }

    /// Also returns the transport in words, and whether it pins memory.
    fn open(
        &self,
        memory: &Memory,
        mut settings: initiator::Options,
    ) -> Result<(Initiator, String, bool), Failure> {
        let options = self.options;
        if self.url.protocol() == Protocol::NvmeTcp {
            let names = Names { host: &options.host.nqn, subsystem: &settings.subsystem_nqn };
            let psks = options.tls_key.as_ref().map_or(Ok(Vec::new()), |key| key.offers(names))?;
            let transport = if psks.is_empty() { "TCP" } else { "TCP with TLS" };
            let initiator = Initiator::connect_tcp(&settings, options.fabric.source, options.digests, psks)?;
            return Ok((initiator, transport.to_owned(), false));
        }
        // Each queue has a data queue pair, or at worst a controller and an admin queue of its own.
        let (fabric, source) = fabric::open(options.fabric, self.address.ip(), 2 * options.queues as u32)?;
        let pins_memory = matches!(fabric, AnyFabric::Verbs(_));
        let (initiator, transport) = match fabric {
            AnyFabric::Verbs(opened) => self.over_rdma(memory, &settings, *opened, source),
            AnyFabric::Soft(opened) => {
                if options.inline_max.is_none() && options.queues * options.depth > SOFT_INLINE_DEPTH_MAX {
                    settings.in_capsule_max = 0;
                }
                self.over_rdma(memory, &settings, *opened, source)
            }
        }?;
        Ok((initiator, transport, pins_memory))
    }

    fn over_rdma<F: Fabric>(
        &self,
        memory: &Memory,
        settings: &initiator::Options,
        opened: Opened<F>,
        source: IpAddr,
    ) -> initiator::Result<(Initiator, String)> {
        let transport = fabric::describe(&opened.fabric);
        let initiator = match self.url.protocol() {
            Protocol::Direct => {
                Initiator::connect_direct(settings, memory.sharing(), opened, source, self.options.shortcuts)
            }
            _ => Initiator::connect_rdma(settings, memory.sharing(), opened),
        };
        Ok((initiator?, transport))
    }

    fn settings(&self) -> Result<initiator::Options, Error> {
        let options = self.options;
        let inline_max = options.inline_max.and_then(|bytes| bytes.try_into().ok()).unwrap_or(u32::MAX);
        Ok(initiator::Options {
            keys: options.host.keys()?,
            target: self.address,
            subsystem_nqn: self.url.export().to_owned(),
            host_nqn: options.host.nqn.clone(),
            host_id: host_id(&options.host.nqn),
            nsid: self.nsid,
            queues: options.queues,
            depth: options.depth as u16,
            in_capsule_max: inline_max,
            bare_write_max: inline_max,
            timeout: self.timeout,
            idle: if options.spins { Idle::Spin } else { Idle::Sleep },
            patience: self.patience.clone(),
            claim: None,
            borrows: options.borrows,
        })
    }
}

pub(super) fn check(url: &Url, memory: Span, options: &Options) -> Result<(), Error> {
    let Options { queues, depth, .. } = *options;
    Err(Error::invalid(if !(1..=COUNT_MAX).contains(&queues) || !(1..=COUNT_MAX).contains(&depth) {
        format!("the queues and the depth must each be from 1 to {COUNT_MAX}")
    } else if queues * depth > IN_FLIGHT_MAX {
        format!("the queues together may hold at most {IN_FLIGHT_MAX} requests")
    } else if options.host.nqn.len() > NQN_LENGTH_MAX {
        format!("a host's NQN has at most {NQN_LENGTH_MAX} bytes")
    } else if matches!(options.nsid, Some(0 | u32::MAX)) {
        "an NSID is from 1 to 4294967294".to_owned()
    } else if options.fabric.source.is_some_and(|source| source.is_ipv4() != url.address().is_ipv4()) {
        "the source and the URL must both be IPv4 or both be IPv6".to_owned()
    } else if options.tls_key.is_some() && url.protocol() != Protocol::NvmeTcp {
        "a TLS key needs an nvme+tcp:// URL; RoCE is not encrypted".to_owned()
    } else if memory.is_empty() {
        "the session's memory is empty".to_owned()
    } else {
        return Ok(());
    }))
}

/// The same for every run under one name, since a target may insist that they go together.
fn host_id(host_nqn: &str) -> [u8; 16] {
    let seed =
        host_nqn.bytes().fold(0, |seed, byte| fastrand::Rng::with_seed(seed ^ u64::from(byte)).u64(..));
    fastrand::Rng::with_seed(seed).u128(1..).to_le_bytes()
}
