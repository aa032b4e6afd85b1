//! From the device's completions to the interface's.

use std::collections::VecDeque;
use std::ops::Range;
use std::time::Duration;

use rocewell_engine::Time;
use rocewell_verbs_sys::*;

use super::table::State;
use super::{Counter, VerbsWorker};
use crate::verbs::batch::extra_word;
use crate::verbs::wr_id::{WrId, WrKind};
use crate::{Completion, Extra, Kind, QueuePairError};

const POLL_BATCH: usize = 64;
/// How often unattached completions are checked for a queue pair that was dropped without being attached.
const REVIEW_INTERVAL: Duration = Duration::from_millis(10);

/// Completions taken from the device and not yet passed on.
pub struct Polled {
    pub entries: Box<[ibv_wc; POLL_BATCH]>,
    pub left: Range<usize>,
}

impl Polled {
    pub fn new() -> Self {
        Self { entries: Box::new([ibv_wc::default(); POLL_BATCH]), left: 0..0 }
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.left.is_empty()
    }

    pub fn is_full(&self) -> bool {
        self.left.len() == POLL_BATCH
    }
}

/// A device fills shared receives for a queue pair as soon as it is connected. Their completions wait
/// here, each with the queue pair's serial, until it is attached or dropped.
pub struct Unattached {
    entries: VecDeque<(ibv_wc, u64)>,
    pub due: Time,
}

impl Unattached {
    pub fn new(capacity: usize) -> Self {
        Self { entries: VecDeque::with_capacity(capacity), due: Time::NEVER }
    }

    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    pub fn review_now(&mut self) {
        if !self.entries.is_empty() {
            self.due = Time(0);
        }
    }
}

pub fn has_room(out: &Vec<Completion>) -> bool {
    out.len() < out.capacity()
}

impl VerbsWorker {
    #[inline]
    pub(super) fn refill(&mut self) {
        if self.queues.shared.departures() == 0 { self.take_batch() } else { self.take_audited_batch() }
    }

    #[inline]
    pub(super) fn take_batch(&mut self) {
        match self.queues.poll(&mut self.polled.entries[..]) {
            Some(0) => {}
            Some(count) => {
                self.polled.left = 0..count;
                self.counters.add(Counter::Completions, count as u64);
            }
            None => self.counters.add(Counter::DeviceErrors, 1),
        }
    }

    /// Passes on one batch, or as much of it as fits, and returns how many entries that used up.
    #[inline]
    pub(super) fn reap(&mut self, now: Time, out: &mut Vec<Completion>) -> usize {
        if self.polled.is_empty() {
            self.refill();
        }
        let first = self.polled.left.start;
        while !self.polled.is_empty() && has_room(out) {
            let entry = self.polled.entries[self.polled.left.start];
            match self.succeed(&entry) {
                Some(completion) => out.push(completion),
                None if self.handle_unusual(&entry, now, out) => {}
                None => continue,
            }
            self.polled.left.start += 1;
        }
        self.polled.left.start - first
    }

    /// The steady state: a success on an open queue pair.
    #[inline]
    fn succeed(&mut self, entry: &ibv_wc) -> Option<Completion> {
        let wr_id = WrId(entry.wr_id);
        let (_, pair) = self.pairs.find(entry.qp_num)?;
        if entry.status != IBV_WC_SUCCESS || pair.state != State::Open || !wr_id.may_belong_to(pair.serial())
        {
            return None;
        }
        let kind = match wr_id.kind() {
            WrKind::Work => {
                pair.completed = wr_id.sequence();
                Kind::Done
            }
            WrKind::OwnReceive => {
                pair.receive_room += 1;
                receive_kind(entry)
            }
            WrKind::SharedReceive => {
                self.shared_room += 1;
                receive_kind(entry)
            }
            WrKind::DrainMarker | WrKind::ErrorMarker => return None,
        };
        Some(Completion { tag: pair.tag, id: wr_id.id(), kind })
    }

    /// Appends at most one completion. Returns false if the entry needs another turn: a shared receive
    /// that fails its queue pair must also be returned.
    #[cold]
    fn handle_unusual(&mut self, entry: &ibv_wc, now: Time, out: &mut Vec<Completion>) -> bool {
        let wr_id = WrId(entry.wr_id);
        match self.pairs.find(entry.qp_num) {
            Some((_, pair)) if !wr_id.may_belong_to(pair.serial()) => {}
            Some((_, pair)) if pair.state == State::Open => {
                pair.state = State::Failed;
                self.counters.add(Counter::Failures, 1);
                out.push(Completion { tag: pair.tag, id: 0, kind: Kind::Failed(failure(entry)) });
                return wr_id.kind() != WrKind::SharedReceive;
            }
            Some((key, pair)) if wr_id.kind() == WrKind::DrainMarker && pair.state != State::Drained => {
                self.finish_close(key, out);
                return true;
            }
            Some(_) => {}
            None => {
                if self.keep_unattached(entry, now) {
                    return true;
                }
            }
        }
        self.discard(wr_id, out);
        true
    }

