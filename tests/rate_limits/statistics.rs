//! The time spent waiting, and the sums by host.

use support::commands::run;
use support::nvme::expect_connections;

use super::*;

const APP: &str = "nqn.2026-12.com.example:app";

#[test]
fn a_hosts_sums_cover_its_paths_and_outlast_its_connections() {
    let site = direct_site(&[&two_cores()]);
    let appliance = serve_limited(&site, json!({ "max_iops": 5000, "max_bandwidth": "10MiB" }));
    let mut controllers = Transport::BOTH.map(|transport| host(&site, transport, "app").connect("both"));
    let mut other_controller = host(&site, Transport::Tcp, "other").connect("both");
    let (mut queues, mut other) =
        (controllers.each_mut().map(Controller::io_queue), other_controller.io_queue());
    other.read(FREE, 0, 3);
    let start = Instant::now();
    for queue in &mut queues {
        // No burst covers its first two parts, so it waits 0.1 s or more for the third.
        queue.run(Command::io(nvm::WRITE_ZEROES, LIMITED, 0, 768), Data::None).ok();
        queue.write(FREE, 0, &pattern(1, BLOCK)).ok();
    }
    let taken = start.elapsed().as_nanos() as u64;
    let stats = wait_for("the writes to be counted", || {
        Some(appliance.stats()).filter(|stats| stats["hosts"][APP]["commands"]["write"]["bytes"] == 2 * BLOCK)
    });
    let (app, limit) = (&stats["hosts"][APP], &stats["volumes"]["limited"]["limit"]);
    let waited = limit["wait_nanoseconds"].as_u64().unwrap();
    assert!(
        limit["waits"] == 2
            && limit["overruns"] == 0
            && (200_000_000..taken + 1_000_000_000).contains(&waited),
        "{limit}"
    );
    assert_eq!((&app["queues"], &app["limit"]), (&json!(2), limit));
    assert_eq!(
        stats["volumes"]["free"]["limit"],
        json!({ "waits": 0, "wait_nanoseconds": 0, "overruns": 0 })
    );
    assert_eq!(stats["hosts"]["nqn.2026-12.com.example:other"]["commands"]["read"]["bytes"], 3 * BLOCK);

    drop((queues, controllers));
    expect_connections(&appliance, 2);
    assert_eq!(appliance.stats()["hosts"][APP], merged(app, json!({ "queues": 0 })));
    let metrics = appliance.get("/metrics");
    for line in [
        format!("host_bytes_total{{host=\"{APP}\",operation=\"write\"}} 8192"),
        format!("host_limit_waits_total{{host=\"{APP}\"}} 2"),
        format!("volume_limit_wait_seconds_total{{volume=\"limited\"}} {:.9}", waited as f64 / 1e9),
        "volume_max_iops{volume=\"limited\"} 5000".into(),
        "volume_max_bandwidth_bytes{volume=\"limited\"} 10485760".into(),
    ] {
        assert!(metrics.as_str().unwrap().contains(&format!("\nrocewell_{line}\n")), "no {line}");
    }
    let tables = Vec::from_iter(run(&site, "stats").split_whitespace()).join(" ");
    for row in [format!("{APP} 0 0 2 0B 8.2kB 0"), "volume limited 2".into(), format!("host {APP} 2")] {
        assert!(tables.contains(&row), "no {row} in {tables}");
    }

    let (_, anonymous) = site.request("GET", "/api/v1/stats", None).unwrap();
    let hosts = anonymous["hosts"].as_object().unwrap();
    assert!(hosts.keys().all(|name| name.parse::<std::net::IpAddr>().is_ok()), "{hosts:?}");
    assert_eq!(
        hosts.values().map(|it| it["commands"]["write"]["bytes"].as_u64().unwrap()).sum::<u64>(),
        8192
    );
}
