//! An Arrow stream as a request, for statistics and the access log. It has the status that HTTP would give.

use std::time::Instant;

use rocewell_wire::direct::Code;

use crate::{Catalog, Origin, Record};

pub struct Report {
    record: Record,
    began: Instant,
}

impl Report {
    pub fn begin(origin: &Origin) -> Self {
        let mut record = Record::new(origin.listener.as_str().into(), origin.peer);
        (record.operation, record.rdma_bytes) = (Some("ArrowStream".to_owned()), Some(0));
        Self { record, began: Instant::now() }
    }

    pub fn signed_by(&mut self, access_key: &str) {
        (self.record.access_key, self.record.is_authenticated) = (Some(access_key.to_owned()), true);
    }

    /// The time until the client asked is not the stream's.
    pub fn asked_for(&mut self, object: &str) {
        let name = object.split_once('/').map(|(bucket, key)| (bucket.to_owned(), key.to_owned()));
        (self.record.bucket, self.record.key) = name.unzip();
        (self.record.time, self.began) = (std::time::SystemTime::now(), Instant::now());
    }

    /// With the bytes of the object that were sent.
    pub fn finish(self, catalog: &Catalog, outcome: Result<u64, Code>) {
        let Self { mut record, began } = self;
        let (status, error) = match outcome {
            Ok(_) | Err(Code::CONNECTION_ABORTED) => (200, None),
            Err(Code::NOT_PERMITTED) => (403, Some("AccessDenied")),
            Err(Code::NOT_FOUND) => (404, Some("NotFound")),
            Err(Code::FULL) => (429, Some("RdmaResourceLimit")),
            Err(Code::IO_FAILED) => (500, Some("InternalError")),
            Err(Code::AGAIN) => (503, Some("ServiceUnavailable")),
            Err(_) => (400, Some("InvalidRequest")),
        };
        (record.status, record.error) = (status, error.map(str::to_owned));
        (record.rdma_bytes, record.latency) = (Some(outcome.unwrap_or(0)), began.elapsed());
        record.is_complete = outcome != Err(Code::CONNECTION_ABORTED);
        catalog.report(&record);
    }
}
