"""What a row is, and how its samples become a ratio."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import median
from typing import Self

from .lab import Probe
from .schedule import Series

COVERAGE = 0.95


@dataclass(frozen=True)
class Metric:
    key: str
    unit: str
    scale: float = 1
    higher_is_better: bool = False
    # The figure is the highest of the rounds, and has no ratio.
    is_worst: bool = False

    def figure(self, values: Sequence[float]) -> float:
        return max(values) if self.is_worst else median(values)

    def quantity(self, value: float) -> str:
        scaled = value / self.scale
        return (f"{scaled:,.0f}" if abs(scaled) >= 100 else f"{scaled:.3g}") + self.unit


@dataclass(frozen=True)
class Peer:
    """Of several probes, the one with the best median over the whole run stands for it."""

    name: str
    probes: Sequence[Probe]


@dataclass(frozen=True)
class Row:
    key: str
    group: str
    title: str
    metric: Metric
    ours: Probe
    peers: Sequence[Peer] = ()

    def probes(self) -> list[Probe]:
        """Ours is second, so that it runs next to two of the others."""
        others = [probe for peer in self.peers for probe in peer.probes]
        return [*others[:1], self.ours, *others[1:]]


def trimmed(rounds: int) -> tuple[int, float]:
    """How many values an interval for the median leaves out at each end, and its coverage (the sign test)."""

    def coverage(left_out: int) -> float:
        return 1 - 2 * sum(math.comb(rounds, count) for count in range(left_out + 1)) / (1 << rounds)

    left_out = 0
    while coverage(left_out + 1) >= COVERAGE:
        left_out += 1
    return left_out, coverage(left_out)


@dataclass(frozen=True)
class Ratio:
    """Above 1, Rocewell did better."""

    median: float
    low: float
    high: float

    @classmethod
    def of(cls, ours: Sequence[float], theirs: Sequence[float], metric: Metric) -> Self:
        pairs = zip(ours, theirs, strict=False)  # A run may have been cut short between the two.
        ratios = sorted(a / b if metric.higher_is_better else b / a for a, b in pairs)
        left_out, _ = trimmed(len(ratios))
        return cls(median(ratios), ratios[left_out], ratios[-1 - left_out])

    def __str__(self) -> str:
        return f"{self.median:.2f} ({self.low:.2f} to {self.high:.2f})"


@dataclass(frozen=True)
class Comparison:
    """A line of the table. What is `None` was not measured, and `gap` says why."""

    row: Row
    peer: str
    ours: float | None
    theirs: float | None = None
    ratio: Ratio | None = None
    # Where the initiators share the target's cpus: an estimate of the ratio without their processor time.
    credited: Ratio | None = None
    gap: str | None = None


def compare(row: Row, series: Mapping[Probe, Series]) -> list[Comparison]:
    metric = row.metric

    def values(probe: Probe) -> list[float]:
        return [sample[metric.key] for sample in series[probe].samples]

    def credited(probe: Probe) -> list[float]:
        return [it[metric.key] / (1 - it.get("initiator_share", 0)) for it in series[probe].samples]

    def gap(probes: Sequence[Probe]) -> str | None:
        # One that failed may have been the best, so no other can stand in for it.
        if failed := next((probe for probe in probes if series[probe].is_abandoned), None):
            return f"FAILED: {failed}: {series[failed].errors[-1].splitlines()[0]}"
        return None if any(map(values, probes)) else f"not run: {series[probes[0]].obstacle or 'cut short'}"

    our_gap = gap([row.ours])
    ours = None if our_gap else metric.figure(values(row.ours))

    def against(peer: Peer) -> Comparison:
        if reason := our_gap or gap(peer.probes):
            return Comparison(row, peer.name, ours, gap=reason)
        choose = max if metric.higher_is_better else min
        best = choose(filter(values, peer.probes), key=lambda probe: median(values(probe)))
        name = f"{peer.name} ({best.variant()})" if best.variant() else peer.name
        theirs = metric.figure(values(best))
        if metric.is_worst:
            return Comparison(row, name, ours, theirs)
        ratio, estimate = (Ratio.of(it(row.ours), it(best), metric) for it in (values, credited))
        return Comparison(row, name, ours, theirs, ratio, None if estimate == ratio else estimate)

    return list(map(against, row.peers)) or [Comparison(row, "", ours, gap=our_gap)]
