"""Reads a task's training data and refuses what cannot be learned."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from workloads.base import Advance, Sample, Survey
from workloads.classification.data.sources import read_split
from workloads.classification.images import to_pixels
from workloads.errors import ExpertGateError

MIN_IMAGES = 10
NAMED_FAULTS = 5


def survey(data: Any, advance: Advance) -> Survey:
    """Decode every image, so that no fault waits until training is under way."""
    counts: Counter[str] = Counter()
    validation: Counter[str] = Counter()
    faults = []
    for sample, validation_only in training_samples(data):
        (validation if validation_only else counts)[sample.truth] += 1
        try:
            sample_pixels(sample, 1)
        except ExpertGateError as error:
            faults.append(str(error))
        advance(1)

    if faults:
        more = [f"And {len(faults) - NAMED_FAULTS} more."] if len(faults) > NAMED_FAULTS else []
        raise ExpertGateError("\n".join(faults[:NAMED_FAULTS] + more))
    if not counts:
        raise ExpertGateError("There are no training images. Add some.")
    if len(counts) == 1:
        raise ExpertGateError(
            f"There is only one class, {next(iter(counts))!r}. "
            "A task needs at least two: add images of another."
        )
    if counts.total() < MIN_IMAGES:
        raise ExpertGateError(
            f"There are only {counts.total()} training images. A task needs at least {MIN_IMAGES}."
        )
    if untaught := sorted(validation.keys() - counts.keys()):
        raise ExpertGateError(
            f"The class {untaught[0]!r} is in the validation split but not in the training split. "
            "Check its spelling, or add training images of it."
        )
    return Survey(counts.total() + validation.total(), frozenset(counts))


def training_samples(data: Any) -> Iterator[tuple[Sample, bool]]:
    """Each sample, and whether the user set it aside for validation."""
    yield from ((sample, False) for sample in read_split(data, "train"))
    yield from ((sample, True) for sample in read_split(data, "validation"))


def sample_pixels(sample: Sample, size: int) -> Tensor:
    try:
        return to_pixels(sample.load(), size)
    except ExpertGateError as error:
        raise ExpertGateError(f"{sample.name}: {error}") from None
