"""Reads whatever a user names as data: a path, a torchvision data set, or an object."""

from collections.abc import Iterator
from functools import partial
from os import PathLike
from pathlib import Path
from typing import get_args

from PIL import Image

from workloads.base import Data, Sample
from workloads.classification.data.annotations import check_format_is_read
from workloads.classification.data.catalogue import is_catalogued, read_catalogued
from workloads.classification.data.folders import file_sample
from workloads.classification.data.layout import Layout, Part, find_layout
from workloads.classification.data.listings import (
    ROLES,
    Listing,
    UnrelatedTableError,
    may_list_images,
)
from workloads.classification.data.locator import Locator
from workloads.classification.data.objects import object_sample, read_dataset
from workloads.classification.data.options import Options
from workloads.classification.data.tree import scan
from workloads.errors import ExpertGateError
from workloads.reading.files import Split, existing
from workloads.reading.tables import check_roles, is_parquet


def layout_of(data: Data) -> Layout:
    """Where the labelled samples of each split are, for any kind of source."""
    check_roles(data.columns, ROLES)
    layout = Layout(Options(data, Path()))
    if is_catalogued(source := data.source):
        for split in get_args(Split):
            layout.parts[split] = [Part(partial(read_catalogued, source, split))]
    elif isinstance(source, str | PathLike):
        return find_layout(data)
    else:
        layout.parts[None] = [Part(partial(read_dataset, source))]
    return layout


def read_split(data: Data, split: Split) -> Iterator[Sample]:
    """Labelled samples. Data with no splits serves whole as either train or test."""
    yield from layout_of(data).read(split)


def read_inputs(data: Data) -> Iterator[Sample]:
    """Unlabelled inputs: every image that a path or an object holds."""
    check_roles(data.columns, ROLES)
    if isinstance(source := data.source, Image.Image | bytes):
        yield object_sample(source, "image")
    elif is_catalogued(source):
        yield from read_catalogued(source, "test", labelled=False)
    elif not isinstance(source, str | PathLike):
        yield from read_dataset(source, labelled=False)
    elif (path := existing(source)).is_dir():
        yield from _folder_inputs(Options(data, path))
    else:
        yield from _file_inputs(path, Options(data, path.parent))


def _file_inputs(file: Path, options: Options) -> Iterator[Sample]:
    if options.exclude.match(file):
        return
    check_format_is_read(file)
    if may_list_images(file):
        yield from Listing(file, options, Locator(options)).inputs()
    else:
        yield file_sample(file)


def _folder_inputs(options: Options) -> Iterator[Sample]:
    """Its image files, then its Parquet. A table that only names those files adds nothing."""
    tree = scan(options.root, options)
    tables = list(filter(is_parquet, tree.others))
    if not (tree.images or tables):
        raise ExpertGateError(f"{tree.path} holds no images. Give images, or a folder of them.")
    yield from map(file_sample, tree.images)
    locator = Locator(options, tree)
    for table in tables:
        try:
            listing = Listing(table, options, locator)
        except UnrelatedTableError:
            if not tree.images:
                raise
        else:
            if listing.holds_images or not tree.images:
                yield from listing.inputs()
