//! Kills in the middle of a change, while another gateway is alive.

use std::thread;
use std::time::Instant;

use super::*;

impl Cluster {
    /// The attribute `rocewell.rollback` of its header.
    fn rollback_record(&self, volume: &str) -> String {
        let info: Value =
            serde_json::from_slice(&self.rbd(&["info", "--format=json", &image(volume)])).unwrap();
        let header = format!("rbd_header.{}", info["id"].as_str().unwrap());
        let read = self.command("rados", &["--pool=rbd", "getxattr", &header, "rocewell.rollback"]).output();
        String::from_utf8(read.unwrap().stdout).unwrap()
    }

    /// Ceph then forgets a dead client after 10 s. It hears from a live one every 5 s.
    fn forget_sooner(&self) {
        self.run("ceph", &["config", "set", "osd", "osd_client_watch_timeout", "10"]);
    }
}

#[test]
fn another_gateway_finishes_a_rollback_before_it_serves_and_the_first_does_not_repeat_it() {
    let cluster = Cluster::for_pools();
    let sites = [1, 2].map(|id| cluster.pool_gateway(id, true));
    let (first, _second) = (serve_pool(&sites[0]), serve_pool(&sites[1]));
    create(&sites[0], "a", json!({ "size": "8MiB" }));
    export(&sites[0], "a", "online");
    let mut model = [vec![0; 4 * MIB], pattern(1, 4 * MIB)].concat();
    write(&sites[0], "a", 4 * MIB, &model[4 * MIB..]);
    take_snapshot(&sites[0], "s", "a");
    write(&sites[0], "a", 0, &pattern(2, 4 * MIB));
    as_host(&sites[0], "a", |queue| deallocate(queue, 1, &[(1024, 1024)]).ok());

    // In a full pool it can zero the first half, and cannot write the second.
    cluster.fill();
    thread::scope(|scope| {
        scope.spawn(|| sites[0].try_send("POST volumes/a/rollback", &json!({ "snapshot": "s" })));
        eventually("half of the rollback", || is_zero(&cluster.content("a")));
        first.kill();
    });
    assert!(cluster.rollback_record("a").starts_with("1 begun rocewell.s."));
    adopt(&sites[1], "a");
    export(&sites[1], "a", "standby");
    let stuck = get_when(&sites[1], "volumes/a", |volume| {
        assert_ne!(volume["state"], "online");
        volume["reason"].as_str().is_some_and(|reason| reason.contains("its rollback is unfinished"))
    });
    assert!(stuck["reason"].as_str().unwrap().contains("quota"), "{stuck}");
    expect_refusal(&sites[1], "DELETE snapshots/s", NONE, "in_use", "is being rolled back");
    assert!(send(&sites[1], "POST snapshots", json!({ "name": "torn", "volume": "a" })).0 >= 400);

    cluster.set_quota(0);
    assert!(as_host(&sites[1], "a", |queue| queue.read(1, 1024, 256)) == model[4 * MIB..][..MIB]);
    assert!(cluster.content("a") == model);
    model[..MIB].copy_from_slice(&pattern(3, MIB));
    write(&sites[1], "a", 0, &model[..MIB]);
    drop(first);
    let _first = serve_pool(&sites[0]);
    in_state(&sites[0], "volumes/a", "standby");
    assert!(cluster.content("a") == model, "it was rolled back again");
}

#[test]
fn a_gateway_that_returns_does_not_begin_its_old_rollback_or_delete_a_newer_volume() {
    let (cluster, data) = (Cluster::for_pools(), pattern(1, MIB));
    let [site, other] = &[1, 2].map(|id| cluster.pool_gateway(id, false));
    let appliance = serve_pool(site);
    for name in ["a", "b"] {
        create(site, name, json!({ "size": "1MiB" }));
    }
    take_snapshot(site, "s", "a");
    let info: Value = serde_json::from_slice(&cluster.rbd(&["info", "--format=json", &image("b")])).unwrap();
    delete(site, &["volumes/b?keep_data=true"]);
    appliance.stop();
    // As a death just after each had been saved would leave them.
    let mut state: Value =
        serde_json::from_slice(&std::fs::read(site.path("state/state.json")).unwrap()).unwrap();
    state["unfinished"] = json!([
        { "rollback": { "volume": "a", "snapshot": "s", "id": "00000000-0000-4000-8000-000000000001" } },
        { "deletion": { "volume": "b", "file": null, "pool": "p", "id": format!("{:0>32}", info["id"].as_str().unwrap()) } },
    ]);
    std::fs::write(site.path("state/state.json"), state.to_string()).unwrap();

    let appliance = serve_pool(other);
    adopt(other, "b");
    delete(other, &["volumes/b"]);
    create(other, "b", json!({ "size": "1MiB" }));
    adopt(other, "a");
    for name in ["a", "b"] {
        export(other, name, "online");
        write(other, name, 0, &data);
    }
    appliance.stop();

    let _appliance = serve_pool(site);
    get_when(site, "volumes/a", |volume| volume["rollback_error"].is_string());
    eventually("both to be dropped", || {
        let state = std::fs::read_to_string(site.path("state/state.json")).unwrap();
        serde_json::from_str::<Value>(&state).unwrap()["unfinished"].as_array().is_none_or(Vec::is_empty)
    });
    assert!(cluster.content("a") == data && cluster.content("b") == data);
}

