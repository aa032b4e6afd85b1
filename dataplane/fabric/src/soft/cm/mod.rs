//! Connection management in both roles, as a state machine (12.9). This file has the state and the
//! application's calls; [`inbound`] has what peers and timers do.

mod inbound;
mod journal;

use std::collections::{BTreeSet, HashMap, HashSet, VecDeque};
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use rocewell_engine::{Span, Time, Wakeup};
use rocewell_wire::cm::{self, About, Body, MAD_BYTES, Message, Reason, Request, Side};
use rocewell_wire::roce::{Psn, UDP_PORT};
use rustix::io::Errno;

use super::queue_pair::READS_MAX;
use crate::error::cannot;
use crate::refusal::Refusals;
use crate::rules::{agree_reads, check_reply, check_request};
use crate::{ConnectionId, Endpoint, Event, FabricError, Offer, ReadDepths, Refusal, Result};
use journal::{Journal, Record};

type Mad = [u8; MAD_BYTES];

/// Our GUIDs are locally administered, and start with this, by which soft peers know each other.
const GUID_PREFIX: u64 = 0x0272_776c;
/// A message is sent again after this, doubling up to a second: about 12 s in all.
const FIRST_RESEND: Duration = Duration::from_millis(100);
const RESEND_MAX: Duration = Duration::from_secs(1);
const RESENDS: u8 = 14;
/// How long the application, or a peer that sent MRA, may take to answer.
const DECISION_TIME: Duration = Duration::from_secs(60);
/// How long an ended connection is remembered, so that a late copy of its REQ does not start another.
const LINGER: Duration = Duration::from_secs(10);
pub const HALF_OPEN_MAX: usize = 2048;
pub const HALF_OPEN_MAX_EACH: usize = 1024;
const LINGERING_MAX: usize = 4096;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum State {
    RequestSent,
    ReplyReceived,
    RequestReceived,
    ReplySent,
    Established,
    /// From here on the application knows nothing of it.
    DisconnectSent,
    Lingering,
}

impl State {
    fn is_half_open(self) -> bool {
        matches!(self, Self::RequestReceived | Self::ReplySent)
    }

    fn is_live(self) -> bool {
        !matches!(self, Self::DisconnectSent | Self::Lingering)
    }
}

/// Our queue pair of a connection.
pub struct LocalQueuePair {
    pub endpoint: Endpoint,
    pub has_received: Arc<AtomicBool>,
}

struct Connection {
    /// Its low half is our communication id.
    id: ConnectionId,
    state: State,
    /// With the UDP port on which it receives.
    peer: SocketAddr,
    remote_id: u32,
    remote: Side,
    transaction: u64,
    mtu: u32,
    /// The most that we offered.
    reads: ReadDepths,
    own: Option<LocalQueuePair>,
    /// What we sent last, for when it or its answer is lost.
    last: Option<Box<Mad>>,
    resends: u8,
    /// How many more MRAs extend the wait.
    waits_left: u8,
    deadline: Time,
    journal_slot: Option<usize>,
}

impl Connection {
    fn key(&self) -> u32 {
        self.id.0 as u32
    }

    /// Whether data has come in answer to our REP, which stands in for an RTU.
    fn has_received(&self) -> bool {
        self.state == State::ReplySent
            && self.own.as_ref().is_some_and(|own| own.has_received.load(Ordering::Relaxed))
    }

    fn message(&self, body: Body<'_>) -> Mad {
        Message { transaction: self.transaction, sender: self.key(), receiver: self.remote_id, body }.emit()
    }
}

fn is_soft(side: &Side) -> bool {
    side.guid >> 32 == GUID_PREFIX
}

fn reads_of(side: &Side) -> ReadDepths {
    ReadDepths { initiator: side.initiator_depth, responder: side.responder_resources }
}

pub struct Connections {
    address: IpAddr,
    guid: u64,
    last_key: u32,
    made: u64,
    ports: HashSet<u16>,
    /// By our communication id.
    table: HashMap<u32, Connection>,
    /// Those that a peer asked for, by its address and communication id.
    passive: HashMap<(SocketAddr, u32), u32>,
    /// By address alone, or one machine could take a share for each of its ports.
    half_open: HashMap<IpAddr, BTreeSet<ConnectionId>>,
    lingering: usize,
    timers: BTreeSet<(Time, u32)>,
    journal: Journal,
    events: VecDeque<Event>,
    refusals: Refusals,
    outgoing: VecDeque<(SocketAddr, Mad)>,
}

impl Connections {
    /// Starts to end the connections that `surviving` tells of.
    pub fn new(address: IpAddr, random: u64, surviving: Option<Span>, now: Time) -> Self {
        let (journal, orphans) = Journal::open(surviving.unwrap_or_default());
        let mut this = Self {
            address,
            guid: GUID_PREFIX << 32 | random >> 32,
            last_key: random as u32,
            made: 0,
            ports: HashSet::new(),
            table: HashMap::new(),
            passive: HashMap::new(),
            half_open: HashMap::new(),
            lingering: 0,
            timers: BTreeSet::new(),
            journal,
            events: VecDeque::new(),
            refusals: Refusals::default(),
            outgoing: VecDeque::new(),
        };
        for (slot, record) in orphans {
            let orphan = this.insert(record.local_id, record.peer);
            (orphan.remote_id, orphan.remote.qpn, orphan.journal_slot) =
                (record.remote_id, record.remote_qpn, Some(slot));
            this.start_disconnect(now, record.local_id);
        }
        this
    }

