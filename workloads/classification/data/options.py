"""The user's options for reading one folder or table, and how messages spell them."""

import glob
import os
import shlex
from collections.abc import Iterable, Sequence
from pathlib import Path

from workloads.base import Data


class Patterns:
    """The values of `--exclude` or `--as-class`. Remembers which of them have matched.

    A value matches the end of a path, and may hold `*`. One that starts with `./` is a whole path,
    from the data's folder or from the working directory.
    """

    def __init__(self, flag: str, values: Sequence[str], root: Path) -> None:
        self._flag, self._root = flag, root
        self._globs = [(value, each) for value in values for each in self._globs_of(value)]
        self._unmatched = dict.fromkeys(values)

    def match(self, path: Path) -> bool:
        matched = [value for value, each in self._globs if _absolute(path).match(each)]
        for value in matched:
            self._unmatched.pop(value, None)
        return bool(matched)

    def match_label(self, label: str) -> bool:
        """Whether a value is this label of a table's, letter for letter."""
        self._unmatched.pop(label, None)
        return any(value == label for value, _ in self._globs)

    def for_names(self, names: Iterable[str]) -> str:
        """The option as it is typed to match these names, wherever they are."""
        return " ".join(f"{self._flag} {shlex.quote(name)}" for name in dict.fromkeys(names))

    def for_path(self, path: Path) -> str:
        """The option as it is typed to match only this path."""
        return self.for_names([f"./{path.relative_to(self._root).as_posix()}"])

    def notes(self) -> list[str]:
        return [
            f"{self.for_names([value])} matches nothing in this task's data. Check its spelling."
            for value in self._unmatched
        ]

    def _globs_of(self, value: str) -> list[str]:
        pattern = Path(value.replace("[", "[[]"))
        if not value.startswith(("./", "../")):
            return [str(pattern)] if pattern.parts else []
        starts = (glob.escape(str(_absolute(start))) for start in (self._root, Path()))
        return [os.path.normpath(start / pattern) for start in starts]


class Options:
    """`Data`'s options, with names and paths taken from `root`, the folder that holds the data."""

    def __init__(self, data: Data, root: Path) -> None:
        self.root = root
        self.columns = data.columns
        self.images = data.images
        self.skip_unreadable = data.skip_unreadable
        self.exclude = Patterns("--exclude", data.exclude, root)
        self.as_class = Patterns("--as-class", data.as_class, root)
        self._excluded_folders: dict[Path, bool] = {}

    def excludes(self, file: Path) -> bool:
        """Whether a file is left out, by itself or with a folder that it lies in."""
        return self.exclude.match(file) or self._excludes_folder(file.parent)

    def notes(self) -> list[str]:
        """On values that have matched nothing. One command gives the same to all of its tasks."""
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
