"""`predict`, spread over the cluster."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain

from orchestrator.experts import Experts
from orchestrator.gating.actors import GatePool
from orchestrator.gating.routing import Candidates
from orchestrator.prediction import Predictor
from orchestrator.runtime.spread import spread
from orchestrator.runtime.workers import Workers
from orchestrator.store.places import Place
from orchestrator.store.records import Version
from orchestrator.store.store import Store
from orchestrator.store.tensors import load_workload
from workloads.base import Json, Sample
from workloads.batching import batched

BATCH = 64


@dataclass(frozen=True)
class Bulk:
    """Each worker has the backbone and the experts that it needs. All ask the same gate actors."""

    root: Place
    version: Version
    gate_actors: int | None
    among: Candidates
    reject: bool

    def stream(self, samples: Iterable[Sample], workers: Workers) -> Iterator[Json]:
        return chain.from_iterable(spread(workers, self._open, self._work, batched(samples, BATCH)))

    def _open(self) -> Predictor:
        store = Store(self.root)
        gates, experts = GatePool(self.root, self.gate_actors), Experts(store, load_workload(store))
        return Predictor(store.snapshot(self.version.number), gates, experts)

    def _work(self, predictor: Predictor, batch: Sequence[Sample]) -> list[Json]:
        return list(predictor.stream(batch, self.among, self.reject))
