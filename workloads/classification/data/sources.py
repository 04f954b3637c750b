"""Picks the reader and the split for whatever a user names as data."""

from collections.abc import Iterator
from os import PathLike
from pathlib import Path

from PIL import Image

from workloads.base import Data, Sample
from workloads.classification.data.catalogue import is_catalogued, read_catalogued
from workloads.classification.data.folders import (
    file_sample,
    holds_classes,
    read_class_folders,
    split_folders,
)
from workloads.classification.data.listings import USUAL_NAMES, Listing, sheet_of_images
from workloads.classification.data.objects import object_sample, read_dataset
from workloads.errors import ExpertGateError
from workloads.reading.files import Split, children, existing, split_files, walk
from workloads.reading.images import is_image
from workloads.reading.tables import check_roles, is_parquet, is_sheet, is_table

LAYOUTS = (
    "Give a folder that holds one folder of images for each class, a zip of that, "
    "a CSV or TSV of paths and labels, or Parquet."
)

Parts = dict[Split | None, list[Iterator[Sample]]]
"""Readers that have not started, by their split. Data with no splits is all under None."""


def read_split(data: Data, split: Split) -> Iterator[Sample]:
    """Labelled samples. Data with no splits serves whole as either train or test."""
    check_roles(data.columns, list(USUAL_NAMES))
    if is_catalogued(data.source):
        yield from read_catalogued(data.source, split)
        return
    parts = _parts(data)
    if split != "validation" and not parts.keys() & {split, None}:
        raise ExpertGateError(
            f"{data.source} has no {split} split, only {' and '.join(map(str, parts))}. "
            "Add one, or give the path of the part to use, as NAME=PATH."
        )
    for part in parts.get(split, [] if split == "validation" else parts.get(None, [])):
        yield from part


def read_inputs(data: Data) -> Iterator[Sample]:
    """Unlabelled inputs: every image that a path or an object holds."""
    check_roles(data.columns, list(USUAL_NAMES))
    if isinstance(source := data.source, Image.Image | bytes):
        yield object_sample(source, "image")
    elif is_catalogued(source):
        yield from read_catalogued(source, "test", labelled=False)
    elif not isinstance(source, str | PathLike):
        yield from read_dataset(source, labelled=False)
    else:
        for file in _input_files(existing(source)):
            yield from (
                Listing(file, data.columns).inputs() if is_table(file) else [file_sample(file)]
            )


def _input_files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    if files := [file for file in walk(path) if is_parquet(file) or is_image(file)]:
        return files
    raise ExpertGateError(f"{path} holds no images. Give images, or a folder of them.")


def _parts(data: Data) -> Parts:
    if not isinstance(data.source, str | PathLike):
        return {None: [read_dataset(data.source)]}
    root = existing(data.source)
    if is_table(root):
        return _listed([root], data)
    if not root.is_dir():
        raise ExpertGateError(f"{root} is a single file, not a task's data. {LAYOUTS}")
    if tables := list(filter(is_parquet, walk(root))) or _sheets(root):
        return {
            split: [Listing(table, data.columns).labelled() for table in own]
            for split, own in split_files(root, tables).items()
        } or _listed(tables, data)
    if not any(map(is_image, walk(root))):
        raise ExpertGateError(f"{root} holds no images. {LAYOUTS}")
    return {
        split: list(map(read_class_folders, folders))
        for split, folders in split_folders(root).items()
    } or {None: [read_class_folders(root)]}


def _listed(tables: list[Path], data: Data) -> Parts:
    if len(tables) > 1 and is_sheet(tables[0]):
        raise ExpertGateError(
            f"{tables[0]} and {tables[1]} both list images, and neither is named for a split. "
            "Give the one to use, as NAME=PATH."
        )
    listings = [Listing(table, data.columns) for table in tables]
    splits = sorted(set().union(*(listing.splits() for listing in listings)))
    return {split: [each.labelled(split) for each in listings] for split in splits} or {
        None: [each.labelled() for each in listings]
    }


def _sheets(root: Path) -> list[Path]:
    """Those in the folder, or one step down, that list images."""
    folders = [root, *filter(Path.is_dir, children(root))]
    sheets = [path for folder in folders for path in children(folder) if is_sheet(path)]
    sheets = [path for path in sheets if sheet_of_images(path).names]
    if sheets and holds_classes(root):
        raise ExpertGateError(
            f"The labels could be the names of the folders in {root}, or those in {sheets[0]}. "
            f"For the table's, give NAME={sheets[0]}; for the folders', move the table away."
        )
    return sheets
