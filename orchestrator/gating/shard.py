"""A share of a store's gates, in this process."""

from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from torch import Tensor

from orchestrator.gating.gate import KINDS, GateStack
from orchestrator.gating.routing import BEST_FEW, Score
from orchestrator.store.records import Version
from orchestrator.store.store import Store
from orchestrator.store.tensors import load_weights
from workloads.base import Weights
from workloads.errors import ExpertGateError
from workloads.hardware import best_device


@dataclass(frozen=True)
class _Holding:
    tasks: list[str]
    stack: GateStack


class GateShard:
    """Share `index` of `count`; by default, all the gates.

    It is only a cache. Each call names a version, and is answered for exactly that one.
    """

    def __init__(self, root: Path, index: int = 0, count: int = 1) -> None:
        self._root, self._index, self._count = root, index, count
        self._gates: dict[str, Weights] = {}
        # Two, so that callers on either side of a commit do not evict each other.
        self._holding = lru_cache(maxsize=2)(self._hold)

    def load(self, version: Version) -> None:
        self._holding(version)

    def best(self, version: Version, features: Tensor) -> list[list[Score]]:
        if (held := self._holding(version)) is None:
            return [[] for _ in features]
        few = held.stack.errors(features).topk(min(BEST_FEW, len(held.tasks)), largest=False)
        return [
            sorted(
                Score(error, held.tasks[gate]) for error, gate in zip(errors, gates, strict=True)
            )
            for errors, gates in zip(few.values.tolist(), few.indices.tolist(), strict=True)
        ]

    def total_errors(self, version: Version, features: Tensor) -> dict[str, float]:
        if (held := self._holding(version)) is None:
            return {}
        totals = sum(held.stack.errors(part).sum(0) for part in features.split(256))
        assert isinstance(totals, Tensor)
        return dict(zip(held.tasks, totals.tolist(), strict=True))

    def _hold(self, version: Version) -> _Holding | None:
        store = Store(self._root)
        snapshot = store.snapshot(version.number)
        if snapshot.version != version:
            raise ExpertGateError(
                f"Version {version.number} of the store at {self._root} is not the one that was "
                "opened. The store was replaced while in use: open it again."
            )
        mine = list(snapshot.tasks.values())[self._index :: self._count]
        self._gates = {
            task.gate: self._gates.get(task.gate) or load_weights(store, task.gate) for task in mine
        }
        if not mine:
            return None
        gates = [self._gates[task.gate] for task in mine]
        stack = KINDS[store.manifest.gates.kind](gates, best_device())
        return _Holding([task.name for task in mine], stack)
