//! What a pool says that it has, and what it admits.

use std::thread;

use rocewell_wire::nvme::Status;

use crate::common::*;

fn figure(site: &Site, field: &str) -> u64 {
    get(site, "pools/p")[field].as_u64().unwrap()
}

/// Any refusal must be for want of space.
fn is_admitted(site: &Site, request: &str, body: Value) -> bool {
    let (status, answer) = send(site, request, body);
    let is_refused = matches!(status, 400 | 409) && answer["error"].as_str().unwrap().contains("overcommit");
    assert!(matches!(status, 200 | 201) || is_refused, "{request}: {status} {answer}");
    !is_refused
}

fn in_pool(name: &str, pool: &str, bytes: u64) -> Value {
    json!({ "name": name, "pool": pool, "size": bytes })
}

fn plain(name: &str, bytes: u64) -> Value {
    json!({ "name": name, "backend": "file", "path": format!("{name}.img"), "size": bytes })
}

/// Takes all that is left, in ever smaller volumes.
fn exhaust(site: &Site, volume: impl Fn(&str, u64) -> Value) {
    for bytes in (0..8).rev().map(|power| MIB << power) {
        while is_admitted(site, "POST volumes", volume(&format!("v{}", fastrand::u32(..)), bytes)) {}
    }
}

/// Single blocks come first, here and there, as those cost a filesystem most.
fn write_every_block(site: &Site) {
    let volumes = names(&get(site, "volumes"));
    let mut drives = Vec::from_iter(volumes.iter().map(|name| Drive::open(site, name)));
    let data = content(9, MIB);
    for drive in &mut drives {
        (0..drive.size).step_by(100 * BLOCK).for_each(|offset| drive.write(offset, &data[..BLOCK]));
    }
    for drive in &mut drives {
        for offset in (0..drive.size).step_by(data.len()) {
            drive.write(offset, &data[..MIB.min(drive.size - offset) as usize]);
        }
    }
}

#[test]
fn the_figures_follow_volumes_writes_and_snapshots() {
    on(Kind::Xfs, &[&pool("p")], |site, disk| {
        let _appliance = start(site);
        let [capacity, used, available] = ["capacity", "used", "available"].map(|field| figure(site, field));
        assert!((capacity - used).abs_diff(disk.free()) < MIB && available < capacity - used);
        assert!(available > disk.free() / 10 * 9);
        let expect = |provisioned: u64, written: u64| {
            when(site, "pools/p", |pool| {
                let is_near = |field: &str, bytes: u64| pool[field].as_u64().unwrap().abs_diff(bytes) < MIB;
                pool["provisioned"] == provisioned * MIB
                    && is_near("available", available - provisioned * MIB)
                    && is_near("used", used + written * MIB)
            })
        };
        create(site, "db", 32 * MIB);
        expect(32, 0);
        let mut drive = Drive::open(site, "db");
        drive.write(0, &content(1, 8 * MIB));
        expect(32, 8);
        let taken = snapshot(site, "s", "db");
        assert_eq!(json!([taken["size"], taken["allocated"]]), json!([32 * MIB, 8 * MIB]));
        expect(40, 8);
        clone(site, "copy", "s");
        assert_eq!(expect(72, 8)["volumes"], 2);
        drive.write(0, &content(2, 4 * MIB));
        expect(72, 12);
        when(site, "volumes", |all| all.as_array().unwrap().iter().all(|it| it["allocated"] == 8 * MIB));
        delete(site, "volumes/copy");
        delete(site, "snapshots/s");
        expect(32, 8);

        let left = figure(site, "available") / MIB * MIB;
        expect_refusal(
            site,
            "POST volumes",
            in_pool("rest", "p", left + 2 * MIB),
            "no_space",
            "set overcommit",
        );
        create(site, "rest", left - MIB);
        expect_refusal(site, "PATCH volumes/db", json!({ "size": 36 * MIB }), "no_space", "set overcommit");
        expect_refusal(
            site,
            "POST snapshots",
            json!({ "name": "s", "volume": "db" }),
            "no_space",
            "available",
        );
        expect_refusal(
            site,
            "POST volumes",
            json!({ "name": "c", "from_volume": "db" }),
            "no_space",
            "available",
        );
        assert_eq!(get(site, "volumes/db")["size"], 32 * MIB);
        delete(site, "volumes/rest");
        create(site, "again", left - MIB);
    });
}

