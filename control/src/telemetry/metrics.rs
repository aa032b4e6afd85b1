//! Turns the text of `/metrics` into OTLP, so that each metric has one description.
//!
//! The SDK's instruments cannot take a histogram that is already counted, as the cores' are. And the text is the
//! smallest copy of the figures that control's loop can make: all the rest is done on another thread.

use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};
use std::time::{SystemTime, UNIX_EPOCH};

use opentelemetry_proto::tonic::collector::metrics::v1::ExportMetricsServiceRequest;
use opentelemetry_proto::tonic::common::v1::InstrumentationScope;
use opentelemetry_proto::tonic::metrics::v1::metric::Data;
use opentelemetry_proto::tonic::metrics::v1::number_data_point::Value;
use opentelemetry_proto::tonic::metrics::v1::{
    AggregationTemporality, DataPointFlags, Gauge, Histogram, HistogramDataPoint, Metric, NumberDataPoint,
    ResourceMetrics, ScopeMetrics, Sum,
};
use opentelemetry_proto::tonic::resource::v1::Resource;
use opentelemetry_proto::transform::common::tonic::{Attributes, ResourceAttributesWithSchema};
use prost::Message;

use super::collector::Collector;
use super::exposition::{Family, Kind, Point, families};

/// In one request. It bounds the memory, and keeps well within what collectors take.
const POINTS_MAX: usize = 4096;

pub struct MetricExporter {
    collector: Collector,
    resource: Resource,
    history: History,
}

impl MetricExporter {
    pub fn new(collector: Collector, resource: &opentelemetry_sdk::Resource) -> Self {
        let attributes = ResourceAttributesWithSchema::from(resource).attributes.0;
        Self {
            collector,
            resource: Resource { attributes, ..Resource::default() },
            history: History::default(),
        }
    }

    /// `page` was read at `time`. What fails is not sent again, since the next page has all that it had.
    pub fn export(&mut self, page: String, time: SystemTime) {
        let time = time.duration_since(UNIX_EPOCH).unwrap_or_default().as_nanos() as u64;
        self.history.advance(page, time, |metrics| {
            let scope = Some(InstrumentationScope { name: "rocewell".into(), ..Default::default() });
            let scope_metrics = vec![ScopeMetrics { scope, metrics, ..Default::default() }];
            let resource = Some(self.resource.clone());
            let resource_metrics = vec![ResourceMetrics { resource, scope_metrics, ..Default::default() }];
            let answer =
                self.collector.post(&ExportMetricsServiceRequest { resource_metrics }.encode_to_vec());
            answer.is_ok_and(|answer| answer.status().is_success())
        });
    }
}

/// The last page. OTLP wants to know when a counter began, and when a series has ended. Times are in nanoseconds.
#[derive(Default)]
struct History {
    page: String,
    time: Option<u64>,
    hasher: RandomState,
    /// By the hash of its name and labels: its start, and its value.
    series: HashMap<u64, (u64, f64)>,
}

impl History {
    /// `send` says whether to go on.
    fn advance(&mut self, page: String, time: u64, mut send: impl FnMut(Vec<Metric>) -> bool) {
        let key = |family: &Family<'_>, point: &Point<'_>| self.hasher.hash_one((family.name, point.labels));
        let mut series = HashMap::with_capacity(self.series.len());
        for family in families(&page) {
            for point in family.points() {
                let (key, value) = (key(&family, &point), point.value.parse().unwrap_or_default());
                // One that is new or has fallen began after the last page. On the first page its start is not known,
                // which OTLP tells by a start that equals the point's time.
                let before = self.series.get(&key).filter(|(_, before)| *before <= value);
                series.insert(key, (before.map_or(self.time.unwrap_or(time), |(start, _)| *start), value));
            }
        }
        let (mut batch, mut count) = (Vec::new(), 0);
        'sending: for (page, has_ended) in [(&page, false), (&self.page, true)] {
            for family in families(page) {
                for point in family.points() {
                    let key = key(&family, &point);
                    let start = match series.get(&key) {
                        Some(_) if has_ended => continue,
                        Some((start, _)) => *start,
                        None => self.series[&key].0,
                    };
                    if batch.last().is_none_or(|last: &Metric| last.name != family.name) {
                        batch.push(metric(&family));
                    }
                    batch.last_mut().into_iter().for_each(|it| add(it, &point, (start, time), has_ended));
                    count += 1;
                    if count % POINTS_MAX == 0 && !send(std::mem::take(&mut batch)) {
                        break 'sending;
                    }
                }
            }
        }
        if !batch.is_empty() {
            send(batch);
        }
        (self.page, self.time, self.series) = (page, Some(time), series);
    }
}

