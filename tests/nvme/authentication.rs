//! DH-HMAC-CHAP: what a host gets before it, and how keys change. The guest scenario tries it against Linux.

use std::fs;

use rocewell_auth::{AuthError, FailureReason, Key, Keys, Names, prove};
use rocewell_wire::nvme::fabrics::{
    Authentication, CONNECT_AUTHENTICATION_REQUIRED, CONTROLLER_DYNAMIC, Property,
};
use rocewell_wire::nvme::property::{self, Configuration};

use support::nvme::*;

const DIRECT: &str = "[[listener]]\nname = 'direct'\nprotocol = 'direct'\naddress = '{ip}:4430'\n";

/// Also leaves it in a file of the site's.
fn new_key(site: &Site, file: &str) -> Key {
    let key = Key::random();
    fs::write(site.path(file), format!("{}\n", serde_json::json!(key).as_str().unwrap())).unwrap();
    key
}

fn one_way(host: Key) -> Keys {
    Keys { host, controller: None }
}

/// A site whose config file gives the scripted host this key.
fn keyed_site() -> (Site, Keys) {
    let site = site(&[]);
    let host = format!("[[host]]\nnqn = '{}'\nsecret_file = 'key'\n", Host::new(&site, Transport::Tcp).nqn);
    site.configure(&[RDMA_LISTENER, TCP_LISTENER, SCRATCH, &host]);
    let keys = one_way(new_key(&site, "key"));
    (site, keys)
}

/// Returns the controller's id too.
fn connect_unauthenticated(host: &Host, queue_id: u16, controller: u16) -> (Queue, u16) {
    let mut queue = host.open(queue_id);
    let result = queue.connect(host.connect_command(&nqn("scratch"), queue_id, controller)).ok().result;
    assert_ne!(result & CONNECT_AUTHENTICATION_REQUIRED, 0);
    (queue, result as u16)
}

fn authenticate(queue: &mut Queue, host: &Host, keys: &Keys) -> Result<(), AuthError> {
    prove(keys, Names { host: &host.nqn, subsystem: &nqn("scratch") }, |message, is_reply_due| {
        queue
            .run(Authentication { is_send: true, length: message.len() as u32 }.command(), Data::Out(message))
            .ok();
        let receive = Authentication { is_send: false, length: 4096 }.command();
        Ok(if is_reply_due { queue.run(receive, Data::In(4096)).ok().data } else { Vec::new() })
    })
}

fn enable(admin: &mut Queue) -> Status {
    admin.run(Property::set(property::CC, Configuration::ENABLED.0), Data::None).status
}

/// The admin queue, the controller's id, and an I/O queue.
fn log_in(host: &Host, keys: &Keys) -> (Queue, u16, Queue) {
    let (mut admin, id) = connect_unauthenticated(host, 0, CONTROLLER_DYNAMIC);
    authenticate(&mut admin, host, keys).unwrap();
    assert_eq!(enable(&mut admin), Status::SUCCESS);
    let (mut queue, _) = connect_unauthenticated(host, 1, id);
    authenticate(&mut queue, host, keys).unwrap();
    (admin, id, queue)
}

#[track_caller]
fn expect_nothing_for(queue: &mut Queue) {
    for (command, data) in [
        (Property::get(property::CAP, Property::EIGHT_BYTES), Data::None),
        (Property::set(property::CC, Configuration::ENABLED.0), Data::None),
        (Command::identify(1, 0), Data::In(4096)),
        (Command::new(admin::KEEP_ALIVE, 0), Data::None),
        (Command::io(nvm::READ, 1, 0, 1), Data::In(BLOCK)),
        (Command::io(nvm::WRITE, 1, 0, 1), Data::InCapsule(&[1; BLOCK])),
    ] {
        assert_eq!(queue.run(command, data).status, Status::AUTHENTICATION_REQUIRED.do_not_retry());
    }
}

