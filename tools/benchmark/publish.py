"""Writes one whole run into the manual, between `<!-- bench:NAME -->` and `<!-- /bench -->`."""

from collections.abc import Mapping, Sequence
from itertools import groupby
from pathlib import Path

from . import report
from .chart import chart
from .groups import group_of
from .lab import NO_BEFORE, Settings
from .record import Record
from .results import Comparison
from .rows import published_rows
from .spdk import NOT_ASKED_FOR
from .system import GIB, Failure

README = "README.md"
PAGE, CHART, SAMPLES = (f"docs/reference/performance.{kind}" for kind in ("md", "svg", "json"))
ROUNDS, SECONDS, VOLUME_MIB = 9, 2, 1024
HEADLINE = (
    "nic-ram-read",
    "nic-file-read",
    "nic-file-write",
    "tcp-ram-read",
    "tcp-file-read",
    "tcp-file-write",
)


def objections(record: Record) -> list[str]:
    """Why a run that is planned so cannot be published."""
    setup, group = record.setup, group_of(record.rows)
    checks = {
        "its rows are not the default ones": record.rows != (group.rows(GIB) if group else published_rows()),
        f"it has fewer than {ROUNDS} rounds": setup.rounds < ROUNDS,
        f"its samples are shorter than {SECONDS} s": setup.seconds < SECONDS,
        f"its volumes are smaller than {VOLUME_MIB} MiB": setup.volume_mib < VOLUME_MIB,
        "the tool did not build its binary from a clean commit": not setup.commit,
        "the page describes a run on one machine": setup.is_remote,
    }
    allowed = (None, NOT_ASKED_FOR, NO_BEFORE)
    obstacles = {it.obstacle: True for it in record.series.values() if it.obstacle not in allowed}
    return [text for text, holds in (checks | obstacles).items() if text and holds]


def publish(record: Record, root: Path) -> list[str]:
    plan = Settings(Path(), None, record.setup.rounds, record.setup.seconds, record.setup.hugepages)
    reasons = objections(record) + [
        f"it has {len(series.samples)} samples of {probe}"
        for probe, series in record.series.items()
        if not series.obstacle and len(series.samples) != probe.samples_wanted(plan)
    ]
    failed = dict.fromkeys(row.ours for row in record.rows if record.series[row.ours].errors)
    reasons += [f"Rocewell failed in it: {probe}" for probe in failed]
    if reasons:
        raise Failure("\n    ".join(["this run cannot be published:", *reasons]))
    files = render(record, root)
    for name, content in files.items():
        (root / name).write_text(content, encoding="utf-8")
    return list(files)


def render(record: Record, root: Path) -> dict[str, str]:
    if group := group_of(record.rows):
        results = f"{report.text(record)} [Every sample]({Path(group.samples).name}) is kept."
        return {PAGE: filled(root / PAGE, {group.name: results}), group.samples: record.json()}
    comparisons = record.comparisons()
    results = f"![Each ratio with its interval]({Path(CHART).name})\n\n{report.text(record)}"
    results += f" [Every sample]({Path(SAMPLES).name}) is kept."
    return {
        PAGE: filled(root / PAGE, {"results": results, "losses": losses(comparisons)}),
        README: filled(root / README, {"headline": headline(record)}),
        CHART: chart(comparisons),
        SAMPLES: record.json(),
    }


def filled(path: Path, blocks: Mapping[str, str]) -> str:
    text = path.read_text(encoding="utf-8")
    for name, content in blocks.items():
        before, opening, rest = text.partition(f"<!-- bench:{name} -->")
        _, closing, after = rest.partition("<!-- /bench -->")
        if not closing:
            raise Failure(f"{path} has no place marked <!-- bench:{name} --> ... <!-- /bench -->")
        text = f"{before}{opening}\n{content}\n\n{closing}{after}"
    return text


def behind_and_level(comparisons: Sequence[Comparison]) -> tuple[list[Comparison], list[Comparison]]:
    behind = [it for it in comparisons if it.ratio and it.ratio.high < 1]
    return behind, [it for it in comparisons if it.ratio and it.ratio.low <= 1 <= it.ratio.high]


def losses(comparisons: Sequence[Comparison]) -> str:
    def listed(chosen: Sequence[Comparison]) -> str:
        lines = []
        for group, members in groupby(chosen, lambda it: it.row.group):
            lines.append(f"- {group}")
            for it in members:
                assert it.ratio
                credited = f"; credited {it.credited.median:.2f}" if it.credited else ""
                lines.append(f"  - {it.row.title}: {it.ratio.median:.2f} times {it.peer}{credited}")
        return "\n".join(lines) or "- None"

    behind, level = map(listed, behind_and_level(comparisons))
    return (
        f"**Rocewell is slower** in these rows, whose whole interval is below 1:\n\n{behind}\n\n"
        f"**The run shows no lead** in these, whose interval includes 1:\n\n{level}"
    )


def headline(record: Record) -> str:
    comparisons, setup = record.comparisons(), record.setup
    behind, level = map(len, behind_and_level(comparisons))
    return (
        f"One target core against {setup.spdk}, on {setup.machine}. The model NIC is a library that stands "
        "in for a NIC and its host, so it compares targets and predicts no hardware.\n\n"
        f"{report.table([it for it in comparisons if it.row.key in HEADLINE])}\n\n{report.legend(setup)} "
        f"[Performance]({PAGE}) has all {len(comparisons)} rows of that run. Rocewell is slower in {behind} "
        f"of them, and shows no lead in {level} more."
    )
