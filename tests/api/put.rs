//! PUT makes a resource so, can be repeated, and takes what GET gave.

use std::fs;

use support::operator::*;

use crate::kinds::*;

#[test]
fn of_many_at_once_one_creates_and_a_repeat_saves_nothing() {
    let site = site(&[]);
    let _appliance = serve(&site);
    for (route, body) in one_of_each(&site) {
        let put = |body: &Value| send_with(&site, &format!("PUT {route}"), &[], body);
        assert_eq!(at_once(4, |_| put(&body).status), [200, 200, 200, 201], "{route}");
        let (before, tag) = (last_writes(&site), etag(&site, &route));
        for repeat in [put(&body), put(&get(&site, &route))] {
            assert_eq!((repeat.status, repeat.etag.as_ref()), (200, Some(&tag)), "{route}: {}", repeat.text);
        }
        assert_eq!(last_writes(&site), before, "{route}");
    }
}

#[test]
fn what_get_gave_makes_each_afresh_and_serves_the_data_that_was_left() {
    let site = site(&[]);
    let _appliance = serve(&site);
    let routes = make_one_of_each(&site);
    let (mut controller, data) = (Host::new(&site, Transport::Tcp).connect("e"), pattern(1, BLOCK));
    controller.io_queue().write(1, 0, &data).ok();
    let answers = Vec::from_iter(routes.iter().map(|route| get(&site, route)));
    routes.iter().rev().for_each(|route| drop(done(&site, &format!("DELETE {route}"), NONE)));

    for (route, answer) in routes.iter().zip(&answers) {
        let statuses = [(); 2].map(|()| send(&site, &format!("PUT {route}"), answer.clone()));
        assert_eq!((statuses[0].0, statuses[1].0), (201, 200), "{route}: {statuses:?}");
        let made = &statuses[0].1;
        for field in ["size", "block_size", "path", "address", "hosts", "buckets", "overcommit"] {
            assert_eq!(made[field], answer[field], "{route}");
        }
        assert!(
            made["uuid"].is_null() || made["uuid"] != answer["uuid"],
            "{route} has its forerunner's identity"
        );
    }
    assert_eq!(get(&site, "exports/e")["volumes"], answers[7]["volumes"]);
    let mut controller = Host::new(&site, Transport::Tcp).connect("e");
    controller.identify::<[u8; 4096]>(rocewell_wire::nvme::identify::cns::NAMESPACE, 1);
    assert!(controller.io_queue().read(1, 0, 1) == data);
}

#[test]
fn a_pools_volume_that_was_kept_is_served_again_by_its_answer_alone() {
    let site = site(&[]);
    let _appliance = serve(&site);
    make_one_of_each(&site);
    let answer = done(&site, "PUT volumes/kept", json!({ "size": "2MiB" }));
    done(&site, "DELETE volumes/kept?keep_data=true", NONE);
    refused_as(&site, "PUT volumes/kept", json!({ "size": "2MiB" }), (409, "clash", "name"));
    assert_eq!(done(&site, "PUT volumes/kept", answer)["size"], 2 * MIB);
}

#[test]
fn what_the_file_declares_is_so_already_or_is_the_files() {
    let objects =
        "[[bucket]]\nname = 'bucket'\npath = 'outside'\n[[access_key]]\nid = 'k'\nsecret_file = 'secret'\n";
    let host =
        format!("[[host]]\nnqn = '{HOST_NQN}'\nsecret_file = 'key'\n[[pool]]\nname = 'p'\npath = 'pool'\n");
    let volume = "[[volume]]\nname = 'f'\nbackend = 'file'\npath = 'f.img'\nsize = '1MiB'\n";
    let site = site(&[SCRATCH, objects, &host, volume]);
    fs::write(site.path("secret"), "a-secret-of-some-length").unwrap();
    fs::write(site.path("key"), KEY).unwrap();
    let _appliance = serve(&site);
    let host = format!("hosts/{HOST_NQN}");
    for route in [
        "volumes/scratch",
        "volumes/f",
        "exports/scratch",
        "listeners/rdma",
        "buckets/bucket",
        "access-keys/k",
        "pools/p",
        &host,
    ] {
        let (answer, request) = (get(&site, route), format!("PUT {route}"));
        assert_eq!(send(&site, &request, answer.clone()).0, 200, "{route}");
        refused_as(
            &site,
            &request,
            merged(&answer, json!({ "labels": { "a": "b" } })),
            (409, "declared", "labels"),
        );
    }
    done(&site, "PUT volumes/scratch", json!({ "backend": "RAM", "size": 16 * MIB, "block_size": "4KiB" }));
}

