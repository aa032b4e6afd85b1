//! Two transports, joined by a link that runs on virtual time and misbehaves to order.

use std::collections::{BTreeMap, VecDeque};
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use rocewell_engine::{Mapping, Span, Time, Wakeup};
use rocewell_wire::roce::icrc::Flow;
use rocewell_wire::roce::{Header, Opcode, Psn, UDP_PORT};

use crate::soft::counters::{Counter, Counters};
use crate::soft::incoming::{Envelope, Incoming};
use crate::soft::rc::{RcAttributes, RcState, Transport};
use crate::soft::regions::{Domain, Region, RegionGuard, Regions};
use crate::soft::send_batch::{Route, SendBatch, SourcePort};
use crate::{
    Access, Completion, Extra, Handle, Kind, Local, Operation, Options, Payload, QueuePairShape, ReadDepths,
    Receives, Region as _, Remote, Work,
};

pub const DOMAIN: Domain = Domain(1);
pub const FIRST_QPN: u32 = 0x01_0000;
pub const LATENCY: Duration = Duration::from_micros(3);

#[derive(Clone, Copy, Debug)]
pub struct Setup {
    pub is_v6: bool,
    pub mtu: u32,
    pub first_psn: u32,
    pub peer_is_soft: bool,
    pub reads: u8,
    pub queue_pairs: u32,
    pub receives: Receives,
    pub memory: usize,
    /// What each side believes its receive buffer to be.
    pub receive_buffer: usize,
}

impl Default for Setup {
    fn default() -> Self {
        Self {
            is_v6: false,
            mtu: 1024,
            first_psn: 0xff_fffe,
            peer_is_soft: true,
            reads: 128,
            queue_pairs: 1,
            receives: Receives::Own(256),
            memory: 1 << 20,
            receive_buffer: 8 << 20,
        }
    }
}

/// The chance of each fault for each packet, and the bytes that may be on the way to one side.
#[derive(Clone, Copy, Debug, Default)]
pub struct Faults {
    pub loss: f64,
    pub reordering: f64,
    pub duplication: f64,
    pub corruption: f64,
    pub capacity: Option<usize>,
    /// Whether only the first packet of each datagram arrives.
    pub repeats_ip_id: bool,
    /// Whether every packet gets an ECN mark.
    pub marks: bool,
}

pub struct Node {
    pub address: IpAddr,
    pub transport: Transport,
    pub counters: Counters,
    pub completions: VecDeque<Completion>,
    /// All of it may be read and written under `key`.
    pub memory: Span,
    pub key: u32,
    pub region: Option<Region>,
    pub regions: Arc<Regions>,
    /// The headers of what it has sent, by datagram.
    pub sent: Vec<Vec<Header>>,
    /// Packets on their way here, by arrival time and serial number.
    arriving: BTreeMap<(Time, u64), Vec<u8>>,
    arriving_bytes: usize,
    batch: SendBatch,
    _mapping: Mapping,
}

impl Node {
    fn new(address: IpAddr, peer: IpAddr, setup: &Setup) -> Self {
        let (mapping, regions) = (Mapping::anonymous(setup.memory).unwrap(), Regions::new());
        let region = regions.register(DOMAIN, mapping.span(), Access::REMOTE).unwrap();
        let options =
            Options { shared_receives: 256, queue_pairs_max: setup.queue_pairs, ..Options::new(address) };
        let mut transport = Transport::new(&options, setup.receive_buffer);
        for index in 0..setup.queue_pairs {
            let (qpn, psn) = (FIRST_QPN + index, Psn::new(setup.first_psn));
            let mut rc =
                RcState::new(qpn, &QueuePairShape { worker: 0, send_depth: 256, receives: setup.receives });
            rc.connect(RcAttributes {
                route: Route::new(address, SourcePort::receiving(UDP_PORT), (peer, UDP_PORT).into(), qpn),
                peer_qpn: qpn,
                send_psn: psn,
                receive_psn: psn,
                peer_is_soft: setup.peer_is_soft,
                mtu: setup.mtu,
                reads: ReadDepths { initiator: setup.reads, responder: setup.reads },
                domain: DOMAIN,
                receive_buffer: setup.receive_buffer,
            });
            assert_eq!(transport.attach(Box::new(rc), index), Handle(index));
        }
        Self {
            address,
            transport,
            counters: Counters::unlisted(),
            completions: VecDeque::new(),
            memory: mapping.span(),
            key: region.remote_key(),
            region: Some(region),
            regions,
            sent: Vec::new(),
            arriving: BTreeMap::new(),
            arriving_bytes: 0,
            batch: SendBatch::new().unwrap(),
            _mapping: mapping,
        }
    }

