//! A host that keeps NVMe's rules: it connects, sends commands, resets its controller, and connects again.

mod rdma;
mod tcp;
mod work;

use std::collections::BTreeMap;
use std::net::Ipv4Addr;
use std::time::Duration;

use rocewell_engine::{Mapping, Span, Time};
use rocewell_wire::nvme::fabrics::{CONTROLLER_DYNAMIC, Connect, ConnectData, Property};
use rocewell_wire::nvme::opcode::Direction;
use rocewell_wire::nvme::property::{self, Configuration, csts};
use rocewell_wire::nvme::{Command, Completion, Sgl, opcode};
use support::reservations::HostId;

use self::work::Io;
pub use self::work::Work;
use crate::disk::Disk;
use crate::history::{BLOCK, BLOCKS, History, Owner};
use crate::system::within;
use crate::tally::{Happening, note};
use crate::target::{IN_CAPSULE_BYTES, NQN, Target};

/// The admin queue is the first.
const QUEUES: u16 = 3;
const ENTRIES: u16 = 32;
/// A command, and straight after it its data.
const SLOT_BYTES: usize = Command::SIZE + BLOCKS * BLOCK;
const KEEP_ALIVE: Duration = Duration::from_secs(5);
/// Longer than any one fault, and than the target's own time-outs.
const IO_TIMEOUT: Duration = Duration::from_secs(300);

pub struct Scene<'a> {
    pub history: &'a mut History,
    pub target: &'a mut Option<Target>,
    pub disk: &'a Disk,
    pub now: Time,
}

enum News {
    Opened,
    Answer(Completion),
    Ended,
}

trait Transport {
    fn open(&mut self, queue: u16, target: Option<&mut Target>);
    fn close(&mut self, queue: u16);
    /// How a command names data that does not travel with it.
    fn describe(&self, data: Span) -> Sgl;
    /// `capsule` is the command, and its data if that travels with it.
    fn send(&mut self, queue: u16, capsule: Span, data: Span);
    fn cut_off(&mut self, until: Time);
    /// Returns when it next has something to do by itself.
    fn run(&mut self, news: &mut Vec<(u16, News)>, now: Time) -> Time;
}

#[derive(Debug)]
enum Purpose {
    Connect,
    Configure,
    Status,
    KeepAlive,
    Io(Io),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Phase {
    Away { until: Time },
    Connecting { until: Time },
    Enabling,
    Serving,
    Resetting,
}

pub struct Host {
    pub work: Work,
    pub reset_at: Time,
    transport: Box<dyn Transport>,
    phase: Phase,
    id: HostId,
    owner: Owner,
    controller: u16,
    depth: usize,
    /// Connect's: whether to do without flow control.
    attributes: u8,
    io_queues: Vec<u16>,
    /// By queue and command id, with the time by which it must be answered.
    pending: BTreeMap<(u16, u16), (Purpose, Time)>,
    next_keep_alive: Time,
    next_status: Time,
    memory: Mapping,
}

impl Host {
    pub fn new(target: Ipv4Addr, id: HostId, work: Work) -> Self {
        // In a cluster, deep queues would use the commands up before a reservation had changed.
        let depths = 1..if matches!(work, Work::Shared) { 4 } else { usize::from(ENTRIES) };
        let memory = Mapping::anonymous(usize::from(QUEUES * ENTRIES) * SLOT_BYTES).unwrap();
        Self {
            work,
            reset_at: Time::NEVER,
            transport: match fastrand::u8(0..3) {
                0 => Box::new(tcp::Tcp::new()),
                _ => Box::new(rdma::Rdma::new(target, memory.span())),
            },
            phase: Phase::Away { until: Time(0) },
            id,
            owner: 0,
            controller: 0,
            depth: fastrand::usize(depths),
            attributes: fastrand::u8(0..2) << 2,
            io_queues: Vec::new(),
            pending: BTreeMap::new(),
            next_keep_alive: Time::NEVER,
            next_status: Time::NEVER,
            memory,
        }
    }

    pub fn is_idle(&self) -> bool {
        self.work.is_done() && self.pending.keys().all(|(queue, _)| *queue == 0)
    }

    pub fn cut_off(&mut self, until: Time) {
        self.transport.cut_off(until);
    }

