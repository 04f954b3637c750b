"""Assigns a task's samples to cross-validation folds."""

from collections import defaultdict
from collections.abc import Sequence

from workloads.base import FOLDS, VALIDATION_ONLY
from workloads.errors import ExpertGateError

MAX_LISTED_CLASSES = 10
"""The most class names that one warning lists."""


def assign_folds(
    labels: Sequence[int], digests: Sequence[bytes], validation_only: Sequence[bool]
) -> list[int]:
    """Assign stratified folds, round-robin within each class.

    Samples are ordered by the digest of their content, so the folds do not depend on file names or
    order. Duplicates share a fold, even if one is in the user's validation split. Fold 0 validates:
    it gets a sample of every class that has two, and never a class's first.
    """
    distinct: dict[int, set[bytes]] = defaultdict(set)
    for label, digest, is_validation in zip(labels, digests, validation_only, strict=True):
        if not is_validation:
            distinct[label].add(digest)
    fold_of = {min(members): FOLDS - 1 for members in distinct.values()}
    offset = 0
    for _, members in sorted(distinct.items()):
        rest = sorted(members - fold_of.keys())
        folds = [(offset + index) % FOLDS for index in range(len(rest))]
        fold_of.update(zip(rest, folds if 0 in folds else [0, *folds[1:]], strict=False))
        offset += len(rest)
    return [fold_of.get(digest, VALIDATION_ONLY) for digest in digests]


def check_validation_fold(noun: str, folds: Sequence[int]) -> None:
    """Raise if a new task has nothing to validate on."""
    if 0 not in folds:
        raise ExpertGateError(
            f"No class has two different {noun}s, so none can be held out for validation. Add more."
        )


def data_warnings(
    noun: str,
    names: Sequence[str],
    digests: Sequence[bytes],
    folds: Sequence[int],
    validation_only: Sequence[bool],
    files: Sequence[str] = (),
) -> list[str]:
    """Warn of conflicting labels, and of leaks into the validation split."""
    notes, label_of = [], dict(zip(digests, names, strict=True))
    if conflicts := [at for at, digest in enumerate(digests) if names[at] != label_of[digest]]:
        first = conflicts[0]
        example = f" ({files[first]})" if files else ""
        notes.append(
            f"{noun.title()}s that are also in another class: {len(conflicts)}, such as in "
            f"{names[first]!r} and {label_of[digests[first]]!r}{example}. "
            f"Give each {noun} one label."
        )
    if copies := sum(validation_only) - folds.count(VALIDATION_ONLY):
        notes.append(
            f"The validation split repeats {copies} of the training {noun}s. "
            f"Those count as training {noun}s."
        )
    return notes


def unvalidated_classes(noun: str, names: Sequence[str], folds: Sequence[int]) -> list[str]:
    """Warn of classes that have no sample in the validation fold."""
    notes, held_out = [], min(folds)
    validated = {name for name, fold in zip(names, folds, strict=True) if fold == held_out}
    if missing := sorted(set(names) - validated):
        more = (
            f" and {len(missing) - MAX_LISTED_CLASSES} more"
            if len(missing) > MAX_LISTED_CLASSES
            else ""
        )
        notes.append(
            f"These classes have no {noun} to validate on, so they are learned but not measured: "
            f"{', '.join(map(repr, missing[:MAX_LISTED_CLASSES]))}{more}. Add {noun}s of them."
        )
    return notes
