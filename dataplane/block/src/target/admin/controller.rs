//! One host's association with a subsystem: its properties, its queues and its events.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use rocewell_wire::nvme::event::{self, AsyncEvent};
use rocewell_wire::nvme::fabrics::{DISCOVERY_NQN, Property};
use rocewell_wire::nvme::log::ErrorEntry;
use rocewell_wire::nvme::property::{self, Capabilities, Configuration, csts};
use rocewell_wire::nvme::{Command, Status};

use super::features::Features;
use super::{Catalog, Listener, Outcome, Outputs, Refusal, Request, Subsystem, discovery};
use crate::target::limits::{EVENT_REQUESTS_MAX, QUEUE_ENTRIES_MAX};
use crate::target::{Attachment, CloseReason, Key, Namespace, Order};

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

/// A controller has one kind of event: changed namespaces, or a changed discovery log.
#[derive(Default)]
struct Events {
    /// The slots and command ids of the requests that are waiting.
    requests: VecDeque<(u32, u16)>,
    is_pending: bool,
    /// One was reported, and the host has yet to read its log page.
    is_masked: bool,
}

pub(super) struct Controller {
    pub id: u16,
    pub admin: Key,
    pub host: Host,
    /// `None` for a discovery controller.
    subsystem: Option<String>,
    pub listener: Listener,
    pub local: IpAddr,
    /// By queue id. A closing queue stays until it has drained.
    pub io_queues: BTreeMap<u16, Key>,
    pub features: Features,
    pub keep_alive_ms: u32,
    pub changed_namespaces: BTreeSet<u32>,
    /// Newest first.
    pub errors: VecDeque<ErrorEntry>,
    pub error_count: u64,
    namespaces: Arc<[Option<Namespace>]>,
    configuration: Configuration,
    is_fatal: bool,
    /// Whether `io_queues` has, or had, queues that have been told to close.
    is_draining: bool,
    events: Events,
}

impl Controller {
    pub fn new(
        id: u16,
        admin: Key,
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
            namespaces: subsystem.map(Subsystem::table).unwrap_or_default(),
            configuration: Configuration::default(),
            is_fatal: false,
            is_draining: false,
            events: Events::default(),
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
        Attachment { namespaces: self.namespaces.clone(), write_through: !self.features.write_cache }
    }

    pub fn reattach_io_queues(&self, outputs: &mut Outputs) {
        for key in self.io_queues.values() {
            outputs.order_before_answers(*key, Order::Attach(self.attachment()), self.admin);
        }
    }

    pub fn close_io_queues(&mut self, reason: CloseReason, outputs: &mut Outputs) {
        self.is_draining = true;
        self.io_queues.values().for_each(|key| outputs.order(*key, Order::Close(reason)));
    }

    pub fn set_keep_alive(&mut self, milliseconds: u32, outputs: &mut Outputs) {
        self.keep_alive_ms = milliseconds;
        let is_unwatched = milliseconds == 0 && self.is_discovery();
        let timeout =
            if is_unwatched { DISCOVERY_TIMEOUT } else { Duration::from_millis(milliseconds.into()) };
        outputs.order(self.admin, Order::KeepAlive(timeout));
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

    /// A reset or a shutdown is complete only when the I/O queues have drained.
    fn status(&self) -> u32 {
        let is_drained = self.io_queues.is_empty();
        let shutdown = match self.configuration.shutdown() {
            false => 0,
            true if is_drained => csts::SHUTDOWN_COMPLETE,
            true => csts::SHUTDOWN_OCCURRING,
        };
        let ready = if self.is_enabled() || !is_drained { csts::READY } else { 0 };
        shutdown | ready | if self.is_fatal { csts::FATAL } else { 0 }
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
        if is_reset {
            (self.features, self.is_fatal) = (Features::default(), false);
            for (slot, _) in std::mem::take(&mut self.events).requests {
                outputs.answer(self.admin, slot, Err(Refusal::temporary(Status::ABORTED_QUEUE_DELETED)));
            }
        }
        Ok(Some(0))
    }

    pub fn request_event(&mut self, request: Request, outputs: &mut Outputs) -> Outcome {
        if self.events.requests.len() == EVENT_REQUESTS_MAX {
            return Err(Refusal::temporary(Status::EVENT_LIMIT_EXCEEDED));
        }
        self.events.requests.push_back((request.slot, request.command.cid.get()));
        self.report_event(outputs);
        Ok(None)
    }

    /// The bit that turns this controller's event on, and the event.
    pub fn event(&self) -> (u32, AsyncEvent) {
        if self.is_discovery() {
            (event::ENABLE_DISCOVERY_CHANGED, AsyncEvent::DISCOVERY_CHANGED)
        } else {
            (event::ENABLE_NAMESPACE_CHANGED, AsyncEvent::NAMESPACE_CHANGED)
        }
    }

    pub fn report_event(&mut self, outputs: &mut Outputs) {
        let (enable, event) = self.event();
        if self.events.is_pending
            && !self.events.is_masked
            && self.features.events & enable != 0
            && let Some((slot, _)) = self.events.requests.pop_front()
        {
            (self.events.is_pending, self.events.is_masked) = (false, true);
            outputs.answer(self.admin, slot, Ok(Some(event.result())));
        }
    }

    /// The host has read the event's log page. A change that came after the event is reported anew.
    pub fn clear_event(&mut self, outputs: &mut Outputs) {
        self.events.is_masked = false;
        self.report_event(outputs);
    }

    /// Only an event request waits long enough to be worth aborting. Result 1 says "not aborted".
    pub fn abort(&mut self, command: &Command, outputs: &mut Outputs) -> u64 {
        let found = self.events.requests.iter().position(|(_, cid)| command.abort_target() == (0, *cid));
        let Some((slot, _)) = found.and_then(|index| self.events.requests.remove(index)) else { return 1 };
        outputs.answer(self.admin, slot, Err(Refusal::temporary(Status::ABORT_REQUESTED)));
        0
    }

    pub fn follow_catalog(&mut self, old: &Catalog, new: &Catalog, outputs: &mut Outputs) {
        if self.is_discovery() {
            let log = |catalog| discovery::entries(catalog, &self.host.nqn, self.local);
            self.events.is_pending |= log(old) != log(new);
            return self.report_event(outputs);
        }
        let is_offered =
            |subsystem: &&Subsystem| subsystem.admits(&self.host.nqn) && subsystem.is_on(&self.listener.name);
        let Some(subsystem) = new.subsystem(self.nqn()).filter(is_offered) else {
            // Until the queues have closed, they reach nothing, and no other joins them.
            (self.namespaces, self.is_fatal) = (Arc::default(), true);
            self.close_io_queues(CloseReason::AccessRevoked, outputs);
            return outputs.order(self.admin, Order::Close(CloseReason::AccessRevoked));
        };
        let Some(before) =
            old.subsystem(self.nqn()).filter(|before| before.namespaces != subsystem.namespaces)
        else {
            return;
        };
        let (before, after) = (&before.namespaces, &subsystem.namespaces);
        self.changed_namespaces
            .extend(before.keys().chain(after.keys()).filter(|nsid| before.get(nsid) != after.get(nsid)));
        self.namespaces = subsystem.table();
        self.reattach_io_queues(outputs);
        self.events.is_pending = true;
        self.report_event(outputs);
    }
}
