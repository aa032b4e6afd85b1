//! All of one worker's queue pairs. Only those on one of its lists cost any time.
//!
//! Call [`Transport::handle_packet`] for what arrives, then [`Transport::handle_timeouts`] and
//! [`Transport::poll_completions`]; after posting, [`Transport::poll_transmit`] until it is done.

use std::net::SocketAddr;
use std::sync::atomic::Ordering;

use rocewell_engine::{Slab, Span, Time, Wakeup};
use rocewell_wire::roce::Operation;

use super::receive_buffer::Share;
use super::responder::{self, Receive};
use super::{Path, RcState, requester};
use crate::soft::counters::{Counter, Counters};
use crate::soft::incoming::Incoming;
use crate::soft::ip_ids::IpIds;
use crate::soft::regions::RegionGuard;
use crate::soft::send_batch::SendBatch;
use crate::{Completion, Handle, Kind, Options, PostError, QueuePairError, Work};

/// Timers are checked no more often than this, plus this for each queue pair that has one.
const SCAN_NANOS: u64 = 5000;
const SCAN_NANOS_EACH: u64 = 100;

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Open,
    Failed,
    Closed,
}

/// The lists that a queue pair can be on.
#[derive(Clone, Copy)]
enum List {
    /// Has something to send.
    Ready,
    /// Waits for room in its path's window.
    Blocked,
    Timed,
    /// Has completions that there was no room for.
    Reporting,
}

struct Attached {
    rc: Box<RcState>,
    tag: u32,
    /// Meaningless unless the machine is connected.
    path: u32,
    state: State,
    is_listed: [bool; 4],
    ip_ids: IpIds,
    has_received: bool,
    has_sent: bool,
    /// Still to be reported, in this order.
    returned: Option<u32>,
    ending: Option<Kind>,
}

struct Lists {
    members: [Vec<u32>; 4],
    /// No timer is due before this.
    earliest: Time,
}

impl Lists {
    #[inline]
    fn add(&mut self, list: List, key: u32, pair: &mut Attached) {
        if !std::mem::replace(&mut pair.is_listed[list as usize], true) {
            self.members[list as usize].push(key);
        }
    }

    /// Puts a queue pair on the lists that its state calls for.
    #[inline]
    fn file(&mut self, key: u32, pair: &mut Attached, when_sending: List) {
        let RcState { attrs, requester, responder, .. } = &*pair.rc;
        let (responds, deadline) = (responder.wants_to_send(), pair.deadline());
        if attrs.as_ref().is_some_and(|attrs| requester.wants_to_send(attrs))
            && !pair.is_listed[List::Blocked as usize]
        {
            self.add(when_sending, key, pair);
        }
        if responds {
            self.add(List::Ready, key, pair);
        }
        if deadline != Time::NEVER {
            self.earliest = self.earliest.min(deadline);
            self.add(List::Timed, key, pair);
        }
        if pair.has_reports() {
            self.add(List::Reporting, key, pair);
        }
    }
}

impl Attached {
    #[inline]
    fn deadline(&self) -> Time {
        self.rc.requester.deadline().min(self.rc.responder.deadline())
    }

    #[inline]
    fn has_reports(&self) -> bool {
        self.rc.requester.has_completions() || self.returned.is_some() || self.ending.is_some()
    }

    #[inline]
    fn report(&mut self, out: &mut Vec<Completion>) {
        while out.len() < out.capacity() {
            let next = (self.rc.requester.poll_completion().map(|id| (id, Kind::Done)))
                .or_else(|| self.returned.take().map(|id| (id, Kind::Returned)))
                .or_else(|| self.ending.take().map(|kind| (0, kind)));
            let Some((id, kind)) = next else { break };
            out.push(Completion { tag: self.tag, id, kind });
        }
    }

