"""Lists a data folder's files, and recognises train, validation and test splits by name."""

import os
import re
from collections import Counter
from collections.abc import Callable, Iterator
from operator import attrgetter
from os import PathLike
from pathlib import Path
from typing import Literal

from workloads.errors import ExpertGateError

Split = Literal["train", "validation", "test"]
LEARNED: tuple[Split, ...] = ("train", "validation")
IGNORED_PREFIXES = (".", "~$", "__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information")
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


def words(name: str) -> list[str]:
    """Split a name such as `seg_train` or `JPEGImages` into lower-case words."""
    return [word.lower() for word in re.findall("[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)]


def split_named(name: str) -> Split | None:
    """Return the split in a name such as `Train` or `train-0001.parquet`, or None."""
    return next((SPLIT_NAMES[word] for word in reversed(words(name)) if word in SPLIT_NAMES), None)


def split_of(relative: Path) -> Split | None:
    """Return the split of the outermost part of a path that names one, or None."""
    return next(filter(None, map(split_named, relative.parts)), None)


def files_of(
    source: object, split: Split | None, wanted: Callable[[Path], bool], layouts: str
) -> list[Path]:
    """Return the `wanted` files of one split, or all of them if `split` is None.

    Data without splits serves as both train and test. `layouts` describes the accepted layouts,
    for error messages.
    """
    if not isinstance(source, str | PathLike):
        raise ExpertGateError(f"A {type(source).__name__} cannot be read. {layouts}")
    root = existing(source)
    if not (files := list(filter(wanted, walk(root) if root.is_dir() else [root]))):
        raise ExpertGateError(f"{root} holds nothing that can be read. {layouts}")
    if split is None:
        return files
    check_shards(files)
    splits = {file: split_of(file.relative_to(root)) for file in files}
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


def check_shards(files: list[Path]) -> None:
    """Raise if some shards of a `-00000-of-00003` set are missing. A single file is allowed."""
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


def existing(name: str | PathLike[str]) -> Path:
    """Return a path with `~` expanded. Raise if it does not exist."""
    path = Path(name).expanduser()
    if not path.exists():
        raise ExpertGateError(f"{path} does not exist. Check the path.")
    return path


def entries(folder: Path) -> list[os.DirEntry[str]]:
    """List a folder in order, without hidden or system files, or links to its own ancestors."""
    real = folder.resolve()
    return [
        entry
        for entry in sorted(os.scandir(folder), key=attrgetter("name"))
        if not entry.name.startswith(IGNORED_PREFIXES)
        and not (entry.is_symlink() and real.is_relative_to(os.path.realpath(entry)))
    ]


def check_link(path: Path) -> None:
    """Raise on a broken link that may have been a folder. Broken files are reported when read."""
    if not (path.suffix or path.exists()):
        raise ExpertGateError(f"{path} is a link to nothing. Mend it, or remove it.")


def walk(folder: Path, above: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """Yield every file below a folder. Symbolic links are followed, except in a cycle."""
    real = folder.resolve()
    if real not in above:
        for entry in entries(folder):
            if (path := folder / entry.name).is_dir():
                yield from walk(path, above | {real})
            else:
                check_link(path)
                yield path
