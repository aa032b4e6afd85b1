//! One life of the dataplane: two cores, and a plain stand-in for the main thread.

use std::collections::{BTreeMap, VecDeque};
use std::net::{Ipv4Addr, SocketAddr};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::Duration;

use rocewell_block::admin::{
    AdminPlane, Catalog, Listener, ListenerKind, NamespaceEntry, Origin, Output, Request, Subsystem, Usage,
};
use rocewell_block::rdma::ConnectRequest;
use rocewell_block::{BlockConnection, QueueEvent};
use rocewell_core::limits::SHARED_RECEIVES;
use rocewell_core::{CloseReason, ConnectionCommand, ConnectionEvent, ConnectionIndex, TeardownResources};
use rocewell_engine::{Span, Time};
use rocewell_fabric::soft::{self, Soft};
use rocewell_fabric::{ConnectionId, Event, Manager, Offer, Opened, Options, QueuePairError};
use rocewell_volume::{Volume, VolumeId};
use zerocopy::IntoBytes;

use crate::core::{Command, Core, Task, due};
use crate::disk::Disk;
use crate::history::{BLOCK, BLOCKS, Owner};
use crate::link;
use crate::store::{Store, Uuid};
use crate::system::{is_readable, within};
use crate::tally::{Happening, note};

pub const NQN: &str = "nqn.2026-12.com.example:simulated";
pub const PORT: u16 = 4420;
pub const IN_CAPSULE_BYTES: usize = 4096;
pub const KEYS: usize = 128;
/// For tasks and notices that concern a volume.
pub const NO_CONNECTION: ConnectionIndex = ConnectionIndex(u32::MAX);
const CORES: usize = 2;

pub enum Notice {
    Event(ConnectionEvent<QueueEvent>),
    Attached,
    Enforced(VolumeId),
}

struct Entry {
    core: usize,
    rdma: Option<(ConnectionId, ConnectRequest)>,
    /// Its controller and queue id, once it has connected.
    queue: Option<(Owner, u16)>,
}

pub struct Target {
    pub cores: Vec<Core>,
    address: Ipv4Addr,
    fabric: Soft,
    manager: soft::Manager,
    manager_due: Time,
    admin: AdminPlane,
    entries: BTreeMap<ConnectionIndex, Entry>,
    notices: VecDeque<(Time, ConnectionIndex, Notice)>,
    store: Store,
    /// For each volume, the cores that have yet to confirm its new reservation.
    enforcing: [usize; 2],
}

fn uuid_of(volume: VolumeId) -> Uuid {
    [volume.0 as u8 + 1; 16]
}

fn catalog(address: Ipv4Addr, states_cache: bool) -> Catalog {
    let entry = |index: u16| NamespaceEntry {
        volume: Some(VolumeId(index)),
        block_shift: BLOCK.ilog2() as u8,
        read_only: false,
        blocks: BLOCKS as u64,
        volume_name: index.to_string(),
        uuid: uuid_of(VolumeId(index)),
        nguid: [index as u8 + 1; 16],
        deallocated_reads_zeroes: true,
        layout: Default::default(),
        has_cache: states_cache && index == 1,
    };
    let listener = |(name, kind): (&str, _)| Listener {
        name: name.into(),
        kind,
        address: SocketAddr::new(address.into(), PORT),
        in_capsule: IN_CAPSULE_BYTES as u32,
        tls: Default::default(),
        is_up: true,
    };
    let subsystem = Subsystem {
        nqn: NQN.into(),
        serial: "1".into(),
        model: None,
        namespaces: [(1, entry(0)), (2, entry(1))].into(),
        inaccessible: [].into(),
        not_ready: [].into(),
        successors: [].into(),
        access: rocewell_auth::AccessList { listeners: vec!["rdma".into(), "tcp".into()], hosts: None },
        is_settling: false,
    };
    let listeners = [("rdma", ListenerKind::Rdma), ("tcp", ListenerKind::Tcp)].map(listener).into();
    Catalog { subsystems: vec![subsystem.into()], listeners, ..Catalog::default() }
}

impl Target {
    pub fn start(
        address: Ipv4Addr,
        surviving: Span,
        volumes: [Volume; 2],
        states_cache: bool,
        store: Store,
    ) -> Self {
        let Opened { fabric, mut manager, workers } = link::open(&Options {
            workers: CORES,
            shared_receives: SHARED_RECEIVES,
            queue_pairs_max: KEYS as u32,
            surviving: Some(surviving),
            ..Options::new(address.into())
        });
        manager.listen(PORT).unwrap();
        let volumes = volumes.map(Arc::new);
        let cores = workers
            .into_iter()
            .enumerate()
            .map(|(index, worker)| Core::new(index, &fabric, worker, &volumes));
        let (cores, mut admin) = (cores.collect(), AdminPlane::new(fastrand::u32(..)));
        store.saved.iter().for_each(|(uuid, saved)| admin.handle_stored(*uuid, saved.clone()));
        admin.handle_catalog(catalog(address, states_cache), Time::now());
        let (entries, notices, enforcing) = Default::default();
        Self {
            cores,
            address,
            fabric,
            manager,
            manager_due: Time(0),
            admin,
            entries,
            notices,
            store,
            enforcing,
        }
    }

