"""Reads torchvision's built-in data sets, named as `torchvision:NAME`."""

import sys
from collections.abc import Iterator
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import torch
import torchvision

from workloads.base import Sample
from workloads.classification.data.objects import read_dataset
from workloads.errors import ExpertGateError, first_line
from workloads.reading.files import Split

PREFIX = "torchvision:"

Arguments = dict[Split, dict[str, Any]]

_TRAIN_FLAG: Arguments = {"train": {"train": True}, "test": {"train": False}}
_TWO_SPLITS: Arguments = {"train": {"split": "train"}, "test": {"split": "test"}}
_THREE_SPLITS: Arguments = {**_TWO_SPLITS, "validation": {"split": "val"}}
DATA_SETS: dict[str, Arguments] = {
    **dict.fromkeys(
        ["CIFAR10", "CIFAR100", "FashionMNIST", "KMNIST", "MNIST", "USPS"], _TRAIN_FLAG
    ),
    **dict.fromkeys(["Food101", "GTSRB", "STL10", "SVHN"], _TWO_SPLITS),
    **dict.fromkeys(["DTD", "FGVCAircraft", "Flowers102"], _THREE_SPLITS),
    "OxfordIIITPet": {**_TWO_SPLITS, "train": {"split": "trainval"}},
}


def is_torchvision_name(source: object) -> bool:
    """Whether a source is a string of the form `torchvision:NAME`."""
    return isinstance(source, str) and source.lower().startswith(PREFIX)


def read_torchvision(source: str, split: Split, *, labelled: bool = True) -> Iterator[Sample]:
    """Yield one split's samples, first downloading to `$TORCH_HOME/datasets` if needed."""
    wanted = source[len(PREFIX) :].replace("-", "").lower()
    if not (name := next((name for name in DATA_SETS if name.lower() == wanted), None)):
        raise ExpertGateError(
            f"{source} is not a data set that can be named. Choose from {', '.join(DATA_SETS)}; "
            "or, in Python, give any torch data set."
        )
    if split not in DATA_SETS[name]:
        return
    root = Path(torch.hub.get_dir()).with_name("datasets")
    try:
        with redirect_stdout(sys.stderr):
            kind = getattr(torchvision.datasets, name)
            dataset = kind(root, download=True, **DATA_SETS[name][split])
    except (OSError, RuntimeError) as error:
        raise ExpertGateError(
            f"{source} could not be fetched ({first_line(error)}). "
            f"Check the network, or put its files in {root} as torchvision lays them out.",
            "download_failed",
        ) from None
    yield from read_dataset(dataset, source, labelled=labelled)
