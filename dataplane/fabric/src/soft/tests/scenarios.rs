//! One behaviour of a reliable connection at a time. Every stream starts two packets before the PSN wraps.

use std::time::Duration;

use rocewell_engine::Wakeup;
use rocewell_wire::roce::Opcode;

use super::harness::*;
use crate::soft::counters::Counter;
use crate::soft::rc::RETRY_TIMEOUT;
use crate::{Extra, Handle, Kind, Operation, Payload, PostError, QueuePairError, Receives, Work};

/// A pair whose first side has signalled work that moves `length` bytes.
pub fn transfer(setup: Setup, is_read: bool, length: usize) -> Pair {
    let mut pair = Pair::new(setup);
    let [left, right] = &mut pair.nodes;
    scribble(if is_read { right.memory } else { left.memory }.first(length), 1);
    let (local, remote) = (left.local(0, length), right.remote(0));
    left.post(
        7,
        if is_read { Operation::Read { into: local, from: remote } } else { write(local, remote) },
        true,
    );
    pair
}

pub fn assert_transfers(pair: &mut Pair) {
    pair.settle();
    assert_eq!(pair.nodes[0].take_completions(), [(7, Kind::Done)]);
    assert!(pair.nodes[0].memory.same_bytes(pair.nodes[1].memory));
}

pub fn foreign() -> Setup {
    Setup { peer_is_soft: false, ..Setup::default() }
}

#[test]
fn messages_are_cut_by_the_mtu_and_carry_their_extras() {
    let mut pair = Pair::new(Setup::default());
    let [left, right] = &mut pair.nodes;
    scribble(left.memory.first(2049), 1);
    right.post_receive(1, 0, 4096);
    right.post_receive(2, 0, 0);
    let payload = Payload::Registered(left.local(0, 2049));
    left.post(0, Operation::Send { payload, extra: Extra::Immediate(5) }, false);
    left.post(9, Operation::Write { payload, to: right.remote(8192), immediate: Some(6) }, true);
    pair.settle();
    let [left, right] = &mut pair.nodes;
    let sends = [Opcode::SEND_FIRST, Opcode::SEND_MIDDLE, Opcode::SEND_LAST_IMMEDIATE];
    let writes = [Opcode::WRITE_FIRST, Opcode::WRITE_MIDDLE, Opcode::WRITE_LAST_IMMEDIATE];
    assert_eq!(left.opcodes().concat(), [sends, writes].concat());
    assert_eq!(left.take_completions(), [(9, Kind::Done)]);
    let expected = [
        (1, Kind::Received { length: 2049, extra: Extra::Immediate(5) }),
        (2, Kind::Written { length: 2049, immediate: 6 }),
    ];
    assert_eq!(right.take_completions(), expected);
    assert!([0, 8192].iter().all(|at| right.memory.slice(*at, 2049).same_bytes(left.memory.first(2049))));
}

#[test]
fn a_read_at_depth_one_costs_one_datagram_each_way() {
    let mut pair = Pair::new(Setup { mtu: 4096, ..Setup::default() });
    for round in 0..3 {
        (0..2).for_each(|side| pair.nodes[side].post_receive(round, 8192, 64));
        pair.nodes[0].post(0, send(Payload::Inline(&[1; 64])), false);
        pair.until_completion(1);
        let [host, target] = &mut pair.nodes;
        target.post(0, write(target.local(0, 4096), host.remote(0)), false);
        target.post(0, send(Payload::Inline(&[2; 16])), true);
        pair.until_completion(0);
        pair.nodes.iter_mut().for_each(|node| node.completions.clear());
    }
    let with_ack = vec![Opcode::SEND_ONLY, Opcode::ACKNOWLEDGE];
    assert_eq!(pair.nodes[0].opcodes(), [vec![Opcode::SEND_ONLY], with_ack.clone(), with_ack]);
    assert_eq!(pair.nodes[1].opcodes(), [[Opcode::WRITE_ONLY, Opcode::SEND_ONLY]; 3]);
}

#[test]
fn a_long_read_asks_for_many_packets_at_once_while_the_path_is_wide_and_loses_none() {
    let long = Setup { mtu: 4096, memory: 2 << 20, ..Setup::default() };
    let asked = |pair: &Pair| Vec::from_iter(pair.nodes[0].sent.concat().iter().map(|it| it.length / 4096));
    let mut pair = transfer(long, true, long.memory);
    pair.step();
    assert_eq!(asked(&pair), [128; 2]);
    assert_transfers(&mut pair);
    assert_eq!(asked(&pair), [128; 4]);

    let mut pair = transfer(Setup { receive_buffer: 416 << 10, ..long }, true, long.memory);
    assert_transfers(&mut pair);
    assert_eq!(asked(&pair), [1; 512]);

    let mut pair = transfer(long, true, long.memory);
    pair.lose(1, &[5]);
    assert_transfers(&mut pair);
    assert!(asked(&pair)[2..].iter().all(|packets| *packets == 1));

    for seed in 0..20 {
        let mut pair = transfer(long, true, long.memory);
        let share = [0.002, 0.05][seed as usize % 2];
        pair.rng.seed(seed);
        pair.faults = Faults { loss: share, reordering: share, duplication: share, ..Faults::default() };
        assert_transfers(&mut pair);
    }
}

