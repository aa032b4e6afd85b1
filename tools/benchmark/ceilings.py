"""What the machine does with no storage target in the way."""

import json
import os
import shutil
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Literal

from .lab import Lab, Probe, Sample, Settings
from .network import Link
from .system import MIB, Failure, run
from .work import Work


@dataclass(frozen=True)
class Bare(Probe):
    """Sockets with no protocol: tools/wire-limit.c."""

    protocol: Literal["tcp", "udp"]
    work: Work
    link: Link = Link()  # noqa: RUF009

    def __str__(self) -> str:
        return ", ".join(filter(None, [f"bare {self.protocol.upper()}", str(self.link)])) + f": {self.work}"

    def obstacle(self, settings: Settings) -> str | None:
        in_flight = self.work.size * self.work.depth
        buffer = int(Path("/proc/sys/net/core/rmem_max").read_text())
        if self.protocol == "udp" and os.geteuid() != 0 and buffer < in_flight:
            return f"needs root, or a net.core.rmem_max of {in_flight}"
        return self.link.obstacle() if shutil.which("cc") else "needs a C compiler"

    def sample(self, lab: Lab) -> Sample:
        settings, work = lab.settings, self.work
        command: list[object] = [lab.wire_limit, "--protocol", self.protocol, "--direction", work.direction]
        command += ["--size", work.size, "--depth", work.depth, "--mtu", self.link.mtu]
        command += ["--seconds", settings.seconds, "--volume", settings.volume]
        command += ["--cpus", f"{settings.target_cpu},{settings.initiator_cpu}"]
        command += ["--hugepages", "require" if settings.hugepages else "off"]
        lab.reserve(settings.volume + 2 * MIB)
        with lab.network(self.link).entered():
            report = json.loads(run(command, settings.patience))
        if report["drops"]:
            raise Failure("the sockets dropped packets, so this is no ceiling; raise net.core.rmem_max")
        return {name: report[name] for name in ("iops", "bytes_per_second")} | {
            "mean_us": report["latency_us"]["mean"]
        }


@cache
def fio_file(lab: Lab) -> Path:
    return lab.written_file(lab.cleanup)


@dataclass(frozen=True)
class Fio(Probe):
    """fio on the target's core, on a file like that of a file volume."""

    work: Work
    is_durable: bool

    def __str__(self) -> str:
        return f"local fio{' with dsync' * self.is_durable}: {self.work}"

    def obstacle(self, settings: Settings) -> str | None:
        return None if shutil.which("fio") else "needs fio"

    def sample(self, lab: Lab) -> Sample:
        path, work = str(fio_file(lab)).replace(":", r"\:"), self.work
        command = ["fio", "--name=bench", f"--filename={path}", "--output-format=json", "--thread"]
        command += ["--ioengine=io_uring", "--direct=1", "--fixedbufs", "--registerfiles"]
        command += [f"--rw=rand{work.direction}", f"--bs={work.size}", f"--iodepth={work.depth}"]
        command += ["--iodepth_batch_submit=32", f"--iodepth_batch_complete_max={work.depth}"]
        command += ["--norandommap", "--randrepeat=0", "--gtod_reduce=1", "--allow_file_create=0"]
        command += ["--time_based", f"--runtime={round(lab.settings.seconds * 1000)}ms"]
        command += ["--sync=dsync"] * self.is_durable
        output = run(command, lab.settings.patience, lab.settings.target_cpu)
        job = json.loads(output[output.index("{") :])["jobs"][0][work.direction]
        return {"iops": job["iops"], "bytes_per_second": job["bw_bytes"]}
