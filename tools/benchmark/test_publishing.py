"""From a results file to the manual, on made-up samples and a copy of the pages."""

import shutil
import tempfile
import unittest
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

from .groups import GROUPS, Group, all_rows, group_of
from .lab import Probe, Settings
from .publish import CHART, PAGE, README, SAMPLES, publish
from .record import Record, Setup
from .rows import published_rows
from .schedule import Series
from .system import GIB, REPOSITORY, Failure

SETUP = Setup(
    "2026-01-02", "an abacus", "rocewell 0", "c0ffee", "SPDK v0", "Ceph 0", "ext4", 9, 2, 1024, True
)
SETTINGS = Settings(Path(), Path(), SETUP.rounds, SETUP.seconds, SETUP.hugepages)
KEYS = [row.key for row in published_rows()]


def made_up(setup: Setup = SETUP, keys: Sequence[str] = KEYS) -> Record:
    """SPDK does half as well as Rocewell, `rbd bench` twice as well, and the others the same."""

    def series(probe: Probe) -> Series:
        if str(probe).startswith("SPDK") and (obstacle := probe.obstacle(SETTINGS)):
            return Series(obstacle=obstacle)
        speed = {"SPDK": 0.5, "rbd": 2}.get(str(probe).split()[0], 1)
        sample = {
            "iops": 1e5 * speed,
            "bytes_per_second": speed,
            "mean_us": 1 / speed,
            "target_ns": 1 / speed,
        }
        return Series([sample] * setup.rounds)

    rows = setup.rows(keys)
    return Record(setup, rows, {probe: series(probe) for row in rows for probe in row.probes()})


def rising(group: Group) -> Record:
    """Every figure is 1,000 in the first round, and rises by that much in each."""
    rows = group.rows(GIB)
    samples = [{row.metric.key: 1000.0 * (1 + count) for row in rows} for count in range(SETUP.rounds)]
    probes = (probe for row in rows for probe in row.probes())
    return Record(SETUP, rows, {it: Series(samples[: it.samples_wanted(SETTINGS)]) for it in probes})


class Publishing(unittest.TestCase):
    def setUp(self) -> None:
        self.root = Path(self.enterContext(tempfile.TemporaryDirectory()))
        for name in README, PAGE:
            (self.root / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(REPOSITORY / name, self.root / name)

    def text(self, name: str) -> str:
        return (self.root / name).read_text(encoding="utf-8")

    def test_no_two_probes_share_a_name(self) -> None:
        probes = {probe for row in all_rows() for probe in row.probes()}
        self.assertEqual(len(set(map(str, probes))), len(probes))

    def test_another_file_is_refused(self) -> None:
        path = self.root / "results.json"
        for content in ("", "[]", '{"version": 1}', made_up().json().replace("nic-cores", "gone")):
            path.write_text(content)
            self.assertRaises(Failure, Record.load, path)

    def test_a_run_in_which_rocewell_failed_is_refused_and_a_peers_failure_is_named(self) -> None:
        record = made_up()
        row = record.rows[0]
        record.series[row.peers[0].probes[0]].errors.append("it broke")
        publish(record, self.root)
        self.assertIn(f"gave no figure: {row.peers[0].probes[0]} (1).", self.text(PAGE))
        record.series[row.ours].errors.append("it broke")
        self.assertRaisesRegex(Failure, "Rocewell failed", publish, record, self.root)

    def test_the_page_the_headline_the_chart_and_the_samples_tell_of_one_run(self) -> None:
        publish(made_up(), self.root)
        for name in README, PAGE:
            self.assertRegex(
                self.text(name), r"File, 4 KiB read +\| 100k IOPS +\| SPDK \(aio\) +\| 50k IOPS +\| 2.00 "
            )
            self.assertIn("a 96% interval", self.text(name))
        self.assertIn("2.00", ElementTree.parse(self.root / CHART).getroot().itertext())
        self.assertEqual(Record.load(self.root / SAMPLES), made_up())

    def test_the_rows_that_we_lose_are_named(self) -> None:
        publish(made_up(), self.root)
        behind, level = self.text(PAGE).split("**Rocewell is slower**")[1].split("**The run shows no lead**")
        self.assertEqual((behind.count("  - "), behind.count("0.50 times rbd bench")), (4, 4))
        self.assertIn("1.00 times bare UDP", level)
        self.assertIn("slower in 4 of them, and shows no lead in 3 more", self.text(README))

    def test_a_run_of_a_group_fills_its_own_section_and_no_other(self) -> None:
        def parts(group: Group) -> tuple[str, list[str]]:
            before, rest = self.text(PAGE).split(f"<!-- bench:{group.name} -->")
            inside, _, after = rest.partition("<!-- /bench -->")
            return inside, [before, after, self.text(README)]

        for group in GROUPS:
            whole, (_, outside) = rising(group), parts(group)
            part = replace(whole, rows=whole.rows[1:])
            self.assertRaisesRegex(Failure, "not the default", publish, part, self.root)
            publish(whole, self.root)
            self.assertIn(f"`tools/bench {group.name}` on 2026-01-02", parts(group)[0])
            self.assertEqual(parts(group)[1], outside)
            self.assertEqual(Record.load(self.root / group.samples), whole)
        self.assertRegex(self.text(PAGE), r"during a snapshot +\| 5 ms .*\n.* worst round +\| 9 ms ")

    def test_a_groups_name_chooses_its_rows_and_no_others(self) -> None:
        for group in GROUPS:
            chosen = [row for row in all_rows() if row.key.startswith(group.name)]
            self.assertEqual((chosen, group_of(chosen)), (group.rows(GIB), group))

    def test_the_other_build_is_only_in_the_rows_that_ask_for_it(self) -> None:
        keys = ["tls-nvme-4k-read", "tls-off-4k-read"]
        setup = replace(SETUP, has_before=True)
        self.assertEqual([[it.name for it in row.peers] for row in setup.rows(keys)], [["SPDK"], ["Before"]])
        self.assertEqual([it.name for it in setup.rows(keys[:1])[0].peers], ["Before", "SPDK"])

    def test_only_a_whole_default_run_of_a_clean_commit_is_taken(self) -> None:
        cut_short, without_peer = made_up(), made_up()
        cut_short.series[cut_short.rows[-1].ours].samples.pop()
        without_peer.series[without_peer.rows[0].probes()[0]].obstacle = "SPDK_DIR is not set"
        refused = {
            "not the default": made_up(keys=KEYS[1:]),
            "not the default ones": made_up(replace(SETUP, has_before=True)),
            "fewer than 9": made_up(replace(SETUP, rounds=8)),
            "shorter than 2": made_up(replace(SETUP, seconds=1.9)),
            "smaller than": made_up(replace(SETUP, volume_mib=16)),
            "clean commit": made_up(replace(SETUP, commit=None)),
            "has 8 samples": cut_short,
            "SPDK_DIR": without_peer,
        }
        before = self.text(PAGE)
        for reason, record in refused.items():
            self.assertRaisesRegex(Failure, reason, publish, record, self.root)
        self.assertEqual(self.text(PAGE), before)
