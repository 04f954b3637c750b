"""Resolves the paths, URLs and ids in a table to local image files."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import cache, cached_property
from pathlib import Path
from urllib.parse import unquote

from workloads.classifier.data.options import Options
from workloads.classifier.data.tree import Folder, scan
from workloads.errors import ExpertGateError
from workloads.reading.files import IGNORED_PREFIXES, split_named, split_of
from workloads.reading.images import SUFFIXES, names_an_image
from workloads.spelling import option

PROBED_ROWS = 50
SEARCH_DEPTH = 4
"""How far down from a table that is given by itself its images are sought."""
URL = re.compile(r"[a-zA-Z][a-zA-Z0-9]+://[^/]*/([^?#]*)")
LABEL_STUDIO_LOCAL = re.compile(r"/data/local-files/\?d=([^&]*)")
LABEL_STUDIO_UPLOAD = re.compile(r"(.*\bupload/\d+/)[0-9a-f]+-([^/]+)")
"""Label Studio puts a hash before the name of each file that is uploaded to it."""

Search = Callable[[str], list[Path]]
"""Gives the files that a reference could stand for."""


def is_image_reference(cell: object) -> bool:
    """Whether a cell is a path or URL with an image's extension."""
    return isinstance(cell, str) and names_an_image(_candidate_paths(cell)[0])


class Locator:
    """Finds image files under `images` if given, else the task's folder, else the table's."""

    def __init__(self, options: Options, tree: Folder | None = None) -> None:
        if options.images and not options.images.is_dir():
            raise ExpertGateError(
                f"{options.images} is not a folder. Check the path of {option('images')}.",
                "invalid_option",
            )
        self._options, self._task_tree = options, tree
        self._root = options.images or options.root
        self._indexes: dict[int, dict[str, list[Path]]] = {}

    @cached_property
    def tree(self) -> Folder | None:
        """The folder whose images all belong to the task, if there is one."""
        return scan(self._root, self._options) if self._options.images else self._task_tree

    def has_file(self, cell: object) -> bool:
        """Whether a cell is the name of a file that is searched, with or without its extension."""
        return _key(str(cell).replace("\\", "/").rpartition("/")[2]) in self._index(1)

    def locate(self, table: Path, references: Sequence[str]) -> list[Path | None]:
        """Return each reference's file or, if it is missing, the path where it was expected.

        One search rule is chosen for the whole table, so that a missing file is never replaced by
        another of the same name.
        """
        start = self._options.images or table.parent
        given = list(filter(None, references))
        probes = given[:: max(1, len(given) // PROBED_ROWS)]

        def hits(search: Search) -> int:
            return sum(bool(search(probe)) for probe in probes)

        search = _from_folder(start)
        if probes and not hits(search):
            searches = [next(filter(hits, self._by_ending(table, probes)), search)]
            if not self._options.images:
                searches.append(_from_folder(start.absolute().parent))
            search = max(searches, key=hits)
        return [
            self._single_match(table, search(cell)) or start / _candidate_paths(cell)[0]
            if cell
            else None
            for cell in references
        ]

    def _single_match(self, table: Path, files: list[Path]) -> Path | None:
        if len(files) > 1:
            files = [file for file in files if not self._options.excludes(file)] or files[:1]
        if len(files) > 1:
            is_one_folder = files[0].parent == files[1].parent
            or_folder = f", or name the images' folder with {option('images', 'DIR')}"
            raise ExpertGateError(
                f"A row of {table} could name {files[0]} or {files[1]}. "
                "Write each path in full, from the table's own folder"
                + ("." if is_one_folder else f"{or_folder}.")
            )
        return files[0] if files else None

    def _by_ending(self, table: Path, probes: Sequence[str]) -> Iterator[Search]:
        """Yield searches that drop more and more leading folders, for paths from other machines."""
        scopes = self._scopes(table)
        for dropped in range(max(_candidate_paths(probe)[0].count("/") for probe in probes) + 1):
            yield from (self._search(dropped, scope) for scope in scopes)

    def _scopes(self, table: Path) -> list[Callable[[Path], bool]]:
        """Return filters on an image's folder, narrowest first: splits often reuse file names."""
        split = split_named(str(table.relative_to(self._options.root)))
        split_at = cache(lambda folder: split_of(folder.relative_to(self._root)))
        is_inside = table.parent != self._root and table.is_relative_to(self._root)
        scopes: list[Callable[[Path], bool]] = [
            lambda folder: is_inside and folder.is_relative_to(table.parent),
            lambda folder: split is not None and split_at(folder) == split,
            lambda folder: (split, split_at(folder)) != ("train", "test"),
        ]
        return [cache(scope) for scope in scopes]

    def _search(self, dropped: int, in_scope: Callable[[Path], bool]) -> Search:
        def search(reference: str) -> list[Path]:
            for candidate in _candidate_paths(reference):
                ending = [part for part in candidate.split("/")[dropped:] if part not in ("", ".")]
                found = self._index(len(ending)).get(_key("/".join(ending)), []) if ending else []
                if files := [file for file in found if in_scope(file.parent)]:
                    return [file for file in files if ending[-1] in (file.name, file.stem)] or files
            return []

        return search

    def _index(self, length: int) -> dict[str, list[Path]]:
        """The files by the last `length` parts of their paths, with and without the extension."""
        if length not in self._indexes:
            index = self._indexes[length] = defaultdict(list)
            for file in self._files:
                index[key := _key("/".join(file.parts[-length:]))].append(file)
                if file.suffix.lower() in SUFFIXES:
                    index[key.rpartition(".")[0]].append(file)
        return self._indexes[length]

    @cached_property
    def _files(self) -> list[Path]:
        """The image files, including excluded ones, so their rows are not reported as missing."""
        if self.tree:
            left_out = (file for path in self.tree.excluded for file in (path, *path.rglob("*")))
            return self.tree.inputs + [file for file in left_out if names_an_image(file.name)]
        near = (self._root.glob("/".join("*" * depth)) for depth in range(1, SEARCH_DEPTH + 1))
        return sorted(
            file
            for files in near
            for file in files
            if (file.suffix.lower() in SUFFIXES or (not file.suffix and file.is_file()))
            and not any(
                part.startswith(IGNORED_PREFIXES) for part in file.relative_to(self._root).parts
            )
        )


def _from_folder(folder: Path) -> Search:
    def search(reference: str) -> list[Path]:
        files = (folder / candidate for candidate in _candidate_paths(reference))
        # Unlike Path.is_file, this does not raise on a cell that is too long for a name.
        return next(([file] for file in files if os.path.isfile(file)), [])  # noqa: PTH113

    return search


def _candidate_paths(reference: str) -> list[str]:
    """The paths that a reference may stand for, most literal first. A URL is never fetched."""
    path = reference.replace("\\", "/")
    if found := LABEL_STUDIO_LOCAL.search(path) or URL.match(path):
        path = found[1]
    paths = [path, unquote(path)] if "%" in path else [path]
    if upload := "upload/" in path and LABEL_STUDIO_UPLOAD.fullmatch(paths[-1]):
        paths.append(upload[1] + upload[2])
    return paths


def _key(path: str) -> str:
    """Normalise what differs between systems: letter case, Unicode form and spaces."""
    return unicodedata.normalize("NFC", path).casefold().replace(" ", "_")
