//! What a request's record has for its spans alone.

use std::time::{Duration, SystemTime};

use hyper::HeaderMap;

/// W3C Trace Context, 3.3.1.5: what a receiver should keep of a `tracestate`.
const HEADER_BYTES_MAX: usize = 512;

/// The caller's headers, not yet parsed. They are copies, since a header's own bytes hold its whole head in memory.
#[derive(Clone, Debug)]
pub struct TraceContext {
    pub parent: Box<str>,
    pub state: Option<Box<str>>,
}

impl TraceContext {
    pub const PARENT: &str = "traceparent";
    pub const STATE: &str = "tracestate";

    pub fn of(headers: &HeaderMap) -> Option<Self> {
        let copy =
            |name| headers.get(name)?.to_str().ok().filter(|it| it.len() <= HEADER_BYTES_MAX).map(Box::from);
        Some(Self { parent: copy(Self::PARENT)?, state: copy(Self::STATE) })
    }
}

/// A body's move by RDMA.
#[derive(Clone, Copy, Debug)]
pub struct TransferRecord {
    pub is_put: bool,
    /// That were to move.
    pub bytes: u64,
    pub time: SystemTime,
    pub duration: Duration,
    pub has_failed: bool,
}
