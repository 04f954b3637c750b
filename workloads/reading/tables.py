"""Tables with named columns, in Parquet or as a spreadsheet saves them, read a little at a time."""

import csv
import io
import json
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from workloads.errors import ExpertGateError, first_line

SEPARATORS = ",\t;|"
HEAD_LINES = 100
"""The data must begin within so many lines."""


class Row(NamedTuple):
    place: str
    """For a message."""
    cells: list[Any]


class Table(ABC):
    path: Path
    names: list[str]

    @abstractmethod
    def rows(self, columns: Sequence[int]) -> Iterator[Row]: ...

    def categories(self, column: int) -> list[str] | None:
        """The names that a column's integers stand for."""
        return None

    def find(self, role: str, given: Mapping[str, str], usual: Iterable[str] = ()) -> int | None:
        """The column that the user gave for a role, or else the first with a usual name."""
        plain = list(map(_plain, self.names))
        for name in [given[role]] if role in given else [role, *usual]:
            if self.names.count(name) == 1:
                return self.names.index(name)
            if plain.count(_plain(name)) > 1:
                raise ExpertGateError(f"{self.path} has two columns named {name!r}. Rename one.")
            if _plain(name) in plain:
                return plain.index(_plain(name))
        if role in given:
            raise self.lacks(role, given[role])
        return None

    def need(self, role: str, given: Mapping[str, str], usual: Iterable[str] = ()) -> int:
        if (found := self.find(role, given, usual)) is None:
            raise self.lacks(role)
        return found

    def lacks(self, role: str, name: str | None = None) -> ExpertGateError:
        return ExpertGateError(
            f"{self.path} has no {name or role!r} column, only {', '.join(map(repr, self.names))}. "
            f"Name the right one with --column {role}=NAME."
        )


class Parquet(Table):
    def __init__(self, path: Path) -> None:
        self.path = path
        with self._opened() as file:
            self._schema = file.schema_arrow
        self.names = self._schema.names

    def rows(self, columns: Sequence[int]) -> Iterator[Row]:
        names = [self.names[column] for column in columns]
        with self._opened() as file:
            batches = file.iter_batches(32, columns=names)
            for number, row in enumerate(row for batch in batches for row in batch.to_pylist()):
                yield Row(f"{self.path}#{number}", [row[name] for name in names])

    def categories(self, column: int) -> list[str] | None:
        try:
            metadata = json.loads((self._schema.metadata or {}).get(b"huggingface", "{}"))
            feature = metadata.get("info", {}).get("features", {}).get(self.names[column])
        except (ValueError, AttributeError):
            raise ExpertGateError(
                f"The Hugging Face metadata of {self.path} is damaged. Write the file again."
            ) from None
        return feature.get("names") if isinstance(feature, dict) else None

    @contextmanager
    def _opened(self) -> Iterator[pq.ParquetFile]:
        try:
            # Without a buffer size, a whole row group is read at once.
            with pq.ParquetFile(self.path, buffer_size=1 << 20, pre_buffer=False) as file:
                yield file
        except (pa.ArrowException, OSError) as error:
            raise ExpertGateError(
                f"{self.path} cannot be read as Parquet ({first_line(error)}). "
                "Replace it with a sound copy."
            ) from None


class Sheet(Table):
    """CSV or TSV, with every cell as text. Its header is the last line before the data."""

    def __init__(self, source: Path | bytes, is_data: Callable[[list[str]], bool]) -> None:
        self._source = source
        self.path = source if isinstance(source, Path) else Path("The input")
        with self._opened() as file:
            head = list(islice(file, HEAD_LINES))
            layouts = {each: _layout(_lines(head, each), is_data) for each in SEPARATORS}
        self._separator = max(layouts, key=lambda each: layouts[each].merit)
        _, self._start, header, self.example, self.above_header = layouts[self._separator]
        self.names = header or [str(place + 1) for place in range(len(self.example))]
        self.has_header = bool(header)

    def rows(self, columns: Sequence[int]) -> Iterator[Row]:
        width = len(self.names)
        with self._opened() as file:
            for line, cells in _lines(file, self._separator):
                if line < self._start or cells == self.names:
                    continue
                place = f"{self.path}, line {line}"
                if any(cells[width:]):
                    raise ExpertGateError(
                        f"{place} has more cells than the {width} columns. "
                        f"Put quotes round any value that holds a {self._separator!r}."
                    )
                yield Row(place, [cells[at] if at < len(cells) else "" for at in columns])

    @contextmanager
    def _opened(self) -> Iterator[Iterable[str]]:
        try:
            source = self._source
            raw = source.open("rb") if isinstance(source, Path) else io.BytesIO(source)
            with io.TextIOWrapper(raw, "utf-8-sig", newline="") as file:
                yield file
        except UnicodeDecodeError:
            raise ExpertGateError(f'{self.path} is not UTF-8. Save it as "CSV UTF-8".') from None
        except (csv.Error, OSError) as error:
            raise ExpertGateError(
                f"{self.path} cannot be read as a table ({first_line(error)}). "
                "Check it for a quote that is not closed."
            ) from None


def is_parquet(path: Path) -> bool:
    return path.suffix.lower() == ".parquet" and not path.is_dir()


def is_sheet(path: Path) -> bool:
    return path.suffix.lower() in (".csv", ".tsv", ".tab") and not path.is_dir()


def is_table(path: Path) -> bool:
    return is_parquet(path) or is_sheet(path)


def check_roles(given: Mapping[str, str], roles: Sequence[str]) -> None:
    if unknown := [role for role in given if role not in roles]:
        raise ExpertGateError(
            f"No column plays the role {unknown[0]!r}. The roles are: {', '.join(roles)}."
        )


class _Layout(NamedTuple):
    width: int
    start: int
    """The line of the first data."""
    header: list[str]
    example: list[str]
    above_header: list[str]

    @property
    def merit(self) -> tuple[bool, int]:
        """A wrong separator may part the data too, as a decimal comma does, but not its header."""
        return 2 <= self.width <= len(self.header), self.width


def _layout(lines: Iterable[tuple[int, list[str]]], is_data: Callable[..., bool]) -> _Layout:
    above: list[str] = []
    higher: list[str] = []
    for line, cells in lines:
        if is_data(cells):
            is_title = _filled(above) < min(2, _filled(cells))
            return _Layout(_filled(cells), line, [] if is_title else above, cells, higher)
        higher, above = above, cells
    return _Layout(0, 0, [], [], [])


def _lines(text: Iterable[str], separator: str) -> Iterator[tuple[int, list[str]]]:
    """Those that hold anything, with their numbers."""
    reader = csv.reader(text, delimiter=separator, skipinitialspace=True)
    for cells in reader:
        if any(cells := [cell.strip() for cell in cells]):
            yield reader.line_num, cells


def _filled(cells: list[str]) -> int:
    return sum(map(bool, cells))


def _plain(name: str) -> str:
    return re.sub(r"[\s_-]", "", name).casefold()
