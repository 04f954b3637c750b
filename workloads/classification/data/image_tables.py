"""Reads tables that list images, by path or as bytes, with their labels and splits."""

import os
from collections.abc import Iterator, Sequence
from functools import cache, cached_property, partial
from itertools import islice, repeat
from pathlib import Path
from typing import Any, NamedTuple

from workloads.base import Sample
from workloads.classification.data.labels import (
    Labels,
    NoLabelsError,
    are_distinct,
    check_no_boxes,
    possible_labels,
    read_labels,
)
from workloads.classification.data.locator import Locator, is_image_reference
from workloads.classifier.data.columns import (
    LABEL_NAMES,
    NO_LABEL,
    find_split_column,
    splits_by_column,
)
from workloads.classifier.data.folders import file_sample, unlabelled_error
from workloads.classifier.data.options import Options
from workloads.classifier.data.tree import is_unlabelled_name
from workloads.errors import ExpertGateError
from workloads.reading.files import Split, split_of, words
from workloads.reading.images import in_cell
from workloads.reading.tables import (
    JsonTable,
    Parquet,
    Sheet,
    Table,
    is_parquet,
    is_sheet,
)
from workloads.spelling import option

ROLES = ("image", "label", "split")
IMAGE_NAMES = ("img", "path", "image path", "file path", "file paths", "file name", "file")
ID_WORDS = ("image", "img", "file", "photo", "id", "name")
"""Words in the name of a column of ids, the likeliest first."""
PROBED_ROWS = 20
MAX_REPORTED_ROWS = 5


class UnrelatedTableError(ExpertGateError):
    """A table lists no images."""


class LabelledRow(NamedTuple):
    """A row's file, labels and split. Embedded image bytes are not kept."""

    place: str
    file: Path | None
    """None if the table holds the image itself, or the cell is empty."""
    labels: list[str]
    split: Split | None


def text_hint() -> str:
    """Write the advice for data that has no images, and may be texts."""
    return f"Texts need a store that is created with {option('workload', 'text')}."


