"""Holds a shard of a store's gates in memory, and finds the best of them for each input."""

import hashlib
import math
import threading
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple
from weakref import WeakValueDictionary

import safetensors.torch
import torch
from torch import Tensor

from orchestrator.gating.kinds.base import GateKind, GateStack
from orchestrator.gating.routes import TOP_K, Score
from orchestrator.store.records import Task
from orchestrator.store.store import Store

MAX_FULL_SCAN = 128
"""With more gates than this, a CPU shortlists them on coarse copies first."""
SHORTLIST = 96
"""The most gates that are then scored in full for one input."""
SHORTLIST_MARGIN = 1.35
"""A gate is shortlisted if it is in the top k, or within this factor of the least coarse error."""
NEAREST = 64
"""The number of gates whose total errors are returned."""
PAGE = 64
"""The mean number of gates in a page, which is scored in one call."""
CHUNK_ROWS = 256


class Shard(NamedTuple):
    """One actor's part of the gates, by rendezvous hashing.

    When an actor or a task comes or goes, no other gate changes its actor.
    """

    name: str
    all_names: tuple[str, ...]

    def includes(self, task: str) -> bool:
        """Whether this task's gate is in the shard."""
        return len(self.all_names) == 1 or _owner(task, self.all_names) == self.name


ALL_GATES = Shard("", ("",))


@lru_cache(1 << 17)
def _owner(task: str, shards: tuple[str, ...]) -> str:
    return max(shards, key=lambda shard: hashlib.sha256(f"{shard}/{task}".encode()).digest())


@dataclass(eq=False)
class _PackedGate:
    full: GateStack
    coarse: GateStack


@dataclass(frozen=True)
class GateIndex:
    """Some gates, ready to score."""

    tasks: Sequence[str]
    pages: Sequence[GateStack]
    """The tasks' gates in order, several to a stack."""
    is_coarse: bool = False
    """Whether the pages hold coarse gates, which only make a shortlist."""
    gates: Sequence[_PackedGate] = ()
    """The same gates one by one, for scoring a shortlist in full."""

    def top_k(self, features: Tensor) -> list[list[Score]]:
        """Return the best few gates for each row of [batch, width] features, best first."""
        if not self.tasks:
            return [[] for _ in features]
        errors = self._scan(features)
        if self.is_coarse:
            errors = self._refine(features, _shortlists(errors))
        best = errors.topk(min(TOP_K, len(self.tasks)), largest=False)
        return [
            sorted(Score(error, self.tasks[gate]) for error, gate in zip(*row, strict=True))
            for row in zip(best.values.tolist(), best.indices.tolist(), strict=True)
        ]

    def total_errors(self, features: Tensor, include: str | None = None) -> dict[str, float]:
        """Sum each gate's errors over the rows, for the nearest gates and `include`."""
        if not self.tasks:
            return {}
        chunks = features.split(CHUNK_ROWS)
        totals = torch.stack([self._scan(chunk).sum(0) for chunk in chunks]).sum(0)
        wanted = totals.argsort()[:NEAREST].tolist()
        wanted += [self.tasks.index(include)] if include in self.tasks else []
        for gate in wanted if self.is_coarse else ():
            totals[gate] = self.gates[gate].full.errors(features).sum()
        return {self.tasks[gate]: float(totals[gate]) for gate in wanted}

    def _scan(self, features: Tensor) -> Tensor:
        return torch.cat([page.errors(features) for page in self.pages], 1)

    def _refine(self, features: Tensor, shortlists: Tensor) -> Tensor:
        """Return [batch, gates] exact errors for shortlisted pairs, and infinity elsewhere."""
        errors = torch.full((len(features), len(self.tasks)), math.inf)
        for gate in shortlists.any(0).nonzero()[:, 0].tolist():
            rows = shortlists[:, gate].nonzero()[:, 0]
            errors[rows, gate] = self.gates[gate].full.errors(features[rows])[:, 0]
        return errors


def _shortlists(coarse_errors: Tensor) -> Tensor:
    """Return a [batch, gates] mask of the gates to score in full."""
    ranked = coarse_errors.topk(SHORTLIST, largest=False).values
    limits = (SHORTLIST_MARGIN * ranked[:, 0]).clamp(ranked[:, TOP_K - 1], ranked[:, -1])
    return coarse_errors <= limits[:, None]


class IndexBuilder:
    """Builds indexes from a store. What an index in use already holds is shared, not read again."""

    def __init__(self, store: Store, kind: GateKind, device: torch.device) -> None:
        self._store, self._kind, self._device = store, kind, device
        self._lock = threading.Lock()
        self._gates: WeakValueDictionary[str, _PackedGate] = WeakValueDictionary()
        self._pages: WeakValueDictionary[object, GateStack] = WeakValueDictionary()

    def build(self, tasks: Mapping[str, Task], shard: Shard) -> GateIndex:
        """Index those of the tasks that are in the shard. Thread-safe."""
        files = {name: task.gate for name, task in tasks.items() if shard.includes(name)}
        is_coarse = self._device.type == "cpu" and len(files) > MAX_FULL_SCAN
        with self._lock:
            gates = self._load(list(files.values()))
            pages = [self._page(page, is_coarse) for page in _paginate(list(files.values()))]
        return GateIndex(list(files), pages, is_coarse, gates)

    def _load(self, files: Sequence[str]) -> list[_PackedGate]:
        held = {file: self._gates.get(file) for file in files}  # keeps them alive meanwhile
        absent = [file for file, gate in held.items() if gate is None]
        for file, content in zip(absent, self._store.get_all(absent), strict=True):
            weights = safetensors.torch.load(content)
            gate = _PackedGate(self._kind.pack(weights), self._kind.pack(weights, coarse=True))
            held[file] = self._gates[file] = gate
        return [self._gates[file] for file in files]

    def _page(self, files: tuple[str, ...], is_coarse: bool) -> GateStack:
        if (page := self._pages.get((files, is_coarse))) is None:
            gates = [self._gates[file] for file in files]
            stacks = [gate.coarse if is_coarse else gate.full for gate in gates]
            page = self._pages[files, is_coarse] = GateStack.concatenate(stacks, self._device)
        return page


def _paginate(files: Sequence[str]) -> Iterator[tuple[str, ...]]:
    """Split by content-defined chunking, so that adding or removing a gate changes one page."""
    start = 0
    for end, file in enumerate(files, 1):
        if int(file[:4], 16) % PAGE == 0 or end == len(files):
            yield tuple(files[start:end])
            start = end
