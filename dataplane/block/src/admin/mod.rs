//! The admin plane: controllers, and every command that is not I/O.
//!
//! It runs on the main thread, and does no I/O itself. Tell it what happened with the `handle_*` calls,
//! then take what it wants done from [`AdminPlane::poll_output`].

mod authenticate;
mod catalog;
mod claims;
mod connect;
mod controller;
mod denial;
mod discovery;
mod events;
mod features;
mod flushes;
mod identify;
mod logs;
mod outputs;
mod reservations;
mod successors;
mod tls;

use std::collections::{BTreeMap, HashMap};
use std::net::IpAddr;

use rocewell_auth::RefusalCode;
use rocewell_core::{CloseReason, ConnectionIndex};
use rocewell_engine::{Span, Time};
use rocewell_volume::VolumeId;
use rocewell_volume::reservation::Reservation;
use rocewell_wire::claim::Claim;
use rocewell_wire::nvme::fabrics::Authentication;
use rocewell_wire::nvme::log::{ErrorEntry, page};
use rocewell_wire::nvme::opcode::{self, admin, fabrics};
use rocewell_wire::nvme::{Command, Status, feature};

use self::authenticate::Exchange;
pub use self::catalog::{Catalog, Listener, ListenerKind, NamespaceEntry, Subsystem, Usage};
use self::connect::{ConnectTarget, HeldConnect};
use self::controller::Controller;
pub use self::denial::StatedNames;
use self::outputs::Outputs;
use self::reservations::Reservations;
use self::successors::Paths;
use super::rdma::ConnectRequest;
use crate::QueueCommand;

/// How a connection reached us.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Origin {
    pub listener: String,
    pub local: IpAddr,
    /// What an RDMA host asked for, which its Connect must agree with.
    pub request: Option<ConnectRequest>,
    /// Whom its TLS handshake has proved, if it made one.
    pub tls: Option<rocewell_tls::Peer>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Output {
    /// For the queue's core.
    Command(ConnectionIndex, QueueCommand),
    /// To be followed by [`AdminPlane::handle_closed`].
    Close(ConnectionIndex, CloseReason),
    /// A Connect has taken effect.
    Connected { index: ConnectionIndex, queue_id: u16, host: String, subsystem: String },
    /// A Connect, or the proof of a key, has been refused. The queue stays, for the host to read its answer.
    Refused { index: ConnectionIndex, code: RefusalCode, cause: String, names: StatedNames },
    /// For [`Subsystem::successors`].
    Identified { subsystem: String, nsid: u32, uuid: [u8; 16], path: (String, String) },
    /// Make what these volumes have acknowledged durable, and then call [`AdminPlane::handle_flushed`].
    Flush { ticket: u64, volumes: Vec<VolumeId> },
    /// Store it durably for the volume with this UUID, and then call [`AdminPlane::handle_saved`].
    SaveReservation { uuid: [u8; 16], reservation: Reservation },
    /// Call [`AdminPlane::handle_enforced`] once the cores have carried out all earlier commands and, if it `drains`,
    /// the volume has completed the requests that it had by then.
    EnforceReservation { uuid: [u8; 16], drains: bool },
    /// Answers [`AdminPlane::clear_reservation`].
    ReservationCleared { ticket: u128, result: Result<(), Status> },
}

/// A forwarded command, to be answered once.
#[derive(Clone, Copy, Debug)]
pub struct Request {
    pub index: ConnectionIndex,
    pub slot: u32,
    pub command: Command,
    pub data: Span,
}

/// A refusal is final unless it says otherwise.
#[derive(Clone, Copy, Debug)]
struct Refusal {
    status: Status,
    result: u64,
}

impl From<Status> for Refusal {
    fn from(status: Status) -> Self {
        Self { status: status.do_not_retry(), result: 0 }
    }
}

impl Refusal {
    fn temporary(status: Status) -> Self {
        Self { status, result: 0 }
    }
}

/// The command's result, or `None` if it will be answered later.
type Outcome = Result<Option<u64>, Refusal>;

struct QueueRecord {
    origin: Origin,
    /// After Connect.
    target: Option<ConnectTarget>,
    /// Whether its Connect has taken effect: at once, or on authentication.
    is_authenticated: bool,
    exchange: Exchange,
}