class ImageTable:
    """A table with a column of images. `split` is the split that its path names, if any."""

    def __init__(
        self, source: Path | Table, options: Options, locator: Locator, split: Split | None = None
    ) -> None:
        self.path, self.split = source if isinstance(source, Path) else source.path, split
        self._options, self._locator = options, locator
        self._table = self._open() if isinstance(source, Path) else source
        self._image = self._image_column()
        self.image_column = self._table.names[self._image]
        first = next(filter(_is_filled, self._table.column(self._image)), None)
        self.holds_images = first is not None and not _reference(first)
        """Whether the cells are images, not references to files."""
        if not self.holds_images and not any(map(self._is_reference, self._references)):
            raise self._no_images_error()

    @cached_property
    def labels(self) -> Labels:
        """Each row's labels. Raises if there is no label column, or the table holds boxes."""
        labels = read_labels(self._table, (self._image, self._split_column), self._options)
        if not self.holds_images and "label" not in self._options.columns:
            check_no_boxes(self._table, labels.column)
        return labels

    def possible_labels(self) -> dict[str, dict[Path, str]]:
        """Map each column that could hold classes to its value for each file."""
        columns = possible_labels(self._table, (self._image, self._split_column))
        return {
            name: {
                file: cell for file, cell in zip(self._files, cells, strict=True) if file and cell
            }
            for name, cells in columns.items()
        }

    def check_labelled(self) -> None:
        """Raise if no row has a label, or if the table is only a list of class ids and names."""
        if not any((labels := self.labels).rows):
            raise NoLabelsError(f"No row of {self.path} has a label. Give each one a label.")
        are_numbers = not self.holds_images and all(map(str.isdigit, self._references))
        if are_numbers and len(labels.rows) > 1 and are_distinct(labels):
            raise UnrelatedTableError(
                f"{self.path} looks like a list of classes. Add a table of paths and labels."
            )

    @cached_property
    def entries(self) -> list[LabelledRow]:
        """The rows, without those whose files `exclude` matches."""
        labels = self.labels.rows
        places = [row.place for row in self._table.rows([])]
        files = [None] * len(places) if self.holds_images else self._files
        splits = self._splits(places, files)
        entries = map(LabelledRow._make, zip(places, files, labels, splits, strict=True))
        return [row for row in entries if not (row.file and self._options.excludes(row.file))]

    def inputs(self) -> Iterator[Sample]:
        """Yield every row's image without a label, for prediction."""
        self.check_found()
        files = repeat(None) if self.holds_images else self._files
        for file, (place, [cell]) in zip(files, self._table.rows([self._image]), strict=False):
            if not (file and self._options.excludes(file)):
                yield self._sample(place, file, cell)

    def samples(self, entries: dict[str, LabelledRow]) -> Iterator[Sample]:
        """Yield a sample for each row in `entries`, which is keyed by `LabelledRow.place`."""
        for place, [cell] in self._table.rows([self._image]):
            if entry := entries.get(place):
                if problem := _label_problem(entry):
                    yield Sample.failing(place, ExpertGateError(f"This row {problem}."))
                else:
                    yield self._sample(place, entry.file, cell, entry.labels[0])

    def check_found(self) -> None:
        """Raise if none of the table's files exists, which skipping unreadable rows cannot fix."""
        if not self.holds_images and not any(map(os.path.exists, filter(None, self._files))):
            raise ExpertGateError(
                f"None of the images that {self.path} names can be found, such as "
                f"{next(filter(None, self._references))!r}. Put them on this machine, as a URL is "
                f"never fetched, and name their folder with {option('images', 'DIR')}."
            )

    def _sample(self, place: str, file: Path | None, cell: Any, label: str | None = None) -> Sample:
        if file:
            return file_sample(file, label)
        return Sample(place, partial(in_cell, cell, self.path.parent), label)

    def _open(self) -> Table:
        if not is_sheet(self.path):
            return Parquet(self.path) if is_parquet(self.path) else JsonTable(self.path)
        expected = ["image", "id", *IMAGE_NAMES, *LABEL_NAMES, *self._options.columns.values()]
        sheet = Sheet(self.path, lambda cells: any(map(is_image_reference, cells)), expected)
        if not sheet.names:
            sheet = Sheet(
                self.path, lambda cells: any(map(self._locator.has_file, cells)), expected
            )
        return sheet

    def _image_column(self) -> int:
        table = self._table
        if not table.names:
            raise self._no_images_error()
        if (found := table.find("image", self._options.columns, IMAGE_NAMES)) is not None:
            return found
        head = [row.cells for row in islice(table.rows(range(len(table.names))), PROBED_ROWS)]
        columns = dict(enumerate(zip(*head, strict=True)))
        if paths := [at for at, cells in columns.items() if any(map(is_image_reference, cells))]:
            if len(paths) > 1:
                raise table.missing_column("image")
            return paths[0]
        ids = [at for word in ID_WORDS for at in columns if word in words(table.names[at])]
        for at in [0] if isinstance(table, Sheet) and not table.has_header else ids:
            if any(self._locator.has_file(_reference(cell)) for cell in columns[at]):
                return at
        raise UnrelatedTableError(f"{table.missing_column('image')} {text_hint()}")

    def _is_reference(self, reference: str) -> bool:
        return is_image_reference(reference) or self._locator.has_file(reference)

    def _no_images_error(self) -> UnrelatedTableError:
        return UnrelatedTableError(
            f"{self.path} names no image file in its first lines. Give each row an image's path "
            f"or, if the rows have ids, name the images' folder with {option('images', 'DIR')}. "
            + text_hint()
        )

    @cached_property
    def _references(self) -> list[str]:
        return list(map(_reference, self._table.column(self._image)))

    @cached_property
    def _files(self) -> list[Path | None]:
        return self._locator.locate(self.path, self._references)

    @cached_property
    def _split_column(self) -> int | None:
        return find_split_column(self._table, self._options.columns)

    def _splits(self, places: list[str], files: Sequence[Path | None]) -> Sequence[Split | None]:
        """Take each row's split from the split column, the table's name, or the image's folders."""
        if named := splits_by_column(self._table, self._split_column, self.split):
            return named
        if self.split is None:
            splits = _splits_by_folder(files, self.labels.rows)
            if len(set(splits) - {None}) > 1:
                for place, file, split in zip(places, files, splits, strict=True):
                    if file and not split and file.exists() and not self._options.excludes(file):
                        raise ExpertGateError(
                            f"{place} names an image in no split's folder, though other rows do. "
                            "Add a column 'split' that says train, validation or test."
                        )
                return [split or "train" for split in splits]  # keeps bad rows, to report them
        return [self.split] * len(places)


