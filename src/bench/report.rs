//! Counting, the progress line, and the final report.

use std::collections::BTreeMap;
use std::fmt;
use std::io::{self, IsTerminal, Write};
use std::time::Duration;

use hdrhistogram::Histogram;
use rocewell_engine::{Time, allocations};
use serde::Serialize;

use super::arguments::Pattern;
use super::verify::Summary;
use super::{Arguments, Error, Result};

const PROGRESS_INTERVAL: Duration = Duration::from_secs(1);
const LATENCY_MAX: Duration = Duration::from_secs(3600);
const SIGNIFICANT_DIGITS: u8 = 3;

/// A line for people, on standard error. A closed pipe there is no reason to stop.
pub fn note(line: fmt::Arguments<'_>) {
    let _ = writeln!(io::stderr(), "{line}");
}

/// What connecting took.
#[derive(Clone, Copy)]
pub struct Setup {
    pub time: Duration,
    pub controllers: usize,
}

/// The operations that succeeded in one phase.
pub struct Counts {
    pub elapsed: Duration,
    /// By this thread during the phase.
    pub allocations: u64,
    bytes: u64,
    queues: Vec<QueueReport>,
    nanoseconds: Histogram<u64>,
}

impl Counts {
    pub fn new(queues: usize) -> Self {
        let nanoseconds = Histogram::new_with_max(LATENCY_MAX.as_nanos() as u64, SIGNIFICANT_DIGITS);
        let nanoseconds = nanoseconds.expect("the bounds are valid");
        let queues = vec![QueueReport { operations: 0 }; queues];
        Self { elapsed: Duration::ZERO, allocations: 0, bytes: 0, queues, nanoseconds }
    }

    #[inline]
    pub fn record(&mut self, queue: usize, bytes: usize, nanoseconds: u64) {
        self.bytes += bytes as u64;
        self.queues[queue].operations += 1;
        self.nanoseconds.saturating_record(nanoseconds);
    }

    fn operations(&self) -> u64 {
        self.nanoseconds.len()
    }
}

/// The last second's rate on standard error: one line that is redrawn on a terminal, and a line a second
/// elsewhere.
pub struct Progress {
    phase: &'static str,
    is_terminal: bool,
    is_drawn: bool,
    since: Time,
    operations: u64,
    bytes: u64,
    allocations_before: u64,
}

impl Progress {
    pub fn new(phase: &'static str, now: Time) -> Self {
        let (is_terminal, allocations_before) = (io::stderr().is_terminal(), allocations::on_this_thread());
        Self { phase, is_terminal, is_drawn: false, since: now, operations: 0, bytes: 0, allocations_before }
    }

    #[inline]
    pub fn update(&mut self, now: Time, counts: &mut Counts) {
        counts.allocations = allocations::on_this_thread() - self.allocations_before;
        if now >= self.since + PROGRESS_INTERVAL {
            self.draw(now, counts);
        }
    }

    #[cold]
    fn draw(&mut self, now: Time, counts: &Counts) {
        let seconds = (now - self.since).as_secs_f64();
        let iops = (counts.operations() - self.operations) as f64 / seconds;
        let megabytes = (counts.bytes - self.bytes) as f64 / seconds / 1e6;
        let (phase, elapsed) = (self.phase, counts.elapsed.as_secs());
        let end = if self.is_terminal { "\x1b[K\r" } else { "\n" };
        // One write: standard error has no buffer, and the load stands still meanwhile.
        let mut line = io::Cursor::new([0; 128]);
        let _ = write!(line, "{phase}: {elapsed} s, {iops:.0} IOPS, {megabytes:.1} MB/s{end}");
        let _ = io::stderr().write_all(&line.get_ref()[..line.position() as usize]);
        (self.is_drawn, self.since, self.operations, self.bytes) =
            (true, now, counts.operations(), counts.bytes);
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        if self.is_terminal && self.is_drawn {
            let _ = io::stderr().write_all(b"\x1b[K");
        }
    }
}

#[derive(Clone, Copy, Serialize)]
struct QueueReport {
    operations: u64,
}

