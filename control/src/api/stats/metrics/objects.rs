//! The S3 service: its requests by operation, bucket and access key, and what each bucket holds.

use rocewell_engine::io_stats::{IoKind, IoTotals};

use super::{Figures, Page, label};
use crate::api::stats::objects::{BucketStats, S3Stats};
use crate::model::requests::Tally;

const LATENCY: &str = "From a request's first byte to the last byte of its answer.";

const LEVELS: Figures<S3Stats> = &[
    ("s3_connections", "Open HTTP connections.", |s3| s3.connections),
    ("s3_connections_max", "How many may be open.", |s3| s3.connections_max),
    ("s3_requests_in_progress", "Requests with an accepted signature that have not ended.", |s3| {
        s3.requests_in_progress
    }),
    ("s3_memory_bytes", "Memory that connections and requests are charged.", |s3| s3.memory_bytes),
];

const COUNTS: Figures<S3Stats> = &[
    ("s3_evictions_total", "Connections that were closed to make room.", |s3| s3.evictions),
    ("s3_logged_total", "Requests that were written to the access log.", |s3| s3.logged),
    ("s3_unlogged_total", "Requests that the access log lacks, for a slow or failed disk.", |s3| s3.unlogged),
];

const REQUESTS: Figures<IoTotals> = &[
    ("requests", "Requests that have ended, failed ones included.", IoTotals::operations),
    ("bytes", "Bytes of the bodies of requests that were not refused, and of their answers.", |it| it.bytes),
    ("errors", "Requests with a status of 400 or more, or whose answer was cut.", |it| it.errors),
];

type BucketFigure = (&'static str, &'static str, fn(&BucketStats) -> Option<u64>);

const BUCKET_FIGURES: [BucketFigure; 6] = [
    ("bucket_online", "Whether the bucket is served. What it holds is absent while it is not.", |bucket| {
        Some(bucket.objects.is_some().into())
    }),
    ("bucket_objects", "Its objects.", |bucket| bucket.objects),
    ("bucket_size_bytes", "The sum of its objects' sizes.", |bucket| bucket.bytes),
    ("bucket_uploads", "Its multipart uploads that are neither completed nor aborted.", |bucket| {
        bucket.uploads
    }),
    ("bucket_upload_bytes", "The sum of their parts' sizes.", |bucket| bucket.upload_bytes),
    ("bucket_quota_bytes", "Its quota, if it has one.", |bucket| bucket.quota),
];

impl Page {
    pub(super) fn objects(&mut self, s3: &S3Stats) {
        for (name, help, level) in LEVELS {
            self.gauge(name, help);
            self.sample("", &[], level(s3));
        }
        for (name, help, count) in COUNTS {
            self.counter(name, help);
            self.sample("", &[], count(s3));
        }
        self.counter("s3_error_codes_total", "Requests that were refused or failed, by S3's code.");
        s3.errors.iter().for_each(|(code, count)| self.sample("", &[&label("code", code)], *count));

        let operations = by_operation("", &s3.all);
        self.requests("s3", &operations);
        self.family("s3_latency_seconds", "histogram", LATENCY);
        operations.iter().for_each(|(labels, totals)| self.histogram([labels, ""], totals));

        let buckets = Vec::from_iter(s3.buckets.iter().map(|(name, each)| (label("bucket", name), each)));
        for (name, help, figure) in BUCKET_FIGURES {
            self.gauge(name, help);
            buckets.iter().for_each(|(labels, bucket)| self.sample_if_known(labels, figure(bucket)));
        }
        self.members("bucket", buckets.into_iter().map(|(labels, bucket)| (labels, &bucket.tally)));
        self.members("access_key", s3.keys.iter().map(|(id, key)| (label("access_key", id), &key.tally)));
    }

    /// Their histograms are by kind. One for each operation would be ten times the series.
    fn members<'a>(&mut self, scope: &str, members: impl Iterator<Item = (String, &'a Tally)>) {
        let members = Vec::from_iter(members.map(|(labels, tally)| (labels + ",", tally)));
        let rows = members.iter().flat_map(|(labels, tally)| by_operation(labels, tally));
        self.requests(scope, &Vec::from_iter(rows));
        self.family(&format!("{scope}_latency_seconds"), "histogram", LATENCY);
        for (labels, tally) in &members {
            for (kind, totals) in IoKind::ALL.into_iter().zip(&tally.traffic().commands) {
                self.histogram([labels, &label("kind", kind.name())], totals);
            }
        }
    }

    fn requests(&mut self, scope: &str, rows: &[(String, &IoTotals)]) {
        for (name, help, count) in REQUESTS {
            self.counter(&format!("{scope}_{name}_total"), help);
            rows.iter().for_each(|(labels, totals)| self.sample("", &[labels], count(totals)));
        }
    }
}

fn by_operation<'a>(labels: &str, tally: &'a Tally) -> Vec<(String, &'a IoTotals)> {
    let labels = |operation, way| format!("{labels}{},transport=\"{way}\"", label("operation", operation));
    tally.rows().map(|(operation, way, totals)| (labels(operation, way), totals)).collect()
}
