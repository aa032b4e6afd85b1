//! `rocewell stats`: totals, or with `--watch` the rates of each interval.

mod objects;

use std::collections::HashMap;
use std::io::{self, IsTerminal, Write};
use std::time::Duration;

use clap::Args;
use serde_json::{Value, json};

use super::admin::Api;
use super::failure::Failure;
use super::table::{Columns, table};

const CLEAR_SCREEN: &str = "\x1b[H\x1b[2J";
const INTERVALS: std::ops::RangeInclusive<f64> = 0.01..=86_400.0;

const CORES: Columns = &["cpu", "busy", "hits", "misses", "operations", "sleeps"];
const VOLUMES: Columns =
    &["volume", "reads", "writes", "flushes", "read", "written", "errors", "mean", "p99"];
const HOSTS: Columns = &["host", "queues", "reads", "writes", "read", "written", "errors", "mean", "p99"];
const LIMITS: Columns = &["limited", "name", "waits", "mean_wait", "overruns"];
const CONNECTIONS: Columns =
    &["connection", "peer", "queue", "reads", "writes", "read", "written", "errors", "mean", "p99", "host"];
const TRANSPORTS: Columns = &["transport", "counters"];

#[derive(Args)]
pub struct Stats {
    /// Go on, and show the rates of each interval. With --json, print each reading on a line
    #[arg(long)]
    watch: bool,
    /// How often to look
    #[arg(long, requires = "watch", value_name = "SECONDS", default_value = "1", value_parser = interval)]
    interval: Duration,
    /// Stop after this many
    #[arg(long, requires = "watch", value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    count: Option<u64>,
    #[command(flatten)]
    api: Api,
}

fn interval(text: &str) -> Result<Duration, String> {
    let seconds = text.parse().ok().filter(|seconds| INTERVALS.contains(seconds));
    let (least, most) = INTERVALS.into_inner();
    seconds.map(Duration::from_secs_f64).ok_or(format!("give {least} to {most} seconds"))
}

impl Stats {
    pub fn run(self) -> Result<(), Failure> {
        let read = || self.api.send("GET", "stats", None);
        let mut before = read()?;
        if !self.watch {
            let totals =
                Period { before: &Value::Null, after: &before, s3_before: &Value::Null, seconds: None };
            return Ok(super::print(&if self.api.json { format!("{before:#}\n") } else { totals.tables() })?);
        }
        let clear = if io::stdout().is_terminal() { CLEAR_SCREEN } else { "" };
        for _ in 0..self.count.unwrap_or(u64::MAX) {
            std::thread::sleep(self.interval);
            let after = read()?;
            let text = match Period::between(&before, &after) {
                _ if self.api.json => format!("{after}\n"),
                period => format!("{clear}{}\n", period.tables()),
            };
            match io::stdout().write_all(text.as_bytes()) {
                Err(error) if error.kind() == io::ErrorKind::BrokenPipe => break,
                written => written?,
            }
            before = after;
        }
        Ok(())
    }
}

/// Its name, and its two readings.
type Member<'a> = (&'a String, &'a Value, &'a Value);

/// Two readings. Without `seconds` the figures are totals.
struct Period<'a> {
    before: &'a Value,
    after: &'a Value,
    /// Control's counters outlive a dataplane.
    s3_before: &'a Value,
    seconds: Option<f64>,
}

impl<'a> Period<'a> {
    fn between(before: &'a Value, after: &'a Value) -> Self {
        let seconds = increase(&before["time_nanoseconds"], &after["time_nanoseconds"]) / 1e9;
        let s3_before = &before["s3"];
        let before = if before["dataplane"] == after["dataplane"] { before } else { &Value::Null };
        Self { before, after, s3_before, seconds: Some(seconds) }
    }

    fn tables(&self) -> String {
        let heading = match self.seconds {
            _ if self.after["dataplane"].is_null() => return "The dataplane is starting\n".to_owned(),
            Some(seconds) => format!("Per second, over {seconds:.2} s\n"),
            None => "Since the dataplane started\n".to_owned(),
        };
        let mut cores: Vec<_> = self.members("cores").collect();
        cores.sort_by_key(|(cpu, ..)| cpu.parse::<usize>().ok());
        let cores = cores.into_iter().map(|member| self.core(member));
        let volume = |(name, before, after): Member| self.traffic(json!({ "volume": name }), before, after);
        let host = |(name, before, after): Member| {
            self.traffic(json!({ "host": name, "queues": after["queues"] }), before, after)
        };
        let mut tables = vec![
            table(CORES, &Vec::from_iter(cores)),
            table(VOLUMES, &Vec::from_iter(self.members("volumes").map(volume))),
            table(HOSTS, &Vec::from_iter(self.members("hosts").filter(is_present).map(host))),
            table(CONNECTIONS, &self.connections()),
            table(TRANSPORTS, &Vec::from_iter(self.members("transports").map(|each| self.transport(each)))),
        ];
        let limits = Vec::from_iter(self.limits("volume", "volumes").chain(self.limits("host", "hosts")));
        if !limits.is_empty() {
            tables.insert(3, table(LIMITS, &limits));
        }
        tables.extend(self.object_tables());
        format!("{heading}\n{}", tables.join("\n"))
    }

