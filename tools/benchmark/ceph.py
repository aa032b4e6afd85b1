"""A gateway and `rbd bench`, in turn on one image of a Ceph cluster on this machine."""

import re
import shutil
from collections.abc import Hashable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from .host import read_once
from .lab import Lab, Probe, Sample, Settings
from .network import loopback_address
from .rocewell import Rocewell, RocewellBench, figures
from .system import MIB, REPOSITORY, Child, Failure, run
from .work import Transport, Work

IMAGE = "bench"


@dataclass(frozen=True)
class Cluster:
    config: Path
    size: int

    def rbd(self, *arguments: object) -> str:
        return run(["rbd", "--conf", self.config, *arguments], 600)

    def bench(self, work: Work, operations: int, pattern: str = "rand") -> float:
        """Returns the operations a second. librbd's cache is off, as it is for a gateway."""
        options = [f"--io-type={work.direction}", f"--io-size={work.size}", f"--io-threads={work.depth}"]
        options += [f"--io-total={operations * work.size}", f"--io-pattern={pattern}", "--rbd-cache=false"]
        found = re.search(
            r"^elapsed:.* ops/sec: +([\d.e+]+)", self.rbd("bench", *options, IMAGE), re.MULTILINE
        )
        if not found:
            raise Failure("rbd bench printed no result")
        return float(found[1])


@cache
def cluster(lab: Lab) -> Cluster:
    """It stays up between samples, as its daemons would take a long pause for a fault."""
    home = lab.directory()
    script = lab.cleanup.enter_context(Child([REPOSITORY / "tools/ceph-cluster", home, loopback_address()]))
    script.wait_until((home / "ready").stat)
    made = Cluster(home / "ceph.conf", lab.settings.volume)
    made.rbd("create", f"--size={made.size // MIB}M", IMAGE)
    made.bench(Work("write", MIB, 4), made.size // MIB, "seq")
    return made


@dataclass(frozen=True)
class OnCeph(Probe):
    work: Work

    def obstacle(self, settings: Settings) -> str | None:
        is_installed = all(map(shutil.which, ("rbd", "ceph-mon", "ceph-osd")))
        return None if is_installed else "needs ceph-common, ceph-mon and ceph-osd"

    def job(self) -> Hashable:
        return "rbd", self.work


@dataclass(frozen=True)
class RbdBench(OnCeph):
    """It has no time limit, so a short run first finds how much to ask for."""

    def __str__(self) -> str:
        return f"rbd bench: {self.work}"

    def sample(self, lab: Lab) -> Sample:
        ceph, depth = cluster(lab), self.work.depth
        operations = max(depth, round(ceph.bench(self.work, 64 * depth) * lab.settings.seconds))
        iops = ceph.bench(self.work, operations)
        return {"iops": iops, "bytes_per_second": iops * self.work.size}


@dataclass(frozen=True)
class Gateway(OnCeph):
    """It runs for one sample only, since it holds the image's lock."""

    transport: Transport = "tcp"

    def __str__(self) -> str:
        return f"Rocewell on RBD, {self.transport}: {self.work}"

    def sample(self, lab: Lab) -> Sample:
        ceph, seconds = cluster(lab), lab.settings.seconds
        with ExitStack() as cleanup:
            appliance = Rocewell(backend="rbd", ceph_config=ceph.config).launch(lab, cleanup, 0)
            appliance.child.wait_until(lambda: read_once(appliance))
            # A host that polled would take one of the cpus from the OSD.
            with RocewellBench(polls=False).launch(
                lab, appliance, self.transport, self.work, seconds
            ) as bench:
                return figures(bench, lab)
