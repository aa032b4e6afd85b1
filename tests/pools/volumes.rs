//! What the API makes in a pool, and what it leaves alone.

use crate::common::*;

#[test]
fn a_volume_is_made_grown_and_deleted_on_each_filesystem() {
    for kind in [Kind::Xfs, Kind::Btrfs, Kind::Ext4] {
        on(kind, &[&pool("p")], |site, disk| {
            let appliance = start(site);
            let made = done(site, "POST volumes", json!({ "name": "db", "size": "8MiB" }));
            let told = json!([made["backend"], made["pool"], made["size"], made["state"], made["path"]]);
            assert_eq!(told, json!(["pool", "p", 8 * MIB, "online", null]));
            assert!(read(site, "db") == padded(&[], 8 * MIB));
            let data = Drive::open(site, "db").fill(1);
            when(site, "volumes/db", |it| it["allocated"] == 8 * MIB);

            assert_eq!(done(site, "PATCH volumes/db", json!({ "size": "12MiB" }))["size"], 12 * MIB);
            expect_refusal(site, "PATCH volumes/db", json!({ "size": "8MiB" }), "invalid", "never shrinks");
            appliance.stop();
            let _appliance = start(site);
            assert_eq!(get(site, "volumes/db")["uuid"], made["uuid"]);
            assert!(read(site, "db") == padded(&data, 12 * MIB));

            expect_refusal(site, "DELETE volumes/db", NONE, "in_use", "export");
            let free = disk.free();
            delete_exported(site, "db");
            assert_eq!(files(&site.path(POOL)), files_of(&[""; 0]));
            wait_for("its space", || (disk.free() > free + 7 * MIB).then_some(()));
            assert_ne!(create(site, "db", 8 * MIB)["uuid"], made["uuid"]);
            assert!(read(site, "db") == padded(&[], 8 * MIB));
        });
    }
}

#[test]
fn a_pool_is_made_chosen_and_deleted_by_the_api() {
    on(Kind::Xfs, &[], |site, _| {
        let _appliance = start(site);
        let (volume, new) =
            (json!({ "name": "db", "size": MIB }), |name, path| json!({ "name": name, "path": path }));
        expect_refusal(site, "POST volumes", volume.clone(), "invalid", "no pool");
        assert_eq!(done(site, "POST pools", new("p", "p"))["state"], "online");
        expect_refusal(site, "POST pools", new("p", "p"), "exists", "");
        expect_refusal(site, "POST pools", new("p", "q"), "clash", "");
        expect_refusal(site, "POST pools", new("q", "p"), "invalid", "there already");
        expect_refusal(site, "POST pools", new("q", "p/rocewell-pool/volumes"), "invalid", "in a pool");
        expect_refusal(site, "POST pools", new("q", "../elsewhere"), "invalid", "data_dirs");
        done(site, "POST pools", new("q", "q"));
        expect_refusal(site, "POST volumes", volume, "invalid", "several pools");
        let in_pool = |pool| json!({ "name": "db", "size": MIB, "pool": pool });
        expect_refusal(site, "POST volumes", in_pool("r"), "invalid", "no pool named");
        done(site, "POST volumes", in_pool("q"));
        expect_refusal(site, "POST volumes", in_pool("q"), "exists", "");
        expect_refusal(site, "POST volumes", in_pool("p"), "clash", "");

        snapshot(site, "s", "db");
        expect_refusal(site, "DELETE pools/q", NONE, "in_use", "volume \"db\"");
        delete(site, "volumes/db");
        expect_refusal(site, "DELETE pools/q", NONE, "in_use", "snapshot \"s\"");
        for route in ["snapshots/s", "pools/q", "pools/p"] {
            delete(site, route);
        }
        assert_eq!(files(&site.path("data")), ["p", "q"]);
        assert_eq!(done(site, "POST pools", new("q", "q"))["state"], "online");
    });
}

#[test]
fn data_that_was_kept_is_served_again_and_never_overwritten() {
    with_pool(Kind::Xfs, |site, _| {
        done(site, "POST volumes", json!({ "name": "db", "size": MIB, "block_size": 512 }));
        let data = Drive::open(site, "db").fill(1);
        snapshot(site, "s", "db");
        delete(site, "exports/db");
        delete(site, "volumes/db?keep_data=true");
        assert_eq!(get(site, "pools/p")["undeclared"], json!(["db"]));
        for body in [json!({ "name": "db", "size": MIB }), json!({ "name": "db", "from_snapshot": "s" })] {
            expect_refusal(site, "POST volumes", body, "clash", "leave the size out");
        }
        expect_refusal(site, "POST volumes", json!({ "name": "other" }), "invalid", "give a size");
        assert_eq!(done(site, "POST volumes", json!({ "name": "db" }))["block_size"], 512);
        assert!(read(site, "db") == data);
    });
}

