//! One core's pollers. One that is armed is woken only as the engine would wake it.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use rocewell_block::tcp::Tcp;
use rocewell_block::{BlockConnection, QueueCommand, Statistics};
use rocewell_core::limits::RECEIVE_POOL_BYTES;
use rocewell_core::rdma::RdmaDevice;
use rocewell_core::{
    Connection, ConnectionCommand, ConnectionIndex, Held, Pass, PollGroup, PoolGauge, Resources, Table,
    Tables,
};
use rocewell_engine::{Counters, Deadlines, Mapping, Poller, PollerId, StatsRegion, Time, Wakeup};
use rocewell_fabric::soft::{self, Soft};
use rocewell_fabric::{Local, PostError, Worker};
use rocewell_volume::script::Script;
use rocewell_volume::{Gate, Owner, Volume, VolumeId, VolumePoller, Volumes};

use crate::disk::Disk;
use crate::system::{chance, is_readable, within};
use crate::tally::{Happening, note};
use crate::target::{KEYS, NO_CONNECTION, Notice};

type Group<D> = PollGroup<D, Table<BlockConnection<D>>>;

pub enum Task {
    AttachRdma(Box<BlockConnection<RdmaDevice<Soft>>>),
    AttachTcp(Box<BlockConnection<Tcp>>),
    Command {
        command: Command,
        is_rdma: bool,
    },
    Release(Vec<Held>),
    /// Says when it gets here and, if it `drains`, when the volume has completed what it had then.
    Enforce {
        volume: VolumeId,
        drains: bool,
    },
}

pub enum Command {
    Any(ConnectionCommand),
    Queue(QueueCommand),
}

type Begun<'a, C> = (&'a mut Table<C>, Pass<'a, <C as Connection>::Device>);

fn attach<C: Connection>((table, mut pass): Begun<'_, C>, index: ConnectionIndex, connection: Box<C>) {
    table.attach(index, connection, &mut pass);
}

fn carry_out<C: Connection<Command = QueueCommand>>(
    (table, mut pass): Begun<'_, C>,
    index: ConnectionIndex,
    command: Command,
) {
    let pass = &mut pass;
    match command {
        Command::Any(command) => table.control(index, command, pass),
        Command::Queue(command) => table.handle_command(index, command, pass),
    }
}

pub struct Core {
    pub paused_until: Time,
    rdma: Group<RdmaDevice<Soft>>,
    tcp: Group<Tcp>,
    volumes: VolumePoller,
    deadlines: Deadlines,
    /// Of those three.
    dues: [Time; 3],
    resources: Resources,
    script: Script,
    tasks: VecDeque<(Time, ConnectionIndex, Task)>,
    draining: Vec<(VolumeId, bool)>,
    stats_region: StatsRegion,
    gauges: usize,
    arena: Mapping,
}

pub fn due(rest: Wakeup) -> Time {
    if let Wakeup::At(until) = rest { until } else { Time(0) }
}

impl Core {
    pub fn new(index: usize, fabric: &Soft, worker: soft::Worker, served: &[Arc<Volume>]) -> Self {
        let memory = |bytes| Mapping::anonymous(bytes).unwrap();
        let (arena, stats_region) = (memory(Resources::ARENA_BYTES), StatsRegion::new().unwrap());
        let (mut volumes, script) = Volumes::scripted(index).unwrap();
        for (id, volume) in (0..).zip(served) {
            volumes.add(VolumeId(id), volume.clone(), Counters::unlisted()).unwrap();
        }
        let device = RdmaDevice::new(fabric, worker, arena.span(), memory(RECEIVE_POOL_BYTES), served.len());
        let statistics = || Statistics::new(Counters::unlisted());
        let counters = stats_region.unnamed_counters();
        let gauges = counters.slot().unwrap();
        let resources = Resources::new(volumes, &mut arena.span(), served.len(), counters);
        Self {
            paused_until: Time(0),
            rdma: PollGroup { device: device.unwrap(), tables: Table::new(0, Owner(1), statistics(), KEYS) },
            tcp: PollGroup {
                device: Tcp::new(memory(Tcp::MEMORY_BYTES)).unwrap(),
                tables: Table::new(0, Owner(0), statistics(), KEYS),
            },
            volumes: VolumePoller::new(&resources.volumes).unwrap(),
            deadlines: Deadlines::new(0),
            dues: Default::default(),
            resources,
            script,
            tasks: VecDeque::new(),
            draining: Vec::new(),
            stats_region,
            gauges,
            arena,
        }
    }

    pub fn send(&mut self, index: ConnectionIndex, task: Task) {
        self.tasks.push_back((within(Duration::from_millis(1)), index, task));
    }

    pub fn has_no_tasks(&self) -> bool {
        self.tasks.is_empty()
    }

