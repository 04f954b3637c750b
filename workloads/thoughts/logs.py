"""Reads multivariate time series from tables, as segments of consecutive steps."""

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
from workloads.series import GAP_FACTOR
from workloads.spelling import option
from workloads.thoughts.parsing import DecimalCommaCheck, parse_number, parse_times

LAYOUTS = "Give CSV, TSV or Parquet, with a named column of numbers for each variable."
USUAL_NAMES = {
    "episode": ("run", "sequence", "episode id", "run id"),
    "step": ("timestamp", "date time", "time", "date", "time step", "frame"),
    "target": (),
}
MAX_VARIABLES = 128
PROBED_ROWS = 100
"""This many leading rows decide whether a column is numeric."""
INDEXES = ("", "unnamed: 0", "__index_level_0__")
"""What pandas calls a column of row numbers."""


class Segment(NamedTuple):
    """Consecutive steps of one episode, with no gap between them."""

    episode: str
    """The file's name, and the episode's if the file has an episode column."""
    names: Sequence[str]
    values: Tensor
    """[steps, variables] in float64, since float32 is too coarse for a running total."""
    text_columns: Sequence[str]
    """The names of the columns that were ignored because they hold text."""


def read_logs(data: Data, split: Split) -> Iterator[Segment]:
    """Yield the segments of every table in one split of the data."""
    for path in files_of(data.source, split, is_table, LAYOUTS):
        yield from read_log(path, data.columns)


def read_log(source: Path | bytes, columns: Mapping[str, str]) -> Iterator[Segment]:
    """Yield one table's segments. Rows are sorted by their step, and a gap starts a new segment."""
    check_roles(columns, list(USUAL_NAMES))
    table = _open(source)
    episode = table.find("episode", columns, USUAL_NAMES["episode"])
    time_columns = _time_columns(table, columns)
    variables = _variables(table, {episode, *time_columns})
    names, width = [table.names[at] for at in variables], len(variables)
    taken = {episode, *time_columns, *variables}
    text_columns = [
        n for at, n in enumerate(table.names) if at not in taken and name_key(n) not in INDEXES
    ]
    values, steps, commas = array("d"), [], DecimalCommaCheck()
    episodes: dict[str, array[int]] = {}
    wanted = [*variables, *time_columns, *([] if episode is None else [episode])]
    for row, (place, cells) in enumerate(table.rows(wanted)):
        for name, cell in zip(names, cells, strict=False):
            values.append(_finite(cell, name, place))
            commas.observe(place, cell)
        time = cells[width : width + len(time_columns)]
        steps.append(row if not time else " ".join(map(str, time)) if time[1:] else time[0])
        episodes.setdefault("" if episode is None else str(cells[-1]), array("q")).append(row)
    commas.check()

    timestamps, rows = (
        parse_times(steps),
        torch.frombuffer(values, dtype=torch.float64).view(-1, width),
    )
    if len(bad := np.flatnonzero(~np.isfinite(timestamps))):
        place = next(islice(table.rows(time_columns), int(bad[0]), None)).place
        raise ExpertGateError(
            f"{place} has the step {steps[bad[0]]!r}. Give numbers, or times spelled alike."
        )
    ordered = {
        run: np.array(indices)[timestamps[indices].argsort()] for run, indices in episodes.items()
    }
    median_step = median_low(
        [gap for indices in ordered.values() for gap in np.diff(timestamps[indices])] or [0]
    )
    for run, indices in ordered.items():
        name = str(table.path) if episode is None else f"{table.path}#{run}"
        if not (intervals := np.diff(timestamps[indices])).all():
            raise ExpertGateError(
                f"{name} has the step {steps[indices[intervals.argmin()]]!r} twice. "
                "Drop one, or name the column that tells its runs apart with "
                f"{option('columns', {'episode': 'NAME'})}."
            )
        for start, end in pairwise(
            [0, *np.flatnonzero(intervals > GAP_FACTOR * median_step) + 1, len(indices)]
        ):
            yield Segment(name, names, rows[indices[start:end]], text_columns)


def _finite(cell: Any, name: str, place: str) -> float:
    if (value := parse_number(cell)) is None or not abs(value) < 1e18:
        shown = "nothing" if cell in (None, "") else repr(cell)[:40]
        raise ExpertGateError(
            f"{place} has {shown} for {name!r}, which is not a finite number of up to 18 digits. "
            "Correct it, or drop the row."
        )
    return value


def name_key(name: str) -> str:
    """Normalise a variable's name, so that matching ignores case and surrounding spaces."""
    return name.strip().casefold()


def _check_names(names: Sequence[str], place: object) -> None:
    if not 2 <= len(names) <= MAX_VARIABLES:
        raise ExpertGateError(
            f"{place} has {len(names)} columns of numbers. Give from 2 to {MAX_VARIABLES}."
        )
    keys = list(map(name_key, names))
    if duplicate := next((name for name in names if keys.count(name_key(name)) > 1), None):
        raise ExpertGateError(f"{place} has two columns named {duplicate!r}. Rename one.")


def _open(source: Path | bytes) -> Table:
    if isinstance(source, Path) and is_parquet(source):
        return Parquet(source)
    sheet = Sheet(
        source, lambda cells: sum(c != "" and parse_number(c) is not None for c in cells) >= 2
    )
    if not sheet.has_header:
        raise ExpertGateError(f"{sheet.path} has no header above rows of numbers. {LAYOUTS}")
    if any(name and parse_number(name) is not None for name in sheet.names):
        raise ExpertGateError(
            f"{sheet.path} has the line {sheet.names[:8]}, which is neither names nor numbers. "
            "Correct it, or drop it."
        )
    if sum(map(bool, sheet.above_header)) >= sum(map(bool, sheet.example)):
        raise ExpertGateError(
            f"The header of {sheet.path} could be {sheet.above_header[:8]} or {sheet.names[:8]}. "
            "Drop the other line."
        )
    return sheet


def _time_columns(table: Table, columns: Mapping[str, str]) -> list[int]:
    """Find the step column, or a date column and a time-of-day column."""
    step = table.find("step", columns, USUAL_NAMES["step"])
    both = [table.find(name, {}) for name in ("date", "time")]
    if "step" not in columns and step in both:
        return [at for at in both if at is not None]
    return [] if step is None else [step]


def _variables(table: Table, taken: set[int | None]) -> list[int]:
    """Find the numeric columns, by their first PROBED_ROWS rows."""
    others = [
        at for at, n in enumerate(table.names) if at not in taken and name_key(n) not in INDEXES
    ]
    head = [row.cells for row in islice(table.rows(others), PROBED_ROWS)]
    numeric = [
        at
        for at, cells in zip(others, zip(*head, strict=True), strict=False)
        if any(cell not in (None, "") and parse_number(cell) is not None for cell in cells)
    ]
    _check_names([table.names[at] for at in numeric], table.path)
    return numeric
