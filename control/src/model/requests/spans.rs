//! The spans of an S3 request or an Arrow stream, and of its transfer by RDMA.

use rocewell_objects::Record;

use super::{KEY_BYTES_MAX, NAME_BYTES_MAX, TRANSPORTS, cut, error_of, transport_of};
use crate::telemetry::traces::{Span, method_name};

pub fn of_request(record: &Record) {
    let name = || match (&record.operation, &record.method) {
        (Some(operation), None) => operation.clone(),
        (operation, _) => format!("S3.{}", operation.as_deref().unwrap_or("Unknown")),
    };
    let Some(mut span) = Span::of_request(record.trace.as_ref(), record.time, name) else { return };
    span.set("aws.request_id", record.id.to_string());
    span.set("client.address", record.peer.ip().to_string());
    span.set("rocewell.listener", record.listener.clone());
    span.set("rocewell.transport", TRANSPORTS[transport_of(record)]);
    span.set_count("http.response.status_code", record.status);
    if let Some(method) = &record.method {
        span.set("http.request.method", method_name(method));
        span.set_count("http.request.body.size", record.received);
        span.set_count("http.response.body.size", record.sent);
    }
    record.rdma_bytes.into_iter().for_each(|bytes| span.set_count("rocewell.rdma.bytes", bytes));
    // A mistaken client sends a secret or a signature in place of any of these, and is then not authenticated.
    for (key, name, bytes_max) in [
        ("rocewell.access_key", &record.access_key, NAME_BYTES_MAX),
        ("aws.s3.bucket", &record.bucket, NAME_BYTES_MAX),
        ("aws.s3.key", &record.key, KEY_BYTES_MAX),
    ] {
        if let Some(name) = name.as_ref().filter(|_| record.is_authenticated) {
            span.set(key, cut(name, bytes_max));
        }
    }
    let error = error_of(record);
    if let Some(code) = error {
        span.set("rocewell.s3.error", code.to_owned());
        // By OpenTelemetry's conventions a 4xx is no error of the server's.
        if !(400..500).contains(&record.status) {
            span.fail(code);
        }
    }
    if let Some(transfer) = &record.transfer
        && let Some(mut child) =
            span.child(if transfer.is_put { "RDMA receive" } else { "RDMA send" }, transfer.time)
    {
        child.set_count("rocewell.rdma.bytes", transfer.bytes);
        if transfer.has_failed {
            child.fail(error.unwrap_or("Unknown"));
        }
        child.end(transfer.time + transfer.duration);
    }
    span.end(record.time + record.latency);
}
