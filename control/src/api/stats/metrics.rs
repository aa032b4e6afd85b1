//! Every metric's one description, in Prometheus's text format. The export by OTLP is made from this text.
//!
//! A scrape may share a CPU with a host's initiator. So each set of labels is escaped once, and a sample
//! is a few copies: a metrics library would first want every figure copied into a registry of its own.

mod limits;
mod objects;
mod space;
mod telemetry;

use std::collections::BTreeMap;
use std::sync::LazyLock;

use rocewell_boundary::Help;
use rocewell_engine::io_stats::{BOUNDS_NANOSECONDS, IoKind, IoTotals, Traffic};
use rocewell_objects::{Counts, TransferStats, Usage};

use super::snapshot::{ConnectionStats, HostStats, Stats, Totals};
use crate::api::audience::Audience;
use crate::model::Appliance;
use crate::model::appliance::health::Health;

/// Of connections, and of hosts. Peers decide how many there are. The JSON has them all.
const LISTED_MAX: usize = 128;
const NANOSECONDS: u64 = 1_000_000_000;

/// A name, its help, and where its value is. These are counted in control.
type Figures<T> = &'static [(&'static str, &'static str, fn(&T) -> u64)];

const TRANSFER_USAGE: Figures<Usage> = &[
    ("sessions", "Open hipobj-rc-v2 sessions.", |usage| usage.sessions),
    ("channels", "Open channels.", |usage| usage.channels),
    ("staging_bytes", "Staging memory that sessions and channels hold.", |usage| usage.staging_bytes),
];

const TRANSFERS: Figures<Counts> = &[
    ("opened", "Sessions or channels that were opened.", |counts| counts.opened),
    ("refused", "Sessions or channels that a quota refused.", |counts| counts.refused),
    ("expired", "Sessions or channels that their clients abandoned.", |counts| counts.expired),
    ("gets", "Objects or ranges sent by RDMA.", |counts| counts.gets),
    ("get_bytes", "Bytes sent by RDMA.", |counts| counts.get_bytes),
    ("puts", "Objects or parts received by RDMA.", |counts| counts.puts),
    ("put_bytes", "Bytes received by RDMA.", |counts| counts.put_bytes),
    ("failures", "Transfers that began and failed.", |counts| counts.failures),
];

static BOUND_LABELS: LazyLock<Vec<String>> = LazyLock::new(|| {
    let bounds = BOUNDS_NANOSECONDS.iter().map(|bound| (*bound as f64 / NANOSECONDS as f64).to_string());
    bounds.chain(["+Inf".to_owned()]).map(|bound| format!(",le=\"{bound}\"")).collect()
});
static OPERATION_LABELS: LazyLock<[String; IoKind::ALL.len()]> =
    LazyLock::new(|| IoKind::ALL.map(|kind| format!(",operation=\"{}\"", kind.name())));

pub fn render(appliance: &mut Appliance, audience: Audience) -> String {
    let (health, problems) = appliance.health();
    let stats = Stats::read(appliance, audience);
    let no_help = Help::default();
    let help = appliance.dataplane.as_ref().map_or(&no_help, |dataplane| &dataplane.view.counter_help);
    let mut page = Page { text: String::with_capacity(64 << 10), family: String::new() };
    page.gauge("build_info", "Always 1. The label has the version.");
    page.sample("", &[&label("version", env!("CARGO_PKG_VERSION"))], 1);
    page.gauge("healthy", "Whether I/O can be served, as /healthz has it.");
    page.sample("", &[], (health != Health::Down).into());
    page.gauge("health", "1 for the health that the status has, and 0 for the others.");
    for (state, name) in [(Health::Ok, "ok"), (Health::Degraded, "degraded"), (Health::Down, "down")] {
        page.sample("", &[&label("state", name)], (health == state).into());
    }
    page.gauge("problems", "How many problems the status lists.");
    page.sample("", &[], problems.len() as u64);

    let cores: Vec<_> =
        stats.cores.iter().map(|(cpu, totals)| (label("cpu", &cpu.to_string()), totals)).collect();
    page.counters("core", &help.core, &cores);
    page.core_pools(&stats, help);
    page.volumes(appliance, &stats, help);
    page.space(appliance);
    page.limits(appliance);
    page.hosts(&stats.hosts);
    page.connections(&stats.connections);
    page.transports(&stats, help);
    page.transfers(&stats.transfers);
    page.objects(&stats.s3);
    page.telemetry();
    page.text
}

/// `name="value"`, with the value escaped.
fn label(name: &str, value: &str) -> String {
    let mut label = String::with_capacity(name.len() + value.len() + 3);
    label.extend([name, "=\""]);
    for character in value.chars() {
        match character {
            '\\' | '"' => label.extend(['\\', character]),
            '\n' => label.push_str("\\n"),
            // The format has no escape for these, and they would reach terminals.
            _ if character.is_control() => label.push(char::REPLACEMENT_CHARACTER),
            _ => label.push(character),
        }
    }
    label + "\""
}

struct Page {
    text: String,
    /// The name of the metric being written.
    family: String,
}