#[test]
fn no_command_gets_anything_before_authentication_or_after_a_wrong_key() {
    let (site, keys) = keyed_site();
    let appliance = serve(&site);
    for host in Transport::BOTH.map(|transport| Host::new(&site, transport)) {
        let (mut admin, id) = connect_unauthenticated(&host, 0, CONTROLLER_DYNAMIC);
        expect_nothing_for(&mut admin);
        let early = host.open(1).connect(host.connect_command(&nqn("scratch"), 1, id));
        assert_eq!(early.status, Status::COMMAND_SEQUENCE_ERROR);
        assert_eq!(
            authenticate(&mut admin, &host, &one_way(Key::random())),
            Err(AuthError::Refused(FailureReason::Key))
        );
        assert_eq!(authenticate(&mut admin, &host, &keys), Err(AuthError::Refused(FailureReason::Order)));
        expect_nothing_for(&mut admin);

        let (_admin, _, mut queue) = log_in(&host, &keys);
        assert!(is_zero(&queue.read(1, 0, 1)));
        prove_alive(&mut queue, 1);
        assert_eq!(host.discover().discovery_log().1.len(), 2);
    }
    assert!(site.log().contains("host refused: a key is wrong"));
    assert!(
        !format!("{}{}{}", site.log(), appliance.status(), appliance.get("/api/v1/hosts")).contains("DHHC")
    );
}

#[test]
fn an_unauthenticated_queue_neither_uses_a_controller_nor_takes_a_place_in_it_and_is_closed_in_time() {
    let (site, keys) = keyed_site();
    let appliance = serve(&site);
    let unauthenticated = Transport::BOTH.map(|transport| {
        let host = Host::new(&site, transport);
        let (admin, id, _) = log_in(&host, &keys);
        let (mut pending, _) = connect_unauthenticated(&host, 2, id);
        expect_nothing_for(&mut pending);
        let (mut queue, _) = connect_unauthenticated(&host, 2, id);
        authenticate(&mut queue, &host, &keys).unwrap();
        (admin, queue, pending)
    });
    for (transport, (_admin, mut queue, mut pending)) in Transport::BOTH.into_iter().zip(unauthenticated) {
        pending.ended();
        expect_disconnect(&appliance, transport, "did not authenticate");
        prove_alive(&mut queue, 1);
    }
}

#[test]
fn a_reload_changes_a_key_and_connected_hosts_stay() {
    let (site, old) = keyed_site();
    let appliance = serve(&site);
    let host = Host::new(&site, Transport::Tcp);
    let (mut admin, _, mut queue) = log_in(&host, &old);
    fs::write(site.path("key"), "DHHC-1:00:c2VjcmV0:").unwrap();
    let said = refusal(site.admin(&["reload"]));
    assert!(said.contains("a key has 32, 48 or 64 bytes") && !said.contains("c2VjcmV0"), "{said}");
    log_in(&host, &old);

    // A control that starts now has the key that was last accepted.
    appliance.crash("control");
    log_in(&host, &old);
    let is_refused =
        || authenticate(&mut connect_unauthenticated(&host, 0, CONTROLLER_DYNAMIC).0, &host, &old).is_err();

    let new = one_way(new_key(&site, "key"));
    assert!(site.admin(&["reload"]).status.success() && is_refused());
    prove_alive(&mut queue, 1);
    authenticate(&mut admin, &host, &new).unwrap();
    authenticate(&mut queue, &host, &new).unwrap();
    prove_alive(&mut queue, 1);
}

