"""The prediction path: encode, route, run the experts, select."""

from collections.abc import Iterator, Sequence
from concurrent.futures import as_completed
from typing import Any

from orchestrator.gating.routes import Gates
from orchestrator.inference.experts import ExpertCache
from orchestrator.inference.pending import PendingBatch, Query, Results
from workloads.base import Encoding


class Engine:
    """Predicts batches. Each row's query names the namespace and the version that answer it."""

    def __init__(self, gates: Gates, experts: ExpertCache) -> None:
        self._gates, self._experts = gates, experts
        self._workload, self._recorder = experts.workload, experts.recorder

    def predict(
        self, inputs: Sequence[Any] | Encoding, queries: Sequence[Query]
    ) -> Iterator[Results]:
        """Predict a batch of prepared inputs, or one that has already been encoded.

        Results come in rounds, so that no row waits for a model that it does not need. The first
        round has every row whose expert or family is in memory. Each later one loads one more.
        """
        self._recorder.record("batch_size", len(queries))

        # 1. Encode: one pass through the model that all tasks share.
        with self._recorder.timing("backbone"):
            encoding = inputs if isinstance(inputs, Encoding) else self._workload.encode(inputs)

        # 2. Route: one call to the gates, which name the expert that each row needs.
        with self._recorder.timing("gates"):
            routes = self._gates.route(encoding.features, [query.scope for query in queries])
        batch = PendingBatch(encoding, routes, queries)
        families = {key: self._experts.family(*each) for key, each in batch.families.items()}

        for experts in self._experts.in_rounds(batch.tasks):
            # 3. Run the models that are ready: all the experts in one call, and the families, each
            # of which answers the rows that are close between its members.
            with self._recorder.timing("experts"):
                answers = self._workload.answer_batch(encoding, batch.pairs(experts))
                for key in [key for key, load in families.items() if load.done()]:
                    batch.settle(key, families.pop(key))

            # 4. Select: each row that has all of its answers takes the best one.
            yield batch.select(answers)

        for loaded in as_completed(families.values()):
            with self._recorder.timing("experts"):
                for key in [key for key, load in families.items() if load is loaded]:
                    batch.settle(key, loaded)
            yield batch.select([])
