"""What the speed benchmarks share: the store, the images and the bare backbone."""

import random
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn

from benchmarks.accuracy.streams import IMAGE_SIZE, cifar, image_tasks
from orchestrator import Ensemble
from orchestrator.progress import Progress
from orchestrator.store.store import Store
from orchestrator.store.tensors import load_workload
from workloads.base import Json
from workloads.classification.backbone import ImageBackbone
from workloads.classification.workload import Classification

BATCH_SIZES = (8, 16, 32, 64, 128)
BARE_IMAGES = 256


class Case(NamedTuple):
    image: bytes
    task: str
    label: str

    def answered_by(self, record: Json) -> bool:
        answer = record.get("nearest") or record
        return (answer["task"], answer["label"]) == (self.task, self.label)


@dataclass(frozen=True)
class Bench:
    store: Path
    cases: list[Case]
    """Every task's test images, shuffled, so that a batch is spread thinly over the experts."""
    progress: Progress

    @classmethod
    def prepare(cls, data: Path, store: Path, progress: Progress, look_alike: bool = False) -> Self:
        stream = cifar(data).split(10) if look_alike else image_tasks(data)
        if not Store.exists(store):
            ensemble = Ensemble.create(store, image_size=IMAGE_SIZE, progress=progress)
            ensemble.learn({name: task.train for name, task in stream.items()})
        cases = [Case(x, name, y) for name, task in stream.items() for x, y in task.test]
        random.Random(0).shuffle(cases)
        return cls(store, cases, progress)

    def bare_rate(self) -> float:
        """Return the backbone's images a second, on tensors that are already prepared."""
        return self._bare(*self.best_bare, BARE_IMAGES)

    def bare_latency(self) -> float:
        """Return the seconds that it takes for one image."""
        return 1 / self._bare(self.best_bare[0], 1, 16)

    def frozen_rate(self) -> float:
        """The same, for the backbone as the product runs it."""
        backbone = self._workload.backbone
        side = backbone.settings.image_size
        pixels = torch.randint(256, (BARE_IMAGES, side, side, 3), dtype=torch.uint8)
        return rate(BARE_IMAGES, partial(backbone.features, pixels))

    @cached_property
    def best_bare(self) -> tuple[torch.dtype, int]:
        """The precision and the batch size at which the backbone alone is fastest."""
        dtype = max((torch.float32, torch.bfloat16), key=lambda dtype: self._bare(dtype, 8, 8))
        return dtype, max(BATCH_SIZES, key=lambda batch: self._bare(dtype, batch, 128))

    def _bare(self, dtype: torch.dtype, batch: int, images: int) -> float:
        run = bare_pass(self._workload.backbone, dtype, batch)
        run()
        return rate(images, partial(list, (run() for _ in range(images // batch))))

    @cached_property
    def _workload(self) -> Classification:
        return classification(Store(self.store))


def bare_pass(backbone: ImageBackbone, dtype: torch.dtype, batch: int) -> Callable[[], Tensor]:
    """Return one pass of the plain blocks over a ready batch. It waits for the device."""
    model: nn.Module = backbone.top(len(backbone)).to(backbone.device, dtype)
    side = backbone.settings.image_size
    x = torch.randn(batch, 3, side, side).to(backbone.device, dtype)
    return torch.inference_mode()(lambda: model(x)[:, :1].cpu())


def classification(store: Store) -> Classification:
    workload = load_workload(store)
    assert isinstance(workload, Classification)
    return workload


def rate(count: int, work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return count / (time.perf_counter() - start)
