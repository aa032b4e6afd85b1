"""Verbs on the kernel's Soft-RoCE in an emulated guest: us, SPDK and nvmet under one initiator.

Booting is slow, so one boot runs this module inside the guest, which takes every round of every
guest probe there, interleaved as on the host.
"""

import json
import os
import shlex
import shutil
import sys
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from .lab import NQN, Lab, Probe, Sample, Server, Settings, Target
from .network import free_port
from .rocewell import Rocewell, RocewellBench, fill
from .schedule import measure
from .spdk import Spdk
from .system import KIB, MIB, REPOSITORY, Child, Failure, run
from .work import DIRECTIONS, Direction, Load, Work

ADDRESS = "192.0.2.2"
VOLUME = 16 * MIB


@dataclass(frozen=True)
class Nvmet(Target):
    """Linux's target on a RAM disk. Its work is not confined to one core. The guest's end undoes it."""

    def __str__(self) -> str:
        return "Linux nvmet"

    def start(self, lab: Lab, cleanup: ExitStack) -> Server:
        run(["modprobe", "-a", "nvmet-rdma", "nvmet-tcp"])
        run(["modprobe", "brd", "rd_nr=1", f"rd_size={lab.settings.volume // KIB}"])
        root = Path("/sys/kernel/config/nvmet")
        subsystem = root / "subsystems" / NQN
        configure(subsystem, attr_allow_any_host=1)
        configure(subsystem / "namespaces/1", device_path="/dev/ram0", enable=1)
        port = free_port(ADDRESS)
        for number, transport in enumerate(("rdma", "tcp"), 1):
            directory = root / f"ports/{number}"
            configure(directory, addr_trtype=transport, addr_adrfam="ipv4")
            configure(directory, addr_traddr=ADDRESS, addr_trsvcid=port)
            (directory / "subsystems" / NQN).symlink_to(subsystem)
        # A server is a process to the lab; the kernel's target has none, and needs no pausing.
        server = Server(cleanup.enter_context(Child(["sleep", "infinity"])), ADDRESS, port)
        fill(lab, server)
        return server


def configure(directory: Path, **attributes: object) -> None:
    directory.mkdir(exist_ok=True)
    for name, value in attributes.items():
        (directory / name).write_text(str(value))


OURS, SPDK, NVMET = Rocewell(device_address=ADDRESS), Spdk(device_address=ADDRESS), Nvmet()


@dataclass(frozen=True)
class InGuest(Probe):
    target: Target
    direction: Direction

    def __str__(self) -> str:
        return f"emulated guest, {self.load}"

    @property
    def load(self) -> Load:
        return Load(self.target, RocewellBench("verbs"), "rdma", Work(self.direction, 4 * KIB, 32))

    def obstacle(self, settings: Settings) -> str | None:
        if os.geteuid() != 0:
            return "needs root"
        return self.load.obstacle(settings) if shutil.which("qemu-system-x86_64") else "needs QEMU"

    def sample(self, lab: Lab) -> Sample:
        outcome = boot(lab)
        if isinstance(outcome, Failure):
            raise outcome
        series = outcome[str(self.load)]
        if series["failure"]:
            raise Failure(series["failure"])
        return dict(series["samples"].pop(0))


@cache
def boot(lab: Lab) -> Any:
    """Every guest probe's samples, or why there are none."""
    settings, directory = lab.settings, lab.directory()
    arguments = [settings.binary, settings.spdk or "", settings.rounds, settings.seconds]
    command = shlex.join(map(str, [sys.executable, "-B", "-m", __name__, *arguments]))
    script = directory / "script"
    script.write_text(f"cd {shlex.quote(str(REPOSITORY / 'tools'))} && exec {command}\n")
    timeout = round(600 + 10 * settings.rounds * (settings.seconds + 5))
    environment = {"GUEST_OUT": str(directory), "GUEST_MEM": "4G", "GUEST_TIMEOUT": str(timeout)}
    visible = [settings.binary, *([settings.spdk] if settings.spdk else [])]
    try:
        with Child([REPOSITORY / "tools/guest", script, *visible], environment=environment) as guest:
            guest.finish(timeout + 300)
    except Failure as failure:
        return failure
    return json.loads((directory / "samples.json").read_text())


def main(binary: str, spdk: str, rounds: str, seconds: str) -> None:
    settings = Settings(Path(binary), Path(spdk) if spdk else None, int(rounds), float(seconds), True, VOLUME)
    loads = [InGuest(target, direction).load for direction in DIRECTIONS for target in (OURS, SPDK, NVMET)]
    series = measure(loads, settings, None)
    outcome = {str(load): vars(series[load]) for load in loads}
    Path(os.environ["OUT"], "samples.json").write_text(json.dumps(outcome))


if __name__ == "__main__":
    main(*sys.argv[1:])
