"""A run as Markdown, for the terminal and the manual alike."""

from collections.abc import Sequence
from itertools import groupby

from .record import Record, Setup
from .results import Comparison, trimmed


def table(comparisons: Sequence[Comparison]) -> str:
    lines = [["Work", "Rocewell", "Against", "Its figure", "Ratio"]]
    for group, members in groupby(comparisons, lambda it: it.row.group):
        lines.append([f"**{group}**", "", "", "", ""])
        for it in members:
            ours, theirs = ("" if x is None else it.row.metric.quantity(x) for x in (it.ours, it.theirs))
            ratio = str(it.ratio or it.gap or "") + (f"; credited {it.credited}" if it.credited else "")
            lines.append([it.row.title, ours, it.peer, theirs, ratio])
    widths = [*(max(len(line[column]) for line in lines) for column in range(4)), 5]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


def legend(setup: Setup) -> str:
    left_out, coverage = trimmed(setup.rounds)
    return (
        f"A ratio is the median of {setup.rounds} paired rounds, and above 1 Rocewell did better. In "
        f"brackets is a {coverage:.0%} interval for that median: the range of the rounds' ratios"
        + (f", without the {left_out} lowest and the {left_out} highest." if left_out else ".")
    )


def origin(record: Record) -> str:
    setup = record.setup
    ours = f"{setup.rocewell} at commit {setup.commit}" if setup.commit else setup.rocewell
    errors = "; ".join(f"{probe} ({len(it.errors)})" for probe, it in record.series.items() if it.errors)
    failures = f" Attempts that failed, and gave no figure: {errors}." * bool(errors)
    if record.is_of_pools():
        return (
            f"One run of `tools/bench snapshots` on {setup.date}, on {setup.machine}, with {ours}. "
            f"Loads last {setup.seconds / 2:g} s, and the pools are on {setup.pools}.{failures}"
        )
    return (
        f"One run of `tools/bench` on {setup.date}, on {setup.machine}, with "
        f"{', '.join(filter(None, [ours, setup.spdk, setup.ceph]))}. Samples last {setup.seconds:g} s. "
        f"Volumes have {setup.volume_mib:,} MiB, files are on {setup.filesystem}, and the targets have "
        f"{'huge' if setup.hugepages else 'ordinary'} pages."
        + " Without SPDK, `rocewell bench` stood in for `spdk_nvme_perf`." * (not setup.spdk)
        + failures
    )


def text(record: Record) -> str:
    return "\n\n".join([table(record.comparisons()), legend(record.setup), origin(record)])
