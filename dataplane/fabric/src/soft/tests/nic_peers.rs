//! What a NIC does, and expects, that neither this provider nor Linux's Soft-RoCE does.

use std::collections::HashSet;
use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::time::Duration;

use rocewell_engine::{Mapping, Span, Time};
use rocewell_wire::roce::icrc::Flow;
use rocewell_wire::roce::{Header, Opcode, PACKET_MAX, Psn, UDP_PORT};
use rustix::net::sockopt;

use super::harness::*;
use super::scenarios::{assert_transfers, foreign, transfer};
use super::sockets::{create, free_address, open, wait_until};
use crate::soft::counters::Counter;
use crate::soft::{Soft, Worker};
use crate::{
    Endpoint, Handle, Kind, Local, Opened, Operation, Options, Payload, QueuePair as _, Remote, Work,
    Worker as _,
};

/// Stock Linux's `net.core.rmem_max`.
const STOCK_BUFFER: i32 = 208 << 10;

/// Sends single packets without a pause, from a plain socket.
struct Nic {
    socket: UdpSocket,
    peer: IpAddr,
}

impl Nic {
    fn new(peer: IpAddr) -> Self {
        let socket = UdpSocket::bind((free_address(), UDP_PORT)).unwrap();
        socket.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
        Self { socket, peer }
    }

    /// Returns the handle and the number of a queue pair of the first worker.
    fn connect(&self, opened: &mut Opened<Soft>, mtu: u32) -> (Handle, u32) {
        let mut queue_pair = create(&opened.fabric, 0);
        let (own, address) = (queue_pair.endpoint(), self.socket.local_addr().unwrap().ip());
        queue_pair.connect(&Endpoint { address, first_psn: 0, mtu, is_soft: false, ..own }).unwrap();
        (opened.workers[0].attach(queue_pair, 0), own.queue_pair_number)
    }

    fn send(&self, header: &Header, length: usize) {
        let mut packet = vec![0; header.opcode.packet_bytes(length)];
        header.emit(&mut packet, length);
        Flow::new(self.socket.local_addr().unwrap(), self.peer).seal(&mut packet, 0);
        self.socket.send_to(&packet, (self.peer, UDP_PORT)).unwrap();
    }

    /// Checks the ICRC, which covers the source port.
    fn receive(&self) -> std::io::Result<(Header, SocketAddr)> {
        let mut room = [0; PACKET_MAX];
        let (length, source) = self.socket.recv_from(&mut room)?;
        let flow = Flow::new(source, self.socket.local_addr()?.ip());
        assert!(flow.recover_id(&room[..length], 0).is_some_and(|id| id < 64));
        Ok((Header::parse(&room[..length]).unwrap().0, source))
    }
}

fn open_with_stock_buffer(address: IpAddr) -> Opened<Soft> {
    Soft::open_with_buffer(&Options::new(address), STOCK_BUFFER).unwrap()
}

/// Handles all that is in the socket, on a clock that stands still. Returns the work that is done.
fn drain(worker: &mut Worker, now: Time) -> usize {
    let mut out = Vec::with_capacity(64);
    while worker.poll(now, &mut out) > 0 {}
    out.iter().filter(|completion| completion.kind == Kind::Done).count()
}

