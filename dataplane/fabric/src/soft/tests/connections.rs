//! Connection management between two machines, on virtual time.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use fastrand::Rng;
use rocewell_engine::{Mapping, Time, Wakeup};
use rocewell_wire::cm::{Body, Message, Reason, Request, Side};
use rocewell_wire::roce::UDP_PORT;

use crate::soft::cm::{Connections, HALF_OPEN_MAX, HALF_OPEN_MAX_EACH, LocalQueuePair};
use crate::soft::counters::Counter;
use crate::{
    ConnectionId, DisconnectReason, Endpoint, Event, FabricError, Offer, ReadDepths, Refusal, RefusalCause,
};

const ACTIVE: usize = 0;
const PASSIVE: usize = 1;
const PORT: u16 = 4420;

fn address(side: usize) -> IpAddr {
    IpAddr::from([192, 0, 2, 1 + side as u8])
}

fn socket(side: usize) -> SocketAddr {
    SocketAddr::new(address(side), UDP_PORT)
}

fn own(side: usize, qpn: u32) -> LocalQueuePair {
    let reads = ReadDepths { initiator: 128, responder: 128 };
    let endpoint = Endpoint {
        address: address(side),
        udp_port: UDP_PORT,
        queue_pair_number: qpn,
        first_psn: qpn + 1,
        mtu: 4096,
        reads,
        is_soft: true,
    };
    LocalQueuePair { endpoint, has_received: Arc::default() }
}

