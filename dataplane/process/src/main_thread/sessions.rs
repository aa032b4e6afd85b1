//! The table of sessions, whose queue pairs are connected out of band, and control's requests.

use std::collections::HashMap;
use std::os::fd::OwnedFd;

use rocewell_boundary::{Event, Reply, Request, RequestError, RequestId, SessionId};
use rocewell_core::CloseReason;
use rocewell_volume::{RollbackSource, SnapshotPlace};

use super::MainThread;
use super::direct::DirectSession;
use super::rdma_channels::ChannelSession;
use crate::cores::CoreEvent;

pub(super) enum Session {
    Direct(DirectSession),
    Channel(ChannelSession),
    /// A stream that has closed, and holds memory until this many runs have been read.
    Loading(usize),
}

#[derive(Default)]
pub(super) struct Sessions(pub HashMap<SessionId, Session>);

impl Sessions {
    pub fn direct(&mut self, id: SessionId) -> Option<&mut DirectSession> {
        if let Session::Direct(session) = self.0.get_mut(&id)? { Some(session) } else { None }
    }

    pub fn channel(&mut self, id: SessionId) -> Option<&mut ChannelSession> {
        if let Session::Channel(session) = self.0.get_mut(&id)? { Some(session) } else { None }
    }
}

/// `None` if the reply comes later.
pub(super) type Outcome = Result<Option<Reply>, RequestError>;

pub(super) const DONE: Outcome = Ok(Some(Reply::Done));

impl MainThread {
    pub(super) fn handle_request(&mut self, id: RequestId, request: Request, mut descriptors: Vec<OwnedFd>) {
        let outcome = match request {
            Request::Direct(session, request) => self.handle_direct(session, id, request, descriptors.pop()),
            Request::RdmaChannel(session, request) => {
                return self.handle_channel(session, id, request, descriptors);
            }
            Request::Grow { volume, size, overcommit } => self
                .volumes
                .grow(&volume, size, overcommit, id, &self.services)
                .map_err(volume_error)
                .and(Ok(None)),
            Request::Measure => {
                self.volumes.rescan(id);
                self.is_stale = true;
                Ok(None)
            }
            Request::Reopen { volume } => {
                self.volumes.reopen(&volume, self.now);
                self.reconcile();
                DONE
            }
            Request::HandOver { volume } => self.volumes.hand_over(&volume).map_err(volume_error).and(DONE),
            Request::Snapshot { volume, name } => {
                let place = snapshot_place(name, descriptors.pop());
                self.volumes.snapshot(&volume, place, id, &self.services).map_err(volume_error).and(Ok(None))
            }
            Request::Rollback { volume, snapshot, id: rollback } => {
                let image = RollbackSource::Image { snapshot, id: rollback.to_string() };
                let source = descriptors.pop().map_or(image, |file| RollbackSource::File(file.into()));
                self.volumes
                    .roll_back(&volume, source, id, &self.services)
                    .map_err(volume_error)
                    .and(Ok(None))
            }
            Request::Reservation { volume } => self.show_reservation(&volume),
            Request::ClearReservation { volume } => self.clear_reservation(&volume, id),
            Request::Sync => {
                let all = 0..self.services.cores.count();
                self.services.cores.notify_after(all, move || CoreEvent::Synced(id));
                Ok(None)
            }
        };
        self.reply(id, outcome);
    }

    pub(super) fn reply(&mut self, id: RequestId, outcome: Outcome) {
        if let Some(result) = outcome.transpose() {
            self.tell_control(&Event::Reply { id, result });
        }
    }

    /// A direct session is forgotten at once, and an RDMA channel once its memory is free.
    pub(super) fn close_session(&mut self, id: SessionId, reason: CloseReason) {
        let indexes = match self.sessions.0.get(&id) {
            Some(Session::Direct(session)) => session.indexes(),
            Some(Session::Channel(session)) => return self.close(session.index, reason),
            Some(Session::Loading(_)) | None => return,
        };
        self.sessions.0.remove(&id);
        indexes.into_iter().for_each(|index| self.close(index, reason));
    }

    /// A new control takes over the direct sessions that are running. It could not know how far the others had got.
    pub(super) fn hand_sessions_back(&mut self) {
        for id in Vec::from_iter(self.sessions.0.keys().copied()) {
            match self.sessions.direct(id).and_then(|session| session.kept(id)) {
                Some((event, socket)) => self.send_to_control(&event, vec![socket]),
                None => self.close_session(id, CloseReason::SessionEnded),
            }
        }
    }
}

/// A file volume's request comes with a descriptor.
fn snapshot_place(name: String, descriptor: Option<OwnedFd>) -> SnapshotPlace {
    descriptor.map_or(SnapshotPlace::Image(name), |file| SnapshotPlace::File(file.into()))
}

pub(super) fn volume_error(cause: impl ToString) -> RequestError {
    RequestError::Volume(cause.to_string())
}

pub(super) fn ended(reason: impl ToString) -> RequestError {
    RequestError::Ended(reason.to_string())
}

pub(super) fn full(reason: impl ToString) -> RequestError {
    RequestError::Full(reason.to_string())
}
