//! The sending half of a queue pair: go-back-N within a shared window (9.7.6, 9.7.7).

use std::collections::VecDeque;
use std::time::Duration;

use rocewell_engine::{Span, Time};
use rocewell_wire::roce::{Header, Operation, Psn, Syndrome};

use super::path::Cost;
use super::segmentation::Sample;
use super::work_request::WorkRequest;
use super::{Path, RcAttributes};
use crate::soft::counters::{Counter, Counters};
use crate::soft::incoming::Landing;
use crate::soft::send_batch::SendBatch;
use crate::{PostError, QueuePairError, Tuning, Work};

/// Well above the longest that a soft peer holds an ACK back.
const SOFT_TIMEOUT_MIN: Duration = Duration::from_micros(500);
const TIMEOUT_MIN: Duration = Duration::from_millis(8);
const TIMEOUT_MAX: Duration = Duration::from_millis(500);
/// Beyond this the timer takes over, so a link that drops only large packets ends in failure, not in a loop.
const GO_BACKS_MAX: u32 = 3;
/// How long a peer may be silent before the queue pair fails.
pub const RETRY_TIMEOUT: Duration = Duration::from_secs(12);

/// After a timeout or "receiver not ready", only the oldest packet goes until something is acknowledged.
/// A timeout that was wrong therefore costs one packet, and a dead peer holds none of the window.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Mode {
    #[default]
    Flowing,
    Paused,
    ProbeDue,
    ProbeSent,
}

/// What a requester uses beside its own state.
pub struct Context<'a> {
    pub now: Time,
    pub attrs: &'a RcAttributes,
    pub path: &'a mut Path,
    pub counters: &'a Counters,
}

#[derive(Default)]
pub struct Requester {
    queue: VecDeque<WorkRequest>,
    depth: usize,
    /// Requests at the front that are complete and not yet reported, and the index of the one being sent.
    complete: usize,
    sending: usize,
    /// Sequence numbers: the oldest unacknowledged, the next to send, the first never sent, the first unused.
    unacked: u64,
    cursor: u64,
    frontier: u64,
    posted: u64,
    /// The cost and the READs from `unacked` to `cursor`. The path bears that cost only while flowing.
    in_flight_cost: Cost,
    reads: u32,
    /// The cost sent since an ACK was last asked for.
    unrequested: u64,
    mode: Mode,
    deadline: Time,
    /// Since there was progress: timeouts, their sum, and how often we went back without one.
    timeouts: u32,
    waited: Duration,
    go_backs: u32,
    /// The packet whose round trip is being measured.
    timed: Option<(u64, Time)>,
    sample: Option<Sample>,
    /// The frontier when we last went back. Before it, an ACK may answer an earlier round.
    recovery_end: u64,
    /// The last response that passed an unanswered READ, since there was progress.
    last_out_of_order: Option<u64>,
    /// A fixed timeout and its retries, as on a NIC, in place of the measured one and [`RETRY_TIMEOUT`].
    fixed: Option<(Duration, u32)>,
    /// How often the oldest request may meet "receiver not ready", unless for ever, and how often it has.
    not_ready_max: Option<u32>,
    not_ready: u32,
}

impl Requester {
    pub fn new(depth: u32) -> Self {
        let depth = depth as usize;
        Self { queue: VecDeque::with_capacity(depth), depth, deadline: Time::NEVER, ..Self::default() }
    }

    pub fn connect(&mut self, first_psn: Psn) {
        let first = u64::from(first_psn.get());
        (self.unacked, self.cursor, self.frontier, self.posted) = (first, first, first, first);
    }

    pub fn tune(&mut self, tuning: &Tuning) {
        let is_fixed = tuning.ack_timeout.is_some() || tuning.retry_count.is_some();
        self.fixed = is_fixed.then(|| (tuning.ack_wait(), tuning.retry_count().into()));
        self.not_ready_max = Some(tuning.rnr_retry_count())
            .filter(|count| *count != Tuning::RNR_RETRY_FOR_EVER)
            .map(u32::from);
    }

    #[inline(always)]
    pub fn post(&mut self, work: &Work<'_>, attrs: &RcAttributes, path: &Path) -> Result<(), PostError> {
        if self.queue.len() == self.depth {
            return Err(PostError::Full);
        }
        let request = WorkRequest::new(work, self.posted, attrs, path);
        self.posted = request.end;
        self.queue.push_back(request);
        Ok(())
    }

    #[inline]
    pub fn deadline(&self) -> Time {
        self.deadline
    }

