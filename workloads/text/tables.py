"""Reads tables of texts, with their labels and splits."""

from collections.abc import Iterator
from functools import cached_property, partial
from itertools import repeat
from pathlib import Path
from typing import Any

from workloads.base import Sample
from workloads.classifier.data.columns import (
    LABEL_NAMES,
    NO_LABEL,
    find_split_column,
    label_of,
    same_grouping,
    splits_by_column,
)
from workloads.classifier.data.folders import unlabelled_error
from workloads.classifier.data.options import Options
from workloads.classifier.data.tree import is_unlabelled_name
from workloads.errors import ExpertGateError
from workloads.reading.files import Split
from workloads.reading.objects import is_json
from workloads.reading.tables import (
    JsonTable,
    Parquet,
    ProseSheet,
    Table,
    is_json_lines,
    is_parquet,
    normalise_name,
)
from workloads.spelling import option

ROLES = ("text", "label", "split")
TEXT_NAMES = ("sentence", "utterance", "query", "question", "message", "review", "content", "body")
CLASS_NAMES = ("label text", "label name", *LABEL_NAMES, "intent", "topic", "sentiment", "target")
"""Where several sort the rows alike, the first is used, so names come before numbers."""


def is_tabbed_text(path: Path, options: Options) -> bool:
    """Whether a `.txt` file starts with a table's header, as a spreadsheet saves one."""
    if path.suffix.lower() != ".txt":
        return False
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        names = set(map(normalise_name, file.readline(1 << 16).split("\t")))
    usual = map(normalise_name, ["text", *TEXT_NAMES, *options.columns.values()])
    return len(names) > 1 and not names.isdisjoint(usual)


class TextTable:
    """A table with a column of texts. `split` is the split that its name gives, if any."""

    def __init__(self, source: Path | Table, options: Options, split: Split | None = None) -> None:
        self._options, self._split = options, split
        self._table = _open(source, options) if isinstance(source, Path) else source
        self.path = self._table.path
        if not self._table.names:
            raise ExpertGateError(f"{self.path} is empty. Give it a row for each text.")
        self._text = self._text_column()

    @cached_property
    def splits(self) -> set[Split | None]:
        """The splits that it has rows of."""
        return {*self._row_splits} if self._row_splits else {self._split}

    def inputs(self) -> Iterator[Sample]:
        """Yield every row's text without a label, for prediction."""
        return (text_sample(place, cell) for place, [cell] in self._table.rows([self._text]))

    def samples(self, split: Split | None) -> Iterator[Sample]:
        """Check the labels now, and return a lazy iterator of one split's samples."""
        column = self._label_column()
        labels = self._labels(column)
        left_out = self._unlabelled(set(filter(None, labels)))
        rows = zip(
            self._table.rows([self._text, column]),
            labels,
            self._row_splits or repeat(split),
            strict=False,
        )
        return (
            labelled_sample(place, text, label)
            for (place, (text, cell)), label, own in rows
            if own == split and label not in left_out and (text or cell) not in (None, "")
        )

    @cached_property
    def _row_splits(self) -> list[Split] | None:
        column = find_split_column(self._table, self._options.columns)
        return splits_by_column(self._table, column, self._split)

    def _text_column(self) -> int:
        table, given = self._table, self._options.columns
        if (found := table.find("text", given)) is not None:
            return found
        usual = [at for name in TEXT_NAMES if (at := table.find(name, {})) is not None]
        if len(usual) > 1:
            raise self._ambiguous("text", *usual[:2])
        if not usual:
            raise ExpertGateError(f"{table.missing_column('text')} If it has no header, add one.")
        return usual[0]

    def _label_column(self) -> int:
        table, given = self._table, self._options.columns
        if "label" in given:
            return table.need("label", given)
        usual = [
            at for name in CLASS_NAMES if (at := table.find(name, {})) not in (None, self._text)
        ]
        if not usual:
            raise table.missing_column("label")
        first, *rest = usual
        for other in rest:
            if not same_grouping(self._labels(first), self._labels(other)):
                raise self._ambiguous("label", first, other)
        return first

    def _labels(self, column: int) -> list[str | None]:
        categories = self._table.categories(column)
        return [label_of(_only(cell), categories) for cell in self._table.column(column)]

    def _unlabelled(self, labels: set[str]) -> set[str]:
        """Return the labels to leave out. Raise at one that may mean that a row has none."""
        options = self._options
        left_out = set(filter(options.exclude.match_label, labels))
        for label in sorted(labels - left_out):
            is_marker = is_unlabelled_name(label) or labels == {NO_LABEL}
            if is_marker and not options.as_class.match_label(label):
                raise unlabelled_error(f"such rows of {self.path}", label, options)
        return left_out

    def _ambiguous(self, role: str, *columns: int) -> ExpertGateError:
        names = [self._table.names[at] for at in columns]
        return ExpertGateError(
            f"The {role}s in {self.path} could be the column {' or '.join(map(repr, names))}. "
            f"Choose with {' or '.join(option('columns', {role: name}) for name in names)}."
        )


def text_sample(name: str, value: Any, label: str | None = None) -> Sample:
    """Make a sample of a cell or an item, which is checked only when it is used."""
    return Sample(name, partial(_as_text, value), label)


def labelled_sample(name: str, value: Any, label: str | None) -> Sample:
    """Make a training or test sample. One that lacks a single label fails when it is loaded."""
    if label is None or "\n" in label:
        error = ExpertGateError("It has no usable label. Give it one name, or one whole number.")
        return Sample.failing(name, error)
    return text_sample(name, value, label.strip())


def _as_text(value: Any) -> Any:
    """A program may have taken a text of digits for a number."""
    if isinstance(value, int | float):
        return None if value != value else str(value)  # NaN is a missing value
    return value


def _only(cell: Any) -> Any:
    return cell[0] if isinstance(cell, list) and len(cell) == 1 else cell


def _open(path: Path, options: Options) -> Table:
    if is_json_lines(path) or is_json(path):
        return JsonTable(path)
    if is_parquet(path):
        return Parquet(path)
    return ProseSheet(path, ["text", *options.columns.values()], [*TEXT_NAMES, *CLASS_NAMES])
