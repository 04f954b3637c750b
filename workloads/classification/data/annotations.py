"""Recognises annotation formats that are not read, such as COCO, YOLO and masks, to explain why."""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from workloads.classification.data.files import MASK_WORDS, TEXT_SUFFIXES, is_masks_name
from workloads.classifier.data.options import Options
from workloads.classifier.data.tree import (
    Folder,
    is_images_name,
    is_split_name,
)
from workloads.errors import ExpertGateError
from workloads.reading.files import split_named, words
from workloads.reading.images import SUFFIXES

HEAD_BYTES = 1 << 20
MIN_SIDECARS = 3
"""Fewer files than this may share their names with images by chance."""
IMAGE_NAME = re.compile(rf"\w({'|'.join(map(re.escape, sorted(SUFFIXES)))})\b", re.IGNORECASE)
MASK_NAME = re.compile(rf"(.+?)([_.-](?:{'|'.join(MASK_WORDS)}))(?:[_-]?\d+)?", re.IGNORECASE)
WORKBOOKS = (".xlsx", ".xlsm", ".xls", ".ods", ".numbers")
ARCHIVES = (".zip", ".tar", ".gz", ".tgz", ".7z", ".rar")

USE_CLASS_FOLDERS = (
    "Classification needs one label for each image: sort the images, or crops of them, into a new "
    "folder that holds one folder for each class."
)
SAVE_AS_CSV = 'Save it as "CSV UTF-8" (.csv), with a column of paths and a column of labels.'


class Format(NamedTuple):
    """An annotation format: how to recognise it, and what to tell the user."""

    suffixes: tuple[str, ...]
    signature: str
    """A regular expression that the start of such a file matches."""
    description: str
    remedy: str = USE_CLASS_FOLDERS


FORMATS = (
    Format(
        (".xml",),
        r"(?s)\A(?=.*<annotations>)(?=.*<tag )",
        "holds CVAT's tags, which are not read",
        "Export from CVAT as ImageNet, with the images.",
    ),
    Format(
        (".json",),
        r'(?s)\A(?=.*"items")(?=.*"type":\s*"label")',
        "holds Datumaro's tags, which are not read",
        "Export from CVAT or Datumaro as ImageNet, with the images.",
    ),
    Format(
        (".json",),
        r'"from_name"\s*:',
        "is Label Studio's full JSON, which is not read",
        "Export from Label Studio as CSV or JSON-MIN in its place.",
    ),
    Format((".xml",), "<annotations>", "is detection or segmentation data (CVAT)"),
    Format((".xml",), r"<annotation[ >]", "is detection data (Pascal VOC)"),
    Format(
        (".json",), r'(?s)"items"\s*:.*"label_id"', "is detection or segmentation data (Datumaro)"
    ),
    Format(
        (".json",),
        r'"(images|annotations)"\s*:\s*\[\s*\{[^}]*"(file_name|image_id)"',
        "is detection or segmentation data (COCO)",
    ),
    Format(
        (".json",),
        r'"shapes"\s*:\s*\[|"coordinates"\s*:\s*\{\s*"x"',
        "is detection or segmentation data",
    ),
    Format((".txt",), r"\A\d+( +[01]?\.\d[\de-]*| +[01]\b){4,}", "is detection data (YOLO)"),
    Format((".txt",), r"(?m)\.\w+( \d+(,\d+){4})+\s*$", "is detection data (YOLO Keras)"),
    Format((".yaml", ".yml"), r"(?m)^names:", "describes detection data (YOLO)"),
)


class Annotation(NamedTuple):
    """Files that may hold labels, but are not read."""

    files: Sequence[Path]
    """One file, or all the sidecars of one kind."""
    cause: str
    remedy: str
    is_export: bool = False
    """Whether they are in a labelling tool's format, and so certainly hold labels."""

    def error(self, more: str = "") -> ExpertGateError:
        """Build the error that refuses these files, with `more` appended."""
        return ExpertGateError(f"{self.cause} {self.remedy} {more}".rstrip())


def sidecars(tree: Folder) -> dict[str, list[Path]]:
    """Group by suffix the text files that are named after an image, as `1.xml` is after `1.jpg`."""
    found = defaultdict(list)
    if texts := [file for file in tree.other_files if file.suffix.lower() in TEXT_SUFFIXES]:
        names = {name for image in tree.inputs for name in (image.stem, image.name)}
        for file in texts:
            if file.stem in names:
                found[file.suffix.lower()].append(file)
    return {suffix: files for suffix, files in found.items() if len(files) >= MIN_SIDECARS}


