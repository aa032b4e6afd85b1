"""What probes share: the settings of a run, the targets that it has started, and its clean-up."""

import base64
import os
import signal
import tempfile
import time
import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Literal

from . import xfs
from .network import Link, Network, loopback_address
from .remote import Remote, Session
from .system import GIB, MIB, REPOSITORY, Child, Command, Hugepages, run, scratch_directory

NQN = "nqn.2026-12.io.rocewell:bench"
# The host that has a TLS key.
HOST_NQN = "nqn.2026-12.io.rocewell:bench-host"
NO_BEFORE = "needs --before"
# The share of a sample's length that the loads of the groups have.
BRIEF = 0.5

# One reading of each figure that a probe measures.
Sample = dict[str, float]
# How a target is reached. `tcp` and `verbs` are from the second machine if there is one; otherwise `tcp`
# is on loopback and `verbs` on the model NIC. `loopback` has every protocol, with soft RoCE.
Fabric = Literal["loopback", "tcp", "verbs"]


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
    before: Path | None = None
    remote: Remote | None = None
    # A directory on XFS or btrfs.
    pools: Path | None = None
    # One that has the package and its peers.
    python: Path | None = None

    @property
    def brief_seconds(self) -> float:
        return self.seconds * BRIEF

    @property
    def patience(self) -> float:
        """How long one sample may take before it counts as hung."""
        return self.seconds + 30

    def cpus(self, count: int) -> list[int]:
        """A second core takes the initiator's cpu, as its initiator is the model or on another machine."""
        return [self.target_cpu, self.initiator_cpu][:count]


@dataclass
class Server:
    """A running target."""

    child: Child
    address: str
    port: int
    fabric: Fabric = field(default="loopback", kw_only=True)
    # The control socket, if it runs on the model NIC.
    model: Path | None = field(default=None, kw_only=True)
    # Whether its host must use `Lab.tls_key`.
    tls: bool = field(default=False, kw_only=True)

    def pids(self) -> list[int]:
        return [self.child.process.pid]


class Target(ABC):
    """How to start a target. Equal values mean the same running server."""

    link = Link()
    fabric: Fabric = "loopback"
    cores = 1
    tls = False

    def obstacle(self, settings: Settings) -> str | None:
        """Why it cannot run here."""
        if self.fabric == "verbs" and settings.remote and not any(Path("/sys/class/infiniband").glob("*")):
            return "this machine has no RDMA device"
        if self.tls and settings.remote:
            return "TLS is measured on one machine only"
        return self.link.obstacle()

    def variant(self) -> str:
        """Its settings, if it is one of several candidates."""
        return ""

    def address(self, settings: Settings) -> str:
        if settings.remote and self.fabric != "loopback":
            return settings.remote.address
        return "127.0.0.1" if self.fabric == "verbs" else loopback_address()

    @abstractmethod
    def start(self, lab: "Lab", cleanup: ExitStack) -> Server:
        """Returns once the target serves I/O from a volume full of data."""


class Probe(ABC):
    """One contender doing one job. Equal probes share their samples among rows."""

    def is_last(self) -> bool:
        """Whether it starts what cannot be paused, so that its rounds must follow all the others'."""
        return False

    def obstacle(self, settings: Settings) -> str | None:
        """Why it cannot run here."""
        return None

    def samples_wanted(self, settings: Settings) -> int:
        return settings.rounds

    def variant(self) -> str:
        """What tells it from the other candidates of its side."""
        return ""

    @abstractmethod
    def sample(self, lab: "Lab") -> Sample: ...


@dataclass(frozen=True)
class Before(Probe):
    """A probe of ours, on the binary that `--before` names."""

    probe: Probe

    def __str__(self) -> str:
        return f"before: {self.probe}"

    def is_last(self) -> bool:
        return self.probe.is_last()

    def obstacle(self, settings: Settings) -> str | None:
        return self.probe.obstacle(settings) if settings.before else NO_BEFORE

    def samples_wanted(self, settings: Settings) -> int:
        return self.probe.samples_wanted(settings)

    def sample(self, lab: "Lab") -> Sample:
        return self.probe.sample(lab.before)


