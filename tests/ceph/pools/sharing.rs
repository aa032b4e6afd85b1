//! Two gateways in one pool.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::thread;

use super::*;

/// Write number N goes to block N of 256, and every word of it is N.
fn numbered(number: u64) -> Vec<u8> {
    number.to_le_bytes().repeat(BLOCK / 8)
}

#[test]
fn either_gateway_takes_snapshots_under_writes_and_they_survive_a_takeover() {
    let cluster = Cluster::for_pools();
    let sites = [1, 2].map(|id| cluster.pool_gateway(id, false));
    // Both mark the pool at once.
    let [first, _second] = sites.each_ref().map(Site::spawn);
    sites.iter().for_each(|site| _ = wait_for("its API", || site.request("GET", "/healthz", None)));
    sites.iter().for_each(|site| _ = in_state(site, "pools/p", "online"));
    let original = create(&sites[0], "a", json!({ "size": "1MiB" }));
    export(&sites[0], "a", "online");
    assert_eq!(adopt(&sites[1], "a")["uuid"], original["uuid"]);
    export(&sites[1], "a", "standby");

    let answered = AtomicU64::new(0);
    let bounds = thread::scope(|scope| {
        let taker = scope.spawn(|| {
            wait_for("a round of writes", || (answered.load(SeqCst) > 256).then_some(()));
            [(&sites[0], "owner"), (&sites[1], "standby")].map(|(site, name)| {
                let before = answered.load(SeqCst);
                take_snapshot(site, name, "a");
                (name, before..=answered.load(SeqCst) + 1)
            })
        });
        as_host(&sites[0], "a", |queue| {
            for number in (1..).take_while(|_| !taker.is_finished()) {
                queue.write(1, number % 256, &numbered(number)).ok();
                answered.store(number, SeqCst);
            }
        });
        taker.join().unwrap()
    });
    in_state(&sites[0], "snapshots/standby", "ready");
    accepted(&sites[0], "PATCH snapshots/owner", json!({ "labels": { "kept": "yes" } }));
    get_when(&sites[1], "snapshots/owner", |snapshot| snapshot["labels"]["kept"] == "yes");

    let latest = cluster.content("a");
    delete(&sites[1], &["exports/a"]);
    thread::scope(|scope| {
        let rollback = json!({ "snapshot": "owner" });
        scope.spawn(|| {
            expect_refusal(&sites[0], "POST volumes/a/rollback", rollback, "in_use", "another gateway")
        });
        expect_refusal(&sites[1], "DELETE volumes/a", NONE, "in_use", "another gateway");
    });
    assert!(cluster.content("a") == latest);
    export(&sites[1], "a", "standby");

    first.kill();
    in_state(&sites[1], "volumes/a", "online");
    for (name, allowed) in bounds {
        create(&sites[1], name, json!({ "from_snapshot": name }));
        let content = cluster.content(name);
        let number = |block: &[u8]| u64::from_le_bytes(block[..8].try_into().unwrap());
        let last = content.chunks(BLOCK).map(number).max().unwrap();
        assert!(allowed.contains(&last), "{name} ends at write {last}, not in {allowed:?}");
        let mut expected = Vec::from_iter((last - 255..=last).map(numbered));
        expected.sort_by_key(|block| number(block) % 256);
        assert!(content == expected.concat(), "{name} is of no one instant");
    }
    accepted(&sites[1], "POST volumes/a/rollback", json!({ "snapshot": "owner" }));
    in_state(&sites[1], "volumes/a", "online");
    assert!(cluster.content("a") == cluster.content("owner"));
}

#[test]
fn two_gateways_never_give_the_same_space_or_name_away_and_a_full_pool_can_be_emptied() {
    let cluster = Cluster::for_pools();
    cluster.set_quota(50 * MIB);
    let sites = [1, 2].map(|id| cluster.pool_gateway(id, false));
    let _appliances = sites.each_ref().map(serve_pool);
    assert_eq!(get_when(&sites[0], "pools/p", |pool| pool["available"] != 0)["capacity"], 50 * MIB);
    // Returns the gateway that has won, and the other's answer.
    let race = |route: &str, bodies: [Value; 2]| {
        let answers = thread::scope(|scope| {
            let ask = |index: usize| send(&sites[index], route, bodies[index].clone());
            let other = scope.spawn(move || ask(1));
            [ask(0), other.join().unwrap()]
        });
        let winner =
            answers.iter().position(|(code, _)| *code < 300).unwrap_or_else(|| panic!("{answers:?}"));
        (winner, answers[1 - winner].1.clone())
    };
    let (winner, lost) = race("POST volumes", [1, 2].map(|_| json!({ "name": "same", "size": "1MiB" })));
    assert_eq!(lost["code"], "clash", "{lost}");
    delete(&sites[winner], &["volumes/same"]);

    let names = ["x", "y"];
    let (winner, lost) = race("POST volumes", names.map(|name| json!({ "name": name, "size": "40MiB" })));
    assert_eq!(lost["code"], "no_space", "{lost}");
    let (site, name, route) = (&sites[winner], names[winner], format!("volumes/{}", names[winner]));
    export(site, name, "online");
    expect_refusal(site, &format!("PATCH {route}"), json!({ "size": "50MiB" }), "no_space", "available");
    write(site, name, 0, &pattern(1, 6 * MIB));
    get_when(site, &route, |volume| volume["allocated"] == 6 * MIB);
    let available = |pool: &Value| pool["available"].as_u64().unwrap() as usize / MIB;
    get_when(site, "pools/p", |pool| pool["used"].as_u64() >= Some(6 << 20) && available(pool) == 9);
    take_snapshot(site, "one", name);
    get_when(&sites[1 - winner], "pools/p", |pool| available(pool) == 3);
    take_snapshot(site, "unchanged", name);
    write(site, name, 0, &pattern(2, 6 * MIB));
    expect_refusal(
        site,
        "POST snapshots",
        json!({ "name": "two", "volume": name }),
        "no_space",
        "needs 6 MiB",
    );
    eventually("the refused one to go", || cluster.snapshots_of(name).len() == 2);

    // A deleted volume keeps only what its snapshots hold.
    cluster.fill();
    delete(site, &[&format!("exports/{name}"), &route, "snapshots/unchanged"]);
    get_when(site, "pools/p", |pool| pool["used"].as_u64().is_some_and(|used| used < 7 << 20));
    delete(site, &["snapshots/one"]);
    get_when(site, "pools/p", |pool| pool["used"].as_u64().is_some_and(|used| used < 1 << 20));
    cluster.set_quota(50 * MIB);
    cluster.expect_no_orphans();
}
