"""Streams of tasks, as encoded images in memory, so that every method reads the same ones."""

import random
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from workloads.base import Data
from workloads.classification.backbone import ImageBackbone
from workloads.classification.data.sources import IMAGES, read_split
from workloads.classifier.cache import TaskCache, extract
from workloads.reading.files import Split

IMAGE_SIZE = 112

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

    def shuffled_classes(self, order: int = 0) -> list[str]:
        random.Random(order).shuffle(classes := self.classes)
        return classes

    def split(self, parts: int, order: int = 0) -> "Stream":
        """Deal the classes out at random, into tasks that all look alike."""
        classes = self.shuffled_classes(order)
        return {f"part {part + 1}": self.only(classes[part::parts]) for part in range(parts)}

    def slice(self, start: float, stop: float) -> "TaskData":
        """Keep this fraction range of each class's training images."""
        sizes, train = Counter(label for _, label in self.train), []
        seen: Counter[str] = Counter()
        for image, label in self.train:
            if start <= seen[label] / sizes[label] < stop:
                train.append((image, label))
            seen[label] += 1
        return TaskData(train, self.test)

    def few(self, each: int) -> "TaskData":
        """Keep the first few training images of each class."""
        by_class = ([pair for pair in self.train if pair[1] == name] for name in self.classes)
        return TaskData([pair for pairs in by_class for pair in pairs[:each]], self.test)


Stream = dict[str, TaskData]


def image_tasks(data: Path, names: Iterable[str] | None = None) -> Stream:
    """Read the named tasks or, by default, all of them in alphabetical order."""
    folder = data / "images"
    names = names or sorted(path.name for path in folder.iterdir())
    return {name: read_task(folder / name) for name in names}


def cifar(data: Path) -> TaskData:
    return read_task(data / "cifar100")


def pacs(data: Path) -> Stream:
    """The same classes in four styles."""
    styles = ("photo", "art_painting", "cartoon", "sketch")
    return {style: read_task(data / "pacs" / style) for style in styles}


def read_task(path: Path) -> TaskData:
    return TaskData(_pairs(path, "train"), _pairs(path, "test"))


def _pairs(path: Path, split: Split) -> Pairs:
    return [(sample.load(), sample.truth) for sample in read_split(Data(path), split)]


def cached(pairs: Sequence[tuple[Any, str]], folder: Path, backbone: ImageBackbone) -> TaskCache:
    folder.mkdir(parents=True, exist_ok=True)
    extract_all = partial(map, partial(extract, backbone))
    return TaskCache.write(
        backbone, IMAGES.training_samples(Data(pairs)), folder, extract_all, lambda _: None
    )
