//! All that control knows, and what it decides from that. Its messages leave through two outboxes.

mod access;
mod admission;
mod changes;
pub mod desired;
pub mod health;
mod identities;
pub mod ownership;
mod pools;

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::io;
use std::os::fd::OwnedFd;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use rocewell_auth::{AccessList, HostTlsKey, Keys};
use rocewell_boundary::{
    Command, ConnectionId, Desired, Diagnosis, Event, Identified, ListenerState, Orphan, RdmaChannelRequest,
    Request, Requester, ToSupervisor, View, VolumeState, VolumeView,
};
use rocewell_config::{Config, Listener, Name, Volume};
use rocewell_engine::StatsRegion;

pub use self::admission::Accepted;
pub use self::changes::ChangeError;
pub use self::identities::AcceptError;
use crate::certificates::Certificates;
use crate::model::bindings::{self, Conflict};
use crate::model::buckets::{BucketState, Objects};
use crate::model::connections::Connections;
use crate::model::events::Events;
use crate::model::pools::Pools;
use crate::model::scope::Scope;
use crate::model::secrets::SecretError;
use crate::model::sessions::DirectSessions;
use crate::model::state::{State, StateError};
use crate::model::traffic::Departed;
use crate::model::{inventory, topology};

/// A volume that takes longer to open no longer holds back the appliance's health.
const OPENING_GRACE: Duration = Duration::from_secs(10);

