"""Results, as titled lists of rows."""

from statistics import fmean
from typing import Any

Row = dict[str, Any]
Tables = dict[str, list[Row]]


def markdown(tables: Tables) -> str:
    parts = []
    for title, rows in tables.items():
        lines = [list(rows[0]), ["---"] * len(rows[0])]
        lines += [list(map(_cell, row.values())) for row in rows]
        parts += [f"### {title}", "\n".join(f"| {' | '.join(line)} |" for line in lines)]
    return "\n\n".join(parts)


def _cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.3f}"
    if isinstance(value, bool):
        return "yes" if value else "no"
    return "" if value is None else str(value)


def with_mean(rows: list[Row]) -> list[Row]:
    means = {key: fmean(row[key] for row in rows) for key in rows[0] if key != "task"}
    return [*rows, {"task": "mean"} | means]
