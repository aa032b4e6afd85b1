//! Connections recorded in memory that survives a crash, so that the next process can end them.
//! Without a DREQ, a Linux host notices only when a command times out.

use std::net::{Ipv6Addr, SocketAddr};
use std::sync::atomic::{Ordering, compiler_fence};

use rocewell_engine::Span;
use rocewell_wire::blob::gid_of;
use rocewell_wire::roce::UDP_PORT;

/// The peer's address, our communication id, its id and its QPN, then the mark of a whole record.
const RECORD_BYTES: usize = 32;
const MARK_AT: usize = 28;
const MARK: [u8; 4] = *b"cm01";
/// The mark for a peer on a dynamic UDP port is this, and then the port.
const DYNAMIC_MARK: [u8; 2] = *b"cp";

fn mark_of(port: u16) -> [u8; 4] {
    let [high, low] = port.to_be_bytes();
    if port == UDP_PORT { MARK } else { [DYNAMIC_MARK[0], DYNAMIC_MARK[1], high, low] }
}

fn port_of(mark: [u8; 4]) -> Option<u16> {
    [UDP_PORT, u16::from_be_bytes([mark[2], mark[3]])].into_iter().find(|&port| mark_of(port) == mark)
}

/// All that a DREQ needs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Record {
    pub peer: SocketAddr,
    pub local_id: u32,
    pub remote_id: u32,
    pub remote_qpn: u32,
}

pub struct Journal {
    memory: Span,
    free: Vec<usize>,
}

impl Journal {
    /// Also returns what the last process left, by slot.
    pub fn open(memory: Span) -> (Self, Vec<(usize, Record)>) {
        let (mut used, mut free) = (Vec::new(), Vec::new());
        for slot in (0..memory.len() / RECORD_BYTES).rev() {
            let place = memory.after(slot * RECORD_BYTES);
            let Some(port) = port_of(place.read(MARK_AT)) else {
                free.push(slot);
                continue;
            };
            let [local_id, remote_id, remote_qpn] = place.read(16);
            let peer = SocketAddr::new(Ipv6Addr::from(place.read::<[u8; 16]>(0)).to_canonical(), port);
            used.push((slot, Record { peer, local_id, remote_id, remote_qpn }));
        }
        (Self { memory, free }, used)
    }

    /// Returns the slot, or `None` if there is no room: that peer will have to time out.
    pub fn write(&mut self, record: Record) -> Option<usize> {
        let slot = self.free.pop()?;
        let place = self.memory.after(slot * RECORD_BYTES);
        place.write(0, &gid_of(record.peer.ip()));
        place.write(16, &[record.local_id, record.remote_id, record.remote_qpn]);
        compiler_fence(Ordering::Release);
        place.write(MARK_AT, &mark_of(record.peer.port()));
        Some(slot)
    }

    pub fn erase(&mut self, slot: usize) {
        self.memory.write(slot * RECORD_BYTES + MARK_AT, &[0u8; 4]);
        self.free.push(slot);
    }
}
