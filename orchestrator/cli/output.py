"""Writes predictions to a file, in the format that its suffix names, and pictures to a folder."""

import base64
import csv
import json
import re
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from orchestrator.data.paths import check_new_folder, check_persistent
from orchestrator.schemas import PredictionRecord
from workloads.base import Json
from workloads.batching import batched
from workloads.errors import ExpertGateError
from workloads.registry import find_workload

FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def check_output(path: Path, inputs: list[str]) -> None:
    """Refuse an output file that cannot be written, or that would overwrite an input."""
    check_persistent(path)
    if path.suffix.lower() not in (".jsonl", ".csv", ".parquet"):
        raise ExpertGateError(
            f"Cannot tell the format of {path}. End it in .jsonl, .csv or .parquet.",
            "invalid_option",
        )
    if not path.parent.is_dir():
        raise ExpertGateError(
            f"The folder {path.parent} does not exist. Create it first.", "invalid_option"
        )
    if path.exists() and any(path.resolve().is_relative_to(Path(x).resolve()) for x in inputs):
        raise ExpertGateError(
            f"{path} is among the inputs. Write to another file.", "invalid_option"
        )


class PictureFolder:
    """Where `predict --pictures` writes. It is made when there is a first picture."""

    def __init__(self, path: Path) -> None:
        check_new_folder(path)
        self._path, self._written = path, False

    def check_workload(self, name: str) -> None:
        """Refuse a workload whose answers never have pictures."""
        if not find_workload(name).has_pictures:
            raise ExpertGateError(
                f"The {name} workload draws no pictures. Leave out --pictures.", "invalid_option"
            )

    def write(self, records: Iterable[PredictionRecord]) -> Iterator[PredictionRecord]:
        """Write each picture to a file, and yield the records with paths in place of base64."""
        for number, record in enumerate(records, 1):
            answer: Mapping[str, Any] = record.get("nearest") or record
            pictures = answer.get("pictures") or {}
            for name, content in pictures.items():
                self._path.mkdir(parents=True, exist_ok=True)
                stem = re.sub(r"[^\w-]", "_", f"{number}-{Path(record['input']).stem[:40]}-{name}")
                (path := self._path / f"{stem}.png").write_bytes(base64.b64decode(content))
                pictures[name], self._written = str(path), True
            yield record

    def check_written(self) -> None:
        """Raise if no record had a picture."""
        if not self._written:
            raise ExpertGateError(
                f"None of the answers has a picture, so nothing was written to {self._path}. "
                "Leave out --pictures.",
                "invalid_option",
            )


def write_records(records: Iterable[PredictionRecord], path: Path) -> None:
    """Write the records atomically. They are spooled first, to learn their columns."""
    with tempfile.TemporaryDirectory(prefix=".expertgate-", dir=path.parent) as folder:
        lines, table = Path(folder, "lines"), Path(folder, "table")
        examples: Json = {}
        with lines.open("w") as file:
            for record in records:
                print(json.dumps(record), file=file)
                for column, value in _flat(record).items():
                    if examples.get(column) is None:
                        examples[column] = value
        if (suffix := path.suffix.lower()) == ".jsonl":
            lines.replace(path)
        else:
            (_write_csv if suffix == ".csv" else _write_parquet)(_rows(lines), examples, table)
            table.replace(path)


def _flat(record: Mapping[str, Any]) -> Json:
    nearest = {f"nearest_{key}": value for key, value in record.get("nearest", {}).items()}
    return {
        column: _cell(own) for column, own in {**record, **nearest}.items() if column != "nearest"
    }


def _cell(value: Any) -> Any:
    if isinstance(value, dict | list):
        value = json.dumps(value, ensure_ascii=False)
    # A file's name need not be UTF-8.
    return value.encode(errors="backslashreplace").decode() if isinstance(value, str) else value


def _rows(lines: Path) -> Iterator[Json]:
    with lines.open() as file:
        yield from (_flat(json.loads(line)) for line in file)


def _write_csv(rows: Iterable[Json], examples: Json, path: Path) -> None:
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(examples))
        writer.writeheader()
        writer.writerows(
            {column: _escape_formula(value) for column, value in row.items()} for row in rows
        )


def _escape_formula(value: Any) -> Any:
    """A spreadsheet would run this text as a formula, unless it starts with an apostrophe."""
    return f"'{value}" if isinstance(value, str) and value.startswith(FORMULA_STARTS) else value


def _write_parquet(rows: Iterable[Json], examples: Json, path: Path) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    example = {column: "" if value is None else value for column, value in examples.items()}
    schema = pa.Table.from_pylist([example]).schema
    with pq.ParquetWriter(path, schema) as writer:
        for batch in batched(rows, 10_000):
            writer.write_table(pa.Table.from_pylist(batch, schema))
