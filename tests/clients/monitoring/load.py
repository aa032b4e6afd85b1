"""An appliance under load."""

import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from ..appliance import ROCEWELL, Appliance

SECRET = "a-secret-for-tests"
PUBLIC_IP = "192.0.2.1"
HOSTILE = 'nqn.2026-12.com.example:<img/src=x/onerror=alert(1)>"}\\'
CONFIG = """
listener = [
    { name = "roce", protocol = "nvme-rdma", address = "127.0.0.1:4420" },
    { name = "tcp", protocol = "nvme-tcp", address = "127.0.0.1:4420" },
    { name = "s3", protocol = "s3", address = "127.0.0.1:9000" },
]
bucket = [{ name = "models", path = "models", quota = "1GiB" }]
access_key = [{ id = "trainer", secret_file = "secret", buckets = { models = "read-write" } }]
volume = [
    { name = "absent", backend = "file", path = "/<i>absent</i>\\u202e.img" },
    { name = "constructor", backend = "null", size = "1TiB" },
    { name = "db", backend = "file", path = "db.img", size = "16MiB" },
    { name = "scratch", backend = "ram", size = "64MiB" },
]
export = [
    { name = "db", volumes = ["db"], hosts = "any" },
    { name = "scratch", volumes = ["scratch"], hosts = "any" },
]
"""


@contextmanager
def running(command: list[str], **options: Any) -> Iterator[subprocess.Popen[bytes]]:
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, **options) as process:
        try:
            yield process
        finally:
            process.terminate()


def make_network() -> None:
    if subprocess.check_output(["ip", "link", "show", "up"]):
        raise RuntimeError("this needs a new network namespace: run it by `tools/test`")
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    subprocess.run(["ip", "address", "add", f"{PUBLIC_IP}/32", "dev", "lo"], check=True)


class BusyAppliance(Appliance):
    def __init__(self, stack: ExitStack, ip: str) -> None:
        super().__init__(stack, ip, CONFIG)
        (self.directory / "secret").write_text(SECRET)
        self.start()
        self.loads = []
        for transport, export, host in [
            ("rdma", "scratch", "nqn.2026-12.com.example:app1"),
            ("tcp", "db", HOSTILE),
        ]:
            url = f"nvme+{transport}://127.0.0.1:4420/nqn.2026-12.io.rocewell:{export}"
            options = ["--pattern", "mixed", "--depth", "4", "--seconds", "600", "--hostnqn", host]
            load = running([ROCEWELL, "bench", url, *options], stderr=subprocess.DEVNULL)
            self.loads.append(stack.enter_context(load))
        objects = [ROCEWELL, "bench", "s3+http://127.0.0.1:9000/models", "--depth", "1", "--seconds", "600"]
        keys = {"AWS_ACCESS_KEY_ID": "trainer", "AWS_SECRET_ACCESS_KEY": SECRET}
        self.s3_load = stack.enter_context(running(objects, env=keys, stderr=subprocess.DEVNULL))
