"""Routes a batch: finds each input's best gates, reranks close tasks, and tests for novelty.

A Router runs inside each gate actor or, where there is no cluster, in the caller's own process.
"""

import logging
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol, TypeVar, cast

import torch
from cachetools import LRUCache, cachedmethod
from torch import Tensor

from orchestrator.gating.index import ALL_GATES, GateIndex, IndexBuilder, Shard
from orchestrator.gating.kinds import gate_kind
from orchestrator.gating.kinds.base import GateStack
from orchestrator.gating.routes import MAX_CANDIDATES, Candidates, Route, Scope, Score
from orchestrator.store.locations import PathOrUrl
from orchestrator.store.records import Snapshot, Version
from orchestrator.store.store import Store
from orchestrator.store.tensors import load_weights
from workloads.base import Weights
from workloads.errors import ExpertGateError
from workloads.hardware import best_device

K = TypeVar("K")
T = TypeVar("T")
log = logging.getLogger(__name__)

LOADED_GATES = 1024
"""The most gates that are also kept in full precision, for reranking and the novelty test."""

TopK = list[list[Score] | ExpertGateError]
"""For each row, its best few gates, best first, or the reason why they cannot be scored."""


class Search(Protocol):
    """Searches all of a version's gates: one index, or every actor's."""

    def top_k(self, features: Tensor, versions: Sequence[Version]) -> TopK:
        """Return the best few gates for each row, among those of its own version."""

    def total_errors(self, version: Version, features: Tensor) -> dict[str, float]:
        """Sum each of the nearest gates' errors over the rows."""


class Router:
    """`Gates` in this process. Each call names a version, and is answered for exactly that one."""

    def __init__(self, root: PathOrUrl) -> None:
        """Reads nothing yet: in an actor, a store that cannot be read would look like a crash."""
        self._root, self._device = root, best_device()
        self._cache: _GateCache | None = None

    def load(self, version: Version) -> None:
        """Index this version's gates ahead of use."""
        self.index(version)

    def index(self, version: Version, shard: Shard = ALL_GATES) -> GateIndex:
        """Return the index of a shard of this version's gates."""
        return self._cache_for(version).of(version).index(version, shard)

    def total_errors(
        self, version: Version, features: Tensor, include: str | None = None
    ) -> dict[str, float]:
        """Sum each gate's errors over the rows, for the nearest few dozen gates and `include`."""
        return self.index(version).total_errors(features, include)

    def top_k(self, features: Tensor, versions: Sequence[Version]) -> TopK:
        """Return the best few gates for each row, among those of its own version."""
        return search_indexes(features, versions, self.index)

    def route(
        self, features: Tensor, scopes: Sequence[Scope], all_gates: Search | None = None
    ) -> list[Route | ExpertGateError]:
        """Route each row of [batch, width] features within its own scope.

        An actor passes `all_gates`, which searches the other actors' shards as well as its own.
        It is asked once, however many namespaces the batch has.
        """
        search = all_gates or self
        unnamed = [row for row, scope in enumerate(scopes) if not scope.candidates]
        versions = [scopes[row].version for row in unnamed]
        best = search.top_k(features[unnamed], versions) if unnamed else []
        found = dict(zip(unnamed, best, strict=True))

        def route_within(scope: Scope, rows: list[int]) -> list[Route | ExpertGateError]:
            cache = self._cache_for(scope.version)
            snapshot, own = cache.of(scope.version).snapshot(scope.version), features[rows]
            lookup = partial(_Lookup, cache, snapshot, scope)
            if scope.candidates:
                subset = cache.subset(snapshot, scope.candidates)
                return _route(own, subset.top_k(own), lookup(subset.total_errors))
            total_errors = partial(search.total_errors, scope.version)
            return _route(own, [found[row] for row in rows], lookup(total_errors))

        return _by_group(scopes, route_within)

    def _cache_for(self, version: Version) -> "_GateCache":
        with suppress(ExpertGateError):
            if (cache := self._cache) and cache.of(version).snapshot(version):
                return cache
        cache = _GateCache(Store(self._root), self._device)  # another store may be in its place
        cache.of(version).snapshot(version)
        self._cache = cache
        return cache


def search_indexes(
    features: Tensor, versions: Sequence[Version], index_of: Callable[[Version], GateIndex]
) -> TopK:
    """Score each row on the index of its own version."""
    return _by_group(versions, lambda version, rows: index_of(version).top_k(features[rows]))


