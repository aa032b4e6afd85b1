//! A pool whose disk is not the one that it was.

use crate::common::*;

fn config() -> String {
    pool("p") + &declared("db", "size = '1MiB'")
}

#[test]
fn an_unmounted_pool_is_offline_makes_nothing_beneath_and_returns_by_itself() {
    on(Kind::Xfs, &[&config()], |site, disk| {
        let appliance = start(site);
        let data = Drive::open(site, "db").fill(1);
        snapshot(site, "s", "db");
        create(site, "spare", MIB);
        let expect_refusals = || {
            for (request, body) in [
                ("POST snapshots", json!({ "name": "t", "volume": "db" })),
                ("POST volumes", json!({ "name": "new", "size": MIB })),
                ("POST volumes", json!({ "name": "new", "from_snapshot": "s" })),
            ] {
                expect_refusal(site, request, body, "offline", "");
            }
        };
        disk.unmount();
        // Before any survey can have noticed.
        let (_, answer) = send(site, "POST snapshots", json!({ "name": "t", "volume": "db" }));
        assert_eq!(answer["code"], "offline", "{answer}");
        let offline = expect_state(site, "pools/p", "offline", "mount its disk");
        assert_eq!(
            ["capacity", "used", "provisioned", "available"].map(|field| offline[field].is_null()),
            [true; 4]
        );
        expect_problem(site, "pool p", "offline");
        expect_state(site, "volumes/db", "offline", "");
        assert_eq!(get(site, "snapshots/s")["state"], "offline");
        expect_refusals();
        expect_refusal(site, "DELETE volumes/spare", NONE, "offline", "keep_data");
        expect_refusal(site, "DELETE snapshots/s", NONE, "offline", "");

        appliance.stop();
        configure(site, &[&config(), &declared("later", "size = '1MiB'")]);
        let _appliance = start(site);
        expect_problem(site, "volume later", "pool p is offline");
        for route in ["snapshots/s", "snapshots", "snapshots?volume=db", "snapshots?pool=p"] {
            expect_refusal(site, &format!("GET {route}"), NONE, "offline", "pool p");
        }
        assert_eq!(get(site, "snapshots?pool=other"), json!([]));
        expect_refusal(site, "DELETE snapshots/s", NONE, "offline", "");
        expect_refusal(site, "POST volumes", json!({ "name": "new", "size": MIB }), "offline", "");
        assert_eq!(files(&site.path("data")), [""; 0]);

        disk.mount_again(&site.path("data"));
        expect_ok(site);
        expect_state(site, "volumes/later", "online", "");
        assert!(read(site, "db") == data && image(&get(site, "snapshots/s")) == data);
        let entries = ["volumes/db", "volumes/spare", "volumes/later", "snapshots/s"];
        assert_eq!(files(&site.path(POOL)), files_of(&entries));
    });
}

#[test]
fn a_pool_that_is_renamed_or_declared_again_is_not_made_afresh() {
    on(Kind::Xfs, &[&pool("p")], |site, disk| {
        start(site).stop();
        configure(site, &[]);
        start(site).stop();
        disk.unmount();
        for name in ["q", "p"] {
            configure(site, &[&format!("[[pool]]\nname = '{name}'\npath = 'data/p'\n")]);
            let appliance = start(site);
            expect_state(site, &format!("pools/{name}"), "offline", "mount its disk");
            appliance.stop();
        }
        assert_eq!(files(&site.path("data")), [""; 0]);
    });
}

#[test]
fn a_new_pool_waits_for_a_mount_that_fstab_lists() {
    on(Kind::Xfs, &[&config()], |site, disk| {
        disk.unmount();
        fs::write(site.path("fstab"), format!("/dev/sdz {} xfs nofail\n", site.path("data").display()))
            .unwrap();
        // Only this test's mount namespace has it.
        shell(site, "mount --bind fstab /etc/fstab");
        let _appliance = start(site);
        expect_state(site, "pools/p", "offline", "is not mounted");
        assert_eq!(files(&site.path("data")), [""; 0]);
        disk.mount_again(&site.path("data"));
        expect_state(site, "volumes/db", "online", "");
    });
}