    pub fn remote(&self, offset: usize) -> Remote {
        Remote { address: self.memory.address() + offset as u64, key: self.key }
    }

    pub fn local(&self, offset: usize, length: usize) -> Local {
        Local { span: self.memory.slice(offset, length), key: 0 }
    }

    /// Posts to the first queue pair.
    pub fn post(&mut self, id: u32, operation: Operation<'_>, signalled: bool) {
        self.transport.post(Handle(0), &Work { id, operation, signalled }).unwrap();
    }

    pub fn post_receive(&mut self, id: u32, offset: usize, length: usize) {
        self.transport.post_receive(Handle(0), id, self.memory.slice(offset, length)).unwrap();
    }

    pub fn take_completions(&mut self) -> Vec<(u32, Kind)> {
        self.completions.drain(..).map(|completion| (completion.id, completion.kind)).collect()
    }

    pub fn opcodes(&self) -> Vec<Vec<Opcode>> {
        self.sent.iter().map(|datagram| datagram.iter().map(|header| header.opcode).collect()).collect()
    }

    pub fn handle(&mut self, now: Time, source: IpAddr, header: &Header, payload: &[u8]) {
        let mut bytes = vec![0; header.opcode.packet_bytes(payload.len())];
        header.emit(&mut bytes, payload.len()).copy_from_slice(payload);
        self.handle_bytes(
            now,
            &bytes,
            Envelope { source: (source, UDP_PORT).into(), ip_id: 0, is_marked: false },
            None,
        );
    }

    fn handle_bytes(&mut self, now: Time, bytes: &[u8], envelope: Envelope, flow: Option<Flow>) {
        let mut packet = match Incoming::parse(bytes, envelope, flow) {
            Ok(packet) => packet,
            Err(cause) => return self.counters.add(cause, 1),
        };
        // One place only, so that completions must often wait for room.
        let mut out = Vec::with_capacity(1);
        self.transport.handle_packet(
            now,
            &mut packet,
            |_, _| true,
            &mut RegionGuard::new(&self.regions),
            &self.counters,
            &mut out,
        );
        self.completions.extend(out);
    }

    fn receive(&mut self, now: Time, source: IpAddr, is_marked: bool) {
        let flow = Flow::new(SocketAddr::new(source, UDP_PORT), self.address);
        while let Some(entry) = self.arriving.first_entry().filter(|entry| entry.key().0 <= now) {
            let packet = entry.remove();
            self.arriving_bytes -= packet.len();
            self.handle_bytes(
                now,
                &packet,
                Envelope { source: (source, UDP_PORT).into(), ip_id: 0, is_marked },
                Some(flow),
            );
        }
        self.transport.handle_timeouts(now, &self.counters);
        let mut out = Vec::with_capacity(3);
        loop {
            self.transport.poll_completions(&mut out);
            if out.is_empty() {
                break;
            }
            self.completions.extend(out.drain(..));
        }
    }

    fn transmit(&mut self, now: Time, repeats_ip_id: bool) -> Vec<Vec<u8>> {
        let mut packets = Vec::new();
        let mut is_done = !self.transport.wants_to_send();
        while !is_done {
            is_done = self.transport.poll_transmit(
                now,
                &mut RegionGuard::new(&self.regions),
                &self.counters,
                &mut self.batch,
            );
            let (datagrams, _, bytes) = self.batch.finish();
            for datagram in datagrams {
                let segments = bytes[datagram.start..][..datagram.length].chunks(datagram.segment);
                self.sent.push(segments.clone().map(|packet| Header::parse(packet).unwrap().0).collect());
                packets.extend(segments.take(if repeats_ip_id { 1 } else { usize::MAX }).map(<[u8]>::to_vec));
            }
            self.batch.clear();
        }
        self.counters.add(Counter::PacketsSent, packets.len() as u64);
        packets
    }
}

