//! What peers' messages and the timers do to connections.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::net::SocketAddr;

use rocewell_engine::Time;
use rocewell_wire::cm::{About, Body, Message, ParseError, Reason, Request, Side};

use super::{
    Connection, Connections, DECISION_TIME, FIRST_RESEND, HALF_OPEN_MAX, HALF_OPEN_MAX_EACH, RESEND_MAX,
    RESENDS, State, is_soft, reads_of,
};
use crate::soft::MTU_MIN;
use crate::soft::counters::Counter;
use crate::{DisconnectReason, Event, Offer, Refusal, RefusalCause};

/// What our MRA asks for: about 17 s.
const WAIT_TIMEOUT: u8 = 22;

impl Connections {
    /// `peer` is where the sender receives, and `mtu` the most that the link carries. An error says what to count the dropped datagram as.
    pub fn handle_datagram(
        &mut self,
        now: Time,
        peer: SocketAddr,
        mad: &[u8],
        mtu: u32,
    ) -> Result<(), Counter> {
        let message = match Message::parse(mad) {
            Ok(message) => message,
            Err(ParseError::Unservable { transaction, sender, reason }) => {
                self.answer(peer, transaction, (0, sender), rejection(About::Request, reason));
                let cause = RefusalCause::Unsupported { reason: reason.0 };
                self.refusals.push(Refusal { peer: SocketAddr::new(peer.ip(), 0), port: None, cause });
                return Ok(());
            }
            Err(ParseError::Length(_)) => return Err(Counter::Malformed),
            Err(ParseError::Class | ParseError::Attribute(_)) => return Err(Counter::Unsupported),
        };
        let key = match message.body {
            // A requester that gives up may not know our id yet.
            Body::Request(_) | Body::Reject { .. } if message.receiver == 0 => {
                self.passive.get(&(peer, message.sender)).copied()
            }
            Body::Request(_) => return Err(Counter::Malformed),
            _ => Some(message.receiver).filter(|key| {
                self.table.get(key).is_some_and(|ours| {
                    ours.peer == peer && (ours.remote_id == message.sender || ours.remote_id == 0)
                })
            }),
        };
        let ids = (message.receiver, message.sender);
        match (key, message.body) {
            (Some(key), _) => return self.handle_message(now, key, &message),
            (None, Body::Request(request)) => return self.handle_request(now, peer, &message, &request, mtu),
            (None, Body::DisconnectRequest { .. }) => {
                self.answer(peer, message.transaction, ids, Body::DisconnectReply)
            }
            (None, Body::Reply { .. }) => {
                let body = rejection(About::Reply, Reason::INVALID_COMMUNICATION_ID);
                self.answer(peer, message.transaction, ids, body);
            }
            (None, _) => {}
        }
        Err(Counter::UnknownConnection)
    }

    /// Sends a message that nothing is kept of.
    fn answer(&mut self, peer: SocketAddr, transaction: u64, (sender, receiver): (u32, u32), body: Body<'_>) {
        self.outgoing.push_back((peer, Message { transaction, sender, receiver, body }.emit()));
    }

