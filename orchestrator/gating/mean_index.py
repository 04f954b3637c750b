"""A compact index for many linear gates: their class means, whitened and in 128 dimensions.

The distance to a task's nearest mean estimates its gate's error, up to a constant for each input.
That is enough for a shortlist, which is then scored in full. docs/method.md has the reasons.
"""

import hashlib
import math
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Self
from weakref import WeakValueDictionary

import safetensors.torch
import torch
from torch import Tensor

from orchestrator.gating.index import Shard, nearest_tasks
from orchestrator.gating.kinds.base import GateKind
from orchestrator.gating.kinds.linear.format1 import is_format_1
from orchestrator.gating.kinds.linear.statistics import covariance_factor, reconstructed_variance
from orchestrator.gating.routes import Estimate
from orchestrator.gating.shortlist import shortlist
from orchestrator.store.files import prefetch
from orchestrator.store.index_files import Page, chunked, pages_of, projection_key, read_or_make
from orchestrator.store.store import Store
from orchestrator.store.tensors import load_weights, serialise
from orchestrator.store.versions import Snapshot
from workloads.base import Weights
from workloads.hardware import best_dtype

DIMENSIONS = 128
SAMPLE = 64
"""The number of gates that a projection is fitted to."""
POOLED_RANK = 320
RIDGE = 0.2
"""On the pooled covariance, as a share of the gates' own shrinkage."""
CAPACITY_WEIGHT = 0.08
"""A gate that reconstructs more errs less. This share of that is taken off its estimates."""
BLOCK = 32
"""The mean number of pages that are searched in one call."""
CHUNK_ROWS = 64
NEAREST = 512
"""The number of estimates that a shortlist is chosen from."""


class Projection(NamedTuple):
    """Maps features to the index's space, where 1 is about a gate's usual error."""

    origin: Tensor
    """[width]"""
    axes: Tensor
    """[width, dimensions]"""
    usual_error: Tensor
    cells: Tensor
    """[cells, width]: the centre of each gate that it was fitted to."""

    @classmethod
    def fit(cls, gates: Sequence[Weights], shrinkage: float) -> Self:
        """Whiten by the gates' mean covariance, and keep the principal axes of their class means.

        Augmentations count as variation within a class, so that they barely move an input.
        """
        rows = [part for g in gates for part in (covariance_factor(g), g["shifts"] / math.sqrt(3))]
        deviations, directions = _principal(torch.cat(rows) / math.sqrt(len(gates)), POOLED_RANK)
        damping = 1 - (1 + deviations.square() / (RIDGE * shrinkage)).rsqrt()

        def whiten(x: Tensor) -> Tensor:
            whitened: Tensor = x - (x @ directions * damping) @ directions.T
            return whitened

        means = torch.cat([gate["means"] for gate in gates])
        _, axes = _principal(whiten(means - (origin := means.mean(0))), DIMENSIONS)
        usual = torch.stack([gate["usual_error"] for gate in gates]).mean()
        centres = torch.stack([gate["means"].mean(0) for gate in gates])
        return cls(origin, whiten(axes.T).T / usual.sqrt(), usual, centres)

    def __call__(self, features: Tensor) -> Tensor:
        """Project [rows, width] features."""
        return (features - self.origin) @ self.axes


def _principal(rows: Tensor, rank: int) -> tuple[Tensor, Tensor]:
    """Return the leading singular values, and their right vectors as columns."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        _, values, vectors = torch.svd_lowrank(rows, min(rank, *rows.shape))
    return values, vectors


@dataclass(eq=False)
class Means:
    """The projected class means of some gates."""

    vectors: Tensor
    """[classes of all gates, dimensions]"""
    classes: Tensor
    """[gates]"""
    offsets: Tensor
    """[gates]: what is added to the squared distances."""
    cells: Tensor
    """[gates]"""


class Block:
    """The means of several pages, which are searched together."""

    def __init__(self, pages: Sequence[Means], device: torch.device) -> None:
        self._pages, dtype = pages, best_dtype(device)
        self._vectors = torch.cat([page.vectors.to(device, dtype) for page in pages])
        views = self._vectors.split([len(page.vectors) for page in pages])
        for page, view in zip(pages, views, strict=True):
            page.vectors = view  # so that they are in memory once
        classes = torch.cat([page.classes for page in pages])
        self._gates, self._owners = len(classes), torch.repeat_interleave(classes).to(device)
        self.cells = torch.cat([page.cells for page in pages])
        offsets = torch.cat([page.offsets for page in pages]).to(device)[self._owners]
        self._biases = (self._vectors.float().square().sum(1) + offsets).to(dtype)[:, None]

    def distances(self, projected: Tensor) -> Tensor:
        """Return [gates, batch] estimated errors, less the inputs' squared lengths."""
        each = torch.addmm(self._biases, self._vectors, projected.to(self._vectors).T, alpha=-2)
        return each.new_full((self._gates, len(projected)), torch.inf).scatter_reduce_(
            0, self._owners[:, None].expand_as(each), each, "amin"
        )


