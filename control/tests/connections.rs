//! Admission, placement, and what the API shows.

pub mod harness;

use std::io::Write;
use std::net::{SocketAddr, TcpListener, TcpStream};

use harness::{Control, Site, TIMEOUT};
use rocewell_boundary::{
    CONNECTIONS_MAX, Command, ConnectionCounter, ConnectionId, ConnectionView, Event, ToSupervisor, View,
};
use rocewell_engine::io_stats::{IoCounts, IoKind, Latency};
use rocewell_engine::{Scope, counter_set};
use serde_json::json;

const RDMA: &str = "[[listener]]\nname = 'rdma'\nprotocol = 'nvme-rdma'\naddress = '{ip}'\n";
const TCP: &str = "[[listener]]\nname = 'tcp'\nprotocol = 'nvme-tcp'\naddress = '{ip}'\ndscp = 26\n";

fn peer() -> SocketAddr {
    "192.0.2.9:1".parse().unwrap()
}

fn ask(control: &mut Control, id: usize, queue: u16) -> Option<usize> {
    let id = ConnectionId(id as u64);
    control.send_event(Event::ConnectRequest {
        connection: id,
        listener: "rdma".into(),
        peer: peer(),
        queue,
    });
    match control.command().0 {
        Command::Admit { connection, core } if connection == id => Some(core),
        Command::Reject { connection } if connection == id => None,
        other => panic!("{other:?}"),
    }
}

fn view(id: u64, core: usize, queue: Option<u16>) -> ConnectionView {
    let new = ConnectionView::new(rocewell_boundary::Protocol::NvmeTcp, "tcp".into(), peer());
    ConnectionView { id: ConnectionId(id), core, queue, host: Some("nqn.host".into()), ..new }
}

#[test]
fn io_queues_are_spread_over_the_listeners_cores_and_admin_queues_do_not_count() {
    let site = Site::default();
    let (mut control, _) = site.start(&format!("[dataplane]\ncores = '2-4'\n{RDMA}cores = [3, 4]"));
    let cores: Vec<_> =
        [0, 1, 0, 1, 2, 2].into_iter().zip(0..).map(|(queue, id)| ask(&mut control, id, queue)).collect();
    assert_eq!(cores, [3, 3, 4, 4, 3, 4].map(Some));
    control
        .send_event(Event::Closed { connection: ConnectionId(5), reason: Some("keep-alive expired".into()) });
    assert_eq!(ask(&mut control, 6, 1), Some(4));
    let status = control.get_when("status", |status| status["connections"] == 6);
    assert_eq!(status["recent_disconnects"][0]["reason"], "keep-alive expired");
}

#[test]
fn a_connection_over_the_limit_is_refused_until_another_leaves() {
    let site = Site::default();
    let (mut control, _) = site.start(RDMA);
    assert!((0..CONNECTIONS_MAX).all(|id| ask(&mut control, id, 1).is_some()));
    assert_eq!(ask(&mut control, 5000, 1), None);
    control
        .get_when("status", |status| status["recent_disconnects"][0]["reason"].to_string().contains("4096"));
    control.send_event(Event::Closed { connection: ConnectionId(0), reason: None });
    assert_eq!(ask(&mut control, 5001, 1), Some(2));
    control.relink();
    let status = control
        .get_when("status", |status| status["recent_disconnects"][0]["reason"] == "the dataplane restarted");
    assert_eq!(status["connections"], 0);
    assert_eq!(status["recent_disconnects"].as_array().unwrap().len(), 64 + 1, "and the refusal");
}

#[test]
fn sockets_are_passed_on_and_count_until_they_prove_to_be_admin_queues() {
    let site = Site::default();
    let (mut control, _) = site.start(TCP);
    control.send_event(Event::View(View::default()));
    control.send_event(Event::Connection(view(100, 2, Some(1))));
    control.get_when("status", |status| status["healthy"] == true && status["connections"] == 1);
    let connect = |control: &mut Control| {
        TcpStream::connect((site.ip, 4420)).unwrap().write_all(b"hello").unwrap();
        let (Command::Adopt { core, .. }, mut sockets) = control.command() else { panic!("not Adopt") };
        let socket = TcpStream::from(sockets.pop().unwrap());
        assert_eq!(rustix::net::sockopt::ip_tos(&socket).unwrap() >> 2, 26);
        socket.set_nonblocking(false).unwrap();
        assert_eq!(std::io::read_to_string(socket).unwrap(), "hello");
        core
    };
    assert_eq!([(); 3].map(|()| connect(&mut control)), [3, 4, 2]);
    control.send_event(Event::Adopted(Some(view(1, 3, None))));
    control.send_event(Event::Adopted(Some(view(2, 4, None))));
    control.send_event(Event::Adopted(None));
    control.send_event(Event::Connection(view(2, 4, Some(0))));
    let cores = json!([{"cpu": 2, "io_queues": 1}, {"cpu": 3, "io_queues": 1}, {"cpu": 4, "io_queues": 0}]);
    control.get_when("status", |status| status["cores"] == cores && status["connections"] == 3);
    assert_eq!(connect(&mut control), 4);
}

