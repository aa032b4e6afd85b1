//! Keeps an RDMA endpoint open on each address that a listener wants and the machine has.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::time::Duration;

use rocewell_boundary::{ListenerSpec, ListenerState, Provider, Transport, Tuning};
use rocewell_core::rdma::SetupError;
use rocewell_engine::Time;
use rocewell_fabric::Options;
use rocewell_fabric::select::{self, LocalAddress, ProviderKind};

use crate::background::Background;
use crate::context::Services;
use crate::cores::PollGroupId;
use crate::endpoint::{self, Endpoint, EndpointEvent, EndpointOptions};

const RETRY: Duration = Duration::from_secs(1);
/// How often the soft provider's addresses are looked for on RDMA devices, whose drivers may be loaded at any time.
const EXAMINATION: Duration = Duration::from_secs(10);

/// What an endpoint was opened for. If this changes, it is opened again.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Parameters {
    provider: Provider,
    tuning: Tuning,
    mtu: Option<u32>,
}

enum State {
    /// On a background thread.
    Opening,
    /// It could not be opened.
    Failed { retry_at: Time },
    /// With the ports on which its manager listens.
    Open { endpoint: Box<dyn Endpoint>, listening: BTreeSet<u16> },
    /// Its connections are closing.
    Closing { endpoint: Box<dyn Endpoint> },
    /// So many cores have yet to give its poll group back.
    Leaving { _endpoint: Box<dyn Endpoint>, cores: usize },
}

struct Entry {
    background: Background<EndpointEvent>,
    group: PollGroupId,
    parameters: Parameters,
    state: State,
    /// Why it, or one of its ports, was last seen not to be listening.
    error_text: Option<String>,
    conflict: Option<String>,
    examine_at: Time,
}

pub struct Endpoints {
    background: Background<EndpointEvent>,
    entries: BTreeMap<IpAddr, Entry>,
    local: Vec<LocalAddress>,
}

impl Endpoints {
    pub fn new(background: Background<EndpointEvent>) -> Self {
        Self { background, entries: BTreeMap::new(), local: Vec::new() }
    }

    pub fn refresh_interfaces(&mut self) {
        // On a failure, such as being out of descriptors, what we knew is the best guess.
        if let Ok(local) = select::local_addresses() {
            self.local = local;
        }
    }

    /// The addresses that a listener's address stands for just now.
    pub fn expand(&self, address: IpAddr) -> Vec<IpAddr> {
        let local = self.local.iter().map(|local| local.address);
        match address {
            any if any.is_unspecified() => local.filter(|local| local.is_ipv4() == any.is_ipv4()).collect(),
            // All of 127.0.0.0/8 is local, though only one address is listed.
            IpAddr::V4(loopback) if loopback.is_loopback() => vec![address],
            _ => local.filter(|local| *local == address).take(1).collect(),
        }
    }

    /// Opens and closes endpoints to match `listeners`. `is_in_use` says whether a poll group has connections.
    pub fn reconcile(
        &mut self,
        listeners: &[ListenerSpec],
        services: &mut Services,
        is_in_use: impl Fn(PollGroupId) -> bool,
        now: Time,
    ) {
        let mut wanted: BTreeMap<IpAddr, (Parameters, BTreeSet<u16>)> = BTreeMap::new();
        for listener in listeners {
            let Some((provider, tuning)) = listener.transport.fabric() else { continue };
            for address in self.expand(listener.address.ip()) {
                let mtu = self.local.iter().find(|local| local.address == address).map(|local| local.mtu);
                let parameters = Parameters { provider, tuning, mtu };
                let (_, ports) = wanted.entry(address).or_insert((parameters, BTreeSet::new()));
                ports.extend(managed_port(listener));
            }
        }
        self.entries.retain(|address, entry| {
            let same = wanted.get(address).filter(|(parameters, _)| *parameters == entry.parameters);
            entry.follow(*address, same.map(|(_, ports)| ports), services, is_in_use(entry.group), now)
        });
        for (address, (parameters, _)) in wanted {
            let is_free = |group: &PollGroupId| self.entries.values().all(|entry| entry.group != *group);
            if !self.entries.contains_key(&address)
                && let Some(group) = (1..PollGroupId::COUNT).map(PollGroupId).find(is_free)
            {
                let background = self.background.clone();
                let mut entry = Entry {
                    background,
                    group,
                    parameters,
                    state: State::Opening,
                    error_text: None,
                    conflict: None,
                    examine_at: now,
                };
                entry.start_opening(address, services, now);
                self.entries.insert(address, entry);
            }
        }
    }