    pub fn leave(&mut self, history: &mut History, until: Time) {
        note(Happening::Reconnect, (self.owner, self.phase));
        self.close_from(0, history);
        (self.phase, self.next_keep_alive, self.next_status) =
            (Phase::Away { until }, Time::NEVER, Time::NEVER);
    }

    /// Returns when it next has something to do by itself.
    pub fn run(&mut self, scene: &mut Scene<'_>) -> Time {
        let mut news = Vec::new();
        let next = self.transport.run(&mut news, scene.now);
        let has_news = !news.is_empty();
        for (queue, news) in news {
            match news {
                _ if matches!(self.phase, Phase::Away { .. }) => {}
                News::Opened => self.connect(queue),
                News::Answer(completion) => self.take_answer(queue, completion, scene),
                News::Ended => self.reconnect(scene),
            }
        }
        if self.keep_time(scene) | self.submit_work(scene.history) | has_news {
            scene.now
        } else {
            next.min(self.due())
        }
    }

    fn due(&self) -> Time {
        let phase = match self.phase {
            Phase::Away { until } | Phase::Connecting { until } => until,
            Phase::Serving => self.reset_at,
            Phase::Enabling | Phase::Resetting => Time::NEVER,
        };
        let deadlines = self.pending.values().map(|(_, deadline)| *deadline);
        deadlines.chain([self.next_keep_alive, self.next_status]).fold(phase, Time::min)
    }

    /// Returns whether anything was due.
    fn keep_time(&mut self, scene: &mut Scene<'_>) -> bool {
        let now = scene.now;
        if now < self.due() {
            return false;
        }
        if let Some((&(queue, _), (purpose, _))) =
            self.pending.iter().find(|(_, (_, deadline))| *deadline <= now)
        {
            let is_served =
                scene.target.as_ref().is_some_and(|it| it.serves(|held| held == (self.owner, queue)));
            assert!(!(is_served && matches!(purpose, Purpose::Io(_))), "this never completed: {purpose:?}");
            self.reconnect(scene);
        } else if now >= self.next_keep_alive {
            self.next_keep_alive = now + KEEP_ALIVE / 3;
            self.submit_admin(Command::new(opcode::admin::KEEP_ALIVE, 0), Purpose::KeepAlive);
        } else if now >= self.next_status {
            self.next_status = Time::NEVER;
            self.submit_admin(Property::get(property::CSTS, Property::FOUR_BYTES), Purpose::Status);
        } else if let Phase::Away { .. } = self.phase {
            (self.owner, self.controller) = (scene.history.tick(), CONTROLLER_DYNAMIC);
            self.open(0..1, scene);
        } else if self.phase == Phase::Serving {
            self.close_from(1, scene.history);
            self.reset_at = Time::NEVER;
            self.configure(Phase::Resetting, Configuration::default());
        } else {
            self.reconnect(scene);
        }
        true
    }

    fn reconnect(&mut self, scene: &mut Scene<'_>) {
        self.leave(scene.history, within(Duration::from_secs(1)) + Duration::from_millis(100));
    }

    fn open(&mut self, queues: std::ops::Range<u16>, scene: &mut Scene<'_>) {
        self.phase = Phase::Connecting { until: scene.now + KEEP_ALIVE };
        queues.for_each(|queue| self.transport.open(queue, scene.target.as_mut()));
    }

    fn close_from(&mut self, first: u16, history: &mut History) {
        (first..QUEUES).for_each(|queue| self.transport.close(queue));
        self.io_queues.clear();
        for (purpose, _) in self.pending.split_off(&(first, 0)).into_values() {
            if let Purpose::Io(io) = purpose {
                io.abandon(self.owner, &mut self.work, history);
            }
        }
    }

    fn connect(&mut self, queue_id: u16) {
        let (attributes, keep_alive_ms) =
            (self.attributes, if queue_id == 0 { KEEP_ALIVE.as_millis() as u32 } else { 0 });
        let command =
            Connect { format: 0, queue_id, sq_size: ENTRIES - 1, attributes, keep_alive_ms }.command();
        let names = ConnectData::new(
            self.id,
            self.controller,
            NQN,
            &format!("nqn.2026-12.com.example:{}", self.owner),
        );
        let data = self.slot(queue_id, self.free_id(queue_id)).slice(Command::SIZE, size_of_val(&names));
        data.write(0, &names);
        self.submit(queue_id, command, data, Purpose::Connect);
    }