@dataclass(frozen=True)
class MeanIndex:
    """A `GateIndex` whose errors are estimates."""

    tasks: Sequence[str]
    blocks: Sequence[Block]
    projection: Projection

    def top_k(self, features: Tensor) -> list[list[Estimate]]:
        """Return each row's shortlist, nearest first."""
        if not self.tasks:
            return [[] for _ in features]
        shortlists, cells = [], torch.cat([block.cells for block in self.blocks])
        for chunk in features.split(CHUNK_ROWS):
            least, gates = self._distances(chunk).topk(min(NEAREST, len(cells)), largest=False)
            rows = zip(least.tolist(), gates.tolist(), cells[gates.cpu()].tolist(), strict=True)
            for errors, indices, own_cells in rows:
                tasks = map(self.tasks.__getitem__, indices)
                shortlists.append(shortlist(map(Estimate, errors, tasks, own_cells)))
        return shortlists

    def total_errors(self, features: Tensor) -> dict[str, float]:
        """Sum the nearest gates' estimates, over a sample of the rows."""
        if not self.tasks:
            return {}
        sample = features[:: math.ceil(len(features) / CHUNK_ROWS)]
        return nearest_tasks(self.tasks, self._distances(sample).sum(0))

    def _distances(self, features: Tensor) -> Tensor:
        projected = self.projection(features)
        return torch.cat([block.distances(projected).T for block in self.blocks], 1).float()


class MeanIndexBuilder:
    """Builds mean indexes from a store's index files. What one in use already holds is shared."""

    def __init__(self, store: Store, kind: GateKind, device: torch.device) -> None:
        self._store, self._kind, self._device = store, kind, device
        self._lock = threading.Lock()
        self._projections: dict[str, tuple[Projection, bytes]] = {}
        self._pages: WeakValueDictionary[str, Means] = WeakValueDictionary()
        self._blocks: WeakValueDictionary[tuple[str, ...], Block] = WeakValueDictionary()

    def build(self, snapshot: Snapshot, shard: Shard) -> MeanIndex:
        """Index a shard of a version's gates. Thread-safe."""
        pages = [page for page in pages_of(snapshot) if shard.includes(page.last)]
        chunks = chunked(pages, lambda page: int(page.last[4:8] or "0", 16) % BLOCK == 0)
        with self._lock:
            projection, checksum = self._projection(snapshot)
            blocks = [self._block(chunk, projection, checksum) for chunk in chunks]
        return MeanIndex([task for page in pages for task in page.gates], blocks, projection)

    def _projection(self, snapshot: Snapshot) -> tuple[Projection, bytes]:
        def fit() -> bytes:
            names = list(snapshot.tasks)
            sample = torch.randperm(len(names), generator=torch.Generator().manual_seed(0))[:SAMPLE]
            files = (snapshot.tasks.gate(names[index]) for index in sample)
            gates = list(prefetch(self._statistics, files))
            return serialise(Projection.fit(gates, self._kind.settings.shrinkage)._asdict())

        if (key := projection_key(snapshot)) not in self._projections:
            content = read_or_make(self._store.files, key, fit)
            projection = Projection(**safetensors.torch.load(content))
            self._projections[key] = projection, hashlib.sha256(content).digest()
        return self._projections[key]

    def _block(self, pages: Sequence[Page], projection: Projection, checksum: bytes) -> Block:
        if block := self._blocks.get(keys := tuple(page.key for page in pages)):
            return block

        def means_of(page: Page) -> Means:
            if not (means := self._pages.get(page.key)):
                files, make = self._store.files, partial(self._project, page, projection)
                content = read_or_make(files, page.key, make, checksum) if page.last else make()
                means = self._pages[page.key] = Means(**safetensors.torch.load(content))
            return means

        block = self._blocks[keys] = Block(list(prefetch(means_of, pages)), self._device)
        return block

    def _project(self, page: Page, projection: Projection) -> bytes:
        # As lists: small tensors that outlive each gate's large ones would fragment the heap.
        means, variances = [], []
        for gate in map(self._statistics, page.gates.values()):
            means.append(projection(gate["means"]).tolist())
            variances.append(reconstructed_variance(gate, self._kind.settings.shrinkage))
        vectors = list(map(torch.tensor, means))
        offsets = -CAPACITY_WEIGHT * torch.tensor(variances) / projection.usual_error
        classes = torch.tensor(list(map(len, vectors)))
        centres = torch.stack([own.mean(0) for own in vectors])
        cells = torch.cdist(centres, projection(projection.cells)).argmin(1)
        return serialise(vars(Means(torch.cat(vectors).half(), classes, offsets, cells)))

    def _statistics(self, file: str) -> Weights:
        gate = load_weights(self._store, file)
        return self._kind.load(gate) if is_format_1(gate) else gate
