//! The initiator against a scripted NVMe/TCP target, which behaves until its first I/O command.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::thread::{self, JoinHandle};

use rocewell_engine::{Deadlines, PollerId};
use rocewell_wire::nvme::identify::cns;
use rocewell_wire::nvme::property::{self, Capabilities, csts};
use rocewell_wire::nvme::tcp::{
    CapsuleCmd, Common, Framing, IcReq, IcResp, Side, TermReq, Transfer, Violation, field, flag,
};
use rocewell_wire::nvme::{Status, fabrics::Property};
use zerocopy::{FromBytes, IntoBytes};

use super::*;

const PATIENCE: Duration = Duration::from_secs(60);
const LENGTH: u32 = 16 << 10;
const H2C_DATA_MAX: u32 = 4096;
const DIGESTS: Digests = Digests { header: false, data: true };
const FRAMING: Framing = Framing { digests: DIGESTS, alignment: 0 };
const READ: u8 = opcode::nvm::READ;
const WRITE: u8 = opcode::nvm::WRITE;

struct Peer(TcpStream);

impl Peer {
    fn accept(listener: &TcpListener) -> Self {
        let mut peer = Self(listener.accept().unwrap().0);
        peer.0.set_read_timeout(Some(PATIENCE)).unwrap();
        peer.receive::<IcReq>().unwrap();
        // Asks for data at multiples of 64 bytes.
        peer.send(IcResp { alignment: 15, ..IcResp::new(DIGESTS, H2C_DATA_MAX) }.as_bytes());
        peer
    }

    /// A header and the whole PDU, or `None` at the end of the stream.
    fn receive<H: FromBytes>(&mut self) -> Option<(H, Vec<u8>)> {
        let mut pdu = vec![0; Common::SIZE];
        self.0.read_exact(&mut pdu).ok()?;
        pdu.resize(Common::read_from_bytes(&pdu).unwrap().plen.get() as usize, 0);
        self.0.read_exact(&mut pdu[Common::SIZE..]).ok()?;
        Some((H::read_from_prefix(&pdu).ok()?.0, pdu))
    }

    fn command(&mut self) -> Option<Command> {
        self.receive::<CapsuleCmd>().map(|(capsule, _)| capsule.command)
    }

    /// The initiator may have hung up already.
    fn send(&mut self, bytes: &[u8]) {
        let _ = self.0.write_all(bytes);
    }

    fn respond(&mut self, cid: u16, result: u64) {
        self.send(FRAMING.response(Completion::new(cid, Status::SUCCESS, result, 0, 0)).as_bytes());
    }

    fn serve_admin(mut self) {
        while let Some(command) = self.command() {
            let cid = command.cid.get();
            if command.opcode == opcode::admin::IDENTIFY {
                let mut answer = identify::Namespace::default();
                if command.identify_cns() != cns::CONTROLLER {
                    // As a namespace list, this names namespace 64.
                    (answer.nsze, answer.lbaf[0].lbads) = (64.into(), 9);
                }
                self.send(&c2h_data(cid, 0, answer.as_bytes(), flag::LAST));
            }
            let result = match (command.fabrics_type(), Property::parse(&command).offset) {
                (Some(opcode::fabrics::PROPERTY_GET), property::CAP) => Capabilities::new(8, 1).0,
                (Some(opcode::fabrics::PROPERTY_GET), _) => (csts::READY | csts::SHUTDOWN_COMPLETE).into(),
                _ => 0,
            };
            self.respond(cid, result);
        }
    }
}

fn c2h_data(cid: u16, offset: u32, data: &[u8], flags: u8) -> Vec<u8> {
    let header = FRAMING.c2h_data(cid, offset, data.len() as u32, flags);
    [header.as_bytes(), data, &crc_fast::crc32_iscsi(data).to_le_bytes()].concat()
}

fn options(target: SocketAddr) -> Options {
    Options {
        target,
        subsystem_nqn: "nqn.2026-12.test:scripted".to_owned(),
        host_nqn: "nqn.2026-12.test:host".to_owned(),
        host_id: [1; 16],
        nsid: None,
        queues: 1,
        depth: 4,
        in_capsule_max: u32::MAX,
        bare_write_max: u32::MAX,
        timeout: PATIENCE,
        idle: Idle::Sleep,
        keys: None,
        patience: super::Patience::endless(),
        claim: None,
        borrows: false,
    }
}

