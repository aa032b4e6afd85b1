"""Spans, their parents, and what is kept out of them."""

import json
import signal
import subprocess
import time
import urllib.error
import urllib.request
from urllib.parse import quote

from botocore.exceptions import ClientError
from opentelemetry.proto.trace.v1.trace_pb2 import Span, Status

from ..appliance import ROCEWELL
from .case import HOST, KEYS, SECRET, TelemetryCase
from .collector import attributes

TRACE, PARENT = "0123456789abcdef0123456789abcdef", "fedcba9876543210"
SAMPLED = f"00-{TRACE}-{PARENT}-01"


def has_key(key):
    return lambda span: attributes(span).get("aws.s3.key") == key


class Traces(TelemetryCase):
    def assert_continues(self, span):
        self.assertEqual((span.trace_id.hex(), span.parent_span_id.hex()), (TRACE, PARENT))
        self.assertEqual(span.kind, Span.SPAN_KIND_SERVER)

    def assert_has(self, span, expected):
        self.assertEqual({key: attributes(span).get(key) for key in expected}, expected)

    def test_an_s3_request_continues_its_callers_trace(self):
        self.start()
        s3, began = self.s3(traceparent=SAMPLED, tracestate="shop=7"), time.time_ns()
        answer = s3.put_object(Bucket="models", Key="é/1", Body=b"x" * 5000)["ResponseMetadata"]
        span = self.collector.span("S3.PutObject")
        self.assert_continues(span)
        self.assertEqual((span.trace_state, span.status.code), ("shop=7", Status.STATUS_CODE_UNSET))
        self.assertTrue(began < span.start_time_unix_nano < span.end_time_unix_nano < time.time_ns())
        expected = {"aws.s3.bucket": "models", "aws.s3.key": "é/1", "aws.request_id": answer["RequestId"]}
        self.assert_has(span, expected | {"http.request.body.size": 5000, "rocewell.access_key": "trainer"})
        self.assertRaises(ClientError, s3.get_object, Bucket="models", Key="absent")
        expected = {"http.response.status_code": 404, "rocewell.s3.error": "NoSuchKey", "error.type": None}
        self.assert_has(self.collector.span("S3.GetObject"), expected)

    def test_the_callers_choice_of_sampling_holds_and_a_bad_header_begins_a_trace(self):
        self.start()
        for key, header in ("unsampled", SAMPLED[:-1] + "0"), ("bad", "00-é-1"), ("long", SAMPLED * 50):
            self.s3(traceparent=header).put_object(Bucket="models", Key=key)
        for key in "bad", "long":
            self.assertEqual(self.collector.span("S3.PutObject", has_key(key)).parent_span_id, b"")
        self.assertEqual(len(self.collector.spans), 2)

    def test_the_sampler_can_leave_all_to_callers(self):
        self.start(OTEL_TRACES_SAMPLER="parentbased_traceidratio", OTEL_TRACES_SAMPLER_ARG="0")
        self.s3().put_object(Bucket="models", Key="alone")
        self.s3(traceparent=SAMPLED).put_object(Bucket="models", Key="traced")
        self.assertEqual(self.collector.spans, [self.collector.span("S3.PutObject", has_key("traced"))])

    def test_a_transfer_by_rdma_is_a_span_within_its_requests(self):
        self.start()
        self.bench("rdma", "--pattern", "mixed", "--size", "64KiB", "--seconds", "1", TRACEPARENT=SAMPLED)
        for name, operation in ("RDMA send", "S3.GetObject"), ("RDMA receive", "S3.PutObject"):
            child = self.collector.span(name)
            parent = self.collector.span(
                operation, lambda it, child=child: it.span_id == child.parent_span_id
            )
            self.assert_continues(parent)
            self.assertEqual(child.trace_id, parent.trace_id)
            self.assertTrue(
                parent.start_time_unix_nano < child.start_time_unix_nano < child.end_time_unix_nano
            )
            self.assertLess(child.end_time_unix_nano, parent.end_time_unix_nano)
            self.assert_has(child, {"rocewell.rdma.bytes": 64 << 10})
            self.assert_has(parent, {"rocewell.transport": "rdma"})

    def test_the_library_works_with_a_malformed_traceparent(self):
        self.start()
        self.bench("http", "--seconds", "0.1", TRACEPARENT=SAMPLED[:-2] + "\r\n")
        self.assertEqual(self.collector.span("S3.GetObject").parent_span_id, b"")

    def test_an_arrow_stream_has_a_span(self):
        self.start()
        command = [ROCEWELL, "arrow", f"arrow://{self.ip}:4430/models/absent"]
        subprocess.run(command, env=KEYS, capture_output=True)
        expected = {"aws.s3.key": "absent", "http.response.status_code": 404, "rocewell.transport": "rdma"}
        self.assert_has(self.collector.span("ArrowStream"), expected)

    def test_a_change_is_a_span_that_names_its_audit_entry(self):
        self.start()
        volume = {"name": "new", "backend": "null", "size": "1GiB"}
        self.assertEqual(self.api("POST", "volumes", volume, traceparent=SAMPLED), 201)
        span = self.collector.span("POST /api/v1/volumes")
        self.assert_continues(span)
        self.assert_has(span, {"rocewell.changed": ["volume new"], "http.response.status_code": 201})
        entries = (self.directory / "state/audit/changes.jsonl").read_text().splitlines()
        self.assertEqual(attributes(span)["rocewell.audit.id"], json.loads(entries[-1])["id"])
        self.assertEqual(self.api("DELETE", "volumes/absent"), 404)
        refused = self.collector.span("DELETE /api/v1/volumes/{name}")
        self.assertEqual(refused.status.code, Status.STATUS_CODE_ERROR)
        self.assert_has(refused, {"error.type": "not_found"})
        self.appliance.process.send_signal(signal.SIGHUP)
        self.collector.span("SIGHUP")
        self.assertEqual(len(self.collector.spans), 3, "reads have none")

    def test_no_secret_signature_token_or_hosts_name_is_sent(self):
        self.start()
        token, s3 = self.appliance.token(), self.s3()
        s3.put_object(Bucket="models", Key="k")
        url = s3.generate_presigned_url("get_object", {"Bucket": "models", "Key": "k"})
        signature = url.split("X-Amz-Signature=")[1][:64]
        urllib.request.urlopen(url).close()
        with self.assertRaises(urllib.error.HTTPError) as encoded_twice:
            urllib.request.urlopen(url.replace("?", "%3F"))
        encoded_twice.exception.close()
        self.assertRaises(ClientError, self.s3(SECRET, "trainer").get_object, Bucket="models", Key="k")
        self.assertEqual(self.api("POST", "hosts", {"nqn": HOST}), 201)
        self.assertEqual(self.api("POST", "exports", {"name": "e", "volumes": ["db"], "hosts": [HOST]}), 201)
        self.assertEqual(self.api("PATCH", f"hosts/{quote(HOST)}", {"secret": SECRET}), 400)
        self.assertEqual(self.api("DELETE", f"volumes/{token}?token={token}"), 400)
        self.assertEqual(self.api("POST", token), 404)
        self.collector.span("POST")
        self.assertEqual(len(self.collector.spans), 9)
        sent = b"".join(body for *_, body in self.collector.requests)
        for secret in SECRET, signature, token, "unspoken":
            self.assertNotIn(secret.encode(), sent)

    def test_a_stop_sends_the_spans_that_wait(self):
        self.start(OTEL_BSP_SCHEDULE_DELAY="600000")
        s3 = self.s3()
        # The second comes when the first has been counted.
        s3.put_object(Bucket="models", Key="last")
        s3.head_object(Bucket="models", Key="last")
        self.appliance.process.terminate()
        self.collector.span("S3.PutObject")
