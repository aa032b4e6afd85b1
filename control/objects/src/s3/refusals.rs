//! Which of S3's errors turn a client away. The others are answers in the ordinary course, as NoSuchKey is.

use rocewell_boundary::{Caller, Refusal, RefusalCode};

use crate::{Catalog, Record};

pub fn of(record: &Record, catalog: &Catalog) -> Option<Refusal> {
    let (error, message) = (record.error.as_deref()?, record.message.as_deref().unwrap_or_default());
    let code = match (error, record.status) {
        _ if let Some(code) = record.refusal => code,
        ("InvalidAccessKeyId", _) => RefusalCode::NoSuchAccessKey,
        ("SignatureDoesNotMatch", _) => RefusalCode::WrongSecret,
        ("RequestTimeTooSkewed", _) => RefusalCode::ClockSkew,
        // That is how clients ask whether there is one.
        ("NoSuchBucket", _) if record.operation.as_deref() == Some("HeadBucket") => return None,
        ("NoSuchBucket", _) => RefusalCode::NoSuchBucket,
        ("QuotaExceeded" | "InsufficientStorage", _) => RefusalCode::NoSpace,
        ("SlowDown" | "RdmaResourceLimit" | "TooManyBuckets", _) => RefusalCode::NoRoom,
        ("RequestTimeout", _) => RefusalCode::TimedOut,
        // A channel that has expired or was lost in a restart is not one: its client opens another.
        ("RdmaTransferFailed", _) => RefusalCode::RdmaFailed,
        (_, 405 | 501) => RefusalCode::Unsupported,
        (_, 401 | 403) => RefusalCode::AccessDenied,
        (_, 503) => RefusalCode::NotReady,
        (_, 404 | 409 | 412 | 416 | 500..) => return None,
        _ => RefusalCode::Malformed,
    };
    let caller = Caller::Client {
        access_key: record.access_key.as_deref().and_then(|id| catalog.known_key(id)),
        // A presigned URL that was encoded twice has its access key and its signature there.
        bucket: record.bucket.clone().filter(|name| record.is_authenticated || catalog.has_bucket(name)),
        request_id: Some(record.id.to_string()),
    };
    Some(Refusal::new(code, format_args!("{error}: {message}"), caller, &record.listener, record.peer))
}
