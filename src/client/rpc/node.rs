mod serving;

use std::collections::HashMap;
use std::fmt;
use std::net::IpAddr;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use rocewell_engine::{Slab, Time};
use rocewell_wire::messaging::rpc::{self, RECONNECT, REQUEST, RESPONSE};

use self::serving::Server;
use super::calls::{Connection, Pending, result_of};
use super::request::ResponseQueue;
use super::{Call, Completion};
use crate::messaging::{
    Data, Delivery, Endpoint, Event, Message, Offer, Options, Path, Payload, Request, Role, Waker, Worker,
};
use crate::{Error, ErrorKind, Memory};

/// Deadlines are looked through no more often.
const DEADLINE_GRAIN: Duration = Duration::from_millis(1);

/// Both a client and a server. Its peers are numbered from 0, and a connection carries calls one way.
///
/// Nothing happens but in [`progress`](Self::progress) and the shutdowns, which run the handler too.
///
/// ```
/// use std::time::Duration;
///
/// use rocewell::Memory;
/// use rocewell::messaging::Options;
/// use rocewell::rpc::{Call, Node};
///
/// let mut node = Node::open([127, 0, 0, 1].into(), &Memory::new(1 << 20)?, &Options::new())?;
/// node.set_handler(|request| request.responder.respond(request.data));
/// node.set_peers(1);
/// let offer = node.offer()?;
/// let answer = node.accept(offer.bytes())?; // Usually on another node.
/// node.connect(0, offer, &answer)?;
///
/// node.call(0, Call::new(b"ping!").deadline(Duration::from_secs(60)));
/// let mut completions = Vec::new();
/// node.shutdown_client(&mut completions);
/// assert_eq!(&completions.remove(0).result?[..], b"ping!");
/// # Ok::<(), rocewell::Error>(())
/// ```
pub struct Node {
    worker: Worker,
    peers: Vec<Peer>,
    /// With those that a churn has retired.
    connections: Vec<Connection>,
    places: HashMap<Endpoint, usize>,
    server: Server,
    queue: Arc<ResponseQueue>,
    next_deadline: Time,
    done: Vec<Completion>,
    events: Vec<Event>,
    deliveries: Vec<Delivery>,
    calls: u64,
    failures: u64,
    churns: u64,
}

#[derive(Clone)]
struct Peer {
    /// Among the connections; or why it has none.
    place: Result<usize, Error>,
    /// If it is an appliance.
    url: Option<String>,
}

impl Node {
    /// As [`Worker::open`]. The memory must hold the long requests and responses that are under way, both ways.
    pub fn open(toward: IpAddr, memory: &Memory, options: &Options) -> Result<Self, Error> {
        let mut worker = Worker::open_as(Role::Node, toward, memory, options)?;
        [RESPONSE, RECONNECT].into_iter().for_each(|number| worker.admit(number));
        Ok(Self {
            server: Server::default(),
            queue: Arc::new(ResponseQueue { responses: Mutex::default(), waker: worker.waker() }),
            worker,
            peers: Vec::new(),
            connections: Vec::new(),
            places: HashMap::new(),
            next_deadline: Time::NEVER,
            done: Vec::new(),
            events: Vec::new(),
            deliveries: Vec::new(),
            calls: 0,
            failures: 0,
            churns: 0,
        })
    }

    /// Makes room for so many peers. It never lowers their number.
    pub fn set_peers(&mut self, count: usize) {
        let unconnected =
            Peer { place: Err(Error::new(ErrorKind::Disconnected, "the peer is not connected")), url: None };
        self.peers.resize(count.max(self.peers.len()), unconnected);
    }

    /// Begins a connection. Give the offer's bytes to the server's [`accept`](Self::accept), and its answer to
    /// [`connect`](Self::connect). If that fails, drop the offer.
    pub fn offer(&mut self) -> Result<Offer, Error> {
        self.worker.offer()
    }

    /// Finishes a connection, as this peer. One that it had is closed once its calls have completed.
    pub fn connect(&mut self, peer: usize, offer: Offer, answer: &[u8]) -> Result<(), Error> {
        self.peer(peer)?;
        self.worker.connect(offer, answer).map(|endpoint| self.install(peer, endpoint, None))
    }

    /// Likewise, to an appliance's echo service at `rpc://IP:PORT`. It blocks.
    pub fn dial(&mut self, peer: usize, url: &str) -> Result<(), Error> {
        self.peer(peer)?;
        self.worker.dial(url).map(|endpoint| self.install(peer, endpoint, Some(url.to_owned())))
    }

