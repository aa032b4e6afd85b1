//! Each limit that an unauthenticated peer can reach, passed all at once, while hosts that were there first go on working.
//!
//! No process may grow beyond a cap. Here that is checked afterwards; `tools/limits` has the kernel enforce it.

use std::io::{ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;
use std::{fs, thread};

use rocewell::block::Disk;
use rocewell::object::{self, Bucket};
use rocewell::rpc::{Call, Node};
use rocewell::{Memory, messaging};
use rocewell_wire::nvme::Command;
use rocewell_wire::nvme::fabrics::DISCOVERY_NQN;
use rocewell_wire::nvme::log::page;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use support::direct::client::ControlChannel;
use support::direct::*;
use support::requester::{ask_to_connect, roce_socket};
use support::s3;

const CONNECTIONS_MAX: usize = 4096;
const HALF_OPEN_MAX: usize = 2048;
const MEMORY_CAP_MIB: u64 = 256;

/// Runs `flood` while a host on each protocol writes and reads back, without a failure or a new connection.
fn under_flood(flood: impl FnOnce(&Site, &Appliance<'_>)) {
    // Together they would need too many descriptors, and could not pass a limit before its time-out.
    static ALONE: Mutex<()> = Mutex::new(());
    let _alone = ALONE.lock();
    let maximum = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }).unwrap();
    let site = s3::s3_site(&[DIRECT_LISTENER, SCRATCH, &one_core()]);
    let appliance = serve(&site);
    let memory = Memory::new(16 << 20).unwrap();
    let options = object::Options::new("writer", s3::SECRET).require_rdma(true);
    let open_bucket = || Bucket::open(&s3::bucket_url(&site, "rdma"), &memory, &options).unwrap();
    let (object, mut buffer) = (pattern(1, BLOCK), memory.buffer(BLOCK).unwrap());
    buffer.copy_from_slice(&object);
    // Before the baseline, as a core keeps the ring that it makes for a filesystem's first object.
    open_bucket().put("key", &buffer, BLOCK).unwrap();
    support::nvme::expect_connections(&appliance, 0);
    let (baseline, is_over) = (Resources::baseline(&appliance), AtomicBool::new(false));
    let pids = ["supervisor", "control", "dataplane"].map(|process| appliance.pid(process));
    let mut disks = every_url(&site, "scratch").map(|url| Disk::open(&url).unwrap());
    let bucket = open_bucket();
    let mut node = Node::open(site.ip.into(), &memory, &messaging::Options::new()).unwrap();
    node.set_peers(1);
    node.dial(0, &format!("rpc://{}", site.address(DIRECT_PORT))).unwrap();
    thread::scope(|scope| {
        scope.spawn(|| {
            while !is_over.load(Ordering::Relaxed) {
                for disk in &mut disks {
                    let (written, mut read) = (pattern(fastrand::u64(..), 16 * BLOCK), vec![0; 16 * BLOCK]);
                    disk.write_at(&written, 0).and_then(|()| disk.read_at(&mut read, 0)).unwrap();
                    assert!(read == written);
                }
                buffer.fill(0);
                assert!(bucket.get("key", 0, &mut buffer).unwrap().by_rdma && *buffer == *object);
                assert_eq!(echo(&mut node, b"still here"), b"still here");
                thread::sleep(Duration::from_millis(20));
            }
        });
        let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| flood(&site, &appliance)));
        is_over.store(true, Ordering::Relaxed);
        outcome.unwrap();
    });
    disks.into_iter().for_each(|disk| disk.close().unwrap());
    drop((bucket, node));
    baseline.expect_again(&appliance);
    for pid in pids {
        let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
        let peak =
            status.lines().find_map(|channel| channel.strip_prefix("VmHWM:")?.trim().strip_suffix(" kB"));
        let mebibytes = peak.unwrap().parse::<u64>().unwrap() >> 10;
        println!("process {pid} grew to {mebibytes} MiB");
        assert!(mebibytes < MEMORY_CAP_MIB, "process {pid} grew to {mebibytes} MiB");
    }
}

