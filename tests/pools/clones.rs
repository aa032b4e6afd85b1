//! New volumes from a snapshot or a volume.

use rocewell_wire::nvme::Status;

use crate::common::*;

#[test]
fn a_clone_has_its_sources_data_and_its_own_identity_and_takes_no_space() {
    for kind in [Kind::Xfs, Kind::Btrfs] {
        on(kind, &[&pool("p")], |site, disk| {
            let _appliance = start(site);
            let mut uuids = vec![create(site, "db", 8 * MIB)["uuid"].take()];
            let mut source = Drive::open(site, "db");
            let (data, free) = (source.fill(1), disk.free());
            snapshot(site, "s", "db");
            let mut drives = vec![source];
            for (name, field, source) in
                [("a", "from_snapshot", "s"), ("b", "from_volume", "db"), ("c", "from_volume", "a")]
            {
                let made = done(site, "POST volumes", json!({ "name": name, field: source }));
                assert_eq!(json!([made[field], made["pool"], made["size"]]), json!([source, "p", 8 * MIB]));
                let drive = Drive::open(site, name);
                assert!(
                    !uuids.contains(&made["uuid"]) && drives.iter().all(|other| other.nguid != drive.nguid)
                );
                uuids.push(made["uuid"].clone());
                drives.push(drive);
            }
            assert!(free.saturating_sub(disk.free()) < 2 * MIB);

            let own = |index: usize| content(index as u32 + 2, MIB);
            drives.iter_mut().enumerate().for_each(|(index, drive)| drive.write(0, &own(index)));
            for (index, drive) in drives.iter_mut().enumerate() {
                assert!(drive.read_all() == [&own(index), &data[MIB as usize..]].concat());
            }
            assert!(image(&get(site, "snapshots/s")) == data);
        });
    }
}

#[test]
fn a_clone_may_be_larger_or_read_only_and_has_its_sources_blocks() {
    on(Kind::Xfs, &[&pool("p")], |site, _| {
        let appliance = start(site);
        // Its last block is a part of one of the filesystem's.
        done(site, "POST volumes", json!({ "name": "db", "size": MIB + 512, "block_size": 512 }));
        let data = Drive::open(site, "db").fill(1);
        snapshot(site, "s", "db");
        for (field, source) in [("from_snapshot", "s"), ("from_volume", "db")] {
            let with =
                |name: &str, key: &str, value: Value| json!({ "name": name, field: source, key: value });
            expect_refusal(site, "POST volumes", with("no", "size", json!(MIB)), "conflict", "at least");
            let other_blocks = json!({ "name": "no", field: source, "block_size": 4096, "size": 2 * MIB });
            expect_refusal(site, "POST volumes", other_blocks, "conflict", "block_size, 512");
            expect_refusal(
                site,
                "POST volumes",
                json!({ "name": "no", field: "absent" }),
                "invalid",
                "absent",
            );
            let larger =
                done(site, "POST volumes", with(&format!("larger-{source}"), "size", json!(3 * MIB)));
            assert_eq!(larger["block_size"], 512);
            done(site, "POST volumes", with(&format!("fixed-{source}"), "read_only", json!(true)));
        }
        appliance.stop();

        let _appliance = start(site);
        for source in ["s", "db"] {
            assert!(read(site, &format!("larger-{source}")) == padded(&data, 3 * MIB));
            let mut fixed = Drive::open(site, &format!("fixed-{source}"));
            assert_eq!(fixed.try_write(0, &[1; 512]), Status::WRITE_PROTECTED.do_not_retry());
            assert!(fixed.read_all() == data);
        }
        assert!(image(&snapshot(site, "of-fixed", "fixed-s")) == data);
    });
}

#[test]
fn a_repeat_makes_no_second_clone_even_when_its_source_has_gone() {
    with_pool(Kind::Xfs, |site, _| {
        create(site, "db", MIB);
        snapshot(site, "s", "db");
        let body = json!({ "name": "copy", "from_snapshot": "s" });
        assert_eq!(send(site, "PUT volumes/copy", body.clone()).0, 201);
        let data = Drive::open(site, "copy").fill(1);
        for is_gone in [false, true] {
            expect_refusal(site, "POST volumes", body.clone(), "exists", "");
            assert_eq!(send(site, "PUT volumes/copy", body.clone()).0, 200);
            assert_eq!(send(site, "PUT volumes/copy", get(site, "volumes/copy")).0, 200);
            if !is_gone {
                delete(site, "snapshots/s");
            }
        }
        expect_refusal(site, "PUT volumes/copy", json!({ "name": "copy", "from_volume": "db" }), "clash", "");
        assert!(read(site, "copy") == data);
    });
}

#[test]
fn a_clone_stays_on_its_sources_filesystem() {
    on(Kind::Xfs, &[&pool("p"), &pool("near"), &pool("far")], |site, _| {
        let _far = Filesystem::mount(Kind::Xfs, SMALLEST_BYTES, &site.path("data/far")).unwrap();
        let _appliance = start(site);
        done(site, "POST volumes", json!({ "name": "db", "pool": "p", "size": MIB }));
        let data = Drive::open(site, "db").fill(1);
        snapshot(site, "s", "db");
        for (field, source) in [("from_snapshot", "s"), ("from_volume", "db")] {
            let into = |pool| json!({ "name": format!("of-{source}"), "pool": pool, field: source });
            expect_refusal(site, "POST volumes", into("far"), "unsupported", "the source's pool");
            assert!(image(&done(site, "POST volumes", into("near"))) == data);
        }
        assert_eq!(clone(site, "copy", "s")["pool"], "p");
    });
}
