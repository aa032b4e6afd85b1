//! The audit record.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use support::operator::*;
use support::steps::with_steps;

use crate::kinds::*;
use crate::monitor::monitor_token;

fn entries(site: &Site, query: &str) -> Vec<Value> {
    get(site, &format!("audit?{query}")).as_array().unwrap().clone()
}

fn last(site: &Site) -> Value {
    entries(site, "limit=1").remove(0)
}

fn files(site: &Site) -> String {
    let paths = fs::read_dir(site.path("state/audit")).unwrap().map(|entry| entry.unwrap().path());
    paths.map(|path| fs::read_to_string(path).unwrap()).collect()
}

#[test]
fn a_change_has_its_time_source_token_outcome_and_values() {
    let site = site(&[]);
    let _appliance = serve(&site);
    let start = std::time::SystemTime::now();
    let uuid = create_volume(&site, "a", "ram")["uuid"].take();
    let [begun, made] = &entries(&site, "")[..] else { panic!("{}", files(&site)) };
    assert_eq!(
        json!([begun["event"], begun["body"]["name"], begun["id"]]),
        json!(["begun", "a", made["id"]])
    );
    let fields = ["format", "event", "token", "request", "status"].map(|field| made[field].clone());
    assert_eq!(json!(fields), json!([1, "answered", "admin", "POST /api/v1/volumes", 201]));
    assert!(made["from"].as_str().unwrap().parse::<std::net::SocketAddr>().unwrap().ip().is_loopback());
    assert!(humantime::parse_rfc3339(made["time"].as_str().unwrap()).unwrap() > start);
    assert_eq!((&made["changes"][0]["old"], &made["changes"][0]["new"]["uuid"]), (&NONE, &uuid));

    let note = "\"}\\n{\"event\": <b>";
    done(&site, "PATCH volumes/a", json!({ "size": "2MiB", "labels": { "note": note } }));
    let new = json!({ "size": 2 * MIB, "labels": { "note": note } });
    assert_eq!(
        last(&site)["changes"],
        json!([{ "kind": "volume", "name": "a", "old": { "size": MIB }, "new": new }])
    );
    assert_eq!(send(&site, "DELETE volumes/b%0Ac", NONE).0, 404);
    let refusal = last(&site);
    assert_eq!(
        json!([refusal["request"], refusal["code"]]),
        json!(["DELETE /api/v1/volumes/b\nc", "not_found"])
    );

    assert_eq!(
        files(&site).lines().map(|line| serde_json::from_str::<Value>(line).unwrap()).collect::<Vec<_>>(),
        entries(&site, "")
    );
    assert_eq!(
        entries(&site, &format!("limit=2&since={}", begun["time"].as_str().unwrap())),
        entries(&site, "")[1..3]
    );
    let mode = |path| fs::metadata(site.path(path)).unwrap().permissions().mode() & 0o777;
    assert_eq!(["state/audit", "state/audit/changes.jsonl"].map(mode), [0o700, 0o600]);
    for query in ["limit=0", "since=yesterday"] {
        refused(
            &site,
            &format!("GET audit?{query}"),
            NONE,
            (400, query.split('=').next().unwrap(), "it must be"),
        );
    }
}

#[test]
fn every_kind_of_change_says_what_it_changed() {
    let site = site(&[]);
    let _appliance = serve(&site);
    make_one_of_each(&site);
    let _controller = Host::new(&site, Transport::Tcp).connect("e");
    let host = format!("DELETE hosts/{HOST_NQN}");
    for (request, body, kinds) in [
        ("DELETE connections/1", NONE, json!(["connection"])),
        ("DELETE exports/e/volumes/pooled", NONE, json!(["export"])),
        ("DELETE volumes/pooled", NONE, json!(["volume"])),
        ("DELETE pools/p", NONE, json!(["pool"])),
        ("DELETE listeners/l", NONE, json!(["listener"])),
        (&host, NONE, json!(["host", "export"])),
        ("DELETE buckets/bucket?delete_objects=true", NONE, json!(["bucket", "access_key"])),
        ("POST gateway/drain", NONE, json!(["gateway"])),
        ("PUT log-level", json!({ "level": "debug" }), json!(["log_level"])),
    ] {
        done(&site, request, body);
        let entry = last(&site);
        let changed =
            Value::from_iter(entry["changes"].as_array().unwrap().iter().map(|it| it["kind"].clone()));
        assert_eq!(
            (changed, entry["request"].as_str().unwrap().replace("/api/v1/", "")),
            (kinds, request.to_owned())
        );
    }
}

