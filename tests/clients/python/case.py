"""An appliance for each test, in a network namespace that has nothing but loopback."""

import itertools
import json
import os
import signal
import subprocess
import sys
import threading
import unittest
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest import mock

import rocewell

from ..appliance import ROCEWELL, TIMEOUT, Appliance, wait_for

MIB = 1 << 20
SECRET = "a-secret-for-tests"
CONFIG = """
listener = [
    {{ protocol = "s3", address = "{ip}:9000" }},
    {{ protocol = "direct", address = "{ip}:4430" }},
    {{ protocol = "nvme-rdma", address = "{ip}:4420" }},
    {{ protocol = "nvme-tcp", address = "{ip}:4420" }},
]
bucket = [{{ name = "models", path = "models" }}, {{ name = "other", path = "other" }}]
access_key = [
    {{ id = "writer", secret_file = "secret", buckets = {{ models = "read-write", other = "read-write" }} }},
    {{ id = "reader", secret_file = "secret", buckets = {{ models = "read" }} }},
]
volume = [{{ name = "db", backend = "ram", size = "64MiB" }}]
export = [{{ name = "db", volumes = ["db"], hosts = "any" }}]
"""
addresses = (f"127.0.0.{host}" for host in itertools.count(2))


def has_stopped(thread):
    return not thread.exists() or "(stopped)" in (thread / "status").read_text()


class Case(unittest.TestCase):
    """`self.bucket` is open by RDMA, and the environment has a key that may write."""

    def setUp(self):
        self.ip = next(addresses)
        self.appliance = Appliance(self.enterContext(ExitStack()), self.ip, CONFIG.format(ip=self.ip))
        (self.appliance.directory / "secret").write_text(SECRET + "\n")
        self.appliance.start()
        self.enterContext(
            mock.patch.dict(os.environ, AWS_ACCESS_KEY_ID="writer", AWS_SECRET_ACCESS_KEY=SECRET)
        )
        self.url = f"s3+rdma://{self.ip}:9000/models"
        self.disk_url = f"nvme+rdma://{self.ip}:4420/nqn.2026-12.io.rocewell:db"
        self.bucket = self.enterContext(rocewell.Bucket(self.url, require_rdma=True))

    def arrow_url(self, key):
        return f"arrow://{self.ip}:4430/models/{key}"

    def manage(self, *words):
        result = self.appliance.command(*words)
        self.assertEqual(result.returncode, 0, result.stderr)
        return json.loads(result.stdout or "null")

    def restart(self):
        subprocess.run(
            [ROCEWELL, "restart", "--config", self.appliance.directory / "rocewell.toml"],
            check=True,
            stdout=subprocess.DEVNULL,
        )

    @contextmanager
    def stalled(self, *names):
        """Meanwhile these of the appliance's processes, or all of them, answer nothing."""
        processes = self.manage("status")["processes"]
        pids = [processes[name] for name in names or processes]
        for pid in pids:
            os.kill(pid, signal.SIGSTOP)
        try:
            # A thread goes on until the signal reaches it.
            threads = [it for pid in pids for it in Path(f"/proc/{pid}/task").iterdir()]
            wait_for("the stop", lambda: all(map(has_stopped, threads)))
            yield
        finally:
            for pid in pids:
                os.kill(pid, signal.SIGCONT)

    @contextmanager
    def assert_ctrl_c_ends(self):
        """For code that would otherwise wait for its time-out, and raise that."""
        previous = signal.signal(signal.SIGINT, signal.default_int_handler)
        timer = threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT))
        try:
            with self.assertRaises(KeyboardInterrupt):
                timer.start()
                yield
        finally:
            timer.cancel()
            signal.signal(signal.SIGINT, previous)

    def run_python(self, program, *arguments):
        result = subprocess.run(
            [sys.executable, "-c", program, *arguments], capture_output=True, text=True, timeout=TIMEOUT
        )
        self.assertEqual((result.returncode, result.stderr), (0, ""))
        return result.stdout
