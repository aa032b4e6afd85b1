//! The pinned threads, and the main thread's handle on them.

mod pollers;

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, mpsc};
use std::thread;

use rocewell_block::tcp::Tcp;
use rocewell_boundary::{SessionId, Settings, VOLUMES_MAX};
use rocewell_core::{ConnectionEvent, ConnectionIndex, Resources};
use rocewell_engine::numa::Node;
use rocewell_engine::ring::{self, Receiver, Sender};
use rocewell_engine::{Engine, Mapping, PollerId, Scope, Span, StatsRegion, Time, cpu};
use rocewell_volume::{AddError, Volume, VolumeId, VolumePoller, Volumes};
use uuid::Uuid;

use self::pollers::{Attach, Visit};
pub use self::pollers::{CorePoller, GroupCommand, NewConnection, PollGroupId, ProtocolEvent, Provider};
use crate::DataplaneError;

const TASK_RING: usize = 1024;
/// Tasks between two passes, so that a storm of connections does not hold I/O up.
const TASKS_PER_PASS: usize = 8;

/// From a core to the main thread.
pub enum CoreEvent {
    /// From a connection, in order.
    Connection(ConnectionIndex, ConnectionEvent<ProtocolEvent>),
    /// The connection's receives are posted, so its host may send.
    Attached(ConnectionIndex),
    /// `fallback` says why the core does without io_uring.
    VolumeAdded { id: VolumeId, result: Result<(), AddError>, fallback: Option<String> },
    /// With the core's share of the volume, if it had one.
    VolumeRetired(VolumeId, Option<Arc<Volume>>),
    /// To be dropped off the core.
    GroupRemoved(PollGroupId, Box<CorePoller>),
    /// Every core has run a task.
    Probed,
    /// From the last core to reach this request's place in its ring.
    Synced(Uuid),
    /// Every core of the session has its volume.
    SessionStarted(SessionId),
    /// For the admin plane, of the volume with this UUID.
    ReservationEnforced(Uuid),
    /// Every core has what this version of an RBD image's reservation allows.
    ImageReservationEnforced(VolumeId, u64),
}

/// Work for a core, made by the main thread.
type Task = Box<dyn FnOnce(&mut Core) + Send>;

/// What a core's pollers share.
pub struct Shared {
    resources: Resources,
    events: Sender<CoreEvent>,
}

/// A core's own state. Only its thread has it.
pub struct Core {
    engine: Engine<Shared, CorePoller>,
    groups: [Option<PollerId>; PollGroupId::COUNT as usize],
    /// Tasks that wait for a volume's marked requests.
    deferred: Vec<(VolumeId, Task)>,
    _arena: Mapping,
}

impl Core {
    pub fn resources(&mut self) -> &mut Resources {
        &mut self.engine.shared.resources
    }

    pub fn notify(&mut self, event: CoreEvent) {
        self.engine.shared.events.send(event);
    }

    pub fn add_group(&mut self, id: PollGroupId, group: Box<CorePoller>) {
        self.groups[usize::from(id.0)] = Some(self.engine.attach(group).expect("ids are bounded to fit"));
    }

    /// It goes to the main thread, since dropping it can block.
    pub fn remove_group(&mut self, id: PollGroupId) {
        let group = self.groups[usize::from(id.0)].take().and_then(|poller| self.engine.detach(poller));
        self.notify(CoreEvent::GroupRemoved(id, group.expect("it was added")));
    }

    pub fn set_volume_key(&mut self, id: PollGroupId, volume: VolumeId, key: Option<u32>) {
        self.visit(id, |group, _| group.set_volume_key(volume, key));
    }

    fn visit(&mut self, id: PollGroupId, work: impl FnOnce(&mut CorePoller, Visit<'_>)) {
        let poller = self.groups[usize::from(id.0)].expect("tasks come in order, so the group is there");
        let now = self.engine.now();
        let (group, shared, timers) = self.engine.wake(poller);
        work(group, (&mut shared.resources, timers, now));
        group.pass_on_events(shared);
    }

    #[cold]
    fn run_deferred(&mut self) {
        while let Some(due) =
            self.deferred.iter().position(|(id, _)| !self.engine.shared.resources.volumes.has_marked(*id))
        {
            (self.deferred.swap_remove(due).1)(self);
        }
    }

    fn run(mut self, tasks: &Receiver<Task>) -> ! {
        loop {
            let mut is_busy = self.engine.progress();
            for task in std::iter::from_fn(|| tasks.receive()).take(TASKS_PER_PASS) {
                task(&mut self);
                is_busy = true;
            }
            if !self.deferred.is_empty() {
                self.run_deferred();
            }
            while let Some((id, volume)) = self.resources().volumes.next_retired() {
                self.notify(CoreEvent::VolumeRetired(id, Some(volume)));
            }
            if self.engine.shared.events.flush() && !is_busy {
                // Ceph's answer takes longer than a sleep costs, and its threads have a use for the CPU.
                if self.resources().volumes.waits_only_for_ceph() {
                    self.engine.end_busy_poll();
                }
                self.engine.wait_for_task(tasks, Time::NEVER);
            }
        }
    }
}

/// Where a connection lives.
#[derive(Clone, Copy)]
pub struct Route {
    pub core: usize,
    pub group: PollGroupId,
}

/// What the main thread knows of a running core.
#[derive(Clone, Copy)]
pub struct CoreFacts {
    pub cpu: usize,
    pub node: Node,
    pub arena: Span,
    pub on_hugepages: bool,
}

/// Cores are numbered by their place in the settings.
pub struct Cores {
    pub facts: Vec<CoreFacts>,
    tasks: Vec<Sender<Task>>,
}

impl Cores {
    pub fn start(
        settings: &Settings,
        stats: &StatsRegion,
        events: &Sender<CoreEvent>,
    ) -> Result<Self, DataplaneError> {
        let mut cores = Self { facts: Vec::new(), tasks: Vec::new() };
        for (index, cpu) in settings.cores.iter().enumerate() {
            let (sender, tasks) = ring::ring(TASK_RING)?;
            let (started, outcome) = mpsc::channel();
            let (settings, stats, events) = (settings.clone(), stats.clone(), events.clone());
            thread::Builder::new().name(format!("core-{cpu}")).spawn(move || {
                match set_up(index, &settings, &stats, events) {
                    Ok((core, facts)) if started.send(Ok(facts)).is_ok() => core.run(&tasks),
                    Ok(_) => {}
                    Err(error) => drop(started.send(Err(error))),
                }
            })?;
            cores.facts.push(outcome.recv().expect("a core answers, or aborts the process")?);
            cores.tasks.push(sender);
        }
        Ok(cores)
    }

