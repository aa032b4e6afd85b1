"""The arithmetic behind the verdicts, on made-up samples."""

import unittest
from collections.abc import Sequence
from pathlib import Path
from typing import Literal
from unittest.mock import patch

from . import instructions
from .ceilings import Bare
from .lab import Probe
from .results import Comparison, Goal, Metric, Row, Side, judge
from .schedule import Series
from .work import Work

RATE, LATENCY = Metric("value", "", higher_is_better=True), Metric("value", "")


def taken(*values: float) -> Series:
    return Series([{"value": value} for value in values])


def compare(
    metric: Metric,
    ours: Series,
    theirs: Sequence[Series],
    bound: float,
    pick: Literal["best", "worst"] = "best",
) -> Comparison:
    series: dict[Probe, Series] = {
        Bare("tcp", Work("read", 4096, depth)): samples for depth, samples in enumerate([ours, *theirs])
    }
    first, *others = series
    row = Row("", "", metric, Side("", [first]), [Goal(Side("", others, pick) if others else None, bound)])
    return judge(row, series).comparisons[0]


class Verdicts(unittest.TestCase):
    def test_the_peer_gets_its_best_median_not_its_best_sample(self) -> None:
        result = compare(RATE, taken(1, 30, 31), [taken(8, 9, 10, 11, 99), taken(19, 20, 21)], 1.4)
        self.assertEqual((result.ratio, result.verdict), (1.5, "met"))

    def test_medians_from_two_speeds_of_the_machine_prove_nothing(self) -> None:
        result = compare(RATE, taken(10, 10, 20, 20, 20), [taken(10, 10, 10, 20, 20), taken(11)], 1.4)
        self.assertEqual((result.ratio, result.quartile_ratio, result.verdict), (20 / 11, 1, "unclear"))

    def test_lower_is_better_for_latency(self) -> None:
        result = compare(LATENCY, taken(19), [taken(20), taken(40)], 0.9)
        self.assertEqual((result.ratio, result.verdict), (0.95, "SHORT"))

    def test_a_limit_is_the_lower_of_its_parts_and_needs_all_of_them(self) -> None:
        self.assertEqual(compare(RATE, taken(9), [taken(10), taken(50)], 0.9, "worst").verdict, "met")
        absent = Series(obstacle="needs fio")
        self.assertEqual(compare(RATE, taken(9), [absent, taken(10)], 0.9, "worst").verdict, "not run")

    def test_a_failed_candidate_is_not_replaced_by_a_slower_one(self) -> None:
        self.assertEqual(compare(RATE, taken(9), [Series(failure="died"), taken(1)], 1).verdict, "FAILED")

    def test_a_bound_with_no_peer_applies_to_the_figure(self) -> None:
        verdicts = [compare(LATENCY, taken(value), [], 500).verdict for value in (500, 501)]
        self.assertEqual(verdicts, ["met", "SHORT"])


PROFILE = """\
ob=/rocewell
fn=core_loop
0x10 100
cfn=helper
calls=1 0x30
0x10 30
0x20 1000
cfn=helper
calls=1 0x30
0x20 10
0x28 2
cob=/libc.so.6
cfn=__memcpy_avx_unaligned_erms
calls=1 0x10
0x28 7
fn=helper
0x30 40
ob=/libc.so.6
fn=__memcpy_avx_unaligned_erms
0x10 7
"""


class Attribution(unittest.TestCase):
    def test_shared_code_is_charged_to_its_callers(self) -> None:
        owners = {0x10: "target", 0x20: "provider", 0x28: "copying"}
        with patch.object(instructions, "address_owners", return_value=owners):
            totals = instructions.attribute(instructions.parse(PROFILE.splitlines()), Path("/rocewell"))
        self.assertEqual(totals, {"target": 130, "provider": 1010, "copying": 9})
