//! The dataplane's half of direct sessions. Each core of a session is a queue, and an entry in the registry.

use std::collections::BTreeSet;
use std::os::fd::OwnedFd;

use rocewell_auth::{AccessDenied, check_access};
use rocewell_block::admin::Origin;
use rocewell_block::limits::{IO_QUEUES_MAX, QUEUE_ENTRIES_MAX, TRANSFER_MAX};
use rocewell_block::rdma::DirectParameters;
use rocewell_block::{Attachment, QueueCommand};
use rocewell_boundary::{
    ConnectionView, DIRECT_CORES_MAX, DIRECT_TASKS_MAX, DirectRequest, DirectSpec, DirectVolume, Event,
    ListenerState, Protocol, Reply, RequestError, RequestId, SessionId, Transport,
};
use rocewell_core::{CloseReason, ConnectionIndex};
use rocewell_fabric::FabricError;
use rocewell_fabric::handshake::{self, HandshakeError};
use rocewell_volume::reservation::Access;
use rocewell_volume::{Role as VolumeRole, VolumeId};
use rocewell_wire::blob::MemoryBlob;
use rocewell_wire::claim::Claim;
use rocewell_wire::direct::{Role, feature};

use super::sessions::{DONE, Outcome, Session, ended, full};
use super::{MainThread, Stage, logging};
use crate::cores::{CoreEvent, GroupCommand};
use crate::endpoint::{AdmitError, DirectQueue};
use crate::registry::ConnectionKind;
use crate::volumes::FlushReason;

const _: () = assert!(DIRECT_TASKS_MAX <= QUEUE_ENTRIES_MAX && DIRECT_CORES_MAX <= IO_QUEUES_MAX);

pub(super) struct DirectSession {
    /// With the export and the NSID that it was given.
    spec: DirectSpec,
    grant: Grant,
    /// Its client was told that the volume has no cache, and is not told if it gets one.
    writes_through: bool,
    /// By context index. A queue that has closed is `None`.
    queues: Vec<Option<(ConnectionIndex, DirectQueue)>>,
    /// From the start to the stop, so that the session outlives a crash of control.
    socket: Option<OwnedFd>,
    /// Whether control has been told that it started.
    is_started: bool,
    is_stopping: bool,
    /// The latest. A start and a stop are answered later.
    request: RequestId,
}

/// What a caller may reach.
#[derive(Clone, PartialEq, Eq)]
struct Grant {
    nqn: String,
    id: VolumeId,
    volume: DirectVolume,
    /// A direct session has no way to register.
    access: Access,
}

impl DirectSession {
    pub fn indexes(&self) -> Vec<ConnectionIndex> {
        self.queues.iter().flatten().map(|(index, _)| *index).collect()
    }

    /// For a new control, if it is running.
    pub fn kept(&self, session: SessionId) -> Option<(Event, OwnedFd)> {
        let socket = self.socket.as_ref().filter(|_| self.is_started)?.try_clone().ok()?;
        let DirectSpec { ref listener, peer, .. } = self.spec;
        Some((Event::SessionKept { session, listener: listener.clone(), peer }, socket))
    }
}

impl MainThread {
    pub(super) fn handle_direct(
        &mut self,
        id: SessionId,
        request_id: RequestId,
        request: DirectRequest,
        socket: Option<OwnedFd>,
    ) -> Outcome {
        if self.stage != Stage::Serving {
            return Err(ended(CloseReason::Stopping));
        }
        self.sessions.direct(id).into_iter().for_each(|session| session.request = request_id);
        match request {
            DirectRequest::Open(spec) => self.open_session(id, request_id, spec),
            // Control has been told that it ended.
            _ if self.sessions.direct(id).is_none() => Ok(None),
            DirectRequest::Query => Ok(Some(Reply::Volume(self.session(id).grant.volume))),
            DirectRequest::Init { tasks, cpus, memory } => self.reserve_queues(id, tasks, &cpus, &memory),
            DirectRequest::Connect { context, is_control, blob } => {
                self.connect_queue(id, context, if is_control { Role::Control } else { Role::Data }, &blob)
            }
            DirectRequest::Start => self.start_session(id, socket),
            DirectRequest::Stop => self.stop_session(id),
        }
    }

