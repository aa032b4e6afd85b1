//! The statistics and the log agree with what hosts did.

use rocewell_wire::nvme::Command;
use rocewell_wire::nvme::opcode::nvm;
use serde_json::{Value, json};
use support::host::{BLOCK, Data, Host, Transport, pattern};
use support::{Appliance, RDMA_LISTENER, SCRATCH, Site, TCP_LISTENER, refusal, rocewell, wait_for};

const DISK: &str = "[[volume]]\nname = 'disk'\nbackend = 'file'\npath = 'disk.img'\nsize = '16MiB'\n\
                    [[export]]\nname = 'disk'\nvolumes = ['disk']\nhosts = 'any'\n";
const HOSTILE: &str = "nqn.2026-12.x:\"} 1\nforged 1\\\x1b[2J";

fn site() -> Site {
    Site::new(&[RDMA_LISTENER, TCP_LISTENER, SCRATCH, DISK])
}

fn number(value: &Value) -> u64 {
    value.as_u64().unwrap_or_else(|| panic!("{value} is not a count"))
}

/// A command is counted just after its response has left.
fn stats_when(appliance: &Appliance, holds: impl Fn(&Value) -> bool) -> Value {
    wait_for("the statistics", || Some(appliance.stats()).filter(&holds))
}

fn metrics(appliance: &Appliance) -> String {
    appliance.get("/metrics").as_str().unwrap().to_owned()
}

#[track_caller]
fn sample(metrics: &str, series: &str) -> f64 {
    let value = metrics.lines().find_map(|line| line.strip_prefix(series)?.strip_prefix(' '));
    value.unwrap_or_else(|| panic!("no {series} in {metrics}")).parse().unwrap()
}