    #[inline]
    fn peer(&self, peer: usize) -> Result<&Peer, Error> {
        self.peers
            .get(peer)
            .ok_or_else(|| Error::invalid(format!("there is no peer {peer}, of {}", self.peers.len())))
    }

    fn install(&mut self, peer: usize, endpoint: Endpoint, url: Option<String>) {
        let (place, calls) = (self.connections.len(), Slab::new(self.worker.options.queue_max));
        let new =
            Connection { endpoint, peer, calls, in_flight: 0, is_retired: false, is_reconnecting: false };
        self.connections.push(new);
        self.places.insert(endpoint, place);
        if let Ok(old) = std::mem::replace(&mut self.peers[peer], Peer { place: Ok(place), url }).place {
            (self.connections[old].is_retired, self.churns) = (true, self.churns + 1);
            self.close_if_done(old);
        }
    }

    #[inline]
    fn close_if_done(&mut self, place: usize) {
        if let Connection { endpoint, in_flight: 0, is_retired: true, .. } = self.connections[place] {
            self.worker.close(endpoint);
        }
    }

    /// Replaces a peer's connection, and loses no call. For an appliance it blocks, and also cures a connection that
    /// has failed. Another node is asked over the old connection, which serves until the answer has come.
    pub fn churn(&mut self, peer: usize) -> Result<(), Error> {
        let place = match self.peer(peer)?.clone() {
            Peer { url: Some(url), .. } => return self.dial(peer, &url),
            Peer { place, .. } => place?,
        };
        if !self.connections[place].is_reconnecting {
            let offer = self.worker.offer()?;
            let bytes = offer.bytes().to_vec();
            self.start(place, RECONNECT, Call::new(bytes), Pending::Reconnect(offer.into()))?;
            self.connections[place].is_reconnecting = true;
        }
        Ok(())
    }

    /// Starts a call, which goes out at the next progress. It ends in exactly one [`Completion`], whatever goes wrong.
    #[inline]
    pub fn call(&mut self, peer: usize, call: Call<'_>) {
        let (tag, deadline) = (call.tag, Time::now() + call.deadline.unwrap_or(self.worker.options.timeout));
        let place = self.peer(peer).and_then(|peer| peer.place.clone());
        self.calls += 1;
        match place.and_then(|place| {
            self.start(place, REQUEST, call, Pending::Call { tag, deadline }).map(|()| place)
        }) {
            Ok(place) => {
                self.connections[place].in_flight += 1;
                self.next_deadline = self.next_deadline.min(deadline);
            }
            Err(error) => self.done.push(Completion { peer, tag, result: Err(error) }),
        }
    }

    #[inline]
    fn start(&mut self, place: usize, handler: u16, call: Call<'_>, pending: Pending) -> Result<(), Error> {
        let Connection { endpoint, ref calls, .. } = self.connections[place];
        let full = || Error::new(ErrorKind::QueueFull, "the peer has too many calls unanswered");
        let number = calls.next_key().ok_or_else(full)?;
        self.send(endpoint, handler, rpc::header(number, call.argument), call.payload)?;
        _ = self.connections[place].calls.insert(pending);
        Ok(())
    }

    /// Only a failure has an event, whose request is the call's number.
    #[inline]
    fn send(&mut self, to: Endpoint, handler: u16, header: u64, payload: Payload<'_>) -> Result<(), Error> {
        let (call, message) =
            (Request(rpc::split(header).0.into()), Message::active(handler, header, payload));
        self.worker.try_send(to, call, true, message).map_err(|(error, _)| error)
    }

    /// Sends what is due, handles requests, and appends completions. If there is nothing of either, it first waits
    /// for up to `timeout`.
    pub fn progress(&mut self, completions: &mut Vec<Completion>, timeout: Duration) {
        self.step(if self.done.is_empty() { timeout } else { Duration::ZERO });
        self.hand_over(completions);
    }

    fn hand_over(&mut self, completions: &mut Vec<Completion>) {
        self.failures += self.done.iter().filter(|each| each.result.is_err()).count() as u64;
        completions.append(&mut self.done);
    }

