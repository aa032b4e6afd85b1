"""A run as Markdown, for the terminal and the manual alike."""

from collections.abc import Sequence
from itertools import groupby

from .groups import group_of
from .lab import BRIEF
from .record import Record, Setup
from .results import Comparison, trimmed

CONDITIONS = (
    "Samples last {seconds}. Volumes have {volume}, files are on {filesystem}, and the targets have {pages}."
)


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


def conditions(template: str, setup: Setup) -> str:
    return template.format(
        seconds=f"{setup.seconds:g} s",
        brief=f"{setup.seconds * BRIEF:g} s",
        volume=f"{setup.volume_mib:,} MiB",
        pages=f"{'huge' if setup.hugepages else 'ordinary'} pages",
        filesystem=setup.filesystem,
        pools=setup.pools,
    )


def origin(record: Record) -> str:
    setup, group = record.setup, group_of(record.rows)
    command, has_spdk = f"tools/bench {group.name}" if group else "tools/bench", not group or group.has_spdk
    ours = f"{setup.rocewell} at commit {setup.commit}" if setup.commit else setup.rocewell
    programs = filter(None, [ours, setup.spdk if has_spdk else None, None if group else setup.ceph])
    errors = "; ".join(f"{probe} ({len(it.errors)})" for probe, it in record.series.items() if it.errors)
    return (
        f"One run of `{command}` on {setup.date}, on {setup.machine}, with {', '.join(programs)}. "
        + conditions(group.conditions if group else CONDITIONS, setup)
        + " Without SPDK, `rocewell bench` stood in for `spdk_nvme_perf`." * (has_spdk and not setup.spdk)
        + f" Attempts that failed, and gave no figure: {errors}." * bool(errors)
    )


def text(record: Record) -> str:
    return "\n\n".join([table(record.comparisons()), legend(record.setup), origin(record)])
