//! Who gets through a handshake, and what is said of those who do not.

use std::io::{Read, Write};
use std::net::TcpStream;

use rocewell_auth::Derivation::{Compat, Standard};
use rocewell_auth::{Names, Psk};

use crate::common::*;
use crate::openssl::client;

#[test]
fn both_identities_work_by_both_derivations() {
    let site = keyed_site("required");
    let (appliance, subsystem) = (serve(&site), nqn("scratch"));
    for (setting, name) in [(Standard, "standard"), (Compat, "compat")] {
        configure(&site, "required", &format!("tls_key_file = 'key'\ntls_key_derivation = '{name}'"));
        reload(&site);
        for (version, derivation) in [(0, Standard), (0, Compat), (1, Standard), (1, Compat)] {
            let psk = psk(KEY, version, derivation, Names { host: HOST_NQN, subsystem: &subsystem });
            if version == 1 || derivation == setting {
                let mut controller = Tunnel::new(&site, psk).host.connect("scratch");
                prove_alive(&mut controller.io_queue(), 1);
                assert_eq!(appliance.get("/api/v1/connections")[0]["tls"], "TLS_AES_128_GCM_SHA256");
            } else {
                let ended = next_disconnect(&appliance, || _ = client(site.address(4420), &psk).status());
                assert!(ended["reason"].as_str().unwrap().contains("tls_key_derivation"), "{ended}");
            }
            expect_connections(&appliance, 0);
        }
    }
}

#[test]
fn the_other_groups_and_a_second_client_hello_work() {
    let site = keyed_site("required");
    let _appliance = serve(&site);
    // OpenSSL sends a share for the first group alone.
    for flags in [&["-nocommands", "-groups", "P-256"], &["-nocommands", "-groups", "ffdhe3072:P-384"]] {
        let mut controller =
            Tunnel::with(&site, site.address(4420), usual_psk(), flags).host.connect("scratch");
        prove_alive(&mut controller.io_queue(), 1);
    }
}

#[test]
fn a_failure_is_reported_with_its_cause_and_ends_no_other_connection() {
    let site = keyed_site("required");
    let (appliance, subsystem) = (serve(&site), nqn("scratch"));
    let mut controller = Tunnel::new(&site, usual_psk()).host.connect("scratch");
    let mut queue = controller.io_queue();
    let made = |key, version, host| psk(key, version, Standard, Names { host, subsystem: &subsystem });
    let cases: [(Psk, &[&str], Option<&str>, &str); 8] = [
        (made(OTHER_KEY, 0, HOST_NQN), &[], Some(HOST_NQN), "its key is not the host's key here, or"),
        (made(OTHER_KEY, 1, HOST_NQN), &[], Some(HOST_NQN), "its key is not the host's key here"),
        (made(KEY, 1, KEYLESS_NQN), &[], Some(KEYLESS_NQN), "it has no TLS key here"),
        (Psk { secret: vec![1; 32], ..made(SHA384_KEY, 0, HOST_NQN) }, &[], Some(HOST_NQN), "another hash"),
        (Psk { identity: "alice".into(), ..usual_psk() }, &[], None, "its PSK identity is not of the form"),
        (usual_psk(), &["-tls1_2"], None, "it does not offer TLS 1.3"),
        (usual_psk(), &["-groups", "ffdhe3072"], Some(HOST_NQN), "none of the groups"),
        (
            usual_psk(),
            &["-ciphersuites", "TLS_AES_256_GCM_SHA384"],
            Some(HOST_NQN),
            "does not offer the cipher suite",
        ),
    ];
    for (psk, flags, host, cause) in cases {
        let attempt = || assert!(!client(site.address(4420), &psk).args(flags).status().unwrap().success());
        let ended = next_disconnect(&appliance, attempt);
        assert!(
            ended["reason"].as_str().unwrap().contains(cause) && ended["host"].as_str() == host,
            "{ended}"
        );
        prove_alive(&mut queue, 1);
    }
    expect_in_log(&site, "host refused: the TLS handshake failed: its key is not the host's key here");
    assert!(support::commands::run(&site, "connections recent").contains("it does not offer TLS 1.3"));
    for (bytes, cause) in [
        (&[0, 0, 128, 0, 128, 0, 0, 0][..], "the listener requires TLS"),
        (&[22, 3, 1, 0, 200, 1, 0], "the TLS handshake failed: it closed the connection"),
        (&[22, 3, 1, 0, 5, 1, 0, 0, 1, 9], "the TLS handshake failed"),
    ] {
        let ended = next_disconnect(&appliance, || {
            TcpStream::connect(site.address(4420)).unwrap().write_all(bytes).unwrap()
        });
        assert!(ended["reason"].as_str().unwrap().contains(cause), "{ended}");
    }
    prove_alive(&mut queue, 1);
}

#[test]
fn a_listener_with_tls_off_says_so() {
    let site = keyed_site("off");
    let appliance = serve(&site);
    assert!(!client(site.address(4420), &usual_psk()).status().unwrap().success());
    expect_disconnect(&appliance, Transport::Tcp, "the listener has TLS off");
}

/// Whether no socket of the TCP listener has input waiting; see proc_net_tcp in Linux's documentation.
fn has_read_all(site: &Site) -> bool {
    let local = format!("{:08X}:{:04X}", u32::from_ne_bytes(site.ip.octets()), 4420);
    let table = std::fs::read_to_string("/proc/net/tcp").unwrap();
    let rows = table.lines().map(|row| Vec::from_iter(row.split_whitespace()));
    let own = Vec::from_iter(rows.filter(|fields| fields[1] == local));
    !own.is_empty() && own.iter().all(|fields| fields[4].ends_with(":00000000"))
}

#[test]
fn stalled_handshakes_are_bounded_and_never_reach_a_core() {
    let site = keyed_site("required");
    let appliance = serve(&site);
    let tunnel = Tunnel::new(&site, usual_psk());
    let mut controller = tunnel.host.connect("scratch");
    let mut queue = controller.io_queue();
    let stall = |_| {
        let mut stream = TcpStream::connect(site.address(4420)).unwrap();
        stream.write_all(&[22, 3, 1]).unwrap();
        stream.set_read_timeout(Some(TIMEOUT)).unwrap();
        stream
    };
    // These are the ones that make room. One that was closed before its bytes had been read would be reset.
    let mut stalled = Vec::from_iter((0..250).map(stall));
    wait_for("their bytes to be read", || has_read_all(&site).then_some(()));
    stalled.extend((250..300).map(stall));
    expect_disconnect(&appliance, Transport::Tcp, "256 handshakes were under way");
    assert_eq!(appliance.status()["connections"], 2);
    prove_alive(&mut queue, 1);
    prove_alive(&mut controller.io_queue(), 1);
    for mut stream in stalled {
        assert_eq!(stream.read(&mut [0]).unwrap(), 0);
    }
    expect_disconnect(&appliance, Transport::Tcp, "did not complete it within 10s");
}
