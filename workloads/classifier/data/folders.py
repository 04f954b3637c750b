"""Reads and validates class folders: `birds/robin/1.jpg`, or `birds/train/robin/1.jpg`."""

from collections.abc import Iterator
from pathlib import Path

from workloads.base import Sample
from workloads.classifier.data.multilabel import made_of_labels
from workloads.classifier.data.options import Options
from workloads.classifier.data.tree import (
    Folder,
    is_images_name,
    is_part_name,
    is_split_name,
    is_unlabelled_name,
)
from workloads.errors import ExpertGateError
from workloads.reading.files import Split, split_named, words


def skip_wrappers(folder: Folder) -> Folder:
    """Descend through folders that hold only one subfolder, as unzipping often leaves."""
    match folder:
        case Folder(direct_inputs=[], folders=[only]) if _is_wrapper(only, folder):
            return skip_wrappers(only)
    return folder


def _is_wrapper(folder: Folder, parent: Folder) -> bool:
    if folder.direct_inputs or folder.is_class:
        return False
    if folder.name == parent.name or len(_splits_in(folder)) > 1:
        return True
    if split_named(folder.name) and not split_named(parent.name):
        return False
    first, *rest = folder.folders
    return bool(rest or _splits_in(folder)) or _is_wrapper(first, folder)


def possible_classes(root: Folder) -> list[Folder]:
    """Return the folders that could be classes: those in each split, or else those in the root."""
    splits = [child for child in root.folders if _split(child) and not child.direct_inputs]
    parents = list(map(skip_wrappers, splits)) or ([] if len(_splits_in(root)) > 1 else [root])
    folders = (folder for parent in parents for folder in parent.folders)
    return [folder for folder in folders if folder.is_class or not is_images_name(folder.name)]


def split_folders(root: Folder, options: Options) -> dict[Split, list[Folder]]:
    """Map each split to its folders. Empty if the root holds the classes directly."""
    splits: dict[Split, list[Folder]] = {}
    for folder in root.folders:
        if split := _split(folder):
            splits.setdefault(split, []).append(folder)
    named = [folder for group in splits.values() for folder in group]
    others = [folder for folder in root.folders if not _split(folder)]
    # A folder named "train" with files right inside it is a class of vehicle, not a split.
    if all(folder.direct_inputs for folder in named):
        bare = [folder for folder in named if not others or is_split_name(folder.name)]
        if len(set(map(_split, bare))) > 1 and not _has_declared_class(root):
            raise ExpertGateError(
                f"{bare[0].path} is named for a split, but its {options.kind.noun}s are in no "
                f"class folder, and labels are not read from file names. {_add_labels(options)} "
                "Only if the classes are to be "
                f"{' and '.join(repr(folder.name) for folder in bare)} themselves, add "
                f"{options.as_class.spell([bare[0].name])}."
            )
        return {}
    if len(named) == 1 and others:
        raise ExpertGateError(
            f"{named[0].path} could be a split or a class, as other folders of "
            f"{options.kind.noun}s lie beside it. "
            f"If it is a split, give NAME={named[0].path}; if it is a class, add "
            f"{options.as_class.spell([named[0].name])}."
        )
    for first, *rest in splits.values():
        if other := next((f for f in rest if words(f.name) != words(first.name)), None):
            raise ExpertGateError(
                f"{first.path} and {other.path} are named for one split, but may hold different "
                f"things. Merge them, or leave one out with "
                f"{options.exclude.spell_path(other.path)}."
            )
    classes = {child.name for folder in named for child in folder.folders}
    for folder in others:
        if not classes.isdisjoint(child.name for child in folder.folders):
            raise ExpertGateError(
                f"{folder.path} holds the same classes as the splits, but is not named for one. "
                "Name it train, validation or test, or leave it out with "
                f"{options.exclude.spell_path(folder.path)}."
            )
    return splits


def read_class_folders(root: Folder, options: Options) -> Iterator[Sample]:
    """Validate the subfolders as classes now, and return a lazy iterator of their samples."""
    _check_no_stray_inputs(root, options)
    _check_no_class_is_unreadable(root, options)
    _check_no_folder_is_unlabelled(root, options)
    _check_no_nested_copy(root, options)
    if not _has_declared_class(root):
        _check_no_class_holds_splits(root)
        _check_no_multilabel_class(root, options)
        _check_are_not_tasks(root, options)
        _check_are_not_parts(root, options)
    return (file_sample(path, folder.name) for folder in root.folders for path in folder.inputs)


def class_notes(root: Folder, options: Options) -> list[str]:
    """Return warnings about subfolders that may not be read as the user meant."""
    notes, noun = [], options.kind.noun
    if empty := [folder.path for folder in root.without_inputs if not folder.excluded]:
        notes.append(
            f"Folders without {noun}s are not classes: {len(empty):,}, such as {empty[0]}."
        )
    if _has_declared_class(root):
        if merged := next((child for child in root.folders if len(_splits_in(child)) > 1), None):
            notes.append(
                f"The splits inside classes such as {merged.path} are merged, so test {noun}s are "
                "trained on. To keep them apart, put the splits above the classes."
            )
        return notes
    notes += [
        f"{folder.path} is taken as the class {folder.name!r}, not as a split."
        for folder in root.folders
        if is_split_name(folder.name) and split_named(folder.name) != "train"
    ]
    if nested := next(filter(_could_be_a_task, root.folders), None):
        notes.append(
            f"The folders inside {nested.path} are all taken as the class {nested.name!r}."
        )
    return notes