impl Page {
    fn core_pools(&mut self, stats: &Stats, help: &Help) {
        for (name, help) in &help.pools {
            self.gauge(&format!("core_{name}"), help);
            for (cpu, levels) in &stats.pools {
                let level = levels.0.iter().find(|(each, _)| each == name).map_or(0, |(_, level)| *level);
                self.sample("", &[&label("cpu", &cpu.to_string())], level);
            }
        }
    }

    fn volumes(&mut self, appliance: &Appliance, stats: &Stats, help: &Help) {
        self.gauge("volume_online", "Whether the volume is open. For an RBD image, see volume_owned.");
        for volume in &appliance.config.volumes {
            self.sample("", &[&label("volume", volume.name.as_str())], appliance.is_serving(volume).into());
        }
        self.gauge("volume_owned", "Whether this gateway owns the volume's image, and Ceph answers.");
        for volume in appliance.config.volumes.iter().filter(|volume| volume.image.is_some()) {
            let name = volume.name.as_str();
            let is_owned = appliance.ownership(name).is_some_and(|it| it.is_owner && !it.is_stalled);
            self.sample("", &[&label("volume", name)], is_owned.into());
        }
        let volumes: Vec<_> =
            stats.volumes.iter().map(|(name, each)| (label("volume", name), each)).collect();
        let commands: Vec<_> = volumes.iter().map(|(labels, each)| (labels, &each.traffic)).collect();
        self.commands("volume", &commands);
        self.limit_waits("volume", &commands);
        let backends: Vec<_> = volumes.iter().map(|(labels, each)| (labels, &each.backend)).collect();
        self.counters("backend", &help.volume, &backends);
    }

    /// Those that are connected come first.
    fn hosts(&mut self, all: &BTreeMap<String, HostStats>) {
        let with = |is_connected| all.iter().filter(move |(_, host)| (host.queues > 0) == is_connected);
        let listed = with(true).chain(with(false)).take(LISTED_MAX);
        let listed = Vec::from_iter(listed.map(|(name, host)| (label("host", name), host)));
        self.gauge("hosts_omitted", "Hosts that are too many to list.");
        self.sample("", &[], (all.len() - listed.len()) as u64);
        self.gauge("host_queues", "The host's I/O queues that are open.");
        listed.iter().for_each(|(labels, host)| self.sample("", &[labels], host.queues));
        let traffic = Vec::from_iter(listed.iter().map(|(labels, host)| (labels, &host.traffic)));
        self.commands("host", &traffic);
        self.limit_waits("host", &traffic);
    }

    fn connections(&mut self, all: &[ConnectionStats]) {
        let is_io = |(kind, totals): (&IoKind, &IoTotals)| *kind != IoKind::Other && totals.operations() > 0;
        let mut active = all.iter().filter(|it| IoKind::ALL.iter().zip(&it.traffic.commands).any(is_io));
        let listed = active.by_ref().take(LISTED_MAX);
        let listed: Vec<_> = listed.map(|each| (label("connection", &each.id.to_string()), each)).collect();
        self.gauge(
            "connections",
            "Open connections. Each NVMe queue, core of a direct session, and queue pair for objects or messages is one.",
        );
        self.sample("", &[], all.len() as u64);
        self.gauge("connections_omitted", "Connections that have done I/O, but are too many to list.");
        self.sample("", &[], active.count() as u64);

        self.gauge("connection_info", "Always 1. The labels say whose connection it is.");
        for (labels, connection) in &listed {
            let details = [
                label("listener", connection.listener),
                label("peer", &connection.peer.ip().to_string()),
                label("host", connection.host.unwrap_or_default()),
                label("subsystem", connection.subsystem.unwrap_or_default()),
                label("queue", &connection.queue.unwrap_or_default().to_string()),
                label("cpu", &connection.core.to_string()),
            ];
            self.sample("", &[labels, ",", &details.join(",")], 1);
        }
        let commands: Vec<_> = listed.iter().map(|(labels, each)| (labels, &each.traffic)).collect();
        self.commands("connection", &commands);
    }

    fn transports(&mut self, stats: &Stats, help: &Help) {
        self.counter("transport_drops_total", "Packets that arrived and were dropped.");
        let mut rest = Vec::new();
        for (transport, totals) in &stats.transports {
            let (labels, mut others) = (label("transport", transport), Totals::default());
            for &(name, value) in &totals.0 {
                match name.strip_prefix("dropped_") {
                    Some(cause) => self.sample("", &[&labels, ",cause=\"", cause, "\""], value),
                    None => others.0.push((name, value)),
                }
            }
            rest.push((labels, others));
        }
        let rest: Vec<_> = rest.iter().map(|(labels, others)| (labels, others)).collect();
        self.counters("transport", &help.transport, &rest);
    }

