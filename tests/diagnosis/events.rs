//! The events that are not refusals, and the problems of files that only the next start needs.

use std::fs;

use support::commands::run;
use support::s3::*;

use crate::{list, new_key};

fn causes(events: &[Value]) -> Vec<&str> {
    events.iter().map(|event| event["cause"].as_str().unwrap()).collect()
}

#[test]
fn restarts_and_changes_are_listed_and_outlive_control() {
    let site = site(&[]);
    let appliance = serve(&site);
    for line in [
        "volume create a --backend ram --size 1M",
        "volume resize a 2M",
        "host create hidden",
        "volume delete a",
    ] {
        run(&site, line);
    }
    appliance.crash("dataplane");
    appliance.crash("control");
    let changes =
        wait_for("the changes", || Some(list(&appliance, "events?kind=change")).filter(|all| all.len() >= 4));
    assert_eq!(
        causes(&changes),
        ["deleted volume a", "created host hidden", "changed volume a: size", "created volume a"]
    );
    let restarts = list(&appliance, "events?kind=restart");
    assert_eq!(
        causes(&restarts),
        [
            "the control process ended (signal: 9 (SIGKILL)), and was started again",
            "the dataplane process ended (signal: 9 (SIGKILL)), and was started again",
            concat!("the appliance started, at version ", env!("CARGO_PKG_VERSION")),
        ]
    );
    assert!(
        restarts[0]["resource"] == "control"
            && restarts[0]["cure"].is_string()
            && restarts[2]["cure"].is_null()
    );
    assert!(run(&site, "events").contains("created volume a"));

    let monitor = fs::read_to_string(site.path("state/monitor.token")).unwrap();
    let read = |token| site.request("GET", "/api/v1/events", token).unwrap().1.to_string();
    assert!(
        read(Some(monitor.trim())).contains("created host (withheld)")
            && !read(Some(monitor.trim())).contains("hidden")
    );
    assert!(read(None).contains("SIGKILL") && !read(None).contains("created"));
}

#[test]
fn many_changes_push_out_only_changes() {
    let site = site(&[]);
    let appliance = serve(&site);
    (0..70).for_each(|number| drop(done(&site, "POST hosts", json!({ "nqn": format!("host{number}") }))));
    let changes = list(&appliance, "events?kind=change");
    assert_eq!((changes.len(), causes(&changes)[0]), (64, "created host host69"));
    assert_eq!(list(&appliance, "events?kind=restart").len(), 1);
}

#[test]
fn a_key_file_that_would_stop_the_next_start_is_a_problem() {
    let site = s3_site(&["[[host]]\nnqn = 'hidden'\nsecret_file = 'key'\n"]);
    new_key(&site, "key");
    let appliance = serve(&site);
    for (file, resource) in [("key", "host \"hidden\""), ("secret", "access key \"writer\"")] {
        fs::rename(site.path(file), site.path("away")).unwrap();
        let status = appliance.status_when(resource, |status| status["health"] == "degraded");
        let problem = &status["problems"][0];
        assert!(
            problem["resource"] == resource
                && problem["cause"].as_str().unwrap().contains("the next start would fail")
        );
        assert!(list(&appliance, "events?kind=problem").iter().any(|event| event["cure"] == problem["cure"]));
        for route in ["status", "events"] {
            let told = site.request("GET", &format!("/api/v1/{route}"), None).unwrap().1.to_string();
            assert!(!told.contains("hidden") && !told.contains("writer"), "{told}");
        }
        fs::rename(site.path("away"), site.path(file)).unwrap();
        appliance.status_when("health", |status| status["health"] == "ok");
    }
}

#[test]
fn a_download_that_fails_is_logged_with_its_bucket_and_key() {
    let tree = "[[bucket]]\nname = 'tree'\npath = 'tree'\nlayout = 'files'\n\
        [[access_key]]\nid = 'walker'\nsecret_file = 'secret'\nbuckets.tree = 'read'\n";
    let site = s3_site(&[tree]);
    shell(&site, "mkdir tree && truncate -s 1G tree/large.bin");
    let _appliance = serve(&site);
    let api = api(&site, "walker");
    let mut stream = api.dial();
    std::io::Write::write_all(&mut stream, &api.head("GET /tree/large.bin", &Headers::default())).unwrap();
    Response::read_head(&mut stream).ok();
    shell(&site, "truncate -s 0 tree/large.bin");
    _ = std::io::copy(&mut stream, &mut std::io::sink());
    let is_it =
        |line: &str| line.contains("an S3 request failed") && line.contains(" bucket=tree key=large.bin ");
    wait_for("its line", || site.log().lines().any(is_it).then_some(()));
}

#[test]
fn a_listener_is_a_problem_only_once_it_is_pending() {
    let site = Site::new(&[SCRATCH]);
    let appliance = serve(&site);
    let create = format!("listener create first --protocol nvme-tcp --address {}", site.address(4420));
    run(&site, &create);
    assert_eq!(list(&appliance, "events?kind=problem"), [] as [Value; 0]);
    assert!(!site.log().contains("no listener is listening"));
    assert!(!run(&site, "export show scratch").contains("pending"));

    run(&site, "listener delete first");
    let _squatter = wait_for("the port", || std::net::TcpListener::bind(site.address(4420)).ok());
    run(&site, &create);
    run(&site, "listener create absent --protocol nvme-tcp --address 192.0.2.77");
    let status = appliance.status_when("three problems", |status| length(&status["problems"]) == 3);
    for text in ["stop the program that has the port", "add the address to an interface"] {
        assert!(status["problems"].to_string().contains(text), "{status}");
    }
    assert!(causes(&list(&appliance, "events?kind=problem")).contains(&"no listener is listening"));
    let shown = run(&site, "export show scratch");
    assert!(shown.contains("the listener is pending (this machine does not have the address"), "{shown}");
}

#[test]
fn a_change_names_its_resource_as_the_console_does() {
    let site = site(&[]);
    let appliance = serve(&site);
    run(&site, "access-key create app --buckets models=manage");
    let change = list(&appliance, "events?kind=change").remove(0);
    assert_eq!([&change["resource"], &change["cause"]], ["access key app", "created access key app"]);
}
