"""Which images are held out to validate on."""

from collections import defaultdict
from collections.abc import Sequence

from workloads.base import FOLDS, VALIDATION_ONLY
from workloads.errors import ExpertGateError

NAMED_CLASSES = 10


def assign_folds(
    labels: Sequence[int], digests: Sequence[bytes], set_aside: Sequence[bool]
) -> list[int]:
    """Deal each class's images round the folds.

    The deal follows the pixels' digests, so it does not depend on file names or order, and copies
    of an image share a fold, even one that was set aside. Fold 0, which validates, gets an image of
    every class that has two, and never its first.
    """
    distinct: dict[int, set[bytes]] = defaultdict(set)
    for label, digest, aside in zip(labels, digests, set_aside, strict=True):
        if not aside:
            distinct[label].add(digest)
    fold_of = {min(members): FOLDS - 1 for members in distinct.values()}
    turn = 0
    for _, members in sorted(distinct.items()):
        rest = sorted(members - fold_of.keys())
        folds = [(turn + place) % FOLDS for place in range(len(rest))]
        fold_of.update(zip(rest, folds if 0 in folds else [0, *folds[1:]], strict=False))
        turn += len(rest)
    if 0 not in fold_of.values():
        raise ExpertGateError(
            "No class has two different images, so none can be held out for validation. Add more."
        )
    return [fold_of.get(digest, VALIDATION_ONLY) for digest in digests]


def notes_on(
    names: Sequence[str],
    digests: Sequence[bytes],
    folds: Sequence[int],
    set_aside: Sequence[bool],
    files: Sequence[str] = (),
) -> list[str]:
    """What the user should know about the labels and the validation data."""
    notes, label_of = [], dict(zip(digests, names, strict=True))
    if clashes := [at for at, digest in enumerate(digests) if names[at] != label_of[digest]]:
        first = clashes[0]
        example = f" ({files[first]})" if files else ""
        notes.append(
            f"Images that are also in another class: {len(clashes)}, such as in {names[first]!r} "
            f"and {label_of[digests[first]]!r}{example}. Give each image one label."
        )
    if copies := sum(set_aside) - folds.count(VALIDATION_ONLY):
        notes.append(
            f"The validation split repeats {copies} of the training images. "
            "Those count as training images."
        )
    held_out = min(folds)
    validated = {name for name, fold in zip(names, folds, strict=True) if fold == held_out}
    if lacking := sorted(set(names) - validated):
        more = f" and {len(lacking) - NAMED_CLASSES} more" if len(lacking) > NAMED_CLASSES else ""
        notes.append(
            "These classes have no image to validate on, so they are learned but not measured: "
            f"{', '.join(map(repr, lacking[:NAMED_CLASSES]))}{more}. Add images of them."
        )
    return notes
