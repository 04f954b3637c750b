"""Loads samples in order, and decodes their files on several threads."""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from workloads.base import Sample
from workloads.errors import ExpertGateError, about
from workloads.parallel import map_ahead


def decode_all[T](
    decode: Callable[[Any], T], samples: Iterable[Sample]
) -> Iterator[tuple[Sample, T | ExpertGateError]]:
    """Yield each sample with `decode` of what it loads, or with the reason why it has none.

    A user's data set, and the objects that it gives, need not be thread-safe. Only files are.
    """

    def load(sample: Sample) -> tuple[Sample, Any]:
        try:
            return sample, sample.load()
        except ExpertGateError as error:
            return sample, error

    def work(item: tuple[Sample, Any]) -> tuple[Sample, T | ExpertGateError]:
        sample, loaded = item
        try:
            return sample, loaded if isinstance(loaded, ExpertGateError) else decode(loaded)
        except ExpertGateError as error:
            return sample, error

    return map_ahead(work, map(load, samples), lambda item: isinstance(item[1], bytes | Path))


def decode_or_raise[T](decode: Callable[[Any], T], samples: Iterable[Sample]) -> list[T]:
    """Like `decode_all`, but raise the first error, with its sample's name."""
    results = []
    for sample, result in decode_all(decode, samples):
        if isinstance(result, ExpertGateError):
            with about(sample.name):
                raise result
        results.append(result)
    return results
