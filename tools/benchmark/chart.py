"""An SVG chart: for each row that compares, a bar for every contender, with its spread."""

from collections.abc import Iterator, Sequence
from html import escape

from .results import Figure, Metric, Result

WIDTH, LABELS, BARS = 780, 210, 440
LINE, BAR, GAP, MARGIN = 18, 12, 10, 14
OURS, PEER, OTHER, INK = "#0b6bcb", "#e08a1e", "#a9b1ba", "#1f2328"


def chart(results: Sequence[Result]) -> str:
    shapes = [label(MARGIN, MARGIN, "Medians; lines span all samples. Each group has its own scale.")]
    y = MARGIN + LINE + GAP
    for result in results:
        figures = list(contenders(result))
        if len(figures) < 2:
            continue
        metric = result.row.metric
        better = "higher" if metric.higher_is_better else "lower"
        shapes.append(label(MARGIN, y, f"{result.row.title} ({better} is better)", 'font-weight="bold"'))
        scale = BARS / max(figure.most for _, figure in figures)
        for name, figure in figures:
            y += LINE
            shapes += bar(y, name, figure, metric, scale)
        y += LINE + GAP
    size = f'width="{WIDTH}" height="{y}"'
    style = f'font-family="sans-serif" font-size="12" fill="{INK}"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} viewBox="0 0 {WIDTH} {y}" {style}>'
    return "\n".join([opening, f'<rect {size} fill="white"/>', *shapes, "</svg>", ""])


def contenders(result: Result) -> Iterator[tuple[str, Figure]]:
    if isinstance(result.ours, Figure):
        yield result.row.ours.name, result.ours
        for comparison in result.comparisons:
            if comparison.goal.against and isinstance(comparison.theirs, Figure):
                yield comparison.goal.against.name, comparison.theirs


def bar(y: int, name: str, figure: Figure, metric: Metric, scale: float) -> list[str]:
    colour = OURS if name == "Rocewell" else PEER if name.startswith(("SPDK", "Linux")) else OTHER
    least, most = LABELS + figure.least * scale, LABELS + figure.most * scale
    return [
        label(LABELS - 8, y, name, 'text-anchor="end"'),
        f'<rect x="{LABELS}" y="{y}" width="{figure.median * scale:.1f}" height="{BAR}" fill="{colour}"/>',
        f'<path d="M{least:.1f} {y + BAR // 2}H{most:.1f}" stroke="{INK}"/>',
        label(round(most) + 6, y, metric.format(figure.median) + metric.unit),
    ]


def label(x: int, y: int, text: str, attributes: str = "") -> str:
    return f'<text x="{x}" y="{y + BAR - 2}" {attributes}>{escape(text)}</text>'
