"""The prediction path: encode, route, run the experts, select."""

import logging
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, as_completed
from itertools import chain
from typing import Any, NamedTuple, cast

from orchestrator.gating.routes import Candidates, Gates, Route, Selection
from orchestrator.inference.experts import ExpertCache
from orchestrator.inference.families import contested_rows, settle
from orchestrator.schemas import PredictionRecord
from orchestrator.store.records import Family, Snapshot
from workloads.base import Encoding, Expert, FamilyExpert, Json, Sample
from workloads.batching import batched
from workloads.errors import ExpertGateError

log = logging.getLogger(__name__)


class Prediction(NamedTuple):
    """The result for one input."""

    selection: Selection
    answer: Json
    """The selected expert's answer, as it gave it."""
    known: bool
    encoding: Encoding
    """The input's whole batch, so that evaluation can ask another expert without a second pass."""

    def task_and_answer(self) -> Json:
        """Return the answer as users see it: with its task, and the joint `confidence`."""
        shown = {"task": self.selection.task, **self.answer}
        if (given_task := shown.get("confidence")) is None:
            return shown
        joint = round(self.selection.task_confidence * given_task, 4)
        return shown | {"confidence": joint, "label_confidence": given_task}


Results = dict[int, Prediction | Exception]
"""Some rows of a batch, each with its prediction or the reason why it has none."""


class Predictor:
    """One version of an ensemble, ready to answer."""

    def __init__(self, snapshot: Snapshot, gates: Gates, experts: ExpertCache) -> None:
        self.snapshot, self.gates, self.workload = snapshot, gates, experts.workload
        self._experts, self._recorder = experts, experts.recorder

    def predict(self, inputs: Sequence[Any], candidates: Sequence[Candidates]) -> Iterator[Results]:
        """Predict a batch of prepared inputs, each among its own candidate tasks.

        Results come in rounds, so that no row waits for a model that it does not need. The first
        round has every row whose expert or family is in memory. Each later one loads one more.
        """
        self._recorder.record("batch_size", len(inputs))

        # 1. Encode: one pass through the model that all tasks share.
        with self._recorder.timing("backbone"):
            encoding = self.workload.encode(inputs)

        # 2. Route: one call to the gates, which name the expert that each row needs.
        with self._recorder.timing("gates"):
            routes = self.gates.route(self.snapshot.version, encoding.features, candidates)
        batch = _PendingBatch(self.snapshot, encoding, routes, candidates)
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

    def predict_all(self, inputs: Sequence[Any], candidates: Candidates = ()) -> list[Prediction]:
        """Wait for every round of `predict`. Returns rows in order, or raises the first error."""
        predictions = {}
        for results in self.predict(inputs, [candidates] * len(inputs)):
            for row, result in results.items():
                if isinstance(result, Exception):
                    raise result
                predictions[row] = result
        return [predictions[row] for row in range(len(inputs))]

    def stream(
        self, samples: Iterable[Sample], candidates: Candidates = (), reject: bool = True
    ) -> Iterator[PredictionRecord]:
        """Yield a record for each sample, in order. A sample that cannot be read fails alone."""
        prepared = ((sample.name, self._prepare(sample)) for sample in samples)
        for batch in batched(prepared, self.workload.window):
            inputs = [item for _, item in batch if not isinstance(item, ExpertGateError)]
            log.info("Predicting %d inputs, of which %d can be read", len(batch), len(inputs))
            predictions = self.predict_all(inputs, candidates) if inputs else []
            records = iter([self.to_record(prediction, reject) for prediction in predictions])
            del predictions  # they hold the batch's activations
            for name, item in batch:
                failed = isinstance(item, ExpertGateError)
                yield {"input": name, **(error_record(item) if failed else next(records))}

    def to_record(self, prediction: Prediction | None, reject: bool = True) -> PredictionRecord:
        """Convert a prediction to a record. None, from an ensemble with no tasks, is unknown."""
        record: Json = {"known": False, "task": None, self.workload.answer_key: None}
        if prediction is None:
            record["nearest"] = None
        elif error := prediction.answer.get("error"):
            message = f"The task {prediction.selection.task!r} cannot answer. {error}"
            return error_record(ExpertGateError(message))
        elif reject and not prediction.known:
            record["nearest"] = prediction.task_and_answer()
        else:
            ranked = sorted(prediction.selection.probabilities.items(), key=lambda item: -item[1])
            gate = {task: round(probability, 4) for task, probability in ranked}
            record = {"known": True, **prediction.task_and_answer(), "gate": gate}
        return cast(PredictionRecord, record)

    def expert(self, task: str) -> Expert:
        """Return a task's expert, loading it if need be."""
        return self._experts[self.snapshot.task(task)]

    def _prepare(self, sample: Sample) -> Any:
        try:
            return self.workload.prepare(sample.load())
        except ExpertGateError as error:
            return error


