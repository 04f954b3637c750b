"""Predicts with one version of one namespace, and makes the records that users see."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from itertools import starmap
from typing import Any, cast

from orchestrator.gating.routes import Gates, as_candidates
from orchestrator.inference.engine import Engine
from orchestrator.inference.experts import ExpertCache
from orchestrator.inference.options import DEFAULTS, PredictOptions
from orchestrator.inference.pending import Query
from orchestrator.inference.prediction import Prediction
from orchestrator.schemas import PredictionRecord
from orchestrator.store.versions import Snapshot
from workloads.base import Encoding, Expert, Json, Sample
from workloads.batching import batched
from workloads.errors import ExpertGateError
from workloads.loading import decode_all

log = logging.getLogger(__name__)


class Predictor:
    """One version of an ensemble, ready to answer."""

    def __init__(self, snapshot: Snapshot, gates: Gates, experts: ExpertCache) -> None:
        self.snapshot, self.gates, self.workload = snapshot, gates, experts.workload
        self._experts, self._engine = experts, Engine(gates, experts)

    def query(self, options: PredictOptions = DEFAULTS) -> Query:
        """Return the part of a caller's options that decides which gates and experts run."""
        return Query(self.snapshot, as_candidates(options.task), options.top_k)

    def predict_all(
        self, inputs: Sequence[Any] | Encoding, options: PredictOptions = DEFAULTS
    ) -> list[Prediction]:
        """Wait for every round of a batch. Returns rows in order, or raises the first error."""
        predictions, count = {}, len(inputs.features if isinstance(inputs, Encoding) else inputs)
        for results in self._engine.predict(inputs, [self.query(options)] * count):
            for row, result in results.items():
                if isinstance(result, Exception):
                    raise result
                predictions[row] = result
        return [predictions[row] for row in range(count)]

    def predict_samples(
        self, samples: Iterable[Sample], options: PredictOptions = DEFAULTS
    ) -> Iterator[tuple[str, Prediction | ExpertGateError]]:
        """Yield each sample's name and result, in order. One that cannot be read fails alone."""
        return ((name, result) for name, _, result in self._predict_windows(samples, options))

    def stream(
        self, samples: Iterable[Sample], options: PredictOptions = DEFAULTS
    ) -> Iterator[PredictionRecord]:
        """Yield a record for each sample, in order."""

        def record(
            name: str, prepared: Any, result: Prediction | ExpertGateError
        ) -> PredictionRecord:
            if isinstance(result, ExpertGateError):
                return {"input": name, **error_record(result)}
            return {"input": name, **self.to_record(prepared, result, options)}

        return starmap(record, self._predict_windows(samples, options))

    def to_record(
        self, prepared: Any, prediction: Prediction | None, options: PredictOptions
    ) -> PredictionRecord:
        """Convert a prediction to a record. None, from an ensemble with no tasks, is unknown."""
        described = self.workload.describe(prepared)
        record: Json = {"known": False, "task": None, self.workload.answer_key: None}
        if prediction is None:
            return cast(PredictionRecord, described | record | {"nearest": None})
        if error := prediction.answer.get("error"):
            message = f"The task {prediction.selection.task!r} cannot answer. {error}"
            return error_record(ExpertGateError(message))
        answer = prediction.task_and_answer()
        if options.pictures:
            expert = self.expert(prediction.selection.task)
            if drawn := self.workload.explain(prepared, expert, prediction.answer):
                answer["pictures"] = answer.get("pictures", {}) | drawn
        if options.reject and not prediction.is_known(options.reject_rate):
            record["nearest"] = answer
        else:
            ranked = sorted(prediction.selection.probabilities.items(), key=lambda item: -item[1])
            gate = {task: round(probability, 4) for task, probability in ranked}
            record = {"known": True, **answer, "gate": gate}
        record["novelty"] = None if prediction.novelty is None else round(prediction.novelty, 4)
        if options.top_k:
            record["top"] = prediction.top(options.top_k)
        return cast(PredictionRecord, described | record)

    def at(self, snapshot: Snapshot) -> "Predictor":
        """Return the predictor of another version, on the same gates and experts."""
        return Predictor(snapshot, self.gates, self._experts)

    def expert(self, task: str) -> Expert:
        """Return a task's expert, loading it if need be."""
        return self._experts[self.snapshot.task(task)]

    def _predict_windows(
        self, samples: Iterable[Sample], options: PredictOptions
    ) -> Iterator[tuple[str, Any, Prediction | ExpertGateError]]:
        """Yield each sample's name, its prepared input and its result."""
        decoded = decode_all(self.workload.prepare, samples)
        prepared = ((sample.name, item) for sample, item in decoded)
        for batch in batched(prepared, self.workload.window):
            inputs = [item for _, item in batch if not isinstance(item, ExpertGateError)]
            log.info("Predicting %d inputs, of which %d can be read", len(batch), len(inputs))
            predictions = iter(self.predict_all(inputs, options) if inputs else [])
            for name, item in batch:
                yield name, item, item if isinstance(item, ExpertGateError) else next(predictions)
            del predictions  # they hold the batch's activations


def error_record(error: ExpertGateError) -> PredictionRecord:
    """Make the record of an input that could not be answered."""
    return {"error": str(error), "code": error.code}
