"""What a row is, and how its samples are judged."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from .lab import Probe
from .schedule import Series


@dataclass(frozen=True)
class Metric:
    key: str
    unit: str
    scale: float = 1
    higher_is_better: bool = False

    def format(self, value: float) -> str:
        scaled = value / self.scale
        return f"{scaled:,.0f}" if abs(scaled) >= 100 else f"{scaled:.3g}"

    def quantity(self, value: float) -> str:
        return self.format(value) + self.unit


@dataclass(frozen=True)
class Side:
    """A contender. Of several probes, the one with the best median stands for it, or else the worst."""

    name: str
    probes: Sequence[Probe]
    pick: Literal["best", "worst"] = "best"


@dataclass(frozen=True)
class Goal:
    """A bound on our figure, or on its ratio to another side's. With no bound it is only published."""

    against: Side | None = None
    bound: float | None = None


@dataclass(frozen=True)
class Row:
    key: str
    title: str
    metric: Metric
    ours: Side
    goals: Sequence[Goal]

    def probes(self) -> list[Probe]:
        sides = [self.ours, *(goal.against for goal in self.goals if goal.against)]
        return [probe for side in sides for probe in side.probes]


@dataclass(frozen=True)
class Figure:
    probe: str
    median: float
    least: float
    most: float
    # The sample a quarter of the way down from the best.
    quartile: float


@dataclass(frozen=True)
class Missing:
    verdict: Literal["not run", "FAILED"]
    reason: str


@dataclass(frozen=True)
class Comparison:
    goal: Goal
    theirs: Figure | Missing | None
    ratio: float | None
    verdict: str
    # A virtual machine can have two speeds, and two medians may then be one from each.
    quartile_ratio: float | None = None


@dataclass(frozen=True)
class Result:
    row: Row
    ours: Figure | Missing
    comparisons: list[Comparison]


def judge(row: Row, series: Mapping[Probe, Series]) -> Result:
    ours = figure(row.ours, row.metric, series)
    return Result(row, ours, [compare(ours, goal, row.metric, series) for goal in row.goals])


def figure(side: Side, metric: Metric, series: Mapping[Probe, Series]) -> Figure | Missing:
    figures, obstacles = [], []
    for probe in side.probes:
        taken = series[probe]
        if taken.failure:  # It may have been the best, so no other can stand in for it.
            return Missing("FAILED", f"{probe}: {taken.failure}")
        if taken.obstacle:
            obstacles.append(taken.obstacle)
        else:
            values = sorted((sample[metric.key] for sample in taken.samples), reverse=metric.higher_is_better)
            median, quartile = statistics.median(values), values[len(values) // 4]
            figures.append(Figure(str(probe), median, min(values), max(values), quartile))
    if not figures or (obstacles and side.pick == "worst"):
        return Missing("not run", obstacles[0])
    choose = max if metric.higher_is_better == (side.pick == "best") else min
    chosen = choose(figures, key=lambda candidate: candidate.median)
    return replace(chosen, quartile=choose(candidate.quartile for candidate in figures))


def compare(ours: Figure | Missing, goal: Goal, metric: Metric, series: Mapping[Probe, Series]) -> Comparison:
    theirs = figure(goal.against, metric, series) if goal.against else None
    if isinstance(ours, Missing):
        return Comparison(goal, theirs, None, ours.verdict)
    if isinstance(theirs, Missing):
        return Comparison(goal, theirs, None, theirs.verdict)
    if theirs is None:
        return Comparison(goal, None, None, verdict([ours.median], goal, metric))
    ratio, quartile_ratio = ours.median / theirs.median, ours.quartile / theirs.quartile
    return Comparison(goal, theirs, ratio, verdict([ratio, quartile_ratio], goal, metric), quartile_ratio)


def verdict(values: Sequence[float], goal: Goal, metric: Metric) -> str:
    if goal.bound is None:
        return "published"
    met = [value >= goal.bound if metric.higher_is_better else value <= goal.bound for value in values]
    return "met" if all(met) else "unclear" if any(met) else "SHORT"