def read_tables(
    tables: Sequence[ImageTable], split: Split | None, options: Options
) -> Iterator[Sample]:
    """Validate one split's labels now, and return a lazy iterator with each image once."""
    entries = _without_unlabelled(merged_entries(tables, split), options)
    for table in tables:
        table.check_found()
    if not options.skip_unreadable:
        _check_labels(entries, tables, options)
    by_place = {entry.place: entry for entry in entries}
    return (sample for table in tables for sample in table.samples(by_place))


def merged_entries(tables: Sequence[ImageTable], split: Split | None) -> list[LabelledRow]:
    """Return one split's rows, merging those for the same image and pooling their labels."""
    merged: dict[Path | str, LabelledRow] = {}
    for entry in (row for table in tables for row in table.entries if row.split == split):
        first = merged.setdefault(key := entry.file or entry.place, entry)
        if first is not entry:
            merged[key] = first._replace(labels=list(dict.fromkeys(first.labels + entry.labels)))
    return list(merged.values())


def _without_unlabelled(entries: list[LabelledRow], options: Options) -> list[LabelledRow]:
    labels = sorted({label for entry in entries for label in entry.labels})
    others = [label for label in labels if label != NO_LABEL]
    is_marker = all(map(str.isdigit, others)) and others != ["1"]  # -1 and 1 are two classes
    for label in (name for name in labels if name == NO_LABEL or is_unlabelled_name(name)):
        if options.exclude.match_label(label):
            entries = [entry for entry in entries if entry.labels != [label]]
        elif not options.as_class.match_label(label) and (label != NO_LABEL or is_marker):
            place = next(entry.place for entry in entries if label in entry.labels)
            if not others:
                raise ExpertGateError(
                    f"The split of {place} is unlabelled: its only label is {label}. Give its rows "
                    "labels, or leave its table out. If that is a class, add "
                    f"{options.as_class.spell([label])}."
                )
            raise unlabelled_error(f"rows such as {place}", label, options)
    return entries


def _check_labels(
    entries: list[LabelledRow], tables: Sequence[ImageTable], options: Options
) -> None:
    if invalid := [entry for entry in entries if _label_problem(entry)]:
        lines = [f"{entry.place} {_label_problem(entry)}." for entry in invalid[:MAX_REPORTED_ROWS]]
        if len(invalid) > MAX_REPORTED_ROWS:
            lines.append(f"And {len(invalid) - MAX_REPORTED_ROWS:,} more.")
        lines.append(
            "Give each image one label, or drop its rows. "
            f"To learn from the rest, add {option('skip_unreadable', True)}."
        )
        if cell := next((cell for table in tables for cell in table.labels.joined), None):
            lines.append(f"If {cell!r} is one class, add {options.as_class.spell([cell])}.")
        raise ExpertGateError("\n".join(lines))


def _label_problem(entry: LabelledRow) -> str | None:
    if len(entry.labels) > 1:
        image = entry.file.name if entry.file else "its image"
        return f"lists {image}, which has several labels: {', '.join(map(repr, entry.labels))}"
    return None if entry.labels else "has no usable label"


def _splits_by_folder(files: Sequence[Path | None], labels: list[list[str]]) -> list[Split | None]:
    """Take each file's split from its outermost split-named folder below the common prefix."""
    folders = {file.parent.absolute() for file in files if file}
    shared = len(Path(os.path.commonpath(folders)).parts) if folders else 0

    @cache
    def split_at(folder: Path, *own_labels: str) -> Split | None:
        names = folder.absolute().parts[shared:]
        return split_of(Path(*(names[:-1] if folder.name in own_labels else names)))

    pairs = zip(files, labels, strict=True)
    return [split_at(file.parent, *names) if file else None for file, names in pairs]


def _is_filled(cell: Any) -> bool:
    return hasattr(cell, "shape") or bool(cell)


def _reference(cell: Any) -> str:
    """Return the path, URL or id in a cell. Empty if it holds image bytes, or nothing."""
    if isinstance(cell, dict):
        cell = None if cell.get("bytes") else cell.get("path")
    return str(cell) if isinstance(cell, str | int | Path) else ""