#[test]
fn names_stay_inside_the_pool() {
    with_pool(Kind::Xfs, |site, _| {
        let longest = "n".repeat(128);
        create(site, &longest, MIB);
        snapshot(site, &longest, &longest);
        for name in [".", "..", "../db", "a/b", "", &"n".repeat(129)] {
            expect_refusal(site, "POST volumes", json!({ "name": name, "size": MIB }), "invalid", "");
            expect_refusal(site, "POST snapshots", json!({ "name": name, "volume": longest }), "invalid", "");
        }
        assert_eq!(
            files(&site.path(POOL)),
            files_of(&["volumes", "snapshots"].map(|it| format!("{it}/{longest}")))
        );
    });
}

#[test]
fn foreign_files_are_never_touched() {
    const FOREIGN: [&str; 8] = [
        "db",
        "rocewell-pool/notes",
        "rocewell-pool/volumes/file",
        "rocewell-pool/volumes/theirs/data",
        "rocewell-pool/snapshots/theirs/data",
        "rocewell-pool/drafts/theirs/data",
        "rocewell-pool/volumes/db/notes",
        "rocewell-pool/snapshots/s/notes",
    ];
    on(Kind::Xfs, &[], |site, _| {
        let appliance = start(site);
        done(site, "POST pools", json!({ "name": "p", "path": "p" }));
        create(site, "db", MIB);
        snapshot(site, "s", "db");
        let mut foreign = FOREIGN.map(|name| site.path(&format!("data/p/{name}")));
        for path in &foreign {
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, "theirs").unwrap();
        }
        appliance.stop();
        let _appliance = start(site);
        assert_eq!(get(site, "pools/p")["undeclared"], json!([]));
        assert_eq!(names(&get(site, "snapshots")), ["s"]);
        for name in ["file", "theirs"] {
            expect_refusal(site, "POST volumes", json!({ "name": name, "size": MIB }), "clash", name);
            expect_refusal(site, "POST volumes", json!({ "name": name }), "invalid", "give a size");
        }
        expect_refusal(
            site,
            "POST snapshots",
            json!({ "name": "theirs", "volume": "db" }),
            "clash",
            "theirs",
        );
        expect_refusal(site, "DELETE snapshots/theirs", NONE, "not_found", "theirs");

        for (path, route) in foreign[6..].iter_mut().zip(["volumes/db", "snapshots/s"]) {
            expect_refusal(site, &format!("DELETE {route}"), NONE, "in_use", "move that away");
            let moved = site.path(&format!("data/{}", route.replace('/', "-")));
            fs::rename(std::mem::replace(path, moved), &path).unwrap();
            delete(site, route);
        }
        delete(site, "pools/p");
        foreign.iter().for_each(|path| assert_eq!(fs::read_to_string(path).unwrap(), "theirs"));
    });
}

#[test]
fn a_directory_with_the_pools_name_is_not_taken_over() {
    on(Kind::Xfs, &[&pool("p")], |site, _| {
        shell(site, &format!("mkdir -p {POOL} && echo theirs >{POOL}/notes"));
        let _appliance = start(site);
        expect_state(site, "pools/p", "offline", "move that away");
        assert_eq!(files(&site.path(POOL)), ["notes"]);
        fs::remove_file(site.path(&format!("{POOL}/notes"))).unwrap();
        expect_state(site, "pools/p", "online", "");
    });
}

#[test]
fn no_file_volume_reaches_what_a_pool_has_made() {
    with_pool(Kind::Xfs, |site, _| {
        let stored =
            [create(site, "db", MIB), snapshot(site, "s", "db")].map(|mut it| it["stored_at"].take());
        shell(site, "ln -s p/rocewell-pool/snapshots/s data/link");
        for path in stored.into_iter().chain([json!("link/data")]) {
            let body = json!({ "name": "raw", "backend": "file", "path": path });
            expect_refusal(site, "POST volumes", body, "invalid", "");
        }
    });
}
