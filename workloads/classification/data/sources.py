"""Picks the reader and the split for whatever a user names as data."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

from PIL import Image

from workloads.base import Sample
from workloads.classification.data.files import Split, is_image, is_parquet, walk
from workloads.classification.data.folders import file_sample, read_class_folders, split_folders
from workloads.classification.data.objects import object_sample, read_dataset
from workloads.classification.data.parquet import read_parquet, split_files
from workloads.errors import ExpertGateError

LAYOUTS = "Give a folder that holds one folder of images for each class, or Parquet files."


@dataclass(frozen=True)
class _Layout:
    read: Callable[[Any], Iterator[Sample]]
    whole: list[Any]
    splits: dict[Split, list[Path]]


def read_split(data: Any, split: Split) -> Iterator[Sample]:
    """Labelled samples. Data with no splits serves whole as either train or test."""
    layout = _layout(data)
    if not layout.splits:
        parts = [] if split == "validation" else layout.whole
    elif split in layout.splits or split == "validation":
        parts = layout.splits.get(split, [])
    else:
        other = next(iter(layout.splits.values()))[0]
        raise ExpertGateError(
            f"{data} has no {split} split, only {' and '.join(layout.splits)}. "
            f"Add one, or name the part to use, as in NAME={other}."
        )
    for part in parts:
        yield from layout.read(part)


def read_inputs(source: Any) -> Iterator[Sample]:
    """Unlabelled inputs: every image that a path or an object holds."""
    if isinstance(source, Image.Image | bytes):
        yield object_sample(source, "image")
    elif not isinstance(source, str | PathLike):
        yield from read_dataset(source, labelled=False)
    else:
        for file in _input_files(_existing(source)):
            if is_parquet(file):
                yield from read_parquet(file, labelled=False)
            else:
                yield file_sample(file)


def _input_files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    if files := [file for file in walk(path) if is_image(file) or is_parquet(file)]:
        return files
    raise ExpertGateError(f"{path} holds no images. Give images, or a folder of them.")


def _layout(data: Any) -> _Layout:
    if not isinstance(data, str | PathLike):
        return _Layout(read_dataset, [data], {})
    root = _existing(data)
    if is_parquet(root):
        return _Layout(read_parquet, [root], {})
    if not root.is_dir():
        raise ExpertGateError(f"{root} is a single file, not a task's data. {LAYOUTS}")
    if files := list(filter(is_parquet, walk(root))):
        return _Layout(read_parquet, files, split_files(root, files))
    if not any(map(is_image, walk(root))):
        raise ExpertGateError(f"{root} holds no images. {LAYOUTS}")
    return _Layout(read_class_folders, [root], split_folders(root))


def _existing(name: str | PathLike[str]) -> Path:
    path = Path(name).expanduser()
    if not path.exists():
        raise ExpertGateError(f"{path} does not exist. Check the path.")
    return path
