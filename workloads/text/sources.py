"""Reads texts from any source: tables, folders, files of lines, and Python objects."""

import io
import os
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from workloads.base import Data, Sample
from workloads.classifier.data.columns import label_of
from workloads.classifier.data.folders import file_sample, skip_wrappers
from workloads.classifier.data.layout import (
    Layout,
    Part,
    add_folders,
    add_one_class,
    unsupported_notes,
)
from workloads.classifier.data.options import FileKind, Options
from workloads.classifier.data.tree import Folder, scan
from workloads.classifier.reader import Reader
from workloads.errors import ExpertGateError
from workloads.reading.files import check_shards, existing, split_of
from workloads.reading.frames import as_pairs, tables_in
from workloads.reading.tables import check_roles, is_parquet, is_table_or_json
from workloads.spelling import option
from workloads.text.tables import (
    ROLES,
    TextTable,
    is_tabbed_text,
    labelled_sample,
    text_sample,
)
from workloads.text.texts import to_text

LAYOUTS = (
    "Give a table of texts and labels in CSV, TSV, JSON Lines or Parquet, "
    "or a folder that holds one folder of .txt files for each class."
)
NOT_DATA = ("readme", "license", "licence", "dataset_info", "dataset_infos")
TEXT_FILES = FileKind(
    "text",
    lambda file: file.suffix.lower() == ".txt" and file.stem.lower() not in NOT_DATA,
    frozenset({".doc", ".docx", ".odt", ".rtf", ".pdf", ".html", ".eml", ".xls", ".xlsx", ".ods"}),
    "plain .txt files, or a table as CSV UTF-8",
    "give a table of texts and labels",
)


def layout_of(data: Data) -> Layout:
    """Detect where each split's labelled texts are."""
    check_roles(data.columns, ROLES)
    if not isinstance(source := data.source, str | PathLike):
        layout = Layout(options := Options(data, Path(), TEXT_FILES))
        if tables := tables_in(source):
            _add_tables(layout, [TextTable(own, options, split) for split, own in tables.items()])
        else:
            layout.parts[None] = [Part(partial(_read_pairs, source))]
        return layout
    root = existing(source)
    layout = Layout(options := Options(data, root if root.is_dir() else root.parent, TEXT_FILES))
    if root.is_dir():
        _add_folder(layout, scan(root, options), data)
    elif is_table_or_json(root) or is_tabbed_text(root, options):
        _add_tables(layout, [TextTable(root, options)])
    else:
        raise ExpertGateError(f"{root} is not a table that can be read. {LAYOUTS}")
    return layout


TEXTS = Reader(layout_of, to_text, lambda loaded: to_text(loaded).encode())


def read_inputs(data: Data) -> Iterator[Sample]:
    """Yield every text in a source without labels, for prediction."""
    check_roles(data.columns, ROLES)
    options = Options(data, Path(), TEXT_FILES)
    if isinstance(source := data.source, bytes):
        yield text_sample("text", source)
    elif isinstance(source, io.IOBase):
        yield from _read_lines(source, "input")
    elif isinstance(source, str | PathLike):
        yield from _path_inputs(Path(source).expanduser(), data)
    elif tables := tables_in(source):
        for table in tables.values():
            yield from TextTable(table, options).inputs()
    else:
        for index, item in enumerate(_items(source)):
            yield text_sample(f"#{index}", item[0] if isinstance(item, tuple) else item)


def _path_inputs(path: Path, data: Data) -> Iterator[Sample]:
    if not os.path.exists(path):  # noqa: PTH110 (Path.exists raises if a text is too long a name)
        raise ExpertGateError(
            f"There is no such file. Check the path or, for a text, use {option('text', 'TEXT')}."
        )
    options = Options(data, path if path.is_dir() else path.parent, TEXT_FILES)
    if path.is_dir():
        tree = scan(path, options)
        if not ((tables := _tables_among(tree)) or tree.inputs):
            raise ExpertGateError(f"{path} holds no texts. Give .txt files, or a table.")
        yield from map(file_sample, tree.inputs)
        for table in tables:
            yield from TextTable(table, options).inputs()
    elif is_table_or_json(path) or is_tabbed_text(path, options):
        yield from TextTable(path, options).inputs()
    elif path.suffix.lower() in TEXT_FILES.unsupported:
        raise ExpertGateError(f"{path} cannot be read. Save such files as {TEXT_FILES.formats}.")
    else:
        with path.open("rb") as file:
            yield from _read_lines(file, str(path))