/// Says whether to drop a packet, given the side that sent it.
type Filter = Box<dyn FnMut(usize, &Header) -> bool>;

pub struct Pair {
    pub nodes: [Node; 2],
    pub now: Time,
    pub faults: Faults,
    pub rng: Rng,
    pub filter: Filter,
    serial: u64,
}

impl Pair {
    pub fn new(setup: Setup) -> Self {
        let addresses = if setup.is_v6 { ["2001:db8::1", "2001:db8::2"] } else { ["192.0.2.1", "192.0.2.2"] };
        let [left, right] = addresses.map(|address| address.parse().unwrap());
        let nodes = [Node::new(left, right, &setup), Node::new(right, left, &setup)];
        let (now, rng) = (Time(1_000_000_000), Rng::with_seed(0));
        Self { nodes, now, faults: Faults::default(), rng, filter: Box::new(|_, _| false), serial: 0 }
    }

    /// Drops the packets of one side that have these places in its stream, counting from now.
    pub fn lose(&mut self, side: usize, places: &'static [usize]) {
        let mut count = 0;
        self.filter = Box::new(move |sender, _| {
            count += usize::from(sender == side);
            sender == side && places.contains(&(count - 1))
        });
    }

    /// Both sides flush; time moves to the next event; both sides poll. Returns false if there is no such event.
    pub fn step(&mut self) -> bool {
        for side in 0..2 {
            for packet in self.nodes[side].transmit(self.now, self.faults.repeats_ip_id) {
                self.carry(side, packet);
            }
        }
        let events = self.nodes.iter().flat_map(|node| {
            let wake = match node.transport.arm() {
                Wakeup::Now => self.now,
                Wakeup::At(time) => time,
            };
            [wake, node.arriving.first_key_value().map_or(Time::NEVER, |(key, _)| key.0)]
        });
        let Some(next) = events.min().filter(|next| *next != Time::NEVER) else { return false };
        self.now = self.now.max(next);
        for side in 0..2 {
            let peer = self.nodes[1 - side].address;
            self.nodes[side].receive(self.now, peer, self.faults.marks);
        }
        true
    }

    /// Runs until nothing is on the way and no timer is set.
    pub fn settle(&mut self) {
        assert!((0..100_000).any(|_| !self.step()), "the pair does not come to rest");
    }

    /// Runs until a side has a completion, and returns how long that took.
    pub fn until_completion(&mut self, side: usize) -> Duration {
        let start = self.now;
        assert!(
            (0..100_000).any(|_| self.step() && !self.nodes[side].completions.is_empty()),
            "nothing completes"
        );
        self.now - start
    }

    fn carry(&mut self, sender: usize, packet: Vec<u8>) {
        let (faults, rng, receiver) = (self.faults, &mut self.rng, &mut self.nodes[1 - sender]);
        let is_full = faults.capacity.is_some_and(|most| receiver.arriving_bytes + packet.len() > most);
        if (self.filter)(sender, &Header::parse(&packet).unwrap().0) || is_full || rng.f64() < faults.loss {
            return;
        }
        for copy in 0..1 + usize::from(rng.f64() < faults.duplication) {
            let mut packet = packet.clone();
            if rng.f64() < faults.corruption {
                let at = rng.usize(..packet.len());
                packet[at] ^= 1 << rng.u8(..8);
            }
            let is_late = rng.f64() < faults.reordering || copy == 1 && rng.bool();
            let delay = Duration::from_micros(if is_late { 1 << rng.u32(..12) } else { 0 });
            self.serial += 1;
            receiver.arriving_bytes += packet.len();
            receiver.arriving.insert((self.now + LATENCY + delay, self.serial), packet);
        }
    }
}

pub fn send(payload: Payload<'_>) -> Operation<'_> {
    Operation::Send { payload, extra: Extra::None }
}

pub fn write(from: Local, to: Remote) -> Operation<'static> {
    Operation::Write { payload: Payload::Registered(from), to, immediate: None }
}

pub fn received(length: u32) -> Kind {
    Kind::Received { length, extra: Extra::None }
}

pub fn scribble(span: Span, seed: u64) {
    let mut bytes = vec![0; span.len()];
    Rng::with_seed(seed).fill(&mut bytes);
    span.write(0, &bytes[..]);
}
