"""Entry points that read any source: a path, a torchvision name, or a Python object."""

from collections.abc import Iterator
from functools import partial
from os import PathLike
from pathlib import Path
from typing import get_args

from PIL import Image

from workloads.base import Data, Sample
from workloads.classification.data.annotations import check_format_is_read
from workloads.classification.data.catalogue import is_torchvision_name, read_torchvision
from workloads.classification.data.files import IMAGE_FILES
from workloads.classification.data.image_tables import (
    ROLES,
    ImageTable,
    UnrelatedTableError,
)
from workloads.classification.data.layout import add_tables, find_layout
from workloads.classification.data.locator import Locator
from workloads.classification.data.objects import object_sample, read_dataset
from workloads.classifier.data.folders import file_sample
from workloads.classifier.data.layout import Layout, Part
from workloads.classifier.data.options import Options
from workloads.classifier.data.tree import scan
from workloads.classifier.reader import Reader
from workloads.errors import ExpertGateError
from workloads.reading.files import Split, existing
from workloads.reading.frames import tables_in
from workloads.reading.images import Source, to_pixels
from workloads.reading.tables import check_roles, is_parquet, is_table_or_json


def layout_of(data: Data) -> Layout:
    """Detect where each split's labelled samples are, for any kind of source."""
    check_roles(data.columns, ROLES)
    layout = Layout(Options(data, Path(), IMAGE_FILES))
    if is_torchvision_name(source := data.source):
        for split in get_args(Split):
            layout.parts[split] = [Part(partial(read_torchvision, source, split))]
    elif isinstance(source, str | PathLike):
        return find_layout(data)
    elif tables := tables_in(source):
        options, locator = layout.options, Locator(layout.options)
        listed = [ImageTable(table, options, locator, split) for split, table in tables.items()]
        add_tables(layout, listed, None, locator)
    else:
        layout.parts[None] = [Part(partial(read_dataset, source))]
    return layout


def _content(source: Source) -> Path | bytes:
    return source.tobytes() if isinstance(source, Image.Image) else source


IMAGES = Reader(layout_of, partial(to_pixels, size=1), _content)


def read_split(data: Data, split: Split) -> Iterator[Sample]:
    """Yield a split's labelled samples. Data without splits serves as both train and test."""
    yield from layout_of(data).read(split)


def read_inputs(data: Data) -> Iterator[Sample]:
    """Yield every image in a source without labels, for prediction."""
    check_roles(data.columns, ROLES)
    if isinstance(source := data.source, Image.Image | bytes):
        yield object_sample(source, "image")
    elif is_torchvision_name(source):
        yield from read_torchvision(source, "test", labelled=False)
    elif tables := tables_in(source):
        options = Options(data, Path(), IMAGE_FILES)
        for table in tables.values():
            yield from ImageTable(table, options, Locator(options)).inputs()
    elif not isinstance(source, str | PathLike):
        yield from read_dataset(source, labelled=False)
    elif (path := existing(source)).is_dir():
        yield from _folder_inputs(Options(data, path, IMAGE_FILES))
    else:
        yield from _file_inputs(path, Options(data, path.parent, IMAGE_FILES))


def _file_inputs(file: Path, options: Options) -> Iterator[Sample]:
    if options.exclude.match(file):
        return
    check_format_is_read(file)
    if is_table_or_json(file):
        yield from ImageTable(file, options, Locator(options)).inputs()
    else:
        yield file_sample(file)


def _folder_inputs(options: Options) -> Iterator[Sample]:
    """Yield a folder's image files, then the images embedded in its Parquet files."""
    tree = scan(options.root, options)
    paths = list(filter(is_parquet, tree.other_files))
    if not (tree.inputs or paths):
        raise ExpertGateError(f"{tree.path} holds no images. Give images, or a folder of them.")
    yield from map(file_sample, tree.inputs)
    locator = Locator(options, tree)
    for path in paths:
        try:
            table = ImageTable(path, options, locator)
        except UnrelatedTableError:
            if not tree.inputs:
                raise
        else:
            if table.holds_images or not tree.inputs:
                yield from table.inputs()