/// `script` gets the I/O queue and the identifier of its first command.
fn connect<T: Send + 'static>(
    script: impl FnOnce(Peer, u16) -> T + Send + 'static,
) -> (Initiator, JoinHandle<T>) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let options = options(listener.local_addr().unwrap());
    let target = thread::spawn(move || {
        let admin = Peer::accept(&listener);
        thread::spawn(|| admin.serve_admin());
        let mut io = Peer::accept(&listener);
        let connect = io.command().unwrap();
        io.respond(connect.cid.get(), 0);
        let cid = io.command().unwrap().cid.get();
        script(io, cid)
    });
    (Initiator::connect_tcp(&options, None, DIGESTS, Vec::new()).unwrap(), target)
}

thread_local!(static BUFFER: Mapping = Mapping::anonymous(LENGTH as usize).unwrap());

fn transfer(initiator: &mut Initiator, opcode: u8) -> Result<(), Error> {
    let (queue, command) = (initiator.io_queues[0], Command::io(opcode, 64, 0, LENGTH / 512));
    initiator.require(queue, "it", command, BUFFER.with(Mapping::span)).map(drop)
}

/// The error after `answer`, and what the initiator's termination request said.
fn failure(opcode: u8, answer: fn(u16) -> Vec<u8>) -> (String, Option<Violation>) {
    let (mut initiator, target) = connect(move |mut io, cid| {
        io.send(&answer(cid));
        io.receive::<TermReq>().map(|(request, _)| request.violation())
    });
    let error = transfer(&mut initiator, opcode).unwrap_err();
    drop(initiator);
    (error.to_string(), target.join().unwrap())
}

fn content() -> Vec<u8> {
    (0..LENGTH).map(|at| (at % 251) as u8).collect()
}

#[test]
fn a_read_may_come_in_pieces_and_end_without_a_response() {
    let (mut initiator, _target) = connect(|mut io, cid| {
        io.send(&c2h_data(cid, 0, &content()[..100], 0));
        io.send(&c2h_data(cid, 100, &content()[100..], flag::LAST | flag::SUCCESS));
        io
    });
    assert_eq!(initiator.volume.nsid, 64);
    transfer(&mut initiator, READ).unwrap();
    assert_eq!(BUFFER.with(Mapping::span).to_vec(), content());
    initiator.shut_down(super::Patience::endless()).unwrap();
}

#[test]
fn a_write_follows_the_targets_requests_limit_and_alignment() {
    let (mut initiator, target) = connect(|mut io, cid| {
        let mut written = Vec::<u8>::new();
        for (tag, length) in [(7, 6000), (8, LENGTH - 6000)] {
            let end = written.len() + length as usize;
            io.send(FRAMING.r2t(cid, tag, written.len() as u32, length).as_bytes());
            while written.len() < end {
                let (header, pdu) = io.receive::<Transfer>().unwrap();
                assert_eq!((header.common.pdo, header.tag.get()), (64, tag));
                assert!(header.offset.get() as usize == written.len() && header.length.get() <= H2C_DATA_MAX);
                let (data, digest) = pdu[64..].split_at(header.length.get() as usize);
                assert_eq!(digest, crc_fast::crc32_iscsi(data).to_le_bytes());
                written.extend(data);
                assert_eq!(header.is_last(), written.len() == end);
            }
        }
        io.respond(cid, 0);
        (written, io)
    });
    BUFFER.with(Mapping::span).write(0, &content()[..]);
    transfer(&mut initiator, WRITE).unwrap();
    assert_eq!(target.join().unwrap().0, content());
}

#[test]
fn a_target_that_breaks_the_protocol_is_told_how() {
    let told = |opcode, answer| failure(opcode, answer).1.unwrap();
    assert_eq!(told(READ, |cid| c2h_data(cid + 1, 0, &[0; 8], 0)), Violation::invalid(field::DATA_CID));
    assert_eq!(told(READ, |cid| c2h_data(cid, 8, &[0; 8], 0)), Violation::DATA_OUT_OF_RANGE);
    assert_eq!(told(WRITE, |cid| c2h_data(cid, 0, &[0; 8], 0)), Violation::SEQUENCE);
    assert_eq!(told(READ, |cid| FRAMING.r2t(cid, 0, 0, 8).as_bytes().to_vec()), Violation::SEQUENCE);
    assert_eq!(
        told(WRITE, |cid| FRAMING.r2t(cid, 0, 0, u32::MAX).as_bytes().to_vec()),
        Violation::DATA_OUT_OF_RANGE
    );
    assert_eq!(
        told(WRITE, |cid| FRAMING.r2t(cid, 0, 0, 0).as_bytes().to_vec()),
        Violation::DATA_OUT_OF_RANGE
    );
    assert_eq!(told(READ, |_| IcResp::new(DIGESTS, 4096).as_bytes().to_vec()), Violation::SEQUENCE);
    assert_eq!(told(READ, |_| b"HTTP/1.1 400 Bad Request".to_vec()), Violation::invalid(field::KIND));
}

