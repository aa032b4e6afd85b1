"""Objects: GETs by each path, the memory that a large one takes, and the cost of a listing."""

import json
import re
import shutil
import statistics
import time
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Literal

from .lab import Lab, Probe, Sample, Server, Settings, Target
from .network import free_port, free_ports, loopback_address
from .rocewell import ARENA, Appliance, configure, figures
from .system import GIB, Child, Failure, cpu_seconds, resident_bytes, run
from .work import Work

Way = Literal["rdma", "http"]
KEY, SECRET = "bench", "a-secret-for-benchmarks"
ENVIRONMENT = {"AWS_ACCESS_KEY_ID": KEY, "AWS_SECRET_ACCESS_KEY": SECRET}
CURL = ["curl", "--disable", "--noproxy", "*", "--silent", "--fail", "--user", f"{KEY}:{SECRET}"]
CURL += ["--aws-sigv4", "aws:amz:us-east-1:s3", "--header", "x-amz-content-sha256: UNSIGNED-PAYLOAD"]
LARGE = 5 * GIB
PAGES_A_SAMPLE = 20


@dataclass(frozen=True)
class Buckets(Target):
    """The appliance with one bucket."""

    # How many small objects it starts with, for listing.
    keys: int = 0

    def start(self, lab: Lab, cleanup: ExitStack) -> Appliance:
        home, address, admin_port = lab.directory(), loopback_address(), free_port("127.0.0.1")
        port, direct_port = free_ports(address)
        (home / "secret").write_text(SECRET)
        config = f"""
            listener = [
                {{ protocol = "s3", address = "{address}:{port}" }},
                {{ protocol = "direct", address = "{address}:{direct_port}", provider = "soft" }},
            ]
            bucket = [{{ name = "bench", path = "bucket" }}]
            access_key = [{{ id = "{KEY}", secret_file = "secret", buckets.bench = "read-write" }}]
            [dataplane]
            cores = [{lab.settings.target_cpu}]
            hugepages = "{"require" if lab.settings.hugepages else "off"}"
        """
        command = configure(lab, home, admin_port, config)
        lab.reserve(ARENA)
        child = cleanup.enter_context(Child(command))
        appliance = Appliance(child, address, port, admin_port, direct_port, home)
        appliance.wait_until_healthy()
        if self.keys:
            with bench(lab, appliance, "http", Work("write", 64, 32), 64 * self.keys, "--once") as filling:
                filling.finish(3600)
        return appliance


def bench(lab: Lab, server: Server, way: Way, work: Work, span: int, *options: object) -> Child:
    lab.reserve(work.size * work.depth if work.size < GIB else 0)
    url = f"s3+{way}://{server.address}:{server.port}/bench"
    command: list[object] = [lab.settings.binary, "bench", url, "--json"]
    command += ["--pattern", f"rand{work.direction}", "--size", work.size, "--depth", work.depth]
    command += ["--span", span, "--cpu", lab.settings.initiator_cpu, *options]
    return Child(command, environment=ENVIRONMENT)


@dataclass(frozen=True)
class Transfers(Probe):
    """Whole objects, which together are as large as a volume and are in the page cache."""

    way: Way
    work: Work

    def __str__(self) -> str:
        return f"Rocewell, s3+{self.way}: {self.work}"

    def sample(self, lab: Lab) -> Sample:
        span = max(lab.settings.volume, self.work.size * self.work.depth)
        with lab.awake(Buckets()) as server:
            if self.work.direction == "read":
                # This makes the objects, and brings back those that the kernel has dropped from its cache.
                with bench(lab, server, "http", self.work, span, "--once") as warming:
                    warming.finish(3600)
            pids = server.pids()
            used = cpu_seconds(pids)
            # A run that ends at once shows what connecting and looking for the objects cost.
            with bench(lab, server, self.way, self.work, span, "--seconds", 1e-9) as idle:
                idle.finish(lab.settings.patience)
            overhead, used = cpu_seconds(pids) - used, cpu_seconds(pids)
            with bench(lab, server, self.way, self.work, span, "--seconds", lab.settings.seconds) as load:
                sample = figures(load, lab)
            seconds = cpu_seconds(pids) - used - overhead
            return {**sample, "cpu_per_byte": seconds / (sample["operations"] * self.work.size)}


@dataclass(frozen=True)
class LargeObject(Probe):
    """How much a fresh appliance grows while one object goes in and out. The page cache is not counted."""

    way: Way

    def __str__(self) -> str:
        return f"Rocewell, s3+{self.way}: memory for one object of {LARGE // GIB} GiB"

    def samples_wanted(self, settings: Settings) -> int:
        return 1

    def sample(self, lab: Lab) -> Sample:
        with ExitStack() as cleanup:
            appliance = Buckets().start(lab, cleanup)
            cleanup.callback(shutil.rmtree, appliance.home / "bucket/data")
            pids = appliance.pids()
            before = peak = resident_bytes(pids)
            # It reads the object back.
            work = Work("write", LARGE, 1)
            load = cleanup.enter_context(bench(lab, appliance, self.way, work, LARGE, "--once", "--verify"))
            while load.running() and load.age() < 3600:
                peak = max(peak, resident_bytes(pids))
                time.sleep(0.05)
            if json.loads(load.finish(1))["verify"]["checked_blocks"] != 1:
                raise Failure("the object was not read back")
            return {"memory": peak - before}


@dataclass(frozen=True)
class Listing(Probe):
    """The median time for a page of 1,000 keys, from all over the bucket. curl signs and times them."""

    keys: int

    def __str__(self) -> str:
        return f"Rocewell: a page of a listing of {self.keys:,} keys"

    def sample(self, lab: Lab) -> Sample:
        names = sorted(map(str, range(self.keys)))[: -1000 : (self.keys - 1000) // PAGES_A_SAMPLE]
        with lab.awake(Buckets(self.keys)) as server:
            base = (
                f"http://{server.address}:{server.port}/bench?list-type=2&start-after=rocewell-bench%2F64%2F"
            )
            command = [*CURL, "--write-out", "%{time_total}\\n", *(base + name for name in names)]
            output = run(command, cpu=lab.settings.initiator_cpu)
        times = re.findall(r"</ListBucketResult>([\d.]+)\n", output)
        if len(times) != len(names) or output.count("<Key>") != 1000 * len(names):
            raise Failure("a page was not full")
        return {"mean_us": 1e6 * statistics.median(map(float, times))}
