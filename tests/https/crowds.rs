//! Many connections, by HTTP and HTTPS together.

use std::io::{BufReader, Read, Write};
use std::net::TcpStream;
use std::process::Command;
use std::sync::{Arc, Mutex};

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use rustls::{ClientConfig, ClientConnection, RootCertStore, StreamOwned};

use super::*;

const PLAIN_PORT: u16 = 9001;
const PLAIN: &str = "[[listener]]\nname = 'plain'\nprotocol = 's3'\naddress = '{ip}:9001'\n";
/// More than the kernel holds for a client that does not read.
const LARGE_BYTES: usize = 8 << 20;
/// Together they would need too many descriptors.
static ALONE: Mutex<()> = Mutex::new(());

trait Stream: Read + Write {}

impl<S: Read + Write> Stream for S {}

fn both_site() -> Site {
    let site = s3_site(&[FILES, PLAIN, SCRATCH]);
    issue(&site, "ca.pem", (-1, 90));
    site
}

fn plain(site: &Site, key: &'static str) -> Api {
    Api::new(site.address(PLAIN_PORT), key)
}

fn tls_config(site: &Site) -> Arc<ClientConfig> {
    let mut roots = RootCertStore::empty();
    roots.add(CertificateDer::from_pem_file(site.path("ca.pem")).unwrap()).unwrap();
    let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
    let builder =
        ClientConfig::builder_with_provider(provider).with_safe_default_protocol_versions().unwrap();
    Arc::new(builder.with_root_certificates(roots).with_no_client_auth())
}

/// With a small window, so that stalled downloads take little of the kernel's memory on this side.
fn dial_slow(api: &Api) -> TcpStream {
    use rustix::net::{AddressFamily, SocketType, connect, socket, sockopt};
    let socket = socket(AddressFamily::INET, SocketType::STREAM, None).unwrap();
    sockopt::set_socket_recv_buffer_size(&socket, 4096).unwrap();
    connect(&socket, &api.address).unwrap();
    let stream = TcpStream::from(socket);
    stream.set_read_timeout(Some(TIMEOUT)).unwrap();
    stream.set_nodelay(true).unwrap();
    stream
}

/// A figure from control's `/proc/PID/status`.
fn of_control(appliance: &Appliance<'_>, field: &str) -> usize {
    let status = fs::read_to_string(format!("/proc/{}/status", appliance.pid("control"))).unwrap();
    status.split_once(&format!("{field}:")).unwrap().1.split_whitespace().next().unwrap().parse().unwrap()
}

#[track_caller]
fn expect_all_else_to_work(site: &Site, appliance: &Appliance<'_>) {
    assert_eq!(appliance.status()["healthy"], true);
    rocewell::block::Disk::open(&site.url("tcp", "scratch")).unwrap().read_at(&mut [0; 4096], 0).unwrap();
    assert_eq!(plain(site, "reader").get("small"), b"small");
}

fn is_closed(mut stream: &TcpStream) -> bool {
    stream.set_nonblocking(true).unwrap();
    let outcome = stream.read(&mut [0]);
    stream.set_nonblocking(false).unwrap();
    !outcome.is_err_and(|error| error.kind() == std::io::ErrorKind::WouldBlock)
}

fn has_answer(stream: &TcpStream) -> bool {
    stream.set_nonblocking(true).unwrap();
    let has_answer = stream.peek(&mut [0]).is_ok();
    stream.set_nonblocking(false).unwrap();
    has_answer
}

fn raise_open_files() -> u64 {
    let maximum = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }).unwrap();
    maximum.unwrap_or(u64::MAX)
}