#[test]
fn a_reload_says_what_it_changed_or_why_it_did_not() {
    let site = site(&[SCRATCH]);
    let appliance = serve(&site);
    let hang_up = |status: u16| {
        signal(appliance.pid("supervisor"), Signal::HUP);
        wait_for("the record", || entries(&site, "limit=1").pop().filter(|entry| entry["status"] == status))
    };
    configure(&site, &[&SCRATCH.replace("16MiB", "32MiB"), "[transfers]\nmax_sessions = 7\n"]);
    fs::remove_file(site.path("state/monitor.token")).unwrap();
    let entry = hang_up(204);
    let [settings, volume, token] = &entry["changes"].as_array().unwrap()[..] else { panic!("{entry}") };
    assert_eq!(
        json!([entry["from"], settings["new"]["transfers"]["max_sessions"], token["name"]]),
        json!(["SIGHUP", 7, "monitor.token"])
    );
    assert_eq!(json!([volume["old"], volume["new"]]), json!([{ "size": 16 * MIB }, { "size": 32 * MIB }]));

    configure(&site, &[SCRATCH]);
    let entry = hang_up(400);
    assert!(entry["error"].to_string().contains("never shrinks") && entry["changes"] == json!([]), "{entry}");
}

#[test]
fn no_secret_is_recorded_wherever_it_is_put() {
    let site = site(&[]);
    let _appliance = serve(&site);
    let (host, admin, wrong) = (format!("PUT hosts/{HOST_NQN}"), token(&site), "nearly-the-right-token");
    done(&site, &host, json!({ "secret": KEY }));
    done(&site, &host, json!({ "secret": OTHER_KEY }));
    let changed = last(&site)["changes"][0].take();
    assert_eq!([&changed["old"], &changed["new"]], [&json!({ "secret": "(secret)" }); 2]);
    let key = done(&site, "PUT access-keys/k", json!({}));
    done(&site, "PUT access-keys/k", merged(&key, json!({ "labels": { "pasted": admin, "too": KEY } })));
    for body in [
        json!({ "secrt": key["secret"] }),
        json!({ "nqn": KEY }),
        json!({ "secret": &KEY[10..] }),
        json!({ KEY: 1 }),
    ] {
        assert_eq!(send(&site, &host, body).0, 400);
    }
    send(&site, &format!("DELETE access-keys/k?token={admin}"), NONE);
    site.request("POST", &format!("/api/v1/reload?token={wrong}"), Some(wrong));
    let text = files(&site);
    for secret in [&KEY[10..30], &OTHER_KEY[10..30], key["secret"].as_str().unwrap(), &admin, wrong] {
        assert!(!text.contains(secret), "{secret} is in {text}");
    }
}

#[test]
fn a_flood_of_refused_tokens_is_counted_and_pushes_no_change_out() {
    let site = site(&[]);
    let _appliance = serve(&site);
    create_volume(&site, "a", "null");
    let (changes, monitor) = (entries(&site, ""), monitor_token(&site));
    for (request, bearer, token, status) in [
        ("DELETE volumes/a", None, "none", 401),
        ("DELETE volumes/a", Some(&*monitor), "monitor", 403),
        ("GET volumes/a", Some("wrong"), "wrong", 200),
        ("GET audit", None, "none", 401),
    ] {
        exchange(&site, &http_request(request, bearer, &[], ""));
        let entry = last(&site);
        assert_eq!(
            json!([entry["event"], entry["token"], entry["status"]]),
            json!(["refused", token, status])
        );
    }
    let (flood, start) = (
        http_request(&format!("POST {}", "x".repeat(8000)), Some("wrong"), &[], ""),
        std::time::Instant::now(),
    );
    assert_eq!(at_once(4, |_| (0..500).filter(|_| exchange(&site, &flood).0 == 401).count()), [500; 4]);
    let refusals = wait_for("every count", || {
        let refusals = entries(&site, "only=refusals&limit=10000");
        (refusals.iter().map(|it| it["count"].as_u64().unwrap_or(1)).sum::<u64>() == 2004).then_some(refusals)
    });
    let periods = start.elapsed().as_secs() as usize / 5 + 2;
    assert!(refusals.len() <= 55 * periods && files(&site).len() < 60_000 * periods, "{}", refusals.len());
    assert_eq!(entries(&site, "only=changes"), changes);
}

