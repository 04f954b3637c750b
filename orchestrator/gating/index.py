"""What an index of gates does, and the simplest one: a full scan."""

import hashlib
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple, Protocol
from weakref import WeakValueDictionary

import safetensors.torch
import torch
from torch import Tensor

from orchestrator.gating.kinds.base import GateKind, GateStack
from orchestrator.gating.routes import TOP_K, Estimate, Score
from orchestrator.store.index_files import chunked
from orchestrator.store.store import Store

NEAREST = 64
"""The number of gates whose total errors are returned."""
STACK = 64
"""The mean number of gates that are scored in one call."""
CHUNK_ROWS = 256


class Shard(NamedTuple):
    """One actor's part of the gates, by rendezvous hashing.

    When an actor or a task comes or goes, few other gates change their actor.
    """

    name: str
    all_names: tuple[str, ...]

    def includes(self, key: str) -> bool:
        """Whether the task or the page with this key is in the shard."""
        return len(self.all_names) == 1 or _owner(key, self.all_names) == self.name


ALL_GATES = Shard("", ("",))


@lru_cache(1 << 17)
def _owner(key: str, shards: tuple[str, ...]) -> str:
    return max(shards, key=lambda shard: hashlib.sha256(f"{shard}/{key}".encode()).digest())


class GateIndex(Protocol):
    """A shard of one version's gates. Its errors are exact, or else estimates for a shortlist."""

    @property
    def tasks(self) -> Sequence[str]:
        """The tasks in the shard."""

    def top_k(self, features: Tensor) -> Sequence[Sequence[Score | Estimate]]:
        """Return the best few gates for each row of [batch, width] features, best first."""

    def total_errors(self, features: Tensor) -> dict[str, float]:
        """Sum each of the nearest gates' errors over the rows."""


@dataclass(frozen=True)
class FullScan:
    """A `GateIndex` that scores every gate exactly."""

    tasks: Sequence[str]
    stacks: Sequence[GateStack]
    """The tasks' gates in order, several to a stack."""
    gates: Sequence[GateStack] = ()
    """The same gates one by one, for the next version's index to share."""

    def errors(self, features: Tensor) -> Tensor:
        """Score [batch, width] features. Returns [batch, gates]."""
        return torch.cat([stack.errors(features) for stack in self.stacks], 1)

    def top_k(self, features: Tensor) -> list[list[Score]]:
        """Return the best few gates for each row of [batch, width] features, best first."""
        if not self.tasks:
            return [[] for _ in features]
        best = self.errors(features).topk(min(TOP_K, len(self.tasks)), largest=False)
        return [
            sorted(Score(error, self.tasks[gate]) for error, gate in zip(*row, strict=True))
            for row in zip(best.values.tolist(), best.indices.tolist(), strict=True)
        ]

    def total_errors(self, features: Tensor) -> dict[str, float]:
        """Sum each of the nearest gates' errors over the rows."""
        if not self.tasks:
            return {}
        totals = torch.stack([self.errors(x).sum(0) for x in features.split(CHUNK_ROWS)]).sum(0)
        return nearest_tasks(self.tasks, totals)


def nearest_tasks(tasks: Sequence[str], totals: Tensor) -> dict[str, float]:
    """Name the least of some [tasks] total errors."""
    least, gates = totals.topk(min(NEAREST, len(tasks)), largest=False)
    return dict(zip(map(tasks.__getitem__, gates.tolist()), least.tolist(), strict=True))


class FullScanBuilder:
    """Builds full scans. What one that is in use already holds is shared, not read again."""

    def __init__(self, store: Store, kind: GateKind, device: torch.device) -> None:
        self._store, self._kind, self._device = store, kind, device
        self._lock = threading.Lock()
        self._gates: WeakValueDictionary[str, GateStack] = WeakValueDictionary()
        self._stacks: WeakValueDictionary[tuple[str, ...], GateStack] = WeakValueDictionary()

    def build(self, gates: Mapping[str, str]) -> FullScan:
        """Index some tasks, given their gate files. Thread-safe."""
        with self._lock:
            loaded = self._load(files := list(gates.values()))
            chunks = chunked(files, lambda file: int(file[:4], 16) % STACK == 0)
            return FullScan(list(gates), [self._stack(tuple(each)) for each in chunks], loaded)

    def _load(self, files: Sequence[str]) -> list[GateStack]:
        held = {file: self._gates.get(file) for file in files}  # keeps them alive meanwhile
        absent = [file for file, gate in held.items() if gate is None]
        for file, content in zip(absent, self._store.get_all(absent), strict=True):
            held[file] = self._gates[file] = self._kind.pack(safetensors.torch.load(content))
        return [self._gates[file] for file in files]

    def _stack(self, files: tuple[str, ...]) -> GateStack:
        if (stack := self._stacks.get(files)) is None:
            gates = [self._gates[file] for file in files]
            stack = self._stacks[files] = GateStack.concatenate(gates, self._device)
        return stack