/// The call's own deadline bounds the wait.
fn echo(node: &mut Node, request: &[u8]) -> Vec<u8> {
    let mut done = Vec::new();
    node.call(0, Call::new(request));
    while done.is_empty() {
        node.progress(&mut done, TIMEOUT);
    }
    done.remove(0).result.unwrap().to_vec()
}

fn dial(address: SocketAddr, first_bytes: &[u8]) -> TcpStream {
    let mut stream = TcpStream::connect(address).unwrap();
    stream.set_read_timeout(Some(TIMEOUT)).unwrap();
    // A refusal may come first.
    _ = stream.write_all(first_bytes);
    stream
}

/// All that it says before it closes.
fn last_words(mut stream: TcpStream) -> String {
    let mut said = Vec::new();
    assert!(!stream.read_to_end(&mut said).is_err_and(|error| error.kind() == ErrorKind::WouldBlock));
    String::from_utf8_lossy(&said).into_owned()
}

fn is_open(stream: &TcpStream) -> bool {
    stream.set_nonblocking(true).unwrap();
    let is_open = stream.peek(&mut [0]).is_err_and(|error| error.kind() == ErrorKind::WouldBlock);
    stream.set_nonblocking(false).unwrap();
    is_open
}

/// At their first attempt.
fn expect_newcomers_to_work(site: &Site) {
    for url in every_url(site, "scratch") {
        let mut disk = Disk::open(&url).unwrap();
        disk.read_at(&mut [0; BLOCK], 0).and_then(|()| disk.close()).unwrap();
    }
}

fn expect_disconnect(appliance: &Appliance<'_>, cause: &str) {
    wait_for(cause, || appliance.get("/api/v1/disconnects").to_string().contains(cause).then_some(()));
}

#[test]
fn connections_that_say_nothing() {
    under_flood(|site, appliance| {
        let mut silent = Vec::from_iter((0..CONNECTIONS_MAX + 8).map(|_| dial(site.address(4420), &[])));
        assert_eq!(last_words(silent.remove(0)), "");
        expect_newcomers_to_work(site);
        assert!(is_open(silent.last().unwrap()), "they did not have to wait for the time-out");
        expect_disconnect(appliance, "made room for another");
        silent.into_iter().for_each(|stream| assert_eq!(last_words(stream), ""));
        expect_disconnect(appliance, "did not complete Connect in time");
    });
}

#[test]
fn discovery_controllers_that_take_a_gateways_ids() {
    let maximum = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }).unwrap();
    let site = direct_site(&[SCRATCH, "[gateway]\nid = 1\n"]);
    let (appliance, host) = (serve(&site), Host::new(&site, Transport::Tcp));
    let mut early = host.connect("scratch");
    let mut flooders = Vec::from_iter((0..2047).map(|_| host.try_connect(DISCOVERY_NQN).unwrap()));
    expect_newcomers_to_work(&site);
    expect_disconnect(&appliance, "made room for another");
    assert_eq!(flooders[0].admin.ended(), Ended::Closed);
    early.keep_alive();
}

#[test]
fn half_open_sessions_and_their_frames() {
    under_flood(|site, _| {
        let mut oversized = ControlChannel::open(site);
        oversized.stream.write_all(&u32::MAX.to_be_bytes()).unwrap();
        oversized.expect_end(27, "4096");
        let unfinished = [&4096u32.to_be_bytes()[..], &[0; 4000]].concat();
        let lines =
            Vec::from_iter((0..CONNECTIONS_MAX + 8).map(|_| dial(site.address(DIRECT_PORT), &unfinished)));
        expect_newcomers_to_work(site);
        let endings = Vec::from_iter(lines.into_iter().map(last_words));
        let timed_out = endings.iter().filter(|said| said.contains("timed out")).count();
        assert!(endings[0].contains("the limit is 4096 sessions"), "the oldest makes room: {}", endings[0]);
        assert!(
            endings[timed_out..].iter().all(|said| said.contains("timed out"))
                && timed_out > CONNECTIONS_MAX - 8
        );
    });
}

