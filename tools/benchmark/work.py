"""A load, and the interface of the programs that can make one."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Literal

from .lab import Lab, Probe, Sample, Server, Settings, Target
from .system import KIB

Direction = Literal["read", "write", "mixed"]
Transport = Literal["tcp", "rdma", "direct"]
Backend = Literal["null", "ram", "file", "rbd"]
DIRECTIONS: tuple[Direction, ...] = ("read", "write")
READ_PERCENT: dict[Direction, int] = {"read": 100, "write": 0, "mixed": 70}


@dataclass(frozen=True)
class Work:
    """Random I/O. The depth is that of each queue."""

    direction: Direction
    size: int
    depth: int
    digests: bool = False
    queues: int = 1
    idle_queues: int = 0

    def __str__(self) -> str:
        extras = {
            "digests": self.digests,
            f"{self.queues} queues": self.queues > 1,
            f"{self.idle_queues:,} idle queues": self.idle_queues > 0,
        }
        basics = [self.kind, f"depth {self.depth}"]
        return ", ".join(basics + [text for text, holds in extras.items() if holds])

    @property
    def kind(self) -> str:
        return f"{self.size // KIB} KiB {self.direction}"


class Initiator(ABC):
    @abstractmethod
    def drive(self, lab: Lab, server: Server, load: "Load") -> Sample: ...


@dataclass(frozen=True)
class Load(Probe):
    """An initiator driving a target."""

    target: Target
    initiator: Initiator
    transport: Transport
    work: Work
    is_brief: bool = False

    def __str__(self) -> str:
        brief = ", briefly" * self.is_brief
        return f"{self.target}, {self.transport}, by {self.initiator}: {self.work}{brief}"

    def seconds(self, settings: Settings) -> float:
        return settings.brief_seconds if self.is_brief else settings.seconds

    def obstacle(self, settings: Settings) -> str | None:
        return self.target.obstacle(settings)

    def variant(self) -> str:
        return self.target.variant()

    def sample(self, lab: Lab) -> Sample:
        with lab.awake(self.target) as server:
            return self.initiator.drive(lab, server, self)
