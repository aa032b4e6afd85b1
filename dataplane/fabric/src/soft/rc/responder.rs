//! The receiving half of a queue pair: it executes requests in order, and sends the ACKs and responses (9.7.4, 9.7.5).

use std::collections::VecDeque;
use std::time::Duration;

use rocewell_engine::{Span, Time};
use rocewell_wire::roce::{CONGESTION_PAYLOAD, Header, Opcode, Operation, Psn, Syndrome};

use super::RcAttributes;
use crate::soft::counters::{Counter, Counters};
use crate::soft::regions::RegionGuard;
use crate::soft::send_batch::{SendBatch, Source};
use crate::{Access, Extra, Kind, PostError, QueuePairError, Receives, Remote};

/// How long an ACK that was asked for waits for the application's answer to carry it.
pub const ACK_DELAY: Duration = Duration::from_micros(20);
/// How long one that was not asked for waits for a datagram with room.
pub const IDLE_ACK_DELAY: Duration = Duration::from_micros(150);
/// The least time between two congestion notices, as in DCQCN.
const NOTICE_INTERVAL: Duration = Duration::from_micros(50);
/// The timer code for 0.32 ms.
const NOT_READY: Syndrome = Syndrome::not_ready(10);
/// What one queue pair may send of READ responses before the others have had their turn, and the application has
/// polled. It is two full datagrams: with more, the peer runs out of commands while we send it data.
const TURN_BYTES: u32 = 120 << 10;
/// A READ may use a quarter of the sequence space, so that its duplicates still look old.
const READ_PACKETS_MAX: u32 = 1 << 22;

#[derive(Clone, Copy)]
pub struct Receive {
    pub id: u32,
    pub buffer: Span,
}

/// The message whose first packet has come and whose last has not.
#[derive(Clone, Copy)]
enum Partial {
    None,
    Send { receive: Receive, length: u32 },
    Write { next: Remote, left: u32, length: u32 },
}

/// What is left to send of a READ's response.
struct ReadResponse {
    psn: Psn,
    from: Remote,
    left: u32,
    /// As of its request's arrival, so that it does not count READs that are still unanswered.
    msn: u32,
    has_begun: bool,
    /// The requester may have had its data already, and so the key may rightly be gone.
    is_repeat: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum PendingAck {
    None,
    Unrequested,
    Requested,
    Urgent,
}

enum RequestError {
    NotReady,
    /// Dropped without an answer; the requester will send it again.
    Busy,
    Fatal(Syndrome, QueuePairError),
}

const INVALID: RequestError = RequestError::Fatal(Syndrome::INVALID_REQUEST, QueuePairError::Protocol);
const FORBIDDEN: RequestError = RequestError::Fatal(Syndrome::ACCESS_ERROR, QueuePairError::AccessViolation);

/// A receive's id, and what happened to it.
type Delivery = Option<(u32, Kind)>;
type Executed = Result<Delivery, RequestError>;

/// What a responder uses beside its own state.
pub struct Context<'a, 'p> {
    pub now: Time,
    pub attrs: &'a RcAttributes,
    pub regions: &'a mut RegionGuard<'p>,
    /// Used newest first, while they are still in the cache.
    pub shared_receives: &'a mut Vec<Receive>,
    pub counters: &'a Counters,
}

pub struct Responder {
    expected: Psn,
    /// The last packet that was not a READ. An ACK never names a READ, which only its data completes.
    acknowledgeable: Psn,
    messages: u32,
    partial: Partial,
    receives: Receives,
    own_receives: VecDeque<Receive>,
    responses: VecDeque<ReadResponse>,
    /// What is left of its turn, in which each packet counts as a whole MTU.
    turn: u32,
    pending_ack: PendingAck,
    deadline: Time,
    /// The NAK that `expected` has had, and whether that is still to be sent.
    nak: Option<Syndrome>,
    is_nak_pending: bool,
    /// The last packet that came beyond `expected`.
    last_out_of_order: Psn,
    is_notice_pending: bool,
    next_notice: Time,
}

impl Responder {
    pub fn new(receives: Receives) -> Self {
        Self {
            expected: Psn::default(),
            acknowledgeable: Psn::default(),
            messages: 0,
            partial: Partial::None,
            receives,
            own_receives: VecDeque::with_capacity(receives.own() as usize),
            responses: VecDeque::new(),
            turn: TURN_BYTES,
            pending_ack: PendingAck::None,
            deadline: Time::NEVER,
            nak: None,
            is_nak_pending: false,
            last_out_of_order: Psn::default(),
            is_notice_pending: false,
            next_notice: Time(0),
        }
    }

    pub fn connect(&mut self, first_psn: Psn, reads: u8) {
        (self.expected, self.acknowledgeable) = (first_psn, first_psn - 1);
        self.responses = VecDeque::with_capacity(reads.into());
    }

