"""Loads a store's experts on demand, into a cache of bounded size."""

import json
import logging
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from itertools import islice
from typing import Any, NamedTuple

from cachetools import LRUCache

from orchestrator.progress import Recorder
from orchestrator.store.records import Family, Task
from orchestrator.store.store import Store
from orchestrator.store.tensors import load_expert, load_family
from orchestrator.store.versions import Snapshot
from workloads.base import Expert, FamilyExpert, Weights, Workload

log = logging.getLogger(__name__)

DEFAULT_BYTES = 2 << 30
LOADERS = 4
"""The number of experts that load at once. They are in memory on top of the cache's bound."""

_Key = tuple[str, str]


class _Loaded(NamedTuple):
    model: Any
    """An Expert or a FamilyExpert."""
    size: int


class ExpertCache:
    """A thread-safe LRU cache of experts and families, each counted at its saved size."""

    def __init__(
        self,
        store: Store,
        workload: Workload,
        max_bytes: int = DEFAULT_BYTES,
        recorder: Recorder | None = None,
    ) -> None:
        self.store, self.workload, self.recorder = store, workload, recorder or Recorder()
        # An expert that is larger than the whole cache has it to itself.
        self._cache: LRUCache[_Key, _Loaded] = LRUCache(
            max_bytes, getsizeof=lambda loaded: min(loaded.size, max_bytes)
        )
        self._loading: dict[_Key, Future[Any]] = {}
        self._load_slots = threading.Semaphore(LOADERS)
        self._lock = threading.Lock()

    def __getitem__(self, task: Task) -> Expert:
        """Return a task's expert, waiting for it to load if need be."""
        return self._request(task).result()

    def cached(self, task: Task) -> Expert | None:
        """Return a task's expert if it is in memory."""
        with self._lock:
            loaded = self._cache.get(_key(task))
        return loaded.model if loaded else None

    def family(self, snapshot: Snapshot, family: Family) -> Future[FamilyExpert]:
        """Return a family's shared model, starting to load it if need be."""

        def load() -> _Loaded:
            assert self.workload.families
            saved = load_family(self.store, snapshot, family)
            return _Loaded(self.workload.families.load(saved), _size(saved.weights))

        key = family.file, json.dumps({m: snapshot.tasks[m].classes for m in family.members})
        return self._start(key, load, f"the model of family {family.number}")

    def in_rounds[K](self, tasks: Mapping[K, Task]) -> Iterator[dict[K, Expert | Exception]]:
        """Yield the tasks' experts: first all that are in memory, then each as its load ends."""
        ready: dict[K, Expert | Exception] = {}
        missing = []
        for name, task in tasks.items():
            if (expert := self.cached(task)) is None:
                missing.append(name)
            else:
                ready[name] = expert
            self.recorder.record("expert_cache_misses" if expert is None else "expert_cache_hits")
        # Loads are requested a few at a time, or finished ones would pile up in memory.
        waiting = iter(missing)
        loads = {each: self._request(tasks[each]) for each in islice(waiting, LOADERS)}
        yield ready
        while loads:
            done = wait(loads.values(), return_when=FIRST_COMPLETED).done
            name = next(name for name, load in loads.items() if load in done)
            yield {name: _outcome(loads.pop(name))}
            loads |= {each: self._request(tasks[each]) for each in islice(waiting, 1)}

    @property
    def size_bytes(self) -> int:
        """The size of the experts that are in memory."""
        return int(self._cache.currsize)

    def _request(self, task: Task) -> Future[Expert]:
        def load() -> _Loaded:
            saved = load_expert(self.store, task)
            return _Loaded(self.workload.expert(saved), _size(saved.weights))

        return self._start(_key(task), load, f"the expert of {task.name!r}")

    def _start(self, key: _Key, load: Callable[[], _Loaded], title: str) -> Future[Any]:
        """Start a load, or join the one that is under way."""
        with self._lock:
            if loaded := self._cache.get(key):
                future: Future[Any] = Future()
                future.set_result(loaded.model)
                return future
            if key not in self._loading:
                # The thread ends with its load. One that stayed would keep its OpenMP workers,
                # and with more of those than cores, OpenMP stops spinning and every pass is slower.
                loader = ThreadPoolExecutor(1, "expert-loader")
                self._loading[key] = loader.submit(self._load, key, load, title)
                loader.shutdown(wait=False)
            return self._loading[key]

    def _load(self, key: _Key, load: Callable[[], _Loaded], title: str) -> Any:
        start = time.perf_counter()
        try:
            with self._load_slots:
                loaded = load()
            with self._lock:
                self._cache[key] = loaded
        finally:
            with self._lock:
                del self._loading[key]
        seconds = time.perf_counter() - start
        log.info("Loaded %s (%.1f MB) in %.2f s", title, loaded.size / 1e6, seconds)
        self.recorder.record("expert_load_seconds", seconds)
        return loaded.model


def _size(weights: Weights) -> int:
    return sum(weight.nbytes for weight in weights.values())


def _key(task: Task) -> _Key:
    """The details count too: tasks may share a file of weights but name their classes otherwise."""
    return task.expert, json.dumps(task.details)


def _outcome(load: Future[Expert]) -> Expert | Exception:
    try:
        return load.result()
    except Exception as error:  # it is raised to the callers who need this expert
        return error
