//! From a URL to a connected initiator.

use std::net::IpAddr;

use rocewell_auth::Names;
use rocewell_engine::{Idle, Span};
use rocewell_fabric::{Fabric, Opened};
use rocewell_wire::nvme::fabrics::NQN_LENGTH_MAX;

use super::{Options, Protocol, Url};
use crate::fabric::{self, AnyFabric};
use crate::initiator::{self, Initiator};
use crate::{Error, Memory};

/// Queue and command identifiers have 16 bits, and the highest is reserved.
const COUNT_MAX: usize = 0xfffe;
const IN_FLIGHT_MAX: usize = 1 << 22;
/// A request with data ends in a short packet, and that ends a batch of UDP segments. Data that the target
/// fetches comes in equal packets, which is worth the round trip once there are enough of them.
const SOFT_INLINE_DEPTH_MAX: usize = 4;

/// Also returns the transport in words.
pub(super) fn connect(url: &Url, memory: &Memory, options: &Options) -> Result<(Initiator, String), Error> {
    check(url, memory.span(), options)?;
    memory.admit(Some(url.address()), options.timeout)?;
    let mut settings = settings(url, options)?;
    if url.protocol() == Protocol::NvmeTcp {
        let names = Names { host: &options.host.nqn, subsystem: url.export() };
        let psks = options.tls_key.as_ref().map_or(Ok(Vec::new()), |key| key.offers(names))?;
        let transport = if psks.is_empty() { "TCP" } else { "TCP with TLS" };
        let initiator = Initiator::connect_tcp(&settings, options.fabric.source, options.digests, psks)?;
        return Ok((initiator, transport.to_owned()));
    }
    // Each queue has a data queue pair, or at worst a controller and an admin queue of its own.
    match fabric::open(options.fabric, url.address().ip(), 2 * options.queues as u32)? {
        (AnyFabric::Verbs(opened), source) => over_rdma(url, memory, options, &settings, *opened, source),
        (AnyFabric::Soft(opened), source) => {
            if options.inline_max.is_none() && options.queues * options.depth > SOFT_INLINE_DEPTH_MAX {
                settings.in_capsule_max = 0;
            }
            over_rdma(url, memory, options, &settings, *opened, source)
        }
    }
}

fn over_rdma<F: Fabric>(
    url: &Url,
    memory: &Memory,
    options: &Options,
    settings: &initiator::Options,
    opened: Opened<F>,
    source: IpAddr,
) -> Result<(Initiator, String), Error> {
    let transport = fabric::describe(&opened.fabric);
    let initiator = match url.protocol() {
        Protocol::Direct => {
            Initiator::connect_direct(settings, memory.sharing(), opened, source, options.shortcuts)
        }
        _ => Initiator::connect_rdma(settings, memory.sharing(), opened),
    };
    Ok((initiator?, transport))
}

fn check(url: &Url, memory: Span, options: &Options) -> Result<(), Error> {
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

fn settings(url: &Url, options: &Options) -> Result<initiator::Options, Error> {
    let inline_max = options.inline_max.and_then(|bytes| bytes.try_into().ok()).unwrap_or(u32::MAX);
    Ok(initiator::Options {
        keys: options.host.keys()?,
        target: url.address(),
        subsystem_nqn: url.export().to_owned(),
        host_nqn: options.host.nqn.clone(),
        host_id: host_id(&options.host.nqn),
        nsid: options.nsid,
        queues: options.queues,
        depth: options.depth as u16,
        in_capsule_max: inline_max,
        bare_write_max: inline_max,
        timeout: options.timeout,
        idle: if options.spins { Idle::Spin } else { Idle::Sleep },
    })
}

/// The same for every run under one name, since a target may insist that they go together.
fn host_id(host_nqn: &str) -> [u8; 16] {
    let seed =
        host_nqn.bytes().fold(0, |seed, byte| fastrand::Rng::with_seed(seed ^ u64::from(byte)).u64(..));
    fastrand::Rng::with_seed(seed).u128(1..).to_le_bytes()
}