    /// No peer hears of it.
    pub fn kill(mut self, surviving: Span) -> Store {
        let (address, kept, mut store) = (self.address, surviving.to_vec(), std::mem::take(&mut self.store));
        store.abandon_saves();
        link::with(|link| link.cut(address, Time::NEVER));
        self.cores.iter_mut().for_each(Core::fail_calls);
        drop(self);
        link::with(|link| link.unplug(address));
        surviving.write(0, &kept[..]);
        store
    }

    pub fn changes_a_reservation(&self) -> bool {
        self.store.due() != Time::NEVER || self.enforcing != [0, 0]
    }

    pub fn serves(&self, chosen: impl Fn((Owner, u16)) -> bool) -> bool {
        self.entries.values().filter_map(|entry| entry.queue).any(chosen)
    }

    pub fn is_deserted(&self) -> bool {
        self.entries.is_empty() && self.cores.iter().all(Core::has_no_tasks)
    }

    pub fn drop_any_connection(&mut self) {
        if let Some(index) = fastrand::choice(self.entries.keys().copied()) {
            self.close(index, CloseReason::Dropped);
        }
    }

    pub fn dial_tcp(&mut self) -> Option<UnixStream> {
        let (index, core) = self.place()?;
        let (near, far) = UnixStream::pair().unwrap();
        rustix::net::sockopt::set_socket_send_buffer_size(&near, 4096 << fastrand::u8(0..6)).unwrap();
        [&near, &far].iter().for_each(|end| end.set_nonblocking(true).unwrap());
        let connection = BlockConnection::for_socket(index, near.into(), IN_CAPSULE_BYTES as u32).unwrap();
        self.enter(index, Entry { core, rdma: None, queue: None }, Task::AttachTcp(connection));
        Some(far)
    }

    /// Returns when it next has something to do by itself.
    pub fn run(&mut self, disk: &mut Disk, now: Time) -> Time {
        let mut next = Time::NEVER;
        for core in &mut self.cores {
            let notify =
                |index, notice| self.notices.push_back((within(Duration::from_millis(2)), index, notice));
            next = next.min(core.run(disk, notify, now));
        }
        let mut has_acted = now >= self.manager_due || is_readable(self.manager.descriptor());
        while has_acted && let Some(event) = self.manager.poll(now) {
            self.handle_event(event);
        }
        while let Some((_, index, notice)) = self.notices.pop_front_if(|(time, ..)| *time <= now) {
            self.handle_notice(index, notice, now);
            self.pass_on_outputs();
            has_acted = true;
        }
        while let Some((uuid, result)) = self.store.next_finished(now) {
            self.admin.handle_saved(uuid, result);
            self.pass_on_outputs();
            has_acted = true;
        }
        if now >= self.admin.deadline() {
            self.admin.handle_timeout(now);
            self.pass_on_outputs();
        }
        self.manager_due = due(self.manager.arm(now));
        let notice = self.notices.front().map_or(Time::NEVER, |(time, ..)| *time).min(self.store.due());
        if has_acted { now } else { next.min(self.manager_due).min(self.admin.deadline()).min(notice) }
    }

    /// The lowest key, so that keys are soon used again.
    fn place(&self) -> Option<(ConnectionIndex, usize)> {
        let index = (0..KEYS as u32).map(ConnectionIndex).find(|index| !self.entries.contains_key(index))?;
        Some((index, fastrand::usize(..CORES)))
    }

    fn enter(&mut self, index: ConnectionIndex, entry: Entry, attach: Task) {
        let (request, local) = (entry.rdma.map(|(_, request)| request), self.address.into());
        let listener = if request.is_some() { "rdma" } else { "tcp" }.into();
        self.admin.handle_opened(index, Origin { listener, local, request, tls: None });
        self.cores[entry.core].send(index, attach);
        self.entries.insert(index, entry);
    }

    fn admit(&mut self, id: ConnectionId, offer: &Offer) {
        let Some((index, core)) = self.place() else { return self.manager.reject(id, &[]) };
        let request = ConnectRequest::parse(offer).unwrap();
        let mut connection =
            BlockConnection::for_request(&self.fabric, index, request, (core, &Default::default()), true)
                .unwrap();
        if self.manager.bind(id, connection.queue_pair()).is_ok() {
            self.enter(
                index,
                Entry { core, rdma: Some((id, request)), queue: None },
                Task::AttachRdma(connection),
            );
        }
    }