    /// One pass. Returns when it next has something to do by itself.
    pub fn run(
        &mut self,
        disk: &mut Disk,
        mut notify: impl FnMut(ConnectionIndex, Notice),
        now: Time,
    ) -> Time {
        if now < self.paused_until {
            return self.paused_until;
        }
        let mut has_acted = false;
        let pollers: [&mut dyn Poller<Resources>; 3] = [&mut self.rdma, &mut self.tcp, &mut self.volumes];
        while let Some((id, timer)) = self.deadlines.pop_due(now) {
            pollers[id.0 as usize].handle_timeout(
                timer,
                &mut self.resources,
                &mut self.deadlines.of(id),
                now,
            );
            self.dues[id.0 as usize] = now;
        }
        for ((id, poller), next) in (0..).zip(pollers).zip(&mut self.dues) {
            let is_woken = now >= *next
                || poller.has_work(&self.resources)
                || poller.descriptor().is_some_and(is_readable);
            if is_woken {
                let timers = &mut self.deadlines.of(PollerId(id));
                let stays_polled = poller.progress(&mut self.resources, timers, now) > 0 || chance(0.2);
                *next = if stays_polled { now } else { due(poller.arm(&mut self.resources, now)) };
                has_acted = true;
            }
        }
        let events =
            std::iter::from_fn(|| self.rdma.tables.next_event().or_else(|| self.tcp.tables.next_event()));
        events.for_each(|(index, event)| notify(index, Notice::Event(event)));
        while let Some((_, index, task)) = self.tasks.pop_front_if(|(time, ..)| *time <= now) {
            let is_attach = matches!(task, Task::AttachRdma(_) | Task::AttachTcp(_));
            self.perform(index, task, now);
            if is_attach {
                notify(index, Notice::Attached);
            }
            has_acted = true;
        }
        let is_done = |&mut (volume, drains): &mut _| !(drains && self.resources.volumes.has_marked(volume));
        for (volume, _) in self.draining.extract_if(.., is_done) {
            notify(NO_CONNECTION, Notice::Enforced(volume));
        }
        std::iter::from_fn(|| self.script.next_call()).for_each(|call| disk.start(call));
        let task = self.tasks.front().map_or(Time::NEVER, |(time, ..)| *time);
        if has_acted {
            now
        } else {
            self.dues.into_iter().fold(task.min(self.deadlines.earliest()), Time::min)
        }
    }

    fn perform(&mut self, index: ConnectionIndex, task: Task, now: Time) {
        let Self { rdma, tcp, resources, dues, deadlines, .. } = self;
        let id = match task {
            Task::Release(held) => return held.into_iter().for_each(|held| resources.release(held)),
            Task::Enforce { volume, drains } => {
                if drains {
                    resources.volumes.mark_pending(volume);
                }
                if drains && resources.volumes.has_marked(volume) {
                    note(Happening::Drained, volume);
                }
                return self.draining.push((volume, drains));
            }
            Task::AttachRdma(_) | Task::Command { is_rdma: true, .. } => 0,
            _ => 1,
        };
        dues[id as usize] = now;
        let timers = deadlines.of(PollerId(id));
        match task {
            Task::AttachRdma(it) => attach(rdma.begin(resources, timers, now), index, it),
            Task::AttachTcp(it) => attach(tcp.begin(resources, timers, now), index, it),
            Task::Command { command, is_rdma: true } => {
                carry_out(rdma.begin(resources, timers, now), index, command)
            }
            Task::Command { command, .. } => carry_out(tcp.begin(resources, timers, now), index, command),
            Task::Release(_) | Task::Enforce { .. } => {}
        }
    }

    /// A volume with calls out would be kept open for ever.
    pub fn fail_calls(&mut self) {
        while self.volumes.progress(&mut self.resources, &mut self.deadlines.of(PollerId(2)), Time::now()) > 0
        {
            std::iter::from_fn(|| self.script.next_call()).for_each(|call| call.answer(Err(libc::EIO)));
        }
    }

    pub fn check_pools(&mut self) {
        self.resources.publish_pools();
        for pool in [PoolGauge::Buffers, PoolGauge::Loans] {
            assert_eq!(self.stats_region.get(self.gauges, pool), Some(0), "{pool:?} did not all come back");
        }
        for id in [0, 1].map(VolumeId) {
            self.resources.volumes.set_gate(id, Gate::Retired);
            assert!(self.resources.volumes.next_retired().is_some(), "{id:?} still has tasks");
        }
        let one_more =
            self.rdma.device.worker.post_shared_receive(0, Local { span: self.arena.span(), key: 0 });
        assert_eq!(one_more, Err(PostError::Full), "a shared receive did not come back");
    }
}