/// One in ten is by HTTPS, or one in `CROWD_HTTPS_EVERY`. With `--nocapture` it prints the manual's figures.
#[test]
#[ignore = "beside other suites its first clients time out before its last are served; `tools/test s3` runs it"]
fn ten_thousand_connections_of_one_key_are_served_idle_and_busy() {
    const COUNT: usize = 10_000;
    let _alone = ALONE.lock();
    if raise_open_files() < 20_000 {
        return support::skipped("10,000 connections, which need a limit of 20,000 open files");
    }
    let every = std::env::var("CROWD_HTTPS_EVERY").map_or(10, |every| every.parse().unwrap());
    let site = both_site();
    let (appliance, writer, secured, tls) =
        (serve(&site), plain(&site, "writer"), api(&site, "writer"), tls_config(&site));
    let (none, large) = (Headers::default(), random(LARGE_BYTES));
    writer.put("small", b"small");
    writer.put("large", &large);
    let before = of_control(&appliance, "VmRSS");
    let growth = |state: &str| {
        let mib = of_control(&appliance, "VmRSS").saturating_sub(before) >> 10;
        println!(
            "{COUNT} connections, {state}: {mib} MiB more, {} threads",
            of_control(&appliance, "Threads")
        );
        mib
    };

    let get_small = writer.head("GET /models/small", &none);
    let mut crowd = Vec::from_iter((1..=COUNT).map(|number| {
        let stream: Box<dyn Stream> = if number % every == 0 {
            let connection = ClientConnection::new(tls.clone(), site.address(S3_PORT).ip().into()).unwrap();
            Box::new(StreamOwned::new(connection, dial_slow(&secured)))
        } else {
            Box::new(dial_slow(&writer))
        };
        let mut stream = BufReader::with_capacity(1024, stream);
        stream.get_mut().write_all(&get_small).unwrap();
        stream
    }));
    crowd.iter_mut().for_each(|stream| drop(Response::read(stream).expect(200, "small")));
    assert!(growth("idle") < 160);
    expect_all_else_to_work(&site, &appliance);

    // A fifth upload and the others download, and all stall half way.
    let (is_upload, body) = (|index: usize| index % 50 < 10, &large[..64 << 10]);
    let upload = none.clone().with("content-length", body.len());
    let get_large = writer.head("GET /models/large", &none);
    for (index, stream) in crowd.iter_mut().enumerate() {
        if is_upload(index) {
            let head = writer.head(&format!("PUT /models/{index}"), &upload);
            stream.get_mut().write_all(&[&head, &body[..body.len() / 2]].concat()).unwrap();
        } else {
            stream.get_mut().write_all(&get_large).unwrap();
        }
    }
    wait_for("all to be busy", || (appliance.stats()["s3"]["requests_in_progress"] == COUNT).then_some(()));
    assert!(growth("busy") < 1024);
    expect_all_else_to_work(&site, &appliance);
    wait_for("no thread to wait for a client", || (of_control(&appliance, "Threads") < 100).then_some(()));
    for index in [COUNT - 42, COUNT - 41, COUNT - 2, COUNT - 1] {
        if is_upload(index) {
            crowd[index].get_mut().write_all(&body[body.len() / 2..]).unwrap();
            Response::read(&mut crowd[index]).ok();
            assert!(writer.get(&index.to_string()) == body);
        } else {
            Response::read_head(&mut crowd[index]).ok();
            let mut start = vec![0; 128 << 10];
            crowd[index].read_exact(&mut start).unwrap();
            assert!(large.starts_with(&start));
        }
    }
    assert!(!site.log().contains("to make room") && !site.log().contains("SlowDown"));
}