    #[inline]
    pub fn post_receive(&mut self, receive: Receive) -> Result<(), PostError> {
        match self.receives {
            Receives::Own(depth) if self.own_receives.len() < depth as usize => {
                self.own_receives.push_back(receive);
                Ok(())
            }
            _ => Err(PostError::Full),
        }
    }

    #[inline]
    pub fn deadline(&self) -> Time {
        self.deadline
    }

    #[inline]
    pub fn wants_to_send(&self) -> bool {
        self.pending_ack == PendingAck::Urgent || !self.responses.is_empty() || self.is_notice_pending
    }

    /// A packet has come with an ECN mark.
    #[cold]
    pub fn handle_mark(&mut self, now: Time) {
        if now >= self.next_notice {
            (self.is_notice_pending, self.next_notice) = (true, now + NOTICE_INTERVAL);
        }
    }

    /// Makes an ACK that is due by `now` urgent.
    pub fn handle_timeout(&mut self, now: Time) {
        if self.pending_ack != PendingAck::None && self.deadline <= now {
            self.schedule_ack_now();
        }
    }

    /// Gives up a message that is under way. Returns the shared receive that it had taken.
    pub fn abandon(&mut self) -> Option<u32> {
        match std::mem::replace(&mut self.partial, Partial::None) {
            Partial::Send { receive, .. } if self.receives == Receives::Shared => Some(receive.id),
            _ => None,
        }
    }

    /// Leaves only the last acknowledgement to send. That could pass an unanswered READ, which reads as loss.
    pub fn close(&mut self) {
        self.responses.clear();
        self.handle_timeout(Time::NEVER);
    }

    /// After a failure, a request gets the fatal NAK again, in case that was lost.
    pub fn repeat_nak(&mut self) {
        if let Some(fatal @ (Syndrome::INVALID_REQUEST | Syndrome::ACCESS_ERROR)) = self.nak {
            self.schedule_nak(fatal);
        }
    }

    #[inline]
    pub fn handle_request(
        &mut self,
        cx: &mut Context<'_, '_>,
        header: &Header,
        payload: &[u8],
    ) -> Result<Delivery, QueuePairError> {
        if header.psn != self.expected {
            self.handle_unexpected(cx, header);
            return Ok(None);
        }
        match self.execute(cx, header, payload) {
            Ok(delivery) => Ok(delivery),
            Err(RequestError::Busy) => {
                cx.counters.add(Counter::TooManyReads, 1);
                Ok(None)
            }
            Err(RequestError::NotReady) => {
                self.schedule_nak(NOT_READY);
                self.last_out_of_order = header.psn;
                Ok(None)
            }
            Err(RequestError::Fatal(syndrome, failure)) => {
                self.schedule_nak(syndrome);
                Err(failure)
            }
        }
    }

    #[inline]
    fn execute(&mut self, cx: &mut Context<'_, '_>, header: &Header, payload: &[u8]) -> Executed {
        let (opcode, mtu) = (header.opcode, cx.attrs.mtu as usize);
        let fits = if opcode.is_last() { payload.len() <= mtu } else { payload.len() == mtu };
        if !fits || opcode.is_first() != matches!(self.partial, Partial::None) {
            return Err(INVALID);
        }
        let delivery = match opcode.operation() {
            Operation::Write => self.write(cx, header, payload)?,
            Operation::Send => self.send(cx, header, payload)?,
            Operation::Read if payload.is_empty() => return self.read(cx, header).map(|()| None),
            _ => return Err(INVALID),
        };
        self.messages = self.messages.wrapping_add(opcode.is_last().into());
        (self.acknowledgeable, self.expected, self.nak) = (header.psn, header.psn + 1, None);
        match (header.ack_request, delivery) {
            (false, _) => self.schedule_ack(PendingAck::Unrequested, cx.now, IDLE_ACK_DELAY),
            (true, Some(_)) => self.schedule_ack(PendingAck::Requested, cx.now, ACK_DELAY),
            // The application has not been told, so no answer is coming.
            (true, None) => self.schedule_ack_now(),
        }
        Ok(delivery)
    }

    #[inline]
    fn send(&mut self, cx: &mut Context<'_, '_>, header: &Header, payload: &[u8]) -> Executed {
        let (receive, offset) = match self.partial {
            Partial::None => (self.take_receive(cx)?, 0),
            Partial::Send { receive, length } => (receive, length),
            Partial::Write { .. } => return Err(INVALID),
        };
        let length = offset.saturating_add(payload.len() as u32);
        self.partial = Partial::Send { receive, length };
        let too_long = RequestError::Fatal(Syndrome::INVALID_REQUEST, QueuePairError::TooLong);
        receive.buffer.get(offset as usize, payload.len()).ok_or(too_long)?.write(0, payload);
        let extra = match header.opcode {
            opcode if !opcode.is_last() => return Ok(None),
            opcode if opcode.has_immediate() => Extra::Immediate(header.word),
            opcode if !opcode.has_invalidate() => Extra::None,
            _ if cx.regions.invalidate(cx.attrs.domain, header.word) => Extra::Invalidate(header.word),
            _ => return Err(FORBIDDEN),
        };
        self.partial = Partial::None;
        Ok(Some((receive.id, Kind::Received { length, extra })))
    }

