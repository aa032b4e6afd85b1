//! Gathers one connection's PDUs into one system call.

use std::io;
use std::os::fd::BorrowedFd;

use rocewell_core::Held;
use rocewell_engine::{Mapping, MemoryError, Span, stream};
use rocewell_tls::sealed_bytes_max;
use rocewell_wire::nvme::tcp::{Common, DIGEST_SIZE, Digests};

use crate::limits::TRANSFER_MAX;

/// A batch is sent once it has staged this much. That is thirty replies of 4 KiB, which fill two of the
/// kernel's 64 KiB packets: a few more would cost a third.
const STAGED_FULL_BYTES: usize = 120 << 10;
/// Large data ends in a short packet whatever we do, so much of it goes in one call.
const FULL_BYTES: usize = 1 << 20;
/// Smaller data is copied in beside its headers: with prefetching, that beats a gather list.
const COPY_MAX: usize = 16 << 10;
/// What one reply adds beside its data: two headers, padding and digests.
const OVERHEAD_MAX: usize = 256;
const PAYLOADS_MAX: usize = 256;
const PARTS_MAX: usize = 2 * PAYLOADS_MAX + 1;
/// How many payloads ahead of the copy memory is being fetched.
const PREFETCH_DISTANCE: usize = 2;

struct Payload {
    data: Span,
    held: Held,
    /// Where it comes in the staging buffer.
    offset: usize,
    digest: bool,
}

impl Payload {
    fn is_copied(&self) -> bool {
        self.data.len() <= COPY_MAX
    }
}

pub struct Batch {
    staging: Span,
    staged: usize,
    /// Staged or not.
    bytes: usize,
    payloads: Vec<Payload>,
    parts: Vec<Span>,
}

impl Batch {
    pub const STAGING_BYTES: usize = STAGED_FULL_BYTES + COPY_MAX + OVERHEAD_MAX;

    pub fn new(staging: Span) -> Self {
        let (payloads, parts) = (Vec::with_capacity(PAYLOADS_MAX), Vec::with_capacity(PARTS_MAX));
        Self { staging, staged: 0, bytes: 0, payloads, parts }
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.bytes == 0
    }

    #[inline]
    pub fn has_data(&self) -> bool {
        !self.payloads.is_empty()
    }

    #[inline]
    pub fn is_full(&self) -> bool {
        self.staged >= STAGED_FULL_BYTES || self.bytes >= FULL_BYTES || self.payloads.len() == PAYLOADS_MAX
    }

    #[inline]
    fn reserve(&mut self, length: usize) -> Span {
        let room = self.staging.slice(self.staged, length);
        self.staged += length;
        self.bytes += length;
        room
    }

    #[inline(always)]
    pub fn push_header(&mut self, header: &[u8], digests: Digests) {
        let room = self.reserve(header.len());
        room.write(0, header);
        if digests.header {
            self.reserve(DIGEST_SIZE).write(0, &room.crc32c().to_le_bytes());
        }
    }

    /// The data of the PDU whose header was pushed last. It is not read until the batch is sent.
    #[inline(always)]
    pub fn push_data(&mut self, header: &Common, data: Span, held: Held, digests: Digests) {
        let padding = usize::from(header.pdo - header.hlen) - digests.header_size();
        if padding > 0 {
            self.reserve(padding).fill(0);
        }
        let payload = Payload { data, held, offset: self.staged, digest: digests.data };
        if payload.is_copied() {
            self.staged += data.len();
        }
        self.bytes += data.len();
        self.reserve(digests.data_size());
        self.payloads.push(payload);
    }

    /// Gives `send` the batch's parts and their length, and leaves it empty. What the socket does not take
    /// must be copied, as every buffer and loan is released here, however slow the host is.
    #[inline]
    pub fn send<T>(&mut self, send: impl FnOnce(&[Span], usize) -> T, release: impl FnMut(Held)) -> T {
        self.assemble();
        let sent = send(&self.parts, self.bytes);
        self.payloads.drain(..).map(|payload| payload.held).for_each(release);
        self.parts.clear();
        (self.staged, self.bytes) = (0, 0);
        sent
    }

    fn assemble(&mut self) {
        self.payloads.iter().for_each(|payload| payload.data.prefetch());
        let mut listed = 0;
        for (index, payload) in self.payloads.iter().enumerate() {
            let (placed, digest_offset) = if payload.is_copied() {
                let room = self.staging.slice(payload.offset, payload.data.len());
                let upcoming = self.payloads.get(index + PREFETCH_DISTANCE);
                room.copy_prefetching(payload.data, upcoming.map_or(Span::EMPTY, |upcoming| upcoming.data));
                (room, payload.offset + room.len())
            } else {
                self.parts.extend([self.staging.slice(listed, payload.offset - listed), payload.data]);
                listed = payload.offset;
                (payload.data, payload.offset)
            };
            if payload.digest {
                self.staging.write(digest_offset, &placed.crc32c().to_le_bytes());
            }
        }
        self.parts.push(self.staging.slice(listed, self.staged - listed));
    }
}

/// The rest of one batch. Nothing more is sent to its host until it has gone.
pub struct Backlog {
    unsent: Span,
    sends: u32,
    memory: Mapping,
}

impl Backlog {
    pub fn new() -> Result<Self, MemoryError> {
        let batch_bytes_max = FULL_BYTES + TRANSFER_MAX as usize + OVERHEAD_MAX;
        let memory = Mapping::anonymous(sealed_bytes_max(batch_bytes_max, PARTS_MAX))?;
        Ok(Self { unsent: Span::EMPTY, sends: 0, memory })
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.unsent.is_empty()
    }

    /// Changes whenever the host takes something. `None` when nothing is waiting.
    pub fn progress(&self) -> Option<u32> {
        (!self.is_empty()).then_some(self.sends)
    }

    /// Sends the `bytes` of a batch, or its next ones, and keeps what the socket does not take.
    #[inline]
    pub fn send_or_keep(&mut self, socket: BorrowedFd<'_>, parts: &[Span], bytes: usize) -> io::Result<()> {
        let sent = if self.is_empty() { stream::send(socket, parts)? } else { 0 };
        if sent < bytes {
            self.keep(parts, sent);
        }
        Ok(())
    }

    fn keep(&mut self, parts: &[Span], mut sent: usize) {
        let mut free = self.memory.span().after(self.unsent.len());
        for part in parts {
            let skipped = sent.min(part.len());
            free.take(part.len() - skipped).copy_from(part.after(skipped));
            sent -= skipped;
        }
        self.unsent = self.memory.span().first(self.memory.span().len() - free.len());
    }

    pub fn len(&self) -> usize {
        self.unsent.len()
    }

    /// Frees its pages, with whatever is unsent.
    pub fn wipe(&mut self) {
        self.unsent = Span::EMPTY;
        self.memory.wipe();
    }

    /// Returns whether the socket took anything.
    pub fn send(&mut self, socket: BorrowedFd<'_>) -> io::Result<bool> {
        let sent = stream::send(socket, &[self.unsent])?;
        self.unsent = self.unsent.after(sent);
        self.sends = self.sends.wrapping_add(u32::from(sent > 0));
        Ok(sent > 0)
    }
}
