"""Times gates, mixed adapters, decoding and training, each beside the bare backbone."""

import io
import math
import random
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from typing import NamedTuple

import torch
from PIL import Image

from benchmarks.accuracy.streams import cached
from benchmarks.speed.bench import bare_pass, classification, rate
from benchmarks.tables import Row
from orchestrator import Ensemble
from orchestrator.gating.index import PAGE, GateIndex
from orchestrator.gating.kinds import gate_kind
from orchestrator.gating.kinds.base import GateStack
from orchestrator.learning.trainer import TrainingLoop
from orchestrator.progress import Progress, begin, silent
from orchestrator.store.store import Store
from orchestrator.store.tensors import load_weights
from workloads.classification.demo import SHAPES, draw_shape
from workloads.classifier.adapters import Segment, new_adapter
from workloads.classifier.adapting import expert_schedule, expert_tuning
from workloads.classifier.depths import default_depth
from workloads.hardware import free_gpu_memory

BATCH = 64
PHOTOS = {"640 x 480": (640, 480), "12-megapixel": (4000, 3000)}

Rates = Iterator[tuple[str, float | None]]
"""Each piece of work, with its images a second, or None if it does not fit the device."""


class Size(NamedTuple):
    pixels: int
    tasks: int
    gates: tuple[int, ...]
    training_images: int
    seconds: float
    """How long each piece of work is repeated for."""


class Timings:
    def __init__(self, root: Path, cache: Path, size: Size, progress: Progress) -> None:
        self._store, self._cache, self._size, self._progress = Store(root), cache, size, progress
        self._workload = classification(self._store)
        self._backbone = self._workload.backbone
        self._random = random.Random(0)

    def rows(self) -> list[Row]:
        rates: dict[str, float | None] = {}
        for part in (self._bare, self._gates, self._adapters, self._decoding, self._training):
            begin(self._progress, f"timing: {part.__name__.strip('_')}")
            rates.update(part())
        bare = max(each for work, each in rates.items() if each and work.startswith("The bare"))
        return [
            {"work": work, "images a second": each, "over the bare backbone": each and each / bare}
            for work, each in rates.items()
        ]

    def _bare(self) -> Rates:
        for batch in (BATCH, 4 * BATCH):
            run = bare_pass(self._backbone, self._backbone.dtype, batch)
            yield f"The bare backbone, in batches of {batch}", self._rate(batch, run)

    def _gates(self) -> Rates:
        """Copies of one real gate, each with its own memory. Coarse ones only make shortlists."""
        store, device = self._store, self._backbone.device
        gate = load_weights(store, list(store.snapshot().tasks.values())[-1].gate)
        features = gate["means"][:1].expand(BATCH, -1).float().contiguous()
        for form, coarse in [("in full", False), ("coarse", True)]:
            packed = partial(gate_kind(store.manifest.gates).pack, gate, coarse)
            page = GateStack.concatenate([packed() for _ in range(PAGE)], device)
            page_bytes = sum(tensor.nbytes for tensor in page.tensors.values())
            for count in self._size.gates:
                pages, speed = math.ceil(count / PAGE), None
                if pages * page_bytes < 0.8 * (free_gpu_memory(device) or math.inf):
                    speed = self._scan_rate(page, pages, features)
                yield f"{count:,} gates, {form} ({pages * page_bytes / 1e9:.2f} GB)", speed

    def _scan_rate(self, page: GateStack, pages: int, features: torch.Tensor) -> float:
        copies = [
            GateStack(page.kind, {name: tensor.clone() for name, tensor in page.tensors.items()})
            for _ in range(pages)
        ]
        index = GateIndex(list(map(str, range(pages * PAGE))), copies)
        return self._rate(len(features), partial(index.top_k, features))

    def _adapters(self) -> Rates:
        backbone, depth = self._backbone, default_depth(len(self._backbone))
        lower = backbone.run(backbone.example().expand(BATCH, -1, -1, -1), depth)
        adapter = new_adapter(backbone.top(depth), lower[-1][:1].float().cpu())
        for count in (1, 8, BATCH):
            segments = [Segment(backbone.place(adapter), BATCH // count) for _ in range(count)]
            run = partial(backbone.adapted_features, lower, segments)
            yield f"Adapters in a batch of {BATCH}: {count}", self._rate(BATCH, run)

    def _decoding(self) -> Rates:
        ensemble, threads = Ensemble.open(self._store.root), torch.get_num_threads()
        for name, shape in PHOTOS.items():
            photo = Image.blend(self._shape("square").resize(shape), _noise(shape), 0.1)
            photo.save(file := io.BytesIO(), "JPEG", quality=90)
            files = [file.getvalue()] * 16 * threads
            with ThreadPoolExecutor(threads) as pool:

                def decode(files: list[bytes] = files) -> object:
                    return list(pool.map(self._workload.prepare, files))

                yield f"Decoding {name} JPEGs on {threads} threads", self._rate(len(files), decode)
            yield (
                f"`predict` of {name} JPEGs",
                self._rate(len(files), partial(ensemble.predict, files)),
            )

    def _training(self) -> Rates:
        backbone, names = self._backbone, islice(cycle(SHAPES), self._size.training_images)
        cache = cached([(self._shape(name), name) for name in names], self._cache, backbone)
        schedule, depth = expert_schedule(backbone)._replace(epochs=1), default_depth(len(backbone))
        for is_sized in (False, True):
            _, tuning = expert_tuning(backbone, cache, depth, {}, schedule)
            loop = TrainingLoop(silent)
            epoch = partial(tuning.run, loop) if is_sized else partial(loop.fit, tuning)
            speed = rate(int(cache.training.sum()), epoch)
            how = "sized to the device" if is_sized else "as on a CPU"
            yield f"An epoch of training, in batches of {tuning.batch} ({how})", speed

    def _shape(self, name: str) -> Image.Image:
        return draw_shape(name, self._random)

    def _rate(self, images: int, work: Callable[[], object]) -> float:
        """Each `work` ends by reading its result, which waits for the device."""
        work()
        start, runs = time.perf_counter(), 0
        while (seconds := time.perf_counter() - start) < self._size.seconds:
            work()
            runs += 1
        return runs * images / seconds


def _noise(shape: tuple[int, int]) -> Image.Image:
    """Gives a drawing the file size of a photo."""
    return Image.effect_noise(shape, 64).convert("RGB")
