//! The reservation commands, and the two features that go with them.

use rocewell_core::limits::ADMIN_BUFFERS;
use rocewell_engine::Span;
use rocewell_volume::reservation::{Change, Kind};
use rocewell_wire::nvme::fabrics::CONTROLLER_DYNAMIC;
use rocewell_wire::nvme::feature::{self, capability, select};
use rocewell_wire::nvme::opcode::nvm;
use rocewell_wire::nvme::reservation::{
    Fields, Report, ReportEntry, ReportHeader, acquire, persistence, register, release,
};
use rocewell_wire::nvme::{Command, NSID_ALL, Status};
use zerocopy::IntoBytes;

use super::{HostChange, Uuid};
use crate::admin::{AdminPlane, NamespaceEntry, Outcome, Refusal, Request};

impl AdminPlane {
    /// Any command that an I/O queue has forwarded, but for authentication.
    pub(in crate::admin) fn execute_reservation(&mut self, id: u16, request: Request) -> Outcome {
        let Request { index, command, data, .. } = request;
        if !self.controllers.get(&id).is_some_and(|it| it.io_queues.values().any(|own| *own == index)) {
            return Err(Refusal::temporary(Status::ABORTED_QUEUE_DELETED));
        }
        if command.opcode == nvm::RESERVATION_REPORT {
            return self.report(self.namespace(id, command.nsid.get())?.uuid, &command, data);
        }
        let (change, aborts) = parse(&command, data)?;
        self.change(id, &[command.nsid.get()], request, (change, aborts))
    }

    pub(in crate::admin) fn get_reservation_feature(&self, id: u16, command: &Command) -> Outcome {
        let nsid = command.nsid.get();
        let value = match command.feature_select() {
            select::CAPABILITIES => capability::PER_NAMESPACE | capability::CHANGEABLE,
            _ if nsid == NSID_ALL => return Err(Status::INVALID_FIELD.into()),
            select::DEFAULT | select::SAVED => self.namespace(id, nsid).map(|_| 0)?,
            select::CURRENT if command.feature() == feature::RESERVATION_PERSISTENCE => {
                self.reservation(&self.namespace(id, nsid)?.uuid).persists.into()
            }
            select::CURRENT => {
                self.namespace(id, nsid).map(|_| self.controllers[&id].notices.mask(nsid))?.into()
            }
            _ => return Err(Status::INVALID_FIELD.into()),
        };
        Ok(Some(value.into()))
    }

    pub(in crate::admin) fn set_reservation_feature(&mut self, id: u16, request: Request) -> Outcome {
        let (nsid, value) = (request.command.nsid.get(), request.command.cdw11.get());
        if request.command.feature_saves() {
            return Err(Status::FEATURE_NOT_SAVEABLE.into());
        }
        if request.command.feature() == feature::RESERVATION_PERSISTENCE {
            let nsids = if nsid == NSID_ALL { self.writable_nsids(id) } else { vec![nsid] };
            return self.change(id, &nsids, request, (Change::Persist(value & 1 == 1), false));
        }
        if nsid != NSID_ALL {
            self.namespace(id, nsid)?;
        }
        self.controllers.get_mut(&id).expect("it has asked").notices.set_mask(nsid, value as u8);
        Ok(Some(0))
    }

    /// Whatever a reservation leaves the host of it.
    fn namespace(&self, id: u16, nsid: u32) -> Result<&NamespaceEntry, Refusal> {
        let controller = &self.controllers[&id];
        let subsystem = self.catalog.subsystem(controller.nqn()).ok_or(Status::INVALID_NAMESPACE)?;
        let shown = controller.namespaces.get(nsid.wrapping_sub(1) as usize);
        match (shown, subsystem.namespaces.get(&nsid)) {
            (None | Some(Err(Status::INVALID_NAMESPACE)), _) | (_, None) => {
                Err(Status::INVALID_NAMESPACE.into())
            }
            (Some(Ok(_)), Some(entry)) if !subsystem.inaccessible.contains(&nsid) => Ok(entry),
            _ => Err(Refusal::temporary(Status::ANA_INACCESSIBLE)),
        }
    }

    fn writable_nsids(&self, id: u16) -> Vec<u32> {
        let namespaces =
            self.catalog.subsystem(self.controllers[&id].nqn()).into_iter().flat_map(|it| &it.namespaces);
        namespaces.filter(|(_, entry)| !entry.read_only).map(|(nsid, _)| *nsid).collect()
    }

