//! One `Memory` in sessions with two targets, one of which is a mock that reads whatever its keys reach.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::time::Duration;

use rocewell::block::{Options, Request, Session};
use rocewell::{Buffer, ErrorKind, Memory};
use rocewell_engine::{Mapping, Time};
use rocewell_fabric::soft::{self, Soft};
use rocewell_fabric::{
    Fabric, Handle, Kind, Local, Opened, Operation, QueuePairError, QueuePairShape, Receives, Remote, Work,
    Worker, handshake,
};
use rocewell_wire::blob::MemoryBlob;
use rocewell_wire::direct::{self, HelloReply, Message, QueuePairEnd, Reply};

use support::direct::*;

struct Mock {
    worker: soft::Worker,
    control: Handle,
    blob: MemoryBlob,
    memory: Mapping,
    _channel: TcpStream,
}

impl Mock {
    fn connect(memory: &Memory) -> (Session, Self) {
        let open =
            |ip: std::net::Ipv4Addr| Some((ip, Soft::open(&rocewell_fabric::Options::new(ip.into())).ok()?));
        let (ip, opened) = std::iter::repeat_with(loopback_address).find_map(open).unwrap();
        let listener = TcpListener::bind((ip, 0)).unwrap();
        let url = format!("direct://{}/mock", listener.local_addr().unwrap());
        let mock = std::thread::spawn(move || Self::set_up(listener.accept().unwrap().0, opened));
        (Session::connect(&url, memory, &Options::new().shortcuts(false)).unwrap(), mock.join().unwrap())
    }

    fn set_up(mut channel: TcpStream, Opened { fabric, mut workers, .. }: Opened<Soft>) -> Self {
        let (mut worker, mut control, mut blob) = (workers.remove(0), Handle(0), None);
        loop {
            let mut length = [0; 4];
            channel.read_exact(&mut length).unwrap();
            let mut frame = vec![0; u32::from_be_bytes(length) as usize];
            channel.read_exact(&mut frame).unwrap();
            let (envelope, request) = direct::Request::decode(&frame);
            let reply = match request.unwrap() {
                direct::Request::Hello(hello) => Reply::Hello(HelloReply {
                    features: hello.features,
                    nsid: 1,
                    is_read_only: false,
                    transfer_max: 1 << 20,
                    inline_max: 0,
                    task_count_max: 256,
                    core_count_max: 1,
                    granted: None,
                }),
                direct::Request::Query => Reply::Query { size: MIB, block_size: BLOCK as u32 },
                direct::Request::Init(init) => {
                    blob = MemoryBlob::parse(&init.memory).ok();
                    Reply::Init
                }
                direct::Request::Connect(link) => {
                    let shape = QueuePairShape { worker: 0, send_depth: 4, receives: Receives::Own(1) };
                    let peer = handshake::read_any_blob(&link.blob).unwrap();
                    let own =
                        handshake::answer(&fabric, fabric.shared_domain(), shape, &peer, |_| true).unwrap();
                    let blob = handshake::blob_of(&own);
                    control = worker.attach(own, 0);
                    Reply::Connect(QueuePairEnd { blob, ..link })
                }
                _ => Reply::Start,
            };
            channel.write_all(&reply.encode(envelope)).unwrap();
            if reply == Reply::Start {
                let memory = Mapping::anonymous(BLOCK).unwrap();
                return Self { worker, control, blob: blob.unwrap(), memory, _channel: channel };
            }
        }
    }

    fn completion(&mut self, session: &mut Session) -> Kind {
        let mut completions = Vec::with_capacity(1);
        wait_for("a completion", || {
            session.poll(&mut Vec::new(), Duration::ZERO);
            self.worker.flush(Time::now());
            self.worker.poll(Time::now(), &mut completions);
            completions.pop().map(|completion| completion.kind)
        })
    }

    fn request(&mut self, session: &mut Session) -> Message {
        self.worker.post_receive(self.control, 0, Local { span: self.memory.span(), key: 0 }).unwrap();
        assert!(matches!(self.completion(session), Kind::Received { .. }));
        self.memory.span().read(0)
    }

    /// One block of the client's memory.
    fn read(&mut self, session: &mut Session, offset: usize, key: u32) -> Result<Vec<u8>, Kind> {
        let from = Remote { address: self.blob.address.get() + offset as u64, key };
        let operation = Operation::Read { into: Local { span: self.memory.span(), key: 0 }, from };
        self.worker.post(self.control, Work { id: 0, operation, signalled: true }).unwrap();
        match self.completion(session) {
            Kind::Done => Ok(self.memory.span().to_vec()),
            other => Err(other),
        }
    }
}

const REFUSED: Result<Vec<u8>, Kind> = Err(Kind::Failed(QueuePairError::RemoteAccess));

