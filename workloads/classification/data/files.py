"""Recognises image files, and folders of masks, by their names."""

from pathlib import Path

from workloads.classifier.data.options import FileKind
from workloads.classifier.data.tree import IMAGE_WORDS
from workloads.reading.files import SPLIT_NAMES, words
from workloads.reading.images import SUFFIXES, UNSUPPORTED_SUFFIXES, is_image

TEXT_SUFFIXES = frozenset({".txt", ".xml", ".json", ".yaml", ".yml", ".csv"})
"""Never opened to test for image content: there can be one annotation file for each image."""
MASK_WORDS = frozenset(
    {"mask", "masks", "label", "labels", "annotation", "annotations", "ann", "gt", "truth"}
    | {"groundtruth", "seg", "segmentation", "segmentations", "trimap", "trimaps"}
)


def is_masks_name(name: str) -> bool:
    """Whether a name means masks, such as `masks` or `SegmentationClass`, but not `ski_mask`."""
    rest = set(words(name)) - SPLIT_NAMES.keys() - IMAGE_WORDS - {"class", "object", "ground"}
    return bool(rest) and rest <= MASK_WORDS


def _is_image(file: Path) -> bool:
    suffix = file.suffix.lower()
    return suffix in SUFFIXES or (suffix not in (*TEXT_SUFFIXES, ".parquet") and is_image(file))


IMAGE_FILES = FileKind(
    "image", _is_image, UNSUPPORTED_SUFFIXES, "JPEG or PNG", "add a CSV of paths and labels"
)
