//! Requests that must be refused, and packets that make no sense.

use fastrand::Rng;
use rocewell_wire::roce::icrc::Flow;
use rocewell_wire::roce::{Header, Opcode, Psn, Syndrome};

use super::harness::*;
use crate::soft::counters::Counter;
use crate::soft::incoming::{Envelope, Incoming};
use crate::soft::regions::Domain;
use crate::{Access, Extra, Kind, Operation, Payload, QueuePairError, Region, Remote};

/// Each side's last completion.
fn outcome(pair: &mut Pair) -> [Option<Kind>; 2] {
    pair.settle();
    pair.nodes.each_mut().map(|node| node.take_completions().pop().map(|(_, kind)| kind))
}

const FORBIDDEN: [Option<Kind>; 2] =
    [Some(Kind::Failed(QueuePairError::RemoteAccess)), Some(Kind::Failed(QueuePairError::AccessViolation))];

#[test]
fn every_remote_access_is_checked_and_moves_nothing_if_it_fails() {
    for (is_read, case) in
        [true, false].into_iter().flat_map(|is_read| (0..8).map(move |case| (is_read, case)))
    {
        let mut pair = Pair::new(Setup { memory: 4096, ..Setup::default() });
        let [left, right] = &mut pair.nodes;
        left.memory.fill(1);
        let register = |domain, access| right.regions.register(domain, right.memory, access).unwrap();
        let regions = [
            register(Domain(2), Access::REMOTE),
            register(DOMAIN, Access { remote_read: !is_read, remote_write: is_read }),
            register(DOMAIN, Access::LOCAL),
        ];
        let good = right.remote(0);
        let at = match case {
            0..3 => Remote { key: regions[case].remote_key(), ..good },
            3 => Remote { key: register(DOMAIN, Access::REMOTE).remote_key(), ..good },
            4 => Remote { key: good.key ^ 1 << 20, ..good },
            5 => Remote { address: good.address - 1, ..good },
            6 => right.remote(4096 - 99),
            _ => Remote { address: u64::MAX - 9, ..good },
        };
        let local = left.local(0, 100);
        left.post(
            0,
            if is_read { Operation::Read { into: local, from: at } } else { write(local, at) },
            true,
        );
        // The first NAK is lost, and the failed responder repeats it.
        pair.lose(1, &[0]);
        assert_eq!(outcome(&mut pair), FORBIDDEN, "case {case}");
        assert_eq!(pair.nodes.each_ref().map(|node| node.memory.to_vec()), [[1; 4096], [0; 4096]]);
    }
}

#[test]
fn an_access_of_no_bytes_needs_no_key() {
    let mut pair = Pair::new(Setup::default());
    let (left, nowhere) = (&mut pair.nodes[0], Remote { address: 0, key: 0 });
    left.post(1, write(left.local(0, 0), nowhere), true);
    left.post(2, Operation::Read { into: left.local(0, 0), from: nowhere }, true);
    pair.settle();
    assert_eq!(pair.nodes[0].take_completions(), [(1, Kind::Done), (2, Kind::Done)]);
}

#[test]
fn an_invalidated_key_is_reported_and_works_no_more() {
    let mut pair = Pair::new(Setup::default());
    let [left, right] = &mut pair.nodes;
    let extra = Extra::Invalidate(right.key);
    right.post_receive(3, 0, 16);
    left.post(0, Operation::Send { payload: Payload::Inline(b"done"), extra }, false);
    left.post(0, write(left.local(0, 1), right.remote(0)), true);
    pair.until_completion(1);
    assert_eq!(pair.nodes[1].completions[0].kind, Kind::Received { length: 4, extra });
    assert_eq!(outcome(&mut pair), FORBIDDEN);
}

#[test]
fn a_region_that_goes_before_its_response_fails_a_read_but_not_a_repeat() {
    let reading = || {
        let mut pair = Pair::new(Setup::default());
        let operation = Operation::Read { into: pair.nodes[0].local(0, 8), from: pair.nodes[1].remote(0) };
        pair.nodes[0].post(0, operation, true);
        pair
    };
    let mut pair = reading();
    pair.step();
    pair.nodes[1].region = None;
    assert_eq!(outcome(&mut pair), FORBIDDEN);

    let mut pair = reading();
    pair.settle();
    let [left, right] = &mut pair.nodes;
    right.handle(pair.now, left.address, &left.sent[0][0], &[]);
    right.region = None;
    assert_eq!(outcome(&mut pair), [Some(Kind::Done), None]);
}

#[test]
fn a_send_that_overruns_its_receive_fails_both_sides() {
    let mut pair = Pair::new(Setup::default());
    pair.nodes[1].post_receive(0, 0, 3);
    pair.nodes[0].post(0, send(Payload::Inline(b"four")), true);
    assert_eq!(
        outcome(&mut pair),
        [QueuePairError::RemoteRefused, QueuePairError::TooLong].map(|it| Some(Kind::Failed(it)))
    );
    assert_eq!(pair.nodes[1].memory.read::<u32>(0), 0);
}

