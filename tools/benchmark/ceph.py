"""A gateway and `rbd bench`, in turn on one image of a Ceph cluster on this machine."""

import os
import re
import shutil
import signal
import time
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from .lab import Lab, Probe, Sample, Settings
from .network import loopback_address
from .rocewell import Rocewell, RocewellBench, figures
from .system import GIB, MIB, REPOSITORY, Child, Command, contents, run
from .work import Work

IMAGE = "bench"
# An OSD in memory grows to seven times the image, as that is overwritten.
IMAGE_BYTES_MAX = 256 * MIB
# More than any sample moves.
ENDLESS = 1_000_000 * GIB


def rbd_bench(config: Path, work: Work, total: int, pattern: str) -> Command:
    """librbd's cache is off, as it is for a gateway."""
    options = [f"--io-type={work.direction}", f"--io-size={work.size}", f"--io-threads={work.depth}"]
    options += [f"--io-total={total}", f"--io-pattern={pattern}", "--rbd-cache=false"]
    return ["rbd", "--conf", config, "bench", *options, IMAGE]


@cache
def cluster(lab: Lab) -> Path:
    """Its config. It stays up between samples, as its daemons would take a long pause for a fault."""
    home, size = lab.directory(), min(lab.settings.volume, IMAGE_BYTES_MAX)
    with ExitStack() as starting:
        script = starting.enter_context(Child([REPOSITORY / "tools/ceph-cluster", home, loopback_address()]))
        script.wait_until((home / "ready").stat, 180)
        config = home / "ceph.conf"
        run(["rbd", "--conf", config, "create", f"--size={size // MIB}M", IMAGE])
        run(rbd_bench(config, Work("write", MIB, 4), size, "seq"), 600)
        lab.cleanup.enter_context(starting.pop_all())
    return config


def watch(generator: Child, seconds: float) -> Sample:
    """Waits that long, and finds the share of all the cpus' time that the generator's main thread took."""

    def used() -> float:
        return int(Path(f"/proc/{generator.process.pid}/schedstat").read_text().split()[0]) / 1e9

    # Its start and end are no part of the load.
    time.sleep(0.1 * seconds)
    before, start = used(), time.monotonic()
    time.sleep(0.8 * seconds)
    cpus = (used() - before) / (time.monotonic() - start)
    time.sleep(0.1 * seconds)
    return {"initiator_share": cpus / len(os.sched_getaffinity(0))}


@dataclass(frozen=True)
class OnCeph(Probe):
    work: Work

    def is_last(self) -> bool:
        return True

    def obstacle(self, settings: Settings) -> str | None:
        is_installed = all(map(shutil.which, ("rbd", "ceph-mon", "ceph-osd")))
        return None if is_installed else "needs ceph-common, ceph-mon and ceph-osd"


@dataclass(frozen=True)
class RbdBench(OnCeph):
    """It has no time limit, but reports when it is interrupted."""

    def __str__(self) -> str:
        return f"rbd bench: {self.work}"

    def sample(self, lab: Lab) -> Sample:
        def has_begun() -> None:
            if "ops/sec" not in contents(bench.output).lower():
                raise BlockingIOError("it has printed no heading")

        with Child(rbd_bench(cluster(lab), self.work, ENDLESS, "rand")) as bench:
            bench.wait_until(has_begun)
            share = watch(bench, lab.settings.seconds)
            bench.send(signal.SIGINT)
            found = re.search(r"^elapsed:.* ops/sec: +([\d.e+]+)", bench.finish(30), re.MULTILINE)
            if not found:
                raise bench.failure("printed no result")
        return {"iops": float(found[1]), "bytes_per_second": float(found[1]) * self.work.size} | share


@dataclass(frozen=True)
class Gateway(OnCeph):
    """It runs for one sample only, since it holds the image's lock."""

    def __str__(self) -> str:
        return f"Rocewell (tcp, rbd): {self.work}"

    def sample(self, lab: Lab) -> Sample:
        seconds = lab.settings.seconds
        with ExitStack() as cleanup:
            server = Rocewell("tcp", "rbd", ceph_config=cluster(lab)).start(lab, cleanup)
            # A host that polled would take one of the cpus from the OSD.
            bench = cleanup.enter_context(RocewellBench(False).launch(lab, server, "tcp", self.work, seconds))
            return watch(bench, seconds) | figures(bench, lab)