def file_sample(path: Path, label: str | None = None) -> Sample:
    """Make a sample of a file, without opening it."""
    return Sample(str(path), lambda: path, label)


def _add_labels(options: Options) -> str:
    return f"Sort the {options.kind.noun}s into one folder for each class, or {options.kind.table}."


def _check_no_stray_inputs(root: Folder, options: Options) -> None:
    if root.direct_inputs:
        patterns = sorted(
            {f"*{path.suffix}" if path.suffix else path.name for path in root.direct_inputs}
        )
        leave_out = options.exclude.spell_path(*(root.path / pattern for pattern in patterns))
        can_leave_out = root.folders or split_named(root.name) == "validation"
        raise ExpertGateError(
            f"{root.direct_inputs[0]} is in no class folder, so it has no label. "
            + _add_labels(options)
            + (f" To leave such files out, add {leave_out}." if can_leave_out else "")
        )


def _check_no_class_is_unreadable(root: Folder, options: Options) -> None:
    for folder in root.without_inputs:
        if unsupported := next(
            (p for p in folder.other_files if p.suffix.lower() in options.kind.unsupported), None
        ):
            raise ExpertGateError(
                f"{folder.path} holds only files of a kind that cannot be read, such as "
                f"{unsupported.name}. If it is a class, save them as {options.kind.formats}; "
                f"if not, add {options.exclude.spell([folder.name])}."
            )


def _check_no_folder_is_unlabelled(root: Folder, options: Options) -> None:
    for folder in root.folders:
        if is_unlabelled_name(folder.name) and not folder.is_class:
            raise unlabelled_error(
                f"the {options.kind.noun}s in {folder.path}", folder.name, options
            )


def unlabelled_error(inputs: str, name: str, options: Options) -> ExpertGateError:
    """Build the error for a class name, such as `no_label`, that may mean "unlabelled"."""
    return ExpertGateError(
        f"{name!r} could be a class, or mean that {inputs} have no label. "
        f"To leave them out, add {options.exclude.spell([name])}; "
        f"to keep them as a class, add {options.as_class.spell([name])}."
    )


def _check_no_class_holds_splits(root: Folder) -> None:
    for folder in root.folders:
        if len(_splits_in(folder)) > 1:
            raise ExpertGateError(
                f"{folder.path} holds splits, so it looks like a task rather than a class. If it "
                "is one, give its own path; if it is a class, put the splits above the classes."
            )


def _check_no_nested_copy(root: Folder, options: Options) -> None:
    classes = {folder.name for folder in root.folders if folder.direct_inputs}
    for folder in root.folders:
        inner = {child.name for child in skip_wrappers(folder).folders}
        if len(inner & classes - {folder.name}) > 1 and not folder.is_class:
            raise ExpertGateError(
                f"{folder.path} holds folders named as the classes beside it, so it may be a copy "
                f"of the data. To leave it out, add {options.exclude.spell_path(folder.path)}; "
                f"to keep it as a class, add {options.as_class.spell_path(folder.path)}."
            )


def _check_no_multilabel_class(root: Folder, options: Options) -> None:
    if names := made_of_labels({folder.name for folder in root.folders}):
        raise ExpertGateError(
            f"{root.path / names[0]} could be a class, or hold {options.kind.noun}s with several "
            f"labels. To leave them out, add {options.exclude.spell(names)}; "
            f"to keep them as classes, add {options.as_class.spell(names[:1])}."
        )


def _check_are_not_tasks(root: Folder, options: Options) -> None:
    tasks = list(filter(_could_be_a_task, root.folders))
    if len(tasks) > max(1, len(root.folders) / 2):
        first, second, *_ = tasks
        inner = " and ".join(repr(folder.name) for folder in skip_wrappers(first).folders[:2])
        raise ExpertGateError(
            f"{first.name!r} and {second.name!r} in {root.path} could be tasks, with classes such "
            f"as {inner}, or classes with folders inside. If they are tasks, give each one's own "
            f"path, such as {first.path}; if they are classes, add "
            f"{options.as_class.spell([first.name])}, which holds for those beside it too."
        )


def _check_are_not_parts(root: Folder, options: Options) -> None:
    if len(root.folders) > 1 and all(is_part_name(folder.name) for folder in root.folders):
        first, second, *_ = root.folders
        raise ExpertGateError(
            f"{first.name!r} and {second.name!r} in {root.path} look like parts of one set of "
            f"{options.kind.noun}s, not like classes. {_add_labels(options)} "
            f"If they are classes, add {options.as_class.spell([first.name])}."
        )


def _could_be_a_task(folder: Folder) -> bool:
    inner = skip_wrappers(folder)
    if len(inner.folders) == 1 and split_named(inner.folders[0].name):
        inner = inner.folders[0]
    return not inner.direct_inputs and len(inner.folders) > 1


def _splits_in(folder: Folder) -> set[Split]:
    """Return the splits that the subfolders are named for, ignoring those that may be classes."""
    folders = (
        child for child in folder.folders if not child.direct_inputs or is_split_name(child.name)
    )
    return set(filter(None, map(_split, folders)))


def _split(folder: Folder) -> Split | None:
    return None if folder.is_class else split_named(folder.name)


def _has_declared_class(root: Folder) -> bool:
    """Whether `as_class` matches a subfolder, which makes its siblings classes too."""
    return any(folder.is_class for folder in root.folders)
