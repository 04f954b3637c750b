"""torchvision's data sets, as `torchvision:NAME`."""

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

_FLAGGED: Arguments = {"train": {"train": True}, "test": {"train": False}}
_TWO: Arguments = {"train": {"split": "train"}, "test": {"split": "test"}}
_THREE: Arguments = {**_TWO, "validation": {"split": "val"}}
DATA_SETS: dict[str, Arguments] = {
    **dict.fromkeys(["CIFAR10", "CIFAR100", "FashionMNIST", "KMNIST", "MNIST", "USPS"], _FLAGGED),
    **dict.fromkeys(["Food101", "GTSRB", "STL10", "SVHN"], _TWO),
    **dict.fromkeys(["DTD", "FGVCAircraft", "Flowers102"], _THREE),
    "OxfordIIITPet": {**_TWO, "train": {"split": "trainval"}},
}


def is_catalogued(source: object) -> bool:
    return isinstance(source, str) and source.lower().startswith(PREFIX)


def read_catalogued(source: str, split: Split, *, labelled: bool = True) -> Iterator[Sample]:
    """It is downloaded if need be, to `datasets` in torch's own cache."""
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
            f"Check the network, or put its files in {root} as torchvision lays them out."
        ) from None
    yield from read_dataset(dataset, source, labelled=labelled)
