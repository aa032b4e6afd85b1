//! The `soft` provider: RoCEv2 on ordinary UDP sockets. `docs/internals/soft-roce.md` describes it.
//!
//! The protocols are state machines without I/O, in [`rc`] and [`cm`]. A worker and the manager each join
//! one of them to a socket of their own. All unsafe code is in [`socket`].

mod cm;
mod counters;
mod incoming;
mod ip_ids;
mod manager;
mod packet_socket;
mod queue_pair;
mod rc;
mod regions;
mod send_batch;
mod socket;
#[cfg(test)]
mod tests;
mod worker;

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use rocewell_engine::{MemoryError, Slab, Span, Time};
use rocewell_wire::roce::{MTU_MAX, OVERHEAD_MAX, UDP_PORT};
use rustix::net::{AddressFamily, SocketFlags, SocketType, socket_with, sockopt};

use crate::error::cannot;
use crate::select::{ProviderKind, interface_mtu, interface_of};
use crate::{
    Access, Fabric, FabricError, Opened, Options, QueuePairShape, ReadDepths, Result, Tuning, UdpPort,
};
pub use manager::Manager;
use packet_socket::PacketSocket;
pub use queue_pair::QueuePair;
use queue_pair::{QpnAllocator, READS_MAX};
use rc::Transport;
use regions::Regions;
pub use regions::{Domain, Region};
use send_batch::{SendBatch, SourcePort};
use socket::random;
pub use worker::Worker;

/// Socket 0 is the manager's, and the QPNs of socket 255 include the multicast one.
const WORKERS_MAX: usize = 254;
const MTU_MIN: u32 = 256;
/// Each worker's source ports. More would spread better over ECMP, and put fewer packets in a datagram.
const SENDERS: u8 = 4;

/// A QPN's top byte, which numbers the socket that its packets go to.
#[inline]
fn socket_index(qpn: u32) -> u8 {
    (qpn >> 16) as u8
}

#[derive(Clone)]
pub struct Soft(Arc<Shared>);

struct Shared {
    address: IpAddr,
    udp_port: u16,
    interface: String,
    /// Only for asking about the interface.
    ioctl_socket: OwnedFd,
    mtu_max: u32,
    tuning: Tuning,
    receive_buffer: usize,
    shared_receives: u32,
    numbers: Vec<Arc<QpnAllocator>>,
    /// By worker. There are none on a dynamic port, which only soft peers can reach.
    source_ports: Vec<Vec<SourcePort>>,
    regions: Arc<Regions>,
    domains: AtomicU64,
}

impl Soft {
    /// Asks for sockets with buffers of `buffer_bytes`, which the kernel doubles.
    fn open_with_buffer(options: &Options, buffer_bytes: i32) -> Result<Opened<Self>> {
        let address = validate(options)?;
        let absent = || FabricError::Unavailable(format!("no interface has the address {address}"));
        let interface = interface_of(address).map_err(cannot("list the interfaces"))?.ok_or_else(absent)?;
        let bound =
            socket::bind_group(address, options.udp_port, options.workers + 1, &options.tuning, buffer_bytes);
        let (group, udp_port) = match bound {
            Err(error) if error.kind() == io::ErrorKind::AddrNotAvailable => return Err(absent()),
            bound if options.udp_port != UdpPort::Standard => bound.map_err(cannot("bind a UDP port"))?,
            bound => bound.map_err(cannot("bind UDP port 4791, which holds one RoCE endpoint an address"))?,
        };
        let group: Arc<[OwnedFd]> = group.into();
        let senders_each = if udp_port == UDP_PORT { SENDERS } else { 0 };
        let socket_indices = 1..=options.workers as u8;
        let senders = socket_indices.clone().map(|_| bind_senders(address, senders_each, &options.tuning));
        let (senders, source_ports): (Vec<_>, _) =
            senders.collect::<io::Result<_>>().map_err(cannot("bind a UDP source port"))?;
        let most = options.queue_pairs_max.min(Transport::QUEUE_PAIRS_MAX);
        let fabric = Self(Arc::new(Shared {
            address,
            udp_port,
            interface,
            ioctl_socket: socket_with(AddressFamily::INET, SocketType::DGRAM, SocketFlags::CLOEXEC, None)
                .map_err(cannot("make a socket"))?,
            mtu_max: options.mtu_max.unwrap_or(u32::MAX).min(MTU_MAX as u32),
            tuning: options.tuning,
            receive_buffer: sockopt::socket_recv_buffer_size(&group[0])
                .map_err(cannot("read a buffer size"))?,
            shared_receives: options.shared_receives,
            numbers: socket_indices.clone().map(|index| Arc::new(QpnAllocator::new(index, most))).collect(),
            source_ports,
            regions: Regions::new(),
            domains: AtomicU64::new(1),
        }));
        let unmapped = |error| cannot("map packet buffers")(io::Error::other(error));
        let workers = socket_indices
            .zip(senders)
            .map(|sockets| fabric.new_worker(options, &group, sockets).map_err(unmapped));
        let workers = workers.collect::<Result<_, _>>()?;
        let manager = Manager::new(fabric.clone(), options, group).map_err(unmapped)?;
        Ok(Opened { fabric, manager, workers })
    }

