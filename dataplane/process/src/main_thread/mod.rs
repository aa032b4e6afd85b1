//! The dataplane's main thread. It owns every live object, and never waits on a backend.

mod connections;
mod control;
mod direct;
mod events;
mod logging;
mod progress;
mod publish;
mod rate_limits;
mod rdma_channels;
mod refusals;
mod reservations;
mod sessions;
mod streams;
mod teardown;

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

use rocewell_block::admin::{AdminPlane, Catalog, Subsystem};
use rocewell_boundary::{
    CONNECTIONS_MAX, Channel, Command, Desired, Event, Hugepages, Settings, ToChild, View,
};
use rocewell_engine::ring::{self, Receiver};
use rocewell_engine::{Counters, Scope, StatsRegion, Time, Wakeup};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use self::events::JobEvent;
use self::rate_limits::RateLimits;
use self::sessions::Sessions;
use crate::DataplaneError;
use crate::background::Background;
use crate::context::Services;
use crate::cores::{CoreEvent, Cores};
use crate::endpoints::Endpoints;
use crate::memory::Budget;
use crate::registry::{Entry, RETIRED_MAX, Registry};
use crate::retransmissions::TcpCounter;
use crate::supervisor::Supervisor;
use crate::volumes::{ReservationStore, VolumeTable};

const EVENT_RING: usize = 4096;
/// Of each source in one turn of the loop, so that none starves the others.
const BATCH: usize = 256;
/// How often addresses are looked at, and failures tried again.
const TICK: Duration = Duration::from_secs(1);
const RETRY_FULL_RING: Duration = Duration::from_millis(1);
/// How long a stop waits for commands in flight.
const DRAIN_DEADLINE: Duration = Duration::from_secs(10);
/// And then for RBD images to close. librbd waits 5 s for a watcher that has died.
const CLOSE_DEADLINE: Duration = Duration::from_secs(7);

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    /// Until the supervisor says to stop.
    Serving,
    /// I/O queues go first: closing an admin queue would cut its I/O queues short.
    DrainingIo { until: Time },
    /// Then every other connection, by the same deadline.
    DrainingRest { until: Time },
}

pub struct MainThread {
    services: Services,
    core_events: Receiver<CoreEvent>,
    job_events: Receiver<JobEvent>,
    background: Background<JobEvent>,
    control: Option<Channel<Event, Command>>,
    desired: Desired,
    /// By export. One is dropped when its export or one of its volumes changes.
    subsystems: HashMap<String, Arc<Subsystem>>,
    /// As the admin plane last had it, without its subsystems. `None` once the exports have changed.
    catalog: Option<Catalog>,
    volumes: VolumeTable,
    endpoints: Endpoints,
    registry: Registry,
    admin: AdminPlane,
    sessions: Sessions,
    rate_limits: RateLimits,
    refusals: refusals::Throttle,
    tcp_counters: Counters<TcpCounter>,
    /// Things that an operator has been told once.
    announced: BTreeSet<String>,
    /// As it was last sent to control, without its volumes and counters.
    view: Option<View>,
    /// Whether what exists may differ from what is desired, or from what was published.
    is_stale: bool,
    next_refresh: Time,
    next_probe: Time,
    is_probing: bool,
    stage: Stage,
    now: Time,
}

impl MainThread {
    pub fn start(supervisor: Supervisor, settings: Settings) -> Result<Self, DataplaneError> {
        let stats_region = StatsRegion::new()?;
        let (from_cores, core_events) = ring::ring(EVENT_RING)?;
        let (from_jobs, job_events) = ring::ring(EVENT_RING)?;
        let reservations =
            ReservationStore::open(&settings.state_dir).map_err(DataplaneError::Reservations)?;
        let cores = Cores::start(&settings, &stats_region, &from_cores)?;
        let lacks_hugepages =
            settings.hugepages == Hugepages::Auto && cores.facts.iter().any(|core| !core.on_hugepages);
        let mut main_thread = Self {
            tcp_counters: stats_region.counters(Scope::Transport("tcp".into())),
            services: Services { settings, supervisor, cores, stats_region },
            core_events,
            job_events,
            background: Background::new(&from_jobs, |event| event),
            control: None,
            desired: Desired::default(),
            subsystems: HashMap::new(),
            catalog: None,
            volumes: VolumeTable::new(Background::new(&from_jobs, JobEvent::Volume), reservations),
            endpoints: Endpoints::new(Background::new(&from_jobs, JobEvent::Endpoint)),
            registry: Registry::new(CONNECTIONS_MAX, RETIRED_MAX),
            sessions: Sessions::default(),
            rate_limits: RateLimits::default(),
            refusals: refusals::Throttle::default(),
            admin: AdminPlane::new(fastrand::u32(..)),
            announced: BTreeSet::new(),
            view: None,
            is_stale: false,
            next_refresh: Time(0),
            next_probe: Time(0),
            is_probing: false,
            stage: Stage::Serving,
            now: Time::now(),
        };
        if lacks_hugepages {
            main_thread.announce_ordinary_pages();
        }
        Ok(main_thread)
    }

