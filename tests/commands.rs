//! Pools, labels and errors, as the commands show them. What needs reflinks is in tests/pools/commands.rs.

use std::fs;

use support::commands::*;
use support::operator::*;

const POOL: &str = "[[pool]]\nname = 'p'\npath = 'pool'\n";

fn has_data(site: &Site, volume: &str) -> bool {
    site.path(&format!("pool/rocewell-pool/volumes/{volume}/data")).exists()
}

/// A change is refused while a pool is opening.
fn serve_pool(site: &Site) -> Appliance<'_> {
    let appliance = serve(site);
    appliance.status_when("the pool", |status| status["pools"][0]["state"] == "online");
    appliance
}

#[test]
fn an_operator_makes_a_pool_fills_it_and_takes_it_down() {
    let site = site(&[]);
    let _appliance = serve(&site);
    assert!(refusal(attempt(&site, "volume create a --size 1M")).contains("there is no pool"));
    shows(&site, "pool create p --path p", "p api online");
    shows(&site, "volume create a --size 1M", "a api pool 1MiB 4KiB online p");
    shows(&site, "volume set a --size 1536K", "a api pool 1536KiB");
    shows(&site, "pool show p", "provisioned 1.5MiB");
    for line in ["pool list", "status"] {
        shows(
            &site,
            line,
            "NAME OWNER STATE CAPACITY USED PROVISIONED AVAILABLE OVERCOMMIT VOLUMES SNAPSHOTS",
        );
        assert!(run(&site, line).contains(" 1.5MiB "), "{line}");
    }
    assert_eq!(failure(&site, "volume create huge --size 1P")["code"], "no_space");
    assert_eq!(answer(&site, "pool set p --overcommit")["overcommit"], true);

    run(&site, "pool create q --path q");
    assert_eq!(failure(&site, "volume create b --size 1M")["field"], "pool");
    shows(&site, "volume create b --size 1M --pool q", "b api pool 1MiB 4KiB online q");
    assert_eq!(failure(&site, "pool delete q")["code"], "in_use");
    run(&site, "volume delete b --yes");
    run(&site, "pool delete q");
    assert_eq!(length(&answer(&site, "pool list")), 1);
}

#[test]
fn a_script_must_say_that_a_pools_volume_may_lose_its_data() {
    let site = site(&[POOL]);
    let _appliance = serve_pool(&site);
    for consent in ["--yes", "--delete-file"] {
        run(&site, "volume create a --size 1M");
        let said = refusal(attempt(&site, "volume delete a"));
        assert!(said.contains("destroys its data in pool p") && said.contains("--yes"), "{said}");
        assert_eq!(failure(&site, "volume delete a")["code"], "unconfirmed");
        shows(&site, "volume list", "a api pool 1MiB 4KiB online");

        let output = attempt(&site, &format!("volume delete a {consent}"));
        assert!(
            output.status.success() && String::from_utf8_lossy(&output.stderr).contains("destroys its data")
        );
        assert!(!has_data(&site, "a"));
    }
    run(&site, "volume create kept --size 2M");
    run(&site, "volume delete kept --keep-data");
    assert!(run(&site, "pool list").contains(" kept"));
    shows(&site, "volume create kept", "kept api pool 2MiB");

    run(&site, "volume create f --backend file --path f.img --size 1M");
    run(&site, "volume delete f --yes");
    assert!(site.path("data/f.img").exists(), "only --delete-file deletes a file outside a pool");
}

#[test]
fn a_person_is_asked_and_only_what_was_described_is_deleted() {
    let site = site(&[POOL]);
    let _appliance = serve_pool(&site);
    run(&site, "volume create a --size 1M");
    for reply in ["", "n", "yesterday"] {
        let mut prompt = Prompt::of(&site, "volume delete a");
        assert!(prompt.screen().contains("volume a destroys its data in pool p"), "{}", prompt.screen());
        assert!(prompt.reply(reply) == 1 && has_data(&site, "a"));
    }

    let mut prompt = Prompt::of(&site, "volume delete a");
    run(&site, "volume delete a --yes");
    run(&site, "volume create a --size 1M");
    assert!(
        prompt.reply("y") == 1 && prompt.screen().contains("not as If-Match says"),
        "{}",
        prompt.screen()
    );
    assert!(has_data(&site, "a"));

    assert!(Prompt::of(&site, "volume delete a").reply("y") == 0 && !has_data(&site, "a"));
}

#[test]
fn every_kind_of_resource_is_labelled_relabelled_and_found() {
    let site = site(&[]);
    let _appliance = serve(&site);
    let listener = format!(" --protocol nvme-tcp --address {}", site.address(4421));
    for (kind, name, flags) in [
        ("pool", "p", " --path p"),
        ("volume", "v", " --size 1M"),
        ("export", "e", " --hosts any"),
        ("host", HOST_NQN, ""),
        ("listener", "l", &listener),
        ("bucket", "models", ""),
        ("access-key", "k", " --buckets models=read"),
    ] {
        run(&site, &format!("{kind} create {name}{flags} --label team=a&b=c% --label old=1 --label tier=1"));
        let found = |filter: &str| length(&answer(&site, &format!("{kind} list --label {filter}")));
        assert_eq!(["team=a&b=c%", "team=a", "old", "old --label tier=2"].map(found), [1, 0, 1, 0], "{kind}");

        let changed = answer(&site, &format!("{kind} set {name} --label tier=2 --remove-label old"));
        assert_eq!(changed["labels"], json!({ "team": "a&b=c%", "tier": "2" }), "{kind}");
        assert!(run(&site, &format!("{kind} show {name}")).contains(" team=a&b=c%,tier=2"), "{kind}");
        run(&site, &format!("{kind} set {name} --remove-label team --remove-label tier"));
        assert!(!run(&site, &format!("{kind} list")).contains("LABELS"), "{kind}");
    }
    assert_eq!(answer(&site, "access-key show k")["buckets"], json!({ "models": "read" }));
}

