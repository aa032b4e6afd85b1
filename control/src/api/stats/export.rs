//! Keeps the export of metrics and traces as the config has it.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use rocewell_config::{Config, Telemetry};
use rocewell_objects::blocking;
use tokio::sync::Mutex;
use tokio::task::JoinSet;
use tokio::time::{Instant, MissedTickBehavior, interval_at};

use super::metrics;
use crate::api::audience::Audience;
use crate::handle::Handle;
use crate::telemetry::traces::Tracing;
use crate::telemetry::{Collector, HttpsAgent, MetricExporter, Settings, TelemetryError, resource};

/// By then the dataplane has reported, and whoever has just named a collector need not wait a whole interval.
const FIRST_DELAY_MAX: Duration = Duration::from_secs(5);

pub struct TelemetryExport {
    appliance: Handle,
    https: HttpsAgent,
    applied: Option<Telemetry>,
    metrics: JoinSet<()>,
}

impl TelemetryExport {
    pub fn new(appliance: Handle, https: HttpsAgent) -> Self {
        Self { appliance, https, applied: None, metrics: JoinSet::new() }
    }

    /// A mistake in the environment is no reason to stop serving.
    pub fn follow(&mut self, config: &Config) {
        if self.applied.as_ref() == Some(&config.telemetry) {
            return;
        }
        self.applied = Some(config.telemetry.clone());
        self.metrics = JoinSet::new();
        let tracing = self.start(config).unwrap_or_else(|error| {
            log::error!("telemetry is off: {error}");
            None
        });
        if let Some(former) = Tracing::replace(tracing) {
            _ = blocking::spawn(move || drop(former));
        }
    }

    fn start(&mut self, config: &Config) -> Result<Option<Tracing>, TelemetryError> {
        let (mut settings, resource) = (Settings::read(&config.telemetry)?, resource(config));
        let [metrics, traces] = [settings.metrics.take(), settings.traces.take()]
            .map(|destination| destination.map(|it| Collector::new(it, self.https)).transpose());
        let (metrics, traces) = (metrics?, traces?);
        [&metrics, &traces].into_iter().flatten().for_each(|it| log::info!("telemetry: sending {it}"));
        let tracing = traces.map(|it| Tracing::new(it, &settings, resource.clone())).transpose()?;
        if let Some(collector) = metrics {
            let exporter = MetricExporter::new(collector, &resource);
            self.metrics.spawn(export_metrics(self.appliance.clone(), exporter, settings.metric_interval));
        }
        Ok(tracing)
    }
}

/// Sends the spans that still wait.
impl Drop for TelemetryExport {
    fn drop(&mut self) {
        drop(Tracing::replace(None));
    }
}

/// One export at a time, so a slow collector gets fewer. It is told what the read-only token is.
async fn export_metrics(appliance: Handle, exporter: MetricExporter, period: Duration) {
    let exporter = Arc::new(Mutex::new(exporter));
    let mut ticks = interval_at(Instant::now() + period.min(FIRST_DELAY_MAX), period);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        let mut exporter = exporter.clone().lock_owned().await;
        ticks.tick().await;
        let (page, time) =
            appliance.call(|it| (metrics::render(it, Audience::Monitor), SystemTime::now())).await;
        _ = blocking::spawn(move || exporter.export(page, time));
    }
}
