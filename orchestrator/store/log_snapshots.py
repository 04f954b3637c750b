"""Snapshots of the log: runs of entries in one file each, so that a long log opens quickly.

They are only a cache. One that is damaged, or is not of this log, is ignored and written again.
docs/store.md describes the format.
"""

import hashlib
import io
import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import fields
from functools import lru_cache
from itertools import accumulate, chain, pairwise
from typing import Any, NamedTuple, Self
from zipfile import ZIP_DEFLATED, ZIP_STORED, ZipFile, ZipInfo

from orchestrator.store.files import Files, prefetch
from orchestrator.store.versions import Entry
from workloads.batching import batched

FOLDER = "snapshots"
NAME = re.compile(r"(\d{8})-(\d{8})-([0-9a-f]{64})\.zip")
SIZES = (128, 1024, 8192)
"""The numbers of entries that a snapshot can have. Each is merged from those of the size before."""
BLOCK = 64
"""The number of entries that are compressed together, and so read together."""
OUTLINE = [each.name for each in fields(Entry) if each.name not in ("texts", "row")]


class Head(NamedTuple):
    """A place in the log, such as its end."""

    entries: int
    """How many come before it."""
    checksum: str
    """Of the last of those."""


class LogSnapshot(Sequence[bytes]):
    """The entries from `start` to `end`, as JSON, grouped by namespace."""

    def __init__(self, content: bytes) -> None:
        self.content, self._zip = content, ZipFile(io.BytesIO(content))
        index = json.loads(self._zip.read("index.json"))
        self.start, self.end = Head(*index["start"]), Head(*index["end"])
        self.deleted: list[str] = index["deleted"]
        self.namespaces: dict[str, int] = index["namespaces"]
        """The number of entries that each has here."""
        rows = accumulate(self.namespaces.values(), initial=0)
        outlines = self._zip.read("outlines.jsonl").split(b"\n")
        self._outlines = dict(zip(self.namespaces, zip(rows, outlines, strict=False), strict=True))

    @classmethod
    def of(cls, start: Head, end: Head, entries: Iterable[tuple[str, Entry]]) -> Self:
        """Make the snapshot of these entries, each with its namespace."""
        grouped, deleted = defaultdict(list), list[str]()
        for namespace, entry in entries:
            grouped[namespace].append(entry)
            deleted += entry.change.delete if entry.action == "gc" else ()
        counts = {namespace: len(own) for namespace, own in grouped.items()}
        index = {"start": start, "end": end, "deleted": deleted, "namespaces": counts}
        outlines = (json.dumps(list(map(_outline, own))) for own in grouped.values())
        texts = (entry.texts[entry.row] for entry in chain(*grouped.values()))
        with ZipFile(content := io.BytesIO(), "w") as archive:
            # With ZipInfo's fixed date, two writers make the same file.
            archive.writestr(ZipInfo("index.json"), json.dumps(index), ZIP_STORED)
            archive.writestr(ZipInfo("outlines.jsonl"), "\n".join(outlines), ZIP_STORED)
            for number, block in enumerate(batched(texts, BLOCK)):
                archive.writestr(ZipInfo(f"{number}.jsonl"), b"\n".join(block), ZIP_DEFLATED, 1)
        return cls(content.getvalue())

    @property
    def name(self) -> str:
        """Its first and last entries' numbers, and its checksum."""
        digest = hashlib.sha256(self.content).hexdigest()
        return f"{self.start.entries:08}-{self.end.entries - 1:08}-{digest}.zip"

    def entries(self, namespace: str) -> list[Entry]:
        """Return one namespace's entries, in order."""
        first, outlines = self._outlines.get(namespace, (0, b"[]"))
        return [Entry(self, row, **each) for row, each in enumerate(json.loads(outlines), first)]

    def __len__(self) -> int:
        return self.end.entries - self.start.entries

    def __getitem__(self, row: Any) -> Any:
        return _block(self._zip, row // BLOCK)[row % BLOCK]


def read_snapshots(files: Files, start: Head) -> list[LogSnapshot]:
    """Return the fewest intact snapshots that follow one another from `start`."""
    longest = {int(found[1]): found for found in map(NAME.fullmatch, _names(files)) if found}
    names, first = [], start.entries
    while found := longest.get(first):
        names.append(found[0])
        first = max(first, int(found[2])) + 1

    def read(name: str) -> LogSnapshot | None:
        with suppress(FileNotFoundError):
            content = files.read(f"{FOLDER}/{name}")
            if name.endswith(f"{hashlib.sha256(content).hexdigest()}.zip"):
                return LogSnapshot(content)
        return None

    chained: list[LogSnapshot] = []
    for snapshot in prefetch(read, names):
        if snapshot is None or snapshot.start != (chained[-1].end if chained else start):
            break
        chained.append(snapshot)
    return chained


def write_snapshots(files: Files, snapshots: Sequence[LogSnapshot]) -> None:
    """Write these, in place of any others that begin where they do and are no shorter."""
    present = _names(files)
    for snapshot in snapshots:
        first, last, _ = (name := snapshot.name).split("-")
        for other in present:
            if other.startswith(first) and other >= f"{first}-{last}":
                files.delete(f"{FOLDER}/{other}")
        files.create(f"{FOLDER}/{name}", snapshot.content)


def merged(snapshots: list[LogSnapshot]) -> list[LogSnapshot]:
    """Merge the last snapshots, for as long as they add up to one of the next size."""
    for small, large in pairwise(SIZES):
        last = snapshots[-(large // small) :]
        if all(len(each) == small for each in last) and sum(map(len, last)) == large:
            whole = LogSnapshot.of(last[0].start, last[-1].end, _all_entries(last))
            snapshots = [*snapshots[: -len(last)], whole]
    return snapshots


def _all_entries(snapshots: Iterable[LogSnapshot]) -> Iterator[tuple[str, Entry]]:
    for snapshot in snapshots:
        for namespace in snapshot.namespaces:
            yield from ((namespace, entry) for entry in snapshot.entries(namespace))


def _names(files: Files) -> list[str]:
    return sorted(files.list(FOLDER))


def _outline(entry: Entry) -> dict[str, Any]:
    return {key: value for key in OUTLINE if (value := getattr(entry, key)) or value == 0}


@lru_cache(64)
def _block(archive: ZipFile, number: int) -> list[bytes]:
    return archive.read(f"{number}.jsonl").split(b"\n")
