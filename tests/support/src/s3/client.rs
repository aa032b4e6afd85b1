//! A client of both protocols, written from `docs/reference/s3-rdma.md`. It shares the provider and the signing with the
//! appliance, but none of the tokens.

use std::collections::HashMap;
use std::io::Read;
use std::net::{IpAddr, Ipv6Addr, SocketAddr, TcpStream};
use std::time::{Duration, SystemTime};

use hex_simd::AsciiCase;
use rocewell_engine::{Mapping, Span, Time};
use rocewell_fabric::*;
use rocewell_wire::sigv4;

pub const SECRET: &str = "a-secret-for-tests";
pub const COOKIE: u32 = 0x1a2b_3c4d;
const TIMEOUT: Duration = Duration::from_secs(240);

/// A name that begins with `-` is short for one that begins with `x-amz-rdma-`.
#[derive(Clone, Debug, Default)]
pub struct Headers(Vec<(String, String)>);

fn whole(name: &str) -> String {
    if name.starts_with('-') { format!("x-amz-rdma{name}") } else { name.to_owned() }
}

impl Headers {
    pub fn with(self, name: &str, value: impl ToString) -> Self {
        let mut rest = self.without(name);
        rest.0.push((whole(name), value.to_string()));
        rest
    }

    pub fn without(mut self, name: &str) -> Self {
        self.0.retain(|(each, _)| *each != whole(name));
        self
    }
}

#[derive(Debug)]
pub struct Response {
    pub status: u16,
    headers: HashMap<String, String>,
    pub body: Vec<u8>,
}

impl Response {
    /// Takes no more than the head.
    #[track_caller]
    pub fn read_head(stream: &mut impl Read) -> Self {
        let (mut head, mut byte) = (String::new(), [0]);
        while !head.ends_with("\r\n\r\n") {
            stream.read_exact(&mut byte).unwrap();
            head.push(byte[0].into());
        }
        let headers = head.lines().filter_map(|line| line.split_once(": "));
        let headers = headers.map(|(name, value)| (name.to_ascii_lowercase(), value.to_owned())).collect();
        Self { status: head[9..12].parse().unwrap(), headers, body: Vec::new() }
    }

    #[track_caller]
    pub fn read(stream: &mut impl Read) -> Self {
        let mut response = Self::read_head(stream);
        response.body = vec![0; response.header("content-length").parse().unwrap_or(0)];
        stream.read_exact(&mut response.body).unwrap();
        response
    }

    pub fn header(&self, name: &str) -> &str {
        self.headers.get(&whole(name)).map_or("", String::as_str)
    }

    pub fn hex(&self, name: &str) -> u64 {
        u64::from_str_radix(self.header(name), 16).unwrap()
    }

    pub fn text(&self) -> &str {
        str::from_utf8(&self.body).unwrap()
    }

    #[track_caller]
    pub fn expect(self, status: u16, cause: &str) -> Self {
        let said = String::from_utf8_lossy(&self.body[..self.body.len().min(1000)]);
        assert!(self.status == status && said.contains(cause), "{}: {said}", self.status);
        self
    }

    #[track_caller]
    pub fn ok(self) -> Self {
        self.expect(200, "")
    }
}

#[derive(Clone)]
pub struct Api {
    pub address: SocketAddr,
    pub key: &'static str,
    pub secret: &'static str,
    /// With `hipobj`, the payload's hash is left out too.
    pub service: &'static str,
    pub time: SystemTime,
    pub timeout: Duration,
    pub unsigned: Headers,
}

impl Api {
    pub fn new(address: SocketAddr, key: &'static str) -> Self {
        Self {
            address,
            key,
            secret: SECRET,
            service: "s3",
            time: SystemTime::now(),
            timeout: TIMEOUT,
            unsigned: Headers::default(),
        }
    }

