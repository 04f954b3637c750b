"""Finds a table's label column, or its one-hot columns, and parses each row's labels."""

import ast
import json
import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from itertools import compress, islice
from typing import Any, NamedTuple

import numpy as np

from workloads.classification.data.annotations import USE_CLASS_FOLDERS
from workloads.classification.data.locator import is_image_reference
from workloads.classifier.data.columns import LABEL_NAMES, label_of, same_grouping
from workloads.classifier.data.multilabel import extending_another, split_combined
from workloads.classifier.data.options import Options
from workloads.errors import ExpertGateError
from workloads.reading.files import words
from workloads.reading.tables import Sheet, Table, normalise_name
from workloads.spelling import option

METADATA_COLUMNS = re.compile(
    r"id|index|unnamed:0|indexlevel0|width|height"
    r"|annotator|annotationid|createdat|updatedat|leadtime|agreement"
)
FREE_TEXT = re.compile(r"text|captions?|description|prompt|notes?|comments?|url|date")
BOXES = re.compile(r"[xy](min|max)|b?box(es)?|objects|segmentation|encodedpixels")
SIZES = re.compile(r"(image|img|file)?(w|h|width|height|size|bytes|channels|format|mode)")
HEADERLESS_BOX = re.compile(r"[^,]+(,\d+(\.\d+)?){4},[^,]+")
"""A row of RetinaNet's CSV: file, x1, y1, x2, y2, class."""
PROBED_ROWS = 100
MIN_ONE_HOT_SHARE = 0.9
"""In a table with other columns too, 0/1 columns are one-hot if this share of rows has one 1."""
MIN_DISTINCT = 10
"""A column with this many values, none of them repeated, holds ids or captions and not classes."""


class NoLabelsError(ExpertGateError):
    """A table lists images, but has no column that is clearly their label."""


class Labels(NamedTuple):
    """The labels of a table's rows, and where they came from."""

    rows: list[list[str]]
    """Each row's labels. A valid row has exactly one."""
    column: str | None = None
    """The label column's name, or None for one-hot columns."""
    joined: Sequence[str] = ()
    """The cells that were split into several labels, although they could be one."""
    notes: Sequence[str] = ()


def read_labels(table: Table, taken: Collection[int | None], options: Options) -> Labels:
    """Find and parse a table's labels. `taken` are the image and split columns."""
    if "label" in options.columns:
        try:
            column = table.need("label", options.columns)
        except ExpertGateError as error:
            raise NoLabelsError(str(error), error.code) from None
        return _from_column(table, column, options)
    free = [at for at, name in enumerate(table.names) if name and at not in taken]
    if table.path.name == "_classes.csv":
        # Roboflow's columns are classes, whatever their names and number.
        return _from_one_hot(table, free)
    usual = (table.find(name, {}) for name in LABEL_NAMES)
    if named := [at for at in usual if at is not None and at in free]:
        return _from_named(table, named, free, options)
    return _from_unnamed(table, free, options)


def check_no_boxes(table: Table, label: str | None = None) -> None:
    """Raise if a table holds boxes or masks. `label` names its class column, if it has one."""
    row = table.example if isinstance(table, Sheet) and not table.has_header else []
    if HEADERLESS_BOX.fullmatch(",".join(row)) and not _are_binary(row[1:5]):
        raise ExpertGateError(
            f"{table.path} is detection data: each row has a box and its class. {USE_CLASS_FOLDERS}"
        )
    if boxes := next((name for name in table.names if BOXES.fullmatch(normalise_name(name))), None):
        raise ExpertGateError(
            f"{table.path} is detection or segmentation data: it has the column {boxes!r}. "
            + USE_CLASS_FOLDERS
            + (f" If each image has just one class, add {column_option(label)}." if label else "")
        )


def possible_labels(table: Table, taken: Collection[int | None]) -> dict[str, list[str]]:
    """Return the cells of each column that could hold classes: one with a few repeated values."""
    columns = {
        name: ["" if cell is None else str(cell) for cell in table.column(at)]
        for at, name in enumerate(table.names)
        if name
        and at not in taken
        and not any(
            kind.fullmatch(normalise_name(name)) for kind in (METADATA_COLUMNS, FREE_TEXT, SIZES)
        )
    }
    return {
        name: cells
        for name, cells in columns.items()
        if 1 < len(set(cells) - {""}) <= len(cells) / 2
    }


def column_option(name: str, role: str = "label") -> str:
    """Spell the option that selects this column, for a message."""
    return option("columns", {role: name})


