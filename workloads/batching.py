"""Splits a stream into batches, and maps a function over them in this process."""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import TypeVar

from workloads.base import Mapper, Workload

T = TypeVar("T")

BATCH_SIZE = 32


def batched(items: Iterable[T], size: int = BATCH_SIZE) -> Iterator[list[T]]:
    """Yield lists of up to `size` items, like `itertools.batched`, which Python 3.11 lacks."""
    stream = iter(items)
    while batch := list(islice(stream, size)):
        yield batch


def in_process(workload: Workload) -> Mapper:
    """Return a Mapper that runs every batch in this process."""
    return lambda work, batches: (work(workload, batch) for batch in batches)