fn filled(memory: &Memory, seed: u64) -> Buffer {
    let mut buffer = memory.buffer(BLOCK).unwrap();
    buffer.copy_from_slice(&pattern(seed, BLOCK));
    buffer
}

#[test]
fn the_first_target_loses_its_key_when_a_second_comes() {
    let site = direct_site(&[SCRATCH]);
    let _appliance = serve(&site);
    for url in every_url(&site, "scratch") {
        let memory = Memory::new(BLOCK).unwrap();
        let (mut session, mut mock) = Mock::connect(&memory);
        let (key, _buffer) = (mock.blob.key.get(), filled(&memory, 1));
        assert!(mock.read(&mut session, 0, key) == Ok(pattern(1, BLOCK)));
        let _second = Session::connect(&url, &memory, &Options::new()).unwrap();
        assert!(mock.read(&mut session, 0, key) == REFUSED, "{url}");
    }
}

#[test]
fn a_second_target_reaches_only_the_buffers_of_its_requests() {
    let site = direct_site(&[SCRATCH]);
    let _appliance = serve(&site);
    for (url, uses_blob) in every_url(&site, "scratch").iter().zip([false, true, false]) {
        let memory = Memory::new(2 * BLOCK).unwrap();
        // What it leaves in the memory is still its own.
        Session::connect(url, &memory, &Options::new()).unwrap().close().unwrap();
        let ((mut session, mut mock), others) = (Mock::connect(&memory), filled(&memory, 1));
        session.submit(Request::write(0, filled(&memory, 2))).unwrap();
        let Message { buffer_offset, key, .. } = mock.request(&mut session);
        assert!(mock.read(&mut session, buffer_offset.get() as usize, key.get()) == Ok(pattern(2, BLOCK)));
        assert!(
            mock.read(&mut session, others.offset(), if uses_blob { mock.blob.key } else { key }.get())
                == REFUSED
        );
    }
}

#[test]
fn a_second_target_waits_while_a_request_needs_the_firsts_key() {
    let site = direct_site(&[SCRATCH]);
    let (_appliance, memory) = (serve(&site), Memory::new(BLOCK).unwrap());
    let (mut session, mut mock) = Mock::connect(&memory);
    session.submit(Request::write(0, filled(&memory, 1))).unwrap();
    session.poll(&mut Vec::new(), Duration::ZERO);
    let (url, impatient) = (direct_url(&site, "scratch"), Options::new().timeout(Duration::from_millis(500)));
    let refusal = Session::connect(&url, &memory, &impatient).unwrap_err();
    assert!(
        refusal.kind() == ErrorKind::TimedOut && refusal.to_string().contains("another target"),
        "{refusal}"
    );
    let key = mock.request(&mut session).key.get();
    assert!(mock.read(&mut session, 0, key) == Ok(pattern(1, BLOCK)));
    drop(session);
    Session::connect(&url, &memory, &Options::new()).unwrap();
}

#[test]
fn a_buffer_passes_from_one_target_to_another_that_came_under_load() {
    let sites = [(); 2].map(|()| direct_site(&[SCRATCH]));
    let _appliances = sites.each_ref().map(serve);
    let run = |session: &mut Session, requests: Vec<Request>| {
        requests.into_iter().for_each(|request| session.submit(request).unwrap());
        let mut completions = Vec::new();
        while session.in_flight() > 0 {
            session.poll(&mut completions, TIMEOUT);
        }
        completions.sort_by_key(|completion| completion.tag);
        Vec::from_iter(completions.into_iter().map(|each| each.result.map(|()| each.buffer).unwrap()))
    };
    let each = |make: fn(u64, Buffer) -> Request, buffers: Vec<Buffer>| {
        Vec::from_iter(
            (0..).zip(buffers).map(|(block, buffer)| make(block * BLOCK as u64, buffer).tag(block)),
        )
    };
    for (from, to) in every_url(&sites[0], "scratch").into_iter().zip(every_url(&sites[1], "scratch")) {
        let (memory, seed) = (Memory::new(32 * BLOCK).unwrap(), fastrand::u64(16..));
        let sixteen = |seed: u64| Vec::from_iter((0..16).map(|block| filled(&memory, seed - block)));
        let mut source = Session::connect(&from, &memory, &Options::new()).unwrap();
        let mut sink = std::thread::scope(|scope| {
            run(&mut source, each(Request::write, sixteen(seed)));
            let sink = scope.spawn(|| Session::connect(&to, &memory, &Options::new()).unwrap());
            while !sink.is_finished() {
                run(&mut source, each(Request::write, sixteen(seed)));
            }
            sink.join().unwrap()
        });
        run(&mut sink, each(Request::write, run(&mut source, each(Request::read, sixteen(16)))));
        let copied = run(&mut sink, each(Request::read, sixteen(16)));
        assert!((0..).zip(copied).all(|(block, buffer)| *buffer == pattern(seed - block, BLOCK)), "{to}");
    }
}
