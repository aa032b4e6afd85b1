"""An SVG chart: each row's ratio with its interval, on a logarithmic axis around a line at 1."""

import math
from collections.abc import Sequence
from html import escape
from itertools import groupby

from .results import Comparison

WIDTH, LEFT, RIGHT, MARGIN, LINE = 880, 390, 820, 16, 21
TICKS = (0.03, 0.1, 0.25, 0.5, 0.7, 1, 1.5, 2, 3, 5, 10, 20, 50, 200)
# It has a background of its own, since a page's theme need not be the browser's.
STYLE = """
svg { font: 13px sans-serif } rect { fill: #fff } text { fill: #1f2328 } .grid { stroke: #d8dee4 }
.one { stroke: #1f2328 } .ahead { color: #0b63c4 } .behind { color: #c2410c } .level { color: #656d76 }
@media (prefers-color-scheme: dark) {
rect { fill: #0d1117 } text { fill: #e6edf3 } .grid { stroke: #30363d }
.one { stroke: #e6edf3 } .ahead { color: #58a6ff } .behind { color: #fb923c } .level { color: #9198a1 } }
"""


def chart(comparisons: Sequence[Comparison]) -> str:
    ratios = [ratio for it in comparisons for ratio in (it.ratio, it.credited) if ratio]
    least, most = min([0.7, *(it.low for it in ratios)]) / 1.1, max([1.5, *(it.high for it in ratios)]) * 1.1

    def x(ratio: float) -> float:
        return round(LEFT + (RIGHT - LEFT) * math.log(ratio / least) / math.log(most / least), 1)

    top = y = MARGIN + LINE
    shapes = [label(x(1) - 8, MARGIN, "← slower", "end"), label(x(1) + 8, MARGIN, "Rocewell is faster →")]
    for group, members in groupby(comparisons, lambda it: it.row.group):
        y += LINE + 5
        shapes.append(f'<g font-weight="bold">{label(MARGIN, y, group)}</g>')
        for it in members:
            y += LINE
            shapes.append(label(MARGIN + 12, y, f"{it.row.title}, against {it.peer.split(' (')[0]}"))
            if not (ratio := it.ratio):
                continue
            outcome = "ahead" if ratio.low > 1 else "behind" if ratio.high < 1 else "level"
            credited = it.credited and f'<circle cx="{x(it.credited.median)}" cy="{y}" r="3.5" fill="none"/>'
            shapes += [
                f'<g class="{outcome}" stroke="currentColor" fill="currentColor">{credited or ""}',
                f'<path d="M{x(ratio.low)} {y}H{x(ratio.high)}" stroke-width="2.5"/>',
                f'<circle cx="{x(ratio.median)}" cy="{y}" r="4"/></g>',
                label(WIDTH - MARGIN, y, f"{ratio.median:.2f}", "end"),
            ]
    grid = [
        f'<path class="{"one" if tick == 1 else "grid"}" d="M{x(tick)} {top + 10}V{y + 12}"/>'
        + "".join(label(x(tick), level, f"{tick:g}", "middle") for level in (top, y + 24))
        for tick in TICKS
        if least < tick < most
    ]
    key = "Dots are medians, lines their intervals, and hollow dots credited ratios. The axis is logarithmic."
    shapes.append(label(MARGIN, y + 50, key))
    size = f'width="{WIDTH}" height="{y + 68}"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} viewBox="0 0 {WIDTH} {y + 68}">'
    return "\n".join([opening, f"<style>{STYLE}</style>", f"<rect {size}/>", *grid, *shapes, "</svg>", ""])


def label(x: float, y: int, text: str, anchor: str = "start") -> str:
    return f'<text x="{x:g}" y="{y + 4}" text-anchor="{anchor}">{escape(text)}</text>'
