//! Calls to appliances' echo services, in a closed loop or an open one.

use std::time::Duration;

use rocewell::Memory;
use rocewell::messaging::Payload;
use rocewell::rpc::{Completion, Node, Url};
use rocewell_engine::Time;
use rocewell_wire::messaging::EAGER_MAX;

use super::arguments::Gaps;
use super::report::{self, Counts, Progress, Report, Setup};
use super::verify::Summary;
use super::{Arguments, Error, Result, connect};
use crate::nettest::probe;

/// A sleep may overrun by about this much, which would count as latency.
const SLEEP_MARGIN: Duration = Duration::from_micros(200);
const DIAGNOSIS_TIMEOUT: Duration = Duration::from_secs(5);

/// When calls are due, whatever has become of the earlier ones.
struct Schedule {
    start: Time,
    /// In seconds after the start, so that rounding does not add up.
    next: f64,
    mean_gap: f64,
    gaps: Gaps,
}

impl Schedule {
    fn due(&self) -> Time {
        self.start + Duration::from_secs_f64(self.next)
    }

    fn advance(&mut self) {
        self.next +=
            self.mean_gap * if self.gaps == Gaps::Exponential { -(1.0 - fastrand::f64()).ln() } else { 1.0 };
    }
}

struct Load<'a> {
    arguments: &'a Arguments,
    node: Node,
    memory: Memory,
    /// A request is a window on these, which moves with each call when they are verified.
    bytes: Vec<u8>,
    response_size: usize,
    /// For each call in flight: when it was due, and its window's start.
    tasks: Vec<(Time, usize)>,
    idle: Vec<usize>,
    calls: usize,
    churns: usize,
    checked: u64,
    errors: u64,
}

const WINDOWS: usize = 4093;

pub fn run(arguments: &Arguments, url: Url) -> Result<()> {
    let (size, in_flight) = (arguments.size.0 as usize, arguments.in_flight());
    let response_size = arguments.rpc.response_size.map_or(size, |size| size.0 as usize);
    // Twice over, as buffers of two sizes leave gaps.
    let memory = Memory::new(2 * in_flight * (size + response_size + 128))?;
    fastrand::fill(&mut memory.buffer(memory.size())?);
    let began = Time::now();
    let mut node = connect::open_node(arguments, url, &memory)?;
    let setup = Setup { time: Time::now() - began, controllers: 0 };
    (0..=arguments.rpc.peers.len()).try_for_each(|peer| probe::ping(&mut node, peer).map(drop))?;
    report::note(format_args!("connected by {}: {} connections", node.transport(), arguments.queues()));
    let (mut bytes, tasks) = (vec![0; size + WINDOWS], vec![Default::default(); in_flight]);
    fastrand::fill(&mut bytes);
    let idle = (0..in_flight).rev().collect();
    let mut load = Load {
        arguments,
        node,
        memory,
        bytes,
        response_size,
        tasks,
        idle,
        calls: 0,
        churns: 0,
        checked: 0,
        errors: 0,
    };
    let mut counts = Counts::new(arguments.queues());
    let outcome = load.run("warming up", arguments.warmup, &mut Counts::new(arguments.queues()));
    let outcome = outcome.and_then(|()| load.run("running", arguments.seconds, &mut counts));
    load.node.shutdown_client(&mut Vec::new());
    let verified = arguments.verify.then_some(Summary { checked_blocks: load.checked, unwritten_blocks: 0 });
    let report = Report::new(arguments, &counts, setup, verified).with_transport(load.node.statistics());
    // The diagnosis is to have the same UDP port.
    drop(load.node);
    report.finish(load.errors, outcome, arguments.json).map_err(|error| explain(error, arguments, url))
}

/// Calls that go unanswered all look alike, so this finds out whether the path to an appliance is to blame.
fn explain(error: Error, arguments: &Arguments, url: Url) -> Error {
    if !matches!(&error, Error::Request(_, cause) if probe::is_silence(cause)) {
        return error;
    }
    report::note(format_args!("{error}; testing the path"));
    let options =
        arguments.connection.messaging_options().timeout(arguments.connection.timeout.min(DIAGNOSIS_TIMEOUT));
    let mut urls = [url].into_iter().chain(arguments.rpc.peers.iter().copied());
    urls.find_map(|url| probe::diagnose(url, &options)).map_or(error, Error::Path)
}

