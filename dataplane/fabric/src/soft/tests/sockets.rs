//! Real sockets on loopback: binding, steering, strays, and the counting of drops.

use std::io::ErrorKind;
use std::net::{IpAddr, Ipv6Addr, UdpSocket};
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use rocewell_engine::{Mapping, Span, Time};
use rocewell_wire::roce::icrc::Flow;
use rocewell_wire::roce::{Header, Opcode, Psn, UDP_PORT};

use super::harness::{received, send};
use crate::soft::counters::Counter;
use crate::soft::socket::{self, Datagram};
use crate::soft::{QueuePair, Soft, Worker};
use crate::{
    Completion, Endpoint, Fabric, FabricError, Kind, Local, Opened, Options, Payload, QueuePair as _,
    QueuePairShape, Receives, Work, Worker as _,
};
use support::skipped;

pub fn free_address() -> IpAddr {
    IpAddr::from([127, fastrand::u8(1..), fastrand::u8(..), fastrand::u8(1..255)])
}

pub fn open(address: IpAddr, workers: usize) -> Result<Opened<Soft>, FabricError> {
    Soft::open(&Options { workers, ..Options::new(address) })
}

pub fn create(fabric: &Soft, worker: usize) -> QueuePair {
    let shape = QueuePairShape { worker, send_depth: 4, receives: Receives::Own(4) };
    fabric.create_queue_pair(fabric.shared_domain(), shape).unwrap()
}

pub fn wait_until(mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < Duration::from_secs(60), "the condition never came true");
        std::thread::sleep(Duration::from_micros(100));
    }
}

fn two_completions(workers: &mut [Worker]) -> Vec<Kind> {
    let mut out: Vec<Completion> = Vec::with_capacity(8);
    wait_until(|| {
        for worker in &mut *workers {
            worker.poll(Time::now(), &mut out);
            worker.flush(Time::now());
        }
        out.len() >= 2
    });
    out.sort_by_key(|completion| completion.tag);
    out.iter().map(|completion| completion.kind).collect()
}

#[test]
fn an_address_holds_one_endpoint_and_must_be_ours() {
    let address = free_address();
    let _first = open(address, 2).unwrap();
    let second = open(address, 1);
    assert!(
        matches!(second, Err(FabricError::System { source, .. }) if source.kind() == ErrorKind::AddrInUse)
    );
    assert!(matches!(open("203.0.113.77".parse().unwrap(), 1), Err(FabricError::Unavailable(_))));
    assert!(matches!(open("0.0.0.0".parse().unwrap(), 1), Err(FabricError::Invalid(_))));
}

/// Sends from one worker to another of the same endpoint.
fn assert_steered(mut opened: Opened<Soft>) {
    let memory = Mapping::anonymous(8192).unwrap();
    let [from, into] = [0, 4000].map(|at| Local { span: memory.span().slice(at, 4000), key: 0 });
    from.span.fill(7);
    let (mut left, mut right) = (create(&opened.fabric, 0), create(&opened.fabric, 2));
    left.connect(&Endpoint { mtu: 1024, ..right.endpoint() }).unwrap();
    right.connect(&Endpoint { mtu: 1024, ..left.endpoint() }).unwrap();
    let (left, right) = (opened.workers[0].attach(left, 0), opened.workers[2].attach(right, 1));
    opened.workers[2].post_receive(right, 0, into).unwrap();
    opened.workers[0]
        .post(left, Work { id: 0, operation: send(Payload::Registered(from)), signalled: true })
        .unwrap();
    assert_eq!(two_completions(&mut opened.workers), [Kind::Done, received(4000)]);
    assert!(into.span.same_bytes(from.span));
    assert!(opened.workers.iter().all(|worker| worker.counters.get(Counter::Forwarded) == 0));
}

#[test]
fn the_kernel_steers_ipv4_by_queue_pair_number() {
    assert_steered(open(free_address(), 3).unwrap());
}

