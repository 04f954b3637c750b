"""Reads tables that are in memory: DataFrames, Hugging Face datasets and lists of dictionaries.

Each is recognised by its methods, so that `datasets` need not be installed.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from workloads.errors import ExpertGateError
from workloads.reading.files import Split, split_named
from workloads.reading.tables import Row, Table


class Frame(Table):
    """A pandas DataFrame. A missing value is None."""

    def __init__(self, frame: Any, name: str) -> None:
        self._frame, self.path = frame, Path(name)
        self.names = list(map(str, frame.columns))

    def rows(self, columns: Sequence[int]) -> Iterator[Row]:
        """Yield each row, named by its position."""
        cells = self._frame.iloc[:, list(columns)].astype(object)
        for number, row in enumerate(cells.where(cells.notna(), None).to_numpy()):
            yield Row(f"{self.path}#{number}", list(row))


class HuggingFaceTable(Table):
    """A `datasets.Dataset`, read as it is stored: an image is its bytes or its path."""

    def __init__(self, dataset: Any, name: str) -> None:
        self._dataset, self.path = dataset, Path(name)
        self.names = list(dataset.column_names)

    def rows(self, columns: Sequence[int]) -> Iterator[Row]:
        """Yield each row, named by its position."""
        names = [self.names[column] for column in columns]
        batches = self._dataset.with_format("arrow").iter(32)
        for number, row in enumerate(r for each in batches for r in each.select(names).to_pylist()):
            yield Row(f"{self.path}#{number}", [row[name] for name in names])

    def categories(self, column: int) -> list[str] | None:
        """Return the names of a `ClassLabel` column."""
        return getattr(self._dataset.features[self.names[column]], "names", None)


def tables_in(source: Any) -> dict[Split | None, Table]:
    """Return the table that an object is, or those of its splits. Empty if it is no table."""
    if table := _as_table(source):
        return {None: table}
    if not isinstance(source, Mapping):
        return {}
    tables: dict[Split | None, Table] = {}
    for name, part in source.items():
        if not (table := _as_table(part, str(name))):
            return {}
        if not (split := split_named(str(name))) or split in tables:
            raise ExpertGateError(
                f"The part {name!r} is not the one train, validation or test split. "
                "Rename it, or leave it out."
            )
        tables[split] = table
    return tables


def as_pairs(source: Any) -> Any:
    """Zip (inputs, labels), as scikit-learn takes them, into pairs. Return all else as it is."""
    if not (isinstance(source, tuple) and len(source) == 2):
        return source
    if not all(_is_column(part) for part in source):
        return source
    inputs, labels = source
    if np.ndim(next(iter(labels), 0)):  # two inputs, or two lists of them
        return source
    if len(inputs) != len(labels):
        raise ExpertGateError(
            f"There are {len(inputs):,} inputs and {len(labels):,} labels. Give each input one."
        )
    return list(zip(inputs, labels, strict=True))


def _is_column(part: Any) -> bool:
    return isinstance(part, Collection) and not isinstance(part, str | bytes | tuple | Mapping)


def _as_table(source: Any, name: str = "") -> Table | None:
    if hasattr(source, "iloc") and hasattr(source, "columns"):
        return Frame(source, name or "DataFrame")
    if hasattr(source, "features") and hasattr(source, "num_rows"):
        return HuggingFaceTable(source, name or "Dataset")
    if isinstance(source, list) and source and all(isinstance(row, Mapping) for row in source):
        import pandas  # slow to import, and seldom wanted

        return Frame(pandas.DataFrame(source, dtype=object), name or "list")
    return None
