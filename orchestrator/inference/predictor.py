"""The prediction path: encode, route, run the experts, select."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import as_completed
from typing import Any, cast

from orchestrator.gating.routes import Gates, as_candidates
from orchestrator.inference.experts import ExpertCache
from orchestrator.inference.options import DEFAULTS, PredictOptions
from orchestrator.inference.pending import PendingBatch, Query, Results
from orchestrator.inference.prediction import Prediction
from orchestrator.schemas import PredictionRecord
from orchestrator.store.records import Snapshot
from workloads.base import Encoding, Expert, Json, Sample
from workloads.batching import batched
from workloads.errors import ExpertGateError

log = logging.getLogger(__name__)


class Predictor:
    """One version of an ensemble, ready to answer."""

    def __init__(self, snapshot: Snapshot, gates: Gates, experts: ExpertCache) -> None:
        self.snapshot, self.gates, self.workload = snapshot, gates, experts.workload
        self._experts, self._recorder = experts, experts.recorder

    def predict(
        self, inputs: Sequence[Any] | Encoding, queries: Sequence[Query]
    ) -> Iterator[Results]:
        """Predict a batch of prepared inputs, or one that another version has already encoded.

        Results come in rounds, so that no row waits for a model that it does not need. The first
        round has every row whose expert or family is in memory. Each later one loads one more.
        """
        self._recorder.record("batch_size", len(queries))

        # 1. Encode: one pass through the model that all tasks share.
        with self._recorder.timing("backbone"):
            encoding = inputs if isinstance(inputs, Encoding) else self.workload.encode(inputs)

        # 2. Route: one call to the gates, which name the expert that each row needs.
        with self._recorder.timing("gates"):
            candidates = [query.candidates for query in queries]
            routes = self.gates.route(self.snapshot.version, encoding.features, candidates)
        batch = PendingBatch(self.snapshot, encoding, routes, queries)
        families = {self._experts.family(self.snapshot, each): each for each in batch.contested}

        for experts in self._experts.in_rounds(map(self.snapshot.task, batch.tasks)):
            # 3. Run the models that are ready: all the experts in one call, and the families, each
            # of which answers the rows that are close between its members.
            with self._recorder.timing("experts"):
                answers = self.workload.answer_batch(encoding, batch.pairs(experts))
                for loaded in [load for load in families if load.done()]:
                    batch.settle(families.pop(loaded), loaded)

            # 4. Select: each row that has all of its answers takes the best one.
            yield batch.select(answers)

        for loaded in as_completed(families):
            with self._recorder.timing("experts"):
                batch.settle(families[loaded], loaded)
            yield batch.select([])

    def predict_all(
        self, inputs: Sequence[Any] | Encoding, options: PredictOptions = DEFAULTS
    ) -> list[Prediction]:
        """Wait for every round of `predict`. Returns rows in order, or raises the first error."""
        predictions, count = {}, len(inputs.features if isinstance(inputs, Encoding) else inputs)
        for results in self.predict(inputs, [query_of(options)] * count):
            for row, result in results.items():
                if isinstance(result, Exception):
                    raise result
                predictions[row] = result
        return [predictions[row] for row in range(count)]

    def stream(
        self, samples: Iterable[Sample], options: PredictOptions = DEFAULTS
    ) -> Iterator[PredictionRecord]:
        """Yield a record for each sample, in order. A sample that cannot be read fails alone."""
        prepared = ((sample.name, self._prepare(sample)) for sample in samples)
        for batch in batched(prepared, self.workload.window):
            inputs = [item for _, item in batch if not isinstance(item, ExpertGateError)]
            log.info("Predicting %d inputs, of which %d can be read", len(batch), len(inputs))
            predictions = self.predict_all(inputs, options) if inputs else []
            records = iter([self.to_record(prediction, options) for prediction in predictions])
            del predictions  # they hold the batch's activations
            for name, item in batch:
                failed = isinstance(item, ExpertGateError)
                yield {"input": name, **(error_record(item) if failed else next(records))}

    def to_record(self, prediction: Prediction | None, options: PredictOptions) -> PredictionRecord:
        """Convert a prediction to a record. None, from an ensemble with no tasks, is unknown."""
        record: Json = {"known": False, "task": None, self.workload.answer_key: None}
        if prediction is None:
            return cast(PredictionRecord, record | {"nearest": None})
        if error := prediction.answer.get("error"):
            message = f"The task {prediction.selection.task!r} cannot answer. {error}"
            return error_record(ExpertGateError(message))
        if options.reject and not prediction.is_known(options.reject_rate):
            record["nearest"] = prediction.task_and_answer()
        else:
            ranked = sorted(prediction.selection.probabilities.items(), key=lambda item: -item[1])
            gate = {task: round(probability, 4) for task, probability in ranked}
            record = {"known": True, **prediction.task_and_answer(), "gate": gate}
        record["novelty"] = None if prediction.novelty is None else round(prediction.novelty, 4)
        if options.top_k:
            record["top"] = prediction.top(options.top_k)
        return cast(PredictionRecord, record)

    def at(self, snapshot: Snapshot) -> "Predictor":
        """Return the predictor of another version, on the same gates and experts."""
        return Predictor(snapshot, self.gates, self._experts)

    def expert(self, task: str) -> Expert:
        """Return a task's expert, loading it if need be."""
        return self._experts[self.snapshot.task(task)]

    def _prepare(self, sample: Sample) -> Any:
        try:
            return self.workload.prepare(sample.load())
        except ExpertGateError as error:
            return error


def query_of(options: PredictOptions) -> Query:
    """Return the part of a caller's options that decides which gates and experts run."""
    return Query(as_candidates(options.task), options.top_k)


def error_record(error: ExpertGateError) -> PredictionRecord:
    """Make the record of an input that could not be answered."""
    return {"error": str(error), "code": error.code}
