"""Detects the layout of a task's data: where its labels and its splits come from."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from workloads.base import Data, Sample
from workloads.classification.data.annotations import check_format_is_read, check_no_masks
from workloads.classification.data.conflicts import check_folders_agree, class_candidates
from workloads.classification.data.folders import (
    class_notes,
    file_sample,
    read_class_folders,
    skip_wrappers,
    split_folders,
)
from workloads.classification.data.image_tables import ImageTable, may_list_images, read_tables
from workloads.classification.data.label_files import LabelFiles, find_label_files
from workloads.classification.data.locator import Locator
from workloads.classification.data.options import Options
from workloads.classification.data.tree import Folder, scan
from workloads.errors import ExpertGateError
from workloads.reading.files import Split, existing, split_named, split_of
from workloads.reading.images import UNSUPPORTED_SUFFIXES
from workloads.reading.tables import is_parquet
from workloads.spelling import option

LAYOUTS = (
    "Give a folder that holds one folder of images for each class, a zip of that, "
    "or a table of paths and labels in CSV, TSV, JSON Lines or Parquet."
)


class Part(NamedTuple):
    """One source of a split's samples: a folder of classes, a set of tables, or a data set."""

    read: Callable[[], Iterator[Sample]]
    """Validates the labels when called, and returns samples that load their images lazily."""
    path: Path | None = None
    """The path that a user can give to read only this part, if there is one."""


@dataclass
class Layout:
    """Where each split's samples are read from."""

    options: Options
    parts: dict[Split | None, list[Part]] = field(default_factory=dict)
    """By split. Data with no splits is all under None."""
    notes: list[str] = field(default_factory=list)
    """Warnings about images and possible labels that are not used."""

    def read(self, split: Split) -> Iterator[Sample]:
        """Return a split's labelled samples. Data without splits serves as both train and test."""
        parts = self.parts.get(split, [] if split == "validation" else self.parts.get(None))
        if parts is None:
            path = next((part.path for group in self.parts.values() for part in group), None)
            raise ExpertGateError(
                f"The data has no {split} split with labels, only "
                f"{' and '.join(map(str, self.parts))}. {' '.join([*self.notes, 'Add one'])}"
                + (f", or give the path of the part to use, such as NAME={path}." if path else ".")
            )
        return chain.from_iterable([part.read() for part in parts])


def find_layout(data: Data) -> Layout:
    """Detect the layout of a file or a folder. Raise if it is ambiguous or not recognised."""
    root = existing(data.source)
    options = Options(data, root if root.is_dir() else root.parent)
    tree = scan(root, options) if root.is_dir() else None
    locator = Locator(options, tree)
    layout = Layout(options)
    if tree is None:
        check_format_is_read(root)
        if not may_list_images(root):
            raise ExpertGateError(f"{root} is a single file, not a task's data. {LAYOUTS}")
        _add_tables(layout, [ImageTable(root, options, locator)], None, locator)
    else:
        found = find_label_files(tree, options, locator)
        if found.tables:
            _add_tables(layout, found.tables, tree, locator)
        elif data.known_classes and tree.direct_images and not tree.folders:
            _add_one_class(layout, tree, data.known_classes)
        else:
            _add_folders(layout, tree, found)
        layout.notes += found.notes() + _unsupported_notes(tree)
    return layout


def _add_tables(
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
    unlisted = _not_among(dict.fromkeys(image for root in trees for image in root.images), used)
    if tree:
        top = skip_wrappers(tree)
        for folder in _splits_without_tables(top, layout, set(unlisted)):
            _add_class_folders(layout, split_named(folder.name), folder)
            unlisted = _not_among(unlisted, set(folder.images))
            top = replace(top, folders=[other for other in top.folders if other is not folder])
        layout.notes += check_folders_agree(tables, top, set(unlisted), options)
    layout.notes += _unused_notes("that no row lists", unlisted)


def _splits_without_tables(top: Folder, layout: Layout, unlisted: set[Path]) -> list[Folder]:
    return [
        folder
        for folder in top.folders
        if None not in layout.parts
        and split_named(folder.name) not in (None, *layout.parts)
        and class_candidates(skip_wrappers(folder))
        and unlisted.issuperset(folder.images)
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
    if not tree.images:
        unsupported = " ".join(["", *_unsupported_notes(tree)])
        raise ExpertGateError(
            f"{tree.path} holds no images that can be read.{unsupported} {LAYOUTS}"
        )
    splits = split_folders(top, options)
    for split, folders in splits.items():
        for folder in folders:
            _add_class_folders(layout, split, folder)
    if splits:
        used = {image for group in splits.values() for folder in group for image in folder.images}
        layout.notes += _unused_notes("outside the splits", _not_among(tree.images, used))
    else:
        _add_class_folders(layout, None, top)
    if options.images or options.columns:
        unused = f"{option('columns')} and {option('images')}"
        layout.notes.append(f"{unused} are not used, as the labels are not in a table.")


def _add_one_class(layout: Layout, folder: Folder, known_classes: Sequence[str]) -> None:
    """Take a folder of images as the one class of an extension."""
    name, as_class = folder.name or folder.path.resolve().name, layout.options.as_class
    if not as_class.match(folder.path) and name not in known_classes:
        raise ExpertGateError(
            f"The images in {folder.path} are in no class folder. If they are all of a new class "
            f"named {name!r}, add {as_class.spell([name])}. Otherwise sort them into one folder "
            "for each class."
        )
    layout.parts[None] = [Part(lambda: (file_sample(path, name) for path in folder.images))]


def _add_class_folders(layout: Layout, split: Split | None, folder: Folder) -> None:
    classes = skip_wrappers(folder)
    part = Part(partial(read_class_folders, classes, layout.options), folder.path)
    layout.parts.setdefault(split, []).append(part)
    layout.notes += class_notes(classes)


def _not_among(images: Iterable[Path], used: set[Path]) -> list[Path]:
    """Return the images not in `used`, resolving links and `..` in their folders first."""
    if not (rest := [image for image in images if image not in used]):
        return []
    real = cache(Path.resolve)
    known = {(real(file.parent), file.name) for file in used}
    return [image for image in rest if (real(image.parent), image.name) not in known]


def _unused_notes(which: str, unused: Sequence[Path]) -> list[str]:
    return [f"Images {which} are not used: {len(unused):,}, such as {unused[0]}."] if unused else []


def _unsupported_notes(tree: Folder) -> list[str]:
    files = [file for file in tree.other_files if file.suffix.lower() in UNSUPPORTED_SUFFIXES]
    if not files:
        return []
    return [
        f"Pictures of a kind that cannot be read are not used: {len(files):,}, such as {files[0]}. "
        "To use them, save them as JPEG or PNG."
    ]
