"""A collector that decodes with OpenTelemetry's own Python package, and can be slow or refuse."""

import gzip
import ssl
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import accumulate

from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.metrics.v1.metrics_pb2 import DATA_POINT_FLAGS_NO_RECORDED_VALUE_MASK

from ..appliance import wait_for


def plain(value):
    kind = value.WhichOneof("value")
    return (
        [plain(each) for each in value.array_value.values] if kind == "array_value" else getattr(value, kind)
    )


def attributes(holder):
    return {each.key: plain(each.value) for each in holder.attributes}


def series_key(name, labels):
    return name, frozenset((key, float(value) if key == "le" else value) for key, value in labels.items())


class Export:
    """One request with metrics, as Prometheus's series."""

    def __init__(self, request):
        (by_resource,) = request.resource_metrics
        self.resource, self.metrics = attributes(by_resource.resource), by_resource.scope_metrics[0].metrics
        self.values, self.ended, self.starts = {}, set(), {}
        for metric in self.metrics:
            for point in getattr(metric, metric.WhichOneof("data")).data_points:
                self.time = point.time_unix_nano
                for suffix, more, value in self.samples(metric, point):
                    key = series_key(metric.name + suffix, attributes(point) | more)
                    assert key not in self.starts, f"{key} comes twice"
                    self.starts[key] = point.start_time_unix_nano
                    if point.flags & DATA_POINT_FLAGS_NO_RECORDED_VALUE_MASK:
                        self.ended.add(key)
                    else:
                        self.values[key] = value

    @staticmethod
    def samples(metric, point):
        if not metric.HasField("histogram"):
            return [("", {}, getattr(point, point.WhichOneof("value")))]
        buckets = zip([*point.explicit_bounds, "inf"], accumulate(point.bucket_counts), strict=True)
        buckets = [("_bucket", {"le": bound}, count) for bound, count in buckets]
        return [*buckets, ("_sum", {}, point.sum), ("_count", {}, point.count)]


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_POST(self):
        server, body = self.server, self.rfile.read(int(self.headers["Content-Length"]))
        body = gzip.decompress(body) if self.headers["Content-Encoding"] == "gzip" else body
        server.requests.append((self.path, self.headers, body))
        server.answers.wait()
        status = server.status
        if status == 200 and self.path.endswith("/v1/metrics"):
            server.exports.append(ExportMetricsServiceRequest.FromString(body))
        elif status == 200:
            for each in ExportTraceServiceRequest.FromString(body).resource_spans:
                server.span_resource = attributes(each.resource)
                server.spans += each.scope_spans[0].spans
        self.send_response(status)
        self.send_header("Content-Length", "0")
        self.end_headers()

    def handle(self):
        with suppress(OSError):
            super().handle()

    def log_message(self, *_):
        pass


class Collector(ThreadingHTTPServer):
    def __init__(self, stack, ip, port=4318, certificates=None):
        super().__init__((ip, port), Handler)
        self.url = f"{'https' if certificates else 'http'}://{ip}:{port}"
        self.requests, self.exports, self.spans = [], [], []
        self.status, self.answers = 200, threading.Event()
        self.answers.set()
        if certificates:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(certificates / "cert.pem", certificates / "key.pem")
            self.socket = context.wrap_socket(self.socket, server_side=True)
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()
        for undo in self.server_close, self.shutdown, self.answers.set:
            stack.callback(undo)

    def export_after(self, time):
        """The first whose figures were read after `time`, in nanoseconds."""
        seen = max(len(self.exports) - 1, 0)

        def later():
            return next((it for it in map(Export, self.exports[seen:]) if it.time > time), None)

        return wait_for("metrics", later)

    def span(self, name, matches=lambda _: True):
        return wait_for(
            name, lambda: next((it for it in self.spans if it.name == name and matches(it)), None)
        )
