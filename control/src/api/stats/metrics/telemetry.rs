//! How the export to an OpenTelemetry collector fares.

use std::sync::atomic::Ordering::Relaxed;

use super::{Page, label};
use crate::telemetry::{Signal, traces};

impl Page {
    pub(super) fn telemetry(&mut self) {
        self.counter("telemetry_exports_total", "Requests to an OpenTelemetry collector, retries included.");
        for signal in Signal::ALL {
            let (labels, exports) = (label("signal", signal.name()), signal.exports());
            for (outcome, count) in [("sent", &exports.sent), ("failed", &exports.failed)] {
                self.sample("", &[&labels, ",", &label("outcome", outcome)], count.load(Relaxed));
            }
        }
        self.counter("telemetry_spans_total", "Spans that were sent, failed to be, or found the queue full.");
        for (outcome, count) in
            [("sent", &traces::SENT), ("failed", &traces::FAILED), ("dropped", &traces::DROPPED)]
        {
            self.sample("", &[&label("outcome", outcome)], count.load(Relaxed));
        }
    }
}