/// How many copies of a message arrive.
type Copies = Box<dyn FnMut(&Body<'_>) -> usize>;

struct Peers {
    sides: [Connections; 2],
    now: Time,
    link_mtu: u32,
    copies: Copies,
    /// What the passive side's queue pair would set.
    has_received: Arc<AtomicBool>,
}

impl Peers {
    fn new() -> Self {
        let mut sides = [0, 1].map(|side| Connections::new(address(side), 1000 << side, None, Time(0)));
        sides[PASSIVE].listen(PORT).unwrap();
        Self { sides, now: Time(0), link_mtu: 4096, copies: Box::new(|_| 1), has_received: Arc::default() }
    }

    /// The side's next event, or `None` if none comes in this many seconds.
    fn event_within(&mut self, side: usize, seconds: u64) -> Option<Event> {
        let end = self.now + Duration::from_secs(seconds);
        loop {
            while let Some((from, (_, mad))) =
                (0..2).find_map(|from| Some((from, self.sides[from].poll_transmit()?)))
            {
                for _ in 0..(self.copies)(&Message::parse(&mad).unwrap().body) {
                    let _ = self.sides[1 - from].handle_datagram(self.now, socket(from), &mad, self.link_mtu);
                }
            }
            if let Some(event) = self.sides[side].poll_event() {
                return Some(event);
            }
            if self.now >= end {
                return None;
            }
            self.now = self.now + Duration::from_millis(50);
            self.sides.iter_mut().for_each(|side| side.handle_timeouts(self.now));
        }
    }

    fn event(&mut self, side: usize) -> Option<Event> {
        self.event_within(side, 100)
    }

    fn connect(&mut self, port: u16) -> ConnectionId {
        let offer =
            Offer { private_data: b"hello".to_vec(), reads: ReadDepths { initiator: 3, responder: 200 } };
        self.sides[ACTIVE]
            .connect(self.now, SocketAddr::new(address(PASSIVE), port), own(ACTIVE, 10), &offer)
            .unwrap()
    }

    fn request(&mut self) -> ConnectionId {
        let Some(Event::Request { id, port: PORT, peer, offer }) = self.event(PASSIVE) else {
            panic!("no request")
        };
        assert_eq!((peer.ip(), &offer.private_data[..6]), (address(ACTIVE), &b"hello\0"[..]));
        id
    }

    /// Returns what the passive side's queue pair is connected to.
    fn accept(&mut self, id: ConnectionId) -> Endpoint {
        let peer = self.sides[PASSIVE]
            .bind(id, LocalQueuePair { has_received: self.has_received.clone(), ..own(PASSIVE, 20) })
            .unwrap();
        assert_eq!((peer.queue_pair_number, peer.first_psn, peer.is_soft), (10, 11, true));
        self.sides[PASSIVE].accept(self.now, id, b"welcome").unwrap();
        peer
    }

    fn establish(&mut self) {
        let Some(Event::Reply { id, offer }) = self.event(ACTIVE) else { panic!("no reply") };
        assert_eq!(
            (&offer.private_data[..7], offer.reads),
            (&b"welcome"[..], ReadDepths { initiator: 128, responder: 3 })
        );
        let peer = self.sides[ACTIVE].bind(id, own(ACTIVE, 10)).unwrap();
        assert_eq!((peer.queue_pair_number, peer.first_psn), (20, 21));
        self.sides[ACTIVE].establish(id).unwrap();
    }

    fn handshake(&mut self) -> [ConnectionId; 2] {
        let (active, passive) = (self.connect(PORT), self.request());
        self.accept(passive);
        self.establish();
        assert_eq!(self.event(PASSIVE), Some(Event::Established { id: passive }));
        [active, passive]
    }

    fn assert_ends(&mut self, side: usize, id: ConnectionId, reason: DisconnectReason) {
        assert_eq!(self.event(side), Some(Event::Ended { id, reason }));
    }

    fn assert_quiet(&mut self) {
        assert_eq!([self.event_within(ACTIVE, 30), self.event_within(PASSIVE, 0)], [None, None]);
        assert!(self.sides.iter().all(|side| side.arm() == Wakeup::NEVER));
    }
}

fn rejected(reason: Reason, private: &[u8]) -> DisconnectReason {
    let mut private_data = private.to_vec();
    private_data.resize(148, 0);
    DisconnectReason::Rejected { reason: reason.0, private_data }
}

#[test]
fn each_event_comes_once_whatever_is_lost_or_duplicated() {
    for seed in 0..100 {
        println!("seed {seed}");
        let (mut peers, mut rng, closer) = (Peers::new(), Rng::with_seed(seed), seed as usize % 2);
        peers.copies = Box::new(move |_| rng.choice([0, 1, 1, 2, 3]).unwrap());
        let ids = peers.handshake();
        peers.sides[closer].end(peers.now, ids[closer], &[]);
        peers.assert_ends(1 - closer, ids[1 - closer], DisconnectReason::Disconnected);
        peers.assert_quiet();
    }
}

#[test]
fn a_rejection_carries_private_data_and_is_repeated_if_lost() {
    let mut peers = Peers::new();
    let (active, passive) = (peers.connect(PORT), peers.request());
    let mut copies = [0].into_iter();
    peers.copies = Box::new(move |_| copies.next().unwrap_or(1));
    peers.sides[PASSIVE].end(peers.now, passive, b"no");
    peers.assert_ends(ACTIVE, active, rejected(Reason::CONSUMER, b"no"));
    assert!(matches!(peers.sides[PASSIVE].accept(peers.now, passive, &[]), Err(FabricError::Ended)));

    let astray = peers.connect(PORT + 1);
    peers.assert_ends(ACTIVE, astray, rejected(Reason::INVALID_SERVICE, &[]));
    peers.assert_quiet();
}

#[test]
fn a_request_comes_down_to_the_mtu_that_fits() {
    let mut peers = Peers::new();
    peers.link_mtu = 1024;
    peers.copies = Box::new(|_| 2);
    peers.connect(PORT);
    let id = peers.request();
    assert_eq!(peers.accept(id).mtu, 1024);
    assert_eq!(peers.sides[PASSIVE].poll_refusal(), None);
    peers.establish();
}

#[test]
fn a_slow_decision_is_waited_for_but_not_for_ever() {
    let mut peers = Peers::new();
    peers.connect(PORT);
    let id = peers.request();
    assert_eq!(peers.event_within(ACTIVE, 40), None);
    peers.accept(id);
    peers.establish();

    let mut peers = Peers::new();
    let (active, passive) = (peers.connect(PORT), peers.request());
    peers.assert_ends(ACTIVE, active, rejected(Reason::TIMEOUT, &[]));
    assert!(
        matches!(peers.event(PASSIVE), Some(Event::Ended { id, reason: DisconnectReason::Failed(_) }) if id == passive)
    );
    peers.assert_quiet();
}

#[test]
fn silence_ends_both_sides() {
    let mut peers = Peers::new();
    let (active, passive) = (peers.connect(PORT), peers.request());
    peers.copies = Box::new(|_| 0);
    peers.accept(passive);
    peers.assert_ends(ACTIVE, active, DisconnectReason::Unreachable);
    peers.assert_ends(PASSIVE, passive, DisconnectReason::Unreachable);
    peers.assert_quiet();
}

#[test]
fn a_requester_that_gives_up_frees_the_other_side() {
    let mut peers = Peers::new();
    let (active, passive) = (peers.connect(PORT), peers.request());
    peers.sides[ACTIVE].end(peers.now, active, &[]);
    peers.assert_ends(PASSIVE, passive, rejected(Reason::TIMEOUT, &[]));
    peers.assert_quiet();
}

#[test]
fn a_requester_that_gives_up_names_the_guid_of_its_request() {
    let mut peers = Peers::new();
    peers.sides[ACTIVE] = Connections::new(address(ACTIVE), u64::MAX, None, peers.now);
    let id = peers.connect(PORT);
    peers.sides[ACTIVE].end(peers.now, id, &[]);
    let mads = [(); 2].map(|()| peers.sides[ACTIVE].poll_transmit().unwrap().1);
    let bodies = mads.each_ref().map(|mad| Message::parse(mad).unwrap().body);
    let [Body::Request(request), Body::Reject { guid, .. }] = bodies else { panic!("{bodies:?}") };
    assert_eq!(guid, Some(request.side.guid));
}

#[test]
fn data_stands_in_for_a_lost_rtu() {
    let mut peers = Peers::new();
    peers.copies = Box::new(|body| usize::from(*body != Body::ReadyToUse));
    peers.has_received.store(true, Ordering::Relaxed);
    peers.handshake();
    peers.assert_quiet();
}

#[test]
fn a_peer_that_reuses_its_queue_pair_ends_the_old_connection() {
    let mut peers = Peers::new();
    let [_, old] = peers.handshake();
    peers.sides[ACTIVE] = Connections::new(address(ACTIVE), 77, None, peers.now);
    peers.connect(PORT);
    peers.assert_ends(PASSIVE, old, DisconnectReason::Disconnected);
    assert_ne!(peers.request(), old);
}

#[test]
fn a_successor_ends_what_a_crash_left_open_once() {
    let (mut peers, surviving) = (Peers::new(), Mapping::anonymous(4096).unwrap());
    let restart = |peers: &mut Peers, random| {
        peers.sides[PASSIVE] = Connections::new(address(PASSIVE), random, Some(surviving.span()), peers.now);
        peers.sides[PASSIVE].listen(PORT).unwrap();
    };
    restart(&mut peers, 1);
    let [active, _] = peers.handshake();
    // The first successor crashes too, before it has sent anything.
    restart(&mut peers, 2);
    restart(&mut peers, 3);
    peers.assert_ends(ACTIVE, active, DisconnectReason::Disconnected);
    peers.assert_quiet();
    restart(&mut peers, 4);
    assert!(peers.sides[PASSIVE].poll_transmit().is_none());
}

#[test]
fn half_open_connections_are_bounded_for_each_peer_and_in_all() {
    let mut peers = Peers::new();
    peers.connect(PORT);
    let (_, mad) = peers.sides[ACTIVE].poll_transmit().unwrap();
    let Ok(message @ Message { body: Body::Request(mut request), .. }) = Message::parse(&mad) else {
        panic!()
    };
    let admitted = [5, 6, 7].map(|source| {
        let results = (2..HALF_OPEN_MAX_EACH as u32 + 9).map(|sender| {
            request.side.qpn = sender;
            let mad = Message { sender, body: Body::Request(request), ..message }.emit();
            // More ports give an address no more places.
            let peer = SocketAddr::new(address(source), 50_000 + sender as u16 % 4);
            peers.sides[PASSIVE].handle_datagram(peers.now, peer, &mad, 4096)
        });
        let admitted = results.filter(|result| *result != Err(Counter::Backlog)).count();
        let refusals = Vec::from_iter(std::iter::from_fn(|| peers.sides[PASSIVE].poll_refusal()));
        let cause = match source {
            7 => RefusalCause::HalfOpen { limit: HALF_OPEN_MAX },
            _ => RefusalCause::PeerHalfOpen { limit: HALF_OPEN_MAX_EACH },
        };
        assert_eq!(refusals.len(), (HALF_OPEN_MAX_EACH + 7 - admitted).min(256));
        assert!(refusals.iter().all(|each| each.peer.ip() == address(source) && each.cause == cause));
        admitted
    });
    assert_eq!(admitted, [HALF_OPEN_MAX_EACH, HALF_OPEN_MAX - HALF_OPEN_MAX_EACH, HALF_OPEN_MAX.div_ceil(3)]);

    // The third took its places from the other two in turn, and from each the oldest first.
    let events = Vec::from_iter(std::iter::from_fn(|| peers.sides[PASSIVE].poll_event()));
    let asked = Vec::from_iter(events.iter().filter_map(|event| match event {
        Event::Request { id, .. } => Some(*id),
        _ => None,
    }));
    let ended = Vec::from_iter(events.iter().filter_map(|event| match event {
        Event::Ended { id, .. } => Some(*id),
        _ => None,
    }));
    assert_eq!(asked.len() - ended.len(), HALF_OPEN_MAX);
    assert_eq!(ended[..3], [asked[0], asked[HALF_OPEN_MAX_EACH], asked[1]]);
}

#[test]
fn each_request_that_is_refused_without_an_event_is_reported() {
    let mut peers = Peers::new();
    peers.connect(PORT);
    let (_, mad) = peers.sides[ACTIVE].poll_transmit().unwrap();
    let Ok(message @ Message { body: Body::Request(good), .. }) = Message::parse(&mad) else { panic!() };
    let from_nic = Request { side: Side { guid: 1, ..good.side }, ..good };
    let to = |side, port| Request { destination: SocketAddr::new(address(side), port), ..good };
    for (request, mtu, cause) in [
        (to(PASSIVE, PORT + 1), 4096, RefusalCause::NoListener),
        (to(9, PORT), 4096, RefusalCause::OtherAddress { asked: address(9) }),
        (from_nic, 1024, RefusalCause::MtuTooLarge { asked: 4096, most: 1024 }),
        (
            Request { side: Side { qpn: 1, ..good.side }, ..good },
            4096,
            RefusalCause::Unsupported { reason: 5 },
        ),
    ] {
        let (passive, mad) =
            (&mut peers.sides[PASSIVE], Message { body: Body::Request(request), ..message }.emit());
        passive.handle_datagram(peers.now, socket(ACTIVE), &mad, mtu).unwrap();
        let refusal = Refusal { peer: good.source, port: Some(request.destination.port()), cause };
        assert_eq!([passive.poll_refusal(), passive.poll_refusal()], [Some(refusal), None]);
        assert_eq!(passive.poll_event(), None);
    }
}

#[test]
fn clients_on_one_address_with_equal_numbers_are_told_apart_also_after_a_crash() {
    let (mut peers, surviving) = (Peers::new(), Mapping::anonymous(4096).unwrap());
    let start = || Connections::new(address(PASSIVE), 1, Some(surviving.span()), Time(0));
    let clients = [UDP_PORT, 50_000, 50_001].map(|port| SocketAddr::new(address(ACTIVE), port));
    let sent_to = |side: &mut Connections| {
        BTreeSet::from_iter(std::iter::from_fn(|| side.poll_transmit()).map(|(peer, _)| peer))
    };
    peers.connect(PORT);
    let ((_, mad), mut passive) = (peers.sides[ACTIVE].poll_transmit().unwrap(), start());
    passive.listen(PORT).unwrap();
    for client in clients {
        passive.handle_datagram(Time(0), client, &mad, 4096).unwrap();
        let Some(Event::Request { id, .. }) = passive.poll_event() else {
            panic!("no request from {client}")
        };
        assert_eq!(passive.bind(id, own(PASSIVE, 20)).unwrap().udp_port, client.port());
        passive.accept(Time(0), id, &[]).unwrap();
        assert_eq!((sent_to(&mut passive), passive.poll_event()), ([client].into(), None));
    }
    assert_eq!(sent_to(&mut start()), clients.into());
}

#[test]
fn damaged_messages_never_panic_and_leave_no_timer_behind() {
    let (mut peers, mut rng) = (Peers::new(), Rng::with_seed(1));
    let mut seen = Vec::new();
    for _ in 0..20_000 {
        let side = rng.usize(..2);
        if rng.u8(..40) == 0 {
            peers.connect(PORT);
        }
        seen.extend(peers.sides[side].poll_transmit().map(|(_, mad)| (side, mad)));
        if let Some(&(from, mut mad)) = rng.choice(&seen[seen.len().saturating_sub(6)..]) {
            mad[rng.usize(..80)] ^= if rng.bool() { rng.u8(..) } else { 0 };
            mad[17] = if rng.u8(..8) == 0 { rng.u8(0x10..0x17) } else { mad[17] };
            let _ = peers.sides[1 - from].handle_datagram(peers.now, socket(from), &mad, 2048);
        }
        peers.now = peers.now + Duration::from_millis(10);
        let rc = &mut peers.sides[side];
        rc.handle_timeouts(peers.now);
        if let Some(Event::Request { id, .. } | Event::Reply { id, .. }) = rc.poll_event() {
            let _ = rc.bind(id, own(side, 20));
            let _ = rc.accept(peers.now, id, &[]).or_else(|_| rc.establish(id));
        }
    }
    for rc in &mut peers.sides {
        rc.end_all(peers.now);
        (0..40).for_each(|second| rc.handle_timeouts(peers.now + Duration::from_secs(second)));
        while rc.poll_event().is_some() {}
        assert_eq!(rc.arm(), Wakeup::NEVER);
    }
}

#[test]
fn a_disconnect_is_over_once_it_is_answered() {
    let mut peers = Peers::new();
    let [active, passive] = peers.handshake();
    peers.sides[ACTIVE].end(peers.now, active, &[]);
    assert!(peers.sides[ACTIVE].is_disconnecting());
    peers.assert_ends(PASSIVE, passive, DisconnectReason::Disconnected);
    assert!(!peers.sides[ACTIVE].is_disconnecting());
    assert_ne!(peers.sides[ACTIVE].arm(), Wakeup::NEVER, "it lingers");
}
