//! Room in a worker's socket for the READ responses of peers that are not soft.
//!
//! A NIC answers at line rate, so all that we have asked for may lie in the socket at once. Its packets have no UDP
//! checksum, so the kernel merges none, and charges the socket for the whole buffer of each.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// The kernel's own record of a packet.
const SK_BUFF_BYTES: u64 = 256;
const PAGE_BYTES: u64 = 4096;

/// A driver gives a packet a page, or the power of two that holds it and its headers.
#[inline]
pub fn packet_room(mtu: u32) -> u64 {
    (2 * u64::from(mtu)).max(PAGE_BYTES) + SK_BUFF_BYTES
}

/// So many fill at most an eighth of the socket. It is a power of two.
#[inline]
pub fn packets_per_read(socket_bytes: usize, mtu: u32) -> u64 {
    1 << (socket_bytes as u64 / 8 / packet_room(mtu)).max(1).ilog2()
}

/// One path's share of the socket.
pub struct Share {
    own: u64,
    /// Of all the worker's paths. It is atomic only so that the worker can move to its core.
    total: Arc<AtomicU64>,
    /// One READ may go beyond it, and the kernel returns up to a quarter of the socket late.
    limit: u64,
}

impl Share {
    pub fn new(socket_bytes: usize) -> Self {
        Self { own: 0, total: Arc::default(), limit: (socket_bytes as u64 * 5 / 8).max(1) }
    }

    /// Another path's share of the same socket.
    pub fn another(&self) -> Self {
        Self { own: 0, total: self.total.clone(), limit: self.limit }
    }

    /// A path may hold twice what is free, so one that has fallen silent leaves room for the others.
    #[inline]
    pub fn has_room(&self) -> bool {
        self.own < 2 * self.limit.saturating_sub(self.total.load(Relaxed))
    }

    #[inline]
    pub fn reserve(&mut self, bytes: u64) {
        if bytes != 0 {
            self.own += bytes;
            self.total.store(self.total.load(Relaxed) + bytes, Relaxed);
        }
    }

    #[inline]
    pub fn release(&mut self, bytes: u64) {
        if bytes != 0 {
            self.own -= bytes;
            self.total.store(self.total.load(Relaxed) - bytes, Relaxed);
        }
    }
}
