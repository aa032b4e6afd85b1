//! The link to the control process. While there is none, I/O goes on and new connections wait.

use std::os::fd::OwnedFd;

use rocewell_boundary::{Amendment, Channel, ChannelError, Command, ConnectionState, Event, ToSupervisor};
use rocewell_core::{CloseReason, ConnectionIndex};

use super::{BATCH, MainThread};
use crate::registry::ConnectionKind;

impl MainThread {
    /// Tells a new control process all that there is to know.
    pub(super) fn link_to_control(&mut self, socket: Option<OwnedFd>) {
        (self.control, self.view) = (socket.map(Channel::new), None);
        let stats_region = self.services.stats_region.descriptor().try_clone_to_owned().into_iter().collect();
        self.send_to_control(&Event::Hello { pid: std::process::id() }, stats_region);
        self.publish_whole_view();
        self.volumes.abandon_snapshots();
        self.tell_control(&Event::Allocated(self.volumes.allocations()));
        self.registry.indexes_where(|_| true).into_iter().for_each(|index| self.describe(index));
        self.hand_sessions_back();
    }

    /// Tells control how a connection stands, or asks whether to admit it.
    pub(super) fn describe(&mut self, index: ConnectionIndex) {
        let view = self.registry[index].report();
        self.tell_control(&match (view.status.state, self.registry[index].kind()) {
            (ConnectionState::Reserved, ConnectionKind::Managed(_)) => Event::ConnectRequest {
                connection: view.id,
                listener: view.listener,
                peer: view.peer,
                queue: view.queue.unwrap_or(0),
            },
            _ => Event::Connection(view),
        });
    }

    pub(super) fn tell_control(&mut self, event: &Event) {
        self.send_to_control(event, Vec::new());
    }

    pub(super) fn send_to_control(&mut self, event: &Event, descriptors: Vec<OwnedFd>) {
        if let Some(Err(error)) = self.control.as_mut().map(|control| control.send(event, descriptors)) {
            self.unlink(&error);
        }
    }

    fn unlink(&mut self, error: &ChannelError) {
        self.control = None;
        self.volumes.abandon_snapshots();
        // A control that has closed it has ended, and its successor comes with a link.
        if !matches!(error, ChannelError::Closed) {
            log::warn!("starting afresh with control: {error}");
            // If the supervisor has gone, this process is stopping.
            let _ = self.services.supervisor.channel.send(&ToSupervisor::Unlinked, Vec::new());
        }
    }

    /// Returns whether there may be more.
    pub(super) fn poll_control(&mut self) -> bool {
        for _ in 0..BATCH {
            let Some(control) = &mut self.control else { return false };
            match control.flush().and_then(|()| control.receive()) {
                Ok(None) => return false,
                Ok(Some((command, descriptors))) => self.handle_command(command, descriptors),
                Err(error) => self.unlink(&error),
            }
        }
        true
    }

    fn apply(&mut self, amendment: &Amendment) {
        self.volumes.apply(&self.desired, amendment, &mut self.services, self.now);
        let exports = amendment.desired.exports.iter().map(|export| &export.name);
        for name in exports.chain(&amendment.removed_exports) {
            self.subsystems.remove(name);
            self.catalog = None;
        }
    }

    /// At once, so that a socket that control passes next finds its listener in the catalog.
    fn follow_desired(&mut self) {
        self.view = None;
        self.endpoints.refresh_interfaces();
        self.update_budget();
        self.reconcile();
    }

    fn handle_command(&mut self, command: Command, mut descriptors: Vec<OwnedFd>) {
        match command {
            Command::Apply(desired) => {
                self.apply(&self.desired.amendment(desired.clone(), |_| true, |_| true));
                // Their order may have changed too.
                (self.desired, self.catalog) = (desired, None);
                self.follow_desired();
            }
            Command::Amend(amendment) => {
                self.apply(&amendment);
                self.desired.amend(amendment);
                self.follow_desired();
            }
            Command::Admit { connection, core } => self.admit(connection, Some(core)),
            Command::Reject { connection } => self.admit(connection, None),
            Command::Adopt { listener, core, tls } => {
                let index = descriptors.pop().and_then(|socket| self.adopt(socket, tls, listener, core));
                self.tell_control(&Event::Adopted(index.map(|index| self.registry[index].report())));
            }
            Command::Close { connection } => {
                if let Some(index) = self.registry.find(connection) {
                    self.close(index, CloseReason::Dropped);
                }
            }
            Command::Request { id, request } => self.handle_request(id, request, descriptors),
            Command::EndSession { session, was_idle } => {
                let reason = match self.sessions.direct(session) {
                    Some(_) => CloseReason::HostLeft,
                    None if was_idle => CloseReason::Idle,
                    None => CloseReason::SessionEnded,
                };
                self.close_session(session, reason);
            }
        }
    }
}
