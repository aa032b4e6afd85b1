"""An SVG chart: a panel for each row, and in it a bar for every contender, with its spread."""

from collections.abc import Sequence
from html import escape

from .results import Figure, Result

COLUMNS, PANEL_WIDTH, PANEL_HEIGHT = 2, 480, 88
LABELS, BARS, LINE, BAR, MARGIN = 120, 260, 18, 12, 14
OURS, PEER, OTHER, INK = "#0b6bcb", "#e08a1e", "#a9b1ba", "#1f2328"
CAPTION = "Medians; lines span all samples. Each panel has its own scale. For latency, shorter is better."


def chart(results: Sequence[Result]) -> str:
    shown = [result for result in results if isinstance(result.ours, Figure)]
    shapes, top = [label(MARGIN, MARGIN, CAPTION)], MARGIN + 2 * LINE
    for index, result in enumerate(shown):
        x, y = MARGIN + index % COLUMNS * PANEL_WIDTH, top + index // COLUMNS * PANEL_HEIGHT
        shapes += [f'<g transform="translate({x} {y})">', *panel(result), "</g>"]
    width, height = MARGIN + COLUMNS * PANEL_WIDTH, top + -(-len(shown) // COLUMNS) * PANEL_HEIGHT
    size = f'width="{width}" height="{height}"'
    style = f'font-family="sans-serif" font-size="12" fill="{INK}"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} viewBox="0 0 {width} {height}" {style}>'
    return "\n".join([opening, f'<rect {size} fill="white"/>', *shapes, "</svg>", ""])


def panel(result: Result) -> list[str]:
    sides = [(result.row.ours, result.ours), *((c.goal.against, c.theirs) for c in result.comparisons)]
    figures = {side.name: figure for side, figure in sides if side and isinstance(figure, Figure)}
    scale = BARS / max(figure.most for figure in figures.values())
    shapes = [label(0, 0, result.row.title, 'font-weight="bold"')]
    for line, (name, figure) in enumerate(figures.items(), 1):
        colour = OURS if line == 1 else PEER if name.startswith("SPDK") else OTHER
        y, least, most = line * LINE, LABELS + figure.least * scale, LABELS + figure.most * scale
        width = figure.median * scale
        shapes += [
            label(LABELS - 8, y, name, 'text-anchor="end"'),
            f'<rect x="{LABELS}" y="{y}" width="{width:.1f}" height="{BAR}" fill="{colour}"/>',
            f'<path d="M{least:.1f} {y + BAR // 2}H{most:.1f}" stroke="{INK}"/>',
            label(round(most) + 6, y, result.row.metric.quantity(figure.median)),
        ]
    return shapes


def label(x: int, y: int, text: str, attributes: str = "") -> str:
    return f'<text x="{x}" y="{y + BAR - 2}" {attributes}>{escape(text)}</text>'
