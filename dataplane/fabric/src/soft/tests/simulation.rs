//! Random work in both directions over a bad link. `ROCEWELL_SEEDS=FROM..TO` chooses the runs.

use std::collections::VecDeque;
use std::ops::Range;

use fastrand::Rng;
use rocewell_engine::Span;

use super::harness::*;
use crate::soft::counters::Counter;
use crate::soft::regions::Region;
use crate::{
    Access, Completion, Extra, Handle, INLINE_MAX, Kind, Operation, Payload, Receives, Region as _, Work,
};

const MESSAGES: usize = 60;
const LENGTH_MAX: usize = 40 * 1024;
/// Memory holds random bytes to send, then a landing place for each message, then the receive buffers.
const LANDINGS_AT: usize = 2 * LENGTH_MAX;
const RECEIVES_AT: usize = LANDINGS_AT + 2 * MESSAGES * LENGTH_MAX;
const RECEIVES: usize = 6;

fn seeds() -> Range<u64> {
    let Ok(range) = std::env::var("ROCEWELL_SEEDS") else { return 0..60 };
    let (from, to) = range.split_once("..").expect("ROCEWELL_SEEDS is FROM..TO");
    from.parse().unwrap()..to.parse().unwrap()
}

/// A completion that must come next, and the bytes that must have moved by then.
struct Expected {
    id: Option<u32>,
    kind: Kind,
    source: Span,
    /// `None` for the receive's buffer.
    landing: Option<Span>,
}

#[derive(Default)]
struct Stream {
    done: VecDeque<Vec<Expected>>,
    /// Work that the next signalled work will vouch for.
    unsignalled: Vec<Expected>,
    deliveries: VecDeque<Expected>,
}

struct Run {
    pair: Pair,
    setup: Setup,
    rng: Rng,
    /// By side, then queue pair.
    streams: [Vec<Stream>; 2],
    /// Receives to post, now and then so that they run out: side, queue pair and id.
    spent: Vec<(usize, u32, u32)>,
    /// One for each SEND, which may invalidate it.
    to_deregister: Vec<Region>,
}

impl Run {
    fn new(seed: u64) -> Self {
        let mut rng = Rng::with_seed(seed);
        let setup = Setup {
            is_v6: rng.bool(),
            mtu: 256 << rng.u32(..5),
            first_psn: 0xff_ffff - rng.u32(..200),
            peer_is_soft: rng.bool(),
            reads: rng.choice([1, 4, 128]).unwrap(),
            queue_pairs: rng.u32(1..4),
            receives: rng.choice([Receives::Shared, Receives::Own(RECEIVES as u32)]).unwrap(),
            memory: RECEIVES_AT + RECEIVES * LENGTH_MAX,
            receive_buffer: rng.choice([0, 208 << 10, 8 << 20]).unwrap(),
        };
        let mut pair = Pair::new(setup);
        let [loss, reordering, duplication, corruption] =
            [(); 4].map(|()| rng.choice([0.0, 0.01, 0.1]).unwrap());
        let capacity = rng.bool().then_some(64 << 10);
        let repeats_ip_id = !setup.peer_is_soft && !setup.is_v6 && seed.is_multiple_of(2);
        let marks = seed.is_multiple_of(5);
        pair.faults = Faults { loss, reordering, duplication, corruption, capacity, repeats_ip_id, marks };
        pair.rng = rng.fork();
        println!("seed {seed}: {setup:?} {:?}", pair.faults);
        pair.nodes.iter().for_each(|node| scribble(node.memory.first(LANDINGS_AT), rng.u64(..)));
        let streams = [(); 2].map(|()| (0..setup.queue_pairs).map(|_| Stream::default()).collect());
        let spent = (0..2)
            .flat_map(|side| (0..RECEIVES as u32).map(move |id| (side, id % setup.queue_pairs, id)))
            .collect();
        Self { pair, setup, rng, streams, spent, to_deregister: Vec::new() }
    }

    fn post(&mut self, side: usize, index: usize) {
        let (rng, id) = (&mut self.rng, index as u32);
        // Each queue pair's last work is signalled.
        let queue = if index + 3 >= MESSAGES {
            id % self.setup.queue_pairs
        } else {
            rng.u32(..self.setup.queue_pairs)
        };
        let signalled = index + 3 >= MESSAGES || rng.bool();
        let longest = rng.choice([0, INLINE_MAX, 5000, LENGTH_MAX]).unwrap();
        let length = if rng.bool() { rng.usize(..=longest) } else { longest };
        let (offset, landing_at) = (rng.usize(..LENGTH_MAX), LANDINGS_AT + (2 * index + side) * LENGTH_MAX);
        let (own, peer) = (&self.pair.nodes[side], &self.pair.nodes[1 - side]);
        let (source, landing) =
            (own.memory.slice(offset, length), Some(peer.memory.slice(landing_at, length)));
        let bytes = source.to_vec();
        let payload = if length <= INLINE_MAX {
            Payload::Inline(&bytes)
        } else {
            Payload::Registered(own.local(offset, length))
        };
        let mut done = Expected { id: Some(id), kind: Kind::Done, source, landing };
        let delivery = |kind, landing| Some(Expected { id: None, kind, source, landing });
        let (operation, delivery) = match rng.u8(..3) {
            0 => {
                let region = peer.regions.register(DOMAIN, peer.memory, Access::REMOTE).unwrap();
                let extras = [Extra::None, Extra::Immediate(id), Extra::Invalidate(region.remote_key())];
                let extra = rng.choice(extras).unwrap();
                self.to_deregister.push(region);
                done.landing = Some(source);
                (
                    Operation::Send { payload, extra },
                    delivery(Kind::Received { length: length as u32, extra }, None),
                )
            }
            1 => {
                let immediate = rng.bool().then_some(id);
                let written = immediate.and_then(|immediate| {
                    delivery(Kind::Written { length: length as u32, immediate }, landing)
                });
                (Operation::Write { payload, to: peer.remote(landing_at), immediate }, written)
            }
            _ => {
                let into = own.local(landing_at, length);
                (done.source, done.landing) = (peer.memory.slice(offset, length), Some(into.span));
                (Operation::Read { into, from: peer.remote(offset) }, None)
            }
        };
        self.pair.nodes[side].transport.post(Handle(queue), &Work { id, operation, signalled }).unwrap();
        self.streams[1 - side][queue as usize].deliveries.extend(delivery);
        let stream = &mut self.streams[side][queue as usize];
        stream.unsignalled.push(done);
        if signalled {
            stream.done.push_back(std::mem::take(&mut stream.unsignalled));
        }
    }