    /// Returns the endpoint if it is now open.
    pub fn opened(
        &mut self,
        address: IpAddr,
        result: Result<Box<dyn Endpoint>, SetupError>,
        services: &mut Services,
        now: Time,
    ) -> Option<&mut dyn Endpoint> {
        let entry = self.entries.get_mut(&address).expect("an entry stays while it is opening");
        match result {
            Ok(mut endpoint) => {
                endpoint.install(&mut services.cores);
                entry.state = State::Open { endpoint, listening: BTreeSet::new() };
                (entry.error_text, entry.conflict, entry.examine_at) = (None, None, now);
            }
            Err(error) => entry.fail(error, now),
        }
        entry.endpoint()
    }

    pub fn examined(&mut self, address: IpAddr, conflict: Option<String>) {
        if let Some(entry) = self.entries.get_mut(&address).filter(|entry| entry.is_soft()) {
            entry.conflict = conflict;
        }
    }

    /// How many give each I/O queue receives of its own.
    pub fn count_unshared(&mut self) -> usize {
        self.iter_mut().filter(|(.., endpoint)| endpoint.may_not_share_receives()).count()
    }

    fn entry(&mut self, group: PollGroupId) -> Option<&mut Entry> {
        self.entries.values_mut().find(|entry| entry.group == group)
    }

    pub fn lose(&mut self, group: PollGroupId, reason: String) {
        if let Some(entry) = self.entry(group) {
            entry.error_text = Some(reason);
            entry.start_closing();
        }
    }

    pub fn group_removed(&mut self, group: PollGroupId) {
        if let Some(Entry { state: State::Leaving { cores, .. }, .. }) = self.entry(group) {
            *cores -= 1;
        }
    }

    /// The endpoints that cores have poll groups for.
    pub fn iter_mut(&mut self) -> impl Iterator<Item = (IpAddr, PollGroupId, &mut dyn Endpoint)> {
        self.entries
            .iter_mut()
            .filter_map(|(address, entry)| Some((*address, entry.group, entry.endpoint()?)))
    }

    pub fn get(&mut self, group: PollGroupId) -> Option<&mut dyn Endpoint> {
        self.entry(group)?.endpoint()
    }

    /// The poll group of the endpoint that is open on this address.
    pub fn open_group(&self, address: IpAddr) -> Option<PollGroupId> {
        let entry = self.entries.get(&address)?;
        matches!(entry.state, State::Open { .. }).then_some(entry.group)
    }

    /// The endpoint on this address, if it is doing all that the listener needs of it.
    pub fn serving(&self, listener: &ListenerSpec, address: IpAddr) -> Option<&dyn Endpoint> {
        let State::Open { endpoint, listening } = &self.entries.get(&address)?.state else { return None };
        managed_port(listener).is_none_or(|port| listening.contains(&port)).then_some(endpoint.as_ref())
    }

    /// A wildcard listener is listening if it is on any address.
    pub fn state_of(&self, listener: &ListenerSpec) -> ListenerState {
        let addresses = self.expand(listener.address.ip());
        let (mut providers, mut reasons, mut is_opening) = (BTreeSet::new(), Vec::new(), false);
        for address in &addresses {
            let reason = match self.entries.get(address) {
                _ if let Some(endpoint) = self.serving(listener, *address) => {
                    providers.insert(endpoint.choice().kind.to_string());
                    endpoint.choice().reason.clone()
                }
                Some(Entry { error_text: Some(error_text), .. }) => error_text.clone(),
                Some(_) => {
                    is_opening = true;
                    continue;
                }
                None => format!("RDMA is open on {} addresses already", PollGroupId::COUNT - 1),
            };
            reasons.push(if addresses.len() == 1 { reason } else { format!("{address}: {reason}") });
        }
        if addresses.is_empty() {
            reasons.push(format!("no interface that is up has the address {}", listener.address.ip()));
        }
        match (providers.is_empty(), reasons.join("; ")) {
            (false, reason) => {
                let conflict =
                    addresses.iter().find_map(|address| self.entries.get(address)?.conflict.clone());
                ListenerState::Listening { conflict, provider: Vec::from_iter(providers).join(", "), reason }
            }
            (true, _) if is_opening => ListenerState::Opening,
            (true, reason) => ListenerState::Pending { reason },
        }
    }
}

