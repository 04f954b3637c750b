"""Says where each split of a task's data is read from, and fills that in for class folders."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from workloads.base import Sample
from workloads.classifier.data.folders import (
    class_notes,
    file_sample,
    read_class_folders,
    skip_wrappers,
    split_folders,
)
from workloads.classifier.data.options import Options
from workloads.classifier.data.tree import Folder
from workloads.errors import ExpertGateError
from workloads.reading.files import Split


class Part(NamedTuple):
    """One source of a split's samples: a folder of classes, a set of tables, or a data set."""

    read: Callable[[], Iterator[Sample]]
    """Validates the labels when called, and returns samples that load lazily."""
    path: Path | None = None
    """The path that a user can give to read only this part, if there is one."""


@dataclass
class Layout:
    """Where each split's samples are read from."""

    options: Options
    parts: dict[Split | None, list[Part]] = field(default_factory=dict)
    """By split. Data with no splits is all under None."""
    notes: list[str] = field(default_factory=list)
    """Warnings about files and possible labels that are not used."""

    def read(self, split: Split) -> Iterator[Sample]:
        """Return a split's labelled samples. Data without splits serves as both train and test."""
        parts = self.parts.get(split, [] if split == "validation" else self.parts.get(None))
        if parts is None:
            path = next((part.path for group in self.parts.values() for part in group), None)
            raise ExpertGateError(
                f"The data has no {split} split with labels, only "
                f"{' and '.join(map(str, self.parts))}. {' '.join([*self.notes, 'Add one'])}"
                + (f", or give the path of the part to use, such as NAME={path}." if path else ".")
            )
        return chain.from_iterable([part.read() for part in parts])

    def note_unused(self, which: str, unused: Sequence[Path]) -> None:
        """Warn of some input files, if there are any."""
        if unused:
            self.notes.append(
                f"{self.options.kind.noun.title()}s {which} are not used: {len(unused):,}, "
                f"such as {unused[0]}."
            )


def add_folders(layout: Layout, tree: Folder) -> None:
    """Add the splits that folder names label."""
    top, options = skip_wrappers(tree), layout.options
    splits = split_folders(top, options)
    for split, folders in splits.items():
        for folder in folders:
            add_class_folders(layout, split, folder)
    if splits:
        used = {file for group in splits.values() for folder in group for file in folder.inputs}
        layout.note_unused("outside the splits", not_among(tree.inputs, used))
    else:
        add_class_folders(layout, None, top)


def add_one_class(layout: Layout, folder: Folder, known_classes: Sequence[str]) -> None:
    """Take a folder of files as the one class of an extension."""
    name, as_class = folder.name or folder.path.resolve().name, layout.options.as_class
    if not as_class.match(folder.path) and name not in known_classes:
        raise ExpertGateError(
            f"The {layout.options.kind.noun}s in {folder.path} are in no class folder. If they are "
            f"all of a new class named {name!r}, add {as_class.spell([name])}. Otherwise sort them "
            "into one folder for each class."
        )
    layout.parts[None] = [Part(lambda: (file_sample(path, name) for path in folder.inputs))]


def add_class_folders(layout: Layout, split: Split | None, folder: Folder) -> None:
    """Add a folder of class folders to a split."""
    classes = skip_wrappers(folder)
    part = Part(partial(read_class_folders, classes, layout.options), folder.path)
    layout.parts.setdefault(split, []).append(part)
    layout.notes += class_notes(classes, layout.options)


def not_among(files: Iterable[Path], used: set[Path]) -> list[Path]:
    """Return the files not in `used`, resolving links and `..` in their folders first."""
    if not (rest := [file for file in files if file not in used]):
        return []
    real = cache(Path.resolve)
    known = {(real(file.parent), file.name) for file in used}
    return [file for file in rest if (real(file.parent), file.name) not in known]


def unsupported_notes(tree: Folder, options: Options) -> list[str]:
    """Warn of files that may be meant as inputs, but cannot be read."""
    files = [file for file in tree.other_files if file.suffix.lower() in options.kind.unsupported]
    if not files:
        return []
    return [
        f"Files of a kind that cannot be read are not used: {len(files):,}, such as {files[0]}. "
        f"To use them, save them as {options.kind.formats}."
    ]
