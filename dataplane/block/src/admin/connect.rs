//! The Connect command.
//!
//! Linux never reconnects after a refusal with do-not-retry. So only a malformed Connect gets that: a
//! subsystem that is unknown now, or closed to this host now, may be there at the next attempt.

use std::time::Duration;

use rocewell_auth::{AccessDenied, check_access};
use rocewell_core::ConnectionIndex;
use rocewell_engine::Time;
use rocewell_wire::nvme::fabrics::{
    CONNECT_AUTHENTICATION_REQUIRED, CONTROLLER_DYNAMIC, Connect, ConnectData, DISCOVERY_NQN,
    InvalidParameter,
};
use rocewell_wire::nvme::{Status, text};

use super::controller::{Controller, Host};
use super::{AdminPlane, Origin, Outcome, Output, Refusal, Request};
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

fn malformed(parameter: InvalidParameter) -> Refusal {
    Refusal { result: parameter.result(), ..Status::CONNECT_INVALID_PARAMETERS.into() }
}

fn not_now(parameter: InvalidParameter) -> Refusal {
    Refusal { status: Status::CONNECT_INVALID_PARAMETERS, result: parameter.result() }
}

impl AdminPlane {
    pub(super) fn connect_or_hold(&mut self, request: Request, now: Time) -> Outcome {
        let outcome = self.connect(request);
        if let Ok(None) = outcome {
            self.held.push(HeldConnect { request, until: now + HOLD });
        }
        outcome
    }

    /// Tries the Connects that are waiting again, and gives up on those that have waited long enough.
    pub(super) fn retry_connects(&mut self, now: Time) {
        for held in std::mem::take(&mut self.held) {
            let Request { index, slot, .. } = held.request;
            match self.connect(held.request) {
                Ok(None) if now < held.until => self.held.push(held),
                Ok(None) => {
                    self.outputs.answer(index, slot, Err(Refusal::temporary(Status::CONNECT_CONTROLLER_BUSY)))
                }
                outcome => self.outputs.answer(index, slot, outcome),
            }
        }
    }

    fn connect(&mut self, request: Request) -> Outcome {
        let connect = Connect::parse(&request.command);
        let index = request.index;
        check_queue(&connect, &self.queues[&index].origin)?;
        let data: ConnectData = request.data.read(0);
        let subsystem = text::nqn(&data.subsystem_nqn).ok_or(malformed(InvalidParameter::SUBSYSTEM_NQN))?;
        // spdk_nvme_perf states no name unless it is given one. No allow-list can hold the empty name.
        let nqn = if data.host_nqn[0] == 0 { Some("") } else { text::nqn(&data.host_nqn) };
        let nqn = nqn.ok_or(malformed(InvalidParameter::HOST_NQN))?.to_owned();
        self.check_tls(index, &nqn, subsystem)?;
        let host = Host { nqn, id: data.host_id };

        let id = if connect.queue_id > 0 {
            data.controller_id.get()
        } else if data.controller_id.get() != CONTROLLER_DYNAMIC {
            return Err(malformed(InvalidParameter::CONTROLLER_ID));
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
    pub(super) fn complete_connect(&mut self, index: ConnectionIndex) -> Result<(), Refusal> {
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
    ) -> Result<Option<u16>, Refusal> {
        let origin = &self.queues[&admin].origin;
        let subsystem = self.catalog.subsystem(nqn).filter(|_| nqn != DISCOVERY_NQN);
        // A host proves its key after Connect.
        match check_access(subsystem.map(|it| &it.access), &origin.listener, &host.nqn, false) {
            _ if nqn == DISCOVERY_NQN => {}
            Err(AccessDenied::NoExport) => {
                log::warn!(listener = origin.listener, host = host.nqn, subsystem = nqn; "host refused: no such export");
                return Err(not_now(InvalidParameter::SUBSYSTEM_NQN));
            }
            Err(_) => {
                log::warn!(listener = origin.listener, host = host.nqn, subsystem = nqn; "host refused: not allowed");
                return Err(Refusal::temporary(Status::CONNECT_INVALID_HOST));
            }
            Ok(()) if subsystem.is_some_and(|it| it.is_settling) => return Ok(None),
            Ok(()) => {}
        }
        let busy = Refusal::temporary(Status::CONNECT_CONTROLLER_BUSY);
        let listener = self.catalog.listener(&origin.listener).ok_or(busy)?;
        let range = self.catalog.controller_ids();
        let (first, count) = (*range.start(), range.len() as u16);
        let after = |id: &u16| Some(first + id.wrapping_sub(first).wrapping_add(1) % count);
        let mut ids = std::iter::successors(after(&self.last_controller_id), after).take(count.into());
        let id = ids.find(|id| !self.controllers.contains_key(id)).ok_or(busy)?;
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

    fn check_target(&mut self, index: ConnectionIndex, target: &ConnectTarget) -> Result<(), Refusal> {
        if target.queue_id == 0 {
            return Ok(());
        }
        if target.subsystem == DISCOVERY_NQN {
            return Err(malformed(InvalidParameter::QUEUE_ID));
        }
        // One answer for every mismatch, which tells a host nothing about other hosts' controllers.
        let listener = &self.queues[&index].origin.listener;
        let is_theirs = |controller: &&mut Controller| {
            controller.nqn() == target.subsystem
                && controller.host == target.host
                && controller.listener.name == *listener
        };
        let controller = self.controllers.get_mut(&target.id).filter(is_theirs);
        let controller = controller.ok_or(not_now(InvalidParameter::CONTROLLER_ID))?;
        if target.queue_id > controller.features.io_queues {
            return Err(not_now(InvalidParameter::QUEUE_ID));
        }
        if !controller.takes_io_queues() || controller.io_queues.contains_key(&target.queue_id) {
            return Err(Refusal::temporary(Status::COMMAND_SEQUENCE_ERROR));
        }
        Ok(())
    }
}

fn check_queue(connect: &Connect, origin: &Origin) -> Result<(), Refusal> {
    let entries_max = origin.request.map_or(QUEUE_ENTRIES_MAX, |request| request.entries);
    if connect.format != 0 {
        Err(Status::CONNECT_INCOMPATIBLE_FORMAT.into())
    } else if connect.queue_id > IO_QUEUES_MAX
        || origin.request.is_some_and(|request| request.queue_id != connect.queue_id)
    {
        Err(malformed(InvalidParameter::QUEUE_ID))
    } else if !(1..entries_max).contains(&connect.sq_size) {
        Err(malformed(InvalidParameter::SQ_SIZE))
    } else {
        Ok(())
    }
}
