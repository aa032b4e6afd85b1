//! Slips of an operator's, and an appliance that has lost its state.

use crate::common::*;

#[test]
fn without_its_state_a_pool_with_data_is_not_made_beneath_its_disk_and_keeps_its_snapshots() {
    on(Kind::Xfs, &[&pool("p"), &declared("db", "size = '1MiB'")], |site, disk| {
        let appliance = start(site);
        let data = Drive::open(site, "db").fill(1);
        snapshot(site, "s", "db");
        Drive::open(site, "db").fill(2);
        appliance.stop();
        fs::remove_dir_all(site.path("state")).unwrap();
        disk.unmount();
        configure(site, &[&pool("p"), &declared("db", "uuid = '6f1c5c1e-0b5e-4d0c-9a57-2f3d0e0c7a11'")]);
        let _appliance = start(site);
        expect_state(site, "pools/p", "offline", "mount its disk");
        assert_eq!(files(&site.path("data")), [""; 0]);

        disk.mount_again(&site.path("data"));
        expect_state(site, "volumes/db", "online", "");
        roll_back(site, "db", "s");
        assert!(read(site, "db") == data);
    });
}

#[test]
fn a_mistyped_name_makes_no_blank_volume_for_an_identity_that_has_data() {
    let volume = |name| declared(name, "size = '1MiB'\nuuid = '6f1c5c1e-0b5e-4d0c-9a57-2f3d0e0c7a11'");
    on(Kind::Xfs, &[&pool("p"), &volume("db")], |site, _| {
        let _appliance = start(site);
        configure(site, &[&pool("p"), &volume("dbb")]);
        done(site, "POST reload", NONE);
        expect_state(site, "volumes/dbb", "offline", "its name back");
        assert_eq!(files(&site.path(POOL)), files_of(&["volumes/db"]));
    });
}

#[test]
fn a_reload_tells_of_a_volume_that_does_not_fit_and_then_of_its_cure() {
    on(Kind::Xfs, &[&pool("p")], |site, _| {
        let _appliance = start(site);
        configure(site, &[&pool("p"), &declared("db", "size = '1GiB'")]);
        expect_no_space(send(site, "POST reload", NONE).1);
        configure(site, &[&pool("p"), &declared("db", "size = '1MiB'")]);
        done(site, "POST reload", NONE);
        assert_eq!(get(site, "volumes/db")["state"], "online");
    });
}

fn expect_no_space(answer: Value) {
    assert!(answer["code"] == "no_space" && answer["error"].to_string().contains("volume db"), "{answer}");
}

#[test]
fn a_deletion_that_asks_to_keep_the_file_deletes_nothing() {
    with_pool(Kind::Xfs, |site, _| {
        create(site, "db", MIB);
        expect_refusal(site, "DELETE volumes/db?delete_file=false", NONE, "invalid", "keep_data");
    });
}

#[test]
fn a_snapshots_name_that_two_pools_have_is_a_problem_until_one_is_deleted() {
    on(Kind::Xfs, &[&pool("p")], |site, _| {
        let reload = |parts: &[&str]| {
            configure(site, parts);
            done(site, "POST reload", NONE);
        };
        let _appliance = start(site);
        for name in ["p", "q"] {
            reload(&[&pool(name)]);
            create(site, "db", MIB);
            snapshot(site, "s", "db");
            delete(site, "volumes/db");
        }
        reload(&[&pool("p"), &pool("q")]);
        expect_problem(site, "snapshots", "both pool p and pool q");
        expect_refusal(site, "DELETE snapshots/s", NONE, "conflict", "both");
        delete(site, "snapshots/s?pool=q");
        expect_ok(site);
        assert_eq!(get(site, "snapshots/s")["pool"], "p");
    });
}
