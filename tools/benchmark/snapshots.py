"""What pools, snapshots and clones cost: the rows of `tools/bench snapshots`, and their probes."""

import os
import time
import uuid
from abc import abstractmethod
from dataclasses import dataclass, replace
from statistics import median

from . import pools
from .lab import Lab, Probe, Sample, Settings
from .pools import BASE, MAIN, OTHER, BesidePlainFile, Call, Pooled, Populated, Written, ask, create
from .results import Metric, Peer, Row
from .rocewell import Appliance, figures
from .system import GIB, KIB, MIB
from .work import DIRECTIONS, Work

# The writes that a snapshot holds keep their buffers, so a deep queue is the harder case for the neighbour.
DEEP, SHALLOW = (Work("write", 4 * KIB, depth) for depth in (128, 8))
REPEATS = 9
CHANGES = {
    "create_volume": "Create a volume",
    "delete_volume": "Delete a volume",
    "create_snapshot": "Create a snapshot",
    "delete_snapshot": "Delete a snapshot",
    "change_export": "Add a volume to an export",
    "label": "Label a volume",
}


@dataclass(frozen=True)
class PoolProbe(Probe):
    target: Pooled

    @property
    def is_fragmented(self) -> bool:
        return isinstance(self.target, Written) and self.target.random_writes > 0

    def is_last(self) -> bool:
        """Its filesystem is busy long afterwards, so it gets one of its own."""
        return self.is_fragmented

    def samples_wanted(self, settings: Settings) -> int:
        """A million extents take tens of seconds."""
        return 1 if self.is_fragmented else settings.rounds

    def obstacle(self, settings: Settings) -> str | None:
        return self.target.obstacle(settings)

    def sample(self, lab: Lab) -> Sample:
        with lab.awake(self.target) as server:
            assert isinstance(server, Appliance)
            pools.wait_until_online(server)
            return self.measure(lab, server)

    @abstractmethod
    def measure(self, lab: Lab, appliance: Appliance) -> Sample: ...


@dataclass(frozen=True)
class Stall(PoolProbe):
    """The longest that a write takes, on a volume and on its neighbour, during a snapshot of the volume."""

    takes_snapshot: bool = True

    def __str__(self) -> str:
        return f"{self.target}: writes {'with a' if self.takes_snapshot else 'without a'} snapshot"

    def measure(self, lab: Lab, appliance: Appliance) -> Sample:
        name = uuid.uuid4().hex
        reports: list[tuple[Sample, Sample]] = []
        call: Call | None = None
        # A load's length is fixed as it starts, so one follows another until the snapshot is ready.
        while not reports or (call and call.seconds is None):
            with (
                pools.start_load(lab, appliance, MAIN, DEEP, lab.settings.brief_seconds) as own,
                pools.start_load(lab, appliance, OTHER, SHALLOW, lab.settings.brief_seconds) as neighbour,
            ):
                if self.takes_snapshot and not call:
                    time.sleep(lab.settings.brief_seconds / 4)
                    call = create(appliance, "snapshots", name, volume="main")
                while call and call.seconds is None and own.running():
                    call.poll(0.02)
                reports.append((figures(own, lab), figures(neighbour, lab)))
        sample = {
            "stall_us": max(own["max_us"] for own, _ in reports),
            "neighbour_stall_us": max(neighbour["max_us"] for _, neighbour in reports),
            "iops": median(own["iops"] for own, _ in reports),
        }
        if call:
            sample |= {"seconds": call.finish(), "pause_seconds": call.answer["pause_seconds"]}
        if not self.is_fragmented:
            if call:
                ask(appliance, f"DELETE snapshots/{name}")
            pools.roll_back(appliance, BASE)
        return sample


@dataclass(frozen=True)
class Clone(PoolProbe):
    """Of the volume's latest snapshot."""

    def __str__(self) -> str:
        return f"{self.target}: a clone"

    def measure(self, lab: Lab, appliance: Appliance) -> Sample:
        name, source = uuid.uuid4().hex, BASE
        if self.is_fragmented:
            later = [it["name"] for it in ask(appliance, "GET snapshots") if it["name"] != BASE]
            source = later[0] if later else name
            if not later:
                create(appliance, "snapshots", source, volume="main").finish()
        before = settled_free_bytes(lab)
        seconds = create(appliance, "volumes", name, from_snapshot=source).finish()
        taken = before - settled_free_bytes(lab)
        if not self.is_fragmented:
            ask(appliance, f"DELETE volumes/{name}")
        return {"seconds": seconds, "bytes": taken}


