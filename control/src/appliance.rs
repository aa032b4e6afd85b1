//! All that control knows, and what it decides from that. Its messages leave through two outboxes.

mod admission;
mod changes;
mod keys;
pub mod ownership;

use std::collections::{BTreeMap, HashMap, HashSet};
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use rocewell_auth::Keys;
use rocewell_boundary::{
    Command, ConnectionId, Desired, Event, Group, ListenerState, Ownership, RegistryView, Service,
    ToSupervisor, View, VolumeState,
};
use rocewell_config::{Config, Listener, Name, Protocol, Volume};
use rocewell_engine::Board;
use tokio::sync::oneshot;
use uuid::Uuid;

pub use self::changes::{ChangeError, never_shrinks};
use crate::connections::Connections;
use crate::direct::{News, Sessions};
use crate::identity::{self, Objection, Store};
use crate::objects::{BucketState, Objects};
use crate::state::{SavedVolume, State, StateError};
use crate::withheld::Withheld;
use crate::{ControlError, desired, inventory, topology};

/// A volume that takes longer to open no longer holds back the appliance's health.
const OPENING_GRACE: Duration = Duration::from_secs(10);

/// Control opens a listener's TCP socket, and the dataplane its RDMA endpoint.
#[derive(Clone, Copy)]
pub enum Half {
    Rdma,
    Tcp,
}

pub struct ListenerEntry {
    pub config: Listener,
    pub name: Name,
    pub state: ListenerState,
    /// By [`Half`]. `None` for one that its protocol does without.
    halves: [Option<ListenerState>; 2],
    pub cores: Vec<usize>,
}

/// What the dataplane at the other end of the present link has said.
pub struct Dataplane {
    pub pid: u32,
    pub board: Board,
    pub counters: Vec<Group>,
    pub notices: Vec<String>,
    pub registry: RegistryView,
    volumes: HashMap<String, VolumeState>,
    ownerships: HashMap<String, Ownership>,
    draining: Vec<String>,
    has_reported: bool,
    /// From then on, what is added and still opening does not count against the health.
    has_started: bool,
    since: Instant,
}