fn metric(&Family { name, help, kind, .. }: &Family<'_>) -> Metric {
    let aggregation_temporality = AggregationTemporality::Cumulative.into();
    let data = match kind {
        Kind::Gauge => Data::Gauge(Gauge::default()),
        Kind::Counter => Data::Sum(Sum { aggregation_temporality, is_monotonic: true, ..Sum::default() }),
        Kind::Histogram => Data::Histogram(Histogram { aggregation_temporality, ..Histogram::default() }),
    };
    let unit = match name.trim_end_matches("_total").rsplit('_').next() {
        Some("seconds") => "s",
        Some("bytes") => "By",
        _ => "",
    };
    Metric {
        name: name.into(),
        description: help.into(),
        unit: unit.into(),
        data: Some(data),
        metadata: Vec::new(),
    }
}

fn add(metric: &mut Metric, point: &Point<'_>, (start, time): (u64, u64), has_ended: bool) {
    let Attributes(attributes) =
        point.pairs().map(|(name, value)| opentelemetry::KeyValue::new(name, value)).into();
    // Prometheus's staleness marker.
    let flags = if has_ended { DataPointFlags::NoRecordedValueMask as u32 } else { 0 };
    let number = |attributes, start_time_unix_nano| {
        let fraction = || Value::AsDouble(point.value.parse().unwrap_or_default());
        let value = Some(point.value.parse().map_or_else(|_| fraction(), Value::AsInt));
        NumberDataPoint {
            attributes,
            start_time_unix_nano,
            time_unix_nano: time,
            value,
            flags,
            exemplars: Vec::new(),
        }
    };
    match &mut metric.data {
        Some(Data::Gauge(gauge)) => gauge.data_points.push(number(attributes, 0)),
        Some(Data::Sum(sum)) => sum.data_points.push(number(attributes, start)),
        Some(Data::Histogram(histogram)) => {
            let (bounds, counts) = (point.buckets.iter().map(|it| it.0), point.buckets.iter().map(|it| it.1));
            histogram.data_points.push(HistogramDataPoint {
                attributes,
                start_time_unix_nano: start,
                time_unix_nano: time,
                count: point.value.parse().unwrap_or_default(),
                sum: Some(point.sum),
                bucket_counts: counts
                    .scan(0, |below, all| Some(all - std::mem::replace(below, all)))
                    .collect(),
                explicit_bounds: bounds.filter(|bound| bound.is_finite()).collect(),
                flags,
                ..HistogramDataPoint::default()
            });
        }
        _ => {}
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn page(values: impl IntoIterator<Item = (usize, u64)>) -> String {
        let samples = values.into_iter().map(|(volume, value)| format!("c{{volume=\"{volume}\"}} {value}\n"));
        "# HELP c Counts.\n# TYPE c counter\n".to_owned() + &String::from_iter(samples)
    }

    fn points(metrics: Vec<Metric>) -> Vec<NumberDataPoint> {
        let [Metric { data: Some(Data::Sum(sum)), .. }] = &metrics[..] else { panic!("{metrics:?}") };
        sum.data_points.clone()
    }

    #[test]
    fn a_counter_starts_again_when_it_falls_and_its_end_is_told_once() {
        let mut history = History::default();
        let mut starts_and_flags = |time, values: &[(usize, u64)]| {
            let mut sent = Vec::new();
            history.advance(page(values.to_vec()), time, |metrics| {
                sent.extend(points(metrics).iter().map(|it| (it.start_time_unix_nano, it.flags)));
                true
            });
            sent
        };
        assert_eq!(starts_and_flags(10, &[(1, 5), (2, 5)]), [(10, 0), (10, 0)]);
        assert_eq!(starts_and_flags(20, &[(1, 5), (2, 9)]), [(10, 0), (10, 0)]);
        assert_eq!(starts_and_flags(30, &[(1, 4), (3, 1)]), [(20, 0), (20, 0), (10, 1)]);
        assert_eq!(starts_and_flags(40, &[(1, 8), (3, 1)]), [(20, 0), (20, 0)]);
    }

    #[test]
    fn a_large_page_goes_in_pieces_until_one_fails() {
        for (is_taken, expected) in [(true, &[POINTS_MAX, POINTS_MAX, 3][..]), (false, &[POINTS_MAX])] {
            let mut sizes = Vec::new();
            History::default().advance(page((0..2 * POINTS_MAX + 3).map(|it| (it, 1))), 1, |metrics| {
                sizes.push(points(metrics).len());
                is_taken
            });
            assert_eq!(sizes, expected);
        }
    }
}
