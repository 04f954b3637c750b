import gzip
import inspect
import shutil
from itertools import islice
from pathlib import Path

import pytest
import torchvision

from orchestrator.data.naming import name_tasks
from tests.support import installed
from workloads.base import Data
from workloads.classification.data.catalogue import DATA_SETS
from workloads.classification.data.sources import read_split
from workloads.errors import ExpertGateError

DEBIAN = Path("/usr/share/datasets/fashion-mnist")


def test_fashion_mnist_is_read_from_its_real_files(tmp_path, monkeypatch, capsys):
    installed(DEBIAN.is_dir(), "dataset-fashion-mnist")
    (raw := tmp_path / "datasets/FashionMNIST/raw").mkdir(parents=True)
    for packed in DEBIAN.glob("*.gz"):
        (raw / packed.stem).write_bytes(gzip.decompress(packed.read_bytes()))
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    monkeypatch.setattr(torchvision.datasets.FashionMNIST, "mirrors", ["file:///absent/"])
    [(name, source)] = name_tasks(["torchvision:FashionMNIST"]).items()
    train, test = (list(islice(read_split(Data(source), s), 2)) for s in ("train", "test"))
    assert (name, train[0].load().size) == ("FashionMNIST", (28, 28))
    assert [s.truth for s in train + test] == [
        "Ankle boot",
        "T-shirt/top",
        "Ankle boot",
        "Pullover",
    ]
    assert (list(read_split(Data(source), "validation")), capsys.readouterr().out) == ([], "")

    shutil.rmtree(tmp_path / "datasets")
    with pytest.raises(ExpertGateError, match=f"could not be fetched.*{tmp_path}"):
        next(read_split(Data("torchvision:fashion-mnist"), "train"))


@pytest.mark.parametrize("name", DATA_SETS)
def test_each_data_set_takes_the_arguments_that_it_is_given(name):
    parameters = inspect.signature(getattr(torchvision.datasets, name)).parameters
    for arguments in DATA_SETS[name].values():
        assert {"download", *arguments} <= parameters.keys()


def test_another_name_is_refused_with_the_choices():
    with pytest.raises(ExpertGateError, match="Choose from CIFAR10"):
        next(read_split(Data("torchvision:utils"), "train"))