#[test]
fn the_responses_to_our_reads_fit_a_stock_socket_however_fast_they_come() {
    for (hosts, mtu) in [(1, 1024), (1, 4096), (8, 1024), (8, 4096)] {
        let (address, now, memory) = (free_address(), Time::now(), Mapping::anonymous(1 << 20).unwrap());
        let mut opened = open_with_stock_buffer(address);
        let start_read = |_| {
            let nic = Nic::new(address);
            nic.socket.set_nonblocking(true).unwrap();
            let (handle, _) = nic.connect(&mut opened, mtu);
            let (into, from) = (Local { span: memory.span(), key: 0 }, Remote { address: 0, key: 0 });
            let work = Work { id: 0, operation: Operation::Read { into, from }, signalled: true };
            opened.workers[0].post(handle, work).unwrap();
            nic
        };
        let nics: Vec<_> = (0..hosts).map(start_read).collect();
        let (worker, mut done) = (&mut opened.workers[0], 0);
        wait_until(|| {
            worker.flush(now);
            let mut sent = 0;
            for nic in &nics {
                while let Ok((read, _)) = nic.receive() {
                    for index in 0..read.length / mtu {
                        let header = Header::new(Opcode::READ_RESPONSE_MIDDLE, read.qpn, read.psn + index);
                        nic.send(&header, mtu as usize);
                        sent += 1;
                    }
                }
            }
            let expected = worker.counters.get(Counter::PacketsReceived) + sent;
            done += drain(worker, now);
            let taken = worker.counters.get(Counter::PacketsReceived);
            assert_eq!(taken, expected, "{hosts} hosts, MTU {mtu}");
            done == hosts
        });
    }
}

#[test]
fn a_silent_nic_leaves_room_in_the_socket_for_another() {
    let (address, memory) = (free_address(), Mapping::anonymous(1 << 20).unwrap());
    let (mut opened, now) = (open_with_stock_buffer(address), Time::now());
    for nic in [Nic::new(address), Nic::new(address)] {
        let (handle, _) = nic.connect(&mut opened, 4096);
        let (into, from) = (Local { span: memory.span(), key: 0 }, Remote { address: 0, key: 0 });
        let work = Work { id: 0, operation: Operation::Read { into, from }, signalled: true };
        opened.workers[0].post(handle, work).unwrap();
        opened.workers[0].flush(now);
        assert_eq!(nic.receive().unwrap().0.opcode, Opcode::READ);
    }
}

#[test]
fn what_a_full_socket_drops_is_counted() {
    let address = free_address();
    let (mut opened, nic) = (open_with_stock_buffer(address), Nic::new(address));
    let (_, qpn) = nic.connect(&mut opened, 4096);
    let (worker, header) = (&mut opened.workers[0], Header::new(Opcode::SEND_ONLY, qpn, Psn::new(9)));
    for round in 1..=2 {
        (0..200).for_each(|_| nic.send(&header, 4096));
        drain(worker, Time::now());
        nic.send(&header, 4096);
        let counted = |worker: &Worker| {
            [Counter::PacketsReceived, Counter::SocketFull].map(|it| worker.counters.get(it))
        };
        wait_until(|| drain(worker, Time::now()) == 0 && counted(worker).iter().sum::<u64>() == round * 201);
        assert!(counted(worker)[1] > round * 50);
    }
}

#[test]
fn queue_pairs_spread_over_source_ports_and_each_keeps_its_own() {
    let address = free_address();
    let (mut opened, nic) = (open(address, 1).unwrap(), Nic::new(address));
    let handles: Vec<_> = (0..8).map(|_| nic.connect(&mut opened, 1024).0).collect();
    let (worker, now) = (&mut opened.workers[0], Time::now());
    let mut flows = HashSet::new();
    for _ in 0..2 {
        for handle in &handles {
            worker.post(*handle, Work { id: 0, operation: Operation::PROBE, signalled: false }).unwrap();
        }
        worker.flush(now);
        flows.extend(
            handles.iter().map(|_| nic.receive().unwrap()).map(|(header, from)| (header.qpn, from.port())),
        );
    }
    let ports: HashSet<_> = flows.iter().map(|(_, port)| *port).collect();
    assert_eq!((flows.len(), ports.len()), (8, 4));
    assert!(ports.iter().all(|port| *port >= 0xc000));
    assert_eq!(worker.counters.get(Counter::DatagramsSent), 2 * 4, "those of one port share a datagram");
}

