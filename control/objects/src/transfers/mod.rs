//! Control's half of objects by RDMA: who has which RDMA channel of the dataplane's, and within which quotas.
//!
//! It does no I/O. Requests' threads block in an [`RdmaChannel`], while control's loop talks to the dataplane.

mod channel;
mod quota;

use std::collections::{HashMap, HashSet};
use std::net::{IpAddr, SocketAddr};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use rocewell_boundary::{Remote, RequestError, Requester, SessionId};

pub(crate) use self::channel::{Opened, RdmaChannel};
pub use self::quota::{Counts, Limits, TransferStats, Usage};
use crate::StoreError;

/// All who use the echo service share the quotas of one key, whose name no real key can have.
const ECHO_OWNER: &str = "rpc://";

/// Where a client's HTTP connection came from.
pub struct Origin {
    pub listener: String,
    pub peer: SocketAddr,
    pub rdma: Rdma,
    /// The most for a client that cannot state its path MTU.
    pub mtu: Option<u32>,
}

/// Where RDMA is open for a connection.
#[derive(Clone, Copy)]
pub enum Rdma {
    Off,
    /// On the connection's own address. The client's queue pair must be at the client's.
    Beside(IpAddr),
    /// On another network, where the client has an address that we cannot know.
    Apart(IpAddr),
}

type Result<T, E = TransferError> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub(crate) enum TransferError {
    #[error("{0}")]
    NoFabric(String),
    #[error("the dataplane is not running just now")]
    Unlinked,
    #[error("{0}")]
    Full(String),
    #[error("{0}")]
    Invalid(String),
    #[error("this access key has no such session or channel; it may have expired or failed")]
    Unknown,
    #[error("the cookie is not the session's")]
    WrongCookie,
    #[error("the session has had its READY")]
    Spent,
    #[error("the transfer failed: {0}")]
    Failed(String),
    #[error(transparent)]
    Store(#[from] StoreError),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Kind {
    Session,
    Channel,
}

/// What a session was prepared for.
#[derive(Clone)]
pub(crate) struct Plan {
    pub is_put: bool,
    pub bucket: String,
    pub key: String,
    /// An upload's id and a part's number.
    pub part: Option<(String, i32)>,
    pub offset: u64,
    pub size: u32,
    pub cookie: u32,
    /// Whether PREPARE connects. hipObject WRITEs 100 ms after it has sent READY, and soon gives up.
    pub connects_early: bool,
    /// The client's. READY may name another buffer, and another queue pair unless that is connected.
    pub address: IpAddr,
    pub psn: u32,
    pub queue_pair_number: u32,
    pub buffer: Option<Remote>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    Open,
    /// A session that has had its READY.
    Spent,
    Closing,
}

struct Entry {
    owner: String,
    /// For a session.
    plan: Option<Plan>,
    claim: Usage,
    stage: Stage,
    /// The requests that are using it, and when the last was over.
    users: usize,
    last_used: Instant,
    /// Dropped with the entry, which wakes whoever waits for that.
    watcher: Option<oneshot::Sender<()>>,
}

impl Entry {
    fn kind(&self) -> Kind {
        if self.plan.is_some() { Kind::Session } else { Kind::Channel }
    }

    fn is_closing(&self) -> bool {
        self.stage == Stage::Closing
    }
}

#[derive(Default)]
struct Table {
    limits: Limits,
    /// Each holds its share of the quotas until the dataplane has freed its memory.
    entries: HashMap<SessionId, Entry>,
    /// How many transfers each key has under way.
    moving: HashMap<String, usize>,
    stats: TransferStats,
}

impl Table {
    fn counts(&mut self, kind: Kind) -> &mut Counts {
        match kind {
            Kind::Session => &mut self.stats.by_session,
            Kind::Channel => &mut self.stats.by_channel,
        }
    }

    fn open_entries(&self, wanted: impl Fn(&Entry) -> bool) -> Vec<(SessionId, Kind)> {
        let found = self.entries.iter().filter(|(_, entry)| !entry.is_closing() && wanted(entry));
        found.map(|(id, entry)| (*id, entry.kind())).collect()
    }
}

pub struct Transfers {
    /// It is locked before the requester is.
    table: Mutex<Table>,
    requester: Arc<Requester>,
}

impl Transfers {
    pub fn new(requester: Arc<Requester>) -> Self {
        Self { table: Mutex::default(), requester }
    }

    fn close(&self, table: &mut Table, id: SessionId, was_idle: bool) {
        if let Some(entry) = table.entries.get_mut(&id).filter(|entry| !entry.is_closing()) {
            entry.stage = Stage::Closing;
            self.requester.end_session(id, was_idle);
        }
    }

    fn lock(&self) -> MutexGuard<'_, Table> {
        self.table.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Lower limits hold from the next opening. What a key that is not among `keys` has is closed.
    pub fn configure(&self, limits: Limits, keys: HashSet<String>) {
        let mut table = self.lock();
        table.limits = limits;
        for (id, _) in table.open_entries(|entry| entry.owner != ECHO_OWNER && !keys.contains(&entry.owner)) {
            self.close(&mut table, id, false);
        }
    }

    /// No RDMA channel outlives its link. The requester is unlinked first, so that none opens meanwhile.
    pub fn unlink(&self) {
        let mut table = self.lock();
        table.entries.clear();
        table.stats.keys.clear();
        table.stats.usage = Usage::default();
    }

    pub fn ended(&self, id: SessionId, cause: &RequestError) {
        if let Some(entry) = self.lock().entries.get_mut(&id) {
            entry.stage = Stage::Closing;
        }
        self.requester.fail_session(id, cause);
    }

    pub fn freed(&self, channel: SessionId) {
        let mut table = self.lock();
        if let Some(entry) = table.entries.remove(&channel) {
            table.stats.refund(&entry.owner, entry.claim);
        }
    }

    pub fn expire(&self, now: Instant) {
        let mut table = self.lock();
        let Limits { session_timeout_seconds, channel_idle_seconds, .. } = table.limits;
        let is_abandoned = |entry: &Entry| {
            let limit =
                if entry.kind() == Kind::Session { session_timeout_seconds } else { channel_idle_seconds };
            entry.users == 0 && now.saturating_duration_since(entry.last_used).as_secs() >= limit.into()
        };
        for (id, kind) in table.open_entries(is_abandoned) {
            table.counts(kind).expired += 1;
            self.close(&mut table, id, true);
        }
    }

    pub fn stats(&self) -> TransferStats {
        self.lock().stats.clone()
    }

    /// For a client that has gone. It does not block.
    pub(crate) fn disconnect(&self, channel: SessionId) {
        self.close(&mut self.lock(), channel, false);
    }

    pub(crate) fn count_decline(&self) {
        self.lock().stats.declined += 1;
    }
}
