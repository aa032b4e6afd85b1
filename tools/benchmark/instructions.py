"""The instructions that a core spends on one I/O, by valgrind's callgrind, which needs no counters."""

import shlex
import shutil
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from . import model
from .lab import NQN, Lab, Probe, Sample, Server, Settings, Target
from .network import free_port
from .rocewell import Appliance, configure
from .system import MIB, REPOSITORY, Child, Failure, run
from .work import READ_PERCENT, Backend, Work

COMMANDS = 20_000
# The engine calls it every 50 us, which under valgrind is on nearly every pass.
BY_THE_CLOCK = "poll_descriptors"
OPTIONS = ("--separate-threads=yes", "--compress-strings=no", "--compress-pos=no", "--fair-sched=yes")


@dataclass(frozen=True)
class Counted(Target):
    """The appliance on the model NIC, with its dataplane under callgrind."""

    backend: Backend
    fabric = "verbs"

    def __str__(self) -> str:
        return f"Rocewell (callgrind, {self.backend})"

    def obstacle(self, settings: Settings) -> str | None:
        if settings.remote:
            return "instructions are counted on one machine only"
        return None if shutil.which("valgrind") else "valgrind is not installed"

    def start(self, lab: Lab, cleanup: ExitStack) -> Server:
        home, admin_port = lab.directory(), free_port("127.0.0.1")
        config = f"""
            listener = [{{ protocol = "nvme-rdma", address = "127.0.0.1:4420", provider = "verbs" }}]
            volume = [{{ name = "bench", backend = "{self.backend}", size = {16 * MIB} }}]
            export = [{{ name = "bench", volumes = ["bench"], hosts = "any" }}]
            dataplane = {{ cores = {lab.settings.cpus(1)}, hugepages = "off" }}
        """
        command = configure(lab, home, admin_port, config)
        shim, wrapper = home / "wrap-dataplane.so", home / "wrapper"
        run(["cc", "-shared", "-fPIC", "-o", shim, REPOSITORY / "tools/wrap-dataplane.c"])
        files = [f"--callgrind-out-file={home}/counts", f"--vgdb-prefix={home}/vgdb"]
        valgrind = ["valgrind", "--quiet", "--tool=callgrind", *OPTIONS, *files, str(lab.settings.binary)]
        wrapper.write_text(f'#!/bin/sh\nexec {shlex.join(valgrind)} "$@"\n')
        wrapper.chmod(0o700)
        control, environment = model.attach(lab, self, cleanup)
        environment |= {
            "LD_PRELOAD": f"{shim} {environment['LD_PRELOAD']}",
            "DATAPLANE_WRAPPER": str(wrapper),
        }
        child = cleanup.enter_context(Child(command, None, environment))
        appliance = Appliance(child, "127.0.0.1", 4420, admin_port, 0, home, fabric="verbs", model=control)
        appliance.wait_until_healthy()
        child.wait_until(lambda: model.request(lab, appliance, "report"))
        return appliance


@dataclass(frozen=True)
class Instructions(Probe):
    target: Counted
    work: Work

    def __str__(self) -> str:
        return f"{self.target}: {self.work}"

    def obstacle(self, settings: Settings) -> str | None:
        return self.target.obstacle(settings)

    def samples_wanted(self, settings: Settings) -> int:
        return 1

    def sample(self, lab: Lab) -> Sample:
        keys = {"size": self.work.size, "writes": 100 - READ_PERCENT[self.work.direction]}
        with lab.awake(self.target) as server:
            assert isinstance(server, Appliance)
            vgdb = ["vgdb", f"--vgdb-prefix={server.home}/vgdb", f"--pid={server.pids()[2]}"]
            model.request(lab, server, "connect", nqn=NQN, depth=self.work.depth)
            model.request(lab, server, "run", ios=COMMANDS // 10, **keys)
            run([*vgdb, "zero"])
            commands = model.request(lab, server, "run", ios=COMMANDS, **keys)["ios"]
            run([*vgdb, "dump"])
            model.request(lab, server, "disconnect")
            # One for each thread. The core's is by far the largest.
            dumps = list(server.home.glob("counts.*"))
            counts = [own_instructions(it.read_text().splitlines(), lab.settings.binary) for it in dumps]
            for dump in dumps:
                dump.unlink()
        if not any(counts):
            raise Failure(f"callgrind counted nothing in {lab.settings.binary}")
        return {"instructions": max(counts) / commands}


def own_instructions(dump: Iterable[str], binary: Path) -> int:
    """Of the binary's own code, which leaves out the model and libc. See "Callgrind Format Specification"."""
    total, is_own, is_wanted, is_call = 0, False, False, False
    for line in dump:
        key, _, value = line.partition("=")
        if key == "ob":
            is_own = Path(value) == binary
        elif key == "fn":
            is_wanted = BY_THE_CLOCK not in value
        # The cost on the line after a call is the callee's.
        elif line[:1].isdigit() and is_own and is_wanted and not is_call:
            total += sum(map(int, line.split()[1:2]))
        is_call = key == "calls"
    return total
