"""An appliance with a directory pool, which is set up and changed through its API."""

import json
import select
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import dataclass
from http.client import HTTPConnection
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

from . import xfs
from .lab import Lab, Sample, Server, Settings, Target
from .network import free_port
from .rocewell import ARENA, Appliance, configure, figures, start_bench
from .system import KIB, MIB, Child, Failure
from .work import Work

# For one change. A million extents take tens of seconds.
PATIENCE_SECONDS = 600
UNDER_WAY = ("creating", "opening", "rolling-back")
# The namespaces of the export `bench`. Both are in the pool, unless the second is a plain file.
VOLUMES = ("main", "other")
MAIN, OTHER = 1, 2
# What `main` held once it had been written sequentially.
BASE = "base"


class Refusal(Failure):
    def __init__(self, request: str, status: int, answer: Any) -> None:
        super().__init__(f"{request} gave {status}: {answer}")
        self.code = answer.get("code") if isinstance(answer, dict) else None


class Call:
    """A request whose answer need not be waited for. After a 202 it is done once `resource` has settled."""

    def __init__(
        self, appliance: Appliance, request: str, body: object = None, resource: str | None = None
    ) -> None:
        self.appliance, self.request, self.resource = appliance, request, resource
        self.answer: Any = None
        # How long it took, once it is done.
        self.seconds: float | None = None
        token = (appliance.home / "state/admin.token").read_text().strip()
        headers = {"Authorization": f"Bearer {token}", "Content-Type": "application/json"}
        self.connection = HTTPConnection("127.0.0.1", appliance.admin_port, timeout=PATIENCE_SECONDS)
        self.is_accepted, self.began = False, time.perf_counter()
        method, route = request.split()
        self.connection.request(
            method, f"/api/v1/{route}", None if body is None else json.dumps(body), headers
        )

    def poll(self, patience: float) -> None:
        if self.seconds is not None:
            time.sleep(patience)
        elif time.perf_counter() > self.began + PATIENCE_SECONDS:
            raise Failure(f"{self.request} was not done after {PATIENCE_SECONDS} s")
        elif self._has_settled(patience) if self.is_accepted else self._is_answered(patience):
            self.seconds = time.perf_counter() - self.began

    def _is_answered(self, patience: float) -> bool:
        if not select.select([self.connection.sock], [], [], patience)[0]:
            return False
        with closing(self.connection):
            response = self.connection.getresponse()
            self.answer = json.loads(response.read() or "null")
        self.is_accepted = response.status == 202
        if response.status >= 300 or (self.is_accepted and not self.resource):
            raise Refusal(self.request, response.status, self.answer)
        return not self.is_accepted

    def _has_settled(self, patience: float) -> bool:
        time.sleep(patience)
        self.answer = ask(self.appliance, f"GET {self.resource}")
        if self.answer["state"] == "offline":
            raise Failure(f"{self.request} left this: {self.answer}")
        return self.answer["state"] not in UNDER_WAY

    def finish(self) -> float:
        """Returns the seconds that it took."""
        while self.seconds is None:
            self.poll(0.05)
        return self.seconds


def ask(appliance: Appliance, request: str, body: object = None, resource: str | None = None) -> Any:
    call = Call(appliance, request, body, resource)
    call.finish()
    return call.answer


def create(appliance: Appliance, kind: str, name: str, **fields: object) -> Call:
    return Call(appliance, f"POST {kind}", {"name": name, **fields}, f"{kind}/{name}")


def roll_back(appliance: Appliance, snapshot: str) -> None:
    """The last host's connections may take a moment to close."""
    deadline = time.monotonic() + 10
    while True:
        try:
            ask(appliance, "POST volumes/main/rollback", {"snapshot": snapshot}, "volumes/main")
            return
        except Refusal as refusal:
            if refusal.code != "in_use" or time.monotonic() > deadline:
                raise
            time.sleep(0.01)


def wait_until_online(appliance: Appliance) -> None:
    def is_online() -> None:
        if (pool := ask(appliance, "GET pools/bench"))["state"] != "online":
            raise Failure(f"the pool is {pool['state']}: {pool['reason']}")

    appliance.child.wait_until(is_online)


def start_load(lab: Lab, appliance: Appliance, nsid: int, work: Work, seconds: float) -> Child:
    options = ["--nsid", nsid, "--pattern", f"rand{work.direction}", "--size", work.size]
    return start_bench(
        lab, appliance, "tcp", [*options, "--depth", work.depth, "--seconds", seconds, "--json"]
    )