    /// All headers of a request. The host and the payload's hash may be given.
    fn sign(&self, request: &str, headers: &Headers) -> Vec<(String, String)> {
        let (method, target) = request.split_once(' ').unwrap();
        let time = sigv4::format_time(self.time);
        let given =
            |name: &str| headers.0.iter().find(|(each, _)| each == name).map(|(_, value)| value.as_str());
        let host = given("host").map_or(self.address.ip().to_string(), str::to_owned);
        let mut payload_hash = sigv4::EMPTY_PAYLOAD;
        let mut headers = headers.clone().with("host", host).with("x-amz-date", &time);
        if self.service == "s3" {
            let streaming = given("x-amz-content-sha256").filter(|hash| hash.starts_with("STREAMING"));
            payload_hash = streaming.unwrap_or(sigv4::UNSIGNED_PAYLOAD);
            headers = headers.with("x-amz-content-sha256", payload_hash);
        }
        headers.0.sort();
        let signed = Vec::from_iter(headers.0.iter().map(|(name, value)| (name.as_str(), value.as_str())));
        let (path, query) = target.split_once('?').unwrap_or((target, ""));
        let (region, service) = ("us-east-1", self.service);
        let signature = sigv4::Request {
            method,
            path,
            query,
            headers: &signed,
            payload_hash,
            time: &time,
            region,
            service,
        };
        let authorization = signature.authorization(self.key, self.secret);
        let authorization = (!self.key.is_empty()).then(|| ("authorization".to_owned(), authorization));
        authorization.into_iter().chain(headers.0).chain(self.unsigned.0.clone()).collect()
    }

    /// The head of a request, for a connection of the test's own. [`Response::read`] takes the answer.
    pub fn head(&self, request: &str, headers: &Headers) -> Vec<u8> {
        let lines =
            self.sign(request, headers).into_iter().map(|(name, value)| format!("{name}: {value}\r\n"));
        format!("{request} HTTP/1.1\r\n{}\r\n", String::from_iter(lines)).into()
    }

    pub fn dial(&self) -> TcpStream {
        let stream = TcpStream::connect(self.address).unwrap();
        stream.set_read_timeout(Some(self.timeout)).unwrap();
        stream
    }

    /// `request` is such as "GET /models/key?a=b&c=d", with its parameters in order. `None` if nothing answers.
    pub fn attempt(&self, request: &str, headers: &Headers, body: &[u8]) -> Option<Response> {
        let ((method, target), headers) = (request.split_once(' ').unwrap(), self.sign(request, headers));
        let request =
            ureq::http::Request::builder().method(method).uri(format!("http://{}{target}", self.address));
        let request = headers.iter().fold(request, |request, (name, value)| request.header(name, value));
        let settings = ureq::Agent::config_builder()
            .proxy(None)
            .http_status_as_error(false)
            .timeout_global(Some(self.timeout));
        let agent = settings.build().new_agent();
        let sends = ["PUT", "POST"].contains(&method);
        let response =
            if sends { agent.run(request.body(body).unwrap()) } else { agent.run(request.body(()).unwrap()) };
        let (head, mut body) = response.ok()?.into_parts();
        let headers =
            head.headers.iter().map(|(name, value)| (name.to_string(), value.to_str().unwrap().to_owned()));
        let body = body.with_config().limit(u64::MAX).read_to_vec().ok()?;
        Some(Response { status: head.status.as_u16(), headers: headers.collect(), body })
    }

    pub fn call(&self, request: &str, headers: &Headers) -> Response {
        self.attempt(request, headers, &[]).expect("the appliance answers")
    }

    #[track_caller]
    pub fn put(&self, key: &str, body: &[u8]) -> Response {
        self.attempt(&format!("PUT /models/{key}"), &Headers::default(), body).unwrap().ok()
    }

    #[track_caller]
    pub fn get(&self, key: &str) -> Vec<u8> {
        self.call(&format!("GET /models/{key}"), &Headers::default()).ok().body
    }

    /// `step` is "prepare", "ready" or "cancel".
    pub fn hipobj(&self, step: &str, headers: &Headers) -> Response {
        self.call(&format!("POST /.hipobj-rc/{step}"), headers)
    }
}

pub fn random(bytes: usize) -> Vec<u8> {
    let mut data = vec![0; bytes];
    fastrand::fill(&mut data);
    data
}

pub fn rc_token(address: IpAddr, number: u32) -> String {
    let IpAddr::V4(address) = address else { panic!("the tests use IPv4") };
    let bytes =
        [&[1][..], &number.to_le_bytes(), &address.to_ipv6_mapped().octets(), &[0; 20], &[1, 0, 0]].concat();
    hex_simd::encode_to_string(bytes, AsciiCase::Upper)
}