    fn handle_event(&mut self, event: Event) {
        match event {
            Event::Request { id, offer, .. } => self.admit(id, &offer),
            Event::Ended { id, .. } => {
                let found =
                    self.entries.iter().find(|(_, entry)| entry.rdma.is_some_and(|(own, _)| own == id));
                if let Some((&index, _)) = found {
                    self.close(index, CloseReason::HostLeft);
                }
            }
            _ => {}
        }
    }

    fn handle_notice(&mut self, index: ConnectionIndex, notice: Notice, now: Time) {
        match notice {
            Notice::Enforced(volume) => {
                self.enforcing[usize::from(volume.0)] -= 1;
                if self.enforcing[usize::from(volume.0)] == 0 {
                    self.admin.handle_enforced(uuid_of(volume), Ok(()));
                }
            }
            Notice::Attached => {
                if let Some((id, request)) = self.entries[&index].rdma
                    && self.manager.accept(id, request.accept().as_bytes()).is_err()
                {
                    self.close(index, CloseReason::Unreachable);
                }
            }
            Notice::Event(ConnectionEvent::Protocol(QueueEvent::Command { slot, command, data })) => {
                self.admin.handle_command(Request { index, slot, command, data }, &|_| Usage::default(), now);
            }
            Notice::Event(ConnectionEvent::Protocol(QueueEvent::Confirmed(fence))) => {
                self.admin.handle_confirmed(fence)
            }
            Notice::Event(ConnectionEvent::Protocol(QueueEvent::Failed(entry))) => {
                self.admin.handle_failure(index, entry)
            }
            Notice::Event(ConnectionEvent::Lingering { reason, resources: parts }) => {
                note(Happening::Lingered, (index, reason));
                self.tear_down(index, reason, parts);
            }
            Notice::Event(ConnectionEvent::Closed { reason, connection }) => {
                note(Happening::Closed, (index, reason, self.entries[&index].queue));
                self.admin.handle_closed(index);
                self.tear_down(index, reason, connection.into_resources());
                self.entries.remove(&index);
            }
        }
    }

    fn tear_down(&mut self, index: ConnectionIndex, reason: CloseReason, parts: TeardownResources) {
        use CloseReason::{Fabric, NotACapsule, Post, QueueOverrun, Violation};
        let blames_host = matches!(reason, Violation(_) | NotACapsule | QueueOverrun)
            || matches!(reason, Post(rocewell_fabric::PostError::Full))
            || matches!(reason, Fabric(failure) if failure != QueuePairError::RetriesExceeded);
        assert!(!blames_host, "a host that kept the rules was cut off: {reason}");
        let entry = &self.entries[&index];
        entry.rdma.into_iter().for_each(|(id, _)| self.manager.disconnect(id));
        self.cores[entry.core].send(index, Task::Release(parts.held));
    }

    fn close(&mut self, index: ConnectionIndex, reason: CloseReason) {
        self.send(index, Command::Any(ConnectionCommand::Close(reason)));
    }

    fn send(&mut self, index: ConnectionIndex, command: Command) {
        if let Some(entry) = self.entries.get(&index) {
            self.cores[entry.core].send(index, Task::Command { command, is_rdma: entry.rdma.is_some() });
        }
    }

    fn pass_on_outputs(&mut self) {
        while let Some(output) = self.admin.poll_output() {
            match output {
                Output::Command(index, command) => self.send(index, Command::Queue(command)),
                Output::Close(index, reason) => self.close(index, reason),
                Output::Flush { .. } => unreachable!("no host here shuts down, or turns the cache off"),
                Output::Identified { .. } => unreachable!("no NSID here passes to other data"),
                Output::SaveReservation { uuid, reservation } => self.store.start(uuid, reservation),
                Output::EnforceReservation { uuid, drains } => {
                    let volume = VolumeId(u16::from(uuid[0]) - 1);
                    self.enforcing[usize::from(volume.0)] += CORES;
                    for core in &mut self.cores {
                        core.send(NO_CONNECTION, Task::Enforce { volume, drains });
                    }
                }
                Output::ReservationCleared { .. } => unreachable!("there is no operator here"),
                Output::Refused { .. } => {}
                Output::Connected { index, queue_id, host, .. } => {
                    let owner = host.rsplit(':').next().unwrap().parse().unwrap();
                    self.entries.get_mut(&index).unwrap().queue = Some((owner, queue_id));
                }
            }
        }
    }
}