    #[inline]
    fn write(&mut self, cx: &mut Context<'_, '_>, header: &Header, payload: &[u8]) -> Executed {
        let (at, left, length) = match self.partial {
            Partial::None => {
                (Remote { address: header.address, key: header.key }, header.length, header.length)
            }
            Partial::Write { next, left, length } => (next, left, length),
            Partial::Send { .. } => return Err(INVALID),
        };
        let after = left.checked_sub(payload.len() as u32).ok_or(INVALID)?;
        if (after == 0) != header.opcode.is_last() {
            return Err(INVALID);
        }
        // All that is left is checked each time: nothing lands of a message that overruns, or after its key has gone.
        let target = cx.regions.resolve(cx.attrs.domain, at, left, Access::REMOTE_WRITE).ok_or(FORBIDDEN)?;
        let receive = header.opcode.has_immediate().then(|| self.take_receive(cx)).transpose()?;
        target.write(0, payload);
        let next = Remote { address: at.address.wrapping_add(payload.len() as u64), ..at };
        self.partial = match after {
            0 => Partial::None,
            left => Partial::Write { next, left, length },
        };
        Ok(receive.map(|receive| (receive.id, Kind::Written { length, immediate: header.word })))
    }

    #[inline]
    fn take_receive(&mut self, cx: &mut Context<'_, '_>) -> Result<Receive, RequestError> {
        match self.receives {
            Receives::Shared => cx.shared_receives.pop(),
            Receives::Own(_) => self.own_receives.pop_front(),
        }
        .ok_or(RequestError::NotReady)
    }

    fn read(&mut self, cx: &mut Context<'_, '_>, header: &Header) -> Result<(), RequestError> {
        self.queue_response(cx, header)?;
        self.messages = self.messages.wrapping_add(1);
        self.expected = header.psn + cx.attrs.packets(header.length);
        // The response acknowledges all that came before.
        (self.pending_ack, self.deadline, self.nak) = (PendingAck::None, Time::NEVER, None);
        Ok(())
    }

    fn queue_response(&mut self, cx: &mut Context<'_, '_>, header: &Header) -> Result<(), RequestError> {
        let (depth, from) = (cx.attrs.reads.responder, Remote { address: header.address, key: header.key });
        if depth == 0 || cx.attrs.packets(header.length) > READ_PACKETS_MAX {
            return Err(INVALID);
        }
        cx.regions.resolve(cx.attrs.domain, from, header.length, Access::REMOTE_READ).ok_or(FORBIDDEN)?;
        // Repeats that the requester no longer waits for can fill the queue, so this is not its fault.
        if self.responses.len() == usize::from(depth) {
            return Err(RequestError::Busy);
        }
        let (psn, is_repeat) = (header.psn, header.psn != self.expected);
        let msn = self.messages.wrapping_add((!is_repeat).into());
        let response = ReadResponse { psn, from, left: header.length, msn, has_begun: false, is_repeat };
        self.responses.push_back(response);
        Ok(())
    }

    #[cold]
    fn handle_unexpected(&mut self, cx: &mut Context<'_, '_>, header: &Header) {
        if !header.psn.precedes(self.expected) {
            cx.counters.add(Counter::OutOfSequence, 1);
            // One NAK for each round: a lower PSN shows that the requester went back and lost the packet again.
            let is_new_round =
                self.nak == Some(Syndrome::SEQUENCE_ERROR) && header.psn.precedes(self.last_out_of_order);
            if self.nak.is_none() || is_new_round {
                self.schedule_nak(Syndrome::SEQUENCE_ERROR);
            }
            self.last_out_of_order = header.psn;
            return;
        }
        cx.counters.add(Counter::Duplicate, 1);
        if header.opcode != Opcode::READ {
            self.schedule_ack_now();
        } else if cx.attrs.packets(header.length) <= self.expected.since(header.psn) {
            // The requester has gone back, and will ask again for all that follows.
            let attrs = cx.attrs;
            self.responses.retain(|earlier| !header.psn.precedes(earlier.psn + attrs.packets(earlier.left)));
            // A repeat that cannot be served ends nothing: it may be only a late copy.
            let _ = self.queue_response(cx, header);
        }
    }