def _read_lines(file: Iterable[str | bytes], name: str) -> Iterator[Sample]:
    """Yield a text for each line. Only blank lines at the end are left out, so answers line up."""
    last = 0
    lines = (  # in bytes, a lone carriage return does not end a line yet
        line for read in file for line in (read.splitlines() if isinstance(read, bytes) else [read])
    )
    for number, line in enumerate(lines, 1):
        if line.strip():
            if not last:
                to_text(line)  # refuses a file that is not text once, and not line by line
            yield from (text_sample(f"{name}, line {n}", "") for n in range(last + 1, number))
            yield text_sample(f"{name}, line {(last := number)}", line)
    if not last:
        raise ExpertGateError("There is no text. Write one on each line.")


def _read_pairs(source: Any) -> Iterator[Sample]:
    for index, item in enumerate(_items(source)):
        if not (isinstance(item, tuple | list | np.ndarray) and len(item) == 2):
            raise ExpertGateError(f"Item {index} is not a pair. Give (text, label) pairs.")
        text, label = item
        yield labelled_sample(
            str(text) if isinstance(text, Path) else f"#{index}", text, label_of(label)
        )


def _items(source: Any) -> Iterable[Any]:
    if isinstance(source, Iterator | Mapping) or not isinstance(source, Iterable):
        raise ExpertGateError(
            f"A {type(source).__name__} cannot be read as texts. "
            "Give a path, a list, a DataFrame or a Hugging Face dataset."
        )
    items: Iterable[Any] = as_pairs(source)
    return items


def _tables_among(tree: Folder) -> list[Path]:
    return [f for f in tree.other_files if is_table_or_json(f) and f.stem.lower() not in NOT_DATA]


def _add_folder(layout: Layout, tree: Folder, data: Data) -> None:
    options, paths = layout.options, _tables_among(tree)
    layout.notes += unsupported_notes(tree, options)
    if paths and len(skip_wrappers(tree).folders) > 1:
        raise ExpertGateError(
            f"The texts could be those in the folders of {tree.path}, or those in {paths[0]}. "
            "Give the table's own path, or leave it out with "
            f"{options.exclude.spell_path(paths[0])}."
        )
    if paths:
        check_shards(paths)
        splits = {path: split_of(path.relative_to(tree.path)) for path in paths}
        unnamed = [path for path in paths if not splits[path]]
        if unnamed and len(unnamed) < len(paths):
            layout.notes += [
                f"{path} is not used, as other tables are named for splits and it is not."
                for path in unnamed
            ]
            paths = [path for path in paths if splits[path]]
        elif len(unnamed) > 1 and not all(
            is_parquet(p) and p.parent == paths[0].parent for p in paths
        ):
            raise ExpertGateError(
                f"{paths[0]} and {paths[1]} may be different tasks. Give each as NAME=PATH or, if "
                "they are one task, put them in a folder named train."
            )
        _add_tables(layout, [TextTable(path, options, splits[path]) for path in paths])
        layout.note_unused("in no table", tree.inputs)
    elif not tree.inputs:
        raise ExpertGateError(" ".join([f"{tree.path} holds no texts.", *layout.notes, LAYOUTS]))
    elif data.known_classes and not tree.folders:
        add_one_class(layout, tree, data.known_classes)
    else:
        add_folders(layout, tree)


def _add_tables(layout: Layout, tables: Iterable[TextTable]) -> None:
    for table in tables:
        for split in table.splits:
            path = table.path if len(table.splits) == 1 and table.path.exists() else None
            layout.parts.setdefault(split, []).append(Part(partial(table.samples, split), path))
