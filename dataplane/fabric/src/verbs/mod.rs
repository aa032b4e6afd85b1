//! The provider for RDMA NICs and the kernel's Soft-RoCE, through libibverbs and librdmacm.
//!
//! Unsafe code lives in `ffi`, `device`, `queues`, `shared_queue`, `queue_pair`, `batch` and `cm`.

mod batch;
mod cm;
mod device;
mod ffi;
mod manager;
mod queue_pair;
mod queues;
mod shared_queue;
mod sizes;
mod worker;
mod wr_id;

use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::sync::Arc;

use rocewell_engine::Span;

use cm::{Channel, Id};
use device::Device;
pub use device::{VerbsDomain, VerbsRegion};
pub use manager::VerbsManager;
pub use queue_pair::VerbsQueuePair;
use queues::Queues;
pub use sizes::Sizes;
pub use worker::VerbsWorker;

use crate::rules::check_receives;
use crate::{Access, Capacity, Fabric, FabricError, Opened, Options, QueuePairShape, ReadDepths, Result};

#[derive(Clone)]
pub struct Verbs {
    shared_domain: VerbsDomain,
    /// By worker.
    queues: Arc<[Arc<Queues>]>,
    capacity: Capacity,
    try_inline: bool,
}

/// Whether the libraries, the kernel's modules and a device's user-space driver are ready for `address`.
pub(crate) fn probe(address: IpAddr) -> Result<()> {
    find_device(address).map(drop)
}

pub struct DeviceInfo {
    pub device: String,
    pub port: u8,
    pub is_active: bool,
    pub gid_index: u8,
    pub gid: Ipv6Addr,
    pub mtu: u32,
    pub sizes: Sizes,
}

/// What opening with these options would give, or why it would be refused. It keeps nothing.
pub fn query(options: &Options) -> Result<DeviceInfo> {
    let device = Arc::new(Device::open(&find_device(options.address.to_canonical())?, options)?);
    Ok(DeviceInfo {
        device: device.name.clone(),
        port: device.port,
        is_active: device.port_attributes()?.state == rocewell_verbs_sys::IBV_PORT_ACTIVE,
        gid_index: device.gid_index,
        gid: rocewell_wire::blob::gid_of(device.address).into(),
        mtu: device.mtu()?,
        sizes: Sizes::new(&VerbsDomain::new(&device)?, options),
    })
}

/// An id bound to `address` names the device that the kernel's connection manager will use.
fn find_device(address: IpAddr) -> Result<Id> {
    let id = Channel::new()?.create_id()?;
    let cause = match id.bind(SocketAddr::new(address, 0)) {
        Ok(()) if id.port().is_some() => return Ok(id),
        Ok(()) => "it is a loopback or wildcard address".to_owned(),
        Err(error) => error.to_string(),
    };
    Err(FabricError::Unavailable(format!(
        "no RDMA device with a user-space driver (Debian: ibverbs-providers) owns {address}: {cause}"
    )))
}

impl Verbs {
    /// Like [`Fabric::open`], but as on a device that cannot send inline: small payloads go through
    /// registered memory.
    pub fn open_without_inline(options: &Options) -> Result<Opened<Self>> {
        let mut opened = Self::open(options)?;
        opened.fabric.try_inline = false;
        Ok(opened)
    }
}

impl Fabric for Verbs {
    const NAME: &'static str = "verbs";
    const NEEDS_LOCAL_KEYS: bool = true;

    type Domain = VerbsDomain;
    type Region = VerbsRegion;
    type QueuePair = VerbsQueuePair;
    type Manager = VerbsManager;
    type Worker = VerbsWorker;

    fn open(options: &Options) -> Result<Opened<Self>> {
        let bound_id = find_device(options.address.to_canonical())?;
        let device = Arc::new(Device::open(&bound_id, options)?);
        let shared_domain = VerbsDomain::new(&device)?;
        let sizes = Sizes::new(&shared_domain, options);
        let (mut queues, mut workers) = (Vec::new(), Vec::new());
        for worker in 0..options.workers {
            let _near = options.node(worker).prefer();
            let own = Arc::new(Queues::new(&shared_domain, worker, sizes, options)?);
            workers.push(VerbsWorker::new(own.clone(), options));
            queues.push(own);
        }
        Ok(Opened {
            manager: VerbsManager::new(device, bound_id)?,
            workers,
            fabric: Self { shared_domain, queues: queues.into(), capacity: sizes.capacity, try_inline: true },
        })
    }

    fn describe(&self) -> String {
        self.shared_domain.device().describe()
    }

    fn reads_max(&self) -> ReadDepths {
        self.shared_domain.device().reads_max()
    }

    fn capacity(&self) -> Capacity {
        self.capacity
    }

    fn shares_receives(&self, worker: usize) -> bool {
        self.queues.get(worker).is_some_and(|queues| queues.shared.takes_members())
    }

    fn shared_domain(&self) -> &VerbsDomain {
        &self.shared_domain
    }

    fn create_domain(&self) -> Result<VerbsDomain> {
        VerbsDomain::new(self.shared_domain.device())
    }

    fn register(&self, domain: &VerbsDomain, memory: Span, access: Access) -> Result<VerbsRegion> {
        domain.register(memory, access)
    }

    fn create_queue_pair(&self, domain: &VerbsDomain, shape: QueuePairShape) -> Result<VerbsQueuePair> {
        let queues = self.queues.get(shape.worker).ok_or(FabricError::Invalid("there is no such worker"))?;
        check_receives(shape.receives, queues.shared.size, domain.raw() == self.shared_domain.raw())?;
        VerbsQueuePair::new(domain, queues, shape, self.try_inline)
    }
}
