//! RDMA on one local address, with the provider's type out of the main thread's sight.

mod rdma_channels;

use std::collections::HashMap;
use std::net::IpAddr;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use rocewell_block::BlockConnection;
use rocewell_block::rdma::{ConnectRequest, DirectParameters};
use rocewell_boundary::{Hugepages, Provider, RdmaChannelKind, Tuning, VOLUMES_MAX};
use rocewell_core::ConnectionIndex;
use rocewell_core::limits::RECEIVE_BYTES;
use rocewell_core::rdma::{RdmaDevice, ReceiveQuota, SetupError};
use rocewell_engine::numa::Node;
use rocewell_engine::{Mapping, StatsRegion};
use rocewell_fabric::handshake::{self, HandshakeError};
use rocewell_fabric::select::{Choice, ProviderKind};
use rocewell_fabric::soft::Soft;
use rocewell_fabric::verbs::Verbs;
use rocewell_fabric::{
    Access, ConnectionId, Fabric, FabricError, Manager, Opened, Options, QueuePair, Region,
};
use rocewell_volume::{Volume, VolumeId};
use rocewell_wire::direct::Role;

pub use self::rdma_channels::{Lender, StageResult, Stager, UnconnectedChannel};
use crate::background::Background;
use crate::cores::{self, CoreFacts, CorePoller, Cores, NewConnection, PollGroupId, Route};
use crate::rdma_options;
use crate::registry::{RegistryError, Reserved};

/// All that opening an endpoint takes.
pub struct EndpointOptions {
    pub address: IpAddr,
    pub group: PollGroupId,
    pub provider: Provider,
    pub tuning: Tuning,
    pub hugepages: Hugepages,
    pub cores: Vec<CoreFacts>,
    pub surviving: OwnedFd,
    pub stats_region: StatsRegion,
    pub background: Background<EndpointEvent>,
}

/// From a background job.
pub enum EndpointEvent {
    Opened(IpAddr, Result<Box<dyn Endpoint>, SetupError>),
    Registered(PollGroupId, VolumeId, Result<Registration, FabricError>),
    /// With the address's [`soft_conflict`](rocewell_fabric::select::soft_conflict).
    Examined(IpAddr, Option<String>),
}

/// A RAM volume's memory, registered with one endpoint's device.
pub struct Registration {
    // The region goes before its memory.
    region: Box<dyn Region>,
    _volume: Arc<Volume>,
    generation: Generation,
}

/// Tells a registration from one for an earlier holder of the same poll group id or volume id.
type Generation = u64;

static NEXT_GENERATION: AtomicU64 = AtomicU64::new(0);