/// An RDMA device with some memory. It does nothing unless it is asked to.
pub struct Peer<F: Fabric> {
    pub ip: IpAddr,
    fabric: F,
    worker: F::Worker,
    region: F::Region,
    memory: Mapping,
    pub seen: Vec<Kind>,
    pub mtu: Option<u32>,
    /// Whether its token leaves out the queue pair, so that the appliance connects only at READY.
    pub withholds_number: bool,
}

/// A connected queue pair, and the answer that told of the appliance's.
pub struct Connection {
    handle: Handle,
    pub number: u32,
    pub answer: Response,
}

impl Connection {
    pub fn session(&self) -> Headers {
        Headers::default().with("-protocol", "hipobj-rc-v2").with("-session", self.answer.header("-session"))
    }

    pub fn put_buffer(&self) -> Remote {
        Remote { address: self.answer.hex("-mr-addr"), key: self.answer.hex("-mr-rkey") as u32 }
    }
}

/// All of a PREPARE but the queue pair.
pub fn plan(op: &str, target: &str, size: usize) -> Headers {
    let headers =
        Headers::default().with("-protocol", "hipobj-rc-v2").with("-cookie", format!("{COOKIE:08x}"));
    headers
        .with("-op", op)
        .with("-target", format!("/models/{target}"))
        .with("-size", size)
        .with("-psn", "000001")
}

impl<F: Fabric> Peer<F> {
    pub fn at(ip: IpAddr, bytes: usize) -> Result<Self, FabricError> {
        let Opened { fabric, mut workers, .. } =
            F::open(&Options { queue_pairs_max: 64, ..Options::new(ip) })?;
        let memory = Mapping::anonymous(bytes + 1).unwrap();
        let region = fabric.register(fabric.shared_domain(), memory.span(), Access::REMOTE)?;
        Ok(Self {
            ip,
            fabric,
            worker: workers.remove(0),
            region,
            memory,
            seen: Vec::new(),
            mtu: None,
            withholds_number: false,
        })
    }

    pub fn memory(&self, bytes: usize) -> Span {
        self.memory.span().first(bytes)
    }

    fn connection(&mut self, api: &Api, request: &str, headers: Headers) -> Connection {
        let shape = QueuePairShape { worker: 0, send_depth: 4, receives: Receives::Own(1) };
        let mut queue_pair = self.fabric.create_queue_pair(self.fabric.shared_domain(), shape).unwrap();
        let own = queue_pair.endpoint();
        let headers = headers
            .with("-token", rc_token(self.ip, if self.withholds_number { 0 } else { own.queue_pair_number }))
            .with("-psn", format!("{:06x}", own.first_psn));
        let answer = api.call(request, &headers).ok();
        let theirs = hex_simd::decode_to_vec(answer.header("-reply").strip_prefix("200:").unwrap()).unwrap();
        let queue_pair_number = u32::from_le_bytes(theirs[1..5].try_into().unwrap());
        assert_eq!((theirs.len(), theirs[0], u64::from(queue_pair_number)), (44, 1, answer.hex("-qpn")));
        assert_eq!((answer.header("-session").len(), answer.header("-psn").len()), (32, 6));
        let address = Ipv6Addr::from(<[u8; 16]>::try_from(&theirs[5..21]).unwrap()).to_canonical();
        let (first_psn, reads) = (answer.hex("-psn") as u32, ReadDepths { initiator: 1, responder: 1 });
        queue_pair
            .connect(&Endpoint {
                address,
                queue_pair_number,
                first_psn,
                mtu: self.mtu.unwrap_or(own.mtu),
                reads,
                is_soft: false,
                udp_port: 4791,
            })
            .unwrap();
        let handle = self.worker.attach(queue_pair, 0);
        self.worker
            .post_receive(handle, 0, Local { span: self.memory(1), key: self.region.local_key() })
            .unwrap();
        Connection { handle, number: own.queue_pair_number, answer }
    }

    pub fn prepare(&mut self, api: &Api, plan: Headers) -> Connection {
        self.connection(api, "POST /.hipobj-rc/prepare", plan)
    }

    pub fn connect(&mut self, api: &Api) -> Connection {
        self.connection(api, "POST /.s3rdma-rc/connect", Headers::default())
    }