fn all_that_is_admitted_can_be_written(kind: Kind) {
    on(kind, &[&pool("p"), &pool("q")], |site, disk| {
        let (_appliance, free) = (start(site), disk.free());
        for body in [in_pool("a", "p", 12 * MIB), in_pool("b", "q", 12 * MIB), plain("c", 12 * MIB)] {
            let name = done(site, "POST volumes", body)["name"].as_str().unwrap().to_owned();
            Drive::open(site, &name).fill(1);
            if kind != Kind::Ext4 {
                snapshot(site, &name, &name);
                let source = if name == "a" { "from_volume" } else { "from_snapshot" };
                done(
                    site,
                    "POST volumes",
                    json!({ "name": format!("{name}-copy"), "pool": "q", source: name }),
                );
            }
        }
        exhaust(site, |name, bytes| in_pool(name, if fastrand::bool() { "p" } else { "q" }, bytes));
        write_every_block(site);
        assert!(disk.free() < free / 4, "only {} of {free} bytes could be used", free - disk.free());
        expect_ok(site);
        if kind != Kind::Ext4 {
            // All of its blocks are then shared again.
            roll_back(site, "a", "a");
            Drive::open(site, "a").fill(2);
        }
        for taken in get(site, "snapshots").as_array().unwrap() {
            assert!(image(taken) == content(1, 12 * MIB));
        }
    });
}

#[test]
fn all_that_is_admitted_can_be_written_on_xfs() {
    all_that_is_admitted_can_be_written(Kind::Xfs);
}

#[test]
fn all_that_is_admitted_can_be_written_on_btrfs() {
    all_that_is_admitted_can_be_written(Kind::Btrfs);
}

#[test]
fn all_that_is_admitted_can_be_written_on_ext4() {
    all_that_is_admitted_can_be_written(Kind::Ext4);
}

#[test]
fn requests_that_come_together_do_not_get_the_same_space() {
    on(Kind::Xfs, &[&pool("p"), &pool("q")], |site, _| {
        let _appliance = start(site);
        // Any one fits, and no two do.
        let bytes = figure(site, "available") / MIB * 2 / 3 * MIB;
        for _ in 0..8 {
            let bodies =
                [in_pool("a", "p", bytes), plain("b", bytes), in_pool("c", "q", bytes), plain("d", bytes)];
            thread::scope(|scope| {
                for body in bodies {
                    scope.spawn(|| is_admitted(site, "POST volumes", body));
                }
            });
            let admitted = names(&get(site, "volumes"));
            assert!(admitted.len() <= 1, "{admitted:?}");
            admitted.iter().for_each(|name| delete(site, &format!("volumes/{name}?delete_file=true")));
        }
        thread::scope(|scope| {
            for pool in ["p", "q", "p", "q"] {
                scope.spawn(move || exhaust(site, |name, bytes| in_pool(name, pool, bytes)));
            }
        });
        exhaust(site, plain);
        write_every_block(site);
    });
}

#[test]
fn a_plain_file_leaves_room_for_what_a_pool_holds_and_shares() {
    with_pool(Kind::Xfs, |site, _| {
        let third = figure(site, "available") / MIB / 3 * MIB;
        create(site, "db", third);
        Drive::open(site, "db").write(0, &content(1, third / MIB / 2 * MIB));
        clone(site, "copy", snapshot(site, "s", "db")["name"].as_str().unwrap());
        assert!(!is_admitted(site, "POST volumes", plain("file", third)));
        delete(site, "volumes/copy?keep_data=true");
        assert!(
            !is_admitted(site, "POST volumes", plain("file", third)),
            "an undeclared volume has lost its room"
        );
    });
}

