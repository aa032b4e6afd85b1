//! One host's association with a subsystem: its properties and its queues.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use rocewell_auth::check_access;
use rocewell_core::{CloseReason, ConnectionIndex};
use rocewell_engine::Time;
use rocewell_volume::reservation::Access;
use rocewell_wire::claim::Claim;
use rocewell_wire::nvme::event;
use rocewell_wire::nvme::fabrics::{DISCOVERY_NQN, Property};
use rocewell_wire::nvme::log::ErrorEntry;
use rocewell_wire::nvme::property::{self, Capabilities, Configuration, csts};
use rocewell_wire::nvme::{Command, Status};

use super::events::Events;
use super::features::Features;
use super::flushes::{Flushes, Shutdown};
use super::reservations::{NoticeLog, Reservations};
use super::successors::Hiding;
use super::{Catalog, Listener, Outcome, Outputs, Subsystem, discovery};
use crate::limits::QUEUE_ENTRIES_MAX;
use crate::{Attachment, NamespaceTable, QueueCommand};

pub(super) const VERSION: u32 = property::version(1, 4, 0);
pub(super) const ERROR_LOG_ENTRIES: usize = 64;
/// A reset waits for commands that are with a volume, and a disk can take this long.
const READY_TIMEOUT_HALF_SECONDS: u8 = 60;
/// For a discovery controller whose host sends no Keep Alive.
const DISCOVERY_TIMEOUT: Duration = Duration::from_secs(120);

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Host {
    pub nqn: String,
    pub id: [u8; 16],
}

pub(super) struct Controller {
    pub id: u16,
    pub admin: ConnectionIndex,
    pub host: Host,
    /// `None` for a discovery controller.
    subsystem: Option<String>,
    pub listener: Listener,
    pub local: IpAddr,
    /// By queue id. A closing queue stays until it has drained.
    pub io_queues: BTreeMap<u16, ConnectionIndex>,
    pub features: Features,
    pub keep_alive_ms: u32,
    pub changed_namespaces: BTreeSet<u32>,
    /// Newest first.
    pub errors: VecDeque<ErrorEntry>,
    pub error_count: u64,
    pub namespaces: NamespaceTable,
    /// By NSID, where a reservation leaves its host less than all.
    restrictions: BTreeMap<u32, Access>,
    pub notices: NoticeLog,
    /// A host reads this once. If a volume gets a cache later, this controller writes through it.
    pub has_cache: bool,
    pub flushes: Flushes,
    /// By NSID.
    pub hidden: BTreeMap<u32, Hiding>,
    pub identifies_at: Option<Time>,
    configuration: Configuration,
    is_fatal: bool,
    /// Whether `io_queues` has, or had, queues that have been told to close.
    is_draining: bool,
    pub events: Events,
    pub ana_changes: u64,
    /// With its NSID, once it has been granted.
    pub claim: Option<(Claim, u32)>,
}

impl Controller {
    pub fn new(
        id: u16,
        admin: ConnectionIndex,
        host: Host,
        subsystem: Option<&Subsystem>,
        listener: Listener,
        local: IpAddr,
    ) -> Self {
        Self {
            id,
            admin,
            host,
            subsystem: subsystem.map(|subsystem| subsystem.nqn.clone()),
            listener,
            local,
            io_queues: BTreeMap::new(),
            features: Features::default(),
            keep_alive_ms: 0,
            changed_namespaces: BTreeSet::new(),
            errors: VecDeque::new(),
            error_count: 0,
            namespaces: NamespaceTable::default(),
            restrictions: BTreeMap::new(),
            notices: NoticeLog::default(),
            has_cache: subsystem.is_some_and(|it| it.namespaces.values().any(|entry| entry.has_cache)),
            flushes: Flushes::default(),
            hidden: BTreeMap::new(),
            identifies_at: None,
            configuration: Configuration::default(),
            is_fatal: false,
            is_draining: false,
            events: Events::default(),
            ana_changes: 0,
            claim: None,
        }
    }

