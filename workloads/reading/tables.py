"""Streams the rows of Parquet, JSON, CSV and TSV tables through one interface."""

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
from workloads.reading.objects import is_json
from workloads.spelling import option

SEPARATORS = ",\t;|"
HEAD_LINES = 100
"""The data must begin within so many lines."""
NO_SEPARATOR = "\x1f"
"""For a table of one column, whose cells may hold any real separator without quotes."""

csv.field_size_limit(16 << 20)  # in a ProseSheet, a cell may be a whole document


class Row(NamedTuple):
    """The requested cells of one row, and its location."""

    place: str
    """The file and line or row number, for messages."""
    cells: list[Any]


class Table(ABC):
    """A file of rows, with the column names in `names`. Columns are addressed by index."""

    path: Path
    names: list[str]

    @abstractmethod
    def rows(self, columns: Sequence[int]) -> Iterator[Row]:
        """Yield each row, with only the cells of these columns."""

    def column(self, column: int) -> Iterator[Any]:
        """Yield one column's cells."""
        return (row.cells[0] for row in self.rows([column]))

    def categories(self, column: int) -> list[str] | None:
        """Return the class names that a column's integers stand for, if the file records them."""
        return None

    def find(self, role: str, given: Mapping[str, str], usual: Iterable[str] = ()) -> int | None:
        """Return the column that `given` names for a role, else the first with a usual name."""
        names = list(map(normalise_name, self.names))
        for name in [given[role]] if role in given else [role, *usual]:
            if self.names.count(name) == 1:
                return self.names.index(name)
            if names.count(normalise_name(name)) > 1:
                raise ExpertGateError(f"{self.path} has two columns named {name!r}. Rename one.")
            if normalise_name(name) in names:
                return names.index(normalise_name(name))
        if role in given:
            raise self.missing_column(role, given[role])
        return None

    def need(self, role: str, given: Mapping[str, str], usual: Iterable[str] = ()) -> int:
        """Like `find`, but raise if there is no such column."""
        if (found := self.find(role, given, usual)) is None:
            raise self.missing_column(role)
        return found

    def missing_column(self, role: str, name: str | None = None) -> ExpertGateError:
        """Build the error for a role without a column. `name` is the one that the user gave."""
        return ExpertGateError(
            f"{self.path} has no {name or role!r} column, only {', '.join(map(repr, self.names))}. "
            f"Name the right one with {option('columns', {role: 'NAME'})}.",
            "invalid_option" if name else "invalid_input",
        )


class Parquet(Table):
    """A Parquet file, read in small batches."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with self._opened() as file:
            self._schema = file.schema_arrow
        self.names = self._schema.names

    def rows(self, columns: Sequence[int]) -> Iterator[Row]:
        """Yield each row, reading only these columns from the file."""
        names = [self.names[column] for column in columns]
        with self._opened() as file:
            batches = file.iter_batches(32, columns=names)
            for number, row in enumerate(row for batch in batches for row in batch.to_pylist()):
                yield Row(f"{self.path}#{number}", [row[name] for name in names])

    def categories(self, column: int) -> list[str] | None:
        """Return the `ClassLabel` names in the file's Hugging Face metadata, if any."""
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
                "Replace it with an undamaged copy."
            ) from None


class JsonTable(Table):
    """JSON Lines, or a `.json` file that holds a list of objects. Each key is a column."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.names = list(dict.fromkeys(key for _, record in self._records() for key in record))

    def rows(self, columns: Sequence[int]) -> Iterator[Row]:
        """Yield each object's values for these columns, with None for a missing key."""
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
    """A CSV or TSV file, with every cell as text. The separator and the header are detected.

    `is_data` recognises a valid data row. The header is one of the lines above the first such row,
    preferably one that has some of the `expected` column names.
    """

    max_cell = 1 << 17
    """In characters. A longer cell comes of a quote that is not closed."""

    def __init__(
        self,
        source: Path | bytes,
        is_data: Callable[[list[str]], bool],
        expected: Iterable[str] = (),
    ) -> None:
        names = set(map(normalise_name, expected))
        self._source = source
        self.path = source if isinstance(source, Path) else Path("The input")
        with self._opened() as file:
            head = list(islice(file, HEAD_LINES))
            layouts = {s: _detect_layout(list(_lines(head, s)), is_data, names) for s in SEPARATORS}
        self._format: dict[str, Any] = {}
        self._separator = max(layouts, key=lambda separator: layouts[separator].score)
        _, self._start, header, self.example, self.above_header = layouts[self._separator]
        self.names = header or [str(place + 1) for place in range(len(self.example))]
        self.has_header = bool(header)

    def rows(self, columns: Sequence[int]) -> Iterator[Row]:
        """Yield each data row, skipping blank lines and repeats of the header."""
        width = len(self.names)
        with self._opened() as file:
            for line, cells in _lines(file, self._separator, **self._format):
                if line < self._start or (cells == self.names and width > 1):
                    continue
                place = f"{self.path}, line {line}"
                if max(map(len, cells)) > self.max_cell:
                    raise csv.Error(f"the row that ends at line {line} has a very long cell")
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
                "Check it for a quote that is not closed. A quote inside a quoted cell is doubled."
            ) from None