    fn discard(&mut self, wr_id: WrId, out: &mut Vec<Completion>) {
        self.counters.add(Counter::Discarded, 1);
        if wr_id.kind() == WrKind::SharedReceive {
            self.shared_room += 1;
            out.push(Completion { tag: 0, id: wr_id.id(), kind: Kind::Returned });
        }
    }

    fn keep_unattached(&mut self, entry: &ibv_wc, now: Time) -> bool {
        let unattached = &mut self.unattached;
        let may_be_unattached =
            matches!(WrId(entry.wr_id).kind(), WrKind::SharedReceive | WrKind::ErrorMarker);
        if !may_be_unattached || unattached.entries.len() == unattached.entries.capacity() {
            return false;
        }
        let Some(serial) = self.queues.serial_of(entry.qp_num) else { return false };
        unattached.entries.push_back((*entry, serial));
        unattached.due = unattached.due.min(now + REVIEW_INTERVAL);
        true
    }

    /// Passes on the unattached completions whose queue pair has been attached or dropped. Returns false if
    /// `out` filled up first: newer completions must not overtake them.
    #[cold]
    pub(super) fn review_unattached(&mut self, now: Time, out: &mut Vec<Completion>) -> bool {
        let mut index = 0;
        while let Some(&(entry, serial)) = self.unattached.entries.get(index) {
            if !has_room(out) {
                return false;
            }
            if self.pairs.find(entry.qp_num).is_some_and(|(_, pair)| pair.serial() == serial) {
                match self.succeed(&entry) {
                    Some(completion) => out.push(completion),
                    None if self.handle_unusual(&entry, now, out) => {}
                    None => continue,
                }
            } else if self.queues.serial_of(entry.qp_num) == Some(serial) {
                index += 1;
                continue;
            } else {
                self.discard(WrId(entry.wr_id), out);
            }
            self.unattached.entries.remove(index);
        }
        self.unattached.due =
            if self.unattached.entries.is_empty() { Time::NEVER } else { now + REVIEW_INTERVAL };
        true
    }
}

#[inline]
fn receive_kind(entry: &ibv_wc) -> Kind {
    let (length, word) = (entry.byte_len, extra_word(entry));
    if entry.opcode == IBV_WC_RECV_RDMA_WITH_IMM {
        return Kind::Written { length, immediate: u32::from_be(word) };
    }
    let extra = match entry.wc_flags & (IBV_WC_WITH_IMM | IBV_WC_WITH_INV) {
        0 => Extra::None,
        IBV_WC_WITH_INV => Extra::Invalidate(word),
        _ => Extra::Immediate(u32::from_be(word)),
    };
    Kind::Received { length, extra }
}

fn failure(entry: &ibv_wc) -> QueuePairError {
    let wr_id = WrId(entry.wr_id);
    let sent = wr_id.kind() == WrKind::Work;
    match entry.status {
        _ if wr_id.kind() == WrKind::ErrorMarker => wr_id.marker_error(),
        IBV_WC_WR_FLUSH_ERR => QueuePairError::Flushed,
        IBV_WC_RETRY_EXC_ERR => QueuePairError::RetriesExceeded,
        IBV_WC_RNR_RETRY_EXC_ERR => QueuePairError::ReceiverNotReady,
        IBV_WC_BAD_RESP_ERR => QueuePairError::Protocol,
        IBV_WC_LOC_ACCESS_ERR => QueuePairError::AccessViolation,
        IBV_WC_REM_ACCESS_ERR if sent => QueuePairError::RemoteAccess,
        IBV_WC_REM_INV_REQ_ERR | IBV_WC_REM_OP_ERR if sent => QueuePairError::RemoteRefused,
        // Soft-RoCE says "operation error".
        IBV_WC_LOC_LEN_ERR | IBV_WC_LOC_QP_OP_ERR if !sent => QueuePairError::TooLong,
        // Soft-RoCE gives a receive the status that it sent to the peer.
        IBV_WC_REM_ACCESS_ERR => QueuePairError::AccessViolation,
        IBV_WC_REM_INV_REQ_ERR => QueuePairError::Protocol,
        status => QueuePairError::Device(status),
    }
}