    pub fn count(&self) -> usize {
        self.facts.len()
    }

    pub fn index_of(&self, cpu: usize) -> Option<usize> {
        self.facts.iter().position(|facts| facts.cpu == cpu)
    }

    /// A core runs its tasks in the order given.
    pub fn send(&mut self, core: usize, task: impl FnOnce(&mut Core) + Send + 'static) {
        self.tasks[core].send(Box::new(task));
    }

    pub fn send_to_all(&mut self, task: impl Fn(&mut Core) + Clone + Send + 'static) {
        (0..self.count()).for_each(|core| self.send(core, task.clone()));
    }

    /// The event comes once each of these cores has run all its earlier tasks.
    pub fn notify_after(
        &mut self,
        cores: impl IntoIterator<Item = usize, IntoIter: ExactSizeIterator>,
        event: impl Fn() -> CoreEvent + Copy + Send + 'static,
    ) {
        let cores = cores.into_iter();
        let task = count_down(cores.len(), event);
        cores.for_each(|index| self.send(index, task.clone()));
    }

    /// Likewise for all cores, and once the requests that the volume then had are complete. One at a time for each volume.
    pub fn notify_after_requests(
        &mut self,
        id: VolumeId,
        event: impl Fn() -> CoreEvent + Copy + Send + 'static,
    ) {
        let task = count_down(self.count(), event);
        for index in 0..self.count() {
            let task: Task = Box::new(task.clone());
            self.send(index, move |core| {
                core.resources().volumes.mark_pending(id);
                core.deferred.push((id, task));
            });
        }
    }

    /// The core answers with [`CoreEvent::Attached`].
    pub fn attach(&mut self, route: Route, index: ConnectionIndex, connection: impl Attach) -> Route {
        self.send(route.core, move |core| {
            core.visit(route.group, |group, visit| connection.attach(index, group, visit));
            core.notify(CoreEvent::Attached(index));
        });
        route
    }

    pub fn command(&mut self, route: Route, index: ConnectionIndex, command: GroupCommand) {
        self.send(route.core, move |core| {
            core.visit(route.group, |group, visit| group.handle_command(index, command, visit))
        });
    }

    /// Returns whether every task is now on its ring.
    pub fn flush(&mut self) -> bool {
        self.tasks.iter_mut().map(Sender::flush).filter(|is_empty| !is_empty).count() == 0
    }
}

/// A task for so many cores, of which the last to run it sends the event.
fn count_down(
    cores: usize,
    event: impl Fn() -> CoreEvent + Copy + Send + 'static,
) -> impl FnOnce(&mut Core) + Clone + Send + 'static {
    let behind = Arc::new(AtomicUsize::new(cores));
    move |core| {
        if behind.fetch_sub(1, Ordering::AcqRel) == 1 {
            core.notify(event());
        }
    }
}

/// Runs on the core's own thread, so that its memory is local to its CPU.
fn set_up(
    index: usize,
    settings: &Settings,
    stats: &StatsRegion,
    events: Sender<CoreEvent>,
) -> Result<(Core, CoreFacts), DataplaneError> {
    let cpu = settings.cores[index];
    cpu::pin_this_thread(cpu)?;
    let arena = Mapping::arena(Resources::ARENA_BYTES, settings.hugepages)?;
    let facts =
        CoreFacts { cpu, node: Node::of_cpu(cpu), arena: arena.span(), on_hugepages: arena.on_hugepages() };
    let volumes = Volumes::new(index, &[arena.span()], &settings.cores)?;
    let resources =
        Resources::new(volumes, &mut arena.span(), VOLUMES_MAX, stats.counters(Scope::Pools(cpu)));
    let volume_poller = CorePoller::Volumes(VolumePoller::new(&resources.volumes)?);
    let engine = Engine::new(Shared { resources, events }, settings.idle, stats.counters(Scope::Core(cpu)));
    let deferred = Vec::with_capacity(VOLUMES_MAX);
    let mut core = Core { engine, groups: [None; PollGroupId::COUNT as usize], deferred, _arena: arena };

    let tcp = Tcp::new(Mapping::arena(Tcp::MEMORY_BYTES, settings.hugepages)?)?;
    core.add_group(PollGroupId::TCP, CorePoller::tcp(tcp, stats));
    core.engine.attach(Box::new(volume_poller)).expect("there is room");
    Ok((core, facts))
}
