//! What the connections of all listeners may hold together. Until a request's signature is accepted, its connection
//! can be evicted. From then on the request is charged to its access key, and gets `SlowDown` if it does not fit.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use s3s::{S3Result, s3_error};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::slots::{Slot, Slots};

const CONNECTIONS_MAX: usize = 16384;
/// Accepted beyond the limit, while those that they have evicted are still closing.
const CLOSING_MAX: usize = 16;
/// Of the limit on open files, for the rest of control: this, or a quarter.
const RESERVED_FILES_MAX: usize = 4096;
/// For handshakes, heads and refusals.
const UNSIGNED_BYTES_MAX: usize = 128 << 20;
const REQUEST_BYTES_MAX: usize = 1 << 30;
const LARGE_BUFFERS_MAX: usize = 256;
const LARGE_BUFFERS_BYTES: usize = 1 << 20;
/// A key may hold this many times what is still free. So one gets at most 7/8, and the next 7/8 of the rest.
const KEY_SHARE: usize = 7;

#[derive(Clone, Copy)]
pub enum Resource {
    Requests,
    Bytes,
    /// Those that stay open while a client is waited for.
    Files,
    /// Sets of buffers for a body that moves fast. A request can do without.
    LargeBuffers,
}

/// By [`Resource`].
type Amounts = [usize; 4];

#[derive(Default)]
struct Ledger {
    total: Amounts,
    keys: HashMap<String, Amounts>,
}

pub struct Budget {
    connections_max: usize,
    limits: Amounts,
    connections: Slots,
    sockets: Arc<Semaphore>,
    unsigned_bytes: Slots,
    ledger: Mutex<Ledger>,
}

#[derive(Clone, Copy, Debug)]
pub struct Load {
    pub connections: usize,
    pub connections_max: usize,
    /// Those in progress whose signatures were accepted.
    pub requests: usize,
    /// What is charged, which is more than is resident.
    pub memory_bytes: usize,
    /// Connections that were closed to make room.
    pub evicted: u64,
}

impl Budget {
    pub fn new(open_files_max: usize) -> Arc<Self> {
        let descriptors = open_files_max - RESERVED_FILES_MAX.min(open_files_max / 4);
        let connections_max = (descriptors / 5 * 4).clamp(2, CONNECTIONS_MAX);
        // Fewer than connections, so that one can always be evicted for a client that is to hear `SlowDown`.
        let requests = connections_max - connections_max.div_ceil(16);
        let files = descriptors.saturating_sub(connections_max + CLOSING_MAX);
        Arc::new(Self {
            connections_max,
            limits: [requests, REQUEST_BYTES_MAX, files, LARGE_BUFFERS_MAX],
            connections: Slots::new(connections_max),
            sockets: Arc::new(Semaphore::new(connections_max + CLOSING_MAX)),
            unsigned_bytes: Slots::new(UNSIGNED_BYTES_MAX),
            ledger: Mutex::default(),
        })
    }

    fn ledger(&self) -> MutexGuard<'_, Ledger> {
        self.ledger.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn load(&self) -> Load {
        let [requests, bytes, _, large_buffers] = self.ledger().total;
        Load {
            connections: self.connections.used(),
            connections_max: self.connections_max,
            requests,
            memory_bytes: bytes + large_buffers * LARGE_BUFFERS_BYTES + self.unsigned_bytes.used(),
            evicted: self.connections.evictions() + self.unsigned_bytes.evictions(),
        }
    }

    /// For a new connection. If there is no room, the idlest is evicted.
    pub(super) async fn account(self: &Arc<Self>, peer: IpAddr) -> Arc<Account> {
        let _socket = self.sockets.clone().acquire_owned().await.expect("it is never closed");
        let (slot, unsigned_bytes) =
            (self.connections.take(peer).await, self.unsigned_bytes.take_empty(peer));
        Arc::new(Account { budget: self.clone(), slot, unsigned_bytes, is_signed: false.into(), _socket })
    }
}

/// One connection's part of the budget.
pub struct Account {
    budget: Arc<Budget>,
    slot: Slot,
    unsigned_bytes: Slot,
    /// Whether a request with a grant is in progress.
    is_signed: AtomicBool,
    _socket: OwnedSemaphorePermit,
}

