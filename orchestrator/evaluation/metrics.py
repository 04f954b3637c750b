"""Predicts test samples with no task name given, and computes the metrics."""

import logging
from array import array
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any, NamedTuple, cast

import torch

from orchestrator.data.naming import about_task
from orchestrator.inference.predictor import Prediction, Predictor
from orchestrator.progress import Progress, begin
from orchestrator.schemas import Metrics
from workloads.base import Data, Json, Outcome, Sample
from workloads.batching import batched
from workloads.errors import ExpertGateError, about

log = logging.getLogger(__name__)

MISROUTED_PER_TASK = 4
EXAMPLES_PER_TASK = 2


class Misrouted(NamedTuple):
    """A test sample that went to another task."""

    name: str
    task: str
    taken_by: Json
    """The task that answered, with its answer as users see it."""
    picture: bytes | None


class Evaluation:
    """Accumulates the outcomes of test samples."""

    def __init__(self, predictor: Predictor) -> None:
        self._predictor = predictor
        self._values: dict[str, dict[str, array[float]]] = defaultdict(dict)
        self._rejected: Counter[str] = Counter()
        self._routes: dict[str, Counter[str]] = defaultdict(Counter)
        self.misrouted: list[Misrouted] = []
        """The first few of each task, for the report."""
        self.examples: dict[str, list[Outcome]] = defaultdict(list)
        """A few outcomes of each task, for `Workload.illustrate`."""

    def add(self, task: str, predictions: Sequence[Prediction], truths: Sequence[Any]) -> None:
        """Add one whole batch of a task's samples."""
        routes = [prediction.selection.task for prediction in predictions]
        oracles = [prediction.answer for prediction in predictions]
        if misrouted := [row for row, route in enumerate(routes) if route != task]:
            expert, encoding = self._predictor.expert(task), predictions[0].encoding
            answers = expert.answer(encoding, torch.tensor(misrouted))
            for row, answer in zip(misrouted, answers, strict=True):
                oracles[row] = answer
        outcomes = []
        for truth, made, oracle, route in zip(truths, predictions, oracles, routes, strict=True):
            if "error" in oracle:
                raise ExpertGateError(oracle["error"])
            outcomes.append(Outcome(truth, made.answer, oracle, route == task, made.known))
            for name, value in self._predictor.workload.measure(outcomes[-1]).items():
                self._values[task].setdefault(name, array("d")).append(value)
            self._routes[task][route] += 1
            self._rejected[task] += not made.known
        if len(self.examples[task]) < EXAMPLES_PER_TASK:
            self.examples[task].append(outcomes[0])

    def metrics(self) -> Metrics:
        """Return each task's metrics, and each metric's mean over the tasks that have it."""
        tasks = {}
        for task, routes in self._routes.items():
            counts = {"routing_accuracy": routes[task], "rejected": self._rejected[task]}
            summary = self._predictor.workload.summarise(self._values[task])
            tasks[task] = summary | self._shares(task, counts)
        names = dict.fromkeys(name for own in tasks.values() for name in own)
        means = {name: fmean(own[name] for own in tasks.values() if name in own) for name in names}
        return cast(Metrics, {**means, "tasks": tasks})

    def confusion(self) -> dict[str, dict[str, float]]:
        """Return [true task][routed task]: the share of the true task's samples."""
        return {task: self._shares(task, routes) for task, routes in self._routes.items()}

    def _shares(self, task: str, counts: Mapping[str, float]) -> dict[str, float]:
        return {key: count / self._routes[task].total() for key, count in counts.items()}


def evaluate(predictor: Predictor, data: Mapping[str, Data], progress: Progress) -> Evaluation:
    """Evaluate each named task on the test samples in its data."""
    evaluation, workload = Evaluation(predictor), predictor.workload
    for task, source in data.items():
        advance = begin(progress, f"{task}: evaluating")
        misrouted: list[Misrouted] = []
        with about_task(task):
            for batch in batched(workload.tests(source, predictor.snapshot.task(task).details)):
                inputs = [_prepare(predictor, sample) for sample in batch]
                predictions = predictor.predict_all(inputs)
                evaluation.add(task, predictions, [sample.truth for sample in batch])
                for sample, item, made in zip(batch, inputs, predictions, strict=True):
                    if made.selection.task != task and len(misrouted) < MISROUTED_PER_TASK:
                        answer, picture = made.task_and_answer(), workload.picture(item)
                        misrouted.append(Misrouted(sample.name, task, answer, picture))
                advance(len(batch))
            if task not in evaluation.confusion():
                raise ExpertGateError("There are no test samples. Add some.")
        log.info("The samples of %r were routed to %s", task, evaluation.confusion()[task])
        evaluation.misrouted += misrouted
    return evaluation


def _prepare(predictor: Predictor, sample: Sample) -> Any:
    with about(sample.name):
        return predictor.workload.prepare(sample.load())