class Lab:
    def __init__(self, settings: Settings, scratch: Path, cleanup: ExitStack) -> None:
        self.settings = settings
        self.scratch = scratch
        self.cleanup = cleanup
        self._hugepages = cleanup.enter_context(Hugepages())
        self._session = Session(settings.remote, cleanup) if settings.remote else None
        self._networks: dict[Link, Network] = {}
        self._servers: dict[Target, tuple[Server, ExitStack]] = {}

    @cached_property
    def before(self) -> "Lab":
        assert self.settings.before
        return Lab(replace(self.settings, binary=self.settings.before), self.scratch, self.cleanup)

    def directory(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.scratch))

    def written_file(self, cleanup: ExitStack) -> Path:
        """A file for a volume, with every block on the disk and none in the page cache."""
        path, data = self.directory() / "volume", os.urandom(MIB)
        cleanup.callback(path.unlink)
        with path.open("wb") as file:
            os.posix_fallocate(file.fileno(), 0, self.settings.volume)
            file.writelines(data for _ in range(self.settings.volume // MIB))
            file.flush()
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        return path

    def reserve(self, size: int) -> None:
        """Makes sure that the next process to start finds this much free in hugepages."""
        if self.settings.hugepages:
            self._hugepages.keep_free(size)

    def network(self, link: Link) -> Network:
        if link not in self._networks:
            self._networks[link] = Network(link, self.cleanup)
        return self._networks[link]

    def remotely(self, server: Server, program: Path, arguments: Command) -> Child | None:
        """Starts an initiator on the second machine, if that is where this server's initiators run."""
        if not self._session or server.fabric == "loopback":
            return None
        return self._session.start(
            program, arguments, self.settings.patience + self.settings.volume // GIB * 30
        )

    @cached_property
    def tls_key(self) -> Path:
        """A file with a key for SHA-256, and so for AES-128-GCM, in NVMe's interchange format."""
        path, secret = self.directory() / "host.psk", os.urandom(32)
        path.touch(0o600)
        text = base64.b64encode(secret + zlib.crc32(secret).to_bytes(4, "little")).decode()
        path.write_text(f"NVMeTLSkey-1:01:{text}:")
        return path

    @cached_property
    def wire_limit(self) -> Path:
        program = self.scratch / "wire-limit"
        run(["cc", "-O2", "-pthread", "-o", program, REPOSITORY / "tools/wire-limit.c"])
        return program

    @cached_property
    def model_nic(self) -> Path:
        directory = self.directory()
        run([REPOSITORY / "tests/model-nic/build", directory], 300)
        return directory

    @cached_property
    def reflinks(self) -> Path:
        """A directory for pools. Without `overcommit` they need room for every snapshot in full."""
        if self.settings.pools:
            return self.cleanup.enter_context(scratch_directory(self.settings.pools))
        return self.cleanup.enter_context(xfs.mounted(self.directory(), 128 * self.settings.volume))

    @contextmanager
    def awake(self, target: Target) -> Iterator[Server]:
        """Runs the target for this block only, since one that polls would take the next one's core.

        After a failure the target is ended, so that the next block has a new one."""
        with self.network(target.link).entered():
            if target not in self._servers:
                with ExitStack() as starting:
                    server = target.start(self, starting)
                    self._servers[target] = server, self.cleanup.enter_context(starting.pop_all())
            server, resources = self._servers[target]
            try:
                if not server.child.running():
                    raise server.child.failure("has ended")
                server.child.send(signal.SIGCONT)
                yield server
            except Exception:
                del self._servers[target]
                resources.close()
                raise
            time.sleep(0.02)  # It closes this sample's connections now, not during its next.
            server.child.send(signal.SIGSTOP)
