"""The results as lines of a table."""

from collections.abc import Mapping, Sequence

from .results import Comparison, Figure, Metric, Missing, Result

HEADINGS = ["Rocewell", "Against", "Its figure", "Ratio", "When fast", "Target", "Verdict"]
LEGEND = (
    "Figures are medians, with the least and the greatest sample in brackets. Ratio is of the medians, "
    "and When fast is of each side's better quartile. A target is met only if both say so."
)


def ratios(comparison: Comparison) -> list[str]:
    return ["" if it is None else f"{it:.2f} x" for it in (comparison.ratio, comparison.quartile_ratio)]


def show(figure: Figure | Missing | None, metric: Metric) -> str:
    if not isinstance(figure, Figure):
        return "-" if figure else ""
    text = metric.quantity(figure.median)
    if figure.least == figure.most:
        return text
    return f"{text} ({metric.format(figure.least)} to {metric.format(figure.most)})"


def target(comparison: Comparison, metric: Metric) -> str:
    goal = comparison.goal
    if goal.bound is None:
        return ""
    bound = f"{goal.bound:g} x" if goal.against else metric.quantity(goal.bound)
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
            *ratios(comparison),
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


def text(results: Sequence[Result], setup: Mapping[str, str]) -> str:
    table = [["Row", *HEADINGS], *(line for result in results for line in cells(result, result.row.key))]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = ["  ".join(map(str.ljust, line, widths)).rstrip() for line in table]
    facts = [f"{name}: {value}" for name, value in setup.items()]
    return "\n".join([*facts, "", *lines, "", LEGEND, *omissions(results)])
