"""Tables of named variables over time, as unbroken stretches of rows."""

from array import array
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice, pairwise
from pathlib import Path
from statistics import median_low
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from workloads.base import Data
from workloads.errors import ExpertGateError
from workloads.reading.files import Split, files_of
from workloads.reading.tables import Parquet, Sheet, Table, check_roles, is_parquet, is_table
from workloads.series import GAP
from workloads.thoughts.cells import Commas, number, times

LAYOUTS = "Give CSV, TSV or Parquet, with a named column of numbers for each variable."
USUAL_NAMES = {
    "episode": ("run", "sequence", "episode id", "run id"),
    "step": ("timestamp", "date time", "time", "date", "time step", "frame"),
    "target": (),
}
MAX_VARIABLES = 128
PROBED_ROWS = 100
INDEXES = ("", "unnamed: 0", "__index_level_0__")
"""What pandas calls a column of row numbers."""


class Stretch(NamedTuple):
    episode: str
    """With the file's name."""
    names: Sequence[str]
    values: Tensor
    """[steps, variables] in float64, since a running total outgrows float32."""
    passed_over: Sequence[str]
    """The columns of text."""


def read_logs(data: Data, split: Split) -> Iterator[Stretch]:
    for path in files_of(data.source, split, is_table, LAYOUTS):
        yield from read_log(path, data.columns)


def read_log(source: Path | bytes, columns: Mapping[str, str]) -> Iterator[Stretch]:
    """Rows are sorted by their step, if they have one. A gap in it starts a new stretch."""
    check_roles(columns, list(USUAL_NAMES))
    table = _open(source)
    episode = table.find("episode", columns, USUAL_NAMES["episode"])
    clock = _clock(table, columns)
    variables = _variables(table, {episode, *clock})
    names, width = [table.names[at] for at in variables], len(variables)
    taken = {episode, *clock, *variables}
    texts = [n for at, n in enumerate(table.names) if at not in taken and key(n) not in INDEXES]
    values, steps, commas = array("d"), [], Commas()
    episodes: dict[str, array[int]] = {}
    wanted = [*variables, *clock, *([] if episode is None else [episode])]
    for row, (place, cells) in enumerate(table.rows(wanted)):
        for name, cell in zip(names, cells, strict=False):
            values.append(_finite(cell, name, place))
            commas.see(place, cell)
        time = cells[width : width + len(clock)]
        steps.append(row if not time else " ".join(map(str, time)) if time[1:] else time[0])
        episodes.setdefault("" if episode is None else str(cells[-1]), array("q")).append(row)
    commas.check()

    when, rows = times(steps), torch.frombuffer(values, dtype=torch.float64).view(-1, width)
    if len(bad := np.flatnonzero(~np.isfinite(when))):
        place = next(islice(table.rows(clock), bad[0], None)).place
        raise ExpertGateError(
            f"{place} has the step {steps[bad[0]]!r}. Give numbers, or times spelled alike."
        )
    ordered = {run: np.array(own)[when[own].argsort()] for run, own in episodes.items()}
    usual = median_low([gap for own in ordered.values() for gap in np.diff(when[own])] or [0])
    for run, own in ordered.items():
        name = str(table.path) if episode is None else f"{table.path}#{run}"
        if not (strides := np.diff(when[own])).all():
            raise ExpertGateError(
                f"{name} has the step {steps[own[strides.argmin()]]!r} twice. Drop one, or name "
                "the column that tells its runs apart with --column episode=NAME."
            )
        for start, end in pairwise([0, *np.flatnonzero(strides > GAP * usual) + 1, len(own)]):
            yield Stretch(name, names, rows[own[start:end]], texts)


def _finite(cell: Any, name: str, place: str) -> float:
    if (value := number(cell)) is None or not abs(value) < 1e18:
        shown = "nothing" if cell in (None, "") else repr(cell)[:40]
        raise ExpertGateError(
            f"{place} has {shown} for {name!r}, which is not a finite number of up to 18 digits. "
            "Mend it, or drop the row."
        )
    return value


def key(name: str) -> str:
    """Variables are matched by this."""
    return name.strip().casefold()


def _check_names(names: Sequence[str], place: object) -> None:
    if not 2 <= len(names) <= MAX_VARIABLES:
        raise ExpertGateError(
            f"{place} has {len(names)} columns of numbers. Give from 2 to {MAX_VARIABLES}."
        )
    keys = list(map(key, names))
    if twice := next((name for name in names if keys.count(key(name)) > 1), None):
        raise ExpertGateError(f"{place} has two columns named {twice!r}. Rename one.")


def _open(source: Path | bytes) -> Table:
    if isinstance(source, Path) and is_parquet(source):
        return Parquet(source)
    sheet = Sheet(source, lambda cells: sum(c != "" and number(c) is not None for c in cells) >= 2)
    if not sheet.has_header:
        raise ExpertGateError(f"{sheet.path} has no header above rows of numbers. {LAYOUTS}")
    if any(name and number(name) is not None for name in sheet.names):
        raise ExpertGateError(
            f"{sheet.path} has the line {sheet.names[:8]}, which is neither names nor numbers. "
            "Mend it, or drop it."
        )
    if sum(map(bool, sheet.above_header)) >= sum(map(bool, sheet.example)):
        raise ExpertGateError(
            f"The header of {sheet.path} could be {sheet.above_header[:8]} or {sheet.names[:8]}. "
            "Drop the other line."
        )
    return sheet


def _clock(table: Table, columns: Mapping[str, str]) -> list[int]:
    """The column of steps, or a column of dates and one of times of day."""
    step = table.find("step", columns, USUAL_NAMES["step"])
    both = [table.find(name, {}) for name in ("date", "time")]
    if "step" not in columns and step in both:
        return [at for at in both if at is not None]
    return [] if step is None else [step]


def _variables(table: Table, taken: set[int | None]) -> list[int]:
    """Columns that start with nothing but text are not variables."""
    others = [at for at, n in enumerate(table.names) if at not in taken and key(n) not in INDEXES]
    head = [row.cells for row in islice(table.rows(others), PROBED_ROWS)]
    numeric = [
        at
        for at, cells in zip(others, zip(*head, strict=True), strict=False)
        if any(cell not in (None, "") and number(cell) is not None for cell in cells)
    ]
    _check_names([table.names[at] for at in numeric], table.path)
    return numeric