#[test]
fn every_protocol_takes_the_same_keys_which_the_api_sets_and_a_first_key_cuts_the_host_off() {
    let site = site(&[DIRECT, SCRATCH]);
    let appliance = serve(&site);
    let host = Host::new(&site, Transport::Tcp);
    for file in ["host", "controller", "wrong"] {
        new_key(&site, file);
    }
    let flags = |files: &[&str]| {
        let named = ["--secret-file", "--controller-secret-file"].into_iter().zip(files);
        Vec::from_iter(named.map(|(flag, file)| format!("{flag}={}", site.path(file).display())))
    };
    let change = |action: &str, flags: &[String]| {
        let output = site.admin(&Vec::from_iter(
            ["host", action, &host.nqn].into_iter().chain(flags.iter().map(String::as_str)),
        ));
        assert!(output.status.success(), "{output:?}");
        String::from_utf8(output.stdout).unwrap()
    };
    let (direct, rpc) =
        (format!("direct://{}/scratch", site.address(4430)), format!("rpc://{}", site.address(4430)));
    let expect = |files: &[&str], cause: Option<&str>| {
        for url in [&site.url("tcp", "scratch"), &site.url("rdma", "scratch"), &direct, &rpc] {
            let mut bench = rocewell();
            bench.args(["bench", url, "--seconds=0.05", "--hostnqn", &host.nqn]).args(flags(files));
            let output = bench.output().unwrap();
            match cause {
                None => assert!(output.status.success(), "{url}: {output:?}"),
                Some(cause) => assert!(refusal(output.clone()).contains(cause), "{url}: {output:?}"),
            }
        }
    };
    expect(&["host"], None);
    expect(&["host", "controller"], Some("did not prove"));

    let mut before = host.connect("scratch");
    let options = rocewell::block::Options::new().host(&host.nqn);
    let mut disk = rocewell::block::Disk::open_with(&direct, &options).unwrap();
    let options = rocewell::messaging::Options::new().host(&host.nqn);
    let memory = rocewell::Memory::new(MIB).unwrap();
    let mut worker = rocewell::messaging::Worker::open(site.ip.into(), &memory, &options).unwrap();
    worker.dial(&rpc).unwrap();
    assert!(change("create", &flags(&["host"])).contains("one-way"));
    assert_eq!(appliance.get("/api/v1/hosts")[0]["connections"], 0);
    before.admin.ended();
    assert!(disk.read_at(&mut [0; BLOCK], 0).is_err());
    expect(&[], Some("key"));
    expect(&["wrong"], Some("a key is wrong"));
    expect(&["host", "controller"], Some("a key is wrong"));

    assert!(change("set", &flags(&["host", "controller"])).contains("two-way"));
    appliance.stop();
    let _appliance = serve(&site);
    expect(&["host"], None);
    expect(&["host", "controller"], None);
    expect(&["host", "wrong"], Some("did not prove"));
    assert!(change("set", &["--no-secret".into()]).contains("none"));
    expect(&[], None);
}

#[test]
fn a_proof_for_one_host_is_none_for_another() {
    use std::io::{Read, Write};

    use support::direct::client::{ControlChannel, HELLO, counted, hello, word, words};

    const AUTHENTICATE: u32 = 261;
    let names = ["nqn.2026-12.com.example:a", "nqn.2026-12.com.example:b"];
    let table = |name, file| {
        format!("[[host]]\nnqn = '{name}'\nsecret_file = '{file}'\ncontroller_secret_file = 'ours'\n")
    };
    let site = site(&[DIRECT, SCRATCH, &table(names[0], "a"), &table(names[1], "b")]);
    let keys = Keys { host: new_key(&site, "a"), controller: Some(new_key(&site, "ours")) };
    new_key(&site, "b");
    let _appliance = serve(&site);
    // The last message, which proves nothing, and the hello are each sent under either name.
    for (last, greeter) in [(0, 0), (0, 1), (1, 1)] {
        let mut line = ControlChannel::open(&site);
        let proved =
            prove::<Box<dyn std::error::Error>>(&keys, Names::direct(names[0]), |message, is_reply_due| {
                let host = names[if is_reply_due { 0 } else { last }];
                let reply = line.call(AUTHENTICATE, &[counted(host.as_bytes()), counted(message)].concat());
                Ok(reply.map_err(|(_, text)| text)?[4..].to_vec())
            });
        // After a refusal the target has closed the connection.
        _ = line
            .stream
            .write_all(&counted(&[words(&[HELLO, 0, 0]), hello(0, 0, "scratch", names[greeter])].concat()));
        let mut reply = [0; 8];
        let welcome = line.stream.read_exact(&mut reply).map_err(drop);
        let welcome = welcome.and_then(|()| (word(&reply, 4) == HELLO + 1).then_some(()).ok_or(()));
        assert_eq!((proved.is_ok(), welcome.is_ok()), (last == 0, greeter == 0));
    }
}