    fn step(&mut self, timeout: Duration) {
        self.send_responses();
        if !timeout.is_zero() {
            self.worker.wait(timeout.min(self.next_deadline - Time::now()));
        }
        let (mut events, mut deliveries) =
            (std::mem::take(&mut self.events), std::mem::take(&mut self.deliveries));
        self.worker.collect(&mut events, &mut deliveries);
        // An endpoint's deliveries all came before its end.
        for delivery in deliveries.drain(..) {
            match (delivery.handler, rpc::split(delivery.header)) {
                (RESPONSE, (call, outcome)) => {
                    self.finish(delivery.endpoint, call, result_of(outcome, delivery.data))
                }
                _ => self.take_request(delivery),
            }
        }
        events.drain(..).for_each(|event| self.take_event(event));
        (self.events, self.deliveries) = (events, deliveries);
        if self.send_responses() {
            self.worker.transmit();
        }
        let now = Time::now();
        if now >= self.next_deadline {
            let deadlines = self.connections.iter_mut().map(|each| each.expire(now, &mut self.done));
            self.next_deadline = deadlines.min().unwrap_or(Time::NEVER).max(now + DEADLINE_GRAIN);
            (0..self.connections.len()).for_each(|place| self.close_if_done(place));
        }
    }

    fn take_event(&mut self, event: Event) {
        match event {
            Event::Sent { request, endpoint, result: Err(error), .. } => {
                if self.places.contains_key(&endpoint) {
                    self.finish(endpoint, request.0 as u32, Err(error));
                } else {
                    self.fail_response(endpoint, request.0 as u32, &error);
                }
            }
            Event::Refused { endpoint, label, error } => {
                self.finish(endpoint, rpc::split(label).0, Err(error))
            }
            Event::Closed { endpoint, result } => self.forget(endpoint, result),
            _ => {}
        }
    }

    #[inline]
    fn finish(&mut self, endpoint: Endpoint, call: u32, result: Result<Data, Error>) {
        // With few connections, this is faster than hashing.
        let found = self.connections.iter().take(4).position(|each| each.endpoint == endpoint);
        let Some(place) = found.or_else(|| self.places.get(&endpoint).copied()) else { return };
        let connection = &mut self.connections[place];
        if let Some((offer, answer)) = connection.finish(call, result, &mut self.done) {
            // After a failure the old connection serves on.
            connection.is_reconnecting = false;
            if let (Ok(answer), false, peer) = (answer, connection.is_retired, connection.peer) {
                _ = self.connect(peer, offer, &answer);
            }
        }
        self.close_if_done(place);
    }

    fn forget(&mut self, endpoint: Endpoint, ending: Result<(), Error>) {
        self.server.clients.remove(&endpoint);
        let Some(place) = self.places.remove(&endpoint) else { return };
        let mut connection = self.connections.swap_remove(place);
        let failure =
            ending.err().unwrap_or_else(|| Error::new(ErrorKind::Disconnected, "the connection was closed"));
        for call in connection.calls.key_range() {
            connection.finish(call, Err(failure.clone()), &mut self.done);
        }
        if !connection.is_retired {
            self.peers[connection.peer].place = Err(failure);
        }
        if let Some(moved) = self.connections.get(place) {
            self.places.insert(moved.endpoint, place);
            if !moved.is_retired {
                self.peers[moved.peer].place = Ok(place);
            }
        }
    }

    /// Waits for every call to complete, by its deadline at the latest, and then closes the connections to its peers.
    pub fn shutdown_client(&mut self, completions: &mut Vec<Completion>) {
        let error = Error::new(ErrorKind::Disconnected, "the client has shut down");
        self.peers.fill(Peer { place: Err(error), url: None });
        for place in 0..self.connections.len() {
            self.connections[place].is_retired = true;
            self.close_if_done(place);
        }
        while !self.connections.is_empty() {
            self.step(Duration::MAX);
        }
        self.hand_over(completions);
    }

    /// Ends a wait in `progress`, from another thread.
    pub fn waker(&self) -> Waker {
        self.worker.waker()
    }

    /// The addresses and MTUs of a peer's connection.
    pub fn path(&mut self, peer: usize) -> Result<Path, Error> {
        let place = self.peer(peer)?.place.clone()?;
        self.worker.path(self.connections[place].endpoint)
    }

    /// The [worker's](Worker::statistics), and those of calls. Later releases may add names.
    pub fn statistics(&mut self) -> Vec<(&'static str, u64)> {
        let in_flight = self.connections.iter().map(|each| each.in_flight as u64).sum();
        let client = [
            ("calls", self.calls),
            ("calls_failed", self.failures),
            ("calls_in_flight", in_flight),
            ("churns", self.churns),
        ];
        let server =
            [("requests", self.server.requests), ("requests_unanswered", self.server.unanswered as u64)];
        [&client[..], &server, &self.worker.statistics()].concat()
    }

    /// For people: the provider and its device.
    pub fn transport(&self) -> String {
        self.worker.transport()
    }
}

impl fmt::Debug for Node {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "Node({:?})", self.worker)
    }
}
