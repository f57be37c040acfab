"""The README's chart, as SVG."""

from html import escape

LABELS_WIDTH, UNIT_WIDTH, LINE_HEIGHT, TOP = 150, 190, 15, 26  # In pixels.


def bar_chart(title: str, ratios: dict[str, float]) -> str:
    """A bar for each ratio, the highest first, and a line at 1."""
    width = round(LABELS_WIDTH + UNIT_WIDTH * max(*ratios.values(), 2.5) + 50)
    bottom, par = TOP + LINE_HEIGHT * len(ratios), LABELS_WIDTH + UNIT_WIDTH
    shapes = [
        '<rect width="100%" height="100%" fill="white"/>',
        f'<text x="8" y="16" font-weight="bold">{escape(title)}</text>',
    ]
    for line, name in enumerate(sorted(ratios, key=lambda name: -ratios[name])):
        y, length = TOP + LINE_HEIGHT * line, round(UNIT_WIDTH * ratios[name])
        shapes += [
            f'<text x="{LABELS_WIDTH - 6}" y="{y + 10}" text-anchor="end">{escape(name)}</text>',
            f'<rect x="{LABELS_WIDTH}" y="{y}" width="{length}" height="12" fill="#d9772f"/>',
            f'<text x="{LABELS_WIDTH + length + 4}" y="{y + 10}">{ratios[name]:.2f}</text>',
        ]
    shapes += [
        f'<path d="M{par} {TOP - 3}V{bottom + 2}" stroke="black"/>',
        f'<text x="{par}" y="{bottom + 14}" text-anchor="middle">PyTorch</text>',
    ]
    opening = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{bottom + 20}"'
        ' font-family="sans-serif" font-size="11">'
    )
    return "\n".join([opening, *shapes, "</svg>\n"])