    fn transfers(&mut self, stats: &TransferStats) {
        for (name, help, level) in TRANSFER_USAGE {
            self.gauge(&format!("transfer_{name}"), help);
            self.sample("", &[], level(&stats.usage));
            self.gauge(&format!("transfer_key_{name}"), help);
            for (key, usage) in &stats.keys {
                self.sample("", &[&label("access_key", key)], level(usage));
            }
        }
        for (name, help, count) in TRANSFERS {
            self.counter(&format!("transfer_{name}_total"), help);
            self.sample("", &["by=\"session\""], count(&stats.by_session));
            self.sample("", &["by=\"channel\""], count(&stats.by_channel));
        }
        self.counter("transfer_declined_total", "RDMA requests that were told to use HTTP.");
        self.sample("", &[], stats.declined);
    }

    /// A metric for each name that any of the members has.
    fn counters(
        &mut self,
        scope: &str,
        help: &BTreeMap<String, String>,
        members: &[(impl AsRef<str>, &Totals)],
    ) {
        let mut names = Vec::new();
        for (_, totals) in members {
            for (index, (name, _)) in totals.0.iter().enumerate() {
                if names.get(index) != Some(name) && !names.contains(name) {
                    names.push(*name);
                }
            }
        }
        for name in names {
            let of_time = name.strip_suffix("_nanoseconds");
            let stem = of_time.map_or(name.to_owned(), |stem| format!("{stem}_seconds"));
            self.counter(&format!("{scope}_{stem}_total"), help.get(name).map_or("", String::as_str));
            for (labels, totals) in members {
                match totals.0.iter().find(|(each, _)| *each == name) {
                    Some(&(_, value)) if of_time.is_some() => self.seconds("", &[labels.as_ref()], value),
                    Some(&(_, value)) => self.sample("", &[labels.as_ref()], value),
                    None => {}
                }
            }
        }
    }

    fn commands(&mut self, scope: &str, members: &[(&String, &Traffic)]) {
        let readings = members.iter().flat_map(|(labels, traffic)| {
            let readings = traffic.commands.iter().zip(&*OPERATION_LABELS);
            readings.map(|(reading, operation)| (labels.as_str(), operation, reading))
        });
        let mut counter = |name: &str, help: &str, value: fn(&IoTotals) -> u64| {
            self.counter(&format!("{scope}_{name}_total"), help);
            for (labels, operation, reading) in readings.clone() {
                self.sample("", &[labels, operation], value(reading));
            }
        };
        counter("operations", "Commands answered, failed ones included.", IoTotals::operations);
        counter("bytes", "Data that successful commands moved.", |reading| reading.bytes);
        counter("errors", "Commands answered with an error.", |reading| reading.errors);

        let help =
            "From the start of the pass that found a command to the end of the one that sent its response.";
        self.family(&format!("{scope}_latency_seconds"), "histogram", help);
        readings.for_each(|(labels, operation, reading)| self.histogram([labels, operation], reading));
    }

    /// An empty one is left out.
    fn histogram(&mut self, [first, second]: [&str; 2], reading: &IoTotals) {
        if reading.operations() == 0 {
            return;
        }
        let mut count = 0;
        for (bucket, bound) in reading.buckets.iter().zip(&*BOUND_LABELS) {
            count += bucket;
            self.sample("_bucket", &[first, second, bound], count);
        }
        self.seconds("_sum", &[first, second], reading.nanoseconds);
        self.sample("_count", &[first, second], count);
    }

    fn gauge(&mut self, name: &str, help: &str) {
        self.family(name, "gauge", help);
    }

    fn counter(&mut self, name: &str, help: &str) {
        self.family(name, "counter", help);
    }

    fn family(&mut self, name: &str, kind: &str, help: &str) {
        self.family.clear();
        self.family.extend(["rocewell_", name]);
        self.text.extend(["# HELP ", &self.family, " ", help, "\n# TYPE ", &self.family, " ", kind, "\n"]);
    }

    /// `labels` are pieces of text, commas included.
    fn sample(&mut self, suffix: &str, labels: &[&str], value: u64) {
        self.begin_sample(suffix, labels, value);
        self.text.push('\n');
    }

    fn seconds(&mut self, suffix: &str, labels: &[&str], nanoseconds: u64) {
        self.begin_sample(suffix, labels, nanoseconds / NANOSECONDS);
        // The leading 1 keeps the fraction's zeros.
        let fraction = NANOSECONDS + nanoseconds % NANOSECONDS;
        self.text.extend([".", &itoa::Buffer::new().format(fraction)[1..], "\n"]);
    }

    fn begin_sample(&mut self, suffix: &str, labels: &[&str], value: u64) {
        self.text.extend([&self.family, suffix]);
        if !labels.is_empty() {
            self.text.push('{');
            self.text.extend(labels.iter().copied());
            self.text.push('}');
        }
        self.text.push(' ');
        self.text.push_str(itoa::Buffer::new().format(value));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_cannot_end_its_label_or_its_line() {
        assert_eq!(label("host", "é\"} 1\nx\\\r\x1b"), "host=\"é\\\"} 1\\nx\\\\\u{fffd}\u{fffd}\"");
    }

    #[test]
    fn seconds_are_exact() {
        let mut page = Page { text: String::new(), family: "t".into() };
        [5, 12_000_000_340].into_iter().for_each(|nanoseconds| page.seconds("", &[], nanoseconds));
        assert_eq!(page.text, "t 0.000000005\nt 12.000000340\n");
    }
}