    pub fn poll_event(&mut self) -> Option<Event> {
        self.events.pop_front()
    }

    pub fn poll_refusal(&mut self) -> Option<Refusal> {
        self.refusals.pop()
    }

    pub fn poll_transmit(&mut self) -> Option<(SocketAddr, Mad)> {
        self.outgoing.pop_front()
    }

    pub fn arm(&self) -> Wakeup {
        if !self.events.is_empty() {
            return Wakeup::Now;
        }
        Wakeup::At(self.timers.first().map_or(Time::NEVER, |(deadline, _)| *deadline))
    }

    /// A connection that lingers needs nothing more from us.
    pub fn is_disconnecting(&self) -> bool {
        self.table.values().any(|connection| connection.state == State::DisconnectSent)
    }

    pub fn listen(&mut self, port: u16) -> Result<()> {
        self.ports.insert(port).then_some(()).ok_or(Errno::ADDRINUSE).map_err(cannot("listen"))
    }

    pub fn stop_listening(&mut self, port: u16) {
        self.ports.remove(&port);
    }

    pub fn connect(
        &mut self,
        now: Time,
        peer: SocketAddr,
        own: LocalQueuePair,
        offer: &Offer,
    ) -> Result<ConnectionId> {
        let reads =
            check_request(offer, ReadDepths { initiator: own.endpoint.reads.initiator, ..READS_MAX })?;
        let key = self.fresh_key();
        let request = Request {
            side: self.side(&own, reads),
            source: SocketAddr::new(self.address, key as u16 | 0x8000),
            destination: peer,
            mtu: own.endpoint.mtu as u16,
            // About a second for CM messages, and half of that for ACKs.
            response_timeout: 18,
            ack_timeout: 17,
            retries: 15,
            private: &offer.private_data,
        };
        let connection = self.insert(key, SocketAddr::new(peer.ip(), UDP_PORT));
        (connection.mtu, connection.reads, connection.own) = (own.endpoint.mtu, reads, Some(own));
        let id = connection.id;
        self.send(key, Body::Request(request));
        self.enter(key, State::RequestSent, now + FIRST_RESEND);
        Ok(id)
    }

    /// Returns what to connect the queue pair to.
    pub fn bind(&mut self, id: ConnectionId, own: LocalQueuePair) -> Result<Endpoint> {
        let connection = self.live(id)?;
        if !matches!(connection.state, State::RequestReceived | State::ReplyReceived) {
            return Err(FabricError::Invalid("only a request or a reply that is unanswered can be bound"));
        }
        if own.endpoint.mtu < connection.mtu {
            return Err(FabricError::Invalid("the link's MTU has shrunk below the connection's"));
        }
        connection.reads.initiator = connection.reads.initiator.min(own.endpoint.reads.initiator);
        connection.own = Some(own);
        Ok(Endpoint {
            address: connection.peer.ip(),
            udp_port: connection.peer.port(),
            queue_pair_number: connection.remote.qpn,
            first_psn: connection.remote.first_psn.get(),
            mtu: connection.mtu,
            reads: agree_reads(reads_of(&connection.remote), connection.reads),
            is_soft: is_soft(&connection.remote),
        })
    }

    pub fn accept(&mut self, now: Time, id: ConnectionId, private: &[u8]) -> Result<()> {
        let key = self.live(id)?.key();
        let connection = &self.table[&key];
        let (State::RequestReceived, Some(own)) = (connection.state, &connection.own) else {
            return Err(FabricError::Invalid("only a request that is bound and unanswered can be accepted"));
        };
        check_reply(private)?;
        let side = self.side(own, agree_reads(connection.reads, reads_of(&connection.remote)));
        self.record(key);
        self.send(key, Body::Reply { side, private });
        self.enter(key, State::ReplySent, now + FIRST_RESEND);
        Ok(())
    }

    pub fn establish(&mut self, id: ConnectionId) -> Result<()> {
        let connection = self.live(id)?;
        if connection.state != State::ReplyReceived {
            return Err(FabricError::Invalid("only a reply that is unanswered can be established"));
        }
        let key = connection.key();
        self.record(key);
        self.send(key, Body::ReadyToUse);
        self.enter(key, State::Established, Time::NEVER);
        Ok(())
    }

    /// Rejects or disconnects, as the state demands. Private data that does not fit is cut short.
    pub fn end(&mut self, now: Time, id: ConnectionId, private: &[u8]) {
        let Ok(connection) = self.live(id) else { return };
        let (key, private) = (connection.key(), &private[..private.len().min(cm::REJECT_PRIVATE_BYTES)]);
        match connection.state {
            State::ReplySent | State::Established => self.start_disconnect(now, key),
            State::RequestSent => self.refuse(now, key, Reason::TIMEOUT, private),
            _ => self.refuse(now, key, Reason::CONSUMER, private),
        }
        self.events.retain(|event| {
            !matches!(event, Event::Request { id: about, .. } | Event::Reply { id: about, .. } | Event::Established { id: about } if *about == id)
        });
    }

