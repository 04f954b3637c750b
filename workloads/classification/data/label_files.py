"""Sorts a folder's non-image files into label tables, other tables and annotations."""

import re
from dataclasses import dataclass, field
from pathlib import Path

from workloads.classification.data.annotations import (
    Annotation,
    count_image_names,
    head,
    recognise_export,
    recognise_other,
    recognise_sidecars,
    sidecars,
)
from workloads.classification.data.conflicts import check_no_column_disagrees
from workloads.classification.data.image_tables import (
    ImageTable,
    UnrelatedTableError,
)
from workloads.classification.data.labels import NoLabelsError
from workloads.classification.data.locator import Locator
from workloads.classifier.data.folders import possible_classes
from workloads.classifier.data.options import Options
from workloads.classifier.data.tree import Folder, is_split_name
from workloads.classifier.survey import MIN_SAMPLES
from workloads.errors import ExpertGateError
from workloads.reading.files import check_shards, split_named, words
from workloads.reading.objects import is_json
from workloads.reading.tables import is_parquet, is_table_or_json

MAX_REPORTED_FILES = 5
LIST_OF_OBJECTS = re.compile(r"\s*\[\s*\{")
"""A JSON file is tried as a table only if it starts like this."""


@dataclass
class LabelFiles:
    """The files in a task's folder that hold labels, or might."""

    tables: list[ImageTable] = field(default_factory=list)
    """Tables of images and labels."""
    unusable: dict[Path, ExpertGateError] = field(default_factory=dict)
    """Tables that cannot be read or give no labels, and why."""
    unlabelled: list[ImageTable] = field(default_factory=list)
    """Those of the unusable tables that list images, but have no recognised label column."""
    unrelated: dict[Path, ExpertGateError] = field(default_factory=dict)
    """Tables that list no images."""
    annotations: list[Annotation] = field(default_factory=list)
    """Possible labels in forms that are not read."""

    def notes(self) -> list[str]:
        """Return warnings about the files that are not used."""
        notes = [
            *(f"A table is not used. {error}" for error in self.unusable.values()),
            *(f"{file.cause} It is not used." for file in self.annotations),
            *(f"{path} gives no image a label, so it is not used." for path in self.unrelated),
        ]
        more = len(notes) - MAX_REPORTED_FILES
        return notes[:MAX_REPORTED_FILES] + (
            [f"{more:,} more files are not used."] if more > 0 else []
        )

    def check_folders_give_labels(self, top: Folder, options: Options) -> None:
        """Raise if the labels seem to be in these files, not in the folder names under `top`."""
        classes = possible_classes(top)
        if any(folder.is_class for folder in classes):
            return
        exports = [file for file in self.annotations if file.is_export]
        if len({folder.name for folder in classes}) > 1:
            inside = {file for folder in classes for file in folder.other_files}
            if export := next((e for e in exports if not inside.issuperset(e.files)), None):
                choice = options.as_class.spell([classes[0].name])
                raise export.error(f"If the folders are its classes already, add {choice}.")
            for table in self.unlabelled:
                check_no_column_disagrees(table, classes, options)
        elif errors := [
            *(file.error() for file in exports),
            *self.unusable.values(),
            *(file.error() for file in self.annotations),
            *([] if classes else self.unrelated.values()),
        ]:
            raise errors[0]


def find_label_files(tree: Folder, options: Options, locator: Locator) -> LabelFiles:
    """Sort the tree's non-image files. Raise if a likely label table cannot be read."""
    found = LabelFiles()
    check_shards(list(filter(is_parquet, tree.other_files)))
    own_files = sidecars(tree).values()
    found.annotations += map(recognise_sidecars, own_files)
    seen = {file for files in own_files for file in files}
    for file in (file for file in tree.other_files if file not in seen):
        if export := recognise_export(file):
            found.annotations.append(export)
        elif is_table_or_json(file) and (not is_json(file) or LIST_OF_OBJECTS.match(head(file))):
            _add_table(found, file, options, locator)
        elif other := recognise_other(file):
            found.annotations.append(other)
    return found


def _add_table(found: LabelFiles, path: Path, options: Options, locator: Locator) -> None:
    try:
        if "submission" in words(path.stem):
            raise UnrelatedTableError(f"{path} is a submission. Add the table of the true labels.")
        table = ImageTable(path, options, locator, split_named(str(path.relative_to(options.root))))
        table.check_labelled()
        found.tables.append(table)
    except UnrelatedTableError as error:
        found.unrelated[path] = error
    except NoLabelsError as error:
        found.unusable[path] = error
        found.unlabelled.append(table)
    except ExpertGateError as error:
        if _may_hold_labels(path):
            leave_out = options.exclude.spell_path(path)
            message = f"{error} To do without this file, add {leave_out}."
            raise ExpertGateError(message, error.code) from None
        found.unusable[path] = error


def _may_hold_labels(table: Path) -> bool:
    """Guess whether a table holds labels, from its format, its name and the images it names."""
    is_named = is_split_name(table.stem) or table.stem.lower() in ("labels", "metadata")
    return is_parquet(table) or is_named or count_image_names(table) >= MIN_SAMPLES
