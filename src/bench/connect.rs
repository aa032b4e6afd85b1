//! From a URL to a connected initiator.

use std::io::ErrorKind;
use std::net::{IpAddr, Ipv4Addr};

use rocewell_block::initiator::{Initiator, Options};
use rocewell_config::Provider;
use rocewell_engine::Idle;
use rocewell_fabric::select::{self, ProviderKind};
use rocewell_fabric::soft::Soft;
use rocewell_fabric::verbs::Verbs;
use rocewell_fabric::{Fabric, FabricError, Opened};
use rocewell_wire::nvme::tcp::Digests;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use super::arguments::Transport;
use super::{Arguments, Error};

const LOOPBACK_ATTEMPTS: usize = 16;
const SOFT_IN_CAPSULE_DEPTH_MAX: usize = 4;

/// Also returns the transport in words.
pub fn connect(arguments: &Arguments) -> Result<(Initiator, String), Error> {
    let options = options(arguments);
    if arguments.url.transport == Transport::Tcp {
        allow_many_sockets();
        let digests = Digests { header: arguments.header_digest, data: arguments.data_digest };
        return Ok((Initiator::connect_tcp(&options, arguments.source, digests)?, "TCP".to_owned()));
    }
    let target = options.target.ip();
    let source = match arguments.source {
        Some(source) => source,
        None if target.is_loopback() && arguments.provider != Provider::Verbs => {
            return connect_rdma(&for_soft(arguments, &options), open_on_loopback(arguments, &options)?);
        }
        None => select::source_for(target).map_err(|source| Error::NoRoute { target, source })?,
    };
    let provider = match arguments.provider {
        Provider::Auto => select::choose(source)?.kind,
        Provider::Verbs => ProviderKind::Verbs,
        Provider::Soft => ProviderKind::Soft,
    };
    match provider {
        ProviderKind::Verbs => connect_rdma(&options, open::<Verbs>(arguments, &options, source)?),
        ProviderKind::Soft if source == target => Err(shared_address(target)),
        ProviderKind::Soft => {
            connect_rdma(&for_soft(arguments, &options), open::<Soft>(arguments, &options, source)?)
        }
    }
}

/// A capsule with data ends in a short packet, and that ends a batch of UDP segments. Data that the target
/// fetches comes in equal packets, which is worth the round trip once there are enough of them.
fn for_soft(arguments: &Arguments, options: &Options) -> Options {
    let fetches = arguments.in_capsule.is_none() && arguments.in_flight() > SOFT_IN_CAPSULE_DEPTH_MAX;
    Options { in_capsule_max: if fetches { 0 } else { options.in_capsule_max }, ..options.clone() }
}

fn options(arguments: &Arguments) -> Options {
    Options {
        target: arguments.url.address,
        subsystem_nqn: arguments.url.nqn.clone(),
        host_nqn: arguments.hostnqn.to_string(),
        host_id: host_id(arguments.hostnqn.as_str()),
        nsid: arguments.nsid,
        queues: arguments.queues() + usize::from(arguments.idle_queues),
        depth: arguments.depth,
        buffers: arguments.in_flight(),
        buffer_size: arguments.size.0 as usize,
        in_capsule_max: arguments.in_capsule.and_then(|size| size.0.try_into().ok()).unwrap_or(u32::MAX),
        timeout: arguments.timeout,
        idle: if arguments.cpu.is_some() { Idle::Spin } else { Idle::Sleep },
    }
}

/// The same for every run under one name, since a target may insist that they go together.
fn host_id(host_nqn: &str) -> [u8; 16] {
    let seed =
        host_nqn.bytes().fold(0, |seed, byte| fastrand::Rng::with_seed(seed ^ u64::from(byte)).u64(..));
    fastrand::Rng::with_seed(seed).u128(1..).to_le_bytes()
}

fn allow_many_sockets() {
    let maximum = getrlimit(Resource::Nofile).maximum;
    // If this fails, so does creating a socket beyond the old limit, which says so.
    let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
}

fn open<F: Fabric>(
    arguments: &Arguments,
    options: &Options,
    source: IpAddr,
) -> Result<Opened<F>, FabricError> {
    // At worst, every I/O queue has a controller and an admin queue of its own.
    let queue_pairs_max = 2 * options.queues as u32;
    let defaults = rocewell_fabric::Options::new(source);
    F::open(&rocewell_fabric::Options { queue_pairs_max, mtu_max: arguments.mtu, ..defaults })
}

/// RoCE has one UDP port, so each endpoint on loopback needs an address of its own.
fn open_on_loopback(arguments: &Arguments, options: &Options) -> Result<Opened<Soft>, Error> {
    let target = options.target.ip();
    if target.is_ipv6() {
        return Err(shared_address(target));
    }
    let random =
        || IpAddr::from(Ipv4Addr::new(127, fastrand::u8(1..), fastrand::u8(..), fastrand::u8(1..255)));
    for source in std::iter::repeat_with(random).filter(|&source| source != target).take(LOOPBACK_ATTEMPTS) {
        match open(arguments, options, source) {
            Err(FabricError::System { source, .. }) if source.kind() == ErrorKind::AddrInUse => {}
            opened => return Ok(opened?),
        }
    }
    Err(Error::Usage(
        "UDP port 4791 is taken on every loopback address tried; give one with --source".to_owned(),
    ))
}

fn shared_address(target: IpAddr) -> Error {
    Error::Usage(format!(
        "soft RoCE cannot share {target} with the target; give another local address with --source"
    ))
}

fn connect_rdma<F: Fabric>(options: &Options, opened: Opened<F>) -> Result<(Initiator, String), Error> {
    let transport = format!("RDMA ({}: {})", F::NAME, opened.fabric.describe());
    Ok((Initiator::connect_rdma(options, opened)?, transport))
}
