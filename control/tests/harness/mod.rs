//! Runs control on a thread, with the test in the parts of the supervisor and the dataplane.

use std::fs;
use std::io::{self, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpStream};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::thread::JoinHandle;
use std::time::Duration;

use rocewell_boundary::{
    Channel, Command, Desired, Event, Reply, Request, Settings, ToChild, ToSupervisor, View, VolumeState,
    VolumeView,
};
use rocewell_config::{Config, Source};
use rocewell_control::ControlError;
use rocewell_engine::StatsRegion;
use serde_json::Value;
use tempfile::TempDir;

pub const TIMEOUT: Duration = Duration::from_secs(60);

/// What lasts from one run of control to the next.
pub struct Site {
    pub directory: TempDir,
    pub ip: Ipv4Addr,
}

impl Default for Site {
    fn default() -> Self {
        let ip = Ipv4Addr::new(127, fastrand::u8(1..255), fastrand::u8(..), fastrand::u8(1..255));
        Self { directory: tempfile::tempdir().unwrap(), ip }
    }
}

impl Site {
    pub fn config(&self, text: &str) -> Config {
        let text = format!("state_dir = '.'\n{}", text.replace("{ip}", &self.ip.to_string()));
        Source::new(self.directory.path().join("config"), &text).parse().unwrap()
    }

    /// Control on cores 2, 3 and 4, and the first thing that it desires.
    pub fn start(&self, text: &str) -> (Control, Desired) {
        // Whatever the config says, the socket is on loopback.
        let admin = std::net::TcpListener::from(rocewell_control::bind_admin((self.ip, 0).into()).unwrap());
        let address = admin.local_addr().unwrap();
        let (ours, theirs) = UnixStream::pair().unwrap();
        let mut supervisor = Channel::new(ours);
        for (name, kept) in rocewell_control::inheritance(&self.config(text), admin.into()).unwrap() {
            supervisor.send(&ToChild::Kept { name }, vec![kept]).unwrap();
        }
        let settings = Settings {
            cores: vec![2, 3, 4],
            hugepages: Default::default(),
            idle: Default::default(),
            state_dir: Default::default(),
        };
        supervisor.send(&ToChild::Start(settings), vec![]).unwrap();
        let thread =
            Some(std::thread::spawn(|| rocewell_control::run(theirs, |_, _, _| Err("no HTTPS here".into()))));
        let stats_region = StatsRegion::new().unwrap();
        let dataplane = link(&mut supervisor, &stats_region);
        let mut control = Control {
            supervisor,
            dataplane,
            desired: Desired::default(),
            stats_region,
            address,
            token: String::new(),
            thread,
        };
        let desired = control.desired();
        control.token = fs::read_to_string(self.directory.path().join(rocewell_control::TOKEN_FILE)).unwrap();
        (control, desired)
    }
}

fn link(
    supervisor: &mut Channel<ToChild, ToSupervisor>,
    stats_region: &StatsRegion,
) -> Channel<Event, Command> {
    let (ours, theirs) = UnixStream::pair().unwrap();
    supervisor.send(&ToChild::Link, vec![theirs.into()]).unwrap();
    let mut dataplane = Channel::new(ours);
    dataplane
        .send(
            &Event::Hello { pid: fastrand::u32(..) },
            vec![stats_region.descriptor().try_clone_to_owned().unwrap()],
        )
        .unwrap();
    dataplane
}

pub struct Control {
    pub supervisor: Channel<ToChild, ToSupervisor>,
    dataplane: Channel<Event, Command>,
    desired: Desired,
    pub stats_region: StatsRegion,
    pub address: SocketAddr,
    pub token: String,
    thread: Option<JoinHandle<Result<(), ControlError>>>,
}

impl Control {
    /// As after a restart of the dataplane.
    pub fn relink(&mut self) -> Desired {
        (self.dataplane, self.desired) = (link(&mut self.supervisor, &self.stats_region), Desired::default());
        self.desired()
    }

    pub fn send_event(&mut self, event: Event) {
        self.dataplane.send(&event, vec![]).unwrap();
    }

    pub fn command(&mut self) -> (Command, Vec<OwnedFd>) {
        self.dataplane.receive_within(TIMEOUT).unwrap()
    }

    pub fn desired(&mut self) -> Desired {
        match self.command().0 {
            Command::Apply(desired) => self.desired = desired,
            Command::Amend(amendment) => self.desired.amend(amendment),
            other => panic!("expected Apply or Amend, not {other:?}"),
        }
        self.desired.clone()
    }

    /// Reports volumes as open, each with its fingerprint.
    pub fn open(&mut self, volumes: &[(&str, &str)]) {
        let view = |&(name, fingerprint): &(&str, &str)| VolumeView {
            ownership: None,
            diagnoses: Vec::new(),
            deleted_file: None,
            name: name.into(),
            state: VolumeState::Open {
                fingerprint: fingerprint.into(),
                size: 4096,
                block_size: 4096,
                serving: false,
                origin: Default::default(),
            },
        };
        self.send_event(Event::View(View { volumes: volumes.iter().map(view).collect(), ..View::default() }));
    }

    pub fn request(&self, request: &str, token: &str) -> (u16, Value) {
        answer_to(self.send(request, token))
    }

    /// Accepts a file volume that is offline, and stays as it was when it is opened again.
    pub fn accept(&mut self, name: &str) -> u16 {
        let stream = self.send(&format!("POST /api/v1/volumes/{name}/accept"), &self.token);
        let (Command::Request { id, request: Request::Reopen { .. } }, _) = self.command() else {
            panic!("expected Reopen")
        };
        self.send_event(Event::Reply { id, result: Ok(Reply::Done) });
        answer_to(stream).0
    }

    fn send(&self, request: &str, token: &str) -> TcpStream {
        let mut stream = TcpStream::connect(self.address).unwrap();
        write!(stream, "{request} HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {token}\r\n\r\n")
            .unwrap();
        stream
    }

    #[track_caller]
    pub fn get_when(&self, route: &str, holds: impl Fn(&Value) -> bool) -> Value {
        let start = std::time::Instant::now();
        loop {
            let (_, answer) = self.request(&format!("GET /api/v1/{route}"), &self.token);
            if holds(&answer) {
                return answer;
            }
            assert!(start.elapsed() < TIMEOUT, "{answer}");
            std::thread::sleep(Duration::from_millis(2));
        }
    }
}

fn answer_to(stream: TcpStream) -> (u16, Value) {
    let response = io::read_to_string(stream).unwrap();
    let (head, body) = response.split_once("\r\n\r\n").unwrap();
    (head.split(' ').nth(1).unwrap().parse().unwrap(), serde_json::from_str(body).unwrap_or(Value::Null))
}

impl Drop for Control {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            self.supervisor.send(&ToChild::Stop, vec![]).unwrap();
            self.thread.take().unwrap().join().unwrap().unwrap();
        }
    }
}