#[test]
fn labels_that_are_set_at_once_all_stay() {
    let site = &site(&[]);
    let _appliance = serve(site);
    run(site, "volume create v --backend null --size 1M");
    std::thread::scope(|scope| {
        (0..6).for_each(|index| {
            _ = scope.spawn(move || run(site, &format!("volume set v --label k{index}=1")))
        });
    });
    assert_eq!(answer(site, "volume show v")["labels"].as_object().unwrap().len(), 6);
}

#[test]
fn every_failure_has_a_code_whether_or_not_it_reached_the_appliance() {
    let site = site(&[]);
    assert_eq!(failure(&site, "volume list")["code"], "unauthorized");
    let appliance = serve(&site);
    run(&site, "volume create v --backend null --size 1M");
    assert_eq!(failure(&site, "volume show w"), send(&site, "GET volumes/w", NONE).1);
    for (line, code) in [
        ("volume delete w", "not_found"),
        ("volume create v --backend null --size 1M", "exists"),
        ("volume create v --backend null --size 2M", "clash"),
        ("volume set v --label =x", "invalid"),
        ("snapshot create s --volume v", "unsupported"),
        ("status --ca-file /dev/null", "invalid"),
    ] {
        assert_eq!(failure(&site, line)["code"], code, "{line}");
    }
    assert!(attempt(&site, "volume show w").stdout.is_empty());

    let output = attempt(&site, "volume create w --size 1GB --json");
    let error: Value = serde_json::from_slice(&output.stdout).unwrap();
    assert!(output.status.code() == Some(2) && error["code"] == "invalid", "{output:?}");
    assert!(error["error"].as_str().unwrap().contains("1GiB"), "{error}");

    let real = token(&site);
    fs::write(site.path("state/admin.token"), "not the appliance's token").unwrap();
    assert_eq!(failure(&site, "volume delete v")["code"], "unauthorized");
    fs::write(site.path("state/admin.token"), real).unwrap();
    appliance.stop();
    assert_eq!(failure(&site, "volume list")["code"], "unreachable");
}

#[test]
fn a_monitor_reads_the_audit_record_and_changes_nothing() {
    let site = site(&[]);
    let _appliance = serve(&site);
    run(&site, "volume create v --backend null --size 1M");
    run(&site, "volume set v --size 2M");
    fs::copy(site.path("state/monitor.token"), site.path("state/admin.token")).unwrap();
    shows(&site, "volume list", "v api null 2MiB");
    assert_eq!(failure(&site, "volume delete v")["code"], "read_only");
    assert_eq!(failure(&site, "config show")["code"], "forbidden");

    let table = run(&site, "audit");
    let after_peer = |line: &str| Vec::from_iter(line.split_whitespace().skip(2)).join(" ");
    assert_eq!(
        Vec::from_iter(table.lines().skip(1).take(3).map(after_peer)),
        [
            "admin POST /api/v1/volumes 201 volume v created",
            "admin PATCH /api/v1/volumes/v 200 volume v: size 1MiB -> 2MiB",
            "monitor DELETE /api/v1/volumes/v read_only -",
        ]
    );
    let first = answer(&site, "audit --only changes")[0]["time"].take();
    let next = answer(&site, &format!("audit --limit 1 --since {}", first.as_str().unwrap()));
    assert!(length(&next) == 1 && next[0]["status"] == 201, "{next}");
}

#[test]
fn a_failed_health_check_prints_the_status_alone() {
    let site = site(&["[[listener]]\nprotocol = 'nvme-tcp'\naddress = '192.0.2.77'\n"]);
    site.serve().status_when("the problem", |status| {
        status["health"] == "degraded" && failure(&site, "status --check")["health"] == "degraded"
    });
}

#[test]
fn the_config_that_is_shown_serves_the_same_disks_without_the_state() {
    let site = site(&[POOL]);
    let appliance = serve_pool(&site);
    let made = answer(&site, "volume create a --size 1M --label team=web");
    run(&site, "export create e --volumes a=7 --hosts any");
    Host::new(&site, Transport::Tcp).connect("e").io_queue().write(7, 0, &pattern(1, BLOCK)).ok();
    assert_eq!(answer(&site, "config show")["volume"][0]["pool"], "p");
    let shown = run(&site, "config show");
    appliance.stop();

    fs::remove_dir_all(site.path("state")).unwrap();
    fs::write(site.path("rocewell.toml"), shown).unwrap();
    let appliance = serve_pool(&site);
    let status = appliance.status_when("the volume", |status| status["volumes"][0]["state"] != "opening");
    for field in ["state", "uuid", "labels"] {
        assert_eq!(status["volumes"][0][field], made[field], "{status:#}");
    }
    assert_eq!(Host::new(&site, Transport::Tcp).connect("e").io_queue().read(7, 0, 1), pattern(1, BLOCK));
}