    #[inline]
    fn schedule_ack(&mut self, pending_ack: PendingAck, now: Time, delay: Duration) {
        if pending_ack > self.pending_ack {
            (self.pending_ack, self.deadline) = (pending_ack, self.deadline.min(now + delay));
        }
    }

    #[inline]
    fn schedule_ack_now(&mut self) {
        (self.pending_ack, self.deadline) = (PendingAck::Urgent, Time::NEVER);
    }

    #[cold]
    fn schedule_nak(&mut self, syndrome: Syndrome) {
        (self.nak, self.is_nak_pending) = (Some(syndrome), true);
        self.schedule_ack_now();
    }

    /// Sends READ responses until the turn or the batch is used up. They must be sealed while `regions` lives.
    #[inline]
    pub fn poll_responses(
        &mut self,
        attrs: &RcAttributes,
        regions: &mut RegionGuard<'_>,
        batch: &mut SendBatch,
    ) -> Result<(), QueuePairError> {
        while let Some(response) = self.responses.front_mut().filter(|_| self.turn != 0 && !batch.is_full()) {
            if !regions.holds(response.from.key) {
                batch.seal();
            }
            let length = response.left.min(attrs.mtu);
            let Some(data) = regions.resolve(attrs.domain, response.from, length, Access::REMOTE_READ) else {
                if response.is_repeat {
                    self.responses.pop_front();
                    continue;
                }
                self.expected = response.psn;
                self.responses.clear();
                self.schedule_nak(Syndrome::ACCESS_ERROR);
                return Err(QueuePairError::AccessViolation);
            };
            let opcode = match (response.has_begun, length == response.left) {
                (false, true) => Opcode::READ_RESPONSE_ONLY,
                (false, false) => Opcode::READ_RESPONSE_FIRST,
                (true, false) => Opcode::READ_RESPONSE_MIDDLE,
                (true, true) => Opcode::READ_RESPONSE_LAST,
            };
            let header = Header { msn: response.msn, ..Header::new(opcode, attrs.peer_qpn, response.psn) };
            batch.push(&attrs.route, &header, Source::Memory(data));
            self.turn -= attrs.mtu;
            response.from.address = response.from.address.wrapping_add(length.into());
            (response.psn, response.left, response.has_begun) =
                (response.psn + 1, response.left - length, true);
            if opcode.is_last() {
                self.responses.pop_front();
            }
        }
        Ok(())
    }

    #[inline]
    pub fn end_turn(&mut self) {
        self.turn = TURN_BYTES;
    }

    /// Sends a congestion notice, if one is due. The batch must not be full.
    #[inline]
    pub fn poll_notice(&mut self, attrs: &RcAttributes, batch: &mut SendBatch, counters: &Counters) {
        if std::mem::take(&mut self.is_notice_pending) {
            let header = Header::new(Opcode::CONGESTION, attrs.peer_qpn, Psn::default());
            batch.push(&attrs.route, &header, Source::Bytes(&CONGESTION_PAYLOAD));
            counters.add(Counter::CongestionNoticesSent, 1);
        }
    }

    /// Sends an ACK or a NAK, if one is urgent, is free, or was asked for and `has_sent` holds.
    /// The batch must not be full.
    #[inline]
    pub fn poll_acknowledgement(
        &mut self,
        now: Time,
        attrs: &RcAttributes,
        has_sent: bool,
        batch: &mut SendBatch,
        counters: &Counters,
    ) {
        let is_due = match self.pending_ack {
            PendingAck::None => false,
            PendingAck::Urgent => true,
            PendingAck::Requested if has_sent => {
                batch.keep_lone_data_alone();
                true
            }
            // Beside a lone packet it is not quite free, so it lets half of its time go by.
            PendingAck::Unrequested if !batch.is_segmented() && now + IDLE_ACK_DELAY / 2 < self.deadline => {
                false
            }
            _ => batch.joins(&attrs.route, Opcode::ACKNOWLEDGE.packet_bytes(0)),
        };
        if !is_due || !self.responses.is_empty() {
            return;
        }
        let nak = self.nak.filter(|_| std::mem::take(&mut self.is_nak_pending));
        let (syndrome, psn) = nak.map_or((Syndrome::ACK, self.acknowledgeable), |nak| (nak, self.expected));
        match syndrome {
            Syndrome::ACK => {}
            NOT_READY => counters.add(Counter::NotReadySent, 1),
            _ => counters.add(Counter::NaksSent, 1),
        }
        let header =
            Header { syndrome, msn: self.messages, ..Header::new(Opcode::ACKNOWLEDGE, attrs.peer_qpn, psn) };
        batch.push(&attrs.route, &header, Source::Bytes(&[]));
        (self.pending_ack, self.deadline) = (PendingAck::None, Time::NEVER);
    }
}