    pub fn end_all(&mut self, now: Time) {
        let ids: Vec<_> = self.table.values().map(|connection| connection.id).collect();
        ids.into_iter().for_each(|id| self.end(now, id, &[]));
    }

    fn side(&self, own: &LocalQueuePair, reads: ReadDepths) -> Side {
        Side {
            guid: self.guid,
            qpn: own.endpoint.queue_pair_number,
            first_psn: Psn::new(own.endpoint.first_psn),
            responder_resources: reads.responder,
            initiator_depth: reads.initiator,
        }
    }

    fn live(&mut self, id: ConnectionId) -> Result<&mut Connection> {
        self.table
            .get_mut(&(id.0 as u32))
            .filter(|found| found.id == id && found.state.is_live())
            .ok_or(FabricError::Ended)
    }

    fn at(&mut self, key: u32) -> &mut Connection {
        self.table.get_mut(&key).expect("the connection exists")
    }

    fn fresh_key(&mut self) -> u32 {
        loop {
            self.last_key = self.last_key.wrapping_add(1);
            if self.last_key != 0 && !self.table.contains_key(&self.last_key) {
                return self.last_key;
            }
        }
    }

    /// The caller goes on to [`Self::enter`] its real state.
    fn insert(&mut self, key: u32, peer: SocketAddr) -> &mut Connection {
        self.made += 1;
        let connection = Connection {
            id: ConnectionId(self.made << 32 | u64::from(key)),
            state: State::RequestSent,
            peer,
            remote_id: 0,
            remote: Side::default(),
            transaction: u64::from(key),
            mtu: 0,
            reads: READS_MAX,
            own: None,
            last: None,
            resends: 0,
            waits_left: DECISION_TIME.as_secs() as u8,
            deadline: Time::NEVER,
            journal_slot: None,
        };
        self.table.entry(key).insert_entry(connection).into_mut()
    }

    fn enter(&mut self, key: u32, state: State, deadline: Time) {
        let connection = self.at(key);
        let (id, peer, before) =
            (connection.id, connection.peer.ip(), std::mem::replace(&mut connection.state, state));
        connection.resends = 0;
        if before.is_half_open() != state.is_half_open() {
            let ids = self.half_open.entry(peer).or_default();
            _ = if state.is_half_open() { ids.insert(id) } else { ids.remove(&id) };
            if ids.is_empty() {
                self.half_open.remove(&peer);
            }
        }
        self.set_timer(key, deadline);
    }

    fn set_timer(&mut self, key: u32, deadline: Time) {
        let before = std::mem::replace(&mut self.at(key).deadline, deadline);
        self.timers.remove(&(before, key));
        if deadline != Time::NEVER {
            self.timers.insert((deadline, key));
        }
    }

    fn send(&mut self, key: u32, body: Body<'_>) {
        let connection = self.at(key);
        connection.last = Some(Box::new(connection.message(body)));
        self.send_again(key);
    }

    fn send_again(&mut self, key: u32) {
        let connection = &self.table[&key];
        self.outgoing.extend(connection.last.as_deref().map(|mad| (connection.peer, *mad)));
    }

    fn record(&mut self, key: u32) {
        let Connection { peer, remote_id, remote, .. } = self.table[&key];
        self.at(key).journal_slot =
            self.journal.write(Record { peer, local_id: key, remote_id, remote_qpn: remote.qpn });
    }

    fn refuse(&mut self, now: Time, key: u32, reason: Reason, private: &[u8]) {
        let about = match self.at(key).state {
            State::RequestReceived => About::Request,
            State::ReplyReceived => About::Reply,
            _ => About::Other,
        };
        let guid = (reason == Reason::TIMEOUT).then_some(self.guid);
        self.send(key, Body::Reject { about, reason, guid, private });
        self.linger(now, key);
    }

    fn start_disconnect(&mut self, now: Time, key: u32) {
        let connection = self.at(key);
        connection.transaction = 1 << 32 | u64::from(key);
        let qpn = connection.remote.qpn;
        self.send(key, Body::DisconnectRequest { qpn });
        self.enter(key, State::DisconnectSent, now + FIRST_RESEND);
    }

    fn linger(&mut self, now: Time, key: u32) {
        self.enter(key, State::Lingering, now + LINGER);
        self.lingering += 1;
        if let Some(slot) = self.at(key).journal_slot.take() {
            self.journal.erase(slot);
        }
        if self.lingering > LINGERING_MAX {
            self.forget(key);
        }
    }

    fn forget(&mut self, key: u32) {
        self.set_timer(key, Time::NEVER);
        self.lingering -= 1;
        let Connection { peer, remote_id, .. } = self.table[&key];
        if self.passive.get(&(peer, remote_id)) == Some(&key) {
            self.passive.remove(&(peer, remote_id));
        }
        self.table.remove(&key);
    }
}
