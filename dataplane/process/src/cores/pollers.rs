//! A core's pollers, and the protocols that each serves.

use std::os::fd::BorrowedFd;

use rocewell_block::tcp::Tcp;
use rocewell_block::{BlockConnection, QueueCommand, QueueEvent, Statistics};
use rocewell_boundary::CONNECTIONS_MAX;
use rocewell_core::rdma::RdmaDevice;
use rocewell_core::{
    Connection, ConnectionCommand, ConnectionEvent, ConnectionIndex, PollGroup, Resources, Table, Tables,
};
use rocewell_engine::progress::POLLERS_MAX;
use rocewell_engine::{Poller, Scope, StatsRegion, Time, Timer, Timers, Wakeup};
use rocewell_fabric::Fabric;
use rocewell_fabric::soft::Soft;
use rocewell_fabric::verbs::Verbs;
use rocewell_transfer::services::{MessageConnection, Run, StreamEvent};
use rocewell_transfer::{Channel, Job};
use rocewell_volume::{Owner, VolumeId, VolumePoller};

use super::{CoreEvent, Shared};

const _: () = assert!(CONNECTIONS_MAX <= rocewell_transfer::CONNECTIONS_MAX);

/// Names a poll group, the same on every core. The volumes have a poller too, hence one less.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct PollGroupId(pub u16);

impl PollGroupId {
    pub const TCP: Self = Self(0);
    pub const COUNT: u16 = POLLERS_MAX as u16 - 1;

    fn table<C: Connection>(self, protocol: u16, shared: C::Shared) -> Table<C> {
        Table::new(protocol, Owner(protocol * POLLERS_MAX as u16 + self.0), shared, CONNECTIONS_MAX)
    }
}

/// For one connection. All but the first must suit its protocol.
pub enum GroupCommand {
    Any(ConnectionCommand),
    Queue(QueueCommand),
    Job(Box<Job>),
    Run(Box<Run>),
}

pub enum ProtocolEvent {
    Queue(QueueEvent),
    Job(Box<Job>),
    Stream(StreamEvent),
}

pub enum NewConnection<F: Fabric> {
    Block(Box<BlockConnection<RdmaDevice<F>>>),
    Objects(Box<Channel<F>>),
    Messages(Box<MessageConnection<F>>),
}

type Blocks<D> = Table<BlockConnection<D>>;
type Rdma<F> =
    PollGroup<RdmaDevice<F>, (Blocks<RdmaDevice<F>>, (Table<Channel<F>>, Table<MessageConnection<F>>))>;

#[expect(clippy::large_enum_variant, reason = "the engine boxes it")]
pub enum CorePoller {
    Volumes(VolumePoller),
    Tcp(PollGroup<Tcp, Blocks<Tcp>>),
    Soft(Rdma<Soft>),
    Verbs(Rdma<Verbs>),
}

/// An RDMA provider, with its variant of [`CorePoller`].
pub trait Provider: Fabric {
    fn wrap(group: Rdma<Self>) -> CorePoller;
    fn select(group: &mut CorePoller) -> Option<&mut Rdma<Self>>;
}

impl Provider for Soft {
    fn wrap(group: Rdma<Self>) -> CorePoller {
        CorePoller::Soft(group)
    }

    fn select(group: &mut CorePoller) -> Option<&mut Rdma<Self>> {
        if let CorePoller::Soft(group) = group { Some(group) } else { None }
    }
}

impl Provider for Verbs {
    fn wrap(group: Rdma<Self>) -> CorePoller {
        CorePoller::Verbs(group)
    }

    fn select(group: &mut CorePoller) -> Option<&mut Rdma<Self>> {
        if let CorePoller::Verbs(group) = group { Some(group) } else { None }
    }
}

/// What a task has of its core, beside the poll group.
pub type Visit<'a> = (&'a mut Resources, Timers<'a>, Time);

/// A new connection, which knows its table in a poll group.
pub trait Attach: Send + 'static {
    fn attach(self, index: ConnectionIndex, group: &mut CorePoller, visit: Visit<'_>);
}

impl Attach for Box<BlockConnection<Tcp>> {
    fn attach(self, index: ConnectionIndex, group: &mut CorePoller, (resources, timers, now): Visit<'_>) {
        let CorePoller::Tcp(group) = group else { unreachable!("its id is fixed") };
        let (table, mut pass) = group.begin(resources, timers, now);
        table.attach(index, self, &mut pass);
    }
}

impl<F: Provider> Attach for NewConnection<F> {
    fn attach(self, index: ConnectionIndex, group: &mut CorePoller, (resources, timers, now): Visit<'_>) {
        let group = F::select(group).expect("an endpoint outlives the connections of its poll groups");
        let ((blocks, (objects, messages)), pass) = &mut group.begin(resources, timers, now);
        match self {
            Self::Block(connection) => blocks.attach(index, connection, pass),
            Self::Objects(connection) => objects.attach(index, connection, pass),
            Self::Messages(connection) => messages.attach(index, connection, pass),
        }
    }
}

