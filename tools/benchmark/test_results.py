"""The taking of samples and the arithmetic behind a ratio, on made-up probes."""

import io
import tempfile
import unittest
from collections.abc import Iterator, Sequence
from contextlib import redirect_stderr
from dataclasses import dataclass
from pathlib import Path

from .lab import Lab, Probe, Sample, Settings
from .results import Comparison, Metric, Peer, Ratio, Row, compare, trimmed
from .schedule import Series, measure
from .system import Failure

RATE, LATENCY = Metric("value", "", higher_is_better=True), Metric("value", "")


@dataclass(frozen=True)
class Scripted(Probe):
    """A value of 0 is a failure."""

    values: Iterator[float]

    def sample(self, lab: Lab) -> Sample:
        if not (value := next(self.values)):
            raise Failure("it broke")
        return {"value": value}


def taken(*values: float, **others: float) -> Series:
    return Series([{"value": value, **others} for value in values])


def compared(metric: Metric, ours: Series, *theirs: Series) -> Comparison:
    series: dict[Probe, Series] = {Scripted(iter([])): each for each in (ours, *theirs)}
    first, *others = series
    return compare(Row("", "", "", metric, first, [Peer("", others)]), series)[0]


class Ratios(unittest.TestCase):
    def test_rounds_are_paired_so_that_a_change_of_speed_cancels(self) -> None:
        result = compared(RATE, taken(12, 22, 20), taken(10, 10, 20))
        self.assertEqual((result.ours, result.theirs, result.ratio), (20, 10, Ratio(1.2, 1, 2.2)))

    def test_the_peer_gets_its_best_median_not_its_best_sample_of_each_round(self) -> None:
        result = compared(RATE, taken(30, 30, 30), taken(9, 10, 99), taken(15, 20, 30))
        self.assertEqual(result.ratio, Ratio(1.5, 1, 2))

    def test_a_shorter_time_is_above_one(self) -> None:
        self.assertEqual(compared(LATENCY, taken(10), taken(20), taken(40)).ratio, Ratio(2, 2, 2))

    def test_the_interval_is_the_narrowest_that_covers_95_percent(self) -> None:
        known = {3: (0, 0.75), 8: (0, 1 - 2 / 256), 9: (1, 1 - 20 / 512), 12: (2, 1 - 158 / 4096)}
        self.assertEqual({rounds: trimmed(rounds) for rounds in known}, known)
        self.assertEqual(compared(RATE, taken(*range(9, 0, -1)), taken(*[1] * 9)).ratio, Ratio(5, 2, 8))

    def test_each_initiators_share_is_credited_beside_the_measured_ratio(self) -> None:
        result = compared(RATE, taken(6, initiator_share=0.5), taken(12, initiator_share=0.25))
        self.assertEqual((result.ratio, result.credited), (Ratio(*[0.5] * 3), Ratio(*[0.75] * 3)))

    def test_a_failed_candidate_is_not_replaced_by_a_slower_one(self) -> None:
        result = compared(RATE, taken(9), Series(errors=["died"], is_abandoned=True), taken(1))
        self.assertIsNone(result.ratio)
        self.assertRegex(str(result.gap), "FAILED.*died")


class Sampling(unittest.TestCase):
    def measured(self, *scripts: Sequence[float]) -> tuple[list[Series], list[list[int]]]:
        """Also how many samples each probe had at each saving."""
        series: dict[Probe, Series] = {Scripted(iter(script)): Series() for script in scripts}
        saved: list[list[int]] = []
        with tempfile.TemporaryDirectory() as scratch, redirect_stderr(io.StringIO()):
            settings = Settings(Path(), None, rounds=2, seconds=1, hugepages=False)
            measure(
                series,
                settings,
                Path(scratch),
                lambda: saved.append([len(it.samples) for it in series.values()]),
            )
        return list(series.values()), saved

    def test_every_other_round_runs_backwards_and_each_sample_is_saved(self) -> None:
        self.assertEqual(self.measured([1, 2], [3, 4])[1], [[1, 0], [1, 1], [1, 2], [2, 2]])

    def test_a_failure_is_noted_and_tried_again_but_not_for_ever(self) -> None:
        (flaky, broken), _ = self.measured([1, 0, 2], [0, 0, 0, 4])
        self.assertEqual(flaky, Series(taken(1, 2).samples, errors=["it broke"]))
        self.assertEqual(broken, Series(errors=["it broke"] * 3, is_abandoned=True))
