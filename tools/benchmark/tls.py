"""What encryption costs: the rows of `tools/bench tls`."""

from collections.abc import Iterator
from dataclasses import replace

from .lab import Before, Target
from .minio import https_rows
from .results import Peer, Row
from .rocewell import Rocewell
from .rows import key, large, rate, small
from .spdk import CommonHost, Spdk
from .system import KIB
from .work import DIRECTIONS, Load, Work


def load(target: Target, work: Work) -> Load:
    return Load(target, CommonHost(), "tcp", work, is_brief=True)


def spdk(work: Work) -> Peer:
    """Every combination of settings that bears on the work. Only POSIX sockets can have TLS."""
    both, capsules = (True, False), sorted({4 * KIB, work.size if work.direction == "write" else 4 * KIB})
    settings = [
        Spdk(zero_copy=zero_copy, receive_pipe=pipe, in_capsule=capsule, tls=True)
        for zero_copy in both
        for pipe in both
        for capsule in capsules
    ]
    return Peer("SPDK", [load(replace(it, long_shot=not is_likely_best(it, work)), work) for it in settings])


def is_likely_best(setting: Spdk, work: Work) -> bool:
    """A run has time only for these. The others did no better in short trials."""
    is_pipe_likely = work.size > 4 * KIB
    return (
        setting.zero_copy and setting.in_capsule == 4 * KIB and (is_pipe_likely or not setting.receive_pipe)
    )


def nvme_rows() -> Iterator[Row]:
    for work in (*map(small, DIRECTIONS), *map(large, DIRECTIONS)):
        ours, title = load(Rocewell("tcp", tls=True), work), f"RAM, {work.kind}"
        yield Row(f"tls-nvme-{key(work)}", "NVMe/TCP with TLS", title, rate(work), ours, [spdk(work)])
    for work in small("read"), large("write"):
        ours, title = load(Rocewell("tcp"), work), f"RAM, {work.kind}"
        peers = [Peer("Before", [Before(ours)])]
        yield Row(f"tls-off-{key(work)}", "NVMe/TCP without TLS", title, rate(work), ours, peers)


def tls_rows() -> list[Row]:
    return [*nvme_rows(), *https_rows()]