    fn session(&mut self, id: SessionId) -> &mut DirectSession {
        self.sessions.direct(id).expect("it exists")
    }

    /// The same check lets a caller in, and cuts it off later.
    fn grant(&self, spec: &DirectSpec) -> Result<Grant, RequestError> {
        let listener = self.listener_spec(&spec.listener);
        let listener = listener.filter(|listener| matches!(listener.transport, Transport::Direct { .. }));
        let listener = listener.ok_or_else(|| ended(CloseReason::ListenerGone))?;
        let wanted = Some(&spec.export).filter(|name| !name.is_empty()).or(listener.default_export.as_ref());
        let export = self.desired.exports.iter().find(|it| [Some(&it.nqn), Some(&it.name)].contains(&wanted));
        if self.desired.tls_hosts.contains_key(&spec.host) {
            return Err(RequestError::TlsRequired(spec.host.clone()));
        }
        let lacks_proof = !spec.is_proven && self.desired.keys.contains_key(&spec.host);
        let allowed = check_access(export.map(|it| &it.access), &listener.name, &spec.host, lacks_proof);
        allowed.map_err(|denied| match denied {
            AccessDenied::Unauthenticated => RequestError::Unauthenticated(spec.host.clone()),
            AccessDenied::NoExport => {
                wanted.cloned().map_or(RequestError::NoDefaultExport, RequestError::NoExport)
            }
            AccessDenied::HostNotAllowed => RequestError::HostNotAllowed(spec.host.clone()),
        })?;
        let export = export.expect("the host may use it");
        let namespaces = export.namespaces.iter().filter(|each| [0, each.nsid].contains(&spec.nsid));
        let namespace = namespaces.min_by_key(|each| each.nsid).ok_or(RequestError::NoVolume)?;
        let is_withheld =
            namespace.is_inaccessible || self.volumes.reservation_damage(&namespace.volume).is_some();
        let served = match self.volumes.served(&namespace.volume).filter(|_| !is_withheld) {
            Some(served) if served.role() == VolumeRole::Owner => served,
            _ if self.volumes.is_starting(&namespace.volume, self.now) => return Err(RequestError::Opening),
            Some(_) => return Err(RequestError::NotOwner),
            None => return Err(RequestError::Offline),
        };
        if self.endpoints.open_group(spec.local).is_none() {
            let is_opening = self.endpoints.state_of(listener) == ListenerState::Opening;
            return Err(if is_opening { RequestError::Opening } else { RequestError::NoFabric(spec.local) });
        }
        let has_inline_writes = spec.features & feature::INLINE_WRITES != 0;
        let uuid = self.volumes.uuid(&namespace.volume).expect("it is served");
        let volume = DirectVolume {
            nsid: namespace.nsid,
            size: served.size,
            block_size: served.volume.block_size(),
            read_only: served.volume.read_only() || namespace.read_only,
            transfer_max: TRANSFER_MAX / served.volume.block_size() * served.volume.block_size(),
            inline_max: if has_inline_writes { listener.in_capsule_size } else { 0 },
            uuid: uuid.into_bytes(),
            has_cache: served.volume.has_volatile_cache(),
            instance: self.admin.instance(),
        };
        let access = self.admin.unregistered_access(uuid.as_bytes());
        Ok(Grant { nqn: export.nqn.clone(), id: served.id, volume, access })
    }

