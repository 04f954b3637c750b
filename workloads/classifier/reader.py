"""What the classifier needs in order to read one kind of data."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from workloads.base import Data, LabelledSample, Sample
from workloads.classifier.data.layout import Layout
from workloads.errors import ExpertGateError, about
from workloads.fingerprint import sample_fingerprint

Samples = Iterator[tuple[Sample, bool]]
"""Each sample to learn from, and whether it is in the user's validation split."""


class Reader(NamedTuple):
    """Reads labelled samples, with no backbone."""

    layout: Callable[[Data], Layout]
    """Detects where each split's samples are."""
    check: Callable[[Any], object]
    """Raises ExpertGateError unless what a sample loads can be used."""
    content: Callable[[Any], Path | bytes]
    """Gives the file or the bytes that identify what a sample loads."""

    def read_error(self, sample: Sample) -> str | None:
        """Say why a sample cannot be used, or return None if it can."""
        try:
            with about(sample.name):
                self.check(sample.load())
        except ExpertGateError as error:
            return str(error)
        return None

    def identify(self, sample: Sample) -> LabelledSample:
        """Return a sample's fingerprint and label."""
        return LabelledSample(sample_fingerprint(self.content(sample.load())), sample.truth)

    def training_samples(self, data: Data) -> Samples:
        """Yield the samples to learn from, without those that the user lets be skipped."""
        pairs = learned_samples(self.layout(data))
        return (pair for pair in pairs if not (data.skip_unreadable and self.read_error(pair[0])))


def learned_samples(layout: Layout) -> Samples:
    """Yield the training split, then the validation split."""
    train, validation = layout.read("train"), layout.read("validation")  # both are checked here
    yield from ((sample, False) for sample in train)
    yield from ((sample, True) for sample in validation)