#[test]
fn a_false_success_is_an_error() {
    fn response(cid: u16) -> Vec<u8> {
        FRAMING.response(Completion::new(cid, Status::SUCCESS, 0, 0, 0)).as_bytes().to_vec()
    }
    assert!(failure(WRITE, response).0.contains("before it had moved the data"));
    assert!(
        failure(READ, |cid| c2h_data(cid, 0, &[0; 8], flag::LAST | flag::SUCCESS))
            .0
            .contains("before it had moved")
    );
    assert!(failure(READ, |_| response(0xffff)).0.contains("not outstanding"));
    let damaged = |cid| {
        let mut pdu = c2h_data(cid, 0, &content(), flag::LAST | flag::SUCCESS);
        pdu[999] ^= 1;
        pdu
    };
    assert!(failure(READ, damaged).0.contains("failed its digest"));
}

#[test]
fn a_response_that_follows_damaged_data_is_never_taken() {
    let (go_on, told) = std::sync::mpsc::channel();
    let (mut initiator, target) = connect(move |mut io, cid| {
        let mut pdu = c2h_data(cid, 0, &content(), flag::LAST);
        pdu[999] ^= 1;
        io.send(&pdu);
        told.recv().unwrap();
        io.respond(cid, 0);
        io
    });
    assert!(matches!(transfer(&mut initiator, READ), Err(Error::DataDigest)));
    go_on.send(()).unwrap();
    let _io = target.join().unwrap();
    assert!(initiator.catch_up(10).is_err() && initiator.step(Time::default()).is_err());
    assert!(initiator.done().is_empty());
}

#[test]
fn a_write_that_ends_while_its_data_is_still_to_be_sent_ends_the_connection() {
    let (error, _) = failure(WRITE, |cid| {
        let refusal = FRAMING.response(Completion::new(cid, Status::WRITE_FAULT, 0, 0, 0));
        [FRAMING.r2t(cid, 0, 0, LENGTH).as_bytes(), refusal.as_bytes()].concat()
    });
    assert!(error.contains("whose data it had asked for"), "{error}");
}

#[test]
fn a_termination_request_is_reported() {
    let (error, _) =
        failure(READ, |_| TermReq::new(Side::Controller, Violation::SEQUENCE, 0).as_bytes().to_vec());
    assert_eq!(error, "the target ended the connection, reporting: PDU out of sequence");
}

#[test]
fn a_target_that_hangs_up_or_falls_silent_ends_the_wait() {
    let (mut initiator, _) = connect(|_, _| ());
    assert!(matches!(transfer(&mut initiator, READ), Err(Error::Closed)));

    let (mut initiator, _target) = connect(|io, _| io);
    initiator.timeout = TICK;
    assert!(matches!(transfer(&mut initiator, READ), Err(Error::CommandTimeout { opcode: READ, .. })));

    let mute = TcpListener::bind("127.0.0.1:0").unwrap();
    let options = Options { timeout: TICK, ..options(mute.local_addr().unwrap()) };
    assert!(matches!(
        Initiator::connect_tcp(&options, None, DIGESTS, Vec::new()),
        Err(Error::ConnectTimeout { .. })
    ));
}

#[test]
fn the_transport_can_be_armed_twice_with_no_pass_between() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let mut tcp = tcp::Tcp::new(listener.local_addr().unwrap(), None, DIGESTS, Vec::new()).unwrap();
    let mut queues = Queues::default();
    queues.to_connect =
        Some(QueueSetup { index: queues.add(2, 0), queue_id: 0, controller_id: 0, entries: 2 });
    tcp.progress(&mut queues, &mut Deadlines::new(0).of(PollerId(0)), Time::now());
    assert!(queues.to_connect.is_none() && queues.failure.is_none());
    assert_eq!([(); 2].map(|()| tcp.arm(&mut queues, Time::now())), [rocewell_engine::Wakeup::NEVER; 2]);
}
