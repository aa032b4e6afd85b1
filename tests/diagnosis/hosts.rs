//! Each way for a block host, or a client of the echo, to be refused.
#![allow(unsafe_code)]

use std::fs;
use std::io::{Read, Write};
use std::net::TcpStream;

use rustix::thread::{UnshareFlags, unshare_unsafe};
use support::requester::{ask_to_connect, ask_with_mtu, roce_socket};
use support::s3::*;

use crate::{OTHER_TLS_KEY, TLS_KEY, bench_fails, expect_refusal, list, new_key, total};

const CONFIG: &str = "\
    [[listener]]\nname = 'secure'\nprotocol = 'nvme-tcp'\naddress = '{ip}:4421'\ntls = 'required'\n\
    [[listener]]\nname = 'either'\nprotocol = 'nvme-tcp'\naddress = '{ip}:4422'\ntls = 'optional'\n\
    [[listener]]\nname = 'discovery'\nprotocol = 'nvme-tcp'\naddress = '{ip}:8009'\ndiscovery_only = true\n\
    [[volume]]\nname = 'db'\nbackend = 'ram'\nsize = '1MiB'\n\
    [[export]]\nname = 'db'\nvolumes = ['db']\nhosts = ['nqn.a:plain', 'nqn.a:one-way', 'nqn.a:two-way', 'nqn.a:tls']\n\
    [[export]]\nname = 'elsewhere'\nvolumes = ['db']\nlisteners = ['secure']\nhosts = 'any'\n\
    [[host]]\nnqn = 'nqn.a:one-way'\nsecret_file = 'key'\n\
    [[host]]\nnqn = 'nqn.a:two-way'\nsecret_file = 'key'\ncontroller_secret_file = 'controller'\n\
    [[host]]\nnqn = 'nqn.a:tls'\ntls_key_file = 'psk'\n";

pub fn keyed_site() -> Site {
    let site = Site::new(&[RDMA_LISTENER, TCP_LISTENER, DIRECT_LISTENER, CONFIG]);
    ["key", "controller", "wrong"].into_iter().for_each(|file| drop(new_key(&site, file)));
    fs::write(site.path("psk"), TLS_KEY).unwrap();
    fs::write(site.path("wrong-psk"), OTHER_TLS_KEY).unwrap();
    site
}

/// The code, the export, the host and its flags. The last four fail before a direct session has named its export.
const WAYS: [(&str, &str, &str, &str); 8] = [
    ("no-such-export", "dv", "plain", ""),
    ("other-listener", "elsewhere", "plain", ""),
    ("host-not-listed", "db", "stranger", ""),
    ("tls-required", "db", "tls", ""),
    ("no-key", "db", "one-way", ""),
    ("wrong-key", "db", "one-way", "--secret-file wrong"),
    ("no-controller-key", "db", "one-way", "--secret-file key --controller-secret-file controller"),
    ("wrong-controller-key", "db", "two-way", "--secret-file key --controller-secret-file wrong"),
];

fn try_each_way(listener: &str, scheme: &str, port: u16) {
    let site = keyed_site();
    let appliance = serve(&site);
    for (code, export, host, flags) in WAYS {
        let (host, is_echo) = (format!("nqn.a:{host}"), scheme == "rpc");
        if is_echo && export != "db" {
            continue;
        }
        let is_named = !is_echo && (listener != "direct" || flags.is_empty());
        let wanted = json!({ "code": code, "listener": listener, "host": host, "subsystem": is_named.then(|| nqn(export)) });
        let path = if is_echo { String::new() } else { format!("/{}", nqn(export)) };
        let line = format!("{scheme}://{}{path} --hostnqn {host} {flags}", site.address(port));
        expect_refusal(&appliance, wanted, || {
            let said = bench_fails(&site, &line);
            assert_eq!(said.contains("or it has no controller key"), code == "no-controller-key", "{said}");
        });
    }
}

#[test]
fn over_tcp() {
    try_each_way("tcp", "nvme+tcp", 4420);
}

#[test]
fn over_rdma() {
    try_each_way("rdma", "nvme+rdma", 4420);
}

#[test]
fn by_a_direct_session() {
    try_each_way("direct", "direct", 4430);
}

#[test]
fn by_messages() {
    try_each_way("direct", "rpc", 4430);
}

#[test]
fn when_a_direct_host_wants_proof_and_has_no_entry() {
    let site = keyed_site();
    let appliance = serve(&site);
    let line = format!("direct://{}/db --hostnqn nqn.a:plain --secret-file key", site.address(4430));
    expect_refusal(&appliance, json!({ "code": "no-controller-key", "host": "nqn.a:plain" }), || {
        bench_fails(&site, &format!("{line} --controller-secret-file controller"));
    });
}

#[test]
fn a_hosts_name_in_place_of_the_subsystem_is_told_only_to_the_operator() {
    let site = keyed_site();
    let appliance = serve(&site);
    let host = Host::new(&site, Transport::Tcp);
    assert!(host.try_connect("nqn.a:plain").is_err() && host.try_connect(&nqn("db")).is_err());
    wait_for("both refusals", || (list(&appliance, "disconnects").len() == 2).then_some(()));
    let monitor = fs::read_to_string(site.path("state/monitor.token")).unwrap();
    for (route, token) in [("events", Some(monitor.trim())), ("disconnects", None), ("status", None)] {
        let route = format!("/api/v1/{route}");
        let told = site.request("GET", &route, token).unwrap().1.to_string();
        assert!(
            !told.contains("nqn.a:plain") && told.contains(&format!("\"subsystem\":\"{}", nqn("db"))),
            "{told}"
        );
        assert!(appliance.get(&route).to_string().contains("\"subsystem\":\"nqn.a:plain"));
    }
}