#[test]
fn whatever_is_killed_each_change_is_whole_or_absent_and_leaves_no_orphan() {
    let (cluster, seed) = (Cluster::for_pools(), fastrand::u64(..));
    println!("seed {seed}");
    cluster.forget_sooner();
    let (mut random, data) = (fastrand::Rng::with_seed(seed), pattern(seed, 2 * MIB));
    let [site, other] = &[1, 2].map(|id| cluster.pool_gateway(id, false));
    let (mut appliance, _other) = (serve_pool(site), serve_pool(other));
    create(site, "a", json!({ "size": "2MiB" }));
    export(site, "a", "online");
    write(site, "a", 0, &data);
    take_snapshot(site, "s", "a");

    // The dataplane takes this snapshot when its control can no longer hear of it.
    let [control, dataplane] = ["control", "dataplane"].map(|process| appliance.pid(process));
    thread::scope(|scope| {
        signal(dataplane, Signal::STOP);
        scope.spawn(|| site.try_send("POST snapshots", &json!({ "name": "late", "volume": "a" })));
        eventually("its job to be under way", || !cluster.records("heartbeat/").is_empty());
        signal(control, Signal::STOP);
        signal(dataplane, Signal::CONT);
        eventually("the RBD snapshot", || cluster.snapshots_of("a").len() == 2);
        signal(control, Signal::KILL);
    });
    eventually("that to go", || cluster.snapshots_of("a").len() == 1);
    in_state(site, "pools/p", "online");
    assert_eq!(send(site, "GET snapshots/late", NONE).0, 404);
    assert_eq!(cluster.blocklist().lines().count(), 1, "only the dead control is fenced");

    // Each round has volumes of its own, so that none waits for the last one's jobs to be ended.
    let mut longest = Duration::ZERO;
    for (round, victim) in ["none", "control", "dataplane", "all", "control"].into_iter().enumerate() {
        let name = |what: &str| format!("{what}{round}");
        for what in ["source", "doomed"] {
            create(site, &name(what), json!({ "from_snapshot": "s" }));
        }
        let requests = [
            ("POST volumes".into(), json!({ "name": name("new"), "size": "2MiB" })),
            ("POST volumes".into(), json!({ "name": name("clone"), "from_volume": name("source") })),
            ("POST snapshots".into(), json!({ "name": name("snapshot"), "volume": name("source") })),
            (format!("DELETE volumes/{}", name("doomed")), NONE),
        ];
        let (began, pid) = (Instant::now(), appliance.status()["processes"][victim].as_u64());
        let answers = thread::scope(|scope| {
            let asked =
                requests.each_ref().map(|(request, body)| scope.spawn(move || site.try_send(request, body)));
            scope.spawn(|| create(other, &name("beside"), json!({ "size": "1MiB" })));
            // At the latest, while one is still under way.
            let delay = longest.mul_f64(random.f64() / 2.0);
            let has_last_one_left = || asked.iter().filter(|asked| !asked.is_finished()).count() <= 1;
            wait_for("the moment", || (began.elapsed() >= delay || has_last_one_left()).then_some(()));
            match pid {
                Some(pid) => signal(pid as u32, Signal::KILL),
                None if victim == "all" => appliance.kill(),
                None => {}
            }
            asked.map(|asked| asked.join().unwrap().map(|(code, _)| code))
        });
        println!("{victim}: {answers:?}");
        match victim {
            "none" => longest = began.elapsed(),
            "all" => appliance = serve(site),
            _ => {
                _ = appliance.status_when("a successor", |status| status["processes"][victim].as_u64() != pid)
            }
        }
        in_state(site, "pools/p", "online");
        let routes = ["volumes/new", "volumes/clone", "snapshots/snapshot", "volumes/doomed"].map(name);
        for (route, _) in routes.iter().zip(answers).filter(|(_, code)| matches!(code, Some(200 | 201 | 204)))
        {
            assert_eq!(
                send(site, &format!("GET {route}"), NONE).0 == 404,
                route.contains("doomed"),
                "{route}"
            );
        }
    }

    let names = |site, list: &str| {
        let listed = accepted(site, &format!("GET {list}"), NONE);
        Vec::from_iter(listed.as_array().unwrap().iter().map(|it| it["name"].as_str().unwrap().to_owned()))
    };
    eventually("the volumes to be those that Ceph has", || {
        let mut listed = [names(site, "volumes"), names(other, "volumes")].concat();
        let mut images = cluster.lines("rbd", &["ls"]);
        images.retain(|name| !name.starts_with("rocewell.hidden."));
        listed.sort();
        cluster.records("job/").is_empty() && listed.iter().map(|name| image(name)).eq(images)
    });
    for name in names(site, "snapshots") {
        create(site, &format!("of-{name}"), json!({ "from_snapshot": name }));
        delete(site, &[&format!("snapshots/{name}")]);
    }
    delete(site, &["exports/a"]);
    for name in names(site, "volumes") {
        let content = cluster.content(&name);
        assert!(if name.starts_with("new") { content == [0; 2 * MIB] } else { content == data }, "{name}");
        delete(site, &[&format!("volumes/{name}")]);
    }
    names(other, "volumes").iter().for_each(|name| delete(other, &[&format!("volumes/{name}")]));
    cluster.expect_no_orphans();
    assert!(!other.log().contains("blocklisted"), "the live gateway was taken for dead");
}
