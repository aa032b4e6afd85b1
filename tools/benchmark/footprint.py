"""What a target costs when it is not busy: start-up, memory, idle processor time and waking."""

import os
import statistics
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from .host import Host, read_once
from .lab import Lab, Probe, Sample, Settings
from .rocewell import Rocewell, RocewellBench, prepare
from .spdk import Spdk
from .system import KIB, MIB, cpu_seconds, resident_bytes
from .work import Transport, Work

DEFAULT_VOLUME = 256 * MIB
IDLE_HOSTS = 8
# Long enough for a core to give up spinning.
QUIET_SECONDS = 0.05


@dataclass(frozen=True)
class Start(Probe):
    """A fresh target shaped like the default config, from exec to the first block read."""

    target: Rocewell | Spdk

    def __str__(self) -> str:
        return f"{self.target}: start"

    def obstacle(self, settings: Settings) -> str | None:
        return self.target.obstacle(settings)

    def sample(self, lab: Lab) -> Sample:
        with ExitStack() as cleanup:
            server = self.target.launch(lab, cleanup, DEFAULT_VOLUME)
            with on_cpu(lab.settings.initiator_cpu):
                server.child.wait_until(lambda: read_once(server))
            seconds = server.child.age()
            prepare(lab, server, "ram")
            return {"start_seconds": seconds, "memory": resident_bytes(server.pids()) - DEFAULT_VOLUME}


@dataclass(frozen=True)
class QueueMemory(Probe):
    """How much a fresh appliance grows for each idle queue. The kernel's sockets are not counted."""

    transport: Transport
    queues: int

    def __str__(self) -> str:
        return f"Rocewell, {self.transport}: memory of {self.queues:,} idle queues"

    def samples_wanted(self, settings: Settings) -> int:
        return 1  # A size, which the machine's noise does not move.

    def sample(self, lab: Lab) -> Sample:
        with ExitStack() as cleanup:
            appliance = Rocewell().launch(lab, cleanup, 2 * MIB)
            appliance.child.wait_until(lambda: read_once(appliance))
            pids = appliance.pids()
            before = peak = resident_bytes(pids)
            work = Work("read", 4 * KIB, 128, idle_queues=self.queues)
            load = cleanup.enter_context(RocewellBench().launch(lab, appliance, self.transport, work, 0.3))
            while load.running() and load.age() < lab.settings.patience:
                peak = max(peak, resident_bytes(pids))
                time.sleep(0.1)
            load.finish(1)
            return {"queue_memory": (peak - before) / self.queues}


@dataclass(frozen=True)
class Idle(Probe):
    """Processor time of the whole appliance while NVMe/TCP hosts are connected and silent."""

    def __str__(self) -> str:
        return f"Rocewell: idle with {IDLE_HOSTS} hosts"

    def sample(self, lab: Lab) -> Sample:
        with lab.awake(Rocewell()) as server, ExitStack() as cleanup:
            pids = server.pids()
            hosts = [Host(server, cleanup) for _ in range(IDLE_HOSTS)]
            time.sleep(QUIET_SECONDS)
            used, start = cpu_seconds(pids), time.monotonic()
            time.sleep(lab.settings.seconds)
            share = (cpu_seconds(pids) - used) / (time.monotonic() - start)
            for host in hosts:
                host.read()  # They were still connected.
            return {"idle_percent": 100 * share}


@dataclass(frozen=True)
class Wake(Probe):
    """The median latency of a read after a silence. The host is slow, so only differences count."""

    target: Rocewell

    def __str__(self) -> str:
        return f"{self.target}: read after a silence"

    def sample(self, lab: Lab) -> Sample:
        with lab.awake(self.target) as server, ExitStack() as cleanup, on_cpu(lab.settings.initiator_cpu):
            host = Host(server, cleanup)
            latencies = []
            for _ in range(max(1, round(lab.settings.seconds / 2 / QUIET_SECONDS))):
                until = time.monotonic() + QUIET_SECONDS
                while time.monotonic() < until:
                    pass  # Only the target's core may go cold.
                latencies.append(host.read())
            return {"wake_us": 1e6 * statistics.median(latencies)}


@contextmanager
def on_cpu(cpu: int) -> Iterator[None]:
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {cpu})
    try:
        yield
    finally:
        os.sched_setaffinity(0, allowed)