#[test]
fn a_listener_is_pending_until_it_can_bind() {
    let site = Site::default();
    let squatter = TcpListener::bind((site.ip, 4420)).unwrap();
    let (mut control, _) = site.start(TCP);
    control.send_event(Event::View(View::default()));
    while !matches!(control.supervisor.receive_within(TIMEOUT).unwrap().0, ToSupervisor::Ready) {}
    let status = control.get_when("status", |status| status["listeners"][0]["state"] == "pending");
    assert!(status["listeners"][0]["reason"].to_string().contains("in use"));
    assert_eq!(
        control.request("GET /healthz", ""),
        (503, json!({"code": "unavailable", "error": "no listener is listening"}))
    );
    drop(squatter);
    control.get_when("status", |status| status["listeners"][0]["state"] == "listening");
    assert_eq!(control.request("GET /healthz", "").0, 200);
}

#[test]
fn stats_add_up_the_groups_of_a_scope() {
    counter_set! { enum Work { Reads = "reads" } }
    let site = Site::default();
    let (mut control, _) = site.start("");
    let scopes = [
        Scope::Volume("a".into()),
        Scope::Volume("a".into()),
        Scope::Core(2),
        Scope::Transport("tcp".into()),
    ];
    let counters = scopes.map(|scope| control.stats_region.counters::<Work>(scope));
    for (group, amount) in counters.iter().zip(1..) {
        group.add(Work::Reads, amount);
        group.io_stats().record(
            IoKind::Write,
            IoCounts { operations: 3, errors: 1, bytes: 512 },
            Latency::new(1500),
        );
    }
    control.send_event(Event::View(View { counters: control.stats_region.groups(), ..View::default() }));
    let stats = control.get_when("stats", |stats| stats["cores"] != json!({}));
    let totals = [&stats["cores"]["2"], &stats["volumes"]["a"], &stats["transports"]["tcp"]];
    assert_eq!(totals.map(|totals| &totals["reads"]), [3, 3, 4]);
    let write = json!({"operations": 6, "bytes": 1024, "errors": 2, "latency_nanoseconds": 9000, "latency_buckets": [0, 6]});
    assert_eq!(stats["volumes"]["a"]["commands"]["write"], write);
}

#[test]
fn a_closed_connection_is_not_shown_with_the_counters_of_its_successor() {
    let site = Site::default();
    let (mut control, _) = site.start("");
    let counters = control.stats_region.unnamed_counters();
    counters.set(ConnectionCounter::Id, 2);
    for id in [1, 2] {
        control.send_event(Event::Connection(ConnectionView {
            counters: counters.slot(),
            ..view(id, 2, Some(1))
        }));
    }
    let stats = control.get_when("stats", |stats| stats["connections"] != json!([]));
    assert_eq!((&stats["connections"][0]["id"], stats["connections"].get(1)), (&json!(2), None));
}

#[test]
fn reads_need_the_token_unless_the_api_is_on_loopback() {
    let site = Site::default();
    for (listen, read_code) in [("127.0.0.1", 200), ("[::1]", 200), ("0.0.0.0", 401), ("192.0.2.1", 401)] {
        let (control, _) = site.start(&format!("[admin]\nlisten = '{listen}'"));
        for wrong in ["", &control.token[1..], &format!("{}0", control.token)] {
            assert_eq!(control.request("GET /api/v1/status", wrong).0, read_code);
            assert_eq!(control.request("POST /api/v1/volumes/a/accept", wrong).0, 401);
        }
        assert_eq!(control.request("GET /api/v1/status", &control.token).0, 200);
        assert_eq!(control.request("POST /api/v1/volumes/a/accept", &control.token).0, 404);
    }
}