#[test]
fn many_queue_pairs_share_full_datagrams() {
    let mut pair = Pair::new(Setup { mtu: 4096, queue_pairs: 45, ..Setup::default() });
    let [target, host] = &mut pair.nodes;
    for index in 0..45 {
        for operation in [write(target.local(0, 4096), host.remote(0)), send(Payload::Inline(&[2; 16]))] {
            target.transport.post(Handle(index), &Work { id: 0, operation, signalled: false }).unwrap();
        }
    }
    pair.step();
    assert_eq!(pair.nodes[0].sent.iter().map(Vec::len).collect::<Vec<_>>(), [15, 15, 16, 44]);
}

#[test]
fn an_ack_is_held_back_briefly_and_never_over_a_rest() {
    let mut pair = Pair::new(Setup::default());
    (0..2).for_each(|id| pair.nodes[1].post_receive(id, 0, 64));
    pair.nodes[0].post(0, send(Payload::Inline(b"a")), true);
    assert_eq!(pair.until_completion(0), 2 * LATENCY + Duration::from_micros(20));
    pair.nodes.iter_mut().for_each(|node| node.completions.clear());

    pair.nodes[0].post(1, send(Payload::Inline(b"b")), true);
    pair.until_completion(1);
    let right = &mut pair.nodes[1];
    right.transport.release_acks(pair.now, &right.counters);
    assert_eq!(pair.until_completion(0), LATENCY);
    pair.settle();
    assert!(pair.nodes.iter().all(|node| node.transport.arm() == Wakeup::NEVER));
}

#[test]
fn a_foreign_peer_is_asked_to_acknowledge_the_end_of_every_burst() {
    let mut pair = Pair::new(foreign());
    let [left, right] = &mut pair.nodes;
    left.post(0, write(left.local(0, 3000), right.remote(0)), false);
    pair.settle();
    let requests: Vec<_> = pair.nodes[0].sent.concat().iter().map(|header| header.ack_request).collect();
    assert_eq!(requests, [false, false, true]);
}

#[test]
fn a_lost_packet_is_repaired_without_the_timer_even_if_it_is_lost_again() {
    for (is_read, setup) in [(false, Setup::default()), (true, Setup::default()), (true, foreign())] {
        let mut pair = transfer(setup, is_read, 8 * 1024);
        pair.lose(usize::from(is_read), &[2, 8]);
        assert_transfers(&mut pair);
        assert_eq!(pair.nodes[0].counters.get(Counter::Timeouts), 0);
    }
}

#[test]
fn a_lost_tail_or_ack_is_repaired_by_the_timer() {
    for (is_read, side, places) in
        [(false, 0, &[2, 3][..]), (false, 1, &[0]), (true, 0, &[3]), (true, 1, &[2, 3])]
    {
        let mut pair = transfer(Setup::default(), is_read, 4 * 1024);
        pair.lose(side, places);
        assert_transfers(&mut pair);
        assert_eq!(pair.nodes[0].counters.get(Counter::Timeouts), 1);
    }
}

#[test]
fn an_ack_that_passes_an_unanswered_read_means_loss() {
    let mut pair = transfer(Setup::default(), true, 100);
    pair.nodes[1].post_receive(1, 4096, 0);
    pair.nodes[0].post(8, send(Payload::Inline(&[])), false);
    pair.lose(1, &[0]);
    assert_transfers(&mut pair);
    assert_eq!(pair.nodes[1].take_completions(), [(1, received(0))]);
    assert_eq!(pair.nodes[0].counters.get(Counter::Timeouts), 0);
}

#[test]
fn a_read_response_counts_no_message_that_follows_it() {
    let mut pair = transfer(foreign(), true, 100);
    let [left, right] = &mut pair.nodes;
    left.post(8, Operation::Read { into: left.local(100, 100), from: right.remote(100) }, false);
    assert_transfers(&mut pair);
    assert_eq!(pair.nodes[1].sent.concat().iter().map(|response| response.msn).collect::<Vec<_>>(), [1, 2]);
}