#[derive(Debug, thiserror::Error)]
pub enum AcceptError {
    #[error("there is no volume named {0:?}")]
    Unknown(String),
    #[error("the volume is not offline, so there is nothing to accept")]
    NotOffline,
    #[error("the volume has no backing store to accept: {0}")]
    NotOpen(String),
    #[error(transparent)]
    Objection(#[from] Objection),
    #[error(transparent)]
    State(#[from] StateError),
}

pub struct Appliance {
    /// What the config file declared when it was last read.
    pub file: Config,
    /// That, and what the API has made.
    pub config: Config,
    pub reload_error: Option<String>,
    /// By NQN, of the file's hosts and the API's.
    pub keys: BTreeMap<String, Keys>,
    /// Connections that were made before their hosts had keys, and have yet to close.
    unproven: HashSet<ConnectionId>,
    /// The volumes that an API request is in the middle of changing.
    pub changing: HashSet<String>,
    /// Files that are to be deleted once their deleted volumes have drained.
    pub doomed_files: HashSet<PathBuf>,
    pub withheld: Withheld,
    pub cores: Vec<usize>,
    pub state: State,
    pub listeners: Vec<ListenerEntry>,
    pub connections: Connections,
    pub sessions: Sessions,
    pub objects: Objects,
    pub dataplane: Option<Dataplane>,
    /// Why each offline volume is so.
    pub offline: HashMap<Name, String>,
    pub to_dataplane: Vec<(Command, Vec<OwnedFd>)>,
    pub to_supervisor: Vec<(ToSupervisor, Vec<OwnedFd>)>,
    requests: HashMap<Uuid, oneshot::Sender<Result<(), String>>>,
    applied: Option<Desired>,
    /// Whether the volumes' identities need another look.
    unreviewed: bool,
    save_failed: bool,
    announced: bool,
}

impl Appliance {
    pub fn restore(file: Config, cores: Vec<usize>) -> Result<Self, ControlError> {
        let mut state = State::load(&file.state_dir)?;
        let mut next = state.clone();
        let config = inventory::resolve(&file, &mut next)
            .map_err(|mut problems| ControlError::Conflict(problems.swap_remove(0).cause))?;
        state.commit(next, &config.state_dir)?;
        Ok(Self {
            listeners: config.listeners.iter().map(|listener| ListenerEntry::new(listener, &cores)).collect(),
            keys: keys::of(&config),
            unproven: HashSet::new(),
            file,
            config,
            reload_error: None,
            changing: HashSet::new(),
            doomed_files: HashSet::new(),
            withheld: Withheld::default(),
            cores,
            state,
            connections: Connections::default(),
            sessions: Sessions::default(),
            objects: Objects::default(),
            dataplane: None,
            offline: HashMap::new(),
            to_dataplane: Vec::new(),
            to_supervisor: Vec::new(),
            requests: HashMap::new(),
            applied: None,
            unreviewed: true,
            save_failed: false,
            announced: false,
        })
    }

    /// Forgets all that came over the last link. The next one begins with an `Apply`.
    pub fn unlink(&mut self) {
        (self.dataplane, self.applied, self.unreviewed) = (None, None, true);
        self.to_dataplane.clear();
        self.requests.clear();
        self.unproven.clear();
        self.connections.unlink();
        self.sessions.unlink();
        self.objects.transfers.unlink();
        for name in Vec::from_iter(self.listeners.iter().map(|listener| listener.name.clone())) {
            self.set_listener_state(name.as_str(), Half::Rdma, ListenerState::Opening);
        }
    }

    pub fn handle(&mut self, event: Event, mut descriptors: Vec<OwnedFd>) -> Result<(), ControlError> {
        match event {
            Event::Hello { pid } => {
                self.connections.link(pid);
                self.dataplane = Some(Dataplane {
                    pid,
                    board: Board::open(descriptors.pop().ok_or(ControlError::NoDescriptor("the counters"))?)?,
                    counters: Vec::new(),
                    notices: Vec::new(),
                    registry: RegistryView::default(),
                    volumes: HashMap::new(),
                    ownerships: HashMap::new(),
                    draining: Vec::new(),
                    has_reported: false,
                    has_started: false,
                    since: Instant::now(),
                });
            }
            Event::View(view) => self.see(view),
            Event::Asked { connection, listener, peer, queue } => {
                self.admit(connection, listener, peer, queue)
            }
            Event::Adopted(connection) => self.connections.end_adoption(connection),
            Event::Connection(connection) => self.connections.update(connection),
            Event::Closed { connection, reason } => self.connections.close(connection, reason),
            Event::Stepped { session, outcome } => self.sessions.tell(session, News::Stepped(outcome)),
            Event::SessionEnded { session, cause } => self.sessions.tell(session, News::Ended(cause)),
            Event::SessionKept { session, listener, peer } => match descriptors.pop() {
                Some(socket) => self.sessions.arrive(Some(session), listener, peer, socket),
                None => self.to_dataplane.push((Command::EndSession { session }, Vec::new())),
            },
            Event::ConduitStepped { request, outcome } => self.objects.transfers.stepped(request, outcome),
            Event::ConduitEnded { conduit, reason } => self.objects.transfers.ended(conduit, &reason),
            Event::ConduitFreed { conduit } => self.objects.transfers.freed(conduit),
            Event::Done { request, outcome } => {
                drop(self.requests.remove(&request).map(|reply| reply.send(outcome)))
            }
        }
        Ok(())
    }

    fn see(&mut self, view: View) {
        self.objects.transfers.link();
        for listener in view.listeners {
            self.set_listener_state(&listener.name, Half::Rdma, listener.state);
        }
        let Some(dataplane) = &mut self.dataplane else { return };
        let ownerships =
            view.volumes.iter().filter_map(|each| Some((each.name.clone(), each.ownership.clone()?)));
        let before = std::mem::replace(&mut dataplane.ownerships, ownerships.collect());
        ownership::log_changes(&before, &dataplane.ownerships);
        let volumes = view.volumes.into_iter().map(|volume| (volume.name, volume.state)).collect();
        self.unreviewed |= dataplane.volumes != volumes;
        (dataplane.volumes, dataplane.counters, dataplane.notices) = (volumes, view.counters, view.notices);
        (dataplane.draining, dataplane.registry, dataplane.has_reported) =
            (view.draining, view.registry, true);
    }

    pub fn set_listener_state(&mut self, name: &str, half: Half, state: ListenerState) {
        let Some(listener) = self.listeners.iter_mut().find(|each| each.name.as_str() == name) else {
            return;
        };
        if let Some(half) = &mut listener.halves[half as usize] {
            *half = state;
        }
        let Some(state) = listener.combined_state().filter(|state| *state != listener.state) else { return };
        match &state {
            ListenerState::Opening => {}
            ListenerState::Pending { reason } => log::warn!("listener {name} is pending: {reason}"),
            ListenerState::Listening { reason, .. } => {
                log::info!("listener {name} is on {}: {reason}", listener.config.address);
                listener.cores = topology::listener_cores(&listener.config, &self.cores);
            }
        }
        listener.state = state;
        self.unreviewed = true;
    }

    /// Has the supervisor hold a descriptor for the next control.
    pub fn keep(&mut self, name: String, descriptor: OwnedFd) {
        self.to_supervisor.push((ToSupervisor::Keep { name }, vec![descriptor]));
    }

    /// Called about once a second.
    pub fn tick(&mut self) {
        self.unreviewed |= self.save_failed;
        self.objects.transfers.expire(Instant::now());
    }

    /// Acts on all that has changed. Called after each batch of input, so that one save covers many volumes.
    pub fn reconcile(&mut self) {
        if std::mem::take(&mut self.unreviewed) {
            self.review_identities();
            let mut desired =
                desired::desired(&self.config, &self.state, &self.keys, |volume| self.service(volume));
            for spec in &mut desired.listeners {
                spec.is_pending = self.listener(&spec.name).is_some_and(|entry| {
                    entry.config.protocol == Protocol::NvmeTcp
                        && matches!(entry.state, ListenerState::Pending { .. })
                });
            }
            if self.applied.as_ref() != Some(&desired) {
                self.to_dataplane.push((Command::Apply(desired.clone()), Vec::new()));
                self.applied = Some(desired);
            }
        }
        if self.starting().is_none() {
            self.dataplane.iter_mut().for_each(|dataplane| dataplane.has_started = true);
            if !std::mem::replace(&mut self.announced, true) {
                self.to_supervisor.push((ToSupervisor::Ready, Vec::new()));
            }
        }
    }

    fn review_identities(&mut self) {
        let (mut next, mut offline) = (self.state.clone(), HashMap::new());
        for volume in &self.config.volumes {
            let reason = match self.volume_state(volume) {
                VolumeState::Failed { reason } => Some(reason.clone()),
                state => Store::of(volume, state)
                    .and_then(|store| identity::settle(&self.config, volume, store, &mut next).err())
                    .map(|objection| objection.explain(volume)),
            };
            offline.extend(reason.map(|reason| (volume.name.clone(), reason)));
        }
        // One that has only changed its size is not taken from its hosts if that cannot be saved yet.
        let sizeless = |state: &State, name: &Name| {
            state.volumes.get(name).map(|saved| SavedVolume { size: None, cut_to: None, ..saved.clone() })
        };
        let is_new = |name: &&Name| sizeless(&next, name) != sizeless(&self.state, name);
        let new: Vec<_> = next.volumes.keys().filter(is_new).cloned().collect();
        let saved = self.state.commit(next, &self.config.state_dir);
        if let (Err(error), false) = (&saved, self.save_failed) {
            log::error!("{error}");
        }
        self.save_failed = saved.is_err();
        for name in new {
            match &saved {
                Ok(()) => log::info!("volume {name} has the new identity {}", self.state.volumes[&name].uuid),
                Err(error) => drop(offline.insert(name, format!("its identity is not saved: {error}"))),
            }
        }
        for (name, reason) in offline.iter().filter(|&(name, reason)| self.offline.get(name) != Some(reason))
        {
            log::warn!("volume {name} is offline: {reason}");
        }
        self.offline = offline;
    }

    /// A saved identity is offered even before its store opens: that is safe, since it holds for one
    /// fingerprint and size, and it means that a restart of control interrupts nothing.
    fn service(&self, volume: &Volume) -> Service {
        let offline = self.offline.contains_key(&volume.name);
        match identity::current(volume, &self.state) {
            _ if offline && matches!(self.volume_state(volume), VolumeState::Open { .. }) => Service::Offline,
            Some(saved) => Service::Online {
                fingerprint: saved.fingerprint.clone(),
                size_min: saved.size.unwrap_or(0),
                uuid: saved.uuid,
                nguid: saved.nguid.0,
            },
            None if offline => Service::Offline,
            None => Service::Undecided,
        }
    }

    pub fn volume_state(&self, volume: &Volume) -> &VolumeState {
        let reported =
            self.dataplane.as_ref().and_then(|dataplane| dataplane.volumes.get(volume.name.as_str()));
        reported.unwrap_or(&VolumeState::Opening)
    }

    pub fn is_serving(&self, volume: &Volume) -> bool {
        matches!(self.volume_state(volume), VolumeState::Open { serving: true, .. })
            && self.ownership(volume.name.as_str()).is_none_or(|ownership| !ownership.is_undecided)
    }

    /// The operator's word that an offline volume's store is the right one. Durable when it returns.
    pub fn accept(&mut self, name: &str) -> Result<Volume, AcceptError> {
        let volume = self.config.volumes.iter().find(|volume| volume.name.as_str() == name);
        let volume = volume.ok_or_else(|| AcceptError::Unknown(name.to_owned()))?;
        let reason = self.offline.get(&volume.name).ok_or(AcceptError::NotOffline)?;
        let Some(store) = Store::of(volume, self.volume_state(volume)) else {
            return Err(AcceptError::NotOpen(reason.clone()));
        };
        let mut next = self.state.clone();
        identity::accept(&self.config, volume, store, &mut next)?;
        self.state.commit(next, &self.config.state_dir)?;
        log::info!("volume {name} was accepted, with the identity {}", self.state.volumes[&volume.name].uuid);
        self.offline.remove(&volume.name);
        self.unreviewed = true;
        Ok(volume.clone())
    }

    pub fn has_report(&self) -> bool {
        self.dataplane.as_ref().is_some_and(|dataplane| dataplane.has_reported)
    }

    /// What start-up still waits for.
    fn starting(&self) -> Option<String> {
        let Some(dataplane) = self.dataplane.as_ref().filter(|dataplane| dataplane.has_reported) else {
            return Some("the dataplane is starting".to_owned());
        };
        if dataplane.has_started {
            return None;
        }
        let listener = self.listeners.iter().find(|listener| listener.state == ListenerState::Opening);
        let is_opening =
            |volume: &&Volume| !self.is_serving(volume) && !self.offline.contains_key(&volume.name);
        let volume = self.config.volumes.iter().find(is_opening);
        let bucket =
            self.config.buckets.iter().find(|bucket| self.objects.state(bucket) == &BucketState::Opening);
        let opening = listener.map(|listener| &listener.name).or(volume.map(|volume| &volume.name));
        let opening = opening.map(Name::as_str).or(bucket.map(|bucket| bucket.name.as_str()));
        opening.filter(|_| dataplane.since.elapsed() < OPENING_GRACE).map(|name| format!("{name} is opening"))
    }

    /// Why no I/O can be served, if that is so.
    pub fn ailment(&self) -> Option<String> {
        let listening = |listener: &ListenerEntry| matches!(listener.state, ListenerState::Listening { .. });
        let unreachable = !self.listeners.is_empty() && !self.listeners.iter().any(listening);
        self.starting().or_else(|| unreachable.then(|| "no listener is listening".to_owned()))
    }
}