#[derive(Serialize)]
struct Latency {
    mean: f64,
    p50: f64,
    p90: f64,
    p99: f64,
    p999: f64,
    max: f64,
}

#[derive(Serialize)]
pub struct Report<'a> {
    pattern: Pattern,
    size: u64,
    depth: u16,
    seconds: f64,
    operations: u64,
    iops: f64,
    bytes_per_second: f64,
    errors: u64,
    latency_us: Latency,
    queues: &'a [QueueReport],
    idle_queues: u16,
    controllers: usize,
    setup_us: f64,
    allocations: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    verify: Option<Summary>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    transport: BTreeMap<&'static str, u64>,
}

impl<'a> Report<'a> {
    pub fn new(arguments: &Arguments, counts: &'a Counts, setup: Setup, verify: Option<Summary>) -> Self {
        let seconds = counts.elapsed.as_secs_f64();
        let rate =
            |count: u64| if seconds > 0.0 { (count as f64 / seconds * 10.0).round() / 10.0 } else { 0.0 };
        let quantile = |quantile| counts.nanoseconds.value_at_quantile(quantile) as f64 / 1e3;
        let latency_us = Latency {
            mean: counts.nanoseconds.mean().round() / 1e3,
            p50: quantile(0.5),
            p90: quantile(0.9),
            p99: quantile(0.99),
            p999: quantile(0.999),
            max: quantile(1.0),
        };
        Self {
            pattern: arguments.pattern,
            size: arguments.size.0,
            depth: arguments.depth,
            seconds,
            operations: counts.operations(),
            iops: rate(counts.operations()),
            bytes_per_second: rate(counts.bytes),
            errors: 0,
            latency_us,
            queues: &counts.queues,
            idle_queues: arguments.idle_queues,
            controllers: setup.controllers,
            setup_us: setup.time.as_secs_f64() * 1e6,
            allocations: counts.allocations,
            verify,
            transport: BTreeMap::new(),
        }
    }

    pub fn with_transport(self, statistics: Vec<(&'static str, u64)>) -> Self {
        Self { transport: statistics.into_iter().collect(), ..self }
    }

    /// Prints it, and passes the run's outcome on. That is an error even if no operation has failed.
    pub fn finish(self, errors: u64, outcome: Result<()>, json: bool) -> Result<()> {
        let printed = Self { errors: errors.max(outcome.is_err().into()), ..self }.print(json);
        outcome.and(printed.map_err(Error::from))
    }

    fn print(&self, json: bool) -> io::Result<()> {
        let mut out = io::stdout().lock();
        if json {
            return writeln!(out, "{}", serde_json::to_string_pretty(self)?);
        }
        let Latency { mean, p50, p90, p99, p999, max } = self.latency_us;
        writeln!(out, "operations  {} in {:.2} s", self.operations, self.seconds)?;
        writeln!(out, "rate        {:.0} IOPS, {:.1} MB/s", self.iops, self.bytes_per_second / 1e6)?;
        writeln!(
            out,
            "latency us  mean {mean:.1}, p50 {p50:.1}, p90 {p90:.1}, p99 {p99:.1}, p99.9 {p999:.1}, max {max:.1}"
        )?;
        let counts = || self.queues.iter().map(|queue| queue.operations);
        if let (2.., Some(least), Some(most)) = (self.queues.len(), counts().min(), counts().max()) {
            writeln!(out, "queues      {}, with {least} to {most} operations each", self.queues.len())?;
        }
        if let Some(Summary { checked_blocks: checked, unwritten_blocks: unwritten }) = self.verify {
            writeln!(out, "verified    {checked} blocks; {unwritten} more were read unwritten")?;
        }
        let count = |name| self.transport.get(name).copied().unwrap_or(0);
        if let sent @ 1.. = count("roce_packets_sent") {
            let (gaps, again) =
                (count("roce_naks_received") + count("roce_naks_sent"), count("roce_packets_resent"));
            let advice = if gaps > 0 { "; `rocewell nettest` measures the loss" } else { "" };
            writeln!(out, "loss        {gaps} gaps seen; {again} of {sent} packets sent again{advice}")?;
        }
        writeln!(out, "errors      {}", self.errors)
    }
}