#[test]
fn what_is_left_out_returns_to_its_default_but_data_and_identities_stay() {
    let site = site(&[]);
    let _appliance = serve(&site);
    make_one_of_each(&site);
    let file = json!({ "backend": "file", "path": "plain.img" });
    let cached =
        done(&site, "PUT volumes/plain", merged(&file, json!({ "size": "2MiB", "write_cache": true })));
    let bare = done(&site, "PUT volumes/plain", file);
    assert_eq!(
        json!([cached["write_cache"], bare["write_cache"], bare["size"]]),
        json!([true, false, 2 * MIB])
    );
    assert_eq!(bare["uuid"], cached["uuid"]);
    assert_eq!(done(&site, "PUT volumes/ram", json!({ "backend": "ram" }))["block_size"], 512);

    let named = json!({ "nqn": "nqn.2026-12.com.example:own", "serial": "S1", "listeners": ["l"] });
    let before = done(&site, "PATCH exports/e", named);
    let after =
        done(&site, "PUT exports/e", json!({ "volumes": ["ram", "plain", "pooled"], "hosts": "any" }));
    for field in ["nqn", "serial", "volumes"] {
        assert_eq!(after[field], before[field]);
    }
    assert_eq!(after["listeners"], json!(["rdma", "tcp", "l"]));
}

#[test]
fn what_the_appliance_chose_is_not_fixed_by_putting_it_back() {
    let site = site(&[]);
    let appliance = serve(&site);
    let (volume, export) = (create_volume(&site, "a", "ram"), create_export(&site, &["a"]));
    let labels = json!({ "labels": { "a": "b" } });
    done(&site, "PUT volumes/a", merged(&volume, labels.clone()));
    done(&site, "PUT exports/e", merged(&export, labels));
    done(&site, "PUT listeners/later", json!({ "protocol": "nvme-tcp", "address": site.address(4421) }));
    let export = get(&site, "exports/e");
    assert_eq!(export["listeners"], json!(["rdma", "tcp", "later"]));
    assert_eq!(
        done(&site, "PUT exports/e", merged(&export, json!({ "listeners": ["tcp"] })))["listeners"],
        json!(["tcp"])
    );

    // A RAM volume whose identity was fixed would be offline now.
    appliance.stop();
    let _appliance = serve(&site);
    let again = get(&site, "volumes/a");
    assert!(again["state"] == "online" && again["uuid"] != volume["uuid"], "{again}");
}

#[test]
fn a_hosts_keys_stay_until_they_are_taken_away_and_an_answer_makes_no_host_without_them() {
    let site = site(&[]);
    let _appliance = serve(&site);
    let put = format!("PUT hosts/{HOST_NQN}");
    let answer = done(&site, &put, json!({ "secret": KEY, "controller_secret": OTHER_KEY }));
    assert_eq!(done(&site, &put, json!({ "labels": { "a": "b" } }))["authentication"], "two-way");
    assert_eq!(done(&site, &put, answer.clone())["authentication"], "two-way");
    assert_eq!(done(&site, &put, json!({ "controller_secret": null }))["authentication"], "one-way");
    done(&site, &format!("DELETE hosts/{HOST_NQN}"), NONE);
    refused_as(&site, &put, answer.clone(), (400, "invalid", "secret"));
    refused_as(&site, &put, merged(&answer, json!({ "secret": KEY })), (400, "invalid", "controller_secret"));
}

#[test]
fn an_access_keys_secret_is_told_once_and_stays() {
    let site = site(&[]);
    let _appliance = serve(&site);
    let made = done(&site, "PUT access-keys/k", json!({}));
    let changed = done(&site, "PUT access-keys/k", merged(&made, json!({ "labels": { "a": "b" } })));
    assert_eq!(changed["secret"], NONE);
    assert_eq!(made["secret"], fs::read_to_string(site.path("state/keys/k.secret")).unwrap());
    refused_as(&site, "PUT access-keys/k", json!({ "secret": "another" }), (409, "clash", "secret"));
    refused_as(
        &site,
        "PUT access-keys/other",
        json!({ "secret": made["secret"] }),
        (400, "invalid", "secret"),
    );
}

