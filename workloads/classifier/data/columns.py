"""Finds a table's split column, and reads the values of its label column."""

from collections.abc import Mapping, Sequence
from typing import Any

from workloads.errors import ExpertGateError
from workloads.reading.files import Split, split_named
from workloads.reading.tables import Table, normalise_name

LABEL_NAMES = ("label", "labels", "fine label", "class", "class name", "category", "choice")
SPLIT_COLUMNS = ("subset", "set", "partition", "usage", "data set")
NO_LABEL = "-1"
"""What Hugging Face writes for a sample without a label."""


def find_split_column(table: Table, columns: Mapping[str, str]) -> int | None:
    """Return the split column. One found by its name counts only if its values name a split."""
    if (found := table.find("split", columns, SPLIT_COLUMNS)) is None or "split" in columns:
        return found
    is_label = normalise_name(columns.get("label", "")) == normalise_name(table.names[found])
    return found if not is_label and any(map(split_named, map(str, table.column(found)))) else None


def splits_by_column(table: Table, column: int | None, named: Split | None) -> list[Split] | None:
    """Return each row's split, unless the split that the table is `named` for holds for all."""
    if column is None:
        return None
    split_in = {cell: split_named(cell) for cell in set(map(str, table.column(column)))}
    if named and len(set(split_in.values()) - {None}) < 2:
        return None
    splits = []
    for place, [cell] in table.rows([column]):
        if not (split := split_in[str(cell)]):
            raise ExpertGateError(
                f"{place} is in the split {str(cell)!r}. Write train, validation or test."
            )
        splits.append(split)
    return splits


def label_of(value: Any, categories: Sequence[str] | None = None) -> str | None:
    """Return the class that one value names, if any. A number may index `categories`."""
    if hasattr(value, "item") and not getattr(value, "ndim", 0):  # a NumPy or torch scalar
        value = value.item()
    match value:
        case float() if value.is_integer():
            return label_of(int(value), categories)
        case int() if categories:
            return categories[value] if 0 <= value < len(categories) else None
        case int() | str():
            return str(value) or None
    return None


def same_grouping(one: Sequence[Any], other: Sequence[Any]) -> bool:
    """Whether two columns sort the rows into the same groups."""
    pairs = set(zip(one, other, strict=True))
    return len(pairs) == len(dict(pairs)) == len({second for _, second in pairs})