    fn change(
        &mut self,
        id: u16,
        nsids: &[u32],
        request: Request,
        (change, aborts): (Change, bool),
    ) -> Outcome {
        // A host that may only read must not keep others from writing, or lift their fence.
        let uuid = |nsid: &u32| match self.namespace(id, *nsid)? {
            NamespaceEntry { read_only: true, .. } => Err(Refusal::from(Status::WRITE_PROTECTED)),
            entry => Ok(entry.uuid),
        };
        let (rest, host) =
            (nsids.iter().map(uuid).collect::<Result<_, _>>()?, self.controllers[&id].host.clone());
        // All hosts without an id would pass for one.
        if host.id == [0; 16] {
            return Err(Status::HOST_ID_NOT_INITIALIZED.into());
        }
        self.go_on(
            HostChange { host, change, aborts, slot: Some((request.index, request.slot)), rest },
            Ok(()),
        );
        Ok(None)
    }

    fn report(&self, uuid: Uuid, command: &Command, data: Span) -> Outcome {
        let Report { length, is_extended } = Report::parse(command);
        if !is_extended {
            return Err(Status::HOST_ID_INCONSISTENT.into());
        }
        if length != data.len() as u64 {
            return Err(Status::SGL_LENGTH_INVALID.into());
        }
        let state = self.reservation(&uuid);
        let header = ReportHeader {
            generation: state.generation.into(),
            kind: state.kind.map_or(0, |kind| kind as u8),
            entries: (state.registrants.len() as u16).into(),
            persists: state.persists.into(),
            ..ReportHeader::default()
        };
        let mut whole = header.as_bytes().to_vec();
        for registrant in &state.registrants {
            let entry = ReportEntry {
                // A registration outlives its host's controllers, and may be another gateway's. nvmet says the same.
                controller_id: CONTROLLER_DYNAMIC.into(),
                is_holder: registrant.is_holder.into(),
                key: registrant.key.into(),
                host_id: registrant.host_id.into_bytes(),
                ..ReportEntry::default()
            };
            whole.extend(entry.as_bytes());
        }
        data.write(0, &whole[..whole.len().min(data.len())]);
        Ok(Some(0))
    }
}

/// With whether it aborts its victims' commands.
fn parse(command: &Command, data: Span) -> Result<(Change, bool), Status> {
    // It keeps its buffer while it waits, and large ones are few.
    if data.len() > ADMIN_BUFFERS[0].size {
        return Err(Status::SGL_LENGTH_INVALID);
    }
    let Fields { action, ignores_key, kind, persistence } = Fields::parse(command);
    let key_at = |place: usize| {
        data.get(place * 8, 8).map(|key| u64::from_le_bytes(key.read(0))).ok_or(Status::SGL_LENGTH_INVALID)
    };
    let (key, kind) = (key_at(0)?, Kind::from_number(kind).ok_or(Status::INVALID_FIELD));
    let persists = match persistence {
        persistence::UNCHANGED => Ok(None),
        persistence::OFF | persistence::ON => Ok(Some(persistence == persistence::ON)),
        _ => Err(Status::INVALID_FIELD),
    };
    let checked = Some(key).filter(|_| !ignores_key);
    let change = match (command.opcode, action) {
        (nvm::RESERVATION_REGISTER, register::REGISTER) => {
            Change::Register { new_key: key_at(1)?, ignores_key, persists: persists? }
        }
        (nvm::RESERVATION_REGISTER, register::UNREGISTER) => {
            Change::Unregister { key: checked, persists: persists? }
        }
        (nvm::RESERVATION_REGISTER, register::REPLACE) => {
            Change::Replace { key: checked, new_key: key_at(1)?, persists: persists? }
        }
        _ if ignores_key => return Err(Status::INVALID_FIELD),
        (nvm::RESERVATION_ACQUIRE, acquire::ACQUIRE) => Change::Acquire { key, kind: kind? },
        (nvm::RESERVATION_ACQUIRE, acquire::PREEMPT | acquire::PREEMPT_AND_ABORT) => {
            let preempt = Change::Preempt { key, kind: kind?, victim: key_at(1)? };
            return Ok((preempt, action == acquire::PREEMPT_AND_ABORT));
        }
        (nvm::RESERVATION_RELEASE, release::RELEASE) => Change::Release { key, kind: kind? },
        (nvm::RESERVATION_RELEASE, release::CLEAR) => Change::Clear { key },
        _ => return Err(Status::INVALID_FIELD),
    };
    Ok((change, false))
}