#[test]
fn with_tls_and_without() {
    let site = keyed_site();
    let appliance = serve(&site);
    let key = "--tls-key-file psk";
    for (code, (listener, port), export, host, flags, is_named) in [
        ("tls-required", ("secure", 4421), "db", "plain", "", false),
        ("tls-required", ("either", 4422), "db", "tls", "", true),
        ("tls-off", ("tcp", 4420), "db", "tls", key, false),
        ("no-tls-key", ("secure", 4421), "db", "plain", key, true),
        ("wrong-tls-key", ("secure", 4421), "db", "tls", "--tls-key-file wrong-psk", true),
        ("no-such-export", ("secure", 4421), "dv", "tls", key, true),
        ("other-listener", ("either", 4422), "elsewhere", "tls", key, true),
        ("other-listener", ("discovery", 8009), "db", "plain", "", true),
    ] {
        let (host, subsystem) = (format!("nqn.a:{host}"), nqn(export));
        let line = format!("nvme+tcp://{}/{subsystem} --hostnqn {host} {flags}", site.address(port));
        let (host, subsystem) = is_named.then_some((host, subsystem)).unzip();
        let wanted = json!({ "code": code, "listener": listener, "host": host, "subsystem": subsystem });
        expect_refusal(&appliance, wanted, || drop(bench_fails(&site, &line)));
    }
}

#[test]
fn by_the_connection_manager() {
    let site = keyed_site();
    let (appliance, socket) = (serve(&site), roce_socket());
    let wanted = json!({ "code": "wrong-port", "listener": "", "host": null });
    let found = expect_refusal(&appliance, wanted, || ask_to_connect(&socket, site.address(4499), 1));
    assert!(found["reason"].as_str().unwrap().contains("4499"));
    expect_refusal(&appliance, json!({ "code": "malformed", "listener": "rdma" }), || {
        assert!(Queue::over_rdma(site.address(4420), &[1, 0, 0, 0, 32, 0, 31, 0]).is_err());
    });
}

#[test]
fn for_an_mtu_that_the_link_does_not_carry() {
    // SAFETY: only this thread and its children move, and no descriptor table is unshared.
    if unsafe { unshare_unsafe(UnshareFlags::NEWNET) }.is_err() {
        return support::skipped("a network namespace, which needs root");
    }
    let site = keyed_site();
    shell(&site, "ip link set lo mtu 1500 up");
    let (appliance, socket) = (serve(&site), roce_socket());
    let wanted = json!({ "code": "mtu-too-large", "listener": "rdma" });
    let found = expect_refusal(&appliance, wanted, || ask_with_mtu(&socket, site.address(4420), 1, 4096));
    assert!(found["reason"].as_str().unwrap().contains("4096, and this link carries at most 1024"));
}

#[test]
fn for_what_is_not_the_ports_protocol_or_not_the_hosts_own() {
    let site = keyed_site();
    let appliance = serve(&site);
    for (listener, port) in [("tcp", 4420), ("direct", 4430)] {
        for (code, opening) in [
            ("wrong-protocol", "GET / HTTP/1.1\r\nHost: localhost\r\n\r\n"),
            ("malformed", "SSH-2.0-any\r\n"),
        ] {
            expect_refusal(&appliance, json!({ "code": code, "listener": listener }), || {
                let mut stream = TcpStream::connect(site.address(port)).unwrap();
                stream.write_all(opening.as_bytes()).unwrap();
                _ = stream.read_to_end(&mut Vec::new());
            });
        }
    }
    for transport in Transport::BOTH {
        let host = Host { nqn: "nqn.a:plain".into(), ..Host::new(&site, transport) };
        for (code, queue, controller) in [("stale-controller", 1, 7), ("malformed", 0, 7)] {
            expect_refusal(
                &appliance,
                json!({ "code": code, "host": host.nqn, "subsystem": nqn("db") }),
                || {
                    assert!(
                        !host
                            .open(queue)
                            .connect(host.connect_command(&nqn("db"), queue, controller))
                            .status
                            .is_success()
                    );
                },
            );
        }
    }
    let line = format!("direct://{}/db --hostnqn nqn.a:plain --nsid 9", site.address(4430));
    expect_refusal(&appliance, json!({ "code": "no-such-volume", "subsystem": nqn("db") }), || {
        bench_fails(&site, &line);
    });
}

#[test]
fn a_flood_is_counted_and_hides_no_other_refusal() {
    const KNOCKS: u64 = 500;
    let site = keyed_site();
    let appliance = serve(&site);
    let host = Host::new(&site, Transport::Tcp);
    assert!(host.try_connect(&nqn("db")).is_err());
    (0..KNOCKS).for_each(|_| assert!(host.try_connect(&nqn("absent")).is_err()));
    wait_for("all to be counted", || {
        (total(&list(&appliance, "events?kind=refusal")) == KNOCKS + 1).then_some(())
    });
    assert_eq!(list(&appliance, "disconnects").len(), 2);

    let mut name = 0;
    wait_for("the room to fill", || {
        name += 1;
        assert!(host.try_connect(&nqn(&name.to_string())).is_err());
        list(&appliance, "disconnects").get(63).map(drop).filter(|()| name > 150)
    });
    assert!(host.try_connect(&nqn("elsewhere")).is_err());
    wait_for("another kind to be logged", || site.log().contains("code=other-listener").then_some(()));
    assert!(list(&appliance, "disconnects").iter().any(|entry| entry["code"] == "host-not-listed"));
    assert!(site.log().matches("code=no-such-export").count() < 150 && site.log().contains(" suppressed="));
}