    pub fn nqn(&self) -> &str {
        self.subsystem.as_deref().unwrap_or(DISCOVERY_NQN)
    }

    pub fn is_discovery(&self) -> bool {
        self.subsystem.is_none()
    }

    pub fn is_enabled(&self) -> bool {
        self.configuration.enabled() && !self.is_fatal
    }

    /// Not while old queues drain: none of their writes may land after a new queue's.
    pub fn takes_io_queues(&mut self) -> bool {
        self.is_draining &= !self.io_queues.is_empty();
        self.is_enabled() && !self.configuration.shutdown() && !self.is_draining
    }

    pub fn attachment(&self) -> Attachment {
        let write_through = !(self.has_cache && self.features.write_cache);
        let mut namespaces = self.namespaces.clone();
        for (nsid, access) in &self.restrictions {
            if let Some(entry) = Arc::make_mut(&mut namespaces).get_mut(*nsid as usize - 1) {
                *entry = entry.and_then(|namespace| namespace.restricted(*access));
            }
        }
        Attachment { namespaces, write_through }
    }

    pub fn show_namespaces(
        &mut self,
        subsystem: &Subsystem,
        reservations: &Reservations,
        outputs: &mut Outputs,
    ) {
        self.namespaces = subsystem.table(|nsid| self.hidden.contains_key(&nsid));
        self.restrictions.clear();
        for (nsid, entry) in &subsystem.namespaces {
            self.restrict(*nsid, reservations.access(&entry.uuid, Some(self.host.id)));
        }
        self.reattach_io_queues(outputs);
    }

    /// Returns whether that is a change.
    pub fn restrict(&mut self, nsid: u32, access: Access) -> bool {
        match access {
            Access::Full => self.restrictions.remove(&nsid).is_some(),
            _ => self.restrictions.insert(nsid, access) != Some(access),
        }
    }

    /// Fails a namespace's commands that have not reached the volume, and all others until the queues are attached again.
    pub fn abort_commands(&self, nsid: u32, outputs: &mut Outputs) {
        let mut attachment = self.attachment();
        if let Some(entry) = Arc::make_mut(&mut attachment.namespaces).get_mut(nsid as usize - 1) {
            *entry = Err(Status::ABORTED_BY_PREEMPT);
        }
        self.io_queues
            .values()
            .for_each(|index| outputs.send(*index, QueueCommand::Attach(attachment.clone())));
    }

    pub fn reattach_io_queues(&self, outputs: &mut Outputs) {
        for index in self.io_queues.values() {
            outputs.send_fenced(*index, QueueCommand::Attach(self.attachment()), self.admin);
        }
    }

    pub fn close_io_queues(&mut self, reason: CloseReason, outputs: &mut Outputs) {
        self.is_draining = true;
        self.io_queues.values().for_each(|index| outputs.close(*index, reason));
    }

    pub fn set_keep_alive(&mut self, milliseconds: u32, outputs: &mut Outputs) {
        self.keep_alive_ms = milliseconds;
        let is_unwatched = milliseconds == 0 && self.is_discovery();
        let timeout =
            if is_unwatched { DISCOVERY_TIMEOUT } else { Duration::from_millis(milliseconds.into()) };
        outputs.send(self.admin, QueueCommand::KeepAlive(timeout));
    }

    pub fn log_error(&mut self, entry: ErrorEntry) {
        self.error_count += 1;
        self.errors.truncate(ERROR_LOG_ENTRIES - 1);
        self.errors.push_front(ErrorEntry { count: self.error_count.into(), ..entry });
    }

    pub fn get_property(&self, command: &Command) -> Outcome {
        let Property { offset, size, .. } = Property::parse(command);
        Ok(Some(match (offset, size) {
            (property::CAP, Property::EIGHT_BYTES) => {
                Capabilities::new(QUEUE_ENTRIES_MAX.into(), READY_TIMEOUT_HALF_SECONDS).0
            }
            (property::VS, Property::FOUR_BYTES) => VERSION.into(),
            (property::CC, Property::FOUR_BYTES) => self.configuration.0.into(),
            (property::CSTS, Property::FOUR_BYTES) => self.status().into(),
            _ => return Err(Status::INVALID_FIELD.into()),
        }))
    }