#[derive(Debug, thiserror::Error)]
pub enum ApplianceError {
    #[error(transparent)]
    State(#[from] StateError),
    #[error("the config conflicts with the saved state: {0}")]
    Conflict(String),
    #[error("the descriptor of {0} did not arrive; is the limit on open files too low?")]
    NoDescriptor(&'static str),
    #[error(transparent)]
    Io(#[from] io::Error),
}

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
    pub stats_region: StatsRegion,
    pub departed: Departed,
    /// The latest, with every group of counters. Its volumes are kept by name.
    pub view: View,
    volumes: HashMap<String, VolumeView>,
    /// From then on, what is added and still opening does not count against the health.
    has_started: bool,
    since: Instant,
    /// When every core was last known to make progress.
    alive_at: Instant,
}

pub struct Appliance {
    /// What the config file declared when it was last read.
    pub file: Config,
    /// That, and what the API has made.
    pub config: Config,
    pub reload_error: Option<String>,
    /// By NQN, of the file's hosts and the API's.
    pub keys: BTreeMap<String, Keys>,
    /// Likewise. Handshakes take a copy to their own thread.
    pub tls_keys: Arc<BTreeMap<String, HostTlsKey>>,
    /// By subsystem NQN.
    access: HashMap<String, AccessList>,
    /// The resources whose files of keys could not be read again when they were last looked at, and why.
    pub key_faults: Vec<(String, SecretError)>,
    /// Connections that were made before their hosts had keys, and have yet to close.
    unauthenticated: HashSet<ConnectionId>,
    /// The volumes that an API request is in the middle of changing.
    pub changing: HashSet<String>,
    /// NSIDs that the config gives to other volumes than hosts know there.
    conflicts: Vec<Conflict>,
    /// Saved once a second, as a host may identify a thousand namespaces in a row.
    identified: Vec<Identified>,
    /// The operator has agreed to lose all that is held, and the dataplane has yet to be told.
    pub releases_all: bool,
    /// Why the state's file is missing.
    unwritten: Option<String>,
    /// The problems that have been logged, and still hold.
    logged: HashSet<health::Problem>,
    ticked_at: Instant,
    pub cores: Vec<usize>,
    pub state: State,
    pub listeners: Vec<ListenerEntry>,
    pub connections: Connections,
    pub events: Arc<Events>,
    pub sessions: DirectSessions,
    pub objects: Objects,
    pub certificates: Certificates,
    pub pools: Pools,
    pub dataplane: Option<Dataplane>,
    /// Why each offline volume is so.
    pub offline: HashMap<Name, Diagnosis>,
    to_dataplane: Vec<(Command, Vec<OwnedFd>)>,
    pub to_supervisor: Vec<(ToSupervisor, Vec<OwnedFd>)>,
    pub requester: Arc<Requester>,
    applied: Option<Desired>,
    /// Whether every volume and export needs another look.
    unreviewed: bool,
    /// Or only these, with all that is neither a volume nor an export.
    changed: Option<Scope>,
    /// The volumes that were not open, or were offline, when they were last looked at.
    unsettled: Vec<Name>,
    /// The exports that have a conflict or a suspended right. Every change concerns them.
    unsteady: Vec<String>,
    /// When an NSID's succession ends. The next change then concerns everything.
    next_lapse: Option<SystemTime>,
    /// Why the state is behind what has been found.
    unsaved: Option<String>,
    announced: bool,
}

impl Appliance {
    /// `is_forced` after `rocewell restart --force`.
    pub fn restore(
        file: Config,
        cores: Vec<usize>,
        is_forced: bool,
        requester: Arc<Requester>,
    ) -> Result<Self, ApplianceError> {
        let mut state = State::load(&file.state_dir)?;
        let mut next = state.clone();
        crate::model::takeover::apply(&file, &mut next);
        let config = inventory::resolve(&file, &mut next)
            .map_err(|mut problems| ApplianceError::Conflict(problems.swap_remove(0).cause))?;
        if is_forced {
            bindings::accept(&config, &mut next);
        }
        state.commit(next, &config.state_dir)?;
        let conflicts = bindings::conflicts(&config, &state, &Scope::all());
        let (events, objects) = (Arc::<Events>::default(), Objects::new(requester.clone()));
        let refusals = events.clone();
        objects.catalog.set_refusal_observer(move |refusal| refusals.refuse(refusal));
        Ok(Self {
            listeners: config.listeners.iter().map(|listener| ListenerEntry::new(listener, &cores)).collect(),
            keys: access::keys(&config),
            tls_keys: access::tls_keys(&config),
            access: access::lists(&config, &Scope::all()),
            key_faults: Vec::new(),
            unauthenticated: HashSet::new(),
            unsteady: changes::unsteady_exports(&config, &state, &conflicts, &Scope::all()),
            conflicts,
            next_lapse: bindings::next_lapse(&config, &state, &Scope::all()),
            identified: Vec::new(),
            releases_all: is_forced,
            unwritten: None,
            logged: HashSet::new(),
            ticked_at: Instant::now(),
            file,
            config,
            reload_error: None,
            changing: HashSet::new(),
            cores,
            state,
            connections: Connections::new(events.clone()),
            events,
            sessions: DirectSessions::new(requester.clone()),
            objects,
            certificates: Certificates::default(),
            pools: Pools::default(),
            dataplane: None,
            offline: HashMap::new(),
            to_dataplane: Vec::new(),
            to_supervisor: Vec::new(),
            requester,
            applied: None,
            unreviewed: true,
            changed: None,
            unsettled: Vec::new(),
            unsaved: None,
            announced: false,
        })
    }

    /// Forgets all that came over the last link. The next one begins with an `Apply`.
    pub fn unlink(&mut self) {
        (self.dataplane, self.applied, self.unreviewed) = (None, None, true);
        self.to_dataplane.clear();
        self.requester.unlink();
        self.unauthenticated.clear();
        self.connections.unlink();
        self.sessions.unlink();
        self.objects.transfers.unlink();
        for name in Vec::from_iter(self.listeners.iter().map(|listener| listener.name.clone())) {
            self.set_listener_state(name.as_str(), Half::Rdma, ListenerState::Opening);
        }
    }

    pub fn handle(&mut self, event: Event, mut descriptors: Vec<OwnedFd>) -> Result<(), ApplianceError> {
        match event {
            Event::Hello { pid } => {
                self.connections.link(pid);
                let counters = descriptors.pop().ok_or(ApplianceError::NoDescriptor("the counters"))?;
                self.dataplane = Some(Dataplane {
                    pid,
                    stats_region: StatsRegion::open(counters)?,
                    departed: Departed::default(),
                    view: View::default(),
                    volumes: HashMap::new(),
                    has_started: false,
                    since: Instant::now(),
                    alive_at: Instant::now(),
                });
            }
            Event::Identified(identified) => self.identified.push(identified),
            Event::Allocated(volumes) => self.pools.allocated.extend(volumes),
            Event::View(view) => self.handle_view(view),
            Event::Alive => self.dataplane.iter_mut().for_each(|it| it.alive_at = Instant::now()),
            Event::ConnectRequest { connection, listener, peer, queue } => {
                self.admit(connection, listener, peer, queue)
            }
            Event::Adopted(connection) => self.connections.end_adoption(connection),
            Event::Connection(connection) => self.connections.update(connection),
            Event::Closed { connection, reason } => {
                if let Some((dataplane, view)) = self.dataplane.as_mut().zip(self.connections.get(connection))
                {
                    dataplane.departed.add(&dataplane.stats_region, view);
                }
                self.connections.close(connection, reason);
            }
            Event::Refused(refusal) => self.events.refuse(refusal),
            Event::Reply { id, result } => self.requester.complete(id, result),
            Event::SessionEnded { session, cause } => {
                if !self.sessions.ended(session, &cause) {
                    self.objects.transfers.ended(session, &cause);
                }
            }
            Event::SessionKept { session, listener, peer } => match descriptors.pop() {
                Some(socket) => self.sessions.add(Some(session), listener, peer, socket),
                None => self.requester.end_session(session, false),
            },
            Event::RdmaChannelFreed { session } => self.objects.transfers.freed(session),
        }
        Ok(())
    }

    fn handle_view(&mut self, mut view: View) {
        self.requester.link();
        for listener in &view.listeners {
            self.set_listener_state(&listener.name, Half::Rdma, listener.state.clone());
        }
        let Some(dataplane) = &mut self.dataplane else { return };
        let mut changed = Scope::default();
        for name in view.removed_volumes.drain(..) {
            dataplane.volumes.remove(&name);
            changed.volumes.insert(name);
        }
        for volume in view.volumes.drain(..) {
            ownership::log_change(dataplane.volumes.get(&volume.name), &volume);
            changed.volumes.insert(volume.name.clone());
            dataplane.volumes.insert(volume.name.clone(), volume);
        }
        let mut counters = std::mem::take(&mut dataplane.view.counters);
        let slots = view.counters.iter().map(|group| group.slot);
        let replaced = BTreeSet::from_iter(slots.chain(view.removed_counters.drain(..)));
        counters.retain(|group| !replaced.contains(&group.slot));
        counters.append(&mut view.counters);
        self.unreviewed |= dataplane.view.orphans != view.orphans;
        dataplane.view = View { counters, ..view };
        if !changed.volumes.is_empty() {
            self.note_change(changed);
        }
    }

    fn note_change(&mut self, scope: Scope) {
        self.changed.get_or_insert_default().include(scope);
    }

    pub fn set_listener_state(&mut self, name: &str, half: Half, state: ListenerState) {
        let Some(listener) = self.listeners.iter_mut().find(|each| each.name.as_str() == name) else {
            return;
        };
        if let Some(half) = &mut listener.halves[half as usize] {
            *half = state;
        }
        let Some(state) = listener.combined_state().filter(|state| *state != listener.state) else { return };
        if let ListenerState::Listening { reason, .. } = &state {
            log::info!("listener {name} is on {}: {reason}", listener.config.address);
            listener.cores = topology::listener_cores(&listener.config, &self.cores);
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
        self.unreviewed |= self.unsaved.is_some();
        self.save_identified();
        self.watch_health();
        self.to_supervisor.push((ToSupervisor::Alive, Vec::new()));
        self.requester.prune();
        self.objects.transfers.expire(Instant::now());
    }

    /// Called after each batch of input, so that one save covers many volumes. Requests follow all that has been
    /// decided, and each new RDMA channel is given its core.
    pub fn take_commands(&mut self) -> Vec<(Command, Vec<OwnedFd>)> {
        self.reconcile();
        let mut requests = self.requester.take_commands();
        for (command, _) in &mut requests {
            if let Command::Request { request: Request::RdmaChannel(_, request), .. } = command
                && let RdmaChannelRequest::Open(spec) = request
            {
                spec.cpu = self.spread(&spec.listener, 1)[0];
            }
        }
        self.to_dataplane.drain(..).chain(requests).collect()
    }

    /// Acts on all that has changed.
    fn reconcile(&mut self) {
        if let Some(mut scope) = self.take_scope() {
            self.review_identities(&scope);
            // What that has changed is sent now, and is looked at in the next turn.
            scope.include(self.changed.clone().unwrap_or_default());
            self.tell_ledger();
            self.send_desired(&scope);
            self.log_problems(&scope);
        }
        if self.starting().is_none() {
            self.dataplane.iter_mut().for_each(|dataplane| dataplane.has_started = true);
            if !std::mem::replace(&mut self.announced, true) {
                self.to_supervisor.push((ToSupervisor::Ready, Vec::new()));
            }
        }
    }

    /// What has changed, and what may have without notice.
    fn take_scope(&mut self) -> Option<Scope> {
        let (is_all, changed) = (std::mem::take(&mut self.unreviewed), self.changed.take());
        let mut scope = changed.or(is_all.then(Scope::all))?;
        scope.is_all |= is_all || self.unsaved.is_some() || self.has_lapse();
        let unfinished = self.state.unfinished.iter().map(|task| task.volume());
        let waiting = self.unsettled.iter().chain(&self.pools.withheld).chain(unfinished);
        scope.volumes.extend(waiting.map(Name::to_string));
        let suspended = self.unsteady.iter().flat_map(|export| self.state.rights.suspended_volumes(export));
        scope.volumes.extend(suspended.map(str::to_owned));
        scope.exports.extend(self.unsteady.iter().cloned());
        Some(scope)
    }

    pub fn volume_view(&self, name: &str) -> Option<&VolumeView> {
        self.dataplane.as_ref()?.volumes.get(name)
    }

    pub fn volume_state(&self, volume: &Volume) -> &VolumeState {
        self.volume_view(volume.name.as_str()).map_or(&VolumeState::Opening, |view| &view.state)
    }

    pub fn open_size(&self, volume: &Volume) -> Option<u64> {
        if let VolumeState::Open { size, .. } = self.volume_state(volume) { Some(*size) } else { None }
    }

    /// Whether the volume is online, or is known not to be.
    pub fn is_decided(&self, volume: &Volume) -> bool {
        self.is_serving(volume) || self.offline.contains_key(&volume.name)
    }

    /// Whether the supervisor has the only copy of an earlier volume of this name.
    pub fn holds(&self, name: &Name) -> bool {
        self.orphans().any(|orphan| orphan.volume == name.as_str())
    }

    pub fn orphans(&self) -> impl Iterator<Item = &Orphan> {
        self.dataplane.iter().flat_map(|dataplane| &dataplane.view.orphans)
    }

    /// Where the file that a volume was last served from can still be read, if that has been deleted.
    pub fn deleted_file(&self, volume: &str) -> Option<&Path> {
        self.volume_view(volume)?.deleted_file.as_deref()
    }

    pub fn is_serving(&self, volume: &Volume) -> bool {
        matches!(self.volume_state(volume), VolumeState::Open { serving: true, .. })
            && self.ownership(volume.name.as_str()).is_none_or(|ownership| !ownership.is_undecided)
    }

    pub fn has_report(&self) -> bool {
        self.requester.is_linked()
    }

    /// What start-up still waits for.
    fn starting(&self) -> Option<String> {
        let Some(dataplane) = self.dataplane.as_ref().filter(|_| self.has_report()) else {
            return Some("the dataplane is starting".to_owned());
        };
        if dataplane.has_started {
            return None;
        }
        let listener = self.listeners.iter().find(|listener| listener.state == ListenerState::Opening);
        let volume = self.config.volumes.iter().find(|volume| !self.is_decided(volume));
        let bucket =
            self.config.buckets.iter().find(|bucket| self.objects.state(bucket) == BucketState::Opening);
        let pool =
            self.pools.entries.iter().filter(|(_, entry)| entry.is_opening()).find_map(|(id, _)| id.pool());
        let opening = listener.map(|listener| &listener.name).or(pool).or(volume.map(|volume| &volume.name));
        let opening = opening.map(Name::as_str).or(bucket.map(|bucket| bucket.name.as_str()));
        opening.filter(|_| dataplane.since.elapsed() < OPENING_GRACE).map(|name| format!("{name} is opening"))
    }
}
