//! Changes while hosts are connected.

use std::fs;
use std::net::TcpStream;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use rocewell_wire::nvme::event::{self, AsyncEvent};
use rocewell_wire::nvme::identify::{self, cns};
use rocewell_wire::nvme::log::page;
use rocewell_wire::nvme::{NSID_ALL, Status, feature};

use support::disk::{DiskState, with_disk};
use support::operator::*;

fn blocks(controller: &mut Controller, nsid: u32) -> u64 {
    controller.identify::<identify::Namespace>(cns::NAMESPACE, nsid).nsze.get()
}

/// Makes the change, of which each controller must be told that this namespace, and no other, has changed.
#[track_caller]
fn announced(controllers: &mut [Controller], nsid: u32, change: impl FnOnce() -> Value) {
    let ask = |controller: &mut Controller| {
        controller.set_feature(feature::ASYNC_EVENT_CONFIGURATION, event::ENABLE_NAMESPACE_CHANGED).ok();
        controller.request_event()
    };
    let requests: Vec<_> = controllers.iter_mut().map(ask).collect();
    change();
    for (controller, request) in controllers.iter_mut().zip(requests) {
        assert_eq!(controller.admin.wait(request).ok().result, AsyncEvent::NAMESPACE_CHANGED.result());
        let changed: [u32; 1024] = controller.log(page::CHANGED_NAMESPACES, NSID_ALL, 0);
        assert_eq!(changed[..2], [nsid, 0]);
    }
}

fn connect_both(site: &Site) -> [Controller; 2] {
    Transport::BOTH.map(|transport| Host::new(site, transport).connect("e"))
}

/// Runs `background` over and over, from before `work` until after it.
fn meanwhile(mut background: impl FnMut() + Send, work: impl FnOnce()) {
    struct End<'a>(&'a AtomicBool);

    impl Drop for End<'_> {
        fn drop(&mut self) {
            self.0.store(true, Ordering::Relaxed);
        }
    }

    let has_ended = AtomicBool::new(false);
    background();
    thread::scope(|scope| {
        let _end = End(&has_ended);
        scope.spawn(|| {
            while !has_ended.load(Ordering::Relaxed) {
                background();
            }
            background();
        });
        work();
    });
}

#[test]
fn connected_hosts_are_told_of_namespaces_that_come_and_go() {
    let site = site(&[]);
    let _appliance = serve(&site);
    create_volume(&site, "a", "ram");
    create_volume(&site, "b", "file");
    create_export(&site, &["a"]);
    let mut controllers = connect_both(&site);
    let mut queues = controllers.each_mut().map(Controller::io_queue);

    announced(&mut controllers, 2, || done(&site, "PUT exports/e/volumes/b", NONE));
    queues[0].write(2, 0, &pattern(1, BLOCK)).ok();
    assert!(queues[1].read(2, 0, 1) == pattern(1, BLOCK));

    let swap = json!({ "volumes": [{ "name": "b", "nsid": 1 }] });
    refused(&site, "PATCH exports/e", swap, (400, "volumes[0]", "hosts know NSID 1"));
    announced(&mut controllers, 1, || done(&site, "DELETE exports/e/volumes/a", NONE));
    assert_eq!(controllers[0].active_namespaces(), [2]);
    assert_eq!(queues[1].write(1, 0, &pattern(2, BLOCK)).status.cause(), Status::INVALID_NAMESPACE);
}

#[test]
fn a_volume_grows_twice_under_io_on_every_path_and_never_shrinks() {
    for backend in ["ram", "file"] {
        let site = site(&[]);
        let appliance = serve(&site);
        let uuid = create_volume(&site, "a", backend)["uuid"].take();
        create_export(&site, &["a"]);
        let mut controllers = connect_both(&site);
        let (mut busy, mut seed) = (controllers.each_mut().map(Controller::io_queue), 0);
        let load = || {
            seed += 1;
            busy[seed % 2].write(1, 0, &pattern(seed as u64, 4 * BLOCK)).ok();
            assert!(busy[1 - seed % 2].read(1, 0, 4) == pattern(seed as u64, 4 * BLOCK));
        };
        meanwhile(load, || {
            for (old, new) in [(MIB, 3 * MIB), (3 * MIB, 8 * MIB)] {
                announced(&mut controllers, 1, || done(&site, "PATCH volumes/a", json!({ "size": new })));
                for controller in &mut controllers {
                    assert_eq!(blocks(controller, 1), new / BLOCK as u64);
                    let (mut queue, across_the_old_end) = (controller.io_queue(), old / BLOCK as u64 - 1);
                    queue.write(1, across_the_old_end, &pattern(old, 2 * BLOCK)).ok();
                    assert!(queue.read(1, across_the_old_end, 2) == pattern(old, 2 * BLOCK));
                    assert!(queue.read(1, new / BLOCK as u64 - 1, 1) == [0; BLOCK]);
                }
            }
            refused(&site, "PATCH volumes/a", json!({ "size": "2MiB" }), (400, "size", "never shrinks"));
        });

        appliance.crash("dataplane");
        let volume = done(&site, "GET volumes/a", NONE);
        assert_eq!((&volume["size"], &volume["uuid"]), (&json!(8 * MIB), &uuid));
        let mut controller = Host::new(&site, Transport::Tcp).connect("e");
        assert!(controller.io_queue().read(1, 3 * MIB / BLOCK as u64 - 1, 2) == pattern(3 * MIB, 2 * BLOCK));
    }
}

