//! Who must use TLS, under which names, and what changes of keys and listeners do.

use rocewell::block::{Disk, Options};
use rocewell_auth::Derivation::Standard;
use rocewell_auth::Names;
use rocewell_wire::nvme::fabrics::{CONTROLLER_DYNAMIC, DISCOVERY_NQN};
use support::commands::run;

use crate::common::*;
use crate::openssl::client;

#[track_caller]
fn expect_refusal(host: &Host, subsystem: &str) {
    assert_eq!(host.try_connect(subsystem).unwrap_err().status, Status::CONNECT_INVALID_HOST);
}

fn open_direct(site: &Site, host: &str) -> Result<Disk, rocewell::Error> {
    Disk::open_with(&format!("direct://{}/scratch", site.address(4430)), &Options::new().host(host))
}

fn echo(site: &Site, host: &str) -> std::process::Output {
    let url = format!("rpc://{}", site.address(4430));
    rocewell().args(["bench", &url, "--hostnqn", host, "--seconds", "0.1", "--depth", "1"]).output().unwrap()
}

#[test]
fn a_host_with_a_key_cannot_connect_in_the_clear_on_any_listener() {
    let site = keyed_site("optional");
    let _appliance = serve(&site);
    for transport in Transport::BOTH {
        expect_refusal(&Host::new(&site, transport), &nqn("scratch"));
        prove_alive(&mut named_host(&site, transport, KEYLESS_NQN).connect("scratch").io_queue(), 1);
    }
    expect_in_log(&site, "host refused: it has a TLS key, and connected in the clear");
    assert!(open_direct(&site, HOST_NQN).unwrap_err().to_string().contains("has a TLS key"));
    open_direct(&site, KEYLESS_NQN).unwrap();
    assert!(refusal(echo(&site, HOST_NQN)).contains("has a TLS key"));
    assert!(echo(&site, KEYLESS_NQN).status.success());

    // Nor can a queue in the clear join its controller.
    let mut controller = Tunnel::new(&site, usual_psk()).host.connect("scratch");
    controller.host.address = site.address(4420);
    assert_eq!(controller.try_io_queue(1).unwrap_err().status, Status::CONNECT_INVALID_HOST);
}

#[test]
fn a_connection_has_only_the_names_of_its_identity() {
    let site = keyed_site("optional");
    let _appliance = serve(&site);
    let host = Tunnel::new(&site, usual_psk()).host;
    for name in [OTHER_NQN, KEYLESS_NQN, ""] {
        expect_refusal(&Host { nqn: name.into(), ..host.clone() }, &nqn("scratch"));
    }
    expect_in_log(&site, "its TLS identity is that of the host");
    expect_refusal(&host, &nqn("mixed"));
    expect_refusal(&host, DISCOVERY_NQN);

    let others = psk(OTHER_KEY, 1, Standard, Names { host: OTHER_NQN, subsystem: &nqn("scratch") });
    let mut controller = host.connect("scratch");
    controller.host.address = Tunnel::new(&site, others).host.address;
    assert_eq!(controller.try_io_queue(1).unwrap_err().status, Status::CONNECT_INVALID_HOST);
}

#[test]
fn discovery_says_what_each_listener_requires_of_the_host() {
    const REQUIRED: (u8, u8) = (1, 2);
    const UNSPECIFIED: (u8, u8) = (0, 0);
    let site = keyed_site("off");
    let _appliance = serve(&site);
    // TREQ and SECTYPE of the TCP listener, and whether the RDMA one is listed.
    let told = |host: &Host| {
        let (_, entries) = host.discover().discovery_log();
        let tcp = entries.iter().find(|entry| entry.trtype == 3).map(|entry| (entry.treq & 3, entry.tsas[0]));
        (tcp, entries.iter().any(|entry| entry.trtype == 1))
    };
    for (mode, with_key, without) in [
        ("off", None, UNSPECIFIED),
        ("optional", Some(REQUIRED), UNSPECIFIED),
        ("required", Some(REQUIRED), REQUIRED),
    ] {
        configure(&site, mode, "tls_key_file = 'key'");
        reload(&site);
        wait_for("the listener", || {
            told(&named_host(&site, Transport::Rdma, KEYLESS_NQN)).0.filter(|it| *it == without)
        });
        assert_eq!(told(&Host::new(&site, Transport::Rdma)), (with_key, false), "{mode}");
        assert_eq!(told(&named_host(&site, Transport::Rdma, KEYLESS_NQN)), (Some(without), true), "{mode}");
    }
    let psk = psk(KEY, 0, Standard, Names { host: HOST_NQN, subsystem: DISCOVERY_NQN });
    assert_eq!(told(&Tunnel::new(&site, psk).host), (Some(REQUIRED), false));
}

