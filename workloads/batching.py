"""Cuts a stream into batches."""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import TypeVar

T = TypeVar("T")

BATCH_SIZE = 32


def batched(items: Iterable[T], size: int = BATCH_SIZE) -> Iterator[list[T]]:
    """itertools.batched, which Python 3.11 lacks."""
    stream = iter(items)
    while batch := list(islice(stream, size)):
        yield batch
