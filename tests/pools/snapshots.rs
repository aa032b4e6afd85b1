//! A snapshot's life, in a pool and beside a file, and where there is none to be had.

use rocewell_wire::nvme::opcode::nvm;

use crate::common::*;

fn of(volume: &str) -> Value {
    json!({ "name": "s", "volume": volume })
}

#[test]
fn a_snapshot_never_changes_and_outlives_its_source() {
    for kind in [Kind::Xfs, Kind::Btrfs] {
        on(kind, &[&pool("p")], |site, _| {
            let appliance = start(site);
            create(site, "db", 4 * MIB);
            let mut drive = Drive::open(site, "db");
            let (data, taken) = (drive.fill(1), snapshot(site, "s", "db"));
            let told =
                ["volume", "pool", "state", "size", "allocated", "block_size"].map(|field| &taken[field]);
            assert_eq!(json!(told), json!(["db", "p", "ready", 4 * MIB, 4 * MIB, 4096]));
            assert!(taken["pause_seconds"].as_f64() > Some(0.0) && taken["created"].as_str() > Some("2020"));

            drive.write(0, &content(2, MIB));
            drive.queue.run(drive.command(nvm::WRITE_ZEROES, MIB, MIB as usize), Data::None).ok();
            support::nvme::deallocate(&mut drive.queue, 1, &[(512, 256)]).ok();
            done(site, "PATCH volumes/db", json!({ "size": 8 * MIB }));
            delete_exported(site, "db");
            create(site, "db", MIB);
            Drive::open(site, "db").fill(3);
            appliance.kill();

            let _appliance = start(site);
            assert_eq!(get(site, "snapshots"), json!([taken]));
            clone(site, "copy", "s");
            delete(site, "snapshots/s");
            assert!(read(site, "copy") == data);
            assert_eq!(files(&site.path(POOL)), files_of(&["volumes/db", "volumes/copy"]));
        });
    }
}

#[test]
fn a_repeat_differs_from_a_clash_and_only_labels_change() {
    on(Kind::Xfs, &[&pool("p"), &pool("q")], |site, _| {
        let appliance = start(site);
        for (name, pool) in [("a", "p"), ("b", "q")] {
            done(site, "POST volumes", json!({ "name": name, "pool": pool, "size": MIB }));
        }
        let data = Drive::open(site, "a").fill(1);
        assert_eq!(send(site, "PUT snapshots/s", of("a")).0, 201);
        Drive::open(site, "a").fill(2);
        assert_eq!(send(site, "PUT snapshots/s", get(site, "snapshots/s")).0, 200);
        expect_refusal(site, "POST snapshots", of("a"), "exists", "");
        for request in ["POST snapshots", "PUT snapshots/s", "PATCH snapshots/s"] {
            expect_refusal(site, request, of("b"), "clash", "");
        }
        snapshot(site, "t", "b");
        done(site, "PATCH snapshots/s", json!({ "labels": { "keep": "yes" } }));
        appliance.kill();

        let _appliance = start(site);
        for (query, name) in [("label=keep=yes", "s"), ("volume=b", "t"), ("pool=p", "s")] {
            assert_eq!(names(&get(site, &format!("snapshots?{query}"))), [name]);
        }
        assert!(image(&get(site, "snapshots/s")) == data);
    });
}

#[test]
fn a_file_outside_any_pool_has_its_snapshots_beside_it() {
    on(Kind::Xfs, &[], |site, _| {
        let appliance = start(site);
        create_volume(site, "db", "file");
        let data = Drive::open(site, "db").fill(1);
        // The directory goes with its last snapshot, which the next must not trip over.
        for _ in 0..10 {
            snapshot(site, "s", "db");
            delete(site, "snapshots/s");
        }
        wait_for("the directory to go", || (files(&site.path("data")) == ["db.img"]).then_some(()));

        let taken = snapshot(site, "s", "db");
        assert_eq!(taken["pool"], NONE);
        assert_eq!(files(&site.path("data/db.img.snapshots")), files_of(&["snapshots/s"]));
        Drive::open(site, "db").fill(2);
        roll_back(site, "db", "s");
        assert!(read(site, "db") == data);
        let body = json!({ "name": "raw", "backend": "file", "path": taken["stored_at"] });
        expect_refusal(site, "POST volumes", body, "invalid", "own files");
        delete(site, "exports/db");
        delete(site, "volumes/db?delete_file=true");
        appliance.kill();

        let _appliance = start(site);
        expect_refusal(
            site,
            "POST volumes",
            json!({ "name": "copy", "from_snapshot": "s" }),
            "invalid",
            "no pool",
        );
        done(site, "POST pools", json!({ "name": "p", "path": "p" }));
        clone(site, "copy", "s");
        delete(site, "snapshots/s");
        assert!(read(site, "copy") == data);
        wait_for("the directory to go", || (!site.path("data/db.img.snapshots").exists()).then_some(()));
    });
}

