//! What is known of one S3 request, for statistics and the access log.

use std::fmt;
use std::net::SocketAddr;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, LazyLock};
use std::time::{Duration, SystemTime};

use hyper::Method;
use rocewell_boundary::RefusalCode;
use uuid::Uuid;

use crate::trace::{TraceContext, TransferRecord};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RequestId(u64);

impl RequestId {
    /// They count from a random number, so that a restart repeats none.
    pub fn generate() -> Self {
        static NEXT: LazyLock<AtomicU64> = LazyLock::new(|| {
            let (high, low) = Uuid::new_v4().as_u64_pair();
            AtomicU64::new(high ^ low)
        });
        Self(NEXT.fetch_add(1, Ordering::Relaxed))
    }
}

impl fmt::Display for RequestId {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{:016X}", self.0)
    }
}

#[derive(Clone, Debug)]
pub struct Record {
    pub id: RequestId,
    /// When its first byte came.
    pub time: SystemTime,
    pub peer: SocketAddr,
    pub listener: Arc<str>,
    /// `None` if its head could not be read.
    pub method: Option<Method>,
    /// `None` if it was refused before that was known.
    pub operation: Option<String>,
    /// As the request claims, like the bucket and the key. Anyone can claim anything.
    pub access_key: Option<String>,
    /// Whether its signature was that of the access key.
    pub is_authenticated: bool,
    pub bucket: Option<String>,
    pub key: Option<String>,
    pub status: u16,
    /// S3's code.
    pub error: Option<String>,
    /// What the client was told with it.
    pub message: Option<String>,
    /// Where S3's code does not tell why it was turned away.
    pub refusal: Option<RefusalCode>,
    /// Bytes of the request's body, by HTTP.
    pub received: u64,
    /// Bytes of the answer's body, by HTTP.
    pub sent: u64,
    /// Bytes of a body that moved by RDMA.
    pub rdma_bytes: Option<u64>,
    pub transfer: Option<TransferRecord>,
    pub trace: Option<TraceContext>,
    /// Whether all of the answer was sent.
    pub is_complete: bool,
    /// From the request's first byte to the answer's last.
    pub latency: Duration,
}

impl Record {
    /// Of a request that begins now.
    pub fn new(listener: Arc<str>, peer: SocketAddr) -> Self {
        Self {
            id: RequestId::generate(),
            time: SystemTime::now(),
            peer,
            listener,
            method: None,
            operation: None,
            access_key: None,
            is_authenticated: false,
            bucket: None,
            key: None,
            status: 0,
            error: None,
            message: None,
            refusal: None,
            received: 0,
            sent: 0,
            rdma_bytes: None,
            transfer: None,
            trace: None,
            is_complete: false,
            latency: Duration::ZERO,
        }
    }
}