    fn stop(&mut self, state: State, ending: Kind, paths: &mut Slab<Path>) {
        if self.rc.is_connected() {
            self.rc.requester.abandon(&mut paths[self.path]);
        }
        self.returned = self.returned.or(self.rc.responder.abandon());
        (self.state, self.ending) = (state, Some(ending));
    }

    #[cold]
    fn fail(&mut self, failure: QueuePairError, paths: &mut Slab<Path>, counters: &Counters) {
        if self.state == State::Open {
            counters.add(Counter::Failures, 1);
            self.stop(State::Failed, Kind::Failed(failure), paths);
        }
    }
}

pub struct Transport {
    pairs: Slab<Attached>,
    /// By the low 16 bits of the QPN: the key in `pairs` plus one, or zero.
    keys: Vec<u16>,
    paths: Slab<Path>,
    lists: Lists,
    /// Lets a list be walked while its members are filed anew.
    spare: Vec<u32>,
    next_scan: Time,
    /// Whether some window may have opened since the blocked were last tried.
    has_opened: bool,
    /// Whether [`Self::poll_transmit`] has begun, and is not yet done.
    is_in_round: bool,
    shared_receives: Vec<Receive>,
    shared_receives_max: usize,
    /// Holds nothing. Each path gets another.
    share: Share,
}

impl Transport {
    pub const QUEUE_PAIRS_MAX: u32 = 60_000;

    pub fn new(options: &Options, receive_buffer: usize) -> Self {
        let most = options.queue_pairs_max.min(Self::QUEUE_PAIRS_MAX) as usize;
        Self {
            pairs: Slab::new(most),
            keys: vec![0; 1 << 16],
            paths: Slab::new(most),
            lists: Lists {
                members: std::array::from_fn(|_| Vec::with_capacity(most)),
                earliest: Time::NEVER,
            },
            spare: Vec::with_capacity(most),
            next_scan: Time(0),
            has_opened: false,
            is_in_round: false,
            shared_receives: Vec::with_capacity(options.shared_receives as usize),
            shared_receives_max: options.shared_receives as usize,
            share: Share::new(receive_buffer),
        }
    }

    pub fn attach(&mut self, rc: Box<RcState>, tag: u32) -> Handle {
        const RESERVED: &str = "creating the queue pair reserved its place";
        let path = rc.attrs.map_or(0, |attrs| {
            let (peer, socket_index) = (attrs.route.peer, attrs.route.socket_index);
            let is_it = |path: &Path| path.peer == peer && path.socket_index == socket_index;
            let known = self.paths.iter().find_map(|(key, path)| is_it(path).then_some(key));
            let add = || self.paths.insert(Path::new(&attrs, self.share.another())).ok();
            let key = known.or_else(add).expect(RESERVED);
            self.paths[key].users += 1;
            key
        });
        let slot = usize::from(rc.qpn as u16);
        let pair = Attached {
            rc,
            tag,
            path,
            state: State::Open,
            is_listed: [false; 4],
            ip_ids: IpIds::default(),
            has_received: false,
            has_sent: false,
            returned: None,
            ending: None,
        };
        let key = self.pairs.insert(pair).ok().expect(RESERVED);
        self.keys[slot] = key as u16 + 1;
        Handle(key)
    }

    pub fn close(&mut self, Handle(key): Handle) {
        let pair = &mut self.pairs[key];
        if pair.state != State::Closed {
            pair.stop(State::Closed, Kind::Drained, &mut self.paths);
            while pair.rc.requester.poll_completion().is_some() {}
            pair.rc.responder.close();
            self.lists.file(key, pair, List::Ready);
            self.has_opened = true;
        }
    }

    pub fn detach(&mut self, Handle(key): Handle) -> Box<RcState> {
        self.close(Handle(key));
        let pair = self.pairs.remove(key).expect("the queue pair is attached");
        self.keys[usize::from(pair.rc.qpn as u16)] = 0;
        for (members, _) in
            self.lists.members.iter_mut().zip(pair.is_listed).filter(|(_, is_listed)| *is_listed)
        {
            members.retain(|member| *member != key);
        }
        if pair.rc.is_connected() {
            self.paths[pair.path].users -= 1;
            if self.paths[pair.path].users == 0 {
                self.paths.remove(pair.path);
            }
        }
        pair.rc
    }

