"""Sorts a folder's files, other than its images, by what they say about labels."""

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
from workloads.classification.data.folders import possible_classes
from workloads.classification.data.labels import NoLabelsError
from workloads.classification.data.listings import Listing, UnrelatedTableError, may_list_images
from workloads.classification.data.locator import Locator
from workloads.classification.data.options import Options
from workloads.classification.data.tree import Folder, means_only_a_split
from workloads.errors import ExpertGateError
from workloads.reading.files import check_shards, split_named, words
from workloads.reading.objects import is_json
from workloads.reading.tables import is_parquet

MIN_IMAGES = 10
"""The fewest that a task can have."""
NAMED_FILES = 5
LIST_OF_OBJECTS = re.compile(r"\s*\[\s*\{")
"""Other JSON is not meant as a table."""


@dataclass
class LabelFiles:
    listings: list[Listing] = field(default_factory=list)
    """Tables of images and labels."""
    unusable: dict[Path, ExpertGateError] = field(default_factory=dict)
    """Tables that cannot be read or give no labels, and why."""
    unlabelled: list[Listing] = field(default_factory=list)
    """Those of the unusable tables that list images, but have no recognised label column."""
    unrelated: dict[Path, ExpertGateError] = field(default_factory=dict)
    """Tables that list no images."""
    annotations: list[Annotation] = field(default_factory=list)
    """Possible labels in forms that are not read."""

    def notes(self) -> list[str]:
        """On all but the listings."""
        notes = [
            *(f"A table is not used. {error}" for error in self.unusable.values()),
            *(f"{each.cause} It is not used." for each in self.annotations),
            *(f"{path} gives no image a label, so it is not used." for path in self.unrelated),
        ]
        more = len(notes) - NAMED_FILES
        return notes[:NAMED_FILES] + ([f"{more:,} more files are not used."] if more > 0 else [])

    def check_none_is_needed(self, top: Folder, options: Options) -> None:
        """Refuses to take labels from the folders in `top` if these files should give them."""
        classes = possible_classes(top)
        if any(folder.is_class for folder in classes):
            return
        exports = [each for each in self.annotations if each.is_export]
        if len({folder.name for folder in classes}) > 1:
            inside = {file for folder in classes for file in folder.others}
            if export := next((own for own in exports if not inside.issuperset(own.files)), None):
                choice = options.as_class.for_names([classes[0].name])
                raise export.refusal(f"If the folders are its classes already, add {choice}.")
            for listing in self.unlabelled:
                check_no_column_disagrees(listing, classes, options)
        elif refusals := [
            *(each.refusal() for each in exports),
            *self.unusable.values(),
            *(each.refusal() for each in self.annotations),
            *([] if classes else self.unrelated.values()),
        ]:
            raise refusals[0]


def find_label_files(tree: Folder, options: Options, locator: Locator) -> LabelFiles:
    """Refuses a table that cannot be read, if it may well hold the labels."""
    found = LabelFiles()
    check_shards(list(filter(is_parquet, tree.others)))
    own_files = sidecars(tree).values()
    found.annotations += map(recognise_sidecars, own_files)
    seen = {file for files in own_files for file in files}
    for file in (file for file in tree.others if file not in seen):
        if export := recognise_export(file):
            found.annotations.append(export)
        elif may_list_images(file) and (not is_json(file) or LIST_OF_OBJECTS.match(head(file))):
            _add_table(found, file, options, locator)
        elif other := recognise_other(file):
            found.annotations.append(other)
    return found


def _add_table(found: LabelFiles, path: Path, options: Options, locator: Locator) -> None:
    try:
        if "submission" in words(path.stem):
            raise UnrelatedTableError(f"{path} is a submission. Add the table of the true labels.")
        listing = Listing(path, options, locator, split_named(str(path.relative_to(options.root))))
        listing.check_labelled()
        found.listings.append(listing)
    except UnrelatedTableError as error:
        found.unrelated[path] = error
    except NoLabelsError as error:
        found.unusable[path] = error
        found.unlabelled.append(listing)
    except ExpertGateError as error:
        if _may_hold_labels(path):
            leave_out = options.exclude.for_path(path)
            raise ExpertGateError(f"{error} To do without this file, add {leave_out}.") from None
        found.unusable[path] = error


def _may_hold_labels(table: Path) -> bool:
    """By its kind, its name, or the number of images that it names."""
    is_named = means_only_a_split(table.stem) or table.stem.lower() in ("labels", "metadata")
    return is_parquet(table) or is_named or count_image_names(table) >= MIN_IMAGES