    /// Where it receives.
    pub fn local(&self) -> SocketAddr {
        SocketAddr::new(self.0.address, self.0.udp_port)
    }

    /// The path MTU that fits the link as it is now.
    fn mtu(&self) -> u32 {
        // While the interface is away nothing gets through, and Ethernet's MTU is the safe guess for later.
        let link = interface_mtu(&self.0.interface, self.0.ioctl_socket.as_fd()).unwrap_or(1500);
        path_mtu(self.0.address, link, self.0.mtu_max)
    }

    fn new_worker(
        &self,
        options: &Options,
        group: &Arc<[OwnedFd]>,
        (socket_index, senders): (u8, Vec<OwnedFd>),
    ) -> Result<Worker, MemoryError> {
        let _near = options.node(usize::from(socket_index) - 1).prefer();
        Ok(Worker {
            socket_index,
            transport: Transport::new(options, self.0.receive_buffer),
            identities: Slab::new(options.queue_pairs_max.min(Transport::QUEUE_PAIRS_MAX) as usize),
            socket: PacketSocket::new(group.clone(), socket_index, senders, self.local())?,
            keep_alive_due: Time::NEVER,
            drained_at: Time(0),
            batch: SendBatch::new()?,
            regions: self.0.regions.clone(),
            counters: options.counters::<Self, _>(),
        })
    }
}

/// One worker's sending sockets.
fn bind_senders(address: IpAddr, count: u8, tuning: &Tuning) -> io::Result<(Vec<OwnedFd>, Vec<SourcePort>)> {
    let bind = |index| {
        let (socket, number) = socket::bind_sender(address, tuning)?;
        Ok((socket, SourcePort { number, sender: Some(index) }))
    };
    (0..count).map(bind).collect()
}

fn path_mtu(address: IpAddr, link_mtu: u32, mtu_max: u32) -> u32 {
    let headers = OVERHEAD_MAX + if address.is_ipv4() { 28 } else { 48 };
    1 << link_mtu.saturating_sub(headers as u32).min(mtu_max).max(MTU_MIN).ilog2()
}

pub struct SocketInfo {
    pub mtu: u32,
    /// Of each worker's socket, in bytes.
    pub receive_buffer: usize,
}

/// What opening with these options would give, or why it would be refused. It takes no port.
pub fn query(options: &Options, link_mtu: u32) -> Result<SocketInfo> {
    let address = validate(options)?;
    let socket = socket::new_socket(address, &options.tuning, socket::BUFFER_BYTES)
        .map_err(cannot("make a socket"))?;
    Ok(SocketInfo {
        mtu: path_mtu(address, link_mtu, MTU_MAX as u32),
        receive_buffer: sockopt::socket_recv_buffer_size(socket).map_err(cannot("read a buffer size"))?,
    })
}

fn validate(options: &Options) -> Result<IpAddr> {
    let address = options.address.to_canonical();
    options.tuning.check(ProviderKind::Soft)?;
    Err(FabricError::Invalid(match address {
        _ if address.is_unspecified() || address.is_multicast() => {
            "soft RoCE needs one unicast address, not a wildcard"
        }
        IpAddr::V6(address) if address.is_unicast_link_local() => {
            "soft RoCE cannot use a link-local IPv6 address"
        }
        _ if options.workers > WORKERS_MAX => "soft RoCE serves at most 254 cores on one address",
        _ if options.mtu_max.is_some_and(|mtu| mtu < MTU_MIN) => "a RoCE MTU is at least 256",
        _ => return Ok(address),
    }))
}

impl Fabric for Soft {
    const NAME: &'static str = "soft";
    const NEEDS_LOCAL_KEYS: bool = false;
    const CAN_RELOCATE: bool = true;

    type Domain = Domain;
    type Region = Region;
    type QueuePair = QueuePair;
    type Manager = Manager;
    type Worker = Worker;

    fn open(options: &Options) -> Result<Opened<Self>> {
        Self::open_with_buffer(options, socket::BUFFER_BYTES)
    }

    fn describe(&self) -> String {
        let (interface, kibibytes) = (&self.0.interface, self.0.receive_buffer / 1024);
        let port =
            if self.0.udp_port == UDP_PORT { String::new() } else { format!(", port {}", self.0.udp_port) };
        format!("UDP sockets on {interface}{port}, MTU {}, receive buffer {kibibytes} KiB", self.mtu())
    }

    fn reads_max(&self) -> ReadDepths {
        ReadDepths { initiator: self.0.tuning.read_depth.unwrap_or(READS_MAX.initiator), ..READS_MAX }
    }

    fn capacity(&self) -> crate::Capacity {
        let shared_receives = self.0.shared_receives;
        crate::Capacity { shared_receives, may_not_share: shared_receives == 0, queue_depth: u16::MAX.into() }
    }

    fn shared_domain(&self) -> &Domain {
        &Domain(0)
    }

    fn create_domain(&self) -> Result<Domain> {
        Ok(Domain(self.0.domains.fetch_add(1, Ordering::Relaxed)))
    }

    fn register(&self, domain: &Domain, memory: Span, access: Access) -> Result<Region> {
        self.0.regions.register(*domain, memory, access)
    }

    fn create_queue_pair(&self, domain: &Domain, shape: QueuePairShape) -> Result<QueuePair> {
        QueuePair::new(self, *domain, &shape)
    }
}