def recognise_sidecars(files: Sequence[Path]) -> Annotation:
    """Identify the format of per-image files from the first non-empty one."""
    example = next((file for file in files if head(file).strip()), files[0])
    if found := recognise_export(example):
        return found._replace(files=files)
    return Annotation(
        files,
        f"Each image has a file of its own, such as {example}, and those are not read.",
        "If they hold the labels, gather those in one CSV of paths and labels.",
    )


def recognise_export(file: Path) -> Annotation | None:
    """Identify a file in one of `FORMATS`, or return None."""
    formats = [kind for kind in FORMATS if file.suffix.lower() in kind.suffixes]
    text = head(file) if formats else ""
    for kind in formats:
        if re.search(kind.signature, text):
            return Annotation([file], f"{file} {kind.description}.", kind.remedy, is_export=True)
    return None


def recognise_other(file: Path) -> Annotation | None:
    """Identify a workbook, an archive or a text file that names images, or return None."""
    suffix = file.suffix.lower()
    if suffix in WORKBOOKS:
        return Annotation([file], f"{file} is a workbook, which is not read.", SAVE_AS_CSV)
    if suffix in ARCHIVES:
        return Annotation([file], f"{file} is an archive, which is not read.", "Unpack it there.")
    if suffix in TEXT_SUFFIXES and count_image_names(file):
        return Annotation([file], f"{file} names images, but is not read as a table.", SAVE_AS_CSV)
    return None


def check_format_is_read(file: Path) -> None:
    """Raise if a file that the user gave directly is in an unsupported label format."""
    if export := recognise_export(file):
        raise export.error()
    if file.suffix.lower() in (".txt", *WORKBOOKS):
        raise ExpertGateError(f"{file} is not in a form that is read as a table. {SAVE_AS_CSV}")


def count_image_names(file: Path) -> int:
    """Count the image file names at the start of a text file."""
    return len(IMAGE_NAME.findall(head(file)))


def head(file: Path) -> str:
    """Return the start of a file as ASCII, for detecting its format. Empty if it is unreadable."""
    try:
        with file.open("rb") as stream:
            return stream.read(HEAD_BYTES).decode("ascii", "ignore").replace("\0", "")
    except OSError:
        return ""


def check_no_masks(tree: Folder, options: Options) -> None:
    """Raise if the folder holds segmentation masks, which would be learned as images."""
    for folder in tree.walk():
        if masks := _folder_of_masks(folder):
            raise _segmentation_error(masks.path, masks.name, masks.name, options)
        stems = {image.stem for image in folder.direct_inputs}
        for image in folder.direct_inputs:
            if (found := MASK_NAME.fullmatch(image.stem)) and found[1] in stems:
                name = None if folder is tree or is_split_name(folder.name) else folder.name
                raise _segmentation_error(image, f"*{found[2]}*{image.suffix}", name, options)


def _segmentation_error(
    example: Path, pattern: str, class_name: str | None, options: Options
) -> ExpertGateError:
    keep = class_name and f" If they are not masks, add {options.as_class.spell([class_name])}."
    return ExpertGateError(
        f"{example} looks like segmentation data: masks beside their images. "
        f"{USE_CLASS_FOLDERS} If the "
        "images are in class folders already, leave the masks out with "
        f"{options.exclude.spell([pattern])}.{keep or ''}"
    )


def _folder_of_masks(parent: Folder) -> Folder | None:
    """Find a subfolder named like masks, beside one named like images or with the same files."""
    if any(folder.is_class for folder in parent.folders):
        return None
    named = {
        child.name: child for child in parent.folders if MASK_WORDS.intersection(words(child.name))
    }
    for masks in named.values():
        stems = {_without_mask_word(image.stem) for image in masks.inputs}
        for images in parent.folders:
            is_other_split = split_named(images.name) != split_named(masks.name)
            if images.name in named or "mask" in images.name.lower() or is_other_split:
                continue
            if is_images_name(images.name) or (
                is_masks_name(masks.name)
                and stems.issuperset(image.stem for image in images.inputs)
            ):
                return masks
    return None


def _without_mask_word(stem: str) -> str:
    return found[1] if (found := MASK_NAME.fullmatch(stem)) else stem
