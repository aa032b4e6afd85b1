"""The config's table and the standard variables."""

import subprocess
import time

from ..appliance import ROCEWELL
from ..s3.case import certify
from .case import TelemetryCase
from .collector import Collector


class Settings(TelemetryCase):
    def check(self, **variables):
        command = [ROCEWELL, "check", "--config", "rocewell.toml"]
        return subprocess.run(command, cwd=self.directory, env=variables, capture_output=True, text=True)

    def assert_sends_to(self, collector, key):
        collector.export_after(time.time_ns())
        self.s3().put_object(Bucket="models", Key=key)
        collector.span("S3.PutObject", lambda span: key in str(span))

    def assert_silent(self, *collectors):
        time.sleep(1)
        counts = [len(each.requests) for each in collectors]
        self.s3().put_object(Bucket="models", Key="unseen")
        time.sleep(1)
        self.assertEqual([len(each.requests) for each in collectors], counts)

    def test_nothing_is_sent_until_a_reload_names_a_collector_and_after_one_takes_it_away(self):
        # Where OpenTelemetry's libraries send by default.
        standard, second = Collector(self.stack, "127.0.0.1"), Collector(self.stack, self.ip, 4319)
        self.send_to(None)
        self.start()
        self.assert_silent(self.collector)
        for collector in self.collector, second:
            self.send_to(collector.url)
            self.manage("reload")
            self.assert_sends_to(collector, f"to-{collector.server_port}")
        self.assertIn(f'otlp_endpoint = "{second.url}/"', self.appliance.get("/api/v1/config"))
        self.send_to(None)
        self.manage("reload")
        self.assert_silent(self.collector, second)
        self.assertEqual(standard.requests, [])

    def test_the_variables_alone_are_enough_and_outlast_a_restart(self):
        self.send_to(None)
        self.start(
            OTEL_EXPORTER_OTLP_ENDPOINT=f"{self.collector.url}/otlp",
            OTEL_EXPORTER_OTLP_HEADERS="Authorization=Bearer%20abc==, x-tenant = 7",
            OTEL_EXPORTER_OTLP_COMPRESSION="gzip",
            OTEL_SERVICE_NAME="storage",
            OTEL_RESOURCE_ATTRIBUTES="service.name=other,rack=a%2C1,host.name=named",
            http_proxy=f"http://{self.ip}:1",
        )
        self.restart()
        self.assert_sends_to(self.collector, "restarted")
        for resource in self.collector.export_after(0).resource, self.collector.span_resource:
            self.assertEqual(
                [resource[it] for it in ["service.name", "rack", "host.name"]], ["storage", "a,1", "named"]
            )
        self.assertEqual(
            {path for path, *_ in self.collector.requests}, {"/otlp/v1/metrics", "/otlp/v1/traces"}
        )
        for _, headers, _ in self.collector.requests:
            sent = [
                headers.get_all(it)
                for it in ["Authorization", "x-tenant", "Content-Encoding", "Content-Type"]
            ]
            self.assertEqual(sent, [["Bearer abc=="], ["7"], ["gzip"], ["application/x-protobuf"]])

    def test_the_sdk_can_be_disabled(self):
        self.start(OTEL_SDK_DISABLED="true")
        self.assert_silent(self.collector)
        self.assertEqual(self.collector.requests, [])

    def test_https_goes_only_to_a_collector_that_is_trusted(self):
        (strangers := self.directory / "strangers").mkdir()
        authority, _ = certify(self.directory, self.ip), certify(strangers, self.ip, "another CA")
        stranger = Collector(self.stack, self.ip, 4320, strangers)
        trusted = Collector(self.stack, self.ip, 4319, self.directory)
        self.send_to(stranger.url)
        self.start(OTEL_EXPORTER_OTLP_CERTIFICATE=str(authority))
        self.assertIn("from no CA that is trusted", self.await_log("cannot send metrics"))
        self.send_to(trusted.url)
        self.manage("reload")
        self.assert_sends_to(trusted, "secured")
        self.assertEqual(stranger.requests, [])

    def test_asking_for_grpc_fails_the_check_and_stops_no_storage(self):
        self.assertIn(f"telemetry traces to {self.collector.url}/v1/traces\n", self.check().stdout)
        refused = self.check(OTEL_EXPORTER_OTLP_PROTOCOL="grpc")
        self.assertEqual(refused.returncode, 1)
        self.assertIn("OTEL_EXPORTER_OTLP_PROTOCOL must be http/protobuf", refused.stderr)
        self.start(OTEL_EXPORTER_OTLP_PROTOCOL="grpc")
        self.await_log("telemetry is off: OTEL_EXPORTER_OTLP_PROTOCOL must be http/protobuf")
        self.restart()
        self.s3().put_object(Bucket="models", Key="served")
        self.assertEqual(self.collector.requests, [])

    def test_a_bad_endpoint_is_refused_at_its_line_and_not_quoted(self):
        line = self.config.count("\n") + 2
        for url, cause in [
            ("collector:4318", "with http or https"),
            ("grpc://collector:4317", "with http or https"),
            ("http://collector:99999", "port must be"),
            ("https://user:hunter2@collector", "no user or password"),
        ]:
            self.send_to(url)
            self.assertRegex(stderr := self.check().stderr, f"^rocewell.toml:{line}: .*{cause}")
            self.assertNotIn("hunter2", stderr)