#[derive(Default)]
pub struct AdminPlane {
    catalog: Catalog,
    discovery_generation: u64,
    queues: HashMap<ConnectionIndex, QueueRecord>,
    controllers: BTreeMap<u16, Controller>,
    last_controller_id: u16,
    /// Connects, and then Identify commands.
    held: Vec<HeldConnect>,
    delayed: Vec<HeldConnect>,
    paths: Paths,
    instance: u32,
    /// With their hosts, by I/O queue. A queue that drains can outlive its controller.
    claims: HashMap<ConnectionIndex, (String, Claim)>,
    reservations: Reservations,
    outputs: Outputs,
}

impl AdminPlane {
    /// Controller ids and the discovery generation count up from `seed`. It should be random: after a
    /// restart hosts still hold the old ones, and Linux refuses an id that another path has.
    pub fn new(seed: u32) -> Self {
        Self {
            discovery_generation: seed.into(),
            last_controller_id: seed as u16,
            instance: seed,
            ..Self::default()
        }
    }

    pub fn poll_output(&mut self) -> Option<Output> {
        self.outputs.ready.pop_front()
    }

    pub fn free_controller_ids(&self) -> usize {
        self.catalog.controller_ids().len().saturating_sub(self.controllers.len())
    }

    /// Whether it is an admin queue that has connected, even if it has yet to authenticate.
    pub fn has_controller(&self, index: ConnectionIndex) -> bool {
        self.target(index).is_some_and(|target| target.queue_id == 0)
    }

    /// The NQN that a queue's Connect has stated.
    pub fn host_of(&self, index: ConnectionIndex) -> Option<&str> {
        self.target(index).map(|target| target.host.nqn.as_str())
    }

    fn target(&self, index: ConnectionIndex) -> Option<&ConnectTarget> {
        self.queues.get(&index)?.target.as_ref()
    }

    pub fn handle_opened(&mut self, index: ConnectionIndex, origin: Origin) {
        let queue =
            QueueRecord { origin, target: None, is_authenticated: false, exchange: Exchange::default() };
        self.queues.insert(index, queue);
    }

    /// Call it only once the connection has drained: a reset is reported complete on the strength of it.
    pub fn handle_closed(&mut self, index: ConnectionIndex) {
        self.held.retain(|held| held.request.index != index);
        self.delayed.retain(|held| held.request.index != index);
        self.outputs.forget(index);
        self.claims.remove(&index);
        self.reservations.forget(index);
        let target = self.queues.remove(&index).and_then(|queue| queue.target);
        let Some(ConnectTarget { id, queue_id, .. }) = target else { return };
        let Some(controller) = self.controllers.get_mut(&id) else { return };
        if controller.admin == index {
            controller.close_io_queues(CloseReason::ControllerGone, &mut self.outputs);
            self.controllers.remove(&id);
        } else if controller.io_queues.get(&queue_id) == Some(&index) {
            controller.io_queues.remove(&queue_id);
            controller.go_on_shutting_down(&mut self.outputs);
        }
    }

    pub fn handle_confirmed(&mut self, fence: u64) {
        self.outputs.confirm(fence);
    }

    pub fn handle_flushed(&mut self, ticket: u64, is_durable: bool) {
        for controller in self.controllers.values_mut() {
            controller.flushed(ticket, is_durable, &mut self.outputs);
        }
    }

    pub fn handle_failure(&mut self, index: ConnectionIndex, entry: ErrorEntry) {
        let Some(&ConnectTarget { id, queue_id, .. }) = self.target(index) else { return };
        if let Some(controller) = self.controllers.get_mut(&id) {
            controller.log_error(entry);
            if queue_id > 0 {
                controller.refused_io(entry.nsid.get(), &mut self.outputs);
            }
        }
    }

    /// `usage` gives a volume's totals by its name.
    pub fn handle_command(&mut self, request: Request, usage: &dyn Fn(&str) -> Usage, now: Time) {
        let Some(queue) = self.queues.get(&request.index) else { return };
        if request.command.direction() == opcode::Direction::ToHost {
            // The buffer last held some other host's data.
            request.data.fill(0);
        }
        let outcome = match (&queue.target, Authentication::parse(&request.command)) {
            (None, _) => self.connect_or_hold(request, now),
            (Some(_), Some(fields)) => return self.authenticate(request, fields),
            (Some(_), None) if !queue.is_authenticated => Err(Status::AUTHENTICATION_REQUIRED.into()),
            (Some(target), None) if target.queue_id > 0 => self.execute_reservation(target.id, request),
            (Some(target), None) => self.execute(target.id, request, usage, now),
        };
        self.outputs.answer(request.index, request.slot, outcome);
    }