#[test]
fn growing_and_deleting_together_leaves_nothing_behind() {
    let site = site(&[]);
    let appliance = serve(&site);
    let dataplane = appliance.pid("dataplane");
    for backend in ["ram", "file"].repeat(3) {
        assert_eq!(create_volume(&site, "a", backend)["size"], MIB);
        thread::scope(|scope| {
            scope.spawn(|| {
                assert!(matches!(send(&site, "PATCH volumes/a", json!({ "size": "4MiB" })).0, 200 | 404))
            });
            done(&site, "DELETE volumes/a?delete_file=true", NONE);
        });
        assert_eq!(done(&site, "GET volumes", NONE), json!([]));
        assert_eq!(fs::read_dir(site.path("data")).unwrap().count(), 0);
    }
    assert_eq!(appliance.pid("dataplane"), dataplane);
}

#[test]
fn a_connect_during_changes_succeeds() {
    let site = site(&[]);
    let _appliance = serve(&site);
    create_volume(&site, "a", "ram");
    create_export(&site, &["a"]);
    let visit =
        || connect_both(&site).iter_mut().for_each(|controller| drop(controller.io_queue().read(1, 0, 1)));
    meanwhile(visit, || {
        for backend in ["ram", "file"].repeat(4) {
            create_volume(&site, "b", backend);
            done(&site, "PUT exports/e/volumes/b", NONE);
            done(&site, "DELETE exports/e/volumes/b", NONE);
            done(&site, "DELETE volumes/b?delete_file=true", NONE);
        }
    });
}

#[test]
fn removing_a_stalled_volume_delays_no_keep_alive_and_waits_for_its_io() {
    with_disk(|disk| {
        let site = site(&[]);
        let _appliance = serve(&site);
        create_volume(&site, "a", "file");
        create_export(&site, &["a"]);
        let mut controller = Host::new(&site, Transport::Tcp).connect("e");
        let mut queue = controller.io_queue();
        disk.set(DiskState::Stalled);
        let write = queue.start_write(1, 0, &pattern(1, BLOCK));
        disk.wait_for_stalled_call();

        done(&site, "DELETE exports/e/volumes/a", NONE);
        thread::scope(|scope| {
            let deletion = scope.spawn(|| send(&site, "DELETE volumes/a", NONE).0);
            wait_for("the volume to go", || (send(&site, "GET volumes/a", NONE).0 == 404).then_some(()));
            controller.keep_alive();
            assert_eq!(controller.active_namespaces(), [0; 0]);
            create_volume(&site, "b", "ram");
            let has_waited = !deletion.is_finished();
            disk.set(DiskState::Working);
            assert_eq!((has_waited, deletion.join().unwrap()), (true, 204));
        });
        assert_eq!(queue.wait(write).status.cause(), Status::INVALID_NAMESPACE);
        assert!(fs::read(site.path("data/a.img")).unwrap().starts_with(&pattern(1, BLOCK)));
        assert_eq!(done(&site, "GET disconnects", NONE), json!([]));
    });
}

