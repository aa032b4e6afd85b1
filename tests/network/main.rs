//! `rocewell nettest` and `rocewell bench rpc://` on a network with real faults. It needs root.

mod lab;

use std::process::Stdio;

use lab::{LISTENER, Lab};
use serde_json::{Value, json};
use support::s3::SECRET;
use support::{DIRECT_LISTENER, SCRATCH, TCP_LISTENER, named, refusal, serve};

const OBJECTS: &str = "[[bucket]]\nname = 'models'\npath = 'models'\n\
    [[access_key]]\nid = 'writer'\nsecret_file = 'secret'\nbuckets.models = 'read-write'\n\
    [[listener]]\nprotocol = 's3'\naddress = '{ip}:9000'\n";
const ECHO: [&str; 2] = [DIRECT_LISTENER, SCRATCH];

#[track_caller]
fn nettest(lab: &Lab, listener: &str, passes: bool) -> Value {
    let output = lab.rocewell(&format!("nettest {listener} --json --seconds 0.1")).output().unwrap();
    let report: Value = serde_json::from_slice(&output.stdout).unwrap();
    assert_eq!(
        (output.status.code(), &report["passed"]),
        (Some((!passes).into()), &json!(passes)),
        "{report:#}"
    );
    report
}

#[track_caller]
fn assert_names(report: &Value, check: &str, verdict: &str, cause: &str, cure: &str) {
    let check = named(&report["checks"], check);
    let has = |field: &str, text| check[field].as_str().is_some_and(|found| found.contains(text));
    assert!(check["verdict"] == verdict && has("cause", cause) && has("cure", cure), "{report:#}");
}

fn bench(lab: &Lab, flags: &str) -> std::process::Output {
    lab.rocewell(&format!("bench rpc://{LISTENER} --seconds 1 {flags}")).output().unwrap()
}

#[test]
fn a_sound_path_passes_and_ends_that_differ_get_a_warning() {
    let lab = Lab::new(&ECHO);
    let _appliance = serve(&lab.site);
    let report = nettest(&lab, LISTENER, true);
    for check in ["reachability", "sharing", "mtu", "latency"] {
        assert_eq!(named(&report["checks"], check)["verdict"], "ok", "{report:#}");
    }
    assert_eq!(report["mtu"], json!({"to": 4096, "from": 4096}));
    for figure in ["/latency_us/p50", "/bytes_per_second/to", "/bytes_per_second/from"] {
        assert!(report.pointer(figure).unwrap().as_f64() > Some(0.0), "{report:#}");
    }

    lab.host.run("ip link set eth0 mtu 1500");
    let output = lab.rocewell(&format!("nettest {LISTENER} --seconds 0.1")).output().unwrap();
    let text = String::from_utf8(output.stdout).unwrap();
    let lines = "mtu           warning  1024 to the appliance, 1024 from it\n  cause: this host's link carries a RoCE MTU of 1024";
    assert!(output.status.success() && text.contains(lines), "{text}");
}

#[test]
fn blocked_udp_is_named_and_not_called_connected() {
    let lab = Lab::new(&ECHO);
    let _appliance = serve(&lab.site);
    lab.drop_on_the_way("iifname to-host udp dport 4791");
    assert_names(&nettest(&lab, LISTENER, false), "reachability", "failed", "blocked", "allow UDP port 4791");
    lab.drop_on_the_way("iifname to-appliance udp dport 4791");
    let said = refusal(bench(&lab, "--timeout 5"));
    assert!(said.contains("allow UDP port 4791") && !said.contains("connected"), "{said}");
}

#[test]
fn a_link_with_a_smaller_mtu_is_found_in_either_direction() {
    let lab = Lab::new(&ECHO);
    let _appliance = serve(&lab.site);
    lab.drop_on_the_way("iifname to-appliance ip length > 2500");
    let report = nettest(&lab, LISTENER, false);
    assert_eq!(report["mtu"], json!({"to": 4096, "from": 2048}));
    assert_names(&report, "mtu", "failed", "on the way from the appliance", "raise the MTU");
    assert!(report["bytes_per_second"]["from"].as_f64() > Some(0.0), "{report:#}");

    lab.switch.run("nft flush ruleset; ip link set to-host mtu 1500");
    let report = nettest(&lab, LISTENER, false);
    assert_eq!(report["mtu"], json!({"to": 1024, "from": 1024}));
    assert_names(&report, "mtu", "failed", "in both directions", "interfaces to 1500");
}

