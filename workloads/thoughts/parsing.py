"""Parses numbers and times from table cells, in the formats of many locales."""

import re
import warnings
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from workloads.errors import ExpertGateError

COMMA_DECIMAL = re.compile(r"[-+]?\d*,\d+([eE][-+]?\d+)?")
THOUSANDS = re.compile(r"[-+]?\d{1,3}([,.' \xa0\u202f])\d{3}(\1\d{3})*((?!\1)[.,]\d+)?")
TIME_OF_DAY = re.compile(r"\d\d?:\d\d[^-/]*$")
DAY = 86_400
GROUPED = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")


def parse_number(cell: Any) -> float | None:
    """Parse a cell as a number. Return NaN if it is empty, and None if it is other text."""
    if cell is None or cell == "":
        return np.nan
    if isinstance(cell, str):
        cell = cell.replace("\N{MINUS SIGN}", "-")
        # A lone point or comma is taken for the decimal mark.
        if (found := THOUSANDS.fullmatch(cell)) and (found[2] or found[3] or found[1] not in ".,"):
            cell = cell.replace(found[1], "")
        cell = cell.replace(",", ".") if COMMA_DECIMAL.fullmatch(cell) else cell
        cell = {"true": 1, "false": 0}.get(cell.lower(), cell)
    try:
        return float(cell)
    except (ValueError, TypeError, OverflowError):
        return None


class DecimalCommaCheck:
    """Refuses a table with a cell like 1,234, unless other cells show that commas mark decimals."""

    def __init__(self) -> None:
        self._ambiguous = ""
        self._marks: set[str] = set()

    def observe(self, place: str, cell: Any) -> None:
        """Record the decimal mark that one cell uses, or that it is ambiguous."""
        if isinstance(cell, str) and GROUPED.fullmatch(cell):
            self._ambiguous = self._ambiguous or f"{place} has {cell!r}"
        elif isinstance(cell, str):
            last = max(".,", key=cell.rfind)
            if cell.count(last) == 1:
                self._marks.add(last)

    def check(self) -> None:
        """Raise if an ambiguous cell was seen, and the other cells did not resolve it."""
        if self._ambiguous and self._marks != {","}:
            raise ExpertGateError(
                f"{self._ambiguous}, in which the comma could mark decimals or thousands. "
                "Save the numbers with a decimal point, and no mark for thousands."
            )


def parse_times(cells: Sequence[Any]) -> NDArray[np.float64]:
    """Parse a column of steps as numbers, or as dates in seconds. Unreadable cells become NaN.

    If the order of day and month is ambiguous, the one with the smaller steps between rows is used.
    """
    numbers = np.array(list(map(parse_number, cells)), dtype=float)
    if not np.isnan(numbers[0]):
        return numbers
    candidates = [numbers]
    for date_format in ({"format": "ISO8601"}, {}, {"dayfirst": True}):
        with warnings.catch_warnings(action="ignore"), suppress(ValueError, TypeError):
            dates = pd.to_datetime(pd.Series(cells), utc=True, errors="coerce", **date_format)
            candidates.append((dates - dates.min()).dt.total_seconds().to_numpy())
            if not np.isnan(candidates[1]).any():
                break
    if TIME_OF_DAY.match(str(cells[0])):  # with no date, infer midnights from the order of rows
        candidates = [np.unwrap(seconds, period=DAY) for seconds in candidates]
    return min(
        candidates,
        key=lambda seconds: (np.isnan(seconds).sum(), np.nansum(np.abs(np.diff(seconds)))),
    )
