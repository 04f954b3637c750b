"""Validates a task's training data before any training starts."""

import filecmp
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from unicodedata import normalize

from PIL import Image
from torch import Tensor

from workloads.base import Advance, Data, LabelledSample, Sample, Survey
from workloads.classification.data.label_files import MIN_IMAGES
from workloads.classification.data.layout import Layout
from workloads.classification.data.sources import layout_of
from workloads.errors import ExpertGateError, about
from workloads.fingerprint import Fingerprint, sample_fingerprint
from workloads.reading.images import Source, to_pixels
from workloads.spelling import option

MAX_LISTED_ERRORS = 5
"""The most unreadable images that one message lists."""


def survey(data: Data, advance: Advance) -> Survey:
    """Decode every image and check the classes, so that bad data fails before training starts."""
    counts: Counter[str] = Counter()
    validation: Counter[str] = Counter()
    errors, failed_labels, fingerprint = [], set(), Fingerprint()
    layout, copies = layout_of(data), _Copies()
    labelled: dict[LabelledSample, str] = {}
    for sample, validation_only in _samples(layout):
        if error := _read_error(sample):
            errors.append(error)
            failed_labels |= {sample.truth} - {None}
        else:
            (validation if validation_only else counts)[sample.truth] += 1
            fingerprint.add(_content(sample.load()), sample.truth, validation_only)
            if not validation_only:
                labelled[identify(sample)] = sample.name
            copies.add(sample)
        advance(1)

    if errors and not data.skip_unreadable:
        unlisted = len(errors) - MAX_LISTED_ERRORS
        more = [f"And {unlisted} more."] if unlisted > 0 else []
        remedy = f"To learn from the rest, add {option('skip_unreadable', True)}."
        raise ExpertGateError("\n".join([*errors[:MAX_LISTED_ERRORS], *more, remedy]))
    if emptied := sorted(failed_labels - counts.keys()):
        raise ExpertGateError(
            f"No training image of the class {emptied[0]!r} can be read. Repair or drop the class."
        )
    if not counts:
        raise ExpertGateError("There are no training images. Add some.")
    if not data.known_classes:
        _check_counts(counts)
    _check_names(counts)
    if unseen := sorted(validation.keys() - counts.keys() - set(data.known_classes)):
        raise ExpertGateError(
            f"The class {unseen[0]!r} is in the validation split but not in the training split. "
            "Check its spelling, or add training images of it."
        )
    notes = layout.notes + layout.options.notes() + copies.notes()
    samples = counts.total() + validation.total()
    return Survey(samples, frozenset(counts), errors, notes, str(fingerprint), labelled)


def training_samples(data: Data) -> Iterator[tuple[Sample, bool]]:
    """Yield each sample to learn from, and whether it is in the user's validation split."""
    pairs = _samples(layout_of(data))
    return (pair for pair in pairs if not (data.skip_unreadable and _read_error(pair[0])))


def identify(sample: Sample) -> LabelledSample:
    """Return a sample's fingerprint and label."""
    return LabelledSample(sample_fingerprint(_content(sample.load())), sample.truth)


def sample_pixels(sample: Sample, size: int) -> Tensor:
    """Decode a sample to [size, size, 3] uint8 pixels. Any error names the sample."""
    with about(sample.name):
        return to_pixels(sample.load(), size)


class _Copies:
    """Finds files that were copied into two classes: those with the same name, size and bytes."""

    def __init__(self) -> None:
        self._first: dict[tuple[str, int], tuple[Path, str]] = {}
        self._pairs: list[tuple[Path, Path]] = []

    def add(self, sample: Sample) -> None:
        if isinstance(file := sample.load(), Path):
            key = (file.name, file.stat().st_size)
            first, label = self._first.setdefault(key, (file, sample.truth))
            if label != sample.truth and filecmp.cmp(first, file, shallow=False):
                self._pairs.append((first, file))

    def notes(self) -> list[str]:
        return [
            f"Files that are copied into another class: {len(self._pairs):,}, such as {first} and "
            f"{second}. Give each image one label."
            for first, second in self._pairs[:1]
        ]


def _samples(layout: Layout) -> Iterator[tuple[Sample, bool]]:
    train, validation = layout.read("train"), layout.read("validation")  # both are checked here
    yield from ((sample, False) for sample in train)
    yield from ((sample, True) for sample in validation)


def _read_error(sample: Sample) -> str | None:
    try:
        sample_pixels(sample, 1)
    except ExpertGateError as error:
        return str(error)
    return None


def _content(source: Source) -> Path | bytes:
    return source.tobytes() if isinstance(source, Image.Image) else source


def _check_counts(counts: Counter[str]) -> None:
    if len(counts) == 1:
        raise ExpertGateError(
            f"There is only one class, {next(iter(counts))!r}. "
            "A task needs at least two: add images of another."
        )
    if counts.total() < MIN_IMAGES:
        raise ExpertGateError(
            f"There are only {counts.total()} training images. A task needs at least {MIN_IMAGES}."
        )


def _check_names(classes: Iterable[str]) -> None:
    seen: dict[str, str] = {}
    for name in sorted(classes):
        if name != name.encode(errors="replace").decode():
            raise ExpertGateError(f"The class name {name!a} is not UTF-8. Rename it.")
        # Single letters in two cases are two classes, as in handwriting.
        canonical = normalize("NFC", name).strip().casefold().removesuffix(".0")
        similar = seen.setdefault(canonical, name)
        if similar != name and len(similar + name) > 2:
            raise ExpertGateError(
                f"The classes {similar!a} and {name!a} may be one class, spelled in two ways. "
                "Spell them alike or, if they are two, make their names differ more."
            )
