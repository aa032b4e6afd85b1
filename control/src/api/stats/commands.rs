//! The counters of one kind of command or request, as JSON.

use rocewell_engine::io_stats::{IoKind, IoTotals, Traffic};
use serde::{Serialize, Serializer};
use utoipa::ToSchema;

/// The answered commands of one kind (`read`, `write`, `flush` or `other`), or the requests for one operation.
#[derive(Serialize, ToSchema)]
pub struct CommandStats<'a> {
    /// Failed ones included.
    operations: u64,
    bytes: u64,
    errors: u64,
    /// The sum of the latencies.
    latency_nanoseconds: u64,
    /// The operations in each bucket. Empty buckets at the end are left out.
    latency_buckets: &'a [u64],
}

pub struct Commands<'a>(pub &'a Traffic);

impl<'a> CommandStats<'a> {
    pub fn new(reading: &'a IoTotals) -> Self {
        let used = reading.buckets.iter().rposition(|count| *count > 0).map_or(0, |last| last + 1);
        Self {
            operations: reading.operations(),
            bytes: reading.bytes,
            errors: reading.errors,
            latency_nanoseconds: reading.nanoseconds,
            latency_buckets: &reading.buckets[..used],
        }
    }
}

impl Serialize for Commands<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(
            IoKind::ALL.map(IoKind::name).into_iter().zip(self.0.commands.iter().map(CommandStats::new)),
        )
    }
}
