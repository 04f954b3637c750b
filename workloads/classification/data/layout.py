"""Decides what layout a task's data has: where its labels and its splits come from."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from workloads.base import Data, Sample
from workloads.classification.data.annotations import check_format_is_read, check_no_masks
from workloads.classification.data.conflicts import check_folders_agree, class_like
from workloads.classification.data.folders import (
    class_notes,
    read_class_folders,
    split_folders,
    unwrapped,
)
from workloads.classification.data.label_files import LabelFiles, find_label_files
from workloads.classification.data.listings import Listing, may_list_images, read_listings
from workloads.classification.data.locator import Locator
from workloads.classification.data.options import Options
from workloads.classification.data.tree import Folder, scan
from workloads.errors import ExpertGateError
from workloads.reading.files import Split, existing, split_named, split_of
from workloads.reading.images import FOREIGN_SUFFIXES
from workloads.reading.tables import is_parquet

LAYOUTS = (
    "Give a folder that holds one folder of images for each class, a zip of that, "
    "or a table of paths and labels in CSV, TSV, JSON Lines or Parquet."
)


class Part(NamedTuple):
    """Some of a split's samples."""

    read: Callable[[], Iterator[Sample]]
    """Refuses at once what is wrong with their labels, and reads no image."""
    path: Path | None = None
    """What to give to use only this part, if anything."""


@dataclass
class Layout:
    """Where each split's samples are read from."""

    options: Options
    parts: dict[Split | None, list[Part]] = field(default_factory=dict)
    """By split. Data with no splits is all under None."""
    notes: list[str] = field(default_factory=list)
    """On the images and the possible labels that are not used."""

    def read(self, split: Split) -> Iterator[Sample]:
        """Labelled samples. Data with no splits serves whole as either train or test."""
        parts = self.parts.get(split, [] if split == "validation" else self.parts.get(None))
        if parts is None:
            path = next((part.path for own in self.parts.values() for part in own), None)
            raise ExpertGateError(
                f"The data has no {split} split with labels, only "
                f"{' and '.join(map(str, self.parts))}. {' '.join([*self.notes, 'Add one'])}"
                + (f", or give the path of the part to use, such as NAME={path}." if path else ".")
            )
        return chain.from_iterable([part.read() for part in parts])


def find_layout(data: Data) -> Layout:
    """The layout of a file or a folder. Refuses one that has two readings, or none."""
    root = existing(data.source)
    options = Options(data, root if root.is_dir() else root.parent)
    tree = scan(root, options) if root.is_dir() else None
    locator = Locator(options, tree)
    layout = Layout(options)
    if tree is None:
        check_format_is_read(root)
        if not may_list_images(root):
            raise ExpertGateError(f"{root} is a single file, not a task's data. {LAYOUTS}")
        _add_tables(layout, [Listing(root, options, locator)], None, locator)
    else:
        found = find_label_files(tree, options, locator)
        if found.listings:
            _add_tables(layout, found.listings, tree, locator)
        else:
            _add_folders(layout, tree, found)
        layout.notes += found.notes() + _foreign_notes(tree)
    return layout


def _add_tables(
    layout: Layout, listings: list[Listing], tree: Folder | None, locator: Locator
) -> None:
    """Labels from tables. A split that no table covers may have class folders instead."""
    options = layout.options
    if any(listing.split for listing in listings):
        layout.notes += [
            f"{listing.path} is not used, as other tables are named for splits and it is not."
            for listing in listings
            if not listing.split
        ]
        listings = [listing for listing in listings if listing.split]
    _check_are_one_task(listings, options)
    entries = [entry for listing in listings for entry in listing.entries]
    for split in dict.fromkeys(entry.split for entry in entries) or [None]:
        own = [each for each in listings if any(entry.split == split for entry in each.entries)]
        path = own[0].path if split and own[0].split == split else None
        layout.parts[split] = [Part(partial(read_listings, own, split, options), path)]
    layout.notes += dict.fromkeys(note for listing in listings for note in listing.labels.notes)
    files = [entry.file for entry in entries if entry.file]
    if repeats := len(files) - len(used := set(files)):
        layout.notes.append(
            f"Rows that repeat an image: {repeats:,}. An image counts once in each split."
        )
    trees = filter(None, (tree, locator.tree))
    unlisted = _not_among(dict.fromkeys(image for each in trees for image in each.images), used)
    if tree:
        top = unwrapped(tree)
        for folder in _splits_without_tables(top, layout, set(unlisted)):
            _add_class_folders(layout, split_named(folder.name), folder)
            unlisted = _not_among(unlisted, set(folder.images))
            top = replace(top, folders=[own for own in top.folders if own is not folder])
        layout.notes += check_folders_agree(listings, top, set(unlisted), options)
    layout.notes += _unused_notes("that no row lists", unlisted)


