"""Scans a folder into a tree of its files, and classifies folder names."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from workloads.classifier.data.options import Options
from workloads.reading.files import SPLIT_NAMES, check_link, entries, words
from workloads.reading.tables import normalise_name

IMAGE_WORDS = frozenset({"image", "images", "img", "imgs", "jpeg", "jpg", "png", "data", "set"})
UNLABELLED = re.compile(
    r"(un|no|not|non|to|tobe|without)"
    r"(labell?(ed|s)?|sup(ervised)?|annotat(ed?|ions?)|sort(ed)?|class(ified)?|categori[sz]ed|tagged)"
    r"(images|data)?\d*"
    r"|(to)?pred(ict(ions?)?)?"
)
NUMBERED_PART = re.compile(r"(part|batch|shard|chunk|fold|job|images?|imgs?)\d+")


@dataclass
class Folder:
    """A folder and its contents, without hidden files, system files and excluded paths."""

    path: Path
    is_class: bool = False
    """Whether the user declared it a class with `as_class`."""
    direct_inputs: list[Path] = field(default_factory=list)
    """The input files directly inside it."""
    inputs: list[Path] = field(default_factory=list)
    """The input files at any depth."""
    other_files: list[Path] = field(default_factory=list)
    """The other files at any depth."""
    excluded: list[Path] = field(default_factory=list)
    """The files and folders that `exclude` matches, at any depth."""
    folders: list["Folder"] = field(default_factory=list)
    """The subfolders that hold inputs."""
    without_inputs: list["Folder"] = field(default_factory=list)
    """The subfolders that hold none."""

    @property
    def name(self) -> str:
        """The last part of the folder's path."""
        return self.path.name

    def walk(self) -> Iterator["Folder"]:
        """Yield this folder and those with inputs below it, stopping at declared classes."""
        if not self.is_class:
            yield self
            for folder in self.folders:
                yield from folder.walk()


def scan(path: Path, options: Options, above: frozenset[Path] = frozenset()) -> Folder:
    """Scan a folder recursively. Symbolic links are followed, except those that form a cycle."""
    folder, real = Folder(path, bool(above) and options.as_class.match(path)), path.resolve()
    for entry in () if real in above else entries(path):
        child = path / entry.name
        if options.exclude.match(child):
            folder.excluded.append(child)
        elif child.is_dir() if entry.is_symlink() else entry.is_dir():
            inner = scan(child, options, above | {real})
            (folder.folders if inner.inputs else folder.without_inputs).append(inner)
            folder.inputs += inner.inputs
            folder.other_files += inner.other_files
            folder.excluded += inner.excluded
        elif options.kind.matches(child):
            folder.direct_inputs.append(child)
            folder.inputs.append(child)
        else:
            check_link(child)
            folder.other_files.append(child)
    return folder


def is_unlabelled_name(name: str) -> bool:
    """Whether a name means "no label", such as `no_label`, `Unlabeled`, `unsup` or `pred`."""
    return bool(UNLABELLED.fullmatch(normalise_name(name)))


def is_images_name(name: str) -> bool:
    """Whether a name just means images, such as `images`, `JPEGImages` or `train_img`."""
    rest = set(words(name)) - SPLIT_NAMES.keys()
    return bool(rest) and rest <= IMAGE_WORDS


def is_part_name(name: str) -> bool:
    """Whether a name is a numbered part, such as `part0` or `images_001`."""
    return bool(NUMBERED_PART.fullmatch(normalise_name(name)))


def is_split_name(name: str) -> bool:
    """Whether a name is only a split's, such as `test` or `test_images`, but not `test_tube`."""
    rest = set(words(name)) - IMAGE_WORDS
    return len(rest) == 1 and rest <= SPLIT_NAMES.keys()