    pub fn ready(&self, connection: &Connection) -> Headers {
        let headers = connection
            .session()
            .with("-cookie", format!("{COOKIE:08X}"))
            .with("-qpn", format!("{:016x}", connection.number));
        let headers = headers.with("-mr-addr", format!("{:x}", self.memory(1).address()));
        headers.with("-mr-rkey", format!("{:016x}", self.region.remote_key()))
    }

    /// The header that lends the first `bytes` of the memory to a request on a channel.
    pub fn lend(&self, connection: &Connection, bytes: usize) -> Headers {
        let (name, address, key) =
            (connection.answer.header("-session"), self.memory(1).address(), self.region.remote_key());
        Headers::default().with("-token", format!("rc:{name}:{address:016x}:{bytes:08x}:{key:08x}"))
    }

    pub fn post(
        &mut self,
        connection: &Connection,
        bytes: usize,
        make: impl FnOnce(Local) -> Operation<'static>,
    ) {
        let operation = make(Local { span: self.memory(bytes), key: self.region.local_key() });
        self.worker.post(connection.handle, Work { id: 0, operation, signalled: true }).unwrap();
    }

    pub fn write(&mut self, connection: &Connection, bytes: usize, to: Remote, immediate: u32) {
        self.post(connection, bytes, |local| Operation::Write {
            payload: Payload::Registered(local),
            to,
            immediate: Some(immediate),
        });
    }

    pub fn poll_until(&mut self, mut is_done: impl FnMut(&[Kind]) -> bool) {
        let (deadline, mut completions) = (Time::now() + TIMEOUT, Vec::with_capacity(16));
        while !is_done(&self.seen) {
            let now = Time::now();
            assert!(now < deadline, "gave up waiting, after {:?}", self.seen);
            self.worker.flush(now);
            if self.worker.poll(now, &mut completions) == 0 {
                self.worker.arm(now);
                std::thread::sleep(Duration::from_micros(50));
            }
            self.seen.extend(completions.drain(..).map(|completion| completion.kind));
        }
    }

    /// Answers the wire for as long as a request takes. `then` runs once that is on its way.
    pub fn during<T: Send>(&mut self, request: impl FnOnce() -> T + Send, then: impl FnOnce(&mut Self)) -> T {
        self.seen.clear();
        std::thread::scope(|scope| {
            let request = scope.spawn(request);
            then(self);
            self.poll_until(|_| request.is_finished());
            request.join().unwrap()
        })
    }

    pub fn request(&mut self, api: &Api, request: &str, lent: &Headers) -> Response {
        self.during(|| api.call(request, lent), |_| {})
    }

    /// READY, and then a WRITE, after the pause that hipObject makes.
    pub fn write_and_complete(
        &mut self,
        api: &Api,
        connection: &Connection,
        bytes: usize,
        to: Remote,
        immediate: u32,
    ) -> Response {
        let ready = self.ready(connection);
        self.during(
            || api.hipobj("ready", &ready),
            |peer| {
                std::thread::sleep(Duration::from_millis(100));
                peer.write(connection, bytes, to, immediate);
            },
        )
    }

    pub fn put_by_session(&mut self, api: &Api, target: &str, data: &[u8]) -> Response {
        self.memory(data.len()).write(0, data);
        let connection = self.prepare(api, plan("PUT", target, data.len()));
        let answer =
            self.write_and_complete(api, &connection, data.len(), connection.put_buffer(), COOKIE).ok();
        assert_eq!(
            (answer.hex("-cookie"), answer.header("-bytes-transferred")),
            (COOKIE.into(), &*data.len().to_string())
        );
        answer
    }

    pub fn get_by_session(
        &mut self,
        api: &Api,
        target: &str,
        offset: usize,
        bytes: usize,
    ) -> (Vec<u8>, Response) {
        self.corrupt(bytes);
        let connection = self.prepare(api, plan("GET", target, bytes).with("-offset", offset));
        let ready = self.ready(&connection);
        let answer = self.during(|| api.hipobj("ready", &ready), |_| {}).ok();
        self.poll_until(|seen| {
            seen.iter().any(|kind| matches!(kind, Kind::Written { immediate: COOKIE, .. }))
        });
        assert_eq!(answer.header("-bytes-transferred"), bytes.to_string());
        (self.memory(bytes).to_vec(), answer)
    }

    /// So that bytes which never arrive show.
    pub fn corrupt(&mut self, bytes: usize) {
        self.memory(bytes).write(0, &vec![0xa5u8; bytes][..]);
    }
}