    fn buffer(&self, side: usize, id: u32) -> Span {
        self.pair.nodes[side].memory.slice(RECEIVES_AT + id as usize * LENGTH_MAX, LENGTH_MAX)
    }

    fn post_receives(&mut self) {
        for (side, queue, id) in std::mem::take(&mut self.spent) {
            let buffer = self.buffer(side, id);
            let transport = &mut self.pair.nodes[side].transport;
            match self.setup.receives {
                Receives::Shared => transport.post_shared_receive(id, buffer).unwrap(),
                Receives::Own(_) => transport.post_receive(Handle(queue), id, buffer).unwrap(),
            }
        }
    }

    fn check(&mut self, side: usize, Completion { tag, id, kind }: Completion) {
        let stream = &mut self.streams[side][tag as usize];
        let vouched = if kind == Kind::Done {
            stream.done.pop_front()
        } else {
            self.spent.push((side, tag, id));
            stream.deliveries.pop_front().map(|delivery| vec![delivery])
        };
        let vouched = vouched.unwrap_or_else(|| panic!("nobody expects {kind:?}"));
        let last = vouched.last().unwrap();
        assert_eq!((id, kind), (last.id.unwrap_or(id), last.kind));
        for Expected { source, landing, .. } in vouched {
            let landing = landing.unwrap_or_else(|| self.buffer(side, id).first(source.len()));
            assert!(landing.same_bytes(source), "wrong bytes by the time of {kind:?} {id}");
        }
    }

    fn run(&mut self) {
        let mut posted = 0;
        for _ in 0..1_000_000 {
            while posted < 2 * MESSAGES && self.rng.u8(..4) != 0 {
                self.post(posted % 2, posted / 2);
                posted += 1;
            }
            if self.rng.u8(..3) == 0 {
                self.post_receives();
            }
            let is_active = self.pair.step();
            for side in 0..2 {
                while let Some(completion) = self.pair.nodes[side].completions.pop_front() {
                    self.check(side, completion);
                }
            }
            if !is_active && posted == 2 * MESSAGES {
                let is_over = |stream: &Stream| stream.done.is_empty() && stream.deliveries.is_empty();
                return assert!(self.streams.iter().flatten().all(is_over), "the pair came to rest too soon");
            }
        }
        panic!("the pair does not come to rest");
    }
}

#[test]
fn every_message_arrives_once_in_order_with_the_right_bytes() {
    use Counter::{BadIcrc, Duplicate, NaksSent, NotReadySent, OutOfSequence, Retransmitted, Timeouts};
    let mut unseen = vec![BadIcrc, Duplicate, NaksSent, NotReadySent, OutOfSequence, Retransmitted, Timeouts];
    for seed in seeds() {
        let mut run = Run::new(seed);
        run.run();
        unseen.retain(|counter| run.pair.nodes.iter().all(|node| node.counters.get(*counter) == 0));
    }
    assert!(unseen.is_empty() || seeds().count() < 20, "the link was too kind to cause {unseen:?}");
}

/// Moves 16 MiB in 4 KiB packets. Returns the packets sent for each one needed, and the timeouts.
fn stream(queue_pairs: u32, is_read: bool, faults: Faults) -> (f64, u64) {
    let mut pair = Pair::new(Setup { mtu: 4096, queue_pairs, memory: 65_536, ..Setup::default() });
    pair.faults = faults;
    let (local, remote) = (pair.nodes[0].local(0, 65_536), pair.nodes[1].remote(0));
    let operation =
        if is_read { Operation::Read { into: local, from: remote } } else { write(local, remote) };
    for id in 0..256 {
        pair.nodes[0]
            .transport
            .post(Handle(id % queue_pairs), &Work { id, operation, signalled: true })
            .unwrap();
    }
    pair.settle();
    let left = &mut pair.nodes[0];
    assert_eq!(left.take_completions().iter().filter(|(_, kind)| *kind == Kind::Done).count(), 256);
    (left.counters.get(Counter::PacketsSent) as f64 / 4096.0, left.counters.get(Counter::Timeouts))
}

#[test]
fn neither_loss_nor_a_small_buffer_makes_it_collapse() {
    let small = Faults { capacity: Some(208 << 10), ..Faults::default() };
    for faults in [Faults { loss: 0.01, ..Faults::default() }, small] {
        for (queue_pairs, is_read) in [(1, false), (1, true), (64, false), (64, true)] {
            let (effort, timeouts) = stream(queue_pairs, is_read, faults);
            println!("{faults:?}, {queue_pairs} queue pairs, reading {is_read}: {effort} {timeouts}");
            assert!(effort < 1.5 && timeouts < 100);
        }
    }
}