def _splits_without_tables(top: Folder, layout: Layout, unlisted: set[Path]) -> list[Folder]:
    return [
        folder
        for folder in top.folders
        if None not in layout.parts
        and split_named(folder.name) not in (None, *layout.parts)
        and class_like(unwrapped(folder))
        and unlisted.issuperset(folder.images)
    ]


def _check_are_one_task(listings: Sequence[Listing], options: Options) -> None:
    """Tables of one split are joined if they are shards, or lie in that split's own folder."""
    firsts: dict[Split | None, Path] = {}
    for listing in listings:
        first, path = firsts.setdefault(listing.split, listing.path), listing.path
        shared = Path(os.path.commonpath([first.parent, path.parent]) or ".")
        are_shards = first.parent == path.parent and (listing.split or is_parquet(path))
        if first != path and not are_shards and not split_of(shared.relative_to(options.root)):
            raise ExpertGateError(
                f"{first} and {path} both list images, and may be different tasks. Give the one "
                f"to use, as NAME=PATH; leave one out with {options.exclude.for_path(path)}; or, "
                "if they are one task, join them in one table."
            )


def _add_folders(layout: Layout, tree: Folder, found: LabelFiles) -> None:
    """Labels from the names of folders."""
    top, options = unwrapped(tree), layout.options
    check_no_masks(tree, options)
    found.check_none_is_needed(top, options)
    if not tree.images:
        foreign = " ".join(["", *_foreign_notes(tree)])
        raise ExpertGateError(f"{tree.path} holds no images that can be read.{foreign} {LAYOUTS}")
    splits = split_folders(top, options)
    for split, folders in splits.items():
        for folder in folders:
            _add_class_folders(layout, split, folder)
    if splits:
        used = {image for own in splits.values() for folder in own for image in folder.images}
        layout.notes += _unused_notes("outside the splits", _not_among(tree.images, used))
    else:
        _add_class_folders(layout, None, top)
    if options.images or options.columns:
        layout.notes.append("--column and --images are not used, as the labels are not in a table.")


def _add_class_folders(layout: Layout, split: Split | None, folder: Folder) -> None:
    classes = unwrapped(folder)
    part = Part(partial(read_class_folders, classes, layout.options), folder.path)
    layout.parts.setdefault(split, []).append(part)
    layout.notes += class_notes(classes)


def _not_among(images: Iterable[Path], used: set[Path]) -> list[Path]:
    """Compares real folders, as a table may write a path in full, or through a link or `..`."""
    if not (rest := [image for image in images if image not in used]):
        return []
    real = cache(Path.resolve)
    known = {(real(file.parent), file.name) for file in used}
    return [image for image in rest if (real(image.parent), image.name) not in known]


def _unused_notes(which: str, unused: Sequence[Path]) -> list[str]:
    return [f"Images {which} are not used: {len(unused):,}, such as {unused[0]}."] if unused else []


def _foreign_notes(tree: Folder) -> list[str]:
    files = [file for file in tree.others if file.suffix.lower() in FOREIGN_SUFFIXES]
    if not files:
        return []
    return [
        f"Pictures of a kind that cannot be read are not used: {len(files):,}, such as {files[0]}. "
        "To use them, save them as JPEG or PNG."
    ]
