//! Control's copy of the connection registry, and the choice of a core for each new connection.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::net::SocketAddr;
use std::time::SystemTime;

use rocewell_boundary::{CONNECTIONS_MAX, ConnectionId, ConnectionState, ConnectionView, Protocol};
use serde::Serialize;

const DISCONNECTS_KEPT: usize = 64;
/// While this many sockets are on their way to the dataplane, others wait in the kernel's accept queue.
const ADOPTIONS_MAX: usize = 64;

#[derive(Clone, Serialize, utoipa::ToSchema)]
pub struct Disconnect {
    time: String,
    listener: String,
    #[schema(value_type = String)]
    peer: SocketAddr,
    queue: Option<u16>,
    pub host: Option<String>,
    /// `None` for a peer that never had a connection.
    #[serde(skip)]
    pub protocol: Option<Protocol>,
    subsystem: Option<String>,
    pub reason: String,
}

#[derive(Default)]
pub struct Connections {
    live: BTreeMap<ConnectionId, ConnectionView>,
    /// The cores of the sockets that the dataplane has yet to answer for, oldest first.
    adoptions: VecDeque<usize>,
    /// For each core, its connections and adoptions that are not known to be admin queues.
    io_queues: HashMap<usize, usize>,
    disconnects: VecDeque<Disconnect>,
    /// The dataplane at the end of the last link, and what it held when that link ended.
    dataplane: Option<u32>,
    unaccounted: Vec<ConnectionView>,
}

impl Connections {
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

    /// Newest first.
    pub fn disconnects(&self) -> Vec<Disconnect> {
        self.disconnects.iter().cloned().collect()
    }

    /// The one of `cores` with the fewest I/O queues, or `None` after noting the refusal.
    pub fn choose_core(&mut self, listener: &str, peer: SocketAddr, cores: &[usize]) -> Option<usize> {
        if self.live.len() + self.adoptions.len() >= CONNECTIONS_MAX {
            log::warn!(listener, peer:%; "connection refused: there are too many");
            let reason = format!("refused: the limit is {CONNECTIONS_MAX} connections");
            self.note(listener.to_owned(), peer, reason);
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

    pub fn close(&mut self, id: ConnectionId, reason: String) {
        if let Some(connection) = self.remove(id) {
            self.note_end(connection, reason);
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
            self.note_end(connection, "the dataplane restarted".to_owned());
        }
    }

    fn remove(&mut self, id: ConnectionId) -> Option<ConnectionView> {
        let connection = self.live.remove(&id)?;
        if connection.queue != Some(0) {
            self.io_queues.entry(connection.core).and_modify(|count| *count -= 1);
        }
        Some(connection)
    }

    fn note_end(&mut self, connection: ConnectionView, reason: String) {
        let ConnectionView { protocol, listener, peer, queue, host, subsystem, .. } = connection;
        let entry = self.note(listener, peer, reason);
        (entry.queue, entry.host, entry.subsystem) = (queue, host, subsystem);
        entry.protocol = Some(protocol);
    }

    /// Also for a peer that never had a connection.
    pub fn note(&mut self, listener: String, peer: SocketAddr, reason: String) -> &mut Disconnect {
        let time = humantime::format_rfc3339_millis(SystemTime::now()).to_string();
        let entry = Disconnect {
            time,
            listener,
            peer,
            queue: None,
            host: None,
            protocol: None,
            subsystem: None,
            reason,
        };
        self.disconnects.truncate(DISCONNECTS_KEPT - 1);
        self.disconnects.push_front_mut(entry)
    }
}