    #[inline]
    pub fn post_shared_receive(&mut self, id: u32, buffer: Span) -> Result<(), PostError> {
        if self.shared_receives.len() == self.shared_receives_max {
            return Err(PostError::Full);
        }
        self.shared_receives.push(Receive { id, buffer });
        Ok(())
    }

    #[inline]
    pub fn post_receive(&mut self, Handle(key): Handle, id: u32, buffer: Span) -> Result<(), PostError> {
        let pair =
            self.pairs.get_mut(key).filter(|pair| pair.state == State::Open).ok_or(PostError::Closed)?;
        pair.rc.responder.post_receive(Receive { id, buffer })
    }

    #[inline(always)]
    pub fn post(&mut self, Handle(key): Handle, work: &Work<'_>) -> Result<(), PostError> {
        let pair =
            self.pairs.get_mut(key).filter(|pair| pair.state == State::Open).ok_or(PostError::Closed)?;
        let RcState { attrs: Some(attrs), requester, .. } = &mut *pair.rc else {
            return Err(PostError::Closed);
        };
        requester.post(work, attrs, &self.paths[pair.path])?;
        if !pair.is_listed[List::Blocked as usize] {
            self.lists.add(List::Ready, key, pair);
        }
        Ok(())
    }

    /// Its own, and while it may only be waiting for its turn at the window, those of its whole path.
    pub fn acknowledgements(&self, Handle(key): Handle) -> u32 {
        let Attached { rc, path, .. } = &self.pairs[key];
        let own = rc.requester.acknowledged() as u32;
        let is_waiting = rc.is_connected() && rc.requester.is_flowing();
        own.wrapping_add(if is_waiting { self.paths[*path].deliveries } else { 0 })
    }

    /// One for each path.
    pub fn peers(&self) -> impl Iterator<Item = SocketAddr> {
        self.paths.iter().map(|(_, path)| path.peer)
    }

    pub fn relocate(&mut self, Handle(key): Handle, id: u32, copy: Span) {
        self.pairs[key].rc.requester.relocate(id, copy);
    }

    /// `out` must have room for one completion.
    #[inline]
    pub fn handle_packet(
        &mut self,
        now: Time,
        packet: &mut Incoming<'_>,
        has_likely_id: impl FnOnce(&mut IpIds, u16) -> bool,
        regions: &mut RegionGuard<'_>,
        counters: &Counters,
        out: &mut Vec<Completion>,
    ) {
        let (qpn, source) = (packet.header.qpn, packet.envelope.source);
        let key = u32::from(self.keys[usize::from(qpn as u16)]).wrapping_sub(1);
        let found = self.pairs.get_mut(key).filter(|pair| pair.rc.qpn == qpn && pair.state != State::Closed);
        let refuse =
            |packet: &mut Incoming<'_>, cause| counters.add(packet.check(None).err().unwrap_or(cause), 1);
        let Some(pair) = found else { return refuse(packet, Counter::UnknownQueuePair) };
        let RcState { attrs, requester, responder, has_received, .. } = &mut *pair.rc;
        let Some(attrs) = attrs.as_ref().filter(|attrs| attrs.route.admits(source)) else {
            return refuse(packet, Counter::WrongSource);
        };
        let landing = requester.landing(attrs, &packet.header, packet.payload.len());
        if packet.check(landing).is_err() || !has_likely_id(&mut pair.ip_ids, packet.envelope.ip_id) {
            return counters.add(Counter::BadIcrc, 1);
        }
        let Incoming { ref header, payload, envelope, .. } = *packet;
        if !std::mem::replace(&mut pair.has_received, true) {
            has_received.store(true, Ordering::Relaxed);
        }
        let (operation, mut result) = (header.opcode.operation(), Ok(()));
        if envelope.is_marked && operation != Operation::Congestion {
            responder.handle_mark(now);
            // We asked for it, so it is our window that sets the pace.
            if operation == Operation::ReadResponse {
                self.paths[pair.path].handle_congestion(now);
            }
        }
        match operation {
            Operation::Send | Operation::Write | Operation::Read if pair.state == State::Open => {
                let shared_receives = &mut self.shared_receives;
                let mut cx = responder::Context { now, attrs, regions, shared_receives, counters };
                match responder.handle_request(&mut cx, header, payload) {
                    Ok(Some((id, kind))) => out.push(Completion { tag: pair.tag, id, kind }),
                    Ok(None) => {}
                    Err(failure) => result = Err(failure),
                }
            }
            Operation::Send | Operation::Write | Operation::Read => responder.repeat_nak(),
            Operation::Acknowledge | Operation::ReadResponse => {
                let mut cx = requester::Context { now, attrs, path: &mut self.paths[pair.path], counters };
                result = requester.handle_response(&mut cx, header, payload, landing.is_some());
                pair.report(out);
                self.has_opened = true;
            }
            Operation::Congestion => {
                counters.add(Counter::CongestionNotices, 1);
                self.paths[pair.path].handle_congestion(now);
            }
            Operation::Datagram => counters.add(Counter::Unsupported, 1),
        }
        if let Err(failure) = result {
            pair.fail(failure, &mut self.paths, counters);
            self.has_opened = true;
        }
        self.lists.file(key, pair, List::Ready);
    }

