"""A store's experts, loaded on demand into a bounded memory."""

import json
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

from cachetools import LRUCache, cachedmethod

from orchestrator.store.records import Task
from orchestrator.store.store import Store
from orchestrator.store.tensors import load_expert
from workloads.base import Expert, Workload

DEFAULT_BYTES = 2 << 30


class _Loaded(NamedTuple):
    expert: Expert
    size: int


def _key(_: object, task: Task) -> tuple[str, str]:
    """The same weights can stand for other names."""
    return task.expert, json.dumps(task.details)


class Experts:
    """The most recently used stay, counted at the size of their saved weights. Thread-safe."""

    def __init__(
        self,
        store: Store,
        workload: Workload,
        max_bytes: int = DEFAULT_BYTES,
        on_load: Callable[[float], None] = lambda seconds: None,
    ) -> None:
        self.store = store
        self.workload = workload
        self._on_load = on_load
        # An expert that is larger than the whole cache has it to itself.
        self._cache: LRUCache[tuple[str, str], _Loaded] = LRUCache(
            max_bytes, getsizeof=lambda loaded: min(loaded.size, max_bytes)
        )
        self._turn = threading.Condition()

    def __getitem__(self, task: Task) -> Expert:
        return self._load(task).expert

    def held(self, task: Task) -> Expert | None:
        """The expert, if it can be had without waiting."""
        with self._turn:
            loaded = self._cache.get(_key(self, task))
        return loaded.expert if loaded else None

    @property
    def held_bytes(self) -> int:
        return int(self._cache.currsize)

    # Threads that want the same expert share one load, and hold up no others.
    @cachedmethod(lambda self: self._cache, _key, condition=lambda self: self._turn)
    def _load(self, task: Task) -> _Loaded:
        start = time.perf_counter()
        saved = load_expert(self.store, task)
        expert = self.workload.expert(saved)
        self._on_load(time.perf_counter() - start)
        return _Loaded(expert, sum(weight.nbytes for weight in saved.weights.values()))
