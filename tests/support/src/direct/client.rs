//! A client written from `docs/reference/direct.md`. It shares the soft provider with the target, but none of its formats.

use std::io::{Read, Write};
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, TcpStream};

use rocewell_engine::{Mapping, Span, Time};
use rocewell_fabric::soft::{self, Soft};
use rocewell_fabric::*;

use super::DIRECT_PORT;
use crate::appliance::{Site, TIMEOUT, loopback_address};

pub const QUERY: u32 = 1;
pub const INIT: u32 = 3;
pub const CONNECT: u32 = 5;
pub const START: u32 = 7;
pub const STOP: u32 = 9;
pub const SHUTDOWN: u32 = 11;
pub const HELLO: u32 = 257;
pub const DATA: u32 = 0;
pub const CONTROL: u32 = 1;
pub const READ: u32 = 1;
pub const WRITE: u32 = 2;
pub const FLUSH: u32 = 3;
pub const MEMORY_BYTES: u64 = 4 << 20;
const DEPTH: u32 = 300;

/// A payload, or an error's code and text.
pub type Answer = Result<Vec<u8>, (u32, String)>;

pub fn words(words: &[u32]) -> Vec<u8> {
    words.iter().flat_map(|word| word.to_be_bytes()).collect()
}

pub fn counted(bytes: &[u8]) -> Vec<u8> {
    [&words(&[bytes.len() as u32]), bytes].concat()
}

pub fn word(bytes: &[u8], offset: usize) -> u32 {
    u32::from_be_bytes(bytes[offset..][..4].try_into().unwrap())
}

pub fn hello(features: u32, nsid: u32, export: &str, host: &str) -> Vec<u8> {
    [words(&[1, features, nsid]), counted(export.as_bytes()), counted(host.as_bytes())].concat()
}

pub fn memory_blob(address: u64, length: u64, key: u32) -> Vec<u8> {
    [&b"RWMR\x01\0\0\0"[..], &address.to_be_bytes(), &length.to_be_bytes(), &key.to_be_bytes()].concat()
}

pub fn init(tasks: u32, cores: u32, blob: &[u8]) -> Vec<u8> {
    [words(&[tasks, 4, cores]), counted(blob)].concat()
}

pub fn connection_blob(address: Ipv4Addr, number: u32, psn: u32) -> Vec<u8> {
    [&b"RWQP\x01\0\x10\x10"[..], &words(&[number, psn, 4096]), &address.to_ipv6_mapped().octets()].concat()
}

pub fn connect(context: u32, role: u32, blob: &[u8]) -> Vec<u8> {
    [words(&[context, role]), counted(blob)].concat()
}

/// Its correlation id is 7.
pub fn message(kind: u32, length: u32, buffer_offset: u64, storage_offset: u64) -> Vec<u8> {
    let offsets = [buffer_offset.to_be_bytes(), storage_offset.to_be_bytes()].concat();
    [&words(&[kind, 7])[..], b"userdata", &words(&[0, length]), &offsets, &[0; 24]].concat()
}

/// The TCP channel.
pub struct ControlChannel {
    pub stream: TcpStream,
    last_id: u32,
}

impl ControlChannel {
    pub fn open(site: &Site) -> Self {
        Self::to(site.address(DIRECT_PORT))
    }

    pub fn to(address: SocketAddr) -> Self {
        let stream = TcpStream::connect(address).unwrap();
        stream.set_nodelay(true).unwrap();
        stream.set_read_timeout(Some(TIMEOUT)).unwrap();
        Self { stream, last_id: 0 }
    }

    pub fn send(&mut self, kind: u32, payload: &[u8]) {
        self.last_id += 1;
        self.stream
            .write_all(&counted(&[&words(&[kind, self.last_id, !self.last_id]), payload].concat()))
            .unwrap();
    }

    /// A whole frame without its length, or `None` at the end of the stream.
    pub fn frame(&mut self) -> Option<Vec<u8>> {
        let mut length = [0; 4];
        if self.stream.read(&mut length[..1]).unwrap() == 0 {
            return None;
        }
        self.stream.read_exact(&mut length[1..]).unwrap();
        let mut frame = vec![0; word(&length, 0) as usize];
        self.stream.read_exact(&mut frame).unwrap();
        Some(frame)
    }

    #[track_caller]
    pub fn call(&mut self, kind: u32, payload: &[u8]) -> Answer {
        self.send(kind, payload);
        self.answer(kind)
    }

