"""Detects disagreement between a table's labels and the folders that the images are in."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path

from workloads.classification.data.files import is_masks_name
from workloads.classification.data.image_tables import ImageTable, LabelledRow
from workloads.classification.data.labels import column_option
from workloads.classifier.data.columns import LABEL_NAMES, same_grouping
from workloads.classifier.data.options import Options
from workloads.classifier.data.tree import (
    Folder,
    is_images_name,
    is_part_name,
    is_split_name,
    is_unlabelled_name,
)
from workloads.errors import ExpertGateError
from workloads.reading.files import split_named, split_of
from workloads.reading.tables import normalise_name


def class_candidates(folder: Folder) -> list[Folder]:
    """Return the subfolders whose names could be classes, if there are at least two."""
    others = (is_images_name, is_masks_name, is_part_name, is_unlabelled_name, is_split_name)
    found = [
        child for child in folder.folders if not any(matches(child.name) for matches in others)
    ]
    are_splits = len({split_named(child.name) for child in found} - {None}) > 1
    return found if len(found) > 1 and not are_splits else []


def check_folders_agree(
    tables: Sequence[ImageTable], top: Folder, unlisted: set[Path], options: Options
) -> list[str]:
    """Raise if the tables and the class folders give different labels.

    If the user's options already choose the tables, return a warning in place of raising.
    """
    parents = [
        folder
        for folder in top.walk()
        if class_candidates(folder)
        and not (_may_lack_labels(folder, options) and unlisted.issuperset(folder.inputs))
    ]
    if not parents:
        return []
    entries = [entry for table in tables for entry in table.entries]
    differing, contrary = _differing(entries, options.root)
    classes = (folder for parent in parents for folder in class_candidates(parent))
    if not differing and all(unlisted.isdisjoint(folder.inputs) for folder in classes):
        return []
    ignored = [parent for parent in parents if unlisted.issuperset(parent.inputs)]
    parent, table = (ignored or parents)[0].path, tables[0]
    detail = f" {contrary[0].place} differs from its image's folder." if contrary else ""
    is_chosen = options.images or options.columns.keys() - {"split"}
    if is_chosen or (_is_imagefolder_metadata(table) and not contrary and not ignored):
        return [f"The labels are those in {table.path}, not the folders' in {parent}.{detail}"]
    label = table.labels.column
    choice = column_option(label) if label else column_option(table.image_column, "image")
    leave_out = options.exclude.spell(table.path.name for table in tables)
    raise ExpertGateError(
        f"The labels could be the names of the folders in {parent}, or those in {table.path}."
        f"{detail} For the table's, add {choice}; for the folders', add {leave_out}."
    )


def check_no_column_disagrees(
    table: ImageTable, classes: Sequence[Folder], options: Options
) -> None:
    """Raise if a table with no label column has a class-like column that contradicts the folders.

    Nothing is raised if any column groups the images exactly as the folders do.
    """
    try:
        columns = table.possible_labels()
    except ExpertGateError:
        return  # Its rows cannot be matched to files. It is reported as unused.
    folder_of = {image.resolve(): folder.name for folder in classes for image in folder.inputs}
    real, disagreeing = cache(Path.resolve), []
    for name, values in columns.items():
        found = ((folder_of.get(real(file)), value) for file, value in values.items())
        if pairs := {(folder, value) for folder, value in found if folder}:
            if same_grouping(*zip(*pairs, strict=True)):
                return
            disagreeing.append(name)
    if disagreeing:
        raise ExpertGateError(
            f"The labels could be the names of the folders in {classes[0].path.parent}, or a "
            f"column of {table.path}: {' or '.join(map(repr, disagreeing))}. For a column's, name "
            f"it, as in {column_option(disagreeing[0])}; for the folders', add "
            f"{options.exclude.spell_path(table.path)}."
        )


def _differing(
    entries: Sequence[LabelledRow], root: Path
) -> tuple[list[LabelledRow], list[LabelledRow]]:
    """Return the rows whose path lacks their label, and those of them whose path has another."""
    depth = len(root.absolute().parts)
    names_at = cache(lambda folder: set(map(normalise_name, folder.absolute().parts[depth:])))
    labels = {normalise_name(label) for entry in entries for label in entry.labels}
    differing, contrary = [], []
    for entry in entries:
        if entry.file and len(entry.labels) == 1:
            names = names_at(entry.file.parent)
            if normalise_name(entry.labels[0]) not in names:
                differing.append(entry)
                if not names.isdisjoint(labels):
                    contrary.append(entry)
    return differing, contrary


def _may_lack_labels(folder: Folder, options: Options) -> bool:
    """Whether a folder is in a test or unlabelled split, where missing labels are normal."""
    relative = folder.path.relative_to(options.root)
    return split_of(relative) == "test" or any(map(is_unlabelled_name, relative.parts))


def _is_imagefolder_metadata(table: ImageTable) -> bool:
    """Whether this is Hugging Face's `metadata.*`, whose labels override folder names."""
    column = normalise_name(table.labels.column or "")
    return table.path.stem == "metadata" and column in map(normalise_name, LABEL_NAMES)
