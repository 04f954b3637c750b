"""Which files count, and which split a name stands for."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

Split = Literal["train", "validation", "test"]

SPLIT_NAMES: dict[str, Split] = {
    "train": "train",
    "training": "train",
    "val": "validation",
    "valid": "validation",
    "validation": "validation",
    "test": "test",
    "testing": "test",
}
# Formats that we cannot decode are listed too, so that they are refused rather than passed over.
IMAGE_SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".tif", ".tiff", ".bmp", ".gif", ".avif"}
    | {".ppm", ".pgm", ".pbm", ".heic", ".heif", ".jp2", ".jxl"}
)


def split_named(name: str) -> Split | None:
    """The split that a name speaks of, as `Train`, `seg_train` and `train-0001.parquet` do."""
    words = re.findall("[a-z]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", name).lower())
    return next((SPLIT_NAMES[word] for word in reversed(words) if word in SPLIT_NAMES), None)


def children(folder: Path) -> list[Path]:
    """A folder's entries in order, without the litter of operating systems and editors."""
    return sorted(
        path for path in folder.iterdir() if path.name[0] != "." and path.name != "__MACOSX"
    )


def walk(folder: Path, above: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """Every file below a folder. Links are followed, but not round in a circle."""
    real = folder.resolve()
    if real not in above:
        for path in children(folder):
            yield from walk(path, above | {real}) if path.is_dir() else [path]


def is_image(path: Path) -> bool:
    return path.suffix.lower() in IMAGE_SUFFIXES and not path.is_dir()


def is_parquet(path: Path) -> bool:
    return path.suffix.lower() == ".parquet" and not path.is_dir()