    #[track_caller]
    pub fn answer(&mut self, kind: u32) -> Answer {
        let frame = self.frame().expect("the target answers");
        assert_eq!([word(&frame, 4), word(&frame, 8)], [self.last_id, !self.last_id]);
        match word(&frame, 0) {
            0 => Err(error_in(&frame)),
            reply => {
                assert_eq!(reply, kind + 1);
                Ok(frame[12..].to_vec())
            }
        }
    }

    /// The request gets this code, with text that names the cause.
    #[track_caller]
    pub fn expect_refusal(&mut self, kind: u32, payload: &[u8], code: u32, cause: &str) {
        let (found, text) = self.call(kind, payload).unwrap_err();
        assert!(found == code && text.contains(cause), "{found}: {text}");
    }

    /// The target says this unasked, and closes.
    #[track_caller]
    pub fn expect_end(&mut self, code: u32, cause: &str) {
        let frame = self.frame().expect("the target says why");
        let (found, text) = error_in(&frame);
        assert!(frame[..12] == [0; 12] && found == code && text.contains(cause), "{found}: {text}");
        assert_eq!(self.frame(), None);
    }
}

fn error_in(frame: &[u8]) -> (u32, String) {
    assert_eq!(word(frame, 16) as usize, frame.len() - 20);
    (word(frame, 12), String::from_utf8(frame[20..].to_vec()).unwrap())
}

/// What came back for a request.
#[derive(Debug, PartialEq)]
pub enum Reply {
    Message(Vec<u8>),
    /// A read's data, with this immediate value.
    Merged(u32),
}

/// An RDMA device with some memory. It does nothing unless it is asked to.
pub struct Nic {
    ip: Ipv4Addr,
    fabric: Soft,
    worker: soft::Worker,
    /// Data and control queue pairs alternate. Their places are their tags.
    handles: Vec<Handle>,
    region: soft::Region,
    memory: Mapping,
    /// For what is sent and received.
    private: Mapping,
    sent: usize,
}

impl Default for Nic {
    fn default() -> Self {
        Self::new()
    }
}

impl Nic {
    pub fn new() -> Self {
        let open = |_| {
            let ip = loopback_address();
            Some((ip, Soft::open(&Options { queue_pairs_max: 16, ..Options::new(ip.into()) }).ok()?))
        };
        let (ip, Opened { fabric, mut workers, .. }) = (0..100).find_map(open).expect("a free address");
        let [memory, private] = [MEMORY_BYTES as usize; 2].map(|length| Mapping::anonymous(length).unwrap());
        let region = fabric.register(fabric.shared_domain(), memory.span(), Access::REMOTE).unwrap();
        Self { ip, fabric, worker: workers.remove(0), handles: Vec::new(), region, memory, private, sent: 0 }
    }

    pub fn memory(&self) -> Span {
        self.memory.span()
    }

    pub fn memory_blob(&self) -> Vec<u8> {
        memory_blob(self.memory().address(), MEMORY_BYTES, self.region.remote_key())
    }

    /// Queue pairs must be made in order.
    pub fn connect(&mut self, channel: &mut ControlChannel, context: u32, role: u32) {
        let shape = QueuePairShape { worker: 0, send_depth: DEPTH, receives: Receives::Own(DEPTH * role) };
        let mut queue_pair = self.fabric.create_queue_pair(self.fabric.shared_domain(), shape).unwrap();
        let own = queue_pair.endpoint();
        let blob = connection_blob(self.ip, own.queue_pair_number, own.first_psn);
        let answer = channel.call(CONNECT, &connect(context, role, &blob)).unwrap();
        assert_eq!(answer[..17], [&words(&[context, role, 36])[..], b"RWQP\x01"].concat());
        let blob = &answer[12..];
        let peer = Endpoint {
            address: Ipv6Addr::from(<[u8; 16]>::try_from(&blob[20..]).unwrap()).to_canonical(),
            queue_pair_number: word(blob, 8),
            first_psn: word(blob, 12),
            mtu: word(blob, 16),
            reads: ReadDepths { initiator: blob[6], responder: blob[7] },
            is_soft: false,
            udp_port: 4791,
        };
        queue_pair.connect(&peer).unwrap();
        let tag = self.handles.len() as u32;
        self.handles.push(self.worker.attach(queue_pair, tag));
        (0..DEPTH * role).for_each(|id| self.post_receive(tag, id));
    }

