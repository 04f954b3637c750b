"""Access to a store's files, on a disk or in a bucket."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from orchestrator.store.bucket import Bucket
from orchestrator.store.disk import Disk
from orchestrator.store.locations import Location, resolve
from workloads.batching import batched
from workloads.errors import ExpertGateError

READERS = 8

Files = Disk | Bucket


class DamageError(ExpertGateError):
    """A file of the store is missing, or does not match its checksum."""

    def __init__(self, root: object, key: str, fault: str) -> None:
        message = f"The store's file {root}/{key} {fault}. Restore it from a copy."
        super().__init__(message, "damaged_file")
        self.root, self.key, self.fault = root, key, fault

    def __reduce__(self) -> tuple[object, ...]:
        return DamageError, (self.root, self.key, self.fault)


def files_at(location: Location) -> Files:
    """Open the backend for a location."""
    root = resolve(location)
    return Disk(root) if isinstance(root, Path) else Bucket(root)


def prefetch[K, T](read: Callable[[K], T], keys: Iterable[K]) -> Iterator[T]:
    """Yield `read(key)` for each key in order, several at once to hide a bucket's latency."""
    with ThreadPoolExecutor(READERS) as pool:
        for batch in batched(keys, 4 * READERS):
            yield from pool.map(read, batch)
