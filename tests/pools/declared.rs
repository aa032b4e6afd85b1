//! Pools and volumes of the config file.

use crate::common::*;

const EXPORT: &str = "[[export]]\nname = 'db'\nvolumes = ['db']\nhosts = 'any'\n";

#[track_caller]
fn reload(site: &Site, parts: &[&str]) {
    configure(site, parts);
    done(site, "POST reload", NONE);
}

#[test]
fn a_volume_is_made_grown_dropped_and_declared_again() {
    let (p, db) = (pool("p"), |size| declared("db", &format!("size = '{size}MiB'")));
    on(Kind::Xfs, &[&p, &db(2), EXPORT], |site, _| {
        let appliance = start(site);
        let (uuid, data) = (get(site, "volumes/db")["uuid"].take(), Drive::open(site, "db").fill(1));
        snapshot(site, "s", "db");
        expect_refusal(site, "DELETE volumes/db", NONE, "declared", "");
        expect_refusal(site, "DELETE pools/p", NONE, "declared", "");
        reload(site, &[&p, &db(3), EXPORT]);
        assert!(read(site, "db") == padded(&data, 3 * MIB));
        configure(site, &[&p, &db(2), EXPORT]);
        expect_refusal(site, "POST reload", NONE, "invalid", "never shrinks");

        reload(site, &[&p]);
        assert_eq!(get(site, "pools/p")["undeclared"], json!(["db"]));
        reload(site, &[]);
        assert_eq!(get(site, "snapshots"), json!([]));
        assert_eq!(files(&site.path(POOL)), files_of(&["volumes/db", "snapshots/s"]));
        reload(site, &[&p, &db(3), EXPORT]);
        assert_eq!(expect_state(site, "volumes/db", "online", "")["uuid"], uuid);
        Drive::open(site, "db").fill(2);
        roll_back(site, "db", "s");

        appliance.stop();
        configure(site, &[&p, &db(4), EXPORT]);
        let _appliance = start(site);
        when(site, "volumes/db", |it| it["size"] == 4 * MIB);
        assert!(read(site, "db") == padded(&data, 4 * MIB));
        expect_ok(site);
    });
}

#[test]
fn a_clone_is_made_once_and_needs_its_source_no_longer() {
    on(Kind::Xfs, &[&pool("p")], |site, _| {
        let appliance = start(site);
        create(site, "db", MIB);
        let data = Drive::open(site, "db").fill(1);
        let clones =
            [declared("a", "from_snapshot = 's'"), declared("b", "from_volume = 'db'\nsize = '2MiB'")];
        configure(site, &[&pool("p"), &clones.concat()]);
        send(site, "POST reload", NONE);
        expect_problem(site, "volume a", "no snapshot \\\"s\\\"");
        snapshot(site, "s", "db");
        for (name, size) in [("a", MIB), ("b", 2 * MIB)] {
            expect_state(site, &format!("volumes/{name}"), "online", "");
            assert!(read(site, name) == padded(&data, size));
        }
        let written = ["a", "b"].map(|name| Drive::open(site, name).fill(2));
        delete(site, "snapshots/s");
        delete_exported(site, "db");
        appliance.stop();
        let _appliance = start(site);
        expect_ok(site);
        assert!(["a", "b"].map(|name| read(site, name)) == written);
    });
}

#[test]
fn a_volume_that_has_gone_from_its_pool_is_not_made_afresh() {
    on(Kind::Xfs, &[&pool("p"), &declared("db", "size = '1MiB'"), EXPORT], |site, _| {
        let appliance = start(site);
        let data = Drive::open(site, "db").fill(1);
        appliance.stop();
        shell(site, &format!("mv {POOL}/volumes/db data/away"));
        let _appliance = start(site);
        expect_problem(site, "volume db", "never made afresh");
        // A later volume of the file has been seen to, so the first has had its turn.
        reload(
            site,
            &[&pool("p"), &declared("db", "size = '1MiB'"), &declared("next", "size = '1MiB'"), EXPORT],
        );
        expect_state(site, "volumes/next", "online", "");
        assert_eq!(files(&site.path(POOL)), files_of(&["volumes/next"]));
        shell(site, &format!("mv data/away {POOL}/volumes/db"));
        expect_ok(site);
        assert!(read(site, "db") == data);
    });
}

#[test]
fn without_its_state_an_appliance_finds_the_volumes_and_snapshots_and_overwrites_none() {
    on(Kind::Xfs, &[&pool("p"), &declared("db", "size = '1MiB'"), EXPORT], |site, _| {
        let appliance = start(site);
        let first = Drive::open(site, "db").fill(1);
        let taken =
            done(site, "POST snapshots", json!({ "name": "s", "volume": "db", "labels": { "a": "b" } }));
        clone(site, "copy", "s");
        let second = Drive::open(site, "db").fill(2);
        appliance.stop();
        fs::remove_dir_all(site.path("state")).unwrap();
        let _appliance = start(site);
        assert!(read(site, "db") == second);
        assert_eq!(get(site, "snapshots"), json!([taken]));
        assert_eq!(get(site, "pools/p")["undeclared"], json!(["copy"]));
        done(site, "POST volumes", json!({ "name": "copy" }));
        assert!(read(site, "copy") == first);
    });
}
