//! What cores and background jobs tell the main thread.

use std::cell::LazyCell;

use rocewell_block::QueueEvent;
use rocewell_block::admin::{Request, Usage};
use rocewell_boundary::{Event, Hugepages, Reply, RequestId, SessionId};
use rocewell_core::{ConnectionEvent, ConnectionIndex};
use rocewell_digest::Digests;
use rocewell_engine::{CounterSet, Scope, StatsRegion};
use rocewell_transfer::services::{Run, StreamEvent};
use rocewell_volume::VolumeCounter;

use super::sessions::{DONE, volume_error};
use super::{BATCH, MainThread};
use crate::background::dispose;
use crate::cores::{CoreEvent, ProtocolEvent};
use crate::endpoint::{EndpointEvent, StageResult};
use crate::volumes::{FlushReason, OpenResult, VolumeEvent};

/// From a background job.
pub(super) enum JobEvent {
    Volume(VolumeEvent),
    Endpoint(EndpointEvent),
    Staged(SessionId, RequestId, StageResult),
    Digested(RequestId, std::io::Result<Digests>),
    Loaded(Box<Run>),
}

impl MainThread {
    /// Returns whether there were any.
    pub(super) fn poll_events(&mut self) -> bool {
        for turn in 0..BATCH {
            let from_core = self.core_events.receive().map(|event| self.handle_core_event(event));
            let from_job = self.job_events.receive().map(|event| self.handle_job_event(event));
            if from_core.or(from_job).is_none() {
                return turn > 0;
            }
        }
        true
    }

    fn handle_core_event(&mut self, event: CoreEvent) {
        use CoreEvent::{Attached, Connection, Probed, ReservationEnforced, SessionStarted};
        self.is_stale |= !matches!(
            event,
            Connection(..) | Attached(_) | SessionStarted(_) | Probed | ReservationEnforced(_)
        );
        match event {
            Connection(index, event) => self.handle_connection_event(index, event),
            Attached(index) => self.accept(index),
            Probed => self.probed(),
            SessionStarted(session) => self.session_started(session),
            ReservationEnforced(uuid) => {
                self.admin.handle_enforced(uuid.into_bytes(), Ok(()));
                self.pass_on_admin_outputs();
            }
            CoreEvent::ImageReservationEnforced(id, version) => {
                self.volumes.reservation_is_enforced(id, version)
            }
            CoreEvent::Synced(request) => self.volumes.flush_scheduled(FlushReason::Sync(request)),
            CoreEvent::VolumeAdded { id, result, fallback } => {
                self.volumes.added(id, result, self.now);
                if let Some(reason) = fallback {
                    self.announce(format!(
                        "file volumes run on threads, which is slower than io_uring: {reason}"
                    ));
                }
            }
            CoreEvent::VolumeRetired(id, volume) => {
                let is_last = self.volumes.retired(id);
                let endpoints = self.endpoints.iter_mut().filter(|_| is_last);
                let cores = &mut self.services.cores;
                dispose((Vec::from_iter(endpoints.filter_map(|(.., it)| it.deregister(id, cores))), volume));
            }
            CoreEvent::GroupRemoved(id, group) => {
                drop(group);
                self.endpoints.group_removed(id);
            }
        }
    }

    fn handle_job_event(&mut self, event: JobEvent) {
        match event {
            JobEvent::Volume(event) => self.handle_volume_event(event),
            JobEvent::Endpoint(event) => self.handle_endpoint_event(event),
            JobEvent::Staged(session, request, channel) => self.staged(session, request, channel),
            JobEvent::Digested(request, digests) => self.digested(request, digests),
            JobEvent::Loaded(run) => self.loaded(run),
        }
    }

    fn handle_volume_event(&mut self, event: VolumeEvent) {
        self.is_stale |= !matches!(event, VolumeEvent::Inspected(..) | VolumeEvent::Snapshot(..));
        match event {
            VolumeEvent::Opened(serial, result) => self.volume_opened(serial, *result),
            VolumeEvent::Grown { serial, request: None, failure } => {
                self.volumes.grown(serial, failure, &mut self.services, self.now)
            }
            VolumeEvent::Grown { serial, request: Some(request), failure } => {
                self.volumes.grown(serial, None, &mut self.services, self.now);
                self.reconcile();
                self.reply(request, failure.map(volume_error).map_or(DONE, Err));
            }
            VolumeEvent::Snapshot(name, serial, event) => {
                let ended = self.volumes.handle_snapshot_event((&name, serial), event, &mut self.services);
                let Some((request, outcome)) = ended else { return };
                // A volume is not served while it is rolled back, whatever control has said meanwhile.
                if !matches!(outcome, Ok(Reply::Snapshot { .. })) {
                    self.reconcile();
                }
                self.reply(request, outcome.map(Some));
            }
            VolumeEvent::Inspected(filesystem, found) => {
                let changes = self.volumes.allocation_changes(&found);
                if !changes.is_empty() {
                    self.tell_control(&Event::Allocated(changes));
                }
                self.is_stale |= self.volumes.inspected(filesystem, &found, self.now)
            }
            VolumeEvent::ReservationSaved(uuid, result) => {
                self.reservation_saved(uuid, result);
                self.pass_on_admin_outputs();
            }
            VolumeEvent::ImageChanged => {}
            VolumeEvent::Flushed(id, is_durable) => self.volumes.flushed(id, is_durable),
        }
    }

