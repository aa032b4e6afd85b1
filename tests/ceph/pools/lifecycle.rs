//! One gateway's volumes, snapshots, clones and rollbacks.

use super::*;

/// Writes, zeroes and discards at random, in the volume and in its model. Some of each cover whole objects.
fn scribble(site: &Site, volume: &str, model: &mut [u8], random: &mut fastrand::Rng) {
    as_host(site, volume, |queue| {
        for _ in 0..12 {
            let unit = if random.bool() { MIB } else { BLOCK };
            let length = if unit == MIB { MIB } else { random.usize(1..64) * BLOCK };
            let offset = random.usize(..=(model.len() - length) / unit) * unit;
            let (lba, blocks, stored) =
                ((offset / BLOCK) as u64, length / BLOCK, &mut model[offset..][..length]);
            if random.bool() {
                stored.copy_from_slice(&pattern(random.u64(..), length));
                queue.write(1, lba, stored).ok();
                continue;
            }
            if random.bool() {
                deallocate(queue, 1, &[(lba, blocks as u32)]).ok();
            }
            queue.run(Command::io(nvm::WRITE_ZEROES, 1, lba, blocks as u32), Data::None).ok();
            stored.fill(0);
        }
    });
}

#[track_caller]
fn roll_back(site: &Site, volume: &str, snapshot: &str) -> Value {
    accepted(site, &format!("POST volumes/{volume}/rollback"), json!({ "snapshot": snapshot }));
    in_state(site, &format!("volumes/{volume}"), "online")
}

#[test]
fn snapshots_clones_and_rollbacks_agree_with_a_model_and_can_be_deleted_in_any_order() {
    let (cluster, seed) = (Cluster::for_pools(), fastrand::u64(..));
    println!("seed {seed}");
    let (site, mut random) = (cluster.pool_gateway(1, false), fastrand::Rng::with_seed(seed));
    let appliance = serve_pool(&site);
    let original = create(&site, "a", json!({ "size": "8MiB" }));
    export(&site, "a", "online");
    let first = [pattern(seed, 6 * MIB), vec![0; 2 * MIB]].concat();
    write(&site, "a", 0, &first[..6 * MIB]);
    let snapshot = take_snapshot(&site, "first", "a");
    assert_eq!([&snapshot["size"], &snapshot["allocated"]], [8 * MIB, 6 * MIB]);

    accepted(&site, "PATCH volumes/a", json!({ "size": "12MiB" }));
    get_when(&site, "volumes/a", |volume| volume["size"] == 12 * MIB);
    let mut second = [first.clone(), pattern(1, 4 * MIB)].concat();
    write(&site, "a", 8 * MIB, &second[8 * MIB..]);
    scribble(&site, "a", &mut second, &mut random);
    take_snapshot(&site, "second", "a");
    let rolled = roll_back(&site, "a", "first");
    assert_eq!((&rolled["uuid"], &rolled["size"]), (&original["uuid"], &(12 * MIB).into()));
    assert!(cluster.content("a") == [first.clone(), vec![0; 4 * MIB]].concat());
    roll_back(&site, "a", "second");
    assert!(cluster.content("a") == second);

    // Most of this one's blocks are its parent's, before and after each snapshot.
    assert_ne!(
        create(&site, "b", json!({ "from_snapshot": "first", "size": "10MiB" }))["uuid"],
        original["uuid"]
    );
    export(&site, "b", "online");
    let mut third = [first.clone(), vec![0; 2 * MIB]].concat();
    for name in ["third", "fourth"] {
        take_snapshot(&site, name, "b");
        let mut changed = third.clone();
        scribble(&site, "b", &mut changed, &mut random);
        assert!(cluster.content("b") == changed);
        roll_back(&site, "b", name);
        assert!(cluster.content("b") == third);
        scribble(&site, "b", &mut third, &mut random);
    }
    create(&site, "c", json!({ "from_volume": "b", "read_only": true }));
    export(&site, "c", "online");
    take_snapshot(&site, "fifth", "c");
    assert!(as_host(&site, "c", |queue| queue.read(1, 0, MIB / BLOCK)) == third[..MIB]);
    assert!(!site.log().contains("cut from"), "the image was seen to shrink");

    // The name is free at once, and the new volume has nothing of the old.
    delete(&site, &["exports/a", "exports/b", "exports/c", "volumes/a", "snapshots/first"]);
    create(&site, "a", json!({ "size": "1MiB", "block_size": 512 }));
    assert!(is_zero(&cluster.content("a")));
    appliance.stop();
    // The records then come in several pages.
    cluster.run("ceph", &["config", "set", "osd", "osd_max_omap_entries_per_request", "3"]);
    let _appliance = serve_pool(&site);
    assert_eq!(create(&site, "d", json!({ "from_snapshot": "second" }))["size"], 12 * MIB);
    let mut models = vec![("b", third.clone()), ("c", third), ("d", second)];
    let mut routes = [
        "volumes/a",
        "volumes/b",
        "volumes/c",
        "volumes/d",
        "snapshots/second",
        "snapshots/third",
        "snapshots/fourth",
        "snapshots/fifth",
    ];
    random.shuffle(&mut routes);
    for route in routes {
        delete(&site, &[route]);
        models.retain(|(name, _)| route != format!("volumes/{name}"));
        models
            .iter()
            .for_each(|(name, model)| assert!(cluster.content(name) == *model, "{name} after {route}"));
    }
    cluster.expect_no_orphans();
}

