//! An identity never moves to other data, and a namespace keeps its NSID.

use std::fs;

use serde_json::{Value, json};
use support::{Appliance, SCRATCH, Site, named, refusal};

const UUID: &str = "6f1c0d5e-8a52-4d0b-9c57-3b1f6a7e2d90";

fn file(name: &str) -> String {
    format!("[[volume]]\nname = '{name}'\nbackend = 'file'\npath = '{name}.img'\nsize = '1MiB'\n")
}

/// One that can be compared with another. Space is measured a moment after a volume opens.
fn status(appliance: &Appliance) -> Value {
    let is_measured = |volume: &Value| {
        volume["state"] != "online" || volume["backend"] != "file" || volume["allocated"].is_u64()
    };
    appliance.status_when("the space", |status| status["volumes"].as_array().unwrap().iter().all(is_measured))
}

fn volume(appliance: &Appliance, name: &str) -> Value {
    named(&status(appliance)["volumes"], name).clone()
}

/// The status of one whole run.
fn run(site: &Site) -> Value {
    let appliance = site.serve();
    let status = status(&appliance);
    appliance.stop();
    status
}

#[track_caller]
fn assert_offline(volume: &Value, cause: &str) {
    assert!(volume["state"] == "offline" && volume["reason"].as_str().unwrap().contains(cause), "{volume}");
}

fn accept(appliance: &Appliance, name: &str) -> Value {
    let output = appliance.site.admin(&["volume", "accept", name]);
    assert!(output.status.success(), "{output:?}");
    appliance.status_when("the volume", |status| named(&status["volumes"], name)["state"] == "online");
    let accepted = volume(appliance, name);
    assert!(String::from_utf8(output.stdout).unwrap().contains(accepted["uuid"].as_str().unwrap()));
    accepted
}

#[test]
fn identities_outlive_kill_9_of_the_appliance() {
    let site =
        Site::new(&[&file("a"), &file("b"), "[[export]]\nname = 'e'\nhosts = 'any'\nvolumes = ['a', 'b']"]);
    let first = status(&site.serve());
    let [a, b] = ["a", "b"].map(|name| named(&first["volumes"], name));
    assert!(a["state"] == "online" && a["uuid"] != b["uuid"] && a["nguid"] != b["nguid"]);
    let second = run(&site);
    assert_eq!((&second["volumes"], &second["exports"]), (&first["volumes"], &first["exports"]));
}

#[test]
fn swapped_files_are_offline_until_swapped_back_or_accepted_under_new_identities() {
    let site = Site::new(&[&file("a"), &file("b"), SCRATCH]);
    let swap = || {
        for (from, to) in [("a.img", "spare"), ("b.img", "a.img"), ("spare", "b.img")] {
            fs::rename(site.path(from), site.path(to)).unwrap();
        }
    };
    let first = run(&site)["volumes"].take();
    swap();
    let swapped = run(&site)["volumes"].take();
    assert_offline(&swapped[0], "backing store has changed");
    assert_offline(&swapped[1], "rocewell volume accept b");
    assert_eq!(swapped[2]["state"], "online");
    swap();
    assert_eq!(run(&site)["volumes"][0], first[0]);

    swap();
    let appliance = site.serve();
    let accepted = accept(&appliance, "a");
    for known in [&first[0], &first[1]] {
        assert!(accepted["uuid"] != known["uuid"] && accepted["nguid"] != known["nguid"]);
    }
    assert_offline(&volume(&appliance, "b"), "backing store has changed");
    drop(appliance);
    assert_eq!(run(&site)["volumes"][0], accepted);
}

#[test]
fn a_missing_file_is_not_made_afresh_and_is_served_when_it_returns() {
    let site = Site::new(&[&file("a")]);
    let first = run(&site)["volumes"].take();
    fs::rename(site.path("a.img"), site.path("away")).unwrap();
    assert!(refusal(site.command("check").output().unwrap()).contains("never made afresh"));
    let appliance = site.serve();
    assert_offline(&volume(&appliance, "a"), "a.img");
    assert!(refusal(site.admin(&["volume", "accept", "a"])).contains("no backing store"));
    assert!(!site.path("a.img").exists());
    fs::rename(site.path("away"), site.path("a.img")).unwrap();
    appliance.status_when("the volume", |status| status["volumes"] == first);
}