    pub fn run(mut self) -> Result<(), DataplaneError> {
        loop {
            self.now = Time::now();
            let mut is_busy = self.poll_supervisor() | self.poll_control();
            self.poll_events();
            is_busy |= self.poll_endpoints();
            self.probe_if_due();
            if self.now >= self.next_refresh {
                self.refresh();
            }
            if std::mem::take(&mut self.is_stale) {
                self.reconcile();
            }
            if self.now >= self.admin.deadline() {
                self.admin.handle_timeout(self.now);
            }
            self.pass_on_admin_outputs();
            self.conclude_flushes();
            if self.has_stopped() {
                self.close_images();
                let flushed = self.volumes.flush_files();
                logging::summarise_cores(&self.services.stats_region);
                // Cores still run, on memory that this owns. The process is about to end anyway.
                std::mem::forget(self);
                return flushed;
            }
            if !is_busy && !self.is_stale {
                self.sleep();
            }
            self.services.cores.flush();
        }
    }

    /// Returns whether there may be more.
    fn poll_supervisor(&mut self) -> bool {
        if self.stage != Stage::Serving {
            return false;
        }
        let channel = &mut self.services.supervisor.channel;
        match channel.flush().and_then(|()| channel.receive()) {
            Ok(None) => return false,
            Ok(Some((ToChild::Link, mut descriptors))) => self.link_to_control(descriptors.pop()),
            Ok(Some((ToChild::LogLevel(level), _))) => log::set_max_level(level),
            Ok(Some((
                ToChild::Kept { .. } | ToChild::Reload | ToChild::Restart(_) | ToChild::Start(_),
                _,
            ))) => {}
            Ok(Some((ToChild::Stop, _))) | Err(_) => {
                self.stage = Stage::DrainingIo { until: self.now + DRAIN_DEADLINE };
                self.follow_rate_limits();
                self.drain_all(Entry::is_io_queue);
            }
        }
        true
    }

    fn has_stopped(&mut self) -> bool {
        let (Stage::DrainingIo { until } | Stage::DrainingRest { until }) = self.stage else { return false };
        let has_io_queues = self.registry.iter().any(|(_, entry)| entry.is_io_queue());
        if self.stage == (Stage::DrainingIo { until }) && !has_io_queues {
            self.stage = Stage::DrainingRest { until };
            self.drain_all(|_| true);
        }
        if self.now >= until {
            let count = self.registry.iter().count();
            log::warn!("stopping with {count} connections that did not drain in {DRAIN_DEADLINE:?}");
            self.disconnect_all();
        }
        self.now >= until || self.registry.is_empty()
    }

    /// The cores have to give the volumes back for that, so it goes on taking their events.
    fn close_images(&mut self) {
        let (images, until) = (self.volumes.close_images(), Time::now() + CLOSE_DEADLINE);
        self.volumes.retire_leaving(&mut self.services);
        while images.iter().any(|image| image.strong_count() > 0) && Time::now() < until {
            self.services.cores.flush();
            if !self.poll_events() {
                std::thread::sleep(RETRY_FULL_RING);
            }
            self.conclude_flushes();
        }
    }

    fn refresh(&mut self) {
        self.next_refresh = self.now + TICK;
        self.endpoints.refresh_interfaces();
        self.update_budget();
        self.volumes.unsettle_all();
        self.sweep_registry();
        self.tell_held_refusals();
        self.registry.sockets().for_each(|socket| socket.count_in(&self.tcp_counters));
        self.is_stale = true;
    }

    fn update_budget(&mut self) {
        let rdma = self.desired.listeners.iter().filter(|listener| listener.transport.fabric().is_some());
        let addresses =
            BTreeSet::from_iter(rdma.flat_map(|listener| self.endpoints.expand(listener.address.ip())));
        let (cores, unshared) = (self.services.cores.count(), self.endpoints.count_unshared());
        self.volumes.budget = Budget::new(cores, (addresses.len(), unshared), self.desired.volumes.len());
    }

    fn announce(&mut self, warning: String) {
        if !self.announced.contains(&warning) {
            log::warn!("{warning}");
            self.announced.insert(warning);
            self.is_stale = true;
        }
    }

    fn announce_ordinary_pages(&mut self) {
        self.announce(
            "too few huge pages are free, so ordinary pages are in use; vm.nr_hugepages reserves more".into(),
        );
    }

    fn sleep(&mut self) {
        let now = self.now;
        let mut until = self.next_refresh.min(self.next_probe).min(self.admin.deadline());
        if !self.services.cores.flush() {
            until = until.min(now + RETRY_FULL_RING);
        }
        let wakeups = self.endpoints.iter_mut().map(|(_, _, endpoint)| endpoint.manager().arm(now));
        let Wakeup::At(until) = wakeups.fold(Wakeup::At(until), Wakeup::min) else { return };
        if !self.core_events.arm() || !self.job_events.arm() {
            return;
        }
        let mut descriptors =
            vec![PollFd::new(&self.core_events, PollFlags::IN), PollFd::new(&self.job_events, PollFlags::IN)];
        descriptors
            .extend((self.stage == Stage::Serving).then(|| self.services.supervisor.channel.poll_fd()));
        descriptors.extend(self.control.as_ref().map(Channel::poll_fd));
        for (_, _, endpoint) in self.endpoints.iter_mut() {
            descriptors.push(PollFd::from_borrowed_fd(endpoint.manager().descriptor(), PollFlags::IN));
        }
        // A signal only ends the sleep early.
        let _ = poll(&mut descriptors, Timespec::try_from(until - now).ok().as_ref());
    }
}
