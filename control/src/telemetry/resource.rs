//! Who sends.

use opentelemetry::KeyValue;
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::resource::{EnvResourceDetector, ResourceDetector, TelemetryResourceDetector};
use percent_encoding::percent_decode_str;
use rocewell_config::Config;

/// Ours, then `OTEL_RESOURCE_ATTRIBUTES`, then `OTEL_SERVICE_NAME`. The SDK's own order has the last two swapped,
/// and it does not decode values.
pub fn resource(config: &Config) -> Resource {
    let host = rustix::system::uname().nodename().to_string_lossy().into_owned();
    let listen = config.admin.listen.0;
    // It becomes Prometheus's `instance`, so it outlasts a restart, and differs between appliances on one machine.
    let instance = match listen.ip().is_loopback() || listen.ip().is_unspecified() {
        true => format!("{host}:{}", listen.port()),
        false => listen.to_string(),
    };
    let stated = EnvResourceDetector::new().detect();
    let stated = stated.iter().map(|(key, value)| {
        KeyValue::new(key.clone(), percent_decode_str(&value.as_str()).decode_utf8_lossy().into_owned())
    });
    let name = std::env::var("OTEL_SERVICE_NAME").ok().filter(|name| !name.is_empty());
    Resource::builder_empty()
        .with_detector(Box::new(TelemetryResourceDetector))
        .with_attributes([
            KeyValue::new("service.name", "rocewell"),
            KeyValue::new("service.version", env!("CARGO_PKG_VERSION")),
            KeyValue::new("service.instance.id", instance),
            KeyValue::new("host.name", host),
        ])
        .with_attributes(stated)
        .with_attributes(name.map(|name| KeyValue::new("service.name", name)))
        .build()
}