#[test]
fn the_kernel_steers_ipv6_by_queue_pair_number() {
    // There is only one IPv6 loopback address, so other copies of this test take turns.
    wait_until(|| match open(Ipv6Addr::LOCALHOST.into(), 3) {
        Err(FabricError::System { source, .. }) if source.kind() == ErrorKind::AddrInUse => false,
        Err(FabricError::Unavailable(reason)) => {
            skipped(&format!("steering over IPv6: {reason}"));
            true
        }
        opened => {
            assert_steered(opened.unwrap());
            true
        }
    });
}

#[test]
fn strays_are_forwarded_and_bad_packets_counted() {
    let (address, peer) = (free_address(), UdpSocket::bind((free_address(), UDP_PORT)).unwrap());
    let (mut opened, source) = (open(address, 2).unwrap(), peer.local_addr().unwrap());
    let mut packets = Vec::new();
    for index in 0..2 {
        let mut queue_pair = create(&opened.fabric, index);
        let own = queue_pair.endpoint();
        queue_pair.connect(&Endpoint { address: source.ip(), first_psn: 0, ..own }).unwrap();
        let handle = opened.workers[index].attach(queue_pair, index as u32);
        opened.workers[index].post_receive(handle, 0, Local { span: Span::EMPTY, key: 0 }).unwrap();
        let mut packet = [0; 16];
        Header::new(Opcode::SEND_ONLY, own.queue_pair_number, Psn::new(0)).emit(&mut packet, 0);
        Flow::new(source, address).seal(&mut packet, 0);
        packets.push(packet);
    }
    let (mut damaged, mut falsely_forwarded) = (packets[0], packets[1]);
    (damaged[11], falsely_forwarded[0]) = (1, 0xff);
    let bytes = [&packets[0][..], &damaged, &falsely_forwarded, &packets[1], &[0; 5]].concat();
    // One datagram, which all goes to the first packet's socket.
    let datagram = Datagram { peer: (address, UDP_PORT).into(), start: 0, length: bytes.len(), segment: 16 };
    assert_eq!(socket::send(peer.as_fd(), &[datagram], &bytes).unwrap(), 1);

    assert_eq!(two_completions(&mut opened.workers), [received(0); 2]);
    let causes = [Counter::Forwarded, Counter::BadIcrc, Counter::Unsupported, Counter::Malformed];
    assert_eq!(causes.map(|cause| opened.workers[0].counters.get(cause)), [1; 4]);
}

#[test]
fn damage_that_fits_another_ip_id_is_dropped_and_the_packet_is_taken_when_it_comes_again() {
    let (address, peer) = (free_address(), UdpSocket::bind((free_address(), UDP_PORT)).unwrap());
    let (mut opened, source) = (open(address, 1).unwrap(), peer.local_addr().unwrap());
    let (mut queue_pair, memory) = (create(&opened.fabric, 0), Mapping::anonymous(4).unwrap());
    let (own, flow, worker) = (queue_pair.endpoint(), Flow::new(source, address), &mut opened.workers[0]);
    queue_pair.connect(&Endpoint { address: source.ip(), first_psn: 0, is_soft: false, ..own }).unwrap();
    let handle = worker.attach(queue_pair, 0);
    for psn in 0..12 {
        let mut packet = [0; 20];
        Header::new(Opcode::SEND_ONLY, own.queue_pair_number, Psn::new(psn)).emit(&mut packet, 4);
        flow.seal(&mut packet, 0);
        if psn == 11 {
            let with_payload = |word: u32| [&packet[..12], &word.to_le_bytes(), &packet[16..]].concat();
            let damaged = (1..).map(with_payload).find(|damaged| flow.verify(damaged, 0)).unwrap();
            peer.send_to(&damaged, (address, UDP_PORT)).unwrap();
        }
        peer.send_to(&packet, (address, UDP_PORT)).unwrap();
        worker.post_receive(handle, 0, Local { span: memory.span(), key: 0 }).unwrap();
        let mut out = Vec::with_capacity(8);
        wait_until(|| worker.poll(Time::now(), &mut out) > 0 && !out.is_empty());
        assert_eq!((out[0].kind, memory.span().read::<u32>(0)), (received(4), 0));
    }
    assert_eq!(worker.counters.get(Counter::BadIcrc), 1);
}