    fn open_session(&mut self, id: SessionId, request: RequestId, spec: DirectSpec) -> Outcome {
        let grant = self.grant(&spec)?;
        if spec.claim.is_some_and(|claim| !self.admin.supersede(&spec.host, Claim::from_words(claim))) {
            self.pass_on_admin_outputs();
            // Control asks again.
            return Err(RequestError::Opening);
        }
        let writes_through = spec.claim.is_some() && !grant.volume.has_cache;
        let (volume, spec) =
            (grant.volume, DirectSpec { export: grant.nqn.clone(), nsid: grant.volume.nsid, ..spec });
        let session = DirectSession {
            spec,
            grant,
            writes_through,
            queues: Vec::new(),
            socket: None,
            is_started: false,
            is_stopping: false,
            request,
        };
        self.sessions.0.insert(id, Session::Direct(session));
        Ok(Some(Reply::Volume(volume)))
    }

    fn reserve_queues(&mut self, id: SessionId, tasks: u16, cpus: &[usize], memory: &[u8]) -> Outcome {
        let memory = MemoryBlob::parse(memory);
        let memory =
            memory.map_err(|error| RequestError::Invalid(format!("the memory blob is unusable: {error}")))?;
        let until = self.reservation_deadline();
        let DirectSession { spec, grant, .. } = self.sessions.direct(id).expect("it exists");
        let DirectVolume { block_size, inline_max, .. } = grant.volume;
        let parameters = DirectParameters { tasks, memory, block_size, features: spec.features, inline_max };
        let group = self.endpoints.open_group(spec.local).ok_or(RequestError::NoFabric(spec.local))?;
        self.registry.has_room_for(cpus.len(), ConnectionKind::Direct(group, id)).map_err(full)?;
        let mut queues = Vec::new();
        for (queue_id, &cpu) in (1..).zip(cpus) {
            let view = ConnectionView {
                core: cpu,
                queue: Some(queue_id),
                host: Some(spec.host.clone()),
                subsystem: Some(grant.nqn.clone()),
                ..ConnectionView::new(Protocol::Direct, spec.listener.clone(), spec.peer)
            };
            let origin =
                Origin { listener: spec.listener.clone(), local: spec.local, request: None, tls: None };
            let index = self.registry.reserve(view, origin, ConnectionKind::Direct(group, id), until);
            let core = self.services.cores.index_of(cpu).expect("control has the same settings");
            queues.push(Some((index.expect("there was room"), DirectQueue { core, queue_id, parameters })));
        }
        self.session(id).queues = queues;
        self.session(id).indexes().into_iter().for_each(|index| self.describe(index));
        DONE
    }

    fn connect_queue(&mut self, id: SessionId, context: u32, role: Role, blob: &[u8]) -> Outcome {
        let session = self.sessions.direct(id).expect("it exists");
        let peer = handshake::read_blob(blob, session.spec.peer.ip());
        let peer = peer.map_err(|error| RequestError::Invalid(error.to_string()))?;
        if role == Role::Data && peer.reads.responder == 0 {
            return Err(RequestError::Invalid(
                "a data queue pair must be able to answer at least one READ".into(),
            ));
        }
        let queue = session.queues.get(context as usize).copied().flatten();
        let (index, queue) = queue.expect("control has checked the index");
        let endpoint = self.registry[index].kind().group().and_then(|group| self.endpoints.get(group));
        let endpoint = endpoint.ok_or(RequestError::NoFabric(session.spec.local))?;
        let reserved = self.registry.reserved(index).expect("control has checked the order");
        let blob = match endpoint.connect_direct(reserved, &queue, role, &peer, &mut self.services.cores) {
            Ok(blob) => blob,
            Err(AdmitError::Handshake(
                error @ (HandshakeError::Retired | HandshakeError::Fabric(FabricError::Invalid(_))),
            )) => return Err(RequestError::Invalid(error.to_string())),
            Err(AdmitError::Handshake(error)) => return Err(RequestError::Setup(error.to_string())),
            // The queue has lost its data queue pair too.
            Err(error) => {
                self.end_session(id, RequestError::Setup(error.to_string()), CloseReason::SessionEnded);
                return Ok(None);
            }
        };
        if role == Role::Control {
            self.placed(index);
        }
        self.describe(index);
        Ok(Some(Reply::QueuePair { blob, put_buffer: None }))
    }

