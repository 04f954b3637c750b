"""Distributes `predict` over a cluster with Ray Data."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain

from orchestrator.gating.actors import GatePool
from orchestrator.inference.experts import ExpertCache
from orchestrator.inference.options import PredictOptions
from orchestrator.inference.predictor import Predictor
from orchestrator.progress import Progress
from orchestrator.runtime.ray_data import map_batches
from orchestrator.runtime.workers import Workers
from orchestrator.schemas import PredictionRecord
from orchestrator.store.locations import PathOrUrl
from orchestrator.store.store import Store
from orchestrator.store.tensors import load_workload
from orchestrator.store.versions import Version
from workloads.base import Sample
from workloads.batching import batched

BATCH = 64


@dataclass(frozen=True)
class BulkPrediction:
    """Each worker runs its own Predictor, and all of them route through the same gate actors."""

    root: PathOrUrl
    version: Version
    gate_actors: int | None
    options: PredictOptions
    workers: Workers

    def stream(self, samples: Iterable[Sample], progress: Progress) -> Iterator[PredictionRecord]:
        """Yield a record for each sample, in order."""
        batches = batched(samples, BATCH)
        results = map_batches(self.workers, progress, self._open, self._predict, batches)
        return chain.from_iterable(results)

    def _open(self) -> Predictor:
        store = Store(self.root, self.version.namespace)
        experts = ExpertCache(store, load_workload(store))
        gates = GatePool(self.root, self.gate_actors, gpu=self.workers.gpu_share > 0)
        return Predictor(store.snapshot(self.version.number), gates, experts)

    def _predict(self, predictor: Predictor, batch: Sequence[Sample]) -> list[PredictionRecord]:
        return list(predictor.stream(batch, self.options))