    /// Whether it has a packet that only the shared window could hold back.
    #[inline]
    pub fn wants_to_send(&self, attrs: &RcAttributes) -> bool {
        match self.mode {
            Mode::Flowing => self.next_request(attrs).is_some(),
            Mode::ProbeDue => true,
            Mode::Paused | Mode::ProbeSent => false,
        }
    }

    #[inline]
    fn next_request(&self, attrs: &RcAttributes) -> Option<&WorkRequest> {
        // A peer that allows no READs gets one, and refuses it.
        self.queue
            .get(self.sending)
            .filter(|next| !next.is_read() || self.reads < u32::from(attrs.reads.initiator).max(1))
    }

    /// Whether the next packet is bulk data, if there is one and the path admits it.
    #[inline]
    fn next_admitted(&self, cx: &Context<'_>) -> Option<bool> {
        let next = self.next_request(cx.attrs)?;
        cx.path.admits(next.is_bulk(), next.cost(1, cx.attrs).room != 0).then_some(next.is_bulk())
    }

    #[inline]
    pub fn has_completions(&self) -> bool {
        self.complete != 0
    }

    /// The id of the next signalled work that has completed.
    #[inline]
    pub fn poll_completion(&mut self) -> Option<u32> {
        while self.complete != 0 {
            let (id, signalled) = self.queue.pop_front().map(|request| (request.id, request.signalled))?;
            self.complete -= 1;
            self.sending -= 1;
            if signalled {
                return Some(id);
            }
        }
        None
    }

    pub fn acknowledged(&self) -> u64 {
        self.unacked
    }

    /// False from a timeout or "receiver not ready" until the next acknowledgement.
    pub fn is_flowing(&self) -> bool {
        self.mode == Mode::Flowing
    }

    pub fn relocate(&mut self, id: u32, copy: Span) {
        if let Some(request) = self.queue.iter_mut().find(|request| request.id == id) {
            request.relocate(copy);
        }
    }

    /// Forgets all the work that has not completed.
    pub fn abandon(&mut self, path: &mut Path) {
        self.rewind(path);
        self.queue.truncate(self.complete);
        (self.frontier, self.mode, self.deadline) = (self.unacked, Mode::Flowing, Time::NEVER);
    }

    /// Sends what the window and the batch allow; with `bulk_only`, up to the first small message.
    pub fn poll_transmit(&mut self, cx: &mut Context<'_>, batch: &mut SendBatch, bulk_only: bool) {
        if self.mode != Mode::Flowing {
            return self.probe(cx, batch);
        }
        let (attrs, start) = (cx.attrs, self.cursor);
        batch.allow_joining(cx.path.segmentation.allows_requests());
        let mut next = self.next_admitted(cx);
        while next.is_some_and(|is_bulk| is_bulk || !bulk_only) && !batch.is_full() {
            let (index, sequence) = (self.sending, self.cursor);
            let wants_ack = self.advance_cursor(cx);
            next = self.next_admitted(cx);
            // A soft peer acknowledges in its own time what nobody waits for. Others must be asked.
            let ack_request =
                wants_ack || next.is_none() && (self.next_request(attrs).is_some() || !attrs.peer_is_soft);
            if ack_request {
                self.unrequested = 0;
                if self.timed.is_none() && sequence >= self.frontier {
                    self.timed = Some((sequence, cx.now));
                }
            }
            let (header, source) = self.queue[index].packet(sequence, attrs);
            batch.push(&attrs.route, &Header { ack_request, ..header }, source);
            if self.sample.is_none() && batch.is_segmented() {
                self.sample = cx.path.segmentation.sample(sequence);
            }
        }
        cx.counters.add(Counter::Retransmitted, self.cursor.min(self.frontier) - start);
        self.frontier = self.frontier.max(self.cursor);
        if self.deadline == Time::NEVER && self.cursor != start {
            self.deadline = cx.now + self.timeout(cx);
        }
    }

    /// Accounts for the packet at the cursor, and returns whether somebody waits for its acknowledgement.
    #[inline]
    fn advance_cursor(&mut self, cx: &mut Context<'_>) -> bool {
        let request = &self.queue[self.sending];
        let end = request.packet_end(self.cursor, cx.attrs);
        let cost = request.cost(end - self.cursor, cx.attrs);
        self.cursor = end;
        self.in_flight_cost += cost;
        self.unrequested += cost.window;
        cx.path.charge(cost);
        self.reads += request.read_places();
        self.sending += usize::from(end == request.end);
        request.is_read() || request.signalled && end == request.end || cx.path.wants_ack(self.unrequested)
    }

