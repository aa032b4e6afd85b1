"""What rate limits do and cost: the rows of `tools/bench limits`, and their probes."""

import json
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Literal

from .instructions import Counted, Instructions
from .lab import HOST_NQN, Before, Lab, Probe, Sample, Server, Settings, Target
from .network import free_port, free_ports
from .pools import ask, create
from .results import Metric, Peer, Row
from .rocewell import ARENA, Appliance, configure, figures, start_bench
from .system import KIB, MIB, Child, Failure
from .work import Transport, Work

# The namespaces of the export `bench`.
VOLUMES = ("limited", "neighbour")
LIMITED, NEIGHBOUR = 1, 2
# A rate is measured over this many samples' lengths, which is 5 s by default, in at most this many rounds.
RATE_LENGTH, RATE_ROUNDS = 2.5, 3
DEEP, LARGE = Work("read", 4 * KIB, 128, queues=4), Work("write", 128 * KIB, 32, queues=4)
SHALLOW = Work("read", 4 * KIB, 1)
NVME: tuple[Transport, ...] = ("tcp", "rdma")
NAMES: dict[Transport, str] = {"tcp": "NVMe/TCP", "rdma": "soft RoCE", "direct": "a direct session"}


@dataclass(frozen=True)
class Limit:
    key: Literal["max_iops", "max_bandwidth"]
    value: int

    def __str__(self) -> str:
        return f"{self.value:,} IOPS" if self.key == "max_iops" else f"{self.value // MIB} MiB/s"

    def rate(self, sample: Sample) -> float:
        return sample["iops" if self.key == "max_iops" else "bytes_per_second"]


IOPS, BANDWIDTH = Limit("max_iops", 10_000), Limit("max_bandwidth", 100 * MIB)


@dataclass(frozen=True)
class TwoVolumes(Target):
    """Two RAM volumes in one export, on one core."""

    def __str__(self) -> str:
        return "Rocewell (two volumes)"

    def start(self, lab: Lab, cleanup: ExitStack) -> Server:
        address, home, size = self.address(lab.settings), lab.directory(), lab.settings.volume // 4
        (port, direct_port), admin_port = free_ports(address), free_port("127.0.0.1")
        config = f"""
            listener = [
                {{ protocol = "nvme-tcp", address = "{address}:{port}" }},
                {{ protocol = "nvme-rdma", address = "{address}:{port}", provider = "soft" }},
                {{ protocol = "direct", address = "{address}:{direct_port}", provider = "soft" }},
            ]

            [dataplane]
            cores = {lab.settings.cpus(1)}
            hugepages = "{"require" if lab.settings.hugepages else "off"}"
        """
        command = configure(lab, home, admin_port, config)
        lab.reserve(ARENA + len(VOLUMES) * (size + 8 * MIB))
        appliance = Appliance(
            cleanup.enter_context(Child(command)), address, port, admin_port, direct_port, home
        )
        appliance.wait_until_healthy()
        for name in VOLUMES:
            create(appliance, "volumes", name, backend="ram", size=size).finish()
        create(appliance, "exports", "bench", volumes=VOLUMES, hosts="any").finish()
        for nsid in LIMITED, NEIGHBOUR:
            options = ["--nsid", nsid, "--pattern", "write", "--size", 128 * KIB, "--once"]
            with start_bench(lab, appliance, "tcp", options) as child:
                child.finish(600)
        return appliance


def set_limit(server: Server, limit: Limit | None) -> Appliance:
    assert isinstance(server, Appliance)
    limits = {"max_iops": None, "max_bandwidth": None} | ({limit.key: limit.value} if limit else {})
    ask(server, "PATCH volumes/limited", limits)
    return server


def start_load(
    lab: Lab, server: Server, transport: Transport, work: Work, seconds: float, *more: object
) -> Child:
    """Every load is held to the initiators' cpu. Unless `more` says otherwise, it sleeps while it waits."""
    options = ["--pattern", f"rand{work.direction}", "--size", work.size, "--depth", work.depth]
    options += ["--queues", work.queues, "--seconds", seconds, "--json", *more]
    return start_bench(lab, server, transport, options, ["taskset", "-c", str(lab.settings.initiator_cpu)])


@dataclass(frozen=True)
class Rate(Probe):
    """Hosts that each ask for more than the limit, starting on an idle volume."""

    limit: Limit
    hosts: tuple[tuple[Transport, Work], ...]

    def __str__(self) -> str:
        return f"a limit of {self.limit}: {' and '.join(f'{it}, {work}' for it, work in self.hosts)}"

    def samples_wanted(self, settings: Settings) -> int:
        return min(RATE_ROUNDS, settings.rounds)

    def sample(self, lab: Lab) -> Sample:
        seconds = RATE_LENGTH * lab.settings.seconds
        with lab.awake(TwoVolumes()) as server, ExitStack() as running:
            set_limit(server, self.limit)
            loads = [
                running.enter_context(
                    start_load(lab, server, *host, seconds, "--hostnqn", f"{HOST_NQN}{number}")
                )
                for number, host in enumerate(self.hosts)
            ]
            rates = [self.limit.rate(figures(load, lab)) for load in loads]
        return {
            "rate": sum(rates),
            "error": abs(sum(rates) / self.limit.value - 1),
            "last_share": rates[-1] / sum(rates),
        }