    /// A reset is complete only when the I/O queues have drained.
    fn status(&self) -> u32 {
        let ready = if self.is_enabled() || !self.io_queues.is_empty() { csts::READY } else { 0 };
        self.flushes.shutdown.status() | ready | if self.is_fatal { csts::FATAL } else { 0 }
    }

    pub fn set_property(&mut self, command: &Command, outputs: &mut Outputs) -> Outcome {
        let Property { offset: property::CC, size: Property::FOUR_BYTES, value } = Property::parse(command)
        else {
            return Err(Status::INVALID_FIELD.into());
        };
        let (old, new) = (self.configuration, Configuration(value as u32));
        self.configuration = new;
        if new.enabled() && !old.enabled() {
            self.is_fatal = new.command_set() != 0 || new.page_shift() != 12 || new.arbitration() != 0;
        }
        let is_reset = old.enabled() && !new.enabled();
        if is_reset || new.shutdown() && !old.shutdown() {
            self.close_io_queues(CloseReason::ControllerReset, outputs);
        }
        if new.shutdown() != old.shutdown() {
            self.flushes.shutdown = if new.shutdown() { Shutdown::Draining } else { Shutdown::NotAsked };
            self.go_on_shutting_down(outputs);
        }
        if is_reset {
            (self.features, self.is_fatal) = (Features::default(), false);
            self.notices = NoticeLog::default();
            self.reset_events(outputs);
        }
        Ok(Some(0))
    }

    /// Until the queues have closed, they reach nothing, and no other joins them.
    pub fn disconnect(&mut self, reason: CloseReason, outputs: &mut Outputs) {
        (self.namespaces, self.is_fatal) = (NamespaceTable::default(), true);
        self.close_io_queues(reason, outputs);
        outputs.close(self.admin, reason);
    }

    pub fn follow_catalog(
        &mut self,
        old: &Catalog,
        new: &Catalog,
        reservations: &Reservations,
        outputs: &mut Outputs,
    ) {
        if self.is_discovery() {
            let log = |catalog| discovery::entries(catalog, &self.host.nqn, self.local);
            if log(old) != log(new) {
                self.raise_event(event::ENABLE_DISCOVERY_CHANGED, outputs);
            }
            return;
        }
        let has_new_key = new.keys.contains_key(&self.host.nqn) && !old.keys.contains_key(&self.host.nqn);
        let is_allowed = |subsystem: &&Subsystem| {
            check_access(Some(&subsystem.access), &self.listener.name, &self.host.nqn, has_new_key).is_ok()
        };
        let Some(after) = new.subsystem(self.nqn()).filter(is_allowed) else {
            return self.disconnect(CloseReason::AccessRevoked, outputs);
        };
        let is_served = |nsid| after.namespaces.contains_key(&nsid) && !after.inaccessible.contains(&nsid);
        if self.claim.is_some_and(|(_, nsid)| !is_served(nsid)) {
            return self.disconnect(CloseReason::Inaccessible, outputs);
        }
        let Some(before) = old.subsystem(self.nqn()) else { return };
        if before.namespaces != after.namespaces {
            let (was, is) = (&before.namespaces, &after.namespaces);
            self.changed_namespaces
                .extend(was.keys().chain(is.keys()).filter(|nsid| was.get(nsid) != is.get(nsid)));
            self.follow_successions(before, after);
            self.show_namespaces(after, reservations, outputs);
            self.raise_event(event::ENABLE_NAMESPACE_CHANGED, outputs);
        }
        if !before.not_ready.is_subset(&after.not_ready) {
            self.changed_namespaces.extend(before.not_ready.difference(&after.not_ready));
            self.raise_event(event::ENABLE_NAMESPACE_CHANGED, outputs);
        }
        if before.inaccessible != after.inaccessible {
            self.ana_changes += 1;
            self.raise_event(event::ENABLE_ANA_CHANGED, outputs);
        }
    }
}