#[test]
fn reads_stay_within_the_agreed_depth_and_the_window() {
    let mut pair = transfer(Setup { reads: 2, ..foreign() }, true, 1 << 20);
    pair.step();
    assert_eq!(
        pair.nodes[0].sent.concat().iter().map(|read| read.length).collect::<Vec<_>>(),
        [32 * 1024; 2]
    );
    assert_transfers(&mut pair);

    let mut pair =
        transfer(Setup { receive_buffer: 208 * 1024, mtu: 4096, ..Setup::default() }, true, 1 << 20);
    pair.faults.capacity = Some(208 * 1024);
    assert_transfers(&mut pair);
    assert_eq!(pair.nodes[0].counters.get(Counter::Retransmitted), 0);
}

#[test]
fn a_send_waits_for_a_receive_beyond_every_time_out() {
    let mut pair = Pair::new(Setup::default());
    pair.nodes[0].post(1, send(Payload::Inline(b"one")), false);
    pair.nodes[0].post(2, send(Payload::Inline(b"four")), true);
    let end = pair.now + RETRY_TIMEOUT + Duration::from_secs(1);
    while pair.now < end {
        assert!(pair.step());
    }
    assert!(pair.nodes[1].counters.get(Counter::NotReadySent) > 1000);
    (0..2).for_each(|id| pair.nodes[1].post_receive(id, 0, 4));
    pair.settle();
    assert_eq!(pair.nodes[0].take_completions(), [(2, Kind::Done)]);
    assert_eq!(pair.nodes[1].take_completions(), [(0, received(3)), (1, received(4))]);
}

#[test]
fn a_silent_peer_or_a_link_that_drops_large_packets_fails_after_the_time_out() {
    for only_large in [false, true] {
        let mut pair = transfer(Setup::default(), false, 1024);
        pair.nodes[0].post(0, send(Payload::Inline(b"a")), false);
        pair.nodes[0].post(0, send(Payload::Inline(b"b")), false);
        pair.filter = Box::new(move |_, header| !only_large || header.opcode == Opcode::WRITE_ONLY);
        assert!((RETRY_TIMEOUT..RETRY_TIMEOUT * 2).contains(&pair.until_completion(0)));
        let left = &mut pair.nodes[0];
        assert_eq!(left.take_completions(), [(0, Kind::Failed(QueuePairError::RetriesExceeded))]);
        assert!(left.counters.get(Counter::PacketsSent) < 60);
        let work = Work { id: 0, operation: send(Payload::Inline(&[])), signalled: true };
        assert_eq!(left.transport.post(Handle(0), &work), Err(PostError::Closed));
    }
}

#[test]
fn neither_a_dead_queue_pair_nor_a_busy_one_starves_its_neighbour() {
    for is_dead in [true, false] {
        let mut pair =
            transfer(Setup { queue_pairs: 2, receive_buffer: 0, ..Setup::default() }, false, 1 << 20);
        pair.filter = Box::new(move |_, header| is_dead && header.qpn == FIRST_QPN);
        let operation = write(pair.nodes[0].local(0, 100_000), pair.nodes[1].remote(0));
        pair.nodes[0].transport.post(Handle(1), &Work { id: 1, operation, signalled: true }).unwrap();
        pair.until_completion(0);
        assert_eq!(pair.nodes[0].take_completions(), [(1, Kind::Done)]);
    }
}

#[test]
fn shared_receives_go_newest_first_and_come_back_from_a_closed_queue_pair() {
    let mut pair = Pair::new(Setup { receives: Receives::Shared, ..Setup::default() });
    let [left, right] = &mut pair.nodes;
    (0..3).for_each(|id| right.transport.post_shared_receive(id, right.memory.first(4096)).unwrap());
    left.post(4, send(Payload::Inline(b"whole")), true);
    left.post(5, send(Payload::Registered(left.local(0, 2000))), true);
    pair.filter = Box::new(|_, header| header.opcode == Opcode::SEND_LAST);
    pair.until_completion(1);
    pair.nodes[1].transport.close(Handle(0));
    pair.settle();
    assert_eq!(pair.nodes[1].take_completions(), [(2, received(5)), (1, Kind::Returned), (0, Kind::Drained)]);
    assert_eq!(
        pair.nodes[0].take_completions(),
        [(4, Kind::Done), (0, Kind::Failed(QueuePairError::RetriesExceeded))]
    );
}

#[test]
fn a_damaged_read_response_completes_nothing_and_touches_only_its_own_place() {
    let mut pair = transfer(Setup::default(), true, 64 * 1024 + 3);
    pair.faults.corruption = 0.3;
    assert_transfers(&mut pair);
    assert!(pair.nodes[0].counters.get(Counter::BadIcrc) > 10);
}