    #[inline]
    pub fn handle_timeouts(&mut self, now: Time, counters: &Counters) {
        if now >= self.lists.earliest && now >= self.next_scan {
            self.scan_timers(now, now, counters);
        }
    }

    /// Makes every ACK that is being held back urgent, and brings [`Self::arm`] up to date.
    pub fn release_acks(&mut self, now: Time, counters: &Counters) {
        self.scan_timers(now, Time::NEVER, counters);
    }

    fn scan_timers(&mut self, now: Time, acks_due_by: Time, counters: &Counters) {
        self.lists.earliest = Time::NEVER;
        self.next_scan = Time(now.0 + SCAN_NANOS + SCAN_NANOS_EACH * self.members(List::Timed).len() as u64);
        self.drain(List::Timed, |this, key| {
            let pair = &mut this.pairs[key];
            let RcState { attrs: Some(attrs), requester, responder, .. } = &mut *pair.rc else { return };
            responder.handle_timeout(acks_due_by);
            this.has_opened |= requester.deadline() <= now;
            let mut cx = requester::Context { now, attrs, path: &mut this.paths[pair.path], counters };
            if let Err(failure) = requester.handle_timeout(&mut cx) {
                pair.fail(failure, &mut this.paths, counters);
            }
            this.lists.file(key, pair, List::Ready);
        });
    }

    #[inline]
    pub fn poll_completions(&mut self, out: &mut Vec<Completion>) {
        self.drain(List::Reporting, |this, key| {
            this.pairs[key].report(out);
            this.lists.file(key, &mut this.pairs[key], List::Ready);
        });
    }

    #[inline]
    pub fn wants_to_send(&self) -> bool {
        !self.members(List::Ready).is_empty() || self.has_opened && !self.members(List::Blocked).is_empty()
    }

    pub fn arm(&self) -> Wakeup {
        if self.wants_to_send() || !self.members(List::Reporting).is_empty() {
            return Wakeup::Now;
        }
        Wakeup::At(self.lists.earliest.max(self.next_scan))
    }