def settled_free_bytes(lab: Lab) -> int:
    """XFS frees a deleted file's blocks in the background."""
    earlier = -1
    for _ in range(100):
        found = os.statvfs(lab.reflinks)
        if (free := found.f_bfree * found.f_frsize) == earlier:
            break
        earlier = free
        time.sleep(0.1)
    return free


@dataclass(frozen=True)
class Speed(PoolProbe):
    nsid: int
    work: Work

    def __str__(self) -> str:
        return f"{self.target}, namespace {self.nsid}: {self.work}"

    def measure(self, lab: Lab, appliance: Appliance) -> Sample:
        return pools.load(lab, appliance, self.nsid, self.work, lab.settings.brief_seconds)


@dataclass(frozen=True)
class Changes(PoolProbe):
    """The median time of each kind of change, from the request to its answer."""

    def __str__(self) -> str:
        return f"{self.target}: changes"

    def measure(self, lab: Lab, appliance: Appliance) -> Sample:
        def change(request: str, body: object = None) -> float:
            return Call(appliance, request, body).finish()

        def each_once() -> Sample:
            return {
                "create_volume": change("POST volumes", {"name": "new", "size": MIB}),
                "delete_volume": change("DELETE volumes/new"),
                "create_snapshot": change("POST snapshots", {"name": "new", "volume": "v0"}),
                "delete_snapshot": change("DELETE snapshots/new"),
                "change_export": change("PUT exports/v0/volumes/v0"),
                "restore_export": change("DELETE exports/v0/volumes/v0"),
                "label": change("PATCH volumes/v0", {"labels": {"run": uuid.uuid4().hex}}),
            }

        repeats = [each_once() for _ in range(REPEATS)]
        return {key: median(times[key] for times in repeats) for key in CHANGES}


def snapshot_rows(volume: int = GIB) -> list[Row]:
    """All sizes and counts are in proportion to `volume`, so that a small one makes a short run."""
    size, writes, count = 10 * volume, 1_000_000 * volume // GIB, min(1000, max(1, 100 * volume // GIB) * 10)
    large = f"{size // GIB} GiB" if size % GIB == 0 else f"{size // MIB:,} MiB"
    stall, neighbours = Metric("stall_us", " ms", 1e3), Metric("neighbour_stall_us", " ms", 1e3)
    pause, seconds = Metric("pause_seconds", " ms", 1e-3), Metric("seconds", " s")
    space, iops = Metric("bytes", " KiB", KIB), Metric("iops", "k IOPS", 1e3, higher_is_better=True)
    rows = []

    def add(key: str, title: str, metric: Metric, probe: Probe, *peers: Peer) -> None:
        rows.append(Row(f"snapshots-{key}", group, title, metric, probe, peers))

    group, target = f"A volume of {large}, written sequentially", Written(size)
    taken, without = Stall(target), Peer("no snapshot", [Stall(target, takes_snapshot=False)])
    add("stall", "Longest write during a snapshot", stall, taken, without)
    add("stall-worst", "The same in the worst round", replace(stall, is_worst=True), taken, without)
    add("neighbour", "Longest write on another volume", neighbours, taken, without)
    add("neighbour-worst", "The same in the worst round", replace(neighbours, is_worst=True), taken, without)
    add("pause", "The snapshot's `pause_seconds`", pause, taken)
    add("time", "Time to take the snapshot", seconds, taken)
    add("clone-time", "Time to make a clone", seconds, Clone(target))
    add("clone-space", "Space that the clone takes", space, Clone(target))

    group, target = f"The same after {writes:,} random 4 KiB writes", Written(size, writes)
    taken = Stall(target)
    add("random-stall", "Longest write during a snapshot", stall, taken)
    add("random-neighbour", "Longest write on another volume", neighbours, taken)
    add("random-pause", "The snapshot's `pause_seconds`", pause, taken)
    add("random-time", "Time to take the snapshot", seconds, taken)
    add("random-rate", "The volume's writes meanwhile", Metric("iops", " IOPS"), taken)
    add("random-clone-time", "Time to make a clone", seconds, Clone(target))
    add("random-clone-space", "Space that the clone takes", space, Clone(target))

    group = "A pool's volume"
    for work in (Work(direction, 4 * KIB, 128) for direction in DIRECTIONS):
        ours, plain = (Speed(BesidePlainFile(), nsid, work) for nsid in (MAIN, OTHER))
        add(f"pool-{work.direction}", work.kind, iops, ours, Peer("a plain file", [plain]))

    group = f"A change among {count:,} volumes and {count * 10:,} snapshots"
    tenth = Peer("a tenth of those", [Changes(Populated(count // 10))])
    for key, title in CHANGES.items():
        add(key.replace("_", "-"), title, Metric(key, " ms", 1e-3), Changes(Populated(count)), tenth)
    return rows