    fn probe(&mut self, cx: &mut Context<'_>, batch: &mut SendBatch) {
        if self.mode == Mode::ProbeDue && !batch.is_full() {
            let (header, source) = self.queue[self.complete].packet(self.unacked, cx.attrs);
            batch.allow_joining(cx.attrs.peer_is_soft);
            batch.push(&cx.attrs.route, &Header { ack_request: true, ..header }, source);
            if let Some(sample) = &mut self.sample {
                sample.was_repeated |= sample.sequence == self.unacked;
            }
            cx.counters.add(Counter::Retransmitted, 1);
            (self.mode, self.deadline) = (Mode::ProbeSent, cx.now + self.timeout(cx));
        }
    }

    #[inline]
    fn timeout(&self, cx: &Context<'_>) -> Duration {
        if let Some((timeout, _)) = self.fixed {
            return timeout;
        }
        let least = if cx.attrs.peer_is_soft { SOFT_TIMEOUT_MIN } else { TIMEOUT_MIN };
        let timeout = cx.path.timeout().max(least);
        if self.timeouts == 0 { timeout } else { timeout * (1 << self.timeouts.min(10)) }.min(TIMEOUT_MAX)
    }

    pub fn handle_timeout(&mut self, cx: &mut Context<'_>) -> Result<(), QueuePairError> {
        if cx.now < self.deadline {
            return Ok(());
        }
        if self.mode != Mode::Paused {
            cx.counters.add(Counter::Timeouts, 1);
            // The retry time-out counts the waits, not the clock, so a pause of our own is not held against the peer.
            self.waited += self.timeout(cx);
            self.timeouts += 1;
            if self.fixed.map_or(self.waited >= RETRY_TIMEOUT, |(_, retries)| self.timeouts > retries) {
                return Err(QueuePairError::RetriesExceeded);
            }
        }
        self.set_mode(Mode::ProbeDue, cx.path);
        self.deadline = Time::NEVER;
        Ok(())
    }

    /// Where a packet's payload goes, if it claims to be the READ response that is awaited next.
    #[inline]
    pub fn landing(&self, attrs: &RcAttributes, header: &Header, length: usize) -> Option<Landing> {
        let is_next = header.psn == Psn::new(self.unacked as u32) && self.unacked < self.frontier;
        if header.opcode.operation() != Operation::ReadResponse || !is_next {
            return None;
        }
        let request = &self.queue[self.complete];
        let place = request.destination(self.unacked, attrs).filter(|place| place.len() == length)?;
        let next = self.queue.get(self.complete + usize::from(self.unacked + 1 == request.end));
        let upcoming = next.and_then(|next| next.destination(self.unacked + 1, attrs));
        Some(Landing { place, upcoming: upcoming.unwrap_or_default() })
    }

    /// Takes an ACK, a NAK or a READ response, whose payload may be at its [landing](Self::landing) already.
    #[inline]
    pub fn handle_response(
        &mut self,
        cx: &mut Context<'_>,
        header: &Header,
        payload: &[u8],
        has_landed: bool,
    ) -> Result<(), QueuePairError> {
        let sequence = self.unacked + u64::from(header.psn.since(Psn::new(self.unacked as u32)));
        if sequence >= self.frontier {
            cx.counters.add(Counter::Duplicate, 1);
            return Ok(());
        }
        let is_data = header.opcode.operation() == Operation::ReadResponse;
        let is_ack = !is_data && header.syndrome.is_ack();
        // Every response acknowledges all that came before it, but no READ.
        let (before, through) = (self.unacked, sequence + u64::from(is_ack));
        while self.unacked < through && !self.queue[self.complete].is_read() {
            self.acknowledge(through.min(self.queue[self.complete].end), cx);
        }
        let passed_a_read = self.unacked < through;
        if is_data && !passed_a_read {
            if !has_landed {
                let place = self.queue[self.complete].destination(sequence, cx.attrs);
                let place = place.filter(|place| place.len() == payload.len());
                place.ok_or(QueuePairError::Protocol)?.write(0, payload);
            }
            self.acknowledge(sequence + 1, cx);
        }
        if self.unacked != before {
            self.handle_progress(before, cx);
        }
        if !is_data && !is_ack {
            return self.handle_nak(header.syndrome, cx);
        }
        if passed_a_read && (is_data || self.unacked >= self.recovery_end) {
            cx.counters.add(Counter::OutOfSequence, 1);
            // Responses keep rising until our repeat has arrived; a lower one shows that the loss has recurred.
            if self.last_out_of_order.replace(sequence).is_none_or(|last| sequence < last) {
                self.go_back(cx);
            }
        }
        Ok(())
    }