#[test]
fn half_open_roce_connections() {
    under_flood(|site, appliance| {
        let (flooders, mut numbers) = ([(); 4].map(|()| roce_socket()), 1..);
        let peers = flooders.each_ref().map(|flooder| json!(flooder.local_addr().unwrap()));
        let held = || connections(appliance).iter().filter(|each| peers.contains(&each["peer"])).count();
        let dropped = || appliance.stats()["transports"]["soft"]["dropped_backlog_full"].as_u64().unwrap();
        // One meets the limit for a peer. It takes three more to tell the address's limit from two peers'.
        for (askers, limit) in [(&flooders[..1], HALF_OPEN_MAX / 2), (&flooders[1..], HALF_OPEN_MAX)] {
            let mut last = dropped();
            wait_for("the limit to be passed", || {
                for (flooder, number) in askers.iter().cycle().zip(&mut numbers).take(192) {
                    ask_to_connect(flooder, site.address(4420), number);
                }
                // The list comes last: on a busy machine, the oldest would time out while it is made for each round.
                let before = std::mem::replace(&mut last, dropped());
                (last > before && held() == limit).then_some(())
            });
        }
        expect_newcomers_to_work(site);
        wait_for("them to time out", || (held() == 0).then_some(()));
    });
}

#[test]
fn long_pages_that_nobody_reads() {
    under_flood(|site, appliance| {
        let mut flooders = Vec::from_iter((0..400).map(|_| Host::new(site, Transport::Tcp).discover()));
        for flooder in &mut flooders {
            flooder.admin.submit(Command::get_log_page(page::DISCOVERY, 0, 0, 1 << 20), Data::In(1 << 20));
        }
        expect_disconnect(appliance, "slow to read a long page");
        let is_flooders = |each: &&Value| each["subsystem"] == DISCOVERY_NQN;
        wait_for("32 to be left", || {
            (connections(appliance).iter().filter(is_flooders).count() == 32).then_some(())
        });
        let mut newcomer = Host::new(site, Transport::Tcp).discover();
        let cid =
            newcomer.admin.submit(Command::get_log_page(page::DISCOVERY, 0, 0, 1 << 20), Data::In(1 << 20));
        wait_for("the oldest to make room", || {
            (connections(appliance).iter().filter(is_flooders).count() == 32).then_some(())
        });
        newcomer.admin.wait(cid).ok();
        assert_eq!(newcomer.discovery_log().1.len(), 2);
    });
}

#[test]
fn http_clients_and_their_heads() {
    under_flood(|site, _| {
        let head = |bytes| format!("GET / HTTP/1.1\r\nHost: localhost\r\nX: {}", "x".repeat(bytes));
        for (port, places, head_max) in [(9420, 128, 16 << 10), (s3::S3_PORT, 200, 256 << 10)] {
            let address = site.address(port);
            let whole = format!("{}\r\n\r\n", head(2 * head_max));
            assert!(last_words(dial(address, whole.as_bytes())).starts_with("HTTP/1.1 431"));
            let slow = Vec::from_iter((0..places).map(|_| dial(address, head(head_max - 100).as_bytes())));
            let late = dial(address, b"GET /healthz HTTP/1.0\r\nHost: localhost\r\n\r\n");
            assert!(last_words(late).starts_with("HTTP/1."), "it is answered");
            if port == s3::S3_PORT {
                slow.into_iter().for_each(|stream| assert!(last_words(stream).contains("RequestTimeout")));
            } else {
                assert!(!is_open(&slow[0]) && slow[1..].iter().all(is_open), "only the oldest makes room");
                slow.into_iter().for_each(|stream| assert_eq!(last_words(stream), ""));
            }
        }
    });
}