def _from_named(table: Table, named: list[int], free: list[int], options: Options) -> Labels:
    first, *rest = (_from_column(table, at, options) for at in named)
    for other in rest:
        if not same_grouping(*(list(map(tuple, each.rows)) for each in (first, other))):
            choices = " or ".join(column_option(str(labels.column)) for labels in (first, other))
            raise ExpertGateError(
                f"The labels in {table.path} could be the column {first.column!r} or "
                f"{other.column!r}, which sort the images differently. Choose with {choices}."
            )
    names = (table.names[at] for at in free if at != named[0])
    unused = [name for name in names if not set(words(name)).isdisjoint(LABEL_NAMES)]
    note = (
        f"The labels are those in the column {first.column!r}, not {', '.join(map(repr, unused))}."
    )
    return first._replace(notes=[*first.notes, note]) if unused else first


def _from_unnamed(table: Table, free: list[int], options: Options) -> Labels:
    """With no usual column name, use one-hot columns or the only column that could hold labels."""
    check_no_boxes(table)
    free = [at for at in free if not METADATA_COLUMNS.fullmatch(normalise_name(table.names[at]))]
    head = zip(*(row.cells for row in islice(table.rows(free), PROBED_ROWS)), strict=True)
    flags = [at for at, cells in zip(free, head, strict=False) if _are_binary(cells)]
    free = [
        at for at in free if at in flags or not FREE_TEXT.fullmatch(normalise_name(table.names[at]))
    ]
    if len(flags) > 1:
        labels = _from_one_hot(table, flags)
        if flags == free:
            return labels
        if sum(len(row) == 1 for row in labels.rows) > MIN_ONE_HOT_SHARE * len(labels.rows):
            unused = ", ".join(repr(table.names[at]) for at in free if at not in flags)
            return labels._replace(notes=[f"The labels are the one-hot columns, not {unused}."])
    if len(free) == 1:
        labels = _from_column(table, free[0], options)
        is_filled = sum(map(bool, labels.rows)) > len(labels.rows) / 2
        if is_filled and (len(labels.rows) < MIN_DISTINCT or not are_distinct(labels)):
            return labels
    raise NoLabelsError(
        f"{table.path} has no 'label' column, only {', '.join(map(repr, table.names))}. "
        f"Add one, or name the column of classes with {column_option('NAME')}."
    )


def are_distinct(labels: Labels) -> bool:
    """Whether no two rows have the same label."""
    return len(set(map(tuple, labels.rows))) == len(labels.rows)


def _are_binary(cells: Sequence[Any]) -> bool:
    """Whether most cells are 0 or 1. A few bad cells are reported later, with their rows."""
    filled = [cell for cell in cells if cell not in ("", None)]
    return sum(_as_bool(cell) is not None for cell in filled) > len(filled) / 2


def _as_bool(cell: Any) -> bool | None:
    """Parse 0/1 or true/false, with empty as 0. Return None for anything else."""
    with suppress(ValueError, TypeError):
        return {0.0: False, 1.0: True}.get(float(cell or 0))
    return {"false": False, "true": True}.get(str(cell).lower())


def _from_one_hot(table: Table, columns: list[int]) -> Labels:
    names = [table.names[at] for at in columns]
    rows = (list(map(_as_bool, row.cells)) for row in table.rows(columns))
    return Labels([[] if None in flags else list(compress(names, flags)) for flags in rows])


def _from_column(table: Table, column: int, options: Options) -> Labels:
    name, categories = table.names[column], table.categories(column)
    rows = [_labels_in_cell(place, cell, categories) for place, [cell] in table.rows([column])]
    labels = {label for row in rows for label in row}
    joined = {} if categories else split_combined(labels, are_tags=normalise_name(name) == "tags")
    doubtful = [] if categories or joined else extending_another(labels)
    if list(filter(options.as_class.match_label, [*joined, *doubtful])):
        joined, doubtful = {}, []
    notes = [
        f"{label!r} in the column {name!r} is taken as one class. If it is several labels, "
        "give each image just one."
        for label in doubtful[:1]
    ]
    rows = [[part for label in row for part in joined.get(label, [label])] for row in rows]
    return Labels(rows, name, sorted(joined), notes)


def _labels_in_cell(place: str, cell: Any, categories: list[str] | None) -> list[str]:
    match _parsed(cell):
        case None | "":
            return []
        case {"choices": list(values)} | list(values):
            return [
                label for value in values for label in _labels_in_cell(place, value, categories)
            ]
        case {"taxonomy": list(paths)} if all(isinstance(path, list) for path in paths):
            return ["/".join(map(str, path)) for path in paths]
        case str(text) if "\n" in text:
            raise ExpertGateError(
                f"{place} ends a label that runs over several lines. "
                "Look for a stray quote above it."
            )
        case str() | int() | float() | np.number() as value if not is_image_reference(value):
            return [label] if (label := label_of(value, categories)) else []
    raise ExpertGateError(
        f"{place} is detection or segmentation data: its label is a box or a mask. "
        + USE_CLASS_FOLDERS
    )


def _parsed(cell: Any) -> Any:
    """Parse a list or an object that a CSV holds as text, as Label Studio and pandas write them."""
    if isinstance(cell, str) and cell.startswith(('{"', '["', "[{", "['", "[]")):
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError):
                return parse(cell)
    return cell