    /// Moves `unacked` to `end`, which is within the oldest request.
    #[inline]
    fn acknowledge(&mut self, end: u64, cx: &mut Context<'_>) {
        let request = &self.queue[self.complete];
        let cost = request.cost(end.min(self.cursor) - self.unacked, cx.attrs);
        self.in_flight_cost -= cost;
        if self.mode == Mode::Flowing {
            cx.path.refund(cost);
        }
        cx.path.handle_delivery(cost.window);
        if request.is_read() && end <= self.cursor && request.packet_end(self.unacked, cx.attrs) == end {
            self.reads -= request.read_places();
        }
        self.complete += usize::from(end == request.end);
        self.unacked = end;
        if self.cursor < end {
            (self.cursor, self.sending) = (end, self.complete);
        }
    }

    #[inline]
    fn handle_progress(&mut self, before: u64, cx: &mut Context<'_>) {
        if let Some((_, sent)) = self.timed.take_if(|(sequence, _)| *sequence < self.unacked) {
            // After a timeout this may be too long, which errs on the safe side, and lets a slow peer be learnt.
            cx.path.handle_round_trip(cx.now.nanos_since(sent).min(2 * self.timeout(cx).as_nanos() as u64));
        }
        match self.sample.take_if(|sample| sample.sequence < self.unacked) {
            Some(sample) if sample.was_repeated => cx.path.segmentation.handle_loss(sample, cx.counters),
            // The peer may have had a retransmitted packet from before.
            Some(sample) if sample.sequence >= self.recovery_end => cx.path.segmentation.handle_arrival(),
            _ => {}
        }
        (self.timeouts, self.waited, self.go_backs, self.last_out_of_order) = (0, Duration::ZERO, 0, None);
        self.not_ready = 0;
        // An answer to the probe alone means that what followed it was lost.
        if self.mode == Mode::ProbeSent && self.unacked == before + 1 && self.unacked < self.cursor {
            self.go_back(cx);
        }
        self.set_mode(Mode::Flowing, cx.path);
        self.deadline = if self.unacked < self.cursor { cx.now + self.timeout(cx) } else { Time::NEVER };
    }

    #[cold]
    fn handle_nak(&mut self, syndrome: Syndrome, cx: &mut Context<'_>) -> Result<(), QueuePairError> {
        if let Some(micros) = syndrome.not_ready_micros() {
            cx.counters.add(Counter::NotReadyReceived, 1);
            self.not_ready = self.not_ready.saturating_add(u32::from(self.mode != Mode::Paused));
            if self.not_ready_max.is_some_and(|most| self.not_ready > most) {
                return Err(QueuePairError::ReceiverNotReady);
            }
            self.rewind(cx.path);
            (self.timeouts, self.waited) = (0, Duration::ZERO);
            (self.mode, self.deadline) = (Mode::Paused, cx.now + Duration::from_micros(micros.into()));
            return Ok(());
        }
        cx.counters.add(Counter::NaksReceived, 1);
        match syndrome {
            Syndrome::SEQUENCE_ERROR => {
                self.go_back(cx);
                Ok(())
            }
            Syndrome::ACCESS_ERROR => Err(QueuePairError::RemoteAccess),
            Syndrome::INVALID_REQUEST | Syndrome::OPERATION_ERROR => Err(QueuePairError::RemoteRefused),
            _ => Err(QueuePairError::Protocol),
        }
    }

    #[cold]
    fn go_back(&mut self, cx: &mut Context<'_>) {
        if self.mode != Mode::Paused && self.go_backs < GO_BACKS_MAX {
            self.go_backs += 1;
            if let Some(sample) = self.sample.filter(|sample| sample.sequence == self.unacked) {
                cx.path.segmentation.handle_loss(sample, cx.counters);
            }
            cx.path.handle_congestion(cx.now);
            self.rewind(cx.path);
            self.queue.iter_mut().for_each(WorkRequest::shorten_requests);
            (self.mode, self.deadline) = (Mode::Flowing, Time::NEVER);
        }
    }

    fn rewind(&mut self, path: &mut Path) {
        if self.mode == Mode::Flowing {
            path.refund(self.in_flight_cost);
        }
        (self.cursor, self.sending, self.recovery_end) = (self.unacked, self.complete, self.frontier);
        (self.in_flight_cost, self.reads, self.timed, self.sample) = (Cost::default(), 0, None, None);
    }

    #[inline]
    fn set_mode(&mut self, mode: Mode, path: &mut Path) {
        match (self.mode == Mode::Flowing, mode == Mode::Flowing) {
            (true, false) => path.refund(self.in_flight_cost),
            (false, true) => path.charge(self.in_flight_cost),
            _ => {}
        }
        self.mode = mode;
    }
}
