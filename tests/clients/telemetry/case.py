"""An appliance and a collector for each test, on an address of their own."""

import json
import os
import subprocess
import unittest
import urllib.error
import urllib.request
from contextlib import ExitStack
from unittest import mock

import boto3
from botocore.config import Config
from prometheus_client.parser import text_string_to_metric_families

from ..appliance import ROCEWELL, Appliance, wait_for
from ..s3.case import SECRET, addresses
from .collector import Collector, series_key

HOST = "nqn.2026-12.com.example:unspoken"
CONFIG = """
data_dirs = ["data"]
listener = [
    {{ name = "s3", protocol = "s3", address = "{ip}:9000" }},
    {{ name = "tcp", protocol = "nvme-tcp", address = "{ip}:4420" }},
    {{ name = "direct", protocol = "direct", address = "{ip}:4430" }},
]
pool = [{{ name = "fast", path = "data/fast" }}]
volume = [{{ name = "db", pool = "fast", size = "16MiB", max_iops = 200, write_cache = true }}]
export = [{{ name = "db", volumes = ["db"], hosts = "any" }}]
bucket = [{{ name = "models", path = "models", quota = "8MiB" }}]
access_key = [{{ id = "trainer", secret_file = "secret", buckets = {{ models = "read-write" }} }}]
"""
PROMPT = {"OTEL_METRIC_EXPORT_INTERVAL": "200", "OTEL_BSP_SCHEDULE_DELAY": "50"}
KEYS = {"AWS_ACCESS_KEY_ID": "trainer", "AWS_SECRET_ACCESS_KEY": SECRET}


class TelemetryCase(unittest.TestCase):
    def setUp(self):
        self.ip, self.stack = next(addresses), self.enterContext(ExitStack())
        self.collector = Collector(self.stack, self.ip)
        self.appliance = Appliance(self.stack, self.ip, CONFIG.format(ip=self.ip))
        self.directory = self.appliance.directory
        self.config = (self.directory / "rocewell.toml").read_text()
        (self.directory / "data/fast").mkdir(parents=True)
        (self.directory / "secret").write_text(SECRET)
        self.send_to(self.collector.url)

    def send_to(self, url):
        table = f"[telemetry]\notlp_endpoint = '{url}'\n" if url else ""
        (self.directory / "rocewell.toml").write_text(self.config + table)

    def start(self, **variables):
        with mock.patch.dict(os.environ, PROMPT | variables):
            self.appliance.start()
        wait_for("all to open", lambda: self.appliance.command("status", "--check").returncode == 0)

    def s3(self, key="trainer", secret=SECRET, **headers):
        config = Config(retries={"total_max_attempts": 1}, signature_version="s3v4")
        url = f"http://{self.ip}:9000"
        client = boto3.Session(key, secret, region_name="us-east-1").client(
            "s3", endpoint_url=url, config=config
        )
        client.meta.events.register("before-send", lambda request, **_: request.headers.update(headers))
        self.stack.callback(client.close)
        return client

    def api(self, method, route, body=None, **headers):
        """Returns the status."""
        headers |= {"Authorization": f"Bearer {self.appliance.token()}", "Content-Type": "application/json"}
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(
            f"{self.appliance.admin}/api/v1/{route}", data, headers, method=method
        )
        try:
            with urllib.request.urlopen(request) as response:
                return response.status
        except urllib.error.HTTPError as error:
            with error:
                return error.code

    def manage(self, *words):
        result = self.appliance.command(*words)
        self.assertEqual(result.returncode, 0, result.stderr)
        return result.stdout

    def restart(self):
        command = [ROCEWELL, "restart", "--config", "rocewell.toml"]
        subprocess.run(command, cwd=self.directory, check=True, stdout=subprocess.DEVNULL)

    def processes(self):
        return json.loads(self.manage("status"))["processes"]

    def bench(self, way, *options, **variables):
        command = [ROCEWELL, "bench", f"s3+{way}://{self.ip}:9000/models", "--depth", "1", *options]
        result = subprocess.run(command, env=KEYS | variables, capture_output=True, text=True)
        self.assertEqual(result.returncode, 0, result.stderr)

    def start_block_load(self):
        url = f"nvme+tcp://{self.ip}:4420/nqn.2026-12.io.rocewell:db"
        options = ["--pattern", "mixed", "--depth", "2", "--seconds", "600", "--hostnqn", HOST]
        self.load = self.stack.enter_context(
            subprocess.Popen([ROCEWELL, "bench", url, *options], stderr=subprocess.DEVNULL)
        )
        self.stack.callback(self.load.kill)
        wait_for("I/O", lambda: self.value("volume_operations_total", volume="db", operation="write") > 20)

    def families(self):
        """Of `/metrics`, with the read-only token, as Prometheus's own Python package reads them."""
        token = (self.directory / "state/monitor.token").read_text().strip()
        request = urllib.request.Request(
            f"{self.appliance.admin}/metrics", None, {"Authorization": f"Bearer {token}"}
        )
        with urllib.request.urlopen(request) as response:
            return list(text_string_to_metric_families(response.read().decode()))

    def scrape(self):
        return {series_key(it.name, it.labels): it.value for each in self.families() for it in each.samples}

    def value(self, name, **labels):
        return self.scrape()[series_key(f"rocewell_{name}", labels)]

    def log_lines(self, text):
        return [line for line in self.appliance.log().splitlines() if text in line]

    def await_log(self, text):
        return wait_for(text, lambda: self.log_lines(text))[0]