#[test]
fn a_new_volume_of_the_file_leaves_room_for_what_opens_after_its_pool() {
    let old = [
        "[[volume]]\nname = 'old'\nbackend = 'file'\npath = 'data/old.img'\nsize = '150MiB'\n".to_owned(),
        pool("q") + "[[volume]]\nname = 'old'\npool = 'q'\nsize = '150MiB'\n",
    ];
    for old in old {
        on(Kind::Xfs, &[&pool("p"), &old], |site, _| {
            start(site).stop();
            configure(site, &[&pool("p"), &declared("new", "size = '150MiB'"), &old]);
            let _appliance = start(site);
            assert_eq!(get(site, "volumes/new")["state"], "offline");
            expect_problem(site, "volume new", "set overcommit");
            assert_eq!(get(site, "volumes/old")["state"], "online");
        });
    }
}

#[test]
fn subvolumes_of_one_btrfs_share_its_space() {
    on(Kind::Btrfs, &[&pool("p"), &pool("q")], |site, _| {
        shell(site, "for name in p q; do btrfs -q subvolume create data/$name; done");
        let _appliance = start(site);
        let bytes = figure(site, "available") / MIB * 2 / 3 * MIB;
        done(site, "POST volumes", in_pool("a", "p", bytes));
        assert!(!is_admitted(site, "POST volumes", in_pool("b", "q", bytes)));
        assert!(!is_admitted(site, "POST volumes", plain("c", bytes)));
    });
}

#[test]
fn with_overcommit_health_warns_before_a_write_fails_and_a_full_pool_can_be_cleared() {
    on(Kind::Xfs, &[&(pool("p") + "overcommit = true\n")], |site, disk| {
        let _appliance = start(site);
        create(site, "db", 1 << 30);
        let (mut drive, data) = (Drive::open(site, "db"), content(1, MIB));
        drive.write(0, &data);
        snapshot(site, "s", "db");
        assert_eq!(figure(site, "available"), 0);
        assert_eq!(get(site, "status")["health"], "ok");

        let (mut offsets, capacity) = ((0..).step_by(data.len()), figure(site, "capacity"));
        while disk.free() > capacity / 7 {
            drive.write(offsets.next().unwrap(), &data);
        }
        expect_problem(site, "pool p", "before writes fail");
        let failure =
            offsets.map(|offset| drive.try_write(offset, &content(2, MIB))).find(|it| !it.is_success());
        assert_eq!(failure, Some(Status::CAPACITY_EXCEEDED));

        // Whether or not there is room for its records, nothing is half made.
        let (status, answer) = send(site, "POST snapshots", json!({ "name": "t", "volume": "db" }));
        assert!(status == 201 || answer["code"] == "no_space", "{status} {answer}");
        send(site, "DELETE snapshots/t", NONE);
        drop(drive);
        roll_back(site, "db", "s");
        when(site, "pools/p", |pool| pool["used"].as_u64() < Some(capacity / 4));
        let mut drive = Drive::open(site, "db");
        drive.write(2 * MIB, &data);
        drive.size = 2 * MIB;
        assert!(drive.read_all() == padded(&data, 2 * MIB));
        assert_eq!(files(&site.path(POOL)), files_of(&["volumes/db", "snapshots/s"]));
    });
}

#[test]
fn without_overcommit_health_warns_when_other_files_take_what_was_promised() {
    on(Kind::Xfs, &[&pool("p")], |site, disk| {
        let _appliance = start(site);
        create(site, "db", disk.free() / MIB * 3 / 4 * MIB);
        shell(site, &format!("fallocate --length {} data/other", disk.free() / 2));
        expect_problem(site, "pool p", "before writes fail");
        expect_refusal(site, "POST volumes", in_pool("more", "p", MIB), "no_space", "");
        fs::remove_file(site.path("data/other")).unwrap();
        expect_ok(site);
    });
}
