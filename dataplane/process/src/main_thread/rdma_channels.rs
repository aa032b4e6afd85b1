//! The dataplane's half of RDMA channels. Each is an entry in the registry.

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;

use rocewell_block::admin::Origin;
use rocewell_boundary::{
    ConnectionState, ConnectionView, Event, Protocol, RdmaChannelKind, RdmaChannelRequest, RdmaChannelSpec,
    Reply, RequestError, RequestId, SessionId, Transfer,
};
use rocewell_core::{CloseReason, ConnectionIndex};
use rocewell_digest::{Algorithm, Digester, Digests};
use rocewell_engine::Time;
use rocewell_fabric::FabricError;
use rocewell_fabric::handshake::{self, HandshakeError};
use rocewell_transfer::{Job, JobError};
use rustix::fs::{AtFlags, StatxFlags, makedev, statx};

use super::sessions::{DONE, Outcome, Session, ended, full};
use super::streams::Stream;
use super::{JobEvent, MainThread, Stage, logging};
use crate::background::{Disposable, dispose};
use crate::cores::GroupCommand;
use crate::endpoint::{AdmitError, StageResult, UnconnectedChannel};
use crate::registry::ConnectionKind;

const DIGEST_CHUNK_BYTES: usize = 256 << 10;

pub(super) struct ChannelSession {
    pub index: ConnectionIndex,
    psn: u32,
    /// From when it is opened until it is connected.
    unconnected: Disposable<Box<dyn UnconnectedChannel>>,
    pub stream: Option<Stream>,
}

impl MainThread {
    pub(super) fn handle_channel(
        &mut self,
        id: SessionId,
        request_id: RequestId,
        request: RdmaChannelRequest,
        mut files: Vec<OwnedFd>,
    ) {
        let is_setup = matches!(request, RdmaChannelRequest::Open(_) | RdmaChannelRequest::Connect { .. });
        let outcome = match (request, self.sessions.channel(id).map(|session| session.index)) {
            _ if self.stage != Stage::Serving => Err(ended(CloseReason::Stopping)),
            (RdmaChannelRequest::Open(spec), _) => self.open_channel(id, request_id, spec),
            (_, None) => Err(ended("it has been closed")),
            (RdmaChannelRequest::Connect { blob }, _) => self.connect_channel(id, &blob),
            (RdmaChannelRequest::Transfer(transfer), Some(index)) => {
                self.start_transfer(index, request_id, transfer, files.pop())
            }
            (RdmaChannelRequest::Listen, _) => Ok(self.listen(id, request_id)),
            (RdmaChannelRequest::SendRun(spec), _) => self.load_run(id, request_id, spec, files),
        };
        if is_setup { self.reply_to_setup(id, request_id, outcome) } else { self.reply(request_id, outcome) }
    }

    /// A channel whose set-up fails is of no use.
    fn reply_to_setup(&mut self, session: SessionId, request: RequestId, outcome: Outcome) {
        let failure = outcome.as_ref().err().map(|error| match error {
            RequestError::Ended(reason) => reason.clone(),
            error => error.to_string(),
        });
        self.reply(request, outcome);
        let Some(reason) = failure else { return };
        match self.sessions.channel(session) {
            Some(&mut ChannelSession { index, .. }) => self.reject_connection(index, reason),
            None => self.tell_control(&Event::RdmaChannelFreed { session }),
        }
    }

    fn open_channel(&mut self, id: SessionId, request: RequestId, spec: RdmaChannelSpec) -> Outcome {
        let RdmaChannelSpec { listener, peer, local, cpu, host, psn, kind } = spec;
        let group = self.endpoints.open_group(local).ok_or(RequestError::NoFabric(local))?;
        let core = self.services.cores.index_of(cpu).expect("control has the same settings");
        let stager = self.endpoints.get(group).expect("it is open").stager(core, kind);
        let protocol = match kind {
            RdmaChannelKind::Objects | RdmaChannelKind::PutBuffer(_) => Protocol::S3,
            RdmaChannelKind::Echo => Protocol::Rpc,
            RdmaChannelKind::Stream => Protocol::Arrow,
        };
        let mut view = ConnectionView::new(protocol, listener.clone(), peer);
        (view.core, view.host) = (cpu, Some(host));
        let origin = Origin { listener, local, request: None, tls: None };
        // Control gives it up if the peer never goes on.
        let index = self.registry.reserve(view, origin, ConnectionKind::RdmaChannel(group, id), Time::NEVER);
        let index = index.map_err(full)?;
        let session = ChannelSession { index, psn, unconnected: Disposable(None), stream: None };
        self.sessions.0.insert(id, Session::Channel(session));
        self.describe(index);
        self.background.run(move || JobEvent::Staged(id, request, stager())).map_err(full)?;
        Ok(None)
    }

