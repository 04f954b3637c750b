"""Routes a batch: finds each input's best gates, reranks close tasks, and tests for novelty.

A Router runs inside each gate actor or, where there is no cluster, in the caller's own process.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Protocol, cast

from torch import Tensor

from orchestrator.gating.cache import GateCache
from orchestrator.gating.index import ALL_GATES, NEAREST, FullScan, GateIndex, Shard
from orchestrator.gating.routes import TOP_K, Estimate, Route, Scope, Score
from orchestrator.gating.shortlist import refine
from orchestrator.store.locations import PathOrUrl
from orchestrator.store.store import Store
from orchestrator.store.versions import Snapshot, Version
from workloads.base import Weights
from workloads.errors import ExpertGateError
from workloads.hardware import best_device

type Found = list[Sequence[Score | Estimate] | ExpertGateError]
"""For each row, its best gates in an index, best first, or the reason why there are none."""


class Search(Protocol):
    """Searches all of a version's gates: one index, or every actor's."""

    def top_k(self, features: Tensor, versions: Sequence[Version]) -> Found:
        """Return the best gates for each row, among those of its own version, best first."""

    def total_errors(self, version: Version, features: Tensor) -> dict[str, float]:
        """Sum each of the nearest gates' errors over the rows."""


class Router:
    """`Gates` in this process. Each call names a version, and is answered for exactly that one.

    An actor passes a `Search` of the other actors' shards as well as its own.
    """

    def __init__(self, store: Store | PathOrUrl) -> None:
        """A location is opened only on use, since an error here would look like a crashed actor."""
        self._device = best_device()
        self._root = store.root if isinstance(store, Store) else store
        self._cache = GateCache(store, self._device) if isinstance(store, Store) else None

    def load(self, version: Version) -> None:
        """Index this version's gates ahead of use."""
        self.index(version)

    def index(self, version: Version, shard: Shard = ALL_GATES) -> GateIndex:
        """Return the index of a shard of this version's gates."""
        return self._cache_for(version).index(version, shard)

    def total_errors(
        self,
        version: Version,
        features: Tensor,
        include: str | None = None,
        search: Search | None = None,
    ) -> dict[str, float]:
        """Sum each gate's errors over the rows, for the nearest few dozen gates and `include`."""
        gates = self._lookup(Scope(version), search or ShardSearch(self.index))
        totals = gates.total_errors(features)
        if include and include in gates.snapshot.tasks:
            totals |= gates.scan([include]).total_errors(features)
        return totals

    def route(
        self, features: Tensor, scopes: Sequence[Scope], search: Search | None = None
    ) -> list[Route | ExpertGateError]:
        """Route each row of [batch, width] features within its own scope.

        The search is asked once, however many namespaces the batch has.
        """
        search = search or ShardSearch(self.index)
        unnamed = [row for row, scope in enumerate(scopes) if not scope.candidates]
        versions = [scopes[row].version for row in unnamed]
        best = search.top_k(features[unnamed], versions) if unnamed else []
        found = dict(zip(unnamed, best, strict=True))

        def route_within(scope: Scope, rows: list[int]) -> list[Route | ExpertGateError]:
            gates, own = self._lookup(scope, search), features[rows]
            if scope.candidates:
                return _route(own, gates.scan(scope.candidates).top_k(own), gates)
            return _route(own, gates.exact(own, [found[row] for row in rows]), gates)

        return _by_group(scopes, route_within)

    def _lookup(self, scope: Scope, search: Search) -> "_Lookup":
        cache = self._cache_for(scope.version)
        return _Lookup(cache, cache.snapshot(scope.version), scope, search)

    def _cache_for(self, version: Version) -> GateCache:
        with suppress(ExpertGateError):
            if (cache := self._cache) and cache.snapshot(version):
                return cache
        cache = GateCache(Store(self._root), self._device)  # another store may be in its place
        cache.snapshot(version)
        self._cache = cache
        return cache


@dataclass(frozen=True)
class ShardSearch:
    """The `Search` of one shard, given a way to find its index of each version."""

    index_of: Callable[[Version], GateIndex]

    def top_k(self, features: Tensor, versions: Sequence[Version]) -> Found:
        """Score each row on the index of its own version."""
        return _by_group(versions, lambda own, rows: self.index_of(own).top_k(features[rows]))

    def total_errors(self, version: Version, features: Tensor) -> dict[str, float]:
        """Sum each of the nearest gates' errors over the rows."""
        return self.index_of(version).total_errors(features)


@dataclass(frozen=True)
class _Lookup:
    """The `GateLookup` of one scope."""

    cache: GateCache
    snapshot: Snapshot
    scope: Scope
    search: Search

    def file(self, task: str) -> str:
        return self.snapshot.tasks.gate(task)

    def stored(self, file: str) -> Weights:
        return self.cache.stored(file)

    def weights(self, file: str) -> Weights:
        return self.cache.weights(file)

    def neighbours(self, task: str, features: Tensor, count: int) -> dict[str, float]:
        def find() -> dict[str, float]:
            errors = self.total_errors(features)
            return {self.file(name): errors[name] for name in _least(errors, count)}

        return self.cache.neighbours((self.scope, task), find)

    def overlap(self, one: str, other: str) -> float:
        tasks = self.snapshot.tasks
        return max(tasks[one].takes_from.get(other, 0), tasks[other].takes_from.get(one, 0))

    def are_relatives(self, one: str, other: str) -> bool:
        family = self.snapshot.family_of.get(one)
        return family is not None and other in family.members

    def scan(self, tasks: Sequence[str]) -> FullScan:
        """Index only these tasks, so that no other's gate is needed."""
        return FullScan(tasks, [self.cache.packed(self.snapshot.task(t).gate) for t in tasks])

    def exact(self, features: Tensor, found: Found) -> list[list[Score] | ExpertGateError]:
        """Reduce what a search found to each row's best few gates, with their exact errors."""
        rows: dict[int, Any] = {r: own for r, own in enumerate(found) if isinstance(own, list)}
        if self.cache.is_estimated(self.snapshot):
            rows = refine(features, rows, lambda task: self.cache.packed(self.file(task)))
        else:
            rows = {row: own[:TOP_K] for row, own in rows.items()}
        failed = {r: own for r, own in enumerate(found) if isinstance(own, ExpertGateError)}
        return [failed.get(row) or rows[row] for row in range(len(found))]

    def total_errors(self, features: Tensor) -> dict[str, float]:
        if self.scope.candidates:
            return self.scan(self.scope.candidates).total_errors(features)
        totals = self.search.total_errors(self.scope.version, features)
        if self.cache.is_estimated(self.snapshot):
            return self.scan(_least(totals, NEAREST)).total_errors(features)
        return totals


def _least(errors: dict[str, float], count: int) -> list[str]:
    return sorted(errors, key=lambda task: (errors[task], task))[:count]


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


def _by_group[K, T](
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
