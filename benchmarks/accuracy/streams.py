"""Streams of tasks, as encoded images in memory, so that every method reads the same ones."""

import random
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from workloads.base import Data
from workloads.classification.backbone import Backbone
from workloads.classification.cache import TaskCache, extract
from workloads.classification.data.sources import read_split
from workloads.classification.survey import training_samples
from workloads.reading.files import Split

Pairs = list[tuple[bytes, str]]


@dataclass(frozen=True)
class TaskData:
    train: Pairs
    test: Pairs

    @property
    def classes(self) -> list[str]:
        return sorted({label for _, label in self.train})

    def only(self, classes: list[str]) -> "TaskData":
        train, test = ([pair for pair in p if pair[1] in classes] for p in (self.train, self.test))
        return TaskData(train, test)


Stream = dict[str, TaskData]


def image_tasks(data: Path, names: Iterable[str] | None = None) -> Stream:
    """Read the named tasks or, by default, all of them in alphabetical order."""
    folder = data / "images"
    names = names or sorted(path.name for path in folder.iterdir())
    return {
        name: TaskData(_pairs(folder / name, "train"), _pairs(folder / name, "test"))
        for name in names
    }


def cifar_tasks(data: Path) -> Stream:
    """CIFAR-100 as ten tasks of ten random classes."""
    whole = TaskData(_pairs(data / "cifar100", "train"), _pairs(data / "cifar100", "test"))
    classes = whole.classes
    random.Random(0).shuffle(classes)
    return {f"part {part + 1}": whole.only(classes[part::10]) for part in range(10)}


def _pairs(path: Path, split: Split) -> Pairs:
    return [(sample.load(), sample.truth) for sample in read_split(Data(path), split)]


def cached(pairs: Pairs, folder: Path, backbone: Backbone) -> TaskCache:
    folder.mkdir(parents=True, exist_ok=True)
    extract_all = partial(map, partial(extract, backbone))
    return TaskCache.write(training_samples(Data(pairs)), folder, extract_all, lambda _: None)
