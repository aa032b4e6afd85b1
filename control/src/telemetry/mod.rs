//! Export to an OpenTelemetry collector, by OTLP over HTTP. Like the log, it is one for the whole process.
//!
//! Nothing here knows the appliance: it is given spans, and the text of `/metrics`.

mod collector;
mod exposition;
mod metrics;
mod resource;
mod settings;
pub mod traces;

use rocewell_config::Config;

pub use self::collector::{Collector, HttpsAgent};
pub use self::metrics::MetricExporter;
pub use self::resource::resource;
pub use self::settings::{Settings, Signal, TelemetryError};

/// For `rocewell check`: what this process's environment would have `config` send, and where.
pub fn examine(config: &Config, https: HttpsAgent) -> Result<Vec<String>, TelemetryError> {
    let Settings { metrics, traces, .. } = Settings::read(&config.telemetry)?;
    let describe = |destination| Ok(Collector::new(destination, https)?.to_string());
    [metrics, traces].into_iter().flatten().map(describe).collect()
}
