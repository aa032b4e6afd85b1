//! The registry against a model, on random histories in which destroying a queue pair can fail.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use fastrand::Rng;
use rocewell_boundary::Protocol;
use rocewell_core::Held;
use rocewell_fabric::{DestroyError, Endpoint, FabricError, Incarnation, QueuePair};

use super::*;

const CAPACITY: usize = 6;
const RING: usize = 20;

/// What really exists, as the fakes report it.
#[derive(Default)]
struct Device {
    /// The connection and the serial of each queue pair.
    queue_pairs: BTreeSet<(u64, u32)>,
    /// The serials that will not be destroyed just now.
    stuck: BTreeSet<u32>,
    /// Pieces of memory, by connection.
    memory: BTreeMap<u64, usize>,
}

struct FakeQueuePair {
    name: (u64, u32),
    incarnation: Incarnation,
    device: Arc<Mutex<Device>>,
}

impl QueuePair for FakeQueuePair {
    fn endpoint(&self) -> Endpoint {
        unreachable!("the registry has no use for it")
    }

    fn connect(&mut self, _: &Endpoint) -> Result<(), FabricError> {
        unreachable!("the registry has no use for it")
    }

    fn incarnation(&self) -> Option<Incarnation> {
        Some(self.incarnation)
    }

    fn destroy(self: Box<Self>) -> Result<(), DestroyError> {
        if self.device.lock().unwrap().stuck.contains(&self.name.1) {
            return Err(DestroyError { queue_pair: self, error: FabricError::Invalid("stuck") });
        }
        assert!(self.device.lock().unwrap().queue_pairs.remove(&self.name), "destroyed twice");
        Ok(())
    }
}

struct FakeMemory(u64, Arc<Mutex<Device>>);

impl Drop for FakeMemory {
    fn drop(&mut self) {
        *self.1.lock().unwrap().memory.get_mut(&self.0).unwrap() -= 1;
    }
}

struct Modelled {
    index: ConnectionIndex,
    state: ConnectionState,
    places: usize,
    incarnations: Vec<Incarnation>,
    on_core: Vec<Box<dyn QueuePair>>,
    /// Serials of the queue pairs that the registry has been given, and those that the core has yet to give.
    in_registry: Vec<u32>,
    core_serials: Vec<u32>,
    /// Pieces of memory that the registry has been given.
    memory: usize,
    attempts: u32,
}

#[derive(Default)]
struct Coverage {
    full: u32,
    ring_full: u32,
    reuse_refused: u32,
    reuse_after_quarantine: u32,
    poisoned: u32,
    cured: u32,
}

struct History<'a> {
    rng: Rng,
    now: Time,
    registry: Registry,
    device: Arc<Mutex<Device>>,
    model: BTreeMap<u64, Modelled>,
    /// Every incarnation that was ever retired, and when.
    retired: Vec<(Incarnation, Time)>,
    serials: u32,
    coverage: &'a mut Coverage,
}

