"""Parquet in the Hugging Face layout, read a few rows at a time."""

import json
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from workloads.base import Sample
from workloads.classification.data.files import Split, split_named
from workloads.errors import ExpertGateError, first_line

IMAGE_COLUMNS = ("image", "img")
LABEL_COLUMNS = ("label", "labels", "fine_label")


def split_files(root: Path, files: list[Path]) -> dict[Split, list[Path]]:
    """The files of each split, as in `data/train-00000-of-00002.parquet` or `train/0.parquet`."""
    splits: dict[Split, list[Path]] = {}
    for file in files:
        if split := split_named(str(file.relative_to(root))):
            splits.setdefault(split, []).append(file)
    for first, *rest in splits.values() if splits else [files]:
        if other := next((file for file in rest if file.parent != first.parent), None):
            raise ExpertGateError(
                f"{first} and {other} are in different folders, so they may be different tasks. "
                "Give each task's folder on its own, or move one task's files into one folder."
            )
    return splits


def read_parquet(path: Path, *, labelled: bool = True) -> Iterator[Sample]:
    try:
        # Without a buffer size, a whole row group is read at once.
        with pq.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
            yield from _samples(path, file, labelled)
    except (pa.ArrowException, OSError) as error:
        raise ExpertGateError(
            f"{path} cannot be read as Parquet ({first_line(error)}). Replace it with a sound copy."
        ) from None


def _samples(path: Path, file: pq.ParquetFile, labelled: bool) -> Iterator[Sample]:
    schema = file.schema_arrow
    image = _column(path, schema, IMAGE_COLUMNS)
    label = _column(path, schema, LABEL_COLUMNS) if labelled else None
    names = _class_names(schema, label) if label else None
    batches = file.iter_batches(32, columns=[image, label] if label else [image])
    for number, row in enumerate(row for batch in batches for row in batch.to_pylist()):
        name = f"{path}#{number}"
        truth = _label(name, row[label], names) if label else None
        yield Sample(name, partial(_image, row[image], path.parent), truth)


def _column(path: Path, schema: pa.Schema, wanted: tuple[str, ...]) -> str:
    present: dict[str, str] = {name.strip().lower(): name for name in schema.names}
    for name in wanted:
        if name in present:
            return present[name]
    raise ExpertGateError(
        f"{path} has no {wanted[0]!r} column, only {', '.join(map(repr, schema.names))}. "
        f"Rename the one that holds the {wanted[0]}s."
    )


def _class_names(schema: pa.Schema, column: str) -> list[str] | None:
    metadata = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    names: list[str] | None = (
        metadata.get("info", {}).get("features", {}).get(column, {}).get("names")
    )
    return names


def _label(row: str, value: Any, names: list[str] | None) -> str:
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if names and isinstance(value, int):
        value = names[value] if 0 <= value < len(names) else None
    if not isinstance(value, str | int) or value == "":
        raise ExpertGateError(
            f"{row} has no usable label. Give every row one class name or number, or drop the row."
        )
    return str(value)


def _image(cell: Any, folder: Path) -> bytes | Path:
    if isinstance(cell, dict):
        cell = cell.get("bytes") or cell.get("path")
    if isinstance(cell, bytes):
        return cell
    if isinstance(cell, str):
        return folder / cell
    raise ExpertGateError("This row has no image. Give it an image's bytes or path, or drop it.")
