//! The link to the control process. While there is none, I/O goes on and new connections wait.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use rocewell_block::target::CloseReason;
use rocewell_boundary::{Channel, ChannelError, Command, Event, ToSupervisor};
use uuid::Uuid;

use super::{BATCH, Housekeeper, Notice};
use crate::registry::{Entry, Phase};

impl Housekeeper {
    /// Tells a new control process all that there is to know.
    pub(super) fn link_to_control(&mut self, socket: Option<OwnedFd>) {
        (self.control, self.view) = (socket.map(Channel::new), None);
        let board = self.services.board.descriptor().try_clone_to_owned().into_iter().collect();
        self.send_to_control(&Event::Hello { pid: std::process::id() }, board);
        self.publish_view();
        let events: Vec<_> = self.registry.iter().map(|(_, entry)| describe(entry)).collect();
        events.iter().for_each(|event| self.tell_control(event));
    }

    pub(super) fn tell_control(&mut self, event: &Event) {
        self.send_to_control(event, Vec::new());
    }

    fn send_to_control(&mut self, event: &Event, descriptors: Vec<OwnedFd>) {
        if let Some(Err(error)) = self.control.as_mut().map(|control| control.send(event, descriptors)) {
            self.unlink(&error);
        }
    }

    fn unlink(&mut self, error: &ChannelError) {
        self.control = None;
        // A control that has closed it has ended, and its successor comes with a link.
        if !matches!(error, ChannelError::Closed) {
            log::warn!("starting afresh with control: {error}");
            // If the supervisor has gone, this process is stopping.
            let _ = self.services.supervisor.channel.send(&ToSupervisor::Unlinked, Vec::new());
        }
    }

    /// Returns whether there may be more.
    pub(super) fn hear_control(&mut self) -> bool {
        for _ in 0..BATCH {
            let Some(control) = &mut self.control else { return false };
            match control.flush().and_then(|()| control.receive()) {
                Ok(None) => return false,
                Ok(Some((command, mut descriptors))) => self.obey(command, descriptors.pop()),
                Err(error) => self.unlink(&error),
            }
        }
        true
    }

    fn obey(&mut self, command: Command, descriptor: Option<OwnedFd>) {
        match command {
            Command::Apply(desired) => {
                self.volumes.apply(&desired.volumes, &mut self.services, self.now);
                (self.desired, self.view) = (desired, None);
                // At once, so that a socket that control passes next finds its listener in the catalog.
                self.endpoints.look_at_interfaces();
                self.reconcile();
            }
            Command::Admit { connection, core } => self.admit(connection, Some(core)),
            Command::Refuse { connection } => self.admit(connection, None),
            Command::Adopt { listener, core } => {
                let key = descriptor.and_then(|socket| self.adopt(socket, listener, core));
                self.tell_control(&Event::Adopted(key.map(|key| self.registry[key].view.clone())));
            }
            Command::Close { connection } => self
                .registry
                .find(connection)
                .into_iter()
                .for_each(|key| self.close(key, CloseReason::Dropped)),
            Command::Grow { request, volume, size } => {
                if let Err(cause) = self.volumes.start_growing(&volume, size, request, &self.services) {
                    self.finish(request, Err(cause));
                }
            }
            Command::Sync { request } => {
                let behind = Arc::new(AtomicUsize::new(self.services.cores.count()));
                self.services.cores.send_to_all(move |core| {
                    if behind.fetch_sub(1, Ordering::AcqRel) == 1 {
                        core.notify(Notice::Synced(request));
                    }
                });
            }
        }
    }

    pub(super) fn finish(&mut self, request: Uuid, outcome: Result<(), String>) {
        self.tell_control(&Event::Done { request, outcome });
    }
}

pub(super) fn describe(Entry { view, phase, .. }: &Entry) -> Event {
    match phase {
        Phase::Placed(_) => Event::Connection(view.clone()),
        Phase::Asked { .. } => Event::Asked {
            connection: view.id,
            listener: view.listener.clone(),
            peer: view.peer,
            queue: view.queue.unwrap_or(0),
        },
    }
}