#[test]
fn a_removed_host_is_cut_off_before_the_reply_and_others_go_on() {
    const OTHER: &str = "nqn.2026-12.com.example:other";
    let site = site(&[]);
    let _appliance = serve(&site);
    create_volume(&site, "a", "ram");
    done(&site, "POST exports", json!({ "name": "e", "volumes": ["a"], "hosts": [OTHER] }));
    let mut other = Host { nqn: OTHER.into(), ..Host::new(&site, Transport::Tcp) }.connect("e");
    let mut others_queue = other.io_queue();
    for (removal, body) in [
        (format!("DELETE hosts/{HOST_NQN}"), NONE),
        (format!("DELETE exports/e/hosts/{HOST_NQN}"), NONE),
        ("PATCH exports/e".to_owned(), json!({ "hosts": [OTHER] })),
    ] {
        done(&site, &format!("PUT exports/e/hosts/{HOST_NQN}"), NONE);
        let mut controllers = connect_both(&site);
        let mut queues = controllers.each_mut().map(Controller::io_queue);
        queues
            .iter_mut()
            .for_each(|queue| (0..32).for_each(|lba| _ = queue.start_write(1, lba, &[1; BLOCK])));

        done(&site, &removal, body);
        let connections = done(&site, "GET connections", NONE);
        assert!(connections.as_array().unwrap().iter().all(|each| each["host"] == OTHER), "{connections}");
        let latest = done(&site, "GET disconnects", NONE)[0].take();
        assert!(
            latest["host"] == HOST_NQN && latest["reason"].to_string().contains("no longer offered"),
            "{latest}"
        );
        for (queue, controller) in queues.iter_mut().zip(&controllers) {
            queue.start_write(1, 100, &[1; BLOCK]);
            queue.ended();
            let refusal = controller.host.try_connect(&nqn("e")).unwrap_err();
            assert_eq!(refusal.status, Status::CONNECT_INVALID_HOST);
        }
        assert!(others_queue.read(1, 100, 1) == [0; BLOCK]);
    }
}

#[test]
fn a_dropped_connection_is_gone_at_the_reply_and_the_reason_is_kept() {
    let site = site(&[SCRATCH]);
    let _appliance = serve(&site);
    for transport in Transport::BOTH {
        let mut controller = Host::new(&site, transport).connect("scratch");
        let mut queue = controller.io_queue();
        let id = wait_for("the queue", || {
            let all = done(&site, "GET connections", NONE);
            all.as_array()?.iter().find(|each| each["queue"] == 1 && each["host"] == HOST_NQN)?["id"].as_u64()
        });
        done(&site, &format!("DELETE connections/{id}"), NONE);
        assert_eq!(send(&site, &format!("GET connections/{id}"), NONE).0, 404);
        assert!(done(&site, "GET disconnects", NONE).to_string().contains("an operator dropped it"));
        queue.ended();
        controller.keep_alive();
    }
}

#[test]
fn listeners_come_move_and_go() {
    let site = site(&[SCRATCH]);
    let appliance = serve(&site);
    for transport in Transport::BOTH {
        let host = |port| Host { address: site.address(port), ..Host::new(&site, transport) };
        let protocol = format!("nvme-{}", transport.name());
        let new = json!({ "name": "new", "protocol": protocol, "address": site.address(4421) });
        assert_eq!(done(&site, "POST listeners", new)["state"], "listening");
        host(4421).connect("scratch");
        assert_eq!(
            done(&site, "PATCH listeners/new", json!({ "address": site.address(4422) }))["state"],
            "listening"
        );
        appliance.crash("control");
        let (mut leaving, mut staying) = (host(4422).connect("scratch"), host(4420).connect("scratch"));

        done(&site, "DELETE listeners/new", NONE);
        assert!(!done(&site, "GET connections", NONE).to_string().contains("\"new\""));
        leaving.admin.ended();
        staying.keep_alive();
    }
    for port in [4421, 4422] {
        wait_for("the port to close", || TcpStream::connect(site.address(port)).err());
    }
}

#[test]
fn a_listener_that_changes_and_keeps_its_address_refuses_nobody_meanwhile() {
    let site = site(&[SCRATCH]);
    let _appliance = serve(&site);
    let address = site.address(4421);
    done(&site, "POST listeners", json!({ "name": "new", "protocol": "nvme-tcp", "address": address }));
    let connect = || drop(TcpStream::connect(address).unwrap());
    for dscp in 1..10 {
        thread::scope(|scope| {
            let change = scope.spawn(|| done(&site, "PATCH listeners/new", json!({ "dscp": dscp })));
            for _ in (0..200).take_while(|_| !change.is_finished()) {
                connect();
                thread::sleep(std::time::Duration::from_millis(1));
            }
            assert_eq!(change.join().unwrap()["state"], "listening");
        });
    }
}