#[test]
fn only_an_ecn_mark_is_answered_by_a_congestion_notice() {
    let address = free_address();
    let (mut opened, nic) = (open(address, 1).unwrap(), Nic::new(address));
    let ((handle, qpn), worker) = (nic.connect(&mut opened, 1024), &mut opened.workers[0]);
    for (psn, class) in (0..).zip([0x68, 0x69, 0x6a, 0x6b]) {
        sockopt::set_ip_tos(&nic.socket, class).unwrap();
        worker.post_receive(handle, 0, Local { span: Span::EMPTY, key: 0 }).unwrap();
        nic.send(&Header::new(Opcode::SEND_ONLY, qpn, Psn::new(psn)), 0);
        wait_until(|| worker.poll(Time::now(), &mut Vec::with_capacity(8)) > 0);
        worker.flush(Time::now());
        assert_eq!(worker.counters.get(Counter::CongestionNoticesSent), u64::from(class == 0x6b));
    }
    wait_until(|| nic.receive().unwrap().0 == Header::new(Opcode::CONGESTION, qpn, Psn::new(0)));
}

#[test]
fn marks_slow_a_transfer_down_with_one_notice_for_many() {
    for is_read in [false, true] {
        let [(unmarked, _), (marked, notices)] = [false, true].map(|marks| {
            let mut pair = transfer(Setup { memory: 16 << 20, ..foreign() }, is_read, 16 << 20);
            pair.faults.marks = marks;
            let time = pair.until_completion(0);
            (time, pair.nodes[usize::from(!is_read)].counters.get(Counter::CongestionNoticesSent))
        });
        assert!(marked > 2 * unmarked, "{marked:?} against {unmarked:?}");
        assert!((1..=1 + marked.as_micros() as u64 / 50).contains(&notices));
    }
}

/// Commands of NVMe's shape from the second side, answered by the first. Returns the packets that were sent again.
fn answer_commands(pair: &mut Pair, rounds: u32, depth: u32) -> [u64; 2] {
    let resent = |pair: &Pair| [0, 1].map(|side| pair.nodes[side].counters.get(Counter::Retransmitted));
    let before = resent(pair);
    for _ in 0..rounds {
        pair.nodes[0].post_receive(0, 0, 64);
        pair.nodes[1].post(0, send(Payload::Inline(&[1; 64])), true);
        pair.until_completion(0);
        let [target, host] = &mut pair.nodes;
        for _ in 0..depth {
            host.post_receive(0, 0, 64);
            target.post(0, write(target.local(0, 1024), host.remote(4096)), false);
            target.post(0, send(Payload::Inline(&[2; 16])), true);
        }
        pair.settle();
        let counts = pair.nodes.each_mut().map(|node| node.take_completions().len() as u32);
        assert_eq!(counts, [depth + 1; 2]);
    }
    [0, 1].map(|side| resent(pair)[side] - before[side])
}

#[test]
fn a_peer_that_gets_only_the_first_packet_of_each_batch_is_sent_single_packets() {
    for (depth, has_worked) in [(1, false), (8, false), (1, true), (8, true)] {
        let mut pair = Pair::new(foreign());
        answer_commands(&mut pair, has_worked.into(), depth);
        pair.faults.repeats_ip_id = true;
        let [_, by_the_host] = answer_commands(&mut pair, 8, depth);
        assert!(has_worked || by_the_host == 0, "no ACK is risked before there is proof");
        assert_eq!(answer_commands(&mut pair, 8, depth), [0, 0]);
        assert_eq!(pair.nodes[0].counters.get(Counter::SegmentationStopped), 1);
    }
}

#[test]
fn neither_loss_nor_an_outage_is_taken_for_a_repeated_id() {
    let mut pair = transfer(Setup { queue_pairs: 32, memory: 8 << 20, ..foreign() }, false, 8 << 20);
    pair.faults.loss = 0.03;
    assert_transfers(&mut pair);
    pair.faults.loss = 1.0;
    for handle in (0..32).map(Handle) {
        let work = Work { id: 0, operation: Operation::PROBE, signalled: false };
        pair.nodes[0].transport.post(handle, &work).unwrap();
    }
    let end = pair.now + Duration::from_secs(1);
    while pair.now < end {
        assert!(pair.step());
    }
    pair.faults.loss = 0.0;
    pair.settle();
    assert_eq!(pair.nodes[0].counters.get(Counter::SegmentationStopped), 0);
}