#[derive(Debug, thiserror::Error)]
pub enum AdmitError {
    #[error(transparent)]
    Setup(#[from] SetupError),
    #[error(transparent)]
    Handshake(#[from] HandshakeError),
    #[error(transparent)]
    Registry(#[from] RegistryError),
}

#[derive(Clone, Copy)]
pub struct DirectQueue {
    pub core: usize,
    pub queue_id: u16,
    pub parameters: DirectParameters,
}

pub struct Admission {
    pub id: ConnectionId,
    pub peer: IpAddr,
    pub request: ConnectRequest,
    pub core: usize,
    pub may_invalidate: bool,
}

pub trait Endpoint: Send {
    fn choice(&self) -> &Choice;
    fn manager(&mut self) -> &mut dyn Manager;
    fn may_not_share_receives(&self) -> bool;

    /// Gives each core its poll group.
    fn install(&mut self, cores: &mut Cores);

    /// Takes the poll groups back, once they have no connections. Each comes as a `CoreEvent::GroupRemoved`.
    fn uninstall(&mut self, cores: &mut Cores);

    /// Makes a queue pair for a request, and sends it to its core.
    fn admit(
        &mut self,
        entry: Reserved<'_>,
        admission: Admission,
        cores: &mut Cores,
    ) -> Result<(), AdmitError>;

    /// Answers one of a direct queue's handshakes with our blob. The data queue pair waits here, and
    /// goes to the core with the control queue pair.
    fn connect_direct(
        &mut self,
        entry: Reserved<'_>,
        queue: &DirectQueue,
        role: Role,
        peer: &rocewell_fabric::Endpoint,
        cores: &mut Cores,
    ) -> Result<Vec<u8>, AdmitError>;

    /// Gives up a data queue pair that is waiting, for its entry to destroy.
    fn abandon_direct(&mut self, index: ConnectionIndex) -> Option<Box<dyn QueuePair>>;

    fn stager(&self, core: usize, kind: RdmaChannelKind) -> Stager;

    /// Starts registering a RAM volume, if the provider needs that. It ends in [`EndpointEvent::Registered`].
    fn register(&mut self, id: VolumeId, volume: &Arc<Volume>);

    fn registered(&mut self, id: VolumeId, registration: Registration, cores: &mut Cores);

    /// Call it once no core has the volume. What is returned can take long to drop.
    fn deregister(&mut self, id: VolumeId, cores: &mut Cores) -> Option<Registration>;
}

/// Can block.
pub fn open(options: EndpointOptions) -> Result<Box<dyn Endpoint>, SetupError> {
    let choice = rdma_options::choose(options.provider, options.address)?;
    Ok(match choice.kind {
        ProviderKind::Soft => Box::new(OpenEndpoint::<Soft>::open(options, choice)?),
        ProviderKind::Verbs => Box::new(OpenEndpoint::<Verbs>::open(options, choice)?),
    })
}

struct OpenEndpoint<F: Fabric> {
    /// Data queue pairs that wait for their control queue pairs.
    waiting: HashMap<ConnectionIndex, F::QueuePair>,
    fabric: F,
    manager: F::Manager,
    choice: Choice,
    group: PollGroupId,
    /// By core.
    cores: Vec<(Node, ReceiveQuota)>,
    /// Until they are installed.
    #[expect(clippy::vec_box, reason = "a core must not allocate to take one")]
    pollers: Vec<Box<CorePoller>>,
    background: Background<EndpointEvent>,
    /// `None` while it is being registered, or if that failed.
    volumes: HashMap<VolumeId, (Generation, Option<Registration>)>,
    _surviving: Mapping,
}

impl<F: cores::Provider> OpenEndpoint<F> {
    fn open(options: EndpointOptions, choice: Choice) -> Result<Self, SetupError> {
        let surviving = Mapping::shared(options.surviving.as_fd(), Options::SURVIVING_BYTES)?;
        let nodes = options.cores.iter().map(|core| core.node).collect();
        let Opened { fabric, manager, workers } = F::open(&Options {
            stats_region: Some(options.stats_region.clone()),
            surviving: Some(surviving.span()),
            ..rdma_options::options(options.address, options.tuning, nodes)
        })?;
        let mut pollers = Vec::new();
        let receive_bytes = fabric.capacity().shared_receives as usize * RECEIVE_BYTES;
        for (worker, core) in workers.into_iter().zip(&options.cores) {
            let _near = core.node.prefer();
            let receives = Mapping::arena(receive_bytes, options.hugepages)?;
            let device = RdmaDevice::new(&fabric, worker, core.arena, receives, VOLUMES_MAX)?;
            pollers.push(CorePoller::rdma(options.group, device, &options.stats_region));
        }
        let receives = if receive_bytes == 0 { ", no shared receive queue" } else { "" };
        let choice =
            Choice { reason: format!("{} ({}{receives})", choice.reason, fabric.describe()), ..choice };
        Ok(Self {
            waiting: HashMap::new(),
            fabric,
            manager,
            choice,
            group: options.group,
            cores: options.cores.iter().map(|core| (core.node, ReceiveQuota::default())).collect(),
            pollers,
            background: options.background,
            volumes: HashMap::new(),
            _surviving: surviving,
        })
    }

    fn set_volume_key(&self, id: VolumeId, key: Option<u32>, cores: &mut Cores) {
        let group = self.group;
        cores.send_to_all(move |core| core.set_volume_key(group, id, key));
    }
}

impl<F: cores::Provider> Endpoint for OpenEndpoint<F> {
    fn choice(&self) -> &Choice {
        &self.choice
    }

    fn manager(&mut self) -> &mut dyn Manager {
        &mut self.manager
    }

    fn may_not_share_receives(&self) -> bool {
        self.fabric.capacity().may_not_share
    }

    fn install(&mut self, cores: &mut Cores) {
        let id = self.group;
        for (index, poller) in self.pollers.drain(..).enumerate() {
            cores.send(index, move |core| core.add_group(id, poller));
        }
    }

    fn uninstall(&mut self, cores: &mut Cores) {
        let id = self.group;
        cores.send_to_all(move |core| core.remove_group(id));
    }

    fn admit(
        &mut self,
        mut entry: Reserved<'_>,
        admission: Admission,
        cores: &mut Cores,
    ) -> Result<(), AdmitError> {
        let (Admission { id, peer, request, core, may_invalidate }, index) = (admission, entry.index());
        let (node, quota) = &self.cores[core];
        let _near = node.prefer();
        let mut connection =
            BlockConnection::for_request(&self.fabric, index, request, (core, quota), may_invalidate)?;
        connection.set_peer(peer);
        self.manager.bind(id, connection.queue_pair()).map_err(SetupError::from)?;
        entry.record(connection.queue_pair())?;
        let route = Route { core, group: self.group };
        entry.place(cores.attach(route, index, NewConnection::<F>::Block(connection)));
        Ok(())
    }

    fn connect_direct(
        &mut self,
        mut entry: Reserved<'_>,
        &DirectQueue { core, queue_id, parameters }: &DirectQueue,
        role: Role,
        peer: &rocewell_fabric::Endpoint,
        cores: &mut Cores,
    ) -> Result<Vec<u8>, AdmitError> {
        let (node, quota) = &self.cores[core];
        let _near = node.prefer();
        let plan = parameters.plan(&self.fabric, role, (core, quota))?;
        let (domain, shape) = (self.fabric.shared_domain(), plan.shape);
        let queue_pair = handshake::answer(&self.fabric, domain, shape, peer, |each| entry.may_use(each))?;
        entry.record(&queue_pair)?;
        let (index, blob) = (entry.index(), handshake::blob_of(&queue_pair));
        if role == Role::Data {
            self.waiting.insert(index, queue_pair);
            return Ok(blob);
        }
        let data = self.waiting.remove(&index).expect("control has checked the order");
        let (route, mtu) = (Route { core, group: self.group }, queue_pair.endpoint().mtu.min(peer.mtu));
        let direct = BlockConnection::direct(
            index,
            queue_id,
            parameters,
            [data, queue_pair],
            plan,
            (peer.address, mtu),
        );
        entry.place(cores.attach(route, index, NewConnection::<F>::Block(direct.map_err(SetupError::from)?)));
        Ok(blob)
    }

    fn abandon_direct(&mut self, index: ConnectionIndex) -> Option<Box<dyn QueuePair>> {
        Some(Box::new(self.waiting.remove(&index)?))
    }

    fn stager(&self, core: usize, kind: RdmaChannelKind) -> Stager {
        rdma_channels::stager(
            self.fabric.clone(),
            Route { core, group: self.group },
            self.cores[core].0,
            kind,
        )
    }

    fn register(&mut self, id: VolumeId, volume: &Arc<Volume>) {
        let Some(memory) = volume.memory().filter(|_| F::NEEDS_LOCAL_KEYS) else { return };
        let (fabric, group, shared) = (self.fabric.clone(), self.group, volume.clone());
        let generation = NEXT_GENERATION.fetch_add(1, Ordering::Relaxed);
        let started = self.background.run(move || {
            let region = fabric.register(fabric.shared_domain(), memory, Access::LOCAL);
            let registration =
                region.map(|region| Registration { region: Box::new(region), _volume: shared, generation });
            EndpointEvent::Registered(group, id, registration)
        });
        if started.is_ok() {
            self.volumes.insert(id, (generation, None));
        }
    }

    fn registered(&mut self, id: VolumeId, registration: Registration, cores: &mut Cores) {
        let key = registration.region.local_key();
        if let Some((generation, place)) = self.volumes.get_mut(&id)
            && *generation == registration.generation
        {
            *place = Some(registration);
            self.set_volume_key(id, Some(key), cores);
        }
    }

    fn deregister(&mut self, id: VolumeId, cores: &mut Cores) -> Option<Registration> {
        let (_, registration) = self.volumes.remove(&id)?;
        self.set_volume_key(id, None, cores);
        registration
    }
}