#[test]
fn packets_out_of_their_message_are_invalid_requests() {
    let cases: [&[(Opcode, usize, u32)]; 7] = [
        &[(Opcode::SEND_MIDDLE, 1024, 0)],
        &[(Opcode::SEND_FIRST, 1000, 0)],
        &[(Opcode::SEND_ONLY, 1028, 0)],
        &[(Opcode::WRITE_ONLY, 8, 4)],
        &[(Opcode::READ, 4, 4)],
        &[(Opcode::SEND_FIRST, 1024, 0), (Opcode::WRITE_LAST, 4, 0)],
        &[(Opcode::WRITE_FIRST, 1024, 2000), (Opcode::WRITE_LAST, 4, 0)],
    ];
    for packets in cases {
        let mut pair = Pair::new(Setup { first_psn: 0, ..Setup::default() });
        let [left, right] = &mut pair.nodes;
        right.post_receive(0, 0, 4096);
        let Remote { address, key } = right.remote(0);
        for (psn, &(opcode, bytes, length)) in (0..).zip(packets) {
            let header = Header { address, key, length, ..Header::new(opcode, FIRST_QPN, Psn::new(psn)) };
            right.handle(pair.now, left.address, &header, &vec![0; bytes]);
        }
        assert_eq!(outcome(&mut pair), [None, Some(Kind::Failed(QueuePairError::Protocol))], "{packets:?}");
        assert_eq!(pair.nodes[1].sent[0][0].syndrome, Syndrome::INVALID_REQUEST);
    }
}

#[test]
fn packets_from_the_wrong_source_or_for_no_queue_pair_are_counted_and_not_answered() {
    let mut pair = Pair::new(Setup { first_psn: 0, ..Setup::default() });
    let [left, right] = &mut pair.nodes;
    right.post_receive(0, 0, 16);
    let header = Header::new(Opcode::SEND_ONLY, FIRST_QPN, Psn::new(0));
    right.handle(pair.now, "192.0.2.99".parse().unwrap(), &header, &[]);
    right.handle(pair.now, left.address, &Header { qpn: FIRST_QPN + 1, ..header }, &[]);
    assert_eq!(outcome(&mut pair), [None, None]);
    let counts = [Counter::WrongSource, Counter::UnknownQueuePair, Counter::PacketsSent];
    assert_eq!(counts.map(|counter| pair.nodes[1].counters.get(counter)), [1, 1, 0]);
}

#[test]
fn random_bytes_are_dropped() {
    let (mut rng, mut packet) = (Rng::with_seed(1), [0; 4200]);
    let flow = Flow::new("[2001:db8::1]:1".parse().unwrap(), "2001:db8::2".parse().unwrap());
    let envelope = Envelope { source: "[2001:db8::1]:1".parse().unwrap(), ip_id: 0, is_marked: false };
    for _ in 0..20_000 {
        rng.fill(&mut packet[..64]);
        if rng.bool() {
            packet[..4].copy_from_slice(&[rng.u8(..0x18), rng.u8(..4) << 4, 0xff, 0xff]);
        }
        let longest = if rng.bool() { 64 } else { packet.len() };
        let parsed = Incoming::parse(&packet[..rng.usize(..=longest)], envelope, Some(flow));
        assert!(parsed.and_then(|mut packet| packet.check(None)).is_err());
    }
}

/// Packets that pass the ICRC and lie near the expected PSNs, in the middle of real traffic.
#[test]
fn plausible_garbage_stays_inside_the_memory_that_it_was_given() {
    let opcodes: Vec<_> = (0..=255).filter_map(Opcode::from_code).collect();
    for seed in 0..400 {
        println!("seed {seed}");
        let mut rng = Rng::with_seed(seed);
        let mut pair =
            Pair::new(Setup { first_psn: 0, memory: 16_384, peer_is_soft: rng.bool(), ..Setup::default() });
        let [left, right] = &mut pair.nodes;
        let region = right.regions.register(DOMAIN, right.memory.slice(4096, 8192), Access::REMOTE).unwrap();
        right.region = None;
        right.post_receive(0, 4096, 3000);
        right.post(1, write(right.local(4096, 2000), left.remote(0)), true);
        right.post(2, Operation::Read { into: right.local(8192, 4096), from: left.remote(0) }, true);
        pair.faults.loss = 0.7;
        for _ in 0..30 {
            let (lengths, any) = ([0, 1, 1024, 1024, 2048, 4096], Syndrome(rng.u8(..)));
            let header = Header {
                ack_request: rng.bool(),
                address: pair.nodes[1].remote(rng.usize(..16_384)).address,
                key: region.remote_key(),
                length: if rng.u8(..8) == 0 { rng.u32(..) } else { rng.choice(lengths).unwrap() },
                syndrome: rng.choice([Syndrome::ACK, Syndrome::SEQUENCE_ERROR, any]).unwrap(),
                ..Header::new(*rng.choice(&opcodes).unwrap(), FIRST_QPN, Psn::new(rng.u32(..9)) - 1)
            };
            let source = pair.nodes[0].address;
            pair.nodes[1].handle(
                pair.now,
                source,
                &header,
                &vec![0xee; rng.choice(lengths).unwrap() as usize],
            );
            if rng.bool() {
                pair.step();
            }
        }
        let memory = pair.nodes[1].memory.to_vec();
        assert!(memory[..4096] == [0; 4096] && memory[12_288..] == [0; 4096]);
    }
}