impl Account {
    /// For memory that a peer has made us hold, unless a key pays for it.
    pub fn charge_unsigned(&self, bytes: usize) {
        if bytes > 0 && !self.is_signed.load(Ordering::Relaxed) {
            self.unsigned_bytes.grow(bytes);
        }
    }

    /// For a request whose signature has been accepted. The connection is safe until [`Self::end_request`].
    pub fn begin_request(&self, access_key: &str, bytes: usize) -> S3Result<Grant> {
        let mut grant = Grant { budget: self.budget.clone(), key: access_key.to_owned(), held: [0; 4] };
        grant.take(Resource::Requests, 1)?;
        grant.take(Resource::Bytes, bytes)?;
        self.slot.pin();
        self.unsigned_bytes.empty();
        self.is_signed.store(true, Ordering::Relaxed);
        Ok(grant)
    }

    /// Only a signed request makes a connection less idle.
    pub fn end_request(&self) {
        if self.is_signed.swap(false, Ordering::Relaxed) {
            self.slot.unpin();
        } else {
            self.unsigned_bytes.empty();
        }
    }

    /// Ends, with the cause, when the connection must close.
    pub async fn evicted(&self) -> String {
        tokio::select! {
            biased;
            () = self.slot.evicted() => format!("it was the idlest of {}", self.budget.connections_max),
            () = self.unsigned_bytes.evicted() => {
                format!("it held the most of the {} MiB for handshakes and heads", UNSIGNED_BYTES_MAX >> 20)
            }
        }
    }
}

/// What one request holds. Dropping it gives all back.
pub struct Grant {
    budget: Arc<Budget>,
    key: String,
    held: Amounts,
}

impl Grant {
    pub fn holds(&self, resource: Resource) -> usize {
        self.held[resource as usize]
    }

    pub fn take(&mut self, resource: Resource, amount: usize) -> S3Result<()> {
        if self.try_take(resource, amount) {
            return Ok(());
        }
        let what = match resource {
            Resource::Requests => "requests in progress",
            Resource::Bytes | Resource::LargeBuffers => "memory",
            Resource::Files => "open files",
        };
        Err(s3_error!(SlowDown, "the access key has used its share of the server's {what}; try again later"))
    }

    pub fn try_take(&mut self, resource: Resource, amount: usize) -> bool {
        let (index, ledger) = (resource as usize, &mut *self.budget.ledger());
        let of_key = ledger.keys.get(&self.key).map_or(0, |held| held[index]) + amount;
        let free = self.budget.limits[index].checked_sub(ledger.total[index] + amount);
        if free.is_none_or(|free| of_key > free.saturating_mul(KEY_SHARE)) {
            return false;
        }
        ledger.keys.entry(self.key.clone()).or_default()[index] = of_key;
        ledger.total[index] += amount;
        self.held[index] += amount;
        true
    }
}

impl Drop for Grant {
    fn drop(&mut self) {
        let ledger = &mut *self.budget.ledger();
        let Some(of_key) = ledger.keys.get_mut(&self.key) else { return };
        for (index, amount) in self.held.into_iter().enumerate() {
            of_key[index] -= amount;
            ledger.total[index] -= amount;
        }
        if *of_key == [0; 4] {
            ledger.keys.remove(&self.key);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_key_leaves_room_for_the_next_and_all_comes_back() {
        let budget = Budget::new(65536);
        let fill = |key: &str| {
            let mut grant = Grant { budget: budget.clone(), key: key.to_owned(), held: [0; 4] };
            while grant.try_take(Resource::Bytes, 1 << 20) {}
            grant
        };
        let grants = ["a", "a", "b", "c"].map(fill);
        assert_eq!(grants.each_ref().map(|grant| grant.holds(Resource::Bytes) >> 20), [896, 0, 112, 14]);
        drop(grants);
        assert!(budget.load().memory_bytes == 0 && budget.ledger().keys.is_empty());
    }

    #[test]
    fn a_quarter_of_the_descriptors_or_4096_stay_free() {
        for (limit, connections, free) in [(1024, 612, 256), (20000, 12720, 4096), (65536, 16384, 4096)] {
            let budget = Budget::new(limit);
            let used = budget.sockets.available_permits() + budget.limits[Resource::Files as usize];
            assert_eq!((budget.connections_max, limit - used), (connections, free));
        }
    }
}
