//! Whether a new connection is let in, and on which core.

use std::net::SocketAddr;
use std::os::fd::OwnedFd;

use rocewell_boundary::{CONNECTIONS_MAX, CONNECTIONS_SPARE, Command, ConnectionId, ConnectionView};
use rocewell_config::Protocol;

use super::{Appliance, ListenerEntry};

/// A socket from an NVMe/TCP or direct listener.
pub struct Accepted {
    pub listener: String,
    pub peer: SocketAddr,
    pub socket: OwnedFd,
    pub tls: Option<rocewell_tls::Session>,
}

impl Appliance {
    pub(super) fn listener(&self, name: &str) -> Option<&ListenerEntry> {
        self.listeners.iter().find(|entry| entry.name.as_str() == name)
    }

    fn choose_core(&mut self, listener: &str, peer: SocketAddr) -> Option<usize> {
        let cores = self.listener(listener)?.cores.clone();
        self.connections.choose_core(listener, peer, &cores)
    }

    /// CPUs for a direct session's cores: each of the listener's in turn, from the least busy.
    pub fn spread(&self, listener: &str, count: usize) -> Vec<usize> {
        let mut cpus = self.listener(listener).map_or(&self.cores, |entry| &entry.cores).clone();
        cpus.sort_by_key(|cpu| self.connections.io_queues(*cpu));
        cpus.into_iter().cycle().take(count).collect()
    }

    pub(super) fn admit(&mut self, id: ConnectionId, listener: String, peer: SocketAddr, queue: u16) {
        let command = match self.choose_core(&listener, peer) {
            Some(core) => {
                let view = ConnectionView::new(rocewell_boundary::Protocol::NvmeRdma, listener, peer);
                self.connections.update(ConnectionView { id, core, queue: Some(queue), ..view });
                Command::Admit { connection: id, core }
            }
            None => Command::Reject { connection: id },
        };
        self.to_dataplane.push((command, Vec::new()));
    }

    pub fn can_adopt(&self) -> bool {
        let connections = &self.connections;
        // The dataplane is then closing unauthenticated connections, so a new one had better wait than be refused.
        let is_making_room = connections.count() + CONNECTIONS_SPARE / 2 > CONNECTIONS_MAX
            && connections.open().any(ConnectionView::is_unauthenticated);
        self.has_report() && connections.can_adopt() && !is_making_room
    }

    pub fn adopt(&mut self, Accepted { listener, peer, socket, tls }: Accepted) {
        if self.listener(&listener).is_some_and(|entry| entry.config.protocol == Protocol::Direct) {
            self.sessions.add(None, listener, peer, socket);
        } else if let Some(core) = self.choose_core(&listener, peer) {
            self.connections.begin_adoption(core);
            self.to_dataplane.push((Command::Adopt { listener, core, tls }, vec![socket]));
        }
    }
}
