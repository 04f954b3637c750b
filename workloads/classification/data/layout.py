"""Detects the layout of a task's images: where their labels and their splits come from."""

import os
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from workloads.base import Data
from workloads.classification.data.annotations import check_format_is_read, check_no_masks
from workloads.classification.data.conflicts import check_folders_agree, class_candidates
from workloads.classification.data.files import IMAGE_FILES
from workloads.classification.data.image_tables import (
    ImageTable,
    read_tables,
    text_hint,
)
from workloads.classification.data.label_files import LabelFiles, find_label_files
from workloads.classification.data.locator import Locator
from workloads.classifier.data.folders import (
    skip_wrappers,
)
from workloads.classifier.data.layout import (
    Layout,
    Part,
    add_class_folders,
    add_folders,
    add_one_class,
    not_among,
    unsupported_notes,
)
from workloads.classifier.data.options import Options
from workloads.classifier.data.tree import Folder, scan
from workloads.errors import ExpertGateError
from workloads.reading.files import Split, existing, split_named, split_of
from workloads.reading.tables import is_parquet, is_table_or_json
from workloads.spelling import option

LAYOUTS = (
    "Give a folder that holds one folder of images for each class, a zip of that, "
    "or a table of paths and labels in CSV, TSV, JSON Lines or Parquet."
)


def find_layout(data: Data) -> Layout:
    """Detect the layout of a file or a folder. Raise if it is ambiguous or not recognised."""
    root = existing(data.source)
    options = Options(data, root if root.is_dir() else root.parent, IMAGE_FILES)
    tree = scan(root, options) if root.is_dir() else None
    locator = Locator(options, tree)
    layout = Layout(options)
    if tree is None:
        check_format_is_read(root)
        if not is_table_or_json(root):
            raise ExpertGateError(f"{root} is a single file, not a task's data. {LAYOUTS}")
        add_tables(layout, [ImageTable(root, options, locator)], None, locator)
    else:
        found = find_label_files(tree, options, locator)
        if found.tables:
            add_tables(layout, found.tables, tree, locator)
        elif data.known_classes and tree.direct_inputs and not tree.folders:
            add_one_class(layout, tree, data.known_classes)
        else:
            _add_folders(layout, tree, found)
        layout.notes += found.notes() + unsupported_notes(tree, options)
    return layout


def add_tables(
    layout: Layout, tables: list[ImageTable], tree: Folder | None, locator: Locator
) -> None:
    """Add the splits that tables label. A split without a table may use class folders."""
    options = layout.options
    if any(table.split for table in tables):
        layout.notes += [
            f"{table.path} is not used, as other tables are named for splits and it is not."
            for table in tables
            if not table.split
        ]
        tables = [table for table in tables if table.split]
    _check_same_task(tables, options)
    entries = [entry for table in tables for entry in table.entries]
    for split in dict.fromkeys(entry.split for entry in entries) or [None]:
        sources = [t for t in tables if any(entry.split == split for entry in t.entries)]
        path = sources[0].path if split and sources[0].split == split else None
        layout.parts[split] = [Part(partial(read_tables, sources, split, options), path)]
    layout.notes += dict.fromkeys(note for table in tables for note in table.labels.notes)
    files = [entry.file for entry in entries if entry.file]
    if repeats := len(files) - len(used := set(files)):
        layout.notes.append(
            f"Rows that repeat an image: {repeats:,}. An image counts once in each split."
        )
    trees = filter(None, (tree, locator.tree))
    unlisted = not_among(dict.fromkeys(image for root in trees for image in root.inputs), used)
    if tree:
        top = skip_wrappers(tree)
        for folder in _splits_without_tables(top, layout, set(unlisted)):
            add_class_folders(layout, split_named(folder.name), folder)
            unlisted = not_among(unlisted, set(folder.inputs))
            top = replace(top, folders=[other for other in top.folders if other is not folder])
        layout.notes += check_folders_agree(tables, top, set(unlisted), options)
    layout.note_unused("that no row lists", unlisted)


def _splits_without_tables(top: Folder, layout: Layout, unlisted: set[Path]) -> list[Folder]:
    return [
        folder
        for folder in top.folders
        if None not in layout.parts
        and split_named(folder.name) not in (None, *layout.parts)
        and class_candidates(skip_wrappers(folder))
        and unlisted.issuperset(folder.inputs)
    ]


def _check_same_task(tables: Sequence[ImageTable], options: Options) -> None:
    """Raise if a split has several tables, unless they are shards or in that split's folder."""
    firsts: dict[Split | None, Path] = {}
    for table in tables:
        first, path = firsts.setdefault(table.split, table.path), table.path
        shared = Path(os.path.commonpath([first.parent, path.parent]) or ".")
        are_shards = first.parent == path.parent and (table.split or is_parquet(path))
        if first != path and not are_shards and not split_of(shared.relative_to(options.root)):
            raise ExpertGateError(
                f"{first} and {path} both list images, and may be different tasks. Give the one "
                f"to use, as NAME=PATH; leave one out with {options.exclude.spell_path(path)}; or, "
                "if they are one task, join them in one table."
            )


def _add_folders(layout: Layout, tree: Folder, found: LabelFiles) -> None:
    """Add the splits that folder names label."""
    top, options = skip_wrappers(tree), layout.options
    check_no_masks(tree, options)
    found.check_folders_give_labels(top, options)
    if not tree.inputs:
        unsupported = " ".join(["", *unsupported_notes(tree, options)])
        raise ExpertGateError(
            f"{tree.path} holds no images that can be read.{unsupported} {LAYOUTS} {text_hint()}"
        )
    add_folders(layout, tree)
    if options.images or options.columns:
        unused = f"{option('columns')} and {option('images')}"
        layout.notes.append(f"{unused} are not used, as the labels are not in a table.")
