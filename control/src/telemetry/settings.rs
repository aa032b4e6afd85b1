//! What to send and where, from the config and the standard `OTEL_*` variables.
//!
//! The SDK reads several of these itself, and passes over a bad value in silence. They are checked here first.

use std::path::PathBuf;
use std::sync::atomic::AtomicU64;
use std::time::Duration;

use hyper::Uri;
use hyper::header::{HeaderMap, HeaderName, HeaderValue};
use percent_encoding::percent_decode_str;
use rocewell_config::{Telemetry, Url};

const SAMPLERS: [&str; 6] = [
    "always_on",
    "always_off",
    "traceidratio",
    "parentbased_always_on",
    "parentbased_always_off",
    "parentbased_traceidratio",
];

/// None of them quotes a value, which may hold a password.
#[derive(Debug, thiserror::Error)]
pub enum TelemetryError {
    #[error("{name} {rule}")]
    Variable { name: String, rule: String },
    #[error("the collector's certificate could not be checked: {0}")]
    Trust(String),
    #[error(transparent)]
    Exporter(#[from] opentelemetry_otlp::ExporterBuildError),
}

type Result<T> = std::result::Result<T, TelemetryError>;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Signal {
    Metrics,
    Traces,
}

/// Requests to collectors.
pub struct Exports {
    pub sent: AtomicU64,
    pub failed: AtomicU64,
}

impl Signal {
    pub const ALL: [Self; 2] = [Self::Metrics, Self::Traces];

    pub fn name(self) -> &'static str {
        ["metrics", "traces"][self as usize]
    }

    pub fn exports(self) -> &'static Exports {
        static EXPORTS: [Exports; 2] =
            [const { Exports { sent: AtomicU64::new(0), failed: AtomicU64::new(0) } }; 2];
        &EXPORTS[self as usize]
    }
}

#[derive(Debug)]
pub struct Destination {
    pub signal: Signal,
    pub url: Uri,
    pub headers: HeaderMap,
    pub timeout: Duration,
    pub is_compressed: bool,
    pub ca_file: Option<PathBuf>,
}

#[derive(Debug, Default)]
pub struct Settings {
    pub metrics: Option<Destination>,
    pub traces: Option<Destination>,
    pub metric_interval: Duration,
    pub queued_spans_max: usize,
    pub continues_traces: bool,
}

impl Settings {
    pub fn read(config: &Telemetry) -> Result<Self> {
        Environment(&|name| std::env::var_os(name).map(|it| it.to_string_lossy().into())).settings(config)
    }
}

struct Environment<'a>(&'a dyn Fn(&str) -> Option<String>);

struct Variable {
    name: String,
    value: String,
}