class _GateCache:
    """What a router keeps of one store. All that is costly is keyed by file, to outlast commits."""

    def __init__(self, store: Store, device: torch.device) -> None:
        self.kind = gate_kind(store.manifest.gates)
        self._store, self._builder = store, IndexBuilder(store, self.kind, device)
        self._lock = threading.Condition()
        self._namespaces: dict[str, _NamespaceCache] = {}
        self._weights: LRUCache[Any, Weights] = LRUCache(LOADED_GATES)
        self._subsets: LRUCache[Any, GateIndex] = LRUCache(
            MAX_CANDIDATES, getsizeof=lambda index: len(index.tasks)
        )
        self._neighbours: LRUCache[Any, dict[str, float]] = LRUCache(4096)

    def of(self, version: Version) -> "_NamespaceCache":
        """Each namespace has caches of its own, so that a busy one cannot evict another's index."""
        if (name := version.namespace) not in self._namespaces:
            own = _NamespaceCache(self._store.in_namespace(name), self._builder)
            self._namespaces.setdefault(name, own)
        return self._namespaces[name]

    @cachedmethod(lambda self: self._weights, condition=lambda self: self._lock)
    def weights(self, file: str) -> Weights:
        """Load a gate in full precision. An index holds only what scoring needs."""
        return self.kind.load(load_weights(self._store, file))

    @cachedmethod(
        lambda self: self._subsets,
        key=lambda self, snapshot, tasks: tuple((t, snapshot.task(t).gate) for t in tasks),
        condition=lambda self: self._lock,
    )
    def subset(self, snapshot: Snapshot, tasks: Candidates) -> GateIndex:
        """Index only the tasks that a user named, so that no other task's gate is needed."""
        stacks = [self.kind.pack(self.weights(snapshot.task(task).gate)) for task in tasks]
        return GateIndex(tasks, [GateStack.concatenate(stacks)])

    @cachedmethod(
        lambda self: self._neighbours,
        key=lambda self, gates, task, *_: (gates.scope, task),
        condition=lambda self: self._lock,
    )
    def neighbours(
        self, gates: "_Lookup", task: str, features: Tensor, count: int
    ) -> dict[str, float]:
        errors = gates.total_errors(features)
        nearest = sorted(errors, key=lambda name: (errors[name], name))[:count]
        return {gates.file(name): errors[name] for name in nearest}


class _NamespaceCache:
    """One namespace's recent versions."""

    def __init__(self, store: Store, builder: IndexBuilder) -> None:
        self._store, self._builder = store, builder
        self._lock = threading.Condition()
        self._snapshots: LRUCache[Any, Snapshot] = LRUCache(4)
        # Two, so that callers on either side of a commit do not evict each other.
        self._indexes: LRUCache[Any, GateIndex] = LRUCache(2)

    @cachedmethod(lambda self: self._snapshots, condition=lambda self: self._lock)
    def snapshot(self, version: Version) -> Snapshot:
        if (snapshot := self._store.snapshot(version.number)).version != version:
            raise ExpertGateError(
                f"Version {version.number} of the store at {self._store.root} is not the one that "
                "was opened. The store was replaced while in use: open it again.",
                "conflict",
            )
        return snapshot

    @cachedmethod(lambda self: self._indexes, condition=lambda self: self._lock)
    def index(self, version: Version, shard: Shard) -> GateIndex:
        index = self._builder.build(self.snapshot(version).tasks, shard)
        log.info("Indexed %d gates of version %d", len(index.tasks), version.number)
        return index


@dataclass(frozen=True)
class _Lookup:
    """The `GateLookup` of one scope."""

    cache: _GateCache
    snapshot: Snapshot
    scope: Scope
    total_errors: Callable[[Tensor], dict[str, float]]

    def file(self, task: str) -> str:
        return self.snapshot.tasks[task].gate

    def weights(self, file: str) -> Weights:
        return self.cache.weights(file)

    def neighbours(self, task: str, features: Tensor, count: int) -> dict[str, float]:
        return self.cache.neighbours(self, task, features, count)

    def overlap(self, one: str, other: str) -> float:
        tasks = self.snapshot.tasks
        return max(tasks[one].takes_from.get(other, 0), tasks[other].takes_from.get(one, 0))


def _route(
    features: Tensor, best: Sequence[list[Score] | ExpertGateError], gates: _Lookup
) -> list[Route | ExpertGateError]:
    """Route rows of one scope, given each one's best gates."""
    kind = gates.cache.kind
    scores = {row: own for row, own in enumerate(best) if isinstance(own, list)}
    routes: dict[int, Route | ExpertGateError] = {
        row: own for row, own in enumerate(best) if not isinstance(own, list)
    }

    def route(rows: list[int]) -> None:
        try:
            made = kind.route(features[rows], [scores[row] for row in rows], gates)
            routes.update(zip(rows, made, strict=True))
        except ExpertGateError as error:  # a damaged gate fails only the rows that need it
            if len(rows) == 1:
                routes[rows[0]] = error.with_traceback(None)
            else:
                for row in rows:
                    route([row])

    if scores:
        route(list(scores))

    def test_novelty(task: str | None, rows: list[int]) -> list[Route | ExpertGateError]:
        if task is None:
            return [routes[row] for row in rows]
        known, ranks = kind.novelty(gates.weights(gates.file(task)), features[rows])
        novelties = [None] * len(rows) if ranks is None else ranks.tolist()
        return [
            cast(Route, routes[row])._replace(known=is_known, novelty=novelty)
            for row, is_known, novelty in zip(rows, known.tolist(), novelties, strict=True)
        ]

    in_order = map(routes.__getitem__, range(len(best)))
    tested = [each.contenders[0] if isinstance(each, Route) else None for each in in_order]
    return _by_group(tested, test_novelty)


def _by_group(
    keys: Sequence[K], work: Callable[[K, list[int]], Iterable[T]]
) -> list[T | ExpertGateError]:
    """Work on the rows that share a key together. If that fails, only those rows get the error."""
    groups = defaultdict(list)
    for row, key in enumerate(keys):
        groups[key].append(row)
    results: dict[int, T | ExpertGateError] = {}
    for key, rows in groups.items():
        try:
            results.update(zip(rows, work(key, rows), strict=True))
        except ExpertGateError as error:
            results.update(dict.fromkeys(rows, error.with_traceback(None)))
    return [results[row] for row in range(len(keys))]