def load(lab: Lab, appliance: Appliance, nsid: int, work: Work, seconds: float) -> Sample:
    with start_load(lab, appliance, nsid, work, seconds) as child:
        return figures(child, lab)


class Pooled(Target):
    def obstacle(self, settings: Settings) -> str | None:
        return None if settings.pools else xfs.obstacle()

    def launch(self, lab: Lab, cleanup: ExitStack, plain_size: int | None = None) -> Appliance:
        """With `plain_size`, the volume `other` is a file beside the pool."""
        home, data = lab.directory(), Path(mkdtemp(dir=lab.reflinks))
        (data / "pool").mkdir()
        address = self.address(lab.settings)
        port, admin_port = free_port(address), free_port("127.0.0.1")
        plain = f'name = "other", backend = "file", path = {json.dumps(str(data / "plain"))}'
        config = f"""
            listener = [{{ protocol = "nvme-tcp", address = "{address}:{port}" }}]
            pool = [{{ name = "bench", path = {json.dumps(str(data / "pool"))} }}]
            {f"volume = [{{ {plain}, size = {plain_size} }}]" if plain_size else ""}

            [dataplane]
            cores = {lab.settings.cpus(1)}
            hugepages = "{"require" if lab.settings.hugepages else "off"}"
        """
        command = configure(lab, home, admin_port, config)
        lab.reserve(ARENA)
        child = cleanup.enter_context(Child(command))
        appliance = Appliance(child, address, port, admin_port, 0, home)
        appliance.wait_until_healthy()
        wait_until_online(appliance)
        return appliance


def export_and_fill(lab: Lab, appliance: Appliance) -> None:
    create(appliance, "exports", "bench", volumes=VOLUMES, hosts="any").finish()
    for nsid in MAIN, OTHER:
        options = ["--nsid", nsid, "--pattern", "write", "--size", 128 * KIB, "--depth", 64, "--once"]
        with start_bench(lab, appliance, "tcp", options) as child:
            child.finish(PATIENCE_SECONDS)


@dataclass(frozen=True)
class BesidePlainFile(Pooled):
    """A pool's volume and a plain file, alike in size and in how they were written."""

    def __str__(self) -> str:
        return "Rocewell (a pool and a plain file)"

    def start(self, lab: Lab, cleanup: ExitStack) -> Server:
        appliance = self.launch(lab, cleanup, lab.settings.volume)
        create(appliance, "volumes", "main", size=lab.settings.volume).finish()
        export_and_fill(lab, appliance)
        return appliance


@dataclass(frozen=True)
class Written(Pooled):
    """A volume that was filled in order, had a snapshot and then `random_writes`; and a small neighbour."""

    size: int
    random_writes: int = 0

    def __str__(self) -> str:
        return f"Rocewell (a pool's volume of {self.size // MIB:,} MiB, {self.random_writes:,} random writes)"

    def start(self, lab: Lab, cleanup: ExitStack) -> Server:
        appliance = self.launch(lab, cleanup)
        for name, size in zip(VOLUMES, (self.size, 64 * MIB), strict=True):
            create(appliance, "volumes", name, size=size, write_cache=True).finish()
        export_and_fill(lab, appliance)
        create(appliance, "snapshots", BASE, volume="main").finish()
        left, seconds = float(self.random_writes), 0.2
        while left > 0:
            sample = load(lab, appliance, MAIN, Work("write", 4 * KIB, 128), seconds)
            left -= sample["operations"]
            seconds = round(min(10, left / sample["iops"] + 0.05), 2)
        for name in VOLUMES:
            ask(appliance, f"PATCH volumes/{name}", {"write_cache": False})
        return appliance


@dataclass(frozen=True)
class Populated(Pooled):
    """Small volumes, each with ten snapshots. All but the first have an export of their own."""

    volumes: int

    def __str__(self) -> str:
        return f"Rocewell ({self.volumes:,} volumes)"

    def start(self, lab: Lab, cleanup: ExitStack) -> Server:
        appliance = self.launch(lab, cleanup)

        def add(number: int) -> None:
            name = f"v{number}"
            create(appliance, "volumes", name, size=MIB).finish()
            create(appliance, "exports", name, volumes=[name] if number else [], hosts="any").finish()
            for index in range(10):
                create(appliance, "snapshots", f"{name}-{index}", volume=name).finish()

        threads = ThreadPoolExecutor(8)
        try:
            list(threads.map(add, range(self.volumes)))
        finally:
            threads.shutdown(cancel_futures=True)
        return appliance