class ProseSheet(Sheet):
    """A CSV or TSV file of free text, in which any line could be a data row.

    So the header is found by its names, and quotes must be well formed.
    """

    max_cell = csv.field_size_limit()

    def __init__(self, path: Path, certain: Iterable[str], likely: Iterable[str]) -> None:
        """A `certain` name marks the header. One `likely` name could as well be a row's label."""
        self._source = self.path = path
        weights = {normalise_name(name): 1 for name in likely}
        weights |= {normalise_name(name): 2 for name in certain}
        with self._opened() as file:
            head = list(islice(file, HEAD_LINES))

        headers = []
        for separator in SEPARATORS:
            widest = 0
            for number, cells in _lines(head, separator):
                named = min(
                    2, sum(weights.get(name, 0) for name in set(map(normalise_name, cells)))
                )
                if named == 2 or _filled(cells) > widest:  # or else a wider line above is one
                    rank = named, not named and _filled(cells) > 1, -number, _filled(cells)
                    headers.append((rank, separator, number, cells))
                widest = max(widest, _filled(cells))
        if not headers:
            raise ExpertGateError(f"{path} is empty. Give it a header, and a row for each text.")
        _, self._separator, number, self.names = max(headers, key=lambda header: header[0])
        self._start, self._format = number + 1, {"strict": True}
        if len(self.names) == 1:
            self._separator = NO_SEPARATOR
        if self._separator in ("\t", NO_SEPARATOR) and not self._is_quoted():
            self._format = {"quoting": csv.QUOTE_NONE}

    def _is_quoted(self) -> bool:
        """Spreadsheets quote cells in any file. Other programs write TSV with no quoting at all."""
        with self._opened() as file:
            try:
                rows = _lines(file, self._separator, strict=True)
                ends = [line for line, cells in rows if any("\n" in cell for cell in cells)]
            except csv.Error:
                return False
            file.seek(0)
            lines = (line for line in islice(file, self._start - 1, None) if line.strip())
            if ends and all(line.count("\t") == len(self.names) - 1 > 0 for line in lines):
                raise ExpertGateError(
                    f"In {self.path}, the quote that closes at line {ends[0]} could join several "
                    "lines into one cell, or be part of a text. Save it as CSV or JSON Lines."
                )
        return True


def is_parquet(path: Path) -> bool:
    """Whether a path is a Parquet file, by its extension."""
    return path.suffix.lower() == ".parquet" and not path.is_dir()


def is_json_lines(path: Path) -> bool:
    """Whether a path is a JSON Lines file, by its extension."""
    return path.suffix.lower() in (".jsonl", ".ndjson") and not path.is_dir()


def is_sheet(path: Path) -> bool:
    """Whether a path is a CSV or TSV file, by its extension."""
    return path.suffix.lower() in (".csv", ".tsv", ".tab") and not path.is_dir()


def is_table(path: Path) -> bool:
    """Whether a path is a Parquet, CSV or TSV file, by its extension."""
    return is_parquet(path) or is_sheet(path)


def is_table_or_json(path: Path) -> bool:
    """Whether any kind of Table can read a path, by its extension."""
    return is_table(path) or is_json_lines(path) or is_json(path)


def check_roles(given: Mapping[str, str], roles: Sequence[str]) -> None:
    """Raise if the user named a column for a role that the workload does not have."""
    if unknown := [role for role in given if role not in roles]:
        raise ExpertGateError(
            f"No column plays the role {unknown[0]!r}. The roles are: {', '.join(roles)}.",
            "invalid_option",
        )


class _SheetLayout(NamedTuple):
    width: int
    start: int
    """The first line that may hold a row."""
    header: list[str]
    example: list[str]
    above_header: list[str]

    @property
    def score(self) -> tuple[bool, int]:
        """Rank a separator. A wrong one may split the data (decimal commas) but not the header."""
        return 2 <= self.width <= len(self.header), self.width


def _detect_layout(
    lines: list[tuple[int, list[str]]],
    is_data: Callable[[list[str]], bool],
    expected: Collection[str],
) -> _SheetLayout:
    """Sort the lines above the first valid row into titles, the header and invalid rows."""
    if not (data := [(line, cells) for line, cells in lines if is_data(cells)]):
        return _SheetLayout(0, 0, [], [], [])
    start, example = data[0]
    width = _filled(example)
    above = {line: cells for line, cells in lines if line < start}
    values = {(column, cell) for _, cells in data for column, cell in enumerate(cells) if cell}

    def shares_a_value(cells: list[str]) -> bool:
        return not values.isdisjoint(enumerate(cells))

    headers = []
    for line, cells in above.items():
        is_wide, named = (
            _filled(cells) >= min(2, width),
            sum(normalise_name(c) in expected for c in cells),
        )
        if named or (is_wide and not shares_a_value(cells)):
            headers.append((is_wide, named, min(_filled(cells), width), line))
    if not headers:
        invalid = (line for line, cells in above.items() if shares_a_value(cells) or not cells[0])
        return _SheetLayout(width, next(invalid, start), [], example, [])
    header = max(headers)[-1]
    titles = [cells for line, cells in above.items() if line < header]
    return _SheetLayout(width, header + 1, above[header], example, titles[-1] if titles else [])


def _lines(text: Iterable[str], separator: str, **format: Any) -> Iterator[tuple[int, list[str]]]:
    """Yield the number and the cells of each non-blank line."""
    reader = csv.reader(text, delimiter=separator, skipinitialspace=True, **format)
    first = 1
    try:
        for cells in reader:
            if any(cells := [cell.strip() for cell in cells]):
                yield reader.line_num, cells
            first = reader.line_num + 1
    except csv.Error as error:
        raise csv.Error(f"in the row that starts at line {first}: {error}") from None


def _filled(cells: list[str]) -> int:
    return sum(map(bool, cells))


def normalise_name(name: str) -> str:
    """Remove a name's letter case and word separators, for comparing names."""
    return re.sub(r"[\s_-]", "", name).casefold()