    fn members(&self, list: &'a str) -> impl Iterator<Item = Member<'a>> {
        members(&self.before[list], &self.after[list])
    }

    fn core(&self, (cpu, before, after): Member) -> Value {
        let busy = increase(&before["busy_nanoseconds"], &after["busy_nanoseconds"]);
        let busy = self
            .seconds
            .map_or(duration(busy), |seconds| format!("{:.0}%", (busy / 1e7 / seconds).min(100.0)));
        let mut row = json!({ "cpu": cpu, "busy": busy });
        for name in ["hits", "misses", "operations", "sleeps"] {
            row[name] = self.count(increase(&before[name], &after[name])).into();
        }
        row
    }

    /// A row for each whose commands have waited for a rate limit.
    fn limits(&self, kind: &'a str, list: &'a str) -> impl Iterator<Item = Value> {
        self.members(list).filter_map(move |(name, before, after)| {
            let [waits, nanoseconds, overruns] = ["waits", "wait_nanoseconds", "overruns"]
                .map(|field| increase(&before["limit"][field], &after["limit"][field]));
            (waits > 0.0).then(|| {
                json!({
                    "limited": kind, "name": name, "waits": self.count(waits),
                    "mean_wait": duration(nanoseconds / waits), "overruns": self.count(overruns),
                })
            })
        })
    }

    /// Admin queues are left out, as they do no I/O.
    fn connections(&self) -> Vec<Value> {
        let list = |reading: &'a Value| reading["connections"].as_array().into_iter().flatten();
        let earlier: HashMap<_, _> = list(self.before).map(|each| (each["id"].as_u64(), each)).collect();
        let row = |each: &Value| {
            let row = json!({ "connection": each["id"], "peer": each["peer"], "queue": each["queue"], "host": each["host"] });
            self.traffic(row, earlier.get(&each["id"].as_u64()).unwrap_or(&&Value::Null), each)
        };
        list(self.after).filter(|each| each["queue"] != 0).map(row).collect()
    }

    fn transport(&self, (name, before, after): Member) -> Value {
        json!({ "transport": name, "counters": self.moved(members(before, after)) })
    }

    /// Those of the counters that have grown, as `NAME=COUNT`.
    fn moved<'b>(&self, counters: impl Iterator<Item = Member<'b>>) -> Option<String> {
        let moved =
            counters.map(|(name, before, after)| (name, increase(before, after))).filter(|(_, by)| *by > 0.0);
        let moved: Vec<_> = moved.map(|(name, by)| format!("{name}={}", self.count(by))).collect();
        (!moved.is_empty()).then(|| moved.join(" "))
    }

    /// Fills in the figures of a volume, a host, a connection, a bucket or a key. The latency is that of reads and writes.
    fn traffic(&self, mut row: Value, before: &Value, after: &Value) -> Value {
        let (before, after) = (&before["commands"], &after["commands"]);
        let of = |kind: &str, field: &str| increase(&before[kind][field], &after[kind][field]);
        for (column, kind) in
            [("reads", "read"), ("writes", "write"), ("flushes", "flush"), ("others", "other")]
        {
            row[column] = self.count(of(kind, "operations")).into();
        }
        for (column, kind) in [("read", "read"), ("written", "write")] {
            row[column] = self.bytes(of(kind, "bytes")).into();
        }
        let errors = ["read", "write", "flush", "other"].map(|kind| of(kind, "errors"));
        row["errors"] = self.count(errors.iter().sum()).into();
        self.latency(row, &["read", "write"].map(|kind| (&before[kind], &after[kind])))
    }

    /// Fills in that of some kinds of command together, each given by its two readings.
    fn latency(&self, mut row: Value, kinds: &[(&Value, &Value)]) -> Value {
        let sum = |part: &dyn Fn(&Value) -> &Value| -> f64 {
            kinds.iter().map(|(before, after)| increase(part(before), part(after))).sum()
        };
        let operations = sum(&|kind| &kind["operations"]);
        if operations > 0.0 {
            let bounds = self.after["latency_bounds_nanoseconds"].as_array().into_iter().flatten();
            let buckets = bounds.filter_map(Value::as_f64).enumerate();
            let buckets = buckets.map(|(index, bound)| (bound, sum(&|kind| &kind["latency_buckets"][index])));
            row["mean"] = duration(sum(&|kind| &kind["latency_nanoseconds"]) / operations).into();
            row["p99"] = duration(value_at_rank(buckets, 0.99 * operations)).into();
        }
        row
    }