impl Environment<'_> {
    /// An empty one counts as unset.
    fn get(&self, name: &str) -> Option<Variable> {
        let name = format!("OTEL_{name}");
        self.0(&name).filter(|value| !value.is_empty()).map(|value| Variable { name, value })
    }

    fn positive(&self, name: &str, default: u32) -> Result<u32> {
        self.get(name).map_or(Ok(default), |it| it.positive())
    }

    fn settings(&self, config: &Telemetry) -> Result<Settings> {
        let mut settings = Settings::default();
        if self.get("SDK_DISABLED").is_some_and(|it| it.is("true")) {
            return Ok(settings);
        }
        settings.metrics = self.destination(config, Signal::Metrics)?;
        settings.traces = self.destination(config, Signal::Traces)?;
        if settings.metrics.is_some() {
            let interval = self.positive("METRIC_EXPORT_INTERVAL", 60_000)?;
            settings.metric_interval = Duration::from_millis(interval.into());
            if let Some(temporality) = self.get("EXPORTER_OTLP_METRICS_TEMPORALITY_PREFERENCE") {
                temporality.require(temporality.is("cumulative"), "must be cumulative")?;
            }
        }
        if settings.traces.is_some() {
            self.check_sampler()?;
            self.positive("BSP_SCHEDULE_DELAY", 1)?;
            self.positive("BSP_MAX_EXPORT_BATCH_SIZE", 1)?;
            settings.queued_spans_max = self.queued_spans_max()?;
            let has_w3c = |it: Variable| it.value.split(',').any(|each| each.trim() == "tracecontext");
            settings.continues_traces = self.get("PROPAGATORS").is_none_or(has_w3c);
        }
        Ok(settings)
    }

    /// The SDK allocates the whole queue at once.
    fn queued_spans_max(&self) -> Result<usize> {
        let Some(size) = self.get("BSP_MAX_QUEUE_SIZE") else { return Ok(2048) };
        let count = size.positive()?;
        size.require(count <= 1 << 20, "may be 1048576 at most").map(|()| count as usize)
    }

    fn check_sampler(&self) -> Result<()> {
        let Some(sampler) = self.get("TRACES_SAMPLER") else { return Ok(()) };
        let rule = format!("must be one of {}", SAMPLERS.join(", "));
        sampler.require(SAMPLERS.contains(&sampler.value.as_str()), &rule)?;
        let Some(ratio) = self.get("TRACES_SAMPLER_ARG").filter(|_| sampler.value.ends_with("ratio")) else {
            return Ok(());
        };
        let is_ratio = ratio.value.parse().is_ok_and(|ratio: f64| (0.0..=1.0).contains(&ratio));
        ratio.require(is_ratio, "must be a number from 0 to 1")
    }

    fn destination(&self, config: &Telemetry, signal: Signal) -> Result<Option<Destination>> {
        let upper = signal.name().to_uppercase();
        let own = |option: &str| self.get(&format!("EXPORTER_OTLP_{upper}_{option}"));
        let shared = |option: &str| self.get(&format!("EXPORTER_OTLP_{option}"));
        let option = |option: &str| own(option).or_else(|| shared(option));
        let exporter = self.get(&format!("{upper}_EXPORTER"));
        if exporter.as_ref().is_some_and(|it| it.is("none")) {
            return Ok(None);
        }
        let url = match (own("ENDPOINT"), &config.otlp_endpoint, shared("ENDPOINT")) {
            (Some(whole), ..) => whole.url()?.uri().clone(),
            (None, Some(base), _) => base.join(&format!("v1/{}", signal.name())),
            (None, None, Some(base)) => base.url()?.join(&format!("v1/{}", signal.name())),
            (None, None, None) => return Ok(None),
        };
        if let Some(exporter) = exporter {
            exporter.require(exporter.is("otlp"), "must be otlp or none")?;
        }
        if let Some(protocol) = option("PROTOCOL") {
            let rule =
                "must be http/protobuf, as gRPC and JSON are not built in; collectors take it on port 4318";
            protocol.require(protocol.is("http/protobuf"), rule)?;
        }
        if let Some(identity) = option("CLIENT_CERTIFICATE").or_else(|| option("CLIENT_KEY")) {
            return Err(identity.refuse("is not supported; authenticate with OTEL_EXPORTER_OTLP_HEADERS"));
        }
        let compression = option("COMPRESSION").filter(|it| !it.is("none"));
        if let Some(compression) = &compression {
            compression.require(compression.is("gzip"), "must be gzip or none")?;
        }
        Ok(Some(Destination {
            signal,
            url,
            headers: option("HEADERS").map_or(Ok(HeaderMap::new()), |it| it.headers())?,
            timeout: Duration::from_millis(option("TIMEOUT").map_or(Ok(10_000), |it| it.positive())?.into()),
            is_compressed: compression.is_some(),
            ca_file: option("CERTIFICATE").map(|it| it.value.into()),
        }))
    }
}

impl Variable {
    fn is(&self, word: &str) -> bool {
        self.value.eq_ignore_ascii_case(word)
    }

    fn refuse(&self, rule: &str) -> TelemetryError {
        TelemetryError::Variable { name: self.name.clone(), rule: rule.to_owned() }
    }

    fn require(&self, holds: bool, rule: &str) -> Result<()> {
        if holds { Ok(()) } else { Err(self.refuse(rule)) }
    }

    fn positive(&self) -> Result<u32> {
        let number = self.value.parse().ok().filter(|number| *number > 0);
        number.ok_or_else(|| self.refuse("must be a whole number above 0"))
    }