#[test]
fn a_foreign_directory_beside_a_file_is_left_alone() {
    on(Kind::Xfs, &[], |site, _| {
        let _appliance = start(site);
        create_volume(site, "db", "file");
        shell(site, "mkdir data/db.img.snapshots && echo theirs >data/db.img.snapshots/monday");
        let (status, answer) = send(site, "POST snapshots", of("db"));
        assert!(status == 409 && answer["error"].as_str().unwrap().contains("move that away"), "{answer}");
        expect_ok(site);
        assert_eq!(files(&site.path("data/db.img.snapshots")), ["monday"]);
    });
}

#[test]
fn what_has_no_snapshots_says_what_does() {
    on(Kind::Ext4, &[&pool("p")], |site, _| {
        shell(site, "truncate --size 1M device.img");
        let device = Device::attach(site);
        let table = format!("[[volume]]\nname = 'device'\nbackend = 'file'\npath = '{}'\n", device.0);
        configure(site, &[&pool("p"), &table]);
        let _appliance = start(site);
        create(site, "pooled", MIB);
        for backend in ["file", "ram", "null"] {
            create_volume(site, backend, backend);
        }
        let before = files(&site.path("data"));
        for volume in ["pooled", "file", "ram", "null", "device"] {
            expect_refusal(site, "POST snapshots", of(volume), "unsupported", "XFS");
            let body = json!({ "name": "copy", "from_volume": volume });
            expect_refusal(site, "POST volumes", body, "unsupported", "XFS");
        }
        expect_refusal(site, "POST snapshots", of("absent"), "invalid", "no volume \"absent\"");
        assert_eq!(files(&site.path("data")), before);
        expect_ok(site);
    });
}

/// A loop device, which is detached when its last user has gone.
struct Device(String, #[expect(dead_code, reason = "it is only held")] fs::File);

impl Device {
    fn attach(site: &Site) -> Self {
        shell(site, "PATH=$PATH:/usr/sbin:/sbin losetup --find --show device.img >device");
        let path = fs::read_to_string(site.path("device")).unwrap().trim().to_owned();
        let held = fs::File::open(&path).unwrap();
        shell(site, &format!("PATH=$PATH:/usr/sbin:/sbin losetup --detach {path}"));
        Self(path, held)
    }
}

#[test]
fn a_damaged_snapshot_is_a_problem_and_is_neither_cloned_nor_rolled_back_to() {
    on(Kind::Xfs, &[&pool("p")], |site, _| {
        let appliance = start(site);
        create(site, "db", MIB);
        Drive::open(site, "db").fill(1);
        for name in ["cut", "garbled", "whole"] {
            snapshot(site, name, "db");
        }
        let data = Drive::open(site, "db").fill(2);
        shell(site, &format!("cd {POOL}/snapshots; truncate --size 4K cut/data; echo >garbled/record.json"));
        when(site, "connections", |all| length(all) == 0);
        for name in ["cut", "garbled"] {
            assert!(send(site, "POST volumes/db/rollback", json!({ "snapshot": name })).0 >= 400);
            assert!(send(site, "POST volumes", json!({ "name": "copy", "from_snapshot": name })).0 >= 400);
        }
        appliance.stop();
        let _appliance = start(site);
        expect_problem(site, "pool p", "restore that");
        assert_eq!(names(&get(site, "snapshots")), ["whole"]);
        assert!(read(site, "db") == data);
        let entries = ["volumes/db", "snapshots/cut", "snapshots/garbled", "snapshots/whole"];
        assert_eq!(files(&site.path(POOL)), files_of(&entries));
    });
}