#[test]
fn a_file_replaced_while_the_dataplane_restarts_is_noticed() {
    let site = Site::new(&[&file("a")]);
    let appliance = site.serve();
    fs::remove_file(site.path("a.img")).unwrap();
    fs::write(site.path("a.img"), vec![0; 1 << 20]).unwrap();
    appliance.crash("dataplane");
    assert_offline(&volume(&appliance, "a"), "backing store has changed");
}

#[test]
fn a_file_that_was_cut_short_is_offline_until_accepted_even_if_lengthened_again() {
    let site = Site::new(&[&file("a")]);
    let resize = |mib: u64| {
        fs::File::options().write(true).open(site.path("a.img")).unwrap().set_len(mib << 20).unwrap()
    };
    let appliance = site.serve();
    let first = volume(&appliance, "a");
    resize(3);
    assert!(site.admin(&["reload"]).status.success());
    let grown = volume(&appliance, "a");
    assert!(grown["size"] == 3 << 20 && grown["uuid"] == first["uuid"], "{grown}");
    resize(2);
    appliance.crash("dataplane");
    assert_offline(&volume(&appliance, "a"), "cut from 3145728 down to 2097152 bytes");
    drop(appliance);

    resize(3);
    let appliance = site.serve();
    assert_offline(&volume(&appliance, "a"), "was cut");
    assert_ne!(accept(&appliance, "a")["uuid"], first["uuid"]);
}

#[test]
fn another_block_size_is_another_volume() {
    let site = Site::new(&[&file("a")]);
    let first = run(&site)["volumes"][0].take();
    site.configure(&[&file("a"), "block_size = 512"]);
    let appliance = site.serve();
    assert_offline(&volume(&appliance, "a"), "block size has changed from 4096 to 512");
    assert_ne!(accept(&appliance, "a")["uuid"], first["uuid"]);
}

#[test]
fn a_ram_volume_that_lost_its_content_has_a_new_identity() {
    let site = Site::new(&[SCRATCH]);
    let [first, second] = [run(&site), run(&site)].map(|mut status| status["volumes"][0].take());
    assert!(
        second["state"] == "online" && second["uuid"] != first["uuid"] && second["nguid"] != first["nguid"]
    );
}

#[test]
fn a_ram_volume_with_a_fixed_uuid_waits_to_be_accepted() {
    let site =
        Site::new(&[&format!("[[volume]]\nname = 'a'\nbackend = 'ram'\nsize = '1MiB'\nuuid = '{UUID}'")]);
    let first = run(&site)["volumes"][0].take();
    assert_eq!([&first["state"], &first["uuid"], &first["nguid"]], ["online", UUID, &UUID.replace('-', "")]);
    let appliance = site.serve();
    assert_offline(&volume(&appliance, "a"), "content was lost");
    appliance.crash("control");
    assert_offline(&volume(&appliance, "a"), "the identity in the config");
    assert_eq!(accept(&appliance, "a"), first);
}

#[test]
fn a_namespace_keeps_its_nsid_when_others_come_and_go() {
    let site = Site::new(&[]);
    let export = |volumes: &str| {
        let export = format!("[[export]]\nname = 'e'\nhosts = 'any'\nvolumes = [{volumes}]\n");
        site.configure(&[&export, &file("a"), &file("b"), &file("c"), &file("d")]);
    };
    let nsids = |volumes: &str| {
        export(volumes);
        let namespaces = run(&site)["exports"][0]["volumes"].take();
        Value::from_iter(namespaces.as_array().unwrap().iter().map(|namespace| namespace["nsid"].clone()))
    };
    assert_eq!(nsids("'a', 'b'"), json!([1, 2]));
    assert_eq!(nsids("'c', 'b', { name = 'd', nsid = 3 }"), json!([4, 2, 3]));
    assert_eq!(nsids("'d', 'c', 'a'"), json!([3, 4, 1]));
    export("'a', { name = 'b', nsid = 1 }");
    let said = refusal(site.command("serve").output().unwrap());
    assert!(said.contains("rocewell.toml:7: hosts know NSID 1 as volume \"a\""), "{said}");
}