def error_record(error: ExpertGateError) -> PredictionRecord:
    """Make the record of an input that could not be answered."""
    return {"error": str(error), "code": error.code}


class _PendingBatch:
    """Collects each row's answers, until it has its family's or one from each of its contenders."""

    def __init__(
        self,
        snapshot: Snapshot,
        encoding: Encoding,
        routes: Sequence[Route | ExpertGateError],
        candidates: Sequence[Candidates],
    ) -> None:
        self._encoding, self._candidates = encoding, candidates
        self._routes = {row: each for row, each in enumerate(routes) if isinstance(each, Route)}
        self._finished: Results = {
            row: error for row, error in enumerate(routes) if not isinstance(error, Route)
        }
        self._answers: dict[int, dict[str, Json]] = defaultdict(dict)
        self._asked: list[tuple[int, str]] = []
        self.contested = contested_rows(snapshot, self._routes)
        """The rows that need each family."""
        self.tasks: dict[str, list[int]] = defaultdict(list)
        """The rows that need each task's expert."""
        for row in sorted(self._routes.keys() - chain(*self.contested.values())):
            for task in self._routes[row].contenders:
                self.tasks[task].append(row)

    def pairs(self, experts: Mapping[str, Expert | Exception]) -> list[tuple[int, Expert]]:
        """Pair these experts with their rows. An expert that failed to load fails its rows."""
        pairs = []
        for task, expert in experts.items():
            for row in filter(self._routes.__contains__, self.tasks[task]):
                if isinstance(expert, Exception):
                    self._finished[row] = expert
                    del self._routes[row]
                else:
                    pairs.append((row, expert))
                    self._asked.append((row, task))
        return pairs

    def settle(self, family: Family, load: Future[FamilyExpert]) -> None:
        """Have a family answer its rows. If it failed to load, they fail."""
        routes = {row: self._routes[row] for row in self.contested[family]}
        if isinstance(error := load.exception(), Exception):
            self._finished |= dict.fromkeys(routes, error)
            return
        settled = settle(family, load.result(), self._encoding, routes, self._candidates)
        for row, (route, answer) in settled.items():
            self._finish(row, route, {route.contenders[0]: answer})

    def select(self, answers: Sequence[Json]) -> Results:
        """Take the answers to the last `pairs`, and return the rows that are now finished."""
        for (row, task), answer in zip(self._asked, answers, strict=True):
            self._answers[row][task] = answer
            if (route := self._routes.get(row)) and len(self._answers[row]) == len(
                route.contenders
            ):
                self._finish(row, route, self._answers[row])
        results, self._finished, self._asked = self._finished, {}, []
        return results

    def _finish(self, row: int, route: Route, answers: Mapping[str, Json]) -> None:
        selection = route.select(
            {task: each.get("confidence", 1) for task, each in answers.items()}
        )
        answer = answers[selection.task]
        self._finished[row] = Prediction(selection, answer, route.known, self._encoding)
