"""Tables of images, or their paths, and labels."""

from collections.abc import Iterator, Mapping
from functools import cached_property, partial
from itertools import islice
from pathlib import Path, PurePosixPath
from typing import Any

from workloads.base import Sample
from workloads.errors import ExpertGateError
from workloads.reading.files import SPLIT_NAMES, Split, children, split_named
from workloads.reading.images import in_cell, names_an_image
from workloads.reading.tables import Parquet, Row, Sheet, Table, is_parquet

USUAL_NAMES = {
    "image": ("img", "path", "image path", "file path", "file paths", "file name", "file"),
    "label": ("labels", "fine label", "class", "class name", "category"),
    "split": ("subset", "set", "partition", "usage", "data set"),
}
PROBED_ROWS = 20


def sheet_of_images(path: Path) -> Sheet:
    return Sheet(path, lambda cells: any(map(names_an_image, cells)))


class Listing:
    def __init__(self, path: Path, columns: Mapping[str, str]) -> None:
        self._table: Table = Parquet(path) if is_parquet(path) else sheet_of_images(path)
        self._given = columns
        if not self._table.names:
            raise ExpertGateError(
                f"{path} names no image file in its first lines. "
                "Give each row an image's path, with its extension."
            )

    def splits(self) -> set[Split]:
        """Those that its rows are sorted into, by a column or by their paths' folders."""
        if self._split is not None:
            return set(map(_split, self._table.rows([self._split])))
        if not isinstance(self._table, Sheet):
            return set()
        found = {_folders_split(row.cells[0]) for row in self._table.rows([self._image])}
        return set() if None in found or len(found) < 2 else set(filter(None, found))

    def labelled(self, split: Split | None = None) -> Iterator[Sample]:
        categories = self._table.categories(self._label)
        sorter = self._image if self._split is None else self._split
        for place, (image, label, part) in self._table.rows([self._image, self._label, sorter]):
            if split and split != (
                _folders_split(part) if self._split is None else _split(Row(place, [part]))
            ):
                continue
            yield self._sample(place, image, _label(place, label, categories))

    def inputs(self) -> Iterator[Sample]:
        for place, [image] in self._table.rows([self._image]):
            yield self._sample(place, image)

    def _sample(self, place: str, cell: Any, label: str | None = None) -> Sample:
        is_path = isinstance(self._table, Sheet) and cell
        name = str(self._folder / _posix(cell)) if is_path else place
        return Sample(name, partial(in_cell, cell, self._folder), label)

    def _find(self, role: str) -> int | None:
        return self._table.find(role, self._given, USUAL_NAMES[role])

    @cached_property
    def _image(self) -> int:
        if (found := self._find("image")) is not None:
            return found
        example = self._table.example if isinstance(self._table, Sheet) else []
        likely = [place for place, cell in enumerate(example) if names_an_image(cell)]
        if len(likely) != 1 or likely[0] >= len(self._table.names):
            raise self._table.lacks("image")
        return likely[0]

    @cached_property
    def _label(self) -> int:
        if (found := self._find("label")) is not None:
            return found
        taken = (self._image, self._split)
        others = [at for at, name in enumerate(self._table.names) if name and at not in taken]
        if len(others) != 1:
            raise self._table.lacks("label")
        return others[0]

    @cached_property
    def _split(self) -> int | None:
        """A column with such a name may be about something else, unless the user gave it."""
        if (found := self._find("split")) is None or "split" in self._given:
            return found
        values = (str(row.cells[0]) for row in self._table.rows([found]))
        is_label = found == self._find("label")
        return found if not is_label and any(map(split_named, values)) else None

    @cached_property
    def _folder(self) -> Path:
        """Where relative paths start: beside the table or, failing that, one step from there."""
        own = self._table.path.parent
        if not isinstance(self._table, Sheet):
            return own
        paths = [_posix(r.cells[0]) for r in islice(self._table.rows([self._image]), PROBED_ROWS)]
        near = [own, *filter(Path.is_dir, children(own)), own.absolute().parent]
        found = [folder for folder in near if any((folder / path).is_file() for path in paths)]
        if not found or found[0] == own:
            return own
        split = split_named(self._table.path.stem)
        first, *rest = [f for f in found if split and split_named(f.name) == split] or found
        if rest:
            raise ExpertGateError(
                f"The files that {self._table.path} names could be in {first} or in {rest[0]}. "
                "Start each path from the table's own folder."
            )
        return first


def _split(row: Row) -> Split:
    if not (split := split_named(str(row.cells[0]))):
        raise ExpertGateError(
            f"{row.place} is in the split {row.cells[0]!r}. Write train, validation or test."
        )
    return split


def _folders_split(path: str) -> Split | None:
    folders = PurePosixPath(_posix(path).lower()).parent.parts
    return next((SPLIT_NAMES[name] for name in reversed(folders) if name in SPLIT_NAMES), None)


def _label(place: str, value: Any, categories: list[str] | None) -> str:
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if categories and isinstance(value, int):
        value = categories[value] if 0 <= value < len(categories) else None
    if not isinstance(value, str | int) or value == "":
        raise ExpertGateError(
            f"{place} has no usable label. "
            "Give every row one class name or number, or drop the row."
        )
    if "\n" in str(value):
        raise ExpertGateError(
            f"{place} ends a label that runs over several lines. Look for a stray quote above it."
        )
    return str(value)


def _posix(path: str) -> str:
    return path.replace("\\", "/")
