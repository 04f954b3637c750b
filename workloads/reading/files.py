"""Which files count, and which split a name stands for."""

import re
from collections.abc import Iterator
from os import PathLike
from pathlib import Path
from typing import Literal

from workloads.errors import ExpertGateError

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


def split_named(name: str) -> Split | None:
    """The split that a name speaks of, as `Train`, `seg_train` and `train-0001.parquet` do."""
    words = re.findall("[a-z]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", name).lower())
    return next((SPLIT_NAMES[word] for word in reversed(words) if word in SPLIT_NAMES), None)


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


def existing(name: str | PathLike[str]) -> Path:
    path = Path(name).expanduser()
    if not path.exists():
        raise ExpertGateError(f"{path} does not exist. Check the path.")
    return path


def children(folder: Path) -> list[Path]:
    """A folder's entries in order, without the litter of operating systems and editors."""
    names = sorted(path.name for path in folder.iterdir())
    return [folder / name for name in names if not name.startswith((".", "~$", "__MACOSX"))]


def walk(folder: Path, above: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """Every file below a folder. Links are followed, but not round in a circle."""
    real = folder.resolve()
    if real not in above:
        for path in children(folder):
            if path.is_dir():
                yield from walk(path, above | {real})
            elif path.suffix or path.exists():
                yield path
            else:
                raise ExpertGateError(f"{path} is a link to nothing. Mend it, or remove it.")