fn statistics(name: &str, stats: &StatsRegion) -> Statistics {
    Statistics::new(stats.counters(Scope::Transport(name.into())))
}

impl CorePoller {
    pub(super) fn tcp(device: Tcp, stats: &StatsRegion) -> Box<Self> {
        let tables = PollGroupId::TCP.table(0, statistics("nvme-tcp", stats));
        Box::new(Self::Tcp(PollGroup { device, tables }))
    }

    pub fn rdma<F: Provider>(id: PollGroupId, device: RdmaDevice<F>, stats: &StatsRegion) -> Box<Self> {
        let tables = (id.table(0, statistics("rdma", stats)), (id.table(1, ()), id.table(2, ())));
        Box::new(F::wrap(PollGroup { device, tables }))
    }

    pub(super) fn handle_command(&mut self, index: ConnectionIndex, command: GroupCommand, visit: Visit<'_>) {
        match self {
            Self::Volumes(_) => unreachable!("it has no connections"),
            Self::Soft(group) => handle_rdma_command(group, index, command, visit),
            Self::Verbs(group) => handle_rdma_command(group, index, command, visit),
            Self::Tcp(group) => {
                let (table, pass) = &mut group.begin(visit.0, visit.1, visit.2);
                match command {
                    GroupCommand::Any(command) => table.control(index, command, pass),
                    GroupCommand::Queue(command) => table.handle_command(index, command, pass),
                    GroupCommand::Job(_) | GroupCommand::Run(_) => unreachable!("TCP carries only blocks"),
                }
            }
        }
    }

    pub(super) fn set_volume_key(&mut self, volume: VolumeId, key: Option<u32>) {
        match self {
            Self::Soft(group) => group.device.set_volume_key(volume, key),
            Self::Verbs(group) => group.device.set_volume_key(volume, key),
            Self::Volumes(_) | Self::Tcp(_) => {}
        }
    }

    /// It follows each pass and each task, so that no later event overtakes these.
    #[inline]
    pub(super) fn pass_on_events(&mut self, shared: &mut Shared) {
        match self {
            Self::Volumes(_) => {}
            Self::Tcp(group) => pass_on(&mut group.tables, ProtocolEvent::Queue, shared),
            Self::Soft(group) => pass_on_rdma(group, shared),
            Self::Verbs(group) => pass_on_rdma(group, shared),
        }
    }
}

fn handle_rdma_command<F: Fabric>(
    group: &mut Rdma<F>,
    index: ConnectionIndex,
    command: GroupCommand,
    (resources, timers, now): Visit<'_>,
) {
    let (tables, pass) = &mut group.begin(resources, timers, now);
    let (blocks, (objects, messages)) = tables;
    match command {
        GroupCommand::Any(command) => tables.control(index, command, pass),
        GroupCommand::Queue(command) => blocks.handle_command(index, command, pass),
        GroupCommand::Job(job) => objects.handle_command(index, job, pass),
        GroupCommand::Run(run) => messages.handle_command(index, run, pass),
    }
}

#[inline]
fn pass_on_rdma<F: Fabric>(group: &mut Rdma<F>, shared: &mut Shared) {
    let (blocks, (objects, messages)) = &mut group.tables;
    pass_on(blocks, ProtocolEvent::Queue, shared);
    pass_on(objects, ProtocolEvent::Job, shared);
    pass_on(messages, ProtocolEvent::Stream, shared);
}

#[inline]
fn pass_on<C: Connection>(table: &mut Table<C>, wrap: fn(C::Event) -> ProtocolEvent, shared: &mut Shared) {
    while let Some((index, event)) = table.next_event() {
        shared.events.send(CoreEvent::Connection(index, ConnectionEvent::map(event, wrap)));
    }
}

macro_rules! poller {
    ($group:expr, $poller:ident => $call:expr) => {
        match $group {
            CorePoller::Volumes($poller) => $call,
            CorePoller::Tcp($poller) => $call,
            CorePoller::Soft($poller) => $call,
            CorePoller::Verbs($poller) => $call,
        }
    };
}

impl Poller<Shared> for CorePoller {
    fn progress(&mut self, shared: &mut Shared, timers: &mut Timers<'_>, now: Time) -> usize {
        let operations = poller!(self, it => it.progress(&mut shared.resources, timers, now));
        self.pass_on_events(shared);
        operations
    }

    fn handle_timeout(&mut self, timer: Timer, shared: &mut Shared, timers: &mut Timers<'_>, now: Time) {
        poller!(self, it => it.handle_timeout(timer, &mut shared.resources, timers, now));
    }

    fn arm(&mut self, shared: &mut Shared, now: Time) -> Wakeup {
        poller!(self, it => it.arm(&mut shared.resources, now))
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        poller!(self, it => Poller::<Resources>::descriptor(it))
    }

    #[inline]
    fn has_work(&self, shared: &Shared) -> bool {
        poller!(self, it => it.has_work(&shared.resources))
    }
}
