"""What probes share: the settings of a run, the targets that it has started, and its clean-up."""

import signal
import tempfile
import time
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from .network import Link, Network
from .system import GIB, REPOSITORY, Child, Hugepages, run

NQN = "nqn.2026-12.io.rocewell:bench"

# One reading of each figure that a probe measures.
Sample = dict[str, float]


@dataclass(frozen=True)
class Settings:
    binary: Path
    spdk: Path | None
    rounds: int
    seconds: float
    hugepages: bool
    volume: int = GIB
    target_cpu: int = 0
    initiator_cpu: int = 1
    all_spdk_settings: bool = False

    @property
    def patience(self) -> float:
        """How long one sample may take before it counts as hung."""
        return self.seconds + 180


@dataclass
class Server:
    """A running target."""

    child: Child
    address: str
    port: int

    def pids(self) -> list[int]:
        return [self.child.process.pid]


class Target(ABC):
    """How to start a target. Equal values mean the same running server."""

    link = Link()

    def obstacle(self, settings: Settings) -> str | None:
        """Why it cannot run here."""
        return self.link.obstacle()

    @abstractmethod
    def start(self, lab: "Lab", cleanup: ExitStack) -> Server:
        """Returns once the target serves I/O from a volume full of data."""


class Probe(ABC):
    """One contender doing one job. Equal probes share their samples among rows."""

    def obstacle(self, settings: Settings) -> str | None:
        """Why it cannot run here."""
        return None

    def job(self) -> Hashable:
        """Probes with the same job are compared, so they are sampled one after another."""
        return self

    def samples_wanted(self, settings: Settings) -> int:
        return settings.rounds

    @abstractmethod
    def sample(self, lab: "Lab") -> Sample: ...


class Lab:
    def __init__(self, settings: Settings, scratch: Path, cleanup: ExitStack) -> None:
        self.settings = settings
        self.scratch = scratch
        self.cleanup = cleanup
        self._hugepages = cleanup.enter_context(Hugepages())
        self._networks: dict[Link, Network] = {}
        self._servers: dict[Target, Server] = {}

    def directory(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.scratch))

    def reserve(self, size: int) -> None:
        """Makes sure that the next process to start finds this much free in hugepages."""
        if self.settings.hugepages:
            self._hugepages.keep_free(size)

    def network(self, link: Link) -> Network:
        if link not in self._networks:
            self._networks[link] = Network(link, self.cleanup)
        return self._networks[link]

    @cached_property
    def wire_limit(self) -> Path:
        program = self.scratch / "wire-limit"
        run(["cc", "-O2", "-pthread", "-o", program, REPOSITORY / "tools/wire-limit.c"])
        return program

    @contextmanager
    def awake(self, target: Target) -> Iterator[Server]:
        """Runs the target for this block only, since one that polls would take the next one's core."""
        with self.network(target.link).entered():
            if target not in self._servers:
                with ExitStack() as starting:
                    self._servers[target] = target.start(self, starting)
                    self.cleanup.enter_context(starting.pop_all())
            server = self._servers[target]
            if not server.child.running():
                raise server.child.failure("has ended")
            server.child.send(signal.SIGCONT)
            try:
                yield server
            finally:
                time.sleep(0.02)  # It closes this sample's connections now, not during its next.
                server.child.send(signal.SIGSTOP)