    fn configure(&mut self, phase: Phase, configuration: Configuration) {
        self.phase = phase;
        self.submit_admin(Property::set(property::CC, configuration.0), Purpose::Configure);
    }

    fn take_answer(&mut self, queue: u16, completion: Completion, scene: &mut Scene<'_>) {
        let (id, status, result) = (completion.cid.get(), completion.status(), completion.result.get());
        let (purpose, _) = self.pending.remove(&(queue, id)).expect("a command completes only once");
        match (purpose, self.phase) {
            (Purpose::Io(io), _) => io.complete(status, self.slot(queue, id).after(Command::SIZE), scene),
            // Its controller has gone, and the news of that is on its way.
            (Purpose::Connect, _) if queue != 0 && !status.is_success() => self.reconnect(scene),
            (purpose, _) if !status.is_success() => panic!("{purpose:?} failed: {status}"),
            (Purpose::Connect, _) if queue == 0 => {
                (self.controller, self.next_keep_alive) = (result as u16, scene.now + KEEP_ALIVE / 3);
                self.configure(Phase::Enabling, Configuration::ENABLED);
            }
            (Purpose::Connect, _) => {
                self.io_queues.push(queue);
                if self.io_queues.len() + 1 == usize::from(QUEUES) {
                    self.phase = Phase::Serving;
                }
            }
            (Purpose::Configure, _) => self.next_status = scene.now,
            (Purpose::Status, Phase::Enabling) if result as u32 & csts::READY != 0 => {
                self.open(1..QUEUES, scene)
            }
            (Purpose::Status, Phase::Resetting) if result as u32 & csts::READY == 0 => {
                note(Happening::Reset, self.owner);
                let is_old = |(owner, queue)| owner == self.owner && queue != 0;
                let lingers = scene.target.as_ref().is_some_and(|target| target.serves(is_old));
                assert!(!lingers, "after a reset, an old queue can still reach a volume");
                scene.history.fence(|owner| owner == self.owner);
                self.configure(Phase::Enabling, Configuration::ENABLED);
            }
            (Purpose::Status, _) => self.next_status = within(Duration::from_secs(4)),
            (Purpose::KeepAlive, _) => {}
        }
    }

    /// Returns whether it submitted any.
    fn submit_work(&mut self, history: &mut History) -> bool {
        if self.phase != Phase::Serving || self.work.is_done() {
            return false;
        }
        let has_room = |queue: &&u16| self.pending.range((**queue, 0)..(**queue + 1, 0)).count() < self.depth;
        let Some(&queue) = self.io_queues.iter().find(has_room) else { return false };
        let room = self.slot(queue, self.free_id(queue)).after(Command::SIZE);
        let (command, data, io) = self.work.next(self.id, room, history);
        self.submit(queue, command, data, Purpose::Io(io));
        true
    }

    fn submit_admin(&mut self, command: Command, purpose: Purpose) {
        self.submit(0, command, Span::EMPTY, purpose);
    }

    /// `data` is in the slot of the queue's first free id.
    fn submit(&mut self, queue: u16, mut command: Command, data: Span, purpose: Purpose) {
        let id = self.free_id(queue);
        let fits = Direction::of(command.opcode) == Direction::ToController && data.len() <= IN_CAPSULE_BYTES;
        let inline = if fits && fastrand::bool() { data.len() } else { 0 };
        command.cid = id.into();
        command.set_sgl(match inline {
            0 => self.transport.describe(data),
            length => Sgl::InCapsule { offset: 0, length: length as u32 },
        });
        let capsule = self.slot(queue, id).first(Command::SIZE + inline);
        capsule.write(0, &command);
        self.transport.send(queue, capsule, data);
        let timeout = if matches!(purpose, Purpose::Io(_)) { IO_TIMEOUT } else { KEEP_ALIVE };
        self.pending.insert((queue, id), (purpose, Time::now() + timeout));
    }

    fn free_id(&self, queue: u16) -> u16 {
        (0..ENTRIES).find(|id| !self.pending.contains_key(&(queue, *id))).unwrap()
    }

    fn slot(&self, queue: u16, id: u16) -> Span {
        self.memory.span().slice(usize::from(queue * ENTRIES + id) * SLOT_BYTES, SLOT_BYTES)
    }
}