    pub(super) fn staged(&mut self, id: SessionId, request: RequestId, staged: StageResult) {
        let Some(session) = self.sessions.channel(id) else { return dispose(staged) };
        let Some(entry) = self.registry.reserved(session.index) else { return dispose(staged) };
        let opened = staged
            .map_err(AdmitError::from)
            .and_then(|channel| session.unconnected.0.insert(channel).preconnect(entry, session.psn));
        self.reply_to_setup(id, request, opened.map(Some).map_err(setup_error));
    }

    fn connect_channel(&mut self, id: SessionId, blob: &[u8]) -> Outcome {
        let peer = handshake::read_any_blob(blob).map_err(|error| setup_error(error.into()))?;
        let session = self.sessions.channel(id).expect("it exists");
        let index = session.index;
        let unready = || ended("it is not waiting to be connected");
        let entry = self.registry.reserved(index).ok_or_else(unready)?;
        let channel = session.unconnected.0.take().ok_or_else(unready)?;
        let lender = channel.connect(entry, &peer, &mut self.services.cores).map_err(setup_error)?;
        session.stream = lender.map(Stream::new);
        self.placed(index);
        logging::connected(&self.registry[index].view);
        self.describe(index);
        DONE
    }

    fn start_transfer(
        &mut self,
        index: ConnectionIndex,
        request: RequestId,
        Transfer { offset, length, direction, digest }: Transfer,
        file: Option<OwnedFd>,
    ) -> Outcome {
        let file = file.ok_or_else(|| full("the dataplane is out of descriptors"))?;
        if self.registry[index].state() != ConnectionState::Live {
            return Err(ended("it is not connected"));
        }
        // It does not wait for a server.
        let found = statx(&file, "", AtFlags::EMPTY_PATH | AtFlags::STATX_DONT_SYNC, StatxFlags::empty());
        let filesystem = found.map_or(0, |found| makedev(found.stx_dev_major, found.stx_dev_minor));
        let job = Job::new((file.into(), filesystem), offset, length, direction, (request, digest));
        self.command(index, GroupCommand::Job(job));
        Ok(None)
    }

    pub(super) fn job_returned(&mut self, job: Box<Job>) {
        let (request, digest) = job.cookie;
        let outcome = match (job.outcome, digest) {
            (Ok(()), Some(algorithm)) => {
                let digest = move || JobEvent::Digested(request, digest_of(&job.file, job.length, algorithm));
                let started = self.background.run(digest);
                return self.reply(request, started.map(|()| None).map_err(full));
            }
            (Ok(()), None) => {
                // Control keeps the body from being deleted until it is answered, so this close frees nothing.
                drop(job);
                return self.reply(request, DONE);
            }
            (Err(JobError::Disk(errno)), _) => Err(RequestError::Disk(errno)),
            (Err(fault @ JobError::Crowded), _) => Err(full(fault)),
            // The peer may take its buffer back on any answer, but nothing of this job has touched that.
            (Err(fault @ JobError::Closed), _) => Err(ended(fault)),
        };
        self.reply(request, outcome);
        dispose(job);
    }

    pub(super) fn digested(&mut self, request: RequestId, digests: io::Result<Digests>) {
        let failed = |error: io::Error| RequestError::Disk(error.raw_os_error().unwrap_or(libc::EIO));
        self.reply(request, digests.map(Reply::Digests).map(Some).map_err(failed));
    }

    /// For one whose queue pair has been destroyed, or has at least stopped.
    pub(super) fn channel_ended(&mut self, session: SessionId, reason: String, is_freed: bool) {
        self.tell_control(&Event::SessionEnded { session, cause: ended(reason) });
        if is_freed
            && let Some(Session::Channel(ChannelSession { stream, .. })) = self.sessions.0.remove(&session)
        {
            self.free_after_loads(session, stream.as_ref().map_or(0, |stream| stream.loads));
            drop(Disposable(stream));
        }
    }

    /// For one that has closed, and has left the table.
    pub(super) fn free_after_loads(&mut self, session: SessionId, loads: usize) {
        match loads {
            0 => self.tell_control(&Event::RdmaChannelFreed { session }),
            _ => drop(self.sessions.0.insert(session, Session::Loading(loads))),
        }
    }
}

/// MD5 is far too slow for a polling core, so a body is read back from the page cache instead.
fn digest_of(file: &File, length: u64, algorithm: Algorithm) -> io::Result<Digests> {
    let (mut digester, mut chunk) =
        (Digester::new(algorithm), vec![0; DIGEST_CHUNK_BYTES.min(length as usize)]);
    for offset in (0..length).step_by(DIGEST_CHUNK_BYTES) {
        let chunk = &mut chunk[..DIGEST_CHUNK_BYTES.min((length - offset) as usize)];
        file.read_exact_at(chunk, offset)?;
        digester.update(chunk);
    }
    Ok(digester.finish())
}

fn setup_error(error: AdmitError) -> RequestError {
    match error {
        AdmitError::Handshake(HandshakeError::Blob(_) | HandshakeError::Fabric(FabricError::Invalid(_))) => {
            RequestError::Invalid(error.to_string())
        }
        error => full(error),
    }
}
