//! Each change is all or nothing, whatever befalls it before any one of its steps, or after its reply.

use crate::common::*;
use crate::faults::{BYTES, Change, World, is_all_or_nothing};

fn without(world: &World<'_>, route: &str) {
    assert!(matches!(send(world.site, &format!("DELETE {route}"), NONE).0, 204 | 404));
}

#[test]
fn the_creation_of_a_volume() {
    let change = Change {
        request: "POST volumes",
        body: json!({ "name": "new", "size": BYTES }),
        prepare: |world| without(world, "volumes/new"),
        has_happened: |world| world.has("volumes/new", &padded(&[], BYTES)),
    };
    is_all_or_nothing(change, &["mkdir", "truncate", "sync", "rename"]);
}

#[test]
fn the_growth_of_a_volume() {
    let change = Change {
        request: "PATCH volumes/new",
        body: json!({ "size": 2 * BYTES }),
        prepare: |world| {
            without(world, "volumes/new");
            clone(world.site, "new", "s");
        },
        has_happened: |world| {
            let size = get(world.site, "volumes/new")["size"].as_u64().unwrap();
            assert!(
                [BYTES, 2 * BYTES].contains(&size) && world.has("volumes/new", &padded(&world.old, size))
            );
            size > BYTES
        },
    };
    is_all_or_nothing(change, &["truncate", "sync"]);
}

#[test]
fn a_snapshot() {
    let change = Change {
        request: "POST snapshots",
        body: json!({ "name": "t", "volume": "db" }),
        prepare: |world| without(world, "snapshots/t"),
        has_happened: |world| world.has("snapshots/t", &world.current),
    };
    is_all_or_nothing(change, &["mkdir", "reflink", "sync", "rename"]);
}

#[test]
fn the_first_snapshot_beside_a_file() {
    let change = Change {
        request: "POST snapshots",
        body: json!({ "name": "t", "volume": "file" }),
        prepare: |world| {
            if send(world.site, "GET volumes/file", NONE).0 == 404 {
                create_volume(world.site, "file", "file");
                Drive::open(world.site, "file").write(0, &world.old);
                delete(world.site, "exports/file");
            }
            without(world, "snapshots/t");
        },
        has_happened: |world| world.has("snapshots/t", &padded(&world.old, MIB)),
    };
    is_all_or_nothing(change, &["mkdir", "reflink", "sync", "rename"]);
}

#[test]
fn a_clone_of_a_snapshot() {
    let change = Change {
        request: "POST volumes",
        body: json!({ "name": "new", "from_snapshot": "s", "size": 2 * BYTES }),
        prepare: |world| without(world, "volumes/new"),
        has_happened: |world| world.has("volumes/new", &padded(&world.old, 2 * BYTES)),
    };
    is_all_or_nothing(change, &["reflink", "truncate", "sync", "rename"]);
}

#[test]
fn a_clone_of_a_volume() {
    let change = Change {
        request: "POST volumes",
        body: json!({ "name": "new", "from_volume": "db" }),
        prepare: |world| without(world, "volumes/new"),
        has_happened: |world| world.has("volumes/new", &world.current),
    };
    is_all_or_nothing(change, &["reflink", "sync", "rename"]);
}

/// The volume has grown since, so the rollback has two parts.
#[test]
fn a_rollback() {
    let change = Change {
        request: "POST volumes/db/rollback",
        body: json!({ "snapshot": "s" }),
        prepare: |world| {
            done(world.site, "PATCH volumes/db", json!({ "size": 2 * BYTES }));
            Drive::open(world.site, "db").fill(3);
        },
        has_happened: |world| {
            let data = world.db();
            assert!(
                data == content(3, 2 * BYTES) || data == padded(&world.old, 2 * BYTES),
                "it is a mixture"
            );
            data.starts_with(&world.old)
        },
    };
    is_all_or_nothing(change, &["reflink", "fallocate", "sync", "rename"]);
}

#[test]
fn the_deletion_of_a_volume() {
    let change = Change {
        request: "DELETE volumes/new",
        body: NONE,
        prepare: |world| _ = clone(world.site, "new", "s"),
        has_happened: |world| !world.has("volumes/new", &world.old),
    };
    is_all_or_nothing(change, &["rename", "sync", "remove"]);
}

#[test]
fn the_deletion_of_a_snapshot() {
    let change = Change {
        request: "DELETE snapshots/t",
        body: NONE,
        prepare: |world| _ = snapshot(world.site, "t", "db"),
        has_happened: |world| !world.has("snapshots/t", &world.current),
    };
    is_all_or_nothing(change, &["rename", "sync", "remove"]);
}

#[test]
fn a_snapshot_outlives_a_power_cut_that_takes_its_sources_cache() {
    on(Kind::Xfs, &[&pool("p")], |site, disk| {
        let appliance = start(site);
        done(site, "POST volumes", json!({ "name": "db", "size": BYTES, "write_cache": true }));
        let mut drive = Drive::open(site, "db");
        let data = drive.fill(1);
        snapshot(site, "s", "db");
        let cached = drive.fill(2);
        disk.cut_power();
        appliance.kill();
        disk.restore_power();
        let _appliance = start(site);
        assert!(read(site, "db") != cached, "the power cut took nothing");
        assert!(image(&get(site, "snapshots/s")) == data);
    });
}
