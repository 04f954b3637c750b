"""Numbers and times, as tables spell them."""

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


def number(cell: Any) -> float | None:
    """None for text, and NaN for nothing."""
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


class Commas:
    """Watches a table for 1,234, which is ambiguous unless another cell shows the decimal mark."""

    def __init__(self) -> None:
        self._doubtful = ""
        self._marks: set[str] = set()

    def see(self, place: str, cell: Any) -> None:
        if isinstance(cell, str) and GROUPED.fullmatch(cell):
            self._doubtful = self._doubtful or f"{place} has {cell!r}"
        elif isinstance(cell, str):
            last = max(".,", key=cell.rfind)
            if cell.count(last) == 1:
                self._marks.add(last)

    def check(self) -> None:
        if self._doubtful and self._marks != {","}:
            raise ExpertGateError(
                f"{self._doubtful}, in which the comma could mark decimals or thousands. "
                "Save the numbers with a decimal point, and no mark for thousands."
            )


def times(cells: Sequence[Any]) -> NDArray[np.float64]:
    """Numbers, or dates in seconds, NaN where neither.

    Where day and month could be either way round, the way that gives the steadier steps is taken.
    """
    numbers = np.array(list(map(number, cells)), dtype=float)
    if not np.isnan(numbers[0]):
        return numbers
    readings = [numbers]
    for spelling in ({"format": "ISO8601"}, {}, {"dayfirst": True}):
        with warnings.catch_warnings(action="ignore"), suppress(ValueError, TypeError):
            dates = pd.to_datetime(pd.Series(cells), utc=True, errors="coerce", **spelling)
            readings.append((dates - dates.min()).dt.total_seconds().to_numpy())
            if not np.isnan(readings[1]).any():
                break
    if TIME_OF_DAY.match(str(cells[0])):  # with no date, only the order of rows shows a midnight
        readings = [np.unwrap(own, period=DAY) for own in readings]
    return min(readings, key=lambda own: (np.isnan(own).sum(), np.nansum(np.abs(np.diff(own)))))
