"""The results as a table, as Markdown and as JSON."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

from .lab import Probe
from .results import Comparison, Figure, Metric, Missing, Result
from .schedule import Series

HEADINGS = ["Rocewell", "Against", "Its figure", "Ratio", "Target", "Verdict"]
LEGEND = "Figures are medians, with the least and the greatest sample in brackets. Ratios are of medians."


def show(figure: Figure | Missing | None, metric: Metric) -> str:
    if not isinstance(figure, Figure):
        return "-" if figure else ""
    text = f"{metric.format(figure.median)}{metric.unit}"
    if figure.least == figure.most:
        return text
    return f"{text} ({metric.format(figure.least)} to {metric.format(figure.most)})"


def target(comparison: Comparison, metric: Metric) -> str:
    goal = comparison.goal
    if goal.bound is None:
        return ""
    bound = f"{goal.bound:g} x" if goal.against else f"{metric.format(goal.bound)}{metric.unit}"
    return f"{'≥' if metric.higher_is_better else '≤'} {bound}"


def cells(result: Result, label: str) -> list[list[str]]:
    """A line for each comparison; only the first repeats the label and our figure."""
    metric = result.row.metric
    return [
        [
            "" if index else label,
            "" if index else show(result.ours, metric),
            comparison.goal.against.name if comparison.goal.against else "",
            show(comparison.theirs, metric),
            "" if comparison.ratio is None else f"{comparison.ratio:.2f} x",
            target(comparison, metric),
            comparison.verdict,
        ]
        for index, comparison in enumerate(result.comparisons)
    ]


def omissions(results: Sequence[Result]) -> list[str]:
    rows: dict[Missing, dict[str, None]] = {}
    for result in results:
        for figure in (result.ours, *(comparison.theirs for comparison in result.comparisons)):
            if isinstance(figure, Missing):
                rows.setdefault(figure, {})[result.row.key] = None
    return [f"{why.verdict} in {', '.join(keys)}: {why.reason.splitlines()[0]}" for why, keys in rows.items()]


def text(results: Sequence[Result], setup: Mapping[str, object]) -> str:
    table = [["Row", *HEADINGS], *(line for result in results for line in cells(result, result.row.key))]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = ["  ".join(map(str.ljust, line, widths)).rstrip() for line in table]
    facts = [f"{name}: {value}" for name, value in setup.items()]
    return "\n".join([*facts, "", *lines, "", LEGEND, *omissions(results)])


def markdown(results: Sequence[Result], setup: Mapping[str, object]) -> str:
    def table(headings: list[str], lines: list[list[str]]) -> str:
        return "\n".join(f"| {' | '.join(line)} |" for line in [headings, ["---"] * len(headings), *lines])

    chosen = [
        [result.row.title, figure.probe.split(":")[0]]
        for result in results
        for side, figure in [(result.row.ours, result.ours)]
        + [(comparison.goal.against, comparison.theirs) for comparison in result.comparisons]
        if side and len(side.probes) > 1 and isinstance(figure, Figure)
    ]
    sections = [
        "\n".join(f"- {name}: {value}" for name, value in setup.items()),
        table(["Work", *HEADINGS], [line for result in results for line in cells(result, result.row.title)]),
        LEGEND,
        "\n".join(f"- {line}" for line in omissions(results)),
        table(["Work", "Which of a side's candidates gave its figure"], chosen) if chosen else "",
    ]
    return "\n\n".join(filter(None, sections)) + "\n"


def document(results: Sequence[Result], series: Mapping[Probe, Series], setup: Mapping[str, object]) -> Any:
    rows = [
        {
            "key": result.row.key,
            "title": result.row.title,
            "metric": result.row.metric.key,
            "higher_is_better": result.row.metric.higher_is_better,
            "ours": asdict(result.ours),
            "comparisons": [
                {
                    "against": comparison.goal.against and comparison.goal.against.name,
                    "theirs": comparison.theirs and asdict(comparison.theirs),
                    "ratio": comparison.ratio,
                    "bound": comparison.goal.bound,
                    "verdict": comparison.verdict,
                }
                for comparison in result.comparisons
            ],
        }
        for result in results
    ]
    return {"setup": setup, "rows": rows, "probes": {str(probe): asdict(s) for probe, s in series.items()}}
