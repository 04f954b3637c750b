"""Reads transition logs: tables of (state, action, next state) rows."""

import math
import re
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from workloads.base import Data, Sample
from workloads.errors import ExpertGateError, about
from workloads.factors.queries import Query
from workloads.factors.states import describe, from_cell
from workloads.reading.files import Split, files_of
from workloads.reading.images import names_an_image
from workloads.reading.tables import Parquet, Sheet, Table, check_roles, is_parquet, is_table

LAYOUTS = "Give Parquet, CSV or TSV with the columns state, action and next_state."
USUAL_NAMES = {
    "state": ("observation", "obs"),
    "action": ("actions",),
    "next_state": ("next observation", "next obs"),
    "behaviour_prob": ("behavior prob",),
}
TRUE_FACTOR = re.compile(r"factor[\s_-]", re.IGNORECASE)


class Transition(NamedTuple):
    """One row of a log."""

    place: str
    """The file and row, for messages."""
    state: Tensor
    action: str
    next_state: Tensor
    propensity: float | None
    """The behaviour policy's probability of this action, if it was logged."""
    factors: dict[str, float]
    """The ground-truth factors, if the log has them. Only evaluation reads them."""


def read_transitions(data: Data, split: Split) -> Iterator[Transition]:
    """Yield the transitions in one split of the data."""
    check_roles(data.columns, list(USUAL_NAMES))
    for path in files_of(data.source, split, is_table, LAYOUTS):
        table = _open(path, data.columns)
        needed = [table.need(r, data.columns, USUAL_NAMES[r]) for r in list(USUAL_NAMES)[:3]]
        propensity = table.find("behaviour_prob", data.columns, USUAL_NAMES["behaviour_prob"])
        extra = {n: at for at, n in enumerate(table.names) if TRUE_FACTOR.match(n)}
        extra = (extra if split == "test" else {}) | (
            {} if propensity is None else {"": propensity}
        )
        for place, (state, action, after, *rest) in table.rows([*needed, *extra.values()]):
            with about(place):
                numbers = dict(zip(extra, map(_number, rest), strict=True))
                if not 0 < numbers.get("", 1) <= 1:
                    raise ExpertGateError("behaviour_prob is outside (0, 1]. Correct it.")
                first, second = from_cell(state, path.parent), from_cell(after, path.parent)
                check_shape(second, first)
                yield Transition(
                    place, first, _action(action), second, numbers.pop("", None), numbers
                )


def read_queries(path: Path, columns: Mapping[str, str]) -> Iterator[Sample]:
    """Yield a query for each row of a table. Only the state column is required."""
    check_roles(columns, list(USUAL_NAMES))
    table = _open(path, columns)
    found = {"state": table.need("state", columns, USUAL_NAMES["state"])}
    for role in ("action", "next_state"):
        if (column := table.find(role, columns, USUAL_NAMES[role])) is not None:
            found[role] = column
    for place, cells in table.rows(list(found.values())):
        yield Sample(place, partial(_query, dict(zip(found, cells, strict=True)), path.parent))


def check_shape(state: Tensor, like: Tensor) -> None:
    """Refuse a state whose shape differs from another's."""
    if state.shape != like.shape:
        raise ExpertGateError(
            f"One state is {describe(state.shape)}, and another {describe(like.shape)}. "
            "Give all of a task's states one shape."
        )


def _open(path: Path, columns: Mapping[str, str]) -> Table:
    if is_parquet(path):
        return Parquet(path)
    sheet = Sheet(
        path,
        lambda cells: any(names_an_image(c) or c.startswith("[") for c in cells),
        expected=[*USUAL_NAMES, *columns.values()],
    )
    if not sheet.has_header:
        raise ExpertGateError(
            f"{path} has no header above rows of states, which are images' paths or lists such as "
            f"[0.5, 2]. {LAYOUTS}"
        )
    return sheet


def _query(cells: dict[str, Any], folder: Path) -> Query:
    given = {role: cell for role, cell in cells.items() if cell not in (None, "")}
    actions = given.get("action", [])
    return Query(
        from_cell(cells["state"], folder),
        list(map(_action, actions if isinstance(actions, list) else [actions])),
        from_cell(given["next_state"], folder) if "next_state" in given else None,
    )


def _action(cell: Any) -> str:
    if isinstance(cell, float) and cell.is_integer():
        cell = int(cell)
    if not isinstance(cell, str | int) or cell == "":
        raise ExpertGateError(f"The action is {cell!r}. Give a name or a whole number.")
    return str(cell)


def _number(cell: Any) -> float:
    """Parse a finite number. These columns never reach thousands, so a comma is a decimal mark."""
    try:
        if math.isfinite(value := float(str(cell).replace(",", "."))):
            return value
    except ValueError:
        pass
    raise ExpertGateError(f"{cell!r} is not a finite number. Correct it.")
