"""Splits a stream into batches, and maps a function over them in this process."""

import itertools
from collections.abc import Iterable, Iterator

from workloads.base import Mapper, Workload

BATCH_SIZE = 32


def batched[T](items: Iterable[T], size: int = BATCH_SIZE) -> Iterator[list[T]]:
    """Yield lists of up to `size` items. Unlike a tuple, a list can index a tensor's rows."""
    return map(list, itertools.batched(items, size))


def in_process(workload: Workload) -> Mapper:
    """Return a Mapper that runs every batch in this process."""
    return lambda work, batches: (work(workload, batch) for batch in batches)