    /// Gives each ready queue pair a turn, and returns false if the batch filled up first. Bulk data
    /// goes first, then small messages, then ACKs, so that packets of one size lie together.
    pub fn poll_transmit(
        &mut self,
        now: Time,
        regions: &mut RegionGuard<'_>,
        counters: &Counters,
        batch: &mut SendBatch,
    ) -> bool {
        if !std::mem::replace(&mut self.is_in_round, true) {
            self.group_ready();
        }
        if std::mem::take(&mut self.has_opened) {
            self.unblock();
        }
        let is_done = self.send_requests(now, regions, counters, batch, true)
            && self.send_requests(now, regions, counters, batch, false)
            && self.send_acknowledgements(now, counters, batch);
        batch.seal();
        if is_done {
            self.is_in_round = false;
            // Those that got nothing queue for the window ahead of those that did.
            let pairs = &self.pairs;
            let ready = &mut self.lists.members[List::Ready as usize];
            let starved = ready.iter().position(|key| !pairs[*key].has_sent).unwrap_or(0);
            ready.rotate_left(starved);
            self.drain(List::Ready, |this, key| {
                this.pairs[key].has_sent = false;
                this.pairs[key].rc.responder.end_turn();
                this.lists.file(key, &mut this.pairs[key], List::Blocked);
            });
        }
        is_done
    }

    /// Puts those next to each other whose packets can share a datagram.
    fn group_ready(&mut self) {
        self.lists.members[List::Ready as usize].sort_unstable_by_key(|key| {
            let pair = &self.pairs[*key];
            (pair.path, pair.rc.attrs.as_ref().and_then(|attrs| attrs.route.sender))
        });
    }

    /// Puts the blocked, in their order, ahead of the ready.
    fn unblock(&mut self) {
        let newcomers = self.members(List::Ready).len();
        self.drain(List::Blocked, |this, key| this.lists.add(List::Ready, key, &mut this.pairs[key]));
        self.lists.members[List::Ready as usize].rotate_left(newcomers);
    }

    fn send_requests(
        &mut self,
        now: Time,
        regions: &mut RegionGuard<'_>,
        counters: &Counters,
        batch: &mut SendBatch,
        bulk_only: bool,
    ) -> bool {
        self.lists.members[List::Ready as usize].iter().all(|&key| {
            let (pair, before) = (&mut self.pairs[key], batch.packets());
            let RcState { attrs: Some(attrs), requester, responder, .. } = &mut *pair.rc else {
                return true;
            };
            let mut cx = requester::Context { now, attrs, path: &mut self.paths[pair.path], counters };
            batch.allow_joining(cx.path.segmentation.allows_responses());
            let result = responder.poll_responses(attrs, regions, batch);
            requester.poll_transmit(&mut cx, batch, bulk_only);
            pair.has_sent |= batch.packets() != before;
            if let Err(failure) = result {
                pair.fail(failure, &mut self.paths, counters);
                self.has_opened = true;
            }
            !batch.is_full()
        })
    }

    fn send_acknowledgements(&mut self, now: Time, counters: &Counters, batch: &mut SendBatch) -> bool {
        self.lists.members[List::Ready as usize].iter().all(|&key| {
            let pair = &mut self.pairs[key];
            if let RcState { attrs: Some(attrs), responder, .. } = &mut *pair.rc {
                batch.allow_joining(self.paths[pair.path].segmentation.allows_responses());
                responder.poll_notice(attrs, batch, counters);
                if !batch.is_full() {
                    responder.poll_acknowledgement(now, attrs, pair.has_sent, batch, counters);
                }
            }
            !batch.is_full()
        })
    }

    #[inline]
    fn members(&self, list: List) -> &[u32] {
        &self.lists.members[list as usize]
    }

    /// Empties a list, and visits those who were on it. They may be put on it again.
    #[inline]
    fn drain(&mut self, list: List, mut visit: impl FnMut(&mut Self, u32)) {
        if self.members(list).is_empty() {
            return;
        }
        let mut members =
            std::mem::replace(&mut self.lists.members[list as usize], std::mem::take(&mut self.spare));
        for key in members.drain(..) {
            self.pairs[key].is_listed[list as usize] = false;
            visit(self, key);
        }
        self.spare = members;
    }
}
