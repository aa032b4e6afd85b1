//! The Connect command.
//!
//! Linux never reconnects after a refusal with do-not-retry. So only a malformed Connect gets that: a
//! subsystem that is unknown now, or closed to this host now, may be there at the next attempt.

use std::time::Duration;

use rocewell_auth::{AccessDenied, RefusalCode, check_access};
use rocewell_core::ConnectionIndex;
use rocewell_engine::Time;
use rocewell_wire::nvme::fabrics::{
    CONNECT_AUTHENTICATION_REQUIRED, CONTROLLER_DYNAMIC, Connect, ConnectData, DISCOVERY_NQN,
    InvalidParameter,
};
use rocewell_wire::nvme::{Status, text};

use super::controller::{Controller, Host};
use super::denial::{Denial, StatedNames, stated_names};
use super::{AdminPlane, Origin, Outcome, Output, Request};
use crate::limits::{IO_QUEUES_MAX, QUEUE_ENTRIES_MAX};
use crate::{QueueCommand, QueueParameters};

/// How long a Connect waits for its subsystem's volumes before the host is told to try again.
const HOLD: Duration = Duration::from_secs(5);

pub(super) struct HeldConnect {
    pub request: Request,
    pub until: Time,
}

/// What a Connect asked for.
#[derive(Clone)]
pub(super) struct ConnectTarget {
    /// The controller's.
    pub id: u16,
    pub queue_id: u16,
    pub host: Host,
    pub subsystem: String,
    keep_alive_ms: u32,
}

impl ConnectTarget {
    pub fn names(&self) -> StatedNames {
        (Some(self.host.nqn.clone()), Some(self.subsystem.clone()))
    }
}

fn busy(code: RefusalCode, cause: &str) -> Denial {
    Denial::temporary(Status::CONNECT_CONTROLLER_BUSY, code, cause)
}

impl AdminPlane {
    pub(super) fn connect_or_hold(&mut self, request: Request, now: Time) -> Outcome {
        let outcome = self.connect(request);
        if let Ok(None) = outcome {
            self.held.push(HeldConnect { request, until: now + HOLD });
        }
        outcome.map_err(|denial| self.deny(request.index, denial, stated_names(&request)))
    }

    /// Tries the Connects that are waiting again, and gives up on those that have waited long enough.
    pub(super) fn retry_connects(&mut self, now: Time) {
        for held in std::mem::take(&mut self.held) {
            let Request { index, slot, .. } = held.request;
            let outcome = match self.connect(held.request) {
                Ok(None) if now < held.until => {
                    self.held.push(held);
                    continue;
                }
                Ok(None) => Err(busy(RefusalCode::NotReady, "the export's volumes are still opening")),
                outcome => outcome,
            };
            let outcome = outcome.map_err(|denial| self.deny(index, denial, stated_names(&held.request)));
            self.outputs.answer(index, slot, outcome);
        }
    }

    fn connect(&mut self, request: Request) -> Result<Option<u64>, Denial> {
        let connect = Connect::parse(&request.command);
        let index = request.index;
        check_queue(&connect, &self.queues[&index].origin)?;
        let data: ConnectData = request.data.read(0);
        let subsystem = text::nqn(&data.subsystem_nqn)
            .ok_or_else(|| Denial::malformed(InvalidParameter::SUBSYSTEM_NQN))?;
        // spdk_nvme_perf states no name unless it is given one. No allow-list can hold the empty name.
        let nqn = if data.host_nqn[0] == 0 { Some("") } else { text::nqn(&data.host_nqn) };
        let nqn = nqn.ok_or_else(|| Denial::malformed(InvalidParameter::HOST_NQN))?.to_owned();
        self.check_tls(index, &nqn, subsystem)?;
        let host = Host { nqn, id: data.host_id };

        let id = if connect.queue_id > 0 {
            data.controller_id.get()
        } else if data.controller_id.get() != CONTROLLER_DYNAMIC {
            return Err(Denial::malformed(InvalidParameter::CONTROLLER_ID));
        } else if let Some(id) = self.create_controller(index, &host, subsystem)? {
            id
        } else {
            return Ok(None);
        };
        let Connect { queue_id, keep_alive_ms, .. } = connect;
        let target = ConnectTarget { id, queue_id, host, subsystem: subsystem.to_owned(), keep_alive_ms };
        self.check_target(index, &target)?;

        let flow_control = connect.attributes & Connect::DISABLE_FLOW_CONTROL == 0;
        let parameters = QueueParameters { queue_id, entries: connect.sq_size + 1, flow_control };
        let demands_proof = self.keys_for(&target.host.nqn, subsystem).is_some();
        self.outputs.send(index, QueueCommand::Connect(parameters));
        self.queues.get_mut(&index).expect("it was looked up").target = Some(target);
        if demands_proof {
            return Ok(Some(u64::from(id) | CONNECT_AUTHENTICATION_REQUIRED));
        }
        self.complete_connect(index).map(|()| Some(id.into()))
    }

