"""Class folders: `birds/robin/1.jpg`, or `birds/train/robin/1.jpg`."""

from collections.abc import Iterator
from pathlib import Path

from workloads.base import Sample
from workloads.classification.data.files import SPLIT_NAMES, Split, children, is_image, walk
from workloads.errors import ExpertGateError


def split_folders(root: Path) -> dict[Split, list[Path]]:
    """The folders that hold each split; empty if the root holds the classes itself."""
    folders = [path for path in children(root) if path.is_dir() and any(map(is_image, walk(path)))]
    named = [folder for folder in folders if folder.name.lower() in SPLIT_NAMES]
    # A folder named "train" with images right inside it is a class of vehicle, not a split.
    if all(any(map(is_image, children(folder))) for folder in named):
        if len(named) > 1 and named == folders:
            raise ExpertGateError(
                f"{named[0]} holds images that are in no class folder. "
                f"Sort them into one folder for each class, such as {named[0] / 'CLASS'}."
            )
        return {}
    if len(named) == 1 and named != folders:
        raise ExpertGateError(
            f"{named[0]} could be a split or a class, as other folders of images lie beside it. "
            f"If it is a split, give NAME={named[0]}; if it is a class, rename it."
        )
    splits: dict[Split, list[Path]] = {}
    for folder in named:
        splits.setdefault(SPLIT_NAMES[folder.name.lower()], []).append(folder)
    return splits


def read_class_folders(root: Path) -> Iterator[Sample]:
    entries = children(root)
    if loose := next(filter(is_image, entries), None):
        raise ExpertGateError(
            f"{loose} is in no class folder, so it has no label. "
            f"Move it into a folder named for its class, such as {root / 'CLASS'}."
        )
    for folder in filter(Path.is_dir, entries):
        for path in filter(is_image, walk(folder)):
            yield file_sample(path, folder.name)


def file_sample(path: Path, label: str | None = None) -> Sample:
    return Sample(str(path), lambda: path, label)
