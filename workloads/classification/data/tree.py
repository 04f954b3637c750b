"""An inventory of a folder's files, made in one pass, and what a folder's name suggests."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from workloads.classification.data.options import Options
from workloads.reading.files import SPLIT_NAMES, check_link, entries, words
from workloads.reading.images import SUFFIXES, is_image
from workloads.reading.tables import plain

TEXT_SUFFIXES = frozenset({".txt", ".xml", ".json", ".yaml", ".yml", ".csv"})
"""Annotations come in as many files as images do, so these are not opened to look for an image."""
IMAGE_WORDS = frozenset({"image", "images", "img", "imgs", "jpeg", "jpg", "png", "data", "set"})
MASK_WORDS = frozenset(
    {"mask", "masks", "label", "labels", "annotation", "annotations", "ann", "gt", "truth"}
    | {"groundtruth", "seg", "segmentation", "segmentations", "trimap", "trimaps"}
)
UNLABELLED = re.compile(
    r"(un|no|not|non|to|tobe|without)"
    r"(labell?(ed|s)?|sup(ervised)?|annotat(ed?|ions?)|sort(ed)?|class(ified)?|categori[sz]ed|tagged)"
    r"(images|data)?\d*"
    r"|(to)?pred(ict(ions?)?)?"
)
NUMBERED_PART = re.compile(r"(part|batch|shard|chunk|fold|job|images?|imgs?)\d+")


@dataclass
class Folder:
    """A folder and all that lies below it, without litter and what the user has left out."""

    path: Path
    is_class: bool = False
    """Whether the user has said that it is one."""
    loose: list[Path] = field(default_factory=list)
    """The images right inside it."""
    images: list[Path] = field(default_factory=list)
    """The images at any depth."""
    others: list[Path] = field(default_factory=list)
    """The other files at any depth."""
    excluded: list[Path] = field(default_factory=list)
    """The files and folders that are left out, at any depth."""
    folders: list["Folder"] = field(default_factory=list)
    """The folders right inside it that hold images."""
    imageless: list["Folder"] = field(default_factory=list)
    """Those that hold none."""

    @property
    def name(self) -> str:
        return self.path.name

    def walk(self) -> Iterator["Folder"]:
        """It and the folders of images below it, but no declared class or anything inside one."""
        if not self.is_class:
            yield self
            for folder in self.folders:
                yield from folder.walk()


def scan(path: Path, options: Options, above: frozenset[Path] = frozenset()) -> Folder:
    """Lists a folder. Links are followed, but not round in a circle."""
    folder, real = Folder(path, bool(above) and options.as_class.match(path)), path.resolve()
    for entry in () if real in above else entries(path):
        child = path / entry.name
        if options.exclude.match(child):
            folder.excluded.append(child)
        elif child.is_dir() if entry.is_symlink() else entry.is_dir():
            inner = scan(child, options, above | {real})
            (folder.folders if inner.images else folder.imageless).append(inner)
            folder.images += inner.images
            folder.others += inner.others
            folder.excluded += inner.excluded
        elif _is_image(child):
            folder.loose.append(child)
            folder.images.append(child)
        else:
            check_link(child)
            folder.others.append(child)
    return folder


def _is_image(file: Path) -> bool:
    suffix = file.suffix.lower()
    return suffix in SUFFIXES or (suffix not in (*TEXT_SUFFIXES, ".parquet") and is_image(file))


def means_unlabelled(name: str) -> bool:
    """As CVAT's `no_label`, Roboflow's `Unlabeled`, `unsup` and `pred` do."""
    return bool(UNLABELLED.fullmatch(plain(name)))


def means_masks(name: str) -> bool:
    """As `masks`, `train_labels` and `SegmentationClass` do, and `ski_mask` does not."""
    own = set(words(name)) - SPLIT_NAMES.keys() - IMAGE_WORDS - {"class", "object", "ground"}
    return bool(own) and own <= MASK_WORDS


def means_images(name: str) -> bool:
    """As `images`, `JPEGImages` and `train_img` do."""
    own = set(words(name)) - SPLIT_NAMES.keys()
    return bool(own) and own <= IMAGE_WORDS


def means_a_part(name: str) -> bool:
    """As `part0` and `images_001` do."""
    return bool(NUMBERED_PART.fullmatch(plain(name)))


def means_only_a_split(name: str) -> bool:
    """As `test` and `test_images` do, and `test_tube` does not."""
    own = set(words(name)) - IMAGE_WORDS
    return len(own) == 1 and own <= SPLIT_NAMES.keys()
