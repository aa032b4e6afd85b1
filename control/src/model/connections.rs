//! Control's copy of the connection registry, and the choice of a core for each new connection.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::net::SocketAddr;
use std::sync::Arc;

use rocewell_boundary::{
    CONNECTIONS_MAX, Caller, ConnectionId, ConnectionState, ConnectionView, Refusal, RefusalCode,
};

use super::events::Events;

/// While this many sockets are on their way to the dataplane, others wait in the kernel's accept queue.
const ADOPTIONS_MAX: usize = 64;

#[derive(Default)]
pub struct Connections {
    live: BTreeMap<ConnectionId, ConnectionView>,
    /// The cores of the sockets that the dataplane has yet to answer for, oldest first.
    adoptions: VecDeque<usize>,
    /// For each core, its connections and adoptions that are not known to be admin queues.
    io_queues: HashMap<usize, usize>,
    events: Arc<Events>,
    /// The dataplane at the end of the last link, and what it held when that link ended.
    dataplane: Option<u32>,
    unaccounted: Vec<ConnectionView>,
}

impl Connections {
    pub fn new(events: Arc<Events>) -> Self {
        Self { events, ..Self::default() }
    }

    pub fn count(&self) -> usize {
        self.live.len()
    }

    pub fn get(&self, id: ConnectionId) -> Option<&ConnectionView> {
        self.live.get(&id)
    }

    /// Oldest first.
    pub fn views(&self) -> impl Iterator<Item = &ConnectionView> {
        self.live.values()
    }

    /// Without those that have closed, and stay only because their teardown failed.
    pub fn open(&self) -> impl Iterator<Item = &ConnectionView> {
        self.views().filter(|view| view.status.state != ConnectionState::Poisoned)
    }

    pub fn io_queues(&self, core: usize) -> usize {
        self.io_queues.get(&core).copied().unwrap_or(0)
    }

    /// The one of `cores` with the fewest I/O queues, or `None` after noting the refusal.
    pub fn choose_core(&mut self, listener: &str, peer: SocketAddr, cores: &[usize]) -> Option<usize> {
        if self.live.len() + self.adoptions.len() >= CONNECTIONS_MAX {
            let cause = format_args!("the limit is {CONNECTIONS_MAX} connections");
            self.events.refuse(Refusal::new(
                RefusalCode::NoRoom,
                cause,
                Caller::UNNAMED_HOST,
                listener,
                peer,
            ));
            return None;
        }
        cores.iter().copied().min_by_key(|&core| self.io_queues(core))
    }

    pub fn can_adopt(&self) -> bool {
        self.adoptions.len() < ADOPTIONS_MAX
    }

    pub fn begin_adoption(&mut self, core: usize) {
        self.adoptions.push_back(core);
        *self.io_queues.entry(core).or_default() += 1;
    }

    pub fn end_adoption(&mut self, connection: Option<ConnectionView>) {
        if let Some(core) = self.adoptions.pop_front() {
            self.io_queues.entry(core).and_modify(|count| *count -= 1);
        }
        if let Some(connection) = connection {
            self.update(connection);
        }
    }

    pub fn update(&mut self, connection: ConnectionView) {
        self.remove(connection.id);
        if connection.queue != Some(0) {
            *self.io_queues.entry(connection.core).or_default() += 1;
        }
        self.live.insert(connection.id, connection);
    }

    /// There is no `reason` for one that was refused.
    pub fn close(&mut self, id: ConnectionId, reason: Option<String>) {
        if let Some((connection, reason)) = self.remove(id).zip(reason) {
            self.events.end(connection, reason);
        }
    }

    /// The link has ended. The next one shows whether the dataplane has too.
    pub fn unlink(&mut self) {
        self.unaccounted.extend(std::mem::take(&mut self.live).into_values());
        self.adoptions.clear();
        self.io_queues.clear();
    }

    /// The same dataplane goes on to report the connections that it still has.
    pub fn link(&mut self, dataplane: u32) {
        let has_restarted = self.dataplane.replace(dataplane) != Some(dataplane);
        for connection in std::mem::take(&mut self.unaccounted).into_iter().filter(|_| has_restarted) {
            self.events.end(connection, "the dataplane restarted".to_owned());
        }
    }

    fn remove(&mut self, id: ConnectionId) -> Option<ConnectionView> {
        let connection = self.live.remove(&id)?;
        if connection.queue != Some(0) {
            self.io_queues.entry(connection.core).and_modify(|count| *count -= 1);
        }
        Some(connection)
    }
}