    fn handle_endpoint_event(&mut self, event: EndpointEvent) {
        self.is_stale = true;
        match event {
            EndpointEvent::Opened(address, result) => {
                if let Some(endpoint) = self.endpoints.opened(address, result, &mut self.services, self.now) {
                    self.volumes.open_volumes().for_each(|(id, volume)| endpoint.register(id, volume));
                }
            }
            EndpointEvent::Examined(address, conflict) => self.endpoints.examined(address, conflict),
            EndpointEvent::Registered(group, id, Ok(registration)) => {
                if let Some(endpoint) = self.endpoints.get(group) {
                    endpoint.registered(id, registration, &mut self.services.cores);
                }
            }
            EndpointEvent::Registered(_, _, Err(error)) => {
                self.announce(format!("reads of a RAM volume take an extra copy: {error}"))
            }
        }
    }

    pub(super) fn conclude_flushes(&mut self) {
        while let Some((reason, is_durable)) = self.volumes.flushes.finished.pop() {
            match reason {
                FlushReason::Admin(ticket) => self.admin.handle_flushed(ticket, is_durable),
                FlushReason::StopSession(session) => self.session_flushed(session, is_durable),
                FlushReason::Sync(request) => self.reply(request, DONE),
                FlushReason::Retire(id) => {
                    self.volumes.close(id, is_durable);
                    self.is_stale = true;
                }
            }
            self.pass_on_admin_outputs();
        }
    }

    fn volume_opened(&mut self, serial: u64, attempt: OpenResult) {
        let Some((id, volume)) = self.volumes.opened(serial, attempt, &mut self.services, self.now) else {
            return;
        };
        for (_, _, endpoint) in self.endpoints.iter_mut() {
            endpoint.register(id, &volume);
        }
        if volume.memory().is_some()
            && !volume.on_hugepages()
            && self.services.settings.hugepages == Hugepages::Auto
        {
            self.announce_ordinary_pages();
        }
    }

    fn handle_connection_event(&mut self, index: ConnectionIndex, event: ConnectionEvent<ProtocolEvent>) {
        match event {
            ConnectionEvent::Protocol(event) => self.handle_protocol_event(index, event),
            ConnectionEvent::Lingering { reason, resources } => self.closed(index, reason, resources, false),
            ConnectionEvent::Closed { reason, connection } => {
                self.closed(index, reason, connection.into_resources(), true)
            }
        }
        // At once: a later event may close the connection that these are for.
        self.pass_on_admin_outputs();
    }

    fn handle_protocol_event(&mut self, index: ConnectionIndex, event: ProtocolEvent) {
        match event {
            ProtocolEvent::Queue(QueueEvent::Command { slot, command, data }) => {
                let stats_region = &self.services.stats_region;
                let groups = LazyCell::new(|| stats_region.groups());
                let usage = |name: &str| usage(stats_region, &groups, name);
                self.admin.handle_command(Request { index, slot, command, data }, &usage, self.now);
            }
            ProtocolEvent::Queue(QueueEvent::Confirmed(fence)) => self.admin.handle_confirmed(fence),
            ProtocolEvent::Queue(QueueEvent::Failed(entry)) => self.admin.handle_failure(index, entry),
            ProtocolEvent::Job(job) => self.job_returned(job),
            ProtocolEvent::Stream(StreamEvent::Returned(run)) => self.run_returned(run),
            ProtocolEvent::Stream(StreamEvent::Ticket(ticket)) => self.handle_ticket(index, *ticket),
        }
    }
}

fn usage(stats_region: &StatsRegion, groups: &[rocewell_boundary::Group], volume: &str) -> Usage {
    let own = groups.iter().filter(|group| matches!(&group.scope, Scope::Volume(name) if name == volume));
    let total = |counter: VolumeCounter| -> u64 {
        own.clone().filter_map(|group| Some(stats_region.read(group).nth(counter.index())?.1)).sum()
    };
    Usage {
        reads: total(VolumeCounter::Reads),
        writes: total(VolumeCounter::Writes),
        bytes_read: total(VolumeCounter::ReadBytes),
        bytes_written: total(VolumeCounter::WrittenBytes),
        errors: total(VolumeCounter::Errors).saturating_sub(total(VolumeCounter::NoSpace)),
    }
}