#[test]
fn another_pool_in_its_place_is_offline_until_it_is_accepted() {
    on(Kind::Xfs, &[&config()], |site, own| {
        let (place, stranger) = (site.path("data"), support::operator::site(&[&config()]));
        let mut other = Filesystem::mount(Kind::Xfs, SMALLEST_BYTES, &stranger.path("data")).unwrap();
        let [(foreign, _), (data, appliance)] = [(&stranger, 1), (site, 2)].map(|(site, seed)| {
            let appliance = start(site);
            let data = Drive::open(site, "db").fill(seed);
            snapshot(site, &format!("s{seed}"), "db");
            (data, (seed == 2).then_some(appliance))
        });
        let uuid = get(site, "volumes/db")["uuid"].take();
        expect_refusal(site, "POST pools/p/accept", NONE, "conflict", "nothing to accept");
        other.unmount();
        let swap = |out: &mut Filesystem, into: &mut Filesystem| {
            out.unmount();
            into.mount_again(&place);
        };
        swap(own, &mut other);
        expect_state(site, "pools/p", "offline", "another pool");
        expect_state(site, "volumes/db", "offline", "");
        expect_refusal(site, "POST volumes", json!({ "name": "new", "size": MIB }), "offline", "pool accept");
        swap(&mut other, own);
        expect_ok(site);
        assert!(read(site, "db") == data);

        drop(appliance);
        swap(own, &mut other);
        let _appliance = start(site);
        expect_state(site, "pools/p", "offline", "another pool");
        assert_eq!(done(site, "POST pools/p/accept", NONE)["state"], "online");
        assert_eq!(names(&get(site, "snapshots")), ["s1"]);
        // Its volume has the same name, and other data.
        expect_problem(site, "volume db", "volume accept db");
        assert_ne!(done(site, "POST volumes/db/accept", NONE)["uuid"], uuid);
        assert!(image(&get(site, "volumes/db")) == foreign);
    });
}

#[test]
fn a_pool_whose_disk_is_lost_is_made_afresh_once_accepted() {
    on(Kind::Xfs, &[&config()], |site, disk| {
        let _appliance = start(site);
        snapshot(site, "s", "db");
        disk.unmount();
        let _new = Filesystem::mount(Kind::Xfs, SMALLEST_BYTES, &site.path("data")).unwrap();
        expect_state(site, "pools/p", "offline", "pool accept");
        assert_eq!(done(site, "POST pools/p/accept", NONE)["state"], "online");
        assert_eq!(get(site, "snapshots"), json!([]));
        create(site, "new", MIB);
        expect_state(site, "volumes/db", "offline", "");
        assert_eq!(files(&site.path(POOL)), files_of(&["volumes/new"]));
    });
}

#[test]
fn a_pool_that_another_appliance_has_is_offline_until_that_ends() {
    on(Kind::Xfs, &[&config()], |first, _| {
        let appliance = start(first);
        let data = Drive::open(first, "db").fill(1);
        let second = site(&[&config().replace("data/p", first.path("data/p").to_str().unwrap())]);
        let _second = start(&second);
        expect_state(&second, "pools/p", "offline", "in use by another");
        expect_refusal(&second, "POST volumes", json!({ "name": "new", "size": MIB }), "offline", "");
        snapshot(first, "s", "db");
        appliance.stop();
        expect_state(&second, "volumes/db", "online", "");
        assert!(read(&second, "db") == data);
        assert_eq!(names(&get(&second, "snapshots")), ["s"]);
    });
}

#[test]
fn a_second_name_for_a_pools_directory_never_takes_it_from_the_first() {
    on(Kind::Xfs, &[&config()], |site, _| {
        start(site).stop();
        shell(site, "ln -s p data/alias");
        configure(site, &[&pool("alias"), &config()]);
        for _ in 0..2 {
            let appliance = start(site);
            assert_eq!(
                ["p", "alias"].map(|it| get(site, &format!("pools/{it}"))["state"].take()),
                ["online", "offline"]
            );
            appliance.stop();
        }
    });
}