    /// Until this, an I/O queue holds nothing of its controller's, and an admin queue's controller does nothing.
    pub(super) fn complete_connect(&mut self, index: ConnectionIndex) -> Result<(), Denial> {
        let target = self.queues[&index].target.clone().expect("it has connected");
        // DH-HMAC-CHAP may have taken a while.
        self.check_tls(index, &target.host.nqn, &target.subsystem)?;
        self.check_target(index, &target)?;
        let ConnectTarget { id, queue_id, host, subsystem, keep_alive_ms } = target;
        let controller = self.controllers.get_mut(&id).expect("it was checked");
        self.queues.get_mut(&index).expect("it was looked up").is_authenticated = true;
        if queue_id == 0 {
            self.outputs.send(index, QueueCommand::Authenticated);
            controller.set_keep_alive(keep_alive_ms, &mut self.outputs);
        } else {
            controller.io_queues.insert(queue_id, index);
            self.claims.extend(controller.claim.map(|(claim, _)| (index, (host.nqn.clone(), claim))));
            self.outputs.send(index, QueueCommand::Attach(controller.attachment()));
            self.outputs.send(index, QueueCommand::Authenticated);
        }
        self.outputs.ready.push_back(Output::Connected { index, queue_id, host: host.nqn, subsystem });
        Ok(())
    }

    /// Returns `None` while the subsystem is settling.
    fn create_controller(
        &mut self,
        admin: ConnectionIndex,
        host: &Host,
        nqn: &str,
    ) -> Result<Option<u16>, Denial> {
        let origin = &self.queues[&admin].origin;
        let subsystem = self.catalog.subsystem(nqn).filter(|_| nqn != DISCOVERY_NQN);
        // A host proves its key after Connect.
        match check_access(subsystem.map(|it| &it.access), &origin.listener, &host.nqn, false) {
            _ if nqn == DISCOVERY_NQN => {}
            Err(AccessDenied::NoExport) => {
                let (code, cause) = match subsystem {
                    None => (RefusalCode::NoSuchExport, "no such export"),
                    Some(_) => (RefusalCode::OtherListener, "the export is not offered on this listener"),
                };
                return Err(Denial::not_now(InvalidParameter::SUBSYSTEM_NQN, code, cause));
            }
            Err(_) => {
                let cause = "not allowed: the export does not list this host";
                return Err(Denial::temporary(
                    Status::CONNECT_INVALID_HOST,
                    RefusalCode::HostNotListed,
                    cause,
                ));
            }
            Ok(()) if subsystem.is_some_and(|it| it.is_settling) => return Ok(None),
            Ok(()) => {}
        }
        let listener = self.catalog.listener(&origin.listener);
        let listener = listener.ok_or_else(|| busy(RefusalCode::NotReady, "the listener is closing"))?;
        let range = self.catalog.controller_ids();
        let (first, count) = (*range.start(), range.len() as u16);
        let after = |id: &u16| Some(first + id.wrapping_sub(first).wrapping_add(1) % count);
        let mut ids = std::iter::successors(after(&self.last_controller_id), after).take(count.into());
        let id = ids.find(|id| !self.controllers.contains_key(id));
        let id = id.ok_or_else(|| busy(RefusalCode::NoRoom, "every controller id is in use"))?;
        self.last_controller_id = id;
        let mut controller =
            Controller::new(id, admin, host.clone(), subsystem, listener.clone(), origin.local);
        if let Some(subsystem) = subsystem {
            self.paths.hide_unknown(&mut controller, subsystem);
            controller.show_namespaces(subsystem, &self.reservations, &mut self.outputs);
        }
        self.controllers.insert(id, controller);
        Ok(Some(id))
    }

    fn check_target(&mut self, index: ConnectionIndex, target: &ConnectTarget) -> Result<(), Denial> {
        if target.queue_id == 0 {
            return Ok(());
        }
        if target.subsystem == DISCOVERY_NQN {
            return Err(Denial::malformed(InvalidParameter::QUEUE_ID));
        }
        // One answer for every mismatch, which tells a host nothing about other hosts' controllers.
        let listener = &self.queues[&index].origin.listener;
        let is_theirs = |controller: &&mut Controller| {
            controller.nqn() == target.subsystem
                && controller.host == target.host
                && controller.listener.name == *listener
        };
        let controller = self.controllers.get_mut(&target.id).filter(is_theirs);
        let controller = controller.ok_or_else(|| {
            let cause = "its queue is for a controller that has gone, or is not its own";
            Denial::not_now(InvalidParameter::CONTROLLER_ID, RefusalCode::StaleController, cause)
        })?;
        if target.queue_id > controller.features.io_queues {
            let cause = "it asked for more queues than its controller has been given";
            return Err(Denial::not_now(InvalidParameter::QUEUE_ID, RefusalCode::Malformed, cause));
        }
        if !controller.takes_io_queues() || controller.io_queues.contains_key(&target.queue_id) {
            let cause = "its controller is not enabled, or has that queue already";
            return Err(Denial::temporary(
                Status::COMMAND_SEQUENCE_ERROR,
                RefusalCode::StaleController,
                cause,
            ));
        }
        Ok(())
    }
}

fn check_queue(connect: &Connect, origin: &Origin) -> Result<(), Denial> {
    let entries_max = origin.request.map_or(QUEUE_ENTRIES_MAX, |request| request.entries);
    if connect.format != 0 {
        Err(Denial::new(
            Status::CONNECT_INCOMPATIBLE_FORMAT.into(),
            RefusalCode::Malformed,
            "its Connect has an unknown format",
        ))
    } else if connect.queue_id > IO_QUEUES_MAX
        || origin.request.is_some_and(|request| request.queue_id != connect.queue_id)
    {
        Err(Denial::malformed(InvalidParameter::QUEUE_ID))
    } else if !(1..entries_max).contains(&connect.sq_size) {
        Err(Denial::malformed(InvalidParameter::SQ_SIZE))
    } else {
        Ok(())
    }
}