impl Load<'_> {
    /// Every call that is due before the end is made, however late.
    fn run(&mut self, phase: &'static str, limit: Duration, counts: &mut Counts) -> Result<()> {
        let (start, rpc) = (Time::now(), &self.arguments.rpc);
        let mut schedule =
            rpc.rate.map(|rate| Schedule { start, next: 0.0, mean_gap: 1.0 / rate, gaps: rpc.gaps });
        let (end, mut next_churn) = (start + limit, rpc.churn.map_or(Time::NEVER, |gap| start + gap));
        let (mut progress, mut completions, mut outcome) = (Progress::new(phase, start), Vec::new(), Ok(()));
        let mut now = start;
        loop {
            let due = |schedule: &Option<Schedule>| {
                Some(schedule.as_ref().map_or(now, Schedule::due)).filter(|due| *due < end)
            };
            while let Some(due) = due(&schedule).filter(|due| *due <= now && outcome.is_ok())
                && let Some(task) = self.idle.pop()
            {
                self.call(task, due)?;
                schedule.iter_mut().for_each(Schedule::advance);
            }
            let next = due(&schedule).filter(|_| outcome.is_ok());
            if next.is_none() && self.idle.len() == self.tasks.len() {
                return outcome;
            }
            let wake = next.filter(|_| !self.idle.is_empty()).unwrap_or(Time::NEVER).min(next_churn);
            self.node.progress(&mut completions, (wake - now).saturating_sub(SLEEP_MARGIN));
            now = Time::now();
            for completion in completions.drain(..) {
                outcome = outcome.and(self.finish(completion, now, counts).inspect_err(|_| self.errors += 1));
            }
            if let Some(gap) = rpc.churn.filter(|_| now >= next_churn) {
                let peer = self.churns % self.arguments.queues();
                outcome = outcome.and_then(|()| Ok(self.node.churn(peer)?));
                (self.churns, next_churn) = (self.churns + 1, Time::now() + gap);
            }
            counts.elapsed = now - start;
            progress.update(now, counts);
        }
    }

    #[inline]
    fn call(&mut self, task: usize, due: Time) -> Result<()> {
        let (size, window) = (self.arguments.size.0 as usize, self.calls % WINDOWS);
        let payload: Payload<'_> = match size <= EAGER_MAX || self.arguments.verify {
            true => self.bytes[window..][..size].into(),
            false => self.memory.buffer(size)?.into(),
        };
        // In a closed loop each peer keeps its share of the tasks. An open one takes the peers in turn.
        let peer =
            if self.arguments.rpc.rate.is_some() { self.calls } else { task } % self.arguments.queues();
        self.node.call(peer, probe::echo_call(payload, self.response_size).tag(task as u64));
        (self.tasks[task], self.calls) = ((due, window), self.calls + 1);
        Ok(())
    }

    #[inline]
    fn finish(&mut self, completion: Completion, now: Time, counts: &mut Counts) -> Result<()> {
        let Completion { peer, tag, result, .. } = completion;
        let ((due, window), size) = (self.tasks[tag as usize], self.arguments.size.0 as usize);
        self.idle.push(tag as usize);
        let response = result.map_err(|source| Error::Request("a call".into(), source))?;
        let echoed = if self.arguments.verify { size.min(self.response_size) } else { 0 };
        if response.len() != self.response_size || response[..echoed] != self.bytes[window..][..echoed] {
            return Err(Error::WrongResponse(peer));
        }
        self.checked += 1;
        counts.record(peer, size + response.len(), now.nanos_since(due));
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn gaps_have_their_mean_and_their_shape() {
        fastrand::seed(1);
        for (gaps, share_over_twice_the_mean) in [(Gaps::Constant, 0.0), (Gaps::Exponential, (-2f64).exp())] {
            let mut schedule = Schedule { start: Time(0), next: 0.0, mean_gap: 1e-3, gaps };
            let is_long = |_: &u32| {
                let before = schedule.next;
                schedule.advance();
                schedule.next - before > 2e-3
            };
            let share = (0..100_000).filter(is_long).count() as f64 / 1e5;
            assert!((schedule.next - 100.0).abs() < 1.0 && (share - share_over_twice_the_mean).abs() < 0.005);
        }
    }
}
