//! `GET config`, and the file that takes over what the API made.

use std::fs;

use support::commands::run;
use support::operator::*;
use support::steps::with_steps;

use crate::kinds::*;

const GUARDED: &str = "nqn.2026-12.com.example:guarded/\"é";
const LISTS: [&str; 7] = ["pools", "volumes", "listeners", "hosts", "exports", "buckets", "access-keys"];

/// Returns the config that it prints.
fn furnish(site: &Site) -> String {
    make_one_of_each(site);
    done(site, "POST hosts", json!({ "nqn": GUARDED, "secret": KEY, "controller_secret": OTHER_KEY }));
    done(site, "PATCH volumes/pooled", json!({ "labels": { "example.com/note": "it's \"quoted\" \\ # é" } }));
    done(site, "DELETE exports/e/volumes/plain", NONE);
    done(site, "PATCH exports/e", json!({ "volumes": ["pooled", "ram", "plain"] }));
    let mut controller = Host::new(site, Transport::Tcp).connect("e");
    let mut queue = controller.io_queue();
    (1..=2).for_each(|nsid| drop(queue.write(nsid, 0, &pattern(nsid.into(), BLOCK)).ok()));
    run(site, "config show")
}

/// What hosts and clients see. A RAM volume is a new one after a stop.
fn served(site: &Site) -> Vec<Value> {
    let fields =
        ["name", "id", "nqn", "state", "size", "uuid", "nguid", "serial", "volumes", "hosts", "listeners"];
    let fields = [&fields[..], &["authentication", "buckets", "labels", "address", "reason"]].concat();
    let all = LISTS.iter().flat_map(|list| get(site, list).as_array().unwrap().clone());
    let kept = all.filter(|it| it["backend"] != "ram");
    kept.map(|it| fields.iter().map(|field| it[field].clone()).collect()).collect()
}

#[track_caller]
fn expect_taken_over(site: &Site, before: &[Value]) {
    let is_opening =
        |list: &&str| get(site, list).as_array().unwrap().iter().any(|it| it["state"] == "opening");
    wait_for("all to open", || (!LISTS.iter().any(is_opening)).then_some(()));
    assert_eq!(served(site), before);
    for list in LISTS {
        assert!(get(site, list).as_array().unwrap().iter().all(|it| it["owner"] == "file"), "{list}");
    }
    let mut controller = Host::new(site, Transport::Tcp).connect("e");
    let mut queue = controller.io_queue();
    assert!((1..=2).all(|nsid| queue.read(nsid, 0, 1) == pattern(nsid.into(), BLOCK)));
}

#[test]
fn it_needs_the_token_and_names_the_files_that_hold_its_secrets() {
    let site = site(&[&format!("[[host]]\nnqn = '{HOST_NQN}2'\nsecret_file = 'key'\n")]);
    fs::write(site.path("key"), KEY).unwrap();
    let _appliance = serve(&site);
    let text = furnish(&site);
    let secret = fs::read_to_string(site.path("state/keys/k.secret")).unwrap();
    assert!(!text.contains("DHHC") && !text.contains(&secret) && !text.contains(&token(&site)), "{text}");
    let config: toml::Table = text.parse().unwrap();
    let guarded =
        config["host"].as_array().unwrap().iter().find(|host| host["nqn"].as_str() == Some(GUARDED)).unwrap();
    let paths = ["secret_file", "controller_secret_file"].map(|field| guarded[field].as_str().unwrap());
    assert_eq!(
        paths.map(|path| fs::read_to_string(path).unwrap()),
        [KEY, OTHER_KEY].map(|key| format!("{key}\n"))
    );
    assert_eq!(site.request("GET", "/api/v1/config", None).unwrap().0, 401);

    // An old config must not bring back a key that has been replaced.
    done(
        &site,
        "PATCH hosts/nqn.2026-12.com.example:guarded%2F%22%C3%A9",
        json!({ "controller_secret": null }),
    );
    fs::write(site.path("rocewell.toml"), text).unwrap();
    refused(&site, "POST reload", NONE, (400, "", "cannot read it"));
}