    fn url(&self) -> Result<Url> {
        Url::with_query(&self.value).map_err(|cause| self.refuse(&format!("is wrong: {cause}")))
    }

    fn headers(&self) -> Result<HeaderMap> {
        let header = |pair: &str| {
            let (name, value) = pair.split_once('=')?;
            let mut value =
                HeaderValue::from_bytes(&Vec::from_iter(percent_decode_str(value.trim()))).ok()?;
            value.set_sensitive(true);
            Some((name.trim().parse::<HeaderName>().ok()?, value))
        };
        let headers: Option<_> = self.value.split_terminator(',').map(header).collect();
        headers.ok_or_else(|| self.refuse("must be NAME=VALUE pairs, with commas between them"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(endpoint: Option<&str>, variables: &[(&str, &str)]) -> Result<Settings> {
        let find = |name: &str| variables.iter().find(|it| it.0 == name).map(|it| it.1.to_owned());
        Environment(&find).settings(&Telemetry { otlp_endpoint: endpoint.map(|it| it.parse().unwrap()) })
    }

    fn urls(endpoint: Option<&str>, variables: &[(&str, &str)]) -> [String; 2] {
        let Settings { metrics, traces, .. } = read(endpoint, variables).unwrap();
        [metrics, traces].map(|it| it.map(|it| it.url.to_string()).unwrap_or_default())
    }

    #[test]
    fn a_signals_variable_comes_before_the_file_and_that_before_the_shared_variable() {
        let (file, shared) = (Some("http://file/otlp/"), ("OTEL_EXPORTER_OTLP_ENDPOINT", "https://env:1"));
        let own = ("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", "http://own/spans");
        assert_eq!(urls(None, &[shared]), ["https://env:1/v1/metrics", "https://env:1/v1/traces"]);
        assert_eq!(urls(file, &[shared, own]), ["http://file/otlp/v1/metrics", "http://own/spans"]);
        assert_eq!(urls(file, &[("OTEL_METRICS_EXPORTER", "none")]), ["", "http://file/otlp/v1/traces"]);
        assert_eq!(urls(file, &[own, ("OTEL_SDK_DISABLED", "TRUE")]), ["", ""]);
    }

    #[test]
    fn without_an_endpoint_nothing_is_sent_and_nothing_is_wrong() {
        let others = [("OTEL_EXPORTER_OTLP_PROTOCOL", "grpc"), ("OTEL_TRACES_EXPORTER", "otlp")];
        assert_eq!(urls(None, &others), ["", ""]);
    }

    #[test]
    fn a_bad_variable_is_named_and_not_quoted() {
        for bad in [
            ("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", "https://user:hunter2@collector"),
            ("OTEL_EXPORTER_OTLP_HEADERS", "Bearer hunter2"),
            ("OTEL_EXPORTER_OTLP_METRICS_HEADERS", "key=hunter2%0d%0aHost: other"),
            ("OTEL_EXPORTER_OTLP_PROTOCOL", "grpc"),
            ("OTEL_EXPORTER_OTLP_COMPRESSION", "zstd"),
            ("OTEL_EXPORTER_OTLP_TIMEOUT", "10s"),
            ("OTEL_EXPORTER_OTLP_CLIENT_KEY", "key.pem"),
            ("OTEL_EXPORTER_OTLP_METRICS_TEMPORALITY_PREFERENCE", "delta"),
            ("OTEL_METRIC_EXPORT_INTERVAL", "0"),
            ("OTEL_BSP_SCHEDULE_DELAY", "0"),
            ("OTEL_BSP_MAX_QUEUE_SIZE", "4000000000"),
            ("OTEL_TRACES_EXPORTER", "zipkin"),
            ("OTEL_TRACES_SAMPLER", "xray"),
            ("OTEL_TRACES_SAMPLER_ARG", "10%"),
        ] {
            let error = read(Some("http://file"), &[bad, ("OTEL_TRACES_SAMPLER", "traceidratio")]);
            let error = error.unwrap_err().to_string();
            assert!(error.starts_with(&format!("{} ", bad.0)) && !error.contains("hunter2"), "{error}");
        }
    }
}
