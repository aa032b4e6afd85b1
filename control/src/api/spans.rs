//! The spans of the operator's changes. A path or a body may have a host's name or a secret, so neither is in them.

use std::time::SystemTime;

use axum::extract::{MatchedPath, Request};
use axum::http::StatusCode;
use axum::middleware::Next;
use axum::response::Response;
use opentelemetry::{Array, StringValue, Value};
use rocewell_objects::TraceContext;
use serde_json::json;

use super::ApiError;
use super::audit::Record;
use super::server::Peer;
use crate::telemetry::traces::{Span, method_name};

/// A reload can change thousands.
const CHANGES_MAX: usize = 32;

/// For the requests that the audit record follows.
pub async fn follow(request: Request, next: Next) -> Response {
    let Some(record) = request.extensions().get::<Record>().cloned() else { return next.run(request).await };
    let (time, caller) = (SystemTime::now(), TraceContext::of(request.headers()));
    let (method, peer) = (method_name(request.method()), Peer::of(&request));
    let route = request.extensions().get::<MatchedPath>().map(|route| route.as_str().to_owned());
    let response = next.run(request).await;
    let name = || route.as_ref().map_or(method.to_owned(), |route| format!("{method} {route}"));
    if let Some(mut span) = Span::of_request(caller.as_ref(), time, name) {
        span.set("http.request.method", method);
        route.into_iter().for_each(|route| span.set("http.route", route));
        span.set_count("http.response.status_code", response.status().as_u16());
        span.set("client.address", peer.ip().to_string());
        end(span, &record, response.status(), response.extensions().get());
    }
    response
}

/// For a reload by SIGHUP, which began at `time`.
pub fn of_signal(time: SystemTime, record: &Record, status: StatusCode, error: Option<&ApiError>) {
    if let Some(span) = Span::of_request(None, time, || "SIGHUP".to_owned()) {
        end(span, record, status, error);
    }
}

fn end(mut span: Span, record: &Record, status: StatusCode, error: Option<&ApiError>) {
    if let Some((id, changed)) = record.summary() {
        span.set("rocewell.audit.id", id.to_string());
        let changed = changed.into_iter().take(CHANGES_MAX).map(StringValue::from);
        span.set("rocewell.changed", Value::Array(Array::String(changed.collect())));
    }
    // Unlike a 404 from S3, a refused change is always something that its caller failed to do.
    if !status.is_success() {
        span.fail(json!(error.map(ApiError::code)).as_str().unwrap_or(status.as_str()));
    }
    span.end(SystemTime::now());
}