#[test]
fn a_reload_of_it_takes_everything_over_under_io() {
    let site = site(&[SCRATCH]);
    let appliance = serve(&site);
    let (text, before) = (furnish(&site), served(&site));
    let mut controller = Host::new(&site, Transport::Rdma).connect("e");
    let mut queue = controller.io_queue();
    fs::write(site.path("rocewell.toml"), &text).unwrap();
    done(&site, "POST reload", NONE);
    assert!(queue.read(1, 0, 1) == pattern(1, BLOCK));
    expect_taken_over(&site, &before);
    appliance.crash("control");
    expect_taken_over(&site, &before);
    let stated = |text: &str| text.parse::<toml::Table>().unwrap();
    assert_eq!(stated(&run(&site, "config show")), stated(&text));
}

#[test]
fn a_crash_in_the_middle_of_a_takeover_loses_nothing_and_a_failure_leaves_all_with_the_api() {
    with_steps(|steps| {
        let site = site(&[]);
        let appliance = serve(&site);
        let (text, before) = (furnish(&site), served(&site));
        fs::write(site.path("rocewell.toml"), text).unwrap();
        fs::create_dir(site.path("state/state.json.new")).unwrap();
        refused(&site, "POST reload", NONE, (500, "", "cannot save"));
        fs::remove_dir(site.path("state/state.json.new")).unwrap();
        appliance.crash("control");
        assert_eq!(get(&site, "exports/e")["owner"], "api");

        let (control, mut is_saved) = (appliance.pid("control"), false);
        steps.hold(move |step| {
            is_saved |= step.call == "rename" && step.path.ends_with("state.json");
            is_saved && step.call == "sync"
        });
        signal(appliance.pid("supervisor"), Signal::HUP);
        steps.wait_until_held();
        signal(control, Signal::KILL);
        wait_for("control to end", || has_ended(control).then_some(()));
        steps.release(None);
        appliance.status_when("a successor", |status| status["healthy"] == true);
        expect_taken_over(&site, &before);
    });
}

#[test]
fn a_start_with_it_serves_the_same_with_the_old_state_or_with_none() {
    for keeps_state in [true, false] {
        let site = site(&[SCRATCH]);
        let appliance = serve(&site);
        let (text, before) = (furnish(&site), served(&site));
        appliance.stop();
        if !keeps_state {
            fs::remove_file(site.path("state/state.json")).unwrap();
        }
        let elsewhere = temporary_directory();
        let path = elsewhere.path().join("copy.toml");
        fs::write(&path, text).unwrap();
        let command = |subcommand| {
            let mut command = rocewell();
            command.args([subcommand, "--config"]).arg(&path);
            command
        };
        let checked = command("check").output().unwrap();
        assert!(checked.status.success(), "{checked:?}");
        let mut appliance = site.spawn_as(command("serve"));
        appliance.wait_until_healthy();
        expect_taken_over(&site, &before);
    }
}

#[test]
fn it_makes_no_volume_afresh_under_an_identity_that_hosts_know() {
    let site = site(&[]);
    let appliance = serve(&site);
    let text = furnish(&site);
    appliance.stop();
    fs::remove_file(site.path("state/state.json")).unwrap();
    fs::remove_file(site.path("data/plain.img")).unwrap();
    fs::remove_dir_all(site.path("data/p")).unwrap();
    fs::write(site.path("rocewell.toml"), text).unwrap();
    let appliance = site.serve();
    let is_offline = |status: &Value, name| named(&status["volumes"], name)["state"] == "offline";
    appliance.status_when("both", |status| is_offline(status, "plain") && is_offline(status, "pooled"));
}

#[test]
fn the_file_takes_over_nothing_that_it_declares_otherwise() {
    let site = site(&[]);
    let _appliance = serve(&site);
    let text = furnish(&site);
    fs::write(site.path("other"), "another-secret-of-some-length").unwrap();
    let without = |start: &str| {
        String::from_iter(text.lines().filter(|it| !it.starts_with(start)).flat_map(|it| [it, "\n"]))
    };
    for (edited, kind) in [
        (without("controller_secret_file"), "host"),
        (text.replace("state/keys/k.secret", "other"), "access_key"),
        (text.replace("plain.img", "other.img"), "volume"),
        (text.replace("nsid = 7", "nsid = 8"), "export"),
        (text.replace(":4421", ":4422"), "listener"),
    ] {
        fs::write(site.path("rocewell.toml"), edited).unwrap();
        refused(&site, "POST reload", NONE, (400, "", &format!("the admin API has made a {kind}")));
    }
}