fn output(site: &Site, arguments: &[&str]) -> String {
    let output = site.admin(arguments);
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

#[test]
fn the_figures_agree_with_the_bench() {
    for transport in ["tcp", "rdma"] {
        let site = site();
        let appliance = site.serve();
        for (volume, kind, size) in [
            ("scratch", "read", 4096),
            ("scratch", "write", 4096),
            ("disk", "read", 4096),
            ("disk", "write", 65536),
        ] {
            let options = format!("--json --once --span 2MiB --depth 8 --pattern {kind} --size {size}");
            let bench =
                rocewell().args(["bench", &site.url(transport, volume)]).args(options.split(' ')).output();
            let report: Value = serde_json::from_slice(&bench.unwrap().stdout).unwrap();
            let operations = number(&report["operations"]);
            assert_eq!(operations * size, 2 << 20);

            let commands = |stats: &Value| stats["volumes"][volume]["commands"][kind].clone();
            let ours =
                commands(&stats_when(&appliance, |stats| number(&commands(stats)["bytes"]) >= 2 << 20));
            assert_eq!([&ours["operations"], &ours["bytes"], &ours["errors"]], [operations, 2 << 20, 0]);
            assert_eq!(
                ours["latency_buckets"].as_array().unwrap().iter().map(number).sum::<u64>(),
                operations
            );

            let (metrics, labels) =
                (metrics(&appliance), format!("volume=\"{volume}\",operation=\"{kind}\""));
            let get = |name: &str, more: &str| {
                sample(&metrics, &format!("rocewell_volume_{name}{{{labels}{more}}}"))
            };
            let counts = [
                get("operations_total", ""),
                get("latency_seconds_count", ""),
                get("latency_seconds_bucket", ",le=\"+Inf\""),
            ];
            assert_eq!((counts, get("bytes_total", "")), ([operations as f64; 3], f64::from(2 << 20)));
            assert_eq!(
                (get("latency_seconds_sum", "") * 1e9).round() as u64,
                number(&ours["latency_nanoseconds"])
            );
            assert!(get("latency_seconds_sum", "") > 0.0);
        }
        let stats = stats_when(&appliance, |stats| stats["connections"] == json!([]));
        assert!(
            number(&stats["transports"][if transport == "tcp" { "nvme-tcp" } else { "rdma" }]["commands"])
                > 3 * 512
        );
        assert_eq!(number(&stats["transports"]["soft"]["packets_sent"]) > 0, transport == "rdma");

        let totals = output(&site, &["stats"]);
        let row = totals.lines().find(|line| line.starts_with("disk")).unwrap();
        assert_eq!(
            row.split_whitespace().take(7).collect::<Vec<_>>(),
            ["disk", "512", "32", "1", "2.1MB", "2.1MB", "0"]
        );

        appliance.stop();
        for (cpu, core) in stats["cores"].as_object().unwrap() {
            let (log, start) = (site.log(), format!("core summary cpu={cpu} hits="));
            let hits = log.split_once(&start).unwrap().1.split(' ').next().unwrap();
            assert!(hits.parse::<u64>().unwrap() >= number(&core["hits"]));
        }
    }
}

#[test]
fn each_connection_has_its_own_operations_and_errors() {
    let site = site();
    let appliance = site.serve();
    for transport in Transport::BOTH {
        let mut controller = Host::new(&site, transport).connect("scratch");
        let (mut first, mut second) = (controller.io_queue(), controller.io_queue());
        first.write(1, 0, &pattern(1, 3 * BLOCK)).ok();
        first.run(Command::new(nvm::FLUSH, 1), Data::None).ok();
        second.read(1, 0, 2);
        assert!(!second.run(Command::io(nvm::READ, 1, 1 << 40, 1), Data::In(BLOCK)).status.is_success());

        let figures = |stats: &Value, queue: u16| {
            let mut connections = stats["connections"].as_array().unwrap().iter();
            let found =
                connections.find(|each| each["listener"] == transport.name() && each["queue"] == queue)?;
            let figures =
                |kind| ["operations", "bytes", "errors"].map(|field| number(&found["commands"][kind][field]));
            Some(["read", "write", "flush"].map(figures))
        };
        let stats = stats_when(&appliance, |stats| figures(stats, 2).is_some_and(|[read, ..]| read[2] > 0));
        assert_eq!(figures(&stats, 0), Some([[0; 3]; 3]), "admin commands are no I/O, whatever their opcode");
        assert_eq!(figures(&stats, 1), Some([[0; 3], [1, 3 * 4096, 0], [1, 0, 0]]));
        assert_eq!(figures(&stats, 2), Some([[2, 2 * 4096, 1], [0; 3], [0; 3]]));
    }
    let stats =
        stats_when(&appliance, |stats| stats["volumes"]["scratch"]["commands"]["read"]["errors"] == 2);
    assert_eq!(
        stats["volumes"]["scratch"]["commands"]["other"]["operations"], 0,
        "Connect names no namespace"
    );
}

#[test]
fn a_command_is_timed_across_the_passes_that_it_waits() {
    let site = site();
    let appliance = site.serve();
    let mut controller = Host::new(&site, Transport::Tcp).connect("scratch");
    let (mut slow, mut other) = (controller.io_queue(), controller.io_queue());
    let cid = slow.start_write(1, 0, &pattern(1, 8 * BLOCK));
    let request = slow.tcp().r2t();
    let withheld = std::time::Instant::now();
    (0..50).for_each(|_| drop(other.read(1, 100, 1)));
    let withheld = withheld.elapsed().as_nanos() as u64;
    slow.tcp().send_data(&request);
    slow.wait(cid).ok();
    let stats =
        stats_when(&appliance, |stats| stats["volumes"]["scratch"]["commands"]["write"]["bytes"] != 0);
    assert!(number(&stats["volumes"]["scratch"]["commands"]["write"]["latency_nanoseconds"]) >= withheld);
}

#[test]
fn the_space_of_pools_and_volumes_is_in_the_metrics() {
    let site = Site::new(&[
        TCP_LISTENER,
        SCRATCH,
        "[[pool]]\nname = 'p'\npath = 'pool'\n[[pool]]\nname = 'lost'\npath = 'absent/pool'\n",
        "[[volume]]\nname = 'v'\npool = 'p'\nsize = '4M'\n[[export]]\nname = 'v'\nvolumes = ['v']\nhosts = 'any'\n",
    ]);
    let appliance = site.serve();
    appliance.status_when("the volume", |status| status["volumes"][1]["state"] == "online");
    Host::new(&site, Transport::Tcp).connect("v").io_queue().write(1, 0, &pattern(1, 3 * BLOCK)).ok();
    let written = "rocewell_volume_allocated_bytes{volume=\"v\",pool=\"p\"} 12288\n";
    let metrics = wait_for("the write", || Some(metrics(&appliance)).filter(|text| text.contains(written)));

    assert_eq!(sample(&metrics, "rocewell_volume_size_bytes{volume=\"v\",pool=\"p\"}"), f64::from(4 << 20));
    assert_eq!(
        sample(&metrics, "rocewell_volume_size_bytes{volume=\"scratch\",pool=\"\"}"),
        f64::from(16 << 20)
    );
    let of_pool = |name: &str| sample(&metrics, &format!("rocewell_pool_{name}{{pool=\"p\"}}"));
    assert_eq!([of_pool("online"), of_pool("provisioned_bytes")], [1.0, f64::from(4 << 20)]);
    assert!(of_pool("used_bytes") > 0.0 && of_pool("available_bytes") > 0.0);
    assert!(of_pool("used_bytes") + of_pool("available_bytes") < of_pool("capacity_bytes"));
    assert_eq!(sample(&metrics, "rocewell_pool_online{pool=\"lost\"}"), 0.0);
    assert_eq!(metrics.matches("pool=\"lost\"").count(), 1, "an offline pool has no figures");
}

#[test]
fn a_dropped_packet_is_counted_under_its_cause() {
    let site = site();
    let appliance = site.serve();
    std::net::UdpSocket::bind((site.ip, 0)).unwrap().send_to(b"short", site.address(4791)).unwrap();
    let series = "rocewell_transport_drops_total{transport=\"soft\",cause=\"malformed\"}";
    wait_for("the drop", || (sample(&metrics(&appliance), series) == 1.0).then_some(()));
}

#[test]
fn metrics_list_only_so_many_connections_and_json_lists_all() {
    let site = site();
    let appliance = site.serve();
    let mut controllers = [(); 2].map(|()| Host::new(&site, Transport::Tcp).connect("scratch"));
    let mut queues: Vec<_> = (0..130).map(|index| controllers[index % 2].io_queue()).collect();
    queues.iter_mut().for_each(|queue| drop(queue.read(1, 0, 1)));
    let is_complete = |metrics: &String| sample(metrics, "rocewell_connections_omitted") == 2.0;
    let metrics = wait_for("all to be counted", || Some(metrics(&appliance)).filter(is_complete));
    assert_eq!(metrics.matches("rocewell_connection_info{").count(), 128);
    assert_eq!(appliance.stats()["connections"].as_array().unwrap().len(), 132);
}

#[test]
fn a_hosts_name_stays_text() {
    let site = site();
    let appliance = site.serve();
    let mut controller = Host { nqn: HOSTILE.into(), ..Host::new(&site, Transport::Tcp) }.connect("scratch");
    let mut queue = controller.io_queue();
    queue.read(1, 0, 1);
    stats_when(&appliance, |stats| {
        stats["connections"][1]["host"] == HOSTILE
            && stats["connections"][1]["commands"]["read"]["bytes"] != 0
    });
    let quoted = r#"host="nqn.2026-12.x:\"} 1\nforged 1\\"#;
    for (text, expected) in
        [(metrics(&appliance), quoted), (site.log(), quoted), (output(&site, &["stats"]), "1\\nforged")]
    {
        assert!(text.contains(expected) && !text.contains("\nforged") && !text.contains('\x1b'), "{text}");
    }
}

#[test]
fn watching_prints_rates_or_a_reading_on_each_line() {
    let site = site();
    let _appliance = site.serve();
    let watch = ["stats", "--watch", "--interval", "0.01", "--count", "3"];
    assert_eq!(output(&site, &watch).matches("Per second").count(), 3);
    let lines = output(&site, &[&watch[..], &["--json"]].concat());
    let time = |line| number(&serde_json::from_str::<Value>(line).unwrap()["time_nanoseconds"]);
    let times: Vec<_> = lines.lines().map(time).collect();
    assert!(times.len() == 3 && times.is_sorted(), "{lines}");
}

#[test]
fn the_log_level_changes_in_every_process_and_outlives_a_crash() {
    let site = site();
    let appliance = site.serve();
    let logs_a_queue = || {
        let before = site.log().len();
        let mut controller = Host::new(&site, Transport::Tcp).connect("scratch");
        controller.io_queue().read(1, 0, 1);
        site.log()[before..].contains("DEBUG dataplane: queue connected").then_some(())
    };
    assert_eq!((output(&site, &["log-level"]).as_str(), logs_a_queue()), ("info\n", None));
    assert!(refusal(site.admin(&["log-level", "loud"])).contains("level: it must be off, error"));
    assert_eq!(output(&site, &["log-level", "DEBUG"]), "debug\n");
    wait_for("the dataplane to log more", logs_a_queue);
    appliance.crash("dataplane");
    wait_for("its successor to log as much", logs_a_queue);
    appliance.crash("control");
    assert_eq!(appliance.get("/api/v1/log-level"), json!({ "level": "debug" }));

    output(&site, &["log-level", "off"]);
    appliance.crash("dataplane");
    let before = site.log();
    appliance.stop();
    assert_eq!(site.log(), before, "neither `stopping` nor the cores' summary");
}