    fn handle_request(
        &mut self,
        now: Time,
        peer: SocketAddr,
        message: &Message<'_>,
        request: &Request<'_>,
        mtu: u32,
    ) -> Result<(), Counter> {
        let (address, port, asked) =
            (request.destination.ip(), request.destination.port(), request.mtu.into());
        let requester = SocketAddr::new(peer.ip(), request.source.port());
        let refusal = |cause| Refusal { peer: requester, port: Some(port), cause };
        let is_unsupported = request.side.qpn < 2 || message.sender == 0;
        let rules = [
            (address != self.address, Reason::INVALID_SERVICE, RefusalCause::OtherAddress { asked: address }),
            (!self.ports.contains(&port), Reason::INVALID_SERVICE, RefusalCause::NoListener),
            (asked > mtu, Reason::INVALID_MTU, RefusalCause::MtuTooLarge { asked, most: mtu }),
            (
                is_unsupported,
                Reason::UNSUPPORTED,
                RefusalCause::Unsupported { reason: Reason::UNSUPPORTED.0 },
            ),
        ];
        if let Some((_, reason, cause)) = rules.into_iter().find(|(applies, ..)| *applies) {
            self.answer(peer, message.transaction, (0, message.sender), rejection(About::Request, reason));
            // A soft peer comes down to the MTU that fits, so nothing has gone wrong.
            if reason != Reason::INVALID_MTU || !is_soft(&request.side) {
                self.refusals.push(refusal(cause));
            }
            return Ok(());
        }
        // The peer asks again, and there may be room by then.
        let from_peer = self.half_open.get(&peer.ip()).map_or(0, BTreeSet::len);
        let is_full = self.half_open.values().map(BTreeSet::len).sum::<usize>() >= HALF_OPEN_MAX;
        if from_peer >= HALF_OPEN_MAX_EACH {
            self.refusals.push(refusal(RefusalCause::PeerHalfOpen { limit: HALF_OPEN_MAX_EACH }));
            return Err(Counter::Backlog);
        } else if is_full && !self.make_room(now, from_peer) {
            self.refusals.push(refusal(RefusalCause::HalfOpen { limit: HALF_OPEN_MAX }));
            return Err(Counter::Backlog);
        }
        // A peer that uses a queue pair anew has lost the connection that it was in.
        let is_stale = |old: &&Connection| old.peer == peer && old.remote.qpn == request.side.qpn;
        let stale = self.table.values().filter(is_stale).find(|old| old.state.is_live());
        if let Some(key) = stale.map(Connection::key) {
            self.conclude(now, key, DisconnectReason::Disconnected);
        }
        let key = self.fresh_key();
        let connection = self.insert(key, peer);
        (connection.remote_id, connection.remote) = (message.sender, request.side);
        (connection.transaction, connection.mtu) = (message.transaction, request.mtu.into());
        let (id, offer) = (connection.id, offer(&request.side, request.private));
        self.passive.insert((peer, message.sender), key);
        self.enter(key, State::RequestReceived, now + DECISION_TIME);
        self.events.push_back(Event::Request { id, port, peer: requester, offer });
        Ok(())
    }

    /// Frees the oldest half-open place of the peer that has the most, if that is more than the asker's `held`.
    fn make_room(&mut self, now: Time, held: usize) -> bool {
        let peers = self.half_open.values().filter_map(|ids| Some((ids.len(), Reverse(*ids.first()?))));
        let Some((_, Reverse(id))) = peers.max().filter(|(count, _)| *count > held) else { return false };
        let key = id.0 as u32;
        if self.at(key).has_received() {
            self.become_established(key);
        } else {
            self.refuse(now, key, Reason::TIMEOUT, &[]);
            self.events.push_back(Event::Ended { id, reason: DisconnectReason::Unreachable });
        }
        true
    }

