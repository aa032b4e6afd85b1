//! Spans. Each is made when its work has ended, from the times that were noted, so nothing carries a context around.

use std::borrow::Cow;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::{Arc, PoisonError, RwLock};
use std::time::{Duration, SystemTime};

use opentelemetry::propagation::{Extractor, TextMapPropagator};
use opentelemetry::trace::{Span as _, SpanKind, Status, TraceContextExt, Tracer, TracerProvider};
use opentelemetry::{Context, KeyValue, Value};
use opentelemetry_otlp::{WithExportConfig, WithHttpConfig};
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::error::OTelSdkResult;
use opentelemetry_sdk::propagation::TraceContextPropagator;
use opentelemetry_sdk::trace::{
    self as sdk, BatchSpanProcessor, SdkTracer, SdkTracerProvider, SpanData, SpanExporter, SpanProcessor,
};
use rocewell_objects::TraceContext;

use super::collector::{Collector, Warnings};
use super::settings::{Settings, TelemetryError};

/// For the spans that still wait. A stop or a restart waits no longer for a collector.
const FLUSH_TIME_MAX: Duration = Duration::from_millis(500);

pub static SENT: AtomicU64 = AtomicU64::new(0);
/// In a request that failed.
pub static FAILED: AtomicU64 = AtomicU64::new(0);
/// For a full queue.
pub static DROPPED: AtomicU64 = AtomicU64::new(0);

static CURRENT: RwLock<Option<Tracing>> = RwLock::new(None);

pub struct Tracing {
    provider: SdkTracerProvider,
    tracer: SdkTracer,
    continues_traces: bool,
}

impl Tracing {
    pub fn new(
        collector: Collector,
        settings: &Settings,
        resource: Resource,
    ) -> Result<Self, TelemetryError> {
        // The collector has the address and the headers. Of this exporter come the encoding and the retries.
        let builder = opentelemetry_otlp::SpanExporter::builder().with_http().with_endpoint("/");
        let exporter = builder.with_timeout(collector.timeout()).with_http_client(collector).build()?;
        let queued = Arc::<AtomicUsize>::default();
        let exporter = Counting { exporter, queued: queued.clone(), warnings: Warnings::default() };
        let batches = BatchSpanProcessor::builder(exporter).build();
        let queue = Queue { batches, queued, queued_max: settings.queued_spans_max };
        let provider =
            SdkTracerProvider::builder().with_resource(resource).with_span_processor(queue).build();
        Ok(Self {
            tracer: provider.tracer("rocewell"),
            provider,
            continues_traces: settings.continues_traces,
        })
    }

    /// Returns the one that was in use.
    pub fn replace(new: Option<Self>) -> Option<Self> {
        std::mem::replace(&mut CURRENT.write().unwrap_or_else(PoisonError::into_inner), new)
    }
}

impl Drop for Tracing {
    fn drop(&mut self) {
        _ = self.provider.shutdown_with_timeout(FLUSH_TIME_MAX);
    }
}

pub struct Span {
    span: sdk::Span,
    tracer: SdkTracer,
}

impl Span {
    /// Of a request that was served. `None` unless traces are on and it is sampled.
    pub fn of_request(
        caller: Option<&TraceContext>,
        time: SystemTime,
        name: impl FnOnce() -> String,
    ) -> Option<Self> {
        let current = CURRENT.read().unwrap_or_else(PoisonError::into_inner);
        let Tracing { tracer, continues_traces, .. } = current.as_ref()?;
        let extract = |it| TraceContextPropagator::new().extract_with_context(&Context::new(), &Headers(it));
        let parent = caller.filter(|_| *continues_traces).map(extract).unwrap_or_default();
        Self::start(tracer, &parent, name().into(), SpanKind::Server, time)
    }

    pub fn child(&self, name: &'static str, time: SystemTime) -> Option<Self> {
        let parent = Context::new().with_remote_span_context(self.span.span_context().clone());
        Self::start(&self.tracer, &parent, name.into(), SpanKind::Internal, time)
    }