    fn start_session(&mut self, id: SessionId, socket: Option<OwnedFd>) -> Outcome {
        let session = self.session(id);
        session.socket =
            Some(socket.ok_or(RequestError::Setup("the dataplane is out of descriptors".into()))?);
        let cores: BTreeSet<_> = session.queues.iter().flatten().map(|(_, queue)| queue.core).collect();
        session.indexes().into_iter().for_each(|index| logging::connected(&self.registry[index].view));
        let (indexes, DirectSpec { host, claim, .. }) =
            (self.session(id).indexes(), self.session(id).spec.clone());
        if let Some(claim) = claim.map(Claim::from_words) {
            indexes.into_iter().for_each(|index| self.admin.handle_claimed(index, &host, claim));
        }
        self.attach_volume(id);
        self.services.cores.notify_after(cores, move || CoreEvent::SessionStarted(id));
        Ok(None)
    }

    pub(super) fn session_started(&mut self, session: SessionId) {
        let Some(started) = self.sessions.direct(session) else { return };
        started.is_started = true;
        let request = started.request;
        self.reply(request, DONE);
    }

    fn stop_session(&mut self, id: SessionId) -> Outcome {
        let session = self.session(id);
        (session.is_stopping, session.socket) = (true, None);
        session.indexes().into_iter().for_each(|index| self.drain(index));
        Ok(None)
    }

    /// A queue that fails takes its session with it. One that has drained waits for the others.
    pub(super) fn queue_ended(
        &mut self,
        id: SessionId,
        index: ConnectionIndex,
        has_drained: bool,
        reason: String,
    ) {
        let Some(session) = self.sessions.direct(id) else { return };
        if session.queues.iter_mut().find_map(|queue| queue.take_if(|(own, _)| *own == index)).is_none() {
            return;
        }
        match (has_drained, session.indexes().is_empty()) {
            (true, false) => {}
            (true, true) if session.is_stopping => {
                self.volumes.flush(FlushReason::StopSession(id), &[session.grant.id])
            }
            _ => self.end_session(id, ended(reason), CloseReason::SessionEnded),
        }
    }

    pub(super) fn session_flushed(&mut self, id: SessionId, is_durable: bool) {
        let Some(&mut DirectSession { request, .. }) = self.sessions.direct(id) else { return };
        if is_durable {
            return self.reply(request, DONE);
        }
        self.end_session(id, ended("the volume's cache could not be flushed"), CloseReason::SessionEnded);
    }

    fn end_session(&mut self, session: SessionId, cause: RequestError, reason: CloseReason) {
        self.tell_control(&Event::SessionEnded { session, cause });
        self.close_session(session, reason);
    }

    /// Cuts off the sessions that have lost their access, and tells the rest if their volume has grown, or been reserved.
    pub(super) fn review_sessions(&mut self) {
        for id in Vec::from_iter(self.sessions.0.keys().copied()) {
            let Some(DirectSession { spec, .. }) = self.sessions.direct(id) else { continue };
            spec.is_proven &= self.desired.keys.contains_key(&spec.host);
            let spec = spec.clone();
            let (verdict, session) = (self.grant(&spec), self.session(id));
            match verdict {
                Ok(grant) if grant == session.grant => {}
                Ok(grant) if grant.id == session.grant.id => {
                    session.grant = grant;
                    if session.socket.is_some() || session.is_stopping {
                        self.attach_volume(id);
                    }
                }
                Ok(_) => self.end_session(id, RequestError::NoVolume, CloseReason::AccessRevoked),
                Err(cause) => self.end_session(id, cause, CloseReason::AccessRevoked),
            }
        }
    }

    fn attach_volume(&mut self, id: SessionId) {
        let session = self.session(id);
        let Grant { id: volume, volume: DirectVolume { size, read_only, .. }, access, .. } = session.grant;
        let write_through = session.writes_through;
        for index in session.indexes() {
            let attachment =
                Attachment { write_through, ..Attachment::direct(volume, size, read_only, access) };
            self.command(index, GroupCommand::Queue(QueueCommand::Attach(attachment)));
        }
    }
}