#[test]
fn at_the_limit_the_idlest_makes_room_and_a_key_past_its_share_hears_slow_down() {
    // With 512 descriptors: 304 connections, and 285 requests, of which a key may have 249.
    let _alone = ALONE.lock();
    raise_open_files();
    let site = both_site();
    let (mut limited, unlimited) = (Command::new("sh"), site.command("serve"));
    limited
        .args(["-c", "ulimit -n 512 && exec \"$@\"", "sh"])
        .arg(unlimited.get_program())
        .args(unlimited.get_args());
    let mut appliance = site.spawn_as(limited);
    appliance.wait_until_healthy();
    wait_for("the listener", || TcpStream::connect(site.address(PLAIN_PORT)).ok());
    let (writer, none) = (plain(&site, "writer"), Headers::default());
    let ask = |stream: &mut TcpStream, request: &str| {
        stream.write_all(&writer.head(request, &none)).unwrap();
        Response::read_head(stream)
    };
    writer.put("small", b"small");
    writer.put("large", &random(LARGE_BYTES));

    let mut used = writer.dial();
    let idle = Vec::from_iter((0..600).map(|_| {
        let mut stream = writer.dial();
        ask(&mut stream, "HEAD /models/small").ok();
        ask(&mut used, "HEAD /models/small").ok();
        stream
    }));
    wait_for("the idlest to be closed", || idle[..290].iter().all(is_closed).then_some(()));
    assert!(!idle[310..].iter().any(is_closed));
    expect_logged(&site, "an S3 connection was closed to make room: it was the idlest of 304");

    let mut stalled = Vec::from_iter((0..249).map(|_| dial_slow(&writer)));
    stalled.iter_mut().for_each(|stream| drop(ask(stream, "GET /models/large").ok()));
    // The evictions have the same code, and have used up its share of the log for now.
    wait_for("a SlowDown in the log", || {
        writer.call("GET /models/small", &none).expect(503, "<Code>SlowDown</Code>");
        site.log().contains("client refused: SlowDown").then_some(())
    });
    let _silent = Vec::from_iter((0..600).map(|index| [&writer, &api(&site, "")][index % 2].dial()));
    expect_all_else_to_work(&site, &appliance);
    stalled[0].read_exact(&mut vec![0; 256 << 10]).expect("a busy connection is never evicted");
    drop(stalled);
    wait_for("the share to come back", || {
        (writer.call("GET /models/small", &none).status == 200).then_some(())
    });

    // A key may hold 56 files. These bodies need one each, though their Content-Length is small.
    let lengths = none.clone().with("content-length", 16000).with("x-amz-decoded-content-length", 1 << 20);
    let begun = [writer.head("PUT /models/key", &lengths), vec![0]].concat();
    let mut uploads = Vec::from_iter((0..57).map(|_| writer.dial()));
    uploads.iter().for_each(|mut stream| stream.write_all(&begun).unwrap());
    let refused = wait_for("a refusal", || uploads.iter().position(has_answer));
    Response::read(&mut uploads[refused]).expect(503, "open files");
}

#[test]
fn neither_heads_without_a_key_nor_one_keys_bodies_take_all_memory() {
    let _alone = ALONE.lock();
    raise_open_files();
    let site = both_site();
    let (appliance, writer) = (serve(&site), plain(&site, "writer"));
    writer.put("small", b"small");
    let (mut patient, request) = (writer.dial(), writer.head("GET /models/small", &Headers::default()));
    patient.write_all(&request[..20]).unwrap();
    let endless = format!("GET / HTTP/1.1\r\nx: {}", "x".repeat(250 << 10));
    let flood = Vec::from_iter((0..400).map(|_| writer.dial()));
    flood.iter().for_each(|mut stream| drop(stream.write_all(endless.as_bytes())));
    expect_logged(&site, "it held the most of the 128 MiB for handshakes and heads");
    patient.write_all(&request[20..]).unwrap();
    Response::read(&mut patient).expect(200, "small");
    drop(flood);

    // Each is charged about 32 MiB.
    let head = writer.head("POST /models?delete=", &Headers::default().with("content-length", 4 << 20));
    let unfinished = [head, vec![b' '; (4 << 20) - 1]].concat();
    let mut posts = Vec::from_iter((0..32).map(|_| writer.dial()));
    posts.iter().for_each(|mut stream| drop(stream.write_all(&unfinished)));
    let refused = wait_for("a refusal", || posts.iter().position(has_answer));
    Response::read(&mut posts[refused]).expect(503, "its share of the server&apos;s memory");
    expect_all_else_to_work(&site, &appliance);
}
