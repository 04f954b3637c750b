"""Reads in-memory data: PIL and NumPy images, and lists, arrays or torch datasets of them."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sized
from functools import partial
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor
from torch.utils.data import Dataset, IterableDataset, Subset

from workloads.base import Sample
from workloads.errors import ExpertGateError, first_line
from workloads.reading.frames import as_pairs
from workloads.reading.images import CHANNELS, from_array


def read_dataset(dataset: Any, name: str = "", *, labelled: bool = True) -> Iterator[Sample]:
    """Yield a dataset's (image, label) pairs as samples. Unless `labelled`, bare images do too."""
    names = _class_names(dataset)
    for index, item in enumerate(_items(as_pairs(dataset))):
        if isinstance(item, ExpertGateError):
            yield Sample.failing(f"{name}#{index}", item)
            continue
        image, *rest = item if isinstance(item, tuple | list) else [item]
        if labelled and not rest:
            raise ExpertGateError(f"Item {index} has no label. Give (image, label) pairs.")
        own = str(image) if labelled and isinstance(image, Path) else f"{name}#{index}"
        yield object_sample(image, own, _label(index, rest[0], names) if labelled else None)


def object_sample(image: Any, name: str, label: str | None = None) -> Sample:
    """Make a sample of a PIL or NumPy image, encoded bytes or a path."""
    return Sample(getattr(image, "filename", "") or name, partial(_image, image), label)


def _items(dataset: Any) -> Iterable[Any]:
    if isinstance(dataset, Dataset) and not isinstance(dataset, IterableDataset):
        if isinstance(dataset, Sized):
            return (_item(dataset, index) for index in range(len(dataset)))
    elif isinstance(dataset, np.ndarray) and dataset.dtype.kind in "buif":
        return _images_in(dataset)
    elif isinstance(dataset, Iterable) and not isinstance(dataset, Iterator | Mapping | Tensor):
        return dataset
    raise ExpertGateError(
        f"A {type(dataset).__name__} cannot be read as images. "
        "Give a path, or images in a list or a dataset that can be read more than once."
    )


def _images_in(array: np.ndarray) -> Iterable[np.ndarray]:
    """Tell one image from a stack of them."""
    if array.ndim < 3 or (array.ndim == 3 and array.shape[2] in CHANNELS):
        return [array]
    if array.ndim == 3 and len(array) == 3:
        raise ExpertGateError(
            f"An array of the shape {array.shape} could be three grey images, or one in colour. "
            "Give a list of the three, or put the channels last."
        )
    return array


def _item(dataset: Any, index: int) -> Any:
    try:
        return dataset[index]
    except OSError as error:
        return ExpertGateError(f"It cannot be read ({first_line(error)}). Mend or drop the item.")


def _class_names(dataset: Any) -> list[str] | None:
    while isinstance(dataset, Subset):
        dataset = dataset.dataset
    return getattr(dataset, "classes", None)


def _label(index: int, value: Any, names: list[str] | None) -> str:
    if isinstance(value, Tensor | np.ndarray) and math.prod(value.shape) == 1:
        value = value.item()
    if value is None or isinstance(value, Tensor | np.ndarray) or value != value:  # NaN
        raise ExpertGateError(f"Item {index} has no single label. Give it a name or a number.")
    return str(names[int(value)] if names and isinstance(value, Integral) else value)


def _image(image: Any) -> Image.Image | bytes | Path:
    if isinstance(image, Image.Image | bytes):
        return image
    if isinstance(image, np.ndarray):
        return from_array(image)
    if isinstance(image, str | Path):
        return Path(image)
    raise ExpertGateError(
        f"A {type(image).__name__} is not an image. Give PIL or NumPy images, encoded bytes or "
        "paths, with no transform: the store prepares images itself."
    )
