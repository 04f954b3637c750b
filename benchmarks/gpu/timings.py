"""Times gates, mixed adapters, decoding and training, each beside the bare backbone."""

import io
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
from orchestrator.gating.index import FullScan
from orchestrator.gating.kinds import gate_kind
from orchestrator.gating.kinds.base import GateStack
from orchestrator.gating.mean_index import BLOCK, DIMENSIONS, Block, MeanIndex, Means, Projection
from orchestrator.learning.trainer import TrainingLoop
from orchestrator.progress import Progress, begin, silent
from orchestrator.store.index_files import MAX_FULL_SCAN, PAGE
from orchestrator.store.store import Store
from orchestrator.store.tensors import load_weights
from workloads.classification.demo import SHAPES, draw_shape
from workloads.classifier.adapters import Segment, new_adapter
from workloads.classifier.adapting import expert_schedule, expert_tuning
from workloads.classifier.depths import default_depth

BATCH = 64
CLASSES = 13
PHOTOS = {"640 x 480": (640, 480), "12-megapixel": (4000, 3000)}

Rates = Iterator[tuple[str, float]]
"""Each piece of work, with its images a second."""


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
        rates: dict[str, float] = {}
        for part in (self._bare, self._gates, self._adapters, self._decoding, self._training):
            begin(self._progress, f"timing: {part.__name__.strip('_')}")
            rates.update(part())
        bare = max(each for work, each in rates.items() if work.startswith("The bare"))
        return [
            {"work": work, "images a second": each, "over the bare backbone": each / bare}
            for work, each in rates.items()
        ]

    def _bare(self) -> Rates:
        for batch in (BATCH, 4 * BATCH):
            run = bare_pass(self._backbone, self._backbone.dtype, batch)
            yield f"The bare backbone, in batches of {batch}", self._rate(batch, run)

    def _gates(self) -> Rates:
        """A full scan of copies of one real gate, then indexes of random class means."""
        store, device = self._store, self._backbone.device
        kind = gate_kind(store.manifest.gates)
        gate = load_weights(store, list(store.snapshot().tasks.values())[-1].gate)
        features = gate["means"][:1].expand(BATCH, -1).float().contiguous()
        stack = GateStack.concatenate([kind.pack(gate) for _ in range(MAX_FULL_SCAN)], device)
        scan = FullScan(list(map(str, range(MAX_FULL_SCAN))), [stack])
        yield f"{MAX_FULL_SCAN} gates in full", self._rate(BATCH, partial(scan.top_k, features))

        projection = Projection(
            features[0], torch.randn(features.shape[1], DIMENSIONS), torch.ones(()), features
        )
        for count in self._size.gates:
            classes = torch.full((count,), CLASSES).split(PAGE * BLOCK)
            pages = (
                Means(
                    torch.randn(int(own.sum()), DIMENSIONS),
                    own,
                    0.0 * own,
                    torch.randint(64, own.shape),
                )
                for own in classes
            )
            blocks = [Block([page], device) for page in pages]
            index = MeanIndex(list(map(str, range(count))), blocks, projection)
            work = f"A shortlist of {count:,} gates of {CLASSES} classes"
            yield work, self._rate(BATCH, partial(index.top_k, features))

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
