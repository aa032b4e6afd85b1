//! Posts one signal's requests, and says when that fails. Every call can block for the destination's time-out.

use std::io::Write;
use std::path::Path;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};
use std::{fmt, io};

use flate2::Compression;
use flate2::write::GzEncoder;
use hyper::header::{CONTENT_ENCODING, CONTENT_TYPE, HeaderValue};
use hyper::http::uri::Scheme;
use opentelemetry_http::{Bytes, HttpClient, HttpError, Request, Response};
use opentelemetry_proto::tonic::collector::metrics::v1::ExportMetricsServiceResponse;
use prost::Message;
use ureq::Agent;

use super::settings::{Destination, TelemetryError};

const ANSWER_BYTES_MAX: u64 = 64 << 10;
const WARNING_INTERVAL: Duration = Duration::from_secs(60);

/// Makes an agent for a host, which trusts a CA's file or else the system's. That is the library's work, and the
/// library is above this crate.
pub type HttpsAgent = fn(ureq::config::Config, &str, Option<&Path>) -> Result<Agent, String>;

/// Lets one warning a minute through.
#[derive(Debug, Default)]
pub struct Warnings(Mutex<Option<Instant>>);

impl Warnings {
    pub fn is_due(&self) -> bool {
        let mut last = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        last.take_if(|last| last.elapsed() >= WARNING_INTERVAL);
        last.is_none() && last.replace(Instant::now()).is_none()
    }
}

#[derive(Debug)]
pub struct Collector {
    destination: Destination,
    agent: Agent,
    warnings: Warnings,
    /// Whether the log's last word is that it fails.
    is_reported: Mutex<bool>,
}

impl Collector {
    pub fn new(destination: Destination, https: HttpsAgent) -> Result<Self, TelemetryError> {
        // The headers go to the collector alone: through no proxy, and after no redirect.
        let config = Agent::config_builder().proxy(None).max_redirects(0).http_status_as_error(false);
        let config = config.user_agent(concat!("rocewell/", env!("CARGO_PKG_VERSION")));
        let config = config.timeout_global(Some(destination.timeout)).build();
        let host = destination.url.host().unwrap_or_default().trim_matches(['[', ']']);
        let agent = match destination.url.scheme() == Some(&Scheme::HTTPS) {
            true => https(config, host, destination.ca_file.as_deref()).map_err(TelemetryError::Trust)?,
            false => config.new_agent(),
        };
        Ok(Self { destination, agent, warnings: Warnings::default(), is_reported: Mutex::new(false) })
    }

    pub fn post(&self, message: &[u8]) -> Result<Response<Bytes>, ureq::Error> {
        let outcome = self.exchange(message);
        self.report(match &outcome {
            Ok(answer) => refusal(answer),
            Err(ureq::Error::Timeout(_)) => Some(format!("no answer in {:?}", self.destination.timeout)),
            Err(ureq::Error::Io(error)) => Some(error.to_string()),
            Err(ureq::Error::Protocol(error)) => {
                Some(format!("its answer is not HTTP/1.1 ({error}); is that the port for gRPC, or for TLS?"))
            }
            Err(error) => Some(error.to_string()),
        });
        outcome
    }

    fn exchange(&self, message: &[u8]) -> Result<Response<Bytes>, ureq::Error> {
        let Destination { url, headers, is_compressed, .. } = &self.destination;
        let compressed = is_compressed.then(|| gzip(message)).transpose()?;
        let mut request = Request::post(url).body(compressed.as_deref().unwrap_or(message))?;
        request.headers_mut().clone_from(headers);
        request.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("application/x-protobuf"));
        if *is_compressed {
            request.headers_mut().insert(CONTENT_ENCODING, HeaderValue::from_static("gzip"));
        }
        let (head, body) = self.agent.run(request)?.into_parts();
        let body = body.into_with_config().limit(ANSWER_BYTES_MAX).read_to_vec()?;
        Ok(Response::from_parts(head, body.into()))
    }

    fn report(&self, failure: Option<String>) {
        let exports = self.destination.signal.exports();
        let mut is_reported = self.is_reported.lock().unwrap_or_else(PoisonError::into_inner);
        let Some(cause) = failure else {
            exports.sent.fetch_add(1, Relaxed);
            if std::mem::take(&mut *is_reported) {
                log::info!("telemetry: sending {self} again");
            }
            return;
        };
        let failures = exports.failed.fetch_add(1, Relaxed) + 1;
        if self.warnings.is_due() {
            *is_reported = true;
            log::warn!(cause, failures; "telemetry: cannot send {self}");
        }
    }

    pub fn timeout(&self) -> Duration {
        self.destination.timeout
    }
}

/// An error's body is left out, since it may repeat the request's credentials.
fn refusal(answer: &Response<Bytes>) -> Option<String> {
    if !answer.status().is_success() {
        return Some(format!("it answered {}", answer.status()));
    }
    // The answer for traces has the same fields.
    let partial = ExportMetricsServiceResponse::decode(answer.body().as_ref()).ok()?.partial_success?;
    let (count, reason) = (partial.rejected_data_points, partial.error_message);
    (count > 0).then(|| format!("it rejected {count} items: {reason:.200}"))
}

fn gzip(message: &[u8]) -> io::Result<Vec<u8>> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(message)?;
    encoder.finish()
}

/// Without the query, where some services take a key.
impl fmt::Display for Collector {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let url = self.destination.url.to_string();
        write!(formatter, "{} to {}", self.destination.signal.name(), url.split('?').next().unwrap_or(&url))
    }
}

/// The SDK calls it on a thread of its own.
#[async_trait::async_trait]
impl HttpClient for Collector {
    async fn send_bytes(&self, request: Request<Bytes>) -> Result<Response<Bytes>, HttpError> {
        Ok(self.post(request.body())?)
    }
}
