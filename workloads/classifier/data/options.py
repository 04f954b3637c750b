"""The user's options for reading a folder or a table, and path matching for them."""

import glob
import os
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from workloads.base import Data
from workloads.spelling import option


class FileKind(NamedTuple):
    """The files that each hold one input, and the words for them in messages."""

    noun: str
    matches: Callable[[Path], bool]
    unsupported: frozenset[str]
    """The suffixes of files that may be meant as inputs, but cannot be read."""
    formats: str
    """What to save those as."""
    table: str
    """The table that can label the inputs, in place of folders."""


class Patterns:
    """The values of the option `exclude` or `as_class`, tracking which have matched.

    A value matches the end of a path, and may hold `*`. One that starts with `./` is a whole path,
    from the data's folder or from the working directory.
    """

    def __init__(self, name: str, values: Sequence[str], root: Path) -> None:
        self._name, self._root = name, root
        self._globs = [(value, pattern) for value in values for pattern in self._globs_of(value)]
        self._unmatched = dict.fromkeys(values)

    def match(self, path: Path) -> bool:
        """Whether any value matches this path."""
        matched = [value for value, pattern in self._globs if _absolute(path).match(pattern)]
        for value in matched:
            self._unmatched.pop(value, None)
        return bool(matched)

    def match_label(self, label: str) -> bool:
        """Whether any value equals this label exactly."""
        self._unmatched.pop(label, None)
        return any(value == label for value, _ in self._globs)

    def spell(self, names: Iterable[str]) -> str:
        """Spell the option that matches these names anywhere in the data, for a message."""
        return option(self._name, list(dict.fromkeys(names)))

    def spell_path(self, *paths: Path) -> str:
        """Spell the option that matches only these paths, for a message."""
        return self.spell(f"./{path.relative_to(self._root).as_posix()}" for path in paths)

    def notes(self) -> list[str]:
        """Return a warning for each value that has matched nothing."""
        return [
            f"{self.spell([value])} matches nothing in this task's data. Check its spelling."
            for value in self._unmatched
        ]

    def _globs_of(self, value: str) -> list[str]:
        pattern = Path(value.replace("[", "[[]"))
        if not value.startswith(("./", "../")):
            return [str(pattern)] if pattern.parts else []
        starts = (glob.escape(str(_absolute(start))) for start in (self._root, Path()))
        return [os.path.normpath(start / pattern) for start in starts]


class Options:
    """The reading options of a `Data`, with paths relative to `root`, the data's folder."""

    def __init__(self, data: Data, root: Path, kind: FileKind) -> None:
        self.root, self.kind = root, kind
        self.columns = data.columns
        self.images = data.images
        self.skip_unreadable = data.skip_unreadable
        self.exclude = Patterns("exclude", data.exclude, root)
        self.as_class = Patterns("as_class", data.as_class, root)
        self._excluded_folders: dict[Path, bool] = {}

    def excludes(self, file: Path) -> bool:
        """Whether `exclude` matches a file, or a folder that contains it."""
        return self.exclude.match(file) or self._excludes_folder(file.parent)

    def notes(self) -> list[str]:
        """Return warnings about unmatched values. Not errors: they may match in another task."""
        return self.exclude.notes() + self.as_class.notes()

    def _excludes_folder(self, folder: Path) -> bool:
        if folder not in self._excluded_folders:
            starts = filter(None, (self.root, self.images))
            is_above = any(_absolute(start).is_relative_to(_absolute(folder)) for start in starts)
            is_top = is_above or folder == folder.parent
            self._excluded_folders[folder] = not is_top and self.excludes(folder)
        return self._excluded_folders[folder]


def _absolute(path: Path) -> Path:
    return Path(os.path.abspath(path))  # noqa: PTH100 (resolving would rename a linked folder)
