"""A collector that is absent, stalled or refusing."""

import http.client
import re
from contextlib import closing
from pathlib import Path

from ..appliance import wait_for
from .case import TelemetryCase
from .collector import Collector

QUEUED_MAX, BATCH_MAX = 2048, 512


class Outages(TelemetryCase):
    def make_spans(self, count):
        with closing(http.client.HTTPConnection(self.ip, 9000)) as connection:
            for _ in range(count):
                connection.request("GET", "/models/unsigned")
                connection.getresponse().read()

    def test_an_absent_collector_is_reported_once_and_gets_metrics_when_it_comes(self):
        self.send_to(f"http://{self.ip}:4319")
        self.start()
        self.s3().put_object(Bucket="models", Key="served")
        wait_for(
            "failures", lambda: self.value("telemetry_exports_total", signal="metrics", outcome="failed") >= 5
        )
        wait_for("the span's loss", lambda: self.value("telemetry_spans_total", outcome="failed") == 1)
        for signal in "metrics", "traces":
            (line,) = self.log_lines(f"cannot send {signal} to http://{self.ip}:4319/v1/{signal}")
            self.assertIn("Connection refused", line)
        self.manage("status", "--check")
        Collector(self.stack, self.ip, 4319).export_after(0)
        self.assertIn("again", wait_for("the news", lambda: self.log_lines("sending metrics")[1:])[0])

    def test_a_refusal_and_a_time_out_are_named(self):
        self.collector.status = 401
        self.start(OTEL_EXPORTER_OTLP_TRACES_TIMEOUT="300")
        self.assertIn("it answered 401 Unauthorized", self.await_log("cannot send metrics"))
        self.collector.answers.clear()
        self.make_spans(1)
        self.assertIn("no answer in 300ms", self.await_log("cannot send traces"))

    def test_a_stalled_collector_holds_a_bounded_queue_and_no_request(self):
        self.collector.answers.clear()
        self.start(OTEL_EXPORTER_OTLP_TIMEOUT="600000")
        status = Path(f"/proc/{self.processes()['control']}/status")

        def resident_kib():
            return int(re.findall(r"RssAnon:\s+(\d+)", status.read_text())[0])

        self.make_spans(QUEUED_MAX + BATCH_MAX)
        before, more = resident_kib(), 6000
        self.make_spans(more)
        # The queue's spans take over 1 KiB each.
        self.assertLess(resident_kib() - before, more / 4)
        self.s3().put_object(Bucket="models", Key="served")
        self.assertCountEqual([path for path, *_ in self.collector.requests], ["/v1/metrics", "/v1/traces"])
        self.collector.answers.set()

        def counts():
            return [self.value("telemetry_spans_total", outcome=it) for it in ["sent", "dropped"]]

        wait_for("every span to be counted", lambda: sum(counts()) == QUEUED_MAX + BATCH_MAX + more + 1)
        self.assertEqual(len(self.collector.spans), counts()[0])
        self.assertTrue(QUEUED_MAX <= counts()[0] <= QUEUED_MAX + BATCH_MAX + 1)
        self.assertEqual(len(self.log_lines("spans come faster than the collector takes them")), 1)

    def test_a_stalled_collector_holds_up_no_reload_restart_or_stop(self):
        self.collector.answers.clear()
        self.start(OTEL_EXPORTER_OTLP_TIMEOUT="600000")

        def stall(count):
            """Each exporter makes one request, and waits for ever with spans in its queue."""
            self.make_spans(BATCH_MAX + 10)
            wait_for("an export", lambda: sum("traces" in it[0] for it in self.collector.requests) == count)

        stall(1)
        self.send_to(f"{self.collector.url}/moved")
        self.manage("reload")
        stall(2)
        self.restart()
        stall(3)
        self.appliance.process.terminate()
        self.assertEqual(self.appliance.process.wait(), 0)
        # The supervisor kills a control that takes 2 s to stop, and says so.
        self.assertEqual(self.log_lines("ERROR"), [])
