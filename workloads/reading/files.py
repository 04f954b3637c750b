"""Which files count, and which split a name stands for."""

import os
import re
from collections import Counter
from collections.abc import Callable, Iterator
from os import PathLike
from pathlib import Path
from typing import Literal

from workloads.errors import ExpertGateError

Split = Literal["train", "validation", "test"]
LEARNED: tuple[Split, ...] = ("train", "validation")
LITTER = (".", "~$", "__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information")
SHARD = re.compile(r"-(\d+)-of-(\d+)")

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
    _check_shards(files)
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


def files_of(
    source: object, split: Split | None, wanted: Callable[[Path], bool], layouts: str
) -> list[Path]:
    """One split's files, or all. Data with no splits serves whole as either train or test."""
    if not isinstance(source, str | PathLike):
        raise ExpertGateError(f"A {type(source).__name__} cannot be read. {layouts}")
    root = existing(source)
    if not (files := list(filter(wanted, walk(root) if root.is_dir() else [root]))):
        raise ExpertGateError(f"{root} holds nothing that can be read. {layouts}")
    if split is None:
        return files
    _check_shards(files)
    splits = {file: _split_of(file.relative_to(root)) for file in files}
    if not any(splits.values()):
        return [] if split == "validation" else files
    if stray := next((file for file in files if not splits[file]), None):
        raise ExpertGateError(
            f"{stray} is in no split, though other files are. Move it to train, validation or test."
        )
    if split != "validation" and split not in splits.values():
        raise ExpertGateError(
            f"{root} has no {split} split. Add one, or give the part to use, as NAME=PATH."
        )
    return [file for file in files if splits[file] == split]


def _check_shards(files: list[Path]) -> None:
    """A lone shard may have been chosen. Some but not all are a download that was cut short."""
    sets = Counter(
        (file.with_name(SHARD.sub("-*", file.name)), int(found[2]))
        for file in files
        if (found := SHARD.search(file.name))
    )
    for (pattern, whole), present in sets.items():
        if len(files) > 1 and present < whole:
            raise ExpertGateError(
                f"Only {present} of the {whole} shards {pattern} are there. "
                "Fetch the rest or, to do without them, rename these."
            )


def _split_of(relative: Path) -> Split | None:
    return next(filter(None, map(split_named, relative.parts)), None)


def existing(name: str | PathLike[str]) -> Path:
    path = Path(name).expanduser()
    if not path.exists():
        raise ExpertGateError(f"{path} does not exist. Check the path.")
    return path


def children(folder: Path) -> list[Path]:
    """A folder's entries in order, without litter, or links back up to where it lies."""
    names, real = sorted(path.name for path in folder.iterdir()), folder.resolve()
    paths = (folder / name for name in names if not name.startswith(LITTER))
    return [p for p in paths if not (p.is_symlink() and real.is_relative_to(os.path.realpath(p)))]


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
