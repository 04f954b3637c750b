"""Draws the attention graph."""

import math
from collections.abc import Mapping, Sequence
from html import escape

LABEL_ROOM = 110
LABEL_LENGTH = 16
STYLE = "path{fill:none;stroke:#2763c4;opacity:.55}text{font:12px sans-serif;fill:#1d2430}"
ARROW = (
    '<marker id="a" viewBox="0 0 8 8" refX="12" refY="4" markerWidth="8" markerHeight="8" '
    'orient="auto"><polygon points="0,0 8,4 0,8" fill="#2763c4"/></marker>'
)


def draw_graph(parents: Mapping[str, Sequence[str]]) -> bytes:
    """An SVG of the variables in a ring. One that attends to itself is a filled dot."""
    radius = max(90, 3 * len(parents) + 50)
    angles = {name: 360 * at / len(parents) for at, name in enumerate(parents)}

    def point(name: str) -> str:
        turn = math.radians(angles[name])
        return f"{radius * math.cos(turn):.1f},{radius * math.sin(turn):.1f}"

    shapes = [
        f'<path d="M{point(parent)} Q0,0 {point(name)}" marker-end="url(#a)"/>'
        for name, own in parents.items()
        for parent in own
        if parent != name
    ]
    for name, angle in angles.items():
        label = escape("".join(filter(str.isprintable, name))[:LABEL_LENGTH])
        turned = (
            ' transform="rotate(180)" text-anchor="end" x="-9"' if 90 < angle < 270 else ' x="9"'
        )
        fill = "#1d2430" if name in parents[name] else "white"
        shapes.append(
            f'<g transform="rotate({angle:.1f}) translate({radius})">'
            f'<circle r="4" stroke="#1d2430" fill="{fill}"/><text y="4"{turned}>{label}</text></g>'
        )
    reach = radius + min(LABEL_ROOM, 20 + 7 * max(map(len, parents)))
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{2 * reach}" height="{2 * reach}" '
        f'viewBox="{-reach} {-reach} {2 * reach} {2 * reach}"><style>{STYLE}</style>{ARROW}'
        f"{''.join(shapes)}</svg>"
    ).encode()