impl History<'_> {
    fn quarantined(&self) -> impl Iterator<Item = Incarnation> {
        self.retired.iter().filter(|(_, at)| self.now - *at < Duration::from_secs(60)).map(|(each, _)| *each)
    }

    fn reserve(&mut self) {
        let manager_id = (PollGroupId(1), rocewell_fabric::ConnectionId(self.rng.u64(..)));
        let session = SessionId(uuid::Uuid::nil());
        let kinds = [
            ConnectionKind::Tcp,
            ConnectionKind::Managed(manager_id),
            ConnectionKind::Direct(PollGroupId(1), session),
        ];
        let places = self.rng.usize(..3);
        let peer = "127.0.0.1:1".parse().unwrap();
        let view = ConnectionView::new(Protocol::Direct, "l".into(), peer);
        let origin = Origin { listener: "l".into(), local: peer.ip(), request: None, tls: None };
        let outcome = self.registry.reserve(view, origin, kinds[places], Time::NEVER);
        let promised: usize = self.model.values().map(|each| each.places).sum();
        if self.model.len() == CAPACITY {
            self.coverage.full += 1;
            return assert_eq!(outcome, Err(RegistryError::Full(CAPACITY)));
        } else if places == 2 && self.model.values().filter(|each| each.places == 2).count() == CAPACITY / 2 {
            return assert_eq!(outcome, Err(RegistryError::ShareFull(CAPACITY / 2)));
        } else if promised + self.quarantined().count() + places > RING {
            self.coverage.ring_full += 1;
            return assert_eq!(outcome, Err(RegistryError::RingFull(RING)));
        }
        let index = outcome.unwrap();
        assert_eq!(self.registry.find_rdma(manager_id), (places == 1).then_some(index));
        let id = self.registry[index].view.id.0;
        assert!(self.device.lock().unwrap().memory.insert(id, 0).is_none(), "an id was reused");
        let modelled = Modelled {
            index,
            state: ConnectionState::Reserved,
            places,
            incarnations: Vec::new(),
            on_core: Vec::new(),
            in_registry: Vec::new(),
            core_serials: Vec::new(),
            memory: 0,
            attempts: 0,
        };
        self.model.insert(id, modelled);
    }

    fn add_queue_pair(&mut self, id: u64) {
        let incarnation = Incarnation { number: self.rng.u32(..6), psn: self.rng.u32(..6) };
        let is_fenced = self.quarantined().any(|each| each == incarnation)
            || self.model.values().any(|each| each.incarnations.contains(&incarnation));
        self.serials += 1;
        let queue_pair = FakeQueuePair { name: (id, self.serials), incarnation, device: self.device.clone() };
        let modelled = self.model.get_mut(&id).unwrap();
        let mut reserved = self.registry.reserved(modelled.index).unwrap();
        assert_eq!(reserved.may_use(incarnation), !is_fenced);
        let is_allowed = !is_fenced && modelled.incarnations.len() < modelled.places;
        assert_eq!(reserved.record(&queue_pair).is_ok(), is_allowed);
        self.coverage.reuse_refused += u32::from(is_fenced);
        if is_allowed {
            self.coverage.reuse_after_quarantine +=
                u32::from(self.retired.iter().any(|(each, _)| *each == incarnation));
            self.device.lock().unwrap().queue_pairs.insert(queue_pair.name);
            modelled.incarnations.push(incarnation);
            modelled.in_registry.push(self.serials);
            modelled.on_core.push(Box::new(queue_pair));
        }
    }

    fn place(&mut self, id: u64) {
        let modelled = self.model.get_mut(&id).unwrap();
        self.registry.reserved(modelled.index).unwrap().place(Route { core: 0, group: PollGroupId::TCP });
        modelled.core_serials = std::mem::take(&mut modelled.in_registry);
        modelled.state = ConnectionState::Live;
    }

    /// What the core hands over: its queue pairs, and one piece of each kind of memory.
    fn parts(&mut self, id: u64) -> TeardownResources {
        let modelled = self.model.get_mut(&id).unwrap();
        modelled.in_registry.append(&mut modelled.core_serials);
        modelled.memory += 1;
        *self.device.lock().unwrap().memory.get_mut(&id).unwrap() += 1;
        TeardownResources {
            queue_pairs: std::mem::take(&mut modelled.on_core),
            owners: vec![Box::new(FakeMemory(id, self.device.clone()))],
            held: vec![Held::Nothing],
        }
    }

    fn tear_down(&mut self, id: u64) {
        let (index, state) = (self.model[&id].index, self.model[&id].state);
        let is_placed = matches!(state, ConnectionState::Live | ConnectionState::Lingering);
        let (parts, lingers) = (is_placed.then(|| self.parts(id)), is_placed && self.rng.bool());
        let stuck: BTreeSet<_> = (0..=self.serials).filter(|_| self.rng.u8(..3) == 0).collect();
        self.device.lock().unwrap().stuck = stuck.clone();
        let teardown = match self.registry.state(index).unwrap() {
            State::Reserved(mut reserved) => {
                self.model.get_mut(&id).unwrap().on_core.drain(..).for_each(|each| reserved.keep(each));
                reserved.abandon(self.now)
            }
            State::Placed(placed) if lingers => placed.linger(parts.unwrap()),
            State::Placed(placed) => placed.closed(parts.unwrap(), self.now),
            State::Poisoned(poisoned) => poisoned.retry(self.now),
        };

        let modelled = self.model.get_mut(&id).unwrap();
        modelled.in_registry.retain(|serial| stuck.contains(serial));
        let is_clear = modelled.in_registry.is_empty();
        let freed = if is_clear { std::mem::take(&mut modelled.memory) } else { 0 };
        assert_eq!(teardown.freed.map_or(0, |(_, held)| held.len()), freed);
        assert_eq!(teardown.gone.map(|(view, _)| view.id.0), (is_clear && !lingers).then_some(id));
        modelled.attempts = if is_clear { 0 } else { modelled.attempts + 1 };
        modelled.state = if lingers { ConnectionState::Lingering } else { ConnectionState::Poisoned };
        self.coverage.poisoned += u32::from(!is_clear);
        if is_clear && !lingers {
            self.coverage.cured += u32::from(state == ConnectionState::Poisoned);
            let gone = self.model.remove(&id).unwrap();
            self.retired.extend(gone.incarnations.into_iter().map(|incarnation| (incarnation, self.now)));
            assert!(self.registry.state(index).is_none() && self.registry.find(ConnectionId(id)).is_none());
        }
    }

    fn step(&mut self) {
        let chosen = self.rng.choice(self.model.iter()).map(|(id, each)| (*id, each.state));
        match (self.rng.u8(..12), chosen) {
            (0, _) => {
                self.now = self.now + Duration::from_secs(self.rng.u64(..8));
                self.registry.expire(self.now);
            }
            (1..=3, _) | (_, None) => self.reserve(),
            (4..=8, Some((id, ConnectionState::Reserved))) => self.add_queue_pair(id),
            (9..=10, Some((id, ConnectionState::Reserved))) => self.place(id),
            (_, Some((id, _))) => self.tear_down(id),
        }
    }

    fn compare(&self) {
        let device = self.device.lock().unwrap();
        assert_eq!(self.registry.iter().count(), self.model.len());
        let mut queue_pairs = BTreeSet::new();
        for (id, modelled) in &self.model {
            assert_eq!(self.registry.find(ConnectionId(*id)), Some(modelled.index));
            let entry = &self.registry[modelled.index];
            let ConnectionStatus { state, queue_pairs: incarnations, poison } = entry.report().status;
            assert_eq!((state, &incarnations), (modelled.state, &modelled.incarnations));
            assert_eq!(poison.map_or(0, |poison| poison.attempts), modelled.attempts);
            assert_eq!(entry.awaits_retry(), modelled.attempts > 0);
            queue_pairs.extend(
                modelled.in_registry.iter().chain(&modelled.core_serials).map(|serial| (*id, *serial)),
            );
        }
        assert_eq!(device.queue_pairs, queue_pairs);
        for (id, pieces) in &device.memory {
            assert_eq!(*pieces, self.model.get(id).map_or(0, |modelled| modelled.memory), "memory of {id}");
        }
        let view = self.registry.view();
        assert_eq!(view.retired, self.quarantined().count());
        assert_eq!(view.retired_reserved, self.model.values().map(|each| each.places).sum::<usize>());
    }
}

#[test]
fn it_follows_its_model_whatever_fails() {
    let mut coverage = Coverage::default();
    for seed in 0..100 {
        println!("seed {seed}");
        let mut history = History {
            rng: Rng::with_seed(seed),
            now: Time(0),
            registry: Registry::new(CAPACITY, RING),
            device: Arc::default(),
            model: BTreeMap::new(),
            retired: Vec::new(),
            serials: 0,
            coverage: &mut coverage,
        };
        for _ in 0..1000 {
            history.step();
            history.compare();
        }
        while let Some((&id, _)) = history.model.first_key_value() {
            history.tear_down(id);
        }
        history.now = history.now + retired::QUARANTINE;
        history.registry.expire(history.now);
        history.compare();
        assert_eq!(history.registry.view(), Registry::new(CAPACITY, RING).view());
    }
    let Coverage { full, ring_full, reuse_refused, reuse_after_quarantine, poisoned, cured } = coverage;
    let counts = [full, ring_full, reuse_refused, reuse_after_quarantine, poisoned, cured];
    assert!(counts.iter().all(|count| *count >= 100), "the histories missed a case: {counts:?}");
}
