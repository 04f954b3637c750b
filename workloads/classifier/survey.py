"""Validates a task's training data before any training starts."""

import filecmp
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from unicodedata import normalize

from workloads.base import Advance, Data, LabelledSample, Sample, Survey
from workloads.classifier.reader import Reader, learned_samples
from workloads.errors import ExpertGateError
from workloads.fingerprint import Fingerprint
from workloads.spelling import option

MIN_SAMPLES = 10
"""The fewest training samples that a task can have."""
MAX_LISTED_ERRORS = 5
"""The most unreadable samples that one message lists."""


def survey(reader: Reader, data: Data, advance: Advance) -> Survey:
    """Read every sample and check the classes, so that bad data fails before training starts."""
    counts: Counter[str] = Counter()
    validation: Counter[str] = Counter()
    errors, failed_labels, fingerprint = [], set(), Fingerprint()
    layout, copies = reader.layout(data), _Copies()
    noun = layout.options.kind.noun
    labelled: dict[LabelledSample, str] = {}
    for sample, validation_only, error in reader.checked(learned_samples(layout)):
        if error:
            errors.append(error)
            failed_labels |= {sample.truth} - {None}
        else:
            (validation if validation_only else counts)[sample.truth] += 1
            fingerprint.add(reader.content(sample.load()), sample.truth, validation_only)
            if not validation_only:
                labelled[reader.identify(sample)] = sample.name
            copies.add(sample)
        advance(1)

    if errors and not data.skip_unreadable:
        unlisted = len(errors) - MAX_LISTED_ERRORS
        more = [f"And {unlisted} more."] if unlisted > 0 else []
        remedy = f"To learn from the rest, add {option('skip_unreadable', True)}."
        raise ExpertGateError("\n".join([*errors[:MAX_LISTED_ERRORS], *more, remedy]))
    if emptied := sorted(failed_labels - counts.keys()):
        raise ExpertGateError(
            f"No training {noun} of the class {emptied[0]!r} can be read. Repair or drop the class."
        )
    if not counts:
        raise ExpertGateError(f"There are no training {noun}s. Add some.")
    if not data.known_classes:
        _check_counts(counts, noun)
    _check_names(counts)
    if unseen := sorted(validation.keys() - counts.keys() - set(data.known_classes)):
        raise ExpertGateError(
            f"The class {unseen[0]!r} is in the validation split but not in the training split. "
            f"Check its spelling, or add training {noun}s of it."
        )
    notes = layout.notes + layout.options.notes() + copies.notes(noun)
    samples = counts.total() + validation.total()
    return Survey(samples, frozenset(counts), errors, notes, str(fingerprint), labelled)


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

    def notes(self, noun: str) -> list[str]:
        return [
            f"Files that are copied into another class: {len(self._pairs):,}, such as {first} and "
            f"{second}. Give each {noun} one label."
            for first, second in self._pairs[:1]
        ]


def _check_counts(counts: Counter[str], noun: str) -> None:
    if len(counts) == 1:
        raise ExpertGateError(
            f"There is only one class, {next(iter(counts))!r}. "
            f"A task needs at least two: add {noun}s of another."
        )
    if counts.total() < MIN_SAMPLES:
        raise ExpertGateError(
            f"There are only {counts.total()} training {noun}s. "
            f"A task needs at least {MIN_SAMPLES}."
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