#[test]
fn a_chain_of_clones_is_cut_and_what_is_not_ours_is_never_touched() {
    let (cluster, data) = (Cluster::for_pools(), pattern(1, MIB));
    let site = cluster.pool_gateway(1, false);
    let check = |edit: fn(String) -> String| {
        let site = cluster.pool_gateway(1, false);
        rewrite(&site, edit);
        site.command("check").output().unwrap()
    };
    eventually("a check that passes", || {
        let checked = check(|config| config + "[[volume]]\nname = 'v'\npool = 'p'\nsize = '1MiB'\n");
        checked.status.success() && String::from_utf8(checked.stdout).unwrap().contains("Ceph answers")
    });
    assert!(
        refusal(check(|config| config.replace("pool = 'rbd'", "pool = 'nowhere'")))
            .contains("would be offline")
    );
    assert!(
        !cluster.lines("rados", &["--pool=rbd", "ls"]).contains(&"rocewell.pool".into()),
        "it was marked"
    );

    let appliance = serve_pool(&site);
    create(&site, "0", json!({ "size": "1MiB" }));
    export(&site, "0", "online");
    write(&site, "0", 0, &data);
    delete(&site, &["exports/0"]);
    let has_parent = |name| cluster.lines("rbd", &["info", &image(name)]).concat().contains("parent:");
    for generation in 1..=9 {
        create(&site, &generation.to_string(), json!({ "from_volume": (generation - 1).to_string() }));
        assert!(generation != 8 || has_parent("8"));
        delete(&site, &[&format!("volumes/{}", generation - 1)]);
    }
    assert!(!has_parent("9") && cluster.content("9") == data);
    eventually("its ancestors to go", || cluster.lines("rbd", &["ls"]) == [image("9")]);

    cluster.import(&image("theirs"), &data);
    expect_refusal(
        &site,
        "POST volumes",
        json!({ "name": "theirs", "size": "2MiB" }),
        "conflict",
        "did not make",
    );
    let manual = format!("{}@rocewell.nightly", image("9"));
    cluster.rbd(&["snap", "create", &manual]);
    expect_refusal(&site, "DELETE volumes/9", NONE, "in_use", "rbd snap rm");
    cluster.rbd(&["snap", "rm", &manual]);
    appliance.stop();
    cluster.rbd(&["rename", &image("9"), "rescued"]);
    cluster.rbd(&["rename", &image("theirs"), &image("9")]);
    let _appliance = serve_pool(&site);
    delete(&site, &["volumes/9"]);
    eventually("its record to go", || cluster.records("image/").is_empty());
    for name in ["rescued", &image("9")] {
        assert!(cluster.export(name) == data);
        cluster.rbd(&["rm", name]);
    }
    cluster.expect_no_orphans();

    cluster.run("rados", &["--pool=rbd", "rm", "rocewell.pool"]);
    assert!(in_state(&site, "pools/p", "offline")["reason"].as_str().unwrap().contains("does not hold it"));
    let other = cluster.pool_gateway(2, false);
    let _other = serve_pool(&other);
    get_when(&site, "pools/p", |pool| pool["reason"].as_str().unwrap().contains("holds another pool"));
    accepted(&site, "POST pools/p/accept", NONE);
    in_state(&site, "pools/p", "online");
}

#[test]
fn a_clone_starts_without_a_reservation_and_a_rollback_keeps_the_latest() {
    use support::reservations::{CONFLICT, Node, State, Type};
    let cluster = Cluster::for_pools();
    let site = cluster.pool_gateway(1, false);
    let appliance = serve_pool(&site);
    create(&site, "a", json!({ "size": "2MiB" }));
    export(&site, "a", "online");
    let node = |number, volume| Node::new(&site, number, Transport::Tcp, (volume, 1));
    node(1, "a").reserve(Type::ExclusiveAccess);
    node(2, "a").register();
    take_snapshot(&site, "s", "a");
    node(2, "a").fence(1, Type::ExclusiveAccess);
    let state = node(2, "a").report();
    for (name, source) in [("b", json!({ "from_snapshot": "s" })), ("c", json!({ "from_volume": "a" }))] {
        create(&site, name, source);
        export(&site, name, "online");
        assert_eq!((node(3, name).report(), node(3, name).access()), (State::default(), [true, true]));
    }
    get_when(&site, "connections", |connections| *connections == json!([]));
    roll_back(&site, "a", "s");
    appliance.stop();
    let _appliance = serve_pool(&site);
    in_state(&site, "volumes/a", "online");
    assert_eq!((node(1, "a").try_write(), node(1, "a").report()), (CONFLICT, state));
}