@dataclass(frozen=True)
class Neighbour(Probe):
    """A host at depth 1 on one volume, while another pushes as hard as it can on the other."""

    transport: Transport
    push: Work | None = None
    limit: Limit | None = None

    def __str__(self) -> str:
        beside = f"beside {self.push}, at {self.limit or 'no limit'}" if self.push else "alone"
        return f"a neighbour on {self.transport}, {beside}"

    def sample(self, lab: Lab) -> Sample:
        with lab.awake(TwoVolumes()) as server, ExitStack() as running:
            appliance = set_limit(server, self.limit)
            if self.push:
                begun = answered(appliance) + self.push.depth
                pusher = running.enter_context(start_load(lab, server, self.transport, self.push, 3600))
                pusher.wait_until(lambda: expect_more(appliance, begun))
            own = ["--nsid", NEIGHBOUR, "--hostnqn", HOST_NQN, "--cpu", lab.settings.initiator_cpu]
            with start_load(lab, server, self.transport, SHALLOW, lab.settings.brief_seconds, *own) as load:
                sample = figures(load, lab)
            if self.push and not pusher.running():
                raise pusher.failure("ended early")
        return sample


def answered(appliance: Appliance) -> int:
    commands = json.loads(appliance.get("/api/v1/stats"))["volumes"]["limited"]["commands"]
    return int(commands["read"]["operations"] + commands["write"]["operations"])


def expect_more(appliance: Appliance, count: int) -> None:
    if answered(appliance) <= count:
        raise Failure("its load has not begun")


def limit_rows() -> list[Row]:
    rows = []

    def add(key: str, title: str, metric: Metric, probe: Probe, *peers: Peer) -> None:
        rows.append(Row(f"limits-{key}", group, title, metric, probe, peers))

    error = Metric("error", "%", 0.01, is_worst=True)
    cases: list[tuple[Transport, Limit, Work, Metric]] = [
        ("tcp", IOPS, DEEP, Metric("rate", " IOPS")),
        ("direct", IOPS, Work("write", 4 * KIB, 128), Metric("rate", " IOPS")),
        ("rdma", BANDWIDTH, LARGE, Metric("rate", " KiB/s", KIB)),
    ]
    group = "The rate of a host with deep queues"
    for transport, limit, work, metric in cases:
        probe = Rate(limit, ((transport, work),))
        add(f"rate-{transport}", f"{limit}: {work.kind} on {NAMES[transport]}", metric, probe)
        add(f"rate-{transport}-error", "Its distance from the limit in the worst round", error, probe)

    group = f"Two hosts that share {IOPS}"
    probe = Rate(IOPS, (("rdma", DEEP), ("tcp", SHALLOW)))
    add(
        "share",
        "The share of one at depth 1, against four queues of 128",
        Metric("last_share", "%", 0.01),
        probe,
    )

    group = "Another volume's p99 at depth 1, beside a host with four deep queues"
    p99 = Metric("p99_us", " µs")
    for transport in NVME:
        alone = Peer("alone", [Neighbour(transport)])
        unlimited = Peer("beside it with no limit", [Neighbour(transport, DEEP)])
        for name, limit, work, peers in (
            ("iops", IOPS, DEEP, [alone, unlimited]),
            ("bandwidth", BANDWIDTH, LARGE, [alone]),
        ):
            title = f"{NAMES[transport]}: {work.kind} at {limit}"
            add(f"neighbour-{transport}-{name}", title, p99, Neighbour(transport, work, limit), *peers)

    group = "Instructions for each I/O of a volume with no limit, on the model NIC"
    for name, target, work in (
        ("ram-read", Counted("ram"), Work("read", 4 * KIB, 127)),
        ("ram-write", Counted("ram"), Work("write", 4 * KIB, 127)),
        ("ram-shallow", Counted("ram"), SHALLOW),
        ("null-read", Counted("null"), Work("read", 4 * KIB, 127)),
        ("null-large", Counted("null"), Work("write", 128 * KIB, 32)),
    ):
        counted, title = Instructions(target, work), f"{'RAM' if target.backend == 'ram' else 'Null'}: {work}"
        add(
            f"instructions-{name}",
            title,
            Metric("instructions", ""),
            counted,
            Peer("Before", [Before(counted)]),
        )
    return rows