    fn receive_buffer(&self, tag: u32, id: u32) -> Span {
        self.private.span().slice((tag * DEPTH + id) as usize * 64, 64)
    }

    fn post_receive(&mut self, tag: u32, id: u32) {
        let buffer = Local { span: self.receive_buffer(tag, id), key: 0 };
        self.worker.post_receive(self.handles[tag as usize], id, buffer).unwrap();
    }

    /// All of a session's set-up after its hello, but for the start.
    pub fn prepare(&mut self, channel: &mut ControlChannel, tasks: u32, cores: u32) {
        channel.call(INIT, &init(tasks, cores, &self.memory_blob())).unwrap();
        for context in 0..cores {
            [DATA, CONTROL].into_iter().for_each(|role| self.connect(channel, context, role));
        }
    }

    /// A started session with one core.
    pub fn session(&mut self, site: &Site, export: &str, features: u32, tasks: u32) -> ControlChannel {
        let mut channel = ControlChannel::open(site);
        channel.call(HELLO, &hello(features, 0, export, "")).unwrap();
        self.prepare(&mut channel, tasks, 1);
        channel.call(START, &[]).unwrap();
        channel
    }

    /// Sends it, but answers nothing that comes of it.
    pub fn send(&mut self, context: u32, bytes: &[u8]) {
        self.send_with(context, bytes, Extra::None);
    }

    pub fn send_with(&mut self, context: u32, bytes: &[u8], extra: Extra) {
        self.sent += 1;
        let span = self.private.span().slice((1 << 20) + self.sent % DEPTH as usize * 8192, bytes.len());
        span.write(0, bytes);
        let operation = Operation::Send { payload: Payload::Registered(Local { span, key: 0 }), extra };
        self.worker
            .post(self.handles[2 * context as usize + 1], Work { id: 0, operation, signalled: true })
            .unwrap();
        self.worker.flush(Time::now());
    }

    /// Acknowledges all that has come before it returns.
    pub fn reply(&mut self) -> Reply {
        let (deadline, mut completions) = (Time::now() + TIMEOUT, Vec::with_capacity(1));
        loop {
            let now = Time::now();
            assert!(now < deadline, "the target is silent");
            let handled = self.worker.poll(now, &mut completions);
            self.worker.arm(now);
            let Some(Completion { tag, id, kind }) = completions.pop() else {
                if handled == 0 {
                    std::thread::sleep(std::time::Duration::from_micros(50));
                }
                continue;
            };
            let reply = match kind {
                Kind::Done => continue,
                Kind::Received { length, .. } => {
                    Reply::Message(self.receive_buffer(tag, id).first(length as usize).to_vec())
                }
                Kind::Written { immediate, .. } => Reply::Merged(immediate),
                _ => panic!("{kind:?}"),
            };
            self.post_receive(tag, id);
            return reply;
        }
    }

    /// The code and the cause in the reply, which must otherwise repeat the request.
    #[track_caller]
    pub fn request(&mut self, context: u32, request: &[u8]) -> (u32, u32) {
        self.send(context, request);
        let Reply::Message(reply) = self.reply() else { panic!("the reply is not a message") };
        let (code, cause) = (word(&reply, 16), word(&reply, 40));
        let expected = [
            &[0; 4],
            &request[4..16],
            &words(&[code])[..],
            &request[20..40],
            &words(&[cause]),
            &request[44..64],
        ];
        assert_eq!(reply, expected.concat());
        (code, cause)
    }

    /// Shows that a core moves data both ways.
    #[track_caller]
    pub fn prove_alive(&mut self, context: u32) {
        let mut data = vec![0; 8192];
        fastrand::fill(&mut data);
        self.memory().write(64, &data[..]);
        assert_eq!(self.request(context, &message(WRITE, 8192, 64, 8192)), (0, 0));
        assert_eq!(self.request(context, &message(READ, 8192, 20_001, 8192)), (0, 0));
        assert!(self.memory().slice(20_001, 8192).to_vec() == data);
    }

    /// Destroys the queue pairs.
    pub fn reset(&mut self) {
        for handle in self.handles.drain(..) {
            self.worker.close(handle, Time::now());
            while self.worker.poll(Time::now(), &mut Vec::with_capacity(64)) > 0 {}
            self.worker.detach(handle);
        }
    }
}
