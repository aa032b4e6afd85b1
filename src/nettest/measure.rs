//! Loss, latency and bandwidth.

use std::time::Duration;

use hdrhistogram::Histogram;
use rocewell::messaging::Payload;
use rocewell_engine::Time;
use rocewell_wire::messaging::rpc::ECHO_MAX;
use rocewell_wire::messaging::{EAGER_MAX, PACKET_BYTES};
use serde_json::json;

use super::fault::Fault;
use super::probe::{Echo, Ways, echo_call};
use super::report::Report;

/// Within a connection's credits, and few enough packets for a socket of the stock size.
const LOSS_DEPTH: usize = 24;
/// However slow the path is, so that a loss of a percent cannot go unseen.
const LOSS_CALLS_MIN: u64 = 2000;
const BANDWIDTH_DEPTH: usize = 4;

struct Load {
    sizes: Ways<usize>,
    depth: usize,
    calls_min: u64,
}

impl Load {
    /// Returns each call's nanoseconds, and the seconds that all took.
    fn run(&self, echo: &mut Echo, limit: Duration) -> Result<(Histogram<u64>, f64), Fault> {
        let (mut times, mut completions) = (Histogram::new(3).expect("the precision is valid"), Vec::new());
        let (start, mut in_flight) = (Time::now(), 0);
        loop {
            while in_flight < self.depth && (Time::now() < start + limit || times.len() < self.calls_min) {
                let request: Payload<'_> = match self.sizes.to {
                    size @ ..=EAGER_MAX => [0; EAGER_MAX][..size].into(),
                    size => echo.memory.buffer(size).map_err(Fault::Local)?.into(),
                };
                echo.node.call(0, echo_call(request, self.sizes.from).tag(Time::now().0));
                in_flight += 1;
            }
            if in_flight == 0 {
                return Ok((times, (Time::now() - start).as_secs_f64()));
            }
            echo.node.progress(&mut completions, Duration::MAX);
            for completion in completions.drain(..) {
                completion.result.map_err(Fault::Interrupted)?;
                times.record(Time::now().nanos_since(Time(completion.tag))).expect("it grows");
                in_flight -= 1;
            }
        }
    }
}

/// A time-out may be only a busy peer, so this counts the gaps that each receiver reports. After one, the receiver
/// ignores all up to the missing packet's repeat, so gaps stand to useful packets as losses do to all.
pub fn loss(echo: &mut Echo, limit: Duration, report: &mut Report) -> Result<(), Fault> {
    let Some(before) = echo.losses() else {
        report.skip("loss", "an RDMA device repairs it unseen; see `rdma statistic show`");
        return Ok(());
    };
    let load =
        Load { sizes: Ways { to: EAGER_MAX, from: EAGER_MAX }, depth: LOSS_DEPTH, calls_min: LOSS_CALLS_MIN };
    let calls = load.run(echo, limit)?.0.len();
    let after = echo.losses().unwrap_or(before);
    let packets = calls * PACKET_BYTES as u64 / u64::from(echo.path.mtu.min(echo.path.peer_mtu));
    let gaps = Ways { to: after.gaps.to - before.gaps.to, from: after.gaps.from - before.gaps.from };
    let percent = percent_of(gaps, packets);
    let fault = explain(gaps, after.socket_drops - before.socket_drops, packets);
    report.figures("loss_percent", percent);
    report.add(
        "loss",
        format!("{}, of {packets} packets each way", percent.map(|it| format!("{it:.2}%"))),
        fault,
    );
    Ok(())
}

fn percent_of(gaps: Ways<u64>, packets: u64) -> Ways<f64> {
    gaps.map(|gaps| 100.0 * gaps as f64 / (packets + gaps) as f64)
}

/// Each datagram that this host's socket dropped accounts for at most one gap, of those from the appliance.
fn explain(gaps: Ways<u64>, drops: u64, packets: u64) -> Option<Fault> {
    let on_path = Ways { from: gaps.from.saturating_sub(drops), ..gaps };
    let loss = (on_path.to + on_path.from > 0).then(|| Fault::Loss(percent_of(on_path, packets)));
    if drops == 0 || loss.as_ref().is_some_and(Fault::is_failure) {
        loss
    } else {
        Some(Fault::SocketFull(drops))
    }
}

pub fn latency(echo: &mut Echo, limit: Duration, report: &mut Report) -> Result<(), Fault> {
    let (times, _) = Load { sizes: Ways { to: 0, from: 0 }, depth: 1, calls_min: 1 }.run(echo, limit)?;
    let [p50, p99, max] = [0.5, 0.99, 1.0].map(|quantile| times.value_at_quantile(quantile) as f64 / 1e3);
    report.figures("latency_us", json!({"p50": p50, "p99": p99, "max": max}));
    report.add("latency", format!("p50 {p50:.1} us, p99 {p99:.1} us, max {max:.1} us, there and back"), None);
    Ok(())
}

pub fn bandwidth(echo: &mut Echo, limit: Duration, report: &mut Report) -> Result<(), Fault> {
    let drops = |echo: &mut Echo| echo.losses().map_or(0, |losses| losses.socket_drops);
    let (before, size) = (drops(echo), ECHO_MAX as usize);
    let mut rate = |sizes| {
        let (times, seconds) = Load { sizes, depth: BANDWIDTH_DEPTH, calls_min: 1 }.run(echo, limit)?;
        Ok((times.len() as f64 * size as f64 / seconds).round())
    };
    let rates = Ways { to: rate(Ways { to: size, from: 0 })?, from: rate(Ways { to: 0, from: size })? };
    let fault = Some(drops(echo) - before).filter(|drops| *drops > 0).map(Fault::SocketFull);
    report.figures("bytes_per_second", rates);
    report.add("bandwidth", rates.map(|rate| format!("{:.1} MB/s", rate / 1e6)).to_string(), fault);
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_socket_hides_no_loss_on_the_path() {
        let explain = |to, from, drops| explain(Ways { to, from }, drops, 10_000);
        assert!(explain(0, 0, 0).is_none());
        assert!(matches!(explain(0, 500, 500), Some(Fault::SocketFull(500))));
        for (to, from, drops) in [(500, 0, 1), (0, 500, 1), (500, 0, 900), (1, 0, 0)] {
            assert!(matches!(explain(to, from, drops), Some(Fault::Loss(_))));
        }
    }
}