#[test]
fn what_cannot_change_is_a_clash_and_a_bad_body_is_refused() {
    let site = site(&[]);
    let _appliance = serve(&site);
    make_one_of_each(&site);
    done(&site, "PUT pools/q", json!({ "path": "q" }));
    for (route, field, value) in [
        ("volumes/plain", "path", json!("other.img")),
        ("volumes/plain", "size", json!(4096)),
        ("volumes/plain", "block_size", json!(512)),
        ("volumes/plain", "read_only", json!(true)),
        ("volumes/plain", "uuid", json!("11111111-2222-4333-8444-555555555555")),
        ("volumes/ram", "backend", json!("null")),
        ("volumes/pooled", "pool", json!("q")),
        ("volumes/pooled", "from_volume", json!("plain")),
        ("pools/p", "path", json!("elsewhere")),
        ("buckets/bucket", "path", json!("elsewhere")),
    ] {
        let body = merged(&get(&site, route), json!({ field: value }));
        refused_as(&site, &format!("PUT {route}"), body, (409, "clash", field));
    }
    let answer = get(&site, "volumes/ram");
    for (field, value) in [("name", json!("other")), ("sate", json!("online")), ("lables", NONE)] {
        refused_as(
            &site,
            "PUT volumes/ram",
            merged(&answer, json!({ field: value })),
            (400, "invalid", field),
        );
    }
    refused_as(&site, "PUT volumes/no%20name", json!({ "size": 4096 }), (400, "invalid", "name"));
    let withheld = site.request("GET", "/api/v1/exports/e", None).unwrap().1;
    refused(&site, "PUT exports/e", withheld, (400, "hosts[0]", "with the admin token"));
}

#[test]
fn a_repeated_post_exists_and_another_clashes() {
    let site = site(&[]);
    let _appliance = serve(&site);
    make_one_of_each(&site);
    for (route, body) in one_of_each(&site) {
        let (list, name) = route.split_once('/').unwrap();
        let key = [("hosts", "nqn"), ("access-keys", "id")]
            .iter()
            .find(|it| it.0 == list)
            .map_or("name", |it| it.1);
        let (request, body) = (format!("POST {list}"), merged(&body, json!({ key: name })));
        refused_as(&site, &request, body.clone(), (409, "exists", key));
        refused_as(&site, &request, merged(&body, json!({ "labels": { "a": "b" } })), (409, "clash", key));
    }
    let plain =
        json!({ "name": "plain", "backend": "file", "path": site.path("data/./plain.img"), "size": MIB });
    refused_as(&site, "POST volumes", plain, (409, "exists", "name"));
    refused_as(
        &site,
        "POST volumes",
        json!({ "name": "pooled", "pool": "p", "size": MIB }),
        (409, "exists", "name"),
    );
    refused_as(&site, "POST volumes", json!({ "name": "pooled", "size": "2MiB" }), (409, "clash", "name"));
}

#[test]
fn a_repeat_waits_for_the_creation_that_it_repeats() {
    let site = site(&[]);
    let appliance = serve(&site);
    let (dataplane, body) = (appliance.pid("dataplane"), json!({ "backend": "ram", "size": "1PiB" }));
    signal(dataplane, Signal::STOP);
    std::thread::scope(|scope| {
        let both = scope.spawn(|| at_once(2, |_| send(&site, "PUT volumes/a", body.clone()).0));
        appliance.status_when("the first save", |status| status["volumes"][0]["name"] == "a");
        signal(dataplane, Signal::CONT);
        assert_eq!(both.join().unwrap(), [400, 400]);
    });
}

#[test]
fn a_put_that_had_to_wait_is_not_given_the_tag_of_a_later_change() {
    let site = site(&[]);
    let appliance = serve(&site);
    let dataplane = appliance.pid("dataplane");
    let with_label = |value: &str| json!({ "hosts": "any", "labels": { "by": value } });
    let put = |value: &str| send_with(&site, "PUT exports/e", &[], &with_label(value));
    let saved = |value: &str| {
        appliance.status_when("the save", |status| status["exports"][0]["labels"]["by"] == value)
    };
    signal(dataplane, Signal::STOP);
    let [first, second] = std::thread::scope(|scope| {
        let first = scope.spawn(|| put("first"));
        saved("first");
        let second = scope.spawn(|| put("second"));
        saved("second");
        signal(dataplane, Signal::CONT);
        [first, second].map(|request| request.join().unwrap())
    });
    assert_eq!(first.body["labels"]["by"], "first");
    assert!(first.etag != second.etag && second.etag == Some(etag(&site, "exports/e")));
}
