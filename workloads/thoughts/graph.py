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
    """Draw each variable's parents as an SVG, in a circular layout. A self-loop is a filled dot."""
    radius = max(90, 3 * len(parents) + 50)
    angles = {name: 360 * at / len(parents) for at, name in enumerate(parents)}

    def point(name: str) -> str:
        radians = math.radians(angles[name])
        return f"{radius * math.cos(radians):.1f},{radius * math.sin(radians):.1f}"

    shapes = [
        f'<path d="M{point(parent)} Q0,0 {point(name)}" marker-end="url(#a)"/>'
        for name, sources in parents.items()
        for parent in sources
        if parent != name
    ]
    for name, angle in angles.items():
        label = escape("".join(filter(str.isprintable, name))[:LABEL_LENGTH])
        placement = (
            ' transform="rotate(180)" text-anchor="end" x="-9"' if 90 < angle < 270 else ' x="9"'
        )
        fill = "#1d2430" if name in parents[name] else "white"
        shapes.append(
            f'<g transform="rotate({angle:.1f}) translate({radius})">'
            f'<circle r="4" stroke="#1d2430" fill="{fill}"/>'
            f'<text y="4"{placement}>{label}</text></g>'
        )
    extent = radius + min(LABEL_ROOM, 20 + 7 * max(map(len, parents)))
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{2 * extent}" height="{2 * extent}" '
        f'viewBox="{-extent} {-extent} {2 * extent} {2 * extent}"><style>{STYLE}</style>{ARROW}'
        f"{''.join(shapes)}</svg>"
    ).encode()