    fn start(
        tracer: &SdkTracer,
        parent: &Context,
        name: Cow<'static, str>,
        kind: SpanKind,
        time: SystemTime,
    ) -> Option<Self> {
        let builder = tracer.span_builder(name).with_kind(kind).with_start_time(time);
        let span = builder.start_with_context(tracer, parent);
        span.is_recording().then(|| Self { span, tracer: tracer.clone() })
    }

    pub fn set(&mut self, key: &'static str, value: impl Into<Value>) {
        self.span.set_attribute(KeyValue::new(key, value));
    }

    pub fn set_count(&mut self, key: &'static str, count: impl Into<u64>) {
        self.set(key, i64::try_from(count.into()).unwrap_or(i64::MAX));
    }

    /// It takes a code, since a message may quote what a client sent.
    pub fn fail(&mut self, code: &str) {
        self.set("error.type", code.to_owned());
        self.span.set_status(Status::error(""));
    }

    pub fn end(mut self, time: SystemTime) {
        self.span.end_with_timestamp(time);
    }
}

/// A client can make a method of any word.
pub fn method_name(method: &hyper::Method) -> &'static str {
    let known = ["GET", "HEAD", "PUT", "POST", "PATCH", "DELETE", "OPTIONS"];
    known.into_iter().find(|name| method == name).unwrap_or("_OTHER")
}

struct Headers<'a>(&'a TraceContext);

impl Extractor for Headers<'_> {
    fn get(&self, key: &str) -> Option<&str> {
        match key {
            TraceContext::PARENT => Some(&self.0.parent),
            TraceContext::STATE => self.0.state.as_deref(),
            _ => None,
        }
    }

    fn keys(&self) -> Vec<&str> {
        vec![TraceContext::PARENT, TraceContext::STATE]
    }
}

/// The SDK's queue does not tell what it drops, so this drops just before it would.
#[derive(Debug)]
struct Queue {
    batches: BatchSpanProcessor,
    queued: Arc<AtomicUsize>,
    queued_max: usize,
}

impl SpanProcessor for Queue {
    fn on_start(&self, _: &mut sdk::Span, _: &Context) {}

    fn on_end(&self, span: SpanData) {
        match self.queued.try_update(Relaxed, Relaxed, |count| (count < self.queued_max).then_some(count + 1))
        {
            Ok(_) => self.batches.on_end(span),
            Err(_) => _ = DROPPED.fetch_add(1, Relaxed),
        }
    }

    fn force_flush(&self) -> OTelSdkResult {
        self.batches.force_flush()
    }

    fn shutdown_with_timeout(&self, timeout: Duration) -> OTelSdkResult {
        self.batches.shutdown_with_timeout(timeout)
    }

    fn set_resource(&mut self, resource: &Resource) {
        self.batches.set_resource(resource);
    }
}

#[derive(Debug)]
struct Counting {
    exporter: opentelemetry_otlp::SpanExporter,
    queued: Arc<AtomicUsize>,
    warnings: Warnings,
}

impl SpanExporter for Counting {
    async fn export(&self, batch: Vec<SpanData>) -> OTelSdkResult {
        static DROPPED_BEFORE: AtomicU64 = AtomicU64::new(0);
        let count = batch.len();
        self.queued.fetch_sub(count, Relaxed);
        let outcome = self.exporter.export(batch).await;
        if outcome.is_ok() { &SENT } else { &FAILED }.fetch_add(count as u64, Relaxed);
        let dropped = DROPPED.load(Relaxed);
        if dropped > DROPPED_BEFORE.swap(dropped, Relaxed) && self.warnings.is_due() {
            log::warn!(dropped; "telemetry: spans come faster than the collector takes them");
        }
        outcome
    }

    fn set_resource(&mut self, resource: &Resource) {
        self.exporter.set_resource(resource);
    }
}
