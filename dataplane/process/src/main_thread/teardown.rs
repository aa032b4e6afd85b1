//! A connection's end: its peer is told, its queue pairs are destroyed, and then its memory goes back.

use rocewell_boundary::{Event, RefusalCode};
use rocewell_core::{CloseReason, ConnectionIndex, TeardownResources};
use rocewell_wire::nvme::rdma::Reject;

use super::refusals::EVICTED;
use super::{MainThread, Stage, logging};
use crate::background::Disposable;
use crate::registry::{ConnectionKind, Entry, State, Teardown};

impl MainThread {
    /// Turns a request away before it has reached a core. Control tells of the sessions that it runs.
    pub(super) fn refuse_connection(&mut self, index: ConnectionIndex, code: RefusalCode, cause: String) {
        if self.registry[index].view.is_unauthenticated() {
            self.refuse_queue(index, code, &cause, Default::default());
        }
        self.reject_connection(index, cause);
    }

    /// Ends a request that never reached a core.
    pub(super) fn reject_connection(&mut self, index: ConnectionIndex, reason: String) {
        if self.registry.reserved(index).is_none() {
            return;
        }
        let entry = &mut self.registry[index];
        let reason = if entry.is_evicted { EVICTED.to_owned() } else { reason };
        log::debug!(listener = entry.view.listener, peer:% = entry.view.peer, reason; "connection abandoned");
        entry.ending = reason.clone();
        let kind = entry.kind();
        if let Some(mut reserved) = self.registry.reserved(index) {
            let endpoint = kind.group().and_then(|group| self.endpoints.get(group));
            endpoint.and_then(|it| it.abandon_direct(index)).into_iter().for_each(|data| reserved.keep(data));
            let teardown = reserved.abandon(self.now);
            self.conclude(index, kind, teardown);
        }
        match kind {
            ConnectionKind::Tcp | ConnectionKind::RdmaChannel(..) => {}
            ConnectionKind::Managed(id) => self.reject(id, Reject::NO_RESOURCES),
            ConnectionKind::Direct(_, session) => self.queue_ended(session, index, false, reason),
        }
    }

    /// The connection has closed. If it `is_whole`, its core has nothing more of it.
    pub(super) fn closed(
        &mut self,
        index: ConnectionIndex,
        reason: CloseReason,
        mut parts: TeardownResources,
        is_whole: bool,
    ) {
        self.disconnect(index);
        let has_drained = reason == CloseReason::Stopping;
        // While the appliance serves, only a direct session's stop drains a connection.
        let reason = if has_drained && self.stage == Stage::Serving { CloseReason::HostLeft } else { reason };
        self.explain_early_close(index, reason);
        let entry = &mut self.registry[index];
        let is_evicted = entry.is_evicted;
        entry.ending = if is_evicted { EVICTED.to_owned() } else { reason.to_string() };
        if let Some(mut socket) = entry.tcp.take() {
            socket.count_in(&self.tcp_counters);
        }
        let kind = entry.kind();
        if is_whole {
            if !entry.view.is_refused {
                logging::closed(&entry.view, reason);
            }
            self.admin.handle_closed(index);
            self.rate_limits.forget(index);
        }
        let Some(State::Placed(placed)) = self.registry.state(index) else {
            unreachable!("only a core reports, and its last report is the whole one")
        };
        if let ConnectionKind::RdmaChannel(..) = kind {
            parts.owners = vec![Box::new(Disposable(Some(parts.owners).filter(|owners| !owners.is_empty())))];
        }
        let teardown = if is_whole { placed.closed(parts, self.now) } else { placed.linger(parts) };
        self.conclude(index, kind, teardown);
        // Its endpoint may have been waiting for this to close.
        self.is_stale |= matches!(
            reason,
            CloseReason::ListenerGone | CloseReason::AccessRevoked | CloseReason::TlsChanged
        );
        if let ConnectionKind::Direct(_, session) = kind {
            self.queue_ended(session, index, has_drained, reason.to_string());
        }
        if is_evicted && kind != ConnectionKind::Tcp {
            self.admit_those_awaiting_room();
        }
    }

    /// Keeps entries free, gives up on reservations that nobody has used, and tries failed teardowns again.
    pub(super) fn sweep_registry(&mut self) {
        self.make_room();
        for index in self.registry.indexes_where(|entry| entry.is_overdue(self.now)) {
            self.refuse_connection(index, RefusalCode::TimedOut, "it was not set up in time".into());
        }
        for index in self.registry.indexes_where(Entry::awaits_retry) {
            let kind = self.registry[index].kind();
            let teardown = match self.registry.state(index) {
                Some(State::Poisoned(poisoned)) => poisoned.retry(self.now),
                Some(State::Placed(placed)) => placed.linger(TeardownResources::default()),
                Some(State::Reserved(_)) | None => continue,
            };
            self.conclude(index, kind, teardown);
        }
    }

    fn conclude(&mut self, index: ConnectionIndex, kind: ConnectionKind, Teardown { freed, gone }: Teardown) {
        if let ConnectionKind::RdmaChannel(_, session) = kind {
            let reason = gone.as_ref().map_or_else(|| &self.registry[index].ending, |(_, reason)| reason);
            self.channel_ended(session, reason.clone(), gone.is_some());
        }
        if let Some((route, held)) = freed {
            self.services.cores.send(route.core, |core| {
                held.into_iter().for_each(|held| core.resources().release(held));
                core.resources().publish_pools();
            });
        }
        match gone {
            Some((view, reason)) => self.tell_control(&Event::Closed {
                connection: view.id,
                reason: (!view.is_refused).then_some(reason),
            }),
            None => {
                logging::poisoned(&self.registry[index].report());
                self.describe(index);
            }
        }
    }

    fn disconnect(&mut self, index: ConnectionIndex) {
        if let ConnectionKind::Managed((group, id)) = self.registry[index].kind() {
            self.endpoints.get(group).into_iter().for_each(|endpoint| endpoint.manager().disconnect(id));
        }
    }

    pub(super) fn disconnect_all(&mut self) {
        self.registry.indexes_where(|_| true).into_iter().for_each(|index| self.disconnect(index));
    }
}
