"""What arrives by OTLP is what `/metrics` has."""

import os
import signal
import time

from opentelemetry.proto.metrics.v1.metrics_pb2 import AGGREGATION_TEMPORALITY_CUMULATIVE

from ..appliance import wait_for
from .case import HOST, TelemetryCase
from .collector import Export, series_key


class Metrics(TelemetryCase):
    def test_every_series_arrives_with_its_value_type_and_help(self):
        self.start(OTEL_TRACES_EXPORTER="none")
        self.s3().put_object(Bucket="models", Key="a", Body=b"a" * 1000)
        self.bench("rdma", "--seconds", "0.2")
        self.start_block_load()
        wait_for("S3's clients to go", lambda: self.value("s3_connections") <= 1)

        def bracket():
            before = self.scrape()
            export, after = self.collector.export_after(time.time_ns()), self.scrape()
            return before.keys() == after.keys() and (before, export, after)

        before, export, after = wait_for("the same series twice", bracket)
        self.assertEqual(export.values.keys(), before.keys())
        for key, value in export.values.items():
            # These go up and down with each command.
            if not key[0].endswith("_in_use"):
                low, high = sorted([before[key], after[key]])
                self.assertTrue(low <= value <= high, (key, low, value, high))
        still = {name for name, labels in before if 0 < before[name, labels] == after[name, labels]}
        self.assertLessEqual({"rocewell_s3_latency_seconds_bucket", "rocewell_s3_latency_seconds_sum"}, still)

        kinds = {"gauge": "gauge", "sum": "counter", "histogram": "histogram"}
        arrived = {
            it.name.removesuffix("_total"): (kinds[it.WhichOneof("data")], it.description)
            for it in export.metrics
        }
        self.assertEqual(
            arrived, {it.name: (it.type, it.documentation) for it in self.families() if it.samples}
        )
        metrics = {it.name: it for it in export.metrics}
        counter, histogram = (
            metrics["rocewell_volume_bytes_total"],
            metrics["rocewell_volume_latency_seconds"],
        )
        self.assertEqual((counter.unit, counter.sum.is_monotonic, histogram.unit), ("By", True, "s"))
        for data in counter.sum, histogram.histogram:
            self.assertEqual(data.aggregation_temporality, AGGREGATION_TEMPORALITY_CUMULATIVE)
        self.assertEqual(export.resource["service.name"], "rocewell")
        self.assertEqual({path for path, *_ in self.collector.requests}, {"/v1/metrics"})
        self.assertFalse(any(HOST.encode() in body for *_, body in self.collector.requests))

    def test_a_deleted_volumes_series_end_once_and_go(self):
        self.start()
        self.assertEqual(
            self.api("POST", "volumes", {"name": "brief", "backend": "null", "size": "1GiB"}), 201
        )

        def own(keys):
            return {key for key in keys if ("volume", "brief") in key[1]}

        series = wait_for("its counters", lambda: len(keys := own(self.scrape())) > 20 and keys)
        self.assertEqual(own(self.collector.export_after(time.time_ns()).values), series)
        self.assertEqual(self.api("DELETE", "volumes/brief"), 204)
        wait_for("them to go", lambda: not own(self.collector.export_after(time.time_ns()).starts))
        ended = [key for each in self.collector.exports for key in own(Export(each).ended)]
        self.assertCountEqual(ended, series)

    def test_a_counter_begins_again_with_the_dataplane(self):
        self.start()
        self.start_block_load()
        reads = series_key("rocewell_volume_operations_total", {"volume": "db", "operation": "read"})
        logged = series_key("rocewell_s3_logged_total", {})
        first = self.collector.export_after(time.time_ns())
        self.load.kill()
        os.kill(self.processes()["dataplane"], signal.SIGKILL)

        def fresh():
            return (it := self.collector.export_after(time.time_ns())).values.get(reads) == 0 and it

        second = wait_for("a new dataplane's counters", fresh)
        self.assertGreaterEqual(second.starts[reads], first.time)
        self.assertEqual(second.starts[logged], first.starts[logged])
