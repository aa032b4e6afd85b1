//! Opening RDMA on the local address from which a target is reached.

use std::net::IpAddr;

use rocewell_engine::Span;
use rocewell_fabric::select::{self, ProviderKind};
use rocewell_fabric::soft::Soft;
use rocewell_fabric::verbs::Verbs;
use rocewell_fabric::{Access, Fabric, Opened, Options, QueuePair, QueuePairShape, Region, UdpPort};

use super::{Error, ErrorKind};

/// What speaks RoCE on this machine.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Provider {
    /// [`Self::Verbs`] if an RDMA device owns the local address, and [`Self::Soft`] if not.
    #[default]
    Auto,
    /// An RDMA NIC or the kernel's Soft-RoCE, through libibverbs.
    Verbs,
    /// UDP sockets. Any number of sessions on one local address can reach an appliance's soft provider. Only the
    /// one that has UDP port 4791 there can reach any other target.
    Soft,
}

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct FabricOptions {
    pub provider: Provider,
    pub source: Option<IpAddr>,
    pub mtu_max: Option<u32>,
}

/// The builder methods of some options whose field `fabric` is [`FabricOptions`].
macro_rules! fabric_setters {
    () => {
        /// The local address. The default is the route's.
        pub fn source(self, source: std::net::IpAddr) -> Self {
            Self { fabric: FabricOptions { source: Some(source), ..self.fabric }, ..self }
        }

        /// RDMA: what speaks RoCE.
        pub fn provider(self, provider: $crate::Provider) -> Self {
            Self { fabric: FabricOptions { provider, ..self.fabric }, ..self }
        }

        /// RDMA: a bound on the path MTU, from 256 to 4096 bytes. The link's own always applies.
        pub fn mtu_max(self, bytes: u32) -> Self {
            Self { fabric: FabricOptions { mtu_max: Some(bytes), ..self.fabric }, ..self }
        }
    };
}
pub(super) use fabric_setters;

pub(super) enum AnyFabric {
    Soft(Box<Opened<Soft>>),
    Verbs(Box<Opened<Verbs>>),
}

/// Either provider's shared protection domain.
pub(super) trait Domain: Send + Sync {
    fn new_region(&self, memory: Span, access: Access) -> Result<Box<dyn Region>, Error>;

    fn new_queue_pair(&self, shape: QueuePairShape) -> Result<Box<dyn QueuePair>, Error>;
}

impl<F: Fabric> Domain for F {
    fn new_region(&self, memory: Span, access: Access) -> Result<Box<dyn Region>, Error> {
        Ok(Box::new(self.register(self.shared_domain(), memory, access).map_err(Error::of_fabric)?))
    }

    fn new_queue_pair(&self, shape: QueuePairShape) -> Result<Box<dyn QueuePair>, Error> {
        Ok(Box::new(self.create_queue_pair(self.shared_domain(), shape).map_err(Error::of_fabric)?))
    }
}

/// Also returns the local address.
pub(super) fn open(
    wanted: FabricOptions,
    target: IpAddr,
    queue_pairs_max: u32,
) -> Result<(AnyFabric, IpAddr), Error> {
    let source = match wanted.source {
        Some(source) => source,
        None if target.is_loopback() && wanted.provider != Provider::Verbs => loopback_source(target),
        None => select::source_for(target)
            .map_err(|error| Error::new(ErrorKind::Unavailable, format!("cannot reach {target}: {error}")))?,
    };
    let kind = match wanted.provider {
        Provider::Auto => select::choose(source).map_err(Error::of_fabric)?.kind,
        Provider::Verbs => ProviderKind::Verbs,
        Provider::Soft => ProviderKind::Soft,
    };
    // On the target's own address the port is the target's, even while that restarts.
    let udp_port = if source.to_canonical() == target.to_canonical() {
        UdpPort::Dynamic
    } else {
        UdpPort::StandardIfFree
    };
    let options = Options { queue_pairs_max, mtu_max: wanted.mtu_max, udp_port, ..Options::new(source) };
    let opened = match kind {
        ProviderKind::Verbs => Verbs::open(&options).map(|opened| AnyFabric::Verbs(opened.into())),
        ProviderKind::Soft => Soft::open(&options).map(|opened| AnyFabric::Soft(opened.into())),
    };
    Ok((opened.map_err(Error::of_fabric)?, source))
}

/// For people: the provider, its device and its MTU.
pub(super) fn describe<F: Fabric>(fabric: &F) -> String {
    format!("RDMA ({}: {})", F::NAME, fabric.describe())
}

/// The soft provider's address towards a target on loopback. One of its own is likely to have port 4791 free, which
/// any target can answer to, and keeps that port free on the addresses that targets use.
fn loopback_source(target: IpAddr) -> IpAddr {
    if target.is_ipv6() {
        target
    } else {
        [127, fastrand::u8(1..), fastrand::u8(..), fastrand::u8(1..255)].into()
    }
}
