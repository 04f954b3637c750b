"""Tables with named columns, in Parquet, JSON or CSV, read a little at a time."""

import csv
import io
import json
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import IO, Any, NamedTuple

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

    def column(self, column: int) -> Iterator[Any]:
        """One column's cells."""
        return (row.cells[0] for row in self.rows([column]))

    def categories(self, column: int) -> list[str] | None:
        """The names that a column's integers stand for."""
        return None

    def find(self, role: str, given: Mapping[str, str], usual: Iterable[str] = ()) -> int | None:
        """The column that the user gave for a role, or else the first with a usual name."""
        names = list(map(plain, self.names))
        for name in [given[role]] if role in given else [role, *usual]:
            if self.names.count(name) == 1:
                return self.names.index(name)
            if names.count(plain(name)) > 1:
                raise ExpertGateError(f"{self.path} has two columns named {name!r}. Rename one.")
            if plain(name) in names:
                return names.index(plain(name))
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
        match feature:
            case {"names": [*names]} | {"feature": {"names": [*names]}} | [{"names": [*names]}]:
                return names
        return None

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


class JsonTable(Table):
    """JSON Lines, or a `.json` file that holds a list of objects. Each key is a column."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.names = list(dict.fromkeys(key for _, record in self._records() for key in record))

    def rows(self, columns: Sequence[int]) -> Iterator[Row]:
        names = [self.names[column] for column in columns]
        return (Row(place, list(map(record.get, names))) for place, record in self._records())

    def _records(self) -> Iterator[tuple[str, dict[str, Any]]]:
        for place, value in self._values():
            if not isinstance(value, dict):
                raise ExpertGateError(f"{place} is not a JSON object. Write one for each row.")
            yield place, value

    def _values(self) -> Iterator[tuple[str, Any]]:
        place = str(self.path)
        try:
            with self.path.open(encoding="utf-8-sig") as file:
                if is_json_lines(self.path):
                    for number, line in enumerate(file, 1):
                        place = f"{self.path}, line {number}"
                        if line.strip():
                            yield place, json.loads(line)
                elif isinstance(values := json.load(file), list):
                    yield from ((f"{place}#{at}", value) for at, value in enumerate(values))
                else:
                    raise ExpertGateError(f"{place} is not a list. Write a list of JSON objects.")
        except UnicodeDecodeError:
            raise ExpertGateError(f"{self.path} is not UTF-8. Save it as UTF-8.") from None
        except (ValueError, RecursionError, OSError) as error:
            raise ExpertGateError(
                f"{place} cannot be read as JSON ({first_line(error)}). Mend it."
            ) from None


class Sheet(Table):
    """CSV or TSV, with every cell as text.

    `is_data` recognises a sound row. The header is one of the lines above the first such row,
    by preference one that has some of the `expected` column names.
    """

    def __init__(
        self,
        source: Path | bytes,
        is_data: Callable[[list[str]], bool],
        expected: Iterable[str] = (),
    ) -> None:
        names = set(map(plain, expected))
        self._source = source
        self.path = source if isinstance(source, Path) else Path("The input")
        with self._opened() as file:
            head = list(islice(file, HEAD_LINES))
            layouts = {s: _layout(list(_lines(head, s)), is_data, names) for s in SEPARATORS}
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
    def _opened(self) -> Iterator[IO[str]]:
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


def is_json_lines(path: Path) -> bool:
    return path.suffix.lower() in (".jsonl", ".ndjson") and not path.is_dir()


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
    """The first line that may hold a row."""
    header: list[str]
    example: list[str]
    above_header: list[str]

    @property
    def merit(self) -> tuple[bool, int]:
        """A wrong separator may part the data too, as a decimal comma does, but not its header."""
        return 2 <= self.width <= len(self.header), self.width


def _layout(
    lines: list[tuple[int, list[str]]],
    is_data: Callable[[list[str]], bool],
    expected: Collection[str],
) -> _Layout:
    """Sorts the lines above the first sound row into titles, the header and faulty rows."""
    if not (data := [(line, cells) for line, cells in lines if is_data(cells)]):
        return _Layout(0, 0, [], [], [])
    start, example = data[0]
    width = _filled(example)
    above = {line: cells for line, cells in lines if line < start}
    values = {(column, cell) for _, cells in data for column, cell in enumerate(cells) if cell}

    def shares_a_value(cells: list[str]) -> bool:
        return not values.isdisjoint(enumerate(cells))

    headers = []
    for line, cells in above.items():
        is_wide, named = _filled(cells) >= min(2, width), sum(plain(c) in expected for c in cells)
        if named or (is_wide and not shares_a_value(cells)):
            headers.append((is_wide, named, min(_filled(cells), width), line))
    if not headers:
        faulty = (line for line, cells in above.items() if shares_a_value(cells) or not cells[0])
        return _Layout(width, next(faulty, start), [], example, [])
    header = max(headers)[-1]
    titles = [cells for line, cells in above.items() if line < header]
    return _Layout(width, header + 1, above[header], example, titles[-1] if titles else [])


def _lines(text: Iterable[str], separator: str) -> Iterator[tuple[int, list[str]]]:
    """Those that hold anything, with their numbers."""
    reader = csv.reader(text, delimiter=separator, skipinitialspace=True)
    for cells in reader:
        if any(cells := [cell.strip() for cell in cells]):
            yield reader.line_num, cells


def _filled(cells: list[str]) -> int:
    return sum(map(bool, cells))


def plain(name: str) -> str:
    """A name without its letter case and word separators, for comparing."""
    return re.sub(r"[\s_-]", "", name).casefold()