#[test]
fn a_change_that_a_crash_cuts_off_leaves_a_trace_and_no_reply_comes_before_its_record_is_durable() {
    with_steps(|steps| {
        let site = site(&[]);
        let appliance = serve(&site);
        let export = json!({ "hosts": "any" });
        std::thread::scope(|scope| {
            let mut syncs = 0;
            steps.hold(move |step| {
                syncs += usize::from(step.call == "sync" && step.path.ends_with("changes.jsonl"));
                syncs == 2
            });
            let request = scope.spawn(|| site.try_send("PUT exports/whole", &export));
            steps.wait_until_held();
            assert!(length(&get(&site, "exports")) == 1 && !request.is_finished());
            steps.release(None);
            request.join().unwrap();

            steps.hold(|step| step.call == "rename" && step.path.ends_with("state.json"));
            let request = scope.spawn(|| site.try_send("PUT exports/cut", &export));
            steps.wait_until_held();
            appliance.kill();
            steps.release(None);
            assert_eq!(request.join().unwrap(), None);
        });
        drop(appliance);
        let _appliance = serve(&site);
        let entry = last(&site);
        assert_eq!(
            json!([entry["event"], entry["request"], entry["body"]]),
            json!(["begun", "PUT /api/v1/exports/cut", export])
        );
    });
}

#[test]
fn a_full_file_is_rotated_and_one_that_cannot_be_written_stops_no_change() {
    let site = site(&[]);
    let _appliance = serve(&site);
    create_volume(&site, "a", "null");
    let (path, first) = (site.path("state/audit/changes.jsonl"), entries(&site, ""));
    fs::File::options().write(true).open(&path).unwrap().set_len(8 * MIB).unwrap();
    create_volume(&site, "b", "null");
    let all = entries(&site, "");
    assert!(all.len() == 4 && all[..2] == first && fs::read_to_string(&path).unwrap().lines().count() == 2);

    fs::remove_file(&path).unwrap();
    fs::create_dir(&path).unwrap();
    done(&site, "DELETE volumes/b", NONE);
    let log = site.log();
    assert!(
        log.lines().any(|line| line.contains("audit record cannot be written") && line.contains("volumes/b"))
    );
}

#[test]
fn work_that_outlasts_its_request_can_be_repeated_meanwhile_and_its_end_is_recorded() {
    with_steps(|steps| {
        let site = site(&[]);
        let appliance = serve(&site);
        done(&site, "PUT pools/p", json!({ "path": "p" }));
        steps.hold(|step| step.call == "truncate" && step.path.contains("rocewell-pool"));
        let put = || send(&site, "PUT volumes/a", json!({ "size": MIB })).0;
        std::thread::scope(|scope| {
            let first = scope.spawn(put);
            steps.wait_until_held();
            let deletion = scope.spawn(|| send(&site, "DELETE volumes/a", NONE).1["code"].take());
            assert_eq!((put(), first.join().unwrap(), deletion.join().unwrap()), (202, 202, json!("busy")));
        });
        steps.release(None);
        let finished = wait_for("the end", || Some(last(&site)).filter(|entry| entry["event"] == "finished"));
        let own = entries(&site, "").into_iter().filter(|entry| entry["request"] == "PUT /api/v1/volumes/a");
        let own = Value::from_iter(own.map(|entry| json!([entry["event"], entry["status"]])));
        assert_eq!(own, json!([["begun", null], ["answered", 202], ["finished", null]]));
        assert_eq!(
            (put(), &finished["changes"][0]["new"]["uuid"]),
            (200, &appliance.status()["volumes"][0]["uuid"])
        );
    });
}
