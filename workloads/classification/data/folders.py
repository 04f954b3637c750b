"""Class folders: `birds/robin/1.jpg`, or `birds/train/robin/1.jpg`."""

from collections.abc import Iterator
from pathlib import Path

from workloads.base import Sample
from workloads.classification.data.multilabel import made_of_labels
from workloads.classification.data.options import Options
from workloads.classification.data.tree import (
    Folder,
    means_a_part,
    means_images,
    means_only_a_split,
    means_unlabelled,
)
from workloads.errors import ExpertGateError
from workloads.reading.files import Split, split_named, words
from workloads.reading.images import FOREIGN_SUFFIXES

ADD_LABELS = "Sort the images into one folder for each class, or add a CSV of paths and labels."


def unwrapped(folder: Folder) -> Folder:
    """Passes through folders that hold just one other, as unzipping leaves them."""
    match folder:
        case Folder(loose=[], folders=[only]) if _is_wrapper(only, folder):
            return unwrapped(only)
    return folder


def _is_wrapper(folder: Folder, parent: Folder) -> bool:
    if folder.loose or folder.is_class:
        return False
    if folder.name == parent.name or len(_splits_in(folder)) > 1:
        return True
    if split_named(folder.name) and not split_named(parent.name):
        return False
    first, *rest = folder.folders
    return bool(rest or _splits_in(folder)) or _is_wrapper(first, folder)


def possible_classes(root: Folder) -> list[Folder]:
    """The folders in it, or in its splits, that are not named as mere splits or image folders."""
    splits = [own for own in root.folders if _split(own) and not own.loose]
    holders = list(map(unwrapped, splits)) or ([] if len(_splits_in(root)) > 1 else [root])
    folders = (folder for holder in holders for folder in holder.folders)
    return [folder for folder in folders if folder.is_class or not means_images(folder.name)]


def split_folders(root: Folder, options: Options) -> dict[Split, list[Folder]]:
    """The folders that hold each split; empty if the root holds the classes itself."""
    splits: dict[Split, list[Folder]] = {}
    for folder in root.folders:
        if split := _split(folder):
            splits.setdefault(split, []).append(folder)
    named = [folder for own in splits.values() for folder in own]
    others = [folder for folder in root.folders if not _split(folder)]
    # A folder named "train" with images right inside it is a class of vehicle, not a split.
    if all(folder.loose for folder in named):
        bare = [folder for folder in named if not others or means_only_a_split(folder.name)]
        if len(set(map(_split, bare))) > 1 and not _has_declared_class(root):
            raise ExpertGateError(
                f"{bare[0].path} is named for a split, but its images are in no class folder, and "
                f"labels are not read from file names. {ADD_LABELS} Only if the classes are to be "
                f"{' and '.join(repr(folder.name) for folder in bare)} themselves, add "
                f"{options.as_class.for_names([bare[0].name])}."
            )
        return {}
    if len(named) == 1 and others:
        raise ExpertGateError(
            f"{named[0].path} could be a split or a class, as other folders of images lie beside "
            f"it. If it is a split, give NAME={named[0].path}; if it is a class, add "
            f"{options.as_class.for_names([named[0].name])}."
        )
    for first, *rest in splits.values():
        if other := next((f for f in rest if words(f.name) != words(first.name)), None):
            raise ExpertGateError(
                f"{first.path} and {other.path} are named for one split, but may hold different "
                f"things. Merge them, or leave one out with {options.exclude.for_path(other.path)}."
            )
    classes = {own.name for folder in named for own in folder.folders}
    for folder in others:
        if not classes.isdisjoint(own.name for own in folder.folders):
            raise ExpertGateError(
                f"{folder.path} holds the same classes as the splits, but is not named for one. "
                "Name it train, validation or test, or leave it out with "
                f"{options.exclude.for_path(folder.path)}."
            )
    return splits


def read_class_folders(root: Folder, options: Options) -> Iterator[Sample]:
    """Checks at once that the folders inside this one are classes, then gives their images."""
    _check_no_loose_images(root, options)
    _check_no_class_is_unreadable(root, options)
    _check_no_folder_is_unlabelled(root, options)
    _check_no_nested_copy(root, options)
    if not _has_declared_class(root):
        _check_no_class_holds_splits(root)
        _check_no_class_is_several(root, options)
        _check_are_not_tasks(root, options)
        _check_are_not_parts(root, options)
    return (file_sample(path, folder.name) for folder in root.folders for path in folder.images)


def class_notes(root: Folder) -> list[str]:
    """On the folders inside this one that may not be read as they were meant."""
    notes = []
    if empty := [folder.path for folder in root.imageless if not folder.excluded]:
        notes.append(f"Folders without images are not classes: {len(empty):,}, such as {empty[0]}.")
    if _has_declared_class(root):
        if merged := next((own for own in root.folders if len(_splits_in(own)) > 1), None):
            notes.append(
                f"The splits inside classes such as {merged.path} are merged, so test images are "
                "trained on. To keep them apart, put the splits above the classes."
            )
        return notes
    notes += [
        f"{folder.path} is taken as the class {folder.name!r}, not as a split."
        for folder in root.folders
        if means_only_a_split(folder.name) and split_named(folder.name) != "train"
    ]
    if nested := next(filter(_could_be_a_task, root.folders), None):
        notes.append(
            f"The folders inside {nested.path} are all taken as the class {nested.name!r}."
        )
    return notes


