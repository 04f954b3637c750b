"""What the log and the store's other files have in common, on a disk or in a bucket."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

from orchestrator.store.bucket import Bucket
from orchestrator.store.disk import Disk
from orchestrator.store.places import Location, resolve
from workloads.batching import batched
from workloads.errors import ExpertGateError

T = TypeVar("T")

READERS = 8

Files = Disk | Bucket


class DamageError(ExpertGateError):
    def __init__(self, root: object, key: str, fault: str) -> None:
        super().__init__(root, key, fault)  # all of them, so that it can be pickled
        self.key, self.fault = key, fault

    def __str__(self) -> str:
        return "The store's file {}/{} {}. Restore it from a copy.".format(*self.args)


def files_at(location: Location) -> Files:
    root = resolve(location)
    return Disk(root) if isinstance(root, Path) else Bucket(root)


def ahead(read: Callable[[str], T], keys: Iterable[str]) -> Iterator[T]:
    """A few at once, since a bucket is far away."""
    with ThreadPoolExecutor(READERS) as pool:
        for batch in batched(keys, 4 * READERS):
            yield from pool.map(read, batch)
