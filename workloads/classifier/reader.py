"""What the classifier needs in order to read one kind of data."""

from collections.abc import Callable, Iterator
from itertools import tee
from pathlib import Path
from typing import Any, NamedTuple

from workloads.base import Data, LabelledSample, Sample
from workloads.classifier.data.layout import Layout
from workloads.errors import ExpertGateError
from workloads.fingerprint import sample_fingerprint
from workloads.loading import decode_all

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

    def checked(self, samples: Samples) -> Iterator[tuple[Sample, bool, str | None]]:
        """Read the samples, and add to each the reason why it cannot be used, if there is one."""
        first, second = tee(samples)
        results = decode_all(self.check, (sample for sample, _ in first))
        for (sample, result), (_, validation_only) in zip(results, second, strict=True):
            failed = isinstance(result, ExpertGateError)
            yield sample, validation_only, f"{sample.name}: {result}" if failed else None

    def identify(self, sample: Sample) -> LabelledSample:
        """Return a sample's fingerprint and label."""
        return LabelledSample(sample_fingerprint(self.content(sample.load())), sample.truth)

    def training_samples(self, data: Data) -> Samples:
        """Yield the samples to learn from, without those that the user lets be skipped."""
        pairs = learned_samples(self.layout(data))
        if not data.skip_unreadable:
            return pairs
        return ((sample, held) for sample, held, error in self.checked(pairs) if not error)


def learned_samples(layout: Layout) -> Samples:
    """Yield the training split, then the validation split."""
    train, validation = layout.read("train"), layout.read("validation")  # both are checked here
    yield from ((sample, False) for sample in train)
    yield from ((sample, True) for sample in validation)