    /// Connected hosts are told of what changed, and those that have lost access are cut off.
    pub fn handle_catalog(&mut self, catalog: Catalog, now: Time) {
        if catalog == self.catalog {
            return;
        }
        let old = std::mem::replace(&mut self.catalog, catalog);
        self.discovery_generation += u64::from(!old.discovers_like(&self.catalog));
        self.follow_tls();
        for controller in self.controllers.values_mut() {
            controller.follow_catalog(&old, &self.catalog, &self.reservations, &mut self.outputs);
            if let Some(subsystem) = self.catalog.subsystem(controller.nqn()) {
                self.paths.learn(controller, subsystem, &mut self.outputs);
            }
        }
        self.handle_timeout(now);
    }

    /// Ends every controller through which a command for this volume could still arrive.
    pub fn handle_fenced(&mut self, volume: &str) {
        let has_it =
            |subsystem: &Subsystem| subsystem.namespaces.values().any(|entry| entry.volume_name == volume);
        for controller in self.controllers.values_mut() {
            if self.catalog.subsystem(controller.nqn()).is_some_and(has_it) {
                controller.disconnect(CloseReason::Fenced, &mut self.outputs);
            }
        }
    }

    /// When [`Self::handle_timeout`] is next due.
    pub fn deadline(&self) -> Time {
        self.held.iter().chain(&self.delayed).map(|held| held.until).min().unwrap_or(Time::NEVER)
    }

    pub fn handle_timeout(&mut self, now: Time) {
        self.retry_connects(now);
        for held in Vec::from_iter(self.delayed.extract_if(.., |held| now >= held.until)) {
            self.handle_command(held.request, &|_| Usage::default(), now);
        }
    }

    fn execute(&mut self, id: u16, request: Request, usage: &dyn Fn(&str) -> Usage, now: Time) -> Outcome {
        let Request { command, data, .. } = request;
        let controller = self.controllers.get_mut(&id).filter(|controller| controller.admin == request.index);
        let controller = controller.ok_or(Status::COMMAND_SEQUENCE_ERROR)?;
        match command.fabrics_type() {
            Some(fabrics::PROPERTY_GET) => return controller.get_property(&command),
            Some(fabrics::PROPERTY_SET) => return controller.set_property(&command, &mut self.outputs),
            Some(fabrics::CONNECT) => return Err(Status::COMMAND_SEQUENCE_ERROR.into()),
            Some(_) => return Err(Status::INVALID_OPCODE.into()),
            None if !controller.is_enabled() => {
                return Err(Refusal::temporary(Status::COMMAND_SEQUENCE_ERROR));
            }
            None => {}
        }
        let is_for_reservations = !controller.is_discovery()
            && matches!(
                command.feature(),
                feature::RESERVATION_NOTIFICATION_MASK | feature::RESERVATION_PERSISTENCE
            );
        match command.opcode {
            admin::IDENTIFY => {
                if let Some(until) = controller.identify_due(&command, now) {
                    self.delayed.push(HeldConnect { request, until });
                    return Ok(None);
                }
                controller.identify(&command, data, &self.catalog)?;
                if controller.identified(&command, &mut self.outputs)
                    && let Some(subsystem) = self.catalog.subsystem(controller.nqn())
                {
                    controller.show_namespaces(subsystem, &self.reservations, &mut self.outputs);
                    self.paths.learn(controller, subsystem, &mut self.outputs);
                }
                Ok(Some(0))
            }
            admin::GET_LOG_PAGE
                if command.log_page() == page::RESERVATION_NOTIFICATION && !controller.is_discovery() =>
            {
                controller.read_notice(&command, data, &mut self.outputs)
            }
            admin::GET_LOG_PAGE => {
                let sources =
                    logs::Sources { catalog: &self.catalog, generation: self.discovery_generation, usage };
                controller.get_log_page(&command, data, &sources, &mut self.outputs)
            }
            admin::GET_FEATURES if is_for_reservations => self.get_reservation_feature(id, &command),
            admin::SET_FEATURES if is_for_reservations => self.set_reservation_feature(id, request),
            admin::SET_FEATURES if command.feature() == feature::CLAIM && !controller.is_discovery() => {
                self.claim(id, &command)
            }
            admin::GET_FEATURES => controller.get_feature(&command, data),
            admin::SET_FEATURES => controller.set_feature(request, &mut self.outputs),
            admin::ASYNC_EVENT_REQUEST => controller.request_event(request, &mut self.outputs),
            admin::ABORT => Ok(Some(controller.abort(&command, &mut self.outputs))),
            _ => Err(Status::INVALID_OPCODE.into()),
        }
    }
}