#[test]
fn a_first_key_and_its_removal_end_connections_and_a_new_key_ends_none() {
    let site = keyed_site("optional");
    configure(&site, "optional", "");
    let appliance = serve(&site);
    let host = Host { nqn: KEYLESS_NQN.into(), ..Host::new(&site, Transport::Tcp) };
    let psk = |key| psk(key, 1, Standard, Names { host: KEYLESS_NQN, subsystem: &nqn("scratch") });
    let secured = |key| Host { nqn: KEYLESS_NQN.into(), ..Tunnel::new(&site, psk(key)).host };
    let set_key = |verb, file| {
        run(&site, &format!("host {verb} {KEYLESS_NQN} --tls-key-file {}", site.path(file).display()))
    };
    let mut bystander = Host::new(&site, Transport::Tcp).connect("scratch");

    let clear = Transport::BOTH.map(|transport| Host { transport, ..host.clone() }.connect("scratch"));
    let mut disk = open_direct(&site, KEYLESS_NQN).unwrap();
    set_key("create", "key");
    assert_eq!(appliance.status()["connections"], 1, "they end before the reply");
    clear.into_iter().for_each(|mut controller| _ = controller.admin.ended());
    assert!(disk.read_at(&mut [0; BLOCK], 0).is_err());

    let mut controller = secured(KEY).connect("scratch");
    let mut queue = controller.io_queue();
    set_key("set", "other");
    prove_alive(&mut queue, 1);
    assert!(!client(site.address(4420), &psk(KEY)).status().unwrap().success());
    prove_alive(&mut secured(OTHER_KEY).connect("scratch").io_queue(), 1);

    run(&site, &format!("host set {KEYLESS_NQN} --no-tls-key"));
    queue.ended();
    expect_disconnect(&appliance, Transport::Tcp, "TLS key was added or removed");
    prove_alive(&mut host.connect("scratch").io_queue(), 1);
    prove_alive(&mut bystander.io_queue(), 1);
    for text in [site.log(), appliance.get("/api/v1/audit").to_string()] {
        assert!(!text.contains(&KEY[16..40]) && !text.contains(&OTHER_KEY[16..40]));
    }
}

#[test]
fn a_listener_that_comes_to_require_tls_keeps_no_connection_in_the_clear() {
    let site = keyed_site("optional");
    let _appliance = serve(&site);
    let mut controller = named_host(&site, Transport::Tcp, KEYLESS_NQN).connect("scratch");
    let mut queue = controller.io_queue();
    configure(&site, "required", "tls_key_file = 'key'");
    reload(&site);
    queue.ended();
    controller.admin.ended();
}

#[test]
fn a_connection_outlives_the_control_process_that_made_its_handshake() {
    let site = keyed_site("required");
    let appliance = serve(&site);
    let mut controller = Tunnel::new(&site, usual_psk()).host.connect("scratch");
    let mut queue = controller.io_queue();
    appliance.crash("control");
    prove_alive(&mut queue, 1);
    prove_alive(&mut controller.io_queue(), 1);
}

#[test]
fn a_handshake_with_a_replaced_key_leads_to_no_queue() {
    let site = keyed_site("required");
    let _appliance = serve(&site);
    let host = Tunnel::new(&site, usual_psk()).host;
    let mut controller = host.connect("scratch");
    let held = [(0, CONTROLLER_DYNAMIC), (1, controller.id)]
        .map(|(queue_id, id)| (host.open(queue_id), host.connect_command(&nqn("scratch"), queue_id, id)));
    configure(&site, "required", "tls_key_file = 'other'");
    reload(&site);
    for (mut queue, command) in held {
        assert_eq!(queue.connect(command).status, Status::CONNECT_INVALID_HOST);
    }
    expect_in_log(&site, "its TLS key was replaced");
    controller.keep_alive();
}
