//! Giving a volume the data of one of its snapshots.

use std::thread;

use rocewell::block::Disk;
use rocewell_wire::nvme::Status;
use rocewell_wire::nvme::opcode::nvm;
use support::direct::every_url;
use support::steps::with_steps;

use crate::common::*;

const ROLLBACK: &str = "POST volumes/db/rollback";

fn to(snapshot: &str) -> Value {
    json!({ "snapshot": snapshot })
}

#[test]
fn it_goes_back_and_forth_and_keeps_the_identity_and_the_size() {
    // The second size ends within one of the filesystem's blocks.
    for (kind, block_size, size) in
        [(Kind::Xfs, 4096, MIB), (Kind::Xfs, 512, MIB + 512), (Kind::Btrfs, 512, MIB + 512)]
    {
        on(kind, &[&pool("p")], |site, _| {
            let appliance = start(site);
            let fields = json!({ "name": "db", "size": size, "block_size": block_size, "write_cache": true });
            let made = done(site, "POST volumes", fields);
            snapshot(site, "empty", "db");
            let (nguid, small) = (Drive::open(site, "db").nguid, Drive::open(site, "db").fill(1));
            snapshot(site, "small", "db");
            done(site, "PATCH volumes/db", json!({ "size": 3 * MIB }));
            let large = Drive::open(site, "db").fill(2);
            snapshot(site, "large", "db");

            for (name, data) in
                [("small", &small), ("large", &large), ("empty", &Vec::new()), ("small", &small)]
            {
                Drive::open(site, "db").fill(3);
                let answer = roll_back(site, "db", name);
                assert_eq!(
                    json!([answer["state"], answer["uuid"], answer["size"]]),
                    json!(["online", made["uuid"], 3 * MIB])
                );
                let mut drive = Drive::open(site, "db");
                assert!(
                    drive.nguid == nguid && drive.read_all() == padded(data, 3 * MIB),
                    "{kind:?}, {name}"
                );
            }
            appliance.stop();
            let _appliance = start(site);
            expect_ok(site);
            assert!(
                read(site, "db") == padded(&small, 3 * MIB) && image(&get(site, "snapshots/large")) == large
            );
        });
    }
}

#[test]
fn it_is_refused_while_a_host_is_connected_by_any_protocol_or_export() {
    with_pool(Kind::Xfs, |site, _| {
        create(site, "db", MIB);
        create(site, "other", MIB);
        snapshot(site, "s", "db");
        let data = Drive::open(site, "db").fill(1);
        for url in every_url(site, "db") {
            when(site, "connections", |all| length(all) == 0);
            let mut disk = Disk::open(&url).unwrap();
            expect_refusal(site, ROLLBACK, to("s"), "in_use", "export \"db\"");
            let mut found = vec![0; data.len()];
            disk.read_at(&mut found, 0).unwrap();
            assert!(found == data);
        }
        when(site, "connections", |all| length(all) == 0);
        let idle = Host::new(site, Transport::Tcp).connect("db");
        expect_refusal(site, ROLLBACK, to("s"), "in_use", "take the volume out");
        delete(site, "exports/db/volumes/db");
        let _others = (idle, Drive::open(site, "other"), Host::new(site, Transport::Tcp).discover());
        assert!(image(&done(site, ROLLBACK, to("s"))) == padded(&[], MIB));
    });
}

#[test]
fn it_takes_only_the_volumes_own_snapshots() {
    with_pool(Kind::Xfs, |site, _| {
        create(site, "db", MIB);
        snapshot(site, "of-the-earlier", "db");
        delete(site, "volumes/db");
        create(site, "db", MIB);
        let data = Drive::open(site, "db").fill(1);
        done(site, "POST volumes", json!({ "name": "fixed", "from_volume": "db", "read_only": true }));
        snapshot(site, "of-the-clone", "fixed");
        when(site, "connections", |all| length(all) == 0);
        for name in ["of-the-earlier", "of-the-clone"] {
            expect_refusal(site, ROLLBACK, to(name), "clash", "make a new volume from it");
        }
        expect_refusal(site, ROLLBACK, to("absent"), "invalid", "no snapshot");
        expect_refusal(site, "POST volumes/absent/rollback", to("of-the-clone"), "not_found", "");
        expect_refusal(site, "POST volumes/fixed/rollback", to("of-the-clone"), "conflict", "read-only");
        assert!(read(site, "db") == data);
    });
}

#[test]
fn a_host_that_connects_meanwhile_sees_no_mixture_even_if_control_dies() {
    with_steps(|steps| {
        on(Kind::Xfs, &[&pool("p")], |site, _| {
            let appliance = start(site);
            create(site, "db", MIB);
            let data = Drive::open(site, "db").fill(1);
            snapshot(site, "s", "db");
            Drive::open(site, "db").fill(2);
            when(site, "connections", |all| length(all) == 0);
            steps.hold(|step| step.call == "reflink");
            thread::scope(|scope| {
                scope.spawn(|| site.try_send(ROLLBACK, &to("s")));
                steps.wait_until_held();
                let mut controller = Host::new(site, Transport::Tcp).connect("db");
                let mut queue = controller.io_queue();
                let mut expect_withheld = || {
                    expect_state(site, "volumes/db", "rolling-back", "");
                    let read = rocewell_wire::nvme::Command::io(nvm::READ, 1, 0, 1);
                    assert_eq!(queue.run(read, Data::In(BLOCK)).status, Status::ANA_INACCESSIBLE);
                    assert_eq!(queue.write(1, 0, &[3; BLOCK]).status, Status::ANA_INACCESSIBLE);
                };
                expect_withheld();
                appliance.crash("control");
                expect_withheld();
                expect_refusal(site, "DELETE snapshots/s", NONE, "in_use", "being rolled back");
                steps.release(None);
                expect_state(site, "volumes/db", "online", "");
                wait_for("the namespace", || {
                    queue.write(1, 0, &[4; BLOCK]).status.is_success().then_some(())
                });
            });
            // Nothing is left to be repeated over the new write.
            appliance.kill();
            let _appliance = start(site);
            assert!(read(site, "db") == [&[4; BLOCK], &data[BLOCK..]].concat());
        });
    });
}