    fn bytes(&self, amount: f64) -> String {
        scaled(amount / self.seconds.unwrap_or(1.0), &["B", "kB", "MB", "GB", "TB", "PB"])
    }

    /// Rounded up, so that one error in a long interval shows.
    fn count(&self, amount: f64) -> u64 {
        (amount / self.seconds.unwrap_or(1.0)).ceil() as u64
    }
}

fn members<'a>(before: &'a Value, after: &'a Value) -> impl Iterator<Item = Member<'a>> {
    after.as_object().into_iter().flatten().map(move |(name, after)| (name, &before[name], after))
}

/// Whether a host is connected, or has done something in the period.
fn is_present((_, before, after): &Member) -> bool {
    after["queues"] != 0 || before["commands"] != after["commands"]
}

/// A counter that went back has started again from zero.
fn increase(before: &Value, after: &Value) -> f64 {
    let [before, after] = [before, after].map(|value| value.as_u64().unwrap_or(0));
    after.checked_sub(before).unwrap_or(after) as f64
}

/// Interpolates within a bucket, as Prometheus does. Each comes as its upper bound and its count.
fn value_at_rank(buckets: impl Iterator<Item = (f64, f64)>, mut rank: f64) -> f64 {
    let mut lower = 0.0;
    for (bound, count) in buckets {
        if rank <= count {
            return lower + (bound - lower) * rank / count;
        }
        (lower, rank) = (bound, rank - count);
    }
    lower
}

fn duration(nanoseconds: f64) -> String {
    scaled(nanoseconds, &["ns", "us", "ms", "s"])
}

fn scaled(mut value: f64, mut units: &[&str]) -> String {
    while value >= 999.95 && units.len() > 1 {
        (value, units) = (value / 1000.0, &units[1..]);
    }
    format!("{}{}", (value * 10.0).round() / 10.0, units[0])
}

#[cfg(test)]
mod tests {
    use super::*;

    fn reading(dataplane: u32, seconds: u64, buckets: [u64; 2]) -> Value {
        let operations = buckets[0] + buckets[1];
        let read = json!({
            "operations": operations, "bytes": operations * 4096,
            "latency_nanoseconds": operations * 1500, "latency_buckets": buckets,
        });
        json!({
            "dataplane": dataplane, "time_nanoseconds": seconds * 1_000_000_000,
            "latency_bounds_nanoseconds": [1000, 2000], "volumes": { "db": { "commands": { "read": read } } },
        })
    }

    fn volume_row(before: &Value, after: &Value) -> String {
        let tables = Period::between(before, after).tables();
        let line = tables.lines().find(|line| line.starts_with("db")).unwrap();
        line.split_whitespace().collect::<Vec<_>>().join(" ")
    }

    #[test]
    fn waits_are_shown_for_those_that_had_any_and_a_host_that_left_earlier_is_not() {
        let reading = |seconds: u64, waits: u64| {
            let limit =
                json!({ "waits": waits, "wait_nanoseconds": waits * 3_000_000, "overruns": waits / 100 });
            let (busy, gone) = (json!({ "queues": 2, "limit": limit }), json!({ "queues": 0 }));
            json!({
                "dataplane": 7, "time_nanoseconds": seconds * 1_000_000_000,
                "volumes": { "db": busy, "logs": gone }, "hosts": { "app": busy, "old": gone },
            })
        };
        let words = |before, after| {
            let tables = Period::between(&reading(10, before), &reading(12, after)).tables();
            Vec::from_iter(tables.split_whitespace()).join(" ")
        };
        let wanted =
            "LIMITED NAME WAITS MEAN_WAIT OVERRUNS volume db 200 3ms 2 host app 200 3ms 2 CONNECTION";
        assert!(words(100, 500).contains(wanted), "{}", words(100, 500));
        assert!(!words(500, 500).contains("LIMITED") && !words(500, 500).contains("old"));
    }

    #[test]
    fn rates_are_of_the_interval_alone_and_survive_a_restart() {
        let before = reading(7, 10, [5000, 0]);
        assert_eq!(volume_row(&before, &reading(7, 12, [5980, 20])), "db 500 0 0 2MB 0B 0 1.5us 1.5us");
        assert_eq!(volume_row(&before, &reading(7, 12, [5000, 0])), "db 0 0 0 0B 0B 0 - -");
        assert_eq!(volume_row(&before, &reading(8, 11, [6000, 0])), "db 6000 0 0 24.6MB 0B 0 1.5us 990ns");
    }
}
