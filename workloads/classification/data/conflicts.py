"""Checks a table's labels against the folders that could be classes too."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path

from workloads.classification.data.labels import LABEL_NAMES, column_option
from workloads.classification.data.listings import Entry, Listing
from workloads.classification.data.options import Options
from workloads.classification.data.tree import (
    Folder,
    means_a_part,
    means_images,
    means_masks,
    means_only_a_split,
    means_unlabelled,
)
from workloads.errors import ExpertGateError
from workloads.reading.files import split_named, split_of
from workloads.reading.tables import plain


def class_like(folder: Folder) -> list[Folder]:
    """The folders inside this one whose names could be classes, if there are two or more."""
    others = (means_images, means_masks, means_a_part, means_unlabelled, means_only_a_split)
    found = [own for own in folder.folders if not any(means(own.name) for means in others)]
    are_splits = len({split_named(own.name) for own in found} - {None}) > 1
    return found if len(found) > 1 and not are_splits else []


def check_folders_agree(
    listings: Sequence[Listing], top: Folder, unlisted: set[Path], options: Options
) -> list[str]:
    """Refuses two readings of the labels, unless the user has chosen. Gives notes on a choice."""
    holders = [
        folder
        for folder in top.walk()
        if class_like(folder)
        and not (_may_lack_labels(folder, options) and unlisted.issuperset(folder.images))
    ]
    if not holders:
        return []
    entries = [entry for listing in listings for entry in listing.entries]
    differing, contrary = _differing(entries, options.root)
    classes = (folder for holder in holders for folder in class_like(holder))
    if not differing and all(unlisted.isdisjoint(folder.images) for folder in classes):
        return []
    ignored = [holder for holder in holders if unlisted.issuperset(holder.images)]
    holder, table = (ignored or holders)[0].path, listings[0]
    detail = f" {contrary[0].place} differs from its image's folder." if contrary else ""
    is_chosen = options.images or options.columns.keys() - {"split"}
    if is_chosen or (_is_imagefolder_metadata(table) and not contrary and not ignored):
        return [f"The labels are those in {table.path}, not the folders' in {holder}.{detail}"]
    label = table.labels.column
    choice = column_option(label) if label else column_option(table.image_column, "image")
    leave_out = options.exclude.for_names(listing.path.name for listing in listings)
    raise ExpertGateError(
        f"The labels could be the names of the folders in {holder}, or those in {table.path}."
        f"{detail} For the table's, add {choice}; for the folders', add {leave_out}."
    )


def check_no_column_disagrees(table: Listing, classes: Sequence[Folder], options: Options) -> None:
    """Refuses class folders if a table without a label column could label their images otherwise.

    A column that sorts the images just as the folders do confirms the folders.
    """
    try:
        columns = table.possible_labels()
    except ExpertGateError:
        return  # Its rows cannot be matched to files. It is reported as unused.
    folder_of = {image.resolve(): folder.name for folder in classes for image in folder.images}
    real, disagreeing = cache(Path.resolve), []
    for name, values in columns.items():
        found = ((folder_of.get(real(file)), value) for file, value in values.items())
        if pairs := {(folder, value) for folder, value in found if folder}:
            if len(pairs) == len(dict(pairs)) == len({value for _, value in pairs}):
                return
            disagreeing.append(name)
    if disagreeing:
        raise ExpertGateError(
            f"The labels could be the names of the folders in {classes[0].path.parent}, or a "
            f"column of {table.path}: {' or '.join(map(repr, disagreeing))}. For a column's, name "
            f"it, as in {column_option(disagreeing[0])}; for the folders', add "
            f"{options.exclude.for_path(table.path)}."
        )


def _differing(entries: Sequence[Entry], root: Path) -> tuple[list[Entry], list[Entry]]:
    """Entries whose folders do not name their label, and those whose folders name another."""
    depth = len(root.absolute().parts)
    names_at = cache(lambda folder: set(map(plain, folder.absolute().parts[depth:])))
    labels = {plain(label) for entry in entries for label in entry.labels}
    differing, contrary = [], []
    for entry in entries:
        if entry.file and len(entry.labels) == 1:
            names = names_at(entry.file.parent)
            if plain(entry.labels[0]) not in names:
                differing.append(entry)
                if not names.isdisjoint(labels):
                    contrary.append(entry)
    return differing, contrary


def _may_lack_labels(folder: Folder, options: Options) -> bool:
    """Whether it lies in a test split or the like, whose images often come without labels."""
    relative = folder.path.relative_to(options.root)
    return split_of(relative) == "test" or any(map(means_unlabelled, relative.parts))


def _is_imagefolder_metadata(listing: Listing) -> bool:
    """Hugging Face takes such a table's labels before the names of folders."""
    column = plain(listing.labels.column or "")
    return listing.path.stem == "metadata" and column in map(plain, LABEL_NAMES)
