"""Class folders: `birds/robin/1.jpg`, or `birds/train/robin/1.jpg`."""

from collections.abc import Iterator
from pathlib import Path

from workloads.base import Sample
from workloads.errors import ExpertGateError
from workloads.reading.files import Split, children, split_named, walk
from workloads.reading.images import FOREIGN_SUFFIXES, is_image


def split_folders(root: Path) -> dict[Split, list[Path]]:
    """The folders that hold each split; empty if the root holds the classes itself."""
    folders = _image_folders(root)
    named = {folder: split for folder in folders if (split := split_named(folder.name))}
    # A folder named "train" with images right inside it is a class of vehicle, not a split.
    if all(map(_holds_images, named)):
        if len(set(named.values())) > 1 and list(named) == folders:
            raise ExpertGateError(
                f"{folders[0]} holds images that are in no class folder. "
                f"Sort them into one folder for each class, such as {folders[0] / 'CLASS'}."
            )
        return {}
    if len(named) == 1 and list(named) != folders:
        [folder] = named
        raise ExpertGateError(
            f"{folder} could be a split or a class, as other folders of images lie beside it. "
            f"If it is a split, give NAME={folder}; if it is a class, rename it."
        )
    splits: dict[Split, list[Path]] = {}
    for folder, split in named.items():
        splits.setdefault(split, []).append(folder)
    for first, *rest in splits.values():
        if other := next((f for f in rest if _letters(f) != _letters(first)), None):
            raise ExpertGateError(
                f"{first} and {other} are named for one split, but may hold different things. "
                "Merge them, or move one away."
            )
    classes = {own.name for folder in named for own in _image_folders(folder)}
    for folder in folders:
        if folder not in named and classes & {own.name for own in _image_folders(folder)}:
            raise ExpertGateError(
                f"{folder} holds the same classes as the splits, but is not named for one. "
                "Name it train, validation or test, or move it away."
            )
    return splits


def _letters(folder: Path) -> str:
    return "".join(filter(str.isalpha, folder.name)).lower()


def holds_classes(root: Path) -> bool:
    """Whether it, or one of its splits, has two folders of images that could be classes."""
    folders = _image_folders(root)
    splits = [folder for folder in folders if split_named(folder.name)]
    return len(folders) - len(splits) > 1 or any(map(holds_classes, splits))


def read_class_folders(root: Path) -> Iterator[Sample]:
    if loose := next(filter(is_image, children(root)), None):
        raise ExpertGateError(
            f"{loose} is in no class folder, so it has no label. "
            f"Move it into a folder named for its class, such as {root / 'CLASS'}."
        )
    folders = _image_folders(root)
    if [folder.name for folder in folders] == [root.name] and not _holds_images(folders[0]):
        yield from read_class_folders(folders[0])  # as unzipping leaves it: train/train/robin
        return
    for folder in sorted(set(filter(Path.is_dir, children(root))) - set(folders)):
        _check_is_no_class(folder)
    for folder in folders:
        _check_is_class(folder, alone=len(folders) == 1)
    for folder in folders:
        for path in filter(is_image, walk(folder)):
            yield file_sample(path, folder.name)


def _check_is_class(folder: Path, alone: bool) -> None:
    inner = _image_folders(folder)
    if len({split_named(path.name) for path in inner} - {None}) > 1:
        raise ExpertGateError(
            f"{folder} holds splits, so it looks like a task rather than a class. If it is one, "
            "give its own path; if it is a class, put the splits above the classes."
        )
    if alone and len(inner) > 1 and not _holds_images(folder):
        raise ExpertGateError(
            f"There is only one class, {folder.name!r}. "
            f"If the folders inside it are the classes, give {folder} instead."
        )


def _check_is_no_class(folder: Path) -> None:
    if foreign := next((p for p in walk(folder) if p.suffix.lower() in FOREIGN_SUFFIXES), None):
        raise ExpertGateError(
            f"{folder} holds only pictures of a kind that cannot be read, such as {foreign.name}. "
            "If it is a class, save them as JPEG or PNG; if not, move it away."
        )


def _image_folders(root: Path) -> list[Path]:
    return [path for path in children(root) if path.is_dir() and any(map(is_image, walk(path)))]


def _holds_images(folder: Path) -> bool:
    return any(map(is_image, children(folder)))


def file_sample(path: Path, label: str | None = None) -> Sample:
    return Sample(str(path), lambda: path, label)
