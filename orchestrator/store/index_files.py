"""The files of the gates' index, which a namespace of many tasks keeps in its store.

They are only a cache, so that a new process need not read every gate. One that is absent or damaged
is made again, and a store that cannot be written does without.
"""

import hashlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple

from orchestrator.store.files import Files
from orchestrator.store.versions import Snapshot
from workloads.errors import ExpertGateError

MAX_FULL_SCAN = 128
"""A namespace of up to this many tasks has no index files, since every gate is scored in full."""
PAGE = 128
"""The mean number of gates in a file."""
CHECKSUM_BYTES = 32


class Page(NamedTuple):
    """Some consecutive tasks, whose part of the index is one file."""

    key: str
    gates: dict[str, str]
    """Each task's gate file."""
    last: str
    """The gate file that ends it. The final page has none, is still growing, and is not kept."""


def has_index(snapshot: Snapshot) -> bool:
    """Whether a version has too many tasks for a full scan."""
    return len(snapshot.tasks) > MAX_FULL_SCAN


def prefix_of(namespace: str) -> str:
    """Return the start of the keys of a namespace's files."""
    return f"index/{_digest([namespace])[:16]}-"


def projection_key(snapshot: Snapshot) -> str:
    """Name a version's projection. There is a new one for each eightfold growth in tasks."""
    return f"{prefix_of(snapshot.version.namespace)}{len(snapshot.tasks).bit_length() // 3}"


def pages_of(snapshot: Snapshot) -> Iterator[Page]:
    """Split a version's tasks into pages."""
    projection = projection_key(snapshot)
    gates = ((name, entry.gates[name]) for name, entry in snapshot.tasks.entries.items())
    for page in map(dict, chunked(gates, lambda gate: _ends_page(gate[1]))):
        last = next(reversed(page.values()))
        yield Page(f"{projection}-{_digest(page.values())}", page, last * _ends_page(last))


def keys_of(snapshot: Snapshot) -> set[str]:
    """Return the keys of the files that a version's index uses."""
    if not has_index(snapshot):
        return set()
    return {projection_key(snapshot), *(page.key for page in pages_of(snapshot))}


def chunked[T](items: Iterable[T], is_last: Callable[[T], bool]) -> Iterator[list[T]]:
    """Split by content-defined chunking, so that adding or removing an item changes one chunk."""
    chunk = []
    for item in items:
        chunk.append(item)
        if is_last(item):
            yield chunk
            chunk = []
    if chunk:
        yield chunk


def read_or_make(files: Files, key: str, make: Callable[[], bytes], basis: bytes = b"") -> bytes:
    """Return a file's content, making it unless it is intact and was made on the same `basis`."""

    def checksum(content: bytes) -> bytes:
        return hashlib.sha256(basis + content).digest()

    def read() -> bytes | None:
        with suppress(FileNotFoundError):
            stored = files.read(key)
            if stored[:CHECKSUM_BYTES] == checksum(content := stored[CHECKSUM_BYTES:]):
                return content
            with suppress(ExpertGateError, OSError):
                files.delete(key)
        return None

    if content := read():
        return content
    content = make()
    with suppress(ExpertGateError):
        if not files.create(key, checksum(content) + content):
            return read() or content  # another process was first, and all must use the same
    return content


def _ends_page(file: str) -> bool:
    return int(file[:4], 16) % PAGE == 0


def _digest(names: Iterable[str]) -> str:
    return hashlib.sha256(" ".join(names).encode()).hexdigest()