def file_sample(path: Path, label: str | None = None) -> Sample:
    return Sample(str(path), lambda: path, label)


def _check_no_loose_images(root: Folder, options: Options) -> None:
    if root.loose:
        patterns = sorted({f"*{path.suffix}" if path.suffix else path.name for path in root.loose})
        leave_out = " ".join(options.exclude.for_path(root.path / each) for each in patterns)
        can_leave_out = root.folders or split_named(root.name) == "validation"
        raise ExpertGateError(
            f"{root.loose[0]} is in no class folder, so it has no label. {ADD_LABELS}"
            + (f" To leave such images out, add {leave_out}." if can_leave_out else "")
        )


def _check_no_class_is_unreadable(root: Folder, options: Options) -> None:
    for folder in root.imageless:
        if foreign := next(
            (p for p in folder.others if p.suffix.lower() in FOREIGN_SUFFIXES), None
        ):
            raise ExpertGateError(
                f"{folder.path} holds only pictures of a kind that cannot be read, such as "
                f"{foreign.name}. If it is a class, save them as JPEG or PNG; if not, add "
                f"{options.exclude.for_names([folder.name])}."
            )


def _check_no_folder_is_unlabelled(root: Folder, options: Options) -> None:
    for folder in root.folders:
        if means_unlabelled(folder.name) and not folder.is_class:
            raise unlabelled_or_class(f"the images in {folder.path}", folder.name, options)


def unlabelled_or_class(images: str, name: str, options: Options) -> ExpertGateError:
    """The refusal of a class whose name says that its images have no label."""
    return ExpertGateError(
        f"{name!r} could be a class, or mean that {images} have no label. "
        f"To leave them out, add {options.exclude.for_names([name])}; "
        f"to keep them as a class, add {options.as_class.for_names([name])}."
    )


def _check_no_class_holds_splits(root: Folder) -> None:
    for folder in root.folders:
        if len(_splits_in(folder)) > 1:
            raise ExpertGateError(
                f"{folder.path} holds splits, so it looks like a task rather than a class. If it "
                "is one, give its own path; if it is a class, put the splits above the classes."
            )


def _check_no_nested_copy(root: Folder, options: Options) -> None:
    classes = {folder.name for folder in root.folders if folder.loose}
    for folder in root.folders:
        inner = {own.name for own in unwrapped(folder).folders}
        if len(inner & classes - {folder.name}) > 1 and not folder.is_class:
            raise ExpertGateError(
                f"{folder.path} holds folders named as the classes beside it, so it may be a copy "
                f"of the data. To leave it out, add {options.exclude.for_path(folder.path)}; "
                f"to keep it as a class, add {options.as_class.for_path(folder.path)}."
            )


def _check_no_class_is_several(root: Folder, options: Options) -> None:
    if names := made_of_labels({folder.name for folder in root.folders}):
        raise ExpertGateError(
            f"{root.path / names[0]} could be a class, or hold images with several labels. "
            f"To leave such images out, add {options.exclude.for_names(names)}; "
            f"to keep them as classes, add {options.as_class.for_names(names[:1])}."
        )


def _check_are_not_tasks(root: Folder, options: Options) -> None:
    tasks = list(filter(_could_be_a_task, root.folders))
    if len(tasks) > max(1, len(root.folders) / 2):
        first, second, *_ = tasks
        inner = " and ".join(repr(folder.name) for folder in unwrapped(first).folders[:2])
        raise ExpertGateError(
            f"{first.name!r} and {second.name!r} in {root.path} could be tasks, with classes such "
            f"as {inner}, or classes with folders inside. If they are tasks, give each one's own "
            f"path, such as {first.path}; if they are classes, add "
            f"{options.as_class.for_names([first.name])}, which holds for those beside it too."
        )


def _check_are_not_parts(root: Folder, options: Options) -> None:
    if len(root.folders) > 1 and all(means_a_part(folder.name) for folder in root.folders):
        first, second, *_ = root.folders
        raise ExpertGateError(
            f"{first.name!r} and {second.name!r} in {root.path} look like parts of one set of "
            f"images, not like classes. {ADD_LABELS} If they are classes, add "
            f"{options.as_class.for_names([first.name])}."
        )


def _could_be_a_task(folder: Folder) -> bool:
    inner = unwrapped(folder)
    if len(inner.folders) == 1 and split_named(inner.folders[0].name):
        inner = inner.folders[0]
    return not inner.loose and len(inner.folders) > 1


def _splits_in(folder: Folder) -> set[Split]:
    """The splits that the folders inside it are named for, unless they may be classes."""
    folders = (own for own in folder.folders if not own.loose or means_only_a_split(own.name))
    return set(filter(None, map(_split, folders)))


def _split(folder: Folder) -> Split | None:
    return None if folder.is_class else split_named(folder.name)


def _has_declared_class(root: Folder) -> bool:
    """One is enough: the folders beside a class are classes too."""
    return any(folder.is_class for folder in root.folders)