/// Where the connection manager must listen. Direct sessions do without it.
fn managed_port(listener: &ListenerSpec) -> Option<u16> {
    matches!(listener.transport, Transport::Rdma { .. }).then_some(listener.address.port())
}

impl Entry {
    fn endpoint(&mut self) -> Option<&mut dyn Endpoint> {
        match &mut self.state {
            State::Open { endpoint, .. } | State::Closing { endpoint } => Some(endpoint.as_mut()),
            _ => None,
        }
    }

    fn is_soft(&self) -> bool {
        matches!(&self.state, State::Open { endpoint, .. } if endpoint.choice().kind == ProviderKind::Soft)
    }

    /// `ports` is `None` if the endpoint is not wanted. Returns false once it has gone.
    fn follow(
        &mut self,
        address: IpAddr,
        ports: Option<&BTreeSet<u16>>,
        services: &mut Services,
        is_in_use: bool,
        now: Time,
    ) -> bool {
        if self.is_soft() && now >= self.examine_at {
            self.examine_at = now + EXAMINATION;
            _ = self.background.run(move || EndpointEvent::Examined(address, select::soft_conflict(address)));
        }
        match (&mut self.state, ports) {
            (State::Failed { .. }, None) | (State::Leaving { cores: 0, .. }, _) => return false,
            (State::Failed { retry_at }, Some(_)) if now >= *retry_at => {
                self.start_opening(address, services, now)
            }
            (State::Open { .. }, None) => self.start_closing(),
            (State::Open { endpoint, listening }, Some(ports)) => {
                listening
                    .extract_if(.., |port| !ports.contains(port))
                    .for_each(|port| endpoint.manager().stop_listening(port));
                for port in ports - listening {
                    match endpoint.manager().listen(port) {
                        Ok(()) => drop(listening.insert(port)),
                        Err(error) => self.error_text = Some(error.to_string()),
                    }
                }
            }
            _ => {}
        }
        self.state = match std::mem::replace(&mut self.state, State::Opening) {
            State::Closing { mut endpoint } if !is_in_use => {
                endpoint.uninstall(&mut services.cores);
                State::Leaving { _endpoint: endpoint, cores: services.cores.count() }
            }
            state => state,
        };
        true
    }

    fn start_opening(&mut self, address: IpAddr, services: &mut Services, now: Time) {
        let surviving = services.supervisor.kept_memory(format!("rdma:{address}"), Options::SURVIVING_BYTES);
        let started = surviving.and_then(|surviving| {
            let options = EndpointOptions {
                address,
                group: self.group,
                provider: self.parameters.provider,
                tuning: self.parameters.tuning,
                hugepages: services.settings.hugepages,
                cores: services.cores.facts.clone(),
                surviving,
                stats_region: services.stats_region.clone(),
                background: self.background.clone(),
            };
            self.background.run(move || EndpointEvent::Opened(address, endpoint::open(options)))
        });
        match started {
            Ok(()) => self.state = State::Opening,
            Err(error) => self.fail(error, now),
        }
    }

    fn fail(&mut self, error: impl ToString, now: Time) {
        (self.state, self.error_text) = (State::Failed { retry_at: now + RETRY }, Some(error.to_string()));
    }

    fn start_closing(&mut self) {
        self.state = match std::mem::replace(&mut self.state, State::Opening) {
            State::Open { mut endpoint, listening } => {
                listening.into_iter().for_each(|port| endpoint.manager().stop_listening(port));
                State::Closing { endpoint }
            }
            state => state,
        };
    }
}