#[test]
fn the_bench_names_dropped_large_packets() {
    let lab = Lab::new(&ECHO);
    let _appliance = serve(&lab.site);
    lab.switch.run("ip link set to-appliance mtu 1500");
    let said = refusal(bench(&lab, "--timeout 5"));
    assert!(said.contains("large ones are dropped") && !said.contains("4791"), "{said}");
    assert!(bench(&lab, "--mtu 1024").status.success());
}

#[test]
fn loss_is_measured_in_its_direction_and_the_bench_reports_it() {
    let lab = Lab::new(&ECHO);
    let _appliance = serve(&lab.site);
    for (port, lossy, sound, words) in
        [("to-host", "to", "from", "way to"), ("to-appliance", "from", "to", "way from")]
    {
        lab.drop_on_the_way(&format!("iifname {port} udp dport 4791 numgen random mod 100 < 2"));
        let report = nettest(&lab, LISTENER, false);
        let percent = |way: &str| report["loss_percent"][way].as_f64().unwrap();
        assert!((0.5..5.0).contains(&percent(lossy)) && percent(sound) == 0.0, "{report:#}");
        assert_names(&report, "loss", "failed", words, "PFC");
    }
    lab.drop_on_the_way("udp dport 4791 numgen inc mod 50 == 9");
    let output = bench(&lab, "--verify");
    let text = String::from_utf8(output.stdout).unwrap();
    assert!(output.status.success() && text.contains("`rocewell nettest` measures the loss"), "{text}");
}

#[test]
fn a_listener_that_cannot_serve_the_test_is_given_its_cure() {
    let lab = Lab::new(&[DIRECT_LISTENER, TCP_LISTENER]);
    let _appliance = serve(&lab.site);
    for other in ["192.0.2.1:4420", "192.0.2.1:4431"] {
        assert_names(&nettest(&lab, other, false), "reachability", "failed", "", "--protocol direct");
    }
    let cure = "rocewell export create nettest --hosts";
    assert_names(&nettest(&lab, LISTENER, false), "reachability", "failed", cure, "--hostnqn");
    assert!(refusal(bench(&lab, "")).contains(cure));
    support::commands::run(&lab.site, "export create nettest --hosts nqn.2026-12.io.rocewell:bench");
    nettest(&lab, LISTENER, true);
}

#[test]
fn clients_that_share_an_address_pass_a_stateful_firewall_and_a_stateless_one_is_named() {
    let lab = Lab::new(&[OBJECTS, DIRECT_LISTENER, SCRATCH]);
    std::fs::write(lab.site.path("secret"), SECRET).unwrap();
    let _appliance = serve(&lab.site);

    lab.host.filter("ct state established accept; udp dport != 4791 drop");
    let start = |_| {
        // With objects the appliance is the first to send.
        let mut command = lab.rocewell("bench s3+rdma://192.0.2.1:9000/models --pattern write --once");
        command.env("AWS_ACCESS_KEY_ID", "writer").env("AWS_SECRET_ACCESS_KEY", SECRET);
        command.stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap()
    };
    let ends = Vec::from_iter((0..8).map(start)).into_iter().map(|client| client.wait_with_output().unwrap());
    let outputs = Vec::from_iter(ends.inspect(|output| assert!(output.status.success(), "{output:?}")));
    assert!(outputs.iter().any(|output| String::from_utf8_lossy(&output.stderr).contains(", port ")));

    lab.host.filter("udp dport != 4791 drop");
    assert_names(&nettest(&lab, LISTENER, true), "sharing", "warning", "4791 taken", "49152-65535");
}
