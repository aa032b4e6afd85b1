//! A queue pair away from its worker, and the numbers that queue pairs take.

use std::collections::HashSet;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex, PoisonError};

use rocewell_wire::roce::Psn;
use rustix::net::netdevice::name_to_index;

use super::rc::{RcAttributes, RcState};
use super::regions::Domain;
use super::send_batch::{Route, SourcePort};
use super::{Shared, Soft};
use crate::rules::{agree_reads, check_endpoint, check_receives};
use crate::{DestroyError, Endpoint, Fabric, FabricError, Incarnation, QueuePairShape, ReadDepths, Result};

pub const READS_MAX: ReadDepths = ReadDepths { initiator: 128, responder: 128 };
const DEPTH_MAX: u32 = 1 << 20;

/// One worker's QPNs. They go round from a random start, so that a peer does not take a new queue pair
/// for one that it knew before a restart, and late packets find nobody.
pub struct QpnAllocator {
    socket_index: u8,
    most: usize,
    taken: Mutex<(HashSet<u16>, u16)>,
}

impl QpnAllocator {
    pub fn new(socket_index: u8, most: u32) -> Self {
        let taken = Mutex::new((HashSet::new(), super::random() as u16));
        Self { socket_index, most: most as usize, taken }
    }

    fn take(&self) -> Result<u32> {
        let (taken, next) = &mut *self.taken.lock().unwrap_or_else(PoisonError::into_inner);
        if taken.len() >= self.most {
            return Err(FabricError::Limit("queue pairs"));
        }
        loop {
            *next = next.wrapping_add(1);
            if taken.insert(*next) {
                return Ok(u32::from(self.socket_index) << 16 | u32::from(*next));
            }
        }
    }
}

/// What a queue pair is, apart from its traffic. It holds its number until it is dropped.
pub struct Identity {
    endpoint: Endpoint,
    domain: Domain,
    /// The index of its interface.
    scope: u32,
    /// For a peer that is not soft, which cannot reach a dynamic port.
    source_port: Option<SourcePort>,
    receive_buffer: usize,
    numbers: Arc<QpnAllocator>,
}

impl Drop for Identity {
    fn drop(&mut self) {
        let mut taken = self.numbers.taken.lock().unwrap_or_else(PoisonError::into_inner);
        taken.0.remove(&(self.endpoint.queue_pair_number as u16));
    }
}

/// How two queue pairs learnt of each other.
#[derive(Clone, Copy)]
pub enum Setup {
    /// Each states the first PSN that it sends.
    OutOfBand,
    /// Each states the first PSN that it *expects*.
    ConnectionManager,
}

pub struct QueuePair {
    pub(super) identity: Box<Identity>,
    pub(super) rc: Box<RcState>,
}

impl QueuePair {
    pub(super) fn new(fabric: &Soft, domain: Domain, shape: &QueuePairShape) -> Result<Self> {
        let Shared { address, numbers, shared_receives, ioctl_socket, interface, tuning, .. } = &*fabric.0;
        let numbers = numbers.get(shape.worker).ok_or(FabricError::Invalid("there is no such worker"))?;
        check_receives(shape.receives, *shared_receives, domain == *fabric.shared_domain())?;
        if shape.send_depth.max(shape.receives.own()) > DEPTH_MAX {
            return Err(FabricError::Limit("a queue's depth"));
        }
        let endpoint = Endpoint {
            address: *address,
            udp_port: fabric.0.udp_port,
            queue_pair_number: numbers.take()?,
            first_psn: Psn::new(super::random() as u32).get(),
            mtu: fabric.mtu(),
            reads: fabric.reads_max(),
            is_soft: true,
        };
        let scope = if address.is_ipv6() { name_to_index(ioctl_socket, interface).unwrap_or(0) } else { 0 };
        let mut rc = Box::new(RcState::new(endpoint.queue_pair_number, shape));
        rc.tune(tuning);
        let ports = &fabric.0.source_ports[shape.worker];
        let source_port =
            (endpoint.queue_pair_number as usize).checked_rem(ports.len()).map(|index| ports[index]);
        let (receive_buffer, numbers) = (fabric.0.receive_buffer, numbers.clone());
        let identity = Box::new(Identity { endpoint, domain, scope, source_port, receive_buffer, numbers });
        Ok(Self { identity, rc })
    }

    pub(super) fn connect_to(&mut self, peer: &Endpoint, setup: Setup) -> Result<()> {
        let (own, address) =
            (&self.identity.endpoint, SocketAddr::new(peer.address.to_canonical(), peer.udp_port));
        if self.rc.is_connected() {
            return Err(FabricError::Invalid("the queue pair is connected already"));
        }
        check_endpoint(own.address, peer)?;
        let (send_psn, receive_psn) = match setup {
            Setup::OutOfBand => (own.first_psn, peer.first_psn),
            Setup::ConnectionManager => (peer.first_psn, own.first_psn),
        };
        // A soft peer is one thread, which needs whole batches more than it needs several paths.
        let port =
            if peer.is_soft { Some(SourcePort::receiving(own.udp_port)) } else { self.identity.source_port };
        let port = port.ok_or(FabricError::Invalid(
            "the peer sends only to UDP port 4791, which is taken on this address; use another source address",
        ))?;
        self.rc.connect(RcAttributes {
            route: Route::new(own.address, port, address, peer.queue_pair_number).scoped(self.identity.scope),
            peer_qpn: peer.queue_pair_number,
            send_psn: Psn::new(send_psn),
            receive_psn: Psn::new(receive_psn),
            peer_is_soft: peer.is_soft,
            mtu: own.mtu.min(peer.mtu),
            reads: agree_reads(own.reads, peer.reads),
            domain: self.identity.domain,
            receive_buffer: self.identity.receive_buffer,
        });
        Ok(())
    }
}

impl crate::QueuePair for QueuePair {
    fn endpoint(&self) -> Endpoint {
        self.identity.endpoint
    }

    fn connect(&mut self, peer: &Endpoint) -> Result<()> {
        self.connect_to(peer, Setup::OutOfBand)
    }

    fn incarnation(&self) -> Option<Incarnation> {
        Some(Incarnation { number: self.rc.qpn, psn: self.rc.first_expected()?.get() })
    }

    fn destroy(self: Box<Self>) -> Result<(), DestroyError> {
        Ok(())
    }
}