    fn handle_message(&mut self, now: Time, key: u32, message: &Message<'_>) -> Result<(), Counter> {
        let connection = self.at(key);
        let (id, peer, ids) = (connection.id, connection.peer, (key, message.sender));
        let is_ours = |qpn| connection.own.as_ref().is_none_or(|own| own.endpoint.queue_pair_number == qpn);
        let wait = |about| Body::Wait { about, timeout: WAIT_TIMEOUT };
        match (connection.state, message.body) {
            (State::RequestReceived, Body::Request(_)) => {
                self.answer(peer, message.transaction, ids, wait(About::Request))
            }
            (State::ReplyReceived, Body::Reply { .. }) => {
                self.answer(peer, message.transaction, ids, wait(About::Reply))
            }
            (State::ReplySent | State::Lingering, Body::Request(_))
            | (State::Established | State::Lingering, Body::Reply { .. }) => self.send_again(key),
            (State::RequestSent, Body::Reply { side, private }) => {
                (connection.remote_id, connection.remote) = (message.sender, side);
                self.enter(key, State::ReplyReceived, now + DECISION_TIME);
                self.events.push_back(Event::Reply { id, offer: offer(&side, private) });
            }
            (State::ReplySent, Body::ReadyToUse) => self.become_established(key),
            // Asking goes on, at the slowest rate, so a peer that dies meanwhile is still noticed.
            (State::RequestSent | State::ReplySent, Body::Wait { .. }) if connection.waits_left != 0 => {
                connection.waits_left -= 1;
                connection.resends = RESENDS / 3;
                self.set_timer(key, now + RESEND_MAX);
            }
            (State::RequestSent, Body::Reject { reason: Reason::INVALID_MTU, .. })
                if connection.mtu > MTU_MIN =>
            {
                return self.halve_mtu(key, message.transaction);
            }
            (State::DisconnectSent, Body::DisconnectReply | Body::Reject { .. }) => {
                self.conclude(now, key, DisconnectReason::Disconnected)
            }
            (State::RequestSent, Body::Reject { .. }) if message.transaction != connection.transaction => {
                return Err(Counter::Duplicate);
            }
            (state, Body::Reject { reason, private, .. }) if state.is_live() => {
                let reason = DisconnectReason::Rejected { reason: reason.0, private_data: private.to_vec() };
                self.conclude(now, key, reason);
            }
            (state, Body::DisconnectRequest { qpn }) if is_ours(qpn) => {
                self.answer(peer, message.transaction, ids, Body::DisconnectReply);
                if state != State::Lingering {
                    self.conclude(now, key, DisconnectReason::Disconnected);
                }
            }
            _ => return Err(Counter::Duplicate),
        }
        Ok(())
    }

    /// Asks again with a smaller MTU, as a new transaction so that a late rejection is told apart.
    fn halve_mtu(&mut self, key: u32, transaction: u64) -> Result<(), Counter> {
        let connection = self.at(key);
        let sent = connection.last.as_deref().copied().filter(|_| connection.transaction == transaction);
        let Some(Ok(Message { body: Body::Request(request), .. })) =
            sent.as_ref().map(|mad| Message::parse(mad))
        else {
            return Err(Counter::Duplicate);
        };
        connection.mtu /= 2;
        connection.transaction += 2 << 32;
        self.send(key, Body::Request(Request { mtu: request.mtu / 2, ..request }));
        Ok(())
    }

    fn become_established(&mut self, key: u32) {
        self.enter(key, State::Established, Time::NEVER);
        let connection = self.at(key);
        connection.last = None;
        let id = connection.id;
        self.events.push_back(Event::Established { id });
    }

    /// Ends a connection that the peer need not be told about.
    fn conclude(&mut self, now: Time, key: u32, reason: DisconnectReason) {
        let connection = self.at(key);
        connection.last = None;
        if connection.state.is_live() {
            let id = connection.id;
            self.events.push_back(Event::Ended { id, reason });
        }
        self.linger(now, key);
    }

    pub fn handle_timeouts(&mut self, now: Time) {
        while let Some(&(_, key)) = self.timers.first().filter(|(deadline, _)| *deadline <= now) {
            let connection = self.at(key);
            let id = connection.id;
            match connection.state {
                State::Lingering => self.forget(key),
                _ if connection.has_received() => self.become_established(key),
                State::RequestSent | State::ReplySent | State::DisconnectSent
                    if connection.resends < RESENDS =>
                {
                    connection.resends += 1;
                    let pause = (FIRST_RESEND * (1 << connection.resends)).min(RESEND_MAX);
                    self.set_timer(key, now + pause);
                    self.send_again(key);
                }
                State::DisconnectSent => self.conclude(now, key, DisconnectReason::Unreachable),
                state => {
                    let reason = match state {
                        State::RequestSent | State::ReplySent => DisconnectReason::Unreachable,
                        _ => DisconnectReason::Failed("the connection was not answered in time".into()),
                    };
                    self.refuse(now, key, Reason::TIMEOUT, &[]);
                    self.events.push_back(Event::Ended { id, reason });
                }
            }
        }
    }
}

fn rejection(about: About, reason: Reason) -> Body<'static> {
    Body::Reject { about, reason, guid: None, private: &[] }
}

fn offer(side: &Side, private: &[u8]) -> Offer {
    Offer { private_data: private.to_vec(), reads: reads_of(side) }
}
